"""The stored types' NumPy forms, and moving floats between them and f64 without losing a bit."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opkiln.ir.types import Scalar
from opkiln.reference.values import Array


class Format(NamedTuple):
    """A binary floating-point format."""

    bits: int
    fraction_bits: int

    @property
    def top_exponent(self) -> int:
        return (1 << self.bits - self.fraction_bits - 2) - 1

    @property
    def epsilon(self) -> float:
        """The most that a unit in the last place can be, as a share of a normal number."""
        return 2.0**-self.fraction_bits

    @property
    def largest(self) -> float:
        return (2 - self.epsilon) * 2.0**self.top_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.top_exponent)

    @property
    def smallest(self) -> float:
        return self.smallest_normal * self.epsilon


FORMATS = {
    Scalar.F16: Format(16, 10),
    Scalar.BF16: Format(16, 7),
    Scalar.F32: Format(32, 23),
    Scalar.F64: Format(64, 52),
}
DOUBLE = FORMATS[Scalar.F64]


@cache
def dtype_of(scalar: Scalar) -> np.dtype[Any]:
    """The NumPy type of stored values or codes. Without ml_dtypes, that of bf16 is its bits'."""
    if scalar is Scalar.BF16:
        try:
            return np.dtype(importlib.import_module("ml_dtypes").bfloat16)  # type: ignore[no-any-return]
        except ImportError:
            return np.dtype(np.uint16)
    if scalar.kind == "bool":
        return np.dtype(np.bool_)
    letter = "f" if scalar.kind == "float" else "i" if scalar.signed else "u"
    return np.dtype(f"{letter}{scalar.bits // 8}")


def nearest(array: Array, scalar: Scalar) -> Array:
    """Rounds f64 to a float type, ties to even, and gives f64 again."""
    if scalar is Scalar.F64:
        return array
    if scalar is not Scalar.BF16:
        return array.astype(dtype_of(scalar)).astype(np.float64)
    format_ = FORMATS[scalar]
    last_place = np.maximum(np.frexp(array)[1], 2 - format_.top_exponent) - 1 - format_.fraction_bits
    rounded = np.ldexp(np.rint(np.ldexp(array, -last_place)), last_place)
    return np.where(np.abs(rounded) > format_.largest, np.copysign(np.inf, array), rounded)


def bits_of(stored: Array) -> Array:
    return stored.view(f"u{stored.itemsize}")


def decode(stored: Array, scalar: Scalar) -> Array:
    """Stored floats as f64. A NaN keeps its sign and payload, and stays signalling if it was."""
    bits, format_ = bits_of(stored), FORMATS[scalar]
    narrow = (bits.astype(np.uint32) << 16).view(np.float32) if scalar is Scalar.BF16 else stored
    wide = np.array(narrow, np.float64)
    nan = np.isnan(wide)
    if scalar is not Scalar.F64 and nan.any():
        found = bits[nan].astype(np.uint64)
        payload = (found << 64 - format_.fraction_bits) >> 12
        bits_of(wide)[nan] = (found >> format_.bits - 1 << 63) | 0x7FF << 52 | payload
    return wide


def encode(wide: Array, scalar: Scalar) -> Array:
    """The inverse of `decode`, rounding to nearest even where it must."""
    wide, format_ = np.asarray(wide), FORMATS[scalar]
    if scalar is Scalar.BF16:
        upper_halves = bits_of(np.array(nearest(wide, scalar), np.float32)) >> 16
        stored = np.array(upper_halves, np.uint16).view(dtype_of(scalar))
    else:
        stored = np.array(wide, dtype_of(scalar))
    nan = np.isnan(wide)
    if scalar is not Scalar.F64 and nan.any():
        found = bits_of(wide[nan])
        payload = (found << 12) >> 64 - format_.fraction_bits
        payload = np.where(payload == 0, 1 << format_.fraction_bits - 1, payload)
        exponent = (1 << format_.bits - 1) - (1 << format_.fraction_bits)
        bits_of(stored)[nan] = (found >> 63 << format_.bits - 1) | exponent | payload
    return stored


def as_stored(array: object, scalar: Scalar) -> Array:
    """An array in a stored type's NumPy form and this machine's byte order. bf16 may come as its bits."""
    given, wanted = np.asarray(array), dtype_of(scalar)
    if not given.dtype.isnative:
        given = given.byteswap().view(given.dtype.newbyteorder())
    if scalar is Scalar.BF16 and given.dtype == np.uint16:
        return given.view(wanted)
    if given.dtype == wanted:
        return given
    return encode(given.astype(np.float64), scalar) if scalar.kind == "float" else given.astype(wanted)
