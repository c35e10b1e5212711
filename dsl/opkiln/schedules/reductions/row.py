"""The row schedules: lanes and team run along the long loops, which the reads are contiguous in."""

from __future__ import annotations

from opkiln.ir import build
from opkiln.ir.expressions import Expr, integer
from opkiln.passes.analysis.softmax import is_positive_factor
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description, truth
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.reductions import teams
from opkiln.schedules.routines.lanes import along_outer_axis, along_shared_loops
from opkiln.schedules.routines.online import Online
from opkiln.schedules.routines.strides import is_strided, leading_access
from opkiln.schedules.stage import Kernel
from opkiln.schedules.vectors import CPU_WIDTHS, GPU_WIDTHS, STREAM, Strides

_SHORT_KNOBS: Knobs = {"gpu": {"STEP": (0, 1), "GROUP": (64, 128)}}


def schedule(block: Description) -> None:
    stage, lowered = block.stage, block.lowering.lowered
    lanes = along_shared_loops(lowered) if lowered.shared else None
    if lanes is None or any(write.scatter for write in lowered.writes):
        return
    routine, strides = stage.routine("row", stage.fast, lanes), Strides(block, lanes)
    record, holds = strides.record(), bool(routine.body.held)
    if leader := leading_access(lowered, lanes):
        block.facts["leader"] = block.affine(leader.affine)
    gathered = [each for each in stage.fast.reads if lanes.vary(each) and not is_strided(each, lanes)]
    for columns in along_outer_axis(lowered)[:1]:
        if columns.steady and (dense := [each for each in gathered if is_strided(each, columns)]):
            block.facts["gathered"] = block.affine(dense[0].affine)
    has_one_row = lowered.sweep and len(lowered.writes) == 1 and len(lowered.shared) == 1 and strides.writes
    if has_one_row:
        purpose = "A work-item for each short row. A group writes its rows together."
        kernel = Kernel(stage.name("short_rows"), "short_rows", purpose, routine, _SHORT_KNOBS)
        block.offer(kernel, "short_rows", record)
    online = None if stage.abilities.counts_rounds else routine.body.online
    spared = {"spared": _spared(online)} if online else {}
    if stage.split:
        purpose = "Few long rows, each cut into parts."
        kernel = Kernel(stage.name("split_row"), "split", purpose, routine, _knobs(False, 0, online))
        block.offer(kernel, "split_row", record, *stage.split, false=["holds"], **spared)
    costly = routine.body.held_costly
    purpose = "A team for each row, with vectors along it."
    kernel = Kernel(stage.name("row"), "row", purpose, routine, _knobs(holds, costly, online))
    facts = {"holds": truth(holds), "costly_values": integer(costly), "is_busy": truth(routine.body.is_busy)}
    block.offer(kernel, "row", record, false=["holds"] * (not holds), **facts, **spared)


def _spared(online: Online) -> Expr:
    """The number of the pass, if the weights fall with the score; else 0."""
    return build.select(is_positive_factor(to_host(online.rate)), integer(online.number), build.ZERO)


def _knobs(holds: bool, cpu_values: int, online: Online | None) -> Knobs:
    held = teams.held_knobs(holds, cpu_values)
    held["gpu"] |= {"ONLINE": (0, 1)} if online else {}
    return {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1), **held["cpu"], **STREAM},
        "gpu": {"VEC": GPU_WIDTHS, "STEP": (0, 1), "GROUP": teams.GROUP_SIZES, "TEAM": teams.SIZES, **held["gpu"]},
    }
