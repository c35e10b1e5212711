"""The rules that give operands one type, and the conversions that they call for."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache, reduce

from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.frontend.semantics.values import OPEN, Loose, Number, closed
from opkiln.ir import build
from opkiln.ir.expressions import Apply, Checked, Const, Expr, Named, Reduce
from opkiln.ir.types import F32, INT, STRING, TRUTH, Scalar, Type, derive


def _promoted(a: Scalar, b: Scalar) -> Scalar | None:
    if a is b or b is Scalar.INT:
        return a
    if a is Scalar.INT:
        return b
    if Scalar.TRUTH in (a, b) or (a.kind == b.kind and a.signed != b.signed):
        return None
    return max(a, b, key=lambda scalar: (scalar.kind == "float", scalar.bits))


def _mixes(a: Scalar, b: Scalar) -> bool:
    return _promoted(a, b) is not None


# Rules are total, because an instantiation that never gets to an expression must still compile it.
def _common(a: Scalar, b: Scalar) -> Scalar:
    return _promoted(a, b) or (Scalar.F32 if "float" in (a.kind, b.kind) else Scalar.I64)


def _floating(scalar: Scalar) -> Scalar:
    return scalar.wide if scalar.kind == "float" else Scalar.F32


def _opened(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "float" else OPEN


def lengthened(scalar: Scalar) -> Scalar:
    return {Scalar.I32: Scalar.I64, Scalar.U32: Scalar.U64}.get(scalar, scalar)


def _numeric(scalar: Scalar) -> Scalar:
    return Scalar.I32 if scalar is Scalar.TRUTH else scalar


def _integral(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "integer" else Scalar.I32


def is_number(scalar: Scalar) -> bool:
    return scalar.kind in ("integer", "float")


def is_integer(scalar: Scalar) -> bool:
    return scalar.kind == "integer"


def is_quantized(scalar: Scalar) -> bool:
    return scalar.kind == "quantized"


def is_truth(scalar: Scalar) -> bool:
    return scalar is Scalar.TRUTH


def floating(type_: Type) -> Type:
    return derive(_floating, type_)


def spelled(scalar: Scalar) -> str:
    return "bool" if scalar is Scalar.TRUTH else str(scalar)


def typed(type_: Type, make: Callable[[Type], Expr]) -> Number:
    """What `make` builds in a type. If that is open, it waits for a precision."""
    return Loose(make, type_=type_) if OPEN in type_.scalars else make(type_)


def firm(value: Number) -> Expr:
    """A value with a type of its own. A float that met no other is `f32`."""
    return value.at(F32) if isinstance(value, Loose) else value


def fits(value: int, scalar: Scalar) -> bool:
    return scalar.kind == "float" or scalar.limits[0] <= value <= scalar.limits[1]


def nearest(constant: Const) -> float:
    """The value that an `f32` or `f64` constant has."""
    return ctypes.c_float(float(constant.value)).value if constant.type == F32 else float(constant.value)


def adapt(value: Number, to: Type) -> Expr:
    """A value as another wide type."""
    if isinstance(value, Loose):
        return build.convert(value.at(floating(to)), to)
    if isinstance(value, Const) and value.type == INT and all(fits(int(value.value), each) for each in to.scalars):
        return Const(
            to, bool(value.value) if to == TRUTH else float(value.value) if to.always("float") else value.value
        )
    if isinstance(value, Const) and value.type == F32 and to != F32 and to.always("float"):
        return Const(to, nearest(value))
    return build.convert(value, to)


def expect(cx: Context, value: Number, accepts: Callable[[Scalar], bool], what: str, hint: str | None = None) -> None:
    """Raises "<what>, but this is <type>" unless each type that the value can have here is accepted."""
    if firm(value).type == STRING:
        raise Mistake(Code.OPERAND, f"{what}, but this is a string")
    if found := cx.offender(accepts, firm(value).type):
        (scalar,), when = found
        raise Mistake(Code.OPERAND, f"{what}, but this is {spelled(scalar)}{when}", hint)


def common_type(cx: Context | None, *values: Number) -> Type:
    """The type in which operands meet, which may be open. With a context, it checks that they can."""
    types = [value.type for value in values]
    if STRING in types:
        if set(types) != {STRING}:
            raise Mistake(Code.MIXED_TYPES, "a string does not mix with a number")
        return STRING

    def meet(a: Type, b: Type) -> Type:
        if cx and (found := cx.offender(_mixes, closed(a), closed(b))):
            (left, right), when = found
            other = spelled(right if left is Scalar.TRUTH else left)
            hint = f"cast one of them, as in {other}(...)"
            raise Mistake(Code.MIXED_TYPES, f"{spelled(left)} does not mix with {spelled(right)}{when}", hint)
        return derive(_common, a, b)

    type_ = reduce(meet, types, INT)
    return derive(lengthened, type_) if any(map(_is_total, values)) else type_


@lru_cache(maxsize=4096)
def _is_total(value: Number) -> bool:
    """Whether an `int` comes from a count, sum or product on the device, and so keeps its 64 bits whatever it meets."""
    if isinstance(value, Loose) or value.type != INT or value.on_host:
        return False
    if isinstance(value, Reduce):
        return value.kind in ("sum", "prod")
    return isinstance(value, Apply | Named | Checked) and any(map(_is_total, value.children))


def check_literals(cx: Context, type_: Type, *values: Number) -> None:
    """Refuses an integer literal that would wrap. In a called op, a constant may stand for an `int` argument."""
    for value in values:
        if isinstance(value, Const) and value.type == INT and not cx.inlined:
            literal = int(value.value)
            wrong = frozenset(scalar for scalar in type_.scalars if not fits(literal, scalar))
            if wrong and (found := cx.offender(lambda scalar, wrong=wrong: scalar not in wrong, type_)):
                hint = "cast the other operand to a type that holds it, or cast the literal to wrap it"
                raise Mistake(Code.LITERAL, f"{literal} does not fit {spelled(found[0][0])}{found[1]}", hint)


def operand_type(cx: Context, name: str, accepts: str, *values: Number) -> Type:
    """The type in which an operation that accepts "number", "float" or "integer" runs."""
    for value in values:
        if accepts == "integer":
            hint = "use and, or and not" if firm(value).type == TRUTH else "cast it, or branch on `T is integer`"
            expect(cx, value, is_integer, f"{name} needs integers", hint)
        else:
            hint = "cast a bool to count it as 0 or 1, as in i32(...)"
            expect(cx, value, is_number, f"{name} needs numbers", hint)
    type_ = common_type(None if accepts == "float" else cx, *values)
    if accepts == "float":
        return derive(_opened, type_)
    if accepts == "integer":
        return derive(_integral, type_)
    return derive(_numeric, type_)


def _may_pass_int(scalar: Scalar) -> bool:
    return scalar in (Scalar.I64, Scalar.U32, Scalar.U64)


def as_int(cx: Context, value: Number, what: str) -> Expr:
    """An integer as `int`. One that is too large stays out of every range."""
    expect(cx, value, is_integer, f"{what} must be an integer", "round it and cast it, as in int(floor(...))")
    expr = firm(value)
    return build.convert(expr, INT, saturate=any(map(_may_pass_int, expr.type.scalars)))
