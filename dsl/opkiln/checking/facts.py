"""Proves inequalities between `int` expressions, from what the steps so far guarantee.

The prover is sound and incomplete. What it cannot prove is tested when a call is planned or run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce

from opkiln.checking.values import bare, conjuncts
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.expressions import TRUE, Apply, Attribute, Const, Expr, Index, integer
from opkiln.ir.types import INT

# Coefficients by product of atoms, each of which is known by its number. The constant's key is ().
Polynomial = dict[tuple[int, ...], int]

_SEARCH_STEPS = 80
_SEARCH_DEPTH = 8
_MOST_TERMS = 24


def _combine(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    total = dict(a)
    for term, coefficient in b.items():
        total[term] = total.get(term, 0) + factor * coefficient
        if not total[term]:
            del total[term]
    return total


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for left, factor in a.items():
        product = _combine(product, {tuple(sorted(left + right)): value for right, value in b.items()}, factor)
    return product


@dataclass
class Facts:
    # The least value of an atom, or of every element of a vector.
    floors: dict[Expr, int] = field(default_factory=dict)
    # Expressions that are not negative.
    known: list[Expr] = field(default_factory=list)
    # What the ranks of some vectors are equal to.
    ranks: dict[Expr, Expr] = field(default_factory=dict)
    # For the view of a shape that a called op has, the shape itself.
    shapes: dict[Expr, Expr] = field(default_factory=dict)
    permutations: set[Expr] = field(default_factory=set)
    # The count of each enclosing `repeat`, by its counter.
    counters: dict[Expr, Expr] = field(default_factory=dict)
    # Conditions whose value is known.
    decided: set[tuple[Expr, bool]] = field(default_factory=set)
    _atoms: list[Expr] = field(default_factory=list)
    _numbers: dict[Expr, int] = field(default_factory=dict)
    _polynomials: dict[Expr, Polynomial] = field(default_factory=dict)
    _natural: set[Expr] = field(default_factory=set)
    # The state of one search.
    _steps_left: int = 0
    _by_term: dict[tuple[int, ...], list[Polynomial]] | None = None

    def assuming(self, conditions: Iterable[Expr]) -> Facts:
        facts = replace(
            self,
            floors=dict(self.floors),
            known=list(self.known),
            ranks=dict(self.ranks),
            shapes=dict(self.shapes),
            permutations=set(self.permutations),
            counters=dict(self.counters),
            decided=set(self.decided),
            _polynomials=dict(self._polynomials),
            _natural=set(self._natural),
        )
        for condition in conditions:
            facts.learn(condition)
        return facts

    def learn(self, condition: Expr) -> None:
        for each, holds in conjuncts(condition):
            self.decided.add((each, holds))
            match each:
                case Apply(operation="le" | "lt" as operation, operands=(a, b)) if a.type == INT:
                    low, high = (a, b) if holds else (b, a)
                    self._learn_order(low, high, strict=(operation == "lt") == holds)
                case Apply(operation="eq" | "ne" as operation, operands=(a, b)) if a.type == INT:
                    if (operation == "eq") == holds:
                        self._learn_equal(a, b)
                    elif self.at_most(a, b):
                        self._learn_order(a, b, strict=True)
                    elif self.at_most(b, a):
                        self._learn_order(b, a, strict=True)
                case Apply(operation="every", operands=(Apply(operation="le", operands=(low, vector)),)) if holds:
                    if isinstance(low, Apply) and low.operation == "splat" and isinstance(low.operands[0], Const):
                        self.floors[bare(vector)] = int(low.operands[0].value)
                case Apply(operation="is_permutation", operands=(order,)) if holds:
                    self.permutations.add(order)

    def _learn_order(self, low: Expr, high: Expr, strict: bool) -> None:
        if isinstance(low, Const):
            floor = int(low.value) + strict
            self.floors[bare(high)] = max(floor, self.floors.get(bare(high), floor))
        self.known.append(build.sub(build.sub(high, low), integer(int(strict))))

    def _learn_equal(self, a: Expr, b: Expr) -> None:
        for one, other in ((a, b), (b, a)):
            if isinstance(one, Apply) and one.operation == "rank" and self.learn_rank(one.operands[0], other):
                return
        self._learn_order(a, b, strict=False)
        self._learn_order(b, a, strict=False)

    def learn_rank(self, vector: Expr, length: Expr) -> bool:
        atom = build.rank(vector)
        if isinstance(atom, Const) or self.polynomial(atom) != self._atom(atom):
            return False
        if any(self._numbers[atom] in term for term in self.polynomial(length)):
            return False
        self.ranks[atom] = length
        self._polynomials = {}
        return True

    def _atom(self, expr: Expr) -> Polynomial:
        if expr not in self._numbers:
            self._numbers[expr] = len(self._atoms)
            self._atoms.append(expr)
        return {(self._numbers[expr],): 1}

    def polynomial(self, expr: Expr) -> Polynomial:
        expr = bare(expr)
        if expr not in self._polynomials:
            found = self._expand(expr)
            small = len(found) <= _MOST_TERMS and all(len(term) <= 4 for term in found)
            self._polynomials[expr] = found if small else self._atom(expr)
        return self._polynomials[expr]

    def _expand(self, expr: Expr) -> Polynomial:
        match expr:
            case Const(value=int(value)):
                return {(): value} if value else {}
            case Apply(operation="add" | "sub" as operation, operands=(a, b)):
                return _combine(self.polynomial(a), self.polynomial(b), 1 if operation == "add" else -1)
            case Apply(operation="mul", operands=(a, b)):
                return _multiply(self.polynomial(a), self.polynomial(b))
            case Apply(operation="neg", operands=(a,)):
                return _combine({}, self.polynomial(a), -1)
            case _ if expr in self.ranks:
                return self.polynomial(self.ranks[expr])
            case Apply(operation="rank", operands=(Apply(operation="broadcast", operands=(a, b)),)):
                return self.polynomial(apply("max", build.rank(a), build.rank(b)))
            case Apply(operation="rank", operands=(Apply(operation="slice", operands=(vector, start, stop)),)):
                length = build.sub(apply("min", stop, build.rank(vector)), start)
                return self.polynomial(apply("max", length, ZERO))
        return self._atom(expr)

    def constant(self, expr: Expr) -> int | None:
        found = self.polynomial(expr)
        return found.get((), 0) if set(found) <= {()} else None

    def simplified(self, expr: Expr) -> Expr:
        """`expr` with its terms collected, if some of its variables cancel."""
        total: Expr = ZERO
        for term, factor in sorted(self.polynomial(expr).items(), key=lambda item: (not item[0], item[1] < 0)):
            if abs(factor) >= 1 << 63:
                return expr
            product = reduce(build.mul, [*(self._atoms[number] for number in term), integer(abs(factor))])
            total = apply("add" if factor > 0 else "sub", total, product)
        return total if isinstance(total, Const) or total.free < expr.free else expr

    def at_most(self, a: Expr, b: Expr) -> bool:
        goal = _combine(self.polynomial(b), self.polynomial(a), -1)
        if set(goal) <= {()}:
            return goal.get((), 0) >= 0
        # An index only has values where its extent is positive.
        indices = sorted((each for each in a.free | b.free if isinstance(each, Index)), key=lambda each: each.serial)
        before = self.known, self._steps_left, self._by_term
        self.known = [*(build.sub(each.extent, ONE) for each in indices if not each.vector), *self.known]
        self._steps_left, self._by_term = _SEARCH_STEPS, None
        proved = self._prove(goal, _SEARCH_DEPTH)
        self.known, self._steps_left, self._by_term = before
        return proved

    def below(self, a: Expr, b: Expr) -> bool:
        return self.at_most(build.add(a, ONE), b)

    def equal(self, a: Expr, b: Expr) -> bool:
        return a is b or (self.at_most(a, b) and self.at_most(b, a))

    def holds(self, condition: Expr) -> bool:
        return all(holds and self._holds(each) for each, holds in conjuncts(condition))

    def _holds(self, condition: Expr) -> bool:
        match condition:
            case Apply(operation="le" | "lt" | "eq" as operation, operands=(a, b)) if a.type == INT:
                return {"le": self.at_most, "lt": self.below, "eq": self.equal}[operation](a, b)
        return condition is TRUE

    def unproved(self, *conditions: Expr) -> Expr:
        return build.all_of(condition for condition in conditions if not self.holds(condition))

    def natural(self, expr: Expr) -> bool:
        """Whether a scalar, or every element of a vector, is at least 0."""
        expr = bare(expr)
        if not expr.vector:
            return self.at_most(ZERO, expr)
        return expr in self._natural or self._natural_vector(expr)

    def _natural_vector(self, vector: Expr) -> bool:
        if self.floors.get(vector, -1) >= 0 or self._made_of_naturals(vector):
            self._natural.add(vector)
        return vector in self._natural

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
        return inverse or vector in self.permutations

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

    def _floor(self, atom: Expr) -> int | None:
        if atom in self.floors:
            return self.floors[atom]
        match atom:
            case Apply(operation="rank"):
                return 0
            case Apply(operation="element" | "size", operands=(vector, *_)):
                return 0 if self.natural(vector) else None
        return 0 if isinstance(atom, Index) or atom in self.counters else None

    def _least(self, term: tuple[int, ...]) -> int | None:
        floors = [self._floor(self._atoms[number]) for number in term]
        known = [floor for floor in floors if floor is not None and (floor >= 0 or len(term) == 1)]
        return math.prod(known) if len(known) == len(term) else None

    def _prove(self, goal: Polynomial, depth: int) -> bool:
        """Whether `goal` is at least 0."""
        least = {term: self._least(term) if factor > 0 or not term else None for term, factor in goal.items()}
        unbounded = [term for term, value in least.items() if value is None]
        if not unbounded and sum(goal[term] * (value or 0) for term, value in least.items()) >= 0:
            return True
        self._steps_left -= 1
        if depth == 0 or self._steps_left <= 0:
            return False
        for term in unbounded[:1] or [term for term in goal if term]:
            for cases in self._weakenings(goal, term, depth):
                if all(self._prove(case, depth - 1) for case in cases):
                    return True
        return False

    def _weakenings(self, goal: Polynomial, term: tuple[int, ...], depth: int) -> Iterator[list[Polynomial]]:
        """Sets of goals without `term`, each of which implies `goal`."""
        factor = goal[term]
        rest = _combine(goal, {term: factor}, -1)
        for place, number in enumerate(term):
            others = term[:place] + term[place + 1 :]
            least = self._least(others)
            if least is not None and least >= 0:
                for bounds in self._bounds(self._atoms[number], factor < 0, depth):
                    yield [_combine(rest, _multiply({others: factor}, self.polynomial(each))) for each in bounds]
        for fact in self._known_of(term):
            if fact[term] * factor > 0 and factor % fact[term] == 0:
                yield [_combine(goal, fact, -factor // fact[term])]

    def _known_of(self, term: tuple[int, ...]) -> list[Polynomial]:
        """What is known that has this term, the latest first."""
        if self._by_term is None:
            self._by_term = {}
            for fact in map(self.polynomial, reversed(self.known)):
                for each in fact:
                    self._by_term.setdefault(each, []).append(fact)
        return self._by_term.get(term, [])

    def _bounds(self, atom: Expr, upper: bool, depth: int) -> Iterator[tuple[Expr, ...]]:
        """Sets of expressions, of each of which at least one bounds the atom."""

        def at_least(expr: Expr, floor: int) -> bool:
            return self._prove(_combine(self.polynomial(expr), {(): floor}, -1), depth - 1)

        extent = atom.extent if isinstance(atom, Index) else self.counters.get(atom)
        match atom:
            case _ if extent is not None and upper:
                clipped = isinstance(extent, Apply) and extent.operation == "max" and extent.operands[1] is ZERO
                yield (build.sub(extent.children[0] if clipped else extent, ONE),)
            case Apply(operation="min" | "max" as operation, operands=(a, b)):
                yield from [(a, b)] if (operation == "max") == upper else [(a,), (b,)]
            case Apply(operation="select", operands=(test, a, b)):
                arms = ((a, True), (b, False))
                yield next(((arm,) for arm, holds in arms if self.decided.issuperset(conjuncts(test, holds))), (a, b))
            case Apply(operation="abs", operands=(a,)):
                yield (a, apply("neg", a)) if upper else (ZERO,)
            case Apply(operation="mod", operands=(_, b)) if at_least(b, int(upper)):
                yield (build.sub(b, ONE) if upper else ZERO,)
            case Apply(operation="floordiv", operands=(a, b)) if at_least(b, 0) and at_least(a, 0):
                yield (a if upper else ZERO,)
            case Apply(operation="element", operands=(order, _)) if upper and self.is_permutation(order):
                yield build.sub(build.rank(order), ONE), ZERO
        if extent is not None and not upper:
            yield (ZERO,)
