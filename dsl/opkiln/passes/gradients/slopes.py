"""Takes an integer expression apart by one of its terms."""

from __future__ import annotations

from opkiln.ir.expressions import Expr
from opkiln.ir.polynomials import Polynomials


def linear(expr: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """A host factor and a rest with which `expr` is `factor * atom + rest`. Other atoms may hold this one."""
    polynomials = Polynomials()
    whole, number = polynomials.of(expr), polynomials.number(atom)
    if any(term.count(number) > 1 for term in whole):
        return None
    factor = {tuple(n for n in term if n != number): value for term, value in whole.items() if number in term}
    rest = {term: value for term, value in whole.items() if number not in term}
    slope, offset = polynomials.spelled(factor), polynomials.spelled(rest)
    return (slope, offset) if slope is not None and slope.on_host and offset is not None else None
