"""Oclgrind: a simulated device that logs reads and writes out of range, data races and divergent barriers."""

from __future__ import annotations

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import TextIO

from opkiln_runtime import DeviceError, device
from opkiln_runtime.backends.opencl import drivers

NAME = "oclgrind"
_EXCERPT = 4000
_REPORT_LINES = 12
# The optimiser moves small arrays into registers, and drops what leaves them. So the compiler tests each subscript
# first, and its handler makes a write that Oclgrind reports.
_CHECKED_SUBSCRIPTS = "-fsanitize=array-bounds -fsanitize-recover=array-bounds -fsanitize-minimal-runtime"
_NOWHERE = "0xbad0"
_HANDLER = (
    "__attribute__((noinline)) void __ubsan_handle_out_of_bounds_minimal(void) "
    f"{{ *(volatile __global int *){_NOWHERE} = 0; }}\n"
)


class Log:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def take(self) -> str:
        """The first report since the last call, if there is any."""
        text = self._file.read(_EXCERPT)
        self._file.seek(0, os.SEEK_END)
        if text.strip().partition("\n")[0].endswith(f"address {_NOWHERE}"):
            return "a subscript is outside a private or local array"
        lines = [line.strip() for line in text.strip().split("\n\t\n\n")[0].splitlines()]
        return "\n".join([line for line in lines if line and "!dbg" not in line][:_REPORT_LINES])


def available() -> bool:
    return bool(drivers.oclgrind())


@cache
def start() -> Log:
    """Oclgrind reads its settings as its context is made, so this needs a process that has not used it yet."""
    handle, path = tempfile.mkstemp(prefix="opkiln-oclgrind-")
    os.environ.update(OCLGRIND_LOG=path, OCLGRIND_DATA_RACES="1", OCLGRIND_MAX_ERRORS=str(2**31 - 1))
    # Two work-items that write one place race even if their values agree.
    os.environ["OCLGRIND_UNIFORM_WRITES"] = "1"
    os.environ["OCLGRIND_BUILD_OPTIONS"] = f"{_CHECKED_SUBSCRIPTS} -include {_nameless(_HANDLER)}"
    os.write(handle, b"not opened")
    try:
        device(NAME)
        if Path(path).stat().st_size:
            raise DeviceError("this process has used Oclgrind before, so its reports cannot be read")
        os.lseek(handle, 0, os.SEEK_SET)
        return Log(os.fdopen(handle, errors="replace"))
    finally:
        del os.environ["OCLGRIND_LOG"]
        Path(path).unlink()


def _nameless(text: str) -> str:
    """The path of a file that lasts as long as this process."""
    handle, path = tempfile.mkstemp(prefix="opkiln-oclgrind-")
    Path(path).unlink()
    os.write(handle, text.encode())
    return f"/dev/fd/{handle}"
