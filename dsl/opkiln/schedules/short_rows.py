"""The row schedule for a GPU and rows of a few elements: a work-item takes a whole row.

Its writes would touch each sector of memory many times, so a work-group gathers its rows in local memory first.
"""

from __future__ import annotations

from opkiln.schedules import teams
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import Strides

_HELD = (2, 4, 8, 12, 16)
_GROUP = 128


def attempt(stage: Stage, routine: Routine) -> None:
    """`length` has been named."""
    host, strides, lowered = stage.host, Strides(stage, routine.lanes), stage.fast.lowered
    if not lowered.sweep or len(lowered.writes) != 1 or len(lowered.shared) != 1 or not strides.writes:
        return
    purpose = "A work-item for each short row. A group writes its rows together."
    kernel = Kernel(stage.name("short_rows"), "short_rows", purpose, routine, {"gpu": {"STEP": (0, 1)}})
    (write,) = strides.writes
    end_to_end = host(
        "step == 1 and step(axes, form, 0) == length and axes[1] == 1",
        step=strides.step(write),
        form=stage.form(stage.fast, write.form),
    )
    host.bind(vec=host("1"))
    legal = [
        host.guard(f"gpu and largest_group >= {_GROUP}", "the device is no GPU, or its work-groups are too small"),
        host.guard(f"length <= {_HELD[-1]}", "its rows are not short"),
        host.guard(end_to_end, "the output's rows do not lie end to end"),
        *stage.assumptions(),
        strides.step_knob(kernel.name),
    ]
    with stage.attempt(kernel, legal, []):
        host.let("held", "".join(f"{most} if length <= {most} else " for most in _HELD[:-1]) + str(_HELD[-1]))
        host.bind(group=host(str(_GROUP)), team=host("1"), run=host("1"))
        teams.launch(stage, kernel, {"STEP": "step", "HELD": "held", "STAGED": "1"}, False)
