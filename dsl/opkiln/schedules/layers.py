"""A map's *layers*: points along axis 3, such as planes or images, that one work-item takes together.

They share the work on subscripts, and on a GPU their reads are in flight at once.
"""

from __future__ import annotations

from opkiln.ir.expressions import TRUE
from opkiln.schedules.stage import Stage
from opkiln.schedules.vectors import Strides

LAYERS = {"LAYERS": (1, 2, 4)}
# More planes at once than this would push each other out of a CPU's first cache.
_MOST_ON_CPU = 8


def choose(stage: Stage, kernel: str, on_gpu: str, steady: Strides | None) -> dict[str, str]:
    """Names `layers`, and `tiled`: the axes with one point for each set of layers. `on_gpu` is the knob's default.

    Layers that share work must agree on the forms that `steady` lanes do. A CPU has no use for others.
    """
    host = stage.host
    stage.knob(kernel, "LAYERS", on_gpu)
    host.let("wanted", f"(layers if across == 0 else 1) if gpu else {_MOST_ON_CPU if steady else 1}")
    # The outermost of fewer than four axes moves out to axis 3: axes 1 and 2 swap, and then 2 and 3.
    host.let("three", "axes if axes[2] > 1 or not gpu else lead_with(lead_with(axes, 2), 1)")
    host.let("axes", "axes if wanted == 1 or axes[3] > 1 else lead_with(lead_with(lead_with(three, 3), 2), 2)")
    agree = host("is_steady(axes, extent, steady, 3)", steady=steady.steady_forms()) if steady else TRUE
    on_cpu = "".join(f"{n} if axes[3] % {n} == 0 else " for n in range(_MOST_ON_CPU, 1, -1)) + "1"
    halving = "wanted if axes[3] % wanted == 0 else 2 if axes[3] % 2 == 0 else 1"
    host.let("layers", f"1 if not agree else ({halving}) if gpu or wanted == 1 else {on_cpu}", agree=agree)
    host.let("tiled", "(slice(axes, 0, 3), axes[3] // layers, slice(axes, 4, 24))")
    return {"LAYERS": "layers if gpu else 1"}
