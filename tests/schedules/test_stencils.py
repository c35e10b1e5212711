"""The taps kernel gives what the reference does, at the border, in the interior, and where the two meet."""

from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln_runtime.steering import Steering, steer

specs = opkiln.load(Path(__file__).parent / "specs" / "stencils.op")


def pixels(*shape, dtype=np.uint8):
    """Runs of each extreme, so that every sum reaches the ends of its range."""
    random, limits = np.random.default_rng(shape), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    columns = values.reshape(-1, shape[-1])
    columns[:, 2:9], columns[:, 9:15] = limits.max, limits.min
    return values


CALLS = {
    "binomial": (pixels(9, 53),),
    "edges": (pixels(2, 7, 41, dtype=np.int8),),
    "darkest": (pixels(13, 75, dtype=np.uint16).reshape(13, 25, 3),),
    "life": (pixels(6, 50),),
    "smoothed": (pixels(2, 3, 70).astype(np.float32), 4),
    "halved": (pixels(6, 101), np.arange(1021, dtype=np.float32) / 4),
}


def assert_as_reference(op, *arguments):
    np.testing.assert_equal(op(*arguments), op.reference(*arguments))


def schedules(op, *arguments, **options):
    return [each.schedule for each in op.plan(*arguments, **options).kernels]


@pytest.mark.parametrize(("name", "gpu"), [*((name, False) for name in CALLS), ("binomial", True), ("halved", True)])
def test_each_kind_of_border(name, gpu):
    op = steer(getattr(specs, name), Steering(gpu))
    assert schedules(op, *CALLS[name]) == ["taps"]
    assert_as_reference(op, *CALLS[name])


@pytest.mark.parametrize("width", [1, 4, 19, 20, 21, 36, 37])
def test_a_row_may_have_no_interior_or_a_ragged_one(width):
    kernel = "binomial_taps_cpu"
    op = steer(specs.binomial, Steering(False, frozenset({kernel}), {(kernel, "VEC"): 16}))
    x = pixels(3, 40)[::-1, :width]
    assert schedules(op, x) == ["taps"]
    assert_as_reference(op, x)


@pytest.mark.parametrize(("first", "stop", "whole"), [(0, 96, 1), (8, 88, 1), (1, 89, 0), (0, 95, 0)])
def test_a_gpu_s_taps_share_aligned_vectors_where_rows_are_whole(first, stop, whole):
    x, op = opkiln.device().tensor(pixels(40, 96))[:, first:stop], steer(specs.binomial, Steering(True))
    assert f"-DWHOLE_ROWS={whole}" in op.plan(x).kernels[0].options
    np.testing.assert_array_equal(op(x).numpy(), specs.binomial.reference(x.numpy()))


@pytest.mark.parametrize("height", [1, 2, 3, 4, 5, 40])
def test_rows_go_in_pairs_whatever_their_number(height):
    kernel = "darkest_taps_cpu"
    x = pixels(height, 300, dtype=np.uint16).reshape(height, 100, 3)
    assert_as_reference(steer(specs.darkest, Steering(False, frozenset({kernel}))), x)
    assert_as_reference(specs.binomial, pixels(height, 300))


def test_a_window_has_the_border_of_the_whole():
    x, y = pixels(9, 90), np.zeros((9, 90), np.uint8)
    window = (slice(1, 8), slice(33, 90))
    assert schedules(specs.binomial, x, out=y, window=window) == ["taps"]
    specs.binomial(x, out=y, window=window)
    expected = np.zeros_like(y)
    expected[window] = specs.binomial.reference(x)[window]
    np.testing.assert_array_equal(y, expected)


def test_rows_that_are_not_dense_go_to_another_kernel():
    x = opkiln.device().tensor(pixels(9, 80))[:, ::2]
    assert schedules(specs.binomial, x) == ["stencil"]
    np.testing.assert_array_equal(specs.binomial(x).numpy(), specs.binomial.reference(x.numpy()))


def test_sums_of_bytes_are_taken_in_16_bits_with_literal_weights():
    text = specs.binomial.files("_binomial.cl")
    inside = text[text.index("void compute_inside") : text.index("void compute(")]
    assert " * (i16_v)6" in inside
    assert inside.count("const u8_v x_read") == 6 * 2, "two rows share their taps, and five columns two sums"
    assert not any(word in inside for word in ("i32_v", "i64_v", "gather", "table"))


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("boxed", np.float32), ("opened", np.uint8)])
def test_chained_stencils_are_one_launch_with_no_temp(name, dtype, gpu):
    op = steer(getattr(specs, name), Steering(gpu, frozenset({f"{name}_taps_{'gpu' if gpu else 'cpu'}"})))
    for shape in (2, 37, 88), (3, 21, 43), (1, 3, 2):
        x = pixels(*shape).astype(dtype)
        assert schedules(op, x) == ["taps"]
        assert op.plan(x).workspace_bytes == 0
        assert_as_reference(op, x)
    x, window = pixels(2, 37, 88).astype(dtype), np.s_[1:, 1:30, 9:]
    np.testing.assert_array_equal(op(x, window=window)[window], op.reference(x)[window])
    assert_as_reference(getattr(specs, name), x.transpose(0, 2, 1))


def test_a_stencil_may_read_a_tensor_without_axes():
    text = """op scaled(x: f32[H, W], gain: f32[]) -> (y: f32[H, W]) {
        for i in H, j in W { y[i, j] = gain[] * sum(x[i, clamp(j + b - 1, 0, W - 1)] for b in 3) }
    }"""
    op, arguments = opkiln.compile(text).scaled, (pixels(5, 70).astype(np.float32), np.array(2, np.float32))
    assert schedules(op, *arguments) == ["taps"]
    assert_as_reference(op, *arguments)
