"""Substitution in expressions where one index may be bound again inside its own loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from opkiln.ir.build import rebuild
from opkiln.ir.expressions import Expr, Index, Reduce, new_index
from opkiln.ir.program import Block
from opkiln.passes.editing import rewrite

Change = Callable[[Expr], Expr]


def assigning(values: Mapping[Expr, Expr]) -> Change:
    """A function that gives variables their values, where they are free."""
    done = dict(values)

    def visit(node: Expr) -> Expr:
        if node.free.isdisjoint(values):
            return node
        if node not in done:
            outer = {key: value for key, value in values.items() if key not in node.binds} if node.binds else values
            done[node] = rebuild(node, visit if len(outer) == len(values) else assigning(outer))
        return done[node]

    return visit


def renewed(indices: Iterable[Index]) -> tuple[tuple[Index, ...], Change]:
    """New indices for some, outermost first, and the function that puts them in."""
    values: dict[Expr, Index] = {}
    for index in indices:
        values[index] = new_index(index.name, assigning(values)(index.extent))
    return tuple(values.values()), assigning(values)


def with_shared_indices(block: Block) -> Block:
    """Loops of one extent get one index wherever they can, so that a term which is spelled twice becomes one node."""
    known = list(block.indices)

    @cache
    def visit(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or not node.loads:
            return rebuild(node, visit) if node.loads else node
        values: dict[Expr, Index] = {}
        for index in node.indices:
            extent, taken = visit(assigning(values)(index.extent)), {*node.free, *values.values()}
            shared = next((each for each in known if each.extent is extent and each not in taken), None)
            if shared is None:
                known.append(shared := new_index(index.name, extent))
            values[index] = shared
        term, condition = (visit(assigning(values)(part)) for part in (node.term, node.condition))
        return Reduce(node.type, node.kind, tuple(values.values()), term, condition)

    return rewrite(block, visit, block.indices)


def with_own_indices(block: Block) -> Block:
    """Each loop gets an index of its own again, as the passes expect."""

    @cache
    def visit(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or not node.loads:
            return rebuild(node, visit) if node.loads else node
        indices, change = renewed(node.indices)
        term, condition = visit(change(node.term)), visit(change(node.condition))
        return Reduce(node.type, node.kind, tuple(rebuild(index, visit) for index in indices), term, condition)  # type: ignore[misc]

    return rewrite(block, visit, block.indices)


def named(expr: Expr) -> set[Expr]:
    """The indices that stand in an expression itself, and not just in another's extent."""
    found, waiting = set[Expr](), [expr]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if isinstance(node, Index) else node.children
    return found
