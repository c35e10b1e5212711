"""Stretches a search's limits for an op whose calls are never small, such as one with a long axis of fixed size."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from random import Random

from opkiln.ir.types import STORABLE
from opkiln.testing.drawing import solving
from opkiln.testing.drawing.solving import Limits
from opkiln.testing.drawing.statics import Coverage, valid_statics
from opkiln.testing.drawing.subject import Subject

# The reference keeps several `f64` arrays of this many elements.
LARGEST = Limits(work=1 << 24, turns=1 << 12)
# A check's calls may be this many times the smallest, so that their sizes can differ.
_ROOM = 4
_DRAWS = 6


def fitted(subject: Subject, limits: Limits) -> Limits:
    work, turns = _smallest(subject)
    roomy = min(_ROOM * work, LARGEST.work)
    if roomy > limits.work:
        limits = replace(limits, work=roomy, items=max(limits.items, roomy))
    return replace(limits, needed_turns=turns)


@lru_cache(maxsize=16)
def _smallest(subject: Subject) -> tuple[int, int]:
    """About the least work, and the fewest turns, of a call that has something to do."""
    coverage, found = Coverage(Random(0)), list[tuple[int, int]]()
    for _ in range(_DRAWS):
        small = valid_statics(subject, coverage, STORABLE, LARGEST, {})
        if small is None:
            break
        coverage.note(small.statics)
        least = solving.construct(subject.unknowns, small.statics, coverage.rng, LARGEST, "least") or small
        if all(map(least.evaluate, subject.unknowns.occupied)):
            found.append((least.work, least.turns))
    return min(found, default=(0, 0))
