"""The map and stencil schedules: vectors along the output's innermost axis, with no loop that a team shares.

A stencil is a map with small loops inside. Either tests bounds only outside the block's interior.
"""

from __future__ import annotations

from opkiln.ir.expressions import Fold, Reduce, walk
from opkiln.kernel.lanes import along_outer_axis
from opkiln.schedules import transpose
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, GPU_WIDTHS, Strides

# About how many elements a CPU work-item takes at most: enough to hide the cost of starting it.
CPU_TILE = 16384


def schedule(stage: Stage) -> None:
    lowered = stage.fast.lowered
    if lowered.shared or any(write.scatter for write in lowered.writes):
        return
    has_loops = any(isinstance(node, Reduce | Fold) and node.loads for node in walk(*lowered.roots))
    name = "stencil" if has_loops else "map"
    ways = along_outer_axis(lowered)
    transposes = (
        not has_loops and len(lowered.writes) == 1 and bool(stage.fast.reads) and bool(ways) and not ways[-1].steady
    )
    suffixes = [name, f"{name}_masked"]
    routines = [
        stage.routine(suffix, stage.fast, lanes, transposes) for suffix, lanes in zip(suffixes, ways, strict=False)
    ]
    if transposes:
        transpose.attempt(stage, routines[-1])
    for suffix, routine in zip(suffixes, routines, strict=False):
        _attempt(stage, name, suffix, routine)


def _attempt(stage: Stage, schedule: str, suffix: str, routine: Routine) -> None:
    host, strides = stage.host, Strides(stage, routine.lanes)
    largest_step = 2 if schedule == "stencil" and not routine.lanes.steady else 1
    knobs = {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1, 2)[: largest_step + 1]},
        "gpu": {"VEC": GPU_WIDTHS, "STEP": (0, 1)},
    }
    purpose = "Vectors along the innermost axis" + (
        ", whose lanes share their subscripts." if routine.lanes.steady else "."
    )
    kernel = Kernel(stage.name(suffix), schedule, purpose, routine, knobs)
    host.let("widest", "16 // max(item, 1)", item=strides.widest_item())
    host.bind(contiguous=strides.every(strides.reads, "abs(step) <= 1"))
    stage.knob(
        kernel.name, "VEC", "(widest if contiguous and axes[0] >= widest else 1) if gpu else 16 if axes[0] > 8 else 4"
    )
    legal = [*stage.assumptions(), *strides.steady(), strides.step_knob(kernel.name, largest_step)]
    with stage.attempt(kernel, legal, []):
        host.let("group", "power_of_two(min(256, largest_group)) if gpu else 1")
        host.let("tile", f"max(min(size(extent) // (4 * compute_units), {CPU_TILE}), 1024)")
        host.let("run", "vec if gpu else ceildiv(min(axes[0], tile), vec) * vec")
        host.let("rows", "1 if gpu else max(tile // run, 1)")
        groups = "ceildiv(tile_count(axes, run, rows), group)"
        stage.launch(kernel, groups, "group", {"VEC": "vec", "STEP": "step"}, "tiles(axes, run, rows, (1, 1, 0, 0))")
