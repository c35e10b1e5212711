"""Evaluates plain integer host expressions in Python, since a search needs thousands and NumPy is slow on scalars.

Nothing here decides whether a call is valid: the reference has the last word on each one.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from opkiln.ir.expressions import Apply, Comprehension, Const, Expr, Index, Named, Reduce, Symbol
from opkiln.ir.types import INT, STRING, TRUTH

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne")},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "sign": lambda a: (a > 0) - (a < 0),
}
_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "pack": lambda *scalars: scalars,
    "concat": lambda *vectors: sum(vectors, ()),
    "splat": lambda value, length: (value,) * length,
    "element": lambda vector, position: vector[position] if 0 <= position < len(vector) else 0,
    "rank": len,
    "size": math.prod,
    "every": all,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": sum, "prod": math.prod, "any": any, "all": all}


def estimate(expr: Expr, definitions: Mapping[str, Expr], evaluate: Callable[[Expr], Any]) -> Any:
    """A node's value, from those that `evaluate` gives its operands. None if it is not plain."""
    if expr.type not in (INT, TRUTH, STRING):
        return None
    match expr:
        case Const(value=value):
            return value
        case Named(value=inner):
            return evaluate(inner)
        case Symbol(name=name) if name in definitions:
            return evaluate(definitions[name])
        case Apply(operation="select", operands=(condition, a, b)) if not condition.vector:
            return evaluate(a if evaluate(condition) else b)
        case Apply(operation=operation, operands=operands) if operation in _STRUCTURAL:
            return _STRUCTURAL[operation](*map(evaluate, operands))
        case Apply(operation=operation, operands=operands) if operation in _ELEMENTWISE:
            values = map(evaluate, operands)
            return tuple(map(_ELEMENTWISE[operation], *values)) if expr.vector else _ELEMENTWISE[operation](*values)
        case Comprehension(index=index, element=element):
            return _over(index, (element,), definitions, evaluate)
        case Reduce(kind=kind, indices=(index,), term=term, condition=condition) if kind in _REDUCTIONS:
            pairs = None if index.vector else _over(index, (term, condition), definitions, evaluate)
            return None if pairs is None else _REDUCTIONS[kind](itertools.compress(pairs[::2], pairs[1::2]))
    return None


class _NotPlainError(Exception):
    pass


def _over(
    index: Index, exprs: tuple[Expr, ...], definitions: Mapping[str, Expr], evaluate: Callable[[Expr], Any]
) -> tuple[Any, ...] | None:
    """The expressions' values for each value of an index, in one row."""
    known: dict[Expr, Any] = {}

    def inner(node: Expr) -> Any:
        if index not in node.free:
            return evaluate(node)
        if node not in known:
            known[node] = estimate(node, definitions, inner)
        if known[node] is None:
            raise _NotPlainError
        return known[node]

    found: list[Any] = []
    try:
        for position in range(evaluate(index.extent)):
            known = {index: position}
            found += map(inner, exprs)
    except _NotPlainError:
        return None
    return tuple(found)
