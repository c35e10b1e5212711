"""Turns tests of an index into the bounds of its loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opkiln.ir.build import ONE, ZERO, add, apply, mul, sub
from opkiln.ir.expressions import Apply, Expr, Index
from opkiln.ir.polynomials import Polynomials, collected, linear
from opkiln.ir.types import INT
from opkiln.passes.gradients.facts import Facts


class Bounds(NamedTuple):
    """An index is at least each of `lows` and at most each of `highs`. The `others` are tests that do not hold it."""

    lows: tuple[Expr, ...] = ()
    highs: tuple[Expr, ...] = ()
    others: tuple[Expr, ...] = ()


def bounds(test: Expr, index: Index, facts: Facts, around: Sequence[Index]) -> Bounds | None:
    """What a comparison says of an index, exactly. The indices `around` are known to have values."""

    def sign(value: Expr) -> int:
        return facts.positive(value, around) - facts.positive(collected(apply("neg", value)), around)

    def solved(margin: Expr) -> Bounds | None:
        """For `margin >= 0`."""
        polynomials = Polynomials()
        numbers = dict.fromkeys(number for term in polynomials.of(margin) for number in term)
        atoms = [polynomials.atoms[number] for number in numbers if index in polynomials.atoms[number].free]
        if not atoms:
            return Bounds(others=(apply("le", ZERO, collected(margin)),))
        atom = next((each for each in atoms if each is not index), index)
        if (parts := linear(margin, atom)) is None or not (rises := sign(parts[0])):
            return None
        factor, rest = parts
        if isinstance(atom, Apply) and atom.operation == ("min" if rises > 0 else "max"):
            p, q = (solved(add(mul(factor, each), rest)) for each in atom.operands)
            return None if p is None or q is None else Bounds(p.lows + q.lows, p.highs + q.highs, p.others + q.others)
        if index in rest.free:
            return None
        quotient = apply("floordiv", rest, factor if rises > 0 else collected(apply("neg", factor)))
        end = collected(apply("neg", quotient) if rises > 0 else quotient)
        match atom:
            case Index() if atom is index:
                return Bounds(lows=(end,)) if rises > 0 else Bounds(highs=(end,))
            case Apply(operation="floordiv", operands=(a, by)) if by.on_host and sign(by) > 0:
                return solved(sub(a, mul(end, by)) if rises > 0 else sub(sub(mul(add(end, ONE), by), ONE), a))
        return None

    match test:
        case Apply(operation="le" | "lt" as kind, operands=(a, b)) if a.type == INT:
            return solved(sub(b, a) if kind == "le" else sub(sub(b, a), ONE))
        case Apply(operation="not", operands=(Apply(operation="le" | "lt" as kind, operands=(a, b)),)):
            return bounds(apply("lt" if kind == "le" else "le", b, a), index, facts, around)
    return None
