"""Computes each heavy reduction once per combination of the indices that it depends on."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import all_of, apply, items, join, select, substitute
from opkiln.ir.expressions import TRUE, Accumulator, Expr, Index, Load, Reduce, Tensor, new_index, walk
from opkiln.ir.program import Block, Op, Store
from opkiln.ir.prover import largest
from opkiln.ir.types import TRUTH
from opkiln.passes.analysis.access import can_raise, counters, mentions, roots
from opkiln.passes.analysis.conditions import both, needed
from opkiln.passes.analysis.cost import is_heavy, reductions
from opkiln.passes.analysis.equivalence import pattern
from opkiln.passes.analysis.one_pass import is_paired, one_pass
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.analysis.softmax import has_weights, is_maximum
from opkiln.passes.analysis.sweeps import misplaced_nested, misplaced_outermost
from opkiln.passes.editing import Temps, by_serial, each_block, name_of, recall, replacing, rewrite, unproved, zero
from opkiln.passes.grouping import with_one_sweep


def hoist_reductions(op: Op, regions: bool = False) -> Op:
    """Moves every reduction that no schedule could place into a temp with a block of its own."""
    hoister = _Hoister(op)
    return replace(
        op, body=each_block(op.body, lambda block: (regions and hoister.region(block)) or hoister.hoist(block))
    )


class _Hoister:
    def __init__(self, op: Op) -> None:
        self._temps = Temps(op)
        self._shapes = Shapes(op)
        self._counters = counters(op.body)

    def hoist(self, block: Block) -> list[Block]:
        before: list[Block] = []
        while nodes := self._next(block):
            producer, values = self._materialise(nodes, block)
            before += self.hoist(producer)
            block = rewrite(block, replacing(values))
        return [*before, block]

    def region(self, block: Block) -> list[Block]:
        """The block as a region, if it is one once the sums over a single row or key, such as norms, have gone."""
        before: list[Block] = []
        nested = has_weights(*roots(block)) and any(
            len(reductions(node)) > 1 for node in reductions(*roots(block)) if is_maximum(node)
        )
        while nested or is_paired(*roots(block)):
            if one_pass(block, self._shapes):
                return [*before, block]
            norm = next((node for node in reductions(*roots(block)) if self._is_norm(node, block)), None)
            if norm is None:
                break
            producer, values = self._materialise([norm], block)
            before.append(producer)
            block = rewrite(block, replacing(values))
        return []

    def _is_norm(self, node: Expr, block: Block) -> bool:
        reads = {each.free for each in walk(node) if isinstance(each, Load)}
        is_plain = is_heavy(node) and len(reductions(node)) == len(reads) == 1
        return is_plain and all(isinstance(index, Index) and self._capacity(index, block) for index in node.free)

    def _next(self, block: Block) -> list[Expr]:
        """The reductions for the next new block. Nested ones go first, as the others may be able to use them."""
        for node in misplaced_nested(block):
            if all(isinstance(index, Index) and self._capacity(index, block) is not None for index in node.free):
                return [node]
        nodes = misplaced_outermost(block)
        if not nodes or not misplaced_outermost(with_one_sweep(block)):
            return []
        first = min(nodes, key=lambda node: len(node.free))
        need = _need(first, block)
        return [node for node in nodes if node.free == first.free and _need(node, block) is need]

    def _capacity(self, index: Index, block: Block) -> Expr | None:
        """A size for a temp's axis that holds `index`. Unlike an extent, it must not vary from run to run."""
        size = largest(index.extent)
        if size is not None and not mentions(size, self._counters):
            return size
        if index not in block.indices:
            return None
        parts = items(block.stores[0].subscript)
        sizes = self._shapes.cut(block.stores[0].tensor.shape, parts)
        return next((size for part, size in zip(parts, sizes, strict=True) if index in part.free), None)

    def _materialise(self, nodes: list[Expr], block: Block) -> tuple[Block, dict[Expr, Expr]]:
        """A block that stores reductions with the same free indices, and what to read in their place."""
        inner = by_serial(nodes[0].free - set(block.indices))
        indices = [*(index for index in block.indices if index in nodes[0].free), *inner]
        shape = join(*(self._capacity(index, block) or index.extent for index in indices))
        ragged = [index for index in inner if not index.extent.on_host]
        parallel = {index: new_index(index.name, largest(index.extent) or index.extent) for index in inner}
        renamed = replacing(dict(parallel.items()))
        own = tuple(parallel.get(index, index) for index in indices)

        need = _need(nodes[0], block)
        when = both(block.when, need) if need.on_host else block.when
        guard = all_of((*(apply("lt", index, index.extent) for index in ragged), TRUE if need.on_host else need))
        stores: list[Store] = []
        values: dict[Expr, Expr] = {}
        for node in nodes:
            value = renamed(select(guard, unproved(node, ragged), zero(node.type)))
            temp, producer = self._temps.compute(name_of(node, block, "reduced"), own, value, shape=shape)
            stores += producer.stores
            values |= _readers(node, temp, indices, block, everywhere=need is TRUE)
        return Block(own, tuple(stores), when), values


def _need(node: Expr, block: Block) -> Expr:
    """When a reduction must be computed: exactly if it can raise, else as far as the host can tell."""
    if not can_raise(node):
        return needed(roots(block), lambda each: each is node, known=lambda test: test.on_host)
    need = needed(
        roots(block),
        lambda each: each is node,
        known=lambda test: not any(isinstance(variable, Accumulator) for variable in test.free),
    )
    # Where a test uses the reduction itself, the test is only reached if the reduction is not needed there.
    need = substitute(need, {node: zero(node.type)})
    others = by_serial(need.free - node.free)
    return Reduce(TRUTH, "any", tuple(others), need, TRUE) if others else need


def _readers(node: Expr, temp: Tensor, indices: list[Index], block: Block, everywhere: bool) -> dict[Expr, Expr]:
    """Loads of `temp` for `node` and, if it is computed `everywhere`, for its likes with other indices."""
    outline, variables = pattern(node)
    values = {}
    for other in reductions(*roots(block)) if everywhere else [node]:
        other_outline, other_variables = pattern(other)
        if other_outline is outline and len(other_variables) == len(variables):
            position = join(*(other_variables[variables.index(index)] for index in indices))
            values[other] = recall(temp, position, node.type, proved=True)
    return values
