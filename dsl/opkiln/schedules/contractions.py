"""The contraction schedule: a sum of products as a batch of matrix products, a tile of the result at a time.

The host sorts the axes by which factor moves along them: one's are the rows, the other's the columns, and those
of both the batch. Each kind, and the sum's own, is then counted through by one flat number. Both
forms have two more methods, for matrices that are too narrow for tiles.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from opkiln.host import functions
from opkiln.host.descriptions import Member, Shared, invoke, label
from opkiln.host.intrinsics import intrinsic, item_size, strides
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.build import ZERO
from opkiln.ir.expressions import Expr, Index, integer, walk
from opkiln.ir.types import INT, Scalar, Type
from opkiln.passes.analysis.cost import is_static
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description, stage_record, truth
from opkiln.schedules.limits import product_fits
from opkiln.schedules.lowering.factors import SIDES
from opkiln.schedules.lowering.nodes import Access, Given, Position
from opkiln.schedules.lowering.products import Product
from opkiln.schedules.lowering.spans import Spans
from opkiln.schedules.lowering.units import unit_kind
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.geometry import lay_out
from opkiln.schedules.routines.lanes import Lanes
from opkiln.schedules.routines.products import share
from opkiln.schedules.stage import Kernel, Lowering, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS, TILE_GROUP

_ON_CPU = {"METHOD": (0, 1, 2), "ROWS": (1, 2, 3, 4, 6, 8, 12), "COLUMNS": (8, 16, 32), "CHAINS": (1, 2, 4)}
_GPU_TILES = {"SWAP": (0, 1), **TILE_GROUP, "ROWS": (32, 64, 128), "COLUMNS": (32, 64, 128), "SLAB": (8, 16, 32)}
_KNOBS: Knobs = {
    "cpu": {"SWAP": (0, 1), "VEC": CPU_WIDTHS, **_ON_CPU, "PATCH": (0, 1), "PANEL": (24, 120, 264)},
    "gpu": {"METHOD": (0, 1, 2), **_GPU_TILES, "CHAINS": (1, 2, 4, 8)},
}
_UNIT_TILES = {"ROWS": (16, 32, 64, 128), "COLUMNS": (64, 128, 256), "CHUNKS": (4, 8), "STAGES": (2, 3, 4, 5, 6)}
_UNIT_KNOBS: Knobs = {
    "gpu": {"SWAP": (0, 1), "COPIES": (0, 1), "PACKS": (0, 1, 2, 3), "WARP_GROUPS": (0, 1), **_UNIT_TILES}
}


def schedule(stage: Stage) -> list[Description]:
    return [_described(stage, each, "digits_" * (each is not stage.products[-1])) for each in stage.products]


def _described(stage: Stage, product: Product, prefix: str) -> Description:
    suffix, names = f"{prefix}contraction", prefix or "product_"
    routine, (box, guards) = _routine(stage, product, suffix), _box(stage, product, names)
    block = Description(stage, routine.lowering, box, names)
    block.guards += [*guards, Guard(product.exact, "its products may wrap")]
    block.guards.append(Guard(product.divides, "its sums do not fall into whole blocks"))
    if product.limits:
        safe = intrinsic("covers", block.box(product.limits, "safe"), block.extent)
        block.guards.append(Guard(safe, "a read may leave its tensor"))
    block.spans = _spans(product)
    owners = dict.fromkeys(routine.lowering.geometry.affines, "OUTPUT")
    sides = []
    for side, name in enumerate(SIDES):
        owners |= dict.fromkeys(affines := product.affines(side), name.upper())
        read, more = _main_read(product, side), integer(len(product.factors[side]) - 1)
        listed = build.join(*map(block.affine, affines))
        grains = build.pack(*product.grains(side)) if product.bounds(side) else build.EMPTY
        own = listed, block.affine(read.affine), item_size(read.type)
        sides.append(invoke("Factor", *own, more=more, grains=grains))
    cut = stage.cut
    knobs, pinned = _with(_KNOBS, CUTS=bool(cut)), stage.abilities.pinned
    if "ROWS" in pinned:
        knobs = {"gpu": {**_GPU_TILES, "GROUP": (functions.built_in().constant("PINNED_TILE_GROUP"),)}}
    if stage.abilities.counts_rounds:
        block.guards.append(Guard(product_fits(product, pinned["SLAB"]), "a work-item would loop too often"))
    sums = invoke(
        "Sums",
        *sides,
        build.pack(*(Shared(INT, owner) for owner in owners.values())),
        item_size(product.type),
        rank=build.rank(build.join(*(index.extent for index in product.summed))),
        count=integer(len(product.steps)),
        share=integer(share(product) * bool(product.steps)),
        **({"parts": Member(INT, cut[0], "parts"), "partials_at": cut[1]} if cut else {}),
    )
    sums = label(f"{prefix}sums", sums, always=False)
    if not prefix and (type_ := _unit_type(stage)):
        _offer_units(block, routine, product, type_, sums)
    purpose = "A sum of products, a tile at a time, from copies of its factors that lie close at hand."
    block.offer(
        Kernel(stage.name(suffix), "contraction", purpose, routine, knobs),
        "contraction",
        sums,
        is_short=product.is_short,
        is_unrolled=truth(all(is_static(index.extent) for index in product.summed)),
        in_digits=truth(prefix),
    )
    return block


def _with(knobs: Knobs, **switches: bool) -> Knobs:
    return {form: {**own, **{name: (0, 1) for name in switches if switches[name]}} for form, own in knobs.items()}


def cut(stage: Stage) -> Expr | None:
    """The planner's `Cut`, if the stage's sums may be long. The workspace is sized before any `repeat` runs."""
    if stage.in_repeat or stage.region or not stage.products or "ROWS" in stage.abilities.pinned:
        return None
    product = stage.products[-1]
    if all(is_static(index.extent) for index in product.summed):
        return None
    length, points = (
        build.apply("size", build.join(*(n.extent for n in each))) for each in (product.summed, product.outer)
    )
    each = build.mul(integer(len(product.steps) or 1), item_size(product.type))
    sizes = label("factor_sizes", factor_sizes(stage), always=False)
    return label(f"{stage.prefix}_cut", invoke("cut_sums", stage_record(stage), length, points, each, sizes))


def _unit_type(stage: Stage) -> Type | None:
    return stage.products[-1].unit_type if stage.products and "ROWS" not in stage.abilities.pinned else None


def _read_bytes(product: Product, side: int) -> Expr:
    sizes = dict.fromkeys(each.item for each in product.reads(side)) or [ZERO]
    return reduce(lambda a, b: build.select(build.apply("eq", a, b), a, ZERO), sizes)


def packing(stage: Stage) -> Expr | None:
    """The planner's `Packing`, if matrix units may serve the stage. The workspace is sized before any `repeat` runs."""
    if stage.in_repeat or stage.region or not (type_ := _unit_type(stage)) or stage.abilities.only_form == "cpu":
        return None
    product, sides = stage.products[-1], []
    extent = build.join(*(index.extent for index in (*product.outer, *product.summed)))
    for side in (0, 1):
        tensors = dict.fromkeys(node.tensor for node in product.nodes(side) if isinstance(node, Access))
        dense = {strides(each): intrinsic("row_major", each.shape) for each in tensors}
        steps = build.substitute(_main_read(product, side).affine.steps, dense)
        elements = reduce(build.add, (build.apply("size", each.shape) for each in tensors))
        more = integer(len(product.factors[side]) - 1)
        sides.append(invoke("Shaped", steps, elements, read_bytes=_read_bytes(product, side), more=more))
    rank = build.rank(build.join(*(index.extent for index in product.summed)))
    kind = label(f"{stage.prefix}_unit_kind", unit_kind(type_))
    return label(f"{stage.prefix}_packing", invoke("packing", stage_record(stage), kind, extent, rank, *sides))


def _offer_units(block: Description, routine: Routine, product: Product, type_: Type, sums: Expr) -> None:
    stage, sides = block.stage, []
    for side in (0, 1):
        reads, size = product.reads(side), _read_bytes(product, side)
        span = product.ranges[side] if Scalar.I8 in type_.scalars else build.EMPTY
        affines = build.join(*(block.affine(each.access.affine) for each in reads))
        sides.append(invoke("Short", span=span, reads=affines, read_bytes=size))
    purpose = "A sum of products of 16-bit floats or of bytes, on matrix units."
    knobs = _with(_UNIT_KNOBS, CUTS=bool(stage.cut), BYTE_DOTS=Scalar.I8 in type_.scalars)
    block.offer(
        Kernel(block.stage.name("units"), "units", purpose, routine, knobs),
        "units",
        sums,
        label(f"{stage.prefix}_unit_kind", unit_kind(type_)),
        *sides,
        *((Member(INT, stage.packing[0], "rooms"), stage.packing[1]) if stage.packing else ()),
    )


def factor_sizes(stage: Stage) -> Expr:
    """Those of the tensors that the factors read, if the block is a sum of products."""
    nodes = (node for each in stage.products[-1:] for side in (0, 1) for node in each.nodes(side))
    reads = [node for node in nodes if isinstance(node, Access)]
    return build.pack(*dict.fromkeys(build.apply("size", read.tensor.shape) for read in reads))


def _routine(stage: Stage, product: Product, suffix: str) -> Routine:
    whole = product.whole
    lowering = Lowering(whole, lay_out(whole, stage.reserved))
    positions = (Position(INT, affine) for affine in lowering.geometry.affines)
    lanes = Lanes("outer", frozenset([*positions, *(node for node in walk(*whole.roots) if isinstance(node, Given))]))
    body = Body(replace(product.epilogue, names=whole.names), lanes)
    return Routine(stage.name(f"{suffix}_at"), lowering, lanes, body, False, product)


def _box(stage: Stage, product: Product, prefix: str) -> tuple[tuple[Expr, Expr], list[Guard]]:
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
    return (label(f"{prefix}start", start, False), label(f"{prefix}extent", build.join(outer, summed), False)), guards


def _spans(product: Product) -> list[Expr]:
    outer = [index.extent for index in product.outer]
    factors = Spans(build.join(*outer, *(index.extent for index in product.summed)))
    parts = (*product.factors[0], *product.factors[1], *product.steps)
    found = factors.computed_in(*(each.writes[0].value for each in parts))
    return found + Spans(build.join(*outer)).computed_in(*product.epilogue.roots)


def _main_read(product: Product, side: int) -> Access:
    """The read whose strides matter most: that which can move along the most axes."""
    reads = [node for node in product.nodes(side) if isinstance(node, Access)]
    return max(reads, key=lambda read: sum(step is not ZERO for step in build.items(read.affine.steps)))
