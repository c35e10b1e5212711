"""Chooses the few sets of build options that a check pays for, so that they cover every kernel and type."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from random import Random
from typing import Any, TypeVar

from opkiln.ir.expressions import Const
from opkiln.ir.types import BY_NAME, Scalar
from opkiln.testing import cases, chance, solving
from opkiln.testing.drafts import Draft
from opkiln.testing.rig import Build, Rig, builds_of
from opkiln.testing.solving import Limits
from opkiln.testing.streams import SEARCH_SIZES, Variant, affordable, candidates
from opkiln.testing.subject import Kernel, Subject
from opkiln.testing.unknowns import Choices, Statics
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering, steer

Option = TypeVar("Option", bound=Hashable)

_ATTEMPTS = 10
# An op with more kernels is slow to plan, and has many that no call reaches. The search for each is cut short.
_MANY_KERNELS = 80
_FEW_PLACEMENTS = 3


class Coverage:
    """Picks, of some options, one that has been used least."""

    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.uses: Counter[Hashable] = Counter()

    def pick(self, topics: Sequence[Hashable], options: Sequence[Option], *, freely: bool = False) -> Option:
        uses = [sum(self.uses[topic, option] for topic in topics) for option in options]
        return self.rng.choice(
            [each for each, count in zip(options, uses, strict=True) if freely or count == min(uses)]
        )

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
            default = unknowns.defaults.get(name)
            # A default is the likeliest value to go with any types.
            if freely and isinstance(default, Const) and chance.happens(coverage.rng, 40):
                options = [default.value]
            choices[name] = coverage.pick([name], options, freely=freely)
    choices |= fixed
    types = {}
    for name, domain in subject.op.definition.type_variables.items():
        allowed = [BY_NAME[each] for each in domain if BY_NAME[each] in among or len(domain) == 1]
        if not allowed:
            return None
        types[name] = coverage.pick([name], allowed, freely=freely)
    # One `dtype=` sets all the variables that no tensor has.
    together = cases.open_variables(subject)
    for name in together[1:]:
        if str(types[together[0]]) in subject.op.definition.type_variables[name]:
            types[name] = types[together[0]]
    # One that only absent tensors have keeps its default.
    definition = subject.op.definition
    given = {each.type for each in definition.parameters if choices.get(f"{each.name}.present", True)}
    for name, domain in definition.type_variables.items():
        if name not in given and name not in together:
            usual = dict(definition.type_defaults).get(name, "f32" if "f32" in domain else domain[0])
            types[name] = types.get(usual) or BY_NAME[usual]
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
        draft = solving.construct(subject.unknowns, statics, coverage.rng, limits, "small", restarts=2)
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
        rig = Rig(subject, subject.op, where)
        self._among = [scalar for scalar in among if str(scalar) not in rig.lacking]
        # A CPU form keeps so much for each work-item that it would exhaust a GPU.
        self._gpu_forms_only = rig.device.kind == "gpu"
        self._is_large = len(subject.kernels) > _MANY_KERNELS
        self._found: list[Variant] = []
        self.builds: set[Build] = set()
        self.unreached: list[Kernel] = []
        # Its witness is the first valid call on which the planner raised an error.
        self.unplannable: Variant | None = None
        # Why the device first refused a valid call.
        self.refusal: str | None = None

    def variants(self, wanted: Sequence[Kernel], budget: int, *, every_kernel: bool) -> Iterator[Variant]:
        """Each wanted kernel in turn, until `budget` builds are spent and, if asked, every one has been tried."""
        turns: list[Kernel | None] = [*wanted, *[None] * (len(wanted) == len(self._subject.kernels))]
        turns = [each for each in turns if not (each and each.form == "cpu" and self._gpu_forms_only)]
        first_round = True
        while turns:
            for kernel in list(turns):
                reached = kernel is None or any(name == kernel.name for name, _ in self.builds)
                if len(self.builds) >= budget and (reached or not every_kernel):
                    turns.remove(kernel)
                elif first_round and reached and kernel is not None:
                    continue
                elif variant := self._find(
                    kernel,
                    _ATTEMPTS if reached or self._is_large else 3 * _ATTEMPTS,
                    len(self.builds) >= budget // 2 and not reached,
                ):
                    yield variant
                else:
                    turns.remove(kernel)
                    self.unreached += [kernel] if kernel and not reached else []
            first_round = False
        self.unreached = [each for each in self.unreached if all(name != each.name for name, _ in self.builds)]

    def _find(self, kernel: Kernel | None, attempts: int, thrifty: bool) -> Variant | None:
        """A `thrifty` search starts from earlier variants, so that an op's other stages need no new builds."""
        # What has been tried in vain counts as used, but only for this search.
        trying = Coverage(self._coverage.rng)
        trying.uses = self._coverage.uses.copy()
        bases = self._bases(kernel) if kernel and thrifty else []
        # A large op's search is short, so its last few attempts already take a call of any cost.
        affordable_attempts = _ATTEMPTS - 3 if self._is_large else _ATTEMPTS
        for attempt in range(attempts):
            if kernel and bases and attempt < _ATTEMPTS:
                base = bases[attempt % len(bases)]
                statics = base.statics
                steering = self._grafted(base.steering, self._steering(kernel, statics, attempt), kernel)
            elif draft := valid_statics(self._subject, trying, self._among, self._limits, {}):
                statics, steering = draft.statics, self._steering(kernel, draft.statics, attempt)
                trying.note(statics)
            else:
                return None
            if variant := self._witnessed(kernel, statics, steering, at_any_cost=attempt >= affordable_attempts):
                self._note(variant)
                return variant
        return None

    def _bases(self, kernel: Kernel) -> list[Variant]:
        """The earlier variants that run a kernel's stage in its form, among others."""
        stage = {each.name for each in self._subject.kernels if each.stage == kernel.stage}
        fitting = [each for each in self._found if each.kernel and kernel.form in ("any", _form(each.steering.gpu))]
        return [each for each in fitting if len(each.builds) > 1 and any(name in stage for name, _ in each.builds)]

    def _grafted(self, base: Steering, own: Steering, kernel: Kernel) -> Steering:
        """`base`, but for a kernel's stage."""
        stage = {each.name for each in self._subject.kernels if each.stage == kernel.stage}
        names = ((base.kernels or frozenset()) - stage) | ((own.kernels or frozenset()) & stage)
        knobs = {key: value for key, value in base.knobs.items() if key[0] not in stage}
        return Steering(base.gpu, names, knobs | {key: value for key, value in own.knobs.items() if key[0] in stage})

    def _witnessed(
        self, kernel: Kernel | None, statics: Statics, steering: Steering, *, at_any_cost: bool
    ) -> Variant | None:
        """The variant, if some call makes it launch a new build of the kernel."""
        rig = Rig(self._subject, steer(self._subject.op, steering), self._where)
        stage = {each.name for each in self._subject.kernels if kernel is None or each.stage == kernel.stage}
        for size in (*SEARCH_SIZES, "longest", "longest"):
            found = candidates(rig, statics, self._coverage.rng, self._limits, size, "plain", None)
            for _, case in islice(found, _FEW_PLACEMENTS if self._is_large else None):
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
                    return Variant(statics, steering, kernel.name if kernel else None, builds, case)
                # Whether a stage runs does not depend on layouts.
                if stage.isdisjoint(name for name, _ in builds):
                    break
        return None

    def _note(self, variant: Variant) -> None:
        statics, steering, builds = variant.statics, variant.steering, variant.builds
        self._found.append(variant)
        names = {name for name, _ in builds}
        self.builds |= builds
        self._coverage.note(statics)
        self._coverage.uses.update(
            (("kernel", each.stage), each.name) for each in self._subject.kernels if each.name in names
        )
        for (name, knob), setting in steering.knobs.items():
            if name in names:
                self._coverage.uses.update((topic, setting) for topic in _topics(name, knob, statics, steering.gpu))

    def _steering(self, kernel: Kernel | None, statics: Statics, attempt: int) -> Steering:
        coverage, kernels = self._coverage, self._subject.kernels
        if kernel is None:
            return Steering()
        gpu = kernel.form == "gpu" or (kernel.form == "any" and chance.happens(coverage.rng, 50))
        gpu = gpu or self._gpu_forms_only
        fitting = [each for each in kernels if each.form in ("any", _form(gpu))]
        names = {kernel.name}
        for stage in dict.fromkeys(each.stage for each in fitting if each.stage != kernel.stage):
            names.add(coverage.pick([("kernel", stage)], [each.name for each in fitting if each.stage == stage]))
        if attempt % 2:
            # A schedule's later kernels run only behind its first.
            names |= {each.name for each in fitting if (each.stage, each.schedule) == (kernel.stage, kernel.schedule)}
        knobs = {
            (each.name, knob): coverage.pick(_topics(each.name, knob, statics, gpu), settings, freely=attempt > 1)
            for each in fitting
            for knob, settings in each.knobs.items()
            # Some settings suit no small call, or no call of this type.
            if attempt < _ATTEMPTS // 2 or chance.happens(coverage.rng, 40)
        }
        return Steering(gpu, frozenset(names), knobs)


def _topics(kernel: str, knob: str, statics: Statics, gpu: bool | None) -> list[Hashable]:
    """A knob's settings are spread over each kernel, and over the reads and writes that each form has for a size."""
    return [(kernel, knob), *((gpu, bits, knob) for bits in {each.bits for each in statics.types.values()})]


def _form(gpu: bool | None) -> str:
    return "gpu" if gpu else "cpu"
