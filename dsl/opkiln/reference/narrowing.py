"""The terms of a sum, in a kernel that has declared a lower precision for them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opkiln.ir.expressions import Apply, Expr, Reduce
from opkiln.ir.types import Scalar
from opkiln.reference import floats
from opkiln.reference.formats import FORMATS
from opkiln.reference.precision import Narrowing
from opkiln.reference.regrouping import Evaluator, bare
from opkiln.reference.scopes import Scope
from opkiln.reference.values import Array, Floats, decided, select


def terms(node: Reduce, evaluator: Evaluator) -> tuple[Scalar, Callable[[Scope], Any]]:
    """The type in which a reduction is done, and what gives its terms."""
    precision, scalar = evaluator.rules.precision, evaluator.scalar_type(node.term)
    if precision is None or precision.factors is None or (node.kind, scalar) != ("sum", Scalar.F32):
        return scalar, partial(evaluator.value, node.term)
    term = partial(_products, node.term, precision.factors, evaluator)
    if precision.accumulator is scalar:
        return scalar, term
    return precision.accumulator, lambda scope: _narrowed(term(scope), Narrowing(FORMATS[precision.accumulator]))


def _products(node: Expr, factors: Narrowing, evaluator: Evaluator, scope: Scope) -> Any:
    """A term's value, with both factors of each of its products narrowed."""

    def part(inner: Expr) -> Any:
        return _products(inner, factors, evaluator, scope)

    rules, value = evaluator.rules, evaluator.value
    match bare(node, evaluator, scope):
        case Apply(operation="select", operands=(condition, a, b)):
            truth = value(condition, scope)
            verdict = decided(truth)
            return select(truth, part(a), part(b)) if verdict is None else part(a if verdict else b)
        case Apply(operation="add" | "sub" as operation, operands=(a, b)):
            return floats.apply(operation, Scalar.F32, rules, part(a), part(b))
        case Apply(operation="mul", operands=(a, b)):
            first = _narrowed(part(a), factors)
            return floats.apply("mul", Scalar.F32, rules, first, first if a is b else _narrowed(part(b), factors))
    return value(node, scope)


def _narrowed(value: Floats, narrowing: Narrowing) -> Floats:
    """Even a value that the format holds has this error, since a kernel may scale it first."""
    format_, ulp = narrowing
    relative, absolute = ulp * format_.epsilon, ulp * format_.smallest

    def upward(end: Array) -> Array:
        moved = end * (1 + np.sign(end) * relative) + absolute * (end != 0)
        return np.where(end > format_.largest, np.inf, np.where(end < 0, np.minimum(moved, -0.0), moved))

    return Floats(value.nominal, -upward(-value.low), upward(value.high), value.nan)
