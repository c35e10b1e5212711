"""Steering, tuning, and a driver that allows less than its device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opkiln import DeviceError, Error
from opkiln.targets import manifest
from opkiln_runtime.backends.interface import GroupTooLargeError
from opkiln_runtime.calls import tuning
from opkiln_runtime.steering import Steering, steer
from tests.runtime.specs import ramp

X = ramp(64, 64)


def test_steering_picks_kernels_and_leaves_the_op_alone(ops):
    assert steer(ops.add, Steering(kernels=frozenset())).plan(X, X).kernels[0].schedule == "general"
    assert ops.add.plan(X, X).kernels[0].schedule == "map"


def test_a_kernel_that_does_not_build_is_a_device_error_with_the_log(ops):
    broken = steer(ops.add, Steering(edit=lambda text: text + "\n#error planted\n"))
    with pytest.raises(DeviceError, match="(?s)could not build kernel .*planted"):
        broken(X, X)


@pytest.fixture
def groups_of_16(dev, monkeypatch):
    build, sizes = dev._backend.build, []

    def limited(source, launch, token):
        sizes.append(launch.group_size)
        if launch.group_size > 16:
            raise GroupTooLargeError("too large", 16)
        return build(source, launch, token)

    monkeypatch.setattr(dev._backend, "build", limited)
    return sizes


def test_a_kernel_limited_to_smaller_groups_is_planned_again(ops, groups_of_16):
    assert_array_equal(steer(ops.add, Steering(gpu=True))(X, X), 2 * X)
    assert groups_of_16[0] > 16 >= groups_of_16[-1]


@pytest.fixture
def tuning_file(ops, dev, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    yield tuning.path(dev._traits)
    ops.add._forget()


def another_vector_width(plan):
    kernel = plan.kernels[0]
    entries = manifest.read(plan._op.files("manifest.json"))["ops"]["add"]["kernels"]
    widths = next(entry["knobs"]["VEC"] for entry in entries if entry["name"] == kernel.name)
    return kernel.name, next(width for width in widths if f"-DVEC={width}" not in kernel.options)


def test_tuned_settings_reach_calls_of_the_same_class_only(ops, tuning_file):
    others = [(X.astype(np.int32),) * 2, (ramp(512, 64),) * 2]
    before = [ops.add.plan(*args).kernels for args in others]
    kernel, width = another_vector_width(ops.add.plan(X, X))
    assert ops.add.plan(X, X)._save_knobs({(kernel, "VEC"): width}) == tuning_file

    similar = ramp(65, 64)
    assert f"-DVEC={width}" in ops.add.plan(similar, similar).kernels[0].options
    assert_array_equal(ops.add(similar, similar), 2 * similar)
    assert [ops.add.plan(*args).kernels for args in others] == before


@pytest.mark.parametrize("content", ["", '{"format": 1, "op', "[]", '{"format": 1, "ops": {"add": 3}}'])
def test_a_damaged_tuning_file_is_ignored(ops, tuning_file, content):
    tuning_file.parent.mkdir()
    tuning_file.write_text(content)
    assert ops.add.plan(X, X).kernels == steer(ops.add, Steering()).plan(X, X).kernels


def test_a_newer_tuning_file_is_neither_read_nor_overwritten(ops, tuning_file):
    tuning_file.parent.mkdir()
    tuning_file.write_text('{"format": 2}')
    with pytest.warns(UserWarning, match="upgrade opkiln"):
        assert ops.add.plan(X, X).kernels
    with pytest.raises(Error, match="format 2"):
        ops.add.plan(X, X)._save_knobs({})
    assert tuning_file.read_text() == '{"format": 2}'
