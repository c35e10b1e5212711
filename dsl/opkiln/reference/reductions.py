"""Reductions over terms that arrive in chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from opkiln.ir.expressions import Reduce
from opkiln.ir.types import Scalar
from opkiln.reference import floats, integers, intervals
from opkiln.reference.conversions import literal
from opkiln.reference.formats import DOUBLE, FORMATS
from opkiln.reference.intervals import Interval, holds_zero, magnitude
from opkiln.reference.precision import Precision, Rules
from opkiln.reference.values import (
    ALWAYS,
    Array,
    Floats,
    Integers,
    Number,
    between,
    known,
    mapped,
    point,
    select,
    shape_of,
    spread,
)


class Chunk(NamedTuple):
    """Consecutive terms along the first axis, and whether each one counts."""

    terms: Any
    included: Integers


# Gives the chunks anew on each call, so that none has to be kept.
Chunks = Callable[[], Iterable[Chunk]]
# Adds up an array that has a row for each term.
Total = Callable[[Array], Array]

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}


def reduced(node: Reduce, scalar: Scalar, rules: Rules, chunks: Chunks, prefixes: Array = None) -> Number:
    """The reduction of terms of type `scalar`.

    A scan has one chunk, and `prefixes` says how many of its terms go into each result.
    """
    if node.kind in ("argmax", "argmin"):
        return _position(node.kind == "argmax", chunks)
    identity = literal(_identity(node.kind, scalar), scalar, Rules(None))
    parts: Iterable[Any] = (
        terms if included is ALWAYS else select(included, terms, identity)  # type: ignore[type-var]
        for terms, included in chunks()
    )
    operation = _COMBINERS[node.kind]
    combine: Callable[[Any, Any], Number] = partial(integers.apply, operation)
    if scalar.kind == "float":
        if rules.precision is not None and node.kind == "sum":
            total = partial(_total, prefixes=prefixes)
            return _sum(parts, total, scalar, rules.precision, rules.precision.allowance(node))
        if rules.precision is not None and node.kind == "prod":
            return _product(parts, scalar, rules.precision)
        combine = partial(floats.apply, operation, scalar, rules)
    return combined(combine, identity, parts) if prefixes is None else _scanned(combine, identity, parts, prefixes)


def in_any_order(kind: str, operands: list[Floats], scalar: Scalar, precision: Precision, allowance: float) -> Floats:
    """The "sum" or "prod" of a few values. A sum has a further `allowance` of units in the last place for each."""
    shape = shape_of(*operands)
    parts = [mapped(lambda array: array[None], spread(each, shape)) for each in operands]
    total = partial(_total, prefixes=None)
    return _sum(parts, total, scalar, precision, allowance) if kind == "sum" else _product(parts, scalar, precision)


def _identity(kind: str, scalar: Scalar) -> float:
    if kind in ("max", "min"):
        least, most = (
            (-np.inf, np.inf) if scalar.kind == "float" else (0, 1) if scalar.kind == "bool" else scalar.limits
        )
        return least if kind == "max" else most
    return int(kind in ("prod", "all"))


def combined(combine: Callable[[Any, Any], Any], identity: Any, parts: Iterable[Any]) -> Number:
    """Reduces each part's first axis by halving it, and then the parts."""
    total: Number = identity
    for part in parts:
        part = spread(part, shape_of(part))
        while (length := len(part.nominal)) > 1:
            if length % 2:
                total = combine(total, _rows(part, -1))
            part = combine(_rows(part, slice(length // 2)), _rows(part, slice(length // 2, length // 2 * 2)))
            part = spread(part, shape_of(part))
        total = combine(total, _rows(part, 0))
    return total


def _scanned(combine: Callable[[Any, Any], Any], identity: Any, parts: Iterable[Any], prefixes: Array) -> Number:
    """Each round doubles the run of terms that every row has taken in."""
    (part,) = parts
    shape, reach = shape_of(part), 1
    while reach < shape[0]:
        part = spread(part, shape)
        earlier = mapped(partial(_delayed, by=reach), part, identity)
        part, reach = combine(earlier, part), 2 * reach
    result: Number = mapped(partial(_prefix, prefixes=prefixes), spread(part, shape), identity)
    return result


def _delayed(rows: Array, first: Array, by: int) -> Array:
    return np.concatenate([np.broadcast_to(first, (by, *rows.shape[1:])), rows[:-by]])


def _prefix(running: Array, empty: Array, prefixes: Array) -> Array:
    last = np.reshape(prefixes - 1, (1,) * (running.ndim - np.ndim(prefixes)) + np.shape(prefixes))
    return np.where(prefixes > 0, np.take_along_axis(running, last.clip(0), axis=0)[0], empty)


def _total(terms: Array, prefixes: Array) -> Array:
    return terms.sum(axis=0) if prefixes is None else _prefix(terms.cumsum(axis=0), 0, prefixes)


def _rows(value: Any, which: int | slice) -> Any:
    return mapped(lambda array: array[which], value)


def _compounded(roundings: Array, error: float) -> Array:
    """The relative error that so many roundings can add up to."""
    return np.expm1(roundings * np.log1p(error))


class _Tally(NamedTuple):
    """Sums over one end of the terms' intervals."""

    positive: Array = np.float64(0)
    negative: Array = np.float64(0)
    above_all: Array = np.False_
    below_all: Array = np.False_

    def plus(self, end: Array, total: Total) -> _Tally:
        finite = np.where(np.isinf(end), 0.0, end)
        return _Tally(
            self.positive + total(np.maximum(finite, 0.0)),
            self.negative + total(np.minimum(finite, 0.0)),
            self.above_all | (total(end == np.inf) > 0),
            self.below_all | (total(end == -np.inf) > 0),
        )


def _sum(parts: Iterable[Floats], total: Total, scalar: Scalar, precision: Precision, allowance: float) -> Floats:
    """Any order of summing is off by at most the roundings on a term's way, times the sum of the terms' sizes."""
    format_, lows, highs = FORMATS[scalar], _Tally(), _Tally()
    nominal, nan, count = np.float64(0), np.False_, np.int64(0)
    for part in parts:
        part = spread(part, shape_of(part))
        nominal, nan = nominal + total(part.nominal), nan | (total(part.nan) > 0)
        # Adding zero is exact, so that zeros and terms that are left out cost nothing.
        count = count + total(magnitude(part) != 0)
        lows, highs = lows.plus(part.low, total), highs.plus(part.high, total)

    addition = precision.ulp["add"]
    assert not callable(addition), "the error of an addition does not depend on its operands"
    additions = np.maximum(count - 1, 0)
    relative = _compounded(precision.sum_depth(count), addition * format_.epsilon) + allowance * format_.epsilon
    relative = relative + (additions + 4 * (additions > 0)) * DOUBLE.epsilon / 2
    # A partial sum is only subnormal where terms cancel, or are subnormal themselves and so may be zero anyway.
    cancels = (lows.negative < 0) & (highs.positive > 0)
    lost = additions * cancels * (format_.smallest_normal if scalar in precision.flushed else 0.0)
    most, least = highs.positive * (1 + relative), lows.negative * (1 + relative)
    low = np.minimum(lows.positive, DOUBLE.largest) * (1 - relative) + least - lost
    high = np.maximum(highs.negative, -DOUBLE.largest) * (1 - relative) + most + lost

    up, down = highs.above_all | (most > format_.largest), lows.below_all | (least < -format_.largest)
    low = np.where(lows.above_all, np.inf, np.where(down, -np.inf, low))
    high = np.where(highs.below_all, -np.inf, np.where(up, np.inf, high))
    never_a_number = np.isnan(lows.positive) | (lows.above_all & highs.below_all)
    bounds = Interval(np.where(never_a_number, np.nan, low), np.where(never_a_number, np.nan, high))
    low, high, _ = floats.rounded(bounds, scalar, precision)
    return Floats(nominal, low, high, nan | (up & down))


def _exact_product(a: Floats, b: Floats) -> Floats:
    low, high, nan = intervals.multiply(a, b)
    return Floats(a.nominal * b.nominal, low, high, nan | a.nan | b.nan)


def _product(parts: Iterable[Floats], scalar: Scalar, precision: Precision) -> Floats:
    """In some order, all the large factors meet and may overflow, and so may the small ones and underflow."""
    format_, one = FORMATS[scalar], point(np.float64(1))
    total, count, large, small, negative = one, np.int64(0), np.float64(1), np.float64(1), np.False_
    for part in parts:
        part = spread(part, shape_of(part))
        product = combined(_exact_product, total, [part])
        assert isinstance(product, Floats)
        total = product
        count = count + np.count_nonzero((part.low != 1) | (part.high != 1), axis=0)
        large = large * np.fmax(magnitude(part), 1.0).prod(axis=0)
        nearest_zero = np.where(holds_zero(part), 0.0, np.minimum(np.abs(part.low), np.abs(part.high)))
        small = small * np.fmin(nearest_zero, 1.0).prod(axis=0)
        negative = negative | (part.low < 0).any(axis=0)

    multiplication = precision.ulp["mul"]
    assert not callable(multiplication), "the error of a multiplication does not depend on its operands"
    roundings = np.maximum(count - 1, 0)
    relative = _compounded(roundings, multiplication * format_.epsilon + 2 * DOUBLE.epsilon)
    overflows = (roundings > 0) & (large * (1 + relative) > format_.largest)
    underflows = (roundings > 0) & (small < format_.smallest_normal * (1 + 2 * relative))
    lost = np.where(
        underflows & (magnitude(total) > 0), roundings * format_.smallest_normal * large * (1 + relative), 0
    )
    low = np.minimum(total.low * (1 - relative), total.low * (1 + relative))
    high = np.maximum(total.high * (1 - relative), total.high * (1 + relative))
    low, high = np.where(np.isinf(low), low, low - lost), np.where(np.isinf(high), high, high + lost)
    low = np.where(overflows & (total.low <= 0) & negative, -np.inf, np.where(negative, low, np.maximum(low, 0.0)))
    high = np.where(overflows & (total.high >= 0), np.inf, high)
    zero = underflows & ~np.isnan(total.low)
    bounds = Interval(np.where(zero, np.minimum(low, 0.0), low), np.where(zero, np.maximum(high, 0.0), high))
    low, high, _ = floats.rounded(bounds, scalar, precision)
    return Floats(total.nominal, low, high, total.nan | (overflows & underflows))


class _Best(NamedTuple):
    """The first greatest key so far, where NaN is greatest of all; `place` is -1 if there was none."""

    key: Array
    place: Array

    def after(self, keys: Array, included: Array, start: int) -> _Best:
        keys, included = np.broadcast_arrays(keys, included)
        top = np.max(np.where(included, keys, np.fmin.reduce(keys, axis=0)), axis=0)
        winners = included & ((keys == top) | (keys != keys))
        top = np.take_along_axis(keys, winners.argmax(axis=0)[None], axis=0)[0]
        if self.key is None:
            return _Best(top, np.where(winners.any(axis=0), start + winners.argmax(axis=0), -1))
        better = winners.any(axis=0) & ((self.place < 0) | (top > self.key) | ((top != top) & (self.key == self.key)))
        return _Best(np.where(better, top, self.key), np.where(better, start + winners.argmax(axis=0), self.place))


def _keys(terms: Number, greatest: bool) -> tuple[Array, Array, Array]:
    """The nominal, worst and best keys of terms, of which the greatest wins."""
    if greatest:
        return terms.nominal, terms.low, terms.high
    flip = np.negative if isinstance(terms, Floats) else np.invert
    return flip(terms.nominal), flip(terms.high), flip(terms.low)


def _position(greatest: bool, chunks: Chunks) -> Integers:
    nominal = sure = _Best(None, np.int64(-1))
    start, certain = 0, True
    for terms, included in chunks():
        keys, worst, _ = _keys(terms, greatest)
        nominal = nominal.after(keys, included.nominal, start)
        sure = sure.after(worst, included.low, start)
        certain = certain and terms.certain and included.certain
        start += len(keys)
    if certain:
        return known(nominal.place)

    # A term may win if, at its best, it beats the term that is best at its worst.
    start, places = 0, [sure.place]
    for terms, included in chunks():
        best = _keys(terms, greatest)[2]
        here = np.arange(start, start + len(best)).reshape((-1,) + (1,) * (best.ndim - 1))
        earlier = here <= sure.place
        wins = (sure.place < 0) | (best > sure.key) | ((best == sure.key) & earlier)
        if isinstance(terms, Floats):
            wins = wins | (terms.nan & (earlier | ~np.isnan(sure.key)))
        winners: Array = np.where(wins & included.high, here, sure.place)
        places += [winners.min(axis=0), winners.max(axis=0)]
        start += len(best)
    return between(nominal.place, reduce(np.minimum, places), reduce(np.maximum, places))
