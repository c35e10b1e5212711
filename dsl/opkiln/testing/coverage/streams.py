"""Finds calls that run on exactly one variant's builds.

Planning is cheap and building is not. So every candidate call is planned first, and is kept only if it
launches the kernels that its variant stands for.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

from opkiln.testing.drawing import arrangement, cases, engine, pools, solving, values
from opkiln.testing.drawing.arrangement import Arrangement, Views
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.solving import Limits
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Statics
from opkiln.testing.running.harness import Build, Harness, builds_of
from opkiln_runtime.abi import Launch
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering

# A case is sought in so many calls, of which the first few are wholly new and the others like earlier ones.
_CALLS_PER_CASE, _NEW_CALLS = 6, 2
# Once this many launches have been planned for a case, each further call gets two arrangements.
_MOST_PLANNED = 60
_DISTURBANCES = 3
# The most cases that are drawn at once, and the most work in them.
_TOGETHER, _MOST_HELD = 10, 1 << 20
# Each turn of a sequential loop costs as much as a small case, so only long cases have many.
_FEWEST_TURNS, _USUAL_TURNS = 2, 12
# A work-item of these schedules computes a whole tile, however small the call is.
_ITEM_WEIGHTS = {"contraction": 8, "units": 8, "one_pass_units": 64}
# A law may count on the tensors' ranges, so no case is both checked against the laws and sent astray.
LAW_EVERY, _ASTRAY_EVERY = 3, 6
# Where one NaN or huge element spoils a whole result, only so many cases are spent on learning that.
_WILD_SHARE = 1 / 3
_TURNS = solving.SIZES, arrangement.STYLES, values.KINDS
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
    harness: Harness,
    statics: Statics,
    rng: Random,
    limits: Limits,
    size: str,
    style: str,
    like: Case | None,
    views: Views,
) -> Iterator[tuple[PartialCall, Case]]:
    """One new call, in one arrangement after another: the given style, another, and `views` that have worked."""
    subject = harness.subject
    partial = solving.construct(
        subject.unknowns, statics, rng, limits, size, like.choices_for(subject, statics) if like else None
    )
    case = cases.outline(subject, partial) if partial else None
    if partial is None or case is None:
        return
    inputs, outputs = case.unwritten, list(case.written)
    first, shapes = case.written[outputs[0]], {each.shape for each in case.outputs.values()}
    # A deep call keeps its axes apart. A window would cut some down to 1, and an overlap lays two tensors out alike.
    windowed = subject.op.definition.windows and len(shapes) == 1 and size != "deep" and pools.happens(rng, 30)
    margins = arrangement.draw_margins(rng, first.shape) if windowed else ()
    sources = [name for name in inputs if case.inputs[name].dtype == first.dtype and case.outputs and size != "deep"]
    shared = rng.choice(sources) if sources and pools.happens(rng, 15) and harness.may_share else None
    poison = rng.choice(arrangement.POISONS)

    second = "apart" if size == "deep" else rng.choice(arrangement.STYLES)
    for each in dict.fromkeys((style, second, "like", "aligned")):
        drawn = views if each == "like" else arrangement.draw_views(rng, each, inputs, outputs)
        arranged = Arrangement(drawn, margins, None, harness.guard, poison)
        if shared:
            arranged = arrangement.overlapping(rng, arranged, shared, outputs[0])
        yield partial, replace(case, arrangement=arranged)
        if margins:
            yield partial, replace(case, arrangement=replace(arranged, margins=()))


class Stream:
    """A variant's cases. Sizes, layouts and kinds of data take turns, each at its pace. Hypothesis draws the rest."""

    def __init__(self, harness: Harness, variant: Variant, seed: str, limits: Limits) -> None:
        self._harness, self._variant, self._seed, self._limits = harness, variant, seed, limits
        self._kept, rng = [variant.witness], Random(seed)
        self._starts = [rng.randrange(len(turns)) for turns in _TURNS]
        self._items = self._new_calls = self._new_taken = self._inconclusive = 0

    def cases(self, count: int) -> Iterator[Case]:
        """Fewer, if work-items are limited and each case takes many."""
        number = 0
        while number < count and self._items <= self._limits.all_items:
            # A run of Hypothesis costs as much as a small case, so it draws several, until they must heed `avoid`.
            together = 1 if self._inconclusive else max(min(_TOGETHER, _MOST_HELD // self._limits.work), 1)
            numbers = range(number, min(number + together, count))
            for case in engine.drawn(functools.partial(self._cases, numbers), f"{self._seed} {number}"):
                yield case
                number += 1
                if self._inconclusive:
                    break

    def avoid(self, inconclusive: Case) -> bool:
        """Tames later cases' values if many are inconclusive. True if they also get shorter sequences than this one."""
        self._inconclusive += 1
        turns = self._partial(inconclusive, Random(0)).turns
        if turns > _FEWEST_TURNS:
            self._limits = replace(self._limits, turns=max(turns // 3, _FEWEST_TURNS))
        return turns > _FEWEST_TURNS

    def _cases(self, numbers: range, rng: Random) -> list[Case]:
        return [self._case(number, rng) for number in numbers if self._items <= self._limits.all_items]

    def _case(self, number: int, rng: Random) -> Case:
        size, style, kind = (
            turns[(start + number) % len(turns)] for turns, start in zip(_TURNS, self._starts, strict=True)
        )
        # Planners merge the axes that all tensors lay out alike, which would leave few of many.
        partial, case = self._accepted(rng, size, "reversed" if size == "deep" else style)
        # The roundings of a long sum add up only if its terms are alike.
        kind = "flat" if size == "longest" and pools.happens(rng, 70) else kind
        kind = rng.choice(values.TAME) if self._inconclusive > _WILD_SHARE * number else kind
        return cases.filled(self._harness.subject, partial, case, rng, kind, astray=number % _ASTRAY_EVERY == 1)

    def _partial(self, case: Case, rng: Random) -> PartialCall:
        return PartialCall(self._harness.subject.unknowns, self._variant.statics, case.choices, rng)

    def _accepted(self, rng: Random, size: str, style: str) -> tuple[PartialCall, Case]:
        harness, variant, limits, planned = self._harness, self._variant, self._limits, 0
        if not size.startswith("long"):
            limits = replace(limits, turns=min(limits.turns, _USUAL_TURNS))
        # Where wholly new calls have seldom been taken, few are tried.
        skipped = 0 if rng.random() * (self._new_calls + 1) < 3 * (self._new_taken + 1) else _NEW_CALLS
        for attempt in range(skipped, _CALLS_PER_CASE):
            # Where the build refuses the drawn call, the search for another takes only its seed from Hypothesis.
            rng = Random(rng.randrange(1 << 32)) if attempt == skipped + 1 else rng
            like = rng.choice(self._kept) if attempt >= _NEW_CALLS else None
            self._new_calls += like is None
            wanted = size if attempt < _CALLS_PER_CASE - 2 else rng.choice(SEARCH_SIZES)
            views = (like or rng.choice(self._kept)).arrangement.views
            found = candidates(harness, variant.statics, rng, limits, wanted, style, like, views)
            for refused, (partial, case) in enumerate(found):
                try:
                    launches = harness.plan(case).kernels
                except UnsupportedError:
                    break
                except Exception:  # Running the case reports it.
                    return partial, case
                if not affordable(self._harness.subject, launches, self._limits):
                    break
                if variant.accepts(launches) and (launches or size == "empty"):
                    case = self._disturbed(rng, case) if refused else case
                    self._kept += [case] * bool(launches)
                    self._new_taken += like is None
                    self._items += _items(harness.subject, launches)
                    return partial, case
                planned += len(launches)
                if planned > _MOST_PLANNED and refused:
                    break
                # A call that is refused even in views that have worked is seldom taken in others.
                usual = replace(case.arrangement, views=views, margins=(), shared=None)
                if not refused and size != "deep" and not self._takes(replace(case, arrangement=usual)):
                    break
        # Only the witness may launch more than the limits allow.
        case = rng.choice(self._kept[1:] or self._kept)
        self._items += _items(harness.subject, harness.plan(case).kernels)
        return self._partial(case, rng), self._disturbed(rng, case)

    def _disturbed(self, rng: Random, case: Case) -> Case:
        """A kernel that refuses most layouts would get only plain ones, so this seeks odder ones that it takes."""
        for _ in range(0 if case.arrangement.shared else rng.randrange(_DISTURBANCES + 1)):
            name = rng.choice([*case.inputs, *case.inputs, *case.outputs])
            odder = arrangement.disturbed(rng, case.arrangement, name, name in case.unwritten)
            case = other if self._takes(other := replace(case, arrangement=odder)) else case
        return case

    def _takes(self, case: Case) -> bool:
        try:
            launches = self._harness.plan(case).kernels
        except Exception as error:  # Running the case reports any other error.
            return not isinstance(error, UnsupportedError)
        return self._variant.accepts(launches) and affordable(self._harness.subject, launches, self._limits)


def affordable(subject: Subject, launches: tuple[Launch, ...], limits: Limits) -> bool:
    return _items(subject, launches) <= limits.items


def _items(subject: Subject, launches: tuple[Launch, ...]) -> int:
    weights = {each.name: _ITEM_WEIGHTS.get(each.schedule, 1) for each in subject.kernels}
    return sum(each.groups * each.group_size * weights.get(each.name, 1) for each in launches)
