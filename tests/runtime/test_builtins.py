"""Builds that bring their own declarations of built-in functions, on the driver that allows it."""

import numpy as np
import pytest

from opkiln import ops
from opkiln_runtime.opencl import builtins, drivers, programs
from opkiln_runtime.steering import Steering, steer

PASTED = "#define CAT(a, b) a##b\n__kernel void k(__global float *x) { x[0] = CAT(cb, rt)(x[0]); }"


@pytest.fixture
def builds(dev, monkeypatch, tmp_path):
    """For each build from source, whether it skipped the driver's header."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    skipped, build = [], programs.from_source
    monkeypatch.setattr(
        programs, "from_source", lambda *args: skipped.append(builtins.OPTION in args[3]) or build(*args)
    )
    return skipped


def is_embedded(dev):
    return drivers.is_pocl(dev.queue.device) and "PoCL 3.0" in dev.queue.device.platform.version


@pytest.mark.parametrize("gpu", [False, True])
def test_a_generated_kernel_finds_all_that_it_needs(dev, builds, gpu):
    x = np.arange(256, dtype=np.int32)
    cast = steer(ops.cast, Steering(gpu=gpu, edit=lambda text: text + "// Not built before.\n"))
    np.testing.assert_array_equal(cast(x, dtype="f16"), x)
    assert builds == [is_embedded(dev)]


def test_a_name_that_was_left_out_costs_only_another_build(dev, builds):
    assert dev._backend.programs.kernel(PASTED, "k", ()).instance.kernel.function_name == "k"
    assert builds == ([True, False] if is_embedded(dev) else [False])
