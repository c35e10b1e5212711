"""For a target whose `int` has 32 bits: computes in i64 the `int`s that come from data, and so have no bound."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from opkiln.ir.expressions import Apply, Const, Convert, Expr
from opkiln.ir.types import I32, I64, INT, TRUTH
from opkiln.schedules.lowering.nodes import Access, Field, Lowered, Quotient, Write


def widened(lowered: Lowered) -> Lowered:
    names = dict(lowered.names)

    def named(old: Expr, new: Expr) -> Expr:
        if old in names:
            names.setdefault(new, names[old])
        return new

    @cache
    def is_unbounded(node: Expr) -> bool:
        if node.type != INT:
            return False
        match node:
            case Const(value=int(value)):
                return not -(1 << 31) <= value < 1 << 31
            case Convert(value=value):
                return value.type not in (I32, TRUTH, INT) or is_unbounded(value)
        return isinstance(node, Apply | Quotient) and any(map(is_unbounded, node.children))

    @cache
    def as_i64(node: Expr) -> Expr:
        match node:
            case Const(value=value):
                return Const(I64, value)
            case _ if not is_unbounded(node):
                return Convert(I64, visit(node))
            case Convert(value=value, saturate=saturate):
                return named(node, Convert(I64, operand(value), saturate))
            case Quotient(dividend=dividend, divisor=divisor):
                return named(node, Apply(I64, "floordiv", (as_i64(dividend), as_i64(Field(INT, divisor)))))
        assert isinstance(node, Apply)
        return named(node, Apply(I64, node.operation, tuple(map(operand, node.operands))))

    def operand(node: Expr) -> Expr:
        return as_i64(node) if node.type == INT else visit(node)

    @cache
    def visit(node: Expr) -> Expr:
        if is_unbounded(node):
            # Nothing says that this fits, so the planner refuses the call.
            return Convert(INT, as_i64(node))
        if not any(map(is_unbounded, node.children)):
            return named(node, node.rebuilt(visit))
        if isinstance(node, Access):
            # A subscript only counts where it is inside its tensor.
            return node.rebuilt(
                lambda each: Convert(INT, Convert(I32, as_i64(each))) if is_unbounded(each) else visit(each)
            )
        return named(node, node.rebuilt(operand if isinstance(node, Apply | Convert) else visit))

    writes = []
    for write in lowered.writes:
        place = visit(write.place)
        assert isinstance(place, Access)
        writes.append(Write(place, visit(write.value), write.scatter))
    return replace(lowered, writes=tuple(writes), fault=visit(lowered.fault), names=names)
