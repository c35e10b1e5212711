"""`int` expressions as sums of products, the form in which the prover works."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce

from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Const, Expr, integer

# A product of atoms, each of which is known by its number. The constant's term is ().
Term = tuple[int, ...]
Polynomial = dict[Term, int]

# An expression that would be larger stays an atom.
_MOST_TERMS = 64
_MOST_FACTORS = 4
_MOST_PRODUCTS = 256


def combine(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for term, coefficient in b.items():
        if value := total.get(term, 0) + factor * coefficient:
            total[term] = value
        else:
            total.pop(term, None)
    return total


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for left, factor in a.items():
        product = combine(product, {tuple(sorted(left + right)): value for right, value in b.items()}, factor)
    return product


@dataclass
class Polynomials:
    """Expands expressions over one list of atoms, which are whatever is no sum or product."""

    # What some atoms are known to equal.
    values: dict[Expr, Expr] = field(default_factory=dict)
    atoms: list[Expr] = field(default_factory=list)
    _numbers: dict[Expr, int] = field(default_factory=dict)
    _expanded: dict[Expr, Polynomial] = field(default_factory=dict)
    _normal: dict[Expr, Polynomial] = field(default_factory=dict)

    def given(self, atom: Expr, value: Expr) -> Polynomials:
        return Polynomials(self.values | {atom: value}, self.atoms, self._numbers)

    def number(self, expr: Expr) -> int:
        if expr not in self._numbers:
            self._numbers[expr] = len(self.atoms)
            self.atoms.append(expr)
        return self._numbers[expr]

    def of(self, expr: Expr) -> Polynomial:
        if expr not in self._expanded:
            found = self._expand(bare(expr))
            small = len(found) <= _MOST_TERMS and all(
                len(term) <= _MOST_FACTORS and factor.bit_length() <= 64 for term, factor in found.items()
            )
            self._expanded[expr] = found if small else {(self.number(bare(expr)),): 1}
        return self._expanded[expr]

    def _expand(self, expr: Expr) -> Polynomial:
        match expr:
            case Const(value=int(value)):
                return {(): value} if value else {}
            case Apply(operation="add" | "sub" as operation, operands=(a, b)):
                return combine(self.of(a), self.of(b), 1 if operation == "add" else -1)
            case Apply(operation="mul", operands=(a, b)) if len(self.of(a)) * len(self.of(b)) <= _MOST_PRODUCTS:
                return multiply(self.of(a), self.of(b))
            case Apply(operation="neg", operands=(a,)):
                return combine({}, self.of(a), -1)
            case Apply(operation="shl" | "shr" as operation, operands=(a, Const(value=int(bits)))) if 0 <= bits < 63:
                return self.of(apply("mul" if operation == "shl" else "floordiv", a, integer(1 << bits)))
            case Apply(operation="bit_and", operands=(a, Const(value=int(mask)))) if _is_low_bits(mask):
                return self.of(apply("mod", a, integer(mask + 1)))
            case _ if expr in self.values:
                return self.of(self.values[expr])
            case Apply(operation="rank", operands=(Apply(operation="broadcast", operands=(a, b)),)):
                return self.of(apply("max", build.rank(a), build.rank(b)))
            case Apply(operation="rank", operands=(Apply(operation="slice", operands=(vector, start, stop)),)):
                return self.of(apply("max", build.sub(apply("min", stop, build.rank(vector)), start), ZERO))
        return {(self.number(expr),): 1}

    def atom_of(self, expr: Expr) -> Expr | None:
        """The atom that an expression is, if it is one."""
        match list(self.of(expr).items()):
            case [((number,), 1)]:
                return self.atoms[number]
        return None

    def normal(self, expr: Expr) -> Polynomial:
        """The polynomial with whole numbers taken out of quotients: `(H - 1) // 2 + 1` is `(H + 1) // 2`.

        That suits equalities. Bounds are proved of quotients as they are written, whose dividends have a known sign.
        """
        if expr not in self._normal:
            total: Polynomial = {}
            for term, factor in self.of(expr).items():
                total = combine(total, reduce(multiply, map(self._normal_atom, term), {(): factor}))
            self._normal[expr] = total
        return self._normal[expr]

    def _normal_atom(self, number: int) -> Polynomial:
        match self.atoms[number]:
            case Apply(operation="floordiv", operands=(a, Const(value=int(divisor)) as by)) if divisor > 0:
                whole: Polynomial = {(): self.normal(a).get((), 0) // divisor}
                if rest := self.spelled(combine(self.normal(a), whole, -divisor)):
                    return combine(self.of(apply("floordiv", rest, by)), whole)
        return {(number,): 1}

    def spelled(self, polynomial: Polynomial) -> Expr | None:
        """As an expression, with the constant last, if an `int` can hold each coefficient."""
        total: Expr = ZERO
        for term, factor in sorted(polynomial.items(), key=lambda item: (not item[0], item[1] < 0)):
            if abs(factor) >= 1 << 63:
                return None
            product = reduce(build.mul, [*(self.atoms[number] for number in term), integer(abs(factor))])
            total = apply("add" if factor > 0 else "sub", total, product)
        return total


def _is_low_bits(mask: int) -> bool:
    return 0 < mask < 1 << 62 and not mask & mask + 1


def collected(expr: Expr) -> Expr:
    """The same sum with like terms added up."""
    polynomials = Polynomials()
    return polynomials.spelled(polynomials.normal(expr)) or expr


def linear(expr: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """A host factor and a rest with which `expr` is `factor * atom + rest`. Other atoms may hold this one."""
    polynomials = Polynomials()
    whole, number = polynomials.of(expr), polynomials.number(atom)
    if any(term.count(number) > 1 for term in whole):
        return None
    factor = {tuple(n for n in term if n != number): value for term, value in whole.items() if number in term}
    rest = {term: value for term, value in whole.items() if number not in term}
    slope, offset = polynomials.spelled(factor), polynomials.spelled(rest)
    return (slope, offset) if slope is not None and slope.on_host and offset is not None else None
