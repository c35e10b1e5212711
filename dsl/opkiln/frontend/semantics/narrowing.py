"""Turns a value into what a tensor stores."""

from __future__ import annotations

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import operands, reach
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.frontend.semantics.promotion import adapt, expect, firm, floating, is_integer, is_quantized
from opkiln.frontend.semantics.saturation import exact
from opkiln.frontend.semantics.values import Branches, Loose, Number, Saturate, Value, View
from opkiln.ir import build
from opkiln.ir.expressions import Const, Convert, Expr, Widen
from opkiln.ir.types import I32, INT, STRING, Scalar


def _needs_no_cast(value: Scalar, target: Scalar) -> bool:
    return value.kind != "float" or target.kind not in ("integer", "bool")


def stored_value(cx: Context, value: Value, view: View, span: Span) -> Expr:
    tensor = view.tensor
    cx.spend(1)
    if isinstance(value, Branches):
        test = reach.settled(value.condition)
        with cx.assuming(test):
            then = stored_value(cx, value.then, view, span)
        with cx.assuming(build.apply("not", test)):
            return build.select(test, then, stored_value(cx, value.otherwise, view, span))
    if isinstance(value, Saturate):
        with operands.at(value.span):
            expr = exact(cx, _typed(value.value, view), tensor.type)
        return build.convert(expr, tensor.type, True, build.quantization(tensor))
    expr = _typed(operands.scalar(cx, value, span), view)
    if expr.type == STRING:
        raise Mistake(Code.OPERAND, "a string cannot be stored", span=span)
    if found := cx.offender(_needs_no_cast, expr.type, tensor.type):
        (given, target), when = found
        hint = f"cast it with {tensor.type}(...), which goes toward zero, or round it with saturate(...)"
        hint = hint if target.kind == "integer" else "compare it, as in v != 0"
        raise Mistake(Code.NARROWING, f"{view.name} holds {target}, but this is {given}{when}", hint, span)
    is_cast = isinstance(expr, Widen) and isinstance(expr.value, Convert) and expr.value.type == tensor.type
    # Fusion may skip a temp's own rounding, so there a cast's must stay apart from it.
    if is_cast and tensor.role != "temp":
        return expr.children[0]
    return build.convert(expr, tensor.type, False, build.quantization(tensor))


def _typed(value: Number, view: View) -> Expr:
    wide = view.tensor.type.wide
    if isinstance(value, Loose):
        return value.at(floating(wide))
    small = isinstance(value, Const) and value.type == INT and value.value in (0, 1)
    return adapt(value, wide) if small else value


def stored_code(cx: Context, value: Value, view: View, span: Span) -> Expr:
    """What `code(y[i]) = value` stores: the value, clamped to the type's codes."""
    tensor = view.tensor
    cx.spend(1)
    expect(cx, build.load(tensor, build.EMPTY), is_quantized, "code needs a quantized tensor", view.declaration)
    if isinstance(value, Branches):
        test = reach.settled(value.condition)
        with cx.assuming(test):
            then = stored_code(cx, value.then, view, span)
        with cx.assuming(build.apply("not", test)):
            return build.select(test, then, stored_code(cx, value.otherwise, view, span))
    with operands.at(span):
        if isinstance(value, Saturate):
            code = exact(cx, firm(value.value), I32)
        else:
            code = firm(operands.scalar(cx, value, span))
            expect(cx, code, is_integer, "a code must be an integer", "round it with saturate(...)")
    if not tensor.type.ever("quantized"):
        return build.convert(code, tensor.type)
    return build.apply("from_code", build.convert(code, I32, saturate=True), type_=tensor.type)
