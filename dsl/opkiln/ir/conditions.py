"""Takes conditions apart."""

from __future__ import annotations

from collections.abc import Iterator

from opkiln.ir.expressions import Apply, Expr, Named


def bare(expr: Expr) -> Expr:
    """An expression without the `let`s that name it."""
    while isinstance(expr, Named):
        expr = expr.value
    return expr


def conjuncts(condition: Expr, holds: bool = True) -> Iterator[tuple[Expr, bool]]:
    """The simple conditions whose truth follows from that of `condition`."""
    pending, seen = [(condition, holds)], set()
    while pending:
        each, holds = pending.pop()
        each = bare(each)
        if (each, holds) in seen:
            continue
        seen.add((each, holds))
        if isinstance(each, Apply) and each.operation == "not":
            pending.append((each.operands[0], not holds))
        elif isinstance(each, Apply) and each.operation == ("and" if holds else "or"):
            pending += [(operand, holds) for operand in reversed(each.operands)]
        else:
            yield each, holds
