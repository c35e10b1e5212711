"""What a call must choose, and which of those choices each host expression depends on.

A choice goes by the name of a parameter, dimension or group, or by `tensor.attribute`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opkiln.ir import build
from opkiln.ir.expressions import (
    Apply,
    Attribute,
    Const,
    Expr,
    Fold,
    Index,
    Load,
    Named,
    Reduce,
    Symbol,
    Tensor,
    integer,
    walk,
)
from opkiln.ir.program import (
    Declare,
    Default,
    Define,
    Op,
    Repeat,
    Require,
    Statement,
    TensorParameter,
    ValueParameter,
    blocks,
)
from opkiln.ir.types import Scalar
from opkiln.testing.drawing.estimates import Formulas

Choices = Mapping[str, Any]


@dataclass(frozen=True)
class Statics:
    """The part of a call that selects build options: its types, and the choices that are compiled in."""

    types: Mapping[str, Scalar]
    choices: Choices


@dataclass(frozen=True)
class Loop:
    """A nest of loops that evaluating the op runs through.

    `extents` holds, for each loop, expressions of which the largest bounds its length. `steps` are the
    counts of the loops around it that run one turn after another.
    """

    extents: tuple[tuple[Expr, ...], ...]
    steps: tuple[tuple[Expr, ...], ...]


# Stands for the length of a loop that depends on the data.
_UNKNOWN_LENGTH = integer(16)


class _Filled(dict[Any, Any]):
    """Works a missing value out from its key, once."""

    def __init__(self, work_out: Callable[[Any], Any]) -> None:
        self._work_out = work_out

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self._work_out(key))


class Unknowns:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.tensors = {each.name: each for each in op.parameters if isinstance(each, TensorParameter)}
        self.parameters = {each.name: each for each in op.parameters if isinstance(each, ValueParameter)}
        self.outputs = {step.tensor.name: step for step in op.steps if isinstance(step, Declare)}
        self.defaults = {step.symbol.name: step.value for step in op.steps if isinstance(step, Default)}
        # The tensor that binds each dimension and group, with its position among that tensor's axes.
        self.sizes = {
            axes.size.name: (tensor, position)
            for tensor in self.tensors.values()
            for position, axes in enumerate(tensor.axes)
            if axes.binds and isinstance(axes.size, Symbol) and axes.size.name not in self.parameters
        }
        self.conditions = [
            part for step in op.steps if isinstance(step, Require) for part in _conjuncts(step.condition)
        ]
        self.memory: dict[tuple[object, ...], Any] = {}
        defines = [step for step in op.steps if isinstance(step, Define)]
        self.definitions = {step.symbol.name: step.value for step in defines if step.symbol.name not in self.sizes}
        self.formulas = Formulas(self.definitions)
        self._sources: dict[tuple[Expr, ...], list[str]] = {}
        self._needs: dict[Expr, tuple[str, ...]] = {}
        # What a partial call settles at once.
        self.outline = (*self.parameters, *(f"{tensor}.shape" for tensor in self.tensors))
        # For a name or an expression, the names on which a partial call's value for it may depend.
        self.causes: Mapping[Expr | str, frozenset[str]] = _Filled(self._causes)

    def tensor(self, name: str) -> Tensor:
        return self.tensors[name].tensor if name in self.tensors else self.outputs[name].tensor

    @cached_property
    def static(self) -> tuple[str, ...]:
        """The choices that become build options."""
        values = [name for name, each in self.parameters.items() if each.symbol.static or each.kind == "choice"]
        return (*values, *(f"{name}.present" for name, each in self.tensors.items() if each.tensor.optional))

    @cached_property
    def occupied(self) -> list[Expr]:
        """For each output and `inout` tensor, the condition that it is not empty."""
        shapes = [tensor.shape for tensor in (*(step.tensor for step in self.outputs.values()), *self.op.inout)]
        zeros = [build.apply("splat", build.ZERO, build.rank(shape)) for shape in shapes]
        return [build.apply("every", build.apply("lt", *pair)) for pair in zip(zeros, shapes, strict=True)]

    @cached_property
    def wildcards(self) -> list[int]:
        """The negative literals in the conditions. Among sizes, such a number may stand for "the rest"."""
        literals = [node.value for node in walk(*self.conditions) if isinstance(node, Const)]
        return [value for value in literals if isinstance(value, int) and value < 0]

    def needs(self, expr: Expr) -> tuple[str, ...]:
        """The choices and tensor shapes that an expression reads, through any definitions."""
        if expr not in self._needs:
            found: list[str] = []
            for node in walk(expr):
                if isinstance(node, Attribute):
                    found.append(f"{node.tensor}.{node.name}")
                elif isinstance(node, Symbol) and (node.name in self.parameters or node.name in self.sizes):
                    found.append(node.name)
                elif isinstance(node, Symbol) and node.name in self.definitions:
                    found += self.needs(self.definitions[node.name])
            self._needs[expr] = tuple(dict.fromkeys(found))
        return self._needs[expr]

    def sources(self, *exprs: Expr) -> list[str]:
        """The choices that could change these expressions' values."""
        if exprs not in self._sources:
            self._sources[exprs] = self._trace(exprs)
        return self._sources[exprs]

    def _trace(self, exprs: tuple[Expr, ...]) -> list[str]:
        found: dict[str, None] = {}
        waiting = [name for expr in exprs for name in self.needs(expr)]
        while waiting:
            name = waiting.pop(0)
            if name not in found:
                found[name] = None
                waiting += [need for expr in self._behind(name) for need in self.needs(expr)]
        return [name for name in found if not name.endswith(".shape")]

    def _behind(self, name: str) -> list[Expr]:
        tensor, _, attribute = name.rpartition(".")
        if attribute == "shape" and tensor in self.tensors:
            return [expr for axes in self.tensors[tensor].axes for expr in (axes.size, axes.pin) if expr is not None]
        if attribute == "shape" and tensor in self.outputs:
            return [self.outputs[tensor].tensor.shape]
        return [self.defaults[name]] if name in self.defaults else []

    def _causes(self, key: Expr | str) -> frozenset[str]:
        found, waiting = set[str](), [key] if isinstance(key, str) else list(self.needs(key))
        while waiting:
            name = waiting.pop()
            if name not in found:
                found.add(name)
                waiting += self._fitted_to(name)
        return frozenset(found)

    def _fitted_to(self, name: str) -> list[str]:
        """The names that settling this one looks at."""
        tensor, _, attribute = name.rpartition(".")
        exprs, names = self._behind(name), [f"{tensor}.present"] if tensor else []
        if name in self.parameters and (length := self.parameters[name].length) is not None:
            exprs = [*exprs, length]
        elif name in self.sizes:
            owner, position = self.sizes[name]
            pinned = owner.axes[position].size.vector and any(axes.pin is not None for axes in owner.axes)
            names = [f"{owner.name}.{'shape' if pinned else 'present'}"]
        elif attribute in ("scale", "zero_point") and tensor in self.outputs:
            exprs = list(self.outputs[tensor].quantization)
        return [*names, *(need for expr in exprs for need in self.needs(expr))]

    @cached_property
    def shaping(self) -> list[str]:
        """The integer parameters that an output's shape depends on."""
        found = self.sources(*(step.tensor.shape for step in self.outputs.values()))
        pins = [axes.pin for each in self.tensors.values() for axes in each.axes if axes.pin is not None]
        others = {*self.static, *self.sources(*pins)}
        kinds = {name: each.kind for name, each in self.parameters.items() if name not in others}
        return [name for name in found if kinds.get(name) in ("int", "ints")]

    @cached_property
    def reduced(self) -> frozenset[str]:
        """The choices that set the lengths of reductions."""
        loops = [node for node in walk(*_values(self.op.body)) if isinstance(node, Reduce)]
        extents = [index.extent for loop in loops for index in loop.indices if index.extent.on_host]
        return frozenset(name for extent in extents for name in self.needs(extent))

    @cached_property
    def subscripts(self) -> frozenset[str]:
        """The tensors whose values say where to read or store, or how long to loop."""
        nodes = list(walk(*_values(self.op.body)))
        places = [node.subscript for node in nodes if isinstance(node, Load)]
        places += [store.subscript for block in blocks(self.op.body) for store in block.stores]
        places += [node.extent for node in nodes if isinstance(node, Index)]
        return frozenset(node.tensor.name for node in walk(*places) if isinstance(node, Load))

    @cached_property
    def stores_indirectly(self) -> bool:
        return any(store.indirect for block in blocks(self.op.body) for store in block.stores)

    @cached_property
    def loops(self) -> list[Loop]:
        return list(dict.fromkeys(_loops(self.op.body, {})))


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Named):
        return _conjuncts(condition.value)
    if isinstance(condition, Apply) and condition.operation == "and":
        return [part for operand in condition.operands for part in _conjuncts(operand)]
    return [condition]


def _values(body: tuple[Statement, ...]) -> Iterator[Expr]:
    for statement in body:
        if isinstance(statement, Repeat):
            yield from _values(statement.body)
        else:
            yield from (part for store in statement.stores for part in (store.subscript, store.value))


def _loops(body: tuple[Statement, ...], counters: Mapping[Expr, Expr]) -> Iterator[Loop]:
    def bounds(extent: Expr) -> tuple[Expr, ...]:
        return _bounds(extent, counters)

    steps = tuple(map(bounds, counters.values()))
    for statement in body:
        if isinstance(statement, Repeat):
            yield from _loops(statement.body, {**counters, statement.counter: statement.count})
            continue
        yield Loop(tuple(bounds(index.extent) for index in statement.indices), steps)
        for node in walk(*_values((statement,))):
            if isinstance(node, Reduce | Fold):
                # No call can shorten a fold of constant length, so it does not count.
                turns = (
                    (bounds(node.index.extent),)
                    if isinstance(node, Fold) and not isinstance(node.index.extent, Const)
                    else ()
                )
                indices = {*node.free, *(node.indices if isinstance(node, Reduce) else ())}
                indices -= _scanned(node)
                ordered = sorted((each for each in indices if isinstance(each, Index)), key=lambda each: each.serial)
                yield Loop(tuple(bounds(index.extent) for index in ordered), steps + turns)


def _scanned(node: Reduce | Fold) -> frozenset[Expr]:
    """The outer indices that only say how far a reduction goes. A running total serves all their values at once."""
    if isinstance(node, Fold) or node.kind in ("prod", "argmax", "argmin") or len(node.indices) > 1:
        return frozenset()
    (index,) = node.indices
    rest = [build.substitute(part, {index: build.ZERO}) for part in (node.term, node.condition)]
    return index.extent.free - rest[0].free - rest[1].free


def _bounds(extent: Expr, counters: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """The extent at the first and at the last turn of the loops around it."""
    if extent.loads:
        return (_UNKNOWN_LENGTH,)
    ends = []
    for at_start in (True, False):
        end = extent
        for _ in range(len(counters) + len(extent.free) + 1):
            limits = dict(counters)
            limits.update((index, index.extent) for index in end.free if isinstance(index, Index))
            end = build.substitute(end, {name: _turn(limit, at_start) for name, limit in limits.items()})
        ends.append(end if end.on_host else _UNKNOWN_LENGTH)
    return tuple(dict.fromkeys(ends))


def _turn(limit: Expr, at_start: bool) -> Expr:
    if limit.vector:
        return build.apply("splat", build.ZERO, build.rank(limit)) if at_start else limit
    return build.ZERO if at_start else build.sub(limit, build.ONE)
