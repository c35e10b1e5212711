"""Forms that the library does not have, each held to the reference on the kernels that it reaches."""

import numpy as np
import pytest

import opkiln
from opkiln_runtime.steering import Steering, steer

specs = opkiln.compile("""
op nested(x: f32[M, N]) -> (y: f32[M]) {
    for m in M { y[m] = sum(sum(x[j, k] * x[m, k] for j in M) for k in N) }
}

op share_of_top(x: f32[M, N]) -> (y: f32[M, N]) {
    for m in M, n in N { y[m, n] = x[m, n] / max(x[m, k] for k in N) }
}

op over_norm(x: f32[M, N], size: f32[M]) -> (y: f32[M, N]) {
    for m in M, n in N {
        let total = sum(size[m] * exp(0 * x[m, k]) for k in N)
        y[m, n] = x[m, n] / total
    }
}

op picked_sum(x: f32[N], at: i32[K]) -> (y: f32[1]) {
    for m in 1 { y[m] = sum(x[at[k]] for k in K) }
}

op strided_sum(x: f32[N], first: int, step: int, count: int in 0..) -> (y: f32[1]) {
    for m in 1 { y[m] = sum(x[first + step * k] for k in count) }
}

op arched_sum(x: f32[N], count: int in 0..) -> (y: f32[1]) {
    for m in 1 { y[m] = sum(x[k * (count - 1 - k)] for k in count) }
}

op repeated(x: f32[N], p: f32) -> (y: f32[1]) {
    for m in 1 { y[m] = sum(p for k in N) }
}

op chase(next: i32[N], steps: int in 0..9) -> (y: i32[N]) {
    for n in N { y[n] = fold(next[at] for k in steps with at = i32(n)) }
}
""")
either_form = pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])


@either_form
def test_a_sum_nests_in_a_shared_loop(gpu):
    x = np.random.default_rng(0).integers(-3, 4, (5, 70)).astype(np.float32)
    np.testing.assert_array_equal(steer(specs.nested, Steering(gpu=gpu))(x), x @ x.sum(0))


def test_a_quotient_of_exact_values_stays_exact():
    x = np.arange(1, 2001, dtype=np.float32).reshape(100, 20)
    assert (specs.share_of_top(x)[:, -1] == 1).all()


def test_a_divisor_whose_reciprocal_is_out_of_range_still_divides():
    size = np.float32([2.0**125, 2.0**-135])
    x = np.repeat(size[:, None], 4, 1)
    np.testing.assert_allclose(specs.over_norm(x, size), 0.25, rtol=1e-6)


def test_a_fold_raises_only_for_a_read_that_it_needs():
    following = np.int32([1, 2, 3, 7])
    np.testing.assert_array_equal(specs.chase(following, 1), following)
    with pytest.raises(IndexError, match=r"spec\.op:\d+"):
        specs.chase(following, 2)


@either_form
def test_a_chain_of_conditions_on_lanes_and_scalars(gpu):
    a, b = np.uint32([1, 255, 128, 3] * 4), np.uint32([0, 255, 1, 1] * 4)
    product = steer(opkiln.ops.mul, Steering(gpu=gpu))(a, b, scale=1 / 255, rounding="half_even")
    np.testing.assert_array_equal(product, [0, 255, 1, 0] * 4)


@either_form
def test_a_split_loop_reports_a_read_that_fails_in_any_part(gpu):
    op, x, at = steer(specs.picked_sum, Steering(gpu=gpu)), np.float32([1, 2]), np.arange(40_000, dtype=np.int32) % 2
    assert {kernel.schedule for kernel in op.plan(x, at).kernels} == {"split"}
    assert op(x, at) == [60_000]
    at[25_000] = 2
    with pytest.raises(IndexError, match=r"spec\.op:\d+"):
        op(x, at)


def test_a_planner_does_not_step_through_a_loop_to_check_its_reads():
    x = np.ones(10, np.float32)
    assert not specs.strided_sum.plan(x, 3, 0, 1 << 40).kernels[-1].may_fault
    assert specs.arched_sum.plan(x, 1 << 30).kernels[-1].may_fault


def test_a_read_fails_at_either_end_of_a_loop_or_in_its_middle():
    x = np.ones(10, np.float32)
    assert [specs.strided_sum(x, *run)[0] for run in [(9, -3, 4), (0, 3, 4), (99, 1, 0)]] == [4, 4, 0]
    assert specs.arched_sum(x, 7) == [7]
    for run in [(10, -3, 4), (1, 3, 4)]:
        with pytest.raises(IndexError):
            specs.strided_sum(x, *run)
    with pytest.raises(IndexError):
        specs.arched_sum(x, 8)


def test_a_sum_that_the_planner_works_out_is_as_accurate_as_a_kernels():
    assert specs.repeated(np.zeros(4096, np.float32), 0.001) == [4096 * np.float32(0.001)]
