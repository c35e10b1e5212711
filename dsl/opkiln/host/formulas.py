"""Host expressions written as Python text, so that a schedule's arithmetic reads as arithmetic."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from functools import cache, reduce

from opkiln.host.intrinsics import INTRINSICS, intrinsic
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, TRUE, Expr, integer

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne", ast.And: "and", ast.Or: "or",
    ast.Not: "not", ast.USub: "neg",
}  # fmt: skip
_MIRRORED: dict[type[ast.AST], str] = {ast.Gt: "lt", ast.GtE: "le"}


@cache
def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def formula(text: str, names: Mapping[str, Expr]) -> Expr:
    """The expression that `text` spells. Tuples join scalars and vectors; calls are operations or intrinsics."""

    def visit(node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=bool(value)):
                return TRUE if value else FALSE
            case ast.Constant(value=int(value)):
                return integer(value)
            case ast.Name(id=name):
                return names[name]
            case ast.Tuple(elts=parts):
                return build.join(*map(visit, parts))
            case ast.Subscript(value=vector, slice=position):
                return build.apply("element", visit(vector), visit(position))
            case ast.IfExp(test=condition, body=a, orelse=b):
                return build.select(visit(condition), visit(a), visit(b))
            case ast.UnaryOp(op=operator, operand=operand):
                return build.apply(_OPERATORS[type(operator)], visit(operand))
            case ast.BinOp(left=a, op=operator, right=b):
                return build.apply(_OPERATORS[type(operator)], visit(a), visit(b))
            case ast.BoolOp(op=operator, values=values):
                return reduce(lambda a, b: build.apply(_OPERATORS[type(operator)], a, b), map(visit, values))
            case ast.Compare(left=a, ops=[operator], comparators=[b]):
                if type(operator) in _MIRRORED:
                    return build.apply(_MIRRORED[type(operator)], visit(b), visit(a))
                return build.apply(_OPERATORS[type(operator)], visit(a), visit(b))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                operands = [visit(argument) for argument in arguments]
                if name in ("min", "max"):
                    return reduce(lambda a, b: build.apply(name, a, b), operands)
                return intrinsic(name, *operands) if name in INTRINSICS else build.apply(name, *operands)
        raise ValueError(f"a formula cannot hold {ast.unparse(node)!r}")

    return visit(_parse(text))
