"""Quantized results on the host: NumPy arrays of codes that carry their scale and zero point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from opkiln_runtime.abi import Layout
from opkiln_runtime.dtypes import CODES

# These only move their first argument's elements, but would give a plain array.
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack)
_COPIES = (np.copy, np.broadcast_to, np.delete)


class QuantizedArray(np.ndarray[Any, Any]):
    """Views, copies and pickles keep the scale. What NumPy computes from the codes is a plain array."""

    # With the codes' type, since NumPy also makes arrays of this class for other types, such as `argsort`'s.
    _quantization: tuple[np.dtype[Any], float, int] | None = None

    def __array_finalize__(self, source: object) -> None:
        self._quantization = getattr(source, "_quantization", None)

    @property
    def scale(self) -> float | None:
        return self._quantization[1] if self._quantization and self._quantization[0] == self.dtype else None

    @property
    def zero_point(self) -> int | None:
        return self._quantization[2] if self._quantization and self._quantization[0] == self.dtype else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array

    def __array_function__(
        self, function: Callable[..., Any], types: Iterable[type], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        if args and function in (*_JOINS, *_COPIES) and result.dtype == self.dtype:
            parts = args[0] if function in _JOINS else args[:1]
            if all(getattr(part, "_quantization", None) == self._quantization for part in parts):
                return _carrying(result, self.scale, self.zero_point)
        return result

    def squeeze(self, axis: Any = None) -> Any:
        # NumPy passes this view through `__array_wrap__`, as if it were computed.
        return _carrying(np.asarray(self).squeeze(axis), self.scale, self.zero_point)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self).astype(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _carrying, (np.asarray(self), self.scale, self.zero_point)

    def __repr__(self) -> str:
        text = repr(np.asarray(self))
        return text if self.scale is None else f"{text[:-1]}, scale={self.scale:.6g}, zero_point={self.zero_point})"


def _carrying(codes: np.ndarray[Any, Any], scale: float | None, zero_point: int | None) -> np.ndarray[Any, Any]:
    if scale is None:
        return codes
    array = codes.view(QuantizedArray)
    array._quantization = codes.dtype, scale, zero_point or 0
    return array


def is_quantized(value: object) -> bool:
    return isinstance(value, QuantizedArray) and value.scale is not None


def result(array: np.ndarray[Any, Any], layout: Layout) -> np.ndarray[Any, Any]:
    """An array as a caller gets it: with the layout's scale, if that has one."""
    return _carrying(array, layout.scale, layout.zero_point) if layout.dtype in CODES else array
