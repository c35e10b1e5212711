"""The lookup schedule: a costly function of one 8-bit element, through a table of its 256 results."""

from __future__ import annotations

from dataclasses import replace

from opkiln.host.intrinsics import item_size
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, TRUE
from opkiln.kernel.body import build_body
from opkiln.kernel.lanes import NO_LANES, Lanes
from opkiln.lowering.faults import NO_FAULT
from opkiln.lowering.nodes import Given
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import RAGGED, Strides, ragged_knob

_KNOBS: Knobs = {"cpu": {"STEP": (0, 1)}, "gpu": {"VEC": (4, 8, 16), "STEP": (0, 1), **RAGGED}}
_ENTRIES = 256
# A CPU's work-item fills a table of its own, so it takes many elements.
_CPU_TILE = 1 << 17


def attempt(stage: Stage, lanes: Lanes) -> None:
    """For a map without loops. The `lanes` run along its innermost axis."""
    host, strides, routine = stage.host, Strides(stage, lanes), _entry_routine(stage)
    if routine is None:
        return
    (read,) = stage.fast.reads
    kernel = Kernel(stage.name("lookup"), "lookup", "Looks each element up in a table of all results.", routine, _KNOBS)
    stage.knob(kernel.name, "VEC", "max(16 // item, 4)", item=strides.widest_item())
    host.let("vec", "vec if gpu else 1")
    legal = [
        host.guard("item == 1", "its input has more than 8 bits", item=item_size(read.type)),
        host.guard(f"not gpu or largest_group >= {_ENTRIES}", "the device's work-groups are too small"),
        *stage.assumptions(),
        strides.step_knob(kernel.name),
    ]
    profitable = [
        host.guard(stage.fast.is_costly, "its function is cheap"),
        host.guard(f"axes[0] >= 16 and axes[0] * axes[1] >= {16 * _ENTRIES}", "it has too few elements for a table"),
    ]
    with stage.attempt(kernel, legal, profitable):
        host.let("group", f"{_ENTRIES} if gpu else 1")
        host.let("tile", f"max(min(size(extent) // (4 * compute_units), {_CPU_TILE}), {16 * _ENTRIES})")
        host.let("run", "vec if gpu else min(axes[0], tile)")
        host.let("rows", "1 if gpu else max(tile // run, 1)")
        groups, nest = "ceildiv(tile_count(axes, run, rows), group)", "tiles(axes, run, rows, (1, 0, 0))"
        options = {"VEC": "vec", "STEP": "step", **ragged_knob(stage, kernel.name, "axes[0]")}
        stage.launch(kernel, groups, "group", options, nest)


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
    body = build_body(entry, fast.geometry, NO_LANES, stage.reserved, returns=True)
    return Routine(stage.name("lookup_at"), fast, NO_LANES, body, returns=True, looked_up=read)
