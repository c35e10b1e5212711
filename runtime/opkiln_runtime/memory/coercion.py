"""Turns what users pass into what planners take. Messages lack a subject, which `about` adds."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from opkiln_runtime.abi import Parameter
from opkiln_runtime.dtypes import CODES, FLOATS, describe, fit, numpy_dtype, python_number, type_name
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.host import Array, HostTensor, as_array

_PYTHON_NUMBERS = {bool, int, float}
_INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")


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


def _typed_parts(value: object) -> Iterator[Array]:
    """The arrays and NumPy scalars in a literal."""
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        if not set(map(type, value)) <= _PYTHON_NUMBERS:
            for item in value:
                yield from _typed_parts(item)
    elif getattr(value, "scale", None) is not None:
        raise ArgumentError("is a list of quantized tensors, which would lose their scale: join them with np.stack")
    elif hasattr(value, "dtype"):
        yield as_array(value)


def holds_typed(value: object) -> bool:
    return next(_typed_parts(value), None) is not None


def _numbers(value: object) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ArgumentError("is a list whose rows differ in length") from None
    # This refuses masked and quantized arrays, of which NumPy has just taken the bare elements.
    kinds = {part.dtype.kind for part in _typed_parts(value)}
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise ArgumentError(f"must hold real numbers within 64 bits, not {describe(value)}")
    if array.dtype == np.float64 and "f" not in kinds and array.size and array.max() >= 2**53:
        # NumPy makes floats of integers, if some are signed and others need a u64.
        exact = np.array(value, object)
        if all(isinstance(item, int | np.integer) for item in exact.flat):
            whole = [int(item) for item in exact.flat]
            if name := next((name for name in ("i64", "u64") if _holds(name, whole)), None):
                return np.array(whole, numpy_dtype(name)).reshape(array.shape)
    return array


def natural_type(
    values: Sequence[object], domain: Sequence[str], wide: bool = False, results: Collection[str] = ()
) -> str:
    """The type for literals that nothing else gives one, or the nearest in the domain.

    That is the type of the arrays and NumPy scalars in them, or else f32, i32 or bool. It has 64 bits if one of
    those has or `wide` asks for it, and if fewer would spoil results of these other types.
    """
    arrays = [_numbers(value) for value in values]
    kinds = {array.dtype.kind for array in arrays}
    own = {part.dtype for value in values for part in _typed_parts(value)}
    wide = wide or any(dtype.itemsize == 8 for dtype in own)
    wanted: list[str] = []
    if own and {dtype.kind for dtype in own} >= kinds:
        # Unless NumPy has no type for them all, or a Python number beside them does not fit it.
        with contextlib.suppress(TypeError, ArgumentError):
            common = type_name(np.result_type(*own))
            for array in arrays:
                _check_fit(array, common)
            wanted.append(common)
    if kinds == {"b"}:
        wanted.append("bool")
    elif kinds <= set("biu"):
        ends = [int(end) for array in arrays if array.size for end in (array.min(), array.max())]
        first = ("i64", "u64") if wide or "i64" in results or "u64" in results else ()
        order = (*first, "i32", "i64", "u64", "u32", "i16", "u16", "i8", "u8")
        wanted += [name for name in order if _holds(name, ends)]
    if any(name in _INTEGERS for name in results):
        with np.errstate(over="ignore"):
            reals = [array.astype(np.float64) for array in arrays]
            wide = wide or not all(np.array_equal(np.trunc(x), np.trunc(x.astype(np.float32)), True) for x in reals)
    if kinds != {"b"}:
        wanted += ["f64"] * wide + ["f32", *FLOATS]
    return next((name for name in wanted if name in domain), domain[0])


def _holds(name: str, numbers: Sequence[int]) -> bool:
    limits = np.iinfo(numpy_dtype(name))
    return all(limits.min <= number <= limits.max for number in numbers)


def _check_fit(array: Array, name: str) -> None:
    finite = array[np.isfinite(array)]
    for end in (finite.min(), finite.max()) if finite.size else array.ravel()[:1]:
        fit(end, name)


def literal_tensor(value: Any, name: str) -> HostTensor:
    """A literal as a tensor of a type that is not quantized."""
    if not isinstance(value, list | tuple):
        return HostTensor(np.array(fit(value, name), numpy_dtype(name)), name)
    array = _numbers(value)
    _check_fit(array, name)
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
