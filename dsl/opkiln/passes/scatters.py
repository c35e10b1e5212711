"""Reductions over the terms whose key is an index, as `sum(x[k] for k in K if key[k] == j)` is, in linear time.

Instead of every `j` looking through all `k`, every `k` goes to its own `j`. A count, or a sum or an extreme in 32-bit
integers, is the same in any order, so those terms go there at once. The others are sorted by their keys, stably, and
each `j` then reduces its own stretch; or a CPU takes them in their order into a table. In any case,
 a call gives the same bits every time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from opkiln.ir.build import (
    ONE,
    ZERO,
    add,
    all_of,
    apply,
    convert,
    join,
    mul,
    select,
    sub,
    substitute,
    unravelled,
)
from opkiln.ir.collectives import ON_CPU, Accumulation, Addition, Sorted, SortedKey
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Convert,
    Expr,
    Index,
    Load,
    Reduce,
    Tensor,
    integer,
    new_index,
)
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block, Op, Require, Store
from opkiln.ir.types import I32, I64, INT, TRUTH, Scalar, derive
from opkiln.passes.analysis.access import can_raise, counters, mentions
from opkiln.passes.analysis.conditions import both, negate
from opkiln.passes.analysis.cost import loop_indices
from opkiln.passes.analysis.equivalence import pattern
from opkiln.passes.analysis.filters import COMBINATIONS, Loop, filtered, is_long, is_one, of_no_terms, over, unfiltered
from opkiln.passes.analysis.prefixes import suits_lanes
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Temps, each_block, recall
from opkiln.passes.replacements import Replacement, at_most, at_most_i32, axes, clamped, unless_empty, with_replacements

_NOTHING = Const(I32, Scalar.I32.limits[0])
# For so few bins, it is faster to look through all terms for each.
_FEW_BINS = 4
# For so few columns that share their keys, it is faster to go through the keys for each than to sort them.
_FEW_COLUMNS = 8
# Up to here, an f32 tells all whole numbers apart.
_EXACT_IN_FLOATS = 1 << 24
# The terms of a bin that has many are reduced in pieces of this length, side by side.
_PIECE = integer(256)


@dataclass(frozen=True)
class _Match:
    """The test `key == target + offset`, where `target` takes each value from 0 up to `size` for some free indices."""

    key: Expr
    target: Expr
    size: Expr
    offset: Expr


@dataclass(frozen=True)
class _Scatter:
    """A `loop` with no filter, and its tests: those that need no target, in their order, and the `late` ones."""

    loop: Loop
    early: list[tuple[Expr, _Match | None]]
    late: list[Expr]
    block: Block
    when: Expr

    @property
    def searched(self) -> tuple[Index, ...]:
        return loop_indices(self.loop)

    @property
    def matches(self) -> list[_Match]:
        return [match for _, match in self.early if match]

    @property
    def targets(self) -> frozenset[Expr]:
        return frozenset[Expr]().union(*(match.target.free for match in self.matches))

    @property
    def count(self) -> Expr:
        return apply("size", join(*(index.extent for index in self.searched)))

    @property
    def bins(self) -> Expr:
        return reduce(mul, (match.size for match in self.matches))

    @property
    def target(self) -> Expr:
        return reduce(lambda high, match: add(mul(high, match.size), match.target), self.matches, ZERO)

    def bin(self, otherwise: Expr) -> Expr:
        """Each term's bin as an i32, if it has one. A key is evaluated only behind the tests before it."""
        passed, ordinal = list[Expr](), None
        for test, match in self.early:
            if match is None:
                passed.append(test)
                continue
            key = _as_number(match)
            passed += [apply("le", Const(key.type, 0), key), apply("lt", key, convert(match.size, key.type))]
            own = convert(key, I32)
            ordinal = own if ordinal is None else add(mul(ordinal, convert(match.size, I32)), own)
        assert ordinal is not None
        return select(all_of(passed), ordinal, convert(otherwise, I32))

    def rows(self, *values: Expr) -> list[Index]:
        return axes(frozenset[Expr]().union(*(each.free for each in values)) - set(self.searched), self.block)


@dataclass(frozen=True)
class _Groups:
    """The terms' ordinals in the `order` of their `bins`, and where each bin starts and ends among them."""

    order: Tensor
    bins: Tensor
    ends: Tensor


def scatter_reductions(op: Op) -> Op:
    finder = _Finder(op)
    body = each_block(op.body, finder.replaced)
    return replace(op, steps=(*op.steps, *dict.fromkeys(finder.limits)), body=body)


class _Finder:
    def __init__(self, op: Op) -> None:
        self._temps, self._shapes, self._counters = Temps(op), Shapes(op), counters(op.body)
        self._groups: dict[object, _Groups] = {}
        # While it tries tables: the host conditions under which each one pays.
        self._narrow: list[Expr] | None = None
        self.limits: list[Require] = []

    def replaced(self, block: Block) -> list[Block]:
        """A CPU is faster with a table of all bins than with a sort, unless many columns share the keys."""
        self._groups, self._narrow = {}, None
        by_sorting = with_replacements(block, self._find)
        if not self._groups:
            return by_sorting
        self._groups, self._narrow = {}, []
        by_tables = with_replacements(block, self._find)
        if not self._narrow:
            return by_sorting
        suits = all_of((ON_CPU, *dict.fromkeys(self._narrow)))
        ways = (suits, by_tables), (negate(suits), by_sorting)
        return [replace(each, when=all_of((each.when, test))) for test, blocks in ways for each in blocks]

    def _find(self, node: Loop, block: Block, when: Expr) -> Replacement | None:
        scatter = self._scatter(node, block, when) if is_long(node) else None
        if scatter is None:
            return None
        loop, searched = scatter.loop, set(scatter.searched)
        outer = all_of(scatter.late)
        if isinstance(loop, Reduce) and not outer.free & searched and not loop.term.free & scatter.targets:
            if loop.kind in ("max", "min") and (found := self._extreme(scatter, loop, outer)):
                return found
            is_small = loop.kind == "sum" and loop.type.table in ((Scalar.I32,), (Scalar.U32,))
            in_rows = loop.term.free <= scatter.bin(ZERO).free | searched
            is_plain = in_rows and suits_lanes(loop.term)
            if (_is_count(loop) or is_small) and is_plain and not (scatter.late and can_raise(loop)):
                return self._histogram(scatter, loop, outer)
        each_term = [test for test in scatter.late if test.free & searched]
        shared = filtered(loop, each_term)
        if not isinstance(shared, Reduce) or shared.kind not in COMBINATIONS or shared.free & scatter.targets:
            return self._grouped(scatter, None)
        if each_term != scatter.late and can_raise(shared):
            return self._grouped(scatter, None)
        is_tabled = self._narrow is not None and shared.type != TRUTH and suits_lanes(shared.term, shared.condition)
        found = self._tabled(scatter, shared) if is_tabled else self._grouped(scatter, shared)
        outer = all_of(test for test in scatter.late if test not in each_term)
        return replace(found, value=select(outer, found.value, of_no_terms(loop)))

    def _scatter(self, node: Loop, block: Block, when: Expr) -> _Scatter | None:
        searched = set(loop_indices(node))
        if not all(index.extent.on_host for index in searched):
            return None
        loop, tests = unfiltered(node)
        tests, exact = _on_integers(tests, searched)
        matches: dict[Expr, _Match] = {}
        targets, keys = set[Expr](), set[Expr]()
        for test in tests:
            match = self._match(test, searched, node.free)
            if match and not match.target.free & (targets | keys | match.key.free) and not match.key.free & targets:
                matches[test] = match
                targets |= match.target.free
                keys |= match.key.free
        if not matches or mentions(join(when, *searched, *node.free), self._counters):
            return None
        # A test that has indices which the keys lack would multiply the work of sorting.
        known = (node.free | searched) - targets if can_raise(*tests) or _is_count(loop) else keys | searched
        late = [test for test in tests if test not in matches and not test.free <= known]
        if (late and can_raise(*tests)) or not suits_lanes(*(test for test in tests if test not in late)):
            return None
        early = [(test, matches.get(test)) for test in tests if test not in late]
        scatter = _Scatter(loop, early, late, block, when)
        if isinstance(scatter.bins, Const) and int(scatter.bins.value) <= _FEW_BINS:
            return None
        for index in exact:
            self.limits += at_most(index.extent, _EXACT_IN_FLOATS, "a scatter by floats into {} bins", when)
        return scatter

    def _limit(self, scatter: _Scatter) -> None:
        self.limits += at_most_i32(scatter.count, "a scatter of {} terms", scatter.when)
        self.limits += at_most_i32(scatter.bins, "a scatter into {} bins", scatter.when)

    def _extreme(self, scatter: _Scatter, node: Reduce, outer: Expr) -> Replacement | None:
        """Each term raises the element at its keys."""
        candidates = self._span(_uncast(node.term))
        if node.type.variables or not node.type.always("integer") or (candidates is None and node.type != I32):
            return None
        if can_raise(node.term):
            return None
        if node.type != I32 and candidates is not None:
            self.limits += at_most_i32(candidates, "a search among {} candidates", scatter.when)
        rows = scatter.rows(node.term, *(match.key if match else test for test, match in scatter.early))
        columns = [new_index("slot", match.size) for match in scatter.matches]
        table, fill = self._temps.compute("found", [*rows, *columns], _NOTHING, scatter.when)

        # Each key is evaluated only behind the tests before it, as in the search.
        passed: list[Expr] = []
        keys = []
        for test, match in scatter.early:
            if match:
                key = sub(convert(match.key, INT), match.offset)
                keys.append(select(all_of(passed), key, integer(-1)))
                test = apply("inside", join(key), join(match.size))
            passed.append(test)
        # The smallest value is the one with the largest complement.
        value = convert(node.term, I32)
        value = select(all_of(passed), apply("bit_not", value) if node.kind == "min" else value, _NOTHING)
        raising = Block((*rows, *node.indices), (Store(table, join(*rows, *keys), value, scatter=True),), scatter.when)

        best = Load(I32, table, join(*rows, *(match.target for match in scatter.matches)), True)
        result = convert(apply("bit_not", best) if node.kind == "min" else best, node.type)
        identity = Const(node.type, node.type.table[0].limits[node.kind == "min"])
        return Replacement([fill, raising], select(all_of((outer, apply("ne", best, _NOTHING))), result, identity))

    def _histogram(self, scatter: _Scatter, node: Reduce, outer: Expr) -> Replacement:
        """Each term is added to the element at its keys."""
        self._limit(scatter)
        bin_, none = scatter.bin(integer(-1)), Const(I32, 0)
        amount = Const(I32, 1) if _is_count(node) else convert(node.term, I32)
        amount = select(apply("le", none, bin_), amount, none) if can_raise(amount) else amount
        rows = scatter.rows(bin_)
        table, fill = self._temps.compute("counts", [*rows, new_index("bin", scatter.bins)], none, scatter.when)
        addition = Addition(table, join(*rows, convert(bin_, INT)), amount, scatter=True)
        adding = Block((*rows, *node.indices), (addition,), unless_empty(scatter.when, scatter.block, bin_, amount))
        total = Load(I32, table, join(*rows, scatter.target), True)
        result = (
            convert(total, node.type)
            if node.kind == "sum"
            else apply("ne" if node.kind == "any" else "eq", total, none)
        )
        return Replacement([fill, adding], select(outer, result, of_no_terms(node)))

    def _tabled(self, scatter: _Scatter, loop: Reduce) -> Replacement:
        self._limit(scatter)
        none, bin_ = convert(scatter.bins, I32), scatter.bin(scatter.bins)
        rows, own = scatter.rows(bin_, loop), scatter.rows(bin_)
        columns = apply("size", join(ONE, *(each.extent for each in rows if each not in own)))
        assert self._narrow is not None
        assert loop.kind in ("sum", "prod", "max", "min")
        self._narrow.append(apply("le", columns, integer(_FEW_COLUMNS)))
        nothing, ordinal = of_no_terms(loop), new_index("ordinal", scatter.count)
        table, _ = self._temps.compute("totals", [*rows, new_index("bin", scatter.bins)], nothing)
        term = select(apply("lt", bin_, none), loop.term, nothing) if can_raise(loop.term) else loop.term
        subscript = join(*rows, convert(select(loop.condition, bin_, none), INT))
        subscript, term = (substitute(each, unravelled(scatter.searched, ordinal)) for each in (subscript, term))
        store = Accumulation(table, subscript, convert(term, table.type), scatter=True, kind=loop.kind)
        when = both(unless_empty(scatter.when, scatter.block, subscript, term), apply("lt", ZERO, scatter.bins))
        block = Block((*rows, ordinal), (store,), when)
        # With no terms it does not run.
        total = recall(table, join(*rows, scatter.target), loop.type, True)
        return Replacement([block], select(apply("lt", ZERO, scatter.count), total, nothing))

    def _grouped(self, scatter: _Scatter, shared: Reduce | None) -> Replacement:
        """`shared` is the loop with its filter, if its terms are the same for all bins, and go in any order."""
        self._limit(scatter)
        loop, count, bin_ = scatter.loop, scatter.count, scatter.bin(scatter.bins)
        rows = scatter.rows(bin_)
        outline, variables = pattern(Reduce(I32, "max", scatter.searched, bin_, TRUE))
        blocks: list[Block] = []
        if (groups := self._groups.get((outline, variables, scatter.when))) is None:
            groups, blocks = self._sort(scatter, bin_, rows)
            self._groups[outline, variables, scatter.when] = groups

        def ordinal(place: Expr, proved: bool = True) -> Expr:
            return clamped(Load(I32, groups.order, join(*rows, place), proved), sub(count, ONE))

        def terms(index: Index, place: Expr) -> Loop:
            return over(shared or filtered(loop, scatter.late), index, unravelled(scatter.searched, ordinal(place)))

        start, end = (
            clamped(Load(I32, groups.ends, join(*rows, scatter.target, side), True), count) for side in (ZERO, ONE)
        )
        if shared is None:
            member = new_index("member", apply("max", sub(end, start), ZERO))
            result: Expr = terms(member, add(start, member))
            if isinstance(loop, Reduce) and loop.kind not in COMBINATIONS:
                result = select(apply("lt", result, ZERO), result, ordinal(add(start, result), proved=False))
            return Replacement(blocks, result)

        # A piece that lies within one bin is reduced by itself. The bin takes those, and the terms on either side.
        piece = new_index("piece", apply("floordiv", count, _PIECE))
        opening = mul(piece, _PIECE)
        low, high = (Load(I32, groups.bins, join(*rows, add(opening, at)), True) for at in (ZERO, sub(_PIECE, ONE)))
        is_whole = all_of((apply("eq", low, high), apply("lt", low, convert(scatter.bins, I32))))
        member = new_index("member", select(is_whole, _PIECE, ZERO))
        value = terms(member, add(opening, member))
        order = [*rows, piece, *axes(value.free - {*rows, piece}, scatter.block)]
        pieces, producer = self._temps.compute("pieces", order, value, scatter.when)

        first = apply("floordiv", add(start, sub(_PIECE, ONE)), _PIECE)
        taken = new_index("piece", apply("max", sub(apply("floordiv", end, _PIECE), first), ZERO))
        read = recall(pieces, join(*(add(first, taken) if each is piece else each for each in order)), loop.type, True)
        skipped = mul(taken.extent, _PIECE)
        loose = new_index("member", clamped(sub(sub(end, start), skipped), mul(_PIECE, integer(2))))
        place = add(start, loose)
        place = add(place, select(apply("lt", place, mul(first, _PIECE)), ZERO, skipped))
        parts = terms(loose, place), Reduce(shared.type, shared.kind, (taken,), read, TRUE)
        return Replacement([*blocks, producer], apply(COMBINATIONS[shared.kind], *parts))

    def _sort(self, scatter: _Scatter, bin_: Expr, rows: list[Index]) -> tuple[_Groups, list[Block]]:
        """A term without a bin goes after all others."""
        ordinal, place = (new_index(name, scatter.count) for name in ("ordinal", "place"))
        key = substitute(bin_, unravelled(scatter.searched, ordinal))
        source, when = Sorted(INT, ordinal, key, FALSE, place), unless_empty(scatter.when, scatter.block, key)
        order, ordering = self._temps.compute("order", [*rows, place], convert(source, I32), when)
        bins, keeping = self._temps.compute("bins", [*rows, place], SortedKey(I32, source), when)
        table = [*rows, new_index("bin", scatter.bins), new_index("side", integer(2))]
        ends, fill = self._temps.compute("ends", table, Const(I32, 0), when)

        own, marks = Load(I32, bins, join(*rows, place), True), []
        for side, neighbour in enumerate((sub(place, ONE), add(place, ONE))):
            is_alike = apply("eq", Load(I32, bins, join(*rows, neighbour), False), own)
            goes_on = all_of((apply("inside", join(neighbour), join(scatter.count)), is_alike))
            subscript = join(*rows, select(goes_on, integer(-1), convert(own, INT)), integer(side))
            marks.append(Store(ends, subscript, convert(add(place, integer(side)), I32), scatter=True))
        sorting = replace(ordering, stores=(*ordering.stores, *keeping.stores))
        return _Groups(order, bins, ends), [sorting, fill, Block((*rows, place), tuple(marks), when)]

    def _match(self, test: Expr, searched: set[Index], free: frozenset[Expr]) -> _Match | None:
        if not (isinstance(test, Apply) and test.operation == "eq" and test.operands[0].type.always("integer")):
            return None
        for key, other in (test.operands, test.operands[::-1]):
            target, offset = _uncast(other), ZERO
            if not key.free & searched or not key.free <= free | searched or not target.free <= free:
                continue
            if self._span(target) is None and len(target.free) == 1 and target.type == INT and _has_64_bits(key):
                (index,) = target.free
                target, offset = index, collected(sub(target, index))
            if offset.on_host and (size := self._span(target)) is not None:
                return _Match(key, target, size, offset)
        return None

    def _span(self, expr: Expr) -> Expr | None:
        """How many values a row-major ordinal such as `j` or `i * W + j` takes, if `expr` is one."""
        match bare(expr):
            case Index(extent=extent) if extent.on_host and not extent.vector:
                return extent
            case Apply(operation="ravel", operands=(position, shape)) if self._shapes.spans(position, shape):
                return apply("size", shape)
            case Apply(operation="add", operands=operands):
                for rows, column in (operands, operands[::-1]):
                    width = self._span(column)
                    if width is not None and not rows.free & column.free and (height := self._rows(rows, width)):
                        return mul(height, width)
        return None

    def _rows(self, expr: Expr, width: Expr) -> Expr | None:
        match bare(expr):
            case Apply(operation="mul", operands=operands):
                for row, factor in (operands, operands[::-1]):
                    if factor.on_host and self._shapes.same(factor, width):
                        return self._span(row)
        return None


def _on_integers(tests: list[Expr], searched: set[Index]) -> tuple[list[Expr], list[Index]]:
    """A float equals an index if it is whole and, as an integer, equals that. Also gives those indices."""
    changed, indices = list[Expr](), list[Index]()
    for test in tests:
        changed.append(test)
        if isinstance(test, Apply) and test.operation == "eq" and test.operands[0].type.always("float"):
            for key, other in (test.operands, test.operands[::-1]):
                index = bare(cast.value) if isinstance(cast := bare(other), Convert) else None
                if isinstance(index, Index) and index.extent.on_host and index not in key.free | searched:
                    is_whole = apply("eq", apply("floor", key), key)
                    changed[-1:] = is_whole, apply("eq", convert(convert(key, I32), INT), index)
                    indices.append(index)
                    break
    return changed, indices


def _is_count(loop: Loop) -> bool:
    return isinstance(loop, Reduce) and (loop.kind in ("any", "all") or (loop.kind == "sum" and is_one(loop.term)))


def _has_64_bits(value: Expr) -> bool:
    return all(scalar is Scalar.INT or scalar.bits == 64 for scalar in value.type.scalars)


def _as_number(match: _Match) -> Expr:
    """The key less its offset. As an `int`, one that comes from data would make all of a kernel's indices as wide."""
    key, saturates = bare(match.key), False
    if isinstance(key, Convert) and key.type == INT and key.value.type.always("integer"):
        saturates, key = key.saturate, key.value
    if match.offset is ZERO:
        return convert(
            key, derive(lambda own: own if own in (Scalar.I32, Scalar.INT) else Scalar.I64, key.type), saturates
        )
    return sub(convert(key, I64, saturates), convert(match.offset, I64))


def _uncast(expr: Expr) -> Expr:
    """An `int` before it adapted to another integer type."""
    inner = bare(expr)
    if isinstance(inner, Convert) and inner.value.type == INT and inner.type.always("integer"):
        return bare(inner.value)
    return inner
