"""Turns plain integer host expressions into Python, since a search needs millions and NumPy is slow on scalars.

Nothing here decides whether a call is valid: the reference has the last word on each one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from opkiln.ir.expressions import (
    Accumulator,
    Apply,
    Comprehension,
    Const,
    Expr,
    Fold,
    Index,
    Named,
    Reduce,
    Symbol,
)
from opkiln.ir.types import INT, STRING, TRUTH

# Gives an expression's value, when it is given a function for the values of the parts that it does not spell out.
Formula = Callable[[Callable[[Expr], Any]], Any]

_ELEMENTWISE = {
    **{name: f"({{}} {sign} {{}})" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"), ("and", "and"))},
    **{name: f"({{}} {sign} {{}})" for name, sign in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    **{name: f"{name}({{}}, {{}})" for name in ("floordiv", "mod", "min", "max")},
    **{name: f"{name}({{}})" for name in ("abs", "sign")},
    "or": "({} or {})",
    "not": "(not {})",
    "neg": "(0 - {})",
    "select": "({1} if {0} else {2})",
}
_REDUCTIONS = ("sum", "prod", "any", "all")


def _paired(a: tuple[int, ...], b: tuple[int, ...]) -> list[tuple[int, int]]:
    return list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]


def _element(vector: tuple[int, ...], position: int) -> int:
    return vector[position] if 0 <= position < len(vector) else 0


_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "pack": lambda *scalars: scalars,
    "concat": lambda *vectors: sum(vectors, ()),
    "splat": lambda value, length: (value,) * length,
    "slice": lambda vector, start, stop: vector[max(start, 0) : max(stop, 0)],
    "take": lambda vector, positions: tuple(_element(vector, position) for position in positions),
    "element": _element,
    "rank": len,
    "size": math.prod,
    "every": all,
    "same": lambda a, b: a == b,
    "broadcast": lambda a, b: tuple(y if x == 1 else x for x, y in _paired(a, b)),
    "broadcastable": lambda a, b: all(x == y or 1 in (x, y) for x, y in _paired(a, b)),
    "is_permutation": lambda order: sorted(order) == list(range(len(order))),
}
_HELPERS: dict[str, Any] = {
    **_STRUCTURAL,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "sign": lambda a: (a > 0) - (a < 0),
    "prod": math.prod,
    "reduce": functools.reduce,
    "wrapped": lambda a: (a + (1 << 63)) % (1 << 64) - (1 << 63),
}
# A part whose text is longer gets a formula of its own, and is worked out once however often it is used.
_LONGEST_PART = 200
# Inside a loop it cannot. This many characters stay within the nesting that Python parses.
_LONGEST_TERM = 900


class _NotPlainError(Exception):
    pass


class Formulas:
    """The formulas of one op's expressions, each made when it is first asked for."""

    def __init__(self, definitions: Mapping[str, Expr]) -> None:
        self._definitions = definitions
        self._names = dict(_HELPERS)
        self._parts: dict[Expr, str | None] = {}
        self._formulas: dict[Expr, Formula | None] = {}

    def of(self, expr: Expr) -> Formula | None:
        """None if the expression is not plain."""
        if expr not in self._formulas:
            text = self._text(expr)
            self._formulas[expr] = None if text is None else eval(f"lambda value: {text}", self._names)
        return self._formulas[expr]

    def _text(self, node: Expr) -> str | None:
        try:
            return self._spelled(node) if node.type in (INT, TRUTH, STRING) else None
        except _NotPlainError:
            return None

    def _part(self, node: Expr) -> str:
        if node not in self._parts:
            text = self._text(node)
            if node.free:
                text = text if text and len(text) <= _LONGEST_TERM else None
            elif text is None or len(text) > _LONGEST_PART or isinstance(node, Reduce | Fold):
                name = f"node{len(self._names)}"
                self._names[name], text = node, f"value({name})"
            self._parts[node] = text
        if (text := self._parts[node]) is None:
            raise _NotPlainError
        return text

    def _spelled(self, node: Expr) -> str:
        part = self._part
        match node:
            case Const(value=value):
                return repr(value)
            case Named(value=inner):
                return part(inner)
            case Symbol(name=name) if name in self._definitions:
                return part(self._definitions[name])
            case Index(serial=serial) | Accumulator(serial=serial) if not node.vector:
                return f"{type(node).__name__.lower()}{serial}"
            case Apply(operation=operation, operands=operands) if operation in _STRUCTURAL:
                return f"{operation}({', '.join(map(part, operands))})"
            case Apply(operation=operation, operands=operands) if operation in _ELEMENTWISE:
                if any(each.type not in (INT, TRUTH, STRING) for each in operands):
                    raise _NotPlainError
                if not operands[0].vector:
                    return _ELEMENTWISE[operation].format(*map(part, operands))
                names = "abc"[: len(operands)]
                function = f"lambda {', '.join(names)}: {_ELEMENTWISE[operation].format(*names)}"
                return f"tuple(map({function}, {', '.join(map(part, operands))}))"
            case Comprehension(index=index, element=element):
                return f"tuple([{part(element)} {self._loop(index)}])"
            case Reduce(kind=kind, indices=indices, term=term, condition=condition) if kind in _REDUCTIONS:
                return f"{kind}({part(term)} {' '.join(map(self._loop, indices))} if {part(condition)})"
            case Fold(index=index, accumulator=accumulator, start=start, step=step, others=()) if node.type is INT:
                function = f"lambda {part(accumulator)}, {part(index)}: wrapped({part(step)})"
                return f"reduce({function}, range({part(index.extent)}), {part(start)})"
        raise _NotPlainError

    def _loop(self, index: Index) -> str:
        return f"for {self._part(index)} in range({self._part(index.extent)})"
