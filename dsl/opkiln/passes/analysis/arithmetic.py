"""Reasoning about `int` expressions: linear forms, bounds and differences."""

from __future__ import annotations

import math
from collections import Counter
from functools import lru_cache

from opkiln.ir.build import ONE, ZERO, add, apply, mul, select, sub, substitute
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Index, Named, integer, walk
from opkiln.ir.types import INT
from opkiln.passes.analysis.conditions import bare

# Each term with its coefficient. The constant is the coefficient of ONE.
Linear = tuple[tuple[Expr, int], ...]


@lru_cache(maxsize=2048)
def linear(expr: Expr) -> Linear:
    match expr:
        case Named(value=value):
            return linear(value)
        case Const(value=int(value)):
            return _combined((((ONE, 1),), value))
        case Apply(operation="add" | "sub" as operation, operands=(a, b)):
            return _combined((linear(a), 1), (linear(b), 1 if operation == "add" else -1))
        case Apply(operation="neg", operands=(a,)):
            return _combined((linear(a), -1))
        case Apply(operation="mul", operands=(Const(value=int(factor)), a) | (a, Const(value=int(factor)))):
            return _combined((linear(a), factor))
        case Apply(operation="floordiv", operands=(a, Const(value=int(divisor)) as by)) if divisor > 0:
            # `(H - 1) // 2 + 1` and `(H + 1) // 2` are one size.
            whole = dict(linear(a)).get(ONE, 0) // divisor
            rest = _spelled(_combined((linear(a), 1), (((ONE, divisor),), -whole)))
            return _combined((((apply("floordiv", rest, by), 1),), 1), (((ONE, 1),), whole))
    return ((expr, 1),)


def _combined(*parts: tuple[Linear, int]) -> Linear:
    total: Counter[Expr] = Counter()
    for form, factor in parts:
        for term, coefficient in form:
            total[term] += coefficient * factor
    return tuple((term, coefficient) for term, coefficient in total.items() if coefficient)


def difference(a: Expr, b: Expr) -> dict[Expr, int]:
    return dict(_combined((linear(a), 1), (linear(b), -1)))


def collected(expr: Expr) -> Expr:
    """The same sum with like terms added up, and the constant last."""
    return _spelled(linear(expr))


def _spelled(form: Linear) -> Expr:
    total: Expr = ZERO
    for term, coefficient in sorted(form, key=lambda pair: (pair[0] is ONE, pair[1] < 0)):
        total = (add if coefficient > 0 else sub)(total, mul(term, integer(abs(coefficient))))
    return total


def differ(a: Expr, b: Expr, splits: int = 3) -> bool:
    """Whether two host values are proved unequal, as `t` and `t - 1` or `t % 2` and `1 - t % 2` are."""
    terms = difference(a, b)
    constant, step = terms.pop(ONE, 0), math.gcd(*terms.values())
    if constant % step if step else constant:
        return True
    match bare(a), bare(b):
        case Apply(operation="mod", operands=(p, Const(value=int(m)))), Apply(operation="mod", operands=(q, divisor)):
            gap = difference(p, q)
            if m and divisor is integer(m) and gap.pop(ONE, 0) % m and not any(c % m for c in gap.values()):
                return True
    tests = [node.operands[0] for node in walk(a, b) if isinstance(node, Apply) and node.operation == "select"]
    if not tests or not splits or tests[0].vector:
        return False
    return all(
        differ(substitute(a, {tests[0]: answer}), substitute(b, {tests[0]: answer}), splits - 1)
        for answer in (TRUE, FALSE)
    )


def _monotone(expr: Expr, index: Index) -> bool:
    """Whether `expr` never both rises and falls as `index` grows."""
    if expr is index or index not in expr.free:
        return True
    match bare(expr):
        case Apply(operation="select", operands=(test, a, b)):
            return test.on_host and _monotone(a, index) and _monotone(b, index)
        case Apply(operation="add" | "sub" | "mul" | "min" | "max", operands=(a, b)) if a.on_host or b.on_host:
            return _monotone(a, index) and _monotone(b, index)
        case Apply(operation="floordiv", operands=(a, b)) if b.on_host:
            return _monotone(a, index)
        case other:
            return other is index


def largest(extent: Expr) -> Expr | None:
    """The host value that an extent reaches at most, if it follows from one index in a monotone way."""
    if extent.on_host:
        return extent
    if extent.loads or extent.type != INT or len(extent.free) != 1:
        return None
    (index,) = extent.free
    if not isinstance(index, Index) or index.vector or not _monotone(extent, index):
        return None
    first, last = (substitute(extent, {index: end}) for end in (ZERO, sub(index.extent, ONE)))
    if {first, last} == {ONE, index.extent}:
        return index.extent
    return select(apply("lt", ZERO, index.extent), apply("max", first, last), ZERO)
