"""Lowers a stencil twice for one kernel: for a vector in its interior, and for one point anywhere."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from opkiln.host.intrinsics import strides
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.expressions import Const, Expr, Index, Reduce, Tensor, integer, walk
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block
from opkiln.ir.prover import Prover
from opkiln.passes.analysis.access import can_raise, loads, roots
from opkiln.passes.analysis.cost import work
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import replacing, rewrite
from opkiln.passes.ownership import uses
from opkiln.schedules.lowering.affine import Linear
from opkiln.schedules.lowering.blocks import BlockLowering
from opkiln.schedules.lowering.nodes import Access, Limit, Lowered
from opkiln.schedules.routines.geometry import lay_out
from opkiln.schedules.routines.lanes import Lanes, closed
from opkiln.schedules.stage import Lowering
from opkiln.schedules.stencils.borders import Interior, interior_of
from opkiln.schedules.stencils.narrow_integers import Narrower
from opkiln.schedules.stencils.sharing import with_shared_columns
from opkiln.schedules.stencils.unrolling import unrolled, without_names

_MOST_NODES = 1500
_MOST_ROWS = 8


class Spaced(Access):
    """Its lanes are `step` elements apart. It lies `by` past the start of its run, whose affine and terms it has."""

    step: int
    by: int


@dataclass(frozen=True, eq=False)
class StencilLowering(Lowering):
    inside: Lowered
    border: Lowered
    lanes: Lanes
    # Whether the lanes run through the last two indices, as through a row of pixels and their channels.
    is_joined: bool
    # How many rows the interior's routine writes, which share most of their taps; and its work for each point.
    rows: int
    work: float


def lower_stencil(block: Block, shapes: Shapes, reserved: frozenset[str]) -> StencilLowering | None:
    """None unless the block has taps along its last index."""
    if not block.indices or block.indices[-1].vector:
        return None
    border = without_names(block)
    interior = interior_of(flat := unrolled(border), shapes, along=2)
    if not (is_joined := _has_plain_channels(interior)):
        interior = interior_of(flat, shapes, along=1)
    if any(not load.proved and not load.subscript.loads for load in loads(interior.block)):
        interior = interior_of(flat, shapes, along=len(block.indices))
    nodes = list(walk(*roots(interior.block)))
    has_loops = any(node.binds and node.loads for node in nodes)
    # The stencil schedule serves loops well, unless their subscripts have borders.
    if can_raise(*nodes) or len(nodes) > _MOST_NODES or (has_loops and not interior.had_borders):
        return None
    tile, rows = _with_next_rows(interior.block, is_joined)
    lowering = _Lowering(tile, is_joined)
    inside = lowering.inside()
    lanes = lowering.lanes(inside)
    is_dense = all(isinstance(each.place, Spaced) and each.place.step == 1 for each in inside.writes)
    if not is_dense or lanes is None or not lowering.gains(interior, inside):
        return None
    anywhere = lowering.anywhere(border)
    margins = (Limit(Linear(border.indices).add(margin).affine) for margin in interior.margins or (ZERO,))
    whole = replace(
        anywhere,
        writes=(*inside.writes, *anywhere.writes),
        limits=tuple(margins),
        guards=lowering.guards,
        interior_is_safe=True,
    )
    return StencilLowering(
        whole, lay_out(whole, reserved), inside, anywhere, lanes, is_joined, rows, work(*roots(tile)) / rows
    )


def _with_next_rows(block: Block, is_joined: bool) -> tuple[Block, int]:
    """The block for some rows at once. Two must save a quarter of the reads, and each doubling a sixth of the work."""
    block = block if is_joined else with_shared_columns(block)
    rows = 1
    while (
        rows < _MOST_ROWS and len(block.indices) >= 2 + is_joined and not (row := block.indices[-2 - is_joined]).vector
    ):
        below = rewrite(block, replacing({row: build.add(row, integer(rows))}), block.indices)
        both = replace(block, stores=(*block.stores, *below.stores))
        gains = (
            2 * len(loads(both)) <= 3 * len(loads(block))
            if rows == 1
            else 3 * work(*roots(both)) <= 5 * work(*roots(block))
        )
        if not gains or (rows > 1 and len(list(walk(*roots(both)))) > _MOST_NODES):
            break
        block, rows = both, 2 * rows
    return block, rows


def _has_plain_channels(interior: Interior) -> bool:
    """Whether the last two indices only ever end a subscript together, the last one as it is."""
    block = interior.block
    if len(block.indices) < 2 or block.indices[-2].vector:
        return False
    column, channel = block.indices[-2:]
    places = [subscript for _, subscript in uses(block) if subscript.free & {column, channel}]
    for *before, first, last in ([ZERO, *build.items(each)] for each in places):
        is_plain = last is channel and not first.vector and _slope(first, column) == 1 and channel not in first.free
        if not is_plain or any(each.free & {column, channel} for each in before) or first.loads:
            return False
    rest = (build.substitute(root, dict.fromkeys(places, build.EMPTY)) for root in roots(block))
    masked = any(not load.proved for load in loads(block) if load.subscript in places)
    return not masked and not any(each.free & {column, channel} for each in rest) and not _limited(interior, channel)


def _limited(interior: Interior, index: Index) -> bool:
    return any(index in margin.free for margin in interior.margins)


def _slope(value: Expr, index: Index) -> int | None:
    """How far a value moves with an index, if it is affine in that."""
    linear = Linear((index,)).add(value)
    weight = linear.weights.get(index, ZERO)
    return int(weight.value) if isinstance(weight, Const) and not any(index in n.free for n in linear.terms) else None


class _Lowering(BlockLowering):
    def __init__(self, block: Block, is_joined: bool) -> None:
        super().__init__(block, None, fast=False)
        self._is_joined, self._is_inside = is_joined, True
        self._along = set(block.indices[-1 - is_joined :])
        self._dense: dict[Tensor, dict[Expr, None]] = defaultdict(dict)
        # What differs from lane to lane; and whether some access goes against the lanes' grain.
        self._sources: set[Expr] = set()
        self._is_awkward = False

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(
            Guard(build.all_of(tests), f"the rows of {n.name} are not dense") for n, tests in self._dense.items()
        )

    def inside(self) -> Lowered:
        lowered, narrower = self.run(None, {}), Narrower(self._names)
        return replace(
            lowered, writes=tuple(replace(each, value=narrower.visit(each.value)) for each in lowered.writes)
        )

    def anywhere(self, block: Block) -> Lowered:
        self._block, self._is_inside, self._done = block, False, {}
        return self.run(None, {})

    def lanes(self, inside: Lowered) -> Lanes | None:
        return None if self._is_awkward else closed(list(walk(*inside.roots)), "outer", self._sources, ())

    def gains(self, interior: Interior, inside: Lowered) -> bool:
        """Whether the other kernels would gather its taps, or take each of several for a tensor of its own."""
        nodes = list(walk(*inside.roots))
        places = {write.place for write in inside.writes}
        taps = max(Counter(n.affine for n in nodes if isinstance(n, Spaced) and n not in places).values(), default=0)
        if interior.had_borders and any(_limited(interior, index) for index in self._along):
            return taps > 1 or any(isinstance(node, Reduce) for node in nodes)
        # A weight for each channel is no tap.
        columns = {(load.tensor, build.items(load.subscript)[-1 - self._is_joined :]) for load in loads(interior.block)}
        return taps > 2 and max(Counter(tensor for tensor, _ in columns).values(), default=0) > 2

    def _position(self, value: Expr, name: str) -> Expr:
        position = super()._position(value, name)
        if self._is_inside and value.free & self._along:
            self._sources.add(position)
        return position

    def _access(self, tensor: Tensor, subscript: Expr, proved: bool) -> Access:
        if not self._is_inside or not subscript.free & self._along:
            return super()._access(tensor, subscript, proved)
        parts = build.items(subscript)
        step = 1 if self._is_joined else self._step(parts)
        if step not in (1, 2) or not proved or tensor.optional:
            access = super()._access(tensor, subscript, proved)
            self._sources.add(access.position)
            # Lanes may gather, but not run along another axis of a tensor, or with a mask.
            self._is_awkward |= self._is_joined or not any(n.free & self._sources for n in access.terms)
            return access
        offsets = [0 if part.vector or part.loads else _literal_offset(part) for part in parts]
        moved = (
            collected(build.sub(part, integer(by))) if by else part for part, by in zip(parts, offsets, strict=True)
        )
        start = super()._access(tensor, build.join(*moved), proved)
        *outer, last = (_stride(tensor, subscript, axis) for axis in range(len(parts)))
        pairs = [(integer(by), self.lower(stride)) for by, stride in zip(offsets[:-1], outer, strict=True) if by]
        terms, factors = (*start.terms, *(n for n, _ in pairs)), (*start.factors, *(n for _, n in pairs))
        self._dense[tensor][apply("eq", last, ONE)] = None
        if self._is_joined:
            self._dense[tensor][apply("eq", outer[-1], self._outer[-1].extent)] = None
        self._sources.add(start.position)
        return Spaced(tensor.type, tensor, start.affine, terms, factors, start.mask, step, offsets[-1])

    def _step(self, parts: tuple[Expr, ...]) -> int | None:
        """How far a subscript moves along a dense row from lane to lane, if it does nothing else."""
        *before, last = parts
        is_alone = not last.vector and not last.loads and not any(part.free & self._along for part in before)
        return _slope(last, self._outer[-1]) if is_alone else None


def _literal_offset(part: Expr) -> int:
    """What is added to the rest of an affine subscript."""
    linear = Linear(()).add(part)
    if not all(isinstance(term, Index) for term in linear.terms):
        return 0
    offset = Prover().constant(linear.constant) or 0
    return offset if abs(offset) < 1 << 20 else 0


def _stride(tensor: Tensor, subscript: Expr, item: int) -> Expr:
    return apply("element", strides(tensor), build.rank(build.join(*build.items(subscript)[:item])))
