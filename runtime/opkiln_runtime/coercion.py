"""Turns what users pass into what planners take. Messages lack a subject, which `about` adds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln_runtime.abi import Parameter
from opkiln_runtime.dtypes import CODES, FLOATS, describe, fit, numpy_dtype, python_number, type_name
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.host import Array, HostTensor


def integers(value: object, length: int = 1) -> tuple[int, ...]:
    """A vector of 64-bit integers. A lone integer stands for `length` of them."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    items = value if isinstance(value, list | tuple | range) else [value] * length
    try:
        return tuple(int(fit(item, "i64")) for item in items)
    except ArgumentError:
        raise ArgumentError(f"must be a sequence of 64-bit integers, not {describe(value)}") from None


def setting(parameter: Parameter, value: object) -> bool | int | tuple[int, ...] | str:
    """An argument whose meaning does not depend on the call's types."""
    if parameter.kind == "ints":
        return integers(value, parameter.length or 1)
    if parameter.kind == "int":
        return int(fit(value, "i64"))
    if parameter.kind == "bool":
        truth = python_number(value)
        if not isinstance(truth, bool):
            raise ArgumentError(f"must be True or False, not {describe(value)}")
        return truth
    if not isinstance(value, str) or value not in parameter.choices:
        raise ArgumentError(f"must be one of {', '.join(map(repr, parameter.choices))}, not {describe(value)}")
    return parameter.choices[parameter.choices.index(value)]


def is_literal(value: object) -> bool:
    """Whether a value has no fixed type: a scalar, or lists of them. It takes the other operands'."""
    return isinstance(value, bool | int | float | np.generic) or type(value) in (list, tuple)


def _numbers(value: object) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ArgumentError("is a list whose rows differ in length") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise ArgumentError(f"must hold real numbers within 64 bits, not {describe(value)}")
    return array


def natural_type(values: Sequence[object], domain: Sequence[str]) -> str:
    """The type for literals that nothing else gives one: f32, i32 or bool, or the nearest in the domain."""
    arrays = [_numbers(value) for value in values]
    kinds = {array.dtype.kind for array in arrays}
    if kinds == {"b"}:
        wanted = ["bool"]
    elif kinds <= set("biu"):
        ends = [int(end) for array in arrays if array.size for end in (array.min(), array.max())]
        wanted = [name for name in ("i32", "i64", "u64", "u32", "i16", "u16", "i8", "u8") if _holds(name, ends)]
        wanted += ["f32", *FLOATS]
    else:
        wanted = ["f32", *FLOATS]
    own = {array.dtype for array, value in zip(arrays, values, strict=True) if isinstance(value, np.generic)}
    if len(own) == 1 and {dtype.kind for dtype in own} == kinds:
        wanted.insert(0, type_name(own.pop()))
    return next((name for name in wanted if name in domain), domain[0])


def _holds(name: str, numbers: Sequence[int]) -> bool:
    limits = np.iinfo(numpy_dtype(name))
    return all(limits.min <= number <= limits.max for number in numbers)


def literal_tensor(value: Any, name: str) -> HostTensor:
    """A literal as a tensor of a type that is not quantized."""
    if not isinstance(value, list | tuple):
        return HostTensor(np.array(fit(value, name), numpy_dtype(name)), name)
    array = _numbers(value)
    finite = array[np.isfinite(array)]
    for end in (finite.min(), finite.max()) if finite.size else array.ravel()[:1]:
        fit(end, name)
    return HostTensor(array.astype(numpy_dtype(name)), name)


def quantized_literal(value: object, name: str, scale: float, zero_point: int) -> HostTensor:
    """A real number as a quantized tensor, with no rounding beyond f32's.

    It takes the other operand's scale and zero point if one of their codes is that number.
    """
    number = fit(value, name)
    if not math.isfinite(number):
        raise ArgumentError(f"must be finite to stand for a {name} tensor, not {number}")
    dtype = numpy_dtype(name)
    steps = round(number / scale)
    if _holds(CODES[name], [steps + zero_point]) and fit(steps * scale, "f64") == number:
        return HostTensor(np.array(steps + zero_point, dtype), name, scale, zero_point)
    return HostTensor(np.array(number > 0, dtype), name, abs(number), int(number < 0))
