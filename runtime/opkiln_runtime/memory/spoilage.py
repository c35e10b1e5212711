"""Which bytes of a buffer come from runs that may have faulted, so that a spoiled value never reaches the host.

A run marks what it writes with its own verdict, and with those of all that it reads.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from typing import NamedTuple

from opkiln_runtime import layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.backends.interface import Memory
from opkiln_runtime.dtypes import ITEM_BYTES
from opkiln_runtime.memory.status import Verdict

# More marks than this on one buffer become one that spans them all.
_MOST_MARKS = 32

_lock = threading.Lock()


class Region(NamedTuple):
    """The bytes from a tensor's lowest element to its highest."""

    low: int
    high: int
    # The tensor's layout, if it leaves gaps.
    sparse: Layout | None = None


class Mark(NamedTuple):
    region: Region
    verdicts: frozenset[Verdict]


def region(layout: Layout) -> Region:
    (low, high), item = layouts.span(layout), ITEM_BYTES[layout.dtype]
    return Region(low * item, high * item, None if high - low == math.prod(layout.shape) else layout)


def _in_doubt(verdicts: Iterable[Verdict]) -> frozenset[Verdict]:
    """Those that are not known to be good. One fault is enough, so the set stays small."""
    doubtful = [each for each in verdicts if each.message != ""]
    return frozenset([each for each in doubtful if each.message][:1] or doubtful)


def sources(memory: Memory, read: Region) -> frozenset[Verdict]:
    """The runs whose fault would spoil a region."""
    if not memory.marks:
        return frozenset()
    marks: tuple[Mark, ...] = memory.marks
    found = [verdicts for (low, high, _), verdicts in marks if low < read.high and read.low < high]
    doubtful = _in_doubt(each for verdicts in found for each in verdicts)
    if found and not doubtful:
        # Drops the marks that have come good, so that later calls take the short way.
        write(memory, Region(0, 0), doubtful)
    return doubtful


def write(memory: Memory, written: Region, verdicts: frozenset[Verdict]) -> None:
    """Notes that a region now holds what depends on just these runs."""
    with _lock:
        if len(memory.marks) == 1 and memory.marks[0].region == written:
            memory.marks = (Mark(written, verdicts),) if verdicts else ()
            return
        marks = [
            Mark(rest, doubtful)
            for mark in memory.marks
            if (doubtful := _in_doubt(mark.verdicts))
            for rest in _without(mark.region, written)
        ]
        if verdicts and written.low < written.high:
            marks.append(Mark(written, verdicts))
        if len(marks) > _MOST_MARKS:
            whole = Region(min(mark.region.low for mark in marks), max(mark.region.high for mark in marks))
            marks = [Mark(whole, _in_doubt(each for mark in marks for each in mark.verdicts))]
        memory.marks = tuple(marks)


def _without(old: Region, written: Region) -> list[Region]:
    if written.sparse or written.high <= old.low or old.high <= written.low:
        return [] if written == old else [old]
    return [rest for rest in (Region(old.low, written.low), Region(written.high, old.high)) if rest.low < rest.high]
