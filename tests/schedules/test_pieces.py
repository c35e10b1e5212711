"""Maps that store an output in pieces, or pick among a few cases of their last index."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln_runtime.steering import Steering, steer
from tests.schedules import everywhere

specs = opkiln.load(Path(__file__).with_name("pieces.op"))
run = everywhere.run

FIRST, SECOND, EVEN, ODD = np.s_[..., :35], np.s_[..., 35:], np.s_[..., ::2], np.s_[..., 1::2]
ROTATIONS = [("halves", FIRST, SECOND), ("pairs", EVEN, ODD), ("partners", EVEN, ODD)]


def drawn(*shape, dtype="f4"):
    return np.random.default_rng(shape).integers(1, 30, shape).astype(dtype)


def rotated(x, c, one, other):
    y = np.empty_like(x)
    y[one], y[other] = x[one] * c[:, None] - x[other], x[other] * c[:, None] + x[one]
    return y


@pytest.mark.parametrize(("name", "one", "other"), ROTATIONS)
def test_a_rotation(run, name, one, other):
    x, c = drawn(3, 2, 70), drawn(3, 35)
    assert_array_equal(run(getattr(specs, name), x, c), rotated(x, c, one, other))


@pytest.mark.parametrize("name", ["halves", "pairs", "partners"])
def test_a_rotation_is_one_launch(name):
    assert len(getattr(specs, name).plan(drawn(3, 2, 70), drawn(3, 35)).kernels) == 1


@pytest.mark.parametrize("window", [np.s_[1:3, 1:2, :], np.s_[:, :, 3:40], np.s_[2:, :1, 69:], np.s_[:, :, 5:5]])
@pytest.mark.parametrize(("name", "one", "other"), ROTATIONS)
def test_a_window_may_cut_the_pieces(name, one, other, window):
    x, c = drawn(3, 2, 70), drawn(3, 35)
    out, expected = np.zeros((2, *x.shape), np.float32)
    getattr(specs, name)(x, c, out=out, window=window)
    expected[window] = rotated(x, c, one, other)[window]
    assert_array_equal(out, expected)


@pytest.mark.parametrize(("name", "one", "other"), ROTATIONS[:2])
def test_the_output_may_be_the_input(name, one, other):
    x, c = drawn(3, 2, 70), drawn(3, 35)
    expected = rotated(x, c, one, other)
    getattr(specs, name)(x, c, out=x)
    assert_array_equal(x, expected)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("view", [np.s_[..., 1:71], np.s_[..., ::2], np.s_[..., :69:-1]])
def test_views_whose_elements_do_not_take_turns(gpu, view):
    x, c = drawn(3, 2, 140)[view], drawn(3, 35)
    out, expected = np.zeros((2, 3, 2, 140), np.float32)
    steer(specs.pairs, Steering(gpu=gpu))(x, c, out=out[view])
    expected[view] = rotated(x, c, EVEN, ODD)
    assert_array_equal(out, expected)


@pytest.mark.parametrize("width", [1, 70, 71])
def test_an_extent_that_may_not_divide(run, width):
    x, half = drawn(3, width), width // 2
    assert_array_equal(run(specs.any_width, x), 2 * x + np.hstack([-x[:, half : 2 * half], x[:, : width - half]]))


def test_channels(run):
    x = drawn(2, 3, 150, 3, dtype="u1")
    assert_array_equal(run(specs.swap_channels, x), x[..., ::-1])


def test_channels_of_two_pixels(run):
    x, gain = drawn(2, 150, 3, dtype="u1"), drawn(2, 300, dtype="u1")
    expected = x.repeat(2, axis=1)
    expected[..., 0] += gain
    assert_array_equal(run(specs.doubled, x, gain), expected)


@pytest.mark.parametrize(("heads", "launches"), [(1, 1), (8, 2)])
def test_costly_functions_that_many_rows_share_go_to_a_table(heads, launches):
    x, angle = drawn(40, heads, 64), np.arange(40)[:, None, None] + np.arange(64)
    assert len(specs.waves.plan(x).kernels) == launches
    assert_allclose(specs.waves(x), x * np.cos(angle) + np.sin(angle), atol=1e-4)


GRADIENTS = opkiln.compile("""
op gated(x: f32[L, 2, I]) -> (y: f32[L, I]) {
    for l in L, i in I { y[l, i] = exp(x[l, 0, i]) * x[l, 1, i] }
}
op turned(x: f32[L, D]) -> (y: f32[L, D]) {
    dim R = D // 2
    for l in L, d in D { y[l, d] = x[l, d] + (-x[l, d + R] if d < R else 2 * x[l, d - R]) }
}
op gated_back = grad(gated)
op turned_back = grad(turned)
""")


def test_a_point_takes_all_values_of_a_small_outer_axis_that_it_chooses_by():
    x, seed = np.linspace(-1, 1, 120, dtype="f4").reshape(3, 2, 20), np.arange(60, dtype="f4").reshape(3, 20)
    expected = (seed * np.exp(x[:, 0]))[:, None] * np.stack([x[:, 1], np.ones((3, 20))], 1)
    assert_allclose(GRADIENTS.gated_back(x, seed), expected, rtol=1e-6)
    window = np.s_[1:, 1:, 3:]
    assert_allclose(GRADIENTS.gated_back(x, seed, window=window)[window], expected[window], rtol=1e-6)
    text = GRADIENTS.gated_back.files("_gated_back.cl")
    assert "== 1" not in text[text.index(" compute(") : text.index("#include", text.index(" compute("))]


@pytest.mark.parametrize(("width", "stage"), [(20, 1), (21, 2)])
def test_the_gradient_of_a_rotation_goes_by_halves_too(width, stage):
    x = np.arange(3 * width, dtype="f4").reshape(3, width)
    assert_array_equal(GRADIENTS.turned_back(x, x), GRADIENTS.turned_back.reference(x, x))
    assert GRADIENTS.turned_back.plan(x, x).kernels[0].name.startswith(f"turned_back_{stage}_")
