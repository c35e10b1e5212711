import itertools
import math
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional

from opkiln import ArgumentError, ops
from tests.ops.drawing import FLOATS, INTEGERS, LAYOUTS, NUMBERS, QUANTIZED, both_ways, by_kernel, matrix
from tests.ops.expecting import assert_holds, assert_same_bits, each, laid_out, quantization, real, stored


class Sliding(NamedTuple):
    kernel: tuple
    stride: tuple
    pad: tuple
    ceil_mode: bool
    dilation: tuple


def drawn(run, draw, type_, rank):
    """Images with their channels on axis 1, and a way to slide over them."""
    if run is by_kernel:
        kernel, stride, dilation, ceil_mode = (2, 3, 3)[-rank:], (1, 2, 2)[-rank:], (1, 2, 1)[-rank:], True
    else:
        kernel, stride, dilation = (draw.integers(rank, 1, most) for most in (3, 3, 2))
        ceil_mode = draw.choice(True, False)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    pad = tuple(draw.integer(0, each - 1) for each in reach * 2)
    sizes = [each + draw.integer(1, 3) for each in reach]
    sizes[-1] += draw.choice(0, 33) if rank < 3 else 0
    x = draw.tensor(type_, (draw.integer(1, 2), draw.length(), *sizes), special=draw.choice(False, True))
    return x, Sliding(kernel, stride, pad, ceil_mode, dilation)


def windows_along(size, kernel, stride, before, after, ceil_mode, dilation):
    """Each window's positions, but for those past the padding."""
    reach = (kernel - 1) * dilation + 1
    last = size + after - reach + (stride - 1 if ceil_mode else 0)
    starts = range(-before, min(last, size - 1) + 1, stride)
    return [range(start, min(start + reach, size + after), dilation) for start in starts]


def pooled(values, sliding, pool):
    """`pool(elements, padded size, their flat positions)` of each window, with the elements on the last axis."""
    kernel, stride, pad, ceil_mode, dilation = sliding
    sizes = values.shape[2:]
    axes = [
        windows_along(size, kernel[d], stride[d], pad[d], pad[d + len(sizes)], ceil_mode, dilation[d])
        for d, size in enumerate(sizes)
    ]
    results = []
    for window in itertools.product(*axes):
        inside = [[p for p in positions if 0 <= p < size] for positions, size in zip(window, sizes, strict=True)]
        flat = np.ravel_multi_index(np.ix_(*inside), sizes).ravel()
        results.append(pool(values.reshape(*values.shape[:2], -1)[..., flat], math.prod(map(len, window)), flat))
    return np.stack(results, axis=-1).reshape(*values.shape[:2], *map(len, axes))


def mean(elements, count):
    total = elements.sum(-1)
    return each(lambda value: round(Fraction(value, count)), total) if elements.dtype == object else total / count


@matrix(
    rank=(1, 2, 3),
    type_=NUMBERS,
    layout=LAYOUTS,
    kernels=[(2, "f16", "NHWC"), (2, "i8", "NCHW"), (1, "qu8", "NHWC"), (3, "i16", "NHWC")],
    examples=4,
)
def test_max(run, draw, rank, type_, layout):
    x, sliding = drawn(run, draw, type_, rank)
    expected = pooled(real(x), sliding, lambda elements, *_: elements.max(-1))
    actual = run(f"max_pool{rank}d", laid_out(x, layout), layout=layout, **sliding._asdict())
    assert_holds(actual, laid_out(expected, layout), type_, quantization(x))


@matrix(
    rank=(1, 2, 3),
    type_=NUMBERS,
    count_pad=(False, True),
    kernels=[(2, "qu8", False), (2, "u8", True), (2, "bf16", True), (1, "i64", False)],
    examples=4,
)
def test_average(run, draw, rank, type_, count_pad):
    x, sliding = drawn(run, draw, type_, rank)
    layout = "NHWC" if run is by_kernel else draw.choice(*LAYOUTS)
    expected = pooled(real(x), sliding, lambda elements, padded, at: mean(elements, padded if count_pad else len(at)))
    actual = run(f"avg_pool{rank}d", laid_out(x, layout), layout=layout, count_pad=count_pad, **sliding._asdict())
    assert_holds(actual, laid_out(expected, layout), type_, quantization(x), size=4)


@matrix(type_=FLOATS, layout=LAYOUTS, count_pad=(False, True), kernels=[("f32", "NCHW", False)])
def test_l2(run, draw, type_, layout, count_pad):
    x, sliding = drawn(run, draw, type_, 2)
    squares = pooled(
        real(x) ** 2, sliding, lambda elements, padded, at: mean(elements, padded if count_pad else len(at))
    )
    actual = run("l2_pool2d", laid_out(x, layout), layout=layout, count_pad=count_pad, **sliding._asdict())
    assert_holds(actual, laid_out(np.sqrt(squares), layout), type_)


@matrix(type_=FLOATS, layout=LAYOUTS, p=(1, 2, 3), kernels=[], examples=4)
def test_lp(run, draw, type_, layout, p):
    x, sliding = drawn(run, draw, type_, 2)
    expected = pooled(real(x), sliding, lambda elements, *_: np.linalg.norm(elements, p, axis=-1))
    actual = run("lp_pool2d", laid_out(x, layout), layout=layout, p=p, **sliding._asdict())
    assert_holds(actual, laid_out(expected, layout), type_)


@matrix(type_=NUMBERS, layout=LAYOUTS, kernels=[("f16", "NHWC"), ("qi8", "NCHW"), ("u64", "NCHW")])
def test_global_average(run, draw, type_, layout):
    x = draw.tensor(type_, (draw.integer(1, 2), draw.length(), *draw.integers(2, 1, 7)))
    flat = real(x).reshape(*stored(x).shape[:2], -1)
    expected = mean(flat, flat.shape[-1])[..., None, None]
    actual = run("global_avg_pool2d", laid_out(x, layout), layout)
    assert_holds(actual, laid_out(expected, layout), type_, quantization(x), size=4)


@matrix(type_=NUMBERS, layout=LAYOUTS, kernels=[("f16", "NHWC"), ("u8", "NCHW")])
def test_max_with_indices(run, draw, type_, layout):
    x, sliding = drawn(run, draw, type_, 2)
    values = pooled(real(x), sliding, lambda elements, *_: elements.max(-1))
    indices = pooled(real(x), sliding, lambda elements, _, at: at[elements.argmax(-1)])
    actual = run("max_pool2d_with_indices", laid_out(x, layout), layout=layout, **sliding._asdict())
    assert_holds(actual.y, laid_out(values, layout), type_, quantization(x))
    assert_holds(actual.indices, laid_out(indices, layout), "i64")


@matrix(type_=NUMBERS, layout=LAYOUTS, kernels=[("f16", "NHWC"), ("qu8", "NCHW")])
def test_unpool_lets_the_later_value_win(run, draw, type_, layout):
    shape, size = draw.integers(4, 1, 3), draw.integers(2, 1, 5)
    x, indices = draw.tensor(type_, shape, special=True), draw.random.integers(0, math.prod(size), shape)
    expected = np.full((*shape[:2], *size), x.zero_point if type_ in QUANTIZED else 0, stored(x).dtype)
    for at in np.ndindex(shape):
        expected[(*at[:2], *divmod(indices[at], size[1]))] = stored(x)[at]
    actual = run("max_unpool2d", laid_out(x, layout), laid_out(indices, layout), (2, 2), size=size, layout=layout)
    assert_same_bits(actual, laid_out(expected, layout))


@matrix(ceil_mode=(False, True), kernels=[], examples=25)
def test_against_torch(run, draw, ceil_mode):
    kernel, stride = draw.integers(2, 1, 4), draw.integers(2, 1, 4)
    pad = tuple(draw.integer(0, each // 2) for each in kernel)
    x = draw.tensor("f64", (1, 2, *draw.integers(2, 4, 9)))
    theirs, ours = (torch.tensor(x), kernel, stride, pad), (x, kernel, stride, pad * 2, ceil_mode)
    for count_pad in (False, True):
        expected = functional.avg_pool2d(*theirs, ceil_mode, count_pad).numpy()
        assert_holds(run("avg_pool2d", *ours, count_pad=count_pad), expected, "f64", size=4)
    values, indices = functional.max_pool2d(*theirs, ceil_mode=ceil_mode, return_indices=True)
    actual = run("max_pool2d_with_indices", *ours)
    assert_same_bits(actual.y, values.numpy())
    assert_same_bits(actual.indices, indices.numpy())


@both_ways
def test_unpool_infers_its_size_as_torch_does(run):
    x = torch.tensor(np.random.default_rng(0).random((1, 2, 5, 7), np.float32))
    values, indices = functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    actual = run("max_unpool2d", values.numpy(), indices.numpy(), (3, 3), (2, 2), (1, 1, 1, 1))
    assert_same_bits(actual, functional.max_unpool2d(values, indices, 3, 2, 1).numpy())


@both_ways
@pytest.mark.parametrize("index", [-1, 4, 2**32])
def test_unpool_refuses_an_index_outside_the_image(run, index):
    with pytest.raises(IndexError, match="outside the image"):
        run("max_unpool2d", np.float32([[1]]), np.int64([[index]]), (2, 2))


@pytest.mark.parametrize("type_", ["f32", *INTEGERS[:2]])
def test_a_dilated_window_may_miss_the_image(type_):
    x = np.ones((1, 1), {"f32": np.float32, "i8": np.int8, "i16": np.int16}[type_])
    sliding = {"kernel": (1, 2), "pad": (0, 1, 0, 1), "dilation": (1, 2)}
    values, indices = ops.max_pool2d_with_indices.reference(x, **sliding)
    lowest = -np.inf if type_ == "f32" else np.iinfo(x.dtype).min
    assert (values.item(), indices.item()) == (lowest, -1)
    assert ops.max_pool2d.reference(x, **sliding).item() == lowest
    assert ops.avg_pool2d.reference(x, **sliding).item() == 0


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "l2_pool2d", "max_pool2d_with_indices"])
@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((0, 4), {}, "image is empty"),
        ((4, 4), {"pad": (0, 0, 0, 2)}, "pad must be smaller"),
        ((4, 4), {"dilation": (4, 1)}, "kernel exceeds"),
    ],
)
def test_impossible_windows_are_refused(name, shape, options, message):
    with pytest.raises(ArgumentError, match=message):
        getattr(ops, name)(np.zeros(shape, np.float32), (2, 2), **options)


@pytest.mark.parametrize("pool", [ops.global_avg_pool2d, partial(ops.avg_pool2d, kernel=2)])
def test_any_of_a_vectors_lanes_may_overflow(pool):
    huge = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(bool).ravel()
    channels = np.where(huge, np.float32(3e38), np.float32(1))
    x = np.broadcast_to(channels, (3, 2, 2, channels.size)).copy()
    np.testing.assert_allclose(pool(x, layout="NHWC"), x[:, :1, :1], rtol=1e-6)
