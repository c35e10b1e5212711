"""Computes a long loop of a literal length once, where a block would repeat it along an axis that it does not use."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import join
from opkiln.ir.program import Block, Op
from opkiln.passes.analysis.access import can_raise, counters, mentions, roots
from opkiln.passes.analysis.cost import is_heavy, is_static, reductions
from opkiln.passes.analysis.filters import is_long
from opkiln.passes.editing import Temps, each_block, name_of, recall, replacing, rewrite
from opkiln.passes.replacements import axes


def hoist_invariants(op: Op) -> Op:
    """Schedules take a loop whose length is known when a kernel is built for a short one, such as a stencil's."""
    temps, varying = Temps(op), counters(op.body)

    def hoisted(block: Block) -> list[Block]:
        for node in filter(is_long, reductions(*roots(block))):
            if not node.free <= set(block.indices) or can_raise(node) or any(map(is_heavy, reductions(node))):
                continue
            repeats = any(index not in node.free and not is_static(index.extent) for index in block.indices)
            if repeats and not mentions(join(*node.free), varying):
                order = axes(node.free, block)
                temp, producer = temps.compute(name_of(node, block, "reduced"), order, node, block.when)
                value = recall(temp, join(*order), node.type, True)
                return [producer, *hoisted(rewrite(block, replacing({node: value})))]
        return [block]

    return replace(op, body=each_block(op.body, hoisted))
