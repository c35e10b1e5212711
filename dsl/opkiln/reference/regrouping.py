"""What a kernel may give if it groups the spec's arithmetic in a way of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from typing import Any, Protocol

import numpy as np

from opkiln.ir.expressions import Apply, Checked, Expr, Index, Named, Reduce, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.reference import floats, reductions
from opkiln.reference.formats import FORMATS
from opkiln.reference.intervals import magnitude
from opkiln.reference.precision import Rules
from opkiln.reference.scopes import Scope
from opkiln.reference.values import Array, Floats, decided, point

Value = Callable[[Expr], Any]

# The operations that make one chain, with whether each inverts its second operand.
_SUM, _PRODUCT = {"add": False, "sub": True}, {"mul": False, "div": True}
# That of `exp` and `log`, in units in the last place.
_FUNCTION_ULP = 3.0
# Beyond this size of its argument, no exponential is both finite and above zero.
_LARGEST_EXPONENT = 750.0


class Evaluator(Protocol):
    rules: Rules

    def value(self, node: Expr, scope: Scope) -> Any: ...

    def scalar_type(self, node: Expr) -> Scalar: ...

    def length(self, loop: Index, scope: Scope) -> int: ...


def most_terms(node: Reduce, evaluator: Evaluator, scope: Scope) -> int:
    """Of a reduction. A loop whose length depends on another of its own is not counted."""
    return math.prod(
        evaluator.length(loop, scope) for loop in node.indices if loop.extent.free.isdisjoint(node.indices)
    )


def chain(node: Apply, evaluator: Evaluator, scope: Scope) -> Floats | None:
    """Floats that are added, or multiplied, in any order. None where that leaves no choice.

    What is added to a `sum` may be where its accumulator starts. A sum that holds a function's result may be worked out
    as a function of its own, as softplus is.
    """
    family, rules, value = (
        _SUM if node.operation in _SUM else _PRODUCT,
        evaluator.rules,
        partial(evaluator.value, scope=scope),
    )
    if node.operation not in family or node.on_host or (scalar := evaluator.scalar_type(node)).kind != "float":
        return None
    links, precision = list(_links(node, family, value)), rules.precision
    assert precision is not None
    sums = [link for link, _ in links if family is _SUM and isinstance(link, Reduce) and link.kind == "sum"]
    functional = family is _SUM and _calls_a_function(node)
    if len(links) < (2 if sums or functional else 3):
        return None
    inverse = ("neg",) if family is _SUM else ("div", point(np.float64(1)))
    parts: list[Any] = [
        floats.apply(inverse[0], scalar, rules, *inverse[1:], value(link)) if inverted else value(link)
        for link, inverted in links
    ]
    roundings = precision.sum_depth(np.int64(1 + sum(most_terms(each, evaluator, scope) for each in sums))) * bool(sums)
    unit = FORMATS[precision.accumulator if scalar is Scalar.F32 else scalar].epsilon / FORMATS[scalar].epsilon
    result = reductions.in_any_order(
        "sum" if family is _SUM else "prod", parts, scalar, precision, roundings * unit / 2
    )
    return _widened(result, _FUNCTION_ULP * FORMATS[scalar].epsilon) if functional else result


def term(node: Reduce, evaluator: Evaluator, plain: Callable[[Scope], Floats], scope: Scope) -> Floats:
    """A term of a sum, of which a kernel may apply a factor only after it has added some up, and so may overflow.

    A one-pass softmax does. It also takes the argument of each `exp` in steps, which round in another way.
    """
    written, value = plain(scope), partial(evaluator.value, scope=scope)
    format_ = FORMATS[evaluator.scalar_type(node.term)]
    links = [link for link, inverted in _links(node.term, _PRODUCT, value) if not inverted]
    for link in links:
        if isinstance(link, Apply) and link.operation == "exp":
            steps = np.fmin(magnitude(value(link.operands[0])), _LARGEST_EXPONENT)
            written = _widened(written, steps * format_.epsilon)
    if len(links) < 2 or (count := most_terms(node, evaluator, scope)) < 2:
        return written
    marks = [(size > format_.largest / count) & (size < np.inf) for size in map(magnitude, map(value, links))]
    if not any(mark.any() for mark in marks):
        return written
    huge = reduce(np.logical_or, marks) & ~np.isnan(written.low)
    low, high = np.where(huge, -np.inf, written.low), np.where(huge, np.inf, written.high)
    return Floats(written.nominal, low, high, written.nan | huge)


def _links(node: Expr, family: dict[str, bool], value: Value, inverted: bool = False) -> Iterator[tuple[Expr, bool]]:
    match node:
        case _ if node.on_host:
            yield node, inverted
        case Named(value=inner) | Checked(value=inner):
            yield from _links(inner, family, value, inverted)
        case Apply(operation="select", operands=(condition, a, b)) if condition.on_host:
            verdict = decided(value(condition))
            yield from [(node, inverted)] if verdict is None else _links(a if verdict else b, family, value, inverted)
        # A square is never negative, which its two factors would not show.
        case Apply(operation=operation, operands=(a, b)) if operation in family and a is not b and _is_short(node):
            yield from _links(a, family, value, inverted)
            yield from _links(b, family, value, inverted != family[operation])
        case _:
            yield node, inverted


@lru_cache(maxsize=4096)
def _width(node: Expr) -> int:
    """How many operands a chain could have. Parts that are shared count each time, so it can be vast."""
    if isinstance(node, Named | Checked):
        return _width(node.value)
    if isinstance(node, Apply) and node.operation == "select":
        return max(map(_width, node.operands[1:]))
    chained = isinstance(node, Apply) and node.operation in _SUM | _PRODUCT
    return sum(map(_width, node.children)) if chained else 1


def _is_short(node: Expr) -> bool:
    return _width(node) <= 256


@lru_cache(maxsize=4096)
def _calls_a_function(node: Expr) -> bool:
    called = (ELEMENTWISE.get(each.operation) for each in walk(node) if isinstance(each, Apply) and each.loads)
    return any(each and each.callable and each.ulp for each in called)


def _widened(value: Floats, relative: Array) -> Floats:
    low, high = value.low * (1 - np.sign(value.low) * relative), value.high * (1 + np.sign(value.high) * relative)
    return Floats(value.nominal, low, high, value.nan)
