import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from opkiln import ArgumentError, ops
from opkiln_runtime.host import HostTensor
from tests.ops.drawing import DTYPES, FLOATS, INTEGERS, QUANTIZED, TYPES, matrix
from tests.ops.expecting import assert_holds, assert_same_bits, each, quantization, real, saturated, wrapped

NARROW = {"wrap": wrapped, "saturate": saturated}
ROUND = {"zero": math.trunc, "half_up": lambda value: math.floor(value + Fraction(1, 2)), "half_even": round}

ON_INTEGERS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "maximum": max,
    "minimum": min,
    "squared_diff": lambda a, b: (a - b) ** 2,
    "prelu": lambda x, slope: x if x > 0 else x * slope,
}
ON_REALS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "squared_diff": lambda a, b: np.square(a - b),
    "prelu": lambda x, slope: np.where(x > 0, x, x * slope),
}
ON_FLOATS = {"div": np.divide, "power": np.power, "floor_div": np.floor_divide, "mod": np.mod}


def operands(draw, type_, **options):
    return (draw.tensor(type_, shape, **options) for shape in draw.broadcastable())


@matrix(
    name=ON_INTEGERS,
    type_=INTEGERS,
    kernels=[("floor_div", "i8"), ("floor_div", "u64"), ("mod", "i64"), ("squared_diff", "u16"), ("prelu", "i16")],
)
def test_integers_wrap(run, draw, name, type_):
    a, b = operands(draw, type_)
    assert_holds(run(name, a, b), wrapped(each(ON_INTEGERS[name], real(a), real(b)), type_), type_)


@matrix(name=("add", "sub"), type_=INTEGERS, kernels=[("add", "i32"), ("add", "u8"), ("sub", "u64")])
def test_integers_saturate(run, draw, name, type_):
    a, b = operands(draw, type_)
    expected = saturated(each(ON_INTEGERS[name], real(a), real(b)), type_)
    assert_holds(run(name, a, b, overflow="saturate"), expected, type_)


@matrix(
    name=ON_REALS,
    type_=FLOATS + QUANTIZED,
    kernels=[("add", "qu8"), ("sub", "bf16"), ("mul", "qi16"), ("minimum", "f16"), ("squared_diff", "f32")],
)
def test_reals(run, draw, name, type_):
    a, b = operands(draw, type_, special=True)
    size = 64 if type_ in QUANTIZED else 0
    assert_holds(run(name, a, b), ON_REALS[name](real(a), real(b)), type_, quantization(a), size)


@matrix(name=ON_FLOATS, type_=FLOATS, kernels=[("div", "f16"), ("power", "f64"), ("floor_div", "f32")])
def test_floats(run, draw, name, type_):
    a, b = operands(draw, type_, special=True)
    assert_holds(run(name, a, b), ON_FLOATS[name](real(a), real(b)), type_)


@matrix(name=("floor_div", "mod"), type_=QUANTIZED, kernels=[("mod", "qi8")])
def test_quantized_division(run, draw, name, type_):
    # With scales that are powers of two the real values are exact, so no quotient is in doubt.
    a, b = (x._replace(scale=draw.choice(0.25, 0.5)) for x in operands(draw, type_))
    assert_holds(run(name, a, b), ON_FLOATS[name](real(a), real(b)), type_, quantization(a))


@matrix(
    types=[(each, each) for each in INTEGERS]
    + [("u8", "i16"), ("i8", "i64"), ("u16", "i64"), ("i16", "u8"), ("i32", "i64"), ("i64", "u64"), ("u64", "i8")],
    overflow=NARROW,
    rounding=ROUND,
    kernels=[
        (("u8", "u8"), "saturate", "half_up"),
        (("u8", "i16"), "wrap", "zero"),
        (("i32", "i32"), "wrap", "half_even"),
        (("i64", "i64"), "saturate", "half_even"),
    ],
)
def test_scaled_integer_products_are_exact(run, draw, types, overflow, rounding):
    a, b = operands(draw, types[0])
    for divisor in (1, 2, 255, 2 ** draw.integer(2, 32)):
        exact = each(lambda p, q, divisor=divisor: ROUND[rounding](Fraction(p * q, divisor)), real(a), real(b))
        actual = run("mul", a, b, 1 / divisor, overflow, rounding, dtype=types[1])
        assert_holds(actual, NARROW[overflow](exact, types[1]), types[1])


@pytest.mark.parametrize("rounding", ROUND)
def test_every_product_of_bytes_over_255(rounding):
    a, b = np.arange(256, dtype=np.uint8)[:, None], np.arange(256, dtype=np.uint8)
    product = a.astype(int) * b
    expected = product // 255 if rounding == "zero" else (product + 127) // 255
    np.testing.assert_array_equal(ops.mul.reference(a, b, np.float32(1 / 255), rounding=rounding), expected)


@matrix(type_=FLOATS + QUANTIZED, wider=("f32", "f64"), kernels=[("f16", "f32")])
def test_scaled_real_products(run, draw, type_, wider):
    a, b = operands(draw, type_)
    # A quantized value is read as an f32, whatever it then becomes.
    size = 2**29 * np.abs(real(a) * real(b)) if type_ in QUANTIZED and wider == "f64" else 0
    assert_holds(run("mul", a, b, 0.3, dtype=wider), real(a) * real(b) * 0.3, wider, size=size)


@matrix(name=ON_INTEGERS, type_=("i8", "u32", "i64"), kernels=[("add", "i8")], examples=3)
def test_an_integer_activation_follows_the_narrowing(run, draw, name, type_):
    a, b = operands(draw, type_)
    plain = wrapped(each(ON_INTEGERS[name], real(a), real(b)), type_)
    assert_holds(run(name, a, b, activation="relu"), each(max, plain, 0), type_)
    assert_holds(run(name, a, b, activation="clip", alpha=-5), each(max, plain, -5), type_)
    assert_holds(run(name, a, b, activation="clip", beta=100), each(min, plain, 100), type_)


@pytest.mark.parametrize("name", ON_REALS | ON_FLOATS)
def test_every_operator_fuses_an_activation_in_one_launch(name):
    a, b = np.float32([1.5, 4.0, 0.25]), np.float32([2.0, 0.5, 3.0])
    fused = {"activation": "linear", "alpha": 2.0, "beta": -1.0}
    expected = 2 * (ON_REALS | ON_FLOATS)[name](real(a), real(b)) - 1
    assert_holds(getattr(ops, name).reference(a, b, **fused), expected, "f32")
    plan = getattr(ops, name).plan(a, b, **fused)
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0.3}, "scale must be 1/255"),
        ({"scale": 2.0}, "scale must be 1/255"),
        ({"activation": "tanh"}, "activation of an integer"),
        ({"dtype": "f32"}, "must be an integer"),
    ],
)
def test_what_integers_cannot_do_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        ops.mul(np.int32([1]), np.int32([2]), **options)


@matrix(type_=[each for each in TYPES if each not in QUANTIZED], kernels=["bf16", "bool"])
def test_fill(run, draw, type_):
    shape, value = draw.shape(0), draw.tensor(type_, ()).item()
    assert_same_bits(run("fill", shape, value, dtype=type_), np.full(shape, value, DTYPES[type_]))


def test_a_quantized_fill_takes_a_real_value():
    actual = ops.fill((2,), 1.5, dtype="qu8", out_scale=0.5, out_zero_point=10)
    np.testing.assert_array_equal(real(HostTensor(actual, "qu8", 0.5, 10)), [1.5, 1.5])
