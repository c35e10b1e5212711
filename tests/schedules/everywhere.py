"""A fixture that runs a call on the reference, in each form of the kernels, and on GLES."""

import numpy as np
import pytest

import opkiln
from opkiln_runtime.steering import Steering, steer

SELDOM = [pytest.param(name, marks=pytest.mark.sweep) for name in ("gpu", "gles")]


@pytest.fixture(params=["reference", "cpu", *SELDOM])
def run(request):
    def call(op, *arguments):
        if request.param == "reference":
            return op.reference(*arguments)
        if request.param != "gles":
            return steer(op, Steering(gpu=request.param == "gpu"))(*arguments)
        result = op(*arguments, device=request.getfixturevalue("gles"))
        return np.asarray(result) if isinstance(result, opkiln.Tensor) else result

    return call
