"""Which elements of a tensor's gradient one block has to add to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.ir.build import ONE, ZERO, add, all_of, apply, items, join, sub
from opkiln.ir.expressions import Apply, Expr, Index, Symbol, Tensor, new_index
from opkiln.ir.polynomials import collected
from opkiln.passes.gradients.facts import Facts


@dataclass(frozen=True)
class Box:
    """The elements at `position` for all values of the `indices`, if `when` holds."""

    tensor: Tensor
    indices: tuple[Index, ...]
    position: tuple[Expr, ...]
    sizes: tuple[Expr, ...]
    when: Expr

    @property
    def is_whole(self) -> bool:
        return self.position == self.indices and tuple(index.extent for index in self.indices) == self.sizes


def indices_over(sizes: Sequence[Expr]) -> tuple[Index, ...]:
    names = (size.name.lower() if isinstance(size, Symbol) and size.name.isupper() else "i" for size in sizes)
    return tuple(map(new_index, names, sizes))


class Boxes:
    """Loads with the same box share it, so that their gradients are added in one block."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[object, Box] = {}

    def around(self, tensor: Tensor, subscript: Expr) -> Box:
        """All of a tensor, but along an axis on which a `repeat` moves only as much as one turn reads."""
        sizes = tuple(self._facts.shapes.cut(tensor.shape, items(subscript)))
        runs = tuple(map(self._run, items(subscript), sizes))
        if (tensor, runs) not in self._known:
            indices = indices_over([count or ONE for _, count in runs])
            position = tuple(
                start if count is None and start else add(index, start) if start else index
                for index, (start, count) in zip(indices, runs, strict=True)
            )
            single = [(start, size) for (start, count), size in zip(runs, sizes, strict=True) if start and not count]
            when = all_of(self._facts.prover.inside(join(start), join(size)) for start, size in single)
            moving = tuple(index for index, (_, count) in zip(indices, runs, strict=True) if count)
            self._known[tensor, runs] = Box(tensor, moving, position, sizes, when)
        return self._known[tensor, runs]

    def _run(self, item: Expr, size: Expr) -> tuple[Expr | None, Expr | None]:
        """The first position, unless it is 0, and their number, unless there is just the one."""
        facts, prover = self._facts, self._facts.prover
        match item:
            case Index(extent=extent) if item.vector and not facts.shapes.same(extent, size):
                # A test of a whole group would be a loop in the kernel, so the box ends where the index does.
                return None, apply("min", extent, size)
            case Apply(operation="add", operands=(Apply(operation="align", operands=(_, part)), start)):
                if start.on_host and facts.varies(start) and isinstance(part, Apply) and size in part.operands:
                    return start, part
        if item.vector or not facts.varies(item) or not (span := prover.span(item)):
            return None, size
        if span[0] is span[1]:
            return span[0], None
        start, end = span[0] if prover.natural(span[0]) else apply("max", span[0], ZERO), add(span[1], ONE)
        count = collected(sub(end if prover.at_most(end, size) else apply("min", end, size), start))
        return None if start is ZERO else start, count if prover.natural(count) else apply("max", count, ZERO)
