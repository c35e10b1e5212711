"""What a target's arithmetic may get wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Reduce
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.reference.formats import FORMATS, Format
from opkiln.reference.values import Array
from opkiln_runtime.abi import Launch

# A constant, or a function of the operands' values. A function is taken at the ends of their intervals.
Limit = float | Callable[..., Array]


def blocked_depth(terms: Array) -> Array:
    """The most additions that one of so many terms passes through in a kernel's blocked sum."""
    return (terms - 1).clip(0, 288 + (terms > 1 << 24) * (terms >> 18))


class Narrowing(NamedTuple):
    """A shorter format that a value may pass through, and how many of its units in the last place that can cost."""

    format: Format
    ulp: float = 0.5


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
    # What becomes of the factors in an f32 sum of products.
    factors: Narrowing | None = None
    # The type in which f32 sums are added up.
    accumulator: Scalar = Scalar.F32
    # Whether arithmetic may be grouped in another way than the spec's: see `regrouping`.
    regroups: bool = False
    # Whether a cast to 16 bits may round its value at another scale, or not at all.
    recasts: bool = False
    # How much of an exponential may be lost beside its relative error. A `Paired` weight may lose twice this share
    # of the largest in its sum.
    least_weight: float = 0.0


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
    "atan2": 12,
    "erf": 8,
    "erfc": lambda x: 40 + 3 * np.fmin(np.fmax(x, 0.0), 11.0) ** 2,
}
GLES = Precision({**OPENCL.ulp, **_GLSL_BUILT_INS, **_GLSL_DERIVED})

BY_LANGUAGE = {"opencl": OPENCL, "gles": GLES}


def unit_depth(terms: Array) -> Array:
    """The same on matrix units, in roundings.

    A unit aligns a sum and 8 or more products to the largest, and cuts off each, and then their total. A cut costs two
    roundings. After a run of 1,024 terms, the sum joins those of the runs before it, of which there are fewer than 256.
    Hopper's keep two more bits for 16 products at a time, so that their runs of 4,096 terms lose no more.
    """
    return 2 * terms.clip(0, 1024) + 4 * terms.clip(0, 1024 // 8) + blocked_depth(terms)


def _depth_in_pieces(terms: Array) -> Array:
    """A softmax's weight reaches the units as up to three terms."""
    return unit_depth(3 * terms)


def _rough_in_halves(x: Array) -> Array:
    return _exponential(x) + 4


def _faded(node: Reduce) -> float:
    """A softmax's total that is taken with its maximum is multiplied by an exponential up to 68 times."""
    return 68 * (ELEMENTWISE["exp"].ulp + 0.5) * (getattr(bare(node.term), "operation", "") == "exp")


def for_launches(precision: Precision, launches: Iterable[Launch]) -> Precision:
    """The rules for a call that takes these."""
    for launch in launches:
        if launch.schedule == "units" and precision.sum_depth is not _depth_in_pieces:
            precision = replace(precision, sum_depth=unit_depth)
        if launch.schedule == "one_pass_units":
            # Two f16s hold 21 bits of a weight that is scaled by 2^15, and each may lose 2^-25 of that.
            in_halves = "-DUNITS=1" in launch.options and "-DROUNDED=1" not in launch.options
            rough = _rough_in_halves if in_halves else _exponential
            exponentials: dict[str, Limit] = {"exp": rough, "exp2": ELEMENTWISE["exp2"].ulp + 4 * in_halves}
            precision = replace(precision, sum_depth=_depth_in_pieces, ulp={**precision.ulp, **exponentials})
            precision = replace(precision, least_weight=2.0**-39) if in_halves else precision
        if "-DONLINE=1" in launch.options:
            precision = replace(precision, allowance=_faded)
        if any(each.startswith("-DROUNDED=") for each in launch.options):
            precision = replace(precision, recasts=True)
    return precision


def any_order_depth(terms: Array) -> Array:
    """The same for a sum that another's kernel adds in any order, with up to 65,536 terms in one running total."""
    return (terms - 1).clip(0, (1 << 16) + (terms >> 18))


def _truncating_depth(terms: Array) -> Array:
    """Matrix units cut their sums off, which costs two roundings for each addition, and two for the product."""
    return 2 * any_order_depth(terms) + 2


# For kernels that opkiln has not written. They may scale each term of a sum, where the spec scales the total.
FOREIGN = replace(OPENCL, sum_depth=any_order_depth, allowance=lambda _: 1.0, regroups=True)
_HALF, _BRAIN = Narrowing(FORMATS[Scalar.F16]), Narrowing(FORMATS[Scalar.BF16])
# The ways of summing products that such a kernel may declare, of which it has one.
_SUMS = {
    "tf32": replace(FOREIGN, sum_depth=_truncating_depth, factors=Narrowing(Format(19, 10), ulp=1.0)),
    "f16_factors": replace(FOREIGN, sum_depth=_truncating_depth, factors=_HALF),
    "bf16_factors": replace(FOREIGN, sum_depth=_truncating_depth, factors=_BRAIN),
    "f16": replace(FOREIGN, factors=_HALF, accumulator=Scalar.F16),
    "bf16": replace(FOREIGN, factors=_BRAIN, accumulator=Scalar.BF16),
}
DECLARATIONS = (*_SUMS, "fast_exp")


def declared(names: Collection[str]) -> Precision:
    """The rules for another's kernel, which admits to some of the `DECLARATIONS`."""
    if unknown := [name for name in names if name not in DECLARATIONS]:
        raise ValueError(f"a precision is one of {', '.join(DECLARATIONS)}, not {unknown[0]!r}")
    sums = [name for name in _SUMS if name in names]
    if len(sums) > 1:
        raise ValueError(f"the precisions {' and '.join(sums)} each say how products are summed: declare one of them")
    precision = _SUMS[sums[0]] if sums else FOREIGN
    return replace(precision, ulp={**precision.ulp, "exp": _exponential}) if "fast_exp" in names else precision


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
