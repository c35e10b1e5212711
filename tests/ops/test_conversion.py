import math

import numpy as np

from tests.ops.drawing import FLOATS, INTEGERS, QUANTIZED, TYPES, matrix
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
