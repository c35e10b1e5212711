"""Finds calls that run on exactly one variant's builds.

Planning is cheap and building is not. So every candidate call is planned first, and is kept only if it
launches the kernels that its variant stands for.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

from opkiln.testing import cases, chance, placement, solving, values
from opkiln.testing.cases import Case
from opkiln.testing.drafts import Draft
from opkiln.testing.placement import Placement
from opkiln.testing.rig import Build, Rig, builds_of
from opkiln.testing.solving import Limits
from opkiln.testing.unknowns import Statics
from opkiln_runtime.abi import Launch
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering

_CALLS_PER_CASE = 6
# A law may count on the tensors' ranges, so no case is both checked against the laws and sent astray.
LAW_EVERY, _ASTRAY_EVERY = 3, 6
# The sizes that fast kernels are the likeliest to take.
SEARCH_SIZES = ("tiles", "round", "vectors", "long", "group")


@dataclass(frozen=True, eq=False)
class Variant:
    statics: Statics
    steering: Steering
    # The kernel that it is there for, or None where the planner has its own way.
    kernel: str | None
    builds: frozenset[Build]
    # A call that runs on those builds, without data.
    witness: Case

    def accepts(self, launches: tuple[Launch, ...]) -> bool:
        wanted = self.kernel is None or not launches or any(launch.name == self.kernel for launch in launches)
        return wanted and builds_of(launches) <= self.builds


def candidates(
    rig: Rig, statics: Statics, rng: Random, limits: Limits, size: str, style: str, like: Case | None
) -> Iterator[tuple[Draft, Case]]:
    """One new call, in one placement after another: first in the given style, then in whatever may suit a kernel."""
    subject = rig.subject
    draft = solving.construct(subject.unknowns, statics, rng, limits, size, like.choices if like else None)
    case = cases.outline(subject, draft) if draft else None
    if draft is None or case is None:
        return
    inputs, outputs = list(case.inputs), list(case.outputs)
    first, shapes = case.outputs[outputs[0]], {each.shape for each in case.outputs.values()}
    windowed = subject.op.definition.windows and len(shapes) == 1 and chance.happens(rng, 30)
    margins = placement.draw_margins(rng, first.shape) if windowed else ()
    sources = [name for name, each in case.inputs.items() if each.dtype == first.dtype]
    shared = rng.choice(sources) if sources and chance.happens(rng, 15) else None
    poison = rng.choice(placement.POISONS)

    styles = dict.fromkeys((style, rng.choice(placement.STYLES), "like", "plain", "aligned", "turned", "crossed"))
    for each in styles:
        views = like.placement.views if like and each == "like" else placement.draw_views(rng, each, inputs, outputs)
        placed = Placement(views, margins, None, rig.guard, poison)
        if shared:
            placed = placement.overlapping(rng, placed, shared, outputs[0])
        yield draft, replace(case, placement=placed)
        if margins:
            yield draft, replace(case, placement=replace(placed, margins=()))


class Stream:
    """A variant's cases. Sizes, layouts and kinds of data take turns, each at its own pace."""

    def __init__(self, rig: Rig, variant: Variant, seed: str, limits: Limits) -> None:
        self._rig, self._variant, self._rng = rig, variant, Random(seed)
        self._kept = [variant.witness]
        self._starts = [self._rng.randrange(len(turns)) for turns in (solving.SIZES, placement.STYLES, values.KINDS)]
        self.limits = limits

    def case(self, number: int) -> Case:
        size, style, kind = (
            turns[(start + number) % len(turns)]
            for turns, start in zip((solving.SIZES, placement.STYLES, values.KINDS), self._starts, strict=True)
        )
        # Planners merge the axes that all tensors lay out alike, which would leave few of many.
        draft, case = self._accepted(size, "crossed" if size == "deep" else style)
        astray = number % _ASTRAY_EVERY == 1
        return cases.filled(self._rig.subject, draft, case, self._rng, kind, astray=astray)

    def _accepted(self, size: str, style: str) -> tuple[Draft, Case]:
        rig, variant, rng = self._rig, self._variant, self._rng
        for attempt in range(_CALLS_PER_CASE):
            like = rng.choice(self._kept) if attempt >= 2 else None
            wanted = size if attempt < _CALLS_PER_CASE - 2 else rng.choice(SEARCH_SIZES)
            for draft, case in candidates(rig, variant.statics, rng, self.limits, wanted, style, like):
                try:
                    launches = rig.plan(case).kernels
                except UnsupportedError:
                    break
                except Exception:  # Running the case reports it.
                    return draft, case
                if variant.accepts(launches) and (launches or size == "empty"):
                    self._kept += [case] * bool(launches)
                    return draft, case
        case = rng.choice(self._kept)
        return Draft(rig.subject.unknowns, variant.statics, case.choices, rng), case
