"""The contraction schedule: a sum of products as a batch of matrix products, a tile of the result at a time.

The host sorts the axes by which factor moves along them: one's are the rows, the other's the columns, and those
of both the batch. Each kind, and the sum's own, is then counted through by one flat number.
"""

from __future__ import annotations

from dataclasses import replace

from opkiln.host import functions
from opkiln.host.descriptions import Shared, invoke, label
from opkiln.host.intrinsics import intrinsic, item_size
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.build import ZERO
from opkiln.ir.expressions import Expr, Index, walk
from opkiln.ir.types import INT
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description
from opkiln.schedules.limits import product_fits
from opkiln.schedules.lowering.nodes import Access, Affine, Given, Lowered, Position
from opkiln.schedules.lowering.products import Product, follows_outer_axes
from opkiln.schedules.lowering.spans import Spans
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.geometry import lay_out
from opkiln.schedules.routines.lanes import Lanes
from opkiln.schedules.stage import Factor, Kernel, Lowering, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, TILE_GROUP

_SIDES = ("left", "right")
_KNOBS: Knobs = {
    "cpu": {"SWAP": (0, 1), "VEC": CPU_WIDTHS, "ROWS": (4, 6, 8, 12), "COLUMNS": (16, 32), "PANEL": (24, 120, 264)},
    "gpu": {"SWAP": (0, 1), **TILE_GROUP, "ROWS": (32, 64, 128), "COLUMNS": (32, 64, 128), "SLAB": (8, 16, 32)},
}


def schedule(stage: Stage) -> Description | None:
    if (product := stage.product) is None:
        return None
    routine, (box, guards) = _routine(stage, product), _box(stage, product)
    block = Description(stage, routine.lowering, box, "product_")
    block.guards += [*guards, Guard(product.exact, "its products may wrap")]
    if product.limits:
        safe = intrinsic("covers", block.box(product.limits, "safe"), block.extent)
        block.guards.append(Guard(safe, "a read may leave its tensor"))
    block.spans = _spans(product)
    # An affine that both factors have moves along neither's own axes, so either's axes serve it.
    owners = dict.fromkeys(routine.lowering.geometry.affines, "OUTPUT")
    factors = []
    for side, factor in zip(_SIDES, product.factors, strict=True):
        owners |= dict.fromkeys(affines := _factor_affines(factor), side.upper())
        factors.append(invoke("Factor", build.join(*map(block.affine, affines)), block.affine(_main_read(factor))))
    knobs, pinned = _KNOBS, stage.abilities.pinned
    if "ROWS" in pinned:
        knobs = {"gpu": {**_KNOBS["gpu"], "GROUP": (functions.built_in().constant("PINNED_TILE_GROUP"),)}}
    if stage.abilities.counts_rounds:
        block.guards.append(Guard(product_fits(product, pinned["SLAB"]), "a work-item would loop too often"))
    purpose = "A sum of products, a tile at a time, from copies of its factors that lie close at hand."
    block.offer(
        Kernel(stage.name("contraction"), "contraction", purpose, routine, knobs),
        "contraction",
        *factors,
        owners=build.pack(*(Shared(INT, owner) for owner in owners.values())),
        item=item_size(product.factors[0].writes[0].value.type),
        sum_rank=build.rank(build.join(*(index.extent for index in product.summed))),
    )
    return block


def factor_sizes(stage: Stage) -> Expr:
    """Those of the tensors that the factors read, if the block is a sum of products."""
    factors = stage.product.factors if stage.product else ()
    reads = [node for each in factors for node in walk(each.writes[0].value) if isinstance(node, Access)]
    return build.pack(*dict.fromkeys(build.apply("size", read.tensor.shape) for read in reads))


def _affines(*roots: Expr) -> list[Affine]:
    return list(dict.fromkeys(node.affine for node in walk(*roots) if isinstance(node, Access | Position)))


def _factor_affines(factor: Lowered) -> list[Affine]:
    return _affines(factor.writes[0].value)


def _routine(stage: Stage, product: Product) -> Routine:
    whole = product.whole
    lowering = Lowering(whole, lay_out(whole, stage.reserved))
    geometry = lowering.geometry
    sources = frozenset(
        [
            *(Position(INT, affine) for affine in geometry.affines),
            *(n for n in walk(*whole.roots) if isinstance(n, Given)),
        ]
    )
    factors = tuple(
        Factor(
            side,
            factor.writes[0].value.type,
            {geometry.affines[affine]: follows_outer_axes(product, affine.steps) for affine in _factor_affines(factor)},
            Body(factor, Lanes("listed", sources), returns=True),
        )
        for side, factor in zip(_SIDES, product.factors, strict=True)
    )
    lanes = Lanes("outer", sources)
    body = Body(replace(product.epilogue, names=whole.names), lanes)
    return Routine(stage.name("contraction_at"), lowering, lanes, body, False, factors)


def _box(stage: Stage, product: Product) -> tuple[tuple[Expr, Expr], list[Guard]]:
    """The start and extent over all axes, of which the sum's come last; and what they take for granted."""
    guards = []
    boxes: dict[Index, tuple[Expr, Expr]] = dict(stage.boxes)
    for index, halves in product.halves.items():
        by, (first, count) = halves.low.extent, boxes[index]
        divides = [build.apply("eq", build.apply("mod", each, by), ZERO) for each in (first, count)]
        whole = build.all_of([build.apply("lt", ZERO, by), *divides])
        guards.append(Guard(whole, f"axis {index.name} does not fall into whole groups"))
        boxes[halves.high] = build.apply("floordiv", first, by), build.apply("floordiv", count, by)
        boxes[halves.low] = ZERO, by
    first, outer = (build.join(*(boxes[index][part] for index in product.outer)) for part in (0, 1))
    summed = build.join(*(index.extent for index in product.summed))
    start = build.join(first, build.apply("splat", ZERO, build.rank(summed)))
    return (label("product_start", start, False), label("product_extent", build.join(outer, summed), False)), guards


def _spans(product: Product) -> list[Expr]:
    outer = [index.extent for index in product.outer]
    factors = Spans(build.join(*outer, *(index.extent for index in product.summed)))
    found = factors.computed_in(*(factor.writes[0].value for factor in product.factors))
    return found + Spans(build.join(*outer)).computed_in(*product.epilogue.roots)


def _main_read(factor: Lowered) -> Affine:
    """The read whose strides matter most: that which can move along the most axes."""
    affines = [node.affine for node in walk(factor.writes[0].value) if isinstance(node, Access)]
    return max(affines, key=lambda affine: sum(step is not ZERO for step in build.items(affine.steps)))
