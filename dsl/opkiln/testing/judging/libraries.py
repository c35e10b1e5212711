"""The kinds of tensor that an implementation can take: NumPy's, and torch's on any of its devices."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol
from unittest import mock

import numpy as np

from opkiln.reference.windows import Window
from opkiln.testing.drawing.values import Array
from opkiln_runtime import host
from opkiln_runtime.dtypes import numpy_dtype, type_name

NAMES = ("numpy", "torch")
# One of the library's own tensors. Both kinds are sliced, assigned to and compared in the same way.
Native = Any
# Gives so many bytes for a new tensor, which are zeros if that is asked for.
Allocate = Callable[[int, bool], Native]


class Library(Protocol):
    # How many bytes its tensors can have together. None if it says so itself when they do not fit.
    room: int | None
    # Torch's name of the device, or None for NumPy.
    device: str | None

    def dtype(self, name: str) -> Any:
        """Its own name for one of the spec's types."""

    def empty(self, size: int) -> Native:
        """Aligned bytes."""

    def upload(self, array: Array) -> Native:
        """An array's bytes."""

    def view(self, memory: Native, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Native:
        """A tensor that starts at the first of some bytes."""

    def adopt(self, result: Any) -> Native:
        """What an implementation has returned, as one of these tensors and with no copy."""

    def bits(self, tensor: Native) -> Native:
        """A tensor's elements as signed integers."""

    def read(self, tensor: Native, window: Window | None = None) -> Array:
        """A copy of what the caller would see now: it waits for no other stream or thread."""

    def wait(self) -> None:
        """Waits for all of the device's streams."""

    def allocating(self, allocate: Allocate) -> AbstractContextManager[Any]:
        """Meanwhile, `empty`, `zeros` and their like get their memory from `allocate`."""


def library(name: str, device: str | None) -> Library:
    if name not in NAMES:
        raise ValueError(f"tensors must be one of {', '.join(NAMES)}, not {name!r}")
    return Torch(device or "cpu") if name == "torch" else NumPy()


def _host_memory() -> int | None:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None


class NumPy:
    room = _host_memory()
    device: str | None = None

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def empty(self, size: int) -> Native:
        block = np.ndarray((size + host.ALIGNMENT,), np.uint8)
        return block[-block.ctypes.data % host.ALIGNMENT :][:size]

    def upload(self, array: Array) -> Native:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def view(self, memory: Native, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Native:
        held = numpy_dtype(dtype)
        return np.ndarray(tuple(shape), held, memory, 0, [stride * held.itemsize for stride in strides])

    def adopt(self, result: Any) -> Native:
        return np.asarray(result) if isinstance(result, np.generic) else host.as_array(result)

    def bits(self, tensor: Native) -> Native:
        return tensor.view(f"i{tensor.itemsize}")

    def read(self, tensor: Native, window: Window | None = None) -> Array:
        return np.array(tensor[np.ix_(*window)] if window else tensor)

    def wait(self) -> None:
        """Arrays are in the host's memory, which has no streams."""

    @contextmanager
    def allocating(self, allocate: Allocate) -> Iterator[None]:
        # A module that is imported meanwhile may keep a stand-in for good.
        active = True

        def stand_in(name: str) -> Callable[..., Any]:
            usual = getattr(np, name)

            def make(*arguments: Any, **keywords: Any) -> Any:
                made = usual(*arguments, **keywords)
                if not active or type(made) is not np.ndarray or not made.nbytes or made.dtype.hasobject:
                    return made
                return np.ndarray(made.shape, made.dtype, allocate(made.nbytes, "zeros" in name), 0, made.strides)

            return make

        names = ("empty", "empty_like", "zeros", "zeros_like")
        stand_ins: dict[str, Any] = {name: stand_in(name) for name in names}
        try:
            with mock.patch.multiple(np, **stand_ins):
                yield
        finally:
            active = False


class Torch:
    def __init__(self, device: str) -> None:
        self._torch: Any = importlib.import_module("torch")
        try:
            self._device = self._torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"torch cannot use the device {device!r}: {error}") from error
        self.room = _host_memory() if self._device.type == "cpu" else None
        self.device: str | None = device
        self._mode = self._allocating_mode()

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, numpy_dtype(name).name)

    def empty(self, size: int) -> Native:
        return self._torch.empty(size, dtype=self._torch.uint8, device=self._device)

    def upload(self, array: Array) -> Native:
        return self._torch.from_numpy(NumPy().upload(array).copy()).to(self._device)

    def view(self, memory: Native, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Native:
        return self._over(memory, self.dtype(dtype), shape, strides)

    def _over(self, memory: Native, dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> Native:
        """With a storage of its own, so that its `storage_offset` is 0, as a new tensor's is."""
        storage = memory.untyped_storage()[memory.storage_offset() : memory.storage_offset() + len(memory)]
        return self._torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, tuple(shape), tuple(strides))

    def adopt(self, result: Any) -> Native:
        if not isinstance(result, self._torch.Tensor):
            array = NumPy().adopt(result)
            return self.view(self.upload(array), type_name(array.dtype), (array.size,), (1,)).reshape(array.shape)
        return result.detach().resolve_neg()

    def bits(self, tensor: Native) -> Native:
        return tensor.view(getattr(self._torch, f"int{8 * tensor.itemsize}"))

    def read(self, tensor: Native, window: Window | None = None) -> Array:
        bits = self.bits(tensor)
        if window:
            bits = bits[tuple(self._torch.from_numpy(axis).to(bits.device) for axis in np.ix_(*window))]
        return np.asarray(bits.to("cpu", copy=True).numpy().view(numpy_dtype(type_name(tensor.dtype))))

    def wait(self) -> None:
        self._torch.get_device_module(self._device).synchronize(self._device)

    def allocating(self, allocate: Allocate) -> AbstractContextManager[Any]:
        return self._mode(allocate)

    def _allocating_mode(self) -> Callable[[Allocate], AbstractContextManager[Any]]:
        """A dispatch mode sees the allocations of C++ extensions too."""
        aten, device, over = self._torch.ops.aten, self._device, self._over
        zeros = (aten.zeros, aten.zeros_like, aten.new_zeros)
        empties = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)

        class Allocating(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
            supports_higher_order_operators = True

            def __init__(self, allocate: Allocate) -> None:
                super().__init__()
                self.allocate = allocate

            @classmethod
            def ignore_compile_internals(cls) -> bool:
                """Or `torch.compile` would run the Python function, and not the kernels that it has made."""
                return True

            def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
                made, family = function(*args, **kwargs or {}), getattr(function, "overloadpacket", None)
                if family not in zeros + empties or "out" in (kwargs or ()) or made.is_sparse:
                    return made
                if made.device != device or not made.numel() or made.is_pinned():
                    return made
                memory = self.allocate(made.untyped_storage().nbytes(), family in zeros)
                return over(memory, made.dtype, made.shape, made.stride())

        return Allocating
