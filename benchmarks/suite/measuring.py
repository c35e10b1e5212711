"""Checks and times one row: ours and each peer, interleaved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

import opkiln
from benchmarks.suite import torch_peer
from benchmarks.suite.work import Work
from opkiln import timing
from opkiln.calling import ReadyCall

OURS = "opkiln"
PEERS = ("copy", "torch", "onnx", "compile")


@dataclass
class Result:
    label: str
    kind: str
    type: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    schedules: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    bytes_moved: int = 0
    workspace_bytes: int = 0
    timings: dict[str, timing.Timing] = field(default_factory=dict)
    # Why a contender has no timing.
    failures: dict[str, str] = field(default_factory=dict)

    def speedup(self, *peers: str) -> float | None:
        """How many times faster ours is than the fastest of these peers, if both were timed."""
        times = [self.timings[peer].median for peer in peers if peer in self.timings]
        return min(times) / self.timings[OURS].median if times and OURS in self.timings else None


def measure(work: Work, device: opkiln.Device, peers: Sequence[str], rounds: int) -> Result:
    """A contender that fails, or gives a wrong result, is reported and not timed."""
    row = work.row
    result = Result(row.label, row.kind, row.type, {name: tuple(x.shape) for name, x in work.inputs.items()})
    makers: dict[str, Callable[[], timing.Stopwatch]] = {
        OURS: lambda: _ours(work, device, result),
        "copy": lambda: timing.copy_stopwatch(device, work.bytes_moved),
        "torch": lambda: torch_peer.eager(work),
        "onnx": lambda: _onnx(work),
        "compile": lambda: torch_peer.compiled(work),
    }
    stopwatches = {}
    for name in (OURS, *(peer for peer in peers if peer != "copy" or row.memory_bound)):
        try:
            stopwatches[name] = makers[name]()
        except Exception as error:
            result.failures[name] = f"{type(error).__name__}: {error}"
            if name == OURS:
                return result
    result.timings = timing.interleave(stopwatches, rounds)
    return result


def _ours(work: Work, device: opkiln.Device, result: Result) -> timing.Stopwatch:
    inputs = {
        name: device.tensor(buffer.cpu().numpy(), **work.quantization(name))[work.row.tensors[name].offset :]
        for name, buffer in work.buffers.items()
    }
    call = ReadyCall(work.op, device, inputs, work.arguments)
    result.schedules = list(dict.fromkeys(kernel.schedule for kernel in call.plan.kernels))
    result.kernels = [" ".join((kernel.name, *kernel.options)) for kernel in call.plan.kernels]
    result.bytes_moved, result.workspace_bytes = work.bytes_moved, call.plan.workspace_bytes
    call.run()
    work.check([torch.from_numpy(output.numpy()) for output in call.outputs], peer=False)
    return timing.device_stopwatch(device, call.run)


def _onnx(work: Work) -> timing.Stopwatch:
    # Imported late, so that the suite runs without it.
    from benchmarks.suite import onnx_peer

    return onnx_peer.session(work)
