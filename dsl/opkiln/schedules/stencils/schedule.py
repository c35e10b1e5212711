"""The taps schedule: a stencil whose rows are dense.

In its interior every subscript is affine, so a tap is one load at a literal offset. The few points outside go one at a
time.
"""

from __future__ import annotations

from opkiln.host.intrinsics import item_size, offset, strides
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.build import apply
from opkiln.ir.expressions import Expr, integer
from opkiln.passes.analysis.shapes import Shapes
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description, truth
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.routines.body import Body
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.stencils.lowering import Spaced, StencilLowering, lower_stencil
from opkiln.schedules.stencils.sharing import LEAST_LANES


def schedule(stage: Stage) -> Description | None:
    block = stage.block
    is_plain = not any(store.scatter or store.indirect for store in block.stores)
    # A language with few widths has no vectors of bytes. A row's last vector steps back, and writes some points again.
    if stage.abilities.widths or stage.sweep or not is_plain or not stage.repeatable:
        return None
    if (lowering := lower_stencil(block, Shapes(stage.op), stage.reserved)) is None:
        return None
    description = Description(stage, lowering, stage.box, "taps_")
    description.guards += lowering.lowered.guards
    if lowering.is_joined:
        channel = block.indices[-1]
        is_whole = apply("eq", stage.boxes[channel][1], channel.extent)
        description.guards.append(Guard(is_whole, f"the window cuts axis {channel.name}"))
    description.facts["item"] = item_size(lowering.writes[0].type)
    routine = Routine(stage.name("taps_at"), lowering, lowering.lanes, Body(lowering.inside, lowering.lanes), False)
    knobs: Knobs = {form: {"VEC": (LEAST_LANES, 8, 16)} for form in ("cpu", "gpu")[: 2 - lowering.is_joined]}
    purpose = "Dense vectors in the interior, and one point at a time at the border."
    kernel = Kernel(stage.name("taps"), "taps", purpose, routine, knobs)
    halves = any(isinstance(each, Spaced) and each.step == 2 for each in lowering.reads)
    false = ["joined"] * (not lowering.is_joined)
    description.offer(
        kernel,
        "taps",
        false=false,
        joined=truth(lowering.is_joined),
        halves=truth(halves),
        together=integer(lowering.rows),
        grains=build.EMPTY if lowering.is_joined else _grains(description, lowering),
    )
    return description


def _grains(description: Description, lowering: StencilLowering) -> Expr:
    """What must be multiples of VEC for the rows of all taps to be whole, aligned vectors."""
    found: list[Expr] = []
    for read in (each for each in lowering.reads if isinstance(each, Spaced) and each.step == 1):
        shape, rank = read.tensor.shape, build.rank(read.tensor.shape)
        found += [apply("element", description.affine(read.affine), build.ZERO), offset(read.tensor)]
        found += [apply("element", shape, last := build.sub(rank, build.ONE))]
        found += [apply("slice", strides(read.tensor), build.ZERO, last), *map(to_host, read.factors)]
    return build.join(*dict.fromkeys(found))
