"""Asks a device's OpenCL compiler what it makes of a program."""

from __future__ import annotations

import hashlib
from functools import lru_cache

import pyopencl as cl

from opkiln.testing.running import oclgrind
from opkiln_runtime import device
from opkiln_runtime.backends.opencl import programs

# With these, Oclgrind's bitcode does not depend on where in its line a token stands.
_NO_COLUMNS = ("-gno-column-info", "-debug-info-kind=line-tables-only")


@lru_cache(maxsize=1024)
def code(where: str | None, source: str) -> bytes:
    """A digest of a program's optimised code. Raises `DeviceError` if it does not compile."""
    if simulated := where == oclgrind.NAME:
        oclgrind.start()
    queue = device(where).queue
    flags = " ".join([*programs.Programs(queue.context, queue.device).options, *_NO_COLUMNS * simulated])
    # Programs that share one of Oclgrind's contexts get their types numbered apart.
    context = cl.Context([queue.device]) if simulated else queue.context
    program = programs.from_source(context, queue.device, source, flags)
    return hashlib.sha256(program.get_info(cl.program_info.BINARIES)[0]).digest()
