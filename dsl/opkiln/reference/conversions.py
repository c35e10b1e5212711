"""Literals, `Widen` and `Convert`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from opkiln.ir.types import Scalar
from opkiln.reference import floats, integers
from opkiln.reference.formats import decode, dtype_of, encode, nearest
from opkiln.reference.intervals import Interval
from opkiln.reference.precision import Rules
from opkiln.reference.values import Array, Floats, Integers, Number, between, known, mapped, point


def literal(value: Any, scalar: Scalar, rules: Rules) -> Number:
    """A Python value as a wide type."""
    if scalar is Scalar.STRING:
        return known(np.str_(value))
    if scalar.kind == "bool":
        return known(np.bool_(value))
    if scalar.kind != "float":
        return known(np.uint64(int(value) % (1 << 64)).astype(dtype_of(scalar)))
    written = np.float64(value)
    number = floats.given(nearest(written, scalar), scalar, rules)
    if not rules.ideal or number.nominal == np.rint(written):
        # Which NaN a literal or a parameter stands for is left open.
        return number._replace(exact=~number.nan)
    # Even in f64, a fraction may stand for a decimal number on either side of it.
    low, high = np.nextafter(written, -np.inf), np.nextafter(written, np.inf)
    return Floats(number.nominal, np.minimum(number.low, low), np.maximum(number.high, high), number.nan)


def widen(value: Number, source: Scalar, rules: Rules, quantization: tuple[Any, ...]) -> Number:
    if isinstance(value, Floats):
        return value if source.wide is source else value._replace(exact=value.exact & (value.low == value.high))
    if source.kind != "quantized":
        return mapped(lambda array: array.astype(dtype_of(source.wide), copy=False), value)
    scale, zero_point = quantization
    steps = _integer_to_float(integers.apply("sub", value, zero_point), Scalar.F32, rules)
    return floats.apply("mul", Scalar.F32, rules, steps, scale)


def convert(
    value: Number, source: Scalar, target: Scalar, rules: Rules, saturate: bool, quantization: tuple[Any, ...]
) -> Number:
    if source is target:
        return value
    if target.kind == "bool":
        if isinstance(value, Floats):
            return floats.apply("ne", source, rules, value, point(np.float64(0)))
        return integers.apply("ne", value, known(value.nominal.dtype.type(0)))
    if target.kind == "quantized":
        if isinstance(value, Integers):
            value, source = _integer_to_float(value, Scalar.F32, rules), Scalar.F32
        return _quantize(value, source, target, rules, *quantization)
    if isinstance(value, Integers):
        if target.kind == "float":
            return _integer_to_float(value, target, rules)
        return clamp(value, target) if saturate else _wrap(value, target)
    if target.kind == "float":
        return _float_to_float(value, target, rules)
    rounding = np.rint if saturate else np.trunc
    return _to_integers(value, rounding(value.nominal), rounding(value.low), rounding(value.high), target)


def _float_to_float(value: Floats, target: Scalar, rules: Rules) -> Floats:
    nominal = nearest(value.nominal, target)
    if rules.precision is None:
        return point(nominal)
    low, high, _ = floats.rounded(Interval(value.low, value.high), target, rules.precision)
    return Floats(nominal, low, high, value.nan, value.exact & (low == high))


def as_cast(value: Number, target: Scalar, rules: Rules) -> Number:
    """A converted value without the room for skipping its rounding, which only one pass over a softmax does."""
    if not isinstance(value, Floats) or rules.precision is None:
        return value
    if rules.precision.recasts and target.bits == 16:
        return floats.rounded_at_any_scale(value, target)
    if rules.ideal:
        return value
    return value._replace(low=nearest(value.low, target), high=nearest(value.high, target))


def _may_round(whole: Array) -> Array:
    """Where a 64-bit integer may need more than the 53 bits of an f64."""
    return (np.abs(whole.astype(np.float64)) >= 2.0**53) & (whole & 0x7FF != 0)


def _integer_to_float(value: Integers, target: Scalar, rules: Rules) -> Floats:
    nominal = value.nominal.astype(np.float64)
    wide = Floats(nominal, value.low.astype(np.float64), value.high.astype(np.float64), np.False_, np.True_)
    if value.nominal.itemsize == 8 and np.any(np.maximum(-wide.low, wide.high) >= 2.0**53):
        # Rounding twice could be wrong, so these are rounded to odd first, and bounded on both sides.
        low = np.where(_may_round(value.low), np.nextafter(wide.low, -np.inf), wide.low)
        high = np.where(_may_round(value.high), np.nextafter(wide.high, np.inf), wide.high)
        if target is not Scalar.F64:
            odd = value.nominal >> 12 << 12 | (value.nominal & 0xFFF != 0).astype(value.nominal.dtype) << 11
            nominal = np.where(np.abs(nominal) >= 2.0**53, odd.astype(np.float64), nominal)
        wide = Floats(nominal, np.minimum(low, nominal), np.maximum(high, nominal), np.False_, np.True_)
    return _float_to_float(wide, target, rules)


def _clamped(whole: Array, target: Scalar) -> Array:
    """Whole floats as an integer type, clamped, with 0 for NaN."""
    least, most = target.limits
    over = whole >= float(most + 1)
    inside = np.where(over | np.isnan(whole), 0.0, np.maximum(whole, float(least))).astype(dtype_of(target))
    return np.where(over, dtype_of(target).type(most), inside)


def _to_integers(value: Floats, nominal: Array, low: Array, high: Array, target: Scalar) -> Integers:
    low, high = np.where(value.nan, np.fmin(low, 0), low), np.where(value.nan, np.fmax(high, 0), high)
    return between(*(_clamped(whole, target) for whole in (nominal, low, high)))


def _quantize(
    value: Floats, source: Scalar, target: Scalar, rules: Rules, scale: Floats, zero_point: Integers
) -> Integers:
    quotient = floats.apply("div", source, rules, value, scale)
    assert isinstance(quotient, Floats)
    nominal = np.rint(nearest(quotient.nominal, source))
    if rules.precision is None:
        steps = known(_clamped(nominal, Scalar.I32))
    else:
        down, up = (np.floor, np.ceil) if rules.ideal else (np.rint, np.rint)
        steps = _to_integers(quotient, nominal, down(quotient.low), up(quotient.high), Scalar.I32)
    unclamped = integers.apply("add_sat", steps, zero_point)
    codes = clamp(unclamped, target)
    return between(codes.nominal, unclamped.low, unclamped.high) if rules.ideal else codes


def bitcast(value: Number, source: Scalar, target: Scalar, rules: Rules) -> Number:
    """One of the types is an integer. Bits keep the order of the values on one side of zero, or reverse it."""
    if source.bits != target.bits or (isinstance(value, Floats) and target.kind == "float"):
        return literal(0, target, rules)  # In an instantiation that does not get here.
    if isinstance(value, Floats):
        nominal, low, high = (encode(each, source).view(dtype_of(target)) for each in value[:3])
        if rules.precision is None:
            return known(nominal)
        ordered = ~value.nan & ((value.low > 0) | (value.high < 0))
        least, most = (dtype_of(target).type(end) for end in target.limits)
        low, high = np.where(ordered, np.minimum(low, high), least), np.where(ordered, np.maximum(low, high), most)
        return between(nominal, np.where(value.exact, nominal, low), np.where(value.exact, nominal, high))
    if target.kind != "float":
        return _wrap(value, target)
    real, first, last = (decode(np.asarray(each, dtype_of(source)).view(dtype_of(target)), target) for each in value)
    exact = floats.given(real, target, rules)
    if value.certain or rules.precision is None:
        return exact
    ordered = (np.signbit(first) == np.signbit(last)) & ~np.isnan(first) & ~np.isnan(last)
    low, high = np.where(ordered, np.minimum(first, last), -np.inf), np.where(ordered, np.maximum(first, last), np.inf)
    low, high, _ = floats.flushed(Interval(low, high), target, rules.precision)
    return mapped(partial(np.where, value.low == value.high), exact, Floats(real, low, high, ~ordered))


def held_as(scalar: Scalar) -> np.dtype[Any]:
    """The NumPy type of `Integers` of this type. Codes are held as the i32 that `code` makes of them."""
    return dtype_of(Scalar.I32 if scalar.kind == "quantized" else scalar)


def clamp(value: Integers, target: Scalar) -> Integers:
    if value.nominal.dtype == np.bool_:
        return _wrap(value, target)
    limits = np.iinfo(value.nominal.dtype)
    least, most = max(target.limits[0], limits.min), min(target.limits[1], limits.max)
    return mapped(lambda array: np.minimum(np.maximum(array, least), most).astype(held_as(target)), value)


def _wrap(value: Integers, target: Scalar) -> Integers:
    wrapped = mapped(lambda array: array.astype(held_as(target)), value)
    if value.certain:
        return wrapped
    # The ends still bound the values if they have stayed in order and as far apart as they were.
    kept = (wrapped.low <= wrapped.high) & (_width(wrapped) == _width(value))
    least, most = target.limits
    return between(wrapped.nominal, np.where(kept, wrapped.low, least), np.where(kept, wrapped.high, most))


def _width(value: Integers) -> Array:
    return value.high.astype(np.uint64) - value.low.astype(np.uint64)
