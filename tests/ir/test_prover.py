import functools
import itertools
import random
from collections import Counter

import numpy as np
import pytest

from opkiln.ir.build import ONE, ZERO, add, apply, mul, select, sub, substitute
from opkiln.ir.expressions import Apply, Const, Symbol, integer, new_index
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.polynomials import collected
from opkiln.ir.prover import Prover, largest
from opkiln.ir.types import INT, TRUTH

T, L, BACKWARDS = Symbol(INT, "t"), Symbol(INT, "L"), Symbol(TRUTH, "backwards")
TWO = integer(2)


def parity(value):
    return apply("mod", value, TWO)


@pytest.mark.parametrize(
    ("a", "b", "proved"),
    [
        (T, sub(T, ONE), True),
        (sub(L, T), sub(sub(L, ONE), T), True),
        (parity(T), parity(add(T, ONE)), True),
        (parity(T), sub(ONE, parity(T)), True),
        (T, add(T, select(BACKWARDS, ONE, integer(-1))), True),
        (apply("floordiv", T, TWO), apply("floordiv", sub(T, TWO), TWO), True),
        (apply("floordiv", T, TWO), apply("floordiv", sub(T, ONE), TWO), False),
        (mul(T, TWO), add(mul(L, TWO), ONE), True),
        (T, apply("max", add(T, ONE), L), True),
        (T, T, False),
        (T, sub(L, T), False),
        (T, mul(T, TWO), False),
        (parity(T), parity(add(T, TWO)), False),
        (parity(T), parity(add(mul(T, TWO), ONE)), False),
        (T, apply("max", sub(T, ONE), ZERO), False),
        (T, add(T, select(BACKWARDS, ONE, ZERO)), False),
    ],
)
def test_differ(a, b, proved):
    assert Prover().differ(a, b) == proved


@pytest.mark.parametrize(("length", "most"), [(0, 0), (1, 3), (5, 7)])
def test_largest_is_reached(length, most):
    n = new_index("n", L)
    for extent in (add(n, integer(3)), sub(add(L, TWO), n)):
        assert substitute(largest(extent), {L: integer(length)}) is integer(most)


def test_an_extent_that_rises_and_falls_has_no_largest():
    n = new_index("n", L)
    assert largest(mul(n, sub(L, n))) is None


def test_quotients_are_equal_whatever_whole_numbers_they_hold():
    rounded_up = apply("floordiv", add(L, ONE), TWO)
    assert Prover().equal(add(apply("floordiv", sub(L, ONE), TWO), ONE), rounded_up)
    assert not Prover().equal(apply("floordiv", L, TWO), rounded_up)


def test_what_is_assumed_stays_with_the_copy():
    prover = Prover()
    assert prover.assuming([apply("lt", T, L)]).below(T, L)
    assert not prover.below(T, L)


def test_coefficients_do_not_grow_without_end():
    value = sub(sub(add(mul(T, TWO), integer(3)), T), T)
    for _ in range(40):
        value = mul(value, value)
    assert Prover().constant(value) is None


class World(random.Random):
    """Random expressions of three symbols and two indices, and their values at every small point."""

    def __init__(self, seed, remainders):
        super().__init__(seed)
        self.remainders = remainders
        self.leaves = [Symbol(INT, name) for name in "abc"]
        for name in "ij":
            self.leaves.append(new_index(name, apply("max", self.expression(1), ZERO)))
        axes = np.meshgrid(*[np.arange(-3, 5)] * 3, *[np.arange(5)] * 2)
        self.points = {leaf: axis.ravel() for leaf, axis in zip(self.leaves, axes, strict=True)}
        self.value = functools.cache(self._value)

    def expression(self, depth):
        if not depth:
            return self.choice(self.leaves) if self.random() < 0.7 else integer(self.randint(-2, 3))
        a, b = self.expression(depth - 1), self.expression(self.randrange(depth))
        match self.choice(["add", "add", "sub", "sub", "mul", "min", "max", "floordiv", "mod", "neg", "abs", "select"]):
            case "select":
                return select(self.condition(), a, b)
            case "floordiv" | "mod" as operation if self.random() < 0.6:
                return apply(operation, a, integer(self.choice([2, 2, 3, -2])))
            case operation:
                return apply(operation, *(a, b)[: ELEMENTWISE[operation].arity])

    def condition(self):
        sides = (self.expression(self.choice([0, 0, 1])) for _ in range(2))
        test = apply(self.choice(["lt", "le", "le", "eq", "ne"]), *sides)
        if self.remainders and self.random() < 0.7:
            divisor = self.choice([TWO, TWO, integer(3), integer(4), self.leaves[0]])
            test = apply(
                "eq", apply("mod", self.expression(self.choice([0, 0, 1])), divisor), self.choice([ZERO, ZERO, ONE])
            )
        return apply("not", test) if self.random() < 0.2 else test

    def _value(self, expr):
        match expr:
            case Const(value=value):
                return np.full_like(self.points[self.leaves[0]], value)
            case Apply(operation=operation, operands=operands):
                with np.errstate(divide="ignore"):
                    function = np.where if operation == "select" else getattr(np, ELEMENTWISE[operation].numpy)
                    return function(*map(self.value, operands))
        return self.points[expr]

    def at_points(self, conditions, *exprs):
        """The values wherever the conditions hold, and each index that anything mentions is in its range."""
        indices = {index for each in (*conditions, *exprs) for index in each.free}
        tests = [*conditions, *(apply("lt", index, index.extent) for index in indices)]
        valid = np.logical_and.reduce([self.value(test) != 0 for test in (ONE, *tests)])
        return [self.value(expr)[valid] for expr in exprs]


def claims(seed, remainders=False):
    """Each kind of claim that the prover makes in one world, with whether it is true at each point."""
    world = World(seed, remainders)
    conditions = [world.condition() for _ in range(world.randint(0, 3))]
    prover = Prover().assuming(conditions)
    exprs = [world.expression(depth) for depth in (0, 0, 1, 1, 2, 3)]
    # Likenesses of these make for more claims than strangers do.
    exprs += [substitute(each, {leaf: add(leaf, TWO) for leaf in world.leaves}) for each in exprs[-2:]]
    for a, b in itertools.permutations(exprs, 2):
        for claim, test in (("at_most", np.less_equal), ("equal", np.equal), ("differ", np.not_equal)):
            if a is not b and getattr(prover, claim)(a, b):
                yield claim, test(*world.at_points(conditions, a, b))
    for expr in exprs:
        yield "collected", np.equal(*world.at_points([], expr, collected(expr)))
        if expr.free and (span := prover.span(expr)) and not any(each.free for each in conditions):
            value, low, high = world.at_points(conditions, expr, *span)
            yield "span", (low <= value) & (value <= high)
        if expr.free and (most := largest(expr)):
            yield "largest", np.less_equal(*world.at_points([], expr, most))


def test_every_claim_is_true_at_every_small_point():
    tested = Counter()
    for seed in range(60):
        for claim, truths in claims(seed):
            assert truths.all(), (seed, claim)
            tested[claim] += truths.size > 0
    assert min(tested[claim] for claim in ("at_most", "equal", "differ", "collected", "span", "largest")) >= 20


def test_what_follows_from_remainders_is_true_at_every_small_point():
    found = [(seed, claim, truths) for seed in range(60) for claim, truths in claims(seed, remainders=True)]
    assert not [(seed, claim) for seed, claim, truths in found if not truths.all()]
    assert sum(truths.size > 0 for _, claim, truths in found if claim == "at_most") >= 100
