"""Keeps the reductions in `a if rarely(test) else b` off the way of the rows that take `b`.

A team's members must all reach each barrier, so a shared loop runs for every row. A reduction that only `a` needs gets
a loop of its own instead, under the test: each work-item whose row fails it runs through the whole row alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from opkiln.ir.expressions import Accumulator, Apply, Const, Expr, Index, Reduce, new_index, walk
from opkiln.schedules.lowering.nodes import Lowered, Rarely, Write


def deferred(lowered: Lowered) -> Lowered:
    if not any(isinstance(node, Rarely) for node in walk(*lowered.roots)):
        return lowered
    names = dict(lowered.names)

    @cache
    def private(index: Index) -> Index:
        return new_index(index.name, index.extent)

    def rewriter(rule: Callable[[Expr], Expr], kept: Mapping[Expr, Expr]) -> Callable[[Expr], Expr]:
        @cache
        def visit(node: Expr) -> Expr:
            changed = kept[node] if node in kept else rule(node.rebuilt(visit))
            if node in names:
                names.setdefault(changed, names[node])
            return changed

        return visit

    @cache
    def under(test: Expr) -> Callable[[Expr], Expr]:
        """Gives the rare side its own copy of each loop, but for those that the test needs."""

        def guarded(node: Expr) -> Expr:
            if not (isinstance(node, Reduce) and _is_for_the_row(node)):
                return node
            (index,) = node.indices
            alone = node.rebuilt(rewriter(lambda each: each, {index: private(index), **_apart_from(index, node)}))
            # The test goes with the loop, which may be moved out of its branch.
            return Apply(node.type, "select", (test, alone, Const(node.type, 0)))

        return rewriter(guarded, {node: node for node in walk(test)})

    def defer(node: Expr) -> Expr:
        match node:
            case Apply(operation="select", operands=(Rarely() as test, a, b)) if _is_for_the_row(test):
                return Apply(node.type, "select", (test, under(test)(a), b))
        return node

    visit = rewriter(defer, {})
    writes = tuple(Write(write.place, visit(write.value), write.scatter) for write in lowered.writes)
    result = replace(lowered, writes=writes, fault=visit(lowered.fault), names=names)
    used = set(walk(*result.roots))
    return replace(result, shared=tuple(index for index in lowered.shared if index in used))


def _is_for_the_row(node: Expr) -> bool:
    return not any(isinstance(variable, Index | Accumulator) for variable in node.free)


def _apart_from(index: Index, reduction: Reduce) -> dict[Expr, Expr]:
    """The parts of a reduction that its index does not reach. One may be a shared loop over the same index."""
    return {node: node for node in walk(*reduction.children) if index not in node.free}
