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
from opkiln.testing.placement import Placement, Views
from opkiln.testing.rig import Build, Rig, builds_of
from opkiln.testing.solving import Limits
from opkiln.testing.subject import Subject
from opkiln.testing.unknowns import Statics
from opkiln_runtime.abi import Launch
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering

# A case is sought in so many calls, of which the first few are wholly new and the others like earlier ones.
_CALLS_PER_CASE, _NEW_CALLS = 6, 2
# Once this many launches have been planned for a case, each further call gets two placements.
_MOST_PLANNED = 60
_DISTURBANCES = 3
# Each turn of a sequential loop costs as much as a small case, so only long cases have many.
_FEWEST_TURNS, _USUAL_TURNS = 2, 12
# A work-item of these schedules computes a whole tile, however small the call is.
_ITEM_WEIGHTS = {"contraction": 8}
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
    rig: Rig, statics: Statics, rng: Random, limits: Limits, size: str, style: str, like: Case | None, views: Views
) -> Iterator[tuple[Draft, Case]]:
    """One new call, in one placement after another: in the given style, in another, and in `views` that have worked."""
    subject = rig.subject
    draft = solving.construct(
        subject.unknowns, statics, rng, limits, size, like.choices_for(subject, statics) if like else None
    )
    case = cases.outline(subject, draft) if draft else None
    if draft is None or case is None:
        return
    inputs, outputs = list(case.inputs), list(case.outputs)
    first, shapes = case.outputs[outputs[0]], {each.shape for each in case.outputs.values()}
    windowed = subject.op.definition.windows and len(shapes) == 1 and chance.happens(rng, 30)
    margins = placement.draw_margins(rng, first.shape) if windowed else ()
    sources = [name for name, each in case.inputs.items() if each.dtype == first.dtype]
    shared = rng.choice(sources) if sources and chance.happens(rng, 15) and rig.may_share else None
    poison = rng.choice(placement.POISONS)

    second = "apart" if size == "deep" else rng.choice(placement.STYLES)
    for each in dict.fromkeys((style, second, "like", "aligned")):
        drawn = views if each == "like" else placement.draw_views(rng, each, inputs, outputs)
        placed = Placement(drawn, margins, None, rig.guard, poison)
        if shared:
            placed = placement.overlapping(rng, placed, shared, outputs[0])
        yield draft, replace(case, placement=placed)
        if margins:
            yield draft, replace(case, placement=replace(placed, margins=()))


class Stream:
    """A variant's cases. Sizes, layouts and kinds of data take turns, each at its own pace."""

    def __init__(self, rig: Rig, variant: Variant, seed: str, limits: Limits) -> None:
        self._rig, self._variant, self._rng, self._limits = rig, variant, Random(seed), limits
        self._kept = [variant.witness]
        self._starts = [self._rng.randrange(len(turns)) for turns in (solving.SIZES, placement.STYLES, values.KINDS)]
        self._items = self._new_calls = self._new_taken = 0

    def cases(self, count: int) -> Iterator[Case]:
        """Fewer, if work-items are limited and each case takes many."""
        for number in range(count):
            if self._items > self._limits.all_items:
                return
            size, style, kind = (
                turns[(start + number) % len(turns)]
                for turns, start in zip((solving.SIZES, placement.STYLES, values.KINDS), self._starts, strict=True)
            )
            # Planners merge the axes that all tensors lay out alike, which would leave few of many.
            draft, case = self._accepted(size, "reversed" if size == "deep" else style)
            # The roundings of a long sum add up only if its terms are alike.
            kind = "flat" if size == "longest" and chance.happens(self._rng, 70) else kind
            astray = number % _ASTRAY_EVERY == 1
            yield cases.filled(self._rig.subject, draft, case, self._rng, kind, astray=astray)

    def shorten(self, inconclusive: Case) -> bool:
        """Keeps later cases to shorter sequences than this one has, if it has any long one."""
        turns = self._draft(inconclusive, Random(0)).turns
        if turns > _FEWEST_TURNS:
            self._limits = replace(self._limits, turns=max(turns // 3, _FEWEST_TURNS))
        return turns > _FEWEST_TURNS

    def _draft(self, case: Case, rng: Random) -> Draft:
        return Draft(self._rig.subject.unknowns, self._variant.statics, case.choices, rng)

    def _accepted(self, size: str, style: str) -> tuple[Draft, Case]:
        rig, variant, rng, limits, planned = self._rig, self._variant, self._rng, self._limits, 0
        if not size.startswith("long"):
            limits = replace(limits, turns=min(limits.turns, _USUAL_TURNS))
        # Where wholly new calls have seldom been taken, few are tried.
        skipped = 0 if rng.random() * (self._new_calls + 1) < 3 * (self._new_taken + 1) else _NEW_CALLS
        for attempt in range(skipped, _CALLS_PER_CASE):
            like = rng.choice(self._kept) if attempt >= _NEW_CALLS else None
            self._new_calls += like is None
            wanted = size if attempt < _CALLS_PER_CASE - 2 else rng.choice(SEARCH_SIZES)
            views = (like or rng.choice(self._kept)).placement.views
            found = candidates(rig, variant.statics, rng, limits, wanted, style, like, views)
            for refused, (draft, case) in enumerate(found):
                try:
                    launches = rig.plan(case).kernels
                except UnsupportedError:
                    break
                except Exception:  # Running the case reports it.
                    return draft, case
                if not affordable(self._rig.subject, launches, self._limits):
                    break
                if variant.accepts(launches) and (launches or size == "empty"):
                    case = self._disturbed(case) if refused else case
                    self._kept += [case] * bool(launches)
                    self._new_taken += like is None
                    self._items += _items(rig.subject, launches)
                    return draft, case
                planned += len(launches)
                if planned > _MOST_PLANNED and refused:
                    break
        # Only the witness may launch more than the limits allow.
        case = rng.choice(self._kept[1:] or self._kept)
        self._items += _items(rig.subject, rig.plan(case).kernels)
        return self._draft(case, rng), self._disturbed(case)

    def _disturbed(self, case: Case) -> Case:
        """A kernel that refuses most layouts would get only plain ones, so this seeks odder ones that it takes."""
        for _ in range(0 if case.placement.shared else self._rng.randrange(_DISTURBANCES + 1)):
            name = self._rng.choice([*case.inputs, *case.inputs, *case.outputs])
            other = replace(case, placement=placement.disturbed(self._rng, case.placement, name, name in case.inputs))
            try:
                launches = self._rig.plan(other).kernels
            except UnsupportedError:
                continue
            except Exception:  # Running the case reports it.
                return other
            if self._variant.accepts(launches) and affordable(self._rig.subject, launches, self._limits):
                case = other
        return case


def affordable(subject: Subject, launches: tuple[Launch, ...], limits: Limits) -> bool:
    return _items(subject, launches) <= limits.items


def _items(subject: Subject, launches: tuple[Launch, ...]) -> int:
    weights = {each.name: _ITEM_WEIGHTS.get(each.schedule, 1) for each in subject.kernels}
    return sum(each.groups * each.group_size * weights.get(each.name, 1) for each in launches)
