"""The five specs that the language was designed around go on compiling, unchanged, and give right results."""

from pathlib import Path

import numpy as np
import pytest

import opkiln
from tests.ops.expecting import assert_holds, assert_same_bits, real

FOLDER = Path(__file__).parent / "as_written"


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(2, 4, 6, 19)).astype(np.float32)


def test_elementwise(x):
    spec = opkiln.load(FOLDER / "elementwise.op")
    assert_holds(spec.silu(x), real(x) / (1 + np.exp(-real(x))), "f32")
    assert spec.add(np.uint8([250, 1]), np.uint8([10]), overflow="saturate").tolist() == [255, 11]
    assert_same_bits(spec.fill((2, 3), 7, dtype="i16"), np.full((2, 3), 7, np.int16))


def test_movement(x):
    spec = opkiln.load(FOLDER / "movement.op")
    assert_same_bits(spec.permute(x, (1, 3, 0, 2)), x.transpose(1, 3, 0, 2))
    assert_same_bits(spec.pad(x, (1,) * 4, (2,) * 4, 0.5), np.pad(x, (1, 2), constant_values=0.5))
    assert_same_bits(spec.crop(x, (2, 4), (1, 6), 1), np.pad(x[1, 2:0:-1, 4:], [(0, 0), (0, 1), (0, 0)]))


def test_pooling(x):
    actual = opkiln.load(FOLDER / "pooling.op").max_pool2d(x, (2, 3), layout="NHWC")
    assert_same_bits(actual, x.reshape(2, 2, 2, 2, 3, 19).max((2, 4)))


def test_softmax(x):
    powers = np.exp(real(x))
    assert_holds(opkiln.load(FOLDER / "softmax.op").softmax(x, 1), powers / powers.sum(1, keepdims=True), "f32")


def test_recurrent():
    random = np.random.default_rng(0)
    shapes = [(4, 2, 3), (5, 3), (5, 5), (5,), (2, 5)]
    x, w, r, bias, state = arguments = [random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]
    actual = opkiln.load(FOLDER / "recurrent.op").tanh_rnn(*arguments)
    for step, found in zip(real(x), actual.y, strict=True):
        state = np.tanh(step @ w.T + state @ r.T + bias)
        assert_holds(found, state, "f32", size=2)
    assert_same_bits(actual.h, actual.y[-1])


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("elementwise", "add(silu(x), fill((2, 2), 1.0, dtype = f32))"),
        ("softmax", "softmax(x)"),
        ("pooling", "max_pool2d(x, kernel = (1, 1))"),
        ("movement", "pad(permute(x, (1, 0)), (0, 0), (0, 0))"),
    ],
)
def test_the_library_offers_their_ops_under_the_same_names(module, call, tmp_path):
    text = f"import {module}\nop mine(x: f32[2, 2]) -> (y: f32[2, 2]) {{\n    y = {call}\n}}\n"
    (tmp_path / f"{module}.op").write_text((FOLDER / f"{module}.op").read_text())
    (tmp_path / "mine.op").write_text(text)
    x = np.float32([[1, 2], [-3, 4]])
    assert_same_bits(opkiln.compile(text).mine.reference(x), opkiln.load(tmp_path / "mine.op").mine.reference(x))
