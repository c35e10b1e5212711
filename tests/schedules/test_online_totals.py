"""A GPU takes the total of a long softmax row in the pass that finds its maximum."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import opkiln
from opkiln import ops
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_units import launches

log_sum = opkiln.compile("""
op log_sum(x: f32[M, N], t: f32) -> (y: f32[M]) {
    for i in M {
        let top = max(x[i, k] / t for k in N)
        y[i] = top + log(sum(exp(x[i, k] / t - top) for k in N))
    }
}
""").log_sum


def online(op, kernel, *arguments, **named):
    name = f"{op.definition.name}_{kernel}_gpu"
    knobs = {(name, knob): value for knob, value in {"ONLINE": 1, "HELD": 0, "GROUP": 64, "VEC": 4}.items()}
    op = steer(op, Steering(True, frozenset([name]), knobs))
    kernels = op.plan(*arguments, **named).kernels
    assert len(kernels) == (2 if kernel == "split_row" else 1)
    assert all("-DONLINE=1" in each.options for each in kernels)
    return op(*arguments, **named)


@pytest.mark.parametrize("kernel", ["row", "split_row"])
def test_a_maximum_may_rise_in_every_round_or_not_be_finite(kernel):
    x = np.random.default_rng(0).standard_normal((7, 9001), np.float32) * 5
    x[1], x[2, :8000], x[3], x[4, 5000], x[5, 8999], x[6, 77] = (
        np.arange(9001) / 300,
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
        1e30,
    )
    scores = torch.tensor(x).double()
    found = online(ops.softmax, kernel, x, beta=0.5)
    assert_allclose(found, (scores * 0.5).softmax(1), rtol=5e-6)
    assert found[6, 77] == 1
    expected = (scores / 2).logsumexp(1).numpy()
    expected[3:5] = np.nan
    assert_allclose(online(log_sum, kernel, x, 2.0), expected, rtol=1e-6)


def test_only_rows_that_would_be_read_again_are_taken_so():
    def options(*shape):
        return ["-DONLINE=1" in each.options for each in launches(ops.softmax, ("f32", shape))]

    assert options(1, 1 << 24) == [True, True]
    assert options(334, 50257) == [True]
    assert options(4096, 4096) == [False]
