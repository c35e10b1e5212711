"""What the row, column and split schedules share: a team of work-items runs each long loop together.

On a CPU a team is one work-item. A split kernel also cuts each loop into parts, one work-group each. It is
launched once for every pass and once more for the results, and leaves partial results in the workspace.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce

from opkiln.host.builder import Builder
from opkiln.host.intrinsics import Wanted, intrinsic, item_size, strides
from opkiln.host.statements import For, Guard, If
from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Expr, integer
from opkiln.ir.types import TRUTH
from opkiln.kernel.accumulators import partials
from opkiln.lowering.static import to_host
from opkiln.schedules import caches, contraction
from opkiln.schedules.stage import Kernel, Routine, Stage

GROUP_SIZES = (64, 128, 256, 512, 1024)
SIZES = (1, 2, 4, 8, 16, 32, *GROUP_SIZES)
_NO_NEED = "its loops are short, or enough to fill the device"
# How many vectors a GPU work-item may hold. Finer steps waste fewer of them, but each costs a build.
_GPU_HELD = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# A partial result of any type takes this many bytes.
_SLOT = 8


def lengths(stage: Stage) -> list[Expr]:
    return [to_host(index.extent) for index in stage.fast.lowered.shared]


def longest(stage: Stage) -> Expr:
    return reduce(lambda a, b: build.apply("max", a, b), lengths(stage))


def may_split(stage: Stage) -> bool:
    """The workspace is sized before any `repeat` runs."""
    scatters = any(write.scatter for write in stage.fast.lowered.writes)
    return bool(stage.fast.passes) and not stage.in_repeat and not scatters


class Split:
    """Whether and how a stage's loops are cut into parts. That depends on shapes alone, as the workspace does."""

    def __init__(self, stage: Stage) -> None:
        host, self._stage = stage.host, stage
        names = {
            "length": longest(stage),
            "points": build.apply("size", build.join(*(each.extent for each in stage.outer))),
        }
        slots = sum(partials(node) for each in stage.fast.passes for node in each.reductions)
        names["part_bytes"] = host("points * bytes", bytes=integer(slots * _SLOT), **names)
        names["tiled"] = contraction.expected(stage, names["points"], names["length"])
        # A team has a row to itself, but 32 columns or more; so columns run out sooner.
        rows = host("length >= 32768 and points < 2 * compute_units and not tiled", **names)
        # A CPU would walk down one cache line of each row, where parts let it take a band of rows from left to right.
        # Only here do the parts grow with the points, so they are held to the size of what the block reads.
        names["bands"] = host("min(length // 32, 64, read // max(part_bytes, 1))", read=_bytes_read(stage), **names)
        on_cpu = "False" if stage.sweep else "points >= 1024 and bands >= 3"
        on_gpu = "points * length >= 262144 and points < 256 * compute_units"
        columns = f"length >= 1024 and strided and not tiled and ({on_gpu} if gpu else {on_cpu})"
        self._few = {
            "rows": host.define("few_rows", rows),
            "columns": host.define(
                "few_columns", host(f"rows or ({columns})", rows=rows, strided=_strided(stage), **names)
            ),
        }
        wanted = build.any_of(Wanted(TRUTH, stage.name(f"split_{kind[:-1]}"), few) for kind, few in self._few.items())
        host.bind(enough=host("ceildiv(compute_units * (512 if gpu else 4), max(points, 1))", **names))
        by_work = "min(length // (256 if gpu else 8192), enough, 1024)"
        most = f"max(bands if not gpu and points >= 1024 else {by_work}, 3) if wanted else 0"
        self._most_parts = host.define("most_parts", host(most, wanted=wanted, **names))
        self.workspace_bytes = host("most * part_bytes", most=self._most_parts, **names)

    def possible(self) -> Guard:
        """Names `most_parts` too."""
        self._stage.host.bind(most_parts=self._most_parts)
        return self._stage.host.guard("most_parts > 0", _NO_NEED)

    def worthwhile(self, kind: str) -> Guard:
        return self._stage.host.guard(self._few[kind], _NO_NEED)


def _bytes_read(stage: Stage) -> Expr:
    tensors = dict.fromkeys(access.tensor for access in stage.fast.reads)
    sizes = [build.mul(build.apply("size", each.shape), item_size(each.type)) for each in tensors]
    return reduce(build.add, sizes or [build.ZERO])


def _strided(stage: Stage) -> Expr:
    """Whether a long loop would jump through a tensor that lies in row-major order."""
    reads, shared = stage.fast.reads, stage.fast.lowered.shared
    dense = {strides(access.tensor): intrinsic("row_major", access.tensor.shape) for access in reads}
    steps = [
        build.substitute(to_host(factor), dense)
        for access in reads
        for term, factor in zip(access.terms, access.factors, strict=True)
        if term in shared
    ]
    return build.any_of(stage.host("abs(step) > 1", step=step) for step in steps)


def size_knob(stage: Stage, kernel: Kernel, share: str, most: str) -> Guard:
    """Names `team`: on a GPU, enough work-items that none takes more than `share` elements, but at `most` so many."""
    size = f"min(power_of_two(2 * ceildiv(length, {share}) - 1), {most}, group)"
    stage.knob(kernel.name, "TEAM", f"{size} if gpu else 1")
    return stage.host.guard("team <= group", "the pinned TEAM is larger than the work-group")


def launch(stage: Stage, kernel: Kernel, options: Mapping[str, str], split: bool) -> None:
    """Launches over tiles of `run` points, with teams of `team` in groups of `group`, and `parts` if split."""
    host = stage.host
    host.let("groups", "ceildiv(tile_count(axes, run, 1), group // team)")
    if not split:
        stage.launch(kernel, "groups", "group", options, "tiles(axes, run, 1, (1, 0, 0))")
        return
    phase, passes = host.symbol("phase"), kernel.routine.body.passes
    skipped = [
        host(f"phase == {number} and not need", phase=phase, need=to_host(each.need))
        for number, each in enumerate(stage.fast.passes)
    ]
    runs = build.apply("not", build.any_of(skipped))
    with host.scope(partial(For, phase, integer(passes + 1))), _only_if(host, runs):
        host.bind(phase=phase, partials_at=stage.partials_at)
        # Without a sweep, the last launch only has to combine the parts and write.
        spread = "parts" if stage.sweep else f"(parts if phase < {passes} else 1)"
        nest = f"tiles(axes, run, 1, (parts, phase, partials_at // {_SLOT}))"
        stage.launch(kernel, f"groups * {spread}", "group", {**options, "SPLIT": "1"}, nest)


def _only_if(host: Builder, condition: Expr) -> AbstractContextManager[None]:
    return nullcontext() if condition is TRUE else host.scope(partial(If, condition))


def held_knobs(routine: Routine) -> dict[str, dict[str, tuple[int, ...]]]:
    """The values of HELD in each form."""
    return {"gpu": {"HELD": (0, *_GPU_HELD)}, "cpu": {"HELD": (0, caches.held_vectors(routine))}}


def held_knob(stage: Stage, kernel: Kernel, vectors: str, on_gpu: str) -> Guard:
    """Names `vectors` and `held`. The formula for a GPU has `slots`: the least value that is enough, or 0."""
    host, most = stage.host, caches.held_vectors(kernel.routine)
    host.let("vectors", vectors)
    host.let("power", "power_of_two(2 * vectors - 1)")
    host.let("slots", f"0 if vectors > {_GPU_HELD[-1]} else power // 4 * 3 if vectors <= power // 4 * 3 else power")
    stage.knob(kernel.name, "HELD", f"({on_gpu}) if gpu else {most} if vectors <= {most} else 0")
    return host.guard("held == 0 or vectors <= held", "its loops are too long to hold")
