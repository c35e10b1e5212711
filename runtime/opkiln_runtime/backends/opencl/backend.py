"""The backend interface, on a pyopencl queue."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import re
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl

from opkiln_runtime import host
from opkiln_runtime.abi import Launch, Target
from opkiln_runtime.backends.interface import (
    Adopted,
    Backend,
    Command,
    GroupTooLargeError,
    Memory,
    OutOfMemoryError,
    Pinned,
    Step,
    Traits,
)
from opkiln_runtime.backends.opencl import arrays, drivers, pages
from opkiln_runtime.backends.opencl.programs import Kernel, Programs
from opkiln_runtime.errors import ArgumentError, DeviceError, UnsupportedError
from opkiln_runtime.system import forking

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
# A queue keeps every launch that has not run, so the host is held to at most twice this many ahead.
_RUN_AHEAD = 2048

_open: weakref.WeakSet[OpenCLBackend] = weakref.WeakSet()


def _is_rusticl(device: Any) -> bool:
    return bool(device.platform.name == "rusticl")


def _traits(device: Any) -> Traits:
    if device.profile != "FULL_PROFILE":
        # It need not have 64-bit integers, NaN or rounding to the nearest, and its functions may be less exact.
        raise DeviceError(f"{device.name.strip()} has only OpenCL's embedded profile, and kernels need the full one")
    kind = drivers.kind(device)
    target = Target(
        # On a CPU too, rusticl runs work-items as a GPU does, and it takes many times as long to build a CPU form.
        gpu=kind != "cpu" or _is_rusticl(device),
        compute_units=device.max_compute_units,
        largest_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        lanes=max(device.native_vector_width_float, 1),
        # PoCL's CUDA device tells its compute capability too, but takes no inline PTX.
        matrix_units="cl_nv_pragma_unroll" in device.extensions and drivers.compute_capability(device) >= 80,
        byte_dots="cl_khr_integer_dot_product" in device.extensions or drivers.compute_capability(device) >= 61,
    )
    return Traits(
        name=device.name.strip(),
        kind=kind,
        fingerprint=drivers.fingerprint(device),
        target=target,
        suffix=".cl",
        largest_allocation=device.max_mem_alloc_size,
        memory_bytes=device.global_mem_size,
        missing_types=frozenset() if "cl_khr_fp64" in device.extensions else frozenset({"f64"}),
        host_alignment=None if kind != "cpu" else 1 if drivers.is_pocl(device) else host.ALIGNMENT,
        shares_memory=kind == "cpu" and not _is_rusticl(device),
    )


@functools.lru_cache(maxsize=16)
def _migrated(source: str) -> str:
    """Kernels that were stored without the option GEOMETRY_IN_BUFFER, as if it were set. Others are unchanged."""
    in_buffer = r"\1__global const Geometry *geometry_\2 const Geometry geometry = *geometry_;"
    return re.sub(r"(?m)^(ENTRY\(\w+\)\()const Geometry geometry(,.*\{)$", in_buffer, source)


def open_device(device: Any) -> OpenCLBackend:
    try:
        # Intel's driver forgets a context that only its queue refers to, so it needs a name until the backend has it.
        context = cl.Context([device])
        return OpenCLBackend(cl.CommandQueue(context))
    except cl.Error as error:
        raise DeviceError(f"{device.name} could not be opened: {error}") from None


def queue_identity(queue: Any) -> int:
    if not isinstance(queue, cl.CommandQueue):
        raise ArgumentError(f"device: queue must be a pyopencl.CommandQueue, not a {type(queue).__name__}")
    return queue.int_ptr


class OpenCLBackend(Backend):
    def __init__(self, queue: Any) -> None:
        forking.starting_driver()
        self.queue = queue
        self.traits = _traits(queue.device)
        self.programs = Programs(queue.context, queue.device)
        if self.programs.has_warp_groups:
            self.traits = replace(self.traits, target=self.traits.target._replace(warp_groups=True))
        if _is_rusticl(queue.device):
            # LLVM's inliner copies a struct argument as bytes. Mesa does not count that as a read, and drops the stores
            # before it. Its own inliner is right.
            self.programs.options.append("-Dalways_inline=")
        self._context = queue.context
        self._unordered = bool(queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
        # Otherwise PoCL allocates at a buffer's first use, and aborts if it cannot.
        self._flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if self.traits.kind == "cpu" else 0)
        self._argument_bytes: int = queue.device.max_parameter_size
        self._pointer_bytes: int = queue.device.address_bits // 8
        self._until_milestone = _RUN_AHEAD
        self._milestone: Any = None
        _open.add(self)

    def _failure(self, error: Any) -> DeviceError:
        if error.code in _OUT_OF_MEMORY:
            return OutOfMemoryError(f"{self.traits.name} is out of memory: {error}")
        return DeviceError(f"{self.traits.name}: {error}")

    @contextlib.contextmanager
    def _command(self) -> Iterator[None]:
        """Around one command: keeps it in order, and turns its failure into ours."""
        try:
            if self._unordered:
                cl.enqueue_barrier(self.queue)
            yield
            if self._unordered:
                cl.enqueue_barrier(self.queue)
        except cl.Error as error:
            raise self._failure(error) from None

    def _buffer(self, flags: int, size: int, data: host.Array | None = None) -> Any:
        try:
            return cl.Buffer(self._context, flags, size, data)
        except cl.Error as error:
            raise self._failure(error) from None

    def allocate(self, size: int) -> Any:
        buffer = self._buffer(self._flags, size)
        if self._gets_huge_pages(size):
            with self._mapped(buffer, size) as memory:
                pages.ask_for_huge(memory)
        return buffer

    def _gets_huge_pages(self, size: int) -> bool:
        return self.traits.kind == "cpu" and pages.are_worth_asking(size)

    @contextlib.contextmanager
    def _mapped(self, buffer: Any, size: int) -> Iterator[host.Array]:
        """A new buffer's bytes. No command uses them yet, so a queue of their own spares a wait for the others."""
        try:
            queue = cl.CommandQueue(self._context, self.queue.device)
            memory: Any = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.WRITE, 0, (size,), np.dtype(np.uint8))[0]
            yield memory
            memory.base.release(queue).wait()
        except cl.Error as error:
            raise self._failure(error) from None

    def upload(self, data: host.Array) -> Any:
        if self._gets_huge_pages(data.nbytes):
            buffer = self.allocate(data.nbytes)
            with self._mapped(buffer, data.nbytes) as memory:
                ctypes.memmove(memory.ctypes.data, data.ctypes.data, data.nbytes)
            return buffer
        return self._buffer(self._flags | cl.mem_flags.COPY_HOST_PTR, data.nbytes, data)

    def borrow(self, data: host.Array, writable: bool) -> Any:
        access = cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        return self._buffer(access | cl.mem_flags.USE_HOST_PTR, data.nbytes, data)

    def publish(self, buffer: Any, size: int) -> None:
        # PoCL's CPU devices work on the very bytes. Others may have a copy, which a map brings back.
        if self.traits.host_alignment != 1:
            with self._command():
                byte = np.dtype(np.uint8)
                mapped: Any = cl.enqueue_map_buffer(self.queue, buffer, cl.map_flags.READ, 0, (size,), byte)[0]
                mapped.base.release(self.queue)

    def share(self, buffer: Any, size: int) -> host.Array:
        # It stays mapped while the array lives. OpenCL leaves open what kernels then see; these drivers have one copy.
        with self._command():
            flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped: host.Array = cl.enqueue_map_buffer(self.queue, buffer, flags, 0, (size,), np.dtype(np.uint8))[0]
        return mapped

    def read(self, buffer: Any, offset: int, into: host.Array) -> None:
        with self._command():
            cl.enqueue_copy(self.queue, into, buffer, src_offset=offset)

    def write(self, buffer: Any, offset: int, data: host.Array) -> None:
        with self._command():
            cl.enqueue_copy(self.queue, buffer, data, dst_offset=offset)

    def copy(self, source: Any, offset: int, size: int, destination: Any) -> None:
        with self._command():
            cl.enqueue_copy(self.queue, destination, source, src_offset=offset, byte_count=size)

    def wait(self) -> None:
        try:
            self.queue.finish()
        except cl.Error as error:
            raise self._failure(error) from None

    def adopt(self, array: Any) -> Adopted:
        return arrays.adopt(array, self.queue)

    def follow(self, adopted: Sequence[Any]) -> None:
        with self._command():
            arrays.follow(adopted, self.queue)

    def precede(self, adopted: Sequence[Any]) -> None:
        with self._command():
            arrays.precede(adopted, self.queue)

    def _room_for_geometry(self, launch: Launch) -> int:
        """How many bytes of arguments the device takes beside a launch's buffers, status word and token."""
        others = self._pointer_bytes * len(launch.buffers) + (self._pointer_bytes + 4) * bool(launch.faults)
        return self._argument_bytes - others

    def vet(self, launch: Launch) -> None:
        if "-DUSES_F64=1" in launch.options and "f64" in self.traits.missing_types:
            raise UnsupportedError("it computes in f64, which the device does not have")
        if self._room_for_geometry(launch) < self._pointer_bytes:
            limit = f"the device's {self._argument_bytes} bytes of arguments"
            raise UnsupportedError(f"the {len(launch.buffers)} tensors of {launch.name} do not fit in {limit}")

    def _in_buffer(self, geometry: bytes) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return self._buffer(flags, len(geometry), np.frombuffer(geometry, np.uint8))

    def _kernel(self, source: str, launch: Launch) -> tuple[Kernel, Any, Callable[[Any, int, Any], None]]:
        """A launch's kernel, its first argument, and the function that sets that."""
        geometry: Any = launch.geometry
        options, set_geometry = launch.options, cl.Kernel._set_arg_buf  # type: ignore[attr-defined]
        if len(geometry) > self._room_for_geometry(launch):
            geometry = self._in_buffer(geometry)
            source, options, set_geometry = _migrated(source), (*options, "-DGEOMETRY_IN_BUFFER=1"), cl.Kernel.set_arg
        per_thread = self.programs.kernel(source, launch.name, options)
        info = cl.kernel_work_group_info.WORK_GROUP_SIZE
        limit: int = per_thread.instance.kernel.get_work_group_info(info, self.queue.device)
        # NVIDIA's driver says 256 whatever the kernel, but fits one into the group size that it requires.
        if launch.group_size > limit and "cl_nv_" not in self.queue.device.extensions:
            message = f"{self.traits.name} runs {launch.name} in groups of at most {limit}, not {launch.group_size}"
            raise GroupTooLargeError(message, limit)
        return per_thread, geometry, set_geometry

    def build(self, source: str, launch: Launch, token: int) -> Step:
        per_thread, own, set_geometry = self._kernel(source, launch)
        queue, enqueue = self.queue, cl.enqueue_nd_range_kernel
        items, group = (launch.groups * launch.group_size,), (launch.group_size,)

        # The hot path. What an instance is told is noted after it is told, so Ctrl-C leaves no false note.
        def step(memories: Sequence[Memory], slots: Sequence[int], geometry: Any = own) -> None:
            try:
                instance = per_thread.instance
                kernel, serials = instance.kernel, instance.serials
                if instance.geometry is not geometry:
                    instance.geometry = None
                    if type(geometry) is not type(own):
                        geometry = self._in_buffer(geometry)
                    set_geometry(kernel, 0, geometry)
                    instance.geometry = geometry
                position = 0
                for slot in slots:
                    position += 1
                    memory = memories[slot]
                    if serials[position] != memory.serial:
                        serials[position] = 0
                        kernel.set_arg(position, memory.buffer)
                        serials[position] = memory.serial
                if instance.token != token:
                    instance.token = 0
                    kernel._set_arg_buf(position + 1, struct.pack("=I", token))
                    instance.token = token
                event = enqueue(queue, kernel, items, group)
                self._until_milestone -= 1
                if self._until_milestone <= 0:
                    self._pass_milestone(event)
            except cl.Error as error:
                raise self._failure(error) from None

        def ordered_step(memories: Sequence[Memory], slots: Sequence[int], geometry: Any = own) -> None:
            with self._command():
                step(memories, slots, geometry)

        return ordered_step if self._unordered else step

    def pin(self, launches: Sequence[Pinned], relieve: Callable[[], None]) -> Command:
        if self._unordered:
            return super().pin(launches, relieve)
        queue, enqueue = self.queue, cl.enqueue_nd_range_kernel
        grids, checked, geometries = [], [], []
        for source, launch, token, memories in launches:
            shared, geometry, set_geometry = self._kernel(source, launch)
            with self._command():
                kernel = shared.another()
                set_geometry(kernel, 0, geometry)
                for position, memory in enumerate(memories, 1):
                    kernel.set_arg(position, memory.buffer)
                if token:
                    kernel._set_arg_buf(len(memories) + 2, struct.pack("=I", token))
                    checked.append((kernel, len(memories) + 1))
            grids.append((kernel, (launch.groups * launch.group_size,), (launch.group_size,)))
            geometries.append(geometry)
        # The serial of the status word that is set. A geometry may be a buffer, which no kernel keeps alive.
        told = SimpleNamespace(word=0, geometries=geometries)

        def command(word: Memory) -> None:
            try:
                if told.word != word.serial:
                    told.word = 0
                    for kernel, position in checked:
                        kernel.set_arg(position, word.buffer)
                    told.word = word.serial
                for kernel, items, group in grids:
                    try:
                        event = enqueue(queue, kernel, items, group)
                    except cl.Error as error:
                        if error.code not in _OUT_OF_MEMORY:
                            raise
                        relieve()
                        event = enqueue(queue, kernel, items, group)
                self._until_milestone -= len(grids)
                if self._until_milestone <= 0:
                    self._pass_milestone(event)
            except cl.Error as error:
                raise self._failure(error) from None

        return command

    def _pass_milestone(self, event: Any) -> None:
        self._until_milestone = _RUN_AHEAD
        previous, self._milestone = self._milestone, event
        if previous is not None:
            previous.wait()


@atexit.register
def _close_all() -> None:
    """A driver that is still compiling or running while the process is torn down may crash it."""
    for backend in () if forking.stranded else list(_open):
        with contextlib.suppress(DeviceError, KeyboardInterrupt):
            backend.wait()
