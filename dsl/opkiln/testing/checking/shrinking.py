"""The smaller and plainer calls within a failing one. Hypothesis searches them for the least that fails alike.

Each family of calls is some lists of options, each from the simplest to the case's own, and a function that makes a
call from one of each.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from random import Random
from typing import Any

import numpy as np

from opkiln.ir.program import Range
from opkiln.reference.formats import bits_of
from opkiln.testing.drawing import cases, engine, solving
from opkiln.testing.drawing.arrangement import View
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Statics
from opkiln.testing.drawing.values import Array, period
from opkiln.testing.running.findings import Finding

Family = tuple[Sequence[Sequence[Any]], Callable[[list[Any]], Case | None]]

_TRIES = 500
_REPAIRS = 25


def shrunk(
    subject: Subject, statics: Statics, case: Case, finding: Finding, test: Callable[[Case], Finding | None]
) -> tuple[Case, Finding]:
    """`test` gives a case's finding, or None if it passes or cannot be run."""
    found: dict[bytes, Finding | None] = {_identity(case): finding}

    def fails(make: Callable[[list[Any]], Case | None], picks: list[Any]) -> bool:
        candidate = make(picks) if len(found) < _TRIES else None
        if candidate is None:
            return False
        if (key := _identity(candidate)) not in found:
            found[key] = test(candidate)
        return (own := found[key]) is not None and own.kind == finding.kind

    # Tensors are cut at one end and then at the other, which closes in on an element that matters.
    for from_end in (False, True, False, True):
        start = _identity(case)
        families: tuple[Callable[[Case], Family], ...] = (
            _arrangements,
            partial(_calls, subject, statics, from_end),
            partial(_contents, subject, from_end),
        )
        for family in families:
            options, make = family(case)
            picks = engine.simplest(options, partial(fails, make))
            case = (picks and make(picks)) or case
        if from_end and _identity(case) == start:
            break
    # The guards go last, and only if nothing has strayed into them. It would land in the process's own memory.
    bare = replace(case, arrangement=replace(case.arrangement, guard=0))
    if finding.kind != "stray" and (own := test(bare)) and own.kind == finding.kind:
        return bare, own
    return case, found[_identity(case)] or finding


def _identity(case: Case) -> bytes:
    text = repr((case.inputs, case.settings, case.options, case.arrangement))
    return hashlib.sha256(b"".join([text.encode(), *(each.tobytes() for each in case.data.values())])).digest()


def _ending_in(own: Any, *simpler: Any) -> list[Any]:
    """The options that come before `own`, if it is among them, and then itself."""
    return [*simpler[: simpler.index(own) if own in simpler else None], own]


def _up_to(size: int) -> list[int]:
    """Sizes from 1, in steps that are finest at both ends."""
    ladder = {*range(34), *(size * step // 32 for step in range(32)), *range(size - 16, size + 1)}
    return sorted(each for each in ladder if 0 < each <= size)


def _arrangements(case: Case) -> Family:
    now, traits = case.arrangement, fields(View)
    options = [_ending_in(now.shared, None), _ending_in(now.margins, ())]
    options += [_ending_in(getattr(view, each.name), each.default) for view in now.views.values() for each in traits]

    def make(picks: list[Any]) -> Case:
        shared, margins, *rest = picks
        views = {name: View(*rest[at * len(traits) :][: len(traits)]) for at, name in enumerate(now.views)}
        return case.arranged(replace(now, views=views, margins=margins, shared=shared))

    return options, make


def _calls(subject: Subject, statics: Statics, from_end: bool, case: Case) -> Family:
    """The solver mends what a change breaks. A size of None drops an axis, and a parameter of None is left out."""
    unknowns = subject.unknowns
    own = PartialCall(unknowns, statics, case.choices, Random(0))
    lengths = solving.lengths(own)
    others = [name for name in own.choices if name not in statics.choices and name not in unknowns.sizes]
    options: list[list[Any]] = [_plainer(name, own.choices[name], name in unknowns.defaults) for name in others]
    for name, position, size in lengths:
        least = [0] if name not in unknowns.sizes else [None] * (position is not None)
        options.append(_ending_in(size, *least, *_up_to(size)))

    def make(picks: list[Any]) -> Case | None:
        changes: dict[str, Any] = {}
        for (name, position, size), pick in zip(lengths, picks[len(others) :], strict=True):
            if pick != size:
                old = changes.get(name, own.value(name))
                changes[name] = pick if position is None else (*old[:position], pick, *old[position + 1 :])
        for name, value in changes.items():
            changes[name] = tuple(each for each in value if each is not None) if isinstance(value, tuple) else value
        changes |= {name: pick for name, pick in zip(others, picks, strict=False) if pick is not own.choices[name]}
        rng = Random(0)
        smaller = solving.repair(own.changed(changes, rng), rng, tuple(changes), _REPAIRS)
        outline = cases.outline(subject, smaller) if smaller and _bulk(smaller) <= _bulk(own) else None
        if not outline or (case.arrangement.margins and len({each.shape for each in outline.outputs.values()}) > 1):
            return None
        data = {name: _cropped(case.data[name], each.shape, from_end) for name, each in outline.inputs.items()}
        return replace(outline, data=data).arranged(case.arrangement)

    return options, make


def _bulk(call: PartialCall) -> tuple[int, int]:
    shapes = [call.shape(name) for name in (*call.unknowns.tensors, *call.unknowns.outputs)]
    return sum(math.prod(size or 1 for size in shape) for shape in shapes), sum(map(len, shapes))


def _plainer(name: str, value: Any, has_default: bool) -> list[Any]:
    if value is None or name.endswith(".present"):
        return [value]
    simpler: list[Any] = [None] * has_default
    if isinstance(value, tuple):
        simpler += [tuple(min(item, most) for item in value) for most in (0, 1, 2)]
    elif isinstance(value, float):
        simpler.append(1.0)
    elif not isinstance(value, bool):
        simpler += [0] if name.endswith(".zero_point") else [0, int(value / 2)]
    return _ending_in(value, *simpler)


def _cropped(array: Array, shape: tuple[int, ...], from_end: bool) -> Array:
    if array.ndim == len(shape) and all(new <= old for new, old in zip(shape, array.shape, strict=True)):
        box = [slice(old - new, old) if from_end else slice(new) for new, old in zip(shape, array.shape, strict=True)]
        return np.array(array[tuple(box)], order="C")
    return np.array(np.resize(array, shape), order="C")


def _contents(subject: Subject, from_end: bool, case: Case) -> Family:
    """For each tensor: the values that it repeats, and how many of its elements differ from a filler."""
    flats = {name: array.ravel() for name, array in case.data.items() if array.size}
    # Only its own values are known to be allowed in a tensor that has a range.
    free = {name for name in flats if subject.unknowns.tensors[name].range == Range()}
    options: list[list[Any]] = []
    for name, flat in flats.items():
        options += [_runs(flat, name in free), _up_to(flat.size) if period(flat) == flat.size else [flat.size]]

    def make(picks: list[Any]) -> Case:
        data = dict(case.data)
        for (name, flat), run, count in zip(flats.items(), picks[::2], picks[1::2], strict=True):
            values = np.resize(run, flat.size)
            if run.size == flat.size:
                cleared = slice(flat.size - count) if from_end else slice(count, None)
                values[cleared] = 0 if name in free else flat[0]
            data[name] = values.reshape(data[name].shape)
        return replace(case, data=data).arranged(case.arrangement)

    return options, make


def _runs(flat: Array, is_free: bool) -> list[Array]:
    runs = [np.array(each).astype(flat.dtype) for each in ([0], [1], [1, 2, 3, 4, 5, 6, 7], [-1]) if is_free]
    runs += [flat[:length] for length in (1, 7, 61) if length < flat.size]
    if is_free and flat.dtype.kind not in "iub":
        with np.errstate(all="ignore"):
            runs.append(np.rint(flat.astype(np.float64)).astype(flat.dtype))
    same = (at for at, run in enumerate(runs) if np.array_equal(bits_of(np.resize(run, flat.size)), bits_of(flat)))
    return [*runs[: next(same, None)], flat]
