"""Holds a Python callable to a spec."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import numpy as np

from opkiln import reference
from opkiln.ir.types import Scalar
from opkiln.testing.checking import repro
from opkiln.testing.checking.settings import Settings
from opkiln.testing.checking.shrinking import shrunk
from opkiln.testing.drawing import arrangement, cases, engine, solving, strategies, values
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Statics
from opkiln.testing.running.findings import Finding, Outcome, Tally
from opkiln.testing.running.harness import judge
from opkiln_runtime.host import HostTensor, as_array

Filter = Callable[[Mapping[str, Any]], bool]

_STATICS = 40
_SHORT_SEQUENCE = 3


class Implementation:
    """A callable, and the way in which it takes an op's arguments.

    It gets them by keyword where it has parameters of the same names, and else in the signature's order.
    """

    def __init__(self, subject: Subject, function: Callable[..., Any], where: Filter | None) -> None:
        self._subject, self._function, self._where = subject, function, where
        names = [each.name for each in subject.checked.parameters]
        required = [each.name for each in subject.op.definition.parameters if each.required]
        try:
            own = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            # A built-in may not say what it takes.
            own = [inspect.Parameter(f"_{n}", inspect.Parameter.POSITIONAL_ONLY) for n in range(len(required))]
        self._any_keyword = any(each.kind is each.VAR_KEYWORD for each in own)
        self._keywords = {each.name for each in own if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        slots = [each for each in own if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        self._positional: list[str] = []
        for name, slot in zip(names, slots, strict=False):
            if (slot.name in names and slot.kind is not slot.POSITIONAL_ONLY) or name in self._keywords:
                break
            if slot.default is not slot.empty and name not in required:
                break
            self._positional.append(name)
        if any(each.kind is each.VAR_POSITIONAL for each in own) and len(self._positional) == len(slots):
            self._positional = names[: max(len(slots), len(required))] if self._any_keyword else names
        lacking = [name for name in names if not self._takes(name)]
        if missing := [name for name in lacking if name in required]:
            raise TypeError(f"the implementation takes no {', '.join(missing)}, which {subject.name} needs")
        # Parameters that it does not have stay at their defaults.
        tensors = subject.unknowns.tensors
        self.fixed = {
            f"{name}.present" if name in tensors else name: False if name in tensors else None for name in lacking
        }

    def _takes(self, name: str) -> bool:
        return self._any_keyword or name in self._positional or not self._keywords.isdisjoint((name, f"{name}_"))

    def _arguments(self, case: Case, statics: Statics, tensors: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every parameter, with defaults filled in and scalars rounded to their types."""
        given = strategies.host_keywords(self._subject, case, tensors)
        known = reference.infer(self._subject.checked, statics.types, case.arguments, case.quantization).values
        names = [each.name for each in self._subject.checked.parameters]
        return {name: known.get(name) if name in self._subject.unknowns.parameters else None for name in names} | {
            name: value for name, value in given.items() if name not in self._subject.unknowns.parameters
        }

    def _split(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = {name: value for name, value in arguments.items() if name not in self._positional and self._takes(name)}
        spelled = {f"{name}_" if f"{name}_" in self._keywords else name: value for name, value in rest.items()}
        return tuple(arguments[name] for name in self._positional), spelled

    def run(self, case: Case, statics: Statics) -> Outcome | None:
        """None if the caller's filter leaves the case out."""
        arguments = self._arguments(case, statics)
        if self._where is not None and not self._where(arguments):
            return None
        positional, keywords = self._split(arguments)
        try:
            with np.errstate(all="ignore"):
                returned = self._function(*positional, **keywords)
        except Exception as error:  # On a valid call, any error is a finding.
            return Outcome(Finding("error", f"a valid call raised {type(error).__name__}: {error}"))
        several = isinstance(returned, tuple | list) and not isinstance(returned, HostTensor)
        found = list(returned) if several else [returned]
        if len(found) != len(case.outputs):
            return Outcome(Finding("inference", f"it gave {len(found)} results, not {', '.join(case.outputs)}"))
        evaluation, results = cases.evaluate(self._subject, case), {}
        for (name, output), each in zip(evaluation.outputs.items(), found, strict=True):
            expected = output.array
            array = results[name] = _as_array(each, expected.dtype)
            if (array.shape, array.dtype) != (expected.shape, expected.dtype):
                text = f"{name} is {array.dtype}{list(array.shape)}, not {expected.dtype}{list(expected.shape)}"
                return Outcome(Finding("inference", text))
        return judge(self._subject, case, results, evaluation)

    def report(self, case: Case, statics: Statics, finding: Finding) -> str:
        def test(candidate: Case) -> Finding | None:
            outcome = None if strategies.may_fault(self._subject, candidate) else self.run(candidate, statics)
            return outcome.finding if outcome else None

        case, finding = shrunk(self._subject, statics, case, finding, test)
        positional, keywords = self._split(self._arguments(case, statics, repro.variables(case)))
        script = repro.host_script(case, repro.call_text(keywords, positional), finding)
        return f"the implementation: {finding.text}\n\n{textwrap.indent(script, '    ')}"


def _as_array(result: Any, expected: np.dtype[Any]) -> values.Array:
    if isinstance(result, HostTensor):
        return result.array
    # A Python number has no type of its own.
    plain = isinstance(result, bool | int | float) and not isinstance(result, np.generic)
    if plain and np.can_cast(type(result), expected, "same_kind"):
        return np.asarray(result).astype(expected)
    return np.asarray(result) if plain or result is None else as_array(result)


def check_implementation(
    subject: Subject,
    function: Callable[..., Any],
    settings: Settings,
    types: Collection[Scalar] | None,
    where: Filter | None,
) -> Tally:
    implementation, limits = Implementation(subject, function, where), settings.limits(subject)
    choices = strategies.host_statics(subject, types, _STATICS, settings.seed, limits, implementation.fixed)
    rng, tally = Random(f"{settings.seed} {subject.name}"), Tally()
    for number in range(settings.examples):
        statics, size, kind = choices[number % len(choices)], rng.choice(solving.SIZES), rng.choice(values.KINDS)
        # Many libraries take no negative strides, and a spec says nothing of layouts.
        make = partial(strategies.host_case, subject, statics, limits=limits, size=size, kind=kind)
        case = engine.drawn(partial(make, style=arrangement.STYLES[0]), f"{settings.seed} {subject.name} {number}")
        outcome = implementation.run(case, statics) if case else None
        if case is None or outcome is None:
            continue
        tally.count(outcome)
        if outcome.finding:
            tally.failures.append(implementation.report(case, statics, outcome.finding))
            break
        if outcome.inconclusive and PartialCall(subject.unknowns, statics, case.choices, rng).turns > _SHORT_SEQUENCE:
            limits = replace(limits, turns=_SHORT_SEQUENCE)
    if where is not None and not tally.cases:
        raise ValueError(f"{subject.name}: where= left out every call")
    tally.conclude()
    return tally
