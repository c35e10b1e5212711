"""Matches a callable's parameters to an op's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from opkiln import reference
from opkiln.testing.drawing import cases, strategies
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.subject import Subject

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_OUT = "out"


class Signature:
    """It gets arguments by keyword where it has parameters of the same names, and else in the op's order.

    It is given the outputs to write if it cannot be called without `out`, or without parameters of their names.
    """

    def __init__(self, subject: Subject, function: Callable[..., Any]) -> None:
        self._subject = subject
        names = [each.name for each in subject.checked.parameters]
        required = [each.name for each in subject.op.definition.parameters if each.required]
        try:
            own = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            # A built-in may not say what it takes.
            own = [Parameter(f"_{n}", Parameter.POSITIONAL_ONLY) for n in range(len(required))]
        self.outputs = [tensor.name for tensor in subject.checked.outputs]
        self.targets = self._targets(own, names, len(required))
        self._any_keyword = any(each.kind is each.VAR_KEYWORD for each in own)
        self._keywords = {each.name for each in own if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        slots = [each for each in own if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        self._positional: list[str] = []
        upcoming = iter(names)
        for slot in slots:
            if slot.name in self.targets:
                self._positional.append(slot.name)
                continue
            name = next(upcoming, None)
            if name is None or (slot.name in names and slot.kind is not slot.POSITIONAL_ONLY) or name in self._keywords:
                break
            if slot.default is not slot.empty and name not in required:
                break
            self._positional.append(name)
        if any(each.kind is each.VAR_POSITIONAL for each in own) and len(self._positional) == len(slots):
            self._positional += [name for name in upcoming if name in required or not self._any_keyword]
        lacking = [name for name in names if not self._takes(name)]
        if missing := [name for name in lacking if name in required]:
            raise TypeError(f"the implementation takes no {', '.join(missing)}, which {subject.name} needs")
        # Parameters that it does not have stay at their defaults.
        tensors = subject.unknowns.tensors
        self.fixed = {
            f"{name}.present" if name in tensors else name: False if name in tensors else None for name in lacking
        }

    def _targets(self, own: list[Parameter], names: list[str], required: int) -> list[str]:
        """In `add(x, y)` for the op `add(a, b) -> y`, `y` is an input: there are too few others."""
        named = [each for each in own if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        needed = {each.name for each in named if each.default is each.empty}.difference(names)
        if _OUT in needed and self.outputs:
            return [_OUT]
        return self.outputs if needed.issuperset(self.outputs) and len(named) >= required + len(self.outputs) else []

    def _takes(self, name: str) -> bool:
        return self._any_keyword or name in self._positional or not self._keywords.isdisjoint((name, f"{name}_"))

    def suits(self, case: Case) -> bool:
        """Whether it can be told the case's options. A type that has no default is known from `types=`."""
        told = {name for name in case.options if self._takes(self._subject.keywords[name])}
        defaulted = dict(self._subject.checked.type_defaults).keys() >= set(cases.open_variables(self._subject))
        return told.union(() if defaulted else ["dtype"]).issuperset(case.options)

    def keywords(self, case: Case, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every parameter of the op, with defaults filled in and scalars rounded to their types."""
        subject = self._subject
        given = strategies.host_keywords(subject, case, inputs)
        shaped = {name: reference.Shaped(each.shape, each.scale, each.zero_point) for name, each in case.inputs.items()}
        known = reference.infer(subject.checked, case.types, shaped | dict(case.settings), case.quantization).values
        scalars = subject.unknowns.parameters
        return {
            each.name: known.get(each.name) if each.name in scalars else None for each in subject.checked.parameters
        } | {name: value for name, value in given.items() if name not in scalars}

    def arguments(self, case: Case, tensors: Mapping[str, Any]) -> Arguments:
        """What it is called with. `tensors` has the inputs, and the outputs if it is given those."""
        given = self.keywords(case, {name: tensors[name] for name in case.inputs})
        if self.targets == [_OUT]:
            outputs = tuple(tensors[name] for name in self.outputs)
            given[_OUT] = outputs if len(outputs) > 1 else outputs[0]
        else:
            given |= {name: tensors[name] for name in self.targets}
        rest = {name: value for name, value in given.items() if name not in self._positional and self._takes(name)}
        spelled = {f"{name}_" if f"{name}_" in self._keywords else name: value for name, value in rest.items()}
        return tuple(given[name] for name in self._positional), spelled
