"""What a target's arithmetic may get wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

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
    # By operation: an absolute error that comes on top.
    absolute: Mapping[str, Limit] = field(default_factory=dict)
    # The types whose subnormal numbers may become zero in any operation but a move.
    flushed: frozenset[Scalar] = frozenset({Scalar.F32, Scalar.BF16})
    sum_depth: Callable[[Array], Array] = blocked_depth
    # Further units in the last place for each term of a sum that kernels compute in another way than it is written.
    allowance: Callable[[Reduce], float] = lambda _: 0.0


OPENCL = Precision({name: operation.ulp for name, operation in ELEMENTWISE.items()})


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
