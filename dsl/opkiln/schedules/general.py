"""The general schedule: one element at a time, for any strides. It is always there, and always last."""

from __future__ import annotations

from opkiln.kernel.lanes import NO_LANES
from opkiln.schedules.stage import Kernel, Stage


def schedule(stage: Stage) -> None:
    host = stage.host
    routine = stage.routine("general", stage.exact, NO_LANES)
    kernel = Kernel(stage.name("general"), "general", "Any strides, one element at a time.", routine, {"any": {}})
    stage.prepare(stage.exact)
    with stage.attempt(kernel, [], []):
        host.let("group", "power_of_two(min(128, largest_group)) if gpu else 1")
        host.let("run", "1 if gpu else min(axes[0], 1024, ceildiv(size(extent), 4 * compute_units))")
        stage.launch(kernel, "ceildiv(tile_count(axes, run, 1), group)", "group", {}, "tiles(axes, run, 1, (1, 0, 0))")
