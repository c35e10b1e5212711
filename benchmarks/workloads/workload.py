"""One job, the peers that can do it too, and how to check and time them all."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

import opkiln
from benchmarks.suite.torch_peer import cuda_stopwatch
from opkiln import timing
from opkiln.calling import ReadyCall

OURS = "opkiln"
COPY = "copy"
# NumPy's type, and the tolerance. For 16 bits that is four units in the last place, as both results are rounded.
FLOATS: dict[str, tuple[Any, float]] = {
    "f32": (np.float32, 1e-4),
    "f16": (np.float16, 2.0**-8),
    "bf16": (ml_dtypes.bfloat16, 2.0**-5),
}


@dataclass(frozen=True)
class Job:
    op: opkiln.Op
    # NumPy arrays go to the device before the clock starts.
    arguments: Mapping[str, Any]
    # Each does the whole job. The first one's result, an array or a sequence of them, is the reference.
    peers: Mapping[str, Callable[[], Any]]
    # The largest error, as a share of the reference's largest value.
    tolerance: float = 0.0
    # A reference of its own, where the peers define the job a little otherwise.
    expected: Callable[[], Any] | None = None
    # The scale and zero point of quantized arguments, by name.
    quantization: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Calls that are timed with this one, as a backward pass is with its forward pass. Their results follow its own.
    # An output that has the name of a later call's parameter is passed on to it, and is no result.
    then: Sequence[tuple[opkiln.Op, Mapping[str, Any]]] = ()


@dataclass(frozen=True)
class Workload:
    label: str
    # Makes the data, so that only the workload being timed takes memory.
    job: Callable[[], Job]
    # The speed to reach, as a multiple of the fastest peer's, or of a copy's if `against_copy`.
    goal: float
    against_copy: bool = False


@dataclass(frozen=True)
class Outcome:
    timings: dict[str, timing.Timing]
    rival: str
    launches: int
    workspace_bytes: int

    @property
    def speed(self) -> float:
        return self.timings[self.rival].median / self.timings[OURS].median


@cache
def specs(name: str) -> Any:
    """The ops of a file in `specs/`."""
    return opkiln.load(Path(__file__).parent / "specs" / f"{name}.op")


def normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def as_tensor(array: Any) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(array)


@dataclass(frozen=True)
class Contest:
    """A job whose result is checked, and which is ready to be timed."""

    calls: Sequence[ReadyCall]
    stopwatches: Mapping[str, timing.Stopwatch]
    # How long the first run of each took, with its builds.
    first_seconds: Mapping[str, float]

    def timed(self, rounds: int, cpu_time: bool = False) -> Outcome:
        stopwatches = {name: _by_cpu_time(each) if cpu_time else each for name, each in self.stopwatches.items()}
        timings = timing.interleave(stopwatches, rounds)
        return Outcome(
            timings,
            min(timings.keys() - {OURS}, key=lambda name: timings[name].median),
            sum(len(call.plan.kernels) for call in self.calls),
            max(call.plan.workspace_bytes for call in self.calls),
        )


def prepare(workload: Workload, device: opkiln.Device) -> Contest:
    """A job's `as_tensor` puts the peers' data on the same kind of device."""
    with torch.device("cuda" if device.kind == "gpu" else "cpu"):
        job = workload.job()
    calls, moved, results = [], 0, dict[str, opkiln.Tensor]()
    for op, arguments in ((job.op, job.arguments), *job.then):
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        tensors = {name: device.tensor(array, **job.quantization.get(name, {})) for name, array in arrays.items()}
        tensors |= {each.name: results.pop(each.name) for each in op.definition.parameters if each.name in results}
        calls.append(ReadyCall(op, device, tensors, {name: arguments[name] for name in arguments.keys() - arrays}))
        results |= zip(op.definition.outputs, calls[-1].outputs, strict=True)
        moved += sum(each.nbytes for each in (*arrays.values(), *calls[-1].plan.outputs))

    def run() -> None:
        for call in calls:
            call.run()

    first_seconds = {}
    for name, first in {OURS: run, **({} if workload.against_copy else job.peers)}.items():
        start = time.perf_counter()
        first()
        first_seconds[name] = time.perf_counter() - start
    _check([each.numpy() for each in results.values()], job)
    if workload.against_copy:
        rivals = {COPY: timing.copy_stopwatch(device, moved)}
    else:
        stopwatch = cuda_stopwatch if device.kind == "gpu" else timing.host_stopwatch
        rivals = {name: stopwatch(peer) for name, peer in job.peers.items()}
    return Contest(calls, {OURS: timing.device_stopwatch(device, run), **rivals}, first_seconds)


def _by_cpu_time(stopwatch: timing.Stopwatch) -> timing.Stopwatch:
    def seconds_each(count: int) -> float:
        start = time.process_time()
        stopwatch(count)
        # A host stopwatch makes one more run than it counts.
        return (time.process_time() - start) / (count + 1)

    return seconds_each


def _check(results: Sequence[Any], job: Job) -> None:
    expected = (job.expected or next(iter(job.peers.values())))()
    for ours, theirs in zip(results, expected if isinstance(expected, tuple | list) else [expected], strict=True):
        wanted = theirs.double().cpu().numpy() if isinstance(theirs, torch.Tensor) else np.asarray(theirs, np.float64)
        most = job.tolerance * np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
        np.testing.assert_allclose(ours.astype(np.float64), wanted, rtol=0, atol=most)
