"""Gives the terms of a scan a temp, so that their gradient is a scan too.

The terms of `sum(x[k] ** 2 for k in n + 1)` are the same for every `n`. Their gradients are then added up over `n`
before they meet a derivative, and not after.
"""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ONE, ZERO, add, rewriter, sub
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Expr, Index, Load, Reduce, Widen, new_index, walk
from opkiln.ir.polynomials import collected, linear
from opkiln.ir.program import Block
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import roots
from opkiln.passes.editing import replacing, rewrite, unproved
from opkiln.passes.gradients.binding import assigning
from opkiln.passes.gradients.facts import Facts


def with_terms_apart(block: Block, facts: Facts) -> list[Block]:
    for node in walk(*roots(block)):
        if isinstance(node, Reduce) and (found := _apart(node, block, facts)):
            producer, reduction = found
            return [producer, *with_terms_apart(rewrite(block, replacing({node: reduction}), block.indices), facts)]
    return [block]


def _apart(node: Reduce, block: Block, facts: Facts) -> tuple[Block, Expr] | None:
    index, read = node.indices[0], bare(node.term)
    is_scan = len(node.indices) == 1 and index.extent.free and node.term.type.always("float")
    if not is_scan or isinstance(read.value if isinstance(read, Widen) else read, Load) or index not in read.free:
        return None
    sums = (linear(each, index) for each in walk(node.term) if each.type == INT and not each.vector)
    for start in dict.fromkeys((ZERO, *(each[1] for each in sums if each and each[0] is ONE))):
        if not facts.prover.natural(start) or (length := facts.bound(collected(add(start, index.extent)))) is None:
            continue
        place = new_index(index.name, length)
        term = rewriter(_cancelled)(assigning({index: sub(place, start)})(unproved(node.term, [index])))
        if index.extent.free <= term.free or not facts.storable(term.free):
            continue
        indices = facts.ordered(term.free, block.indices)
        temp, stored = facts.temp_for("terms", indices, term)
        reduction = replace(node, term=assigning({place: add(start, index)})(stored))
        return facts.filling(indices, {temp: term}, block.when), reduction
    return None


def _cancelled(node: Expr) -> Expr:
    if node.type != INT or node.vector or isinstance(node, Index):
        return node
    return total if (total := collected(node)).free < node.free else node
