from fractions import Fraction

import numpy as np
import pytest

from opkiln import ArgumentError, ops
from opkiln_runtime.host import HostTensor
from tests.ops.drawing import DTYPES, FLOATS, INTEGERS, NUMBERS, QUANTIZED, both_ways, matrix
from tests.ops.expecting import assert_holds, each, quantization, real, wrapped
from tests.ops.test_elementwise import ROUND


def row_of(draw, type_):
    shape = draw.shape()
    return draw.tensor(type_, shape, special=draw.choice(False, True)), draw.axis(shape)


def size_of(x, axis, **options):
    return np.nan_to_num(np.abs(real(x).astype(float)), posinf=0).sum(axis, **options)


@matrix(
    types=[(each, each) for each in NUMBERS] + [("u8", "i64"), ("i8", "f32"), ("f16", "f32"), ("f32", "f64")],
    keepdims=(False, True),
    kernels=[(("u8", "i64"), False), (("f16", "f16"), True), (("qi8", "qi8"), False)],
)
def test_sum(run, draw, types, keepdims):
    x, axis = row_of(draw, types[0])
    expected = real(x).sum(axis, keepdims=True)
    expected = wrapped(expected, types[1]) if types[1] in INTEGERS else expected
    expected = expected if keepdims else expected.squeeze(axis)
    actual = run("reduce_sum", x, axis, keepdims, dtype=types[1])
    assert_holds(actual, expected, types[1], quantization(x), size_of(x, axis, keepdims=keepdims))


@matrix(type_=FLOATS + QUANTIZED, kernels=["bf16", "qu8"])
def test_mean(run, draw, type_):
    x, axis = row_of(draw, type_)
    assert_holds(run("reduce_mean", x, axis), real(x).mean(axis), type_, quantization(x), size=4)


@matrix(type_=INTEGERS, rounding=ROUND, kernels=[("i64", "zero"), ("u8", "half_even")])
def test_the_mean_of_integers_is_exact(run, draw, type_, rounding):
    x, axis = row_of(draw, type_)
    totals = real(x).sum(axis, keepdims=True).squeeze(axis)
    expected = each(lambda total: ROUND[rounding](Fraction(total, x.shape[axis])), totals)
    assert_holds(run("reduce_mean", x, axis, rounding=rounding), expected, type_)


@both_ways
def test_a_quantized_mean_between_two_codes_goes_to_the_even_step(run):
    codes = np.stack([np.arange(255), np.arange(1, 256)], axis=1).astype(np.uint8)
    actual = run("reduce_mean", HostTensor(codes, "qu8", 0.0137, 7))
    np.testing.assert_array_equal(actual, np.rint(codes.mean(axis=1) - 7) + 7)


@matrix(name=("max", "min"), type_=NUMBERS, kernels=[("max", "f16"), ("min", "i8"), ("max", "qi16")])
def test_extremes(run, draw, name, type_):
    x, axis = row_of(draw, type_)
    expected = getattr(np, name)(real(x), axis, keepdims=True).squeeze(axis)
    assert_holds(run(f"reduce_{name}", x, axis), expected, type_, quantization(x))


@matrix(
    name=("argmax", "argmin"),
    type_=NUMBERS,
    last=(False, True),
    kernels=[("argmax", "u8", False), ("argmin", "f16", False), ("argmax", "qi8", True)],
    examples=4,
)
def test_positions(run, draw, name, type_, last):
    x, axis = row_of(draw, type_)
    values, find = real(x), getattr(np, name)
    expected = values.shape[axis] - 1 - find(np.flip(values, axis), axis) if last else find(values, axis)
    assert_holds(run(name, x, axis, last=last), expected, "i64")


@matrix(type_=NUMBERS, exclusive=(False, True), kernels=[("f32", False), ("u8", True), ("qu8", False)])
def test_cumsum(run, draw, type_, exclusive):
    x, axis = row_of(draw, type_)
    terms = np.delete(np.insert(real(x), 0, 0, axis), -1, axis) if exclusive else real(x)
    expected = wrapped(terms.cumsum(axis), type_) if type_ in INTEGERS else terms.cumsum(axis)
    assert_holds(run("cumsum", x, axis, exclusive), expected, type_, quantization(x), size_of(x, axis, keepdims=True))


@pytest.mark.parametrize("type_", FLOATS + INTEGERS)
def test_an_empty_axis_gives_the_identity(type_):
    x = np.zeros((2, 0), DTYPES[type_])
    low, high = (-np.inf, np.inf) if type_ in FLOATS else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    mean = np.nan if type_ in FLOATS else 0
    for name, identity in {"reduce_sum": 0, "reduce_mean": mean, "reduce_max": low, "reduce_min": high}.items():
        assert_holds(getattr(ops, name).reference(x), np.array([identity] * 2, object), type_)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_an_empty_axis_has_no_position(name):
    with pytest.raises(ArgumentError, match="empty axis"):
        getattr(ops, name)(np.zeros((2, 0), np.float32))


@matrix(type_=INTEGERS, kernels=["u8"])
def test_bincount(run, draw, type_):
    bins = draw.choice(5, 1, 100)
    x = draw.random.integers(0, bins, draw.shape()).astype(DTYPES[type_])
    assert_holds(run("bincount", x, bins), np.bincount(x.ravel().astype(int), minlength=bins), "i64")


@both_ways
def test_bincount_refuses_a_value_without_a_bin(run):
    with pytest.raises(IndexError, match="not below bins"):
        run("bincount", np.uint8([1, 5, 2]), 5)
