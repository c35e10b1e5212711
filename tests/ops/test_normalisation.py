import numpy as np
import pytest
import torch
from torch.nn import functional

from opkiln import ArgumentError, ops
from tests.ops.activations import ACTIVATIONS, SCALARS, activated
from tests.ops.drawing import FLOATS, LAYOUTS, both_ways, matrix
from tests.ops.expecting import assert_holds, laid_out, real

GIVEN = ("both", "weight", "bias", "neither")


def affine(draw, type_, length, given):
    return [draw.tensor(type_, (length,)) if given in (name, "both") else None for name in ("weight", "bias")]


def in_torch(*tensors):
    return [None if x is None else torch.tensor(real(x)) for x in tensors]


@matrix(type_=FLOATS, given=GIVEN, kernels=[("f16", "both"), ("f32", "neither")])
def test_batch_norm(run, draw, type_, given):
    shape = draw.shape(2, 4)
    x, axis = draw.tensor(type_, shape), draw.axis(shape)
    statistics = draw.tensor(type_, (shape[axis],)), draw.tensor(type_, (shape[axis],), low=0.5)
    arguments = (*statistics, *affine(draw, type_, shape[axis], given))
    expected = functional.batch_norm(*in_torch(np.moveaxis(x, axis, 1), *arguments), eps=1e-3).numpy()
    assert_holds(run("batch_norm", x, *arguments, axis=axis), np.moveaxis(expected, 1, axis), type_, size=8)


@matrix(name=[name for name in ACTIVATIONS if name not in ("sqrt", "log")], kernels=["clip"], examples=2)
def test_batch_norm_fuses_an_activation(run, draw, name):
    x, mean, var = draw.tensor("f32", (2, 3, 19)), draw.tensor("f32", (3,)), draw.tensor("f32", (3,), low=2.0)
    scalars = SCALARS.get(name, ())
    options = {"activation": name, **dict(zip(("alpha", "activation_beta"), scalars, strict=False))}
    expected = activated(functional.batch_norm(*in_torch(x, mean, var), eps=1e-3).numpy(), name, *scalars)
    assert_holds(run("batch_norm", x, mean, var, **options), expected, "f32", size=8)
    assert len(ops.batch_norm.plan(x, mean, var, **options).kernels) == 1


@matrix(type_=FLOATS, given=GIVEN, kernels=[("bf16", "both"), ("f64", "bias")])
def test_layer_norm(run, draw, type_, given):
    x = draw.tensor(type_, draw.shape(), special=draw.choice(False, True))
    weight, bias = affine(draw, type_, x.shape[-1], given)
    expected = functional.layer_norm(*in_torch(x), x.shape[-1:], *in_torch(weight, bias)).numpy()
    assert_holds(run("layer_norm", x, weight, bias), expected, type_, size=32)


@matrix(type_=FLOATS, kernels=["f16"])
def test_row_statistics(run, draw, type_):
    x = draw.tensor(type_, draw.shape())
    mean, var = real(x).mean(-1), real(x).var(-1)
    statistics = run("layer_norm_stats", x)
    assert_holds(statistics.average, mean, type_, size=4)
    assert_holds(statistics.inv_std, (var + 1e-5) ** -0.5, type_)
    expected = (real(x) - mean[..., None]) / np.sqrt(var[..., None] + 1e-8)
    assert_holds(run("mean_std_norm", x), expected, type_, size=8)


@matrix(type_=("qu8", "qi8"), kernels=["qu8"])
def test_mean_std_norm_takes_codes(run, draw, type_):
    x = draw.tensor(type_, draw.shape())
    expected = functional.layer_norm(torch.from_numpy(real(x)), x.array.shape[-1:], eps=1e-8).numpy()
    assert_holds(run("mean_std_norm", x, out_scale=0.03, out_zero_point=60), expected, type_, (0.03, 60), size=8)


@matrix(type_=FLOATS, given=("weight", "neither"), kernels=[("f16", "neither")])
def test_rms_norm(run, draw, type_, given):
    x = draw.tensor(type_, draw.shape())
    weight, _ = affine(draw, type_, x.shape[-1], given)
    expected = functional.rms_norm(*in_torch(x), x.shape[-1:], *in_torch(weight), eps=1e-5).numpy()
    assert_holds(run("rms_norm", x, weight), expected, type_)


@matrix(type_=FLOATS, given=("both", "neither"), kernels=[("f32", "both")])
def test_group_norm(run, draw, type_, given):
    groups = draw.integer(1, 3)
    x = draw.tensor(type_, (2, groups * draw.integer(2, 3), *draw.shape(0, 2)))
    weight, bias = affine(draw, type_, x.shape[1], given)
    expected = functional.group_norm(*in_torch(x), groups, *in_torch(weight, bias)).numpy()
    # torch scales the mean and the value apart, so its own error grows as the variance shrinks.
    size = 32 / min(real(x).reshape(2, groups, -1).std(-1).min() + 3e-3, 1)
    assert_holds(run("group_norm", x, groups, weight, bias), expected, type_, size=size)


def test_groups_must_divide_the_channels():
    with pytest.raises(ArgumentError, match="groups must divide"):
        ops.group_norm(np.zeros((1, 4, 2), np.float32), 3)


@matrix(type_=FLOATS, p=(1, 2, 3), kernels=[("f16", 3)])
def test_lp_norm(run, draw, type_, p):
    x = draw.tensor(type_, draw.shape())
    axis = draw.axis(x.shape)
    assert_holds(run("lp_norm", x, axis, p), functional.normalize(*in_torch(x), p, axis).numpy(), type_)


@both_ways
@pytest.mark.parametrize("name", ["layer_norm", "mean_std_norm", "group_norm"])
def test_variance_is_stable_when_the_mean_is_large(run, name):
    x = (1e6 + np.random.default_rng(0).normal(size=(3, 1000))).astype(np.float32)
    x[0] = 12345.678
    expected = (real(x) - real(x).mean(1, keepdims=True)) / np.sqrt(real(x).var(1, keepdims=True) + 1e-5)
    options = {"groups": 1} if name == "group_norm" else {}
    assert_holds(run(name, x, eps=1e-5, **options), expected, "f32", size=1)


@matrix(
    type_=FLOATS,
    region=("channels", "row", "square"),
    layout=LAYOUTS,
    window=((3, True), (4, False)),
    kernels=[("f16", "channels", "NHWC", (4, True)), ("f32", "square", "NCHW", (3, False))],
    examples=3,
)
def test_lrn(run, draw, type_, region, layout, window):
    size, scaled = window
    x = draw.tensor(type_, (2, draw.length(), draw.integer(1, 4), draw.length()))
    axes = {"channels": (1,), "row": (3,), "square": (2, 3)}[region]
    padding = [((size - 1) // 2, size // 2) if axis in axes else (0, 0) for axis in range(4)]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(real(x) ** 2, padding), (size,) * len(axes), axes)
    factor = 0.4 / size ** len(axes) if scaled else 0.4
    expected = real(x) / (1.5 + factor * windows.reshape(*x.shape, -1).sum(-1)) ** 0.6
    actual = run("lrn", laid_out(x, layout), size, 0.4, 0.6, 1.5, region, scaled, layout)
    assert_holds(actual, laid_out(expected, layout), type_)
