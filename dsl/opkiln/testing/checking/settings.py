"""How hard a check tries."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.ir.types import STORABLE, Scalar
from opkiln.testing.drawing.fitting import fitted
from opkiln.testing.drawing.solving import SIZES, Limits
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.running import oclgrind

# PoCL compiles a kernel once more for a launch of 65,535 work-items or more. This keeps the default profile below that.
_ITEMS_PER_ELEMENT = 1.6
# Oclgrind interprets each instruction. This much work still holds a row that is longer than a work-group.
_SIMULATED_WORK = 700
# A call may launch this many work-items for each of its first few stages.
_SIMULATED_ITEMS, _SIMULATED_STAGES = 2048, 4
# It builds several times as fast as a driver, and small cases are quick to make.
_SIMULATED_BUILDS, _SIMULATED_EXAMPLES = 2, 4


@dataclass(frozen=True)
class Settings:
    # For each op: how many cases run, and how many driver builds they may take.
    examples: int
    builds: int
    # The most work in one case, in elements.
    work: int
    # Whether every kernel and every example runs on the device, even if that takes more builds.
    thorough: bool = True
    # The fewest cases for each set of builds. An op of many kernels then gets more than `examples`.
    fewest: int = 0
    seed: int = 0
    device: str | None = None
    # The names of kernels or of schedules to keep to. Empty means all.
    kernels: tuple[str, ...] = ()
    types: tuple[Scalar, ...] = STORABLE

    def limits(self, subject: Subject) -> Limits:
        if self.device != oclgrind.NAME:
            return fitted(subject, Limits(self.work, items=_ITEMS_PER_ELEMENT * self.work))
        stages = min(len({kernel.stage for kernel in subject.kernels}), _SIMULATED_STAGES)
        limits = fitted(subject, Limits(self.work, items=stages * _SIMULATED_ITEMS))
        return replace(limits, all_items=3 * limits.items)

    def counted(self, examples: int | None) -> Settings:
        """These settings, with a number of cases that the user has asked for."""
        return self if examples is None else replace(self, examples=examples, fewest=0)

    def simulated(self) -> Settings:
        """These settings, for Oclgrind: more builds, and more but smaller cases."""
        examples, builds = _SIMULATED_EXAMPLES * self.examples, _SIMULATED_BUILDS * self.builds
        work = min(self.work, _SIMULATED_WORK)
        return replace(self, device=oclgrind.NAME, work=work, examples=examples, builds=builds, fewest=2 * self.fewest)


PROFILES = {
    "quick": Settings(examples=36, builds=3, work=12_000, thorough=False),
    "default": Settings(examples=400, builds=20, work=40_000, fewest=len(SIZES)),
    "soak": Settings(examples=4000, builds=100, work=300_000, fewest=2 * len(SIZES)),
}
