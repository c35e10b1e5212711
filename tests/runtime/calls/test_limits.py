"""Devices that have no more than OpenCL promises."""

import dataclasses
import importlib
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln import ops
from opkiln_runtime.backends.opencl.backend import OpenCLBackend
from opkiln_runtime.steering import Steering, steer
from tests.stored.test_formats import FIRST

RNG = np.random.default_rng(0)


@pytest.fixture
def limited(monkeypatch):
    """Opens a device that takes so many bytes of arguments, and fails the test if a struct alone has more."""

    def opened(most):
        by_value = cl.Kernel._set_arg_buf

        def checked(kernel, position, value):
            assert len(value) + 8 * (kernel.num_args - 1) <= most
            by_value(kernel, position, value)

        monkeypatch.setattr(cl.Kernel, "_set_arg_buf", checked)
        device = opkiln.device(queue=cl.CommandQueue(opkiln.device().queue.context))
        device._backend._argument_bytes = most
        return device

    return opened


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def test_lstm_runs_with_1024_bytes_of_arguments(limited):
    device, tensors = limited(1024), (floats(3, 2, 5), floats(16, 5), floats(16, 4), floats(16))
    assert max(len(launch.geometry) for launch in ops.lstm.plan(*tensors, device=device).kernels) > 1024
    for found, expected in zip(ops.lstm(*tensors, device=device), ops.lstm.reference(*tensors), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])
def test_any_geometry_can_go_in_a_buffer(limited, gpu):
    device, a = limited(64), RNG.integers(0, 9, (40, 40)).astype(np.float32)
    matmul, reduce_sum = (steer(op, Steering(gpu=gpu)) for op in (ops.matmul, ops.reduce_sum))
    for rows in (40, 39):
        assert_array_equal(matmul(a[:rows], a, device=device), a[:rows] @ a)
        assert_array_equal(reduce_sum(a[:rows], axis=1, device=device).ravel(), a[:rows].sum(1))


def test_a_stored_package_fits_too(limited, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(FIRST / "opencl", tmp_path / "limited_ops")
    package, x = importlib.import_module("limited_ops"), np.float32([[1, 2], [3, 4]])
    try:
        assert_array_equal(package.affine(x, x[0], 3, "down", device=limited(64)), 3 * x - x[0])
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "limited_ops"]:
            del sys.modules[name]


def test_too_many_tensors_are_refused_by_name(limited):
    with pytest.raises(
        opkiln.DeviceError, match=r"add: .* the 3 tensors of add_\w+ do not fit in the device's 24 bytes"
    ):
        ops.add(floats(4), floats(4), device=limited(24))


def test_the_embedded_profile_is_refused_by_name():
    queue = SimpleNamespace(device=SimpleNamespace(name="Tiny ", profile="EMBEDDED_PROFILE"))
    with pytest.raises(opkiln.DeviceError, match="Tiny has only OpenCL's embedded profile"):
        OpenCLBackend(queue)


@pytest.mark.parametrize("method", ["bilinear", "area"])
def test_only_a_call_that_computes_in_f64_needs_it(dev, monkeypatch, method):
    lacking = dataclasses.replace(dev._traits, missing_types=frozenset({"f64"}))
    monkeypatch.setattr(dev, "_traits", lacking)
    monkeypatch.setattr(dev._backend, "traits", lacking)
    for dtype in (np.float32, np.float16, np.uint8):
        assert ops.resize.plan(np.zeros((3, 3), dtype), (5, 5), method, device=dev).kernels
    assert ops.resize.plan(np.zeros((3, 3), np.int32), (5, 5), "nearest", device=dev).kernels
    with pytest.raises(opkiln.DeviceError, match="resize: .* it computes in f64, which the device does not have"):
        ops.resize.plan(np.zeros((3, 3), np.int32), (5, 5), method, device=dev)
