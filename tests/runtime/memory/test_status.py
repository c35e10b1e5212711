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


def test_a_call_on_tensors_raises_at_the_next_wait_and_only_once(ops, dev):
    ops.look_up(dev.tensor(TABLE), dev.tensor(BAD))
    with pytest.raises(IndexError, match="table"):
        dev.wait()
    dev.wait()


def test_a_status_that_no_read_sets_is_raised_once(ops, dev):
    verdict = dev._faults.begin()
    dev._backend.write(verdict.word.buffer, 0, np.full(4, 0x7F, np.uint8))
    dev._faults.queued(verdict)
    with pytest.raises(IndexError, match="the driver gave a status of 2139062143"):
        dev.wait()
    assert_array_equal(ops.look_up(TABLE, GOOD), [2, 0])


def assert_spoiled(*tensors):
    for tensor in tensors:
        with pytest.raises(IndexError, match="look_up: .*table"):
            tensor.numpy()


def test_a_spoiled_value_never_reaches_the_host_and_the_others_do(ops, dev):
    table, good, bad = map(dev.tensor, (TABLE, GOOD, BAD))
    # The second round takes the shortcuts.
    for _ in range(2):
        before, spoiled, after = (ops.look_up(table, ids) for ids in (good, bad, good))
        early, fine = ops.add(spoiled, after), ops.add(before, after)
        with pytest.raises(IndexError):
            ops.add(TABLE, TABLE)
        late = ops.add(early, fine, out=dev.empty(2))
        assert_spoiled(spoiled, spoiled, spoiled[::-1], early, late)
        with pytest.raises(IndexError):
            ops.add(late, 1, out=np.empty(2, np.float32))
        assert_array_equal([before, after, fine], [[2, 0], [2, 0], [4, 0]])
        assert_array_equal(ops.add(fine, fine, out=late), [8, 0])


def test_only_the_written_part_of_a_buffer_is_spoiled_until_it_is_written_again(ops, dev):
    block = dev.tensor(ramp(3, 2))
    first, second = block[0], block[1]
    ops.look_up(dev.tensor(TABLE), dev.tensor(BAD), out=block[1])
    assert_spoiled(second, block)
    assert_array_equal(first, [0, 1])
    # This input is copied first.
    assert_spoiled(ops.add(second[::-1], 1, out=second))
    ops.add(first, 1, out=second, window=slice(0, 1))
    assert_spoiled(block)
    ops.add(first, 1, out=second, window=slice(1, 2))
    assert_array_equal(block, [[0, 1], [1, 2], [4, 5]])


def test_a_long_loop_without_waits_keeps_its_fault_and_little_else(ops, dev):
    table, good, total = dev.tensor(TABLE), dev.tensor(GOOD), dev.tensor(ramp(2))
    ops.look_up(table, dev.tensor(BAD))
    for _ in range(600):
        ops.add(total, ops.look_up(table, good), out=total)
    assert len(total._sources()) <= 256
    with pytest.raises(IndexError):
        dev.wait()
    assert_array_equal(total, [1200, 1])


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
