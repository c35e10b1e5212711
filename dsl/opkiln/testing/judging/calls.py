"""One call of an implementation: what its memory holds before, and what it and the results must hold after."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opkiln import reference
from opkiln.reference.formats import bits_of
from opkiln.reference.windows import Window
from opkiln.testing.drawing import cases
from opkiln.testing.drawing.arrangement import GUARD, POISONS
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.values import Array
from opkiln.testing.judging.libraries import Library, Native
from opkiln.testing.running.findings import Finding

# Buffers of bytes, or tensors, by the names of the op's tensors.
Natives = Mapping[str, Native]

_LEAST_GUARD, _MOST_GUARD = 1 << 12, 1 << 18


class Expected(NamedTuple):
    """The bounds of a window of an output, or of all of it."""

    window: Window | None
    output: reference.Output


def guard_for(size: int) -> int:
    """As long as the tensor: a kernel that takes no notice of a length or a stride can stray that far."""
    return -(-min(max(size, _LEAST_GUARD), _MOST_GUARD) // GUARD) * GUARD


class Call:
    """A case whose outputs are judged whole."""

    def __init__(self, subject: Subject, case: Case, precision: reference.Precision) -> None:
        sizes = [math.prod(each.shape) for each in (*case.inputs.values(), *case.outputs.values())]
        self.case = replace(case, arrangement=replace(case.arrangement, guard=guard_for(max(sizes))))
        self.memory, self.poison = Memory(self.case), case.arrangement.poison
        self._subject, self._precision = subject, precision

    @cached_property
    def evaluation(self) -> reference.Evaluation:
        return cases.evaluate(self._subject, self.case, self._precision)

    @cached_property
    def expected(self) -> list[Expected]:
        return [Expected(None, output) for output in self.evaluation.outputs.values()]

    @cached_property
    def _before(self) -> dict[str, Array]:
        return self.memory.initial()

    def suspects(self, library: Library, results: Natives) -> list[Expected]:
        """Further windows, which the results themselves point to."""
        return []

    def load(self, library: Library, buffers: Natives) -> None:
        for name, buffer in buffers.items():
            buffer[:] = library.upload(self._before[name])

    def stray(self, library: Library, buffers: Natives, written: Collection[str]) -> Finding | None:
        """A change to any element but those of the `written` tensors."""
        for name, buffer in buffers.items():
            before, place = bits_of(self._before[name]), self.memory.places[name]
            changed = before != library.read(buffer).view(before.dtype)
            if name in written:
                place.within(changed)[...] = False
            if place.within(changed).any():
                return changed_input(name, tuple(np.argwhere(place.within(changed))[0].tolist()))
            if changed.any():
                first, end = int(np.argmax(changed)), len(changed) - self.case.arrangement.guard
                return written_beside(name, first - place.layout.offset, end - place.layout.offset)
        return None


def changed_input(name: str, index: tuple[int, ...]) -> Finding:
    return Finding("stray", f"it changed its input, at {name}[{', '.join(map(str, index)) or '()'}]", place=(name, 0))


def written_beside(tensor: str, position: int, length: int, unit: str = "element") -> Finding:
    """`position` counts from the tensor's first element, and it spans `length`."""
    if 0 <= position < length:
        return Finding("stray", f"it wrote between the elements of {tensor}, {position} after the first")
    distance, side = (-position, "before the start") if position < 0 else (position - length + 1, "past the end")
    return Finding("stray", f"it wrote {distance} {unit}{'s' * (distance > 1)} {side} of {tensor}")


def follower(case: Case) -> Case:
    """The same call with other values and the other poison. They are the tensor's own, and so are in its range."""
    rng = np.random.default_rng(0)
    data = {}
    for name, array in case.data.items():
        places = (np.arange(array.size) + 1) % max(array.size, 1)
        # A sum of all elements must change too.
        again = rng.random(array.size) < 0.25
        places[again] = rng.integers(max(array.size, 1), size=int(again.sum()))
        data[name] = array.reshape(-1)[places].reshape(array.shape)
    poison = POISONS[case.arrangement.poison == POISONS[0]]
    return replace(case, data=data).arranged(replace(case.arrangement, poison=poison))
