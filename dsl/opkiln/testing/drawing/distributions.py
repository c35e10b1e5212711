"""Random sizes and parameter values.

Every pool starts with its simplest member, which is where Hypothesis shrinks a draw to.
"""

from __future__ import annotations

import math
from random import Random

from opkiln.ir.types import Scalar

MAX_RANK = 8
SMALL_SIZES = (1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9)
# Vectors hold 4 to 16 elements, tiles are 16 to 64 wide, and work-groups have up to 256 items.
VECTOR_EDGES = (3, 4, 5, 7, 8, 9, 15, 16, 17, 18, 23, 24)
TILE_EDGES = (31, 32, 33, 35, 47, 48, 49, 63, 64, 65, 67, 80, 97, 127, 128, 129, 131)
GROUP_EDGES = (255, 256, 257, 259, 300, 511, 512, 513)
LONG_SIZES = (1000, 1023, 1024, 1025, 1031, 2048, 2049, 3001, 4096, 4097, 4111, 8193, 16400, 33001, 70001)
ROUND_SIZES = (16, 16, 32, 48, 64, 96, 128, 256, 272, 1024, 1040, 4096, 4112)
_REALS = (1.0, 0.5, 2.0, 0.0, -1.0, 0.25, 0.1, 0.75, 3.0, 6.0, -2.5, -0.5, 10.0, 1e-2, 1e-3, 1e-5, 1 / 255, 2**-7)
_HUGE = (2**31 - 1, -(2**31), 2**31, 2**32 + 1, -(2**40))
_SCALES = (1.0, 0.5, 0.25, 0.1, 1 / 16, 1 / 128, 1 / 255, 0.02, 0.037, 2.0, 2**-11, 2**-15)
# With the last two, most codes stand for infinity.
_EXTREME_SCALES = (1e-20, 1e20, 1e-36, 1e37, 3e38)


def happens(rng: Random, percent: int) -> bool:
    return rng.randrange(100) >= 100 - percent


def rank(rng: Random, groups: int) -> int:
    """The length of one of a tensor's `groups` groups of axes."""
    if happens(rng, 5):
        return rng.randint(0, MAX_RANK // groups)
    return rng.choice((1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 0) if groups == 1 else (0, 0, 0, 1, 1, 1, 1, 2))


def integer(rng: Random, low: int | None, high: int | None) -> int:
    """An `int` in `low..high`, which is not empty. Most are near zero or near an end."""
    if low is not None and high is not None:
        near = rng.randint(low, min(high - 1, low + 4))
        return rng.choice((near, rng.randrange(low, high), rng.randrange(low, high), high - 1))
    distance = rng.choice((0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6))
    if low is not None:
        return low + distance
    if high is not None:
        return high - 1 - distance
    if happens(rng, 2):
        return rng.choice(_HUGE)
    return rng.choice((distance, -1 - distance // 2, distance, rng.randint(-10, 12)))


def scalar(rng: Random, type_: Scalar, low: float | None, high: float | None) -> bool | int | float:
    """A value of a scalar parameter, in `low..high`."""
    if type_.kind == "bool":
        return happens(rng, 50)
    if type_.kind == "integer":
        first = type_.limits[0] if low is None else max(type_.limits[0], int(low))
        last = type_.limits[1] if high is None else min(type_.limits[1], int(high) - 1)
        return max(first, min(last, rng.choice((1, 0, 2, 3, -1, 7, -5, 100, first, last, first + 1))))
    if high is None and happens(rng, 4):
        return rng.choice((-0.0, math.inf, -math.inf, math.nan) if low is None else (math.inf, max(low, 1e30)))
    inside = [value for value in _REALS if (low is None or low <= value) and (high is None or value < high)]
    if inside and not happens(rng, 20):
        return rng.choice(inside)
    start = low if low is not None else -4.0 if high is None else high - 8
    share = rng.randrange(1000) / 1000 if happens(rng, 80) else 0.0
    return start + share * ((start + 8 if high is None else high) - start)


def scale(rng: Random) -> float:
    return rng.choice(_EXTREME_SCALES if happens(rng, 4) else _SCALES)


def zero_point(rng: Random, type_: Scalar) -> int:
    low, high = type_.limits
    return rng.choice((0, (low + high + 1) // 2, 3, rng.randint(low, high), rng.randint(low, high), low, high))


def factors(rng: Random, product: int, count: int) -> tuple[int, ...]:
    """`count` sizes that multiply to `product`, unless there are none."""
    sizes = [1] * count
    if count and product == 0:
        sizes = [rng.choice(SMALL_SIZES) for _ in sizes]
        sizes[rng.randrange(count)] = 0
    prime = 2
    while count and product > 1:
        if prime * prime > product or prime > 1000:
            prime = product
        if product % prime:
            prime += 1
        else:
            sizes[rng.randrange(count)] *= prime
            product //= prime
    return tuple(sizes)
