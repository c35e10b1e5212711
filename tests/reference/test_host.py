import numpy as np
import pytest

import opkiln
from opkiln.reference import Shaped, Unbound, host_value, infer
from tests.reference.specs import SOFTMAX, f32, op_of, output

WINDOWS = """
op windows(x: f32[*A, N], width: int in 1..N + 1, step: int in 1.. = width) -> (y: f32[*A, M]) {
    require step <= 4, "the step is too long"
    dim M = (N - width) // step + 1
    for *a in A, m in M {
        y[*a, m] = x[*a, m * step]
    }
}"""


def test_shapes_come_from_shapes_alone():
    found = infer(op_of(WINDOWS), {}, {"x": Shaped((2, 3, 10**12)), "width": 4})
    assert found.outputs["y"].shape == (2, 3, 10**12 // 4)
    assert (found.values["A"], found.values["step"]) == ((2, 3), 4)


def test_one_expression_needs_only_what_it_names():
    op = op_of(WINDOWS)
    shape = op.outputs[0].shape
    assert host_value(op, op.parameters[1].range.high, {}, {"N": 7}) == 8
    assert host_value(op, shape, {}, {"x": Shaped((5, 7)), "width": 2, "step": None}) == (5, 3)
    with pytest.raises(Unbound, match="step"):
        host_value(op, shape, {}, {"A": (), "N": 7, "width": 2})


@pytest.mark.parametrize(
    ("shape", "arguments"), [((7,), {"width": 8}), ((7,), {"width": 5}), ((), {"width": 1}), ((3,), {"width": 0})]
)
def test_refusals_read_as_the_planners_do(shape, arguments):
    x = np.zeros(shape, np.float32)
    with pytest.raises(opkiln.ArgumentError) as planned:
        opkiln.compile(WINDOWS).windows.plan(x, **arguments)
    with pytest.raises(opkiln.ArgumentError) as inferred:
        infer(op_of(WINDOWS), {}, {"x": x, **arguments})
    assert str(inferred.value) == str(planned.value)


def test_an_op_has_its_reference():
    y = opkiln.compile(SOFTMAX).softmax.reference(np.array([[500, 500, -500]], np.float16))
    assert (y.dtype, y.tolist()) == (np.float16, [[0.5, 0.5, 0]])


def test_an_ops_reference_raises_for_a_read_outside():
    spec = "op pick(x: f32[N], at: i32[M]) -> (y: f32[M]) {\n for m in M {\n y[m] = x[at[m]]\n }\n}"
    with pytest.raises(IndexError, match=r"spec.op:3: x\[at\[m\]\] is outside x"):
        opkiln.compile(spec).pick.reference(f32([1]), np.array([1], np.int32))


@pytest.mark.parametrize(("a", "shift"), [(0.1, 30), (0.1 / 2**23, 53), (0.1 / 2**30, 60)])
def test_a_ratio_that_is_a_power_of_two_does_not_straddle_it(a, shift):
    count = "count(a / b * f64(1 << n) < 1073741824.0 for n in 62)"
    found = output(f"op f(a: f64, b: f64) -> (y: i64[]) {{\n y = {count}\n}}", a=a, b=0.1)
    assert [found.compare(np.array(each)) is None for each in (shift - 1, shift, shift + 1)] == [False, True, False]
