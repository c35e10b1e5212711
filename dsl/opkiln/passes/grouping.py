"""Merges indices that only appear side by side into one group index, which runs as one long row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.ir.build import items, join, rewriter
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Expr, Index, Reduce, new_index
from opkiln.ir.program import Block, Op
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import is_heavy
from opkiln.passes.analysis.sweeps import misplaced_nested, misplaced_outermost, outermost, unused_indices
from opkiln.passes.editing import each_block, rewrite


def group_indices(op: Op) -> Op:
    change = rewriter(lambda node: _grouped(node) if isinstance(node, Reduce) and is_heavy(node) else node)
    return replace(op, body=each_block(op.body, lambda block: [rewrite(with_one_sweep(block), change)]))


def with_one_sweep(block: Block) -> Block:
    """Merges the parallel indices that no reduction uses, as a normalisation over `H, W` has."""
    unused = {unused_indices(block, node) for node in outermost(block)}
    run = unused.pop() if len(unused) == 1 else ()
    if len(run) < 2:
        return block
    first = block.indices.index(run[0])
    if block.indices[first : first + len(run)] != run:
        return block
    group, change = _merging(run)
    merged = rewrite(block, change, (*block.indices[:first], group, *block.indices[first + len(run) :]))
    return block if any(root.free.intersection(run) for root in roots(merged)) else merged


def well_placed(block: Block) -> bool:
    """Whether a block would compute no heavy reduction twice, once its indices are grouped."""
    return not misplaced_nested(block) and not misplaced_outermost(with_one_sweep(block))


def _grouped(node: Reduce) -> Reduce:
    for n in range(len(node.indices) - 1):
        run, others = node.indices[n : n + 2], node.indices[n + 2 :]
        if not all(index.extent.on_host for index in run):
            continue
        group, change = _merging(run)
        term, condition = change(node.term), change(node.condition)
        if not any(part.free.intersection(run) for part in (term, condition, *others)):
            return _grouped(Reduce(node.type, node.kind, (*node.indices[:n], group, *others), term, condition))
    return node


def _merging(run: Sequence[Index]) -> tuple[Index, Callable[[Expr], Expr]]:
    """A group index for `run`, and the rewriting that puts it wherever those indices stand side by side."""
    group = new_index("".join(index.name for index in run), join(*(index.extent for index in run)))

    def merged(node: Expr) -> Expr:
        if not (isinstance(node, Apply) and node.operation in ("pack", "concat") and run[0] in node.free):
            return node
        parts = list(items(node))
        for n in reversed(range(len(parts))):
            if list(map(bare, parts[n : n + len(run)])) == list(run):
                parts[n : n + len(run)] = [group]
        return join(*parts)

    return group, rewriter(merged)
