"""What a kernel language can do. The schedules offer no more than that, and planners refuse the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opkiln.ir.types import Scalar

Knobs = Mapping[str, Mapping[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Abilities:
    """The defaults restrict nothing."""

    # The schedules that it has a skeleton for; None stands for all.
    schedules: frozenset[str] | None = None
    cpu_forms: bool = True
    # "cpu" or "gpu", if the package is to have no other, and to refuse a device that wants the other.
    only_form: str | None = None
    # The knobs that have only one value.
    pinned: Mapping[str, int] = field(default_factory=dict)
    missing_types: frozenset[Scalar] = frozenset()
    # Whether a driver may cut loops short after `Target.loop_rounds`.
    counts_rounds: bool = False

    def has(self, schedule: str) -> bool:
        return self.schedules is None or schedule in self.schedules

    def narrowed(self, knobs: Knobs) -> Knobs:
        """What is left of a kernel's forms, and of the values of their knobs."""
        return {
            form: {name: (self.pinned[name],) if name in self.pinned else values for name, values in each.items()}
            for form, each in knobs.items()
            if (self.cpu_forms or form != "cpu") and (self.only_form is None or form in (self.only_form, "any"))
        }
