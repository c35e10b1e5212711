"""The types that tensors hold, their NumPy counterparts, and how a number is fitted to one."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np

from opkiln_runtime.errors import ArgumentError

_NUMPY_NAMES = {
    "bool": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "u64": "uint64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}
_BY_NUMPY_NAME = {theirs: ours for ours, theirs in _NUMPY_NAMES.items()}

# The type of each quantized type's codes, and the other way round.
CODES = {"qu8": "u8", "qi8": "i8", "qi16": "i16"}
QUANTIZED = {codes: quantized for quantized, codes in CODES.items()}

_DTYPES = {name: np.dtype(_NUMPY_NAMES[CODES.get(name, name)]) for name in (*_NUMPY_NAMES, *CODES) if name != "bf16"}
_BY_DTYPE = {dtype: name for name, dtype in _DTYPES.items() if name not in CODES}
ITEM_BYTES = {name: dtype.itemsize for name, dtype in _DTYPES.items()} | {"bf16": 2}

# Each float type's significant bits, and the exponent of its largest power of two.
FLOATS = {"f16": (11, 15), "bf16": (8, 127), "f32": (24, 127), "f64": (53, 1023)}
_LIMITS = {name: (np.iinfo(dtype).min, np.iinfo(dtype).max) for name, dtype in _DTYPES.items() if dtype.kind in "iu"}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """What NumPy stores a type as: its codes' type, if it is quantized."""
    if name != "bf16":
        return _DTYPES[name]
    try:
        dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise ArgumentError("NumPy holds bf16 only through ml_dtypes: pip install ml_dtypes") from None
    return dtype


def type_name(dtype: Any) -> str:
    """Our name for a type, from our name, NumPy's or torch's. Ours wins: "i8" has 8 bits."""
    if isinstance(dtype, np.dtype):
        name = _BY_DTYPE.get(dtype) or _BY_NUMPY_NAME.get(dtype.name)
    elif isinstance(dtype, type):
        try:
            name = _BY_NUMPY_NAME.get(np.dtype(dtype).name)
        except TypeError:
            name = None
    else:
        text = str(dtype).removeprefix("torch.")
        name = text if text in ITEM_BYTES else _BY_NUMPY_NAME.get(text)
    if name is None:
        raise ArgumentError(f"has the unknown type {dtype}; the types are {', '.join(ITEM_BYTES)}")
    return name


def describe(value: object) -> str:
    """A value as an error message quotes it."""
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def python_number(value: object) -> bool | int | float | None:
    """The bool, int or float that a Python or NumPy scalar stands for; None for anything else."""
    if getattr(value, "scale", None) is not None:
        return None
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        value = value.item()
    return value if isinstance(value, bool | int | float) else None


def fit(value: object, name: str) -> bool | int | float:
    """A scalar rounded to a type (to f32 for a quantized one). Refuses what the type cannot hold."""
    number = python_number(value)
    if name == "bool":
        if not isinstance(number, int) or number not in (0, 1):
            raise ArgumentError(f"must be True or False, not {describe(value)}")
        return bool(number)
    if name in FLOATS or name in CODES:
        if number is None or isinstance(number, bool):
            raise ArgumentError(f"must be a number ({name}), not {describe(value)}")
        return _round(number, name if name in FLOATS else "f32")
    if not isinstance(number, int) or isinstance(number, bool):
        raise ArgumentError(f"must be an integer ({name}), not {describe(value)}")
    lowest, highest = _LIMITS[name]
    if not lowest <= number <= highest:
        raise ArgumentError(f"must fit in {name} ({lowest} to {highest}), but is {describe(number)}")
    return int(number)


def _round(number: float, name: str) -> float:
    if isinstance(number, float) and (number == 0 or not math.isfinite(number)):
        return number
    bits, top = FLOATS[name]
    largest = math.ldexp(2 - math.ldexp(1, 1 - bits), top)
    try:
        last_place = max(math.frexp(number)[1], 2 - top) - bits
        rounded = math.copysign(math.ldexp(round(math.ldexp(number, -last_place)), last_place), number)
    except OverflowError:
        rounded = math.inf
    if abs(rounded) > largest:
        raise ArgumentError(f"must fit in {name} (up to {largest:.6g} either way), but is {describe(number)}")
    return rounded


def fit_scale(value: object) -> float:
    scale = fit(value, "f32")
    # A subnormal scale would be flushed to 0 on some devices, and its reciprocal overflows on all.
    if not 2.0**-126 <= scale < math.inf:
        raise ArgumentError(f"must be a positive, finite and normal f32, not {describe(value)}")
    return scale


def fit_zero_point(value: object, name: str) -> int:
    return int(fit(value, CODES[name]))


class about:
    """Puts a subject before the message of an `ArgumentError`, as in `with about("add: a"):`."""

    __slots__ = ("subject",)

    def __init__(self, subject: str) -> None:
        self.subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ArgumentError):
            error.args = (f"{self.subject} {error}",)
