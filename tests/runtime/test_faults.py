from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime.specs import ramp

TABLE = ramp(3)
GOOD, BAD = np.array([2, 0], np.int32), np.array([0, 3], np.int32)


@pytest.mark.parametrize("ids", [BAD, -BAD])
def test_a_call_on_arrays_raises_at_once(ops, ids):
    for _ in range(2):
        with pytest.raises(IndexError, match="look_up: .*table"):
            ops.look_up(TABLE, ids)
        assert_array_equal(ops.look_up(TABLE, GOOD), [2, 0])


@pytest.mark.parametrize("wait", [lambda result: result.numpy(), lambda result: result.device.wait()])
def test_a_call_on_tensors_raises_at_the_next_wait_and_only_once(ops, dev, wait):
    result = ops.look_up(dev.tensor(TABLE), dev.tensor(BAD))
    with pytest.raises(IndexError, match="table"):
        wait(result)
    wait(result)


def test_no_status_is_read_unless_a_launch_may_fault(ops, dev, backend_calls):
    t = dev.tensor(TABLE)
    ops.add(t, t)
    dev.wait()
    assert "read" not in backend_calls


def test_a_fault_goes_to_whoever_reads_the_spoiled_result(ops, dev):
    with ThreadPoolExecutor(1) as thread:
        spoiled = thread.submit(ops.look_up, dev.tensor(TABLE), dev.tensor(BAD)).result()
        assert_array_equal(ops.look_up(TABLE, GOOD), [2, 0])
        with pytest.raises(IndexError):
            spoiled.numpy()
