"""Searches for the element of a given rank, where a spec counts ranks by comparisons, as elements of a sorted row."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from opkiln.ir.build import ONE, ZERO, add, all_of, apply, convert, items, join, rewriter, select, sub, substitute
from opkiln.ir.collectives import Sorted
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import (
    TRUE,
    Apply,
    Const,
    Convert,
    Expr,
    Index,
    Load,
    Reduce,
    Widen,
    integer,
    new_index,
    walk,
)
from opkiln.ir.program import Block, Op, Require, blocks
from opkiln.ir.prover import Prover, largest
from opkiln.ir.types import I32, INT, Scalar
from opkiln.passes.analysis.access import can_raise, counters, loaded, mentions, roots, stored, writers
from opkiln.passes.analysis.conditions import both, needed
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.filters import COMBINATIONS, Loop, is_long, of_no_terms, unfiltered
from opkiln.passes.analysis.ranks import Rank, Weights, as_rank
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Temps, each_block, replacing, rewrite, unproved
from opkiln.passes.replacements import Replacement, at_most_i32, axes, clamped, with_replacements


def select_by_rank(op: Op) -> Op:
    finder = _Finder(op)
    body = each_block(op.body, finder.replaced)
    return replace(op, steps=(*op.steps, *dict.fromkeys(finder.limits)), body=body)


def as_sort(block: Block) -> Sorted | None:
    """Its one `Sorted`, if the block has no other loop, and an index of its own for the rank."""
    found = [node for node in walk(*roots(block)) if isinstance(node, Sorted)]
    if len(found) != 1 or found[0].free != set(block.indices) or found[0].rank in found[0].key.free:
        return None
    is_plain = set(reductions(*roots(block))) <= set(reductions(found[0].key)) and found[0].rank in block.indices
    return found[0] if is_plain and not any(store.scatter or store.indirect for store in block.stores) else None


class _Finder:
    def __init__(self, op: Op) -> None:
        self._temps, self._shapes, self._counters = Temps(op), Shapes(op), counters(op.body)
        self._blocks, self._writers = blocks(op.body), writers(op.body)
        self._requirements = [step.condition for step in op.steps if isinstance(step, Require)]
        self.limits: list[Require] = []

    def _is_proved(self, *conditions: Expr) -> bool:
        return Prover().assuming(self._requirements).unproved(*conditions) is TRUE

    def replaced(self, block: Block) -> list[Block]:
        (block,) = with_replacements(block, partial(self._find, block))
        before: list[Block] = []
        while not as_sort(block) and (node := next((n for n in walk(*roots(block)) if isinstance(n, Sorted)), None)):
            # Only as many ranks as the block can ask for need be found.
            length, most = node.index.extent, largest(add(node.rank, ONE))
            is_bounded = most is not None and not mentions(most, self._counters)
            rank = new_index("rank", clamped(most, length) if most and is_bounded else length)
            rows = axes(node.key.free - {node.index}, block)
            need = needed(roots(block), {node}.__contains__, known=lambda test: test.on_host)
            value = convert(replace(node, rank=rank), I32)
            temp, producer = self._temps.compute("order", [*rows, rank], value, both(block.when, need))
            before.append(producer)
            place = clamped(Load(I32, temp, join(*rows, node.rank), False), sub(length, ONE))
            block = rewrite(block, replacing({node: place}))
        if (node := as_sort(block)) and self._is_proved(apply("lt", node.rank, node.index.extent)):
            known = apply("le", ZERO, node), apply("lt", node, node.index.extent)
            block = rewrite(block, rewriter(lambda each: TRUE if each.rebuilt(bare) in known else each))
        return [*before, block]

    def _find(self, original: Block, node: Loop, _: Block, when: Expr) -> Replacement | None:
        """One element has each rank, so the loop has that one term."""
        loop, tests = unfiltered(node)
        if not isinstance(loop, Reduce) or len(loop.indices) > 1 or not is_long(node) or can_raise(*tests):
            return None
        (index,) = loop.indices
        for test in tests:
            sides = test.operands if isinstance(test, Apply) and test.operation == "eq" else ()
            for counted, wanted in zip(sides, map(_unconverted, sides[::-1]), strict=True):
                if wanted.type != INT or index in wanted.free or mentions(join(when, index), self._counters):
                    continue
                counted, offset = _offset(self._definition(counted, original))
                rank, wanted = as_rank(self._definition(counted, original), self._shapes), sub(wanted, offset)
                found = _sorted(rank, wanted) if rank and rank.element is index else None
                if found is None or can_raise(found.key) or mentions(join(*found.free), self._counters):
                    continue
                self.limits += at_most_i32(index.extent, "a sort of {} elements", when)
                bounds = apply("le", ZERO, found.rank), apply("lt", found.rank, index.extent)
                passes = [each for each in bounds if not self._is_proved(each)] + [n for n in tests if n is not test]
                value = select(all_of(passes), loop.term if loop.kind in COMBINATIONS else index, of_no_terms(loop))
                # A row with no elements has none to read.
                value = value if self._is_proved(*bounds) else unproved(value, [index])
                return Replacement([], substitute(value, {index: found}))
        return None

    def _definition(self, value: Expr, reader: Block) -> Expr:
        """What a value was before a temp took it, if nothing that it reads can have changed since."""
        value = _unconverted(value)
        if not isinstance(value, Load) or value.tensor.role != "temp" or len(self._writers[value.tensor]) != 1:
            return value
        (writer,) = self._writers[value.tensor]
        store = next(store for store in writer.stores if store.tensor is value.tensor)
        first, last = self._blocks.index(writer), self._blocks.index(reader)
        since = self._blocks[first:] if self._counters else self._blocks[first:last]
        if (
            first >= last
            or any(loaded(writer) & stored(each) for each in since)
            or mentions(store.value, self._counters)
        ):
            return value
        parts = self._shapes.divide(value.subscript, items(store.subscript))
        if parts is None or not value.proved or not self._shapes.whole(writer, store):
            return value
        return _unconverted(substitute(store.value, dict(zip(items(store.subscript), map(bare, parts), strict=True))))


def _sorted(rank: Rank, wanted: Expr) -> Sorted | None:
    """The element whose count is `wanted`, if the counts are those of a stable sort."""
    if not all(map(_is_total, rank.cases.values())):
        return None
    # Negating the keys turns the order of numbers round, and leaves NaN the largest.
    negates = rank.where(lambda each: None if each.nan is None else each.number[-1] != each.number[-2])
    key = select(apply("and", negates, rank.may_be_nan), apply("neg", rank.key), rank.key)
    descending = rank.where(lambda each: each.number[-1] == 1)
    return Sorted(INT, rank.element, key, descending, sub(wanted, rank.by_case(lambda each: each.number[2])))


def _is_total(weights: Weights) -> bool:
    smaller, before, own, after, larger, nans = weights.number
    return smaller != larger and (before, after) == (1, 0) and weights.nan in (None, (1 - nans, 1, own, 0))


def _offset(value: Expr) -> tuple[Expr, Expr]:
    """A count, and what is added to it to make it start from another number."""
    match value:
        case Apply(operation="add" | "sub" as operation, operands=(count, Const(value=0 | 1 as number))):
            return count, integer(number if operation == "add" else -number)
    return value, ZERO


def _unconverted(value: Expr) -> Expr:
    """Without the conversions that leave a rank, and whether an `int` equals one, as they are."""
    value = bare(value)
    if not isinstance(value, Convert | Widen) or not value.value.type.always("integer"):
        return value
    bits = min(64 if each is Scalar.INT else each.bits * (each.kind == "integer") for each in value.type.scalars)
    is_rank = isinstance(bare(_offset(bare(value.value))[0]), Reduce | Load | Index | Convert | Widen)
    return _unconverted(value.value) if bits >= (32 if is_rank else 64) else value
