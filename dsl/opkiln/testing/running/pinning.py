"""The public way to run chosen kernels, which reproducers take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from opkiln.testing.drawing.subject import kernels_of
from opkiln_runtime import Op
from opkiln_runtime.steering import Steering, steer


def pin(
    op: Op,
    kernels: Mapping[str, Mapping[str, int]],
    *,
    form: Literal["cpu", "gpu"] | None = None,
    options: Mapping[str, int] | None = None,
) -> Op:
    """A copy of an op that runs these kernels, with these settings of their knobs, wherever they are legal.

    Elsewhere it runs its general kernel. `form` picks the kernels' CPU or GPU forms, and every build gets `options`.
    """
    if form not in (None, "cpu", "gpu"):
        raise ValueError(f"form must be 'cpu' or 'gpu', not {form!r}")
    own = {each.name: each for each in kernels_of(op)}
    for name, settings in kernels.items():
        if name not in own:
            raise ValueError(f"{op.definition.name} has no kernel {name!r}; `opkiln explain` names those it has")
        if unknown := sorted(settings.keys() - own[name].knobs.keys()):
            raise ValueError(f"{name} has no knob {unknown[0]!r}; it has: {', '.join(own[name].knobs) or 'none'}")
    knobs = {(name, knob): value for name, settings in kernels.items() for knob, value in settings.items()}
    gpu = None if form is None else form == "gpu"
    return steer(op, Steering(gpu, frozenset(kernels), knobs, options=dict(options or {})))
