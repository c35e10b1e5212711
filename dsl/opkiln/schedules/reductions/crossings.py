"""Finds the blocks that go over one matrix along its rows and down its columns, as those of a norm's gradient do."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.ir.build import join, select
from opkiln.ir.expressions import TRUE, Expr, Index, Load, Reduce, Tensor, walk
from opkiln.ir.program import Block, Op, Store, blocks
from opkiln.passes.analysis.access import can_raise, commutes, has_repeat, loaded, roots, stored, writers
from opkiln.passes.analysis.conditions import implies
from opkiln.passes.analysis.cost import contractions, fits, is_heavy, reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.analysis.sweeps import misplaced_nested, sweep_index
from opkiln.passes.editing import replacing, zero
from opkiln.passes.forwarding import forward
from opkiln.passes.sharing import shared
from opkiln.schedules.lowering.multiply_adds import settle_products
from opkiln.schedules.lowering.nodes import ColumnSum

# A work-item has a row of each, in registers or on its stack.
_MOST_SUMS = 4


@dataclass(frozen=True)
class Crossing:
    """One `block` that does the work of an op's blocks at these `places`. Each store is made if its mask holds."""

    places: range
    block: Block
    masks: tuple[Expr, ...]


def gather_crossings(op: Op) -> tuple[Op, list[Crossing]]:
    """Also gives the op with the blocks of each side by side."""
    if op.inout or has_repeat(op):
        return op, []
    body, shapes, found = blocks(op.body), Shapes(op), list[Crossing]()
    for rows in filter(_takes_rows, list(body)):
        done = found[-1].places.stop if found else 0
        if rows in body[done:] and (gathered := _Gatherer(body, done, rows, shapes).run()):
            body, crossing = gathered
            found.append(crossing)
    # A call takes either the one block or the others, so each way has its own multiply-adds.
    others = [each for n, each in enumerate(body) if not any(n in crossing.places for crossing in found)]
    settled = (
        blocks(settle_products(replace(op, body=(*(each.block for each in found), *others))).body) if found else []
    )
    return replace(op, body=tuple(body)), [replace(each, block=new) for each, new in zip(found, settled, strict=False)]


def column_sums(*exprs: Expr) -> list[ColumnSum]:
    return [node for node in walk(*exprs) if isinstance(node, ColumnSum)]


def _is_plain(block: Block) -> bool:
    if any(type(each) is not Store or each.subscript is not join(*block.indices) for each in block.stores):
        return False
    return not (any(each.scatter for each in block.stores) or can_raise(*roots(block)) or contractions(*roots(block)))


def _takes_rows(block: Block) -> bool:
    return len(block.indices) > 1 and not block.indices[-1].vector and _is_plain(block)


class _Gatherer:
    """Takes blocks from `first` on into the one that writes the `rows`."""

    def __init__(self, body: list[Block], first: int, rows: Block, shapes: Shapes) -> None:
        self._body, self._first, self._rows, self._shapes = body, first, rows, shapes
        self._place = body.index(rows, first)
        self._members = {self._place}
        self._writers = writers(tuple(body))

    def run(self) -> tuple[list[Block], Crossing] | None:
        body, rows = self._body, self._rows
        fused, masks = rows, (TRUE,) * len(rows.stores)
        for n in range(self._first, len(body)):
            if (stores := self._down_columns(n)) and (longer := self._with_sums(fused, stores, n)):
                fused, masks = longer, (*masks, *[TRUE if body[n].when is rows.when else body[n].when] * len(stores))
                self._members.add(n)
        if fused is rows:
            return None
        for n in reversed(range(self._first, self._place)):
            if self._is_statistic(n) and _is_by_rows(whole := shared(forward([body[n]], fused, self._shapes))):
                fused = whole
                self._members.add(n)
        before = [each for n, each in enumerate(body[: self._place]) if n not in self._members]
        after = [each for n, each in enumerate(body) if n > self._place and n not in self._members]
        members = [body[n] for n in sorted(self._members)]
        if not _is_by_rows(fused):
            return None
        return [*before, *members, *after], Crossing(range(len(before), len(before) + len(members)), fused, masks)

    def _can_join(self, n: int) -> bool:
        low, high = sorted((n, self._place))
        return commutes(self._body[n], (self._body[m] for m in range(low + 1, high) if m not in self._members))

    def _is_only_writer(self, block: Block) -> bool:
        is_whole = all(self._shapes.whole(block, store) for store in block.stores)
        return is_whole and all(each.role == "temp" and len(self._writers[each]) == 1 for each in stored(block))

    def _is_statistic(self, n: int) -> bool:
        """Whether a block computes something for each row, which only the members read."""
        block, rows = self._body[n], self._rows
        readers = {m for m, each in enumerate(self._body) if loaded(each) & stored(block)}
        if n in self._members or not (readers and readers <= self._members and self._spans_rows(block.indices)):
            return False
        return _is_plain(block) and self._is_only_writer(block) and implies(rows.when, block.when) and self._can_join(n)

    def _spans_rows(self, indices: tuple[Index, ...]) -> bool:
        outer = self._rows.indices[:-1]
        extents = (join(*(index.extent for index in each)) for each in (indices, outer))
        return self._shapes.same(*extents) and self._shapes.divide(join(*outer), indices) is not None

    def _down_columns(self, n: int) -> tuple[Store, ...]:
        """A block's stores in the indices of the rows' block, if its long loops are sums over those rows."""
        block, rows = self._body[n], self._rows
        *outer, column = rows.indices
        if len(block.indices) != 1 or block.indices[0].vector or not implies(block.when, rows.when):
            return ()
        if not (self._shapes.same(block.indices[0].extent, column.extent) and _is_plain(block) and self._can_join(n)):
            return ()
        long = list(filter(is_heavy, reductions(*roots(block))))
        sums = [each for each in long if isinstance(each, Reduce) and self._is_column_sum(each, block)]
        if not sums or sums != long:
            return ()
        reads_results = n > self._place and bool(loaded(block) & stored(rows)) and self._is_only_writer(rows)
        if not (reads_results or _matrices(*sums) & _matrices(*roots(rows))):
            return ()

        values: dict[Expr, Expr] = {block.indices[0]: column}
        for each in sums:
            own = dict[Expr, Expr](zip(each.indices, self._shapes.cut(join(*outer), each.indices), strict=True))
            term = select(block.when, select(each.condition, each.term, zero(each.type)), zero(each.type))
            values[each] = ColumnSum(each.type, replacing({block.indices[0]: column, **own})(term))
        change = replacing(values)
        moved = replace(
            rows, stores=tuple(Store(each.tensor, join(column), change(each.value)) for each in block.stores)
        )
        if reads_results:
            moved = forward([rows], moved, self._shapes, (each for each in self._body if each is not block))
        return moved.stores

    def _is_column_sum(self, node: Reduce, block: Block) -> bool:
        is_flat = not any(map(is_heavy, reductions(*node.children)))
        is_real = node.kind == "sum" and node.type.always("float")
        return is_real and is_flat and node.free == set(block.indices) and self._spans_rows(node.indices)

    def _with_sums(self, fused: Block, stores: tuple[Store, ...], n: int) -> Block | None:
        longer = replace(fused, stores=(*fused.stores, *stores))
        sums = column_sums(*roots(longer))
        # What is done with a sum is done once for each column, after all the rows.
        rest = replacing({each: zero(each.type) for each in sums})
        is_apart = not (loaded(longer) & stored(longer) or stored(fused) & stored(self._body[n]))
        if not is_apart or any(rest(each.value).free - {fused.indices[-1]} for each in stores):
            return None
        is_alike = len(sums) <= _MOST_SUMS and len({each.type for each in sums}) == 1
        return shared(longer) if is_alike and all(column_sums(each.value) for each in stores) else None


def _matrices(*exprs: Expr) -> set[Tensor]:
    return {node.tensor for node in walk(*exprs) if isinstance(node, Load) and len(node.free) > 1}


def _is_by_rows(block: Block) -> bool:
    is_placed = sweep_index(block) is block.indices[-1] and not misplaced_nested(block)
    return is_placed and fits(*roots(block)) and not loaded(block) & stored(block)
