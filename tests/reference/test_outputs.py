"""Whole specs on the reference, and holding results against them."""

import numpy as np
import pytest

from opkiln.ir.types import STORABLE
from opkiln.reference import Operand, evaluate
from opkiln.reference.formats import dtype_of
from tests.reference.specs import SOFTMAX, f32, map_op, normal, op_of, output, run

PAD = """
op pad<T: any>(x: T[*S], before: int[rank(S)] in 0.., value: T = 0) -> (y: T[*P]) {
    dim *P = before + S
    for *o in P {
        y[*o] = x[*(o - before)] ?? value
    }
}"""


@pytest.mark.parametrize("scalar", STORABLE, ids=str)
def test_moved_values_keep_their_bits(scalar):
    raw = np.random.default_rng(0).integers(2 if scalar.kind == "bool" else 256, size=(50, 800), dtype=np.uint8)
    x = raw.view(dtype_of(scalar))
    y = output(PAD, {"T": scalar}, x=x, before=(1, 2))
    assert y.array[1:, 2:].tobytes() == x.tobytes()
    assert y.compare(y.array) is None
    assert y.inconclusive_share == 0


def test_a_move_that_changes_bits_is_caught():
    x = np.array([0x7F800001, 0x80000000, 0x00000001], np.uint32)
    y = output(PAD, {"T": "f32"}, x=x.view(np.float32), before=(0,))
    mismatch = y.compare(np.array([0x7FC00001, 0, 0], np.uint32).view(np.float32))
    assert mismatch.count == 3
    assert "0x7f800001, not 0x7fc00001" in str(mismatch)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_tensors_without_axes_or_elements(shape):
    y = output(PAD, {"T": "f16"}, x=np.ones(shape, np.float16), before=(0,) * len(shape))
    assert y.array.shape == shape
    assert y.compare(np.ones(shape, np.float16)) is None
    assert (y.compare(np.zeros(shape, np.float16)) is None) == (0 in shape)


def test_the_worst_element_is_reported_and_a_window_hides_the_rest():
    y = output(map_op("x[n] + 1"), x=f32([0, 1, 2, 3]))
    actual = f32([1, 2.5, 9, 4])
    assert str(y.compare(actual)) == "y[2] is 9.0, expected 3.0 (exactly); 2 elements are wrong"
    assert y.compare(actual, (slice(0, 2),)).index == (1,)
    assert y.compare(actual, (slice(3, 4),)) is None


def test_nan_must_be_where_the_spec_has_it_and_nowhere_else():
    y = output(SOFTMAX, {"T": "f32"}, x=f32([[-np.inf, -np.inf], [-np.inf, 0]]))
    assert y.compare(f32([[np.nan, np.nan], [0, 1]])) is None
    assert "must be NaN" in str(y.compare(f32([[0.5, 0.5], [0, 1]])))
    assert y.compare(f32([[np.nan, np.nan], [np.nan, 1]])).index == (1, 0)


def test_either_side_of_an_uncertain_comparison_passes():
    y = output(map_op("5 if x[n] / 3 < 1 else 7", "i32"), x=f32([2.99, 3, 3.01]))
    assert (y.low.tolist(), y.high.tolist()) == ([5, 5, 7], [5, 7, 7])


def test_either_element_at_an_uncertain_subscript_passes():
    y = output(map_op("x[i32(x[n] / 3)] ?? -1"), x=f32([1, 6, 7, 12]))
    assert (y.low.tolist(), y.high.tolist()) == ([1, 6, 7, -1], [1, 7, 7, 12])


def test_bounds_that_mean_nothing_are_inconclusive():
    y = output(map_op("sin(exp(x[n]))"), x=f32([0, 1, 20, 30]))
    assert y.inconclusive.tolist() == [False, False, True, True]


def test_a_temp_may_go_unrounded_but_an_output_may_not():
    spec = """
    op f(x: f32[N]) -> (y: f32[N], z: f32[N], h: f16[N]) {
        temp t: f16[N]
        t = x
        h = x
        y = t - 1
        z = h - 1
    }"""
    outputs, unrounded = run(spec, x=f32([1 + 2**-12])).outputs, f32([2**-12])
    assert outputs["y"].compare(unrounded) is outputs["y"].compare(f32([0])) is None
    assert outputs["z"].compare(unrounded) is not None


def test_quantized_values_round_to_even_and_clamp():
    op = op_of("op f(x: qu8[N]) -> (y: qi8[N]) {\n y = x * 2\n}")
    x = Operand(np.array([0, 11, 13, 14, 255], np.uint8), 0.25, 10)
    y = evaluate(op, {}, {"x": x}, {"y": (1.0, 20)}).outputs["y"]
    assert (y.scale, y.zero_point, y.array.tolist()) == (1.0, 20, [15, 20, 22, 22, 127])
    assert (y.high - y.low).tolist() == [0, 1, 1, 0, 0]


def test_a_block_reads_what_was_there_before_it():
    spec = """
    op f(x: i32[N], steps: int in 0..9) -> (y: i32[N]) {
        y = x
        repeat t in steps {
            for n in N {
                y[n] = y[n] + (y[n - 1] ?? t)
            }
        }
    }"""
    assert output(spec, x=np.array([1, 0, 0, 0], np.int32), steps=3).array.tolist() == [4, 4, 3, 1]


def test_a_fold_runs_in_order_as_far_as_each_element_needs():
    spec = map_op("fold(acc * 10 + x[k] for k in n + 1 with acc = f32(0))")
    assert output(spec, x=f32([1, 2, 3])).array.tolist() == [1, 12, 123]


def test_a_host_condition_picks_the_statements():
    spec = "op f(x: f32[N], up: bool) -> (y: f32[N]) {\n if up {\n y = x + 1\n } else {\n y = x - 1\n }\n}"
    assert [output(spec, x=f32([5]), up=up).array.item() for up in (True, False)] == [6, 4]


def test_an_absent_tensor_reads_as_its_fallback():
    spec = "op f(x: f32[N], g: f32[N]?) -> (y: f32[N]) {\n for n in N {\n y[n] = x[n] * (g[n] ?? 2)\n }\n}"
    assert [output(spec, x=f32([5]), g=g).array.item() for g in (None, f32([3]))] == [10, 15]


def test_nominal_values_do_not_depend_on_bounds():
    arguments = {"x": normal(3, 50, 2), "axis": 1}
    with_bounds = output(SOFTMAX, {"T": "f32"}, **arguments)
    without = evaluate(op_of(SOFTMAX), {"T": "f32"}, arguments, precision=None).outputs["y"]
    np.testing.assert_array_equal(without.array, with_bounds.array)
