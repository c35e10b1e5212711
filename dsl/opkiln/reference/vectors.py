"""The structural operations on shapes and subscripts, which are tuples of integers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from opkiln.reference import integers
from opkiln.reference.values import ALWAYS, Integers, Vector, both, index, known, select

ZERO, ONE = index(0), index(1)
_add, _multiply = partial(integers.apply, "add"), partial(integers.apply, "mul")


def on_host(vector: Vector) -> tuple[int, ...]:
    return tuple(int(element.nominal) for element in vector)


def vector_of(values: Iterable[int]) -> Vector:
    return tuple(map(index, values))


def _zero_like(vector: Vector) -> Integers:
    return known(vector[0].nominal.dtype.type(0)) if vector else ZERO


def _element(vector: Vector, position: Integers) -> Integers:
    if position.certain and np.ndim(position.nominal) == 0:
        return vector[int(position.nominal)] if 0 <= position.nominal < len(vector) else _zero_like(vector)
    result = _zero_like(vector)
    for place, element in enumerate(vector):
        result = select(integers.apply("eq", position, index(place)), element, result)
    return result


def _size(vector: Vector) -> Integers:
    return reduce(_multiply, vector, ONE)


def _inverse(order: Vector) -> Vector:
    places = {axis: place for place, axis in enumerate(on_host(order))}
    return vector_of(places.get(axis, 0) for axis in range(len(order)))


def _paired_from_the_end(a: Vector, b: Vector) -> Sequence[tuple[int, int]]:
    return list(itertools.zip_longest(on_host(a)[::-1], on_host(b)[::-1], fillvalue=1))[::-1]


def _all(truths: Iterable[Integers]) -> Integers:
    return reduce(both, truths, ALWAYS)


def _same(a: Vector, b: Vector) -> Integers:
    return _all([known(np.bool_(len(a) == len(b))), *map(partial(integers.apply, "eq"), a, b)])


def _align(position: Vector, shape: Vector) -> Vector:
    tail = ((ZERO,) * len(shape) + position)[len(position) :]
    return tuple(ZERO if size == 1 else element for element, size in zip(tail, on_host(shape), strict=True))


def _ravel(position: Vector, shape: Vector) -> Integers:
    ordinal = ZERO
    for element, size in zip(position, shape, strict=False):
        ordinal = _add(_multiply(ordinal, size), element)
    return ordinal


def unravel(ordinal: Integers, shape: Vector) -> Vector:
    return tuple(
        integers.apply("mod", integers.apply("floordiv", ordinal, _size(shape[axis + 1 :])), size)
        for axis, size in enumerate(shape)
    )


def inside(position: Vector, shape: Vector) -> Integers:
    return _all(
        both(integers.apply("le", ZERO, element), integers.apply("lt", element, size))
        for element, size in zip(position, shape, strict=False)
    )


OPERATIONS: dict[str, Any] = {
    "pack": lambda *scalars: scalars,
    "concat": lambda *vectors: tuple(itertools.chain(*vectors)),
    "splat": lambda value, length: (value,) * int(length.nominal),
    "slice": lambda vector, start, stop: vector[max(int(start.nominal), 0) : max(int(stop.nominal), 0)],
    "take": lambda vector, positions: tuple(_element(vector, position) for position in positions),
    "element": _element,
    "rank": lambda vector: index(len(vector)),
    "size": _size,
    "inverse": _inverse,
    "is_permutation": lambda order: known(np.bool_(sorted(on_host(order)) == list(range(len(order))))),
    "broadcast": lambda a, b: vector_of(y if x == 1 else x for x, y in _paired_from_the_end(a, b)),
    "broadcastable": lambda a, b: known(np.bool_(all(x == y or 1 in (x, y) for x, y in _paired_from_the_end(a, b)))),
    "same": _same,
    "every": _all,
    "align": _align,
    "ravel": _ravel,
    "unravel": unravel,
    "inside": inside,
}
