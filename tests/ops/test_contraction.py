import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.workloads.contractions import matmul_n_bits
from opkiln import ArgumentError, ops
from opkiln_runtime.host import HostTensor
from tests.ops.drawing import FLOATS, LAYOUTS, QUANTIZED, both_ways, by_kernel, matrix
from tests.ops.expecting import assert_holds, laid_out, quantization, real

TYPES = FLOATS + QUANTIZED


def holds(actual, function, operands, type_, options):
    """Compares with a function that is linear in each operand, so that it also gives the size of its terms."""
    values = [None if each is None else real(each) for each in operands]
    size = function(*(None if each is None else np.abs(each) for each in values))
    codes = (options["out_scale"], options["out_zero_point"]) if options else None
    assert_holds(actual, function(*values), type_, codes, size)


def output_codes(type_):
    return {"out_scale": 2.0**-8 if type_ == "qi16" else 1.0, "out_zero_point": 9} if type_ in QUANTIZED else {}


def in_torch(function, *operands, **options):
    return function(*(None if each is None else torch.from_numpy(each) for each in operands), **options).numpy()


@matrix(["f32", "qu8"], type_=TYPES)
def test_matmul(run, draw, type_):
    left, right = (shape[:-1] for shape in draw.broadcastable())
    rows, depth, columns = draw.length(), draw.length(), draw.length()
    a, b = draw.tensor(type_, (*left, rows, depth)), draw.tensor(type_, (*right, depth, columns))
    options = output_codes(type_)
    holds(run("matmul", a, b, **options), np.matmul, (a, b), type_, options)


@both_ways
@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 5), (4, 5, 1)),
        ((3, 0), (0, 2)),
        ((0, 3, 5), (5, 2)),
    ],
    ids=str,
)
def test_matmul_takes_vectors_and_empty_axes(run, shapes):
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype("f4") for shape in shapes)
    np.testing.assert_array_equal(run("matmul", a, b), a @ b, strict=True)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(2, 64, 64), (64, 64)]),
        ("dense", [(64, 64), (64, 64)]),
        ("conv1d", [(2, 16, 64), (64, 16, 3)]),
        ("conv2d", [(2, 16, 9, 9), (64, 16, 3, 3)]),
        ("conv3d", [(2, 16, 9, 9, 9), (64, 16, 3, 3, 3)]),
    ],
)
def test_layers_are_contractions(name, shapes):
    plan = getattr(ops, name).plan(*(np.zeros(shape, "f4") for shape in shapes), w_scale=np.ones(64, "f4"))
    assert [kernel.schedule for kernel in plan.kernels] == ["contraction"]


def test_matmul_is_proved_to_stay_inside_its_operands():
    plan = ops.matmul.plan(np.zeros((2, 1, 8, 16), "f4"), np.zeros((3, 16, 32), "f4"))
    assert [kernel.may_fault for kernel in plan.kernels] == [False]


@matrix([("f16", True), ("qi8", False)], type_=TYPES, biased=(False, True))
def test_dense(run, draw, type_, biased):
    shape, outputs = draw.shape(), draw.length()
    x, w = draw.tensor(type_, shape), draw.tensor(type_, (outputs, shape[-1]))
    bias, options = draw.tensor(type_, (outputs,)) if biased else None, output_codes(type_)
    actual = run("dense", x, w, bias, activation="relu", **options)
    holds(actual, lambda *operands: np.maximum(in_torch(functional.linear, *operands), 0), (x, w, bias), type_, options)


@both_ways
def test_quantized_products_and_their_bias_add_up_exactly(run):
    # The sum is far beyond the 24 bits of an f32, and the bias cancels all but 3 of it.
    x, w = (HostTensor(np.full(shape, 255, "u1"), "qu8", 0.5, 0) for shape in ((4001,), (1, 4001)))
    bias = np.array([3 - 255 * 255 * 4001], "i4")
    assert run("dense", x, w, bias, out_scale=0.25, out_zero_point=0).tolist() == [3]


def test_a_quantized_output_takes_the_scale_of_x():
    x, w = HostTensor(np.array([12], "i1"), "qi8", 0.5, 2), HostTensor(np.array([[8]], "i1"), "qi8", 0.25, 0)
    assert_holds(ops.dense.reference(x, w, np.array([1.5], "f4")), [11.5], "qi8", quantization(x))


@matrix([("f32", "i8"), ("qu8", "qi8")], examples=2, type_=("f16", "f32", "qu8"), weights=("bf16", "i8", "qi8", "qi16"))
def test_dense_takes_other_weights_with_a_scale_for_each_channel(run, draw, type_, weights):
    shape, outputs = draw.shape(), draw.length()
    x, w, scales = draw.tensor(type_, shape), draw.tensor(weights, (outputs, shape[-1])), draw.tensor("f32", (outputs,))
    bias, options = draw.tensor("f32", (outputs,)), output_codes(type_)
    if type_ in QUANTIZED and weights not in QUANTIZED:
        with pytest.raises(ArgumentError, match="needs quantized weights"):
            run("dense", x, w, bias, w_scale=scales)
        return

    def layer(x, w, bias, scales):
        return in_torch(functional.linear, x, w.astype(float) * scales[:, None], bias)

    holds(run("dense", x, w, bias, w_scale=scales, **options), layer, (x, w, bias, scales), type_, options)


@both_ways
@pytest.mark.parametrize("name", ["matmul", "dense", "conv1d", "conv2d", "conv3d", "conv_transpose2d"])
def test_each_output_channel_has_its_own_scale_and_an_i32_bias_counts_in_it(run, name):
    x, w = np.array([[5, 6]], "i1"), np.array([[1, 2], [3, 4], [-1, 0]], "i1")
    ones = (1,) * int(name[-2]) if name.startswith("conv") else ()
    w = w.T if name in ("matmul", "conv_transpose2d") else w
    x, w = (HostTensor(each.reshape(*each.shape, *ones), "qi8", scale, 0) for each, scale in ((x, 0.5), (w, 4.0)))
    bias = () if name == "matmul" else (np.array([1, 1, 9], "i4"),)
    y = run(name, x, w, *bias, w_scale=np.array([1, 0.5, 2], "f4"), out_scale=1.0, out_zero_point=0)
    assert y.ravel().tolist() == ([36, 40, 16] if bias else [34, 39, -20])


@both_ways
@pytest.mark.parametrize(
    ("rows", "depth", "block", "shifted"), [(1, 96, 32, False), (2, 70, 16, True), (19, 160, 64, True)]
)
def test_dense_4bit_is_matmul_n_bits(run, rows, depth, block, shifted):
    random, blocks = np.random.default_rng(depth), -(-depth // block)
    x, scales, bias = (random.standard_normal(shape, "f4") for shape in ((rows, depth), (21, blocks), 21))
    w, zero_points = (
        random.integers(0, 256, shape, "u1") for shape in ((21, blocks, block // 2), (21, -(-blocks // 2)))
    )
    operands = x, w, scales, zero_points if shifted else None, bias
    np.testing.assert_allclose(run("dense_4bit", *operands), matmul_n_bits(*operands)(), rtol=0, atol=2e-4)


def drawn_images(run, draw, type_, groups):
    channels, filters = (draw.length() if groups == 1 else draw.integer(1, 3) for _ in range(2))
    kernel, stride, dilation = (
        ((3, 2), (1, 2), (2, 1)) if run is by_kernel else (draw.integers(2, 1, 3) for _ in range(3))
    )
    sizes = [(k - 1) * d + draw.integer(3, 6) for k, d in zip(kernel, dilation, strict=True)]
    x = draw.tensor(type_, (draw.integer(1, 2), channels * groups, *sizes))
    bias = draw.choice(None, draw.tensor(type_, (filters * groups,)))
    return x, bias, (channels, filters, kernel), {"stride": stride, "dilation": dilation, "groups": groups}


@matrix(
    [("f32", "NCHW", 1), ("f32", "NHWC", 1), ("qu8", "NHWC", 1), ("f32", "NCHW", 3), ("qi16", "NHWC", 3)],
    examples=3,
    type_=TYPES,
    layout=LAYOUTS,
    groups=(1, 3),
)
def test_conv2d(run, draw, type_, layout, groups):
    x, bias, (channels, filters, kernel), sliding = drawn_images(run, draw, type_, groups)
    w, options = draw.tensor(type_, (filters * groups, channels, *kernel)), output_codes(type_)
    top, left, bottom, right = pad = draw.integers(4, 0, 3)

    def convolved(x, w, bias):
        padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)))
        return laid_out(in_torch(functional.conv2d, padded, w, bias, **sliding), layout)

    actual = run("conv2d", laid_out(x, layout), w, bias, pad=pad, layout=layout, **sliding, **options)
    holds(actual, convolved, (x, w, bias), type_, options)


@matrix(
    [(1, "f32", "NCHW", 1), (1, "qi8", "NHWC", 2), (3, "f32", "NHWC", 1), (3, "f16", "NCHW", 2)],
    examples=2,
    axes=(1, 3),
    type_=("f16", "f32", "qi8"),
    layout=LAYOUTS,
    groups=(1, 2),
)
def test_conv1d_and_conv3d(run, draw, axes, type_, layout, groups):
    kernel, stride, dilation = (draw.integers(axes, 1, 2) for _ in range(3))
    channels, filters, pad = draw.integer(1, 3), draw.integer(1, 6), draw.integers(2 * axes, 0, 2)
    x = draw.tensor(type_, (2, channels * groups, *draw.integers(axes, 3, 6)))
    w, bias = draw.tensor(type_, (filters * groups, channels, *kernel)), draw.tensor(type_, (filters * groups,))
    name, options = f"conv{axes}d", output_codes(type_)
    sliding = {"stride": stride, "dilation": dilation, "groups": groups}

    def convolved(x, w, bias):
        padded = np.pad(x, ((0, 0), (0, 0), *zip(pad[:axes], pad[axes:], strict=True)))
        return laid_out(in_torch(getattr(functional, name), padded, w, bias, **sliding), layout)

    actual = run(name, laid_out(x, layout), w, bias, pad=pad, layout=layout, **sliding, **options)
    holds(actual, convolved, (x, w, bias), type_, options)


@matrix([("f32", "NCHW", 1), ("qi8", "NHWC", 2)], examples=3, type_=TYPES, layout=LAYOUTS, groups=(1, 2))
def test_conv_transpose2d(run, draw, type_, layout, groups):
    x, bias, (channels, filters, kernel), sliding = drawn_images(run, draw, type_, groups)
    w, options = draw.tensor(type_, (channels * groups, filters, *kernel)), output_codes(type_)
    top, left, bottom, right = pad = draw.integers(4, 0, 1)
    extra = tuple(draw.integer(0, stride - 1) for stride in sliding["stride"])

    def stamped(x, w, bias):
        whole = in_torch(functional.conv_transpose2d, x, w, bias, output_padding=extra, **sliding)
        return laid_out(whole[..., top : whole.shape[2] - bottom, left : whole.shape[3] - right], layout)

    actual = run(
        "conv_transpose2d", laid_out(x, layout), w, bias, pad=pad, output_pad=extra, layout=layout, **sliding, **options
    )
    holds(actual, stamped, (x, w, bias), type_, options)


@both_ways
def test_conv_transpose2d_multiplies_by_no_inserted_zero(run):
    x, w = np.array([[[[1, 2]]]], "f4"), np.array([[[[np.inf, 3]]]], "f4")
    assert run("conv_transpose2d", x, w, stride=(1, 3)).ravel().tolist() == [np.inf, 3, 0, np.inf, 6]


@both_ways
@pytest.mark.parametrize(("side", "taps", "stride"), [(9, 3, 2), (9, 5, 1), (1, 4, 1), (2, 7, 2)])
def test_conv_transpose2d_keeps_an_infinity_within_its_stamp(run, side, taps, stride):
    x, w = np.ones((2, 5, side, side), "f4"), np.ones((5, 8, taps, taps), "f4")
    x[0, 0, 0, 0] = w[1, 1, -1, -1] = np.inf
    expected = np.zeros((2, 8, *[(side - 1) * stride + taps] * 2))
    for i, j in np.ndindex(side, side):
        stamp = (x[:, :, i, j, None, None, None] * w).sum(1)
        expected[..., i * stride : i * stride + taps, j * stride : j * stride + taps] += stamp
    np.testing.assert_array_equal(run("conv_transpose2d", x, w, stride=stride), expected)


@pytest.mark.parametrize(("taps", "stride"), [(7, 1), (4, 2), (16, 8)])
def test_conv_transpose2d_needs_about_as_much_room_as_its_output(taps, stride):
    plan = ops.conv_transpose2d.plan(np.zeros((1, 8, 32, 32), "f4"), np.zeros((8, 8, taps, taps), "f4"), stride=stride)
    assert plan.workspace_bytes <= 1.1 * 4 * 8 * (31 * stride + taps) ** 2


@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("matmul", [(2, 3), (4, 2)], {}, "must match"),
        ("matmul", [(2, 3), ()], {}, "at least one axis"),
        ("matmul", [(2, 1, 3), (3, 3, 1)], {}, "broadcast"),
        ("dense", [(2, 3), (4, 3)], {"bias": np.zeros(4, "i4")}, "needs quantized operands"),
        ("conv2d", [(1, 3, 5, 5), (4, 2, 3, 3)], {}, "channels"),
        ("conv2d", [(1, 4, 5, 5), (3, 2, 3, 3)], {"groups": 2}, "groups must divide"),
        ("conv2d", [(1, 1, 4, 5), (1, 1, 3, 3)], {"dilation": (2, 2)}, "exceeds the padded image"),
        ("conv2d", [(1, 1, 4, 5), (2, 1, 3, 3)], {"w_scale": np.ones(3, "f4")}, "w_scale"),
        ("conv1d", [(1, 3, 5), (4, 2, 3)], {}, "channels"),
        ("conv3d", [(1, 1, 2, 5, 5), (1, 1, 3, 3, 3)], {}, "exceeds the padded image"),
        ("conv_transpose2d", [(1, 3, 5, 5), (4, 3, 3, 3)], {}, "channels"),
        ("conv_transpose2d", [(1, 1, 1, 1), (1, 1, 2, 2)], {"pad": (2, 0, 1, 0)}, "pad exceeds"),
    ],
)
def test_refusals_name_their_cause(name, shapes, options, message):
    with pytest.raises(ArgumentError, match=message):
        getattr(ops, name)(*(np.zeros(shape, "f4") for shape in shapes), **options)
