"""Integer and truth operations: exact, with bounds only where a float has made an operand uncertain."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from opkiln.reference.values import (
    Array,
    Integers,
    any_of,
    between,
    both,
    known,
    negated,
    shape_of,
    spread,
)


def _saturating(operation: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def clamped(a: Array, b: Array) -> Array:
        limits = np.iinfo(a.dtype)
        exact = np.int64 if a.dtype == np.int32 else object
        result = operation(np.asarray(a).astype(exact), np.asarray(b).astype(exact))
        return np.array(np.clip(np.asarray(result, exact), limits.min, limits.max), a.dtype)

    return clamped


def _power(base: Array, exponent: Array) -> Array:
    # The parity of a negative exponent is all that matters to the bases 1 and -1.
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(result), result)


def _shift_left(value: Array, count: Array) -> Array:
    within = (count >= 0) & (count < 8 * value.itemsize)
    return np.left_shift(value, count * within) * within


def _shift_right(value: Array, count: Array) -> Array:
    last = 8 * value.itemsize - 1
    within = (count >= 0) & (count <= last)
    return np.where(within, value >> count * within, value >> last >> 1)


def _popcount(value: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(value)[..., None].view(np.uint8), axis=-1)
    return bits.sum(-1).astype(value.dtype).reshape(np.shape(value))


def _unchanged(value: Array) -> Array:
    return value


_EXACT: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "add_sat": _saturating(operator.add),
    "sub_sat": _saturating(operator.sub),
    "mul_sat": _saturating(operator.mul),
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": _power,
    "neg": np.negative,
    "abs": np.absolute,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "floor": _unchanged,
    "ceil": _unchanged,
    "trunc": _unchanged,
    "round": _unchanged,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "popcount": _popcount,
    "shl": _shift_left,
    "shr": _shift_right,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "close": np.equal,
    "ne": np.not_equal,
}

# These are monotonic in each operand, so that their extremes lie at the corners of the operands' box.
_MONOTONIC = {"add_sat", "sub_sat", "mul_sat", "sign", "min", "max", "floor", "ceil", "trunc", "round", "bit_not"}
_MONOTONIC |= {"lt", "le"}
# And so are these, unless they wrap.
_WRAPPING = {"add", "sub", "mul", "neg", "abs"}
# The other operations are tried on every value of operands that have no more than this many.
_FEW = 4


def apply(operation: str, *operands: Integers) -> Integers:
    match operation:
        case "and":
            return both(*operands)
        case "or":
            return any_of(*operands)
        case "not":
            return negated(*operands)
    nominal = _EXACT[operation](*(operand.nominal for operand in operands))
    if all(operand.certain for operand in operands):
        return known(nominal)
    if operation in ("eq", "close", "ne"):
        a, b = operands
        same = between(a.nominal == b.nominal, (a.low == b.high) & (a.high == b.low), _overlap(a, b))
        return negated(same) if operation == "ne" else same
    shape = shape_of(*operands)
    operands = tuple(spread(operand, shape) for operand in operands)
    doubt = reduce(np.logical_or, (operand.low != operand.high for operand in operands))
    low, high = np.array(np.broadcast_to(nominal, shape)), np.array(np.broadcast_to(nominal, shape))
    low[doubt], high[doubt] = _bounds(operation, [(operand.low[doubt], operand.high[doubt]) for operand in operands])
    return between(nominal, low, high)


def _overlap(a: Integers, b: Integers) -> Array:
    return (a.low <= b.high) & (b.low <= a.high)


def _extremes(operation: str, candidates: list[tuple[Array, ...]]) -> tuple[Array, Array]:
    results = [_EXACT[operation](*choice) for choice in itertools.product(*candidates)]
    return reduce(np.minimum, results), reduce(np.maximum, results)


def _bounds(operation: str, ends: list[tuple[Array, ...]]) -> tuple[Array, Array]:
    """The least and greatest result for operands within these (low, high) pairs of flat arrays."""
    low, high = _extremes(operation, ends)
    if operation in _MONOTONIC:
        return low, high
    limits = np.iinfo(low.dtype)
    (first_low, first_high), (last_low, last_high) = ends[0], ends[-1]
    if operation in _WRAPPING:
        least, most = _extremes(operation, [tuple(end.astype(object) for end in pair) for pair in ends])
        bounded = (least >= limits.min) & (most <= limits.max)
        if operation == "abs":
            low = low * ((first_low > 0) | (first_high < 0))
    elif operation == "floordiv":
        bounded = (last_low > 0) | ((last_high < 0) & (first_low > limits.min))
    elif operation == "shr":
        bounded = last_low >= 0
    elif operation == "popcount":
        bounded, low, high = np.ones(low.shape, bool), np.zeros_like(low), np.full_like(high, limits.bits)
    elif operation == "mod":
        bounded = np.ones(low.shape, bool)
        low, high = np.minimum(last_low, 0), np.maximum(last_high, 1) - 1
    else:
        bounded = np.zeros(low.shape, bool)
    low, high = np.where(bounded, low, limits.min), np.where(bounded, high, limits.max)
    if operation in _WRAPPING:
        return low, high
    few = reduce(np.logical_and, (b.astype(object) - a.astype(object) < _FEW for a, b in ends))
    least, most = _extremes(operation, [every_value(a, b, _FEW) for a, b in ends])
    return np.where(few, least, low), np.where(few, most, high)


def every_value(low: Array, high: Array, count: int) -> tuple[Array, ...]:
    """The first `count` values from `low` on, with `high` in place of those beyond it."""
    values = [low]
    while len(values) < count:
        values.append(values[-1] + (values[-1] < high))
    return tuple(values)
