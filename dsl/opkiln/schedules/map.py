"""The map and stencil schedules: vectors along one outer axis, with no loop that a team shares.

A stencil is a map with small loops inside. Either tests bounds only outside the block's interior.

The lanes run along the output's innermost axis. But where a GPU cannot move them as aligned words, they run *across*
it, along an outer axis: neighbouring work-items then touch neighbouring elements, and if the subscripts do not change
along that axis, the lanes still share the work on them. So do several vectors in `layers`.
"""

from __future__ import annotations

from opkiln.ir import build
from opkiln.ir.build import ONE
from opkiln.ir.expressions import Fold, Reduce, walk
from opkiln.kernel.lanes import Lanes, along_outer_axis
from opkiln.lowering.static import is_slow
from opkiln.schedules import caches, layers, lookup, transpose
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, GPU_WIDTHS, RAGGED, Strides, ragged_knob

# About how many elements a CPU work-item takes at most: enough to hide the cost of starting it.
_CPU_TILE = 16384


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
    steady = ways[0] if ways and ways[0].steady else None
    suffixes = [name, f"{name}_masked"]
    routines = {
        suffix: stage.routine(suffix, stage.fast, lanes, transposes and not steady, steady)
        for suffix, lanes in zip(suffixes, ways, strict=False)
        if Strides(stage, lanes).may_be_steady()
    }
    if transposes and Strides(stage, ways[-1]).may_turn():
        transpose.attempt(stage, stage.routine("transpose", stage.fast, ways[-1], True) if steady else routines[name])
    if transposes and stage.abilities.has("lookup"):
        lookup.attempt(stage, ways[-1])
    for suffix, routine in routines.items():
        _attempt(stage, name, suffix, routine, steady)


def _attempt(stage: Stage, schedule: str, suffix: str, routine: Routine, steady: Lanes | None) -> None:
    host, strides = stage.host, Strides(stage, routine.lanes)
    largest_step = 2 if schedule == "stencil" and not routine.lanes.steady else 1
    is_layered = routine.returns or bool(steady and routine.body.steady)
    knobs = {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1, 2)[: largest_step + 1], **caches.STREAM},
        "gpu": {"VEC": GPU_WIDTHS, "STEP": (0, 1), "ACROSS": (0, 1), **RAGGED},
    }
    if is_layered:
        knobs["gpu"] |= layers.LAYERS
    sharing = ", whose lanes share their subscripts" * bool(routine.lanes.steady)
    kernel = Kernel(stage.name(suffix), schedule, f"Vectors along one axis{sharing}.", routine, knobs)
    usual_axes = host("axes")
    _choose_lanes(stage, kernel, strides, _shares_much(stage, steady))
    legal = [*stage.assumptions(), strides.steady(), strides.step_knob(kernel.name, largest_step)]
    with stage.attempt(kernel, legal, []):
        host.let("group", "power_of_two(min(256, largest_group)) if gpu else 1")
        host.let("tile", f"max(min(size(extent) // (4 * compute_units), {_CPU_TILE}), 1024)")
        host.let("run", "vec if gpu else ceildiv(min(axes[0], tile), vec) * vec")
        options = {"VEC": "vec", "STEP": "step", "ACROSS": "across", **ragged_knob(stage, kernel.name, "axes[0]")}
        whole_lines = build.apply("or", host("axes[0] >= 1024"), strides.aligned(strides.writes, "vec"))
        options |= caches.options(stage, kernel.name, caches.FAR, "size(extent)", whole_lines)
        host.bind(layers=ONE, tiled=host("axes"))
        if is_layered:
            on_gpu = _gpu_layers(stage, schedule, steady)
            options |= layers.choose(stage, kernel.name, on_gpu, Strides(stage, steady) if steady else None)
        host.let("rows", "1 if gpu else max(tile // (run * layers), 1)")
        groups = "ceildiv(tile_count(tiled, run, rows), group)"
        stage.launch(kernel, groups, "group", options, "tiles(tiled, run, rows, (layers, 0, 0))")
    host.bind(axes=usual_axes)


def _shares_much(stage: Stage, steady: Lanes | None) -> bool:
    """Whether a division or a function is among the work that steady lanes and layers share."""
    shared = [node for node in walk(*stage.fast.lowered.roots) if steady and not steady.vary(node)]
    return any(is_slow(node) and node.type.ever("float") for node in shared)


def _gpu_layers(stage: Stage, schedule: str, steady: Lanes | None) -> str:
    if not steady:
        # A broadcast read leaves a work-item few bytes to move.
        return "2 if step == 0 else 1"
    if _shares_much(stage, steady):
        return "4"
    # A stencil's own taps keep enough bytes in flight, unless each is a single one.
    return "4 if widest == 16 else 1" if schedule == "stencil" else "2"


def _choose_lanes(stage: Stage, kernel: Kernel, strides: Strides, shares_much: bool) -> None:
    """Names `vec` and `across`, and puts the lanes' axis first in `axes`."""
    host, steady = stage.host, strides.steady_forms()
    host.let("widest", "16 // max(item, 1)", item=strides.widest_item())
    accesses = [*strides.reads, *strides.writes]
    in_words = build.all_of(
        [
            host("axes[0] >= widest"),
            strides.steady().condition,
            strides.every(accesses, "step == 0 or step == 1"),
            strides.aligned(accesses, "widest", "step == 0"),
        ]
    )
    host.let("in_words", in_words)
    host.let("lane_axis", "steady_axis(axes, extent, steady)", steady=steady)
    stage.knob(kernel.name, "ACROSS", "1 if gpu and lane_axis > 0 and not in_words else 0")
    if kernel.schedule == "stencil":
        # Its taps are all in flight at once, and wider ones would run out of registers.
        along = "min(widest, 8)"
    elif kernel.routine.lanes.steady:
        # Without layers to share its work on subscripts, a vector had better be wide.
        along = "min(2 * widest, 16) if lane_axis == 0 and axes[0] % (2 * widest) == 0 else widest"
    else:
        # A costly function on short elements leaves little time for anything else, such as finding them.
        along = "16 if widest == 8 and costly and axes[0] % 16 == 0 else widest"
        host.bind(costly=stage.fast.is_costly)
    across = "16 if axes[lane_axis] >= 64 else " * shares_much + "8 if axes[lane_axis] >= 8 else 4"
    on_gpu = f"({across}) if across == 1 else ({along}) if in_words else 4 if axes[0] > 2 else 1"
    stage.knob(kernel.name, "VEC", f"({on_gpu}) if gpu else 16 if axes[0] > 8 else 4")
    host.let("axes", "lead_with(axes, lane_axis) if across == 1 else axes")
