"""The transpose schedule: a map that reads along one axis and writes along another, through a square tile."""

from __future__ import annotations

from opkiln.host.intrinsics import item_size
from opkiln.ir import build
from opkiln.ir.expressions import Expr
from opkiln.schedules import caches
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import RAGGED, Strides, ragged_knob

_KNOBS = {
    "cpu": {"VEC": (4, 8, 16), "STEP": (0, 1), "WOVEN": (0, 2, 3, 4), **caches.STREAM},
    "gpu": {"VEC": (1, 4, 8, 16), "STEP": (0, 1), "TILE": (32, 64, 128), **RAGGED},
}


def attempt(stage: Stage, routine: Routine) -> None:
    host, strides = stage.host, Strides(stage, routine.lanes)
    purpose = "Reads along one axis and writes along another, a square tile at a time."
    kernel = Kernel(stage.name("transpose"), "transpose", purpose, routine, _KNOBS)
    written = host("axes")
    reads = build.join(*dict.fromkeys(stage.form(stage.fast, access.form) for access in strides.reads))
    host.let("read_axis", "unit_axis(axes, extent, reads)", reads=reads)
    host.bind(write_step=strides.step(strides.writes[0]), write_axes=written)
    # From here on, axis 0 is the one that is read along, and axis 1 the one that is written along.
    host.let("axes", "lead_with(axes, read_axis)")
    host.let("unit_steps", "ones and write_step == 1", ones=strides.every(strides.reads, "step == 1"))
    host.let("item", strides.widest_item())
    host.let("widest", "4 if item >= 4 else 8")

    def in_words(width: str) -> Expr:
        write = stage.form(stage.fast, strides.writes[0].form)
        test = f"unit_steps and aligned(write_axes, write, 1, (), {width}) and reads"
        return host(test, write=write, reads=strides.aligned(strides.reads, width))

    on_gpu = "widest if wide and min(axes[0], axes[1]) > 32 else 4 if fours else 1"
    choices = {"wide": in_words("widest"), "fours": in_words("4")}
    stage.knob(kernel.name, "VEC", f"({on_gpu}) if gpu else 16 if item <= 4 else 8", **choices)
    host.let("dense", "unit_steps and (not gpu or in_words)", in_words=in_words("vec"))
    stage.knob(kernel.name, "STEP", "1 if dense else 0")
    # The longer a tile's rows are in bytes, the better they use the memory's pages.
    host.let("side", "128 if item < 4 and vec > 1 and min(axes[0], axes[1]) >= 128 else 64")
    roomy = "(side + 4) * side * item <= local_bytes * 3 // 4"
    stage.knob(kernel.name, "TILE", f"64 if not gpu else side if min(axes[0], axes[1]) > 32 and {roomy} else 32")
    write = stage.form(stage.fast, strides.writes[0].form)
    host.let("weaves", "not gpu and write_step == 1 and step(axes, write, 0) == axes[1]", write=write)
    stage.knob(kernel.name, "WOVEN", "axes[1] if weaves and axes[1] <= 4 else 0")
    legal = [
        *stage.assumptions(),
        host.guard("read_axis > 0", "its reads and its write are contiguous along the same axis"),
        host.guard("woven == 0 or (weaves and woven == axes[1])", "the output does not interleave WOVEN rows"),
        host.guard("step == 0 or dense", "the strides do not have the pinned STEP"),
        host.guard("not gpu or largest_group >= 256", "the device's work-groups are too small"),
        host.guard("not gpu or (tile + 4) * tile * item <= local_bytes", "its tile does not fit in local memory"),
        host.guard("not gpu or tile <= 64 * vec", "the pinned VEC is too narrow for the tile"),
    ]
    profitable = [
        host.guard(
            "min(axes[0], axes[1]) >= 12 if gpu else axes[0] > 4 and axes[1] > 1", "an axis is too short for a tile"
        )
    ]
    with stage.attempt(kernel, legal, profitable):
        options = {"VEC": "vec", "STEP": "step", "TILE": "tile", "WOVEN": "woven"}
        options |= ragged_knob(stage, kernel.name, "axes[0]", "axes[1]")
        in_lines = "woven > 0 or (vec * item >= 64 and aligned(write_axes, write, 1, (), vec))"
        options |= caches.options(stage, kernel.name, caches.NEAR, "size(extent)", host(in_lines, write=write))
        host.let("run", "4096 if woven > 0 else tile")
        nest = "tiles(axes, run, tile, (1, 0, 0))"
        host.let("stacked", "4 // out if gpu and vec >= 4 and out < 4 else 1", out=item_size(strides.writes[0].type))
        group = "min(tile * tile // (vec * stacked), 256) if gpu else 1"
        stage.launch(kernel, "tile_count(axes, run, tile)", group, {**options, "STACKED": "stacked"}, nest)
    host.bind(axes=written)
