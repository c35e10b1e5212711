"""Times work fairly: ready outputs, contenders in turns, a median and its spread.

`opkiln bench` and the benchmark suite share this method.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

from opkiln.calling import ReadyCall
from opkiln.loading import compile
from opkiln_runtime import Device, Op, device

ROUNDS = 9

# Runs its work so many times, and gives the seconds that one run took.
Stopwatch = Callable[[int], float]
Name = TypeVar("Name")

_TURN_SECONDS = 0.01
_MOST_RUNS_A_TURN = 50
# Work that takes longer than this is given three turns only.
_SLOW_SECONDS = 0.3
_BALLAST_BYTES = 128 << 20
_MOST_FILLS = 500
_COPY = "op copy(x: u32[N]) -> (y: u32[N]) {\n    y = x\n}\n"


@dataclass(frozen=True)
class Timing:
    """Seconds a run, and the distance between the quartiles as a share of that."""

    median: float
    spread: float

    def __str__(self) -> str:
        return f"{self.median * 1000:.4g} ms (spread {self.spread:.0%})"


def open_device(which: str | None = None) -> Device:
    """The device, and on a GPU a queue that records when its commands ran."""
    found = device(which)
    if found.kind != "gpu" or found.queue is None:
        return found
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    return device(queue=cl.CommandQueue(found.queue.context, found.queue.device, properties=profiling))


def interleave(stopwatches: Mapping[Name, Stopwatch], rounds: int = ROUNDS) -> dict[Name, Timing]:
    """Warms each contender up, then times them in turns, so that a noisy moment costs them all alike."""
    first = {name: max(stopwatch(1), 1e-9) for name, stopwatch in stopwatches.items()}
    counts = {name: min(math.ceil(_TURN_SECONDS / seconds), _MOST_RUNS_A_TURN) for name, seconds in first.items()}
    if max(first.values()) > _SLOW_SECONDS:
        rounds = min(rounds, 3)
    samples: dict[Name, list[float]] = {name: [] for name in stopwatches}
    for _ in range(max(rounds, 2)):
        for name, stopwatch in stopwatches.items():
            samples[name].append(stopwatch(counts[name]))
    return {name: _summary(seconds) for name, seconds in samples.items()}


def host_stopwatch(run: Callable[[], object], wait: Callable[[], object] = lambda: None) -> Stopwatch:
    """By the wall clock. Each run is waited for, as a caller who needs its result would."""

    def seconds_each(count: int) -> float:
        _let_threads_rest()
        # The first run wakes this contender's own threads, and is not counted.
        run()
        wait()
        start = time.perf_counter()
        for _ in range(count):
            run()
            wait()
        return (time.perf_counter() - start) / count

    return seconds_each


def device_stopwatch(device: Device, run: Callable[[], object]) -> Stopwatch:
    """By the device's own clock on a GPU from `open_device`, else by the wall clock."""
    if device.kind != "gpu" or device.queue is None:
        return host_stopwatch(run, device.wait)

    def fill() -> Any:
        return cl.enqueue_fill_buffer(device.queue, _ballast(device), bytes(4), 0, _BALLAST_BYTES)

    @cache
    def fills_a_run() -> float:
        """How many keep the device busy for as long as the host takes to queue a run."""
        run()
        (filled := [fill() for _ in range(2)][-1]).wait()
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e9 / max(int(filled.profile.end - filled.profile.start), 1)

    def seconds_each(count: int) -> float:
        # While the device is kept busy the host queues the runs, so that its own time does not count.
        for _ in range(min(math.ceil(2 * fills_a_run() * (count + 1)), _MOST_FILLS)):
            fill()
        run()
        start = cl.enqueue_marker(device.queue)
        for _ in range(count):
            run()
        end = cl.enqueue_marker(device.queue)
        end.wait()
        device.wait()
        return float(end.profile.end - start.profile.end) * 1e-9 / count

    return seconds_each


def copy_stopwatch(device: Device, bytes_moved: int) -> Stopwatch:
    """The limit for memory-bound work: a copy that reads half of these bytes and writes the other half.

    It is the faster of the driver's copy and a kernel's, since a CPU driver may copy on one core.
    """
    words = np.arange(max(1, bytes_moved // 8), dtype=np.uint32)
    kernel = ReadyCall(_copy_op(), device, {"x": device.tensor(words)}, {})
    if device.queue is None:
        return device_stopwatch(device, kernel.run)
    source = cl.Buffer(device.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=words)
    target = cl.Buffer(device.queue.context, cl.mem_flags.READ_WRITE, words.nbytes)
    ways = [
        device_stopwatch(device, kernel.run),
        device_stopwatch(device, lambda: cl.enqueue_copy(device.queue, target, source)),
    ]
    return min(ways, key=lambda way: min(way(2) for _ in range(3)))


@cache
def _ballast(device: Device) -> Any:
    assert device.queue is not None
    return cl.Buffer(device.queue.context, cl.mem_flags.READ_WRITE, _BALLAST_BYTES)


@cache
def _copy_op() -> Op:
    op: Op = compile(_COPY).copy
    return op


def _let_threads_rest() -> None:
    """Waits until the process is idle: a thread pool spins for a while after its work, and would slow the next."""
    pause = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def _summary(seconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return Timing(median, (high - low) / median)
