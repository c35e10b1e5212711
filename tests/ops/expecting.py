"""Holding a stored result to the real values that an independent reference gives."""

import numpy as np

from opkiln_runtime.host import HostTensor
from tests.ops.drawing import DTYPES, FLOATS, QUANTIZED

# How many roundings of the working type, at the size of the operands, a short computation may be off by.
ROUNDINGS = 16


def real(x):
    """A tensor's values: Python's unbounded integers for an integer type, else `f64`."""
    if isinstance(x, HostTensor):
        return (x.array.astype(np.float64) - x.zero_point) * x.scale
    return x.astype(object) if x.dtype.kind in "iub" else x.astype(np.float64)


def stored(x):
    return x.array if isinstance(x, HostTensor) else x


def quantization(x):
    return (x.scale, x.zero_point) if isinstance(x, HostTensor) else None


def each(function, *operands):
    """`function` of Python numbers, applied with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)


def wrapped(values, type_):
    limits = np.iinfo(DTYPES[type_])
    return each(lambda value: (value - limits.min) % 2**limits.bits + limits.min, values)


def saturated(values, type_):
    limits = np.iinfo(DTYPES[type_])
    return each(lambda value: min(max(value, limits.min), limits.max), values)


def assert_same_bits(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(np.asarray(actual).view(bits), expected.view(bits))


def assert_holds(actual, expected, type_, codes=None, size=0.0):
    """`actual` is `expected` as `type_` stores it: exactly for integers, else but for the working type's rounding.

    `codes` is a quantized result's scale and zero point. `size` is that of terms which may cancel on the way.
    """
    assert (actual.dtype, actual.shape) == (DTYPES[type_], np.shape(expected))
    if type_ not in FLOATS + QUANTIZED:
        np.testing.assert_array_equal(actual, np.asarray(expected, object).astype(actual.dtype))
        return
    actual, expected = actual.astype(np.float64), np.asarray(expected, np.float64)
    working = np.finfo(np.float64 if type_ == "f64" else np.float32)
    with np.errstate(all="ignore"):
        error = np.nan_to_num(ROUNDINGS * (working.eps * (np.abs(expected) + size) + working.tiny), posinf=0)
        low, high = (_rounded(expected + side * error, type_, codes) for side in (-1, 1))
    right = (low <= actual) & (actual <= high) | np.isnan(low) & np.isnan(actual)
    assert right.all(), f"{actual[~right]} is not from {low[~right]} to {high[~right]}"


def _rounded(values, type_, codes):
    if type_ in FLOATS:
        return np.asarray(values).astype(DTYPES[type_]).astype(np.float64)
    scale, zero_point = codes
    limits = np.iinfo(DTYPES[type_])
    return np.asarray(np.clip(np.rint(np.nan_to_num(values / scale)) + zero_point, limits.min, limits.max))


def laid_out(x, layout):
    """An image with its channels on axis 1, as `layout` has it."""
    if layout == "NCHW":
        return x
    moved = np.ascontiguousarray(np.moveaxis(stored(x), 1, -1))
    return x._replace(array=moved) if isinstance(x, HostTensor) else moved
