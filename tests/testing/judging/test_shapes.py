"""`shapes=`: calls that are judged by windows."""

import numpy as np
import pytest
import torch

import opkiln
from opkiln import ops
from opkiln.testing import check
from tests.testing.spoiled import compiled

double = compiled("op double<T: f32 | u8>(x: T[M, N]) -> (y: T[M, N]) { y = x + x }")
LARGE = [{"x": (1031, 2050)}]


def judged(implementation, op=double, shapes=LARGE, types=("f32",), **more):
    return check(op, implementation=implementation, examples=0, shapes=shapes, types=types, **more)


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_right_kernel_gets_the_shapes_and_passes(tensors):
    seen = set()
    report = judged(lambda x: seen.add(tuple(x.shape)) or x + x, tensors=tensors)
    assert seen == {(1031, 2050)}
    assert "x=f32[1031,2050]: " in str(report)


@pytest.mark.parametrize("place", [(0, 0), (1030, 2049), (1024, 2048), (127, 63)])
def test_the_ends_and_the_edges_of_tiles_are_judged(place):
    def spoiled(x):
        y = x + x
        y[place] += 1
        return y

    with pytest.raises(AssertionError, match=rf"y\[{place[0]}, {place[1]}\] is .*\n.*x=f32\[1031,2050\]"):
        judged(spoiled)


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_one_unwritten_or_changed_element_is_found_anywhere(tensors):
    def skipping(x, out):
        before = float(out[777, 333])
        out[...] = x + x
        out[777, 333] = before

    def changing(x):
        y = x + x
        x[777, 333] = 12345
        return y

    with pytest.raises(AssertionError, match=r"y\[777, 333\] .* never written"):
        judged(skipping, tensors=tensors)
    with pytest.raises(AssertionError, match=r"changed its input, at x\[777, 333\]"):
        judged(changing, tensors=tensors)


def test_long_rows_get_values_that_overflow():
    def ordinary(call):
        assert call["x"].shape == (200, 60_000)
        return abs(call["x"][0]).max() < 100

    softmax = [{"x": (200, 60_000), "axis": 1}]
    judged(lambda x, axis: torch.softmax(x, axis), ops.softmax, softmax, tensors="torch", where=ordinary)
    with pytest.raises(AssertionError, match="with offset values"):
        judged(lambda x, axis: x.exp() / x.exp().sum(axis, keepdim=True), ops.softmax, softmax, tensors="torch")


def test_a_lower_precision_shows_in_long_sums_too():
    def rounded(a, b):
        return a.astype(np.float16).astype(np.float32) @ b

    shapes = [{"a": (3, 40_000), "b": (40_000, 2)}]
    judged(rounded, ops.matmul, shapes, precision="f16_factors")
    with pytest.raises(AssertionError, match="with sparse values"):
        judged(rounded, ops.matmul, shapes)


def test_a_repeat_is_evaluated_whole():
    op = compiled(
        """op doubled(x: f32[N], times: int in 0..9) -> (y: f32[N]) {
            y = x
            repeat t in times { y = y + y }
        }"""
    )
    judged(lambda x, times: x * np.float32(2**times), op, [{"x": (1000,), "times": 3}])
    with pytest.raises(ValueError, match="a `repeat` is evaluated whole"):
        judged(lambda x, times: x, op, [{"x": (1 << 23,), "times": 3}])


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([{"z": (3,)}], ValueError, "no parameter 'z'"),
        ([{}], opkiln.ArgumentError, "x is missing"),
        ([{"x": (3,)}], opkiln.ArgumentError, "in shapes="),
        ([{"x": (3, -1)}], ValueError, "whole numbers"),
        ([(3, 4)], TypeError, "a list of dicts"),
        ([{"x": (1 << 22, 1 << 22)}], ValueError, "this machine has"),
    ],
)
def test_bad_shapes_are_refused_before_any_call(shapes, error, message):
    with pytest.raises(error, match=message):
        check(double, implementation=lambda x: pytest.fail("called"), shapes=shapes)


def test_an_element_that_needs_too_much_work_is_refused():
    with pytest.raises(ValueError, match="too large to judge"):
        judged(lambda x: pytest.fail("called"), ops.reduce_max, [{"x": (1 << 27,)}])


@pytest.mark.slow
def test_an_offset_past_31_bits():
    def wrapping(x, out):
        flat, results = x.reshape(-1), out.reshape(-1)
        np.add(flat, flat, out=results)
        results[1 << 31 :] = results[: len(flat) - (1 << 31)]

    shapes = [{"x": (32769, 65536)}]
    judged(lambda x, out: np.add(x, x, out=out), shapes=shapes, types=["u8"])
    with pytest.raises(AssertionError, match=r"y\[32768, "):
        judged(wrapping, shapes=shapes, types=["u8"])
