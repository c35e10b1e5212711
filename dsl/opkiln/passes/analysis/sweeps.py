"""Where a block's heavy reductions can run without being computed twice.

A schedule evaluates them once per element, or once per row with one index sweeping along the row. It lifts a
reduction out of an enclosing one whose indices it does not use. Any other reduction is misplaced.
"""

from __future__ import annotations

from opkiln.ir.expressions import Expr, Index, walk
from opkiln.ir.program import Block
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import is_heavy, loop_indices, reductions


def sweep_index(block: Block) -> Index | None:
    """The one parallel index that no heavy reduction depends on, if they all depend on all the others."""
    unused = {unused_indices(block, node) for node in outermost(block)}
    if len(unused) != 1:
        return None
    (indices,) = unused
    return indices[0] if len(indices) == 1 else None


def unused_indices(block: Block, node: Expr) -> tuple[Index, ...]:
    return tuple(index for index in block.indices if index not in node.free)


def outermost(block: Block) -> list[Expr]:
    """The reductions that use parallel indices alone, and are heavy or run a heavy one for each term."""
    return [
        node
        for node in reductions(*roots(block))
        if node.free <= set(block.indices) and (is_heavy(node) or _nested(node))
    ]


def _nested(outer: Expr) -> list[Expr]:
    """The heavy reductions that run for each term of `outer`, and not further inside."""
    own = set(outer.binds)
    return [
        node
        for node in reductions(*outer.children)
        if node.free & own and node.free <= outer.free | own and is_heavy(node)
    ]


def misplaced_nested(block: Block) -> list[Expr]:
    """The reductions inside a loop's term that would give the same value in many of its runs."""
    found: dict[Expr, None] = {}
    for outer in walk(*roots(block)):
        if outer.binds:
            loops = {node for node in (*outer.free, *loop_indices(outer)) if isinstance(node, Index)}
            found |= {node: None for node in _nested(outer) if loops - node.free}
    return list(found)


def misplaced_outermost(block: Block) -> list[Expr]:
    """The reductions to take out of a block so that the rest run per element, or per row of one sweep."""
    unused = {node: unused_indices(block, node) for node in outermost(block)}
    kinds = list(unused.values())
    sweeps = [(index,) for index in reversed(block.indices)]
    kept = () if () in kinds else max(sweeps, key=kinds.count, default=())
    return [node for node, indices in unused.items() if indices != kept]
