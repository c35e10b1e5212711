"""The contents of tensors."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce
from operator import itemgetter

import numpy as np

from opkiln.ir.types import Scalar
from opkiln.reference import floats
from opkiln.reference.conversions import held_as
from opkiln.reference.formats import as_stored, decode
from opkiln.reference.integers import every_value
from opkiln.reference.precision import Rules
from opkiln.reference.values import Array, Floats, Integers, Number, Vector, either, known, mapped, point, spread

# A read with more possible subscripts than this may give any element of its tensor.
_CANDIDATES = 64


class Contents:
    """A tensor's elements in row-major order, and then one zero, which reads outside it get."""

    def __init__(self, shape: tuple[int, ...], flat: Number) -> None:
        self.shape = shape
        self._size = math.prod(shape)
        self._flat = flat

    @classmethod
    def zeros(cls, shape: tuple[int, ...], scalar: Scalar) -> Contents:
        length = math.prod(shape) + 1
        if scalar.kind == "float":
            return cls(shape, point(np.zeros(length), np.ones(length, bool)))
        return cls(shape, known(np.zeros(length, held_as(scalar))))

    @classmethod
    def of(cls, array: object, scalar: Scalar, rules: Rules) -> Contents:
        stored = as_stored(array, scalar)
        flat = np.zeros(stored.size + 1, stored.dtype)
        flat[:-1] = stored.ravel()
        if scalar.kind == "float":
            return cls(stored.shape, floats.given(decode(flat, scalar), scalar, rules))
        # A stored bool may be any byte.
        return cls(
            stored.shape, known((flat.view(np.uint8) if scalar.kind == "bool" else flat).astype(held_as(scalar)))
        )

    @property
    def elements(self) -> Number:
        whole = spread(self._flat, (self._size + 1,))  # type: ignore[type-var]
        return mapped(lambda array: array[:-1].reshape(self.shape), whole)  # type: ignore[type-var]

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self._flat.nominal).all())

    def as_uncertain_as(self, other: Contents) -> Contents:
        """These values, each with the other tensor's interval if it lies in there, and else with none."""
        own, bounds = self._flat, other._flat
        within = (bounds.low <= own.nominal) & (own.nominal <= bounds.high)
        low, high = np.where(within, bounds.low, own.low), np.where(within, bounds.high, own.high)
        return Contents(self.shape, own._replace(low=low, high=high))

    def _places(self, subscript: tuple[Array, ...]) -> Array:
        if len(subscript) != len(self.shape) or not self._size:
            return np.int64(self._size)
        places, inside, stride = np.int64(0), np.True_, self._size
        for element, size in zip(subscript, self.shape, strict=True):
            stride //= size
            within = (element >= 0) & (element < size)
            if not within.all():
                inside = inside & within
            places = places + element.astype(np.int64, copy=False) * stride
        return places if inside is np.True_ else np.where(inside, places, self._size)

    def _at(self, subscript: tuple[Array, ...]) -> Number:
        places = self._places(subscript)
        return mapped(lambda array: array[places] if np.ndim(array) else array, self._flat)  # type: ignore[type-var]

    def read(self, subscript: Vector) -> Number:
        value = self._at(tuple(element.nominal for element in subscript))
        if all(element.certain for element in subscript) or len(subscript) != len(self.shape):
            return value
        ends = [
            (np.clip(element.low, -1, size), np.clip(element.high, -1, size))
            for element, size in zip(subscript, self.shape, strict=True)
        ]
        counts = reduce(np.multiply, (high - low + 1.0 for low, high in ends))
        few = counts <= _CANDIDATES
        choices = [every_value(low, high, int(np.max((high - low) * few, initial=0)) + 1) for low, high in ends]
        possible = reduce(either, map(self._at, itertools.product(*choices)), value)  # type: ignore[arg-type]
        possible = _where(few, possible, either(value, self._anything()))  # type: ignore[type-var]
        return _where(counts == 1, value, possible)

    def _anything(self) -> Number:
        flat = self._flat
        low, high = np.fmin.reduce(flat.low), np.fmax.reduce(flat.high)
        return Integers(low, low, high) if isinstance(flat, Integers) else Floats(low, low, high, np.any(flat.nan))

    def write(self, subscript: Vector, value: Number, box: tuple[int, ...]) -> None:
        """Stores a value for each point of a box, but for those whose subscripts are outside."""
        places = np.broadcast_to(self._places(tuple(element.nominal for element in subscript)), box)
        self._flat = mapped(partial(_filled, length=self._size + 1), self._flat)  # type: ignore[type-var]
        if not all(element.certain for element in subscript):
            self._write_anywhere(subscript, places, spread(value, box))  # type: ignore[type-var]
        elif (places == self._size).any():
            self._write(places[places < self._size], mapped(lambda a: a[places < self._size], spread(value, box)))  # type: ignore[type-var]
        else:
            self._write(places, value)

    def _write_anywhere(self, subscript: Vector, places: Array, value: Number) -> None:
        """A kernel may round its way to other subscripts: to any element within their bounds."""
        doubtful = np.broadcast_to(reduce(np.logical_or, (each.low != each.high for each in subscript)), places.shape)
        before = mapped(np.copy, self._flat)  # type: ignore[type-var]
        self._write(places[places < self._size], mapped(lambda array: array[places < self._size], value))  # type: ignore[type-var]
        ends = [
            (np.broadcast_to(each.low, places.shape), np.broadcast_to(each.high, places.shape)) for each in subscript
        ]
        numbers = np.arange(self._size).reshape(self.shape)
        for at in map(tuple, np.argwhere(doubtful)):
            reached = numbers[tuple(slice(max(low[at], 0), max(high[at] + 1, 0)) for low, high in ends)].ravel()
            now, old = (mapped(itemgetter(reached), each) for each in (self._flat, before))  # type: ignore[type-var]
            self._write(reached, either(either(now, old), mapped(itemgetter(at), value)))  # type: ignore[type-var]

    def _write(self, places: Array, value: Number) -> None:
        # Fields stay one array for as long as they agree, so that certain values stay cheap.
        fields: dict[tuple[int, int], Array] = {}
        taken: set[int] = set()
        for old, new in zip(self._flat, value, strict=True):
            if (id(old), id(new)) not in fields:
                fields[id(old), id(new)] = old.copy() if id(old) in taken else old
                taken.add(id(old))
        flat = [fields[id(old), id(new)] for old, new in zip(self._flat, value, strict=True)]
        for field, new in {id(field): (field, new) for field, new in zip(flat, value, strict=True)}.values():
            field[places] = new
        self._flat = type(self._flat)(*flat)


def _filled(field: Array, length: int) -> Array:
    """One that an argument has the same for all its elements is a single value until it is written."""
    return field if np.ndim(field) else np.full(length, field)


def _where(condition: Array, a: Number, b: Number) -> Number:
    return mapped(lambda x, y: np.where(condition, x, y), a, b)  # type: ignore[type-var]
