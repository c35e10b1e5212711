"""A check holds a gradient to finite differences of its op."""

from dataclasses import replace

import numpy as np
import pytest

import opkiln
from opkiln.ir.operations import ELEMENTWISE
from opkiln.testing.checking.differences import check_differences
from opkiln.testing.drawing.solving import Limits
from opkiln.testing.drawing.subject import subject_of
from tests.passes.gradients.deriving import derived, verdicts


def spec(value, name="f"):
    return f"op {name}(x: f32[N]) -> (y: f32[N]) {{\n    for n in N {{\n        y[n] = {value}\n    }}\n}}"


@pytest.mark.parametrize("formula", ["g * (1 - y)", "1.01 * g * (1 - y * y)", "0"])
def test_a_planted_derivative_is_caught(monkeypatch, formula):
    """The kernels agree with the gradient's own reference, which has the same fault."""
    monkeypatch.setitem(ELEMENTWISE, "tanh", replace(ELEMENTWISE["tanh"], derivative=(formula,)))
    forward = opkiln.compile(f"# With {formula} for the derivative.\n{spec('tanh(x[n]) * x[n]')}").f
    with pytest.raises(AssertionError, match=r"grad_x gives a slope of \S+ where finite differences give"):
        opkiln.testing.check(opkiln.grad(forward), profile="quick", examples=3)


@pytest.mark.parametrize(
    "value",
    [
        "max(x[n], 0) + abs(x[n] - 1)",
        "floor(x[n] * 4096) * x[n]",
        "x[n] - max(x[k] for k in N)",
        "x[n] + 1e18 - 1e18",
        "x[n] + (inf if n == 0 else 0)",
        "x[n] * (inf if n == 0 else 1)",
    ],
)
def test_kinks_jumps_and_rounding_raise_no_alarm(value):
    tally = check_differences(subject_of(opkiln.grad(opkiln.compile(spec(value)).f)), 12, 0, Limits(1000))
    assert not tally.failures
    assert tally.notes or tally.unreached


@pytest.mark.parametrize("distance", [0, 1e-12, 1e-7, 1e-6, 3e-5])
def test_a_kink_within_a_step_gives_no_verdict(distance):
    call = {"x": np.array([1 + distance]), "grad_y": np.ones(1)}
    found = {verdicts(derived(spec("max(x[n], 1)")), call, np.random.default_rng(seed))["x"] for seed in range(8)}
    assert False in found
    assert found <= {True, False}


def test_a_nan_where_the_op_is_smooth_is_reported():
    op = derived(spec("sqrt(x[n] - x[n]) + x[n]"))
    found = verdicts(op, {"x": np.ones(2), "grad_y": np.ones(2)}, np.random.default_rng(0))
    assert found == {"x": "is not finite where the op has a finite slope"}
