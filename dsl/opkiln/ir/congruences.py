"""What is known of remainders: `require D % 2 == 0`, `D == 2 * R`, and what follows for sums and products."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from opkiln.ir.expressions import Apply, Const, Expr
from opkiln.ir.polynomials import Polynomial, Polynomials, Term, combine

# How many quotients of quotients are followed.
_DEPTH = 2


@dataclass(frozen=True)
class Congruences:
    # Each value is a multiple of its modulus.
    multiples: tuple[tuple[Expr, Expr], ...] = ()
    definitions: dict[Expr, Expr] = field(default_factory=dict)

    def remainder(self, value: Polynomial, divisor: Polynomial, polynomials: Polynomials) -> int | None:
        """`value % divisor` for a positive divisor, if that is a constant."""
        for multiple, modulus in self.multiples:
            if polynomials.of(modulus) == divisor and any(
                not combine(value, polynomials.of(multiple), sign) for sign in (1, -1)
            ):
                return 0
        if any(divisor):
            return 0 if all(self._divides(divisor, {term: n}, polynomials) for term, n in value.items()) else None
        step, rest = self.of(value, polynomials)
        return None if step % divisor[()] else rest % divisor[()]

    def _divides(self, divisor: Polynomial, product: Polynomial, polynomials: Polynomials) -> bool:
        ((term, factor),) = product.items()
        if quotient(term, factor, divisor) is not None:
            return True
        known = (polynomials.of(each) for each, modulus in self.multiples if polynomials.of(modulus) == divisor)
        return any(quotient(term, factor, each) is not None for each in known)

    def of(self, value: Polynomial, polynomials: Polynomials, depth: int = _DEPTH) -> tuple[int, int]:
        """(step, rest), such that the value is `rest` plus a multiple of `step`."""
        step = rest = 0
        for term, factor in value.items():
            own_step, own_rest = 0, factor
            for number in term:
                other_step, other_rest = self._of_atom(number, polynomials, depth)
                own_step = math.gcd(own_step * other_step, own_step * other_rest, own_rest * other_step)
                own_rest *= other_rest
            step, rest = math.gcd(step, own_step), rest + own_rest
        return step, rest

    def _of_atom(self, number: int, polynomials: Polynomials, depth: int) -> tuple[int, int]:
        atom, found = polynomials.atoms[number], [(1, 0)]
        for multiple, modulus in self.multiples:
            rest = combine({(number,): 1}, polynomials.of(multiple), -1)
            if isinstance(modulus, Const) and modulus.value and not any(rest):
                found.append((abs(int(modulus.value)), rest.get((), 0)))
        match polynomials.atom_of(self.definitions.get(atom, atom)):
            case Apply(operation="floordiv", operands=(dividend, Const(value=int(by)))) if by > 0 and depth:
                step, whole = self.of(polynomials.of(dividend), polynomials, depth - 1)
                found += [(step // by, whole // by)] if step and step % by == 0 else []
        whole_steps = math.lcm(*(step for step, whole in found if whole % step == 0))
        return max([*found, (whole_steps, 0)])


def quotient(term: Term, factor: int, divisor: Polynomial) -> Polynomial | None:
    """`factor * term / divisor`, if the divisor is a part of that product."""
    if len(divisor) != 1:
        return None
    ((atoms, by),) = divisor.items()
    if factor % by or Counter(atoms) - Counter(term):
        return None
    return {tuple(sorted((Counter(term) - Counter(atoms)).elements())): factor // by}
