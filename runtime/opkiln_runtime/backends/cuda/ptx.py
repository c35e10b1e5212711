"""Makes the binary of one of NVIDIA's OpenCL programs, which is PTX, fit for CUDA's launches."""

from __future__ import annotations

import re
from typing import NamedTuple

from opkiln_runtime.backends.opencl.programs import MOST_REGISTERS
from opkiln_runtime.errors import DeviceError

# The OpenCL driver sets these registers for each launch: the number of its first work-group, and how many it has.
_REGISTERS = {"%envreg0": "0", "%envreg6": "%nctaid.x"}
_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\([^)]*\)(?=([^{]*)\{)")


class Module(NamedTuple):
    text: bytes
    entry: str


def for_cuda(binary: bytes, kernel: str) -> Module:
    text = re.sub(r"%envreg\d+", lambda name: _REGISTERS.get(name[0], name[0]), binary.rstrip(b"\0").decode("latin-1"))
    if unknown := re.search(r"%envreg\d+", text):
        raise DeviceError(f"the kernel {kernel} reads {unknown[0]}, which only the OpenCL driver sets")
    entries = list(_ENTRY.finditer(text))
    if len(entries) != 1:
        raise DeviceError(f"the OpenCL driver's binary of {kernel} is not the PTX of one kernel")
    (entry,) = entries
    # As under OpenCL, a kernel that names no group size must leave registers for any.
    limit = "" if re.search(r"\.(reqntid|maxntid|maxnreg)", entry[2]) else f"\n.maxnreg {MOST_REGISTERS}"
    return Module(f"{text[: entry.end()]}{limit}{text[entry.end() :]}\0".encode("latin-1"), entry[1])
