"""Makes every output write-only, so that any window of it can be computed alone."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from opkiln.ir.build import items, join, rank, sub
from opkiln.ir.expressions import TRUE, Const, Index, Load, Tensor
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block, Op, blocks
from opkiln.passes.analysis.access import has_repeat, loaded, roots, stored, writers
from opkiln.passes.analysis.conditions import exclusive
from opkiln.passes.analysis.cost import is_heavy, reductions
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
    limited = [] if _ranks_differ(op) else blocks(op.body)
    while mixed := [block for block in limited if stored(block) & direct and stored(block) - direct]:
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


def _ranks_differ(op: Op) -> bool:
    """No call of such an op has a partial window, so a block may store temps beside its outputs."""
    gaps = (collected(sub(rank(each.shape), rank(op.outputs[0].shape))) for each in op.outputs)
    return any(isinstance(gap, Const) and gap.value for gap in gaps)


def _written_once(output: Tensor, writing: list[Block], shapes: Shapes) -> bool:
    stores = [(block, store) for block in writing for store in block.stores if store.tensor is output]
    if not all(store.subscript is join(*block.indices) and shapes.whole(block, store) for block, store in stores):
        return False
    return exclusive(*(block.when for block, _ in stores))


def store_directly(op: Op) -> Op:
    """Drops each draft that fusion has left, if only its copy reads it: its pieces go straight to the output."""
    shapes = Shapes(op)
    for draft in [tensor for tensor in writers(op.body) if isinstance(tensor, Draft)]:
        if copy := final_copy(draft, op, shapes):
            op = replace(op, body=each_block(op.body, partial(_directly, draft, copy)))
    return op


def _directly(draft: Tensor, copy: Block, block: Block) -> list[Block]:
    if draft not in stored(block):
        return [] if block == copy else [block]
    own = replace(block, stores=tuple(store for store in block.stores if store.tensor is draft))
    others = replace(block, stores=tuple(store for store in block.stores if store.tensor is not draft))
    return [redirect_stores(own, {draft: copy.stores[0].tensor}), *[others] * bool(others.stores)]


def final_copy(draft: Tensor, op: Op, shapes: Shapes) -> Block | None:
    """The block that copies a draft to its output, if the draft's stores could as well go there."""
    readers = [block for block in blocks(op.body) if draft in loaded(block)]
    if not isinstance(draft, Draft) or len(readers) != 1 or len(readers[0].stores) != 1 or readers[0].when is not TRUE:
        return None
    (copy,) = readers[0].stores
    if copy.tensor.role != "output" or copy.value is not Load(draft.type, draft, copy.subscript, True):
        return None
    writing = [block for block in blocks(op.body) if draft in stored(block)]
    return readers[0] if all(_takes_a_window(block, draft, shapes) for block in writing) else None


def _takes_a_window(block: Block, draft: Tensor, shapes: Shapes) -> bool:
    """Whether a block is a map whose stores all have the same groups of axes, each of which is one whole index."""
    stores = [store for store in block.stores if store.tensor is draft]
    layouts = {tuple(item if item.vector else None for item in items(store.subscript)) for store in stores}
    if len(layouts) > 1 or any(map(is_heavy, reductions(*roots(block)))) or any(store.scatter for store in stores):
        return False
    parts = items(stores[0].subscript)
    groups = [(part, size) for part, size in zip(parts, shapes.cut(draft.shape, parts), strict=True) if part.vector]
    return len(dict(groups)) == len(groups) and all(
        isinstance(part, Index) and shapes.same(part.extent, size) for part, size in groups
    )
