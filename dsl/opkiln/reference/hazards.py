"""Finds out whether a value needs something that goes wrong: a failed check, or a float that is not finite."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from weakref import WeakKeyDictionary

import numpy as np

from opkiln.ir.expressions import Apply, Checked, Comprehension, Const, Expr, Fold, Index, Load, Reduce, Tensor
from opkiln.ir.types import Scalar
from opkiln.reference.expressions import Evaluator
from opkiln.reference.intervals import magnitude
from opkiln.reference.memory import Contents
from opkiln.reference.reductions import combined
from opkiln.reference.scopes import Scope
from opkiln.reference.values import NEVER, Integers, Vector, any_of, between, both, decided, negated


class Hazard:
    """One thing that can go wrong, followed from where it arises to the stores that need it."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        # Whether any store meets it, in the reference and in any kernel.
        self.happens = self.possible = False
        # Whether it reaches an output in every kernel. One that fuses a temp away only computes what is read of it.
        self.certain = False
        self._spoiled: dict[Tensor, Contents] = {}
        self._reaches: dict[Expr, bool] = {}
        self._found: WeakKeyDictionary[Scope, dict[Expr, Integers]] = WeakKeyDictionary()

    def can_arise(self, node: Expr) -> bool:
        raise NotImplementedError

    def arises(self, node: Expr, scope: Scope) -> Integers:
        raise NotImplementedError

    def note(self, tensor: Tensor, shape: tuple[int, ...], at: Vector, met: Integers, box: tuple[int, ...]) -> None:
        """Records where a store met the hazard."""
        self.happens |= bool(met.nominal.any())
        self.possible |= bool(met.high.any())
        if tensor.role != "temp":
            self.certain |= bool(met.low.any())
        elif tensor in self._spoiled or met.low.any():
            if tensor not in self._spoiled:
                self._spoiled[tensor] = Contents.zeros(shape, Scalar.BOOL)
                self._reaches.clear()
            self._spoiled[tensor].write(at, met, box)

    def met(self, node: Expr, scope: Scope) -> Integers:
        """Where the node's value needs the hazard."""
        if not self._within_reach(node):
            return NEVER
        scope = scope.home(node)
        found = self._found.setdefault(scope, {})
        if node not in found:
            met = self._inherited(node, scope)
            met = any_of(met, self.arises(node, scope)) if self.can_arise(node) else met
            found[node] = met if met.high.any() else NEVER
        return found[node]

    def _within_reach(self, node: Expr) -> bool:
        if node not in self._reaches:
            spoiled = isinstance(node, Load) and node.tensor in self._spoiled
            self._reaches[node] = spoiled or self.can_arise(node) or any(map(self._within_reach, node.children))
        return self._reaches[node]

    def _under(self, condition: Integers, node: Expr, scope: Scope) -> Integers:
        return NEVER if decided(condition) is False else both(condition, self.met(node, scope))

    def _inherited(self, node: Expr, scope: Scope) -> Integers:
        value: Callable[[Expr], Integers] = partial(self.evaluator.value, scope=scope)
        parts: list[Integers]
        match node:
            case Index():
                return NEVER
            case Apply(operation="select", operands=(condition, a, b)) if not condition.vector:
                truth = value(condition)
                parts = [
                    self.met(condition, scope),
                    self._under(truth, a, scope),
                    self._under(negated(truth), b, scope),
                ]
            case Apply(operation="and" | "or", operands=(a, b)) if not node.vector:
                undecided = value(a) if node.operation == "and" else negated(value(a))
                parts = [self.met(a, scope), self._under(undecided, b, scope)]
            case Load(tensor=tensor, subscript=subscript) if tensor in self._spoiled:
                spoiled = self._spoiled[tensor].read(self.evaluator.value(subscript, scope))
                assert isinstance(spoiled, Integers)
                parts = [self.met(subscript, scope), spoiled]
            case Reduce():
                parts = self._in_reduction(node, scope)
            case Fold(index=loop, states=states):
                parts = [self.met(loop.extent, scope), *(self.met(each.start, scope) for each in states)]
                self.evaluator.fold(
                    node, scope, lambda inner, taken: parts.extend(self._under(taken, n.step, inner) for n in states)
                )
            case Comprehension(element=element):
                parts = [self.met(element, inner) for inner in self.evaluator.each(node, scope)]
            case _:
                parts = [self.met(child, scope) for child in node.children]
        return reduce(any_of, parts, NEVER)

    def _in_reduction(self, node: Reduce, scope: Scope) -> list[Integers]:
        def anywhere(loops: tuple[Index, ...], condition: Expr, part: Expr) -> Integers:
            if not self._within_reach(part):
                return NEVER
            search = Reduce(condition.type, "any", loops, part, condition)
            chunks = self.evaluator.chunks(search, scope, partial(self.met, part))
            found = combined(any_of, NEVER, (both(included, met) for met, included in chunks))
            assert isinstance(found, Integers)
            return found

        always = Const(node.condition.type, True)
        extents = [anywhere(node.indices[:place], always, loop.extent) for place, loop in enumerate(node.indices)]
        terms = anywhere(node.indices, node.condition, node.term)
        return [*extents, anywhere(node.indices, always, node.condition), terms]


class FailedCheck(Hazard):
    """The checked reads that have one message."""

    def __init__(self, evaluator: Evaluator, message: str) -> None:
        super().__init__(evaluator)
        self.message = message

    def can_arise(self, node: Expr) -> bool:
        return isinstance(node, Checked) and node.message == self.message

    def arises(self, node: Expr, scope: Scope) -> Integers:
        assert isinstance(node, Checked)
        return negated(self.evaluator.value(node.condition, scope))


class NotFinite(Hazard):
    """An input or intermediate that is infinite or NaN. A literal is neither, until it becomes a result."""

    def can_arise(self, node: Expr) -> bool:
        return not isinstance(node, Const) and self.evaluator.scalar_type(node).kind == "float"

    def arises(self, node: Expr, scope: Scope) -> Integers:
        value = self.evaluator.value(node, scope)
        return between(~np.isfinite(value.nominal), np.False_, value.nan | (magnitude(value) == np.inf))
