"""The library's ops, and each schedule."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ops
from opkiln.cli import main
from tests.targets.gles.bounds import assert_within_bounds, schedules


def drawn(dtype, *shape):
    return (np.random.default_rng(0).normal(size=shape) * (1000 if dtype == "i4" else 2)).astype(dtype)


CALLS = [
    ("softmax", "row", (5, 333), {}),
    ("softmax", "column", (3, 21, 37), {"axis": 1}),
    ("softmax", "split", (1, 70_001), {}),
    ("log_softmax", "short_rows", (131, 9), {}),
    ("log_softmax", "split", (9001, 33), {"axis": 0}),
    ("max_pool2d", "stencil", (1, 3, 9, 11), {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1, 1, 1)}),
    ("avg_pool2d", "stencil", (1, 3, 9, 11), {"kernel": (2, 3), "pad": (1, 0, 1, 2)}),
    ("relu", "map", (3, 7), {}),
    ("permute", "transpose", (3, 45, 67), {"order": (0, 2, 1)}),
    ("permute", "map", (2, 3, 2, 3, 2, 3), {"order": (4, 3, 2, 1, 0, 5)}),
    ("pad", "map", (5, 7), {"before": (1, 2), "after": (0, 4), "value": 3}),
    ("slice", "map", (6, 9), {"start": (1, 7), "stop": (4, 0), "step": (1, -2)}),
    ("argmax", "column", (50, 9), {"axis": 0}),
]


@pytest.mark.parametrize(
    ("name", "schedule", "shape", "options", "dtype"),
    [
        (*call, dtype)
        for call in CALLS
        for dtype in ("f4", "f2", "i4")
        if dtype != "i4" or call[0] not in ("softmax", "log_softmax", "relu")
    ],
)
def test_each_schedule_in_each_type(gles, name, schedule, shape, options, dtype):
    op, x = getattr(ops, name), drawn(dtype, *shape)
    assert schedules(op, gles, x, **options) == {schedule}
    assert_within_bounds(op, gles, x, **options)


@pytest.mark.parametrize("dtype", ["f2", "u1"])
def test_a_narrow_store_leaves_its_neighbours(gles, dtype):
    before = np.arange(5 * 9).reshape(5, 9).astype(dtype)
    whole, expected = gles.tensor(before), before.copy()
    ops.add(before[:, :4], before[:, 4:8], out=whole[:, 1::2], window=(slice(1, 4), slice(0, 3)))
    expected[:, 1::2][1:4, :3] = (before[:, :4] + before[:, 4:8])[1:4, :3]
    assert_array_equal(whole.numpy(), expected)


def test_a_window_that_cuts_rows_runs_on_the_general_schedule(gles):
    x, window = drawn("f2", 3, 11), (slice(1, 3), slice(3, 8))
    out, expected = gles.tensor(np.full_like(x, 7)), np.full_like(x, 7)
    assert schedules(ops.softmax, gles, x, window=window) == {"general"}
    ops.softmax(x, out=out, window=window)
    expected[window] = ops.softmax.reference(x)[window]
    np.testing.assert_array_max_ulp(out.numpy(), expected)


def test_nan_and_infinity_go_through_a_softmax_as_the_spec_says(gles):
    x = np.zeros((4, 333), np.float32)
    x[0, 200], x[1, 5], x[2, 1:], x[3] = np.nan, np.inf, -np.inf, -np.inf
    assert_array_equal(ops.softmax(x, device=gles), ops.softmax.reference(x))


def test_parts_of_a_row_agree_on_the_first_best(gles):
    op = opkiln.compile(
        "op best(x: f32[M, N]) -> (y: i32[M]) {\nfor m in M {\ny[m] = argmax(x[m, k] for k in N)\n}\n}"
    ).best
    x = drawn("f4", 1, 70_001)
    assert schedules(op, gles, x) == {"split"}
    for value, places in (99, [69_999, 30_001, 30_002]), (np.nan, [50_000, 40_000]):
        x[0, places] = value
        assert op(x, device=gles).tolist() == [min(places)]


def test_a_subscript_from_data_keeps_its_64_bits(gles):
    x = drawn("f4", 5, 3)
    assert_array_equal(ops.gather(x, np.int64([4, -5, 2]), device=gles), x[[4, -5, 2]])
    with pytest.raises(IndexError, match="gather"):
        ops.gather(x, np.int64([1 + 2**32]), device=gles)


def test_names_that_glsl_keeps_for_itself(gles):
    op = opkiln.compile("""
op gl_main(input: f32[length, words], filter: f32[words], sample: f32, shared: int) -> (output: f32[length]) {
    for buffer in length {
        let texture = sum(input[buffer, active] * filter[active] for active in words)
        let precise = texture * sample
        let climb = precise + shared
        let F16 = climb * climb
        output[buffer] = F16 + texture
    }
}
""").gl_main
    assert op(np.ones((2, 3), np.float32), np.float32([1, 2, 3]), 0.5, 1, device=gles).tolist() == [22, 22]


@pytest.mark.parametrize(
    ("spec", "name", "only"),
    [
        ("softmax", "softmax", []),
        ("movement", "pad", []),
        ("activation", "tanh", []),
        ("contraction", "matmul", ["--kernel", "contraction", "--builds", "2"]),
    ],
    ids=["softmax", "pad", "tanh", "matmul"],
)
def test_check_passes(gles, spec, name, only, capsys):
    arguments = [f"dsl/ops/{spec}.op", "--op", name, "--device", "gles", "--profile", "quick", "--jobs", "1"]
    assert main(["check", *arguments, *only]) == 0
    printed = capsys.readouterr().out
    assert "OpenGL ES" in printed
    assert f"{name}: ok" in printed


@pytest.mark.parametrize("shape", [(5, 333), (1, 70_001)])
def test_rows_whose_sums_overflow_are_summed_again(gles, shape):
    x = np.random.default_rng(0).uniform(1, 3, shape)
    huge = gles.tensor((x * 1e38).astype("f4"))
    standard = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    np.testing.assert_allclose(ops.layer_norm(huge).numpy(), standard, atol=1e-5)
    np.testing.assert_allclose(ops.reduce_mean(huge).numpy(), x.mean(1) * 1e38, rtol=1e-5)
