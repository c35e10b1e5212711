"""What a tensor is apart from its memory: a shape and a type, and the views of it."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from opkiln_runtime import layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.dtypes import CODES, about, fit, numpy_dtype
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.memory.coercion import integers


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


class Viewable(TensorInfo):
    __slots__ = ()

    @abstractmethod
    def _view(self, layout: Layout) -> Self:
        """The same memory in another layout."""

    def __getitem__(self, key: Any) -> Self:
        """A view, by NumPy's rules for integers, slices, None and `...`."""
        return self._view(layouts.subscript(self._layout, key))

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """A view with the axes in this order, or reversed."""
        with about("transpose: axes"):
            given = integers(axes[0] if len(axes) == 1 else axes) if axes else range(self.ndim)[::-1]
        order = [axis + self.ndim if axis < 0 else axis for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ArgumentError(f"transpose: {given} is not an order of the axes of shape {self.shape}")
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self._layout.strides))
        return self._view(self._layout._replace(shape=shape, strides=strides))

    def reshape(self, *shape: int | Sequence[int]) -> Self:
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

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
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

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[position] for position in range(len(self)))
