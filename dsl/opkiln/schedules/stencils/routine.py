"""Builds a stencil's two functions: for a vector in its interior, and for one point anywhere."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.schedules.lowering.nodes import Access, Affine
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.functions import Fns, RoutineBuilder
from opkiln.schedules.routines.lanes import NO_LANES
from opkiln.schedules.routines.memory import Memory
from opkiln.schedules.routines.placement import Placed, Scope
from opkiln.schedules.routines.records import Records
from opkiln.schedules.stencils.lowering import Spaced, StencilLowering
from opkiln.schedules.stencils.narrow_integers import Narrow
from opkiln.schedules.stencils.sharing import Between
from opkiln.tile import build
from opkiln.tile.nodes import Expr, Function, Statement, Variable
from opkiln.tile.reading import Module
from opkiln.tile.types import INDEX, OFFSET, of_spec


def stencil_hooks(library: Module, records: Records, lowering: StencilLowering, fns: Fns) -> dict[str, Function]:
    written = ", ".join(dict.fromkeys(each.tensor.name for each in lowering.writes))
    inside = _InsideBuilder(library, records, lowering, fns)
    border = RoutineBuilder(library, records, Body(lowering.border, NO_LANES), fns)
    what = "a vector of the interior" + f" in each of {lowering.rows} rows" * (lowering.rows > 1)
    where = f"Writes {written} for {what}, so far `along` the run that starts at p."
    return {
        "compute_inside": inside.function("compute_inside", [inside.p, inside.along], where),
        "compute": border.function("compute", [border.p], f"Writes {written} at the point p."),
    }


class _InsideBuilder(RoutineBuilder):
    def __init__(self, library: Module, records: Records, lowering: StencilLowering, fns: Fns) -> None:
        super().__init__(library, records, Body(lowering.inside, lowering.lanes), fns)
        self.along = Variable("along", INDEX)
        self._point = library.call("moved", self.p, self.along, build.index(0), build.index(0))

    def _live(self, scope: Scope) -> Expr:
        return self._library.value("VEC")

    def _evaluate(self, placed: Placed, scope: Scope) -> tuple[list[Statement], Expr]:
        node = placed.node
        if isinstance(node, Between):
            ends = (self._value(each, scope) for each in node.children)
            return [], self._library.call("between", *ends, build.integer(node.by), build.integer(node.span))
        if not isinstance(node, Narrow):
            return super()._evaluate(placed, scope)
        operands = [self._value(each, scope) for each in node.operands]
        if node.operation == "cast":
            return [], build.cast(operands[0], of_spec(node.type))
        if node.operation in ("min", "max"):
            return [], self._library.call(node.operation, *operands)
        return [], build.unary("neg", *operands) if node.operation == "neg" else build.binary(node.operation, *operands)

    def _memory(self, scope: Scope) -> Memory:
        return _InsideMemory(**vars(super()._memory(scope)), start=self.p, along=self.along)


@dataclass(frozen=True)
class _InsideMemory(Memory):
    start: Expr
    along: Expr

    def position(self, affine: Affine, varying: bool) -> Expr:
        """What the lanes agree on is the same all along a run, which a compiler sees if it is taken at the start."""
        return (
            super().position(affine, True)
            if varying
            else self.library.call("affine_at", self.records.affine(affine), self.start)
        )

    def _place(self, access: Access) -> Expr:
        if not isinstance(access, Spaced):
            return super()._place(access)
        total = build.binary("add", self._start(access), build.index(access.by))
        return build.make(self.library.record("Strided"), [total, build.index(access.step)])

    def _start(self, access: Spaced) -> Expr:
        total = build.cast(self.position(access.affine, False), OFFSET)
        total = build.binary("add", total, build.binary("mul", self.along, build.index(access.step)))
        for term, factor in zip(access.terms, access.factors, strict=True):
            total = build.binary("add", total, build.binary("mul", self.value(term), self.value(factor)))
        return total

    def read(self, access: Access, mask: Expr) -> Expr:
        if not isinstance(access, Spaced) or access.step > 1 or build.varies(mask):
            return super().read(access, mask)
        where = self.records.buffer(access.tensor), self._start(access), build.integer(access.by)
        return self.library.call("read_tap", *where, mask)
