"""Compresses the kernels' text for a C host. `templates/c/source/unpacking.c.j2` is the other end.

The text is cut into bytes and copies of earlier text, whose bits go through an adaptive arithmetic coder. zlib's output
differs between its builds, and `opkiln gen --check` needs the same on every machine.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

_SHORTEST_COPY = 5
# How many of the latest places that start alike are tried.
_TRIES = 96
# The digits of base 64 are the characters from this one on, with `~` for the backslash and `}` for `?`.
_ZERO = 0x30
# Each tree of odds has 256 nodes. The first 256 trees are for a byte, by the byte before it.
_KIND, _LENGTH, _DISTANCE = 256, 288, 320


def packed(text: bytes) -> str:
    coder, at, was_copy = _Coder(), 0, 0
    for length, distance in _copies(text):
        coder.put(_KIND + was_copy, 1, was_copy := int(length > 1))
        if was_copy:
            coder.put_number(_LENGTH, length - _SHORTEST_COPY + 1)
            coder.put_number(_DISTANCE, distance)
        else:
            coder.put(text[at - 1] if at else 0, 8, text[at])
        at += length
    digits = [*coder.digits, *(coder.low >> shift & 63 for shift in range(24, -1, -6))]
    return "".join(chr(_ZERO + digit) for digit in digits).replace("\\", "~").replace("?", "}")


def _copies(text: bytes) -> Iterator[tuple[int, int]]:
    """The length of each piece, and how far back it stood before. A lone byte has length 1."""
    places: dict[bytes, list[int]] = defaultdict(list)

    def longest(at: int) -> tuple[int, int]:
        best = 1, 0
        for place in reversed(places[text[at : at + _SHORTEST_COPY]][-_TRIES:]):
            length, step = best[0], 1
            while step:
                end = at + length + step
                is_same = end <= len(text) and text[place : place + length + step] == text[at:end]
                length, step = (length + step, step * 2) if is_same else (length, step // 2)
            best = (length, at - place) if length > best[0] and length >= _SHORTEST_COPY else best
        return best

    at = 0
    while at < len(text):
        length, distance = longest(at)
        if length > 1 and longest(at + 1)[0] > length + 1:
            length = 1
        yield length, distance
        for place in range(at, at + min(length, 256)):
            places[text[place : place + _SHORTEST_COPY]].append(place)
        at += length


class _Coder:
    """Narrows a range of 30 bits, and gives out its first digit once that is settled."""

    def __init__(self) -> None:
        self.digits: list[int] = []
        self.low, self._high = 0, (1 << 30) - 1
        # By how much each bit is more likely 1 than 0, in parts of 4096.
        self._odds: dict[int, int] = defaultdict(int)

    def put_number(self, trees: int, number: int) -> None:
        """How many bits follow its leading 1, and then those."""
        self.put(trees, 5, count := number.bit_length() - 1)
        self.put(trees + 1 + count, count, number)

    def put(self, tree: int, count: int, value: int) -> None:
        """The low bits of a value, highest first. A byte's tree is seldom used, so it learns faster."""
        node, rate = 1, 3 if tree < _KIND else 4
        for shift in reversed(range(count)):
            bit, slot = value >> shift & 1, tree * 256 + node
            odds = self._odds[slot] + 2048
            middle = self.low + ((self._high - self.low) * odds >> 12)
            self.low, self._high = (self.low, middle) if bit else (middle + 1, self._high)
            self._odds[slot] += (4096 - odds >> rate) if bit else -(odds >> rate)
            node = 2 * node + bit if 0 < node < 128 else 0
            while self.low >> 24 == self._high >> 24:
                self.digits.append(self.low >> 24)
                self.low, self._high = (self.low & 0xFFFFFF) << 6, (self._high & 0xFFFFFF) << 6 | 63
