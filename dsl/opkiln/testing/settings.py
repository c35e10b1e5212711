"""How hard a check tries."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.ir.types import STORABLE, Scalar
from opkiln.testing import oclgrind
from opkiln.testing.solving import Limits

# PoCL compiles a kernel once more for a launch of 65,535 work-items or more. This keeps the default profile below that.
_ITEMS_PER_ELEMENT = 1.6
# Oclgrind interprets each instruction. This much work still holds a row that is longer than a work-group.
_SIMULATED_WORK = 700
_SIMULATED_ITEMS = 2048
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
    seed: int = 0
    device: str | None = None
    # The names of kernels or of schedules to keep to. Empty means all.
    kernels: tuple[str, ...] = ()
    types: tuple[Scalar, ...] = STORABLE

    @property
    def limits(self) -> Limits:
        if self.device == oclgrind.NAME:
            return Limits(self.work, items=_SIMULATED_ITEMS, all_items=3 * _SIMULATED_ITEMS)
        return Limits(self.work, items=_ITEMS_PER_ELEMENT * self.work)

    def simulated(self) -> Settings:
        """These settings, for Oclgrind: more builds, and more but smaller cases."""
        examples, builds = _SIMULATED_EXAMPLES * self.examples, _SIMULATED_BUILDS * self.builds
        work = min(self.work, _SIMULATED_WORK)
        return replace(self, device=oclgrind.NAME, work=work, examples=examples, builds=builds)


PROFILES = {
    "quick": Settings(examples=36, builds=3, work=12_000, thorough=False),
    "default": Settings(examples=400, builds=20, work=40_000),
    "soak": Settings(examples=4000, builds=100, work=300_000),
}
