import math

import numpy as np
import pytest

from opkiln import ArgumentError, ops
from tests.ops.drawing import DTYPES, FLOATS, INTEGERS, QUANTIZED, TYPES, matrix
from tests.ops.expecting import assert_holds, each, real, saturated, wrapped

CODES = {"out_scale": 0.125, "out_zero_point": 5}


def toward_zero(value):
    return 0 if math.isnan(value) else math.trunc(min(max(value, -1e30), 1e30))


@matrix(
    source=TYPES,
    target=TYPES,
    kernels=[("f32", "i8"), ("f64", "u64"), ("i64", "bf16"), ("u32", "i16"), ("f16", "bool"), ("bool", "qu8")],
    examples=2,
)
def test_cast(run, draw, source, target):
    x = draw.tensor(source, (37,), special=True, low=-300.0, high=300.0)
    if source in QUANTIZED:
        # Exact real values, so that none is in doubt between two integers.
        x = x._replace(scale=0.75)
    expected = real(x)
    if target == "bool":
        expected = expected != 0
    elif target in INTEGERS:
        whole = source in ("bool", *INTEGERS)
        expected = wrapped(expected, target) if whole else saturated(each(toward_zero, expected), target)
    actual = run("cast", x, dtype=target, **(CODES if target in QUANTIZED else {}))
    assert_holds(actual, expected, target, tuple(CODES.values()))


@matrix(source=INTEGERS, target=INTEGERS, kernels=[("i64", "u8"), ("u64", "i32")], examples=2)
def test_saturating_cast(run, draw, source, target):
    x = draw.tensor(source, (37,))
    assert_holds(run("cast", x, overflow="saturate", dtype=target), saturated(real(x), target), target)


@matrix(source=FLOATS + QUANTIZED, target=QUANTIZED, kernels=[("f16", "qi8"), ("qi16", "qu8")])
def test_quantize(run, draw, source, target):
    x = draw.tensor(source, draw.shape(), special=True)
    scale, zero_point = float(np.float32(draw.choice(0.02, 1e-4, 1.0))), draw.integer(0, 100)
    actual = run("quantize", x, out_scale=scale, out_zero_point=zero_point, dtype=target)
    assert_holds(actual, real(x), target, (scale, zero_point))


@matrix(source=QUANTIZED, target=("f16", "bf16", "f32"), kernels=[("qi8", "f16")])
def test_dequantize(run, draw, source, target):
    x = draw.tensor(source, draw.shape())
    assert_holds(run("dequantize", x, dtype=target), real(x), target)


@matrix([("i8", 0), ("u16", 4)], examples=3, codes=("i8", "u8", "i16", "u16"), block_size=(0, 1, 4))
def test_codes_may_have_a_scale_for_each_channel_or_block(run, draw, codes, block_size):
    shape = draw.shape()
    axis = draw.axis(shape)
    sizes = [-(-size // max(block_size, 1)) if d == axis % len(shape) else size for d, size in enumerate(shape)]
    layout = sizes if block_size else [shape[axis]]
    x, scale = draw.tensor("f32", shape, special=True), np.exp2(draw.random.integers(-9, 2, layout)).astype("f4")
    zero_point = draw.tensor(codes, layout)

    def spread(values):
        if block_size:
            return values.repeat(block_size, axis).take(range(shape[axis]), axis).astype(float)
        return np.moveaxis(values.reshape(-1, *[1] * (len(shape) - 1)), 0, axis).astype(float)

    limits = np.iinfo(DTYPES[codes])
    expected = (np.rint(np.nan_to_num(x / spread(scale))) + spread(zero_point)).clip(limits.min, limits.max)
    y = run("quantize_linear", x, scale, zero_point, axis, block_size)
    assert_holds(y, expected, codes)
    back = run("dequantize_linear", y, scale, zero_point, axis, block_size)
    assert_holds(back, (expected - spread(zero_point)) * spread(scale), "f32")


@pytest.mark.parametrize(("shape", "block_size"), [((2,), 0), ((2, 5), 0), ((2, 2), 2), ((5,), 1)])
def test_scales_of_another_shape_are_refused(shape, block_size):
    with pytest.raises(ArgumentError, match="scale must have"):
        ops.quantize_linear(np.zeros((2, 5), "f4"), np.ones(shape, "f4"), block_size=block_size)
