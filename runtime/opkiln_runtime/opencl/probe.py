"""Tries a device by building and running a kernel: some drivers list devices that they cannot compile for.

The trial runs in a process of its own, because such drivers may abort rather than fail.
"""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

import numpy as np
import pyopencl as cl

from opkiln_runtime import storage
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.opencl import drivers, programs

_SOURCE = """
__kernel void probe(__global float *x) {
    size_t i = get_global_id(0);
    vstore4(vload4(i, x) * 2.0f + (float)i, i, x);
}
"""
_PASSED = "the probe passed"
_PATIENCE_SECONDS = 120


def _trial(device: Any) -> str:
    data = np.arange(16, dtype=np.float32)
    expected = data * 2 + np.arange(16) // 4
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        kernel = programs.from_source(context, device, _SOURCE, "-cl-std=CL1.2").all_kernels()[0]
        buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
        kernel.set_arg(0, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (4,), (1,))
        cl.enqueue_copy(queue, data, buffer)
    except (cl.Error, DeviceError) as error:
        return str(error)
    return _PASSED if np.array_equal(data, expected) else "a test kernel gave a wrong result"


def main() -> None:
    matching = [device for device in drivers.installed() if drivers.fingerprint(device) == sys.argv[1]]
    print(_trial(matching[0]) if matching else "a new process does not find this device")


def _trial_apart(device: Any) -> str:
    if not sys.executable or getattr(sys, "frozen", False):
        return _trial(device)
    command = [sys.executable, "-P", "-c", f"import {__name__} as probe; probe.main()", drivers.fingerprint(device)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        ended = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"a test kernel did not finish in {_PATIENCE_SECONDS} seconds"
    except OSError:
        return _trial(device)
    if _PASSED in ended.stdout:
        return _PASSED
    output = " ".join(f"{ended.stdout} {ended.stderr}".split())[-400:]
    return f"the driver crashed on a test kernel (status {ended.returncode}): {output}" if ended.returncode else output


def problem(device: Any) -> str | None:
    """Why a device cannot be used; None if it can. Only a good verdict is kept, as a bad one can be mended."""
    entry = f"devices/{drivers.fingerprint(device)}"
    if drivers.kind(device) == "simulator" or storage.load(entry) is not None:
        return None
    verdict = _trial_apart(device)
    if verdict != _PASSED:
        return verdict
    storage.store(entry, device.name.encode())
    return None
