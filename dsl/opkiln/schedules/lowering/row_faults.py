"""The fault of a whole row of a one-pass block, for which no kernel should run through its keys and terms again."""

from __future__ import annotations

from opkiln.ir import build
from opkiln.ir.expressions import Expr, Index
from opkiln.schedules.lowering.faults import NO_FAULT, Faults


class RowFaults(Faults):
    def __init__(self, *roots: Expr, over: Index) -> None:
        super().__init__(*roots)
        if self.fault is NO_FAULT:
            return
        self.fault = self._over(over, self.fault)
        row = frozenset[Expr]().union(*(root.free for root in roots)) - {over}
        if all(test.free <= row for test in self.unproved):
            self.fault = build.select(build.all_of(dict.fromkeys(self.unproved)), NO_FAULT, self.fault)

    def _tries_the_ends(self, loop: Expr) -> bool:
        return True
