"""Finds the values that are only there to keep others in range, as the maximum is that a softmax subtracts.

Shifting one changes no result. Its gradient is a sum that cancels, which would cost passes and leave only rounding.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from math import isfinite, log
from typing import NamedTuple

from opkiln.ir.build import trip_count
from opkiln.ir.expressions import TRUE, Apply, Checked, Const, Convert, Expr, Named, Rare, Reduce, Widen, walk
from opkiln.passes.gradients.activity import smooth_operands

# A sum of products of powers of values that the shift does not change.
_Rate = dict[frozenset[tuple[Expr, int]], Fraction]
_ONE: _Rate = {frozenset(): Fraction(1)}
_LN_2 = Fraction(log(2))
# Each answer of so many `rarely`s is tried on its own.
_MOST_CASES = 3


class _Motion(NamedTuple):
    """Under a shift by `d`, a value gains `rate * d` or, if it `scales`, a factor of `exp(rate * d)`."""

    rate: _Rate
    scales: bool = False


_STILL = _Motion({})


def is_only_a_shift(value: Expr, roots: Sequence[Expr]) -> bool:
    tests = [node for node in walk(*roots) if isinstance(node, Rare)][:_MOST_CASES]
    cases = itertools.product((False, True), repeat=len(tests))
    return all(_Shift(value, dict(zip(tests, case, strict=True))).spares(roots) for case in cases)


class _Shift:
    def __init__(self, value: Expr, answers: Mapping[Expr, bool]) -> None:
        self._value, self._answers = value, answers
        # None stands for a change of any other kind.
        self._motions: dict[Expr, _Motion | None] = {}

    def spares(self, roots: Sequence[Expr]) -> bool:
        for node in walk(*roots):
            motion = _Motion(_ONE) if node is self._value else self._motion(node)
            self._motions[node] = _STILL if motion and not motion.rate else motion
        return all(self._motions[root] is _STILL for root in roots)

    def _taken(self, node: Expr) -> Expr | None:
        """The one operand that a node stands for."""
        match node:
            case Checked(value=inner):
                return inner
            case Named(value=inner) | Widen(value=inner, quantization=()) | Convert(value=inner, quantization=()):
                return inner if node.type.always("float") else None
            case Apply(operation="select", operands=(test, a, b)) if test in self._answers:
                return a if self._answers[test] else b
        return None

    def _motion(self, node: Expr) -> _Motion | None:
        if (inner := self._taken(node)) is not None:
            return self._motions[inner]
        moving = [self._motions[each] for each in smooth_operands(node)]
        if all(each is _STILL for each in moving):
            return _STILL
        if isinstance(node, Reduce):
            return moving[0] and self._reduced(node, moving[0])
        if not isinstance(node, Apply) or len(motions := [each for each in moving if each]) < len(moving):
            return None
        a, b = motions[0], motions[-1]
        adds, scales = (all(each is _STILL or each.scales == kind for each in motions) for kind in (False, True))
        match node.operation:
            case "select" | "min" | "max" if motions[-2] == b:
                return b
            case "neg":
                return a if scales else _Motion(_sum({}, a.rate, -1))
            case "add" | "sub" if adds:
                return _Motion(_sum(a.rate, b.rate, 1 if node.operation == "add" else -1))
            case "add" | "sub" if a == b:
                return a
            case "mul" | "div" if scales:
                return _Motion(_sum(a.rate, b.rate, 1 if node.operation == "mul" else -1), True)
            case "mul" | "div" if b is _STILL:
                return _Motion(_product(a.rate, self._rate(node.operands[1], 1 if node.operation == "mul" else -1)))
            case "mul" if a is _STILL:
                return _Motion(_product(b.rate, self._rate(node.operands[0], 1)))
            case "exp" if adds:
                return _Motion(a.rate, True)
            case "exp2" if adds:
                return _Motion(_product(a.rate, {frozenset(): _LN_2}), True)
            case "log" if scales:
                return _Motion(a.rate)
            case "log2" if scales:
                return _Motion(_product(a.rate, {frozenset(): 1 / _LN_2}))
        return None

    def _reduced(self, node: Reduce, term: _Motion) -> _Motion | None:
        factors = [atom for product in term.rate for atom, _ in product]
        if any(not each.free.isdisjoint(node.indices) for each in (self._value, *factors)) or node.kind == "prod":
            return None
        if term.scales or node.kind != "sum":
            return term
        if node.condition is not TRUE or any(index.extent.free.intersection(node.indices) for index in node.indices):
            return None
        return _Motion(reduce(_product, (self._rate(trip_count(index), 1) for index in node.indices), term.rate))

    def _rate(self, node: Expr, power: int) -> _Rate:
        """A value that the shift does not change, or its reciprocal."""
        if (inner := self._taken(node)) is not None:
            return self._rate(inner, power)
        match node:
            case Const(value=int(number) | float(number)) if number and isfinite(number):
                return {frozenset(): Fraction(number) ** power}
            case Named(value=inner):
                return self._rate(inner, power)
            case Apply(operation="mul", operands=(a, b)) if node.type.always("float") or node.on_host:
                return _product(self._rate(a, power), self._rate(b, power))
            case Apply(operation="div", operands=(a, b)):
                return _product(self._rate(a, power), self._rate(b, -power))
        return {frozenset({(node, power)}): Fraction(1)}


def _sum(a: _Rate, b: _Rate, sign: int) -> _Rate:
    totals = {product: a.get(product, 0) + sign * b.get(product, 0) for product in a | b}
    return {product: Fraction(factor) for product, factor in totals.items() if factor}


def _product(a: _Rate, b: _Rate) -> _Rate:
    total: _Rate = {}
    for (left, p), (right, q) in itertools.product(a.items(), b.items()):
        powers = {atom: dict(left).get(atom, 0) + dict(right).get(atom, 0) for atom, _ in left | right}
        total = _sum(total, {frozenset(pair for pair in powers.items() if pair[1]): p * q}, 1)
    return total
