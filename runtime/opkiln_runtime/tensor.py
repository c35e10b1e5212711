"""Tensors and workspaces in a device's memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opkiln_runtime import forking, host, layouts, quantized, spoilage
from opkiln_runtime.abi import Layout
from opkiln_runtime.backend import Memory
from opkiln_runtime.coercion import integers
from opkiln_runtime.dtypes import CODES, ITEM_BYTES, about, fit, numpy_dtype
from opkiln_runtime.errors import ArgumentError

if TYPE_CHECKING:
    from opkiln_runtime.devices import Device
    from opkiln_runtime.faults import Verdict


class TensorInfo:
    """A tensor's shape and type, without its elements."""

    __slots__ = ("_layout",)

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def type(self) -> str:
        """The type as a spec names it, such as "f32" or "qu8"."""
        return self._layout.dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its elements: of its codes, if it is quantized."""
        return numpy_dtype(self.type)

    @property
    def scale(self) -> float | None:
        return self._layout.scale if self.type in CODES else None

    @property
    def zero_point(self) -> int | None:
        return self._layout.zero_point if self.type in CODES else None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return layouts.byte_count(self._layout)

    def __repr__(self) -> str:
        return layouts.spell(self._layout)


def layout_key(device: Device, layout: Layout, adopted: bool = False) -> bytes:
    """All that a launch depends on in a tensor, but for its memory. Unlike a tuple, bytes keep their hash."""
    return repr((device._number, adopted, *layout)).encode()


class Tensor(TensorInfo):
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

    def __getitem__(self, key: Any) -> Tensor:
        """A view, by NumPy's rules for integers, slices, None and `...`."""
        return self._view(layouts.subscript(self._layout, key))

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """A view with the axes in this order, or reversed."""
        with about("transpose: axes"):
            given = integers(axes[0] if len(axes) == 1 else axes) if axes else range(self.ndim)[::-1]
        order = [axis + self.ndim if axis < 0 else axis for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ArgumentError(f"transpose: {given} is not an order of the axes of shape {self.shape}")
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self._layout.strides))
        return self._view(self._layout._replace(shape=shape, strides=strides))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """A view of a contiguous tensor in another shape. One size may be -1."""
        with about("reshape: shape"):
            given = sizes = integers(shape[0] if len(shape) == 1 else shape)
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes = tuple(self.size // -math.prod(given) if size == -1 else size for size in given)
        if math.prod(sizes) != self.size or min(sizes, default=0) < 0:
            raise ArgumentError(f"reshape: shape {self.shape} cannot be viewed as {given}")
        if not layouts.is_contiguous(self._layout):
            raise ArgumentError("reshape: only a contiguous tensor can be viewed in another shape; copy it first")
        return self._view(self._layout._replace(shape=sizes, strides=layouts.contiguous(self.type, sizes).strides))

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        """Any view within this tensor's memory. Strides and offset count elements, from its first one."""
        with about("strided: each argument"):
            start = self._layout.offset + int(fit(offset, "i64"))
            layout = self._layout._replace(shape=integers(shape), strides=integers(strides), offset=start)
        if len(layout.shape) != len(layout.strides) or min(layout.shape, default=0) < 0:
            raise ArgumentError(f"strided: shape {layout.shape} does not go with strides {layout.strides}")
        (low, high), (lowest, highest) = layouts.span(layout), layouts.span(self._layout)
        if low < high and (low < lowest or high > highest):
            raise ArgumentError(f"strided: the view spans elements {low}..{high}, outside {lowest}..{highest}")
        return self._view(layout)

    def _view(self, layout: Layout) -> Tensor:
        return Tensor(self._device, self._memory, layout, adopted=self._adopted)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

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
