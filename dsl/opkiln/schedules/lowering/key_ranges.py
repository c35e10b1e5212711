"""The keys outside which a row's mask rules every term out, so that whole tiles of them can be skipped."""

from __future__ import annotations

from collections.abc import Iterator

from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.conditions import bare, conjuncts
from opkiln.ir.expressions import FALSE, TRUE, Apply, Expr, Index
from opkiln.ir.polynomials import Polynomials
from opkiln.passes.analysis.one_pass import OnePass
from opkiln.passes.analysis.softmax import masks
from opkiln.schedules.lowering.blocks import NO_INT_WRAPS
from opkiln.schedules.lowering.static import is_index

# `a < b` if it is strict, else `a <= b`.
_Order = tuple[Expr, Expr, bool]


def key_range(found: OnePass) -> tuple[Expr, Expr, dict[Expr, tuple[bool, Expr]]]:
    """The start and the stop; and for some tests their value between those, if a host condition holds.

    A score of -inf rules a term out too, but only among terms that are the same for all rows.
    """
    tests = conjuncts(found.condition) if found.filtered else masks(found.score)
    start, stop, settled = found.start, found.stop, {}
    for test, holds in tests:
        for comparison, value, chosen, orders in _orders(test, holds, TRUE):
            certain = chosen
            for order, case in (part for each in orders for part in _simple(each, TRUE, found.key)):
                low, high, is_exact = _narrowed(start, stop, order, found.key)
                applies = apply("and", chosen, case)
                start, stop = build.select(applies, low, start), build.select(applies, high, stop)
                certain = apply("and", certain, apply("or", apply("not", case), is_exact))
            settled[comparison] = value, certain
    return start, stop, settled


def _orders(test: Expr, holds: bool, chosen: Expr) -> Iterator[tuple[Expr, bool, Expr, list[_Order]]]:
    """The comparisons of integers that follow from a test: each with its value, host condition and meaning."""
    if not isinstance(test, Apply):
        return
    if test.operation == ("or" if holds else "and"):
        for switch, other in (test.operands, test.operands[::-1]):
            for each in conjuncts(other, holds) if switch.on_host else ():
                yield from _orders(*each, apply("and", chosen, apply("not", switch) if holds else switch))
    elif test.operation in ("lt", "le") and is_index(test.operands[0]):
        a, b = test.operands if holds else test.operands[::-1]
        strict = (test.operation == "lt") == holds
        match bare(a):
            case Apply(operation="abs", operands=(distance,)):
                both = [(signed, b, strict) for signed in (distance, apply("neg", distance))]
                yield test, holds, apply("and", chosen, NO_INT_WRAPS), both
            case _:
                yield test, holds, chosen, [(a, b, strict)]


def _simple(order: _Order, case: Expr, key: Index) -> Iterator[tuple[_Order, Expr]]:
    """Orders that together mean the same, each under a host condition. A gradient's keys are in such bounds."""
    for side, extreme in enumerate(("max", "min")):
        bound = bare(order[side])  # type: ignore[arg-type]
        if not isinstance(bound, Apply) or key not in bound.free:
            continue
        test = bound.operands[0]
        if bound.operation == extreme:
            cases = [case, case]
        elif bound.operation == "select" and test.on_host:
            cases = [apply("and", case, test), apply("and", case, apply("not", test))]
        else:
            continue
        for arm, when in zip(bound.operands[-2:], cases, strict=True):
            yield from _simple((order[0], arm, order[2]) if side else (arm, order[1], order[2]), when, key)
        return
    yield order, case


def _narrowed(start: Expr, stop: Expr, order: _Order, key: Index) -> tuple[Expr, Expr, Expr]:
    """With the host condition under which the order holds for all keys that are left."""
    a, b, strict = order
    if key not in a.free | b.free:
        return start, build.select(apply("lt" if strict else "le", a, b), stop, ZERO), TRUE
    if bare(a) is key and key not in b.free:
        return start, apply("min", stop, b) if strict else build.add(apply("min", build.sub(stop, ONE), b), ONE), TRUE
    if bare(b) is key and key not in a.free:
        return apply("max", start, build.add(apply("min", a, stop), ONE) if strict else a), stop, TRUE
    # Moving terms across a comparison keeps its meaning only where nothing wraps.
    polynomials = Polynomials()
    margin = dict(polynomials.of(build.sub(b, a)))
    sign = margin.pop((polynomials.number(key),), 0)
    rest = polynomials.spelled(margin)
    if sign not in (1, -1) or rest is None or key in rest.free:
        return start, stop, FALSE
    moved = (key, rest, strict) if sign < 0 else (build.sub(ZERO, rest), key, strict)
    low, high, _ = _narrowed(start, stop, moved, key)
    return build.select(NO_INT_WRAPS, low, start), build.select(NO_INT_WRAPS, high, stop), NO_INT_WRAPS
