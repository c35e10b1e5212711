"""Spells as a choice each `min` and `max` that torch would not split evenly at a tie.

`max(v, 0)` is torch's `relu`, which passes nothing at 0. Any other bound that the host knows is its `clamp`, which
passes all at the bound. But beside a function of `abs(v)`, as in a softplus, `max(v, 0)` splits: the two kinks cancel.
"""

from __future__ import annotations

from functools import cache

from opkiln.ir.build import apply, rebuild, select
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Expr, walk
from opkiln.passes.editing import is_literal_zero
from opkiln.passes.gradients.binding import Change


def choices_at_kinks() -> Change:
    @cache
    def visit(node: Expr, folded: frozenset[Expr] = frozenset(), clamped: bool = False) -> Expr:
        """`folded` has the values whose `abs` is in the same sum, and `clamped` says that another bound follows."""
        if not node.loads:
            return node
        match bare(node):
            case Apply(operation="add" | "sub" | "neg") if node.type.always("float"):
                own = (bare(each.operands[0]) for each in walk(node) if _is(each, "abs") and isinstance(each, Apply))
                within = folded.union(own)
                return rebuild(node, lambda child: visit(child, within))
            case Apply(operation="min" | "max" as kind, operands=(a, b)) if node.type.always("float") and (
                a.on_host or b.on_host
            ):
                bound, value = (a, b) if a.on_host else (b, a)
                if is_literal_zero(bound) and bare(value) in folded:
                    return apply(kind, visit(value), bound)
                value = visit(value, frozenset(), True)
                test = "le" if kind == "max" and is_literal_zero(bound) and not clamped else "lt"
                return select(apply(test, *((value, bound) if kind == "max" else (bound, value))), bound, value)
            case Apply(operation="mul" | "div", operands=(a, b)) if a.on_host or b.on_host:
                return rebuild(node, lambda child: visit(child, folded))
        return rebuild(node, visit)

    return visit


def _is(node: Expr, operation: str) -> bool:
    return isinstance(node, Apply) and node.operation == operation
