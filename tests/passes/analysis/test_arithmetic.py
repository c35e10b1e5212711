import pytest

from opkiln.ir.build import ONE, ZERO, add, apply, mul, select, sub, substitute
from opkiln.ir.expressions import Symbol, integer, new_index
from opkiln.ir.types import INT, TRUTH
from opkiln.passes.analysis.arithmetic import differ, largest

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
    assert differ(a, b) == proved


@pytest.mark.parametrize(("length", "most"), [(0, 0), (1, 3), (5, 7)])
def test_largest_is_reached(length, most):
    n = new_index("n", L)
    for extent in (add(n, integer(3)), sub(add(L, TWO), n)):
        assert substitute(largest(extent), {L: integer(length)}) is integer(most)


def test_an_extent_that_rises_and_falls_has_no_largest():
    n = new_index("n", L)
    assert largest(mul(n, sub(L, n))) is None
