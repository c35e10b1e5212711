"""Prefix reductions, such as `sum(x[k] for k in 0..n + 1)`, in linear time.

The terms are cut into runs, the runs' totals into longer runs, and so on. Coming back down, each run learns the
result of all that lies before it. An element is then that carry and a few terms of its own run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from opkiln.ir.build import ONE, ZERO, add, all_of, apply, join, mul, rewriter, select, sub, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Apply, Expr, Index, Reduce, Tensor, integer, new_index
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block, Op
from opkiln.ir.prover import largest
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import counters, mentions
from opkiln.passes.analysis.conditions import conjuncts
from opkiln.passes.analysis.cost import is_heavy, reductions, work
from opkiln.passes.analysis.shapes import domain
from opkiln.passes.editing import Temps, each_block, recall, unproved
from opkiln.passes.replacements import Replacement, with_replacements

# The length of a run at each level. A level costs its length for each of its runs' members, so the lowest is short.
# The last level's totals are combined directly: with 2^31 terms, that still costs only four steps for each.
_RUNS = (8, 16, 128)
# A term that costs more additions than this is stored, rather than computed for each element of its run.
_CHEAP_TERM = 6
_COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}


@dataclass(frozen=True)
class _Prefix:
    """`reduction` takes the first `count` of `length` terms, and only `count` depends on `along`."""

    reduction: Reduce
    along: Index
    count: Expr
    length: Expr

    @property
    def index(self) -> Index:
        return self.reduction.indices[0]


def linearise_scans(op: Op) -> Op:
    temps, varying = Temps(op), counters(op.body)

    def find(node: Reduce, block: Block, when: Expr) -> Replacement | None:
        prefix = _as_prefix(node)
        if prefix is None or mentions(join(domain(block), prefix.length), varying):
            return None
        return _Scan(prefix, block, when, temps).replacement(linearised)

    def linearised(block: Block) -> list[Block]:
        return with_replacements(block, find)

    return replace(op, body=each_block(op.body, linearised))


def _as_prefix(node: Reduce) -> _Prefix | None:
    index, *others = node.indices
    if node.kind not in _COMBINE or index.vector or not is_heavy(node):
        return None
    if others:
        # A table of sums over boxes is a prefix of prefixes.
        node = Reduce(node.type, node.kind, (index,), replace(node, indices=tuple(others)), TRUE)
    count, tests = _bounded(index, conjuncts(node.condition))
    length = largest(count)
    if count.on_host or length is None:
        return None
    (along,) = count.free
    assert isinstance(along, Index)
    free = new_index(index.name, length)
    for position in (free, sub(sub(_unclamped(count), ONE), free)):
        # Counting backwards turns `k in n..N` into a prefix too.
        term, condition = (
            _cancelled(substitute(part, {index: position}), along) for part in (node.term, all_of(tests))
        )
        if along not in term.free | condition.free:
            return _Prefix(Reduce(node.type, node.kind, (free,), term, condition), along, _unclamped(count), length)
    return None


def _bounded(index: Index, tests: list[Expr]) -> tuple[Expr, list[Expr]]:
    """The number of terms and the other tests, given that `for k in N if k <= n` stops after `n`."""
    match tests:
        case [Apply(operation="lt" | "le" as operation, operands=(left, limit)), *others] if (
            index.extent.on_host and bare(left) is index and index not in limit.free and not limit.on_host
        ):
            return apply("min", add(limit, ONE) if operation == "le" else limit, index.extent), others
    return index.extent, tests


def _unclamped(count: Expr) -> Expr:
    match bare(count):
        case Apply(operation="max", operands=(a, b)) if ZERO in (a, b):
            return a if b is ZERO else b
    return count


def _cancelled(expr: Expr, index: Index) -> Expr:
    """`expr` without the sums in which `index` is both added and subtracted."""

    def cancel(node: Expr) -> Expr:
        if index in node.free and node.type == INT and not node.vector and not isinstance(node, Index):
            return node if index in (total := collected(node)).free else total
        return node

    return rewriter(cancel)(expr)


class _Scan:
    def __init__(self, prefix: _Prefix, block: Block, when: Expr, temps: Temps) -> None:
        self._prefix, self._when, self._temps = prefix, when, temps
        self._reduction = prefix.reduction
        self._axes = [index for index in block.indices if index is prefix.along or index in prefix.reduction.free]
        self._blocks: list[Block] = []

    def replacement(self, linearised: Callable[[Block], list[Block]]) -> Replacement:
        prefix, term = self._prefix, self._reduction.term
        if self._reduction.condition is TRUE and (work(term) > _CHEAP_TERM or reductions(term)):
            terms = self._store("terms", prefix.index, term, self._when)
            self._blocks = linearised(self._blocks[0])
            self._reduction = replace(self._reduction, term=self._read(terms, prefix.index))

        run, member = self._runs(0), new_index("member", integer(_RUNS[0]))
        position = add(mul(run, member.extent), member)
        totals = self._fill("totals", run, self._terms(member, position, apply("lt", position, prefix.length)), 0)
        carries = self._carries(totals, run.extent, 1)

        # Counting back from the element keeps the subscript affine, so that neighbouring elements load as one vector.
        last, back = collected(sub(prefix.count, ONE)), new_index("back", member.extent)
        within = apply("le", back, apply("mod", last, back.extent))
        started = TRUE if isinstance(last, Index) else apply("le", ZERO, last)
        own = self._terms(back, sub(last, back), all_of((started, within)))
        start = last if started is TRUE else apply("max", last, ZERO)
        return Replacement(self._blocks, self._carried(carries, apply("floordiv", start, back.extent), own, 0))

    def _carries(self, totals: Tensor, count: Expr, level: int) -> Tensor:
        """A temp that holds, for each of `count` totals, the result of those before it."""
        run = new_index("run", count)
        if level == len(_RUNS):
            return self._fill("carries", run, self._span(totals, ZERO, run), level - 1)
        size, upper = integer(_RUNS[level]), self._runs(level)
        first = mul(upper, size)
        members = apply("max", apply("min", size, sub(count, first)), ZERO)
        upper_totals = self._fill("totals", upper, self._span(totals, first, members), level)
        upper_carries = self._carries(upper_totals, upper.extent, level + 1)
        parent = apply("floordiv", run, size)
        own = self._span(totals, mul(parent, size), apply("mod", run, size))
        return self._fill("carries", run, self._carried(upper_carries, parent, own, level), level - 1)

    def _reaches(self, level: int) -> Expr:
        """Whether there is more than one run at a level. If not, it and those above are skipped."""
        return apply("lt", _terms_in_run(level), self._prefix.length)

    def _runs(self, level: int) -> Index:
        size = _terms_in_run(level)
        count = add(apply("floordiv", sub(self._prefix.length, ONE), size), ONE)
        return new_index("run", select(self._reaches(level), count, ZERO))

    def _terms(self, index: Index, position: Expr, test: Expr) -> Expr:
        """The reduction of the terms at `position`, for the values of `index` that pass `test`."""
        reduction = self._reduction
        term, condition = (
            substitute(unproved(part, reduction.indices), {self._prefix.index: position})
            for part in (reduction.term, reduction.condition)
        )
        return Reduce(reduction.type, reduction.kind, (index,), term, all_of((test, condition)))

    def _span(self, totals: Tensor, first: Expr, count: Expr) -> Expr:
        member = new_index("member", count)
        return replace(self._reduction, indices=(member,), term=self._read(totals, add(first, member)), condition=TRUE)

    def _carried(self, carries: Tensor, run: Expr, own: Expr, level: int) -> Expr:
        carry = self._read(carries, run, proved=False)
        return select(self._reaches(level), apply(_COMBINE[self._reduction.kind], carry, own), own)

    def _fill(self, stem: str, index: Index, value: Expr, level: int) -> Tensor:
        return self._store(stem, index, value, all_of((self._when, self._reaches(level))))

    def _store(self, stem: str, index: Index, value: Expr, when: Expr) -> Tensor:
        indices = [index if axis is self._prefix.along else axis for axis in self._axes]
        temp, block = self._temps.compute(stem, indices, value, when)
        self._blocks.append(block)
        return temp

    def _read(self, temp: Tensor, position: Expr, proved: bool = True) -> Expr:
        subscript = join(*(position if axis is self._prefix.along else axis for axis in self._axes))
        return recall(temp, subscript, self._reduction.type, proved)


def _terms_in_run(level: int) -> Expr:
    return integer(math.prod(_RUNS[: level + 1]))
