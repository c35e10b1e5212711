"""Finds the reductions of a block that can be computed in a faster way, and replaces them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from opkiln.ir.build import ZERO, all_of, apply, convert, rank
from opkiln.ir.expressions import FALSE, TRUE, Expr, Fold, Index, Reduce, integer
from opkiln.ir.program import Block, Require
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT, Scalar
from opkiln.passes.analysis.access import can_raise, roots
from opkiln.passes.analysis.conditions import both, needed, negate
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.filters import Loop
from opkiln.passes.analysis.shapes import domain
from opkiln.passes.editing import by_serial, replacing, rewrite
from opkiln_runtime.layouts import MAX_RANK


@dataclass(frozen=True)
class Replacement:
    """Blocks that prepare temps, and the value that stands for the reduction after them."""

    preparation: list[Block]
    value: Expr


# Takes a reduction, its block, and the host condition under which the block needs it.
Finder = Callable[[Loop, Block, Expr], Replacement | None]


def with_replacements(block: Block, find: Finder) -> list[Block]:
    """It tries each reduction whose free variables are indices that a temp could have axes for."""
    before: list[Block] = []
    tried: set[Expr] = set()
    while node := next((each for each in reductions(*roots(block)) if each not in tried), None):
        tried.add(node)
        if not isinstance(node, Reduce | Fold) or not node.loads or not node.free:
            continue
        if not all(isinstance(each, Index) and each.extent.on_host for each in node.free):
            continue
        when = _when_needed(node, block)
        replacement = None if when is None else find(node, block, when)
        if replacement is not None:
            before += replacement.preparation
            tried.update(reductions(replacement.value))
            block = rewrite(block, replacing({node: replacement.value}))
    return [*before, block]


def within_rank(block: Block, find: Finder) -> list[Block]:
    """As `with_replacements`, for temps with further axes. A call with no room for those runs the block as it is."""
    blocks, own = with_replacements(block, find), rank(domain(block))
    ranks = dict.fromkeys(rank(domain(each)) for each in blocks)
    fits = all_of(apply("le", each, integer(MAX_RANK)) for each in ranks if not Prover().at_most(each, own))
    if fits is TRUE:
        return blocks
    either = [*((each, fits) for each in blocks), (block, negate(fits))]
    return [replace(each, when=both(each.when, test)) for each, test in either if test is not FALSE]


def axes(indices: Iterable[Expr], block: Block) -> list[Index]:
    """The indices in the order for a temp's axes: the block's own, and then those of its loops."""
    wanted = set(indices)
    return [*(index for index in block.indices if index in wanted), *by_serial(wanted - set(block.indices))]


def _when_needed(node: Expr, block: Block) -> Expr | None:
    """None if computing all of the reduction's terms ahead could raise where the block would not."""
    raises = can_raise(node)
    need = needed(roots(block), lambda each: each is node, known=lambda test: raises or test.on_host)
    return both(block.when, need) if need.on_host else None


def unless_empty(when: Expr, block: Block, *values: Expr) -> Expr:
    """When to compute values ahead, for a block that may have nothing to store and so must not raise."""
    return both(when, apply("lt", ZERO, apply("size", domain(block)))) if can_raise(*values) else when


def at_most_i32(count: Expr, what: str, when: Expr) -> list[Require]:
    """Refuses a call in which 32 bits cannot count some things."""
    return at_most(count, Scalar.I32.limits[1], what, when)


def at_most(count: Expr, most: int, what: str, when: Expr) -> list[Require]:
    fits = apply("or", negate(when), apply("le", count, integer(most)))
    before, after = what.split("{}")
    return [Require(fits, (before, count, f"{after} exceeds the limit of {most}"))] * (fits is not TRUE)


def clamped(value: Expr, most: Expr) -> Expr:
    """A number that lies from 0 to `most` anyway, in a form that shows a planner how many bits it needs."""
    return apply("min", apply("max", convert(value, INT), ZERO), most)
