"""Finds the reads and writes whose elements lie a few apart in contiguous tensors. Kernels test that they do."""

from __future__ import annotations

from collections.abc import Sequence

from opkiln.ir import build
from opkiln.ir.expressions import Const, Expr, Index, Tensor, integer
from opkiln.ir.program import Store
from opkiln.ir.prover import Prover

# Those that `templates/tile/memory.tile.j2` has a function for.
_SPACINGS = (2, 3, 4)
_WRITES_IN_TURN = (2, 3, 4, 6, 8)


def _along_row(tensor: Tensor, subscript: Expr) -> tuple[tuple[Expr, ...], Expr] | None:
    """A subscript's outer items, and its place in a row. A last axis of constant size is part of the row."""
    parts, sizes = build.items(subscript), build.items(tensor.shape)
    if not parts or not sizes or parts[-1].vector:
        return None
    if len(parts) > 1 and isinstance(sizes[-1], Const) and parts[-1].on_host and not parts[-2].vector:
        return parts[:-2], build.add(build.mul(parts[-2], sizes[-1]), parts[-1])
    return parts[:-1], parts[-1]


def spacing(tensor: Tensor, subscript: Expr, index: Index) -> int | None:
    row = None if index.vector else _along_row(tensor, subscript)
    if row is None or any(index in part.free for part in row[0]):
        return None
    step = Prover().slope(row[1], index)
    return next((each for each in _SPACINGS if step is integer(each)), None)


def interleaved(stores: Sequence[Store]) -> tuple[tuple[int, ...], ...]:
    rows: dict[object, list[tuple[int, Expr]]] = {}
    for number, store in enumerate(stores if len(stores) > 1 else ()):
        if row := _along_row(store.tensor, store.subscript):
            rows.setdefault((store.tensor, row[0]), []).append((number, row[1]))
    found = []
    for row_stores in (each for each in rows.values() if len(each) in _WRITES_IN_TURN):
        offsets = {Prover().constant(build.sub(place, row_stores[0][1])): number for number, place in row_stores}
        order = sorted(offset for offset in offsets if offset is not None)
        if order == list(range(order[0], order[0] + len(row_stores))):
            found.append(tuple(offsets[offset] for offset in order))
    return tuple(found)
