"""Plans the turns of a long `repeat` in stretches, so that a plan does not grow with their number.

A planner goes through `PERIOD` turns with a counter that stands for every `PERIOD`th turn from there on. Each answer
that it gets from such a number holds for some of those turns, and cuts the stretch down to them. What it then launches
is right for the whole stretch, with geometries that move by the same steps each time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opkiln_runtime.abi import Launch

# Offsets that move with the counter keep their alignment over so many turns.
PERIOD = 16
# The words of so many repeats are worked out together.
_BATCH = 256


class Drift(NamedTuple):
    """What each repeat adds to the words of a geometry, of so many bytes each."""

    word_bytes: int
    steps: bytes


class Stretch(NamedTuple):
    """Launches that run so many times in turn."""

    launches: tuple[Launch, ...]
    drifts: tuple[Drift, ...] = ()
    repeats: int = 1

    def geometries(self) -> Iterator[tuple[bytes, ...]]:
        """Those of the launches, for each repeat."""
        for first in range(0, self.repeats, _BATCH):
            columns = []
            for launch, (size, steps) in zip(self.launches, self.drifts, strict=True):
                start, step = (np.frombuffer(each, f"<u{size}") for each in (launch.geometry, steps))
                numbers = np.arange(first, min(first + _BATCH, self.repeats)).astype(start.dtype)
                columns.append((start + numbers[:, None] * step).view(f"V{len(steps)}").ravel().tolist())
            yield from zip(*columns, strict=True)

    def written_out(self) -> Iterator[Launch]:
        if self.repeats == 1:
            return iter(self.launches)
        repeats = (zip(self.launches, each, strict=True) for each in self.geometries())
        return (launch._replace(geometry=own) for repeat in repeats for launch, own in repeat)


class Repeats:
    """How many repeats all answers so far hold for."""

    def __init__(self, count: int) -> None:
        self.count = count


def _on_first(operation: Any) -> Callable[..., Any]:
    return lambda *operands: operation(*(int(each) if type(each) is Moving else each for each in operands))


def _swapped(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: operation(b, a)


class Moving:
    """The integer `first + n * step` in the nth repeat. What it cannot say for several, it says for the first alone."""

    __slots__ = ("_repeats", "first", "step")
    # NumPy leaves its operators to ours.
    __array_ufunc__ = None

    def __init__(self, first: int, step: int, repeats: Repeats) -> None:
        self.first, self.step, self._repeats = first, step, repeats

    def _like(self, first: int, step: int) -> Any:
        return Moving(first, step, self._repeats) if step else first

    def __index__(self) -> int:
        self._repeats.count = 1
        return self.first

    def __add__(self, other: Any) -> Any:
        if type(other) is Moving:
            return self._like(self.first + other.first, self.step + other.step)
        return self._like(self.first + other, self.step) if isinstance(other, int) else int(self) + other

    def __mul__(self, other: Any) -> Any:
        return self._like(self.first * other, self.step * other) if isinstance(other, int) else int(self) * other

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        is_even = type(other) is int and other and self.step % other == 0
        return self._like(self.first // other, self.step // other) if is_even else int(self) // other

    def __mod__(self, other: Any) -> Any:
        return (self.first if type(other) is int and other and self.step % other == 0 else int(self)) % other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __lt__(self, other: Any) -> bool:
        if not isinstance(other, int | Moving):
            return bool(int(self) < other)
        gap = self - other
        if type(gap) is not Moving:
            return bool(gap < 0)
        if (gap.first < 0) == (gap.step > 0):
            lasts = -(gap.first // gap.step) if gap.first < 0 else gap.first // -gap.step + 1
            self._repeats.count = min(self._repeats.count, lasts)
        return gap.first < 0

    def __ge__(self, other: Any) -> bool:
        return not self < other if isinstance(other, int | Moving) else bool(int(self) >= other)

    def __gt__(self, other: Any) -> bool:
        return bool(-self < -other)

    def __le__(self, other: Any) -> bool:
        return bool(-self >= -other)

    def __eq__(self, other: object) -> bool:
        return self <= other and self >= other if isinstance(other, int | Moving) else int(self) == other

    def __bool__(self) -> bool:
        return self != 0

    __radd__, __rmul__ = __add__, __mul__
    __hash__, __format__, __repr__, __float__, __round__ = map(_on_first, (hash, format, repr, float, round))
    __and__ = __rand__ = _on_first(operator.and_)
    __or__ = __ror__ = _on_first(operator.or_)
    __xor__ = __rxor__ = _on_first(operator.xor)
    __invert__, bit_length = _on_first(operator.invert), _on_first(int.bit_length)
    __lshift__, __rshift__, __truediv__, __pow__, __divmod__ = map(
        _on_first, (operator.lshift, operator.rshift, operator.truediv, pow, divmod)
    )
    __rlshift__, __rrshift__, __rtruediv__, __rpow__, __rdivmod__, __rfloordiv__, __rmod__ = (
        _on_first(_swapped(each))
        for each in (operator.lshift, operator.rshift, operator.truediv, pow, divmod, operator.floordiv, operator.mod)
    )
