"""Recognises the reductions of a softmax, however their terms are spelled:

top = max(score for key)
total = sum(exp(score - top) for key)
weighted = sum(exp(score - top) * value for key)        # or with `/ total`, or with the weight cast to 16 bits
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

from opkiln.ir.build import all_of, apply, substitute, type_test
from opkiln.ir.conditions import bare, conjuncts
from opkiln.ir.expressions import TRUE, Apply, Const, Convert, Expr, Index, Reduce, Symbol, Widen, walk
from opkiln.ir.products import is_product
from opkiln.ir.types import Scalar, Type, derive
from opkiln.passes.analysis.equivalence import pattern
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import unproved

# Within these, a factor of `score - top` is positive and finite in any precision.
_FACTORS = 1e-30, 1e30


@dataclass(frozen=True)
class Softmax:
    # `weight` is `exp(gap)` or the like, and falls with `gap` if the host condition `falls` holds.
    gap: Expr
    weight: Expr
    falls: Expr
    # The host condition under which no weight goes from f64 to f32 on its way to the sum.
    unrounded: Expr
    tops: tuple[Expr, ...]
    totals: tuple[Expr, ...]
    # Whether the weighted sum's terms are divided by the total.
    normalised: bool
    # The type to which the weighted sum casts its weights, if it does.
    cast: Type | None


@dataclass(frozen=True)
class _Term:
    weight: Expr
    values: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()
    unrounded: Expr = TRUE
    cast: Widen | None = None


def has_weights(*exprs: Expr) -> bool:
    """A quick test that most blocks fail."""
    nodes = list(walk(*exprs))
    return any(map(is_maximum, nodes)) and any(map(_is_exponential, nodes))


def softmax_in(node: Reduce, others: list[Expr], shapes: Shapes) -> tuple[Softmax, Expr, Expr | None] | None:
    """If a sum is one of those: the softmax, with its likes among the `others`; the score; and any value."""
    (key,) = node.indices
    term = _term(node.term, key)
    if term is None or len(term.values) > 1 or len(term.divisors) > 1 or not (found := _gap(term.weight)):
        return None
    gap, falls = found
    score, top = gap.children[0], bare(gap.children[1])
    tops = _alike(Reduce(top.type, "max", (key,), score, node.condition), others, shapes, {})
    marked: dict[Expr, Expr] = dict.fromkeys(tops, Symbol(top.type, "top "))
    summed = (term.weight, *filter(None, [term.cast]))
    models = (Reduce(top.type, "sum", (key,), each, node.condition) for each in summed)
    totals = tuple(each for model in models for each in _alike(model, others, shapes, marked))
    if top not in tops or not set(map(bare, term.divisors)) <= set(totals):
        return None
    cast = term.cast.value.type if term.cast else None
    softmax = Softmax(gap, term.weight, falls, term.unrounded, tops, totals, bool(term.divisors), cast)
    return softmax, score, next(iter(term.values), None)


def is_maximum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.kind == "max" and node.type.always("float")


def masks(score: Expr) -> Iterator[tuple[Expr, bool]]:
    """What holds wherever a score is not -inf."""
    match bare(score):
        case Convert(value=value) | Widen(value=value) if score.type.always("float"):
            yield from masks(value)
        case Apply(operation="select", operands=(test, a, b)):
            for holds, taken, other in ((True, a, b), (False, b, a)):
                if _is_lowest(other):
                    yield from conjuncts(test, holds)
                    yield from masks(taken)


def _is_lowest(value: Expr) -> bool:
    value = bare(value)
    if isinstance(value, Convert | Widen) and value.type.always("float"):
        return _is_lowest(value.value)
    return isinstance(value, Const) and value.value == -inf


def _is_exponential(node: Expr) -> bool:
    return isinstance(node, Apply) and node.operation in ("exp", "exp2")


def _is_one(node: Expr) -> bool:
    return isinstance(node := bare(node), Const) and node.value == 1


def _reciprocal_of(node: Expr) -> Expr | None:
    match bare(node):
        case Apply(operation="div", operands=(one, divisor)) if _is_one(one):
            return divisor
    return None


def _keeps(cast: Convert) -> Expr:
    """The host condition under which it does not turn an f64 into an f32."""

    def verdict(target: Scalar, source: Scalar) -> Scalar:
        return Scalar.I64 if (target, source) == (Scalar.F32, Scalar.F64) else Scalar.I32

    return type_test(derive(verdict, cast.type, cast.value.type), [Scalar.I32])


def _term(node: Expr, key: Index) -> _Term | None:
    """A term as its weight, and what that is multiplied and divided by."""
    node = bare(node)
    if _is_exponential(node):
        return _Term(node) if key in node.free else None
    if isinstance(node, Convert) and node.type.wide == node.type and node.value.type.always("float"):
        inner = _term(node.value, key)
        if inner is None or (inner.values and node.type != node.value.type):
            return None
        return replace(inner, unrounded=all_of([inner.unrounded, _keeps(node)]))
    if isinstance(node, Widen) and isinstance(cast := bare(node.value), Convert) and cast.type.always("float"):
        inner = _term(cast.value, key)
        if inner is None or inner.values or inner.cast:
            return None
        return replace(inner, cast=node, unrounded=all_of([inner.unrounded, _keeps(cast)]))
    if isinstance(node, Apply) and node.operation == "div":
        inner = _term(node.operands[0], key)
        return inner and replace(inner, divisors=(*inner.divisors, node.operands[1]))
    for own, other in (node.children, node.children[::-1]) if is_product(node) else ():
        if (inner := _term(own, key)) and has_weights(inner.weight):
            if divisor := _reciprocal_of(other):
                return replace(inner, divisors=(*inner.divisors, divisor))
            return inner if _is_one(other) else replace(inner, values=(*inner.values, other))
    return None


def is_positive_factor(factor: Expr) -> Expr:
    """The host condition under which weights still fall with the score, if their gap is multiplied or divided by it."""
    if isinstance(known := bare(factor), Const) and _FACTORS[0] <= float(known.value) <= _FACTORS[1]:
        return TRUE
    low, high = (Const(factor.type, each) for each in _FACTORS)
    return all_of([apply("le", low, factor), apply("le", factor, high)])


def _gap(weight: Expr) -> tuple[Expr, Expr] | None:
    """`score - top`, and the host condition under which what it is multiplied or divided by is positive."""
    node, falls = bare(weight.children[0]), TRUE
    while not (isinstance(node, Apply) and node.operation == "sub"):
        divides = isinstance(node, Apply) and node.operation == "div"
        if not (divides or is_product(node)):
            return None
        inner, factor = node.children if divides or node.children[1].on_host else node.children[::-1]
        if not factor.on_host:
            return None
        falls = all_of([falls, is_positive_factor(factor)])
        node = bare(inner)
    return (node, falls) if is_maximum(bare(node.operands[1])) else None


def _alike(model: Reduce, nodes: list[Expr], shapes: Shapes, values: dict[Expr, Expr]) -> tuple[Expr, ...]:
    """The nodes that differ from the model only in their names and their own indices."""

    def outline(node: Expr) -> object:
        return pattern(shapes.resolve(unproved(substitute(node, values))))

    wanted = outline(model)
    return tuple(node for node in nodes if getattr(node, "kind", "") == model.kind and outline(node) == wanted)
