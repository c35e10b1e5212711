import numpy as np
import pytest

from opkiln.reference import check_law
from tests.reference.specs import SOFTMAX, f32, normal, op_of, output

DOUBLE = """
op minus(a: f32[*S], b: f32[*S]) -> (y: f32[*S]) {
    y = a - b
}

op double(x: f32[*S]) -> (y: f32[*S]) {
    y = x * 2

    law "undone": minus(y, x) == x
    law "idle": y == x
    law "tenths": y * 0.1 ~= x / 5
}"""


def verdicts(text, types, outputs=None, quantization=None, **arguments):
    op = op_of(text)
    return [check_law(op, law, types, arguments, quantization, outputs=outputs) for law in op.laws]


@pytest.mark.parametrize("scalar", ["f16", "bf16", "f32", "f64"])
def test_close_allows_for_rounding_and_no_more(scalar):
    assert verdicts(SOFTMAX, {"T": scalar}, x=normal(20, 7)) == ["holds", "fails"]


def test_close_allows_for_quantization():
    spec = SOFTMAX.replace("T: float", "T: quantized")
    x = np.array([[3, 4, 4], [0, 0, 200]], np.uint8)
    assert verdicts(spec, {"T": "qu8"}, quantization={"y": (1 / 256, 0)}, x=x) == ["holds", "fails"]


@pytest.mark.parametrize("x", [[1, np.inf], [np.nan], []])
def test_a_law_is_skipped_for_infinity_nan_and_a_false_condition(x):
    assert verdicts(SOFTMAX, {"T": "f32"}, x=f32(x)) == ["skipped", "skipped"]


def test_a_law_is_skipped_if_an_intermediate_overflows():
    assert verdicts(DOUBLE, {}, x=f32([3e38])) == ["skipped"] * 3


def test_laws_may_call_ops():
    assert verdicts(DOUBLE, {}, x=normal(4, 5)) == ["holds", "fails", "holds"]


def test_laws_judge_a_kernels_outputs():
    x = normal(3, 9, dtype=np.float16)
    y = output(SOFTMAX, {"T": "f16"}, x=x).array
    assert verdicts(SOFTMAX, {"T": "f16"}, {"y": y}, x=x) == ["holds", "fails"]
    assert verdicts(SOFTMAX, {"T": "f16"}, {"y": y * np.float16(0.99)}, x=x)[0] == "fails"
    assert verdicts(DOUBLE, {}, {"y": f32([1])}, x=f32([1])) == ["fails", "holds", "fails"]
    assert verdicts(DOUBLE, {}, {"y": f32([np.nan])}, x=f32([1])) == ["fails"] * 3
