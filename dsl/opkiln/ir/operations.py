"""The table of primitive operations. To add a built-in function, add a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Operation:
    """An element-wise operation whose operands all have one wide type.

    On vectors, all operands are vectors of one length. Integer results wrap.
    """

    arity: int
    accepts: Literal["number", "float", "integer", "truth", "any"]
    # The NumPy or `math` function that has this meaning on floats, where there is one.
    numpy: str | None = None
    # The most that a kernel's float result may be off, in units in the last place (OpenCL 1.2, 7.4).
    ulp: float = 0.0
    gives_truth: bool = False
    # Whether a spec calls it by this name. The others are operators or come from other constructs.
    callable: bool = False


def _function(numpy: str | None, ulp: float, arity: int = 1) -> Operation:
    return Operation(arity, "float", numpy, ulp, callable=True)


def _comparison(numpy: str, accepts: Literal["number", "any"] = "number") -> Operation:
    return Operation(2, accepts, numpy, gives_truth=True)


ELEMENTWISE: dict[str, Operation] = {
    "add": Operation(2, "number", "add", 0.5),
    "sub": Operation(2, "number", "subtract", 0.5),
    "mul": Operation(2, "number", "multiply", 0.5),
    # These clamp an integer result where the plain ones wrap; on floats they are the plain ones.
    "add_sat": Operation(2, "number", "add", 0.5),
    "sub_sat": Operation(2, "number", "subtract", 0.5),
    "mul_sat": Operation(2, "number", "multiply", 0.5),
    "div": Operation(2, "float", "divide", 2.5),
    # As in Python. An integer divided by zero gives 0; floats follow NumPy.
    "floordiv": Operation(2, "number", "floor_divide", 2.5),
    "mod": Operation(2, "number", "remainder", 0.5),
    # An integer to a negative power is 0, unless the base is 1 or -1.
    "pow": Operation(2, "number", "power", 16),
    "neg": Operation(1, "number", "negative"),
    "abs": Operation(1, "number", "absolute", callable=True),
    # -1, 0 or 1, and NaN for NaN.
    "sign": Operation(1, "number", "sign", callable=True),
    # These pass NaN on. Either zero may win over the other.
    "min": Operation(2, "number", "minimum", callable=True),
    "max": Operation(2, "number", "maximum", callable=True),
    # These leave an integer as it is; `round` is half to even.
    "floor": Operation(1, "number", "floor", callable=True),
    "ceil": Operation(1, "number", "ceil", callable=True),
    "trunc": Operation(1, "number", "trunc", callable=True),
    "round": Operation(1, "number", "rint", callable=True),
    "sqrt": _function("sqrt", 3),
    "rsqrt": _function(None, 2),
    "exp": _function("exp", 3),
    "exp2": _function("exp2", 3),
    "expm1": _function("expm1", 3),
    "log": _function("log", 3),
    "log2": _function("log2", 3),
    "log1p": _function("log1p", 2),
    "tanh": _function("tanh", 5),
    "erf": _function("erf", 16),
    "erfc": _function("erfc", 16),
    "sin": _function("sin", 4),
    "cos": _function("cos", 4),
    "sinpi": _function(None, 4),
    "cospi": _function(None, 4),
    "atan": _function("arctan", 5),
    "isnan": Operation(1, "float", "isnan", gives_truth=True, callable=True),
    "isinf": Operation(1, "float", "isinf", gives_truth=True, callable=True),
    "bit_and": Operation(2, "integer", "bitwise_and"),
    "bit_or": Operation(2, "integer", "bitwise_or"),
    "bit_xor": Operation(2, "integer", "bitwise_xor"),
    "bit_not": Operation(1, "integer", "invert"),
    # A count that is negative, or the type's width or more, shifts every bit out. `shr` floors.
    "shl": Operation(2, "integer"),
    "shr": Operation(2, "integer"),
    "lt": _comparison("less"),
    "le": _comparison("less_equal"),
    "eq": _comparison("equal", "any"),
    "ne": _comparison("not_equal", "any"),
    # `~=`: equal within the derived error bound. Only laws have it.
    "close": _comparison("equal", "any"),
    "and": Operation(2, "truth", "logical_and"),
    "or": Operation(2, "truth", "logical_or"),
    "not": Operation(1, "truth", "logical_not"),
}

# The other operations, with whether each gives a vector. All are total: a position outside a vector
# reads as 0, and a slice is clipped. Checking adds the `require`s that rule such cases out.
STRUCTURAL: dict[str, bool] = {
    # select(condition, a, b): a and b have any one type. With a scalar condition they may be vectors,
    # even of different lengths if the condition is known on the host.
    "select": False,
    "code": False,  # code(stored quantized value) -> i32
    "from_code": False,  # from_code(i32) -> stored quantized value, clamped
    "pack": True,  # pack(scalars...)
    "concat": True,  # concat(vectors...)
    "splat": True,  # splat(scalar, length)
    "slice": True,  # slice(vector, start, stop); the bounds are known on the host and not negative
    "take": True,  # take(vector, positions); the positions are known on the host
    "element": False,  # element(vector, position), with a position that is not negative
    "rank": False,  # rank(vector): its length
    "size": False,  # size(vector): the product of its elements
    "inverse": True,  # inverse(permutation), on the host
    "is_permutation": False,  # is_permutation(vector) -> truth, on the host
    "broadcast": True,  # broadcast(shape, shape), on the host
    "broadcastable": False,  # broadcastable(shape, shape) -> truth, on the host
    "same": False,  # same(vector, vector) -> truth: equal in length and elements
    "every": False,  # every(vector of truth) -> truth
    "align": True,  # align(position, shape): its last rank(shape) elements, with 0 where the shape has 1
    "ravel": False,  # ravel(position, shape): the row-major ordinal
    "unravel": True,  # unravel(ordinal, shape): element d is ordinal // size(shape[d + 1:]) % shape[d]
    "inside": False,  # inside(position, shape) -> truth: 0 <= position < shape in every element
}
