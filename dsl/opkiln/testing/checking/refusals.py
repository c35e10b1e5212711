"""Breaks valid calls, one thing at a time: the op must refuse exactly those that its spec refuses."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from opkiln.ir.types import BY_NAME
from opkiln.testing.checking import repro
from opkiln.testing.drawing import cases, pools
from opkiln.testing.drawing.arrangement import POISONS
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.running.findings import Tally
from opkiln_runtime import ArgumentError, Device, Tensor, layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.dtypes import CODES

_LARGEST = 1 << 20


def check_refusals(subject: Subject, origin: repro.Origin, device: Device, case: Case, rng: Random) -> Tally:
    """`case` is a valid call to start from. Nothing is built, unless the op takes a call that it should not."""
    tally = Tally()
    invalid = [(reason, case.keywords(subject, case.inputs) | changes) for reason, changes in _misuses(subject, case)]
    for neighbour in _neighbours(subject, case, rng):
        keywords = neighbour.keywords(subject, neighbour.inputs)
        try:
            outputs = cases.with_outputs(subject, neighbour).outputs.values()
        except ArgumentError as error:
            invalid.append((f"the spec says: {error}", keywords))
            continue
        modest = all(math.prod(size or 1 for size in each.shape) < _LARGEST for each in outputs)
        if modest and all(len(each.shape) <= pools.MAX_RANK for each in outputs):
            try:
                subject.op.plan(**keywords)
            except Exception as error:  # On a valid call, any error is a finding.
                problem = f"a call that the spec allows raised {type(error).__name__}: {error}"
                tally.failures.append(_report(subject, origin, problem, keywords))
                return tally
    for reason, keywords in invalid:
        if flaw := _refusal_problem(subject, device, case, keywords):
            tally.failures.append(_report(subject, origin, f"an invalid call {flaw} ({reason})", keywords))
            break
        tally.refusals += 1
    return tally


def _neighbours(subject: Subject, case: Case, rng: Random) -> Iterator[Case]:
    """Calls that differ in one shape or one parameter. Some are still valid."""
    for name, layout in case.inputs.items():
        shape = layout.shape
        shapes = [(2, *shape), (*shape, 2), shape[1:], ()]
        for axis, size in enumerate(shape):
            shapes += [(*shape[:axis], other, *shape[axis + 1 :]) for other in (size + 1, rng.choice((0, 1)))]
        for other in dict.fromkeys(shapes):
            if len(other) <= pools.MAX_RANK:
                changed = layouts.contiguous(layout.dtype, other, layout.scale, layout.zero_point)
                yield replace(case, inputs={**case.inputs, name: changed})
    for name, parameter in subject.unknowns.parameters.items():
        value = case.settings.get(name)
        others: list[Any] = []
        if parameter.kind == "int":
            others = [-9, -1, 0, 1, 2, 9, 1000]
        elif parameter.kind in ("ints", "perm"):
            value = tuple(value or (1,))
            position = rng.randrange(len(value))
            others = [value[1:], (*value, 1), (value[0],) * len(value)]
            others += [
                (*value[:position], each, *value[position + 1 :]) for each in (-2, -1, 0, value[position] + 1, 99)
            ]
        elif parameter.kind == "scalar" and parameter.type.at(case.types).kind == "float":
            others = [-1.0, 0.0, 0.3, 1000.0, math.nan]
        elif parameter.kind == "scalar" and parameter.type.at(case.types).kind == "integer":
            others = [0, 1, 100]
        yield from (replace(case, settings={**case.settings, name: other}) for other in others)


def _misuses(subject: Subject, case: Case) -> Iterator[tuple[str, dict[str, Any]]]:
    """Changes to a call's keywords that the signature alone rules out."""
    definition, out = subject.op.definition, subject.keywords["out"]
    for parameter in definition.parameters:
        name, declared = parameter.name, parameter.type or ""
        if parameter.required:
            yield f"{name} is missing", {name: None}
        if parameter.kind == "choice":
            yield f"{name} has no such choice", {name: "?" + parameter.choices[0]}
        if parameter.kind == "int":
            yield f"{name} is no integer", {name: 1.5}
        if name in case.inputs:
            domain = definition.type_variables.get(declared, (declared,))
            shared = any(
                each.type == declared and each.name in case.inputs.keys() - {name} for each in definition.parameters
            )
            wrong = [each for each in BY_NAME if each not in domain or (shared and each != case.inputs[name].dtype)]
            if wrong:
                yield f"{name} cannot be {wrong[-1]}", {name: layouts.contiguous(wrong[-1], case.inputs[name].shape)}
    if case.inout:
        yield "an op with `inout` takes no window", {subject.keywords["window"]: (slice(0, 1),)}
    if not case.outputs:
        yield "there is no output", {out: (case.inputs[case.inout[0]],)}
        return
    first, *rest = case.outputs.values()
    longer = layouts.contiguous(first.dtype, (*first.shape[:-1], 1 + sum(first.shape[-1:])), *first[4:])
    yield "out has the wrong shape", {out: (longer, *rest)}
    if first.shape:
        yield "a window has no step", {subject.keywords["window"]: (slice(0, None, 2),)}
    if first.shape and first.shape[0] > 1 and not definition.windows:
        yield "an op with `repeat` takes no partial window", {subject.keywords["window"]: (slice(0, 1),)}


def _refusal_problem(subject: Subject, device: Device, case: Case, keywords: Mapping[str, Any]) -> str | None:
    out = subject.keywords["out"]
    outputs = tuple(_poisoned(device, each) for each in keywords.get(out, case.outputs.values()))
    tensors = {name: _poisoned(device, each) for name, each in keywords.items() if isinstance(each, Layout)}
    # The plan comes first: with `out`, a call could be refused only because its result has another shape.
    for attempt, arguments in (
        (subject.op.plan, keywords),
        (subject.op, {**keywords, **tensors, out: outputs or None}),
    ):
        try:
            attempt(**arguments)
        except ArgumentError:
            continue
        except Exception as error:  # Any other error is a finding.
            return f"raised {type(error).__name__} in place of ArgumentError: {error}"
        return "was not refused"
    written = [*outputs, *(tensors[name] for name in case.inout if name in tensors)]
    untouched = all((each.numpy().reshape(-1).view(np.uint8) == POISONS[0]).all() for each in written)
    return None if untouched else "was refused, but only after a tensor was written"


def _poisoned(device: Device, layout: Layout) -> Tensor:
    held = Memory.held(layout)
    array = np.full(math.prod(layout.shape) * held.itemsize, POISONS[0], np.uint8).view(held).reshape(layout.shape)
    if layout.dtype in CODES:
        return device.tensor(array, scale=layout.scale, zero_point=layout.zero_point)
    return device.tensor(array)


def _report(subject: Subject, origin: repro.Origin, problem: str, keywords: Mapping[str, Any]) -> str:
    return f"{problem}\n\n{textwrap.indent(repro.plan_script(subject, origin, keywords), '    ')}"
