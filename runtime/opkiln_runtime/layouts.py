"""Arithmetic on layouts: views, the memory that they span, and whether two of them overlap."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from opkiln_runtime.abi import Layout
from opkiln_runtime.dtypes import CODES, ITEM_BYTES, describe
from opkiln_runtime.errors import ArgumentError

MAX_RANK = 8

# Deciding overlap exactly is NP-hard. Past this much work, the answer is the safe one: "it may".
_OVERLAP_WORK = 100_000


def contiguous(dtype: str, shape: Sequence[int], scale: float = 1.0, zero_point: int = 0) -> Layout:
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return Layout(dtype, tuple(shape), tuple(reversed(strides)), 0, scale, zero_point)


def byte_count(layout: Layout) -> int:
    """The size of a contiguous copy."""
    return math.prod(layout.shape) * ITEM_BYTES[layout.dtype]


def span(layout: Layout) -> tuple[int, int]:
    """The first element of the buffer that a layout touches, and the one past its last."""
    if 0 in layout.shape:
        return 0, 0
    low = high = layout.offset
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high + 1


def is_contiguous(layout: Layout) -> bool:
    wanted = contiguous(layout.dtype, layout.shape).strides
    axes = zip(layout.shape, layout.strides, wanted, strict=True)
    return 0 in layout.shape or all(size == 1 or stride == step for size, stride, step in axes)


def spell(layout: Layout) -> str:
    """A layout's type and shape as a spec writes them."""
    text = f"{layout.dtype}[{', '.join(map(str, layout.shape))}]"
    return f"{text} (scale {layout.scale:.6g}, zero point {layout.zero_point})" if layout.dtype in CODES else text


def subscript(layout: Layout, key: Any) -> Layout:
    """The view that NumPy's basic indexing gives."""
    parts = list(key) if isinstance(key, tuple) else [key]
    rank = len(layout.shape)
    used = sum(part is not None and part is not Ellipsis for part in parts)
    if used > rank:
        raise IndexError(f"{used} indices for a tensor of shape {layout.shape}")
    gaps = [position for position, part in enumerate(parts) if part is Ellipsis] or [len(parts)]
    if len(gaps) > 1:
        raise IndexError("an index can hold only one ellipsis")
    parts[gaps[0] : gaps[0] + 1] = [slice(None)] * (rank - used)

    shape, strides, offset = [], [], layout.offset
    axes = zip(layout.shape, layout.strides, strict=True)
    for part in parts:
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = next(axes)
        if isinstance(part, slice):
            taken = range(size)[part]
            shape.append(len(taken))
            strides.append(stride * taken.step if len(taken) > 1 else stride)
            offset += stride * taken.start if taken else 0
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            if not -size <= part < size:
                raise IndexError(f"index {part} is outside an axis of size {size}")
            offset += stride * (operator.index(part) % size)
        else:
            raise ArgumentError(f"a view takes integers, slices, None and ..., not {describe(part)}")
    return layout._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)


def overlaps_itself(layout: Layout) -> bool:
    """Whether two of a layout's elements may be the same memory."""
    if 0 in layout.shape:
        return False
    axes = sorted((abs(stride), size) for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1)
    reach = 0
    for stride, size in axes:
        if stride <= reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    count = math.prod(layout.shape)
    if count > _OVERLAP_WORK:
        return True
    return len(np.unique(sum(np.ix_(*(np.arange(size) * stride for stride, size in axes))))) < count


def phantom(layout: Layout) -> np.ndarray[Any, Any]:
    """An array at the addresses that a layout has in its buffer, for comparing. It must never be read."""
    item = ITEM_BYTES[layout.dtype]
    interface = {
        "version": 3,
        "typestr": f"=u{item}",
        "shape": layout.shape,
        "strides": tuple(stride * item for stride in layout.strides),
        # NumPy takes a null address to mean that it should allocate.
        "data": (4096 + layout.offset * item, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_OVERLAP_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def coincide(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    """Whether two arrays are the same memory, element for element."""
    return (a.ctypes.data, a.itemsize, a.shape) == (b.ctypes.data, b.itemsize, b.shape) and all(
        size == 1 or one == other for size, one, other in zip(a.shape, a.strides, b.strides, strict=True)
    )
