"""Keeps the bits of values that are only moved: narrowing goes right next to the widening that it undoes."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from opkiln.ir.build import rewriter, select
from opkiln.ir.expressions import Apply, Checked, Convert, Expr, Named, Widen
from opkiln.ir.program import Op
from opkiln.ir.types import Type
from opkiln.passes.editing import each_block, rewrite


def expose_moves(op: Op) -> Op:
    change = rewriter(lambda node: narrow_branches(node) if isinstance(node, Convert) else node)
    return replace(op, body=each_block(op.body, lambda block: [rewrite(block, change)]))


@lru_cache(maxsize=1024)
def narrow_branches(narrowing: Convert) -> Expr:
    """`Convert(select(c, Widen(a), b))` as `select(c, Convert(Widen(a)), Convert(b))`."""

    def narrowed(value: Expr) -> Expr:
        return narrow_branches(Convert(narrowing.type, value, narrowing.saturate, narrowing.quantization))

    if not _moves(narrowing.value, narrowing.type):
        return narrowing
    match narrowing.value:
        case Named(value=value):
            return narrowed(value)
        case Checked(condition=condition, value=value, message=message):
            return Checked(narrowing.type, condition, narrowed(value), message)
        case Apply(operation="select", operands=(condition, a, b)):
            return select(condition, narrowed(a), narrowed(b))
    return narrowing


@lru_cache(maxsize=1024)
def _moves(value: Expr, stored: Type) -> bool:
    """Whether some branch of a wide value is just a value of the stored type, widened."""
    match value:
        case Named(value=inner) | Checked(value=inner):
            return _moves(inner, stored)
        case Apply(operation="select", operands=(_, a, b)):
            return _moves(a, stored) or _moves(b, stored)
    return isinstance(value, Widen) and value.value.type == stored
