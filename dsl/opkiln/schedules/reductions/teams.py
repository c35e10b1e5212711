"""What the row, column and split schedules share: a team of work-items runs each long loop together.

On a CPU a team is one work-item. A split kernel also cuts each loop into parts, one work-group each. It is
launched once for every pass and once more for the results, and leaves partial results in the workspace.
"""

from __future__ import annotations

from functools import reduce

from opkiln.host import functions
from opkiln.host.descriptions import invoke, label
from opkiln.host.intrinsics import intrinsic, item_size, strides
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, TRUE, Const, Expr, integer
from opkiln.schedules import contractions
from opkiln.schedules.description import stage_record, truth
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.routines.accumulators import partials
from opkiln.schedules.routines.lanes import along_outer_axis
from opkiln.schedules.stage import Stage

GROUP_SIZES = (64, 128, 256, 512, 1024)
SIZES = (1, 2, 4, 8, 16, 32, *GROUP_SIZES)


def split(stage: Stage) -> Expr | None:
    """The planner's `Split`, if the stage's loops may be cut. The workspace is sized before any `repeat` runs."""
    fast = stage.fast
    if not fast.passes or stage.in_repeat or any(write.scatter for write in fast.lowered.writes):
        return None
    length = reduce(lambda a, b: build.apply("max", a, b), [to_host(index.extent) for index in fast.lowered.shared])
    points = build.apply("size", build.join(*(each.extent for each in stage.outer)))
    tensors = dict.fromkeys(access.tensor for access in fast.reads)
    sizes = [build.mul(build.apply("size", each.shape), item_size(each.type)) for each in tensors]
    factor_sizes = label("factor_sizes", contractions.factor_sizes(stage), always=False)
    tiled = invoke("expects_tiles", stage_record(stage), length, points, factor_sizes)
    record = invoke(
        "split",
        stage_record(stage),
        length,
        points,
        passes=build.pack(*(to_host(each.need) for each in fast.passes)),
        slots=integer(sum(partials(node) for each in fast.passes for node in each.reductions)),
        bytes_read=label("bytes_read", reduce(build.add, sizes or [build.ZERO]), always=False),
        strided=build.apply("and", _strided(stage), _lanes_agree(stage)),
        sweeps=truth(stage.sweep),
        tiled=tiled if stage.products else FALSE,
    )
    return label(f"{stage.prefix}_split", record)


def _lanes_agree(stage: Stage) -> Expr:
    """Columns are cut only where lanes share their subscripts, which they do not if one is the last index itself."""
    steady = [affine for lanes in along_outer_axis(stage.fast.lowered)[:1] for affine in lanes.steady]
    last = [step for affine in steady for step in build.items(affine.steps)[-1:]]
    if not any(isinstance(step, Const) and step.value for step in last):
        return TRUE
    return build.apply("eq", build.items(build.join(*(each.extent for each in stage.outer)))[-1], build.ONE)


def _strided(stage: Stage) -> Expr:
    """Whether a long loop would jump through a tensor that lies in row-major order."""
    reads, shared = stage.fast.reads, stage.fast.lowered.shared
    dense = {strides(access.tensor): intrinsic("row_major", access.tensor.shape) for access in reads}
    steps = dict.fromkeys(
        build.substitute(to_host(factor), dense)
        for access in reads
        for term, factor in zip(access.terms, access.factors, strict=True)
        if term in shared
    )
    return build.any_of(build.apply("lt", build.ONE, build.apply("abs", step)) for step in steps)


def held_knobs(holds: bool, cpu_values: int) -> dict[str, dict[str, tuple[int, ...]]]:
    """The values of HELD in each form, if the kernel `holds` anything. A CPU holds so many values."""
    if not holds:
        return {"gpu": {}, "cpu": {}}
    on_gpu, in_all = map(functions.built_in().constant, ("GPU_HELD", "CPU_HELD"))
    return {"gpu": {"HELD": (0, *on_gpu)}, "cpu": {"HELD": (0, max(in_all // max(cpu_values, 1), 1))}}
