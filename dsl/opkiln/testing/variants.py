"""Chooses the few sets of build options that a check pays for, so that they cover every kernel and type."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random

from opkiln.ir.types import Scalar
from opkiln.testing import cases, chance
from opkiln.testing.cases import Case
from opkiln.testing.drafts import Draft
from opkiln.testing.rig import Build, Rig, builds_of
from opkiln.testing.scouting import FEW_TURNS, Scout, Sighting
from opkiln.testing.solving import Limits
from opkiln.testing.statics import Coverage, valid_statics
from opkiln.testing.streams import SEARCH_SIZES, Variant, affordable, candidates
from opkiln.testing.subject import Kernel, Subject
from opkiln.testing.unknowns import Statics
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering, steer

# Later attempts pin fewer knobs and keep closer to a call that is known to work. The last takes any cost.
_ATTEMPTS, _STRICT_ATTEMPTS = 10, 2
# An attempt tries this many calls, divided by the op's kernels, since an op with more is slower to plan.
_CALLS = 130
_SIZES = (*SEARCH_SIZES, "longest", "vector", "tile")
_PLACEMENTS = 3
# Each size of element has reads and writes of its own, so covering those counts as much as this many pairs of knobs.
_SIZE_WEIGHT = 3
# A sum's ladder has four rungs, and the error bound allows for this many additions on the way up.
_MOST_ADDITIONS = 256


class Chooser:
    """Finds variants for one op, each as unlike the ones before as it can be."""

    def __init__(self, subject: Subject, where: str | None, seed: int, limits: Limits, among: Collection[Scalar]):
        self._subject, self._where, self._limits = subject, where, limits
        self._coverage = Coverage(Random(f"{seed} {subject.name}"))
        rig = Rig(subject, subject.op, where)
        self._among = [scalar for scalar in among if str(scalar) not in rig.lacking]
        # A CPU form keeps so much for each work-item that it would exhaust a GPU.
        self._gpu_forms_only = rig.device.kind == "gpu"
        self._language = rig.device._traits.target.language
        forms = (True,) if self._gpu_forms_only else (False, True)
        self._scout = Scout(rig, where, forms, Random(f"{seed} {subject.name} scout"), limits, self._among)
        self._first_turn = self._coverage.rng.randrange(12)
        self._found: list[Variant] = []
        self.builds: set[Build] = set()
        self.unreached: list[Kernel] = []
        # Its witness is the first valid call on which the planner raised an error.
        self.unplannable: Variant | None = None
        # Why the device first refused a valid call.
        self.refusal: str | None = None

    @property
    def found_calls(self) -> bool:
        return bool(self._scout.seen)

    def runnable(self, wanted: Sequence[Kernel]) -> list[Kernel]:
        return [each for each in wanted if not (each.form == "cpu" and self._gpu_forms_only)]

    def variants(self, wanted: Sequence[Kernel], budget: int, *, every_kernel: bool) -> Iterator[Variant]:
        """One for each wanted kernel in turn, and then more for those with the most knob settings still to try.

        It ends once `budget` builds are spent and, if asked, every kernel has had its turn.
        """
        turns: list[Kernel | None] = [*self.runnable(wanted), *[None] * (len(wanted) == len(self._subject.kernels))]
        first_round = list(turns)
        while (first_round and every_kernel) or (turns and len(self.builds) < budget):
            is_first = bool(first_round)
            kernel = first_round.pop(0) if is_first else max(turns, key=self._need)
            reached = kernel is None or any(name == kernel.name for name, _ in self.builds)
            if is_first and reached and (kernel or len(self.builds) >= budget):
                continue
            if variant := self._find(kernel, len(self.builds) >= budget // 2 and not reached):
                self._note(variant)
                yield variant
            else:
                turns.remove(kernel)
                self.unreached += [kernel] if kernel and not reached else []
        self.unreached = [each for each in self.unreached if all(name != each.name for name, _ in self.builds)]
        self.refusal = self.refusal or self._scout.refusal
        if self._scout.unplannable and not self.unplannable:
            steering, sighting = self._scout.unplannable
            self.unplannable = Variant(sighting.statics, steering, None, frozenset(), sighting.case)

    def _need(self, kernel: Kernel | None) -> float:
        knobs = kernel.knobs.items() if kernel else ()
        name, uses = kernel and kernel.name, self._coverage.uses
        untried = sum(min(sum(not uses[(name, knob), each] for each in settings), 2) for knob, settings in knobs)
        return (2 + untried) / (1 + sum(each.kernel == name for each in self._found)) ** 2

    def _find(self, kernel: Kernel | None, thrifty: bool) -> Variant | None:
        """A `thrifty` search starts from earlier variants, so that an op's other stages need no new builds."""
        rng = self._coverage.rng
        gpu = self._gpu_forms_only or (
            chance.happens(rng, 50) if not kernel or kernel.form == "any" else kernel.form == "gpu"
        )
        known = self._scout.sighting(kernel) if kernel else None
        if kernel and not known:
            return None
        # What has been tried in vain counts as used, but only for this search.
        trying = Coverage(rng, gpu)
        trying.uses = self._coverage.uses.copy()
        bases = self._bases(kernel, gpu) if kernel and thrifty else []
        for attempt in range(_ATTEMPTS):
            base = bases[attempt % len(bases)] if bases and attempt < _ATTEMPTS // 2 else None
            statics = base.statics if base else self._statics(trying, known, attempt)
            if statics is None:
                continue
            steering = self._steering(kernel, statics, gpu, attempt) if kernel else Steering()
            steering = self._grafted(base.steering, steering, kernel) if base and kernel else steering
            found = self._witnessed(kernel, statics, steering, known, at_any_cost=attempt == _ATTEMPTS - 1)
            variant = self._best(found, thrifty=base is not None)
            if variant and (attempt >= _STRICT_ATTEMPTS or not _knobs_overruled(variant)):
                return variant
        return None

    def _best(self, variants: Iterator[Variant], *, thrifty: bool) -> Variant | None:
        """The one whose kernel keeps to the most of its pinned knobs and, if `thrifty`, takes the fewest new builds."""
        best, least = None, math.inf
        for variant in variants:
            cost = _knobs_overruled(variant) + thrifty * (len(variant.builds - self.builds) - 1)
            if cost < least:
                best, least = variant, cost
            if not cost:
                break
        return best

    def _statics(self, trying: Coverage, known: Sighting | None, attempt: int) -> Statics | None:
        """The least used ones at first, and then more and more of those that are known to work."""
        if known and attempt >= _ATTEMPTS - 2:
            return known.statics
        share = 100 * attempt // (_ATTEMPTS // 2)
        choices = known.statics.choices.items() if known else ()
        fixed = {name: value for name, value in choices if chance.happens(trying.rng, share)}
        draft = valid_statics(self._subject, trying, self._among, self._limits, fixed)
        if draft:
            trying.note(draft.statics)
        return draft.statics if draft else None

    def _bases(self, kernel: Kernel, gpu: bool) -> list[Variant]:
        """The earlier variants that run a kernel's stage in its form, among others."""
        stage = {each.name for each in self._subject.kernels if each.stage == kernel.stage}
        fitting = [each for each in self._found if each.steering.gpu == gpu]
        return [each for each in fitting if len(each.builds) > 1 and any(name in stage for name, _ in each.builds)]

    def _grafted(self, base: Steering, own: Steering, kernel: Kernel) -> Steering:
        """`base`, but for a kernel's stage."""
        stage = {each.name for each in self._subject.kernels if each.stage == kernel.stage}
        names = ((base.kernels or frozenset()) - stage) | ((own.kernels or frozenset()) & stage)
        knobs = {key: value for key, value in base.knobs.items() if key[0] not in stage}
        knobs |= {key: value for key, value in own.knobs.items() if key[0] in stage}
        return replace(base, kernels=names, knobs=knobs)

    def _witnessed(
        self, kernel: Kernel | None, statics: Statics, steering: Steering, known: Sighting | None, *, at_any_cost: bool
    ) -> Iterator[Variant]:
        """The variant, with each call that is found to make it launch a new build of the kernel."""
        rig = Rig(self._subject, steer(self._subject.op, steering), self._where)
        stage = {each.name for each in self._subject.kernels if kernel is None or each.stage == kernel.stage}
        idle = 0
        for placed in self._calls(rig, statics, known):
            for case in placed:
                try:
                    launches = rig.plan(case).kernels
                except UnsupportedError as error:
                    self.refusal = self.refusal or str(error)
                    break
                except Exception:  # Any error in planning a valid call is a finding.
                    self.unplannable = self.unplannable or Variant(statics, steering, None, frozenset(), case)
                    break
                if not (at_any_cost or affordable(self._subject, launches, self._limits)):
                    break
                builds = builds_of(launches)
                if any(kernel is None or name == kernel.name for name, _ in builds - self.builds):
                    yield Variant(statics, steering, kernel.name if kernel else None, builds, case)
                # Whether a stage runs does not depend on layouts.
                if stage.isdisjoint(name for name, _ in builds):
                    idle += 1
                    break
            if known and idle > 1:
                break

    def _calls(self, rig: Rig, statics: Statics, known: Sighting | None) -> Iterator[Iterator[Case]]:
        """Each call in a few placements: the known one if it is valid with these statics, and new ones like it."""
        rng, like = self._coverage.rng, known.case if known else None
        limits = replace(self._limits, turns=FEW_TURNS)
        if like:
            draft = Draft(self._subject.unknowns, statics, like.choices_for(self._subject, statics), rng)
            case = None if draft.problems or not self._limits.admit(draft) else cases.outline(self._subject, draft)
            if case and case.inputs.keys() == like.inputs.keys():
                shared = like.placement.shared if case.types == like.types and rig.may_share else None
                yield iter([replace(case, placement=replace(like.placement, shared=shared))])
        # Rows that are padded to whole vectors keep their axes apart, and still suit the widest reads.
        turns = zip(cycle(_SIZES), cycle(("like", "apart", "reversed")))
        for size, style in islice(turns, max(_CALLS // len(self._subject.kernels), 6)):
            found = candidates(rig, statics, rng, limits, size, style, like, like.placement.views if like else {})
            yield (case for _, case in islice(found, _PLACEMENTS))

    def _note(self, variant: Variant) -> None:
        statics, steering, builds = variant.statics, variant.steering, variant.builds
        self._found.append(variant)
        names = {name for name, _ in builds}
        self.builds |= builds
        self._coverage.note(statics, steering.gpu)
        self._coverage.uses.update(
            (("kernel", each.stage), each.name) for each in self._subject.kernels if each.name in names
        )
        for name, options in builds:
            settings = _settings(options)
            for knob, setting in settings.items():
                topics = _topics(name, knob, settings, statics, steering.gpu)
                self._coverage.uses.update((topic, setting) for topic in topics)

    def _steering(self, kernel: Kernel, statics: Statics, gpu: bool, attempt: int) -> Steering:
        coverage = self._coverage
        fitting = [each for each in self._subject.kernels if each.form in ("any", _form(gpu))]
        names = {kernel.name}
        for stage in dict.fromkeys(each.stage for each in fitting if each.stage != kernel.stage):
            names.add(coverage.pick([("kernel", stage)], [each.name for each in fitting if each.stage == stage]))
        # Some settings suit no small call, or no call of this type.
        pinned = 100 - 100 * attempt // (_ATTEMPTS - 1)
        knobs = dict[tuple[str, str], int]()
        for each in (each for each in fitting if each.name in names or each.form == "any"):
            settings = dict[str, int]()
            for knob in coverage.rng.sample(list(each.knobs), len(each.knobs)):
                if chance.happens(coverage.rng, pinned):
                    topics = _topics(each.name, knob, settings, statics, gpu)
                    # A knob's first setting is its plainest, which leaves some of the kernel out. It waits its turn.
                    is_new = not coverage.uses[("kernel", each.stage), each.name]
                    offered = each.knobs[knob][is_new and len(each.knobs[knob]) > 2 and attempt < _ATTEMPTS // 2 :]
                    settings[knob] = coverage.pick(topics, offered, freely=attempt > _STRICT_ATTEMPTS)
            knobs |= {(each.name, knob): settings[knob] for knob in each.knobs if knob in settings}
        return Steering(gpu, frozenset(names), knobs, options=self._options(kernel))

    def _options(self, kernel: Kernel) -> dict[str, int]:
        """By turns: room for any number of axes, and a ladder so short that these calls climb to its top."""
        if self._language != "opencl":
            return {}
        earlier = sum(each.kernel == kernel.name for each in self._found)
        turn = self._first_turn + self._subject.kernels.index(kernel) + earlier
        short = [size for size in (2, 4, 8, 16, 32) if 3 * size + self._limits.work // size**3 <= _MOST_ADDITIONS]
        return ({"RANK": 8} if turn % 3 == 0 else {}) | ({"RUNG_SIZE": short[0]} if short and turn % 4 < 2 else {})


def _settings(options: Sequence[str]) -> dict[str, int]:
    pairs = (option.removeprefix("-D").split("=", 1) for option in options)
    return {knob: int(setting) for knob, setting in pairs if setting.isdecimal()}


def _knobs_overruled(variant: Variant) -> int:
    """A planner takes some pinned knobs as wishes, which it meets only if the call allows."""
    steering = variant.steering
    built = [_settings(options) for name, options in variant.builds if name == variant.kernel]
    pinned = {knob: value for (name, knob), value in steering.knobs.items() if name == variant.kernel}
    pinned |= steering.options
    return min((sum(each.get(knob, value) != value for knob, value in pinned.items()) for each in built), default=0)


def _topics(kernel: str, knob: str, others: Mapping[str, int], statics: Statics, gpu: bool | None) -> list[Hashable]:
    """A knob's settings are spread over a kernel, over its other knobs' settings, and over the sizes of elements."""
    sizes = {each.bits for each in statics.types.values()}
    beside = [(kernel, knob, other) for other in others.items() if other[0] != knob]
    return [(kernel, knob), *beside, *((gpu, bits, knob) for bits in sizes for _ in range(_SIZE_WEIGHT))]


def _form(gpu: bool | None) -> str:
    return "gpu" if gpu else "cpu"
