"""Proves ranges and divisibility of `int` expressions, for the front end and the passes.

It is incomplete, and sound while no `int` overflows 64 bits. What it cannot prove is tested when a call is planned or
run. To teach it more, add a case to `learn` (a condition), `_Search._bounds` (a range), `Polynomials` (an identity)
or `Congruences` (a remainder).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain

from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply, substitute
from opkiln.ir.conditions import bare, conjuncts
from opkiln.ir.congruences import Congruences, quotient
from opkiln.ir.expressions import FALSE, TRUE, Apply, Attribute, Const, Expr, Index, integer, walk
from opkiln.ir.polynomials import Polynomial, Polynomials, Term, combine, multiply
from opkiln.ir.types import INT, TRUTH

_SEARCH_STEPS = 80
_SEARCH_DEPTH = 8
_CASE_SPLITS = 3
_DIVISIONS = ("floordiv", "mod", "shr", "bit_xor", "bit_or")


@dataclass
class Prover:
    # For the view of a shape that a called op has, the shape itself.
    shapes: dict[Expr, Expr] = field(default_factory=dict)
    # The count of each enclosing `repeat`, by its counter.
    counters: dict[Expr, Expr] = field(default_factory=dict)
    _polynomials: Polynomials = field(default_factory=Polynomials)
    # The least value of an atom, or of every element of a vector.
    _floors: dict[Expr, int] = field(default_factory=dict)
    # For each term, expressions that have it and are not negative, the latest first.
    _known: dict[Term, tuple[Expr, ...]] = field(default_factory=dict)
    # Conditions whose value is known.
    _decided: set[tuple[Expr, bool]] = field(default_factory=set)
    _congruences: Congruences = field(default_factory=Congruences)

    def assuming(self, conditions: Iterable[Expr]) -> Prover:
        prover = Prover(**{name: copy(value) for name, value in vars(self).items()})
        for condition in conditions:
            prover.learn(condition)
        return prover

    def learn(self, condition: Expr) -> None:
        for each, holds in conjuncts(condition):
            self._decided.add((each, holds))
            match each:
                case Apply(operation="le" | "lt" as operation, operands=(a, b)) if a.type == INT:
                    low, high = (a, b) if holds else (b, a)
                    self._learn_order(low, high, strict=(operation == "lt") == holds)
                case Apply(operation="eq" | "ne" as operation, operands=(a, b)) if a.type == INT:
                    for one, other in ((a, b), (b, a)):
                        self._learn_remainder(one, other, equal=(operation == "eq") == holds)
                    if (operation == "eq") == holds:
                        self._learn_equal(a, b)
                    elif order := next((pair for pair in ((a, b), (b, a)) if self.at_most(*pair)), None):
                        self._learn_order(*order, strict=True)
                case Apply(operation="every", operands=(Apply(operation="le", operands=(low, vector)),)) if holds:
                    if isinstance(low, Apply) and low.operation == "splat" and isinstance(low.operands[0], Const):
                        self.learn_floor(vector, int(low.operands[0].value))

    def learn_floor(self, expr: Expr, floor: int = 0) -> None:
        """An atom, or every element of a vector, is at least `floor`."""
        self._floors[bare(expr)] = max(floor, self._floors.get(bare(expr), floor))

    def learn_definition(self, symbol: Expr, value: Expr) -> None:
        if value.type == INT and self.natural(value):
            self.learn_floor(symbol)
        if value.vector:
            self.learn_rank(symbol, build.rank(value))
        elif value.type == INT:
            self._learn_natural(build.sub(symbol, value), build.sub(value, symbol))
            self._learn_remainder(symbol, value, equal=True)
        if value.type == INT and not (isinstance(value, Apply) and value.operation == "element"):
            definitions = self._congruences.definitions | {symbol: value}
            self._congruences = replace(self._congruences, definitions=definitions)

    def learn_rank(self, symbol: Expr, length: Expr) -> None:
        """The length of a new vector, which nothing that is known mentions yet."""
        if not isinstance(build.rank(symbol), Const):
            self._polynomials = self._polynomials.given(build.rank(symbol), length)

    def _learn_remainder(self, a: Expr, b: Expr, equal: bool) -> None:
        polynomials, found = self._polynomials, list[tuple[Expr, Expr]]()
        match polynomials.atom_of(a), bare(b):
            case Apply(operation="mod", operands=(value, by)), Const(value=int(rest)):
                if equal:
                    found.append((build.sub(value, b), by))
                elif by is integer(2) and rest in (0, 1):
                    found.append((build.sub(value, integer(1 - rest)), by))
            case Expr(), _ if equal and any(sum_ := polynomials.of(b)):
                if (step := math.gcd(*(factor for term, factor in sum_.items() if term))) > 1:
                    found.append((build.sub(a, integer(sum_.get((), 0) % step)), integer(step)))
                factors = next(iter(sum_)) if len(sum_) == 1 else ()
                found += [(a, polynomials.atoms[number]) for number in factors if len(factors) > 1]
        if found:
            self._congruences = replace(self._congruences, multiples=(*self._congruences.multiples, *found))

    def _learn_order(self, low: Expr, high: Expr, strict: bool) -> None:
        if isinstance(low, Const):
            self.learn_floor(high, int(low.value) + strict)
        self._learn_natural(build.sub(build.sub(high, low), integer(int(strict))))

    def _learn_natural(self, *exprs: Expr) -> None:
        for expr in exprs:
            for term in filter(None, self._polynomials.of(expr)):
                self._known[term] = (expr, *self._known.get(term, ()))

    def _learn_equal(self, a: Expr, b: Expr) -> None:
        polynomials = self._polynomials
        for one, other in ((a, b), (b, a)):
            number = polynomials.number(one) if isinstance(one, Apply) and one.operation == "rank" else -1
            if polynomials.of(one) == {(number,): 1} and not any(number in term for term in polynomials.of(other)):
                self._polynomials = polynomials.given(one, other)
                changed = (each for term, known in self._known.items() if number in term for each in reversed(known))
                self._learn_natural(*dict.fromkeys(changed))
                return
        self._learn_order(a, b, strict=False)
        self._learn_order(b, a, strict=False)

    def constant(self, expr: Expr) -> int | None:
        found = self._polynomials.of(expr)
        return None if any(found) else found.get((), 0)

    def simplified(self, expr: Expr) -> Expr:
        """`expr` with its terms collected, if some of its variables cancel."""
        total = self._polynomials.spelled(self._polynomials.of(expr)) or expr
        return total if isinstance(total, Const) or total.free < expr.free else expr

    def slope(self, expr: Expr, index: Expr) -> Expr:
        """How far a value moves with one step of an index."""
        return self.simplified(build.sub(substitute(expr, {index: build.add(index, ONE)}), expr))

    def congruence(self, expr: Expr) -> tuple[int, int]:
        """(step, rest), such that the value is `rest` plus a multiple of `step`."""
        return self._congruences.of(self._polynomials.of(expr), self._polynomials)

    def divided(self, a: Expr, b: Expr) -> tuple[Expr, Expr] | None:
        """`a // b` and `a % b` without a division, if `a` is a multiple of `b` and a rest that stays below it."""
        of, whole = self._polynomials.of, dict[Term, int]()
        for term, factor in of(a).items():
            if not term and isinstance(b, Const) and b.value:
                whole = combine(whole, {(): factor // int(b.value)})
            else:
                whole = combine(whole, quotient(term, factor, of(b)) or {})
        times, rest = map(self._polynomials.spelled, (whole, combine(of(a), multiply(whole, of(b)), -1)))
        return (times, rest) if times and rest and self.natural(rest) and self.below(rest, b) else None

    def definition(self, expr: Expr) -> Expr:
        """What a `dim` stands for."""
        return self._congruences.definitions.get(expr, expr)

    def at_most(self, a: Expr, b: Expr) -> bool:
        goal = combine(self._polynomials.of(b), self._polynomials.of(a), -1)
        if not any(goal):
            return goal.get((), 0) >= 0
        first = _Search(self, a.free | b.free)
        if first.prove(goal, _SEARCH_DEPTH):
            return True
        if not (first.met_division or self._congruences.multiples):
            return False
        return _Search(self, a.free | b.free, divides=True).prove(goal, _SEARCH_DEPTH + 4)

    def below(self, a: Expr, b: Expr) -> bool:
        return self.at_most(build.add(a, ONE), b)

    def equal(self, a: Expr, b: Expr) -> bool:
        return (
            a is b
            or self._polynomials.normal(a) == self._polynomials.normal(b)
            or (self.at_most(a, b) and self.at_most(b, a))
        )

    def differ(self, a: Expr, b: Expr) -> bool:
        """Whether two values are never equal, as `t` and `t - 1` or `t % 2` and `1 - t % 2` are."""
        return self._incongruent(a, b, 0, _CASE_SPLITS) or self.below(a, b) or self.below(b, a)

    def _incongruent(self, a: Expr, b: Expr, modulus: int, splits: int) -> bool:
        """Whether `a - b` is never a multiple of `modulus`."""
        gap = combine(self._polynomials.normal(a), self._polynomials.normal(b), -1)
        constant, step = gap.pop((), 0), math.gcd(modulus, *gap.values())
        if constant % step if step else constant:
            return True
        match bare(a), bare(b):
            case Apply(operation="mod", operands=(p, Const(value=int(m)))), Apply(operation="mod", operands=(q, by)):
                if m and by is integer(m) and self._incongruent(p, q, math.gcd(m, modulus), 0):
                    return True
        tests = (node.operands[0] for node in walk(a, b) if isinstance(node, Apply) and node.operation == "select")
        if not splits or (test := next(tests, None)) is None or test.vector:
            return False
        cases = ({test: TRUE}, {test: FALSE})
        return all(self._incongruent(substitute(a, case), substitute(b, case), modulus, splits - 1) for case in cases)

    def holds(self, condition: Expr) -> bool:
        return all(holds and self._holds(each) for each, holds in conjuncts(condition))

    def _holds(self, condition: Expr) -> bool:
        match condition:
            case Apply(operation="le" | "lt" | "eq" as operation, operands=(a, b)) if a.type == INT:
                return {"le": self.at_most, "lt": self.below, "eq": self.equal}[operation](a, b)
        return condition is TRUE

    def unproved(self, *conditions: Expr) -> Expr:
        return build.all_of(condition for condition in conditions if not self.holds(condition))

    def span(self, expr: Expr) -> tuple[Expr, Expr] | None:
        """The least and the greatest value over all indices, if `expr` is linear in each with a known sign."""
        ends = [expr, expr]
        # Inner indices go first, since their extents may depend on outer ones.
        for index in sorted(expr.free, key=lambda each: -getattr(each, "serial", 0)):
            if expr.loads or not isinstance(index, Index) or index.vector:
                return None
            for upper, end in enumerate(ends):
                slope = self.slope(end, index)
                if index in slope.free or not ((rising := self.at_most(ZERO, slope)) or self.at_most(slope, ZERO)):
                    return None
                ends[upper] = _at_ends(end, index)[rising == upper]
        return None if expr.loads else (ends[0], ends[1])

    def natural(self, expr: Expr) -> bool:
        """Whether a scalar, or every element of a vector, is at least 0."""
        expr = bare(expr)
        if not expr.vector:
            return self.at_most(ZERO, expr)
        if self._floors.get(expr, -1) < 0 and self._made_of_naturals(expr):
            self.learn_floor(expr)
        return self._floors.get(expr, -1) >= 0

    def _made_of_naturals(self, expr: Expr) -> bool:
        match expr:
            case Apply(operation="pack" | "concat" | "add" | "mul" | "min" | "broadcast" | "floordiv", operands=parts):
                return all(map(self.natural, dict.fromkeys(parts)))
            case Apply(operation="take" | "slice" | "splat", operands=(inner, *_)):
                return self.natural(inner)
            case Apply(operation="select", operands=(_, a, b)):
                return self.natural(a) and self.natural(b)
            case Apply(operation="max", operands=parts):
                return any(map(self.natural, parts))
        return isinstance(expr, Index | Attribute) or self.is_permutation(expr)

    def is_permutation(self, vector: Expr) -> bool:
        vector = bare(vector)
        inverse = isinstance(vector, Apply) and vector.operation == "inverse"
        return inverse or (Apply(TRUTH, "is_permutation", (vector,)), True) in self._decided

    def inside(self, position: Expr, shape: Expr) -> Expr:
        """What is left to test of `0 <= position < shape`, for vectors of one length."""
        parts, sizes = build.items(position), build.items(shape)
        if build.extents(position) is self.shapes.get(shape, shape):
            return TRUE
        if len(parts) != len(sizes) or not all(map(self._as_long, parts, sizes)):
            return apply("inside", position, shape)
        return build.all_of(
            apply("inside", part, size)
            if part.vector
            else self.unproved(apply("le", ZERO, part), apply("lt", part, size))
            for part, size in zip(parts, sizes, strict=True)
            if self._extent(part) is not size
        )

    def _extent(self, position: Expr) -> Expr | None:
        """The box that an index runs over, even with its axes in another order."""
        match bare(position):
            case Apply(operation="take", operands=(Index(extent=extent), order)) if self.is_permutation(order):
                return apply("take", extent, order)
            case Index(extent=extent):
                return extent
        return None

    def same_shape(self, a: Expr, b: Expr) -> bool:
        left, right = (build.items(self.shapes.get(shape, shape)) for shape in (a, b))
        return len(left) == len(right) and all(
            p is q or (not p.vector and not q.vector and self.equal(p, q)) for p, q in zip(left, right, strict=True)
        )

    def _as_long(self, a: Expr, b: Expr) -> bool:
        return a.vector == b.vector and (not a.vector or self.equal(build.rank(a), build.rank(b)))


def largest(extent: Expr) -> Expr | None:
    """The host value that an extent reaches at most, if it follows from one index in a monotone way."""
    if extent.on_host:
        return extent
    if extent.loads or extent.type != INT or len(extent.free) != 1:
        return None
    (index,) = extent.free
    if not isinstance(index, Index) or index.vector or not _monotone(extent, index):
        return None
    ends = _at_ends(extent, index)
    if set(ends) == {ONE, index.extent}:
        return index.extent
    return build.select(apply("lt", ZERO, index.extent), apply("max", *ends), ZERO)


def _at_ends(expr: Expr, index: Index) -> list[Expr]:
    return [substitute(expr, {index: end}) for end in (ZERO, build.sub(index.extent, ONE))]


@lru_cache(maxsize=1024)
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
        case Apply(operation="neg", operands=(a,)):
            return _monotone(a, index)
        case other:
            return other is index


class _Search:
    """Proves a polynomial at least 0, by putting bounds in the place of its terms until only signs matter.

    One that `divides` reasons about quotients and remainders exactly. That takes more steps, so it comes second.
    """

    def __init__(self, prover: Prover, variables: frozenset[Expr], divides: bool = False) -> None:
        self.divides, self.met_division = divides, False
        self.prover, self.polynomials, self.steps_left = prover, prover._polynomials, _SEARCH_STEPS
        # An index only has values where its extent is positive.
        indices = sorted((each for each in variables if isinstance(each, Index)), key=lambda each: -each.serial)
        self.extents = [combine(self.polynomials.of(each.extent), {(): -1}) for each in indices if not each.vector]
        self.least: dict[Term, int | None] = {}
        # The goals that have failed or are being proved, with the depth that each had.
        self.tried: dict[frozenset[tuple[Term, int]], int] = {}

    def prove(self, goal: Polynomial, depth: int) -> bool:
        # Remainders go first: what is left once they are gone may be a multiple of something.
        dividing = sorted((term for term in goal if any(map(self._divides, term))), key=self._has_no_remainder)
        self.met_division |= bool(dividing)
        if self.divides:
            # A value that is even, and above -2, is not negative.
            step, rest = self.prover._congruences.of(goal, self.polynomials)
            goal = combine(goal, {(): step - 1 - rest % step}) if step > 1 else goal
        least = {term: self._least(term) if factor > 0 or not term else None for term, factor in goal.items()}
        unbounded = [term for term, value in least.items() if value is None]
        if not unbounded and sum(goal[term] * (value or 0) for term, value in least.items()) >= 0:
            return True
        key = frozenset(goal.items())
        self.steps_left -= 1
        if depth <= self.tried.get(key, 0) or self.steps_left <= 0:
            return False
        self.tried[key] = depth
        for term in dict.fromkeys((*dividing[: self.divides], *(unbounded[:1] or filter(None, goal)))):
            for cases in self._weakenings(goal, term, depth):
                if all(self.prove(case, depth - 1) for case in cases):
                    self.tried.clear()
                    return True
        return False

    def _divides(self, number: int) -> bool:
        atom = self.polynomials.atoms[number]
        meaning = self.prover.definition(atom)
        parts = (atom,) if meaning is atom else walk(meaning)
        return any(isinstance(part, Apply) and part.operation in _DIVISIONS for part in parts)

    def _has_no_remainder(self, term: Term) -> bool:
        return all(getattr(self.polynomials.atoms[number], "operation", None) != "mod" for number in term)

    def _least(self, term: Term) -> int | None:
        if term not in self.least:
            floors = [self._floor(self.polynomials.atoms[number]) for number in term]
            known = [floor for floor in floors if floor is not None and (floor >= 0 or len(term) == 1)]
            self.least[term] = math.prod(known) if len(known) == len(term) else None
        return self.least[term]

    def _floor(self, atom: Expr) -> int | None:
        operation = atom.operation if isinstance(atom, Apply) else None
        natural = operation == "rank" or isinstance(atom, Index) or atom in self.prover.counters
        natural = natural or (operation in ("element", "size") and self.prover.natural(atom.children[0]))
        return self.prover._floors.get(atom, 0 if natural else None)

    def _weakenings(self, goal: Polynomial, term: Term, depth: int) -> Iterator[list[Polynomial]]:
        """Sets of goals without `term`, each of which implies `goal`."""
        factor = goal[term]
        rest = combine(goal, {term: factor}, -1)
        for place, number in enumerate(term):
            others, atom = term[:place] + term[place + 1 :], self.polynomials.atoms[number]
            if self.divides:
                yield from ([each] for each in self._exactly(rest, others, factor, atom, depth))
            if (least := self._least(others)) is not None and least >= 0:
                for bounds in self._bounds(atom, factor < 0, depth):
                    yield [combine(rest, multiply({others: factor}, self.polynomials.of(each))) for each in bounds]
        for fact in chain(map(self.polynomials.of, self.prover._known.get(term, ())), self.extents):
            if fact.get(term, 0) * factor > 0 and factor % fact[term] == 0:
                yield [combine(goal, fact, -factor // fact[term])]
            elif fact.get(term, 0) * factor > 0 and self.divides:
                times = abs(fact[term])
                yield [combine(combine({(): times - 1}, goal, times), fact, -abs(factor))]

    def _exactly(self, rest: Polynomial, others: Term, factor: int, atom: Expr, depth: int) -> Iterator[Polynomial]:
        """Goals that imply `rest + factor * others * atom >= 0`, if the atom comes from a division."""
        of, congruences = self.polynomials.of, self.prover._congruences

        def with_atom(value: Expr) -> Polynomial:
            return combine(rest, multiply({others: factor}, of(value)))

        is_natural = (least := self._least(others)) is not None and least >= 0
        match atom:
            case _ if atom in congruences.definitions:
                yield with_atom(congruences.definitions[atom])
            case Apply(operation="floordiv", operands=(a, b)) if self.prove(combine(of(b), {(): -1}), depth - 1):
                # b * (a // b) is a - a % b. An integer is at least 0 if b times it is above -b.
                times = quotient(others, factor, of(b))
                scaled = rest if times else combine(multiply(rest, of(b)), combine(of(b), {(): -1}))
                times = times or {others: factor}
                remainder = congruences.remainder(of(a), of(b), self.polynomials)
                ((part, sign),) = times.items()
                if remainder is not None:
                    yield combine(scaled, multiply(times, combine(of(a), {(): -remainder})))
                elif (least := self._least(part)) is not None and least >= 0:
                    yield combine(scaled, multiply(times, of(a if sign < 0 else build.add(build.sub(a, b), ONE))))
            case Apply(operation="mod", operands=(a, b)) if self.prove(combine(of(b), {(): -1}), depth - 1):
                if (remainder := congruences.remainder(of(a), of(b), self.polynomials)) is not None:
                    yield with_atom(integer(remainder))
                elif any(term in rest for term in of(a) if term):
                    yield with_atom(build.sub(a, build.mul(b, apply("floordiv", a, b))))
            case Apply(operation="bit_xor" | "bit_or", operands=(a, Const(value=int(bits)))) if 0 < bits < 1 << 61:
                # It stays within an aligned run of so many.
                run = 1 << bits.bit_length()
                first = build.mul(apply("floordiv", a, integer(run)), integer(run))
                if is_natural:
                    yield with_atom(build.add(first, integer(run - 1)) if factor < 0 else first)

    def _bounds(self, atom: Expr, upper: bool, depth: int) -> Iterator[tuple[Expr, ...]]:
        """Sets of expressions, of each of which at least one bounds the atom."""

        def at_least(expr: Expr, floor: int) -> bool:
            return self.prove(combine(self.polynomials.of(expr), {(): -floor}), depth - 1)

        extent = atom.extent if isinstance(atom, Index) else self.prover.counters.get(atom)
        match atom:
            case _ if extent is not None and upper:
                clipped = isinstance(extent, Apply) and extent.operation == "max" and extent.operands[1] is ZERO
                yield (build.sub(extent.children[0] if clipped else extent, ONE),)
            case Apply(operation="min" | "max" as operation, operands=(a, b)):
                yield from [(a, b)] if (operation == "max") == upper else [(a,), (b,)]
            case Apply(operation="select", operands=(test, a, b)):
                arms, decided = ((a, True), (b, False)), self.prover._decided
                yield next(((arm,) for arm, holds in arms if set(conjuncts(test, holds)) <= decided), (a, b))
            case Apply(operation="abs", operands=(a,)):
                yield (a, apply("neg", a)) if upper else (ZERO,)
            case Apply(operation="mod", operands=(_, b)) if at_least(b, int(upper)):
                yield (build.sub(b, ONE) if upper else ZERO,)
            case Apply(operation="floordiv", operands=(a, b)) if at_least(b, 0) and at_least(a, 0):
                yield (a if upper else ZERO,)
            case Apply(operation="ravel", operands=(Index(extent=own), shape)) if own is shape:
                for group in dict.fromkeys((shape, self.prover.definition(shape))):
                    yield (build.sub(apply("size", group), ONE) if upper else ZERO,)
            case Apply(operation="element", operands=(order, _)) if upper and self.prover.is_permutation(order):
                yield build.sub(build.rank(order), ONE), ZERO
        if extent is not None and not upper:
            yield (ZERO,)
