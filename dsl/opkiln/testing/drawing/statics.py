"""Draws the part of a call that selects build options, so that each type and choice has its turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

from opkiln.ir.expressions import Const
from opkiln.ir.types import BY_NAME, Scalar
from opkiln.testing.drawing import cases, pools, solving
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.solving import Limits
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Choices, Statics

Option = TypeVar("Option", bound=Hashable)

_ATTEMPTS = 40


class Coverage:
    """Picks, of some options, one that has been used least."""

    def __init__(self, rng: Random, gpu: bool | None = None) -> None:
        self.rng, self._gpu = rng, gpu
        self.uses: Counter[Hashable] = Counter()

    def pick(self, topics: Sequence[Hashable], options: Sequence[Option], *, freely: bool = False) -> Option:
        uses = [sum(self.uses[topic, option] for topic in topics) for option in options]
        return self.rng.choice(
            [each for each, count in zip(options, uses, strict=True) if freely or count == min(uses)]
        )

    def pick_type(self, variable: str, options: Sequence[Scalar], *, freely: bool = False) -> Scalar:
        """Each form reads and writes each size of element by its own code, so sizes take turns as well as types."""
        if not freely:
            options = [each for each in options if not self.uses[variable, each]] or options
            uses = [self.uses[variable, each] + self.uses[variable, self._gpu, each.bits] for each in options]
            options = [each for each, count in zip(options, uses, strict=True) if count == min(uses)]
        return self.rng.choice(options)

    def note(self, statics: Statics, gpu: bool | None = None) -> None:
        self.uses.update([*statics.types.items(), *statics.choices.items()])
        self.uses.update((name, self._gpu if gpu is None else gpu, each.bits) for name, each in statics.types.items())


def domains_among(subject: Subject, among: Collection[Scalar]) -> dict[str, list[Scalar]] | None:
    """What each type variable may be. One that can be none of those types keeps its own, unless that goes for all."""
    variables = subject.op.definition.type_variables
    kept = {name: [each for each in own if BY_NAME[each] in among] for name, own in variables.items() if len(own) > 1}
    if kept and not any(kept.values()):
        return None
    return {name: [BY_NAME[each] for each in kept.get(name) or own] for name, own in variables.items()}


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
            if freely and isinstance(default, Const) and pools.happens(coverage.rng, 40):
                options = [default.value]
            choices[name] = coverage.pick([name], options, freely=freely)
    choices |= fixed
    if (domains := domains_among(subject, among)) is None:
        return None
    types = {name: coverage.pick_type(name, allowed, freely=freely) for name, allowed in domains.items()}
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
) -> PartialCall | None:
    """A small valid call with the `fixed` choices, and the least used statics that have one.

    Its own statics leave nothing open.
    """
    for attempt in range(_ATTEMPTS):
        statics = draw_statics(subject, coverage, among, fixed, freely=attempt > 2)
        if statics is None:
            return None
        if attempt % 2 and len(statics.types) > 1:
            # Where types must go together, the usual rule is that they are the same.
            first, domains = next(iter(statics.types.values())), subject.op.definition.type_variables
            types = {name: first if str(first) in domains[name] else own for name, own in statics.types.items()}
            statics = replace(statics, types=types)
        partial = solving.construct(subject.unknowns, statics, coverage.rng, limits, "small", restarts=2)
        if partial is not None and cases.outline(subject, partial):
            # A default that depends on the shapes would make a new build for each of them.
            settled = {name: partial.value(name) for name in subject.unknowns.static} | dict(fixed)
            return PartialCall(subject.unknowns, Statics(statics.types, settled), partial.choices, coverage.rng)
    return None
