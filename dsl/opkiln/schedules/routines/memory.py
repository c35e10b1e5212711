"""Reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from opkiln.ir import expressions as ir
from opkiln.schedules.lowering.nodes import Access, Affine, Write
from opkiln.schedules.routines.lanes import Lanes
from opkiln.schedules.routines.records import Records
from opkiln.schedules.routines.strides import is_strided
from opkiln.schedules.routines.values import zero
from opkiln.tile import build
from opkiln.tile.nodes import Assign, Block, Do, Expr, Statement
from opkiln.tile.reading import Module
from opkiln.tile.types import Value


@dataclass(frozen=True)
class Memory:
    """At one place in a routine. `value` gives a node's value, and `counter` the first lane of a loop's index."""

    library: Module
    records: Records
    lanes: Lanes
    # Where the work-item is; or, with listed lanes, each affine's values.
    point: Expr | dict[Affine, Expr]
    live: Expr
    value: Callable[[ir.Expr], Expr]
    counter: Callable[[ir.Index], Expr]
    spacings: Mapping[Affine, int]

    def position(self, affine: Affine, varying: bool) -> Expr:
        if isinstance(self.point, dict):
            return build.member(self.point[affine], "all")
        return self.library.call("at_lanes" if varying else "affine_at", self.records.affine(affine), self.point)

    def read(self, access: Access, mask: Expr) -> Expr:
        call, buffer, reach = self.library.call, self.records.buffer(access.tensor), self.records.reach(access.tensor)
        if isinstance(self.point, dict) and not access.terms:
            return call("fetch", buffer, self.point[access.affine], reach, mask)
        place = self._place(access)
        if not self.lanes.vary(access):
            element = build.item(buffer, place)
            return build.select(mask, element, zero(build.value_type(element).scalar))
        if isinstance(self.point, dict):
            return call("fetch", buffer, call("listed", place), reach, mask)
        if isinstance(place.type, Value):
            return call("gather", buffer, place, reach, build.all_of(mask, self._live_lanes()))
        if mask == build.TRUE:
            spacing = self.spacings.get(access.affine) if self.lanes.along == "outer" else None
            return call(f"read_every_{spacing}" if spacing else "read", buffer, place, self.live, reach)
        return call("read_if" if build.varies(mask) else "read_when", buffer, place, self.live, reach, mask)

    def writes(self, writes: Sequence[Write], interleaved: Sequence[Sequence[int]], team: Expr | None) -> Block:
        """Those that are `interleaved`, by their numbers, go together."""
        statements: list[Statement] = []
        left = dict(enumerate(writes))
        for numbers in interleaved if self.lanes.along == "outer" else ():
            places = [writes[number].place for number in numbers]
            if all(place.mask is ir.TRUE and is_strided(place, self.lanes) for place in places):
                operands = [
                    part for n in numbers for part in (self._place(writes[n].place), self.value(left.pop(n).value))
                ]
                buffer = self.records.buffer(places[0].tensor)
                statements.append(Do(self.library.call(f"write_{len(numbers)}_in_turn", buffer, self.live, *operands)))
        return (*statements, *(line for write in left.values() for line in self.write(write, team)))

    def write(self, write: Write, team: Expr | None) -> Block:
        """With a `team`, the kernel may gather the results of its rows."""
        call, value = self.library.call, self.value(write.value)
        buffer, place = self.records.buffer(write.place.tensor), self._place(write.place)
        if write.scatter:
            return build.branch(self.value(write.place.mask), [Do(call("raise_to", buffer, place, value))])
        mask = self.value(write.place.mask)
        if isinstance(place.type, Value) and build.varies(place):
            return (Do(call("put_lanes", buffer, place, build.all_of(mask, self._live_lanes()), value)),)
        if isinstance(place.type, Value):
            mask = call("any_lane", build.all_of(mask, self._live_lanes())) if build.varies(mask) else mask
            return build.branch(mask, [Assign(build.item(buffer, place), value)])
        operands = (buffer, place, self.live, value)
        if build.varies(mask):
            return (Do(call("write_if", *operands, mask)),)
        return build.branch(mask, [Do(call("write_row", team, *operands) if team else call("write", *operands))])

    def _live_lanes(self) -> Expr:
        return build.TRUE if self.live == self.library.value("VEC") else self.library.call("live_lanes", self.live)

    def _place(self, access: Access) -> Expr:
        """Where evenly spaced lanes lie; or else each lane's address."""
        strided = is_strided(access, self.lanes) and self.lanes.along != "listed"
        parts = [] if strided else [self.position(access.affine, access.position in self.lanes.sources)]
        along_row: list[Expr] = []
        for term, factor in zip(access.terms, access.factors, strict=True):
            if strided and isinstance(term, ir.Index) and self.lanes.vary(term):
                along_row = [self.counter(term), self.value(factor)]
            else:
                parts.append(build.binary("mul", self.value(term), self.value(factor)))
        total = reduce(lambda a, b: build.binary("add", a, b), parts or [build.index(0)])
        if not strided or isinstance(self.point, dict):
            return total
        return self.library.call(
            "along_row" if along_row else "across", self.records.affine(access.affine), self.point, *along_row, total
        )
