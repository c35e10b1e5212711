"""Keeps the results of a block's reductions in temps, so that its gradients compute each of them once."""

from __future__ import annotations

from functools import cache

from opkiln.ir.build import rebuild
from opkiln.ir.expressions import Apply, Expr, Fold, Index, Named, Reduce, Tensor, walk
from opkiln.ir.program import Block
from opkiln.passes.analysis.conditions import negate
from opkiln.passes.analysis.cost import contractions, is_heavy
from opkiln.passes.editing import name_of
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.flows import guarded, spares_work, tests_in
from opkiln.passes.gradients.sums import in_tiles


class Statistics:
    """A statistic is a reduction, or what is made of it for the same indices, such as a row's `rsqrt(variance)`."""

    def __init__(self, block: Block, facts: Facts) -> None:
        self._block, self._facts = block, facts
        self._nodes = list(walk(*(store.value for store in block.stores)))
        self._kept: dict[Expr, tuple[Tensor, Expr]] = {}
        self.value = cache(self._value)
        statistics: set[Expr] = set()
        for node in self._nodes:
            for child in node.children:
                is_row = child.free < set(block.indices) and child.type.always("float")
                if child in statistics and is_row and (child.free != node.free or node.binds):
                    self._keep(child)
            if self.is_worth_storing(node):
                self._keep(node)
            if node in self._kept or any(each in statistics and each.free == node.free for each in node.children):
                statistics.add(node)

    def is_worth_storing(self, node: Expr) -> bool:
        """A short loop inside another is run again instead."""
        if not (isinstance(node, Reduce | Fold) and node.loads and self._facts.storable(node.free)):
            return False
        return is_heavy(node) or node.free <= set(self._block.indices)

    def _keep(self, node: Expr) -> None:
        if node not in self._kept and self._facts.storable(node.free):
            name = node.name if isinstance(node, Named) else name_of(node, self._block, "statistic")
            self._kept[node] = self._facts.temp_for(name, self._facts.ordered(node.free, self._block.indices), node)

    def _value(self, node: Expr) -> Expr:
        """A node of the block, with its statistics read from their temps."""
        if node in self._kept:
            return self._kept[node][1]
        return rebuild(node, self.value) if node.loads and not isinstance(node, Index) else node

    def blocks(self) -> list[Block]:
        """Statistics for the same indices share a block, unless one needs the other by way of other indices."""
        stages: dict[Expr, int] = {}
        below: dict[Expr, frozenset[Expr]] = {}
        for node in self._nodes:
            nearest = frozenset[Expr]().union(*(below[child] for child in node.children))
            if node in self._kept:
                after = (stages[each] + (each.free != node.free or each in contractions(each)) for each in nearest)
                stages[node], nearest = max(after, default=0), frozenset({node})
            below[node] = nearest
        groups: dict[tuple[int, frozenset[Expr]], list[Expr]] = {}
        for node in sorted(stages, key=stages.__getitem__):
            groups.setdefault((stages[node], node.free), []).append(node)
        tests = self._tests()
        return [self._filling(nodes, tests) for nodes in groups.values()]

    def _filling(self, nodes: list[Expr], tests: dict[Expr, tuple[Expr, ...]]) -> Block:
        @cache
        def spelled(node: Expr) -> Expr:
            if node in self._kept and node not in nodes:
                return self.value(node)
            own = rebuild(node, spelled)
            return in_tiles(own, self._facts) if isinstance(own, Reduce) and own.type.always("float") else own

        values = {self._kept[node][0]: guarded(map(spelled, tests[node]), spelled(node)) for node in nodes}
        return self._facts.filling(self._facts.ordered(nodes[0].free, self._block.indices), values, self._block.when)

    def _tests(self) -> dict[Expr, tuple[Expr, ...]]:
        """For each node, the tests that spare work and that hold wherever it is needed."""
        tests: dict[Expr, tuple[Expr, ...]] = {store.value: () for store in self._block.stores}
        for node in reversed(self._nodes):
            edges = [(child, tests[node]) for child in node.children]
            if isinstance(node, Apply) and node.operation == "select" and not node.vector:
                test, a, b = node.operands
                edges[1:] = (a, (*tests[node], *tests_in(test))), (b, (*tests[node], *tests_in(negate(test))))
            for child, known in edges:
                usable = (each for each in known if spares_work(each) and each.free <= child.free & node.free)
                tests[child] = tuple(each for each in usable if each in tests.get(child, known))
        return tests
