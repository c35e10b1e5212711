"""The map, stencil and transpose schedules: vectors along one outer axis, with no loop that a team shares.

A stencil is a map with small loops inside. Either tests bounds only outside the block's interior.

The lanes run along the output's innermost axis. But where a GPU cannot move them as aligned words, they run *across*
it, along an outer axis: neighbouring work-items then touch neighbouring elements, and if the subscripts do not change
along that axis, the lanes still share the work on them. So do the vectors of a work-item that is coarsened.
"""

from __future__ import annotations

from opkiln.ir.expressions import Fold, Reduce, string, walk
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description, truth
from opkiln.schedules.lowering.nodes import Rarely
from opkiln.schedules.lowering.static import is_slow
from opkiln.schedules.maps import lookup
from opkiln.schedules.routines.lanes import along_outer_axis
from opkiln.schedules.stage import Kernel, Routine
from opkiln.schedules.vectors import CPU_WIDTHS, GPU_WIDTHS, RAGGED, STREAM, TILE_GROUP, Strides, describe_sharing

_TRANSPOSE_KNOBS: Knobs = {
    "cpu": {"VEC": (4, 8, 16), "STEP": (0, 1), "INTERLEAVED": (0, 2, 3, 4), **STREAM},
    "gpu": {"VEC": (1, 4, 8, 16), "STEP": (0, 1), "TILE": (32, 64, 128), **TILE_GROUP, **RAGGED},
}


def schedule(block: Description) -> None:
    stage, lowered = block.stage, block.lowering.lowered
    if lowered.shared or any(write.scatter for write in lowered.writes):
        return
    nodes = list(walk(*lowered.roots))
    has_loops = any(isinstance(node, Reduce | Fold) and node.loads for node in nodes)
    name = "stencil" if has_loops else "map"
    ways = along_outer_axis(lowered)
    writes_one = len(lowered.writes) == 1 and not stage.block.stores[0].indirect
    transposes = not has_loops and writes_one and bool(stage.fast.reads) and bool(ways) and not ways[-1].steady
    steady = ways[0] if ways and ways[0].steady else None
    block.facts["costly"] = stage.fast.is_costly
    if steady:
        describe_sharing(block, steady)
        shared = [node for node in nodes if not steady.vary(node)]
        block.facts["shares_much"] = truth(any(is_slow(node) and node.type.ever("float") for node in shared))
        block.facts["retries"] = truth(has_loops and any(isinstance(node, Rarely) for node in nodes))
    routines = {
        suffix: stage.routine(suffix, stage.fast, lanes, transposes and not steady, steady)
        for suffix, lanes in zip([name, f"{name}_masked"], ways, strict=False)
        if Strides(block, lanes).may_be_steady()
    }
    if transposes and (strides := Strides(block, ways[-1])).may_turn():
        routine = stage.routine("transpose", stage.fast, ways[-1], True) if steady else routines[name]
        purpose = "Reads along one axis and writes along another, a square tile at a time."
        kernel = Kernel(stage.name("transpose"), "transpose", purpose, routine, _TRANSPOSE_KNOBS)
        block.offer(kernel, "transpose", strides.record())
    if transposes:
        lookup.offer(block, ways[-1])
    for suffix, routine in routines.items():
        _offer(block, name, suffix, routine, routine.returns or bool(steady and routine.body.steady))


def _offer(block: Description, schedule: str, suffix: str, routine: Routine, coarsens: bool) -> None:
    shares, is_stencil = bool(routine.lanes.steady), schedule == "stencil"
    knobs: dict[str, dict[str, tuple[int, ...]]] = {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1, 2) if is_stencil and not shares else (0, 1), **STREAM},
        "gpu": {"VEC": GPU_WIDTHS, "STEP": (0, 1), "ACROSS": (0, 1), **RAGGED},
    }
    if coarsens:
        knobs["gpu"]["COARSENING"] = (1, 2, 4)
    purpose = f"Vectors along one axis{', whose lanes share their subscripts' * shares}."
    block.offer(
        Kernel(block.stage.name(suffix), schedule, purpose, routine, knobs),
        "vectors",
        Strides(block, routine.lanes).record(),
        string(suffix),
        false=["shares"] * (not shares),
        shares=truth(shares),
        is_stencil=truth(is_stencil),
        coarsens=truth(coarsens),
    )
