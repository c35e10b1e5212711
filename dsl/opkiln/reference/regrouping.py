"""What a kernel may give if it groups the spec's arithmetic in a way of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any, Protocol

import numpy as np

from opkiln.ir.expressions import Apply, Checked, Convert, Expr, Index, Named, Reduce, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.reference import floats, reductions
from opkiln.reference.formats import FORMATS
from opkiln.reference.intervals import magnitude
from opkiln.reference.precision import Rules
from opkiln.reference.scopes import Scope
from opkiln.reference.values import Array, Floats, decided, point

# The operations that make one chain, with whether each inverts its second operand.
_SUM, _PRODUCT = {"add": False, "sub": True}, {"mul": False, "div": True}
# Parts that are shared count each time, so a short spec can have a vast chain.
_MOST_LINKS = 64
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
    links, precision = _links(node, family, evaluator, scope), rules.precision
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
    links = [link for link, inverted in _links(node.term, _PRODUCT, evaluator, scope) if not inverted]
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


def bare(node: Expr, evaluator: Evaluator, scope: Scope) -> Expr:
    """What a node comes to in this call: without names, choices that the host makes, and casts that change nothing."""
    match node:
        case Named(value=inner) | Checked(value=inner):
            return bare(inner, evaluator, scope)
        case Convert(value=inner) if evaluator.scalar_type(inner) is evaluator.scalar_type(node):
            return bare(inner, evaluator, scope)
        case Apply(operation="select", operands=(condition, a, b)) if condition.on_host:
            verdict = decided(evaluator.value(condition, scope))
            return node if verdict is None else bare(a if verdict else b, evaluator, scope)
    return node


def _links(node: Expr, family: dict[str, bool], evaluator: Evaluator, scope: Scope) -> list[tuple[Expr, bool]]:
    """A chain's operands, each with whether it is subtracted or divided by."""
    links, waiting = list[tuple[Expr, bool]](), [(node, False)]
    while waiting:
        link, inverted = waiting.pop()
        link = link if link.on_host else bare(link, evaluator, scope)
        joins = isinstance(link, Apply) and link.operation in family and not link.on_host
        # A square is never negative, which its two factors would not show.
        if joins and link.children[0] is not link.children[1] and len(links) + len(waiting) < _MOST_LINKS:
            assert isinstance(link, Apply)
            waiting += [(link.operands[1], inverted != family[link.operation]), (link.operands[0], inverted)]
        else:
            links.append((link, inverted))
    return links


@lru_cache(maxsize=4096)
def _calls_a_function(node: Expr) -> bool:
    called = (ELEMENTWISE.get(each.operation) for each in walk(node) if isinstance(each, Apply) and each.loads)
    return any(each and each.callable and each.ulp for each in called)


def _widened(value: Floats, relative: Array) -> Floats:
    low, high = value.low * (1 - np.sign(value.low) * relative), value.high * (1 + np.sign(value.high) * relative)
    return Floats(value.nominal, low, high, value.nan)
