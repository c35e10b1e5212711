"""Tensors in the host's memory: NumPy arrays, and whatever NumPy can view."""

from __future__ import annotations

import math
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opkiln_runtime import dlpack, layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.dtypes import CODES, ITEM_BYTES, QUANTIZED, describe, numpy_dtype, type_name
from opkiln_runtime.errors import ArgumentError, DeviceError
from opkiln_runtime.quantized import is_quantized

Array: TypeAlias = np.ndarray[Any, Any]

# No vector straddles a cache line from here, and drivers use such memory in place.
ALIGNMENT = 128


class HostTensor(NamedTuple):
    """An array with its type's name. For a quantized type, the array holds the codes."""

    array: Array
    type: str
    scale: float = 1.0
    zero_point: int = 0

    @property
    def layout(self) -> Layout:
        """Its layout in a buffer that starts at its lowest address."""
        array = self.array
        if array.flags.c_contiguous or not addressable(array):
            return layouts.contiguous(self.type, array.shape, self.scale, self.zero_point)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        offset = -sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True) if stride < 0)
        return Layout(self.type, array.shape, strides, offset, self.scale, self.zero_point)


def addressable(array: Array) -> bool:
    """Whether a kernel could read the array where it lies."""
    return array.dtype.isnative and array.flags.aligned and not any(step % array.itemsize for step in array.strides)


def as_array(value: Any) -> Array:
    """A NumPy view of an array, a DLPack tensor or a buffer."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise ArgumentError("is a masked array, and kernels know no mask: pass its .filled(...)")
        return np.asarray(value)
    try:
        # Our own tensors are read as a copy, wherever they are.
        if hasattr(value, "__dlpack__") and not hasattr(value, "_layout"):
            return _from_dlpack(value)
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return np.asarray(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"cannot be viewed as an array: {error}") from error
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        raise ArgumentError(f"must be a tensor, an array or a number, not {describe(value)}") from None


def _from_dlpack(value: Any) -> Array:
    if value.__dlpack_device__()[0] not in (dlpack.HOST, dlpack.PINNED_HOST):
        raise ArgumentError("is in another library's device memory: move it to the CPU first")
    if torch := _torch_of(value):
        # DLPack carries neither gradients nor a pending negation, and NumPy reads no bf16 from it.
        value = value.detach().resolve_neg()
        if value.dtype == torch.bfloat16:
            return np.from_dlpack(value.view(torch.int16)).view(numpy_dtype("bf16"))
    elif str(getattr(value, "dtype", "")) == "bfloat16":
        return np.asarray(value)
    return np.from_dlpack(value)


def _torch_of(value: object) -> Any:
    """The module `torch`, if this is one of its tensors. Nobody has one without having imported it."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(value, torch.Tensor) else None


def check_writable(value: Any, array: Array) -> None:
    """Refuses an `out` whose owner would not see a write to `array`, which `as_array` gave for it."""
    if isinstance(value, np.ndarray | HostTensor):
        return
    if (torch := _torch_of(value)) and value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("requires grad, and autograd cannot follow this write: call the op under torch.no_grad()")
    if array.size and not np.may_share_memory(array, as_array(value)):
        raise ArgumentError(
            f"is a {type(value).__name__} that gives only a copy of its elements, so it cannot be written"
        )


def check_untracked(value: Any, what: str) -> None:
    """Refuses an input whose graph a plain call would lose."""
    if (torch := _torch_of(value)) and value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{what} requires grad, and a plain call would cut its graph: "
            "call opkiln.torch.wrap(op), or pass its .detach()"
        )


def announce_write(value: object) -> None:
    """As torch's own in-place ops do, so that autograd refuses a backward pass that needs the old elements."""
    if torch := _torch_of(value):
        torch.autograd.graph.increment_version(value)


def as_host_tensor(value: Any) -> HostTensor:
    if is_quantized(value):
        return HostTensor(np.asarray(value), QUANTIZED[type_name(value.dtype)], value.scale, value.zero_point)
    if not isinstance(value, HostTensor):
        array = as_array(value)
        return HostTensor(array, type_name(array.dtype))
    array = as_array(value.array)
    if type_name(array.dtype) != CODES.get(value.type, value.type):
        raise ArgumentError(f"says that it is {value.type}, but holds {array.dtype}")
    return value._replace(array=array)


def empty(dtype: str, shape: tuple[int, ...]) -> Array:
    """A new array that starts on an `ALIGNMENT` boundary. No other starts before the boundary after its end."""
    size = math.prod(shape) * ITEM_BYTES[dtype]
    try:
        block = np.empty(size + 2 * ALIGNMENT, np.uint8)
    except MemoryError:
        raise DeviceError(f"the host has no memory left for {size:,} bytes") from None
    return np.ndarray(shape, numpy_dtype(dtype), block, -block.ctypes.data % ALIGNMENT)


def packed(tensor: HostTensor) -> HostTensor:
    """A contiguous copy in the host's byte order."""
    array = empty(tensor.type, tensor.array.shape)
    array[...] = tensor.array
    return tensor._replace(array=array)


def spanned_bytes(tensor: HostTensor) -> Array:
    """The bytes from an addressable tensor's lowest element to its highest."""
    array, layout = tensor.array, tensor.layout
    return bytes_at(array.ctypes.data - layout.offset * array.itemsize, layouts.span(layout)[1] * array.itemsize, array)


def bytes_at(address: int, size: int, owner: object) -> Array:
    """A view of memory that `owner` keeps alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def is_opencl_array(value: object) -> bool:
    # The module is slow to import, and nobody has one of its arrays without having done so.
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)
