"""The shortcuts that only CPU forms take, at the sizes and offsets where each could go wrong."""

import numpy as np
import pytest

import opkiln
from opkiln_runtime.steering import Steering, steer

specs = opkiln.compile("""
op twice(x: f32[*S]) -> (y: f32[*S]) {
    y = x + x
}

op swapped(x: f32[N, C, L]) -> (y: f32[N, L, C]) {
    for n in N, l in L, c in C {
        y[n, l, c] = x[n, c, l]
    }
}

op shifted(x: f32[H, W, C], down: int, right: int) -> (y: f32[H, W, C]) {
    for i in H, j in W, c in C {
        y[i, j, c] = x[i + down, j + right, c] ?? -1
    }
}

op stretched(x: f32[P, H, W], times: int in 1.., over: int in 1.., count: int in 0..) -> (y: f32[P, H, count]) {
    for p in P, i in H, j in count {
        y[p, i, j] = x[p, i, j * times // over]
    }
}

op differences(x: f32[P, H, W]) -> (y: f32[P, H, W]) {
    for p in P, i in H, j in W {
        y[p, i, j] = (x[p + 1, i, j] ?? 0) - (x[p, i, j // 2] ?? 0)
    }
}

op column_sums(x: f32[R, C]) -> (y: f32[C]) {
    for c in C {
        y[c] = sum(x[r, c] for r in R)
    }
}

op coded(x: f32[N]) -> (y: qi8[N]) {
    y = x
}
""")


def on_cpu(op, **knobs):
    kernels = [f"{op.definition.name}_{schedule}_cpu" for schedule in ("map", "transpose")]
    pinned = {(kernel, name): value for kernel in kernels for name, value in knobs.items()}
    return steer(op, Steering(gpu=False, knobs=pinned))


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def options(op, *arguments):
    return {option for kernel in op.plan(*arguments).kernels for option in kernel.options}


@pytest.mark.parametrize("offset", range(9))
def test_streams_to_an_output_at_any_offset(offset):
    x, memory = counting(101), np.zeros(120, np.float32)
    on_cpu(specs.twice, STREAM=1)(x, out=memory[offset : offset + 101])
    np.testing.assert_array_equal(memory, np.pad(2 * x, (offset, 19 - offset)))


@pytest.mark.parametrize("length", range(17, 33))
def test_computes_no_element_twice_in_place(length):
    x = opkiln.device().tensor(counting(length))
    on_cpu(specs.twice)(x, out=x)
    np.testing.assert_array_equal(x.numpy(), 2 * counting(length))


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("length", [5, 16, 4099])
def test_interleaves_a_few_channels(channels, length):
    op, x = on_cpu(specs.swapped), counting(2, channels, length)
    assert f"-DINTERLEAVED={channels}" in options(op, x)
    np.testing.assert_array_equal(op(x), x.transpose(0, 2, 1))


@pytest.mark.parametrize(("down", "right"), [(0, 0), (1, -2), (-1, 7), (0, 40)])
def test_a_bounded_axis_merges_with_the_channels(down, right):
    op, x = on_cpu(specs.shifted), counting(4, 21, 3)
    padded = np.pad(x, ((40, 40), (40, 40), (0, 0)), constant_values=-1)
    np.testing.assert_array_equal(op(x, down, right), padded[40 + down : 44 + down, 40 + right : 61 + right])


@pytest.mark.parametrize("planes", [1, 6, 11, 16])
@pytest.mark.parametrize(("times", "over"), [(1, 2), (1, 1), (8, 7), (3, 1)])
def test_gathers_near_and_far_in_every_plane(planes, times, over):
    x, count = counting(planes, 3, 120), 119 * over // times + 1
    expected = x[..., np.arange(count) * times // over]
    np.testing.assert_array_equal(on_cpu(specs.stretched)(x, times, over, count), expected)


def test_ranges_spare_a_read_its_check_only_if_they_fit():
    op, x = on_cpu(specs.stretched), counting(2, 3, 20)
    assert not op.plan(x, 1, 2, 40).kernels[0].may_fault
    with pytest.raises(IndexError):
        op(x, 1, 2, 41)


def test_planes_that_share_work_keep_their_own_bounds():
    x = counting(16, 3, 40)
    expected = np.pad(x[1:], ((0, 1), (0, 0), (0, 0))) - x[..., np.arange(40) // 2]
    np.testing.assert_array_equal(on_cpu(specs.differences)(x), expected)


def test_sums_many_long_columns_in_bands():
    op, x = on_cpu(specs.column_sums), counting(1031, 1045) % 7
    assert {kernel.schedule for kernel in op.plan(x).kernels} == {"split"}
    np.testing.assert_array_equal(op(x), x.sum(0))


def test_quantizes_special_values_in_whole_vectors():
    x = np.tile(np.float32([np.nan, -np.nan, np.inf, -np.inf, 3e9, -3e9, 0.25, 0.75, -1.25, 61, -68]), 16)
    codes = on_cpu(specs.coded)(opkiln.device().tensor(x), out_scale=0.5, out_zero_point=5).numpy()
    np.testing.assert_array_equal(codes, np.tile([5, 5, 127, -128, 127, -128, 5, 7, 3, 127, -128], 16))


def test_a_large_tensor_keeps_its_data_on_huge_pages():
    x = counting(1 << 20 | 3)
    np.testing.assert_array_equal(on_cpu(specs.twice)(opkiln.device().tensor(x)).numpy(), 2 * x)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64])
def test_close_lanes_are_picked_out_of_vectors_up_to_a_tensors_end(dtype):
    """Steps up to 1 take the nearest way, those up to 2 the next, and the others none."""
    op = opkiln.compile(
        "op taken<T: number>(x: T[N], at: i32[M]) -> (y: T[M]) { for m in M { y[m] = x[at[m]] } }"
    ).taken
    x = np.random.default_rng(0).permutation(250).astype(dtype)
    at = np.concatenate([np.arange(0, 250, step) for step in (0.3, 1, 1.2, 2, 2.2, 3)]).astype(np.int32)
    for each in (at, at[::-1].copy(), at ^ 1):
        np.testing.assert_array_equal(op(x, each), x[each])
