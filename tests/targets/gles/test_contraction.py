"""The contraction schedule in shaders. Inputs are small whole numbers, so that every sum is exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ops
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_contraction import whole
from tests.targets.gles.bounds import assert_within_bounds, schedules

own = opkiln.compile("""
op gathered(a: f32[L, K], rows: i64[M], b: f32[K, N]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum((a[rows[i], k] ?? 1) * b[k, j] for k in K) }
}

op raised(a: u32[M, K], b: u32[K, N], by: u32) -> (y: u32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k] ** by * b[k, j] for k in K) }
}
""")


def forced(op):
    return steer(op, Steering(kernels=frozenset({f"{op.definition.name}_contraction_gpu"})))


def longest(op, device, arguments):
    """The most terms for which the schedule is taken."""
    low, high = 1, 1 << 20
    while low + 1 < high:
        middle = (low + high) // 2
        try:
            is_taken = schedules(op, device, *arguments(middle)) == {"contraction"}
        except opkiln.DeviceError:
            is_taken = False
        low, high = (middle, high) if is_taken else (low, middle)
    return low


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tiles_may_hang_over_every_edge(gles, dtype):
    a, b = whole(2, 70, 201, dtype=dtype), whole(2, 201, 67, dtype=dtype)
    assert schedules(ops.matmul, gles, a, b) == {"contraction"}
    assert_array_equal(ops.matmul(a, b, device=gles), a.astype(float) @ b)


def test_a_padded_filter(gles):
    arguments, pad = (whole(1, 3, 9, 11), whole(14, 3, 3, 3), whole(14)), (1, 1, 1, 1)
    assert schedules(ops.conv2d, gles, *arguments, pad=pad) == {"contraction"}
    assert_within_bounds(ops.conv2d, gles, *arguments, pad=pad)


def test_a_subscript_from_data_keeps_its_64_bits(gles):
    a, rows, b = whole(4, 19), np.int64([3, 2**32 + 1, 0, -1] * 3), whole(19, 21)
    assert schedules(own.gathered, gles, a, rows, b) == {"contraction"}
    chosen = np.where(((rows >= 0) & (rows < 4))[:, None], a[rows % 4], 1)
    assert_array_equal(own.gathered(a, rows, b, device=gles), chosen @ b)


def test_the_longest_sum_that_is_tiled_runs_to_its_end(gles):
    op, one = forced(ops.matmul), gles.tensor(np.ones(1, np.float32))

    def arguments(terms):
        return one.strided((2, terms), (0, 0), 0), one.strided((terms, 2), (0, 0), 0)

    terms = longest(op, gles, arguments)
    assert terms > 250_000
    assert (op(*arguments(terms)).numpy() == terms).all()


def test_so_does_one_whose_factor_loops(gles):
    op, ones = forced(own.raised), gles.tensor(np.ones(1, np.uint32))

    def arguments(terms):
        return ones.strided((2, terms), (0, 0), 0), ones.strided((terms, 2), (0, 0), 0), 2**32 - 1

    terms = longest(op, gles, arguments)
    assert terms > 1000
    assert (op(*arguments(terms)).numpy() == terms).all()
