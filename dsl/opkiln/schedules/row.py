"""The row schedule: lanes and team run along the long loops, which the reads are contiguous in."""

from __future__ import annotations

from opkiln.ir import build
from opkiln.ir.expressions import Expr
from opkiln.kernel.lanes import along_shared_loops
from opkiln.schedules import caches, teams
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, GPU_WIDTHS, Strides

# As many as leave a work-item of the largest group, which has 64 registers, enough to work with.
_MOST_SCALARS = 50


def schedule(stage: Stage, split: teams.Split | None) -> None:
    lowered = stage.fast.lowered
    lanes = along_shared_loops(lowered) if lowered.shared else None
    if lanes is None or any(write.scatter for write in lowered.writes):
        return
    routine = stage.routine("row", stage.fast, lanes)
    if split is not None:
        _attempt(stage, routine, split)
    _attempt(stage, routine, None)


def _attempt(stage: Stage, routine: Routine, split: teams.Split | None) -> None:
    host, strides = stage.host, Strides(stage, routine.lanes)
    holds = bool(routine.body.held) and not split
    most_held = caches.held_vectors(routine)
    held = (
        teams.held_values(routine, (*teams.GPU_HELD, _MOST_SCALARS), (most_held,)) if holds else {"gpu": {}, "cpu": {}}
    )
    knobs = {
        "cpu": {"VEC": CPU_WIDTHS, "STEP": (0, 1), **held["cpu"], **caches.STREAM},
        "gpu": {"VEC": GPU_WIDTHS, "STEP": (0, 1), "GROUP": teams.GROUP_SIZES, "TEAM": teams.SIZES, **held["gpu"]},
    }
    if split:
        kernel = Kernel(stage.name("split_row"), "split", "Few long rows, each cut into parts.", routine, knobs)
    else:
        kernel = Kernel(stage.name("row"), "row", "A team for each row, with vectors along it.", routine, knobs)
    host.let("length", teams.longest(stage))
    host.let("widest", "min(16 // max(item, 1), 8)", item=strides.widest_item())
    accesses = [*strides.reads, *strides.writes]

    def divides(width: str) -> Expr:
        return build.all_of(host(f"n % {width} == 0", n=length) for length in teams.lengths(stage))

    wide = build.all_of([divides("widest"), strides.every(accesses, "step == 1"), strides.aligned(accesses, "widest")])
    stage.knob(kernel.name, "VEC", "(widest if wide else 1) if gpu else 16 if length > 8 else 8", wide=wide)
    legal = [*stage.assumptions(), strides.step_knob(kernel.name)]
    legal.append(host.guard("not gpu or whole", "a row is no multiple of the pinned VEC", whole=divides("vec")))
    most = "min(256 if length <= 8192 or splits else 1024, largest_group)"
    stage.knob(kernel.name, "GROUP", f"power_of_two({most}) if gpu else 1", splits=host(str(bool(split))))
    legal.append(host.guard("group <= largest_group", "the device's work-groups are too small"))
    # How many elements of its row a work-item should take at most: more if it need not hold them.
    share = (
        "2 if length <= 16 else 16 if vec == 1 else 32 if length <= 1024 else 4 * vec"
        if holds
        else "4 if length <= 16 else 16 * vec"
    )
    legal.append(teams.size_knob(stage, kernel, share, "group"))
    options = {"VEC": "vec", "STEP": "step", "TEAM": "team"}
    if holds:
        host.let("vectors", "ceildiv(length, team * vec)")
        teams.name_slots(stage)
        # A row that the cache can keep is read again rather than held one element at a time. A longer one is not.
        host.bind(outgrows_cache=host("vec == 1 and group == 1024 and widest <= 4 and vectors > 32"))
        on_gpu = (
            f"({_MOST_SCALARS} if outgrows_cache and vectors <= {_MOST_SCALARS} else "
            "slots if vectors * vec <= (16 if vec == 1 else 32 if group > 256 else 64) else 0)"
        )
        stage.knob(kernel.name, "HELD", f"{on_gpu} if gpu else {most_held} if vectors <= {most_held} else 0")
        legal.append(host.guard("held == 0 or vectors <= held", "a row is too long to hold"))
        options["HELD"] = "held"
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
        elements = "size(extent) * length" if stage.sweep else "0"
        # A kernel that goes over its row again fetches the next one meanwhile.
        ahead = 0 if stage.sweep and not split else caches.FAR
        options |= caches.options(stage, kernel.name, ahead, elements, host("length >= 512"))
        teams.launch(stage, kernel, options, bool(split))
