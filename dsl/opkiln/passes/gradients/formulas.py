"""Reads the derivatives in the table of operations."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from functools import cache

from opkiln.ir.build import all_of, apply, select
from opkiln.ir.expressions import TRUE, Apply, Const, Expr
from opkiln.passes.analysis.conditions import negate

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.Eq: "eq",
    ast.Lt: "lt",
}


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def operand_gradient(formula: str, values: Mapping[str, Expr]) -> tuple[Expr, Expr]:
    """The condition under which an operand gets a gradient at all, and that gradient."""
    match _parsed(formula):
        case ast.IfExp(test=test, body=ast.Constant(value=0), orelse=rest):
            return negate(_built(test, values)), _built(rest, values)
        case whole:
            return TRUE, _built(whole, values)


def _built(node: ast.expr, values: Mapping[str, Expr]) -> Expr:
    def each(*nodes: ast.expr) -> list[Expr]:
        return [_built(part, values) for part in nodes]

    match node:
        case ast.Constant(value=int(number) | float(number)):
            return Const(values["g"].type, float(number))
        case ast.Name(id=name):
            return values[name] if name in values else Const(values["g"].type, getattr(math, name))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _negated(*each(operand))
        case (
            ast.BinOp(left=left, op=operator, right=right) | ast.Compare(left=left, ops=[operator], comparators=[right])
        ):
            if isinstance(operator, ast.GtE):
                return apply("le", *each(right, left))
            a, b = each(left, right)
            is_one = isinstance(b, Const) and b.value == 1 and isinstance(operator, ast.Mult | ast.Div)
            return a if is_one else apply(_OPERATORS[type(operator)], a, b)
        case ast.BoolOp(op=ast.And(), values=tests):
            return all_of(each(*tests))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return select(*each(test, body, otherwise))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return apply(name, *each(*arguments))
    raise ValueError(f"a derivative cannot hold {ast.unparse(node)}")


def _negated(value: Expr) -> Expr:
    if isinstance(value, Const):
        return Const(value.type, -float(value.value))
    return value.operands[0] if isinstance(value, Apply) and value.operation == "neg" else apply("neg", value)
