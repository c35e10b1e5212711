"""Joins a product, a softmax along its rows and the product that follows into one block, which keeps no scores."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.expressions import Load, Reduce, Tensor, walk
from opkiln.ir.program import Block, Op, Statement, blocks
from opkiln.passes.analysis.access import checks_data, loaded, roots, stored, writers
from opkiln.passes.analysis.conditions import implies
from opkiln.passes.analysis.cost import fits, reductions
from opkiln.passes.analysis.one_pass import one_pass
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.analysis.softmax import has_weights
from opkiln.passes.forwarding import forward
from opkiln.passes.inlining import needs_all


def form_regions(op: Op) -> Op:
    if not has_weights(*(root for block in blocks(op.body) for root in roots(block))):
        return op
    body, shapes = list(op.body), Shapes(op)
    for consumer in op.body:
        if isinstance(consumer, Block) and consumer in body and reductions(*roots(consumer)):
            body = _with_region(body, body.index(consumer), shapes) or body
    return replace(op, body=tuple(body))


def _multiplies(block: Block) -> bool:
    """Whether a block has a sum over two reads that follow different indices."""
    sums = (node for node in reductions(*roots(block)) if isinstance(node, Reduce) and node.kind == "sum")
    return any(
        len({load.free for load in walk(node.term) if isinstance(load, Load) and load.free & set(node.binds)}) > 1
        for node in sums
    )


def _with_region(body: list[Statement], last: int, shapes: Shapes) -> list[Statement] | None:
    """Tries each earlier product as the first of a region that ends with the block at `last`."""
    for first in reversed(range(last)):
        if not (isinstance(producer := body[first], Block) and _multiplies(producer)):
            continue
        members = _between(body, first, last)
        if members and (fused := _fused(body, members, last, shapes)) and one_pass(fused, shapes):
            return [fused if n == last else each for n, each in enumerate(body) if n not in members]
    return None


def _between(body: list[Statement], first: int, last: int) -> list[int]:
    """The statements through which what `first` stores reaches `last`. A maximum that `last` reads is among them."""
    after: list[int] = [first]
    for n in range(first + 1, last):
        if any(loaded(body[n]) & stored(body[each]) for each in after) or loaded(body[n]) >= loaded(body[first]):
            after.append(n)
    members = [last]
    for n in reversed(after):
        if any(stored(body[n]) & loaded(body[each]) for each in members):
            members.append(n)
    return members[1:] if first in members else []


def _fused(body: list[Statement], members: list[int], last: int, shapes: Shapes) -> Block | None:
    """The block at `last` with the members inlined, the latest first, if nothing else needs what they store."""
    fused, writing = body[last], writers(tuple(body))
    assert isinstance(fused, Block)
    others = frozenset[Tensor]().union(*(loaded(each) for n, each in enumerate(body) if n not in (*members, last)))
    for n in members:
        producer = body[n]
        if not isinstance(producer, Block) or stored(producer) & others or not implies(fused.when, producer.when):
            return None
        if any(loaded(producer) & stored(each) for each in body[n : last + 1]):
            return None
        for store in producer.stores:
            if store.tensor.role != "temp" or len(writing[store.tensor]) > 1 or not shapes.whole(producer, store):
                return None
            if checks_data(store.value) and not needs_all(fused, store.tensor, shapes):
                return None
        fused = forward([producer], fused, shapes)
        if not fits(*roots(fused)):
            return None
    return fused
