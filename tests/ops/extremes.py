"""Tensors that span the whole range of a type, and holding a result to its exact value there."""

import ml_dtypes
import numpy as np

from opkiln_runtime.host import HostTensor
from tests.ops.drawing import DTYPES, FLOATS, QUANTIZED
from tests.ops.expecting import ROUNDINGS, assert_holds, real, stored

# It has the exponents for the powers of every f64.
WIDE = np.longdouble
# Powers of two, so that real values are exact. The ends take every code close to those of an f32.
SCALES = (2.0**-120, 2.0**-4, 2.0**110)


def exact(x):
    """A tensor's values: Python's unbounded integers for an integer type, else wider floats than any of ours."""
    values = real(x)
    return values if values.dtype == object else values.astype(WIDE)


def changed(x, change):
    """A tensor of the same type and scale, with `change` of the stored elements."""
    array = np.array(change(stored(x)), order="C")
    return x._replace(array=array) if isinstance(x, HostTensor) else array


def spanning(type_, length, scale=1.0, few=False):
    """Rows that go from a type's least values to its greatest, with one sign and with both, and a row of zeros."""
    random = np.random.default_rng(length)
    if type_ == "bool":
        return np.stack([random.random(length) < 0.5, np.ones(length, bool), np.zeros(length, bool)])
    if type_ in FLOATS:
        return _floats(random, DTYPES[type_], length, few)
    dtype, limits = DTYPES[type_], np.iinfo(DTYPES[type_])
    anywhere = random.integers(limits.min, limits.max, length, dtype, endpoint=True)
    few_bits = random.integers(0, 8, length, dtype)
    ends = np.where(few_bits < 4, dtype.type(limits.min), dtype.type(limits.max))
    rows = [anywhere, np.full(length, limits.max, dtype), np.full(length, limits.min, dtype), limits.max - few_bits]
    rows += [] if few else [ends, few_bits, anywhere >> random.integers(0, limits.bits, length, dtype), 0 * few_bits]
    return HostTensor(np.stack(rows), type_, scale, limits.min + 3) if type_ in QUANTIZED else np.stack(rows)


def _floats(random, dtype, length, few):
    info = ml_dtypes.finfo(dtype)
    low, high, largest = info.minexp, info.maxexp, WIDE(float(info.max))
    # Squares leave the range around half of each end.
    exponents = (low + 2, high // 2 - 2) if few else (low - 3, low + 2, low // 2 - 3, low // 2 + 9, -3, 0, 3)
    exponents += (high,) if few else (high // 2 - 3, high // 2 + 2, high - 4, high)
    rows = [np.ldexp(random.uniform(least, 1, length).astype(WIDE), each) for each in exponents for least in (-1, 0.5)]
    rows.append(np.full(length, largest))
    if not few:
        mixed = np.ldexp(random.uniform(-1, 1, length).astype(WIDE), random.integers(low, high, length))
        # Its partial sums overflow, though the whole is one element.
        cancelling = np.sign(length // 2 - np.arange(length) - 0.5) * np.ldexp(WIDE(1), high - 1)
        rows += [mixed, cancelling, np.zeros(length, WIDE)]
    return np.clip(rows, -largest, largest).astype(np.float64).astype(dtype)


def assert_right(actual, expected, type_, codes=None, size=0):
    """As `assert_holds`, but a value that the type can hold must be finite. An infinite `size` allows anything."""
    if type_ not in FLOATS:
        quantized = type_ in QUANTIZED
        assert_holds(actual, np.asarray(expected, float) if quantized else expected, type_, codes, np.float64(size))
        return
    assert (actual.dtype, actual.shape) == (DTYPES[type_], np.shape(expected))
    actual, expected = actual.astype(np.float64).astype(WIDE), np.asarray(expected, WIDE)
    own, working = ml_dtypes.finfo(DTYPES[type_]), np.finfo(np.float64 if type_ == "f64" else np.float32)
    error = ROUNDINGS * (working.eps * (np.abs(expected) + size) + WIDE(working.smallest_subnormal))
    error += (float(own.eps) * np.abs(expected) + WIDE(float(own.smallest_subnormal))) / 2
    overflows = (np.abs(expected) > float(own.max)) & (actual == np.sign(expected) * np.inf)
    close = np.isfinite(expected) & (np.abs(actual - expected) <= error)
    right = close | overflows | np.isnan(expected) & np.isnan(actual) | np.isposinf(size)
    assert right.all(), f"{actual[~right][:4]} is not {expected[~right][:4]}, at {np.argwhere(~right)[:4].tolist()}"
