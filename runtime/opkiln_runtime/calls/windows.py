"""Windows: the box of the outputs that a run writes."""

from __future__ import annotations

from typing import Any, NamedTuple

from opkiln_runtime.dtypes import describe
from opkiln_runtime.errors import ArgumentError


class Box(NamedTuple):
    start: tuple[int, ...]
    extent: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.start, self.extent, strict=True))


def whole(shape: tuple[int, ...]) -> Box:
    return Box((0,) * len(shape), shape)


def box(window: Any, shape: tuple[int, ...]) -> Box:
    """The elements that `array[window]` would be. As there, slices stop at the edge and later axes are whole."""
    parts = list(window) if isinstance(window, tuple | list) else [window]
    gap = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    if len(before + after) > len(shape):
        raise ArgumentError(f"has {len(before + after)} slices, but the output has shape {shape}")
    parts = before + [slice(None)] * (len(shape) - len(before + after)) + after
    ranges = []
    for part, size in zip(parts, shape, strict=True):
        try:
            taken = range(size)[part] if isinstance(part, slice) else None
        except (TypeError, ValueError):
            taken = None
        if taken is None or taken.step != 1:
            raise ArgumentError(f"must be a tuple of slices of integers with step 1, but holds {describe(part)}")
        ranges.append(taken)
    return Box(tuple(each.start for each in ranges), tuple(len(each) for each in ranges))
