import numpy as np
import pytest
import torch

from opkiln import ops
from tests.ops.drawing import DTYPES, FLOATS, QUANTIZED, matrix
from tests.ops.expecting import assert_holds, real


def default_codes(name, type_):
    if type_ in FLOATS:
        return None
    limits = np.iinfo(DTYPES[type_])
    return (1 / 256, limits.min) if name == "softmax" else (1 / 16, limits.max)


@matrix(
    name=("softmax", "log_softmax"),
    type_=FLOATS + QUANTIZED,
    kernels=[("softmax", "f32"), ("softmax", "qu8"), ("log_softmax", "bf16"), ("log_softmax", "qi8")],
    examples=10,
)
def test_against_torch(run, draw, name, type_):
    shape = draw.shape()
    x, axis, beta = draw.tensor(type_, shape, special=draw.choice(False, True)), draw.axis(shape), draw.choice(1.0, 0.3)
    expected = getattr(torch, name)(torch.tensor(real(x) * beta), axis).numpy()
    size = 1 if name == "log_softmax" else expected
    assert_holds(run(name, x, axis, beta), expected, type_, default_codes(name, type_), size)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_no_axis_needs_a_permuted_copy(axis):
    plan = ops.softmax.plan(np.empty((64, 64, 64), np.float32), axis)
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)
