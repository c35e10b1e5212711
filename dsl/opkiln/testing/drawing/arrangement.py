"""Where a call's tensors lie in memory, and which box of the outputs it writes.

Everything here is counted from the last axis, so that it fits any shape while a failure shrinks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from random import Random
from typing import TypeVar

from opkiln.testing.drawing import pools
from opkiln_runtime.abi import Layout

Item = TypeVar("Item")

# Elements before and after each tensor. It is more than any vector, and keeps the buffer's alignment.
GUARD = 128
# As bytes of any float, the first is a huge number and the second is NaN. Maxima can lose the one, but not the other.
POISONS = (0x7B, 0xFF)
_REVERSE = tuple(range(pools.MAX_RANK, 0, -1))
# Styles take turns in this order.
STYLES = (
    *("plain", "offset", "turned", "padded", "mixed", "aligned", "stepped"),
    *("crossed", "repeated", "plain", "padded", "sparse", "mixed"),
)


def _last(items: Sequence[Item], count: int, filler: Item) -> list[Item]:
    return [*[filler] * count, *items][len(items) :]


@dataclass(frozen=True)
class View:
    """The default is C order with no gaps."""

    # Axes with a higher depth lie further inside.
    depths: tuple[int, ...] = ()
    # A step of 0 repeats the axis's first element.
    steps: tuple[int, ...] = ()
    # Unused elements after each axis.
    gaps: tuple[int, ...] = ()
    # The innermost axis is padded to a multiple of this.
    pitch: int = 1
    offset: int = 0

    def lay_out(self, plain: Layout, guard: int) -> tuple[Layout, int]:
        """A contiguous tensor's layout under this view, and where its last element's guard ends."""
        rank = len(plain.shape)
        depths, steps, gaps = _last(self.depths, rank, 0), _last(self.steps, rank, 1), _last(self.gaps, rank, 0)
        strides, unit = [0] * rank, 1
        for level, axis in enumerate(sorted(range(rank), key=lambda axis: (depths[axis], axis), reverse=True)):
            strides[axis] = unit * steps[axis]
            unit *= max(plain.shape[axis] * abs(steps[axis]), 1) + gaps[axis]
            unit += 0 if level else -unit % self.pitch
        reaches = [max(size - 1, 0) * stride for size, stride in zip(plain.shape, strides, strict=True)]
        offset = guard + self.offset - sum(reach for reach in reaches if reach < 0)
        end = offset + sum(reach for reach in reaches if reach > 0) + 1 + guard
        return plain._replace(strides=tuple(strides), offset=offset), end


Views = Mapping[str, View]


@dataclass(frozen=True)
class Arrangement:
    views: Views = field(default_factory=dict)
    # How many elements the window leaves out at the start and at the end of each axis.
    margins: tuple[tuple[int, int], ...] = ()
    # The input in whose memory the first output lies.
    shared: str | None = None
    guard: int = GUARD
    poison: int = POISONS[0]

    def view(self, tensor: str) -> View:
        return self.views.get(tensor, View())

    def window(self, shape: tuple[int, ...]) -> tuple[slice, ...] | None:
        """None if it is the whole output."""
        bounds = []
        for size, (before, after) in zip(shape, _last(self.margins, len(shape), (0, 0)), strict=True):
            start = min(before, max(size - 1, 0))
            bounds.append((start, min(max(size - after, start + 1), size)))
        partial = any(stop - start < size for (start, stop), size in zip(bounds, shape, strict=True))
        return tuple(slice(*pair) for pair in bounds) if partial else None


def draw_views(rng: Random, style: str, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, View]:
    """A view for each tensor, in one of the `STYLES`; or "reversed" or "apart", in which no axes merge."""
    names = [*inputs, *outputs]
    match style:
        case "offset":
            return {name: View(offset=rng.choice((0, 1, 1, 2, 3, 4, 7, 8, 16))) for name in names}
        case "padded":
            return {name: View(gaps=_each_axis(rng, (0, 0, 1, 3, 4)), offset=rng.choice((0, 0, 5))) for name in names}
        case "aligned":
            return {name: View(pitch=rng.choice((16, 16, 32)), offset=rng.choice((0, 16, 48))) for name in names}
        case "turned":
            return dict.fromkeys(names, View(_depths(rng), pitch=rng.choice((1, 1, 16))))
        case "crossed":
            turned = rng.choice((inputs, outputs, [rng.choice(names)]))
            return dict.fromkeys(turned, View(_depths(rng), pitch=rng.choice((1, 1, 16))))
        case "apart":
            return dict.fromkeys(names, View(gaps=(*(1,) * (pools.MAX_RANK - 1), 16), pitch=16))
        case "reversed":
            return dict.fromkeys(rng.choice((inputs, inputs, outputs)), View(_REVERSE))
        case "stepped":
            name = rng.choice(names)
            return {name: View(steps=_steps(rng, name in inputs))}
        case "sparse":
            return {name: View(steps=(rng.choice((2, -1, 3, -2)),)) for name in rng.choice((inputs, names, outputs))}
        case "repeated":
            return {name: View(steps=rng.choice(((0,), (0,), (0, 1)))) for name in inputs if pools.happens(rng, 80)}
        case "mixed":
            return {name: _any_view(rng, name in inputs) for name in names}
    return {}


def draw_margins(rng: Random, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    def margin(size: int) -> int:
        return rng.choice((0, 0, 1, 2, 3, 4, 16, rng.randint(0, size // 2))) if size > 1 else 0

    return tuple((margin(size) % max(size, 1), margin(size) % (size // 2 + 1)) for size in shape)


def overlapping(rng: Random, arrangement: Arrangement, source: str, output: str) -> Arrangement:
    """Puts an output in an input's memory: on the very same elements, shifted, or in an order of its own."""
    # The runtime may copy the input to the start of a new buffer. At offset 0, that leaves its alignment as it was.
    read = replace(arrangement.view(source), offset=0)
    read = replace(read, steps=tuple(step or 1 for step in read.steps))
    written = rng.choice((read, read, replace(read, offset=rng.choice((1, 3, 16))), arrangement.view(output)))
    return replace(arrangement, views={**arrangement.views, source: read, output: written}, shared=source)


def disturbed(rng: Random, arrangement: Arrangement, tensor: str, may_repeat: bool) -> Arrangement:
    """Changes one thing about one tensor's view, and keeps the order of its axes."""
    view = arrangement.view(tensor)
    steps = (2, -1, -1, -2, *((0, 0) if may_repeat else (3,)))
    match rng.choice(("last step", "every step", "any steps", "gaps", "offset")):
        case "last step":
            view = replace(view, steps=(rng.choice(steps),))
        case "every step":
            view = replace(view, steps=(step,) * pools.MAX_RANK if (step := rng.choice(steps)) else (0, 1))
        case "any steps":
            view = replace(view, steps=_steps(rng, may_repeat))
        case "gaps":
            view = replace(view, gaps=_each_axis(rng, (0, 1, 3, 16)))
        case _:
            view = replace(view, offset=rng.choice((1, 2, 3, 16)))
    return replace(arrangement, views={**arrangement.views, tensor: view})


def _each_axis(rng: Random, pool: Sequence[int]) -> tuple[int, ...]:
    # Gaps multiply, so only the last few axes have any. One draw serves two axes.
    pairs = list(product(pool, repeat=2))
    return rng.choice(pairs) + rng.choice(pairs)


def _depths(rng: Random) -> tuple[int, ...]:
    return rng.choice(((1, 0), (1, 0, 0), _REVERSE, ())) or tuple(rng.sample(_REVERSE, len(_REVERSE)))


def _steps(rng: Random, may_repeat: bool) -> tuple[int, ...]:
    steps = _each_axis(rng, (1, 1, -1, -1, 2, -2, 0 if may_repeat else 3))
    # Most fast kernels need unit steps along the last axis.
    return steps if pools.happens(rng, 50) else (*steps[:-1], 1)


def _any_view(rng: Random, may_repeat: bool) -> View:
    return View(
        depths=_depths(rng) if pools.happens(rng, 35) else (),
        steps=_steps(rng, may_repeat) if pools.happens(rng, 50) else (),
        gaps=_each_axis(rng, (0, 0, 1, 2)),
        offset=rng.choice((0, 1, 3, 4, 16)),
    )
