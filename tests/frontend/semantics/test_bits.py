"""Names of newer built-ins that a spec has taken, and the bounds of what those give."""

import numpy as np

from tests.frontend.semantics.specs import f32, outputs, result


def test_a_fn_or_a_parameter_may_have_a_built_ins_name():
    text = """
    fn popcount(v) = v + 100
    op f(bitcast: f32[N], random: int = 2) -> (atan2: f32[N]) { atan2 = popcount(bitcast) * random }
    """.replace("\n    ", "\n")
    assert result(text, bitcast=f32([1])) == [202]


def test_an_op_of_that_name_is_called_outside_its_own_body():
    text = """
    op atan2(a: f32[N], b: f32[N]) -> (y: f32[N]) { y = atan2(a, b) + 100 }
    op f(x: f32[N]) -> (y: f32[N]) { y = atan2(0 * x, x + 1) }
    """.replace("\n    ", "\n")
    assert result(text, x=f32([1])) == [100]


def test_the_bits_of_a_computed_float_are_as_uncertain_as_it_is():
    found = outputs("op f(x: f32[N]) -> (y: i32[N]) { y = bitcast(exp(x), i32) }", x=f32([0.5]))["y"]
    exact = np.exp(f32([0.5])).view(np.int32)
    assert found.compare(exact + 2) is None
    assert found.compare(exact + 9) is not None


def test_an_open_state_takes_the_precision_of_the_others():
    text = """op f(x: f64[N]) -> (y: f64[]) {
        let total, _ = fold((a + x[k] * w, w / 3) for k in N with a, w = (0.0, 1.0))
        y = total
    }"""
    assert abs(result(text, x=np.ones(3)) - (1 + 1 / 3 + 1 / 9)) < 1e-15
