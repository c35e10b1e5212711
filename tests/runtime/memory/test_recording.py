import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import opkiln
from opkiln_runtime.calls.planner import Planner
from tests.runtime.specs import ramp


def test_calls_are_noted_and_each_run_repeats_them_without_planning(ops, dev, monkeypatch):
    at, x = dev.tensor(ramp(4)), dev.tensor(ramp(4))
    ops.add(at, 1, out=at)  # A call that is known already is noted too.
    with dev.record() as step:
        y = ops.add(ops.add.plan(x, at).run(x, at), [10, 20, 30, 40])
        ops.add(at, 1, out=at)
    np.testing.assert_array_equal(at.numpy(), ramp(4) + 1)
    assert len(step.kernels) == 3
    monkeypatch.delattr(Planner, "outputs")
    for turn in 1, 2, 3:
        step.run()
        np.testing.assert_array_equal(y.numpy(), 2 * ramp(4) + turn + [10, 20, 30, 40])


def test_it_keeps_its_tensors_and_its_results_outlive_it(ops, dev):
    x = ops.add(dev.tensor(ramp(4)), 1)
    with dev.record() as step:
        y = ops.add(ops.add(x, x), 1)
    del x
    others = [ops.add(dev.tensor(ramp(4)), 100) for _ in range(8)]
    step.run()
    del step
    gc.collect()
    others += [ops.add(dev.tensor(ramp(4)), 100) for _ in range(8)]
    np.testing.assert_array_equal(y.numpy(), 2 * ramp(4) + 3)
    for other in others:
        np.testing.assert_array_equal(other.numpy(), ramp(4) + 100)


def test_calls_share_one_workspace_and_the_memory_of_dropped_results(ops, dev):
    x = y = dev.tensor(ramp(4096))
    small, needed = dev.tensor(ramp(8)), ops.spin.plan(x, 2).workspace_bytes
    before = dev._pool.held_bytes
    with dev.record() as step:
        z = ops.spin(small, 2)
        for _ in range(50):
            y = ops.spin(y, 2)
    assert step.workspace_bytes == needed > 0
    assert dev._pool.held_bytes - before <= 4 * x.nbytes
    step.run()
    np.testing.assert_array_equal(y.numpy(), np.roll(ramp(4096), -100) + 100)
    np.testing.assert_array_equal(z.numpy(), np.roll(ramp(8), -2) + 2)


def test_an_input_that_out_overlaps_is_copied_on_each_run(ops, dev):
    x = dev.tensor(ramp(9))
    with dev.record() as step:
        ops.add(x[:0:-1], 1, out=x[1:])
    step.run()
    step.run()
    np.testing.assert_array_equal(x.numpy(), [0, *ramp(9)[1:] + 2])


def test_windows_workspaces_several_outputs_and_empty_tensors(ops, dev):
    x, part, room = dev.tensor(ramp(2, 3)), dev.tensor(np.zeros((2, 3), np.float32)), dev.workspace(4096)
    with dev.record() as step:
        total, difference = ops.both(x, x)
        ops.add(total, 1, out=part, window=(slice(1, 2),))
        spun = ops.spin(x[0], 2, workspace=room)
        nothing = ops.add(x[:0], 1)
        filled = ops.fill((2,), 1.5, device=dev)
    step.run()
    assert (part.numpy().tolist(), difference.numpy().any()) == ([[0, 0, 0], [7, 9, 11]], False)
    assert (spun.numpy().tolist(), nothing.numpy().shape, filled.numpy().tolist()) == ([4, 2, 3], (0, 3), [1.5, 1.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, t: ops.add(t, ramp(4)), "add: b is an array"),
        (lambda ops, t: ops.add(ramp(4), ramp(4)), "add: a is an array"),
        (lambda ops, t: ops.add(t, t, out=ramp(4)), "add: y is an array"),
        (lambda ops, t: ops.fill((2,), 1.5), "fill: .* pass device="),
        (lambda ops, t: ops.add(t, t, window=slice(1)), "add: .* pass out="),
        (lambda ops, t: t.numpy(), "numpy"),
        (lambda ops, t: bool(t[0]), "reading a tensor"),
        (lambda ops, t: pickle.dumps(t), "reading a tensor"),
        (lambda ops, t: t.device.wait(), "dev.wait"),
        (lambda ops, t: t.device.tensor(ramp(4)), "dev.tensor"),
        (lambda ops, t: t.device.record().__enter__(), "do not nest"),
        (lambda ops, t: t.device.record().run(), "run"),
    ],
)
def test_what_needs_the_host_is_refused_by_name_and_the_recording_goes_on(ops, dev, call, message):
    t = dev.tensor(ramp(4))
    ops.add(ramp(4), ramp(4))
    with dev.record() as step:
        with pytest.raises(opkiln.ArgumentError, match=message):
            call(ops, t)
        y = ops.add(t, t)
    step.run()
    assert (len(step.kernels), y.numpy().tolist()) == (1, [0, 2, 4, 6])


def test_a_result_cannot_be_read_before_the_first_run(ops, dev):
    x = dev.tensor(ramp(4))
    with dev.record() as first:
        y = ops.add(x, x)
    with dev.record() as second:
        z = ops.add(y, x)
    second.run()
    for tensor in y, z, ops.add(y, 1):
        with pytest.raises(opkiln.ArgumentError, match="add: .* has not run"):
            tensor.numpy()
    first.run()
    second.run()
    np.testing.assert_array_equal(z.numpy(), 3 * ramp(4))


def test_an_exception_in_the_block_runs_nothing_and_leaves_the_device_usable(ops, dev):
    x = dev.tensor(ramp(4))
    with pytest.raises(KeyError), dev.record() as step:
        ops.add(x, 1, out=x)
        raise KeyError
    with pytest.raises(opkiln.ArgumentError, match="not complete"):
        step.run()
    with pytest.raises(opkiln.ArgumentError, match="made once"), step:
        pass
    np.testing.assert_array_equal(ops.add(x, x).numpy(), 2 * ramp(4))


def test_a_failed_read_raises_and_spoils_until_a_good_run(ops, dev):
    table, ids, halves = dev.tensor(ramp(5)), dev.tensor(np.int32([1, 7])), dev.empty((4,))
    with dev.record() as step:
        ops.look_up(table, ids, out=halves[:2])
        ops.look_up(table, ids, out=halves[2:])
        y = ops.add(halves, 1)
    for _ in range(2):
        ops.add(np.int32([1, 7]), 0, out=ids)
        step.run()
        with pytest.raises(IndexError, match="look_up"):
            dev.wait()
        with pytest.raises(IndexError, match="look_up"):
            ops.add(y, 1).numpy()
        ops.add(np.int32([1, 4]), 0, out=ids)
        step.run()
        assert y.numpy().tolist() == [2, 5, 2, 5]


def test_a_step_that_runs_past_its_cache_raises_and_leaves_the_rest_readable(ops, dev):
    append = opkiln.compile(
        "op append(inout cache: f32[S, D], key: f32[D], at: i32[1]) -> () { for d in D { cache[at[0], d] = key[d] } }"
    ).append
    cache, key, at = dev.tensor(ramp(4, 2)), dev.tensor(ramp(2)), dev.tensor([0])
    with dev.record() as step:
        append(cache[:3], ops.add(key, 10, out=key), at)
        ops.add(at, 1, out=at)
    for _ in range(4):
        step.run()
    with pytest.raises(IndexError, match="append"):
        dev.wait()
    assert (cache.numpy().tolist(), at.numpy().tolist()) == ([[10, 11], [20, 21], [30, 31], [6, 7]], [4])


def test_a_spoiled_input_spoils_what_a_run_writes(ops, dev):
    x = dev.tensor(ramp(2))
    with dev.record() as step:
        y = ops.add(x, 1)
    ops.look_up(dev.tensor(ramp(5)), dev.tensor(np.int32([1, 7])), out=x)
    step.run()
    for _ in range(2):
        with pytest.raises(IndexError):
            y.numpy()


def test_other_threads_run_during_a_recording_and_replays_take_turns(ops, dev):
    x, count = dev.tensor(ramp(4)), dev.tensor(np.zeros(4, np.float32))
    gate = threading.Barrier(4)

    def replay(_):
        gate.wait()
        for _ in range(100):
            step.run()

    with ThreadPoolExecutor(4) as threads:
        with dev.record() as step:
            ops.add(ops.spin(count, 2), 1, out=count)
            assert threads.submit(lambda: ops.add(x, x).numpy().tolist()).result() == [0, 2, 4, 6]
        list(threads.map(replay, range(4)))
    assert count.numpy().tolist() == [1200] * 4


@pytest.mark.parametrize("properties", [0, cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE])
def test_a_users_queue_and_arrays(ops, dev, properties):
    queue = cl.CommandQueue(dev.queue.context, properties=properties)
    own, array = opkiln.device(queue=queue), pyopencl.array.to_device(queue, ramp(4))
    elsewhere = dev.tensor(ramp(4))
    with own.record() as step:
        ops.add(ops.add(array, 1), 1, out=array)
        with pytest.raises(opkiln.ArgumentError, match="add: .* not the device"):
            ops.add(elsewhere, 1)
    step.run()
    step.run()
    np.testing.assert_array_equal(array.get(), ramp(4) + 4)


def test_on_gles(ops, gles):
    table, ids = gles.tensor(ramp(5)), gles.tensor(np.int32([1, 2]))
    with gles.record() as step:
        y = ops.look_up(table, ids)
        ops.add(ids, 2, out=ids)
    step.run()
    step.run()
    assert y.numpy().tolist() == [3, 4]
    step.run()
    with pytest.raises(IndexError):
        y.numpy()
