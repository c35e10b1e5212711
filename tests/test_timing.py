from unittest.mock import Mock

import pyopencl as cl
import pytest

import opkiln
from opkiln import timing


def test_contenders_take_turns_and_an_outlier_does_not_count():
    turns = []
    scripts = {"a": iter([0.2, 0.01, 0.02, 0.2, 0.03, 0.04]), "b": iter([0.001] * 6)}

    def stopwatch(name):
        return lambda count: turns.append((name, count)) or next(scripts[name])

    times = timing.interleave({name: stopwatch(name) for name in scripts}, rounds=5)
    assert turns == [("a", 1), ("b", 1)] + [("a", 1), ("b", 10)] * 5
    assert (times["a"].median, times["a"].spread) == pytest.approx((0.03, 2 / 3))
    assert times["b"] == timing.Timing(0.001, 0)


def test_the_wall_clock_waits_for_each_run():
    events = []
    timing.host_stopwatch(lambda: events.append("run"), lambda: events.append("wait"))(2)
    assert events == ["run", "wait"] * 3


def test_the_device_clock_spans_the_runs_that_count():
    context = opkiln.device().queue.context
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    source, target = (cl.Buffer(context, cl.mem_flags.READ_WRITE, 1 << 20) for _ in range(2))
    events = []
    gpu = Mock(kind="gpu", queue=queue, wait=queue.finish)
    seconds = timing.device_stopwatch(gpu, lambda: events.append(cl.enqueue_copy(queue, target, source)))(3)
    assert 3 * seconds >= 0.999e-9 * (events[-1].profile.end - events[-3].profile.start) > 0
