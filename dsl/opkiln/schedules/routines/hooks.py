"""Functions that a frame calls from within its own loops, whose indices it passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from opkiln.ir.expressions import Index
from opkiln.schedules.lowering.nodes import Given
from opkiln.schedules.routines.body import Body


@dataclass(frozen=True, eq=False)
class Hook:
    """After the geometry and the buffers it takes a point, a count of live lanes, indices and given values.

    The indices and values that are among its lanes' sources come as a vector's first index, and as vectors.
    One that has `Addend`s takes a team, and their sums.
    """

    name: str
    purpose: str
    body: Body
    parameters: tuple[Literal["p", "live", "interior", "team", "sums"] | Index | Given, ...]
