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
    # For each operand, its gradient as a spec would write it, from the operands `a` and `b`, the result `y` and the
    # result's gradient `g`. A float operation that has none here cannot be differentiated.
    derivative: tuple[str, ...] = ()


def _function(numpy: str | None, ulp: float, *derivative: str) -> Operation:
    return Operation(len(derivative), "float", numpy, ulp, callable=True, derivative=derivative)


def _arithmetic(numpy: str, ulp: float, *derivative: str) -> Operation:
    return Operation(len(derivative), "number", numpy, ulp, derivative=derivative)


def _exact(numpy: str, *derivative: str) -> Operation:
    return Operation(len(derivative), "number", numpy, callable=True, derivative=derivative)


def _comparison(numpy: str, accepts: Literal["number", "any"] = "number") -> Operation:
    return Operation(2, accepts, numpy, gives_truth=True)


ELEMENTWISE: dict[str, Operation] = {
    "add": _arithmetic("add", 0.5, "g", "g"),
    "sub": _arithmetic("subtract", 0.5, "g", "-g"),
    "mul": _arithmetic("multiply", 0.5, "g * b", "g * a"),
    # These clamp an integer result where the plain ones wrap; on floats they are the plain ones.
    "add_sat": _arithmetic("add", 0.5, "g", "g"),
    "sub_sat": _arithmetic("subtract", 0.5, "g", "-g"),
    "mul_sat": _arithmetic("multiply", 0.5, "g * b", "g * a"),
    "div": Operation(2, "float", "divide", 2.5, derivative=("g / b", "-(g * y / b)")),
    # As in Python. An integer divided by zero gives 0; floats follow NumPy.
    "floordiv": _arithmetic("floor_divide", 2.5, "0", "0"),
    "mod": _arithmetic("remainder", 0.5, "g", "-(g * (a // b))"),
    # An integer to a negative power is 0, unless the base is 1 or -1.
    "pow": _arithmetic(
        "power", 16, "0 if b == 0 and a == 0 else g * (b * a ** (b - 1))", "0 if a == 0 and b >= 0 else g * y * log(a)"
    ),
    "neg": _arithmetic("negative", 0, "-g"),
    "abs": _exact("absolute", "0 if a == 0 else g * sign(a)"),
    # -1, 0 or 1, and NaN for NaN.
    "sign": _exact("sign", "0"),
    # These pass NaN on. Either zero may win over the other.
    "min": _exact("minimum", *(f"0 if {wins} else g * (0.5 if a == b else 1)" for wins in ("b < a", "a < b"))),
    "max": _exact("maximum", *(f"0 if {wins} else g * (0.5 if a == b else 1)" for wins in ("a < b", "b < a"))),
    # These leave an integer as it is; `round` is half to even.
    "floor": _exact("floor", "0"),
    "ceil": _exact("ceil", "0"),
    "trunc": _exact("trunc", "0"),
    "round": _exact("rint", "0"),
    "sqrt": _function("sqrt", 3, "0.5 * g / y"),
    "rsqrt": _function(None, 2, "-0.5 * (g * y * y * y)"),
    # Where a result overflows, as in `1 / (1 + exp(-v))`, its gradient has underflowed, and their product is no NaN.
    "exp": _function("exp", 3, "g * (0 if g == 0 and y == inf else y)"),
    "exp2": _function("exp2", 3, "g * (0 if g == 0 and y == inf else y) * 0.6931471805599453"),
    "expm1": _function("expm1", 3, "g * (0 if g == 0 and y == inf else exp(a))"),
    "log": _function("log", 3, "g / a"),
    "log2": _function("log2", 3, "g / a * 1.4426950408889634"),
    "log1p": _function("log1p", 2, "g / (1 + a)"),
    "tanh": _function("tanh", 5, "g * (1 - y * y)"),
    "erf": _function("erf", 16, "g * (1.1283791670955126 * exp(-(a * a)))"),
    "erfc": _function("erfc", 16, "g * (-1.1283791670955126 * exp(-(a * a)))"),
    "sin": _function("sin", 4, "g * cos(a)"),
    "cos": _function("cos", 4, "-(g * sin(a))"),
    "sinpi": _function(None, 4, "g * (pi * cospi(a))"),
    "cospi": _function(None, 4, "-(g * (pi * sinpi(a)))"),
    "atan": _function("arctan", 5, "g / (1 + a * a)"),
    "atan2": _function("arctan2", 6, "g * b / (a * a + b * b)", "-(g * a / (a * a + b * b))"),
    "isnan": Operation(1, "float", "isnan", gives_truth=True, callable=True),
    "isinf": Operation(1, "float", "isinf", gives_truth=True, callable=True),
    "bit_and": Operation(2, "integer", "bitwise_and"),
    "bit_or": Operation(2, "integer", "bitwise_or"),
    "bit_xor": Operation(2, "integer", "bitwise_xor"),
    "bit_not": Operation(1, "integer", "invert"),
    # Its operand is unsigned.
    "popcount": Operation(1, "integer"),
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
    "bitcast": False,  # bitcast(stored value) -> the stored value of as many bits; one of the two is an integer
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
