"""Takes the gradient of a region, such as attention, as further regions, none of which keeps a score.

Each row's maximum, total and weighted sums are read from the forward pass's saved results, or a first region computes
them again. Then a weight's gradient is

    share * sum(seed * value for column) + offset

with two numbers for each row, and each operand's gradient is one sum of `Paired` weights times the other operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from opkiln.ir.build import ZERO, add, all_of, apply, convert, join, mul, select, sub, substitute, widen
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Index, Load, Paired, Reduce, Tensor, walk
from opkiln.ir.program import Block
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.conditions import both, needed, negate
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.one_pass import OnePass, multiplies, one_pass, unchecked
from opkiln.passes.analysis.softmax import Softmax, masks
from opkiln.passes.editing import PerHead, Statistic, replacing, rewrite, zero
from opkiln.passes.gradients.activity import varying
from opkiln.passes.gradients.adjoints import Adjoints
from opkiln.passes.gradients.binding import assigning, named, renewed
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.flows import Flow, guarded, is_zero, merged, tests_in
from opkiln.passes.gradients.shifts import is_only_a_shift
from opkiln.passes.sharing import shared


@dataclass(frozen=True)
class Derived:
    blocks: list[Block]
    # Each block stores one of the products' operands, and comes with the temp that then holds that operand's gradient.
    operands: list[tuple[Block, Tensor]]
    # The region's block with its reductions as constants, for the calls that this gradient serves.
    epilogue: Block


@dataclass(frozen=True)
class Region:
    block: Block
    found: OnePass
    softmax: Softmax
    # The index that runs along the queries of one head.
    query: Index
    facts: Facts
    active: set[Tensor]

    @staticmethod
    def of(block: Block, facts: Facts, active: set[Tensor]) -> Region | None:
        """It is for the calls in which the gradient reaches the score only through its sum, and not a bias."""
        found = one_pass(block := shared(block), facts.shapes)
        if not (found and found.softmax and found.weighted and found.key.extent is facts.bound(found.stop)):
            return None
        softmax, (dot,) = found.softmax, found.dots
        loops = {*softmax.tops, *softmax.totals, found.weighted}
        others = reductions(
            *(substitute(root, {each: zero(each.type) for each in loops}) for root in roots(found.block))
        )
        rest = substitute(found.score, {dot.total: zero(dot.total.type)})
        if others or reductions(rest) or not multiplies(dot) or dot.total.type != found.weighted.type:
            return None
        if any(facts.varies(index.extent) for index in (*block.indices, found.key)) or len(softmax.tops) > 1:
            return None
        is_shifted = is_only_a_shift(softmax.tops[0], [store.value for store in found.block.stores])
        if not is_shifted or not (query := _query(found)):
            return None
        learned = varying([found.score, softmax.weight], active)
        factors = substitute(softmax.weight, {softmax.gap: zero(softmax.gap.type)})
        tests = needed([rest, factors], lambda node: isinstance(node, Load) and node in learned, lambda n: n.on_host)
        if tests is TRUE:
            return None
        return Region(replace(block, when=both(block.when, negate(tests))), found, softmax, query, facts, active)

    @property
    def _rows(self) -> list[Index]:
        """Neighbouring queries are neighbours in memory."""
        return [*(each for each in self.block.indices if each not in (self.query, self.found.column)), self.query]

    @property
    def _kinds(self) -> dict[str, tuple[Expr, ...]]:
        assert self.found.weighted is not None
        return {"weighted": (self.found.weighted,), "top": self.softmax.tops, "total": self.softmax.totals}

    @cached_property
    def nodes(self) -> dict[Expr, str]:
        """The block's own sums, which still have their checks, and the kind of each."""
        names = {node: name for name, nodes in self._kinds.items() for node in nodes}
        return {each: names[unchecked(each)] for each in reductions(*roots(self.block)) if unchecked(each) in names}

    def saved_at(self, name: str) -> list[Index]:
        return [each for each in self.block.indices if name == "weighted" or each is not self.found.column]

    def reading(self, saved: Mapping[str, Tensor]) -> dict[Expr, Expr]:
        """What stands for each of the block's sums, if those tensors hold them."""
        reads = {name: Load(each.type, each, join(*self.saved_at(name)), True) for name, each in saved.items()}
        return {node: convert(widen(reads[name]), node.type) for node, name in self.nodes.items()}

    def gradient(self, seeds: list[Flow], saved: Mapping[str, Tensor]) -> Derived | None:
        found, softmax, facts, column = self.found, self.softmax, self.facts, self.found.column
        assert found.weighted is not None
        one, indices = Const(found.weighted.type, 1.0), self.block.indices
        kept = {name: facts.temp_for(name, indices, nodes[0]) for name, nodes in self._kinds.items() if nodes}
        nodes, given = self.nodes, self.reading(saved) if saved else {}
        epilogue = rewrite(self.block, replacing({node: kept[name][1] for node, name in nodes.items()}), indices)
        flows = {name: self._flow_to(kept[name][0], epilogue, seeds) for name in kept if name != "top"}
        of_rows = replacing(
            {read: assigning({column: ZERO})(read) for name, (_, read) in kept.items() if name != "weighted"}
        )

        to_sum, to_total = flows["weighted"], flows.get("total")
        if not to_sum or to_sum.idle is not FALSE or any(column in of_rows(test).free for test in to_sum.tests):
            return None
        if to_total and (to_total.idle is not FALSE or set(to_total.tests) != set(to_sum.tests)):
            return None
        seed, share = _factors(of_rows(to_sum.value), lambda factor: column not in factor.free)
        offset = convert(of_rows(to_total.value), one.type) if to_total else zero(one.type)
        if softmax.normalised:
            share = apply("div", share, convert(of_rows(kept["total"][1]), one.type))
            moved = mul(share, mul(seed, kept["weighted"][1]))
            offset = sub(offset, moved) if to_total else apply("neg", moved)

        when = both(self.block.when, apply("lt", ZERO, column.extent))
        offset, scale = _factors(offset, lambda factor: column not in factor.free)
        rows = {"share": share, "offset": mul(Reduce(one.type, "sum", (column,), offset, TRUE), scale)}
        rows |= {name: of_rows(kept[name][1]) for name in ("top", "total") if name in kept}
        statistics = {name: facts.temp_for(f"row_{name}", self._rows, each, Statistic) for name, each in rows.items()}
        reads = {name: read for name, (_, read) in statistics.items()}
        seed_temp, reads["seed"] = facts.temp_for("seed", indices, seed)
        compact = replacing({kept[name][1]: reads[name] for name in ("top", "total") if name in kept})
        blocks = [
            facts.filling(indices, {kept[nodes[node]][0]: given.get(node, node) for node in nodes}, self.block.when),
            facts.filling(indices, {seed_temp: seed}, when),
            facts.filling(self._rows, {statistics[name][0]: value for name, value in rows.items()}, when),
        ]
        operands: list[tuple[Block, Tensor]] = []
        for name, own, operand, total in self._sums(reads, map(compact, to_sum.tests)):
            if total is not None and operand in varying([operand], self.active):
                gradient, _ = facts.temp_for(f"grad_{name}", own, total, PerHead)
                blocks.append(facts.filling(own, {gradient: total}, when))
                operands.append((facts.filling(own, {facts.temp_for(name, own, operand)[0]: operand}, when), gradient))
        return Derived(blocks, operands, epilogue)

    def _sums(self, reads: dict[str, Expr], tests: Iterable[Expr]) -> list[tuple[str, list[Index], Expr, Expr | None]]:
        """For each operand: its name, its indices, itself and its gradient."""
        found, softmax, (dot,) = self.found, self.softmax, self.found.dots
        key, column, (inner,), real = found.key, found.column, dot.total.indices, dot.total.type
        pairs = [*self._rows, key]
        stand_in, given = self.facts.temp_for("dot", pairs, dot.total)
        score = convert(substitute(found.score, {dot.total: given}), reads["top"].type)
        weight = substitute(softmax.weight, {softmax.gap: convert(sub(score, reads["top"]), softmax.gap.type)})
        (along,), change = renewed([column])
        reaching = Reduce(real, "sum", (along,), change(mul(reads["seed"], found.value)), TRUE)
        seed = Flow(add(mul(reads["share"], reaching), reads["offset"]), frozenset(pairs))
        pairing = self.facts.filling(pairs, {stand_in: given}, TRUE)
        weighing = Block(tuple(pairs), (replace(pairing.stores[0], value=convert(weight, real)),))
        to_dot = self._flow_to(stand_in, weighing, [seed])

        # A score that is computed again may round otherwise. Where scores are huge, that must not overflow a weight.
        limited = select(softmax.falls, apply("min", weight, Const(weight.type, 2.0)), weight)
        finite = {apply("eq", weight, Const(weight.type, inf)): FALSE, weight: limited}
        counts = [*tests_in(found.condition), *tests, *(t if holds else negate(t) for t, holds in masks(score))]
        counts += [apply("le", found.start, key)] * (found.start is not ZERO)
        counts += [apply("lt", key, found.stop)] * (found.stop is not key.extent)
        counts = [test for test in dict.fromkeys(counts) if given not in walk(test)]

        def total(flow: Flow | None, over: Index, other: Expr) -> Expr | None:
            if flow is None:
                return None
            value = guarded((test for test in flow.tests if test not in counts), flow.cleaned)
            value = substitute(substitute(value, finite), {given: dot.total})
            value, scale = _factors(value, lambda factor: factor.on_host)
            term = mul(Paired(real, "weight", value), other)
            return _times(Reduce(real, "sum", (over,), term, all_of(counts)), scale)

        (term,), apart = renewed([inner])
        left, right, keys = apart(dot.left), apart(dot.right), [*self._rows[:-1], key]
        to_value = Flow(mul(convert(weight, real), reads["share"]), frozenset(pairs))
        return [
            ("left", [*self.facts.ordered(self._rows, self.block.indices), term], left, total(to_dot, key, right)),
            ("right", [*keys, term], right, total(to_dot, self.query, left)),
            ("value", [*keys, column], found.value, total(to_value, self.query, reads["seed"])),
        ]

    def _flow_to(self, temp: Tensor, block: Block, seeds: Sequence[Flow]) -> Flow | None:
        """What reaches a temp that the block reads at its own indices."""
        adjoints = Adjoints(block, self.facts, {temp}, stores_flows=False)
        seeded = [(store.value, seed) for store, seed in zip(block.stores, seeds, strict=True)]
        flows = [flow for _, flow in adjoints.reaching_loads(seeded)]
        return merged(flows) if flows else None


def _query(found: OnePass) -> Index | None:
    """The one index along which rows share all keys and values, or of several, the one that limits their keys."""
    operands = named(found.dots[0].right) | named(found.value)
    own = [each for each in found.block.indices if each is not found.column and each not in operands]
    orders = (node for node in walk(found.condition, found.score) if getattr(node, "operation", "") in ("lt", "le"))
    limits = found.stop.free.union(*(node.free for node in orders if found.key in node.free and not node.loads))
    own = own if len(own) == 1 else [each for each in own if each in limits]
    return own[0] if len(own) == 1 and not own[0].vector else None


def _factors(value: Expr, is_steady: Callable[[Expr], bool]) -> tuple[Expr, Expr]:
    """A value as the product of the rest of it, and its steady factors."""
    match bare(value):
        case Apply(operation="neg", operands=(a,)):
            own, same = _factors(a, is_steady)
            return own, apply("neg", same)
        case Apply(operation="mul" | "div" as operation, operands=(a, b)) if is_steady(b):
            own, same = _factors(a, is_steady)
            return own, apply(operation, same, b)
        case Apply(operation="mul", operands=(a, b)) if is_steady(a):
            return _factors(mul(b, a), is_steady)
    return value, Const(value.type, 1.0)


def _times(total: Expr, factor: Expr) -> Expr:
    """A sum with no terms stays 0, though the factor of its terms is infinite."""
    if factor is Const(factor.type, 1.0):
        return total
    return Flow(mul(total, factor), total.free, idle=is_zero(total)).cleaned
