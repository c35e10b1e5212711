"""What a target's arithmetic may get wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from opkiln.ir.expressions import Reduce
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.reference.values import Array

# A constant, or a function of the operands' values. A function is taken at the ends of their intervals.
Limit = float | Callable[..., Array]


def blocked_depth(terms: Array) -> Array:
    """The most additions that one of so many terms passes through in a kernel's blocked sum."""
    return (terms - 1).clip(0, 288 + (terms > 1 << 24) * (terms >> 18))


@dataclass(frozen=True)
class Precision:
    """The rules that error bounds are derived from."""

    # By operation, in units in the last place. Half a unit means correctly rounded.
    ulp: Mapping[str, Limit]
    # The types whose subnormal numbers may become zero in any operation but a move.
    flushed: frozenset[Scalar] = frozenset({Scalar.F32, Scalar.BF16})
    sum_depth: Callable[[Array], Array] = blocked_depth
    # Further units in the last place for each term of a sum that kernels compute in another way than it is written.
    allowance: Callable[[Reduce], float] = lambda _: 0.0


OPENCL = Precision({name: operation.ulp for name, operation in ELEMENTWISE.items()})


def _exponential(x: Array) -> Array:
    """Beyond this size, the result is zero or infinite."""
    return 3 + 2 * np.fmin(np.abs(x), 160.0)


def _logarithm(x: Array) -> Array:
    """Near 1 it is the series of `log1p`."""
    return np.where((x >= 0.5) & (x <= 2.0), 8.0, 3.0)


def _power(x: Array, y: Array) -> Array:
    """That of `exp2(y * log2(x))`: the logarithm's errors, times `y`, move the exponent."""
    x, y = np.abs(x), np.abs(y)
    exponent = np.nan_to_num(y * np.abs(np.log2(x)), nan=0.0).clip(0.0, 160.0)
    shift = np.where((x >= 0.5) & (x <= 2.0), 6.0, 3.5) * exponent * 2.0**-23
    return _exponential(exponent) + np.expm1(shift * np.log(2.0)) * 2.0**23


# GLSL ES 3.10, 4.7.1, for highp floats that are rounded to nearest.
_GLSL_BUILT_INS: dict[str, Limit] = {
    "div": 2.5,
    "rsqrt": 2,
    "sqrt": 2 + 2.5,
    "exp": _exponential,
    "exp2": _exponential,
    "pow": _power,
}
# What follows from those for the functions that the shaders' prelude makes of them and of series.
_GLSL_DERIVED: dict[str, Limit] = {
    "floordiv": 3.5,
    "expm1": lambda x: 8 + _exponential(np.fmax(x, 0.0)),
    "tanh": 15,
    "log": _logarithm,
    "log2": _logarithm,
    "log1p": 8,
    "atan": 8,
    "erf": 8,
    "erfc": lambda x: 40 + 3 * np.fmin(np.fmax(x, 0.0), 11.0) ** 2,
}
GLES = Precision({**OPENCL.ulp, **_GLSL_BUILT_INS, **_GLSL_DERIVED})

BY_LANGUAGE = {"opencl": OPENCL, "gles": GLES}


@dataclass(frozen=True)
class Rules:
    """How one evaluation treats floats."""

    # Without one, only nominal values are computed.
    precision: Precision | None
    # For `~=`: literals, stores to outputs and quantization count as error too, so that every interval
    # holds the value that exact arithmetic would give.
    ideal: bool = False
    # For the host's steps: nominal values are rounded to their type after every operation.
    stepwise: bool = False
