"""What a kernel language can do. The schedules offer no more than that, and planners refuse the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opkiln.ir.types import Scalar

Knobs = Mapping[str, Mapping[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Abilities:
    """The defaults restrict nothing."""

    cpu_forms: bool = True
    # "cpu" or "gpu", if the package is to have no other, and to refuse a device that wants the other.
    only_form: str | None = None
    # The knobs that have only one value.
    pinned: Mapping[str, int] = field(default_factory=dict)
    # The values of VEC, if it has only some.
    widths: tuple[int, ...] = ()
    missing_types: frozenset[Scalar] = frozenset()
    # Whether a driver may cut loops short after `Target.loop_rounds`.
    counts_rounds: bool = False

    @property
    def regions(self) -> bool:
        """Whether a work-item may loop as long as a region's does."""
        return not self.counts_rounds

    def narrowed(self, knobs: Knobs) -> Knobs:
        """What is left of a kernel's forms, and of the values of their knobs."""
        own = {"VEC": self.widths} | {name: (value,) for name, value in self.pinned.items()}
        return {
            form: {name: own.get(name) or values for name, values in each.items()}
            for form, each in knobs.items()
            if (self.cpu_forms or form != "cpu") and (self.only_form is None or form in (self.only_form, "any"))
        }
