"""Lays a case out in poisoned buffers, and finds the bytes that a run should not have changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.ir.types import BY_NAME
from opkiln.reference.formats import bits_of, dtype_of
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.values import Array
from opkiln_runtime.abi import Layout


@dataclass(frozen=True)
class Place:
    """A tensor's layout in a buffer, which goes by the name of the first tensor in it."""

    buffer: str
    layout: Layout

    def within(self, flat: Array) -> Array:
        """The tensor as a view of its buffer's elements."""
        if 0 in self.layout.shape:
            return np.empty(self.layout.shape, flat.dtype)
        strides = [stride * flat.itemsize for stride in self.layout.strides]
        return np.lib.stride_tricks.as_strided(flat[self.layout.offset :], self.layout.shape, strides)


class Memory:
    def __init__(self, case: Case) -> None:
        self._case = case
        self.places: dict[str, Place] = {}
        # Each buffer's length in elements.
        self.lengths: dict[str, int] = {}
        arrangement, first = case.arrangement, next(iter(case.outputs), None)
        for name, plain in {**case.inputs, **case.outputs}.items():
            layout, end = arrangement.view(name).lay_out(plain, arrangement.guard)
            buffer = (arrangement.shared or name) if name == first else name
            self.places[name] = Place(buffer, layout)
            self.lengths[buffer] = max(end, self.lengths.get(buffer, 0))

    @staticmethod
    def held(layout: Layout) -> np.dtype[Any]:
        """The NumPy type of a tensor's values, or of its codes."""
        return dtype_of(BY_NAME[layout.dtype])

    def initial(self) -> dict[str, Array]:
        """Each buffer before the run: poison, but for the inputs' elements."""
        buffers = {}
        for name, length in self.lengths.items():
            held = self.held(self.places[name].layout)
            buffers[name] = np.full(length * held.itemsize, self._case.arrangement.poison, np.uint8).view(held)
            if name in self._case.data:
                self.places[name].within(bits_of(buffers[name]))[...] = bits_of(self._case.data[name])
        return buffers

    def stray(self, buffer: str, before: Array, after: Array) -> int | None:
        """The first element of a buffer that has changed and is not in the window of a tensor that is written."""
        changed = bits_of(before) != bits_of(after)
        for name in self._case.written:
            if self.places[name].buffer == buffer:
                self.places[name].within(changed)[self._case.window or ...] = False
        return int(np.argmax(changed)) if changed.any() else None
