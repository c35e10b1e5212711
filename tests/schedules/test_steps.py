"""A kernel that no call could take is not generated, and one that some call takes is."""

import pytest

import opkiln
from opkiln.testing.drawing.subject import kernels_of

# A `repeat` keeps its temps from being fused away.
THROUGH_TEMPS = """
op f(x: f32[M, N], turns: int) -> (y: f32[M, N]) {
    temp a: f32[M, N]
    temp b: f32[%s]
    a = x
    b = 0
    repeat t in turns {
        for i in M, j in N { b[%s] = a[i, j] * 2 }
        for i in M, j in N { a[i, j] = max(b[%s] + k for k in N) }
    }
    y = a
}
"""
BY_LAYOUT = """
op f(v: f32[C], H: int in 0.., planar: bool) -> (y: f32[P, Q]) {
    dim P = C if planar else H
    dim Q = H if planar else C
    for p in P, q in Q { y[p, q] = v[%s] ?? 0 }
}
"""


def count(spec, schedule):
    return sum(each.schedule == schedule and each.form == "cpu" for each in kernels_of(opkiln.compile(spec).f))


def test_temps_are_transposed_only_if_their_axes_differ_in_order():
    def doubling(*parts):
        """The schedules of the first stage in the `repeat`, which the reduction and the copy to `y` follow."""
        kernels = kernels_of(opkiln.compile(THROUGH_TEMPS % parts).f)
        stage = list(dict.fromkeys(each.stage for each in kernels))[-3]
        return {each.schedule for each in kernels if each.stage == stage}

    assert doubling("M, N", "i, j", "i, j") == {"map", "general"}
    assert doubling("N, M", "j, i", "j, i") == {"transpose", "map", "general"}


@pytest.mark.parametrize(("subscript", "expected"), [("p if planar else q", 0), ("p + 9 * q", 1)])
def test_a_read_along_one_axis_or_the_other_is_not_transposed(subscript, expected):
    assert count(BY_LAYOUT % subscript, "transpose") == expected
