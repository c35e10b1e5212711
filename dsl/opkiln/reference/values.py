"""Values: what the spec means, beside what a correct kernel may compute.

The arrays of a value broadcast against each other. They have one axis for each loop index in scope,
the innermost first, of length 1 where the value does not depend on that index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

# An array or a NumPy scalar; NumPy's own annotations cannot follow the two through arithmetic.
Array = Any


class Integers(NamedTuple):
    """Integers, codes, truths or strings. A kernel's value lies in `low..high`, both included.

    So a truth must hold where `low` does, and may hold where `high` does.
    """

    nominal: Array
    low: Array
    high: Array

    @property
    def certain(self) -> bool:
        return self.low is self.high


class Floats(NamedTuple):
    """Floats of any type, held in f64. A kernel's value lies in `low..high`, or is NaN where `nan` allows it.

    The ends are NaN where the value must be. They say nothing of the sign of a zero. Where `exact`
    holds, `nominal` has only been moved, and so is the kernel's value bit for bit.
    """

    nominal: Array
    low: Array
    high: Array
    nan: Array
    exact: Array = np.False_

    @property
    def certain(self) -> bool:
        return self.low is self.high


Number = Integers | Floats
Vector = tuple[Integers, ...]
Kind = TypeVar("Kind", Integers, Floats)


def known(array: Array) -> Integers:
    return Integers(array, array, array)


def index(value: int) -> Integers:
    return known(np.int64(value))


def between(nominal: Array, low: Array, high: Array) -> Integers:
    """Integers with these bounds, marked as certain if they are, which later operations are faster for."""
    if np.all(low == nominal) and np.all(high == nominal):
        return known(nominal)
    return Integers(nominal, np.minimum(low, nominal), np.maximum(high, nominal))


def point(array: Array, exact: Array = np.False_) -> Floats:
    return Floats(array, array, array, np.isnan(array), exact)


ALWAYS, NEVER = known(np.True_), known(np.False_)


def decided(truth: Integers) -> bool | None:
    """A truth's value, if it is the same everywhere and for every kernel."""
    return True if truth.low.all() else None if truth.high.any() else False


def shape_of(*values: Number) -> tuple[int, ...]:
    shapes = {np.shape(array) for value in values for array in value}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def mapped(change: Callable[..., Array], *values: Kind) -> Kind:
    """Applies a function to the values' arrays, field by field. Fields that were one array still are."""
    done: dict[tuple[int, ...], Array] = {}
    fields = []
    for arrays in zip(*values, strict=True):
        key = tuple(map(id, arrays))
        if key not in done:
            done[key] = change(*arrays)
        fields.append(done[key])
    return type(values[0])(*fields)


def spread(value: Kind, shape: tuple[int, ...]) -> Kind:
    return mapped(lambda array: array if np.shape(array) == shape else np.broadcast_to(array, shape), value)


def either(a: Kind, b: Kind) -> Kind:
    """What a kernel may give if it may give `a` or `b`. The nominal value is that of `a`."""
    if isinstance(a, Integers):
        return Integers(a.nominal, np.minimum(a.low, b.low), np.maximum(a.high, b.high))
    return Floats(a.nominal, np.fmin(a.low, b.low), np.fmax(a.high, b.high), a.nan | b.nan)


def select(condition: Integers, a: Kind, b: Kind) -> Kind:
    chosen = mapped(lambda x, y: np.where(condition.nominal, x, y), a, b)
    if condition.certain:
        return chosen
    doubt = condition.low != condition.high
    return mapped(lambda x, y: np.where(doubt, x, y), either(chosen, either(a, b)), chosen)


def both(a: Integers, b: Integers) -> Integers:
    return b if a is ALWAYS else a if b is ALWAYS else mapped(np.logical_and, a, b)


def any_of(a: Integers, b: Integers) -> Integers:
    return b if a is NEVER else a if b is NEVER else mapped(np.logical_or, a, b)


def negated(a: Integers) -> Integers:
    return mapped(np.logical_not, Integers(a.nominal, a.high, a.low))
