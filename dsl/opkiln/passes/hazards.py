"""Keeps a block from loading elements that it may be storing at the same time."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import items, join, rank
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Expr, Load, Tensor
from opkiln.ir.program import Block, Op
from opkiln.ir.prover import Prover
from opkiln.passes.analysis.access import counters, loaded, loads, mentions, stored
from opkiln.passes.analysis.shapes import domain
from opkiln.passes.editing import Temps, each_block


def remove_hazards(op: Op) -> Op:
    """Such a block stores into a new temp instead, and a second block copies from there."""
    temps, varying = Temps(op), counters(op.body)

    def staged(block: Block) -> list[Block]:
        unsafe = hazards(block)
        stores, copies = [], []
        for store in block.stores:
            if store.tensor not in unsafe:
                stores.append(store)
                continue
            shape, position = domain(block), join(*block.indices)
            if mentions(shape, varying):
                shape, position = store.tensor.shape, store.subscript
            stage = temps.new(f"{store.tensor.name}_next", store.tensor.type, shape)
            stores.append(replace(store, tensor=stage, subscript=position))
            copies.append(replace(store, value=Load(stage.type, stage, position, True)))
        return [replace(block, stores=tuple(stores)), replace(block, stores=tuple(copies))] if copies else [block]

    return replace(op, body=each_block(op.body, staged))


def hazards(block: Block) -> frozenset[Tensor]:
    """The tensors of which one work-item may load an element that another stores."""
    if not loaded(block) & stored(block):
        return frozenset()
    return frozenset(
        store.tensor
        for store in block.stores
        for load in loads(block)
        if load.tensor is store.tensor and not _safe(load.subscript, store.subscript)
    )


def _safe(read: Expr, written: Expr) -> bool:
    """Whether two subscripts are the same, or lie in different rows."""
    left, right = [list(map(bare, items(subscript))) for subscript in (read, written)]
    if left == right:
        return True
    for a, b in ((left, right), (left[::-1], right[::-1])):
        for p, q in zip(a, b, strict=False):
            if p.vector != q.vector or rank(join(p)) is not rank(join(q)):
                break
            if not p.vector and p.on_host and q.on_host and Prover().differ(p, q):
                return True
    return False
