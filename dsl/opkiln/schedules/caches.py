"""How a CPU's kernels treat its caches: what they fetch early, what they store past them, and what they hold."""

from __future__ import annotations

from opkiln.host.intrinsics import item_size
from opkiln.ir.expressions import Expr
from opkiln.schedules.stage import Routine, Stage

STREAM = {"STREAM": (0, 1)}
# An output of this size would not stay in the caches, so reading its old lines into them only wastes time.
_STREAM_BYTES = 12 << 20
_LINE = 64
# A core's own prefetcher stops at the end of a page. Fetching this far ahead hides that.
FAR = 2048
# The same for a kernel that walks many rows side by side.
NEAR = 4 * _LINE
# How many vectors a work-item holds in all: at most 512 KB of its stack.
_HELD = 4096


def options(stage: Stage, kernel: str, ahead: int, elements: str, whole_lines: Expr) -> dict[str, str]:
    """Names `stream`, for a kernel that writes so many `elements`.

    Lines that are streamed in part are slow, and so are those that fill slowly, as one of bytes does.
    """
    item = item_size(stage.fast.writes[0].type)
    default = f"1 if not gpu and whole_lines and item > 1 and {elements} * item >= {_STREAM_BYTES} else 0"
    stage.knob(kernel, "STREAM", default, item=item, whole_lines=whole_lines)
    return {"STREAM": "stream", "AHEAD": f"0 if gpu else {ahead}"}


def held_vectors(routine: Routine) -> int:
    """How many vectors of each value a work-item can hold between passes."""
    values = routine.body.held_costly if routine.lanes.along == "shared" else routine.body.held
    return max(_HELD // max(values, 1), 1)
