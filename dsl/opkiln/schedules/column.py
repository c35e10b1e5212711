"""The column schedule: lanes run along the innermost outer axis, while a team shares the long, strided loops."""

from __future__ import annotations

from opkiln.ir import build
from opkiln.kernel.lanes import along_outer_axis
from opkiln.schedules import caches, teams
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, Strides


def schedule(stage: Stage, split: teams.Split | None) -> None:
    lowered = stage.fast.lowered
    if not lowered.shared or any(write.scatter for write in lowered.writes):
        return
    for number, lanes in enumerate(along_outer_axis(lowered)):
        suffix = "column_masked" if number else "column"
        routine = stage.routine(suffix, stage.fast, lanes)
        if split is not None and not number:
            _attempt(stage, "split_column", routine, split)
        _attempt(stage, suffix, routine, None)


def _attempt(stage: Stage, suffix: str, routine: Routine, split: teams.Split | None) -> None:
    host, strides = stage.host, Strides(stage, routine.lanes)
    holds = bool(routine.body.held) and not split
    held = teams.held_knobs(routine) if holds else {"gpu": {}, "cpu": {}}
    knobs = {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1), **held["cpu"], **caches.STREAM},
        "gpu": {
            "VEC": (1, 2, 4),
            "STEP": (0, 1),
            "GROUP": teams.GROUP_SIZES[:4],
            "TEAM": teams.SIZES[:6],
            **held["gpu"],
        },
    }
    purpose = (
        "Few long columns, each cut into parts." if split else "A team for each few columns, with vectors across them."
    )
    kernel = Kernel(stage.name(suffix), "split" if split else "column", purpose, routine, knobs)
    host.let("length", teams.longest(stage))
    accesses = [*strides.reads, *strides.writes]
    wide = build.all_of(
        [host("axes[0] % 4 == 0"), strides.every(accesses, "step == 1"), strides.aligned(accesses, "4")]
    )
    stage.knob(kernel.name, "VEC", "(4 if wide else 1) if gpu else 16 if axes[0] > 8 else 4", wide=wide)
    stage.knob(kernel.name, "GROUP", "power_of_two(min(128 if length <= 64 else 256, largest_group)) if gpu else 1")
    legal = [
        *stage.assumptions(),
        strides.steady(),
        strides.step_knob(kernel.name),
        host.guard("not gpu or axes[0] % vec == 0", "the innermost axis is no multiple of the pinned VEC"),
        host.guard("group <= largest_group", "the device's work-groups are too small"),
    ]
    # Neighbours in a group take neighbouring columns, at least 32 elements of them; the rest make up the teams.
    legal.append(
        teams.size_knob(stage, kernel, "16" if holds else "32", f"max(group * vec // {128 if split else 32}, 1)")
    )
    options = {"VEC": "vec", "STEP": "step", "TEAM": "team"}
    if holds:
        legal.append(teams.held_knob(stage, kernel, "ceildiv(length, team)", "slots if vectors * vec <= 64 else 0"))
        options["HELD"] = "held"
    profitable = []
    if split:
        legal.append(split.possible())
        profitable.append(split.worthwhile("columns"))
    with stage.attempt(kernel, legal, profitable):
        if split:
            host.let("parts", "min(most_parts, 32 * team if gpu else 64)")
            host.let("run", "vec if gpu else 64 * vec")
        else:
            host.let(
                "run",
                "vec if gpu else vec * max(min(1024 // max(length, 1), size(extent) // (4 * vec * compute_units)), 1)",
            )
        elements = "size(extent) * length" if stage.sweep else "size(extent)"
        whole_lines = build.all_of(
            [host("vec == 16 and widest >= 4", widest=strides.widest_item()), strides.aligned(strides.writes, "vec")]
        )
        options |= caches.options(stage, kernel.name, caches.NEAR, elements, whole_lines)
        teams.launch(stage, kernel, options, bool(split))
