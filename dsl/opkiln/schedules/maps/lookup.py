"""The lookup schedule: a costly function of one 8-bit element, through a table of its 256 results."""

from __future__ import annotations

from dataclasses import replace

from opkiln.host.intrinsics import item_size
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, TRUE
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description
from opkiln.schedules.lowering.faults import NO_FAULT
from opkiln.schedules.lowering.nodes import Given
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.lanes import NO_LANES, Lanes
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import RAGGED, TILE_GROUP, Strides

_KNOBS: Knobs = {"cpu": {"STEP": (0, 1)}, "gpu": {"VEC": (4, 8, 16), "STEP": (0, 1), **TILE_GROUP, **RAGGED}}


def offer(block: Description, lanes: Lanes) -> None:
    """For a map without loops. The `lanes` run along its innermost axis."""
    if routine := _entry_routine(block.stage):
        purpose = "Looks each element up in a table of all results."
        kernel = Kernel(block.stage.name("lookup"), "lookup", purpose, routine, _KNOBS)
        block.offer(kernel, "lookup", Strides(block, lanes).record(), item_size(block.lowering.reads[0].type))


def _entry_routine(stage: Stage) -> Routine | None:
    """Computes the result for a given element, if the result depends on that alone."""
    fast, lowered = stage.fast, stage.fast.lowered
    if len(fast.reads) != 1 or len(lowered.writes) != 1 or lowered.fault is not NO_FAULT or fast.is_costly is FALSE:
        return None
    (read,), (write,) = fast.reads, lowered.writes
    element = Given(read.type, "element_")
    value = build.substitute(write.value, {read: element})
    is_plain = not read.terms and read.mask is TRUE and not write.place.terms and not lowered.limits
    if not is_plain or value.free != {element} or not any(scalar.bits == 8 for scalar in read.type.scalars):
        return None
    entry = replace(lowered, writes=(replace(write, value=value),))
    body = Body(entry, NO_LANES, returns=True)
    return Routine(stage.name("lookup_at"), fast, NO_LANES, body, returns=True, looked_up=read)
