"""The sizes and parameter values at which kernels go wrong. Hypothesis picks among them, and so does the solver.

Every pool starts with its simplest member, which is where Hypothesis shrinks a draw to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from typing import TypeVar

from opkiln.ir.types import Scalar

Item = TypeVar("Item")
# A pool that is listed twice comes up twice as often.
Pools = Sequence[Sequence[Item]]

MAX_RANK = 8
SMALL_SIZES = (1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9)
# Vectors hold 4 to 16 elements, tiles are 16 to 64 wide, and work-groups have up to 256 items.
VECTOR_EDGES = (3, 4, 5, 7, 8, 9, 15, 16, 17, 18, 23, 24)
TILE_EDGES = (31, 32, 33, 35, 47, 48, 49, 63, 64, 65, 67, 80, 97, 127, 128, 129, 131)
GROUP_EDGES = (255, 256, 257, 259, 300, 511, 512, 513)
LONG_SIZES = (1000, 1023, 1024, 1025, 1031, 2048, 2049, 3001, 4096, 4097, 4111, 8193, 16400, 33001, 70001)
ROUND_SIZES = (16, 16, 32, 48, 64, 96, 128, 256, 272, 1024, 1040, 4096, 4112)
_DISTANCES = (0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6)
_HUGE = (2**31 - 1, -(2**31), 2**31, 2**32 + 1, -(2**40))
_REALS = (1.0, 0.5, 2.0, 0.0, -1.0, 0.25, 0.1, 0.75, 3.0, 6.0, -2.5, -0.5, 10.0, 1e-2, 1e-3, 1e-5, 1 / 255, 2**-7)
_SHARES = (*(0.0,) * 16, *(step / 67 for step in range(1, 67)))
_USUAL_SCALES = (1.0, 0.5, 0.25, 0.1, 1 / 16, 1 / 128, 1 / 255, 0.02, 0.037, 2.0, 2**-11, 2**-15)
# With the last two, most codes stand for infinity.
SCALES = (*[_USUAL_SCALES] * 24, (1e-20, 1e20, 1e-36, 1e37, 3e38))


def pick(rng: Random, pools: Pools[Item]) -> Item:
    return rng.choice(rng.choice(pools))


def happens(rng: Random, percent: int) -> bool:
    return rng.randrange(100) >= 100 - percent


def ranks(groups: int) -> Pools[int]:
    """For one of a tensor's `groups` groups of axes."""
    usual = (1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 0) if groups == 1 else (0, 0, 0, 1, 1, 1, 1, 2)
    return *[usual] * 19, range(MAX_RANK // groups + 1)


def integers(low: int | None, high: int | None) -> Pools[int]:
    """For an `int` in `low..high`, which is not empty. Most are near zero or near an end."""
    if low is not None and high is not None:
        # A `range` cannot tell a length of 2^63.
        anywhere = range(low, high, 1 + ((high - low) >> 62))
        return range(low, min(high, low + 5)), anywhere, anywhere, (high - 1,)
    if low is not None:
        return ([low + each for each in _DISTANCES],)
    if high is not None:
        return ([high - 1 - each for each in _DISTANCES],)
    return *(_DISTANCES, [-1 - each // 2 for each in _DISTANCES], _DISTANCES, range(-10, 13)) * 12, _HUGE


def scalars(type_: Scalar, low: float | None, high: float | None) -> Pools[bool | int | float]:
    """For a scalar parameter in `low..high`."""
    if type_.kind == "bool":
        return ((False, True),)
    if type_.kind == "integer":
        first = type_.limits[0] if low is None else max(type_.limits[0], int(low))
        last = type_.limits[1] if high is None else min(type_.limits[1], int(high) - 1)
        return ([max(first, min(last, each)) for each in (1, 0, 2, 3, -1, 7, -5, 100, first, last, first + 1)],)
    start = low if low is not None else -4.0 if high is None else high - 8
    anywhere = [start + share * (8 if high is None else high - start) for share in _SHARES]
    inside = [value for value in _REALS if (low is None or low <= value) and (high is None or value < high)]
    unbounded = (-0.0, math.inf, -math.inf, math.nan) if low is None else (math.inf, max(low, 1e30))
    return *[inside or anywhere] * 19, *[anywhere] * 5, *[unbounded] * (high is None)


def zero_points(type_: Scalar) -> Pools[int]:
    low, high = type_.limits
    return (0, (low + high + 1) // 2, 3), (0, low, high, low, high), range(low, high + 1)
