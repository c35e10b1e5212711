"""Evaluates expressions, each over the loop indices that it depends on and no others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from opkiln.ir.expressions import (
    Apply,
    Attribute,
    Checked,
    Comprehension,
    Const,
    Convert,
    Expr,
    Fold,
    Index,
    Load,
    Named,
    Paired,
    Reduce,
    Symbol,
    Tensor,
    TypeTest,
    Widen,
    walk,
)
from opkiln.ir.types import Instantiation, Scalar
from opkiln.reference import conversions, floats, integers, narrowing, reductions, regrouping, searches, vectors
from opkiln.reference.memory import Contents
from opkiln.reference.precision import Rules
from opkiln.reference.scopes import Scope
from opkiln.reference.values import (
    ALWAYS,
    Floats,
    Integers,
    both,
    decided,
    index,
    known,
    mapped,
    select,
    shape_of,
    spread,
)

# How many terms of a reduction are held at a time, unless it has more results than that.
CHUNK = 1 << 16


class Environment(Protocol):
    """Where names get their values."""

    types: Instantiation

    def lookup(self, node: Symbol | Attribute, rules: Rules) -> Any:
        """A Python value, or an expression to evaluate in the node's place."""


class Evaluator:
    """Gives `Integers`, `Floats`, or for a vector a tuple of `Integers`."""

    def __init__(
        self, environment: Environment, rules: Rules, contents: Callable[[Tensor], Contents] | None = None
    ) -> None:
        self.environment = environment
        self.rules = rules
        self._contents = contents
        self._regroups = rules.precision is not None and rules.precision.regroups

    def scalar_type(self, node: Expr) -> Scalar:
        return node.type.at(self.environment.types)

    def value(self, node: Expr, scope: Scope) -> Any:
        scope = scope.home(node)
        if node not in scope.values:
            scope.values[node] = self._computed(node, scope)
        return scope.values[node]

    def _computed(self, node: Expr, scope: Scope) -> Any:
        match node:
            case Apply():
                return self._applied(node, scope)
            case Const(value=value):
                return conversions.literal(value, self.scalar_type(node), self.rules)
            case Symbol() | Attribute():
                found = self.environment.lookup(node, self.rules)
                if isinstance(found, Expr):
                    return self.value(found, scope)
                literal = partial(conversions.literal, scalar=self.scalar_type(node), rules=self.rules)
                return tuple(map(literal, found)) if node.vector else literal(found)
            case TypeTest(subject=subject, among=among):
                return known(np.bool_(subject.at(self.environment.types) in among))
            case Named(value=inner) | Checked(value=inner):
                return self.value(inner, scope)
            case Load(tensor=tensor, subscript=subscript) if self._contents:
                return self._contents(tensor).read(self.value(subscript, scope))
            case Widen() | Convert():
                return self._converted(node, scope)
            case Reduce():
                return self._reduced(node, scope)
            case Fold():
                return self.fold(node, scope)
            case Comprehension(element=element):
                return tuple(self.value(element, inner) for inner in self.each(node, scope))
        raise TypeError(f"a {type(node).__name__} has no value here")

    def _converted(self, node: Widen | Convert, scope: Scope) -> Any:
        source, target = self.scalar_type(node.value), self.scalar_type(node)
        if isinstance(node, Convert) and target in (Scalar.F16, Scalar.BF16) and (moved := _as_move(node)):
            return self.value(moved, scope)
        quantized = (source if isinstance(node, Widen) else target).kind == "quantized"
        quantization = tuple(self.value(part, scope) for part in node.quantization if quantized)
        value = self.value(node.value, scope)
        if isinstance(node, Widen):
            if isinstance(node.value, Convert):
                value = conversions.as_cast(value, source, self.rules)
            return conversions.widen(value, source, self.rules, quantization)
        value = conversions.convert(value, source, target, self.rules, node.saturate, quantization)
        return conversions.as_cast(value, target, self.rules) if (source, target) == (Scalar.F64, Scalar.F32) else value

    def _applied(self, node: Apply, scope: Scope) -> Any:
        operation = node.operation
        if operation in ("select", "and", "or") and not node.operands[0].vector:
            # What is not needed is not computed: it may be costly, or name what the host has not defined.
            verdict = decided(self.value(node.operands[0], scope))
            if operation == "select" and verdict is not None:
                return self.value(node.operands[1 if verdict else 2], scope)
            if verdict is (operation == "or"):
                return known(np.bool_(verdict))
        if self._regroups and (regrouped := regrouping.chain(node, self, scope)):
            return regrouped
        operands = [self.value(operand, scope) for operand in node.operands]
        if operation == "code":
            return operands[0]
        if operation == "bitcast":
            source = self.scalar_type(node.operands[0])
            return conversions.bitcast(operands[0], source, self.scalar_type(node), self.rules)
        if operation == "from_code":
            return conversions.clamp(operands[0], self.scalar_type(node))
        if operation in vectors.OPERATIONS:
            return vectors.OPERATIONS[operation](*operands)
        if operation == "select":
            if not node.vector:
                return select(*operands)
            condition, a, b = operands
            conditions = condition if node.operands[0].vector else (condition,) * len(a)
            return tuple(map(select, conditions, a, b))
        if node.vector:
            return tuple(map(partial(integers.apply, operation), *operands))
        if operation == "div" and node.on_host and self.scalar_type(node) is Scalar.F64:
            return floats.host_quotient(self.rules, *operands)
        if isinstance(operands[0], Floats):
            return floats.apply(operation, self.scalar_type(node.operands[0]), self.rules, *operands)
        return integers.apply(operation, *operands)

    def _reduced(self, node: Reduce, scope: Scope) -> Any:
        if found := searches.searched(self, node, scope):
            return found
        loop = node.indices[0]
        scalar, term = narrowing.terms(node, self)
        if self._regroups and (node.kind, scalar.kind) == ("sum", "float"):
            term = partial(regrouping.term, node, self, term)
        if _is_scan(node):
            extent, length = self.value(loop.extent, scope), self.length(loop, scope)
            if extent.certain and 0 < length <= 2 * extent.nominal.size:
                inner = self.entered(loop, scope, 0, length)
                terms, included = term(inner), self.value(node.condition, inner)
                shape = np.broadcast_shapes((length,) + (1,) * scope.depth, shape_of(terms, included))
                whole = [reductions.Chunk(spread(terms, shape), spread(included, shape))]
                return reductions.reduced(node, scalar, self.rules, lambda: whole, extent.nominal)
        chunks = partial(self.chunks, node, scope, term)
        return self._with_lost_weights(node, scope, reductions.reduced(node, scalar, self.rules, chunks))

    def _with_lost_weights(self, node: Reduce, scope: Scope, total: Any) -> Any:
        """Each `Paired` weight may be off by a share of the largest."""
        share = 2 * self.rules.precision.least_weight if self.rules.precision else 0.0
        if not (share and node.kind == "sum" and node.term.children and isinstance(node.term.children[0], Paired)):
            return total
        weights, values = (Apply(node.type, "abs", (each,)) for each in node.term.children)
        largest = self.value(replace(node, kind="max", term=weights), scope).high
        lost = share * largest * self.value(replace(node, term=values), scope).high
        lost = np.where(lost > 0, lost, 0.0)
        low, high = (np.where(np.isinf(end), end, end + by) for end, by in ((total.low, -lost), (total.high, lost)))
        return Floats(total.nominal, low, high, total.nan)

    def length(self, loop: Index, scope: Scope) -> int:
        """The most values that an index takes."""
        extent = self.value(loop.extent, scope)
        if loop.vector:
            return math.prod(max(size, 0) for size in vectors.on_host(extent))
        return int(np.max(extent.high, initial=0))

    def entered(self, loop: Index, scope: Scope, start: int, stop: int) -> Scope:
        """A scope in which an index takes a run of its values, along a new axis."""
        ordinals = known(scope.along_new_axis(start, stop))
        value = vectors.unravel(ordinals, self.value(loop.extent, scope)) if loop.vector else ordinals
        return Scope(scope, {loop: value}, axes=1)

    def each(self, node: Comprehension, scope: Scope) -> Iterator[Scope]:
        return (Scope(scope, {node.index: index(place)}) for place in range(self.length(node.index, scope)))

    def chunks(self, node: Reduce, scope: Scope, term: Callable[[Scope], Any]) -> Iterator[reductions.Chunk]:
        """What `term` gives for a reduction's indices, with all of those along the first axis."""
        room = max(CHUNK // max(math.prod(scope.shape_over(node)), 1), 1)
        for inner, lengths, within in self._boxes(node.indices, scope, room):
            included = both(within, self.value(node.condition, inner))
            verdict = decided(included)
            # A position is counted from the chunks, so that there none may be left out.
            if verdict is False and not node.kind.startswith("arg"):
                continue
            terms = term(inner)
            shape = np.broadcast_shapes(lengths + (1,) * scope.depth, shape_of(terms, included))
            flat = (math.prod(lengths), *shape[len(lengths) :])
            yield reductions.Chunk(
                _reshaped(spread(terms, shape), flat), ALWAYS if verdict else _reshaped(spread(included, shape), flat)
            )

    def _boxes(
        self, loops: tuple[Index, ...], scope: Scope, room: int
    ) -> Iterator[tuple[Scope, tuple[int, ...], Integers]]:
        """Covers the indices' values with boxes of at most `room` points: scope, axis lengths and what is in range."""
        if not loops:
            yield scope, (), ALWAYS
            return
        loop, others = loops[0], loops[1:]
        length = self.length(loop, scope)
        inside = math.prod(self.length(other, scope) for other in others if other.extent.free.isdisjoint(loops))
        step = max(room // max(inside, 1), 1)
        for start in range(0, length, step):
            stop = min(start + step, length)
            entered, within = self.entered(loop, scope, start, stop), ALWAYS
            if not loop.extent.on_host:
                within = integers.apply("lt", entered.values[loop], self.value(loop.extent, scope))
            for inner, lengths, rest in self._boxes(others, entered, max(room // (stop - start), 1)):
                yield inner, (*lengths, stop - start), both(within, rest)

    def fold(self, node: Fold, scope: Scope, watch: Callable[[Scope, Integers], None] | None = None) -> Any:
        """Runs a fold. `watch` sees each step's scope, and where that step is taken."""
        states, extent = node.states, self.value(node.index.extent, scope)
        values: dict[Expr, Any] = {each.accumulator: self.value(each.start, scope) for each in states}
        for place in range(self.length(node.index, scope)):
            inner = Scope(scope, {node.index: index(place), **values})
            taken = integers.apply("lt", index(place), extent)
            if watch:
                watch(inner, taken)
            following: dict[Expr, Any] = {each.accumulator: self.value(each.step, inner) for each in states}
            values = following if decided(taken) else {n: select(taken, following[n], values[n]) for n in values}
        return values[node.accumulator]


def _as_move(node: Convert) -> Expr | None:
    """A narrowing that may only undo a widening, restated so that a value which is only moved is not converted."""
    match node.value:
        case Widen(value=stored) if stored.type == node.type:
            return stored
        case Named(value=inner) | Checked(value=inner):
            return replace(node, value=inner)
        case Apply(operation="select", operands=(condition, a, b)):
            return Apply(node.type, "select", (condition, replace(node, value=a), replace(node, value=b)))
    return None


def _is_scan(node: Reduce) -> bool:
    """Whether the reduction's results differ only in how many of the same terms they take."""
    loop = node.indices[0]
    if len(node.indices) > 1 or not loop.extent.free or node.kind in ("prod", "argmax", "argmin"):
        return False
    users = (each for each in walk(node.term, node.condition) if each is not loop and loop in each.free)
    beside_the_index = [child for user in users for child in user.children] + [node.term, node.condition]
    return all(loop in part.free or part.free.isdisjoint(loop.extent.free) for part in beside_the_index)


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    return mapped(lambda array: array.reshape(shape), value)
