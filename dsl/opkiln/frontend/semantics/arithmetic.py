"""Element-wise operations, comparisons, conditionals and casts, on operands of any types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

from opkiln.frontend.semantics import reach
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import Code, Mistake, did_you_mean
from opkiln.frontend.semantics.promotion import (
    adapt,
    as_int,
    check_literals,
    common_type,
    firm,
    fits,
    floating,
    nearest,
    operand_type,
    typed,
)
from opkiln.frontend.semantics.values import OPEN, Loose, Number, closed
from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Convert, Expr, Index, Reduce, integer
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import CLASSES, F32, F64, INT, STRING, TRUTH, Scalar, Type, derive

_LARGEST_EXPANDED_POWER = 4

# On literals these run here, in double precision, so that `1 / 255` is one constant.
_FOLDS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "pow": math.pow,
    "sqrt": math.sqrt,
}


def compute(cx: Context, operation: str, *operands: Number, name: str | None = None) -> Number:
    """An operation of `ELEMENTWISE` that is no comparison. `name` is how the spec spells it."""
    name, accepts = name or operation, ELEMENTWISE[operation].accepts
    if any(isinstance(each, Expr) and each.vector for each in operands):
        if accepts == "float":
            raise Mistake(Code.OPERAND, f"{name} does not work on vectors", "use //" if operation == "div" else None)
        return apply(operation, *lanes(cx, name, operands, INT))
    exponent = operands[-1].value if isinstance(operands[-1], Const) and operands[-1].type == INT else None
    if operation == "pow" and isinstance(exponent, int):
        if 1 <= exponent <= _LARGEST_EXPANDED_POWER:
            operand_type(cx, name, accepts, operands[0])
            return _product(cx, operands[0], exponent)
        accepts = "float" if exponent < 0 else accepts
    type_ = operand_type(cx, name, accepts, *operands)
    if type_.table == (OPEN,) and (constant := _folded(operation, operands)) is not None:
        return Loose.of(constant)
    check_literals(cx, type_, *operands)
    type_ = closed(type_) if ELEMENTWISE[operation].gives_truth else type_
    return typed(type_, lambda to: apply(operation, *(adapt(each, to) for each in operands)))


def _product(cx: Context, base: Number, exponent: int) -> Number:
    if exponent == 1:
        return base
    half = _product(cx, base, exponent // 2)
    square = compute(cx, "mul", half, half)
    return compute(cx, "mul", square, base) if exponent % 2 else square


def _constant(value: Number) -> float | None:
    if isinstance(value, Loose):
        return value.constant
    return float(value.value) if isinstance(value, Const) and value.type == INT else None


def _folded(operation: str, operands: tuple[Number, ...]) -> float | None:
    constants = list(map(_constant, operands))
    if operation in _FOLDS and None not in constants:
        try:
            return _FOLDS[operation](*constants)
        except (ArithmeticError, ValueError):
            pass  # The result is infinite or NaN, as the kernel will find.
    return None


def lanes(cx: Context, name: str, operands: tuple[Number, ...], type_: Type) -> list[Expr]:
    """Operands as vectors of one length."""
    vectors = [each for each in operands if isinstance(each, Expr) and each.vector]
    if any(each.type != type_ for each in vectors):
        raise Mistake(Code.OPERAND, f"{name} needs vectors of {'integers' if type_ == INT else 'bools'}")
    length = build.rank(vectors[0])
    for other in map(build.rank, vectors[1:]):
        if cx.facts.constant(build.sub(length, other)) and not cx.inlined and not cx.path:
            raise Mistake(Code.RANK, f"{name} needs vectors of one length, but these two always differ")
        cx.require(apply("eq", length, other), f"{name} needs vectors of one length, but has ", length, " and ", other)

    def lane(value: Number) -> Expr:
        if isinstance(value, Expr) and value.vector:
            return value
        return apply("splat", as_int(cx, value, "an operand of a vector") if type_ == INT else firm(value), length)

    return list(map(lane, operands))


def compare(cx: Context, symbol: str, a: Number, b: Number) -> Expr:
    if symbol in (">", ">="):
        return compare(cx, symbol.replace(">", "<"), b, a)
    operation = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", "~=": "close"}[symbol]
    left, right = firm(a), firm(b)
    if left.vector and right.vector and operation in ("eq", "ne", "close"):
        same = apply("same", left, right)
        return apply("not", same) if operation == "ne" else same
    if left.vector or right.vector:
        return apply(operation, *lanes(cx, "a comparison", (a, b), INT))
    if operation in ("lt", "le"):
        type_ = closed(operand_type(cx, "an ordering", "number", a, b))
    else:
        type_ = closed(common_type(cx, a, b))
    exactly = _compare_with_literal(cx, symbol, a, b)
    a, b = (each if each.type.always("float") else firm(each) for each in (a, b))
    if type_ == STRING:
        _check_choice(cx, left, right)
        _check_choice(cx, right, left)
    if isinstance(a, Expr) and isinstance(b, Expr) and (a.type == INT) != (b.type == INT):
        return _compare_with_int(operation, a, b, type_)
    if type_ != INT and isinstance(a, Expr) and isinstance(b, Expr) and Scalar.INT in (*a.type.table, *b.type.table):
        type_ = derive(_longest, type_)
    left, right = adapt(a, type_), adapt(b, type_)
    if isinstance(left, Const) and isinstance(right, Const) and type_ in (F32, F64) and operation != "close":
        return TRUE if getattr(operator, operation)(nearest(left), nearest(right)) else FALSE
    rounded = apply(operation, left, right)
    return build.select(*exactly, rounded) if exactly else rounded


def _compare_with_literal(cx: Context, symbol: str, a: Number, b: Number) -> tuple[Expr, Expr] | None:
    """When a float literal meets an integer, and their exact comparison, if one in f32 could differ: `x < 1e9`."""
    literal, other = (a, b) if isinstance(a, Loose) else (b, a)
    value = literal.constant if isinstance(literal, Loose) else None
    if value is None or not isinstance(other, Expr) or not other.type.ever("integer") or not abs(value) < 1 << 63:
        return None
    single = nearest(Const(F32, value))
    if symbol == "~=" or (abs(value) < 1 << 24 and (single == value or not single.is_integer())):
        return None
    low, high = integer(math.floor(value)), integer(math.ceil(value))
    if symbol in ("<", "<="):
        bound = low if (symbol == "<") == (literal is a) else high
        exact = compare(cx, symbol, *((bound, other) if literal is a else (other, bound)))
    else:
        exact = apply("and", compare(cx, "<=", high, other), compare(cx, "<=", other, low))
    is_integer = build.type_test(other.type, (*CLASSES["integer"], Scalar.INT))
    return is_integer, apply("not", exact) if symbol == "!=" else exact


def _check_choice(cx: Context, parameter: Expr, text: Expr) -> None:
    if isinstance(text, Const) and bare(parameter) in cx.choices and not cx.calls:
        check_among(str(text.value), cx.choices[bare(parameter)])


def check_among(text: str, choices: tuple[str, ...]) -> None:
    if text not in choices:
        quoted = [f'"{each}"' for each in choices]
        raise Mistake(Code.CHOICE, f'"{text}" is not one of {", ".join(quoted)}', did_you_mean(f'"{text}"', quoted))


def _indexlike(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "float" else Scalar.INT


def _longest(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "float" or scalar is Scalar.U64 else Scalar.I64


def _compare_with_int(operation: str, a: Expr, b: Expr, type_: Type) -> Expr:
    """Compares the true values, where adapting the `int` to the other operand might wrap it."""
    size = a if a.type == INT else b
    if isinstance(size, Const) and all(fits(int(size.value), each) for each in type_.scalars):
        return apply(operation, adapt(a, type_), adapt(b, type_))
    if isinstance(bare(size), Index):
        # No index reaches the ends of `int`, so clamping the other operand changes nothing.
        return apply(operation, *(build.convert(each, derive(_indexlike, type_), saturate=True) for each in (a, b)))
    result = apply(operation, *(adapt(each, derive(_longest, type_)) for each in (a, b)))
    below_all = apply("and", build.type_test(type_, [Scalar.U64]), apply("lt", size, ZERO))
    if operation == "ne" or (operation in ("lt", "le") and size is a):
        return apply("or", below_all, result)
    return apply("and", apply("not", below_all), result)


def choose(cx: Context, condition: Expr, a: Number, b: Number) -> Number:
    """`a if condition else b`. Where types alone decide the condition, it has its branch's type."""
    test, left, right = reach.settled(condition), firm(a), firm(b)
    if left.vector or right.vector:
        if left.vector != right.vector or left.type != right.type:
            raise Mistake(Code.MIXED_TYPES, "one branch is a vector, and the other is not one of its kind")
        return build.select(test, *((left, right) if test.on_host else lanes(cx, "a conditional", (a, b), left.type)))
    either = common_type(None, a, b)
    if either == STRING:
        return build.select(test, left, right)
    own = [closed(each.type, either) if isinstance(each, Loose) else each.type for each in (a, b)]
    type_ = reach.by_condition(condition, own[0], own[1], either)
    with cx.assuming(test), cx.assuming(apply("not", test)):
        common_type(cx, a, b)
    for value, holds in ((a, test), (b, apply("not", test))):
        with cx.assuming(holds):
            check_literals(cx, type_, value)
    return typed(type_, lambda to: build.select(test, adapt(a, to), adapt(b, to)))


def _real(scalar: Scalar) -> Scalar:
    return Scalar.F32 if scalar.kind == "quantized" else Scalar.TRUTH if scalar is Scalar.BOOL else scalar


def cast(cx: Context, value: Number, to: Type, saturate: bool = False) -> Expr:
    """`to(value)`, as it reads back. A quantized type has no scale of its own, so it keeps the real value."""
    to = derive(_real, to)
    expr = value.at(floating(to)) if isinstance(value, Loose) else value
    if expr.type == STRING or expr.vector:
        raise Mistake(Code.OPERAND, f"{'a vector' if expr.vector else 'a string'} cannot be cast")
    if isinstance(expr, Const) and expr.type == INT and all(_exact(int(expr.value), each) for each in to.scalars):
        return adapt(expr, to.wide) if to != INT else expr
    wraps = to.ever("integer") and isinstance(bare(expr), Apply | Reduce)
    if expr.type == to != INT and (wraps or getattr(bare(expr), "operation", None) == "mul"):
        # The node tells `saturate` that the wrapped value is meant, and keeps a product out of a multiply-add.
        converted: Expr = Convert(to, expr)
    else:
        converted = build.convert(expr, to, saturate)
    if converted is not expr:
        cx.casts.add(converted)
    return build.widen(converted) if to != TRUTH else converted


def _exact(value: int, scalar: Scalar) -> bool:
    return abs(value) <= 256 or scalar.bits >= 32 if scalar.kind == "float" else fits(value, scalar)


def extreme(type_: Type, highest: bool) -> Expr:
    """The lowest or highest value of a type: an infinity, an integer, or a quantized type's code."""

    def limit(scalar: Scalar) -> Expr:
        if scalar.kind == "float":
            return Const(F32, math.inf if highest else -math.inf)
        value = int(highest) if scalar.kind == "bool" else scalar.limits[highest]
        return Const(Type((), (scalar,)), value) if value >= 1 << 63 else Const(INT, value)

    result = derive(_limit_type, type_)
    cases: dict[Expr, list[Scalar]] = {}
    for scalar in type_.scalars:
        cases.setdefault(adapt(limit(scalar), result), []).append(scalar)
    return reduce(lambda rest, value: build.select(build.type_test(type_, cases[value]), value, rest), cases)


def _limit_type(scalar: Scalar) -> Scalar:
    return Scalar.I32 if scalar.kind == "quantized" else scalar.wide
