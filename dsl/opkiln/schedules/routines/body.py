"""What a planner needs to know of the code that computes a block at one point."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

from opkiln.ir.expressions import Expr, walk
from opkiln.schedules.lowering.nodes import Access, Lowered
from opkiln.schedules.lowering.static import Statics, is_function, is_slow
from opkiln.schedules.routines.lanes import Lanes
from opkiln.schedules.routines.online import Online, online_total
from opkiln.schedules.routines.placement import Placement


@dataclass(frozen=True, eq=False)
class Body:
    """If it `returns`, it gives its one value to the kernel instead of writing it.

    It may be run for several vectors at once. `moving` says what differs between them, and the rest goes first.
    """

    lowered: Lowered
    lanes: Lanes
    returns: bool = False
    moving: Lanes | None = None

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.lowered)

    @property
    def passes(self) -> int:
        return len(self.placement.passes)

    @cached_property
    def online(self) -> Online | None:
        return online_total(self.placement.passes) if self.lanes.along == "shared" else None

    @cached_property
    def _kept(self) -> list[Expr]:
        return [placed.node for each in self.placement.passes for placed in each.scope.placed if placed.kept]

    @property
    def held(self) -> int:
        """How many values it can hold from one pass to a later one."""
        return len(self._kept)

    @property
    def held_costly(self) -> int:
        """How many of those are costly, so that a CPU holds them even where it would read the others again."""
        return sum(map(calls_function, self._kept))

    @cached_property
    def is_busy(self) -> bool:
        """Whether a pass calls a function such as `exp` for each element."""
        passes = self.placement.passes
        return any(is_function(node) and each.index in node.free for each in passes for node in walk(*each.reductions))

    @cached_property
    def steady(self) -> bool:
        """Whether some work gives the same for all the vectors that it is run for at once."""
        if self.moving is None:
            return False
        placement, statics = self.placement, Statics()
        shared = [
            each for each in (*placement.root.placed, *placement.ending.placed) if not self.moving.vary(each.node)
        ]
        return any(
            (each.node.children or each.node.free)
            and each.node not in statics
            and (
                isinstance(each.node, Access)
                or len(each.uses) > 1
                or each.node.children
                or each.node in self.lowered.names
            )
            for each in shared
        )


@lru_cache(maxsize=4096)
def calls_function(node: Expr) -> bool:
    return any(map(is_slow, walk(node)))
