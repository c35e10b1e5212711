"""What is known of an op's host values, and the temps that can be made from that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from opkiln.ir.build import ONE, ZERO, all_of, apply, convert, join, rank, select, substitute, widen
from opkiln.ir.conditions import conjuncts
from opkiln.ir.expressions import (
    TRUE,
    Apply,
    Comprehension,
    Expr,
    Index,
    Load,
    Reduce,
    Symbol,
    Tensor,
    integer,
    new_index,
    walk,
)
from opkiln.ir.polynomials import collected, linear
from opkiln.ir.program import Block, Define, Op, Repeat, Require, Statement, Store
from opkiln.ir.prover import largest
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import mentions
from opkiln.passes.analysis.shapes import Shapes, host_facts
from opkiln.passes.editing import Temps, by_serial, stored_type, unproved, zero
from opkiln.passes.gradients.binding import assigning


class Facts:
    def __init__(self, op: Op) -> None:
        self.shapes, self.temps, self.prover = Shapes(op), Temps(op), host_facts(op)
        # What the host has to work out for the gradient alone.
        self.steps: list[Define] = []
        self.capacity = cache(self._capacity)
        required = (each for step in op.steps if isinstance(step, Require) for each in conjuncts(step.condition))
        self._required = {self.shapes.resolve(each) for each, holds in required if holds}
        self.add_counters(op.body)

    def add_counters(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Repeat):
                self.prover.counters[statement.counter] = statement.count
                self.add_counters(statement.body)

    def varies(self, expr: Expr) -> bool:
        """Whether a value follows the counter of a `repeat`."""
        return mentions(expr, frozenset(self.prover.counters))

    def positive(self, value: Expr, indices: Iterable[Index]) -> bool:
        """Whether a host value is positive, given that these indices have any values."""
        busy = (apply("lt", ZERO, index.extent) for index in indices if not index.vector and index.extent.on_host)
        prover = self.prover.assuming(busy)
        match self.shapes.resolve(value):
            case Apply(operation="floordiv", operands=(a, b)) if (
                apply("eq", apply("mod", a, b), ZERO) in self._required
            ):
                if prover.below(ZERO, a) and prover.below(ZERO, b):
                    return True
        return prover.below(ZERO, value)

    def bound(self, extent: Expr) -> Expr | None:
        """A host value that an extent never passes."""
        if (most := largest(extent)) is not None:
            return most
        if span := self.prover.span(extent):
            return apply("max", span[1], ZERO)
        # Such as `n + 1 - max(n - width, 0)`, which is at most what either operand would make it.
        for node in reversed(list(walk(extent))):
            if isinstance(node, Apply) and node.operation in ("min", "max") and node.free and not node.vector:
                if not (parts := linear(extent, node)) or node in walk(parts[1]) or parts[0] not in (ONE, integer(-1)):
                    continue
                arms = sorted(
                    (collected(substitute(extent, {node: arm})) for arm in node.operands), key=lambda arm: len(arm.free)
                )
                ends = [self.bound(arm) for arm in arms]
                if (node.operation == "min") == (parts[0] is ONE):
                    return next((apply("max", end, ZERO) for end in ends if end is not None), None)
                return None if ends[0] is None or ends[1] is None else apply("max", ends[0], ends[1])
        return None

    def _capacity(self, size: Expr) -> Expr:
        """The most that a host size is in any turn of the `repeat`s around it."""
        if size.vector and self.varies(size):
            axis = new_index("axis", rank(size))
            return Comprehension(INT, axis, self._most(apply("element", size, axis)))
        return self.define("most", self._most(size)) if self.varies(size) else size

    def _most(self, size: Expr) -> Expr:
        most = size
        for counter, count in reversed(self.prover.counters.items()):
            if not mentions(most, frozenset({counter})):
                continue
            turn = new_index("turn", count)
            most = substitute(most, {counter: turn})
            known = self.bound(most) if most.free == {turn} else None
            most = known or apply("max", Reduce(INT, "max", (turn,), most, TRUE), ZERO)
        return most

    def define(self, name: str, value: Expr) -> Expr:
        """A name for a host value."""
        symbol = Symbol(INT, self.temps.new(name, INT, ONE).name)
        self.steps.append(Define(symbol, value))
        self.prover.learn_definition(symbol, value)
        return symbol

    def storable(self, level: Iterable[Expr]) -> bool:
        """Whether a temp can hold a value for each combination of these variables."""
        return all(isinstance(each, Index) and self.bound(each.extent) is not None for each in level)

    def ordered(self, level: Iterable[Expr], model: Sequence[Index]) -> list[Index]:
        """Indices in the order of a block's, and then the others."""
        own = by_serial(level)
        return [*(index for index in model if index in own), *(index for index in own if index not in model)]

    def temp_for(
        self, name: str, indices: Sequence[Index], value: Expr, kind: type[Tensor] = Tensor
    ) -> tuple[Tensor, Expr]:
        """A temp for a value at all values of some indices, and what reads it there."""
        sizes = (self.capacity(self.bound(index.extent) or index.extent) for index in indices)
        temp = self.temps.new(name, stored_type(value.type), join(*sizes), kind)
        return temp, convert(widen(Load(temp.type, temp, join(*indices), True)), value.type)

    def filling(self, indices: Sequence[Index], values: dict[Tensor, Expr], when: Expr) -> Block:
        """The block that fills temps from `temp_for`."""
        own = [new_index(index.name, self.bound(index.extent) or index.extent) for index in indices]
        change = assigning(dict(zip(indices, own, strict=True)))
        ragged = [index for index in indices if not index.extent.on_host]
        within = all_of(apply("lt", index, index.extent) for index in ragged)
        guarded = {temp: select(within, unproved(each, ragged), zero(each.type)) for temp, each in values.items()}
        stores = (Store(temp, join(*own), convert(change(each), temp.type)) for temp, each in guarded.items())
        return Block(tuple(own), tuple(stores), when)
