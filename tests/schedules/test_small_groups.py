"""The tiled kernels on a GPU with small work-groups and little local memory."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ops
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_choice import dense, planned, quantized
from tests.schedules.test_contraction import whole
from tests.schedules.test_gpu_forms import numbers, specs

SCALE = {"out_scale": 0.01, "out_zero_point": 128}


@pytest.fixture
def shrink(monkeypatch):
    def to(group):
        device = opkiln.device()
        target = device._traits.target._replace(largest_group=group, local_bytes=16384)
        monkeypatch.setattr(device, "_traits", replace(device._traits, target=target))

    return to


@pytest.mark.parametrize("group", [64, 96, 128])
@pytest.mark.parametrize(
    ("schedule", "op", "tensors", "named"),
    [
        ("transpose", ops.permute, [dense(1024, 1024)], {"order": (1, 0)}),
        ("transpose", ops.permute, [dense(1023, 1021, dtype="f64")], {"order": (1, 0)}),
        ("transpose", ops.permute, [dense(1024, 1024, dtype="u8")], {"order": (1, 0)}),
        ("lookup", ops.tanh, [quantized(512, 512)], SCALE),
        ("short_rows", ops.softmax, [dense(4096, 7)], {}),
        ("contraction", ops.matmul, [dense(4096, 512), dense(512, 4096)], {}),
        ("contraction", ops.matmul, [dense(40, 64), dense(64, 24)], {}),
        ("contraction", ops.conv2d, [dense(8, 64, 56, 56), dense(64, 64, 3, 3)], {}),
    ],
)
def test_they_are_still_chosen(shrink, group, schedule, op, tensors, named):
    shrink(group)
    (launch,) = planned(op, True, *tensors, **named).kernels
    assert launch.schedule == schedule
    assert launch.group_size <= group


def in_64(op, schedule, *arguments, **named):
    op = steer(op, Steering(gpu=True))
    assert [(each.schedule, each.group_size) for each in op.plan(*arguments, **named).kernels] == [(schedule, 64)]
    return op(*arguments, **named)


@pytest.mark.parametrize(("dtype", "shape"), [(np.uint8, (131, 70)), (np.uint16, (136, 72))])
def test_a_transposition_is_right(shrink, dtype, shape):
    shrink(64)
    x = numbers(*shape, dtype=dtype, most=256)
    assert_array_equal(in_64(specs.swapped, "transpose", x), x.T)


def test_the_whole_table_is_filled(shrink):
    x = opkiln.device().tensor(np.arange(4099).astype(np.uint8), scale=0.02, zero_point=120)
    expected = steer(ops.tanh, Steering(kernels=frozenset()))(x, **SCALE).numpy()
    shrink(64)
    assert_array_equal(in_64(ops.tanh, "lookup", x, **SCALE).numpy(), expected)


def test_short_rows_are_right(shrink):
    shrink(64)
    x = numbers(129, 5)
    assert_array_equal(in_64(specs.below_top, "short_rows", x), x.max(1, keepdims=True) - x)


@pytest.mark.parametrize(("m", "k", "n"), [(13, 37, 21), (251, 201, 253)])
def test_a_product_is_right(shrink, m, k, n):
    shrink(64)
    a, b = whole(m, k), whole(k, n)
    assert_array_equal(in_64(ops.matmul, "contraction", a, b), a @ b)
