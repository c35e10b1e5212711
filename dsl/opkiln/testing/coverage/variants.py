"""Chooses the few sets of build options that a check pays for, so that they cover every kernel and type."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random

from opkiln.ir.types import Scalar
from opkiln.testing.coverage.pins import Pins, overruled
from opkiln.testing.coverage.search import FEW_TURNS, Search, Sighting
from opkiln.testing.coverage.streams import SEARCH_SIZES, Variant, affordable, candidates
from opkiln.testing.drawing import cases, pools
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.solving import Limits
from opkiln.testing.drawing.statics import Coverage, valid_statics
from opkiln.testing.drawing.subject import Kernel, Subject
from opkiln.testing.drawing.unknowns import Statics
from opkiln.testing.running.harness import Build, Harness, builds_of
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering, steer

# Later attempts pin fewer knobs and keep closer to a call that is known to work. The last takes any cost.
# The first few hold out for a build that has all the settings that they pin.
_ATTEMPTS, _STRICT_ATTEMPTS = 10, 2
# An attempt tries this many calls, divided by the op's kernels, since an op with more is slower to plan.
_CALLS = 130
_SIZES = (*SEARCH_SIZES, "longest", "vector", "tile")
_ARRANGEMENTS = 3


class Chooser:
    """Finds variants for one op, each as unlike the ones before as it can be."""

    def __init__(self, subject: Subject, where: str | None, seed: int, limits: Limits, among: Collection[Scalar]):
        self._subject, self._where, self._limits = subject, where, limits
        self._coverage = Coverage(Random(f"{seed} {subject.name}"))
        harness = Harness(subject, subject.op, where)
        self._among = [scalar for scalar in among if str(scalar) not in harness.lacking]
        # A CPU form keeps so much for each work-item that it would exhaust a GPU.
        # A CPU whose driver is given GPU forms, as rusticl is, can take minutes to build a CPU form.
        kind, traits = harness.device.kind, harness.device._traits
        self._gpu_forms_only = kind == "gpu" or (kind == "cpu" and traits.target.gpu)
        forms = (True,) if self._gpu_forms_only else (False, True)
        self._search = Search(harness, where, forms, Random(f"{seed} {subject.name} scout"), limits, self._among)
        is_opencl = harness.device._traits.target.language == "opencl"
        self._pins = Pins(subject, self._coverage, limits.work if is_opencl else None)
        self._found: list[Variant] = []
        self.builds: set[Build] = set()
        self.unreached: list[Kernel] = []
        # Its witness is the first valid call on which the planner raised an error.
        self.unplannable: Variant | None = None
        # Why the device first refused a valid call.
        self.refusal: str | None = None

    @property
    def found_calls(self) -> bool:
        return bool(self._search.seen)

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
            kernel = first_round.pop(0) if is_first else max(turns, key=self._pins.need)
            reached = kernel is None or any(name == kernel.name for name, _ in self.builds)
            if is_first and reached and (kernel or len(self.builds) >= budget):
                continue
            if variant := self._find(kernel, len(self.builds) >= budget // 2 and not reached):
                yield self._noted(variant)
            else:
                turns.remove(kernel)
                self.unreached += [kernel] if kernel and not reached else []
        self.unreached = [each for each in self.unreached if all(name != each.name for name, _ in self.builds)]
        self.refusal = self.refusal or self._search.refusal
        if self._search.unplannable and not self.unplannable:
            steering, sighting = self._search.unplannable
            self.unplannable = Variant(sighting.statics, steering, None, frozenset(), sighting.case)

    def for_bystanders(self, wanted: Sequence[Kernel]) -> Iterator[Variant]:
        """One for each kernel that only another kernel's variant builds. Few of those cases may launch it."""
        for kernel in wanted:
            having = [each for each in self._found if any(name == kernel.name for name, _ in each.builds)]
            if len(having) == 1 and having[0].kernel != kernel.name and (variant := self._find(kernel, True)):
                yield self._noted(variant)

    def _noted(self, variant: Variant) -> Variant:
        self._found.append(variant)
        self.builds |= variant.builds
        self._coverage.note(variant.statics, variant.steering.gpu)
        self._pins.note(variant)
        return variant

    def _find(self, kernel: Kernel | None, thrifty: bool) -> Variant | None:
        """A `thrifty` search starts from earlier variants, so that an op's other stages need no new builds."""
        rng = self._coverage.rng
        gpu = self._gpu_forms_only or (
            pools.happens(rng, 50) if not kernel or kernel.form == "any" else kernel.form == "gpu"
        )
        known = self._search.sighting(kernel) if kernel else None
        if kernel and not known:
            return None
        # What has been tried in vain counts as used, but only for this search.
        trying = Coverage(rng, gpu)
        trying.uses = self._coverage.uses.copy()
        bases = self._bases(kernel, gpu) if kernel and thrifty else []
        for attempt in range(_ATTEMPTS):
            base = bases[attempt % len(bases)] if bases and attempt < _ATTEMPTS // 2 else None
            # A stage may run in only one of the forms, even if its kernel suits both.
            gpu = known.gpu if known and attempt >= _ATTEMPTS // 2 else gpu
            statics = base.statics if base else self._statics(trying, known, attempt)
            if statics is None:
                continue
            steering = Steering()
            if kernel:
                percent = 100 - 100 * attempt // (_ATTEMPTS - 1)
                steering = self._pins.steering(kernel, statics, gpu, percent, freely=attempt > _STRICT_ATTEMPTS)
                steering = self._pins.grafted(base.steering, steering, kernel) if base else steering
            found = self._witnessed(kernel, statics, steering, known, at_any_cost=attempt == _ATTEMPTS - 1)
            variant = self._best(found, thrifty=base is not None)
            if variant and (attempt >= _STRICT_ATTEMPTS or not overruled(variant)):
                return variant
        return None

    def _best(self, variants: Iterator[Variant], *, thrifty: bool) -> Variant | None:
        """The one whose kernel keeps to the most of its pinned knobs and, if `thrifty`, takes the fewest new builds."""
        best, least = None, math.inf
        for variant in variants:
            cost = overruled(variant) + thrifty * (len(variant.builds - self.builds) - 1)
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
        fixed = {name: value for name, value in choices if pools.happens(trying.rng, share)}
        partial = valid_statics(self._subject, trying, self._among, self._limits, fixed)
        if partial:
            trying.note(partial.statics)
        return partial.statics if partial else None

    def _bases(self, kernel: Kernel, gpu: bool) -> list[Variant]:
        """The earlier variants that run a kernel's stage in its form, among others."""
        stage = {each.name for each in self._subject.kernels if each.stage == kernel.stage}
        fitting = [each for each in self._found if each.steering.gpu == gpu]
        return [each for each in fitting if len(each.builds) > 1 and any(name in stage for name, _ in each.builds)]

    def _witnessed(
        self, kernel: Kernel | None, statics: Statics, steering: Steering, known: Sighting | None, *, at_any_cost: bool
    ) -> Iterator[Variant]:
        """The variant, with each call that is found to make it launch a new build of the kernel."""
        harness = Harness(self._subject, steer(self._subject.op, steering), self._where)
        stage = {each.name for each in self._subject.kernels if kernel is None or each.stage == kernel.stage}
        idle = 0
        for arranged in self._calls(harness, statics, known):
            for case in arranged:
                try:
                    launches = harness.plan(case).kernels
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

    def _calls(self, harness: Harness, statics: Statics, known: Sighting | None) -> Iterator[Iterator[Case]]:
        """Each call in a few arrangements: the known one if it is valid with these statics, and new ones like it."""
        rng, like = self._coverage.rng, known.case if known else None
        limits = replace(self._limits, turns=FEW_TURNS)
        if like:
            partial = PartialCall(self._subject.unknowns, statics, like.choices_for(self._subject, statics), rng)
            case = (
                None if partial.problems or not self._limits.admit(partial) else cases.outline(self._subject, partial)
            )
            if case and case.inputs.keys() == like.inputs.keys():
                shared = like.arrangement.shared if case.types == like.types and harness.may_share else None
                yield iter([replace(case, arrangement=replace(like.arrangement, shared=shared))])
        # Rows that are padded to whole vectors keep their axes apart, and still suit the widest reads.
        turns = zip(cycle(_SIZES), cycle(("like", "apart", "reversed")))
        for size, style in islice(turns, max(_CALLS // len(self._subject.kernels), 6)):
            found = candidates(harness, statics, rng, limits, size, style, like, like.arrangement.views if like else {})
            yield (case for _, case in islice(found, _ARRANGEMENTS))
