"""What is known of a block's steps before any call, so that a kernel which no call could take is not generated."""

from __future__ import annotations

from collections.abc import Sequence

from opkiln.host.descriptions import Label
from opkiln.ir import build
from opkiln.ir.expressions import Apply, Attribute, Const, Expr
from opkiln.schedules.description import Description
from opkiln.schedules.lowering.nodes import Access


class Steps:
    """Most of it comes from temps, which are contiguous."""

    def __init__(self, block: Description) -> None:
        tensors = (access.tensor for access in (*block.lowering.reads, *block.lowering.writes))
        self._temps = {tensor.name: tensor for tensor in tensors if tensor.role == "temp"}
        self._sizes = build.elements(block.extent.value if isinstance(block.extent, Label) else block.extent)

    def change_along_every_axis(self, affines: Sequence[Sequence[Expr]]) -> bool:
        """Whether each axis that may have two points is sure to move one of the affines, given by their steps."""
        axes = [steps for axis, steps in enumerate(zip(*affines, strict=True)) if self._size(axis) != 1]
        return bool(axes) and all(any(map(self._moves, steps)) for steps in axes)

    def may_turn(self, read: Access, write: Access) -> bool:
        """Whether a read may jump along the write's innermost axis, and be dense along another."""
        steps, written = build.elements(read.affine.steps), build.elements(write.affine.steps)
        if steps is None:
            return True
        moving = [step for step in steps if step is not build.ZERO]
        if len(moving) < 2 or _exclude_each_other(moving):
            return False
        depths = [depth for step in written or () if (depth := self._depth(step)) is not None]
        if len(depths) < len(steps):
            return True
        # An axis is the innermost if those inside it have one point.
        outward = sorted(range(len(steps)), key=depths.__getitem__)
        for place, axis in enumerate(outward):
            jumps = steps[axis] is not build.ZERO and self._depth(steps[axis]) != 0
            if jumps and any(steps[other] is not build.ZERO for other in outward[place + 1 :]):
                return True
            if self._size(axis) not in (None, 1):
                break
        return False

    def _size(self, axis: int) -> int | None:
        size = self._sizes[axis] if self._sizes else None
        return int(size.value) if isinstance(size, Const) else None

    def _moves(self, step: Expr) -> bool:
        return bool(step.value) if isinstance(step, Const) else self._depth(step) is not None

    def _depth(self, step: Expr) -> int | None:
        """If a step is a temp's stride, how many of its axes lie further inside."""
        match step:
            case Apply(operation="element", operands=(Attribute(tensor=name, name="strides"), Const(value=axis))):
                rank = build.rank(self._temps[name].shape) if name in self._temps else None
                return int(rank.value) - 1 - int(axis) if isinstance(rank, Const) else None
        return None


def _exclude_each_other(steps: Sequence[Expr]) -> bool:
    """Whether they are two, and a condition such as a layout makes one of them 0."""
    match steps:
        case Apply(operation="select", operands=(test, a, b)), Apply(operation="select", operands=(other, c, d)):
            return test is other and build.ZERO in (a, c) and build.ZERO in (b, d)
    return False
