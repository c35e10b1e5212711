"""Finds the reductions of a block that can be computed in a faster way, and replaces them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from opkiln.ir.expressions import Expr, Reduce
from opkiln.ir.program import Block
from opkiln.passes.analysis.access import can_raise, roots
from opkiln.passes.analysis.conditions import both, needed
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.editing import replacing, rewrite


@dataclass(frozen=True)
class Replacement:
    """Blocks that prepare temps, and the value that stands for the reduction after them."""

    preparation: list[Block]
    value: Expr


# Takes a reduction, its block, and the host condition under which the block needs it.
Finder = Callable[[Reduce, Block, Expr], Replacement | None]


def with_replacements(block: Block, find: Finder) -> list[Block]:
    before: list[Block] = []
    tried: set[Expr] = set()
    while node := next((each for each in reductions(*roots(block)) if each not in tried), None):
        tried.add(node)
        if not isinstance(node, Reduce) or not node.loads or not node.free <= set(block.indices):
            continue
        when = _when_needed(node, block)
        replacement = None if when is None else find(node, block, when)
        if replacement is not None:
            before += replacement.preparation
            tried.update(reductions(replacement.value))
            block = rewrite(block, replacing({node: replacement.value}))
    return [*before, block]


def _when_needed(node: Expr, block: Block) -> Expr | None:
    """None if computing all of the reduction's terms ahead could raise where the block would not."""
    raises = can_raise(node)
    need = needed(roots(block), lambda each: each is node, known=lambda test: raises or test.on_host)
    return both(block.when, need) if need.on_host else None
