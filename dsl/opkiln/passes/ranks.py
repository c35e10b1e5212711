"""Counts of the elements of a row that compare in some way with each of them, by binary searches in the sorted row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from opkiln.ir.build import ONE, ZERO, add, all_of, any_of, apply, convert, join, mul, select, sub, substitute
from opkiln.ir.collectives import Sorted
from opkiln.ir.expressions import (
    FALSE,
    Const,
    Expr,
    Fold,
    Index,
    Load,
    Reduce,
    Tensor,
    integer,
    new_accumulator,
    new_index,
)
from opkiln.ir.program import Block, Op, Require
from opkiln.ir.types import I32, INT
from opkiln.passes.analysis.access import counters, mentions
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.equivalence import pattern
from opkiln.passes.analysis.filters import Loop, is_long
from opkiln.passes.analysis.ranks import Rank, Weights, as_rank
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Temps, each_block, recall
from opkiln.passes.replacements import Replacement, at_most_i32, axes, unless_empty, with_replacements


def count_by_sorting(op: Op) -> Op:
    finder = _Finder(op)
    body = each_block(op.body, finder.replaced)
    return replace(op, steps=(*op.steps, *dict.fromkeys(finder.limits)), body=body)


class _Finder:
    def __init__(self, op: Op) -> None:
        self._temps, self._shapes, self._counters = Temps(op), Shapes(op), counters(op.body)
        self._sorts: dict[object, tuple[Tensor, Tensor]] = {}
        self.limits: list[Require] = []

    def replaced(self, block: Block) -> list[Block]:
        self._sorts = {}
        return with_replacements(block, self._find)

    def _find(self, node: Loop, block: Block, when: Expr) -> Replacement | None:
        rank = as_rank(node, self._shapes) if is_long(node) else None
        if rank is None or mentions(join(when, *node.free), self._counters):
            return None
        key, element, blocks = rank.key, rank.element, []
        when = unless_empty(when, block, key)
        rows, known = axes(key.free - {element}, block), (pattern(key), element, when)
        if known not in self._sorts:
            self.limits += at_most_i32(element.extent, "a sort of {} elements", when)
            place = new_index("place", element.extent)
            source = Sorted(INT, element, key, FALSE, place)
            order, ordering = self._temps.compute("order", [*rows, place], convert(source, I32), when)
            keys, keeping = self._temps.compute("keys", [*rows, place], substitute(key, {element: source}), when)
            blocks.append(replace(ordering, stores=(*ordering.stores, *keeping.stores)))
            self._sorts[known] = order, keys
        value = _counted(rank, rows, *self._sorts[known])
        # Where the NaNs start is the same for a whole row.
        for search in (each for each in reductions(value) if element not in each.free):
            temp, producer = self._temps.compute("numbers", rows, search, when)
            blocks.append(producer)
            value = substitute(value, {search: recall(temp, join(*rows), I32, True)})
        return Replacement(blocks, convert(value, node.type))


def _counted(rank: Rank, rows: list[Index], order: Tensor, keys: Tensor) -> Expr:
    """Each kind of element is a stretch of the sorted row. The count changes where the weight does."""
    key, length = rank.key, rank.element.extent

    def is_nan(value: Expr) -> Expr:
        return all_of((rank.may_be_nan, apply("ne", value, value)))

    def goes_before(a: Expr, b: Expr) -> Expr:
        return any_of((apply("lt", a, b), all_of((is_nan(b), apply("eq", a, a)))))

    def search(test: Callable[[Expr, Expr], Expr]) -> Expr:
        def at(place: Expr) -> Expr:
            source = convert(Load(I32, order, join(*rows, place), False), INT)
            return test(recall(keys, join(*rows, place), key.type, False), source)

        return _leading(length, at)

    def not_larger(other: Expr, _: Expr) -> Expr:
        return apply("not", goes_before(key, other))

    def earlier(other: Expr, source: Expr) -> Expr:
        return any_of((goes_before(other, key), all_of((not_larger(other, source), apply("lt", source, rank.element)))))

    own = search(earlier)
    ends = (
        search(lambda other, _: goes_before(other, key)),
        own,
        add(own, Const(I32, 1)),
        search(not_larger),
        search(lambda other, _: apply("eq", other, other)),
        convert(length, I32),
    )
    terms = []
    for number, end in enumerate(ends):
        of_nan, of_number = (rank.by_case(partial(_change, number, nan)) for nan in (True, False))
        if of_nan is not ZERO or of_number is not ZERO:
            weight = of_number if of_nan is of_number else select(is_nan(key), of_nan, of_number)
            terms.append(end if weight is ONE else mul(convert(weight, I32), end))
    return reduce(add, terms) if terms else Const(I32, 0)


def _change(number: int, is_nan: bool, weights: Weights) -> int | None:
    """How much more the stretch of this number weighs than the next. The NaNs that equal one end with the row."""
    if not is_nan:
        row = (*weights.number, 0)
    else:
        row = (*weights.nan, *[weights.nan[-1]] * 2, 0) if weights.nan else (*weights.number, 0)
    return row[number] - row[number + 1]


def _leading(length: Expr, passes: Callable[[Expr], Expr]) -> Expr:
    """How many places pass a test, if those come first."""
    shift = new_index("shift", integer(31))
    bits = Reduce(INT, "sum", (shift,), ONE, apply("lt", ZERO, apply("shr", length, shift)))
    bit, found = new_index("bit", bits), new_accumulator("found", I32)
    last = add(found, sub(apply("shl", Const(I32, 1), convert(sub(sub(bits, ONE), bit), I32)), Const(I32, 1)))
    goes_on = all_of((apply("lt", last, convert(length, I32)), passes(convert(last, INT))))
    return Fold(I32, bit, found, Const(I32, 0), select(goes_on, add(last, Const(I32, 1)), found))
