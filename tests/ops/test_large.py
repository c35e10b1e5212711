"""Tensors that 32-bit indices cannot address, or that the device cannot hold."""

import numpy as np
import pytest

import opkiln
from opkiln import ops

ROWS, COLUMNS = 2**15 + 1, 2**16 + 3


@pytest.fixture(scope="module")
def x():
    assert ROWS * COLUMNS > 2**31
    # No two rows or columns within a few hundred of each other are alike.
    return (np.arange(ROWS) % 251).astype(np.uint8)[:, None] + (np.arange(COLUMNS) % 241 * 3).astype(np.uint8)


def bands():
    return (slice(start, start + 1024) for start in range(0, ROWS, 1024))


@pytest.mark.slow
def test_a_map(x):
    y = ops.add(x, np.uint8(7))
    assert all(np.array_equal(y[band], x[band] + np.uint8(7)) for band in bands())


@pytest.mark.slow
def test_a_reduction(x):
    totals = x.sum(1, dtype=np.int64)
    np.testing.assert_array_equal(ops.reduce_sum(x, dtype="i64"), totals)
    assert ops.reduce_sum(x.reshape(-1), dtype="i64") == totals.sum()


@pytest.mark.slow
def test_a_permute(x):
    y = ops.permute(x, (1, 0))
    assert all(np.array_equal(y[:, band].T, x[band]) for band in bands())


def test_a_tensor_past_the_allocation_limit_is_refused_with_both_sizes():
    limit = opkiln.device().queue.device.max_mem_alloc_size
    with pytest.raises(opkiln.DeviceError) as refusal:
        ops.fill((limit + 1,), 0, dtype="u8")
    message = str(refusal.value).replace(",", "")
    assert str(limit) in message
    assert str(limit + 1) in message
