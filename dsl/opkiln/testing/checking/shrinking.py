"""Makes a failing case small and plain, while it still fails in the same way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from random import Random
from typing import Any

import numpy as np

from opkiln.ir.program import Range
from opkiln.reference.formats import bits_of
from opkiln.testing.drawing import cases, solving
from opkiln.testing.drawing.arrangement import View
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Choices, Statics
from opkiln.testing.drawing.values import Array
from opkiln.testing.running.findings import Finding

_TRIES = 500
_ROUNDS = 3


class Shrinker:
    """`test` gives a case's finding, or None if it passes or cannot be run."""

    def __init__(self, subject: Subject, statics: Statics, test: Callable[[Case], Finding | None]) -> None:
        self._subject, self._statics, self._test = subject, statics, test
        self._rng = Random(0)
        self._tries = _TRIES

    def shrink(self, case: Case, finding: Finding) -> tuple[Case, Finding]:
        self._finding = finding
        for _ in range(_ROUNDS):
            start = case
            for simplify in (self._arrangements, self._calls, self._data):
                while smaller := next(filter(self._fails, simplify(case)), None):
                    case = smaller
            if case is start:
                break
        return case, self._finding

    def _fails(self, case: Case) -> bool:
        self._tries -= 1
        finding = self._test(case) if self._tries >= 0 else None
        if finding is None or finding.kind != self._finding.kind:
            return False
        self._finding = finding
        return True

    def _arrangements(self, case: Case) -> Iterator[Case]:
        now = case.arrangement
        simpler = [replace(now, views={}, margins=(), shared=None), replace(now, shared=None), replace(now, margins=())]
        for name, view in now.views.items():
            plainer = [View(), *(replace(view, **{each.name: each.default}) for each in fields(view))]  # type: ignore[arg-type]
            simpler += [replace(now, views={**now.views, name: each}) for each in plainer]
        # Without guards, a stray write would land in the process's own memory.
        if self._finding.kind != "stray":
            simpler.append(replace(now, guard=0))
        return (case.arranged(each) for each in simpler if each != now)

    def _calls(self, case: Case) -> Iterator[Case]:
        partial = PartialCall(self._subject.unknowns, self._statics, case.choices, self._rng)
        for changes in self._changes(partial):
            if self._tries <= 0:
                return
            smaller = solving.repair(partial.changed(changes, self._rng), self._rng, tuple(changes), 25)
            outline = smaller and _weight(smaller) < _weight(partial) and cases.outline(self._subject, smaller)
            if not outline or (case.arrangement.margins and len({each.shape for each in outline.outputs.values()}) > 1):
                continue
            for from_end in (False, True):
                data = {name: _cropped(case.data[name], each.shape, from_end) for name, each in outline.inputs.items()}
                yield replace(outline, data=data).arranged(case.arrangement)
                if all(data[name].size == array.size for name, array in case.data.items()):
                    break

    def _changes(self, partial: PartialCall) -> Iterator[Choices]:
        for name, position, value in sorted(solving.lengths(partial), key=lambda each: -abs(each[2])):
            shorter = (1, value // 8, value // 2, value - value // 4, value - 16, value - 1) if value > 1 else (0,)
            for each in dict.fromkeys(shorter):
                if each > 0 or (each == 0 and name not in partial.unknowns.sizes):
                    yield solving.replaced(partial, name, position, each)
        for name, value in partial.choices.items():
            if name in partial.statics.choices or value is None:
                continue
            if name in partial.unknowns.sizes and isinstance(value, tuple):
                yield from ({name: value[:at] + value[at + 1 :]} for at, size in enumerate(value) if size == 1)
            elif name in partial.unknowns.parameters:
                yield from ({name: plain} for plain in _plainer(value, name in partial.unknowns.defaults))
            elif name.endswith((".scale", ".zero_point")):
                yield {name: 1.0 if name.endswith(".scale") else 0}

    def _data(self, case: Case) -> Iterator[Case]:
        for name, array in case.data.items():
            ranged = self._subject.unknowns.tensors[name].range != Range()
            for each in _plainer_arrays(array, ranged) if array.size else ():
                plainer = replace(case, data={**case.data, name: each}).arranged(case.arrangement)
                if self._tries > 0 and _clutter(plainer.data[name]) < _clutter(array):
                    yield plainer


def _weight(partial: PartialCall) -> tuple[float, ...]:
    shapes = [partial.shape(name) for name in (*partial.unknowns.tensors, *partial.unknowns.outputs)]
    given = [
        value for name, value in partial.choices.items() if name not in partial.unknowns.sizes and value is not None
    ]
    elements = sum(math.prod(size or 1 for size in shape) for shape in shapes)
    return elements, sum(map(len, shapes)), len(given), len(repr(given)), sum(map(_magnitude, given))


def _magnitude(value: Any) -> float:
    return sum(map(abs, value)) if isinstance(value, tuple) else abs(value) if isinstance(value, int) else 0


def _plainer(value: Any, has_default: bool) -> Iterator[Any]:
    if has_default:
        yield None
    if isinstance(value, float):
        yield 1.0
    elif isinstance(value, tuple):
        yield from ((*value[:at], item // 2, *value[at + 1 :]) for at, item in enumerate(value) if item > 0)
    elif isinstance(value, int) and not isinstance(value, bool):
        yield from dict.fromkeys((0, int(value / 2)))


def _cropped(array: Array, shape: tuple[int, ...], from_end: bool) -> Array:
    if array.ndim == len(shape) and all(new <= old for new, old in zip(shape, array.shape, strict=True)):
        box = [slice(old - new, old) if from_end else slice(new) for new, old in zip(shape, array.shape, strict=True)]
        return np.array(array[tuple(box)], order="C")
    return np.array(np.resize(array, shape), order="C")


def period(array: Array) -> int:
    """The length of the shortest run, of up to 64 elements, that the array repeats; else its size."""
    bits = bits_of(np.ascontiguousarray(array)).ravel()
    return next((n for n in range(1, min(bits.size, 65)) if np.array_equal(bits[n:], bits[:-n])), bits.size)


def _clutter(array: Array) -> tuple[int, int]:
    """How many values it takes to write an array down, and how many of them are no small whole numbers."""
    counts = np.unique(bits_of(array), return_counts=True)[1]
    with np.errstate(all="ignore"):
        numbers = array.astype(np.float64)
        awkward = np.count_nonzero((numbers != np.rint(numbers)) | (np.abs(numbers) > 9))
    return min(period(array), int(array.size - counts.max()) + 1), int(awkward)


def _plainer_arrays(array: Array, ranged: bool) -> Iterator[Array]:
    """If the tensor is `ranged`, only its own values are known to be allowed in it."""
    flat = array.ravel()
    if not ranged:
        for pattern in ([0], [1], [1, 2, 3, 4, 5, 6, 7], [-1]):
            yield np.resize(np.array(pattern).astype(array.dtype), array.shape)
    yield from (np.resize(flat[:length], array.shape) for length in (1, 7, 61))
    if not ranged and array.dtype.kind not in "iub":
        with np.errstate(all="ignore"):
            rounded = np.array(np.rint(array.astype(np.float64)).astype(array.dtype))
        yield rounded
    filler = flat[0] if ranged else np.zeros((), array.dtype)
    others = np.flatnonzero(bits_of(flat) != bits_of(np.asarray(filler)))
    for pieces in (2, 4, 8):
        for piece in np.array_split(others, pieces) if len(others) > pieces // 2 else ():
            cleared = flat.copy()
            cleared[piece] = filler
            yield cleared.reshape(array.shape)
