"""Inputs of the kinds that broke other libraries, tried in every operator where the kind can occur."""

import numpy as np
import pytest

import opkiln
from opkiln import ops
from opkiln_runtime.host import HostTensor
from tests.ops.drawing import both_ways
from tests.ops.expecting import assert_holds, assert_same_bits, real

inf, nan = np.inf, np.nan
f32 = np.float32
ROW_OF_TWO = {"kernel": (1, 2), "stride": (1, 2), "pad": (0, 1, 0, 1)}


@both_ways
@pytest.mark.parametrize("length", [40, 5000, 300_000])
def test_softmax_of_a_long_row_that_is_masked_but_for_its_end(run, length):
    x = np.full(length, -inf, f32)
    x[-2:] = 0
    assert_holds(run("softmax", x), np.where(x == 0, 0.5, 0), "f32")
    assert_holds(run("log_softmax", x), np.where(x == 0, -np.log(2), -inf), "f32")


@both_ways
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_without_a_softmax_is_nan_and_spoils_no_other(run, name, axis):
    x = np.zeros((4, 40), f32)
    x[0], x[1, 7], x[2, 39] = -inf, inf, nan
    expected = np.full(x.shape, nan)
    expected[3] = 1 / 40 if name == "softmax" else -np.log(40)
    assert_holds(run(name, np.moveaxis(x, 1, axis).copy(), axis), np.moveaxis(expected, 1, axis), "f32")


@both_ways
def test_softmax_of_scores_far_apart(run):
    assert_holds(run("softmax", f32([500, 500, -500])), [0.5, 0.5, 0], "f32")
    assert_holds(run("log_softmax", f32([0, -200])), [0, -200], "f32")
    assert_holds(run("log_softmax", f32([0, -20])), [-np.log1p(np.exp(-20)), -20], "f32")


@both_ways
def test_half_precision_sums_are_kept_in_f32(run):
    x = np.ones(3001, np.float16)
    assert_holds(run("softmax", x), np.full(3001, 1 / 3001), "f16")
    assert_holds(run("reduce_mean", x * 100), 100, "f16")
    assert_holds(run("cumsum", x), np.arange(1, 3002), "f16")
    assert_holds(run("rms_norm", x * 300), np.ones(3001), "f16")


@both_ways
def test_padding_never_wins(run):
    x = f32([[-7, -3, -9, -5]])
    assert run("max_pool2d", x, **ROW_OF_TWO).tolist() == [[-7, -3, -5]]
    assert run("max_pool2d_with_indices", x, **ROW_OF_TWO).indices.tolist() == [[0, 1, 3]]
    assert run("max_pool1d", x, [2], pad=(1, 1)).tolist() == [[-7, -3, -5]]


@both_ways
def test_nan_wins_in_any_position(run):
    x = np.where(np.eye(4), nan, 1).astype(f32)
    assert np.isnan(run("max_pool2d", x.reshape(4, 2, 2), (2, 2))).all()
    values, indices = run("max_pool2d_with_indices", x.reshape(4, 2, 2), (2, 2))
    assert np.isnan(values).all()
    assert indices.ravel().tolist() == run("argmax", x).tolist() == run("argmin", x).tolist() == [0, 1, 2, 3]
    assert np.isnan([run("reduce_max", x), run("reduce_min", x)]).all()


@both_ways
def test_a_window_of_minus_infinity_gives_its_first_real_position(run):
    x = np.full((1, 4), -inf, f32)
    values, indices = run("max_pool2d_with_indices", x, **ROW_OF_TWO)
    assert (values.tolist(), indices.tolist()) == ([[-inf] * 3], [[0, 1, 3]])
    assert run("argmax", x).tolist() == run("argmin", -x).tolist() == [0]


@both_ways
def test_no_window_starts_in_the_padding(run):
    x = f32([[3, 8, 5]])
    assert run("max_pool2d", x, **ROW_OF_TWO, ceil_mode=True).tolist() == [[3, 8]]
    assert run("avg_pool2d", x, **ROW_OF_TWO, ceil_mode=True).tolist() == [[3, 6.5]]


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_pooling_a_narrow_image_writes_nothing_past_its_rows(name):
    device = opkiln.device()
    codes = np.random.default_rng(0).integers(-128, 128, (1, 2, 4, 6), np.int8)
    canvas = device.tensor(np.full((1, 2, 2, 32), 99, np.int8), scale=0.5, zero_point=2)
    getattr(ops, name)(device.tensor(codes, scale=0.5, zero_point=2), (2, 2), out=canvas[..., :3])
    windows = real(HostTensor(codes, "qi8", 0.5, 2)).reshape(1, 2, 2, 2, 3, 2)
    expected = windows.max((3, 5)) if name == "max_pool2d" else windows.mean((3, 5))
    assert_holds(canvas.numpy()[..., :3], expected, "qi8", (0.5, 2))
    assert (canvas.numpy()[..., 3:] == 99).all()


@both_ways
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division_floors_and_never_traps(run, dtype):
    lowest = np.iinfo(dtype).min
    a, b = np.array([-7, lowest, 5, lowest], dtype), np.array([2, -1, 0, 0], dtype)
    assert run("floor_div", a, b).tolist() == [-4, lowest, 0, 0]
    assert run("mod", a, b).tolist() == [1, 0, 0, 0]


@both_ways
def test_powers_of_negative_numbers_and_of_zero(run):
    assert_holds(run("power", f32([-2, 0, -2] * 7), f32([3, 0, 0.5] * 7)), [-8, 1, nan] * 7, "f32")


@both_ways
@pytest.mark.parametrize(
    ("name", "options", "limits"),
    [
        ("tanh", {}, lambda size: (1, -1)),
        ("sigmoid", {}, lambda size: (1, 0)),
        ("gelu", {}, lambda size: (size, 0)),
        ("gelu", {"approximate": True}, lambda size: (size, 0)),
        ("silu", {}, lambda size: (size, 0)),
        ("softplus", {}, lambda size: (size, 0)),
        ("hard_swish", {}, lambda size: (size, 0)),
        ("elu", {}, lambda size: (size, -1)),
    ],
)
def test_activations_of_large_values(run, name, options, limits):
    for size in (60, 300, 3e38):
        actual = run(name, f32([size, -size] * 10), **options)
        np.testing.assert_allclose(actual, limits(size) * 10, rtol=1e-6, atol=1e-20)


@both_ways
def test_nan_passes_through_comparisons(run):
    a, b = f32([nan, 1] * 10), f32([1, nan] * 10)
    assert np.isnan([run("maximum", a, b), run("minimum", a, b)]).all()
    for name in ("relu", "clip", "leaky_relu", "elu", "softplus", "hard_swish"):
        assert np.isnan(run(name, np.full(20, nan, f32))).all(), name


@both_ways
def test_layer_norm_far_from_zero(run):
    actual = run("layer_norm", f32([29999, 30000, 30002, 30003]))
    assert_holds(actual, np.array([-2, -1, 1, 2]) / np.sqrt(2.5 + 1e-5), "f32")


@both_ways
@pytest.mark.parametrize("size", [7, 11])
def test_nearest_indices_are_exact(run, size):
    actual = run("resize", np.arange(26, dtype=f32)[None], (1, size), "nearest")
    assert actual.tolist() == [[(2 * i + 1) * 26 // (2 * size) for i in range(size)]]


@both_ways
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_corner_aligned_resize_to_one_pixel(run, method):
    assert run("resize", f32([[4, 5], [6, 7]]), (1, 1), method, "corners").tolist() == [[4]]


@both_ways
def test_boxes_that_are_flipped_outside_or_nan(run):
    x = f32([[1, 2], [3, 4]]).reshape(1, 2, 2, 1)
    boxes = f32([[1, 1, 0, 0], [2, 2, 3, 3], [nan, 0, 1, 1], [0, 0, 1, nan], [-inf, 0, inf, 1], [1e30, 0, -1e30, 1]])
    actual = run("crop_resize", x, boxes, np.zeros(6, np.int32), (2, 2), outside=9.0)
    assert actual.reshape(6, 4).tolist() == [[4, 3, 2, 1]] + [[9] * 4] * 5


@both_ways
@pytest.mark.parametrize("batch", [1, -1])
@pytest.mark.parametrize("box", [(0, 0, 1, 1), (2, 2, 3, 3)], ids=["inside", "outside"])
def test_a_batch_index_out_of_range(run, batch, box):
    with pytest.raises(IndexError, match="batch index"):
        run("crop_resize", np.zeros((1, 2, 2, 1), f32), f32([box]), np.int32([batch]), (2, 2))


@both_ways
def test_permute_is_not_its_inverse(run):
    x = np.arange(24, dtype=f32).reshape(2, 3, 4)
    assert_same_bits(run("permute", x, (1, 2, 0)), x.transpose(1, 2, 0))


@both_ways
def test_fortran_order_and_negative_strides(run):
    a, b = np.random.default_rng(0).random((2, 5, 19), f32)
    assert_same_bits(run("add", a, np.asfortranarray(b)), a + b)
    assert_same_bits(run("add", a[::-1], b[:, ::-1]), a[::-1] + b[:, ::-1])
    assert_same_bits(run("reshape", np.asfortranarray(a), (-1,)), a.ravel())
    assert_same_bits(run("reduce_max", a[::-1, ::-2].T), a[::-1, ::-2].max(0))


@pytest.mark.parametrize("length", [1, 17, 1001])
def test_in_place_add_touches_each_element_once(length):
    x = np.arange(length, dtype=f32)
    tensor = opkiln.device().tensor(x.copy())
    ops.add(tensor, tensor, out=tensor)
    assert_same_bits(tensor.numpy(), 2 * x)


@pytest.mark.parametrize(
    ("name", "shape", "arguments", "result"),
    [
        ("softmax", (0, 3), [], (0, 3)),
        ("softmax", (3, 0), [], (3, 0)),
        ("log_softmax", (3, 0), [], (3, 0)),
        ("add", (0, 1), [np.zeros(3, f32)], (0, 3)),
        ("relu", (2, 0), [], (2, 0)),
        ("reduce_mean", (0, 3), [], (0,)),
        ("argmax", (0, 0), [], (0,)),
        ("cumsum", (3, 0), [], (3, 0)),
        ("max_pool2d", (0, 2, 4, 4), [(2, 2)], (0, 2, 2, 2)),
        ("global_avg_pool2d", (2, 0, 4, 4), [], (2, 0, 1, 1)),
        ("layer_norm", (3, 0), [], (3, 0)),
        ("group_norm", (0, 2, 3), [1], (0, 2, 3)),
        ("lrn", (1, 0, 2, 2), [3], (1, 0, 2, 2)),
        ("reshape", (0, 3), [(3, -1)], (3, 0)),
        ("permute", (0, 3), [(1, 0)], (3, 0)),
        ("pad", (0, 3), [(0, 1), (0, 1), 0, "reflect"], (0, 5)),
        ("slice", (4,), [(3,), (1,)], (0,)),
        ("gather", (3, 2), [np.zeros(0, np.int32)], (0, 2)),
        ("space_to_batch", (0, 1, 2, 2), [(2, 2)], (0, 1, 1, 1)),
        ("upsample_zeros", (0, 2), [(2, 2)], (0, 3)),
        ("crop_resize", (1, 2, 2, 3), [np.zeros((0, 4), f32), np.zeros(0, np.int32), (2, 2)], (0, 2, 2, 3)),
        ("resize", (2, 2), [(0, 3)], (0, 3)),
    ],
)
def test_an_empty_result_has_its_shape_and_launches_nothing(name, shape, arguments, result):
    op, x = getattr(ops, name), np.zeros(shape, f32)
    assert op(x, *arguments).shape == op.reference(x, *arguments).shape == result
    assert not op.plan(x, *arguments).kernels


@both_ways
def test_quantizing_rounds_to_even_and_clamps(run):
    x = f32([0.5, 1.5, 2.5, 1e10, -1e10, inf, -inf, nan] * 3)
    actual = run("quantize", x, out_scale=1.0, out_zero_point=0, dtype="qi8")
    assert actual.tolist() == [0, 2, 2, 127, -128, 127, -128, 0] * 3
