import numpy as np
import pytest
import torch
from torch.nn import functional

from opkiln import ArgumentError, ops
from tests.ops.drawing import FLOATS, LAYOUTS, both_ways, matrix
from tests.ops.expecting import assert_holds, laid_out, real


def assert_transforms(actual, signal, axis, inverse, type_):
    expected = (np.fft.ifft if inverse else np.fft.fft)(signal, axis=axis)
    # A fast transform's error is relative to the size of a typical bin.
    size = np.sqrt(np.mean(np.abs(expected) ** 2, axis=axis, keepdims=True))
    assert_holds(actual.real, expected.real, type_, size=size)
    assert_holds(actual.imag, expected.imag, type_, size=size)


@matrix([("f32", True)], examples=4, type_=FLOATS, inverse=(False, True))
def test_fft(run, draw, type_, inverse):
    shape = list(draw.shape())
    axis = draw.axis(shape)
    shape[axis] = draw.choice(60, 1, 2, 7, 8, 9, 11, 14, 25, 26, 48)
    re, im = draw.tensor(type_, shape), draw.tensor(type_, shape)
    assert_transforms(run("fft", re, im, axis, inverse), real(re) + 1j * real(im), axis, inverse, type_)


@pytest.mark.parametrize("length", [343, 625, 2187, 2 * 3 * 5 * 7 * 16, 1 << 17, 1009, 65537])
def test_long_real_signals_stay_accurate(length):
    signal = np.random.default_rng(length).standard_normal(length).astype("f4")
    assert_transforms(ops.fft(signal), real(signal), -1, False, "f32")


def test_the_passes_grow_with_the_logarithm_of_the_length():
    short, long = (len(ops.fft.plan(np.zeros(4**power, "f4")).kernels) for power in (9, 11))
    assert long - short == 2
    short, long = (len(ops.fft.plan(np.zeros(prime, "f4")).kernels) for prime in (65537, 4 * 65537))
    assert long - short == 2 + 2  # The filter's passes have radix 2, and those of the two transforms radix 4.


@pytest.mark.parametrize("inverse", [False, True])
def test_every_short_length(inverse):
    for length in range(1, 70):
        re, im = np.random.default_rng(length).standard_normal((2, 16, length), "f4")
        assert_transforms(ops.fft(re, im, inverse=inverse), real(re) + 1j * real(im), -1, inverse, "f32")


def test_rows_that_fit_on_chip_take_no_workspace_of_their_own():
    few, many = (ops.fft.plan(np.zeros((rows, 1024), "f4")) for rows in (256, 1024))
    assert [each.schedule for each in many.kernels] == ["map", "recurrence"]
    assert few.workspace_bytes == many.workspace_bytes == 2 * 1024 * 4


def test_an_empty_axis_is_refused():
    with pytest.raises(ArgumentError, match="empty"):
        ops.fft(np.zeros(0, "f4"))


@matrix(["NCHW"], layout=LAYOUTS)
def test_fft_conv2d(run, draw, layout):
    top, left, bottom, right = pad = draw.integers(4, 0, 5)
    rows, columns, channels, filters = draw.integer(1, 12), draw.integer(1, 12), draw.integer(1, 4), draw.integer(1, 4)
    kernel = draw.integer(1, top + rows + bottom), draw.integer(1, left + columns + right)
    x, w = draw.tensor("f32", (2, channels, rows, columns)), draw.tensor("f32", (filters, channels, *kernel))
    bias = draw.tensor("f32", (filters,))
    padded = functional.pad(torch.from_numpy(real(x)), (left, right, top, bottom))
    expected = functional.conv2d(padded, torch.from_numpy(real(w)), torch.from_numpy(real(bias))).numpy()
    size = np.abs(x).max() * np.sqrt((w**2).sum(axis=(1, 2, 3)).max())
    assert_holds(
        run("fft_conv2d", laid_out(x, layout), w, bias, pad, layout), laid_out(expected, layout), "f32", size=size
    )


@both_ways
def test_fft_conv2d_refuses_what_conv2d_does(run):
    with pytest.raises(ArgumentError, match="exceeds the padded image"):
        run("fft_conv2d", np.zeros((1, 1, 3, 3), "f4"), np.zeros((1, 1, 4, 1), "f4"))
    with pytest.raises(ArgumentError, match="channels"):
        run("fft_conv2d", np.zeros((1, 2, 3, 3), "f4"), np.zeros((1, 1, 1, 1), "f4"))
