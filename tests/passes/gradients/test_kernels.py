"""The kernels of the library's gradients, as `opkiln check` runs them."""

import pytest

import opkiln
from opkiln import ops

SOME = ["softmax", "rms_norm"]
MORE = ["layer_norm", "gather", "max_pool2d", "cumsum", "div"]
REST = ["attention", "matmul", "dense", "conv2d", "group_norm", "resize", "pad", "rnn", "fft", "sort", "lp_norm"]


@pytest.mark.parametrize(
    "name",
    [
        *SOME,
        *(pytest.param(name, marks=pytest.mark.sweep) for name in MORE),
        *(pytest.param(name, marks=pytest.mark.slow) for name in REST),
    ],
)
def test_a_gradient_passes_its_check(name):
    opkiln.testing.check(opkiln.grad(getattr(ops, name)), profile="quick", examples=12)
