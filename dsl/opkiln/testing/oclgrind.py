"""Oclgrind: a simulated device that logs reads and writes out of range, data races and divergent barriers."""

from __future__ import annotations

import os
import tempfile
from functools import cache, lru_cache
from pathlib import Path
from typing import TextIO

import pyopencl as cl

from opkiln_runtime import DeviceError, device
from opkiln_runtime.opencl import drivers, programs

NAME = "oclgrind"
_EXCERPT = 4000
_REPORT_LINES = 12


class Log:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def take(self) -> str:
        """The first report since the last call, if there is any."""
        text = self._file.read(_EXCERPT)
        self._file.seek(0, os.SEEK_END)
        lines = [line.strip() for line in text.strip().split("\n\t\n\n")[0].splitlines()]
        return "\n".join([line for line in lines if line and "!dbg" not in line][:_REPORT_LINES])


def available() -> bool:
    return bool(drivers.oclgrind())


@cache
def start() -> Log:
    """Oclgrind reads its settings as its context is made, so this needs a process that has not used it yet."""
    handle, path = tempfile.mkstemp(prefix="opkiln-oclgrind-")
    os.environ.update(OCLGRIND_LOG=path, OCLGRIND_DATA_RACES="1", OCLGRIND_MAX_ERRORS=str(2**31 - 1))
    try:
        device(NAME)
        return Log(os.fdopen(handle, errors="replace"))
    finally:
        del os.environ["OCLGRIND_LOG"]
        Path(path).unlink()


@lru_cache(maxsize=256)
def code(source: str, options: tuple[str, ...]) -> bytes:
    """A program as optimised LLVM bitcode, which does not depend on where in its line a token stands."""
    (simulator,) = drivers.oclgrind()
    flags = " ".join(["-cl-std=CL1.2", "-gno-column-info", "-debug-info-kind=line-tables-only", *options])
    try:
        # Programs that share a context get their types numbered apart.
        program = programs.from_source(cl.Context([simulator]), simulator, source, flags)
    except cl.Error as error:
        raise DeviceError(f"Oclgrind could not build a kernel:\n{error}") from None
    return bytes(program.get_info(cl.program_info.BINARIES)[0])
