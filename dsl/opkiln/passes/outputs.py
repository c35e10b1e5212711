"""Makes every output write-only and written in one go, so that any window of it can be computed alone."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import join
from opkiln.ir.expressions import Tensor
from opkiln.ir.program import Block, Op, blocks
from opkiln.passes.analysis.access import has_repeat, loaded, stored, writers
from opkiln.passes.analysis.conditions import exclusive
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Draft, Temps, copying, each_block, redirect_loads, redirect_stores


def draft_outputs(op: Op) -> Op:
    """Computes each other output in a temp, and copies it at the end. Fusion removes most such copies."""
    if has_repeat(op) or op.inout:
        return op
    shapes, temps, writing = Shapes(op), Temps(op), writers(op.body)
    read = frozenset[Tensor]().union(*map(loaded, op.body))
    direct = {
        output for output in op.outputs if output not in read and _written_once(output, writing.get(output, []), shapes)
    }
    while mixed := [block for block in blocks(op.body) if stored(block) & direct and stored(block) - direct]:
        direct.difference_update(*map(stored, mixed))
    drafts = {
        output: temps.new(f"{output.name}_value", output.type, output.shape, Draft)
        for output in op.outputs
        if output not in direct
    }
    if not drafts:
        return op
    body = each_block(op.body, lambda block: [redirect_stores(redirect_loads(block, drafts), drafts)])
    return replace(op, body=(*body, *(copying(draft, output) for output, draft in drafts.items())))


def _written_once(output: Tensor, writing: list[Block], shapes: Shapes) -> bool:
    stores = [(block, store) for block in writing for store in block.stores if store.tensor is output]
    if not all(store.subscript is join(*block.indices) and shapes.whole(block, store) for block, store in stores):
        return False
    return exclusive(*(block.when for block, _ in stores))
