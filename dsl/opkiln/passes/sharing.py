"""Makes one node of reductions that are spelled twice, so that they are computed once."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import rewriter
from opkiln.ir.expressions import Expr, Fold, Reduce
from opkiln.ir.program import Block, Op
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.equivalence import pattern
from opkiln.passes.editing import each_block, rewrite


def share_reductions(op: Op) -> Op:
    return replace(op, body=each_block(op.body, lambda block: [shared(block)]))


def shared(block: Block) -> Block:
    if len(reductions(*roots(block))) < 2:
        return block
    first: dict[tuple[Expr, tuple[Expr, ...]], Expr] = {}
    return rewrite(
        block, rewriter(lambda node: first.setdefault(pattern(node), node) if isinstance(node, Reduce | Fold) else node)
    )
