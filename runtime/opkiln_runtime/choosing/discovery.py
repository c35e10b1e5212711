"""Chooses a device and opens it, once per process."""

from __future__ import annotations

import copyreg
import functools
import os
import re
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from opkiln_runtime.dtypes import describe
from opkiln_runtime.errors import ArgumentError, DeviceError
from opkiln_runtime.memory.devices import Device
from opkiln_runtime.system import forking
from opkiln_runtime.system.bounded import Bounded

if TYPE_CHECKING:
    from opkiln_runtime.backends.cuda.contexts import Context

# A machine that only has GLES needs no pyopencl.
try:
    from opkiln_runtime.backends.opencl import drivers
    from opkiln_runtime.backends.opencl.backend import OpenCLBackend, open_device, queue_identity
    from opkiln_runtime.choosing import probe
except ImportError as error:
    _import_problem: str | None = str(error)
else:
    _import_problem = None

_KINDS = ("gpu", "accelerator", "cpu", "simulator")
_ADVICE = (
    "For a GPU, install its maker's OpenCL driver. "
    "For an x86-64 CPU, `pip install intel-opencl-rt intel-cmplr-lib-rt`. "
    "For any CPU, `micromamba create -y -p ~/.local/opt/pocl -c conda-forge pocl-cpu`."
)

_lock = threading.RLock()
_chosen: dict[str, Device] = {}
_own: dict[int, Device] = {}
_on_users_queues: Bounded[int, Device] = Bounded(64)


class Finding(NamedTuple):
    """One device that a driver lists."""

    name: str
    platform: str
    kind: str
    driver: str
    # Why it cannot be used, or None if it passed the probe.
    problem: str | None


def survey() -> list[Finding]:
    """Every OpenCL device, probed, in the order in which `device()` tries them."""
    forking.check()
    with _lock:
        return [
            Finding(each.name.strip(), each.platform.name, drivers.kind(each), each.driver_version, _problem(each))
            for each in _ranked()
        ]


def device(which: str | None = None, *, queue: Any = None) -> Device:
    """The best device on which test kernels build and give right results.

    `which`, or else OPKILN_DEVICE, narrows the choice to "cpu", "gpu", "oclgrind", or the devices with that
    text in their or their platform's name. "gles" opens an OpenGL ES context instead, and "cuda" or "cuda:1" a CUDA
    stream. With `queue`, all work goes to that `pyopencl.CommandQueue`.
    """
    forking.check()
    if queue is not None:
        if which is not None:
            raise ArgumentError("device: give a name or a queue, not both")
        return _on_queue(queue)
    if which is None:
        which = os.environ.get("OPKILN_DEVICE", "")
    if not isinstance(which, str):
        raise ArgumentError(f'device: expected "cpu", "gpu" or part of a name, not {describe(which)}')
    which = which.strip().lower()
    if which not in _chosen:
        with _lock:
            if cuda := re.fullmatch(r"cuda(?::(\d{1,4}))?", which):
                _chosen[which] = _open_cuda(int(cuda[1] or 0))
            else:
                _chosen[which] = _open_gles() if which == "gles" else _choose(which)
    return _chosen[which]


def _pickled(opened: Device) -> tuple[Any, ...]:
    """Another process may be on another machine, so it opens its own best device of the same kind."""
    if opened._traits.target.language == "gles":
        return device, ("gles",)
    if opened._traits.cuda is not None:
        return device, ("cuda",)
    return device, (opened.name if opened.kind == "simulator" else opened.kind,)


copyreg.pickle(Device, _pickled)


def default_for(language: str) -> Device:
    """Where a call that names no device runs, if its package's kernels are in this language."""
    return device("gles" if language == "gles" and not os.environ.get("OPKILN_DEVICE") else None)


@functools.cache
def _open_gles() -> Device:
    from opkiln_runtime.backends.gles.backend import GlesBackend  # Most processes never need it.

    return Device(GlesBackend())


@functools.cache
def _open_cuda(number: int) -> Device:
    context = cuda_context(number)
    from opkiln_runtime.backends.cuda.backend import CudaBackend

    return Device(CudaBackend(context))


def cuda_context(number: int) -> Context:
    """That of the GPU which CUDA gives this number."""
    forking.starting_driver()
    _need_pyopencl()
    with _lock:
        return _cuda_context(number)


@functools.cache
def _cuda_context(number: int) -> Context:
    try:
        from opkiln_runtime.backends.cuda import contexts
    except ImportError as error:
        raise DeviceError(f"CUDA needs NVIDIA's bindings ({error}): pip install cuda-bindings") from None
    model = contexts.describe(number)
    alike = (each for each in _ranked() if (each.name.strip(), drivers.compute_capability(each)) == model)
    listed = next((each for each in alike if not drivers.is_pocl(each)), None)
    problem = "it lists no such GPU, or is not installed" if listed is None else _problem(listed)
    if problem:
        raise DeviceError(f"kernels for cuda:{number} ({model[0]}) are built by NVIDIA's OpenCL driver, but {problem}")
    return contexts.Context(number, listed)


def _need_pyopencl() -> None:
    if _import_problem is not None:
        raise DeviceError(f'OpenCL needs pyopencl ({_import_problem}): install it, or use device("gles")')


def _on_queue(queue: Any) -> Device:
    _need_pyopencl()
    identity = queue_identity(queue)
    with _lock:
        known = _own.get(identity) or _on_users_queues.get(identity)
        return known or _on_users_queues.remember(identity, Device(OpenCLBackend(queue)))


def _ranked() -> list[Any]:
    def rank(each: Any) -> tuple[int, bool, int]:
        # A GPU with memory of its own is the faster one.
        kind = drivers.kind(each)
        return _KINDS.index(kind), kind != "cpu" and bool(each.host_unified_memory), drivers.standing(each)

    _need_pyopencl()
    return sorted(drivers.installed(), key=rank)


def _matches(each: Any, which: str) -> bool:
    if which in _KINDS:
        return drivers.kind(each) == which
    if drivers.kind(each) == "simulator" and "oclgrind" not in which:
        return False
    return which in f"{each.name} {each.platform.name} {each.platform.version}".lower()


def _choose(which: str) -> Device:
    candidates = [each for each in _ranked() if _matches(each, which)]
    if which == "simulator" or "oclgrind" in which:
        candidates = candidates or list(drivers.oclgrind())
        if not candidates:
            raise DeviceError("Oclgrind was not found. On Debian and Ubuntu, install the package oclgrind.")
    problems = []
    # One that has failed before gets another trial only if no other works.
    for each in sorted(candidates, key=probe.has_failed):
        try:
            if (problem := _problem(each)) is None:
                return _open(each)
        except DeviceError as error:
            problem = str(error)
        problems.append(f"  {each.name} ({each.platform.name}): {problem}")
    if problems:
        raise DeviceError("\n".join(["no OpenCL device passed its test:", *problems, _ADVICE]))
    if others := ", ".join(f"{each.name} ({drivers.kind(each)})" for each in _ranked()):
        asked = f"OPKILN_DEVICE={which}" if which == os.environ.get("OPKILN_DEVICE", "").lower() else repr(which)
        raise DeviceError(f"no device matches {asked}. The devices are: {others}. {_ADVICE}")
    raise DeviceError(f"no OpenCL driver was found. {_ADVICE}")


@functools.cache
def _problem(each: Any) -> str | None:
    return probe.problem(each)


@functools.cache
def _open(each: Any) -> Device:
    opened = Device(open_device(each))
    _own[queue_identity(opened.queue)] = opened
    return opened
