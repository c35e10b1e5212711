"""An open device, and the tensors and workspaces in its memory. Each of these refers to the other."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln_runtime import dlpack, host, layouts, quantized
from opkiln_runtime.abi import Layout
from opkiln_runtime.backends.interface import NO_MEMORY, Backend, Memory
from opkiln_runtime.dtypes import CODES, ITEM_BYTES, QUANTIZED, about, fit, fit_scale, fit_zero_point, type_name
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.memory import spoilage
from opkiln_runtime.memory.coercion import integers, is_literal, literal_tensor, natural_type
from opkiln_runtime.memory.pool import Pool
from opkiln_runtime.memory.recording import Recording, refuse_while_recording
from opkiln_runtime.memory.status import Faults, Verdict
from opkiln_runtime.memory.views import Viewable
from opkiln_runtime.system import forking

_numbers = itertools.count()


class Device:
    """A device with one queue. `opkiln.device()` opens one."""

    def __init__(self, backend: Backend, faults: Faults | None = None, *, keeps_memory: bool = True) -> None:
        self._backend = backend
        self._traits = backend.traits
        self._number = next(_numbers)
        self._pool = Pool(backend, keeps_memory)
        self._faults = faults or Faults(backend)
        # Held while a replay, or a run that uses a caller's workspace, queues its launches.
        self._turn = threading.Lock()

    @property
    def name(self) -> str:
        return self._traits.name

    @property
    def kind(self) -> str:
        """One of "cpu", "gpu", "accelerator" and "simulator"."""
        return self._traits.kind

    @property
    def queue(self) -> Any:
        """The `pyopencl.CommandQueue` that all work goes to; None on GLES and CUDA."""
        return self._backend.queue

    def tensor(self, data: Any, *, scale: float | None = None, zero_point: int | None = None) -> Tensor:
        """Copies host data to the device. A pyopencl array, or a tensor of this device, is viewed instead.

        With a `scale`, the data are the codes of a quantized tensor.
        """
        forking.check()
        if isinstance(data, Tensor) and data.device is self:
            return data._view(_quantize(data._layout, scale, zero_point, "tensor"))
        with about("tensor: data"):
            if host.is_opencl_array(data):
                memory, layout = self._backend.adopt(data)
            else:
                source = _on_host(data)
                layout = source.layout
        layout = _quantize(layout, scale, zero_point, "tensor")
        if host.is_opencl_array(data):
            return Tensor(self, memory, layout, adopted=data)
        refuse_while_recording("dev.tensor() of host data", "make the tensor before the `with` block")
        self._pool.check(layouts.byte_count(layout))
        source = host.HostTensor(source.array, layout.dtype, layout.scale, layout.zero_point)
        return self._upload(source if source.array.flags.c_contiguous else host.packed(source))

    def empty(
        self, shape: Sequence[int], dtype: Any = "f32", *, scale: float | None = None, zero_point: int | None = None
    ) -> Tensor:
        """A contiguous tensor whose elements are not set."""
        forking.check()
        with about("empty: shape"):
            sizes = integers(shape)
            if min(sizes, default=0) < 0:
                raise ArgumentError(f"has a negative size: {sizes}")
        with about("empty: dtype"):
            name = type_name(dtype)
            if name in CODES and scale is None:
                raise ArgumentError(f"is {name}, which needs scale=")
        layout = _quantize(layouts.contiguous(name, sizes), scale, zero_point, "empty")
        return Tensor(self, self._pool.allocate(layouts.byte_count(layout)), layout)

    def workspace(self, nbytes: int | Tensor) -> Workspace:
        """Room for intermediates: new memory of this size, or that of a flat u8 tensor."""
        if not isinstance(nbytes, Tensor):
            with about("workspace: nbytes"):
                size = int(fit(nbytes, "u64"))
            self._pool.check(size, "the workspace")
            return Workspace(self.empty((size,), "u8"))
        layout = nbytes._layout
        if nbytes.device is not self or layout.dtype != "u8" or layout.strides != (1,) or layout.offset:
            raise ArgumentError(f"workspace: needs a flat u8 tensor that starts its buffer on {self!r}, not {nbytes!r}")
        return Workspace(nbytes)

    def record(self) -> Recording:
        """In `with dev.record() as step:`, this thread's calls are noted and not run. `step.run()` runs them."""
        return Recording(self._pool, self._faults, self._turn)

    def wait(self) -> None:
        """Returns when everything queued has run. Raises `IndexError` if a checked read was out of range."""
        forking.check()
        refuse_while_recording("dev.wait()", "wait after run()")
        self._backend.wait()
        self._faults.check(every_thread=True)

    def _upload(self, tensor: host.HostTensor) -> Tensor:
        """A copy of host data, which keeps its strides unless they leave gaps."""
        if not tensor.array.size:
            return Tensor(self, NO_MEMORY, tensor.layout)
        if not host.addressable(tensor.array) or layouts.span(tensor.layout)[1] > tensor.array.size:
            tensor = host.packed(tensor)
        return Tensor(self, self._pool.upload(host.spanned_bytes(tensor)), tensor.layout)

    def __repr__(self) -> str:
        return f"<Device {self.name} ({self.kind})>"


def layout_key(device: Device, layout: Layout, adopted: bool = False) -> bytes:
    """All that a launch depends on in a tensor, but for its memory. Unlike a tuple, bytes keep their hash."""
    return repr((device._number, adopted, *layout)).encode()


class Tensor(Viewable):
    """An array on a device. `Device.tensor`, `Device.empty` and ops make them."""

    __slots__ = ("__weakref__", "_adopted", "_device", "_key", "_memory")

    def __init__(
        self, device: Device, memory: Memory, layout: Layout, key: bytes | None = None, adopted: Any = None
    ) -> None:
        self._device = device
        self._memory = memory
        self._layout = layout
        self._key = key or layout_key(device, layout, adopted is not None)
        # The user's pyopencl array, whose events every use must respect.
        self._adopted = adopted

    @property
    def device(self) -> Device:
        return self._device

    def numpy(self) -> host.Array:
        """Waits, and gives a contiguous copy of the elements: if quantized, of the codes, with their scale."""
        forking.check()
        refuse_while_recording("reading a tensor, as numpy() does,", "read it after run()")
        elements = self._read()
        self._device._faults.check(self._sources())
        return quantized.result(elements, self._layout)

    def _sources(self) -> frozenset[Verdict]:
        """The runs whose fault would spoil it."""
        return spoilage.sources(self._memory, spoilage.region(self._layout)) if self._memory.marks else frozenset()

    def _read(self) -> host.Array:
        """The elements, spoiled or not."""
        layout, backend = self._layout, self._device._backend
        low, high = layouts.span(layout)
        item = ITEM_BYTES[layout.dtype]
        flat = host.empty(layout.dtype, (high - low,))
        if self._adopted is not None:
            backend.follow([self._adopted])
        if flat.size:
            backend.read(self._memory.buffer, low * item, flat.view(np.uint8))
        if layouts.is_contiguous(layout):
            return flat.reshape(layout.shape)
        strides = [stride * item for stride in layout.strides]
        return np.lib.stride_tricks.as_strided(flat[layout.offset - low :], layout.shape, strides).copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> host.Array:
        if copy is False:
            raise ValueError("a device tensor becomes an array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        if (number := self._device._traits.cuda) is not None:
            return dlpack.CUDA, number
        return dlpack.HOST if self._device._traits.shares_memory and self._adopted is None else dlpack.OPENCL, 0

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Waits, and shares the elements of a CPU or CUDA device's tensor. Any other gives only a copy, if asked."""
        place = self.__dlpack_device__()
        if copy and (place[0] != dlpack.CUDA or options.get("dl_device") == (dlpack.HOST, 0)):
            return dlpack.capsule(np.asarray(self), **options)
        if place[0] == dlpack.CUDA and (copy or options.get("dl_device") not in (None, place)):
            raise BufferError(f"{self!r} can be shared where it lies, or copied to the host")
        if place[0] == dlpack.OPENCL:
            raise BufferError(f"{self!r} is in memory that the host cannot share: take its .numpy()")
        layout, item = self._layout, ITEM_BYTES[self.type]
        if any(stride < 0 < size - 1 for size, stride in zip(layout.shape, layout.strides, strict=True)):
            raise BufferError(f"{self!r} has a negative stride, which can abort its consumer: take its .numpy()")
        forking.check()
        refuse_while_recording("sharing a tensor through DLPack", "share it before the `with` block")
        backend, buffer = self._device._backend, self._memory.buffer
        if not self.size:
            return dlpack.capsule(np.asarray(self), place, **options)
        mapped = None if place[0] == dlpack.CUDA else backend.share(buffer, self._memory.size)
        address = backend.address(buffer) if mapped is None else mapped.ctypes.data
        self._device._faults.check(self._sources())
        # The pool must not hand the memory out while the consumer has it.
        data = host.bytes_at(address, self._memory.size, (mapped, self._memory))
        strides = [max(stride, 0) * item for stride in layout.strides]
        return dlpack.capsule(np.ndarray(self.shape, self.dtype, data, layout.offset * item, strides), place, **options)

    def _view(self, layout: Layout) -> Tensor:
        return Tensor(self._device, self._memory, layout, adopted=self._adopted)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __repr__(self) -> str:
        view = "" if layouts.is_contiguous(self._layout) else f", strides {self._layout.strides},"
        return f"<Tensor {layouts.spell(self._layout)}{view} on {self._device.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self._layout
        return _restore, (self._device, host.HostTensor(self.numpy(), layout.dtype, layout.scale, layout.zero_point))


def _restore(device: Device, data: host.HostTensor) -> Tensor:
    return device.tensor(data)


class Workspace:
    """Device memory for intermediates. Any plans may share one; their runs take turns."""

    __slots__ = ("__weakref__", "_bytes", "_key", "_memory")

    def __init__(self, storage: Tensor) -> None:
        self._bytes = storage
        self._memory = storage._memory
        self._key = b"workspace" + storage._key

    @property
    def device(self) -> Device:
        return self._bytes.device

    @property
    def nbytes(self) -> int:
        return self._bytes.size

    def __repr__(self) -> str:
        return f"<Workspace of {self.nbytes:,} bytes on {self.device.name}>"


def _on_host(data: Any) -> host.HostTensor:
    if isinstance(data, Tensor):
        return host.HostTensor(data.numpy(), data.type, data._layout.scale, data._layout.zero_point)
    if is_literal(data) and not isinstance(data, np.generic):
        return literal_tensor(data, natural_type([data], tuple(ITEM_BYTES)))
    return host.as_host_tensor(data)


def _quantize(layout: Layout, scale: float | None, zero_point: int | None, caller: str) -> Layout:
    if scale is None and layout.dtype not in CODES:
        if zero_point is not None:
            raise ArgumentError(f"{caller}: zero_point= needs scale= too")
        return layout
    name = QUANTIZED.get(layout.dtype, layout.dtype)
    if name not in CODES:
        raise ArgumentError(f"{caller}: scale= is for codes of type u8, i8 or i16, not {layout.dtype}")
    with about(f"{caller}: scale"):
        scale = fit_scale(layout.scale if scale is None else scale)
    with about(f"{caller}: zero_point"):
        zero_point = fit_zero_point(layout.zero_point if zero_point is None else zero_point, name)
    return layout._replace(dtype=name, scale=scale, zero_point=zero_point)
