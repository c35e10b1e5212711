"""Prefix and suffix reductions, such as `sum(x[k] for k in 0..n + 1)`, in linear time.

The scan schedule takes a block whose loops gain one term with each step along an index. These passes bring other
spellings into that form: a filter that bounds the loop becomes its range, and what is left over goes into temps.
"""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ONE, ZERO, add, apply, join, mul, rewriter, select, sub
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Apply, Const, Expr, Fold, Index, Reduce, integer, new_index, walk
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block, Op
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import can_raise, counters, mentions
from opkiln.passes.analysis.cost import loop_indices, reductions
from opkiln.passes.analysis.filters import (
    COMBINATIONS,
    SHORT,
    Loop,
    filtered,
    inside,
    is_long,
    of_no_terms,
    over,
    unfiltered,
)
from opkiln.passes.analysis.prefixes import Prefix, as_prefix, as_scan, cancelled, suits_lanes, unclamped
from opkiln.passes.editing import Temps, each_block, name_of, recall, replacing, rewrite, unproved, zero
from opkiln.passes.replacements import Replacement, axes, unless_empty, with_replacements, within_rank


def expose_scans(op: Op) -> Op:
    """Gives each prefix its range, and stores terms that have long loops. Hoisting would do so for each end."""
    scans = _Scans(op)
    return replace(op, body=each_block(op.body, scans.exposed))


def isolate_scans(op: Op) -> Op:
    """Moves each prefix that the scan schedule cannot take where it stands into a block of its own."""
    scans = _Scans(op)
    return replace(op, body=each_block(op.body, scans.isolated))


class _Scans:
    def __init__(self, op: Op) -> None:
        self._temps, self._counters = Temps(op), counters(op.body)

    def exposed(self, block: Block) -> list[Block]:
        return with_replacements(rewrite(block, rewriter(self._as_prefix)), self._store_terms)

    def _as_prefix(self, node: Expr) -> Expr:
        node = _ranged(node)
        if not isinstance(node, Reduce) or not is_long(node) or mentions(join(*node.free), self._counters):
            return node
        indices = (*node.free, *node.indices)
        has_room = all(isinstance(each, Index) and each.extent.on_host for each in indices)
        return _cumulative(node) if has_room and node.kind in COMBINATIONS and not can_raise(node) else node

    def isolated(self, block: Block) -> list[Block]:
        return [block] if as_scan(block) else within_rank(block, self._store_results)

    def _prefix(self, loop: Loop) -> Prefix | None:
        """A temp's shape must not change from one turn of a `repeat` to the next."""
        prefix = as_prefix(loop)
        return None if prefix is None or mentions(join(prefix.index, *loop.free), self._counters) else prefix

    def _store_terms(self, loop: Loop, block: Block, when: Expr) -> Replacement | None:
        prefix = self._prefix(loop)
        if prefix is None:
            return None
        whole, index = prefix.whole, prefix.index
        costly = [each for each in reductions(*inside(whole)) if index in each.free and _needs_a_block(each)]
        if not costly:
            return None
        if isinstance(whole, Reduce):
            values = {whole.term: select(whole.condition, whole.term, zero(whole.term.type))}
            values[whole.condition] = whole.condition
            values = {part: value for part, value in values.items() if not part.on_host}
        else:
            ready = [each for each in costly if each.free <= whole.free | {index} and not can_raise(each)]
            values = {each: each for each in ready if not any(each in walk(*other.children) for other in ready)}
        # The temp holds the terms in the order in which they lie in memory.
        stored = new_index(index.name, index.extent)
        turned = (lambda at: sub(sub(index.extent, ONE), at)) if prefix.backwards else (lambda at: at)
        blocks, reads = [], {}
        for part, value in values.items():
            order = _order(prefix, value, block)
            value = cancelled(replacing({index: turned(stored)})(unproved(value) if prefix.residue else value), stored)
            own = [stored if each is index else each for each in order]
            temp, producer = self._temps.compute("terms", own, value, unless_empty(when, block, value))
            blocks += self.exposed(producer)
            reads[part] = recall(
                temp, join(*(turned(each) if each is index else each for each in order)), part.type, True
            )
        whole = over(whole, index, reads)
        return Replacement(blocks, _taking(replace(prefix, whole=whole), loop_indices(loop)[0], prefix.count))

    def _store_results(self, loop: Loop, block: Block, when: Expr) -> Replacement | None:
        prefix = self._prefix(loop)
        if prefix is None or not suits_lanes(*inside(prefix.whole)):
            return None
        if Prover().at_most(prefix.index.extent, integer(SHORT)):
            return None
        name, when = name_of(loop, block, "running"), unless_empty(when, block, loop)
        if prefix.slope:
            order = axes(loop.free, block)
            temp, producer = self._temps.compute(name, order, loop, when)
            return Replacement([producer], recall(temp, join(*order), loop.type, True))
        order, last = _order(prefix, prefix.whole, block), prefix.index
        count = add(last, ONE)
        value = _taking(replace(prefix, residue=None), new_index(last.name, count), count)
        temp, producer = self._temps.compute(name, order, unproved(value) if prefix.residue else value, when)
        places = {last: sub(prefix.count, ONE)} | dict([prefix.residue] if prefix.residue else [])
        found = recall(temp, join(*(places.get(each, each) for each in order)), loop.type, False)
        return Replacement([producer], select(apply("lt", ZERO, prefix.count), found, of_no_terms(loop)))


def _needs_a_block(loop: Expr) -> bool:
    return is_long(loop) or not suits_lanes(loop)


def _order(prefix: Prefix, value: Expr, block: Block) -> list[Index]:
    """The axes for a value of each term. The terms' own index stands where that of the results does."""
    residue = [prefix.residue[0]] if prefix.residue else []
    others = axes((value.free | {prefix.along}) - {prefix.index, *residue}, block)
    return [axis for each in others for axis in ([prefix.index, *residue] if each is prefix.along else [each])]


def _taking(prefix: Prefix, index: Index, count: Expr) -> Loop:
    """A loop over `index`, which runs up to `count`, of the first terms."""
    values: dict[Expr, Expr] = {prefix.index: sub(sub(count, ONE), index) if prefix.backwards else index}
    return over(prefix.whole, index, values | dict([prefix.residue] if prefix.residue else []))


def _ranged(node: Expr) -> Expr:
    """A loop that is a prefix in one of its indices, with that index alone and its bound as its range."""
    if not isinstance(node, Reduce | Fold) or not node.loads:
        return node
    indices = loop_indices(node)
    if len(indices) == 1 and not indices[0].extent.on_host:
        return _uncapped(node, indices[0])
    if len(indices) > 1 and not (isinstance(node, Reduce) and node.kind in COMBINATIONS):
        return node
    loop, tests = unfiltered(node)
    for index in indices:
        others = tuple(each for each in indices if each is not index)
        if index.vector or not index.extent.free.isdisjoint(others):
            continue
        own = [test for test in tests if test.free.isdisjoint(others)]
        outer = loop
        if isinstance(loop, Reduce) and others:
            if can_raise(*tests):
                continue
            # A table of sums over boxes is a prefix of prefixes.
            inner = filtered(replace(loop, indices=others), [test for test in tests if test not in own])
            outer = Reduce(loop.type, loop.kind, (index,), inner, TRUE)
        bounded, first = _bounded(outer, index, own)
        if as_prefix(bounded):
            is_position = isinstance(loop, Reduce) and loop.kind not in COMBINATIONS and first is not ZERO
            return select(apply("lt", bounded, ZERO), bounded, add(bounded, first)) if is_position else bounded
    return node


def _uncapped(loop: Loop, index: Index) -> Loop:
    """A range that ends early where data says so, as `k in min(n + 1, length[b])` does, with that as a filter."""
    match bare(unclamped(index.extent)):
        case Apply(operation="min", operands=operands) if not can_raise(index.extent):
            count, cap = sorted(operands, key=lambda each: each.loads)
            own = new_index(index.name, apply("max", count, ZERO))
            # A read may have been proved from the cap.
            whole = unproved(filtered(over(loop, own, {index: own}), [apply("lt", own, cap)]), [own])
            return whole if isinstance(whole, Reduce | Fold) and as_prefix(whole) else loop
    return loop


def _cumulative(node: Reduce) -> Reduce:
    """The terms whose key is at most `v`, or at least, as a scan over those whose key equals each value."""
    loop, tests = unfiltered(node)
    for test in tests:
        if not (isinstance(test, Apply) and test.operation in ("lt", "le") and test.operands[0].type == INT):
            continue
        strict, others = integer(int(test.operation == "lt")), [each for each in tests if each is not test]
        for is_prefix, (key, limit) in zip((True, False), (test.operands, test.operands[::-1]), strict=True):
            limit, inner = bare(limit), filtered(loop, others)
            if not (isinstance(limit, Index) and key.loads and key.free.intersection(node.indices)):
                continue
            if limit in (*node.indices, *key.free, *inner.free):
                continue
            # A key beyond the first value of the walk counts from the start, and one beyond its last, never.
            size, step = limit.extent, new_index(limit.name, add(limit, ONE) if is_prefix else sub(limit.extent, limit))
            if is_prefix:
                equal = apply("eq", apply("max", add(apply("min", key, size), strict), ZERO), step)
            else:
                own = apply("min", sub(apply("max", key, integer(-1)), strict), sub(size, ONE))
                equal = apply("eq", own, add(limit, step))
            return Reduce(node.type, node.kind, (step,), filtered(inner, [equal]), TRUE)
    return node


def _bounded(loop: Loop, index: Index, tests: list[Expr]) -> tuple[Loop, Expr]:
    """The filtered loop and its first index, given that `for k in N if k >= n` starts at `n`."""
    for number, test in enumerate(tests if index.extent.on_host else ()):
        if can_raise(*tests[:number]) or not (bound := _bound(test, index)):
            continue
        count, is_suffix = bound
        count = count if Prover().at_most(count, index.extent) else apply("min", count, index.extent)
        own = new_index(index.name, count if Prover().natural(count) else apply("max", count, ZERO))
        first = collected(sub(index.extent, count)) if is_suffix else ZERO
        return over(filtered(loop, tests[:number] + tests[number + 1 :]), own, {index: add(first, own)}), first
    return filtered(loop, tests), ZERO


def _bound(test: Expr, index: Index) -> tuple[Expr, bool] | None:
    """How many values of an index would pass a test if its range had no end, and whether they are the last ones."""
    match test:
        case Apply(operation="lt" | "le" as operation, operands=(a, b)) if a.type == INT and not test.loads:
            margin = sub(sub(b, a), ONE) if operation == "lt" else sub(b, a)
            rest, after_one = (collected(replacing({index: at})(margin)) for at in (ZERO, ONE))
            step = collected(sub(after_one, rest))
            if not isinstance(step, Const) or step is ZERO or rest.on_host:
                return None
            if index in collected(sub(margin, mul(step, index))).free:
                return None
            steps = apply("floordiv", rest, integer(abs(int(step.value))))
            is_suffix = int(step.value) > 0
            return collected(add(steps, index.extent if is_suffix else ONE)), is_suffix
    return None
