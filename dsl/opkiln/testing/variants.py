"""Chooses the few sets of build options that a check pays for, and finds calls that run on exactly those.

Planning is cheap and building is not. So every candidate call is planned first, and is kept only if it
launches the kernels that its variant stands for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, TypeVar

from opkiln.ir.types import BY_NAME, Scalar
from opkiln.testing import cases, chance, placement, solving, values
from opkiln.testing.cases import Case
from opkiln.testing.drafts import Draft
from opkiln.testing.placement import Placement
from opkiln.testing.rig import Build, Rig, builds_of
from opkiln.testing.solving import Limits
from opkiln.testing.subject import Kernel, Subject
from opkiln.testing.unknowns import Choices, Statics
from opkiln_runtime.abi import Launch
from opkiln_runtime.steering import Steering, steer

Option = TypeVar("Option", bound=Hashable)

_ATTEMPTS = 10
_CALLS_PER_CASE = 6
_SEARCH_SIZES = ("tiles", "round", "vectors", "long", "group")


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


class Coverage:
    """Picks, of some options, one that has been used least."""

    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.uses: Counter[Hashable] = Counter()

    def pick(self, topic: Hashable, options: Sequence[Option], *, freely: bool = False) -> Option:
        fewest = min(self.uses[topic, option] for option in options)
        return self.rng.choice([option for option in options if freely or self.uses[topic, option] == fewest])

    def note(self, statics: Statics) -> None:
        self.uses.update([*statics.types.items(), *statics.choices.items()])


def draw_statics(
    subject: Subject, coverage: Coverage, among: Collection[Scalar], fixed: Choices, *, freely: bool = False
) -> Statics | None:
    """Types and compiled-in parameters, the least used unless drawn `freely`. `const` ones are still open."""
    unknowns, choices = subject.unknowns, dict[str, Any]()
    for name in unknowns.static:
        parameter = unknowns.parameters.get(name)
        if parameter is None or parameter.kind in ("bool", "choice"):
            options: Sequence[Any] = parameter.choices if parameter and parameter.choices else (False, True)
            choices[name] = coverage.pick(name, options, freely=freely)
    choices |= fixed
    types = {}
    for name, domain in subject.op.definition.type_variables.items():
        allowed = [BY_NAME[each] for each in domain if BY_NAME[each] in among or len(domain) == 1]
        if not allowed:
            return None
        types[name] = coverage.pick(name, allowed, freely=freely)
    # One `dtype=` sets all the variables that no tensor fixes.
    present = {name: None for name in unknowns.tensors if choices.get(f"{name}.present", True)}
    together = cases.open_variables(subject, present)
    for name in together[1:]:
        if str(types[together[0]]) in subject.op.definition.type_variables[name]:
            types[name] = types[together[0]]
    return Statics(types, choices)


def valid_statics(
    subject: Subject, coverage: Coverage, among: Collection[Scalar], limits: Limits, fixed: Choices
) -> Draft | None:
    """A small valid call with the `fixed` choices, and the least used statics that have one.

    Its own statics leave nothing open.
    """
    for attempt in range(4 * _ATTEMPTS):
        statics = draw_statics(subject, coverage, among, fixed, freely=attempt > 2)
        if statics is None:
            return None
        if attempt % 2 and len(statics.types) > 1:
            # Where types must go together, the usual rule is that they are the same.
            first, domains = next(iter(statics.types.values())), subject.op.definition.type_variables
            types = {name: first if str(first) in domains[name] else own for name, own in statics.types.items()}
            statics = replace(statics, types=types)
        draft = solving.construct(subject.unknowns, statics, coverage.rng, limits, "small")
        if draft is not None and cases.outline(subject, draft):
            # A default that depends on the shapes would make a new build for each of them.
            settled = {name: draft.value(name) for name in subject.unknowns.static} | dict(fixed)
            return Draft(subject.unknowns, Statics(statics.types, settled), draft.choices, coverage.rng)
    return None


class Chooser:
    """Finds variants for one op, each as unlike the ones before as it can be."""

    def __init__(self, subject: Subject, where: str | None, seed: int, limits: Limits, among: Collection[Scalar]):
        self._subject, self._where, self._limits = subject, where, limits
        self._coverage = Coverage(Random(f"{seed} {subject.name}"))
        lacking = Rig(subject, subject.op, where).lacking
        self._among = [scalar for scalar in among if str(scalar) not in lacking]
        self.builds: set[Build] = set()
        self.unreached: list[Kernel] = []
        # Its witness is the first valid call on which the planner raised an error.
        self.unplannable: Variant | None = None

    def variants(self, wanted: Sequence[Kernel], budget: int, *, every_kernel: bool) -> Iterator[Variant]:
        """Each wanted kernel in turn, until `budget` builds are spent and, if asked, every one has been tried."""
        turns: list[Kernel | None] = [*wanted, *[None] * (len(wanted) == len(self._subject.kernels))]
        first_round = True
        while turns:
            for kernel in list(turns):
                reached = kernel is None or any(name == kernel.name for name, _ in self.builds)
                if len(self.builds) >= budget and (reached or not every_kernel):
                    turns.remove(kernel)
                elif first_round and reached and kernel is not None:
                    continue
                elif variant := self._find(kernel, _ATTEMPTS if reached else 3 * _ATTEMPTS):
                    yield variant
                else:
                    turns.remove(kernel)
                    self.unreached += [kernel] if kernel and not reached else []
            first_round = False
        self.unreached = [each for each in self.unreached if all(name != each.name for name, _ in self.builds)]

    def _find(self, kernel: Kernel | None, attempts: int) -> Variant | None:
        coverage, subject = self._coverage, self._subject
        # What has been tried in vain counts as used, but only for this search.
        trying = Coverage(coverage.rng)
        trying.uses = coverage.uses.copy()
        for attempt in range(attempts):
            draft = valid_statics(subject, trying, self._among, self._limits, {})
            if draft is None:
                return None
            trying.note(draft.statics)
            steering = self._steering(kernel, attempt)
            rig = Rig(subject, steer(subject.op, steering), self._where)
            for size in _SEARCH_SIZES:
                for _, case in _candidates(rig, draft.statics, coverage.rng, self._limits, size, "plain", None):
                    try:
                        launches = rig.plan(case).kernels
                    except Exception:  # Any error in planning a valid call is a finding.
                        self.unplannable = self.unplannable or Variant(draft.statics, steering, None, frozenset(), case)
                        continue
                    builds = builds_of(launches)
                    if any(kernel is None or name == kernel.name for name, _ in builds - self.builds):
                        self._note(draft.statics, steering, builds)
                        return Variant(draft.statics, steering, kernel.name if kernel else None, builds, case)
        return None

    def _note(self, statics: Statics, steering: Steering, builds: frozenset[Build]) -> None:
        names = {name for name, _ in builds}
        self.builds |= builds
        self._coverage.note(statics)
        self._coverage.uses.update(
            (("kernel", each.stage), each.name) for each in self._subject.kernels if each.name in names
        )
        self._coverage.uses.update(item for item in steering.knobs.items() if item[0][0] in names)

    def _steering(self, kernel: Kernel | None, attempt: int) -> Steering:
        coverage, kernels = self._coverage, self._subject.kernels
        if kernel is None:
            return Steering()
        gpu = kernel.form == "gpu" or (kernel.form == "any" and chance.happens(coverage.rng, 50))
        fitting = [each for each in kernels if each.form in ("any", "gpu" if gpu else "cpu")]
        names = {kernel.name}
        for stage in dict.fromkeys(each.stage for each in fitting if each.stage != kernel.stage):
            names.add(coverage.pick(("kernel", stage), [each.name for each in fitting if each.stage == stage]))
        if attempt % 2:
            # A schedule's later kernels run only behind its first.
            names |= {each.name for each in fitting if (each.stage, each.schedule) == (kernel.stage, kernel.schedule)}
        knobs = {
            (each.name, knob): coverage.pick((each.name, knob), list(settings), freely=attempt > 1)
            for each in fitting
            for knob, settings in each.knobs.items()
            # Some settings suit no small call, or no call of this type.
            if attempt < _ATTEMPTS // 2 or chance.happens(coverage.rng, 40)
        }
        return Steering(gpu, frozenset(names), knobs)


def _candidates(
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
        draft, case = self._accepted(size, style)
        astray = chance.happens(self._rng, 12)
        return cases.filled(self._rig.subject, draft, case, self._rng, kind, astray=astray)

    def _accepted(self, size: str, style: str) -> tuple[Draft, Case]:
        rig, variant, rng = self._rig, self._variant, self._rng
        for attempt in range(_CALLS_PER_CASE):
            like = rng.choice(self._kept) if attempt >= 2 else None
            wanted = size if attempt < _CALLS_PER_CASE - 2 else rng.choice(_SEARCH_SIZES)
            for draft, case in _candidates(rig, variant.statics, rng, self.limits, wanted, style, like):
                try:
                    launches = rig.plan(case).kernels
                except Exception:  # Running the case reports it.
                    return draft, case
                if variant.accepts(launches) and (launches or size == "empty"):
                    self._kept += [case] * bool(launches)
                    return draft, case
        case = rng.choice(self._kept)
        return Draft(rig.subject.unknowns, variant.statics, case.choices, rng), case
