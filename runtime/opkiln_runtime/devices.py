"""An open device: where tensors live and launches queue."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln_runtime import forking, host, layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.backend import NO_MEMORY, Backend
from opkiln_runtime.coercion import integers, is_literal, literal_tensor, natural_type
from opkiln_runtime.dtypes import CODES, ITEM_BYTES, QUANTIZED, about, fit, fit_scale, fit_zero_point, type_name
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.faults import Faults
from opkiln_runtime.pool import Pool
from opkiln_runtime.tensor import Tensor, Workspace

_numbers = itertools.count()


class Device:
    """A device with one queue. `opkiln.device()` opens one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._traits = backend.traits
        self._number = next(_numbers)
        self._pool = Pool(backend)
        self._faults = Faults(backend)
        # Held while a run that uses a caller's workspace queues its launches.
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
        """The `pyopencl.CommandQueue` that all work goes to; None on GLES."""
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

    def wait(self) -> None:
        """Returns when everything queued has run. Raises `IndexError` if a checked read was out of range."""
        forking.check()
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

    def __reduce__(self) -> tuple[Any, ...]:
        if self._traits.target.language == "gles":
            return _reopen, ("gles",)
        return _reopen, (self.name if self.kind == "simulator" else self.kind,)


def _reopen(which: str) -> Device:
    """Another process may be on another machine, so it opens its own best device of the same kind."""
    from opkiln_runtime.discovery import device  # It imports this module.

    return device(which)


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
