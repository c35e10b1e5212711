"""Interval arithmetic on the extended reals, in f64, before any kernel's rounding.

Each function bounds the true results for operands within their intervals. Where no result is a
number, both ends are NaN.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from opkiln.reference.formats import DOUBLE, bits_of
from opkiln.reference.values import Array, Floats


class Interval(NamedTuple):
    low: Array
    high: Array
    # Where the operation may make a NaN out of numbers.
    nan: Array = np.False_


def ends(value: Floats | Interval) -> tuple[Array, ...]:
    return (value.low,) if value.low is value.high else (value.low, value.high)


def magnitude(value: Floats | Interval) -> Array:
    return np.abs(value.low) if value.low is value.high else np.maximum(-value.low, value.high)


def holds_zero(value: Floats | Interval) -> Array:
    return (value.low <= 0) & (value.high >= 0)


def _holds_finite(value: Floats | Interval) -> Array:
    return (value.low < np.inf) & (value.high > -np.inf)


def _holds_infinity(value: Floats | Interval) -> Array:
    return (value.low == -np.inf) | (value.high == np.inf)


def _span(results: Iterable[Array]) -> Interval:
    results = list(results)
    return Interval(reduce(np.fmin, results), reduce(np.fmax, results))


def _corners(function: Callable[..., Array], *operands: Floats | Interval) -> Interval:
    return _span(function(*corner) for corner in itertools.product(*map(ends, operands)))


def _including(interval: Interval, value: Array, where: Array) -> Interval:
    if not np.any(where):
        return interval
    extra = np.where(where, value, np.nan)
    return Interval(np.fmin(interval.low, extra), np.fmax(interval.high, extra), interval.nan)


def _directed_sum(a: Array, b: Array, direction: float) -> Array:
    """a + b, rounded toward an infinity. Knuth's two-sum gives the rounding error exactly."""
    total = a + b
    share = total - a
    error = (a - (total - share)) + (b - share)
    short = error > 0 if direction > 0 else error < 0
    short = short | ((total == -direction) & np.isfinite(a) & np.isfinite(b))
    return np.where(short, np.nextafter(total, direction), total) if short.any() else total


def add(a: Floats, b: Floats) -> Interval:
    low, high = _directed_sum(a.low, b.low, -np.inf), _directed_sum(a.high, b.high, np.inf)
    if np.isfinite(low).all() and np.isfinite(high).all():
        return Interval(low, high)
    nan = ((a.low == -np.inf) & (b.high == np.inf)) | ((a.high == np.inf) & (b.low == -np.inf))
    return Interval(np.fmin(low, high), np.fmax(low, high), nan)


def subtract(a: Floats, b: Floats) -> Interval:
    return add(a, b._replace(low=-b.high, high=-b.low))


def _product_is_exact(a: Array, b: Array, product: Array) -> Array:
    a_bits, b_bits = bits_of(np.asarray(a)), bits_of(np.asarray(b))
    short = ((a_bits | b_bits) << 37 == 0) | (a_bits << 12 == 0) | (b_bits << 12 == 0)
    normal = np.isfinite(product) & (np.abs(product) > DOUBLE.smallest_normal)
    return (short & normal) | (a == 0) | (b == 0) | np.isinf(a) | np.isinf(b)


def multiply(a: Floats | Interval, b: Floats | Interval, outward: bool = True) -> Interval:
    """The product. That of two f32 values is exact in f64, and so needs no rounding `outward`."""
    corners = [(end, end) for end in ends(a)] if a is b else list(itertools.product(ends(a), ends(b)))
    results = [x * y for x, y in corners]
    if outward:
        for (x, y), product in zip(corners, list(results), strict=True):
            exact = _product_is_exact(x, y, product)
            for direction in (-np.inf, np.inf):
                beside = np.copysign(np.nextafter(product, direction), product)
                results.append(np.where(exact, product, beside))
    result = _span(results)
    if a is b:
        return _including(result, 0.0, holds_zero(a))
    a_infinite, b_infinite = _holds_infinity(a), _holds_infinity(b)
    if not (a_infinite.any() or b_infinite.any()):
        return result
    result = _including(result, 0.0, (holds_zero(a) & _holds_finite(b)) | (holds_zero(b) & _holds_finite(a)))
    return result._replace(nan=(holds_zero(a) & b_infinite) | (holds_zero(b) & a_infinite))


def _zero_of_either_sign(value: Floats) -> Array:
    return holds_zero(value) & ~(value.exact & (value.nominal == 0))


def divide(a: Floats, b: Floats) -> Interval:
    result = _corners(np.divide, a, b)
    pole = _zero_of_either_sign(b) & (magnitude(a) > 0)
    result = _including(_including(result, -np.inf, pole), np.inf, pole)
    vanishes = (_holds_finite(a) & _holds_infinity(b)) | (holds_zero(a) & (magnitude(b) > 0))
    nan = (holds_zero(a) & holds_zero(b)) | (_holds_infinity(a) & _holds_infinity(b))
    return _including(result, 0.0, vanishes)._replace(nan=nan)


def floor_divide(a: Floats, b: Floats) -> Interval:
    """An infinity divided by anything but zero is NaN, as in NumPy."""
    result, quotient = _corners(np.floor_divide, a, b), divide(a, b)
    unbounded = _holds_infinity(a) & _holds_finite(a) | _zero_of_either_sign(b)
    result = _including(_including(result, np.floor(quotient.low) - 1, unbounded), quotient.high, unbounded)
    return result._replace(nan=quotient.nan | _holds_infinity(a))


def remainder(a: Floats, b: Floats) -> Interval:
    result, quotient = _corners(np.remainder, a, b), _corners(np.floor_divide, a, b)
    nan = _holds_infinity(a) | holds_zero(b)
    points = (a.low == a.high) & (b.low == b.high)
    one_period = (quotient.low == quotient.high) & (magnitude(quotient) < 2.0**50) & ~nan
    wraps = ~(points | one_period | np.isnan(a.low) | np.isnan(b.low))
    for extreme in (0.0, b.low, b.high):
        result = _including(result, extreme, wraps)
    return result._replace(nan=nan)


def power(base: Floats, exponent: Floats) -> Interval:
    def part(where: Array, least: Array, most: Array) -> Interval:
        sizes = Interval(np.where(where, np.maximum(least, 0.0) + 0.0, np.nan), np.where(where, np.abs(most), np.nan))
        found = _corners(np.power, sizes, exponent)
        return Interval(np.where(where, found.low, np.nan), np.where(where, found.high, np.nan))

    minus_zero = base.exact & (base.nominal == 0) & np.signbit(base.nominal)
    result = part((base.high >= 0) & ~minus_zero, base.low, base.high)
    mirrored = part((base.low < 0) | minus_zero | _zero_of_either_sign(base), -base.high, base.low)
    single = exponent.low == exponent.high
    whole = np.floor(exponent.high) >= exponent.low
    odd = single & (np.abs(np.fmod(exponent.low, 2)) == 1)
    for end in (mirrored.low, mirrored.high):
        result = _including(result, end, whole & ~odd)
        result = _including(result, -end, odd | (whole & ~single))
    for edge, where in ((np.inf, base.low == -np.inf), (0.0, holds_zero(base))):
        for end in ends(exponent):
            result = _including(result, np.power(edge, end), where & ~odd)
    one = (base.nan & holds_zero(exponent)) | (exponent.nan & (base.low <= 1) & (base.high >= 1))
    nan = (base.low < 0) & (base.high > -np.inf) & ~(single & whole) & ~np.isnan(exponent.low)
    nan = nan | (base.nan & (exponent.nan | (magnitude(exponent) > 0)))
    nan = nan | (exponent.nan & ~((base.low == 1) & (base.high == 1)))
    return _including(result, 1.0, one)._replace(nan=nan)


def angle(y: Floats, x: Floats) -> Interval:
    """It has its extremes at the corners, unless the box reaches the origin or the cut along the negative x axis."""
    jumps = (_zero_of_either_sign(y) & (x.low <= 0)) | (holds_zero(y) & _zero_of_either_sign(x))
    return _including(_including(_corners(np.arctan2, y, x), -np.pi, jumps), np.pi, jumps)


def _elementwise(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[np.float64])


def _sinpi(x: Array) -> Array:
    turn = x - 2 * np.rint(x / 2)
    return np.sin(np.pi * np.where(np.abs(turn) > 0.5, np.copysign(1, turn) - turn, turn))


def _cospi(x: Array) -> Array:
    turn = np.abs(x - 2 * np.rint(x / 2))
    return np.where(turn < 0.25, np.cos(np.pi * turn), np.sin(np.pi * (0.5 - turn)))


# The functions that NumPy lacks.
FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _elementwise(math.erf),
    "erfc": _elementwise(math.erfc),
    "sinpi": _sinpi,
    "cospi": _cospi,
}
# Where the monotonic functions begin that are not defined everywhere.
_DOMAIN_STARTS = {"sqrt": 0.0, "rsqrt": 0.0, "log": 0.0, "log2": 0.0, "log1p": -1.0}
# The periodic functions, by the greatest size of their second derivative. All others are monotonic.
_CURVATURES = {"sin": 1.0, "cos": 1.0, "sinpi": np.pi**2, "cospi": np.pi**2}


def unary(operation: str, function: Callable[[Array], Array], x: Floats) -> Interval:
    result = _corners(function, x)
    if operation in _CURVATURES:
        # Between two points, a function strays from their chord by at most this much.
        bulge = np.where(x.low == x.high, 0.0, _CURVATURES[operation] * (x.high - x.low) ** 2 / 8)
        result = Interval(np.maximum(result.low - bulge, -1.0), np.minimum(result.high + bulge, 1.0))
        unbounded = _holds_infinity(x) & _holds_finite(x)
        return _including(_including(result, -1.0, unbounded), 1.0, unbounded)._replace(nan=_holds_infinity(x))
    if operation in _DOMAIN_STARTS:
        start = np.float64(_DOMAIN_STARTS[operation])
        result = _including(result, function(start), (x.low < start) & (x.high >= start))._replace(nan=x.low < start)
    if operation == "rsqrt":
        result = _including(_including(result, -np.inf, _zero_of_either_sign(x)), np.inf, _zero_of_either_sign(x))
    return result
