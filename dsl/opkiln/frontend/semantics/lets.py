"""The two statements that can stand in any body: `let` and `require`."""

from __future__ import annotations

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import operands, reach, tensors
from opkiln.frontend.semantics.context import Context, Destination, place
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.frontend.semantics.names import one_line
from opkiln.frontend.semantics.promotion import adapt, firm
from opkiln.frontend.semantics.values import (
    POISON,
    WHOLE,
    Branches,
    Loose,
    Poison,
    Saturate,
    Value,
    View,
    describe,
    unexpected,
)
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Attribute, Const, Expr, Index, Load, Named, Symbol, walk
from opkiln.ir.types import F32


def let(cx: Context, node: tree.Let, between_blocks: bool = False) -> None:
    """`between_blocks` says that later statements may change the tensors that the value reads."""
    values: list[Value] = [POISON] * len(node.names)
    with cx.recovering(node.value.span), cx.changed(destination=_destination(cx, node, between_blocks)):
        parts = _unpacked(cx.evaluate(node.value), len(node.names))
        name = kept if between_blocks else _named
        values = [name(cx, each.text, part, node.value.span) for each, part in zip(node.names, parts, strict=True)]
    for each, value in zip(node.names, values, strict=True):
        kind = str(value.type) if isinstance(value, Expr) and not value.vector else describe(value)
        cx.bind(each, f"let {each.text}: {kind.removeprefix('a ').replace('truth', 'bool')}", value)


def _destination(cx: Context, node: tree.Let, between_blocks: bool) -> Destination | None:
    return Destination(node.value, (), writes=True) if between_blocks else cx.destination


def _unpacked(value: Value, count: int) -> tuple[Value, ...]:
    if count == 1 or isinstance(value, Poison):
        return (value,) * count
    parts = build.elements(value) if isinstance(value, Expr) and value.vector else value
    if not isinstance(parts, tuple):
        raise unexpected(value, f"{count} values")
    if len(parts) != count:
        raise Mistake(Code.ARGUMENTS, f"expected {count} values, but this gives {len(parts)}")
    return parts


def _named(cx: Context, name: str, value: Value, span: Span) -> Value:
    def named(expr: Expr) -> Expr:
        cx.limit_depth(expr)
        plain = all(isinstance(item, Const | Symbol | Index | Named | Attribute) for item in build.items(expr))
        return expr if plain else Named(expr.type, name, expr)

    if isinstance(value, Loose) and value.constant is None:
        named(value.at(F32))
        return operands.lifted(value, named)
    return named(value) if isinstance(value, Expr) else value


def kept(cx: Context, name: str, value: Value, span: Span) -> Value:
    """A value that stays as it is when the tensors that it was read from change."""
    cx.spend(1)
    if isinstance(value, View) and value.writable:
        value = operands.operand(cx, value, span)
    if isinstance(value, Saturate | Branches):
        raise unexpected(value, "a value")
    if isinstance(value, tuple):
        return tuple(kept(cx, name, each, span) for each in value)
    if not isinstance(value, Expr | Loose):
        return value
    expr = firm(value)
    if WHOLE in expr.free:
        return tensors.materialized(cx, name, value, None, span)
    if not any(isinstance(node, Load) and node.tensor.role != "input" for node in walk(expr)):
        return _named(cx, name, value, span)
    if expr.vector:
        raise Mistake(Code.MISPLACED, "a vector that is read from an output or a temp can only be named inside a block")
    held = operands.operand(cx, tensors.materialized(cx, name, value, None, span), span)
    return held if isinstance(held, Loose) else adapt(held, expr.type)


def requirement(cx: Context, node: tree.Require) -> list[tuple[Expr, str]]:
    """Makes a step of a `require`, or gives the condition and message to check when the op runs."""
    condition = reach.settled(operands.condition(cx, cx.evaluate(node.condition), node.condition.span))
    message = node.message.value if node.message else f"{one_line(node.condition.span)} must hold"
    if condition is TRUE or cx.require_if_planned(condition, message, written=True):
        return []
    return [(condition, f"{place(node.span)}: {message}")]
