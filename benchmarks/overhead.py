"""What a call costs beyond its kernel: `python -m benchmarks.overhead`.

The bare launch is pyopencl's usual `kernel(queue, ...)`, on the kernel, geometry and buffers of our own plan.
"""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import pyopencl as cl
import torch

import opkiln
from opkiln.torch import wrap
from opkiln_runtime.abi import Launch
from opkiln_runtime.backends.opencl import drivers
from opkiln_runtime.system import storage

ROUNDS, CALLS = 101, 200
FIRST_CALL_ROUNDS = 7
BARE = "bare pyopencl launch"
GOALS = {"planned run, out=": 1.3, "plain call, out=": 2.0, "plain call, new output": 2.0}
REPLAY_GOALS = {"replay": 1.1}
TORCH_GOALS = {"wrapped call": 2.0}
RECORDED_CALLS = 16
FIRST_CALL_GOAL_MS = 100

FIRST_CALL = """
import time
import numpy as np
import opkiln
from opkiln import ops

x = np.ones((8, 128), np.float32)
start = time.perf_counter()
y = ops.softmax(x)
elapsed = time.perf_counter() - start
np.testing.assert_allclose(y, 1 / 128, rtol=1e-6)
print(elapsed * 1e3, opkiln.device()._backend.programs.compiled)
"""

BARE_FIRST_CALL = """
import sys, time
import numpy as np
import pyopencl as cl

platform, name, binary, geometry, items, group = sys.argv[1:]
x, y = np.ones((8, 128), np.float32), np.empty((8, 128), np.float32)
start = time.perf_counter()
devices = [device for each in cl.get_platforms() if each.name == platform for device in each.get_devices()]
device = next(each for each in devices if each.name == name)
context = cl.Context([device])
queue = cl.CommandQueue(context)
opened = time.perf_counter() - start
with open(binary, "rb") as file:
    (kernel,) = cl.Program(context, [device], [file.read()]).build().all_kernels()
buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=each) for each in (x, y)]
kernel(queue, (int(items),), (int(group),), bytes.fromhex(geometry), *buffers)
cl.enqueue_copy(queue, y, buffers[1])
elapsed = time.perf_counter() - start
np.testing.assert_allclose(y, 1 / 128, rtol=1e-6)
print(opened * 1e3, elapsed * 1e3)
"""


def bare_program(device: opkiln.Device, launch: Launch) -> cl.Program:
    source = opkiln.ops.add._planner._source(device._traits)
    return cl.Program(device.queue.context, source).build(["-w", "-cl-std=CL1.2", *launch.options])


def contenders(device: opkiln.Device) -> dict[str, Callable[[], object]]:
    add, values = opkiln.ops.add, np.arange(64, dtype=np.float32)
    a, b, out = device.tensor(values), device.tensor(values + 1), device.empty(values.shape)
    plan = add.plan(a, b)
    (launch,) = plan.kernels
    queue = device.queue
    (kernel,) = bare_program(device, launch).all_kernels()
    # Without this, pyopencl would find each argument's kind by trial, and be easier to match.
    kernel.set_scalar_arg_dtypes([np.dtype(f"V{len(launch.geometry)}"), *[None] * len(launch.buffers)])
    buffers = [{"a": a, "b": b, "y": out}[name]._memory.buffer for name in launch.buffers]
    arguments = (launch.groups * launch.group_size,), (launch.group_size,), launch.geometry, *buffers

    kernel(queue, *arguments)
    for result in out.numpy(), plan.run(a, b).numpy():
        np.testing.assert_array_equal(result, 2 * values + 1)
    return {
        BARE: lambda: kernel(queue, *arguments),
        "planned run, out=": lambda: plan.run(a, b, out=out),
        "plain call, out=": lambda: add(a, b, out=out),
        "plain call, new output": lambda: add(a, b),
    }


def replays(device: opkiln.Device) -> dict[str, Callable[[], object]]:
    """A chain of calls. Each bare launch has a kernel object of its own, whose arguments are set beforehand."""
    one, *chain = (device.tensor(np.ones(64, np.float32)) for _ in range(RECORDED_CALLS + 2))
    launches, queue, enqueue = [], device.queue, cl.enqueue_nd_range_kernel
    with device.record() as step:
        for x, y in itertools.pairwise(chain):
            opkiln.ops.add(x, one, out=y)
    program = bare_program(device, step.kernels[0])
    for launch, (x, y) in zip(step.kernels, itertools.pairwise(chain), strict=True):
        (kernel,) = program.all_kernels()
        kernel.set_args(launch.geometry, *({"a": x, "b": one, "y": y}[name]._memory.buffer for name in launch.buffers))
        launches.append((kernel, (launch.groups * launch.group_size,), (launch.group_size,)))

    def bare() -> opkiln.Tensor:
        for kernel, items, group in launches:
            enqueue(queue, kernel, items, group)
        return chain[-1]

    np.testing.assert_array_equal(bare().numpy(), RECORDED_CALLS + 1)
    return {BARE: bare, "replay": step.run}


def host_calls() -> dict[str, Callable[[], object]]:
    """Calls that lend the host's memory to the device, and wait."""
    x, y, wrapped = torch.arange(64.0), torch.ones(64), wrap(opkiln.ops.add)
    arrays = x.numpy(), y.numpy()
    torch.testing.assert_close(wrapped(x, y), x + y)
    return {
        "torch's own add": lambda: torch.add(x, y),
        "call on NumPy arrays": lambda: opkiln.ops.add(*arrays),
        "wrapped call": lambda: wrapped(x, y),
    }


def cuda_calls() -> dict[str, Callable[[], object]]:
    x, y, wrapped = torch.arange(64.0, device="cuda"), torch.ones(64, device="cuda"), wrap(opkiln.ops.add)
    torch.testing.assert_close(wrapped(x, y), x + y)
    return {"torch's own add": lambda: torch.add(x, y), "wrapped call": lambda: wrapped(x, y)}


def measure(calls: Mapping[str, Callable[[], object]], wait: Callable[[], None], each: bool) -> dict[str, list[float]]:
    """Microseconds per call in each round, waiting after each call or only after the round's last."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
                if each:
                    wait()
            wait()
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return times


def report(title: str, times: Mapping[str, list[float]]) -> None:
    print(f"\n{title}: median microseconds; ratio to the first row in the same round (quartiles)")
    first = next(iter(times.values()))
    goals = GOALS | REPLAY_GOALS | TORCH_GOALS
    for name, rounds in times.items():
        low, ratio, high = statistics.quantiles(ours / bare for ours, bare in zip(rounds, first, strict=True))
        line = f"  {name:24}{statistics.median(rounds):7.1f}"
        if name in goals:
            line += f"  {ratio:.2f} ({low:.2f} to {high:.2f})  goal {goals[name]}: {verdict(ratio <= goals[name])}"
        print(line)


def bare_first_call(device: opkiln.Device, cache: Path) -> list[str]:
    """The command that does what `FIRST_CALL` does, with the binary that it has left in the cache."""
    (launch,) = opkiln.ops.softmax.plan(np.ones((8, 128), np.float32), device=device).kernels
    with mock.patch.dict(os.environ, OPKILN_CACHE_DIR=str(cache / "opkiln")):
        kept = [storage.load(f"programs/{entry.name}") or b"" for entry in (cache / "opkiln/programs").iterdir()]
    (binary,) = (each for each in kept if launch.name.encode() in each)
    (cache / "binary").write_bytes(binary)
    found = device.queue.device
    grid = launch.groups * launch.group_size, launch.group_size
    words = [found.platform.name, found.name, cache / "binary", launch.geometry.hex(), *grid]
    return [sys.executable, "-c", BARE_FIRST_CALL, *map(str, words)]


def first_calls(device: opkiln.Device) -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OPKILN_CACHE_DIR": f"{cache}/opkiln", "POCL_CACHE_DIR": f"{cache}/pocl"}
        # An installed package has its bytecode.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def run(command: list[str], **settings: str) -> list[float]:
            return [float(word) for word in subprocess.check_output(command, env=environment | settings).split()]

        ours = [sys.executable, "-c", FIRST_CALL]
        cold, _ = run(ours)
        bare, loader = bare_first_call(device, Path(cache)), drivers._settings()
        rounds = [(*run(ours), *run(bare, **loader)) for _ in range(FIRST_CALL_ROUNDS)]
    warm, compiles, opening, in_all = zip(*rounds, strict=True)
    met = statistics.median(warm) < FIRST_CALL_GOAL_MS and not sum(compiles)

    def line(name: str, times: Sequence[float]) -> str:
        return f"  {name:24}{statistics.median(times):7.0f}  ({min(times):.0f} to {max(times):.0f})"

    print("\nFirst softmax in a new process, after import, opening the device included: milliseconds")
    print(f"  {'cold caches, with probe':24}{cold:7.0f}")
    print(f"{line('warm disk cache', warm)}, {sum(compiles):.0f} compiles  goal {FIRST_CALL_GOAL_MS}: {verdict(met)}")
    print(f"{line('bare pyopencl', in_all)}, on the same binary; opening the device: {statistics.median(opening):.0f}")


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    device = opkiln.device()
    print(f"add of 64 f32 on {device.name}")
    calls = contenders(device)
    report("Launches back to back", measure(calls, device.queue.finish, each=False))
    report("A launch and a wait", measure(calls, device.queue.finish, each=True))
    report(f"{RECORDED_CALLS} launches and a wait", measure(replays(device), device.queue.finish, each=True))
    report("In the host's memory", measure(host_calls(), lambda: None, each=False))
    if torch.cuda.is_available():
        report("On torch's CUDA tensors", measure(cuda_calls(), torch.cuda.synchronize, each=False))
    first_calls(device)


if __name__ == "__main__":
    main()
