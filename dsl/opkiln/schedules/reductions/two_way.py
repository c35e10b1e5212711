"""The two-way schedule: a team takes some rows in turn, and sums their columns. A second launch adds the parts.

It stands in for all the blocks of a `Crossing`. These keep their own kernels, for the calls that it passes over.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from opkiln.host import statements as host_ir
from opkiln.host.descriptions import invoke, label
from opkiln.host.intrinsics import item_size
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, Expr, Index, integer
from opkiln.ir.types import Scalar, fixed
from opkiln.passes.editing import replacing
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description, stage_record, truth
from opkiln.schedules.lowering.blocks import INTERIOR, lower_fast
from opkiln.schedules.lowering.nodes import Addend, ColumnSum, Field, Given, Write
from opkiln.schedules.reductions import teams
from opkiln.schedules.reductions.crossings import Crossing, column_sums
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.hooks import Hook
from opkiln.schedules.routines.lanes import Lanes, along_loops, along_shared_loops
from opkiln.schedules.stage import Framed, Lowering, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, GPU_WIDTHS, STREAM, Strides


@dataclass
class TwoWayStage(Stage):
    crossing: Crossing = field(kw_only=True)

    @cached_property
    def sweep(self) -> Index:
        return self.block.indices[-1]

    @cached_property
    def fast(self) -> Lowering:
        return self._lowering(lower_fast(self.block, self.sweep, self.crossing.masks))

    @cached_property
    def _sums(self) -> list[ColumnSum]:
        return column_sums(*self.fast.lowered.roots)

    @cached_property
    def _lanes(self) -> Lanes | None:
        return along_shared_loops(self.fast.lowered)

    @property
    def is_possible(self) -> bool:
        """Whether all its long loops run along the row, whose length is not fixed."""
        lowered = self.fast.lowered
        return lowered.shared == (lowered.sweep,) and isinstance(self._length, Field) and bool(self._lanes)

    @property
    def _length(self) -> Expr:
        return self.fast.lowered.shared[0].extent

    @property
    def _column_bytes(self) -> Expr:
        """What a work-item keeps for each of its columns: the sums, and the values that it holds between passes."""
        return build.mul(integer(len(self._sums) + self._compute.body.held), item_size(self._sums[0].type))

    @property
    def workspace(self) -> Expr:
        """The planner's `Split`."""
        rows = build.apply("size", build.join(*(index.extent for index in self.outer)))
        sums = integer(len(self._sums)), item_size(self._sums[0].type), self._column_bytes
        return label(
            f"{self.prefix}_split", invoke("two_way_split", stage_record(self), rows, self.sweep.extent, *sums)
        )

    def plan(self, members: Sequence[Stage], apart: tuple[host_ir.Statement, ...]) -> host_ir.Statement:
        """`apart` plans the launches of the `members`."""
        block = Description(self, self.fast)
        block.assume_fast()
        for each in members:
            if each.window:
                is_whole = build.apply("same", each.window[1], each.block.stores[0].tensor.shape)
                block.guards.append(host_ir.Guard(is_whole, "the window cuts an output"))
        self._offer(block)
        purpose = ", ".join(store.tensor.name for store in self.block.stores)
        body = *block.statements({}), host_ir.If(build.apply("not", build.any_of(block.offers)), apart)
        return host_ir.Stage(f"{purpose}, in one pass if it can", self.block.when, body)

    def _offer(self, block: Description) -> None:
        assert self._lanes and self.split and isinstance(self._length, Field)
        compute, finish = self._compute, self._finish()
        held = teams.held_knobs(True, compute.body.held_costly)
        on_gpu = {"GROUP": teams.GROUP_SIZES, "TEAM": teams.SIZES, "HELD": held["gpu"]["HELD"][1:]}
        knobs: Knobs = {
            "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1), **held["cpu"], **STREAM},
            "gpu": {"VEC": GPU_WIDTHS[:4], "STEP": (0, 1), **on_gpu},
        }
        count, interior = len(self._sums), bool(self.fast.lowered.limits)
        kernel = Framed(
            self.name("two_way"),
            "two_way",
            "A team takes some rows in turn, and sums their columns. A second launch adds those parts.",
            Routine(self.name("hooks"), self.fast, self._lanes, compute.body, False, hooks=(compute, finish)),
            knobs,
            frame=f"two_way_{count}_sum" + "s" * (count > 1) + "_interior" * interior,
            template="two_way",
            variant={"count": count, "interior": interior},
            types={"Sum": self._sums[0].type},
            operands=(self._length,),
            local=(("scratch", fixed(Scalar.U64), "SCRATCH_LENGTH"),),
            has_workspace=True,
        )
        operands = Strides(block, self._lanes).record(), *self.split, integer(count), self._column_bytes
        costly, is_busy = integer(compute.body.held_costly), truth(compute.body.is_busy)
        block.offer(kernel, "two_way", *operands, costly_values=costly, is_busy=is_busy)

    @cached_property
    def _totals(self) -> list[Write]:
        return [write for write in self.fast.lowered.writes if column_sums(write.value)]

    @cached_property
    def _compute(self) -> Hook:
        assert self._lanes
        lowered = self.fast.lowered
        addends = (
            Addend(next(write.place for write in self._totals if each in column_sums(write.value)), each.term, False)
            for each in self._sums
        )
        own = [write for write in lowered.writes if write not in self._totals]
        purpose = f"Writes {_names(own)} at the row p, and adds its terms of {_names(self._totals)} to the sums."
        body = Body(replace(lowered, writes=(*own, *addends)), self._lanes)
        return Hook(
            "compute", purpose, body, ("p", "interior", "team", "sums") if lowered.limits else ("p", "team", "sums")
        )

    def _finish(self) -> Hook:
        (column,) = self.fast.lowered.shared
        totals = {each: Given(each.type, f"total_{n}") for n, each in enumerate(self._sums, 1)}
        change = replacing({INTERIOR: FALSE} | dict(totals.items()))
        writes = tuple(replace(write, value=change(write.value)) for write in self._totals)
        lowered = replace(self.fast.lowered, writes=writes, sweep=None, shared=())
        lanes = along_loops(lowered, (column, *totals.values()))
        assert lanes
        purpose = f"Writes {_names(writes)}, given the sums of `live` columns."
        return Hook("finish", purpose, Body(lowered, lanes), ("p", column, "live", *totals.values()))


def _names(writes: Sequence[Write]) -> str:
    return ", ".join(write.place.tensor.name for write in writes)
