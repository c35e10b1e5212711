"""The fault of a whole row of a one-pass block, for which no kernel should run through its keys and terms again."""

from __future__ import annotations

from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import Expr, Index
from opkiln.schedules.lowering.faults import NO_FAULT, Faults, _shows_at_the_ends, _worst


class RowFaults(Faults):
    def __init__(self, *roots: Expr, over: Index) -> None:
        super().__init__(*roots)
        row = frozenset[Expr]().union(*(root.free for root in roots)) - {over}
        if self.fault is NO_FAULT:
            return
        self.fault = self._over(over, self.fault)
        if all(test.free <= row for test in self.unproved):
            self.fault = build.select(build.all_of(dict.fromkeys(self.unproved)), NO_FAULT, self.fault)

    def _over(self, index: Index, fault: Expr) -> Expr:
        if index.vector or not _shows_at_the_ends(fault, index):
            return super()._over(index, fault)
        ends = (build.substitute(fault, {index: end}) for end in (ZERO, build.sub(index.extent, ONE)))
        return build.select(build.apply("lt", ZERO, index.extent), _worst(ends), NO_FAULT)
