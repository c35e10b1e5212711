"""The contraction schedule: a sum of products as a batch of matrix products, a tile of the result at a time.

The host sorts the axes by which factor moves along them: one's are the rows, the other's the columns, and those
of both the batch. Each kind, and the sum's own, is then counted through by one flat number.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from opkiln.host.intrinsics import Knob, item_size
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.build import ZERO
from opkiln.ir.expressions import FALSE, Expr, Index, walk
from opkiln.ir.types import INT
from opkiln.kernel.body import build_body
from opkiln.kernel.geometry import lay_out
from opkiln.kernel.lanes import Lanes
from opkiln.lowering.nodes import Access, Form, Given, Lowered, Position
from opkiln.lowering.products import Product, follows_outer_axes
from opkiln.lowering.spans import Spans
from opkiln.schedules.stage import Factor, Kernel, Lowering, Routine, Stage
from opkiln.schedules.vectors import CPU_WIDTHS

_SIDES = ("left", "right")
_KNOBS = {
    "cpu": {"SWAP": (0, 1), "VEC": CPU_WIDTHS, "ROWS": (4, 6, 8, 12), "COLUMNS": (16, 32), "PANEL": (24, 120, 264)},
    "gpu": {"SWAP": (0, 1), "GROUP": (128, 256), "ROWS": (32, 64, 128), "COLUMNS": (32, 64, 128), "SLAB": (8, 16, 32)},
}
# The prelude's RUN * RUNG * RUNG: a longer sum would put a term through too many additions.
_MOST_TERMS = 192 * 48 * 48
# The prelude's MOST_VECTORS: how wide the tile of a CPU work-item can be.
_MOST_VECTORS = 16
# The fewest rows and columns that are worth a tile, and the fewest long sums that keep a GPU busy.
_LEAST_SIDE = "(12 if gpu else 4)"
_LEAST_SUMS = 16384


class _Tile(NamedTuple):
    rows: int
    columns: int
    slab: int
    group: int
    # How many a compute unit needs to be busy, and how long they take it, in proportions measured on an H200.
    together: int
    time: int


_GPU_TILES = (
    _Tile(128, 128, 8, 128, 2, 415),
    _Tile(64, 128, 16, 256, 1, 122),
    _Tile(128, 64, 16, 256, 1, 123),
    _Tile(64, 64, 16, 128, 1, 65),
    _Tile(32, 32, 32, 256, 1, 28),
)


def schedule(stage: Stage) -> None:
    product = stage.product
    if product is None:
        return
    host, routine = stage.host, _routine(stage, product)
    purpose = "A sum of products, a tile at a time, from copies of its factors that lie close at hand."
    kernel = Kernel(stage.name("contraction"), "contraction", purpose, routine, _KNOBS)
    box = {"start": host("start"), "extent": host("extent")}
    legal = [*_name_box(stage, product), host.guard(product.exact, "its products may wrap")]
    stage.name_fields(routine.lowering, "max(size(outer), size(summed))", _spans(product))
    if product.limits:
        safe = stage.box(product.limits, "safe")
        legal.append(host.guard("covers(safe, extent)", "a read may leave its tensor", safe=safe))
    legal += _name_axes(stage, kernel, product)
    host.let("item", item_size(product.factors[0].writes[0].value.type))
    legal += _name_tile(stage, kernel)
    profitable = [
        host.guard(f"min(rows, columns) >= {_LEAST_SIDE} and depth >= 4", "its matrices are too narrow"),
        host.guard(f"not gpu or size(outer) >= {_LEAST_SUMS} or depth <= 512", "its sums are few and long"),
    ]
    with stage.attempt(kernel, legal, profitable):
        _launch(stage, kernel, product)
    host.bind(**box)


def expected(stage: Stage, points: Expr, length: Expr) -> Expr:
    """Whether shapes alone say that this schedule takes a block of long sums.

    Each element of one factor meets all rows, or all columns, so the number of terms for each gives that side.
    """
    if stage.product is None:
        return FALSE
    reads = [node for each in stage.product.factors for node in walk(each.writes[0].value) if isinstance(node, Access)]
    sizes = build.pack(*dict.fromkeys(build.apply("size", read.tensor.shape) for read in reads))
    wide = f"points * length // {_LEAST_SIDE} >= span(sizes)[1]"
    fits = f"length <= {_MOST_TERMS} and (not gpu or points >= {_LEAST_SUMS})"
    return stage.host(f"{fits} and {wide}", points=points, length=length, sizes=sizes)


def _forms(*roots: Expr) -> list[Form]:
    return list(dict.fromkeys(node.form for node in walk(*roots) if isinstance(node, Access | Position)))


def _factor_forms(factor: Lowered) -> list[Form]:
    return _forms(factor.writes[0].value)


def _routine(stage: Stage, product: Product) -> Routine:
    whole = product.whole
    lowering = Lowering(whole, lay_out(whole, stage.reserved))
    geometry = lowering.geometry
    sources = frozenset(
        [*(Position(INT, form) for form in geometry.forms), *(n for n in walk(*whole.roots) if isinstance(n, Given))]
    )
    factors = tuple(
        Factor(
            side,
            factor.writes[0].value.type,
            {geometry.forms[form]: follows_outer_axes(product, form.steps) for form in _factor_forms(factor)},
            build_body(factor, geometry, Lanes("listed", sources), stage.reserved, True),
        )
        for side, factor in zip(_SIDES, product.factors, strict=True)
    )
    lanes = Lanes("outer", sources)
    body = build_body(replace(product.epilogue, names=whole.names), geometry, lanes, stage.reserved, False)
    return Routine(stage.name("contraction_at"), lowering, lanes, body, False, factors)


def _name_box(stage: Stage, product: Product) -> list[Guard]:
    """Names `start` and `extent` over all axes, and the extents `outer` and `summed`, which are 1 on each other's."""
    host, guards = stage.host, []
    boxes: dict[Index, tuple[Expr, Expr]] = dict(stage.boxes)
    for index, halves in product.halves.items():
        names = {"by": halves.low.extent, "first": boxes[index][0], "count": boxes[index][1]}
        whole = "by > 0 and first % by == 0 and count % by == 0"
        guards.append(host.guard(whole, f"axis {index.name} does not fall into whole groups", **names))
        boxes[halves.high] = host("first // by", **names), host("count // by", **names)
        boxes[halves.low] = ZERO, halves.low.extent
    first, outer = (build.join(*(boxes[index][part] for index in product.outer)) for part in (0, 1))
    summed = build.join(*(index.extent for index in product.summed))
    host.let("start", "(first, splat(0, rank(summed)))", first=first, summed=summed)
    host.let("extent", build.join(outer, summed))
    host.let("outer", "(outer, splat(1, rank(summed)))", outer=outer, summed=summed)
    host.let("summed", "(splat(1, rank(outer)), summed)", outer=outer, summed=summed)
    return guards


def _spans(product: Product) -> list[Expr]:
    outer = [index.extent for index in product.outer]
    factors = Spans(build.join(*outer, *(index.extent for index in product.summed)))
    found = factors.computed_in(*(factor.writes[0].value for factor in product.factors))
    return found + Spans(build.join(*outer)).computed_in(*product.epilogue.roots)


def _main_read(factor: Lowered) -> Form:
    """The read whose strides matter most: that which can move along the most axes."""
    forms = [node.form for node in walk(factor.writes[0].value) if isinstance(node, Access)]
    return max(forms, key=lambda form: sum(step is not ZERO for step in build.items(form.steps)))


def _name_axes(stage: Stage, kernel: Kernel, product: Product) -> list[Guard]:
    """Names the sizes `rows`, `columns` and `depth`, and the axes of the output and of each factor."""
    host, lowering = stage.host, kernel.routine.lowering
    host.let("written", stage.form(lowering, product.epilogue.writes[0].place.form))
    for side, factor in zip(_SIDES, product.factors, strict=True):
        host.let(f"{side}_forms", build.join(*(stage.form(lowering, form) for form in _factor_forms(factor))))
        host.let(f"{side}_read", stage.form(lowering, _main_read(factor)))
    host.let("left_own", "still(outer, right_forms)")
    host.let("right_own", "still(outer // left_own, left_forms)")
    host.let("batch", "outer // left_own // right_own")
    # Vectors run along the columns: the output's innermost axis, unless that leaves them mostly empty.
    host.let("innermost", "collapse(outer, written, ())[8]")
    roomy = "min(size(left_own), size(right_own)) >= 12"
    stage.knob(
        kernel.name, "SWAP", f"1 if (left_own[innermost] > 1 if {roomy} else size(left_own) > size(right_own)) else 0"
    )
    host.let("rows", "size(right_own if swap == 1 else left_own)")
    host.let("columns", "size(left_own if swap == 1 else right_own)")
    host.let("depth", "size(summed)")
    for side in _SIDES:
        host.let(f"{side}_rows", f"collapse({side}_own, (written, {side}_forms), ())")
        host.let(f"{side}_step", f"abs(step({side}_rows, {side}_read, 0))")
    # The sum's axes go in the order that suits a factor which is not dense along its rows: the larger, if both are.
    host.let(
        "order", "left_read if left_step > 2 and (right_step <= 2 or size(left_own) >= size(right_own)) else right_read"
    )
    for side in _SIDES:
        others = f"collapse(summed, (order, {side}_forms), ()), collapse(batch, (written, {side}_forms), ())"
        host.let(f"{side}_axes", f"stack_axes({side}_rows, {others})")
    forms = build.join(*(stage.form(lowering, form) for form in _forms(*product.epilogue.roots)))
    host.let("output_forms", "(written, forms)", forms=forms)
    groups = ("left_own if swap == 1 else right_own", "right_own if swap == 1 else left_own", "batch")
    host.let("output_axes", f"stack_axes({', '.join(f'collapse({each}, output_forms, ())' for each in groups)})")
    return [
        host.guard("rank((output_axes, left_axes, right_axes)) == 72", "too many of its axes do not merge"),
        host.guard(f"depth > 0 and depth <= {_MOST_TERMS}", "its sums are empty or very long"),
    ]


def _name_tile(stage: Stage, kernel: Kernel) -> list[Guard]:
    """Names `height` by `width`: the sums that a CPU work-item has in registers, or a GPU work-group."""
    host = stage.host
    # A GPU takes the tile with which its busiest compute unit is done first. The last digit says which that is.
    times = []
    for number, tile in enumerate(_GPU_TILES):
        count = f"size(batch) * ceildiv(rows, {tile.rows}) * ceildiv(columns, {tile.columns})"
        time = f"ceildiv({count}, {tile.together} * compute_units) * {tile.time * 10} + {number}"
        times.append(time if tile.rows * tile.columns <= 4096 else f"({time} if item <= 4 else {1 << 62})")
    host.let("best", f"min({', '.join(times)}) % 10")
    rows, columns, slabs, groups, *_ = zip(*_GPU_TILES, strict=True)
    on_cpu = "32 if lanes >= 16 and item <= 4 and columns > 16 else 16"
    for name, knob, default in (
        ("height", "ROWS", f"{rows}[best] if gpu else 12 if lanes >= 16 else 6"),
        ("width", "COLUMNS", f"{columns}[best] if gpu else {on_cpu}"),
        ("slab", "SLAB", f"max({slabs}[best] * 4 // item, 8)"),
        ("group", "GROUP", f"min({groups}[best], max(power_of_two(largest_group), 128)) if gpu else 1"),
    ):
        host.let(name, Knob(INT, kernel.name, knob, host(default)))
    stage.knob(kernel.name, "VEC", "1 if gpu else 16 if item <= 4 else 8")
    roomy = "not gpu or group <= largest_group and 2 * slab * (height + width + 8) * item <= local_bytes"
    # A large panel takes most of a megabyte of private memory, which only a real CPU has. Those have vectors.
    stage.knob(kernel.name, "PANEL", "0 if gpu else 264 if lanes > 1 else 24")
    return [
        host.guard(roomy, "the device's work-groups are too small"),
        host.guard("lanes > 1 or panel <= 24", "the device's private memory is too small"),
    ]


def _launch(stage: Stage, kernel: Kernel, product: Product) -> None:
    host, lowering = stage.host, kernel.routine.lowering
    # A CPU work-item has many register tiles, so that each element that it copies serves many sums.
    host.let("down", "ceildiv(rows, height if gpu else panel)")
    host.let("across", f"ceildiv(columns, width if gpu else {_MOST_VECTORS} * vec)")
    # Where such tiles are few, they are cut further, to give each core as many.
    host.let("count", "size(batch) * down * across")
    host.let("wanted", "count if gpu or count >= 8 * compute_units else ceildiv(count, compute_units) * compute_units")
    host.let("across", "max(across, min(ceildiv(wanted, size(batch) * down), ceildiv(columns, 2 * width)))")
    host.let("down", "max(down, min(ceildiv(wanted, size(batch) * across), ceildiv(rows, 4 * height)))")
    host.let("tile_rows", "ceildiv(rows, down * height) * height")
    host.let("tile_columns", "ceildiv(columns, across * width) * width")
    host.let("down", "ceildiv(rows, tile_rows)")
    host.let("across", "ceildiv(columns, tile_columns)")
    nest = "rows, columns, depth, tile_rows, tile_columns, divisor(across), divisor(down), divisors(output_axes)"
    for side in _SIDES:
        along_sum = f"{side}_step > 2 and abs(step({side}_axes, {side}_read, 3)) < {side}_step"
        nest += f", 1 if {along_sum} else 0, divisors({side}_axes)"
    # A form that both factors have moves along neither's own axes, so either's axes serve it.
    axes = dict.fromkeys(_forms(*product.epilogue.roots), "output")
    axes |= {form: side for side, factor in zip(_SIDES, product.factors, strict=True) for form in _factor_forms(factor)}
    placed = [
        host(
            f"place_forms({name}_axes, extent, forms)",
            forms=build.join(*(stage.form(lowering, form) for form in forms)),
        )
        for name, forms in groupby(lowering.geometry.forms, axes.__getitem__)
    ]
    host.let("placed", build.join(*placed))
    options = {
        "RANK": "8",
        "VEC": "vec",
        "SWAP": "swap",
        "ROWS": "height",
        "COLUMNS": "width",
        "SLAB": "slab if gpu else 0",
        "PANEL": "panel",
    }
    stage.launch(kernel, "across * down * size(batch)", "group", options, nest, "placed")
