"""What a kernel language makes of an op."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from opkiln.schedules.planner import Scheduled


class Piece(NamedTuple):
    """One definition in a prelude. It uses only those that sort before it."""

    rank: tuple[int, ...]
    title: str
    text: str
    needs_f64: bool = False


@dataclass(frozen=True)
class KernelFiles:
    """One op's kernels. `shared` has the other files that they include, and `pieces` their part of the prelude."""

    source: str
    shared: dict[str, str]
    pieces: frozenset[Piece]


class Packager(Protocol):
    # The words that no variable or member may be named.
    reserved: frozenset[str]

    def files(self, scheduled: Scheduled, spec: str) -> KernelFiles: ...

    def prelude(self, pieces: Iterable[Piece], kernels: Iterable[str]) -> str: ...
