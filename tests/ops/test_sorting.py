import numpy as np
import pytest
import torch

from opkiln import ArgumentError, ops
from tests.ops.drawing import NUMBERS, matrix
from tests.ops.expecting import assert_holds, assert_same_bits, real, stored


def stable_order(values, axis, largest):
    """Torch's order of floats, which puts NaN above all. Integers sort by their ranks, since torch lacks some types."""
    if values.dtype == object:
        values = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    return torch.sort(torch.from_numpy(values), dim=axis, descending=largest, stable=True).indices.numpy()


@matrix([("f16", False)], examples=3, type_=NUMBERS, largest=(True, False))
def test_top_k(run, draw, type_, largest):
    x = draw.tensor(type_, draw.shape(), special=True)
    shape = stored(x).shape
    axis = draw.axis(shape)
    k = shape[axis] - draw.integer(0, shape[axis])
    values, indices = run("top_k", x, k, axis, largest)
    expected = stable_order(real(x), axis, largest).take(range(k), axis)
    assert_holds(indices, expected, "i64")
    assert_same_bits(values, np.take_along_axis(stored(x), expected, axis))


@pytest.mark.parametrize(("length", "k"), [(0, 0), (1, 1), (1000, 1), (1000, 5), (1025, 1025), (200_000, 6000)])
def test_top_k_of_long_rows_keeps_ties_in_order(length, k):
    x = np.random.default_rng(0).integers(0, length // 3 + 1, length).astype("f4")
    assert_holds(ops.top_k(x, k).indices, np.argsort(-x, kind="stable")[:k], "i64")


def test_top_k_takes_the_most_axes():
    x = np.random.default_rng(0).random((2, 1, 2, 1, 2, 1, 2, 5), "f4")
    assert_same_bits(ops.top_k(x, 2).values, np.sort(x)[..., :-3:-1])


def test_top_k_refuses_more_than_there_are():
    with pytest.raises(ArgumentError, match="k"):
        ops.top_k(np.zeros(3, "f4"), 4)


@matrix([("f32", True)], examples=3, type_=NUMBERS, descending=(False, True))
def test_sort_and_argsort(run, draw, type_, descending):
    x = draw.tensor(type_, draw.shape(), special=True)
    axis = draw.axis(stored(x).shape)
    expected = stable_order(real(x), axis, descending)
    assert_holds(run("argsort", x, axis, descending), expected, "i64")
    assert_same_bits(run("sort", x, axis, descending), np.take_along_axis(stored(x), expected, axis))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u4"])
def test_every_bit_of_a_key_counts(dtype):
    x = np.random.default_rng(0).bytes(8000)
    x = np.frombuffer(x, dtype)
    x = np.where(np.abs(x) < 1e-30, 0, x).astype(dtype) if x.dtype.kind == "f" else x
    assert_holds(ops.argsort(x), np.argsort(x, kind="stable"), "i64")
