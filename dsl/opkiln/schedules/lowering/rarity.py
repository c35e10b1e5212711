"""Keeps the reductions in `a if rarely(test) else b` off the way of the rows that take `b`.

A team's members must all reach each barrier, so a shared loop runs for every row. A reduction that only `a` needs gets
a loop of its own instead, under the test: each work-item whose row fails it runs through the whole row alone.

If a shared loop would have to wait for the test, the choice is made last, between two whole results.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from opkiln.ir import build
from opkiln.ir.expressions import FALSE, TRUE, Accumulator, Apply, Const, Convert, Expr, Index, Reduce, new_index, walk
from opkiln.ir.products import MultiplyAdd, RoundedProduct
from opkiln.schedules.lowering.nodes import ColumnSum, Lowered, Rarely, Write
from opkiln.schedules.lowering.static import is_slow

_Change = Callable[[Expr], Expr]


def deferred(lowered: Lowered) -> Lowered:
    tests = [node for node in walk(*lowered.roots) if isinstance(node, Rarely)]
    if not tests:
        return lowered
    deferring = _Deferring(lowered)
    result = deferring.applied(lowered, deferring.defer)
    if len(tests) == 1 and _is_for_the_row(tests[0]) and _waits_for_a_test(result):
        return deferring.applied(deferring.applied(lowered, deferring.choosing_last(tests[0])), deferring.defer)
    return result


def _waits_for_a_test(lowered: Lowered) -> bool:
    loops = (node for node in walk(*lowered.roots) if isinstance(node, Reduce) and node.indices[0] in lowered.shared)
    return any(isinstance(node, Rarely) for node in walk(*loops))


class _Deferring:
    def __init__(self, lowered: Lowered) -> None:
        self._names, self._sweeps = dict(lowered.names), lowered.sweep is not None
        self._private = cache(lambda index: new_index(index.name, index.extent))
        self._under = cache(self._guarding)
        self.defer = self._rewriter(self._deferred, {})

    def applied(self, lowered: Lowered, change: _Change) -> Lowered:
        writes = tuple(Write(write.place, change(write.value), write.scatter) for write in lowered.writes)
        result = replace(lowered, writes=writes, fault=change(lowered.fault), names=self._names)
        used = set(walk(*result.roots))
        return replace(result, shared=tuple(index for index in lowered.shared if index in used))

    def choosing_last(self, test: Expr) -> _Change:
        plain = self._rewriter(_folded, {}, build.rebuild)
        rare, usual = (self._rewriter(_folded, {test: side}, build.rebuild) for side in (TRUE, FALSE))

        def chosen(value: Expr) -> Expr:
            if not (sums := [node for node in walk(value) if isinstance(node, ColumnSum)]):
                return build.select(plain(test), rare(value), usual(value)) if test in walk(value) else plain(value)
            return self._rewriter(_same, {each: each.rebuilt(chosen) for each in sums})(value)

        return chosen

    def _rewriter(
        self, rule: _Change, kept: Mapping[Expr, Expr], rebuild: Callable[[Expr, _Change], Expr] = Expr.rebuilt
    ) -> _Change:
        @cache
        def visit(node: Expr) -> Expr:
            changed = kept[node] if node in kept else rule(rebuild(node, visit))
            if node in self._names:
                self._names.setdefault(changed, self._names[node])
            return changed

        return visit

    def _deferred(self, node: Expr) -> Expr:
        match node:
            case Apply(operation="select", operands=(Rarely() as test, a, b)) if _is_for_the_row(test):
                return Apply(node.type, "select", (test, self._under(test)(a), b))
        return node

    def _guarding(self, test: Expr) -> _Change:
        """Gives the rare side its own copy of each loop, but for those that the test needs."""

        def guarded(node: Expr) -> Expr:
            if isinstance(node, Reduce) and _is_for_the_row(node):
                (index,) = node.indices
                node = node.rebuilt(self._rewriter(_same, {index: self._private(index), **_apart_from(index, node)}))
            elif not (self._sweeps and is_slow(node) and _is_for_the_row(node) and test in walk(node)):
                return node
            # The test goes with a loop or a division, which may be moved out of its branch.
            return Apply(node.type, "select", (test, node, Const(node.type, 0)))

        return self._rewriter(guarded, {node: node for node in walk(test)})


def _same(node: Expr) -> Expr:
    return node


def _folded(node: Expr) -> Expr:
    """Without a factor of 1, so that the usual side and the test share their loops."""
    match node:
        case Convert(value=Const(value=1)) if node.type.always("float"):
            return Const(node.type, 1.0)
        case RoundedProduct(a=a, b=Const(value=1)) | Apply(operation="mul", operands=(a, Const(value=1))):
            return node if _may_be_fused(a) else a
        case MultiplyAdd(a=a, b=Const(value=1), c=c) if not _may_be_fused(a):
            return build.add(a, c)
    return node


def _may_be_fused(node: Expr) -> bool:
    return isinstance(node, Apply) and node.operation in ("mul", "div")


def _is_for_the_row(node: Expr) -> bool:
    return not any(isinstance(variable, Index | Accumulator) for variable in node.free)


def _apart_from(index: Index, reduction: Reduce) -> dict[Expr, Expr]:
    """The parts of a reduction that its index does not reach. One may be a shared loop over the same index."""
    return {node: node for node in walk(*reduction.children) if index not in node.free}
