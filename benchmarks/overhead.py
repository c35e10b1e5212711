"""What a call costs beyond its kernel: `python -m benchmarks.overhead`.

The bare launch is pyopencl's usual `kernel(queue, ...)`, on the kernel, geometry and buffers of our own plan.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping

import numpy as np
import pyopencl as cl

import opkiln

ROUNDS, CALLS = 101, 200
BARE = "bare pyopencl launch"
GOALS = {"planned run, out=": 1.3, "plain call, out=": 2.0, "plain call, new output": 2.0}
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


def contenders(device: opkiln.Device) -> dict[str, Callable[[], object]]:
    add, values = opkiln.ops.add, np.arange(64, dtype=np.float32)
    a, b, out = device.tensor(values), device.tensor(values + 1), device.empty(values.shape)
    plan = add.plan(a, b)
    (launch,) = plan.kernels
    queue = device.queue
    source = add.files("prelude.cl") + add.files(add.definition.module + ".cl")
    (kernel,) = cl.Program(queue.context, source).build(["-w", "-cl-std=CL1.2", *launch.options]).all_kernels()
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
    print(f"\n{title}: median microseconds; ratio to the bare launch of the same round (quartiles)")
    for name, rounds in times.items():
        low, ratio, high = statistics.quantiles(ours / bare for ours, bare in zip(rounds, times[BARE], strict=True))
        line = f"  {name:24}{statistics.median(rounds):7.1f}"
        if name in GOALS:
            line += f"  {ratio:.2f} ({low:.2f} to {high:.2f})  goal {GOALS[name]}: {verdict(ratio <= GOALS[name])}"
        print(line)


def first_calls() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OPKILN_CACHE_DIR": f"{cache}/opkiln", "POCL_CACHE_DIR": f"{cache}/pocl"}
        runs = [subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment).split() for _ in range(6)]
    cold, *warm = (float(milliseconds) for milliseconds, _ in runs)
    compiles = sum(int(count) for _, count in runs[1:])
    met = statistics.median(warm) < FIRST_CALL_GOAL_MS and not compiles
    print("\nFirst softmax in a new process, after import, opening the device included: milliseconds")
    print(f"  {'cold caches, with probe':24}{cold:7.0f}")
    print(
        f"  {'warm disk cache':24}{statistics.median(warm):7.0f}  ({min(warm):.0f} to {max(warm):.0f}), "
        f"{compiles} compiles  goal {FIRST_CALL_GOAL_MS}: {verdict(met)}"
    )


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    device = opkiln.device()
    print(f"add of 64 f32 on {device.name}")
    calls = contenders(device)
    report("Launches back to back", measure(calls, device.queue.finish, each=False))
    report("A launch and a wait", measure(calls, device.queue.finish, each=True))
    first_calls()


if __name__ == "__main__":
    main()
