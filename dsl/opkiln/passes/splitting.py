"""Gives each store its own block, so that the later passes can move stores one by one."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ONE, ZERO, items, join
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Expr, Index, new_index
from opkiln.ir.program import Block, Op, Store
from opkiln.passes.analysis.access import loaded, stored
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import each_block


def split_blocks(op: Op) -> Op:
    """Stores stay together where they share a reduction or a tensor, or where the block reads what it stores."""
    shapes = Shapes(op)
    return replace(op, body=each_block(op.body, lambda block: [_tidy(part, shapes) for part in _split(block)]))


def _split(block: Block) -> list[Block]:
    if len(block.stores) == 1 or loaded(block) & stored(block):
        return [block]
    groups: list[tuple[set[object], list[int]]] = []
    for number, store in enumerate(block.stores):
        ties: set[object] = {store.tensor, *reductions(store.value)}
        tied = [group for group in groups if group[0] & ties]
        groups = [group for group in groups if not group[0] & ties]
        groups.append((ties.union(*(group[0] for group in tied)), [*(n for group in tied for n in group[1]), number]))
    return [replace(block, stores=tuple(block.stores[n] for n in sorted(numbers))) for _, numbers in groups]


def _tidy(block: Block, shapes: Shapes) -> Block:
    """Makes the first store's subscript the block's indices in order, where it can be."""
    stores = [replace(store, subscript=join(*map(bare, items(store.subscript)))) for store in block.stores]
    filled = _with_unit_indices(stores[0], shapes)
    if all(store.subscript is stores[0].subscript and shapes.spans(filled, store.tensor.shape) for store in stores):
        stores = [replace(store, subscript=filled) for store in stores]
    parts = items(stores[0].subscript)
    indices = tuple(part for part in parts if isinstance(part, Index))
    ordered = len(set(indices)) == len(parts) and set(indices) >= set(block.indices)
    return Block(indices if ordered else block.indices, tuple(stores), block.when)


def _with_unit_indices(store: Store, shapes: Shapes) -> Expr:
    """`y[i, 0]` writes all of a tensor of shape (N, 1): an index over that axis makes it plain."""
    parts = items(store.subscript)
    filled = join(*(new_index("unit", ONE) if part is ZERO else part for part in parts))
    return filled if ZERO in parts and shapes.spans(filled, store.tensor.shape) else store.subscript
