"""Float operations: the true result's interval, widened by what a kernel may get wrong.

An interval always keeps the unrounded result too. That is what lets a kernel contract a product and
a sum, skip rounding an intermediate, or have the host work a value out in f64.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import numpy as np

from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.reference import intervals
from opkiln.reference.formats import DOUBLE, FORMATS, nearest
from opkiln.reference.intervals import Interval, ends, holds_zero, magnitude
from opkiln.reference.precision import Limit, Precision, Rules
from opkiln.reference.values import Array, Floats, Integers, Number, between, known, negated, point

# The most that NumPy's and the C library's f64 functions are taken to be off, in units in the last place.
_OWN_ULP = 6.0
_ORDER_KEEPING = {"sign", "floor", "ceil", "trunc", "round", "min", "max"}


def _function(operation: str) -> Callable[..., Array]:
    return intervals.FUNCTIONS.get(operation) or getattr(np, ELEMENTWISE[operation].numpy or operation)


def apply(operation: str, scalar: Scalar, rules: Rules, *operands: Floats) -> Number:
    """An element-wise operation on operands of a wide float type."""
    function = _function(operation)
    nominal = function(*(operand.nominal for operand in operands))
    if ELEMENTWISE[operation].gives_truth:
        return known(nominal) if rules.precision is None else _test(operation, nominal, *operands)
    if rules.precision is None:
        return point(nearest(nominal, scalar) if rules.stepwise else nominal)
    x = operands[0]
    nan = reduce(np.logical_or, (operand.nan for operand in operands))
    if operation == "neg":
        return Floats(nominal, -x.high, -x.low, nan, x.exact & (x.low == x.high))
    if operation == "abs":
        least = np.where(holds_zero(x), 0.0, np.minimum(np.abs(x.low), np.abs(x.high)))
        return Floats(nominal, least, np.abs(magnitude(x)), nan, x.exact & (x.low == x.high))
    if operation in _ORDER_KEEPING:
        low = function(*(operand.low for operand in operands))
        certain = all(operand.certain for operand in operands)
        return Floats(nominal, low, low if certain else function(*(operand.high for operand in operands)), nan)
    bounds = _computed(operation.removesuffix("_sat"), scalar, rules.precision, operands)
    # `pow` alone makes numbers out of NaN, and so accounts for its operands' itself.
    return Floats(nominal, bounds.low, bounds.high, bounds.nan if operation == "pow" else bounds.nan | nan)


def host_quotient(rules: Rules, a: Floats, b: Floats) -> Number:
    """Of two f64 scalars. Wherever it is worked out it is rounded correctly, so an exact one has no error.

    That keeps a ratio of scales from straddling the power of two that it equals.
    """
    quotient = a.nominal / b.nominal
    if all(each.low == each.high and not each.nan and np.isfinite(each.low) for each in (a, b)) and b.low:
        exact = np.isfinite(quotient) and Fraction(float(a.low)) / Fraction(float(b.low)) == float(quotient)
        if exact and quotient:
            return point(quotient)
    return apply("div", Scalar.F64, rules, a, b)


def _computed(operation: str, scalar: Scalar, precision: Precision, operands: tuple[Floats, ...]) -> Interval:
    a, b = operands[0], operands[-1]
    own_ulp = 0.0
    match operation:
        case "add":
            true = intervals.add(a, b)
        case "sub":
            true = intervals.subtract(a, b)
        case "mul":
            true = intervals.multiply(a, b, outward=scalar is Scalar.F64)
        case "mod":
            true = intervals.remainder(a, b)
        case "div":
            true, own_ulp = intervals.divide(a, b), 1.0
        case "floordiv":
            true, own_ulp = intervals.floor_divide(a, b), 2.5
        case "pow":
            true, own_ulp = intervals.power(a, b), _OWN_ULP
        case "atan2":
            true, own_ulp = intervals.angle(a, b), _OWN_ULP
        case _:
            true, own_ulp = intervals.unary(operation, _function(operation), a), _OWN_ULP
    ulp = _at(precision.ulp[operation], operands)
    if own_ulp or np.any(ulp > 0.5):
        true = _widened(true, ulp, own_ulp, scalar, operands)
    if operation in ("exp", "exp2") and precision.least_weight:
        true = Interval(
            np.maximum(true.low - precision.least_weight, 0.0),
            true.high + precision.least_weight * (true.high > 0),
            true.nan,
        )
    if operation == "floordiv":
        true = Interval(np.rint(true.low), np.rint(true.high), true.nan)
    return rounded(true, scalar, precision)


def _at(limit: Limit, operands: tuple[Floats, ...]) -> Array:
    if not callable(limit):
        return limit
    return reduce(np.fmax, (limit(*corner) for corner in itertools.product(*map(ends, operands))))


def _widened(true: Interval, ulp: Array, own_ulp: float, scalar: Scalar, operands: tuple[Floats, ...]) -> Interval:
    """Allows for an error in units in the last place. No such error changes a result's sign."""
    format_ = FORMATS[scalar]
    # One more of our own units pays for the rounding in here.
    relative = ulp * format_.epsilon + (own_ulp + 1) * DOUBLE.epsilon
    absolute = ulp * format_.smallest + (own_ulp + 1) * DOUBLE.smallest
    # A zero or an infinity among the results is exact, unless it may be our own underflow or overflow.
    ordinary = reduce(np.logical_and, ((magnitude(x) > 0) & (x.low < np.inf) & (x.high > -np.inf) for x in operands))

    def moved(end: Array, outward: Array) -> Array:
        size = np.abs(end)
        grown = size * (1 + relative) + absolute * (ordinary | (size > 0))
        shrunk = np.where(ordinary, np.minimum(size, DOUBLE.largest), size) * np.maximum(1 - relative, DOUBLE.epsilon)
        return np.copysign(np.where(outward, grown, np.maximum(shrunk - absolute, 0.0)), end)

    low, high = moved(true.low, np.signbit(true.low)), moved(true.high, ~np.signbit(true.high))
    return Interval(low, high, true.nan)


def rounded_at_any_scale(value: Floats, scalar: Scalar) -> Floats:
    """Takes in what rounding to a type makes of a multiple of the values."""
    low, high, _ = _widened(Interval(value.low, value.high), 0.5, 0.0, scalar, (value,))
    return Floats(value.nominal, low, high, value.nan)


def rounded(true: Interval, scalar: Scalar, precision: Precision) -> Interval:
    """Takes in what rounding to a type may make of the values, overflow and flushing included."""
    low, high = np.minimum(true.low, nearest(true.low, scalar)), np.maximum(true.high, nearest(true.high, scalar))
    return flushed(Interval(low, high, true.nan), scalar, precision)


def flushed(interval: Interval, scalar: Scalar, precision: Precision) -> Interval:
    """Takes in zero wherever an interval reaches subnormal numbers that a device may flush."""
    if scalar not in precision.flushed:
        return interval
    low, high, tiny = interval.low, interval.high, FORMATS[scalar].smallest_normal
    above, below = (low > 0) & (low < tiny), (high < 0) & (high > -tiny)
    if not (above.any() or below.any()):
        return interval
    return Interval(np.where(above, 0.0, low), np.where(below, -0.0, high), interval.nan)


def given(array: Array, scalar: Scalar, rules: Rules) -> Floats:
    """Values that a kernel is handed."""
    value = point(array, np.True_)
    if rules.precision is None:
        return value
    low, high, _ = flushed(Interval(array, array), scalar, rules.precision)
    return value._replace(low=low, high=high)


def _test(operation: str, nominal: Array, *operands: Floats) -> Integers:
    a, b = operands[0], operands[-1]
    numbers = ~(a.nan | b.nan)
    match operation:
        case "isnan":
            return between(nominal, np.isnan(a.low), a.nan)
        case "isinf":
            return between(nominal, numbers & np.isinf(a.low) & (a.low == a.high), magnitude(a) == np.inf)
        case "lt":
            return between(nominal, numbers & (a.high < b.low), a.low < b.high)
        case "le":
            return between(nominal, numbers & (a.high <= b.low), a.low <= b.high)
    overlap = (a.low <= b.high) & (b.low <= a.high)
    if operation == "close":
        return known(overlap)
    if a is b:
        equal = between(a.nominal == b.nominal, numbers, overlap)
    else:
        equal = between(a.nominal == b.nominal, numbers & (a.low == b.high) & (a.high == b.low), overlap)
    return negated(equal) if operation == "ne" else equal
