"""Takes the gradients of a block's stores down to its loads.

A node's gradient is a function of the indices that the node depends on. What reaches it with more indices is summed
first, so each node is visited once, and the work is that of the block itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, reduce
from typing import Literal

from opkiln.ir.build import ONE, ZERO, add, all_of, apply, convert, items, mul, select, trip_count, type_test
from opkiln.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Checked,
    Const,
    Convert,
    Expr,
    Index,
    Load,
    Named,
    Reduce,
    Tensor,
    Widen,
    new_index,
    walk,
)
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Block
from opkiln.ir.types import CLASSES, INT
from opkiln.passes.analysis.conditions import both, negate
from opkiln.passes.analysis.cost import contractions, work
from opkiln.passes.editing import by_serial, name_of, zero
from opkiln.passes.gradients.activity import NoDerivative, smooth_operands, varying
from opkiln.passes.gradients.binding import Change, assigning, named
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.flows import Flow, gradient_type, guarded, is_zero, merged, spares_work
from opkiln.passes.gradients.formulas import operand_gradient
from opkiln.passes.gradients.shifts import is_only_a_shift
from opkiln.passes.gradients.statistics import Statistics
from opkiln.passes.gradients.sums import summed

# In additions: a gradient that costs more is stored before a reduction hands it to each of its terms.
_CHEAP_GRADIENT = 2
_MOST_DEPTH = 180


class Adjoints:
    def __init__(self, block: Block, facts: Facts, active: set[Tensor], stores_flows: bool = True) -> None:
        self._block, self._facts, self._stores_flows = block, facts, stores_flows
        self._roots = [store.value for store in block.stores]
        self._varying = varying(self._roots, active)
        self.statistics = Statistics(block, facts)
        # They fill the temps that the flows read, after the statistics' blocks.
        self.blocks: list[Block] = []
        self._depths: dict[Expr, int] = {}
        self._only_reads = cache(self._reads_alone)
        self._varying = varying(self._roots, active, self._shifts())

    def _shifts(self) -> set[Expr]:
        """The extremes and the elements that are subtracted from a whole row for nothing but its range."""
        nodes = [node for node in walk(*self._roots) if node in self._varying]
        spread = {child for node in nodes for child in smooth_operands(node) if child.free < node.free}
        below = set(walk(*spread))
        extremes = (node for node in nodes if isinstance(node, Reduce) and node.kind in ("max", "min"))
        reads = (node for node in nodes if node in below and isinstance(node, Named) and self._only_reads(node))
        return {node for node in (*extremes, *reads) if node in below and is_only_a_shift(node, self._roots)}

    def reaching_loads(self, seeds: list[tuple[Expr, Flow]]) -> Iterator[tuple[Load, Flow]]:
        arrived: dict[Expr, list[Flow]] = {}
        for node, flow in seeds:
            arrived.setdefault(node, []).append(flow)
        for node in reversed(list(walk(*self._roots))):
            flows = arrived.pop(node, []) if node in self._varying else []
            # Apart, the flows to a scan's term are each a scan.
            if not (self._only_reads(node) and any(isinstance(each, Index) and each.extent.free for each in node.free)):
                flows = _by_scope(flows)
            if self._stores_flows and not self._only_reads(node):
                flows = _by_scope([self.summed_to(node, flow) for flow in flows])
                flows = [
                    self._stored_flow(node, flow) if self._forks(node, flow, arrived) or self._is_deep(flow) else flow
                    for flow in flows
                ]
            for flow in flows:
                if isinstance(node, Load):
                    yield replace(node, subscript=self.statistics.value(node.subscript)), flow
                    continue
                for child, share in self._shares(node, flow):
                    if child in self._varying and not share.dead:
                        arrived.setdefault(child, []).append(share)

    def _is_deep(self, flow: Flow) -> bool:
        """The passes recurse, so a gradient may be only so much deeper than the deepest value that a spec can have."""
        for node in walk(flow.value):
            self._depths[node] = self._depths.get(node) or 1 + max(
                (self._depths[each] for each in node.children), default=0
            )
        return self._depths[flow.value] > _MOST_DEPTH and self._facts.storable(flow.scope)

    def _forks(self, node: Expr, flow: Flow, waiting: Iterable[Expr]) -> bool:
        """Whether all of a costly gradient passes here, on its way to a matrix product and to a bias or the like.

        The product needs it in memory anyway.
        """
        if sum(each in self._varying for each in smooth_operands(node)) < 2 or work(flow.value) <= _CHEAP_GRADIENT:
            return False
        products = [each for each in contractions(node) if each.free == node.free]
        if not any(map(self.statistics.is_worth_storing, products)) or any(each.free == node.free for each in waiting):
            return False
        return any(each.free < node.free and each in self._varying for each in walk(node))

    def _reads_alone(self, node: Expr) -> bool:
        """Whether a node is a load, at most scaled or chosen. The sums that it needs are then left to its gather."""
        match node:
            case _ if node not in self._varying or isinstance(node, Load):
                return True
            case Apply(operation="mul", operands=(a, b)) if a.on_host or b.on_host:
                pass
            case Widen() | Convert() | Named() | Checked() | Apply(operation="neg" | "select"):
                pass
            case Apply(operation="div", operands=(_, b)) if b.on_host:
                pass
            case _:
                return False
        return all(map(self._only_reads, smooth_operands(node)))

    def summed_to(self, node: Expr, flow: Flow) -> Flow:
        """The flow, summed over the indices that the node lacks."""
        over = by_serial(flow.scope - node.free)
        if not over:
            return flow
        total = summed(over, flow.marked(), self._facts)
        return self._stored_flow(node, total) if self._facts.storable(total.scope) else total

    def _stored_flow(self, node: Expr, flow: Flow) -> Flow:
        # A test of each element would keep its operands alive. One of a whole row costs nothing.
        own = () if flow.scope < set(self._block.indices) else flow.tests
        folded = [test for test in own if _compares_floats(test) and test.free == flow.scope and not spares_work(test)]
        kept = tuple(test for test in flow.tests if test not in folded)
        name = node.name if isinstance(node, Named) else name_of(node, self._block, "sum")
        value = self._stored(f"grad_{name}", flow.scope, flow.cleaned, (*filter(spares_work, kept), *folded))
        return Flow(value, flow.scope, kept, is_zero(value) if folded or flow.idle is not FALSE else FALSE)

    def _stored(self, name: str, level: frozenset[Expr], value: Expr, tests: tuple[Expr, ...] = ()) -> Expr:
        indices = self._facts.ordered(level, self._block.indices)
        temp, read = self._facts.temp_for(name, indices, value)
        when = self._block.when
        if contractions(value):
            # A contraction runs whatever becomes of its result.
            when = both(when, all_of(test for test in tests if test.on_host))
            tests = tuple(test for test in tests if not test.on_host)
        self.blocks.append(self._facts.filling(indices, {temp: guarded(tests, value)}, when))
        return read

    def _shares(self, node: Expr, flow: Flow) -> Iterator[tuple[Expr, Flow]]:
        """What each operand gets of a node's gradient."""
        # A choice by type can make a value an integer for some types.
        flow, value = flow.under(type_test(node.type, CLASSES["float"])), self.statistics.value
        match node:
            case Named(value=inner) | Checked(value=inner) | Widen(value=inner) | Convert(value=inner):
                yield inner, replace(flow, value=convert(flow.value, gradient_type(inner.type)))
            case Apply(operation="select", operands=(test, a, b)):
                yield a, flow.under(value(test))
                yield b, flow.under(negate(value(test)))
            case Apply(operation=operation, operands=operands) if (
                operation in ELEMENTWISE and ELEMENTWISE[operation].derivative
            ):
                values = {name: self._real(each) for name, each in zip("yab", (node, *operands), strict=False)}
                values["g"] = flow.value
                if operation == "mul" and operands[0] is operands[1]:
                    yield operands[0], replace(flow, value=mul(add(flow.value, flow.value), values["a"]))
                    return
                for operand, formula in zip(operands, ELEMENTWISE[operation].derivative, strict=True):
                    if formula != "0":
                        test, share = operand_gradient(formula, values)
                        yield operand, replace(flow, value=share).under(test)
            case Reduce():
                yield from ((node.term, each) for each in self._to_terms(node, flow))
            case _:
                name = node.operation if isinstance(node, Apply) else "this"
                raise NoDerivative(node, f"{name} has no derivative", "leave the inputs that reach it out of wrt")

    def _real(self, node: Expr) -> Expr:
        return convert(self.statistics.value(node), gradient_type(node.type))

    def _to_terms(self, node: Reduce, flow: Flow) -> list[Flow]:
        result, term, condition = self._real(node), self._real(node.term), self.statistics.value(node.condition)
        indices, stores = node.indices, self.statistics.is_worth_storing(node)

        def kept(name: str, other: Expr) -> Expr:
            return self._stored(name, node.free, other, tuple(filter(spares_work, flow.tests))) if stores else other

        def beside(name: str, kind: Literal["sum", "prod"], terms: Expr) -> Expr:
            """Another reduction over the same terms."""
            return kept(name, Reduce(terms.type, kind, indices, terms, condition))

        chosen: Expr = TRUE
        one, nothing = Const(term.type, 1.0), zero(term.type)
        if node.kind in ("max", "min"):
            chosen = apply("or", apply("eq", term, result), apply("isnan", term))
            # A term that is computed again may not round as it did, so the first extreme is known by its place.
            if (_slides(node) or _rounds(node.term)) and (flat := _flattened(indices)):
                place, loop, change = flat
                kind: Literal["argmax", "argmin"] = "argmax" if node.kind == "max" else "argmin"
                is_first = apply(
                    "eq", place, kept("first", Reduce(INT, kind, (loop,), change(term), change(condition)))
                )
                chosen = is_first if _slides(node) else apply("or", is_first, chosen)
            if not _slides(node):
                ties = beside("ties", "sum", select(chosen, one, nothing))
                flow = replace(flow, value=apply("div", flow.value, ties))
        if stores and (work(flow.value) > _CHEAP_GRADIENT or flow.idle not in (FALSE, is_zero(flow.value))):
            flow = self._stored_flow(node, flow)
        flow = replace(flow, scope=flow.scope | set(node.indices)).under(condition).under(chosen)
        if node.kind != "prod":
            return [flow]
        # The product of the other terms. A second zero is left in it as a term, to keep its own derivative.
        # Each part is a value of the result's times one of the term's, so that a running product's gradient is a scan.
        empty = is_zero(term)
        zeros, total = (
            beside(name, "sum", select(empty, each, nothing)) for name, each in {"zeros": one, "zero": term}.items()
        )
        rest = mul(flow.value, beside("nonzero", "prod", select(empty, one, term)))
        pair = select(apply("eq", zeros, add(one, one)), rest, nothing)
        return [
            replace(flow, value=apply("div", mul(flow.value, result), term)).under(negate(empty)),
            replace(flow, value=select(apply("eq", zeros, one), rest, mul(pair, total))).under(empty),
            replace(flow, value=apply("neg", mul(term, pair))).under(empty),
        ]


def _compares_floats(test: Expr) -> bool:
    return any(node.loads and node.type.ever("float") for node in walk(test))


def _by_scope(flows: list[Flow]) -> list[Flow]:
    scopes = dict.fromkeys(flow.scope for flow in flows)
    return [merged([flow for flow in flows if flow.scope == scope]) for scope in scopes]


def _slides(node: Reduce) -> bool:
    """Whether reductions for different results share their terms, as the windows of a pool and a scan's ranges do."""
    if not all(index.extent.on_host for index in node.indices):
        return _flattened(node.indices) is not None and not node.free <= named(node.term)
    parts = (part for load in walk(node.term) if isinstance(load, Load) for part in items(load.subscript))
    return any(part.free & set(node.indices) and part.free & node.free and not part.loads for part in parts)


def _rounds(term: Expr) -> bool:
    nodes = [node for node in walk(term) if node.loads and node.type.always("float")]
    operations = (ELEMENTWISE.get(node.operation) for node in nodes if isinstance(node, Apply))
    return any(node.binds for node in nodes) or any(each and each.ulp for each in operations)


def _flattened(indices: tuple[Index, ...]) -> tuple[Expr, Index, Change] | None:
    """The indices' ordinal, one loop over all its values, and the function that puts that loop in their place."""
    if len(indices) == 1 and not indices[0].vector:
        return indices[0], indices[0], lambda expr: expr
    if any(index.extent.free.intersection(indices) for index in indices):
        return None
    sizes = [trip_count(index) for index in indices]
    loop = new_index("place", reduce(mul, sizes))
    place: Expr = ZERO
    values: dict[Expr, Expr] = {}
    for n, (index, size) in enumerate(zip(indices, sizes, strict=True)):
        place = add(mul(place, size), apply("ravel", index, index.extent) if index.vector else index)
        ordinal = apply("floordiv", loop, reduce(mul, sizes[n + 1 :], ONE))
        ordinal = apply("mod", ordinal, size) if n else ordinal
        values[index] = apply("unravel", ordinal, index.extent) if index.vector else ordinal
    return place, loop, assigning(values)
