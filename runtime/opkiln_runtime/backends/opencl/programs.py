"""Builds programs, and keeps them in memory and on disk."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from typing import Any

import pyopencl as cl

from opkiln_runtime.backends.opencl import drivers
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.system import storage
from opkiln_runtime.system.bounded import Bounded

_IN_MEMORY = 1024
# On NVIDIA's GPUs, for each work-item of a kernel that names no group size. That lets any size run.
MOST_REGISTERS = 64
# LLVM's optimiser makes these of plain integer arithmetic, and Oclgrind cannot run them.
_NOT_SIMULATED = re.compile(rb"llvm\.(abs|fsh[lr]|ctpop|bitreverse|[su](add|sub|mul)\.(sat|with)|vector\.reduce)\.")

# The driver assembles for sm_90, which lacks Hopper's own instructions. Kernels write those as comments with this mark.
_LATER = b"//sm_90a "
_HOPPER_PROBE = """__kernel void probe(__global int *y) {
    __local int most[226 * 256];
    most[y[0]] = 1;
    asm volatile("//sm_90a wgmma.fence.sync.aligned;" ::: "memory");
    y[0] = most[y[1]];
}"""


def _for_hopper(ptx: bytes) -> bytes:
    """A kernel may also ask for more or fewer registers, which belongs in its heading."""
    if wish := re.search(_LATER + rb"(\.(?:minnctapersm|maxnreg) \d+)", ptx):
        ptx = re.sub(rb"\.entry [^{]*", rb"\g<0>" + wish[1] + b"\n", ptx.replace(wish[0], b""))
    return ptx.replace(_LATER, b"").replace(b".target sm_90,", b".target sm_90a,")


# `pyopencl.Program` adds a cache of its own and warns of every build log; the class that it wraps does neither.
def from_source(context: Any, device: Any, source: str, options: str) -> Any:
    program = cl._cl._Program(context, source)
    try:
        program._build(options=options.encode(), devices=[device])
    except cl.Error as error:
        raise DeviceError(f"{error}\n{program.get_build_info(device, cl.program_build_info.LOG)}".strip()) from None
    return program


def _from_binary(context: Any, device: Any, binary: bytes, options: str) -> Any:
    program = cl._cl._Program(context, [device], [binary])
    program._build(options=options.encode(), devices=[device])
    return program


class Instance:
    """A kernel object, and the arguments that are set on it."""

    __slots__ = ("geometry", "kernel", "serials", "token")

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.geometry: bytes | None = None
        self.serials = [0] * kernel.num_args
        self.token = 0


class Kernel(threading.local):
    """A built kernel. Setting arguments is not thread-safe, so each thread sees an instance of its own."""

    def __init__(self, program: Any, name: str) -> None:
        self.program, self._name = program, name
        self.instance = Instance(self.another())

    def another(self) -> Any:
        """A kernel object with arguments of its own."""
        return cl.Kernel(self.program, self._name)


class Programs:
    def __init__(self, context: Any, device: Any) -> None:
        self._context, self._device = context, device
        self._fingerprint = drivers.fingerprint(device)
        self.options = ["-cl-std=CL1.2"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self.options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if capability := drivers.compute_capability(device):
            self.options.append(f"-DNVIDIA={capability}")
        if "cl_nv_compiler_options" in device.extensions:
            self.options.append(f"-cl-nv-maxrregcount={MOST_REGISTERS}")
        if "cl_intel_subgroups" in device.extensions or "cl_khr_subgroup_shuffle" in device.extensions:
            self.options.append("-DSHUFFLES=1")
        self._preamble = ""
        if drivers.kind(device) == "simulator":
            # Oclgrind ignores -w, and cannot run what LLVM makes of an inlined function with `restrict`.
            self._preamble = '_Pragma("clang diagnostic ignored \\"-Weverything\\"") '
            self.options.append("-Drestrict=")
        else:
            # Drivers count their warnings on our standard error.
            self.options.append("-w")
        self._kernels: Bounded[tuple[str, str, tuple[str, ...]], Kernel] = Bounded(_IN_MEMORY)
        self._lock = threading.Lock()
        self.compiled = 0
        self.has_warp_groups = capability == 90 and self._builds_for_hopper()
        self.options += ["-DSM_90A=1"] * self.has_warp_groups

    def _builds_for_hopper(self) -> bool:
        """NVIDIA does not promise that its driver takes such a program, or so much local memory."""
        try:
            return b"sm_90a," in self.binary(_HOPPER_PROBE, "probe", ())
        except (cl.Error, DeviceError):
            return False

    def kernel(self, source: str, name: str, options: tuple[str, ...]) -> Kernel:
        key = source, name, options
        if known := self._kernels.get(key):
            return known
        with self._lock:
            return self._kernels.get(key) or self._kernels.remember(key, self._build(source, name, options))

    def binary(self, source: str, name: str, options: tuple[str, ...]) -> bytes:
        return self._binary(self.kernel(source, name, options).program)

    def _build(self, source: str, name: str, options: tuple[str, ...]) -> Kernel:
        flags = " ".join([*self.options, *options])
        if "-DGPU=1" in options and drivers.is_pocl(self._device):
            # PoCL 7 would repeat a read of local memory after later barriers, to save keeping its value. It looks at
            # this as it compiles for a launch. CPU forms have no barriers.
            os.environ.setdefault("POCL_PREGION_VALUE_REMAT", "0")
        entry = f"programs/{storage.digest(self._fingerprint, flags, source)}"
        if binary := storage.load(entry):
            with contextlib.suppress(cl.Error):
                return _kernel(_from_binary(self._context, self._device, binary, flags), name)
        try:
            program = from_source(self._context, self._device, self._preamble + source, flags)
            if drivers.kind(self._device) == "simulator" and _NOT_SIMULATED.search(self._binary(program)):
                unoptimised = f"{flags} -cl-opt-disable -Dalways_inline="
                program = from_source(self._context, self._device, self._preamble + source, unoptimised)
            if drivers.compute_capability(self._device) == 90 and _LATER in (text := self._binary(program)):
                text = _for_hopper(text)
                program = _from_binary(self._context, self._device, text, flags)
            kernel = _kernel(program, name)
        except (cl.Error, DeviceError) as error:
            raise DeviceError(f"{self._device.name} could not build kernel {name} with {flags}:\n{error}") from None
        self.compiled += 1
        # PoCL has a cache of its own, and would compile the kernel once more to give us its binary.
        if drivers.kind(self._device) != "simulator" and not drivers.is_pocl(self._device):
            self._save(entry, program)
        return kernel

    def _save(self, entry: str, program: Any) -> None:
        if not storage.can_write(storage.folder() / "programs"):
            return
        with contextlib.suppress(cl.Error):
            storage.store(entry, self._binary(program))

    def _binary(self, program: Any) -> bytes:
        devices = program.get_info(cl.program_info.DEVICES)
        return bytes(program.get_info(cl.program_info.BINARIES)[devices.index(self._device)])


def _kernel(program: Any, name: str) -> Kernel:
    names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
    return Kernel(program, names[0] if len(names) == 1 and names[0] else name)
