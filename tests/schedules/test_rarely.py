"""The reductions under `rarely`: right in every schedule, and no pass, launch or workspace for other rows."""

import numpy as np
import pytest

import opkiln
from opkiln_runtime.steering import Steering, steer

specs = opkiln.compile("""
op plain(x: i32[M, N]) -> (y: i32[M, N]) {
    for m in M, n in N { y[m, n] = x[m, n] - max(x[m, k] for k in N) }
}

# Its rare side has a loop that needs another, and stands inside the loop over the row.
op swept(x: i32[M, N]) -> (y: i32[M, N]) {
    for m in M, n in N {
        let top = max(x[m, k] for k in N)
        let low = min(x[m, k] for k in N)
        y[m, n] = x[m, n] * max(x[m, k] - low for k in N) if rarely(top < 0) else x[m, n] - top
    }
}

# A later pass needs the choice.
op chained(x: i32[M, N]) -> (y: i32[M]) {
    for m in M {
        let top = max(x[m, k] for k in N)
        let pivot = min(x[m, k] for k in N) if rarely(top < 0) else top
        y[m] = max(abs(x[m, k] - pivot) + k for k in N)
    }
}

# The same before a loop over the row. Without the choice, its two sums share a pass.
op rescaled(x: i32[M, N]) -> (y: i32[M, N]) {
    for m in M, n in N {
        let gain = -1 if rarely(max(x[m, k] for k in N) < 0) else 1
        y[m, n] = x[m, n] * gain - min(x[m, k] * gain + k for k in N)
    }
}

op by_element(x: i32[M, N], flag: bool) -> (y: i32[M, N]) {
    for m in M, n in N { y[m, n] = max(x[m, k] for k in N) if rarely(x[m, n] < 0) or rarely(flag) else x[m, n] }
}
""")


def rows(count, length):
    x = np.random.default_rng(0).integers(0, 1000, (count, length), np.int32)
    x[1::3] -= 2000
    return x


def swept(x):
    top = x.max(1, keepdims=True)
    return np.where(top < 0, x * np.ptp(x, 1, keepdims=True), x - top)


def chained(x):
    pivot = np.where(x.max(1) < 0, x.min(1), x.max(1))
    return (np.abs(x - pivot[:, None]) + np.arange(x.shape[1])).max(1)


def rescaled(x):
    scaled = x * np.where(x.max(1, keepdims=True) < 0, -1, 1)
    return scaled - (scaled + np.arange(x.shape[1])).min(1, keepdims=True)


@pytest.mark.parametrize(
    ("expected", "kernel", "length"),
    [
        (swept, "row_cpu", 100),
        (swept, "row_gpu", 256),
        (swept, "short_rows_gpu", 7),
        (swept, "column_cpu", 100),
        (swept, "column_gpu", 100),
        (swept, "split_row_gpu", 300),
        (chained, "split_row_cpu", 300),
        (chained, "split_column_gpu", 300),
        (rescaled, "row_cpu", 100),
        (rescaled, "row_gpu", 256),
        (rescaled, "short_rows_gpu", 7),
        (rescaled, "column_cpu", 100),
        (rescaled, "split_row_gpu", 300),
        (rescaled, "split_column_cpu", 300),
    ],
)
def test_rare_rows_among_others_are_right(expected, kernel, length):
    x, name = rows(20, length), f"{expected.__name__}_{kernel}"
    x = np.asfortranarray(x) if "column" in kernel else x
    op = steer(getattr(specs, expected.__name__), Steering(kernel.endswith("gpu"), frozenset({name})))
    assert {each.name for each in op.plan(x).kernels} == {name}
    np.testing.assert_array_equal(op(x), expected(x))


def test_a_long_row_takes_no_more_launches_or_workspace():
    x = rows(1, 1 << 20)
    plain, with_rare = specs.plain.plan(x), specs.swept.plan(x)
    assert len(with_rare.kernels) == len(plain.kernels) == 2
    assert with_rare.workspace_bytes == plain.workspace_bytes


def test_no_pass_waits_for_the_test():
    x = rows(1, 1 << 20)
    assert len(specs.rescaled.plan(x).kernels) == 2


def test_any_condition_may_be_called_rare():
    x = rows(4, 19) - 500
    expected = np.where(x < 0, x.max(1, keepdims=True), x)
    np.testing.assert_array_equal(specs.by_element(x, False), expected)
    np.testing.assert_array_equal(specs.by_element.reference(x, False), expected)


def test_only_a_condition_can_be_rare():
    with pytest.raises(opkiln.SpecError, match="a condition must be a bool"):
        opkiln.compile("op f(x: f32[N]) -> (y: f32[N]) { y = 1.0 if rarely(x) else x }")
