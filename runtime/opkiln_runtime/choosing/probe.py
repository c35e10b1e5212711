"""Tries a device on generated kernels, since a driver may list one that it cannot compile for, or compiles wrongly.

The kernels are those of `opkiln_probe`, which is generated from dsl/probe.op. They run as any op's do, but in a process
of their own, because a bad driver may crash.
"""

from __future__ import annotations

import functools
import importlib
import importlib.resources
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opkiln_runtime.backends.interface import OutOfMemoryError
from opkiln_runtime.backends.opencl import drivers
from opkiln_runtime.backends.opencl.backend import open_device
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.host import Array
from opkiln_runtime.memory.devices import Device
from opkiln_runtime.system import storage

_PACKAGE = "opkiln_probe"
_MARK = "verdict: "
_PATIENCE_SECONDS = 120
_QUOTED = 400
# In units of a type's epsilon. OpenCL's limits for these functions, and a sum's roundings, add up to a fraction of it.
_TOLERANCE = 1024


class Verdict(NamedTuple):
    # None if the device passed.
    problem: str | None
    # Whether another trial would end in the same way. It need not, if the device was busy or full.
    lasting: bool = True


class Trial(NamedTuple):
    op: Any
    arguments: tuple[Any, ...]
    expected: Array


def trials(has_f64: bool) -> Iterator[Trial]:
    """Rows are long enough for the widest vectors, and end in part of one. No result is near zero."""
    ops = importlib.import_module(_PACKAGE)
    x = np.linspace(0.5, 4, 7 * 333, dtype=np.float32).reshape(7, 333).astype(np.float64)
    gain = x[::-1] / 4 + 0.5
    for dtype in (np.float32, np.float64)[: 1 + has_f64]:
        yield Trial(ops.wave, (x.astype(dtype), gain.astype(dtype), 3), gain * np.cos(x) + 3)
    yield Trial(ops.shares, (x.astype(np.float32),), np.exp(x) / np.exp(x).sum(axis=1, keepdims=True))


def _try_here(listed: Any) -> Verdict:
    try:
        device = Device(open_device(listed))
    except DeviceError as error:
        return Verdict(str(error), lasting=False)
    for op, arguments, expected in trials("f64" not in device._traits.missing_types):
        try:
            found = op(*arguments, device=device)
        except DeviceError as error:
            return Verdict(f"a test kernel failed: {_brief(str(error))}", not isinstance(error, OutOfMemoryError))
        wrong = ~np.isclose(found, expected, rtol=_TOLERANCE * np.finfo(found.dtype).eps, atol=0)
        if wrong.any():
            return Verdict(
                f"a test kernel gave {wrong.sum()} wrong {found.dtype} values of {wrong.size}, "
                f"such as {found[wrong][0]:.9g} for {expected[wrong][0]:.9g}"
            )
    return Verdict(None)


def _brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _QUOTED else f"{text[: _QUOTED // 4]} ... {text[-3 * _QUOTED // 4 :]}"


def main() -> None:
    matching = [listed for listed in drivers.installed() if drivers.fingerprint(listed) == sys.argv[1]]
    verdict = _try_here(matching[0]) if matching else Verdict("a new process does not find this device", lasting=False)
    print(f"\n{_MARK}{json.dumps(verdict)}", flush=True)


def _try_apart(listed: Any) -> Verdict:
    if not sys.executable or getattr(sys, "frozen", False):
        return _try_here(listed)
    command = [sys.executable, "-P", "-c", f"import {__name__} as probe; probe.main()", drivers.fingerprint(listed)]
    # With no cache, the kernels are really compiled, and untuned.
    settings = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPKILN_CACHE_DIR": os.devnull}
    try:
        ended = subprocess.run(
            command,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Verdict(f"a test kernel did not finish in {_PATIENCE_SECONDS} seconds", lasting=False)
    except OSError:
        return _try_here(listed)
    for line in ended.stdout.splitlines():
        if line.startswith(_MARK):
            return Verdict(*json.loads(line.removeprefix(_MARK)))
    status, output = ended.returncode, _brief(f"{ended.stdout} {ended.stderr}")
    if -status in (signal.SIGSEGV, signal.SIGILL, signal.SIGABRT, signal.SIGFPE):
        return Verdict(f"the driver crashed on a test kernel ({signal.Signals(-status).name}) {output}".strip())
    return Verdict(f"the test's process ended with status {status}: {output}", lasting=False)


@functools.cache
def _kernels() -> str:
    files = sorted(importlib.resources.files(_PACKAGE).iterdir(), key=lambda file: file.name)
    return storage.digest(*(file.read_text("utf-8") for file in files if file.name.endswith(".cl")))


def _entry(listed: Any) -> str:
    """A verdict lapses when the driver, the processor or the kernels change."""
    return f"devices/{storage.digest(drivers.fingerprint(listed), _kernels(), _lack(listed))}"


def _lack(listed: Any) -> str:
    """Without a linker, PoCL's CPU driver leaves each kernel out and reports no error."""
    lacks_linker = drivers.is_pocl(listed) and drivers.kind(listed) == "cpu" and not shutil.which("ld")
    return ". PoCL needs `ld`, from binutils, on the PATH" * lacks_linker


def has_failed(listed: Any) -> bool:
    """Whether an earlier process found a lasting problem. Asking costs no trial."""
    return bool(storage.load(_entry(listed)))


def problem(listed: Any) -> str | None:
    """Why a device cannot be used; None if it can. One that has failed is tried again, as it may have been mended."""
    if drivers.kind(listed) == "simulator" or storage.load(_entry(listed)) == b"":
        return None
    verdict = _try_apart(listed)
    if verdict.lasting:
        storage.store(_entry(listed), (verdict.problem or "").encode())
    return verdict.problem and verdict.problem + _lack(listed)
