"""Keeps a block from loading elements that it may be storing at the same time."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import elements, items, join, rank
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Expr, Load, Tensor, walk
from opkiln.ir.program import Block, Op, Store
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import counters, loaded, loads, mentions, roots, stored
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.shapes import domain
from opkiln.passes.editing import Temps, each_block, recall


def remove_hazards(op: Op) -> Op:
    """Such a block stores into a new temp instead, and a second block copies from there.

    So does an indirect store beside a reduction, whose schedules write whole tiles and rows.
    """
    temps, varying = Temps(op), counters(op.body)

    def staged(block: Block) -> list[Block]:
        unsafe = hazards(block)
        if reductions(*roots(block)):
            unsafe |= {store.tensor for store in block.stores if store.indirect}
        stores: list[Store] = []
        copies: list[Store] = []

        def held(item: Expr, name: str) -> Expr:
            """An item of a subscript, as the second block can have it."""
            changes = any(isinstance(node, Load) and node.tensor in stored(block) for node in walk(item))
            if not (changes or reductions(item)):
                return item
            if item.vector:
                return join(*(held(each, name) for each in elements(item) or ()))
            temp, producer = temps.compute(f"{name}_position", block.indices, item)
            stores.extend(producer.stores)
            return recall(temp, join(*block.indices), INT, proved=True)

        for store in block.stores:
            if store.tensor not in unsafe:
                stores.append(store)
                continue
            shape, position = domain(block), join(*block.indices)
            if mentions(shape, varying):
                shape, position = store.tensor.shape, store.subscript
            stage = temps.new(f"{store.tensor.name}_next", store.tensor.type, shape)
            stores.append(replace(store, tensor=stage, subscript=position, indirect=False))
            subscript = join(*(held(item, store.tensor.name) for item in items(store.subscript)))
            copies.append(replace(store, subscript=subscript, value=Load(stage.type, stage, position, True)))
        return [replace(block, stores=tuple(stores)), replace(block, stores=tuple(copies))] if copies else [block]

    return replace(op, body=each_block(op.body, staged))


def hazards(block: Block) -> frozenset[Tensor]:
    """The tensors of which one work-item may load an element that another stores."""
    if not loaded(block) & stored(block):
        return frozenset()
    # No other work-item stores what this one does.
    own = {(store.tensor, _spelled(store.subscript)) for store in block.stores if not store.scatter}
    return frozenset(
        store.tensor
        for store in block.stores
        for load in loads(block)
        if load.tensor is store.tensor
        and (load.tensor, _spelled(load.subscript)) not in own
        and not _safe(load.subscript, store.subscript)
    )


def _spelled(subscript: Expr) -> tuple[Expr, ...]:
    return tuple(map(bare, items(subscript)))


def _safe(read: Expr, written: Expr) -> bool:
    """Whether two subscripts are the same, or lie in different rows."""
    left, right = _spelled(read), _spelled(written)
    if left == right:
        return True
    for a, b in ((left, right), (left[::-1], right[::-1])):
        for p, q in zip(a, b, strict=False):
            if p.vector != q.vector or rank(join(p)) is not rank(join(q)):
                break
            if not p.vector and p.on_host and q.on_host and Prover().differ(p, q):
                return True
    return False
