import math
from fractions import Fraction

import numpy as np
import torch
from torch.nn import functional

from opkiln import ops
from tests.ops.drawing import INTEGERS, LAYOUTS, NUMBERS, by_reference, matrix
from tests.ops.expecting import assert_holds, assert_same_bits, laid_out, quantization, real, stored

HALF = Fraction(1, 2)
SAMPLINGS = {
    "center": lambda i, count, length: (i + HALF) * length / count - HALF,
    "top_left": lambda i, count, length: Fraction(i * length, count),
    "corners": lambda i, count, length: Fraction(i * (length - 1), max(count - 1, 1)),
}
NEAREST = {
    "half_up": lambda position: math.floor(position + HALF),
    "half_down": lambda position: math.ceil(position - HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def positions(sampling, count, length):
    return [min(max(SAMPLINGS[sampling](i, count, length), 0), length - 1) for i in range(count)]


def tent(position, length):
    """The weight of each source pixel in a linear blend."""
    return [float(max(1 - abs(position - pixel), 0)) for pixel in range(length)]


def assert_blended(actual, expected, x, type_):
    size = np.abs(real(x)).max()
    if type_ in INTEGERS:
        working = np.float32 if stored(x).itemsize < 4 else np.float64
        assert (actual.dtype, actual.shape) == (x.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=0.5 + 8 * np.finfo(working).eps * size)
    else:
        assert_holds(actual, expected, type_, quantization(x), size)


@matrix(type_=NUMBERS, kernels=["u8", "qi16"])
def test_crop(run, draw, type_):
    x = draw.tensor(type_, draw.shape(4, 4))
    start, end, batch = draw.integers(2, -2, 5), draw.integers(2, -2, 5), draw.integer(0, len(stored(x)) - 1)
    padded = np.pad(real(x)[batch].astype(float), [(2, 6), (2, 6), (0, 0)], constant_values=-1.5)
    rows, columns = (np.linspace(a, b, abs(b - a) + 1).round().astype(int) + 2 for a, b in zip(start, end, strict=True))
    assert_holds(run("crop", x, start, end, batch, -1.5), padded[np.ix_(rows, columns)], "f32")


@matrix(type_=NUMBERS, method=("bilinear", "nearest"), kernels=[("u8", "bilinear"), ("f16", "nearest")])
def test_crop_resize(run, draw, type_, method):
    x = draw.tensor(type_, draw.shape(4, 4))
    images, height, width, channels = stored(x).shape
    # Eighths, and sizes of 2^n + 1, put every sample on an exact f32, so none is in doubt at an edge or a tie.
    boxes = (draw.random.integers(-2, 11, (4, 4)) / 8).astype(np.float32)
    batch, size = draw.random.integers(0, images, 4, np.int32), (draw.choice(3, 1, 5), draw.choice(5, 1, 2))
    expected = np.full((4, *size, channels), 2.5)
    for k, i, j in np.ndindex(4, *size):
        row, column = (
            np.interp(step / (count - 1) if count > 1 else 0.5, (0, 1), boxes[k, axis::2]) * (length - 1)
            for axis, (step, count, length) in enumerate([(i, size[0], height), (j, size[1], width)])
        )
        if 0 <= row <= height - 1 and 0 <= column <= width - 1:
            if method == "nearest":
                row, column = math.floor(row + 0.5), math.floor(column + 0.5)
            image = real(x)[batch[k]].astype(float)
            expected[k, i, j] = np.einsum("h,w,hwc", tent(row, height), tent(column, width), image)
    actual = run("crop_resize", x, boxes, batch, size, method, 2.5)
    assert_holds(actual, expected, "f32", size=float(np.abs(real(x)).max()))


def test_a_box_on_the_edge_never_falls_outside():
    x = np.ones((1, 26, 47, 1), np.float32)
    boxes = np.float32([[0, 0, 1, 1], [1, 1, 0, 0], [0.1, 0.3, 1, 1], [1, 1, 0.7, 0.9]])
    for count in range(1, 60):
        actual = ops.crop_resize(x, boxes, np.zeros(4, np.int32), (count, count), outside=-1.0)
        np.testing.assert_allclose(actual, 1, rtol=1e-6)


def test_any_number_of_boxes_is_one_launch():
    x, boxes = np.zeros((2, 8, 8, 3), np.uint8), np.zeros((1000, 4), np.float32)
    plan = ops.crop_resize.plan(x, boxes, np.zeros(1000, np.int32), (7, 7))
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)


def resizable(draw, type_):
    return draw.tensor(type_, draw.shape(4, 4)), (draw.integer(1, 9), draw.choice(4, 1, 7, 32))


@matrix(type_=NUMBERS, sampling=SAMPLINGS, kernels=[("u8", "center"), ("f16", "corners")], examples=4)
def test_nearest(run, draw, type_, sampling):
    x, size = resizable(draw, type_)
    choices = [("NHWC", None)] + [("NCHW", each) for each in NEAREST if run is by_reference]
    for layout, nearest in choices:
        pick = NEAREST[nearest or ("floor" if sampling == "top_left" else "half_up")]
        rows, columns = (
            [*map(pick, positions(sampling, *pair))] for pair in zip(size, stored(x).shape[2:], strict=True)
        )
        actual = run("resize", laid_out(x, layout), size, "nearest", sampling, layout, nearest)
        assert_same_bits(actual, laid_out(stored(x)[:, :, rows][..., columns], layout))


@matrix(
    type_=NUMBERS,
    sampling=SAMPLINGS,
    layout=LAYOUTS,
    kernels=[("u8", "center", "NHWC"), ("qi8", "top_left", "NCHW"), ("i32", "corners", "NHWC")],
    examples=3,
)
def test_bilinear(run, draw, type_, sampling, layout):
    x, size = resizable(draw, type_)
    rows, columns = (
        [tent(position, length) for position in positions(sampling, count, length)]
        for count, length in zip(size, stored(x).shape[2:], strict=True)
    )
    expected = np.array(rows) @ real(x).astype(float) @ np.array(columns).T
    actual = run("resize", laid_out(x, layout), size, "bilinear", sampling, layout)
    assert_blended(actual, laid_out(expected, layout), x, type_)


@matrix(type_=NUMBERS, layout=LAYOUTS, kernels=[("u8", "NHWC"), ("f32", "NCHW")], examples=4)
def test_area(run, draw, type_, layout):
    x, size = resizable(draw, type_)
    images, channels, height, width = stored(x).shape
    fine = real(x).astype(np.longdouble).repeat(size[0], 2).repeat(size[1], 3)
    expected = fine.reshape(images, channels, size[0], height, size[1], width).mean((3, 5)).astype(float)
    actual = run("resize", laid_out(x, layout), size, "area", layout=layout)
    assert_blended(actual, laid_out(expected, layout), x, type_)


@matrix(sampling=("center", "corners"), kernels=[], examples=15)
def test_bilinear_against_torch(run, draw, sampling):
    x, size = resizable(draw, "f64")
    expected = functional.interpolate(torch.tensor(x), size, mode="bilinear", align_corners=sampling == "corners")
    np.testing.assert_allclose(run("resize", x, size, sampling=sampling), expected.numpy(), atol=1e-12)


def test_resizing_to_the_same_size_changes_nothing():
    x = np.float32([[1, np.inf, 3], [np.nan, 5, -np.inf]])
    for method in ("nearest", "bilinear", "area"):
        np.testing.assert_array_equal(ops.resize(x, x.shape, method), x)
