"""Decides which of the temps that one block's gradient has made are worth their memory."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import any_of, apply, items, rewriter
from opkiln.ir.expressions import Expr, Load, Tensor, walk
from opkiln.ir.program import Block
from opkiln.passes.analysis.access import loaded, loads, roots, stored
from opkiln.passes.analysis.conditions import both, implies, needed, negate
from opkiln.passes.analysis.cost import contractions, fits
from opkiln.passes.editing import replacing, rewrite, zero
from opkiln.passes.gradients.binding import assigning
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.sums import Spoiled


def tidied(statistics: list[Block], sums: list[Block], gathers: list[Block], facts: Facts) -> list[Block]:
    """The blocks in this order, without those that nothing reads, and with each sum in its reader if it has one."""
    body = list(gathers)
    for block in reversed(sums):
        readers = [each for each in body if loaded(each) & stored(block)]
        if len(readers) == 1 and (fused := _inlined(block, readers[0])):
            body[body.index(readers[0])] = fused
        elif readers:
            body.insert(0, block)
    for block in reversed(statistics):
        wanted = frozenset[Tensor]().union(*map(loaded, body))
        if stores := tuple(store for store in block.stores if store.tensor in wanted):
            body = _on_demand(replace(block, stores=stores), body)
    return [part for block in body for part in _products_apart(block, facts)]


def _products_apart(block: Block, facts: Facts) -> list[Block]:
    """A matrix product with a second attempt gets a block of its own, since one in tiles can have no other loop."""
    for node in walk(*roots(block)):
        if isinstance(node, Spoiled) and (product := node.value.children[0]).free <= set(block.indices):
            indices = facts.ordered(product.free, block.indices)
            temp, read = facts.temp_for("product", indices, product)
            rest = rewrite(block, replacing({product: read, node: apply("isnan", read)}))
            return [facts.filling(indices, {temp: product}, block.when), *_products_apart(rest, facts)]
    return [block]


def _inlined(block: Block, reader: Block) -> Block | None:
    (store,) = block.stores
    reads = [load for load in loads(reader) if load.tensor is store.tensor]
    position = items(reads[0].subscript)
    own = len(set(position)) == len(position) == len(block.indices) and set(position) <= set(reader.indices)
    if len(reads) > 1 or not own or not reads[0].proved or contractions(*roots(block), *roots(reader)):
        return None
    value = assigning(dict(zip(block.indices, position, strict=True)))(store.value)
    fused = rewrite(reader, rewriter(lambda node: value if node is reads[0] else node), reader.indices)
    return fused if fits(*roots(fused)) else None


def _on_demand(block: Block, body: list[Block]) -> list[Block]:
    """A matrix product that only some options need, such as an activation's, is not run for the others."""
    if not contractions(*roots(block)):
        return [block, *body]

    def is_read(node: Expr) -> bool:
        return isinstance(node, Load) and node.tensor in stored(block)

    readers = [each for each in body if loaded(each) & stored(block)]
    needs = [both(each.when, needed(roots(each), is_read, known=lambda test: test.on_host)) for each in readers]
    if implies(block.when, when := any_of(needs)):
        return [block, *body]
    if len(readers) == 1:
        # As one block, the reader would take the product in as its own.
        (reader,), place = readers, body.index(readers[0])
        without = rewrite(reader, rewriter(lambda node: zero(node.type) if is_read(node) else node), reader.indices)
        cases = [replace(reader, when=when), replace(without, when=both(reader.when, negate(when)))]
        body = body if contractions(*roots(reader)) else [*body[:place], *cases, *body[place + 1 :]]
    return [replace(block, when=when), *body]
