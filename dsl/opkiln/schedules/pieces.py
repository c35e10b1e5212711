"""A window on a block that stores an output in pieces, as `y[i, 2 * d]` and `y[i, 2 * d + 1]` do.

The window limits each index that has an axis to itself. The fast kernels need it whole along the other axes, where the
general one tests each store.
"""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.expressions import Expr, Index
from opkiln.ir.program import Block


@dataclass(frozen=True)
class Pieces:
    # The start and extent of each parallel index.
    boxes: dict[Index, tuple[Expr, Expr]]
    are_whole: Expr
    # For each store, whether it is inside the window.
    masks: tuple[Expr, ...]


def pieces_of(block: Block, start: Expr, extent: Expr) -> Pieces:
    """A group index must run over all of its axes, and be the same in all stores."""
    boxes = {index: (ZERO, index.extent) for index in block.indices}
    whole, tests = list[Expr](), [list[Expr]() for _ in block.stores]
    subscripts, limited = [build.items(store.subscript) for store in block.stores], set[Expr]()
    for number, parts in enumerate(zip(*subscripts, strict=True)):
        first, last = (build.rank(build.join(*subscripts[0][:count])) for count in (number, number + 1))
        low, length, size = (
            apply("slice", each, first, last) if parts[0].vector else apply("element", each, first)
            for each in (start, extent, block.stores[0].tensor.shape)
        )
        if isinstance(index := parts[0], Index) and set(parts) == {index} and index not in limited:
            limited.add(index)
            if not index.vector and index.extent is not size:
                length = apply("max", apply("min", length, build.sub(index.extent, low)), ZERO)
            boxes[index] = low, length
            continue
        whole.append(apply("eq", length, size))
        for part, own in zip(parts, tests, strict=True):
            own += apply("le", low, part), apply("lt", part, build.add(low, length))
    return Pieces(boxes, build.all_of(whole), tuple(map(build.all_of, tests)))
