"""Asks a device's OpenCL compiler what it predefines, and what it makes of a program."""

from __future__ import annotations

import hashlib
from functools import cache, lru_cache
from typing import Any

import pyopencl as cl

from opkiln.testing.running import oclgrind
from opkiln_runtime import device
from opkiln_runtime.backends.opencl import programs

# With these, Oclgrind's bitcode does not depend on where in its line a token stands.
_NO_COLUMNS = ("-gno-column-info", "-debug-info-kind=line-tables-only")


@cache
def own_options(where: str | None) -> tuple[str, ...]:
    """What the runtime adds to every build's options."""
    if where == oclgrind.NAME:
        oclgrind.start()
    queue = device(where).queue
    return tuple(programs.Programs(queue.context, queue.device).options)


def _built(where: str | None, source: str, options: tuple[str, ...]) -> Any:
    flags = " ".join([*own_options(where), *(_NO_COLUMNS if where == oclgrind.NAME else ()), *options])
    queue = device(where).queue
    # Programs that share one of Oclgrind's contexts get their types numbered apart.
    context = cl.Context([queue.device]) if where == oclgrind.NAME else queue.context
    return programs.from_source(context, queue.device, source, flags)


@cache
def predefined(where: str | None, macros: tuple[str, ...]) -> tuple[str, ...]:
    """Those of some macros that the compiler defines by itself."""
    kernels = [f"#ifdef {name}\n__kernel void has{name}(__global int *y) {{}}\n#endif\n" for name in macros]
    program = _built(where, "".join([*kernels, "__kernel void always(__global int *y) {}\n"]), ())
    names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
    return tuple(name for name in macros if f"has{name}" in names)


@lru_cache(maxsize=1024)
def code(where: str | None, source: str, options: tuple[str, ...]) -> bytes:
    """A digest of a program's optimised code. Raises `DeviceError` if it does not compile."""
    return hashlib.sha256(_built(where, source, options).get_info(cl.program_info.BINARIES)[0]).digest()
