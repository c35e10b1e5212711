import dataclasses
import gc
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opkiln import DeviceError
from opkiln_runtime.backends.interface import OutOfMemoryError
from opkiln_runtime.calls.planner import CACHED_CALLS
from opkiln_runtime.memory.pool import Pool
from opkiln_runtime.steering import Steering, steer
from tests.runtime.specs import ramp

MB = 1 << 20


@pytest.fixture
def pool(dev, monkeypatch):
    """A pool on a device of 16 MB."""
    monkeypatch.setattr(dev._backend, "traits", dataclasses.replace(dev._traits, kind="cpu", memory_bytes=16 * MB))
    return Pool(dev._backend)


def test_freed_memory_is_used_again(pool, backend_calls):
    first = pool.allocate(100_000).serial
    assert pool.allocate(100_001).serial == first
    assert backend_calls == ["allocate"]


def test_memory_in_use_is_not_handed_out_again(pool):
    held = [pool.allocate(MB) for _ in range(3)]
    del held[1]
    held += [pool.allocate(MB) for _ in range(6)]
    assert len({memory.buffer.int_ptr for memory in held}) == 8
    assert pool.held_bytes == 8 * MB


def test_idle_memory_is_bounded(pool):
    held = [pool.allocate(MB) for _ in range(12)]
    held.clear()
    assert 0 < pool.held_bytes <= 4 * MB


def test_running_out_is_an_error_that_leaves_the_device_usable(pool):
    held = [pool.allocate(7 * MB), pool.allocate(7 * MB)]
    with pytest.raises(DeviceError, match="out of memory: 3,145,728 bytes .* 14,680,064 of its 16,777,216"):
        pool.allocate(3 * MB)
    held.append(held)
    del held
    assert pool.allocate(15 * MB).size == 15 * MB


def test_idle_memory_is_released_when_the_driver_has_none(pool, monkeypatch):
    allocate = pool.backend.allocate

    def only_with_an_empty_pool(size):
        if pool.held_bytes:
            raise OutOfMemoryError
        return allocate(size)

    pool.allocate(MB)
    monkeypatch.setattr(pool.backend, "allocate", only_with_an_empty_pool)
    assert pool.allocate(2 * MB).size == 2 * MB


def test_a_hundred_thousand_calls_leak_nothing(ops, dev):
    x = ramp(8)
    t = dev.tensor(x)

    def held_after(calls):
        for number in range(calls):
            result = ops.add(t, t) if number % 50 else ops.add(x, x)
        assert_array_equal(result, 2 * x)
        del result
        gc.collect()
        return sys.getallocatedblocks(), dev._pool.held_bytes

    (objects, memory), (objects_after, memory_after) = held_after(1000), held_after(100_000)
    assert objects_after - objects < 1000
    assert memory_after <= memory


def test_an_op_remembers_a_bounded_number_of_calls(ops, dev):
    shift, t = steer(ops.shift, Steering()), dev.tensor(np.zeros(6, np.float32))
    for number in range(CACHED_CALLS + 20):
        assert_array_equal(shift(t, window=number), [number] * 6)
    assert len(shift._shortcuts) == len(shift._planner._routines) == len(shift._planner._outputs) == CACHED_CALLS
