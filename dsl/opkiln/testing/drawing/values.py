"""The contents of input tensors: ordinary numbers, and the kinds that break kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opkiln.ir.types import Scalar
from opkiln.reference.formats import FORMATS, bits_of, dtype_of, encode, nearest

Array = NDArray[Any]

# These give finite results and narrow bounds on nearly any op.
TAME = ("ordinary", "ties", "negative", "positive", "faint", "equal", "ramp")
# Kinds take turns in this order. Its length shares no factor with the number of sizes.
KINDS = (
    *("ordinary", "special", "negative", "wide", "ties", "positive", "spike", "ordinary", "masked", "extreme"),
    *("offset", "ramp", "special", "faint", "equal", "wide", "spike"),
)
_LANDMARKS = (0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -0.5, -2.0, 3.0, 60.0, -60.0, 300.0, -300.0, 500.0, -200.0)
_ROUNDING = (127.5, -128.5, 255.5, 32767.5, 65519.0, 65520.0, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 1e10, -1e10)


def floats(rng: np.random.Generator, type_: Scalar, shape: tuple[int, ...], kind: str) -> Array:
    """Values of one kind, in `f64`."""
    form = FORMATS[type_]
    largest, smallest = form.largest, form.smallest_normal
    normal = rng.standard_normal(shape)
    match kind:
        case "ties":
            return np.asarray(rng.integers(-4, 5, shape) / rng.choice((1, 2)))
        case "negative" | "positive":
            return np.asarray((np.abs(normal) + 0.25) * (1 if kind == "positive" else -1))
        case "faint":
            return np.asarray(normal / 16)
        case "equal":
            return np.full(shape, rng.choice((1.0, 0.1, -3.0, 0.0, 500.0, -500.0)))
        case "flat":
            return _spiked(rng, np.full(shape, rng.choice((0.1, 0.7, -1.3))), (0.9,))
        case "ramp":
            return np.asarray(np.linspace(-4, 4, normal.size).reshape(shape) * rng.choice((1, -1)))
        case "offset":
            return np.asarray(np.rint(normal * 2) + rng.choice((30000, -30000, 1000)))
        case "wide":
            span = rng.choice((5, 9, min(np.log2(largest), 140)))
            return np.asarray(np.sign(normal) * np.exp2(rng.uniform(-span, span, shape)))
        case "extreme":
            ends = (largest, -largest, largest / 2, smallest, -smallest, smallest / 4, form.epsilon)
            return _sprinkled(rng, normal, (*_LANDMARKS, *_ROUNDING, *ends), 0.8)
        case "special":
            share = rng.choice((0.02, 0.15, 0.5))
            finite = _sprinkled(rng, normal, _LANDMARKS, share)
            return _sprinkled(rng, finite, (np.nan, np.inf, -np.inf), share / 2)
        case "masked":
            return _masked(rng, normal, rng.choice((-np.inf, -np.inf, np.inf, 0.0)))
        case "spike":
            return _spiked(rng, normal, (np.nan, np.nan, np.inf, -np.inf, 500.0, -500.0, 120.0))
    return np.asarray(normal * rng.choice((1, 1, 3, 8)))


def integers(rng: np.random.Generator, type_: Scalar, shape: tuple[int, ...], kind: str, low: int, high: int) -> Array:
    """Integers or codes of one kind, from `low` up to and including `high`."""
    held = dtype_of(type_)

    def between(first: int, last: int) -> Array:
        first, last = (max(low, min(high, end)) for end in (first, last))
        return np.asarray(rng.integers(first, last, shape, dtype=held, endpoint=True))

    powers = [sign * (1 << bits) + step for bits in (7, 8, 15, 16, 24, 31, 32) for sign in (1, -1) for step in (-1, 0)]
    marks = [mark for mark in (low, low, low + 1, high, high, high - 1, -1, -1, 0, 0, 1, 2) if low <= mark <= high]
    match kind:
        case "ties" | "faint":
            return between(-3, 3)
        case "negative":
            return between(-100, -1) if low < 0 else between(high - 100, high)
        case "positive":
            return between(1, 100)
        case "equal" | "flat":
            return np.full(shape, marks[rng.integers(len(marks))], held)
        case "ramp":
            return np.sort(between(-1000, 1000), axis=None)[:: rng.choice((1, -1))].reshape(shape)
        case "wide" | "offset":
            return between(low, high)
        case "special":
            return _sprinkled(rng, between(-9, 9), marks, 0.6)
        case "extreme":
            return _sprinkled(rng, between(low, high), marks + [each for each in powers if low <= each <= high], 0.7)
        case "masked":
            return _masked(rng, between(-100, 100), (low, high)[rng.integers(2)])
        case "spike":
            return _spiked(rng, between(-100, 100), (low, high))
    return between(-128, 255)


def draw(
    rng: np.random.Generator, type_: Scalar, shape: tuple[int, ...], kind: str, low: Any = None, high: Any = None
) -> Array:
    """A tensor of one of the `KINDS`, with its values in `low..high`. For a quantized type these are codes."""
    if type_.kind == "bool":
        share = {"equal": float(rng.integers(2)), "spike": 0.02, "masked": 0.98}.get(kind, 0.5)
        return np.asarray(rng.random(shape) < share)
    if type_.kind != "float":
        first = type_.limits[0] if low is None else min(max(type_.limits[0], int(low)), type_.limits[1])
        last = type_.limits[1] if high is None else min(type_.limits[1], int(high) - 1)
        return np.array(integers(rng, type_, shape, kind, first, max(first, last)), order="C")
    with np.errstate(all="ignore"):
        return np.array(encode(_within(rng, floats(rng, type_, shape, kind), type_, low, high), type_), order="C")


def period(array: Array) -> int:
    """The length of the shortest run, of up to 64 elements, that the array repeats; else its size."""
    bits = bits_of(np.ascontiguousarray(array)).ravel()
    return next((n for n in range(1, min(bits.size, 65)) if np.array_equal(bits[n:], bits[:-n])), bits.size)


def _within(rng: np.random.Generator, values: Array, type_: Scalar, low: float | None, high: float | None) -> Array:
    def inside(candidates: Array) -> Array:
        rounded = nearest(np.asarray(candidates), type_)
        return np.asarray((low is None or rounded >= low) & (high is None or rounded < high))

    if low is not None and high is not None:
        moved, safe = low + (high - low) * rng.random(values.shape), (low + high) / 2
    elif low is not None:
        moved, safe = low + np.abs(values), low + 1
    elif high is not None:
        moved, safe = high - np.abs(values), high - 1
    else:
        return values
    return np.where(inside(values), values, np.where(inside(moved), moved, safe))


def _sprinkled(rng: np.random.Generator, base: Array, pool: Any, share: float) -> Array:
    base = np.asarray(base)
    return np.where(rng.random(base.shape) < share, rng.choice(np.array(pool, base.dtype), base.shape), base)


def _masked(rng: np.random.Generator, base: Array, filler: Any) -> Array:
    """One value nearly everywhere: whole rows of it, and rows that leave it only at one end."""
    masked = np.full(np.shape(base), filler, np.asarray(base).dtype)
    if masked.ndim:
        axis = int(np.argmax(masked.shape)) if rng.random() < 0.6 else int(rng.integers(masked.ndim))
        ends = (slice(None),) * axis + ((slice(-2, None), slice(-2, None), slice(1))[rng.integers(3)],)
        masked[ends] = np.where(rng.random(masked[ends].shape) < 0.7, base[ends], masked[ends])
    return masked


def _spiked(rng: np.random.Generator, base: Array, pool: Any) -> Array:
    """Ordinary values but for a few, which a reduction must not lose wherever they lie."""
    spiked = np.array(base)
    if spiked.size:
        places = rng.integers(spiked.size, size=1 + spiked.size // max(spiked.shape, default=1))
        places[0] = (places[0], 0, spiked.size - 1)[rng.integers(3)]
        spiked.flat[places] = rng.choice(np.array(pool, spiked.dtype), places.size)
    return spiked
