"""The column schedule: lanes run along the innermost outer axis, while a team shares the long, strided loops."""

from __future__ import annotations

from opkiln.ir.expressions import integer
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description, truth
from opkiln.schedules.reductions import teams
from opkiln.schedules.routines.lanes import along_outer_axis
from opkiln.schedules.stage import Kernel
from opkiln.schedules.vectors import CPU_WIDTHS, STREAM, Strides, describe_sharing


def schedule(block: Description) -> None:
    stage, lowered = block.stage, block.lowering.lowered
    if not lowered.shared or any(write.scatter for write in lowered.writes):
        return
    for number, lanes in enumerate(along_outer_axis(lowered)):
        suffix = "column_masked" if number else "column"
        routine, record = stage.routine(suffix, stage.fast, lanes), Strides(block, lanes).record()
        false, held = ["shares"] * (not lanes.steady), routine.body.held
        shares = truth(lanes.steady)
        if lanes.steady:
            describe_sharing(block, lanes)
        if stage.split and not number:
            purpose = "Few long columns, each cut into parts."
            kernel = Kernel(stage.name("split_column"), "split", purpose, routine, _knobs(0))
            block.offer(kernel, "split_column", record, *stage.split, false=[*false, "holds"], shares=shares)
        purpose = "A team for each few columns, with vectors across them."
        kernel = Kernel(stage.name(suffix), "column", purpose, routine, _knobs(held))
        false += ["holds"] * (not held)
        block.offer(kernel, "column", record, false=false, shares=shares, masked=truth(number), values=integer(held))


def _knobs(values: int) -> Knobs:
    held = teams.held_knobs(values > 0, values)
    sizes = {"GROUP": teams.GROUP_SIZES[:4], "TEAM": teams.SIZES[:6]}
    return {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1), **held["cpu"], **STREAM},
        "gpu": {"VEC": (1, 2, 4), "STEP": (0, 1), **sizes, **held["gpu"]},
    }
