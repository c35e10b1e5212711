"""Gives an op further outputs: the results that its gradient would rather read than compute again.

They are the sums of its regions, which cost a whole forward pass and take little memory. The region's block stores
each at all of its points, and a second block takes the rows' own from the first column.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import is_

from opkiln.ir.build import ZERO, apply, convert, join, select
from opkiln.ir.expressions import TRUE, Expr, Load, Tensor
from opkiln.ir.program import Block, Declare, Op, Statement, Store
from opkiln.passes.analysis.access import can_raise, loaded, roots, stored, writers
from opkiln.passes.analysis.conditions import needed
from opkiln.passes.arguments import mark_arguments
from opkiln.passes.editing import Repeated, each_block, zero
from opkiln.passes.gradients.activity import active_tensors
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.regions import Region
from opkiln.passes.inlining import inline_temps
from opkiln.passes.regions import form_regions
from opkiln.passes.subscripts import simplify_subscripts


@dataclass(frozen=True)
class Saving:
    # Its outputs are the plain op's, and then the saved ones.
    op: Op
    # For each tensor that a region stores, the output that holds each of the region's sums. All go by their names.
    sums: Mapping[str, Mapping[str, str]]
    # The temps and outputs that the plain op lacks.
    added: frozenset[str]

    @property
    def outputs(self) -> list[Tensor]:
        return [each for each in self.op.outputs if each.name in self.added]

    @property
    def plain_body(self) -> tuple[Statement, ...]:
        def plain(block: Block) -> list[Block]:
            own = tuple(each for each in block.stores if each.tensor.name not in self.added)
            return [replace(block, stores=own)] if own else []

        return each_block(self.op.body, plain)


def fused(op: Op) -> tuple[Statement, ...]:
    """Fusion leaves fewer temps to keep, and brings attention into one block."""
    return form_regions(inline_temps(simplify_subscripts(mark_arguments(op)))).body


def saving(op: Op) -> Saving:
    """It keeps the op's name, docstring and signature, for the caller to replace."""
    op = replace(op, laws=(), examples=())
    statements = fused(op)
    facts, writing = Facts(replace(op, body=statements)), writers(statements)
    floats = {tensor for each in statements for tensor in loaded(each) if tensor.type.ever("float")}
    active = active_tensors(statements, {each for each in floats if each.role == "input"}, set(op.outputs))
    body: list[Statement] = []
    sums: dict[str, dict[str, str]] = {}
    outputs: list[Tensor] = []
    for block in statements:
        body.append(block)
        if not (isinstance(block, Block) and block.when is TRUE and stored(block) & active):
            continue
        region = Region.of(block, facts, set()) if all(len(writing[each]) == 1 for each in stored(block)) else None
        if region and _checks_no_more(region):
            body[-1:], saved = _saving_blocks(region)
            sums |= {each.name: {kind: output.name for kind, output in saved.items()} for each in stored(block)}
            outputs += saved.values()
    if not outputs:
        return Saving(op, {}, frozenset())
    added = writers(tuple(body)).keys() - writing.keys()
    op = replace(op, outputs=(*op.outputs, *outputs), steps=(*op.steps, *map(Declare, outputs)), body=tuple(body))
    return Saving(op, sums, frozenset(each.name for each in added))


def _checks_no_more(region: Region) -> bool:
    """A sum that the block needs only at times must not raise an `IndexError` at the others."""
    checking = filter(can_raise, region.nodes)
    return all(needed(roots(region.block), partial(is_, node), lambda _: True) is TRUE for node in checking)


def _saving_blocks(region: Region) -> tuple[list[Block], dict[str, Tensor]]:
    block, facts, column = region.block, region.facts, region.found.column
    saved: dict[str, Tensor] = {}
    whole: list[Store] = []
    of_rows: dict[Tensor, Expr] = {}
    for name, node in sorted({name: node for node, name in reversed(region.nodes.items())}.items()):
        temp, _ = facts.temp_for(f"saved_{name}", region.saved_at(name), node)
        saved[name] = target = Tensor(temp.name, temp.type, temp.shape, "output")
        if name != "weighted":
            target, _ = facts.temp_for(name, block.indices, node, Repeated)
            first = Load(target.type, target, join(*(ZERO if each is column else each for each in block.indices)))
            of_rows[saved[name]] = select(apply("lt", ZERO, column.extent), first, zero(first.type))
        whole.append(Store(target, join(*block.indices), convert(node, target.type)))
    storing = replace(block, stores=(*block.stores, *whole))
    return [storing, facts.filling(region.saved_at("top"), of_rows, TRUE)], saved
