"""The shortcuts that only GPU forms take, at the sizes and offsets where each could go wrong."""

import numpy as np
import pytest

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln.targets.package import generate
from opkiln_runtime.package import from_files
from opkiln_runtime.steering import Steering, steer

specs = opkiln.compile("""
op below_top(x: i16[M, N]) -> (y: i16[M, N]) {
    for m in M, n in N { y[m, n] = max(x[m, k] for k in N) - x[m, n] }
}

op first_top(x: i16[M, N]) -> (y: i64[M]) {
    for m in M { y[m] = argmax(x[m, k] for k in N) }
}

op total(x: f32[M, N]) -> (y: f32[M]) {
    for m in M { y[m] = sum(x[m, k] for k in N) }
}

op sparse_sum(x: f32[R, C]) -> (y: f32[C]) {
    for c in C { y[c] = sum(x[r, c] for r in R if r % 8 != 7) }
}

op swapped<T: u8 | u16>(x: T[M, N]) -> (y: T[N, M]) {
    for n in N, m in M { y[n, m] = x[m, n] }
}

op neighbours(x: i32[P, H, W, C]) -> (y: i32[P, H, W, C]) {
    for p in P, i in H, j in W, c in C { y[p, i, j, c] = (x[p + 1, i, j, c] ?? 7) - (x[p, i // 2, j - 1, c] ?? 0) }
}

op coded(x: f32[N]) -> (y: qi8[N]) {
    y = x
}
""")


def pinned(op, schedule, **knobs):
    kernel = f"{op.definition.name}_{schedule}_gpu"
    steered = steer(op, Steering(True, frozenset({kernel}), {(kernel, name): value for name, value in knobs.items()}))

    def call(*arguments, **named):
        assert [each.name for each in steered.plan(*arguments, **named).kernels] == [kernel]
        return steered(*arguments, **named)

    return call


def numbers(*shape, dtype=np.int16, most=1000):
    return np.random.default_rng(shape).integers(0, most, shape).astype(dtype)


@pytest.mark.parametrize("rows", [2, 127, 129])
@pytest.mark.parametrize("length", [5, 8])
def test_short_rows_reach_their_places(rows, length):
    x = numbers(rows, length)
    np.testing.assert_array_equal(pinned(specs.below_top, "short_rows")(x), x.max(1, keepdims=True) - x)


@pytest.mark.parametrize("length", [3, 9, 17, 1031])
def test_the_ends_of_ragged_rows_count(length):
    x = numbers(16, length)
    x[:8, 0], x[8:, -1] = 2000, 2000
    call = pinned(specs.below_top, "row", VEC=8, HELD=0, GROUP=64, TEAM=4)
    np.testing.assert_array_equal(call(x), 2000 - x)


def test_a_sum_keeps_a_level_that_only_the_last_round_filled():
    x = np.ones((3, 509), np.float32)
    for length in (504, 508, 509):
        call = pinned(specs.total, "row", TEAM=2, VEC=4, HELD=0)
        np.testing.assert_array_equal(call(x[:, :length].copy()), [length] * 3)


@pytest.mark.parametrize("team", [2, 16, 128])
def test_a_team_may_be_smaller_or_larger_than_a_sub_group(team):
    x = numbers(37, 1200, most=30_000)
    np.testing.assert_array_equal(pinned(specs.first_top, "row", TEAM=team)(x), x.argmax(1))
    np.testing.assert_array_equal(pinned(specs.below_top, "row", TEAM=team)(x), x.max(1, keepdims=True) - x)


def test_a_team_uses_sub_groups_where_the_device_has_them():
    dev, x = opkiln.device(), numbers(3, 640)
    shuffles = {"cl_intel_subgroups", "cl_khr_subgroup_shuffle"} & set(dev.queue.device.extensions.split())
    files = generate(
        [check_text("op top(x: i16[M, N]) -> (y: i16[M]) { for m in M { y[m] = max(x[m, k] for k in N) } }")]
    )
    files["prelude.cl"] = files["prelude.cl"].replace("SHUFFLE_XOR(own, distance)", "30000")
    found = pinned(from_files(files).top, "row", TEAM=16)(x)
    np.testing.assert_array_equal(found, [30_000] * 3 if shuffles else x.max(1))


def test_the_first_of_equals_wins_in_a_ragged_row():
    x = np.zeros((41, 41), np.int16)
    x[np.triu_indices(41)] = 1
    np.testing.assert_array_equal(pinned(specs.first_top, "row", VEC=8, GROUP=64, TEAM=2)(x), np.arange(41))


def test_a_filtered_sum_stays_accurate_when_it_skips_every_last_round():
    x = np.ones((8000, 1), np.float32)
    x[0] = 2**24
    (total,) = pinned(specs.sparse_sum, "column", VEC=1, GROUP=64, TEAM=1)(x)
    assert abs(total - (2**24 + 6999)) <= 64


@pytest.mark.parametrize(("dtype", "tile"), [(np.uint8, 64), (np.uint16, 128)])
def test_stacked_rows_are_transposed(dtype, tile):
    call = pinned(specs.swapped, "transpose", VEC=8, TILE=tile, STEP=0, RAGGED=1)
    for shape in [(128, 256), (131, 70), (2, 9)]:
        x = numbers(*shape, dtype=dtype, most=256)
        np.testing.assert_array_equal(call(x), x.T)


@pytest.mark.parametrize("planes", [4, 8])
def test_coarsened_points_meet_the_border(planes):
    x = numbers(planes, 5, 6, 8, dtype=np.int32)
    expected = np.concatenate([x[1:], np.full_like(x[:1], 7)])
    expected[:, :, 1:] -= x[:, np.arange(5) // 2, :-1]
    np.testing.assert_array_equal(pinned(specs.neighbours, "map", COARSENING=4, ACROSS=0)(x), expected)


def test_lanes_may_run_across_the_only_axis():
    x = np.arange(9, dtype=np.float32)
    codes = pinned(specs.coded, "map", ACROSS=1, VEC=2)(opkiln.device().tensor(x), out_scale=1.0, out_zero_point=0)
    np.testing.assert_array_equal(codes.numpy(), x)


@pytest.mark.parametrize("scale", [0.1, 3.0, 3e-37, 7e-20, 5e19, 1e36])
def test_quantizing_rounds_as_a_division_does(scale):
    scale = np.float32(scale)
    halves = np.arange(-140, 140, 0.5, dtype=np.float32) * scale
    x = np.concatenate([halves, np.nextafter(halves, np.inf), np.float32([np.nan, np.inf, -np.inf, 3e38] * 4)])
    with np.errstate(over="ignore"):
        expected = np.clip(np.rint(np.nan_to_num(x / scale)), -125, 130) - 3
    codes = pinned(specs.coded, "map")(opkiln.device().tensor(x), out_scale=scale, out_zero_point=-3).numpy()
    np.testing.assert_array_equal(codes, expected)


def test_a_tiles_work_items_keep_their_own_rows_and_columns():
    x = np.uint8([[1, 2, 3]])
    by_columns = opkiln.device().tensor(np.full(15, 99, np.uint8)).strided((3, 3), (1, 5), 0)
    pad = pinned(opkiln.ops.pad, "transpose", TILE=64, INDEX=64)
    pad(opkiln.device().tensor(x), before=(0, 0), after=(2, 0), mode="wrap", out=by_columns)
    np.testing.assert_array_equal(by_columns.numpy(), [[1, 2, 3]] * 3)


@pytest.mark.parametrize("in_a_pass", [False, True])
def test_each_column_keeps_its_own_negated_value_past_a_barrier(in_a_pass):
    value = "x[m, n] + sum(x[m, k] * top - s[m] for k in N)" if in_a_pass else "(x[m, n] * x[m, n] - s[m]) * top"
    op = opkiln.compile(f"""op f(x: f32[M, N], s: f32[M]) -> (y: f32[M, N]) {{
        for m in M, n in N {{
            let top = max(x[m, k] for k in N)
            y[m, n] = {value}
        }}
    }}""").f
    x, s = np.random.default_rng(0).integers(-3, 4, (96, 64)).astype(np.float32), np.arange(96, dtype=np.float32)
    top = x.max(1, keepdims=True)
    expected = x + (x * top - s[:, None]).sum(1, keepdims=True) if in_a_pass else (x * x - s[:, None]) * top
    np.testing.assert_array_equal(pinned(op, "column", TEAM=4)(x, s), expected)
