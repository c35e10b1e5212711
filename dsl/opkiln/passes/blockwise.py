"""Computes a reduction once for each group of neighbours that share it, as a block's scale or a group's mean is shared.

Such a reduction follows an index only through a quotient: `max(abs(x[m // 32 * 32 + k]) for k in 32)`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

from opkiln.ir.build import ONE, apply, ceildiv, join, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Const, Expr, Index, new_index
from opkiln.ir.program import Block, Op
from opkiln.ir.prover import Prover
from opkiln.passes.analysis.access import counters, mentions, quotients_of
from opkiln.passes.analysis.cost import loop_indices
from opkiln.passes.analysis.filters import Loop
from opkiln.passes.analysis.shapes import host_facts
from opkiln.passes.editing import Temps, each_block, name_of, recall
from opkiln.passes.replacements import Replacement, axes, unless_empty, within_rank

# Fewer terms cost less than a launch and a temp.
_LEAST_TERMS = 8


def share_within_groups(op: Op) -> Op:
    groups = _Groups(op)
    return replace(op, body=each_block(op.body, lambda block: within_rank(block, groups.find)))


class _Groups:
    def __init__(self, op: Op) -> None:
        self._op, self._temps = op, Temps(op)

    @cached_property
    def _facts(self) -> Prover:
        return host_facts(self._op)

    def find(self, loop: Loop, block: Block, when: Expr) -> Replacement | None:
        extents = [each.extent for each in loop_indices(loop)]
        sizes = [int(each.value) for each in extents if isinstance(each, Const)]
        if len(sizes) == len(extents) and math.prod(sizes) < _LEAST_TERMS:
            return None
        order, shared, groups = axes(loop.free, block), loop, dict[Index, tuple[Index, Expr]]()
        for index in order:
            quotients = [each for each in quotients_of(index, shared) if not each.vector]
            divisors = {bare(each.operands[1]) for each in quotients}
            if len(divisors) != 1 or not self._is_size(by := quotients[0].operands[1]):
                continue
            # An index divided by 0 is 0, so then there is one group.
            count = apply("min", index.extent, ceildiv(index.extent, by))
            group = new_index(f"{index.name}_group", count)
            if index not in (grouped := substitute(shared, dict.fromkeys(quotients, group))).free:
                shared, groups[index] = grouped, (group, quotients[0])  # type: ignore[assignment]
        own, at = zip(*(groups.get(each, (each, each)) for each in order), strict=True)
        if not groups or mentions(join(*(each.extent for each in own)), counters(self._op.body)):
            return None
        temp, producer = self._temps.compute(
            name_of(loop, block, "shared"), own, shared, unless_empty(when, block, loop)
        )
        return Replacement([producer], recall(temp, join(*at), loop.type, True))

    def _is_size(self, divisor: Expr) -> bool:
        return divisor.on_host and bare(divisor) is not ONE and self._facts.natural(divisor)
