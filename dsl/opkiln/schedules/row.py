"""The row schedule: lanes and team run along the long loops, which the reads are contiguous in."""

from __future__ import annotations

from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, Expr
from opkiln.kernel.lanes import along_shared_loops
from opkiln.schedules import caches, short_rows, teams
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, GPU_WIDTHS, Strides


def schedule(stage: Stage, split: teams.Split | None) -> None:
    lowered = stage.fast.lowered
    lanes = along_shared_loops(lowered) if lowered.shared else None
    if lanes is None or any(write.scatter for write in lowered.writes):
        return
    routine = stage.routine("row", stage.fast, lanes)
    stage.host.let("length", teams.longest(stage))
    if stage.abilities.has("short_rows"):
        short_rows.attempt(stage, routine)
    if split is not None:
        _attempt(stage, routine, split)
    _attempt(stage, routine, None)


def _attempt(stage: Stage, routine: Routine, split: teams.Split | None) -> None:
    host, strides = stage.host, Strides(stage, routine.lanes)
    holds = bool(routine.body.held) and not split
    held = teams.held_knobs(routine) if holds else {"gpu": {}, "cpu": {}}
    knobs = {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1), **held["cpu"], **caches.STREAM},
        "gpu": {"VEC": GPU_WIDTHS, "STEP": (0, 1), "GROUP": teams.GROUP_SIZES, "TEAM": teams.SIZES, **held["gpu"]},
    }
    if split:
        kernel = Kernel(stage.name("split_row"), "split", "Few long rows, each cut into parts.", routine, knobs)
    else:
        kernel = Kernel(stage.name("row"), "row", "A team for each row, with vectors along it.", routine, knobs)
    _choose_width(stage, kernel, strides, holds)
    legal = [*stage.assumptions(), *_choose_teams(stage, kernel, holds), *_choose_ends(stage, kernel, strides)]
    along = strides.every(strides.reads, "abs(step) <= 1")
    profitable = [host.guard("along or axes[0] < (4 if gpu else 2)", "it reduces along a strided axis", along=along)]
    profitable.append(host.guard("gpu or length >= 12 or axes[0] < 16", "its rows are shorter than a vector"))
    if split:
        legal.append(split.possible())
        profitable.append(split.worthwhile("rows"))
    with stage.attempt(kernel, legal, profitable):
        if split:
            host.let("parts", "min(most_parts, max(length // 4096, 3))")
            host.let("run", "1")
        else:
            host.let("run", "1 if gpu else max(min(16384 // max(length, 1), size(extent) // (4 * compute_units)), 1)")
        options = {"VEC": "vec", "STEP": "step", "TEAM": "team", "HELD": "held", "RAGGED": "ragged"}
        elements = "size(extent) * length" if stage.sweep else "0"
        # A kernel that goes over its row again fetches the next one meanwhile.
        ahead = 0 if stage.sweep and not split else caches.FAR
        options |= caches.options(stage, kernel.name, ahead, elements, host("length >= 512"))
        teams.launch(stage, kernel, options, bool(split))


def _choose_width(stage: Stage, kernel: Kernel, strides: Strides, holds: bool) -> None:
    """Names `vec`, and `whole`: whether every row is a number of aligned vectors."""
    host, accesses = stage.host, [*strides.reads, *strides.writes]
    host.let("item", strides.widest_item())
    host.let("widest", "min(16 // max(item, 1), 8)" if holds else "16 // max(item, 1)")
    # Ragged ends pay where a row is too long for the caches to hide single reads, or its elements are short.
    shortest = "(8192 if item >= 4 else 2048)" if holds else "(length if item >= 4 else 1024)"
    on_gpu = (
        "1 if not unit else widest if fills else widest // 2 if fills_half and widest > 8 else "
        f"widest if alike and length > {shortest} else 1"
    )
    facts = {
        "unit": strides.every(accesses, "step == 1"),
        "fills": _is_whole(stage, strides, "widest"),
        "fills_half": FALSE if holds else _is_whole(stage, strides, "8"),
        "alike": _are_alike(strides, "widest"),
    }
    stage.knob(kernel.name, "VEC", f"({on_gpu}) if gpu else 16 if length > 8 else 8", **facts)
    host.let("whole", _is_whole(stage, strides, "vec"))


def _choose_teams(stage: Stage, kernel: Kernel, holds: bool) -> list[Guard]:
    """Names `group`, `team` and `held`."""
    host = stage.host
    # How many elements of its row a work-item should take at most: more if it need not hold them.
    holding = "2 if length <= 16 else 32 if vec > 1 and length <= 1024 else 16"
    host.let("share", holding if holds else "4 if length <= 16 else 8 * vec")
    # Teams that meet at barriers are best left alone in their groups.
    most = "256" if kernel.schedule == "split" else "256 if length <= 8192 else 512 if item < 4 else 1024"
    size = f"min(max(power_of_two(2 * ceildiv(length, share) - 1), 128), {most}, largest_group)"
    stage.knob(kernel.name, "GROUP", f"power_of_two({size}) if gpu else 1")
    legal = [
        host.guard("group <= largest_group", "the device's work-groups are too small"),
        teams.size_knob(stage, kernel, "share", "group"),
    ]
    if not holds:
        host.bind(held=build.ZERO)
        return legal
    fits = "whole and vectors * vec <= (16 if vec == 1 else 32 if group > 256 else 64)"
    return [*legal, teams.held_knob(stage, kernel, "ceildiv(length, team * vec)", f"slots if {fits} else 0")]


def _choose_ends(stage: Stage, kernel: Kernel, strides: Strides) -> list[Guard]:
    """Names `step`, and `ragged`: whether a GPU treats the ends of its rows apart, so that the rest is aligned."""
    host = stage.host
    host.let("ragged", f"gpu and {strides.leader is not None} and not whole and held == 0")
    aligned = host("whole or (ragged and alike)", alike=_are_alike(strides, "vec"))
    divides = _divides(stage, "vec")
    return [
        strides.step_knob(kernel.name, aligned=aligned),
        host.guard("not gpu or ragged or divides", "a row is no multiple of the pinned VEC", divides=divides),
    ]


def _divides(stage: Stage, width: str) -> Expr:
    return build.all_of(stage.host(f"n % {width} == 0", n=length) for length in teams.lengths(stage))


def _is_whole(stage: Stage, strides: Strides, width: str) -> Expr:
    return build.all_of([_divides(stage, width), strides.aligned([*strides.reads, *strides.writes], width)])


def _are_alike(strides: Strides, width: str) -> Expr:
    """Whether the rows of all tensors start equally far past an aligned address."""
    leader = strides.leader
    return strides.aligned([*strides.reads, *strides.writes], width, like=leader) if leader else FALSE
