"""A checked read fails only where its value is needed."""

import numpy as np
import pytest

from tests.reference.specs import f32, map_op, run

GATHER = """
op f(x: f32[N], at: i32[M]) -> (y: f32[M]) {
    for m in M {
        let read = x[at[m]]
        y[m] = %s
    }
}"""


@pytest.mark.parametrize(
    ("expression", "fails"),
    [
        ("read", True),
        ("read * 0", True),
        ("1.0", False),
        ("read if at[m] < N else 0", False),
        ("read if at[m] > 0 else 0", True),
        ("1.0 if at[m] < N and read > 0 else 0.0", False),
        ("1.0 if at[m] >= N or read > 0 else 0.0", False),
        ("1.0 if read > 0 or at[m] >= N else 0.0", True),
        ("sum(x[at[k]] for k in M if k != 1)", False),
        ("sum(x[at[k]] for k in m)", False),
        ("sum(x[at[k]] for k in m + 1)", True),
        ("sum(read for k in 0)", False),
        ("sum(1.0 for k in M if x[at[k]] > 0)", True),
        ("sum(1.0 for k in i32(read))", True),
        ("fold(a + x[at[k]] for k in m with a = f32(0))", False),
        ("fold(a + x[at[k]] for k in M with a = f32(0))", True),
    ],
)
def test_laziness(expression, fails):
    result = run(GATHER % expression, x=f32([1, 2]), at=np.array([0, 2], np.int32))
    assert (result.must_fault, bool(result.faults), result.fault is not None) == (fails, fails, fails)


def test_negative_subscripts_do_not_wrap():
    assert run(GATHER % "read", x=f32([1, 2]), at=np.array([-1], np.int32)).must_fault


def test_an_uncertain_subscript_may_fail_but_need_not():
    result = run(map_op("x[i32(x[n] / 3)]"), x=f32([0, 6]))
    assert result.faults
    assert not result.must_fault


@pytest.mark.parametrize(("count", "must"), [(1, False), (2, True)])
def test_a_temp_must_fail_only_where_it_is_read(count, must):
    spec = """
    op f(x: f32[N], at: i32[M], count: int in 0..M + 1) -> (y: f32[count]) {
        temp t: f32[M]
        for m in M {
            t[m] = x[at[m]]
        }
        for m in count {
            y[m] = t[m]
        }
    }"""
    result = run(spec, x=f32([1, 2]), at=np.array([0, 2], np.int32), count=count)
    assert result.faults
    assert result.must_fault == must
