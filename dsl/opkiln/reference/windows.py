"""Chosen elements of a call's outputs, where its tensors are too large to evaluate whole.

Each input repeats a short run of values, so none is held. A read of a temp runs the blocks that wrote it, for
the elements that are read and few others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opkiln.ir.expressions import Checked, Expr, Fold, Reduce, Tensor, walk
from opkiln.ir.program import Block, Op, Store, TensorParameter
from opkiln.ir.types import Scalar
from opkiln.reference.conversions import held_as
from opkiln.reference.expressions import Evaluator
from opkiln.reference.hazards import FailedCheck
from opkiln.reference.host import Arguments, Host, Quantization, Shaped, Types
from opkiln.reference.memory import Contents
from opkiln.reference.outputs import Output
from opkiln.reference.precision import Precision, Rules
from opkiln.reference.regrouping import most_terms
from opkiln.reference.scopes import Scope
from opkiln.reference.statements import Machine
from opkiln.reference.values import Array, Floats, Integers, Number, Vector, known, mapped, spread

# For each axis, some positions on it in rising order. The window is all their combinations.
Window = tuple[tuple[int, ...], ...]

# The most elements of one tensor that are held at a time. Each takes about 100 bytes while it is worked out.
_MOST_HELD = 1 << 22
# What one turn of a sequential loop costs, in elements.
_TURN = 400


class TooCostlyError(Exception):
    """A window needs more work than it may have."""


class _Repeated(Contents):
    """A tensor whose elements, in row-major order, go through a run of values again and again."""

    def __init__(self, shape: tuple[int, ...], run: Contents) -> None:
        super().__init__(shape, run._flat)
        self._period = run._size

    def _places(self, subscript: tuple[Array, ...]) -> Array:
        places = super()._places(subscript)
        return np.where(places == self._size, self._period, places % max(self._period, 1))


class _Unknown(Contents):
    """A tensor of which any element may have any value."""

    def __init__(self, shape: tuple[int, ...], scalar: Scalar) -> None:
        zero = np.zeros((), held_as(scalar))
        if scalar.kind == "float":
            super().__init__(shape, Floats(np.float64(0), np.float64(-np.inf), np.float64(np.inf), np.True_))
        else:
            least, most = (0, 1) if scalar.kind == "bool" else scalar.limits
            super().__init__(shape, Integers(zero, np.full_like(zero, least), np.full_like(zero, most)))

    def _anything(self) -> Number:
        return self._flat


class _OnDemand(_Unknown):
    """A tensor that works out a window around the elements that are read."""

    def __init__(self, shape: tuple[int, ...], scalar: Scalar, compute: Callable[[Window], Contents]) -> None:
        super().__init__(shape, scalar)
        self._compute = compute

    def _at(self, subscript: tuple[Array, ...]) -> Number:
        if len(subscript) != len(self.shape) or not self._size:
            return self._flat
        # No result depends on a read outside the tensor.
        inside = [np.clip(element, 0, size - 1) for element, size in zip(subscript, self.shape, strict=True)]
        axes = [np.unique(element) for element in inside]
        held = self._compute(tuple(tuple(axis.tolist()) for axis in axes))
        return held._at(tuple(map(np.searchsorted, axes, inside)))


class _Metered(Evaluator):
    """Pays for each loop before it runs it."""

    def __init__(self, sampler: Sampler, contents: Callable[[Tensor], Contents]) -> None:
        super().__init__(sampler.host, sampler.rules, contents)
        self._pay = sampler.pay

    def _computed(self, node: Expr, scope: Scope) -> Any:
        if isinstance(node, Reduce):
            self._pay(most_terms(node, self, scope) * math.prod(scope.shape_over(node)))
        elif isinstance(node, Fold):
            self._pay(self.length(node.index, scope) * max(math.prod(scope.shape_over(node)), _TURN))
        return super()._computed(node, scope)


class Sampler(Machine):
    """One call. `arguments` has a `Shaped` for each tensor, and `runs` the values that it repeats.

    All work is taken from `budget`, which counts elements and terms of reductions.
    """

    def __init__(
        self,
        op: Op,
        types: Types,
        arguments: Arguments,
        runs: Mapping[str, Array],
        quantization: Quantization,
        precision: Precision,
    ) -> None:
        host, self.rules, self.budget = Host(op, types, arguments, quantization), Rules(precision), 0
        host.start()
        with np.errstate(all="ignore"):
            super().__init__(host, runs, self.rules)
        for each in op.parameters:
            if isinstance(each, TensorParameter) and each.name in runs:
                self.tensors[each.tensor] = _Repeated(arguments[each.name].shape, self.tensors[each.tensor])
        self.evaluator = _Metered(self, self.contents)
        self._blocks = [each for each in op.body if isinstance(each, Block) and host.value(each.when)]
        # The turns of a `repeat` each need much of the one before, so those are run in order, and whole.
        self.whole = not all(isinstance(each, Block) for each in op.body)
        self._ran = False
        self._held = lru_cache(maxsize=32)(self._hold)

    def pay(self, work: int) -> None:
        if work > self.budget:
            raise TooCostlyError
        self.budget -= work

    def output(self, tensor: Tensor, window: Window) -> Output:
        """Raises `TooCostlyError`, or `IndexError` if a read that the window needs may be out of range."""
        with np.errstate(all="ignore"):
            held = self._of_whole(tensor, window) if self.whole else self._held(tensor, len(self._blocks), window)
            shaped = (self.host.tensors[tensor.name] or Shaped(()))._replace(shape=held.shape)
            return Output(tensor.name, self._scalar(tensor), shaped, held.elements)

    def corners(self, tensor: Tensor) -> list[tuple[int, ...]]:
        """The first and the last element that each store writes."""
        found = []
        for number, block in enumerate([] if self.whole else self._blocks):
            lengths = self._lengths(block)
            for store in block.stores if all(lengths) else ():
                for point in ([0] * len(lengths), [length - 1 for length in lengths]) * (store.tensor is tensor):
                    with np.errstate(all="ignore"):
                        at = self._before(number).value(store.subscript, self._scope(block, [[n] for n in point]))
                    found.append(tuple(element.nominal.item() for element in at))
        return found

    def _scalar(self, tensor: Tensor) -> Scalar:
        return tensor.type.at(self.host.types)

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(max(size, 0) for size in self.host.value(tensor.shape))

    def _room_for(self, lengths: Sequence[int]) -> None:
        if math.prod(lengths) > _MOST_HELD:
            raise TooCostlyError
        self.pay(max(math.prod(lengths), _TURN))

    def contents(self, tensor: Tensor) -> Contents:
        if tensor not in self.tensors:
            self._room_for(self._shape(tensor))
        return super().contents(tensor)

    def _run_block(self, block: Block) -> None:
        self._room_for(self._lengths(block))
        for store in block.stores:
            if isinstance(given := self.tensors.get(store.tensor), _Repeated):
                self._room_for(given.shape)
                self.tensors[store.tensor] = _cut(given, tuple(tuple(range(size)) for size in given.shape))
        super()._run_block(block)

    def _of_whole(self, tensor: Tensor, window: Window) -> Contents:
        if not self._ran:
            checks = self.watch_checks(self.host.op.body)
            self.run(self.host.op.body)
            if failed := [check.message for check in checks if check.possible]:
                raise IndexError(failed[0])
            self._ran = True
        return _cut(self.contents(tensor), window)

    def _before(self, number: int) -> Evaluator:
        """An evaluator that reads what tensors hold before the block of this number."""

        def contents(tensor: Tensor) -> Contents:
            if tensor in self.tensors and self._writer(tensor, number) is None:
                return self.tensors[tensor]
            return _OnDemand(self._shape(tensor), self._scalar(tensor), partial(self._held, tensor, number))

        return _Metered(self, contents)

    def _writer(self, tensor: Tensor, before: int) -> int | None:
        writers = [n for n in range(before) if any(store.tensor is tensor for store in self._blocks[n].stores)]
        return writers[-1] if writers else None

    def _hold(self, tensor: Tensor, before: int, window: Window) -> Contents:
        """A window of a tensor, as it is before the block of this number."""
        shape, number = tuple(map(len, window)), self._writer(tensor, before)
        if number is not None and number + 1 < before:
            return self._held(tensor, number + 1, window)
        if number is None:
            self._room_for(shape)
            given = self.tensors.get(tensor)
            return Contents.zeros(shape, self._scalar(tensor)) if given is None else _cut(given, window)
        block, evaluator = self._blocks[number], self._before(number)
        held = Contents(shape, mapped(np.copy, self._held(tensor, number, window)._flat))  # type: ignore[type-var]
        for store in block.stores:
            points = self._points(block, store, window) if store.tensor is tensor else [()]
            if not all(map(len, points)):
                continue
            box = tuple(map(len, points))[::-1]
            self._room_for(box)
            scope = self._scope(block, points)
            parts = store.subscript, store.value
            for message in dict.fromkeys(node.message for node in walk(*parts) if isinstance(node, Checked)):
                if any(FailedCheck(evaluator, message).met(part, scope).high.any() for part in parts):
                    raise IndexError(message)
            places = tuple(map(_place_in, window, evaluator.value(store.subscript, scope)))
            held.write(places, self._narrowed(evaluator.value(store.value, scope), tensor), box)
        return held

    def _lengths(self, block: Block) -> list[int]:
        """Of a block's loops, with one for each axis of a group."""
        extents = [self.host.value(loop.extent) for loop in block.indices]
        return [max(size, 0) for extent in extents for size in (extent if isinstance(extent, tuple) else (extent,))]

    def _scope(self, block: Block, points: Sequence[Any], *, crossed: bool = True) -> Scope:
        """Each of those loops takes some values: along an axis of its own, or else all along the same one."""
        scope, supply = Scope(axes=int(not crossed)), iter(points)
        for loop in block.indices:
            rank = len(self.host.value(loop.extent)) if loop.vector else 1
            shapes = [(-1,) + (1,) * (scope.depth + axis) * crossed for axis in range(rank)]
            values = tuple(known(np.asarray(next(supply), np.int64).reshape(shape)) for shape in shapes)
            scope = Scope(scope, {loop: values if loop.vector else values[0]}, axes=rank * crossed)
        return scope

    def _points(self, block: Block, store: Store, window: Window) -> list[Any]:
        """For each loop, the values at which a store can write into a window."""
        lengths = self._lengths(block)
        points: list[Any] = [range(length) for length in lengths]
        if not all(lengths):
            return points
        for positions, line in zip(window, self._lines(block, store, lengths), strict=True):
            if line is None:
                continue
            start, steps = line
            moving = sorted(
                (n for n, step in enumerate(steps) if step and lengths[n] > 1), key=lambda n: -abs(steps[n])
            )
            reaches = [abs(steps[n]) * (lengths[n] - 1) for n in moving]
            if any(abs(steps[n]) <= sum(reaches[place + 1 :]) for place, n in enumerate(moving)):
                continue
            # The loops are the digits of a position.
            rest = np.asarray(positions) - start - sum(min(steps[n], 0) * (lengths[n] - 1) for n in moving)
            digits, reached = {}, np.full(len(positions), True)
            for n in moving:
                digits[n], rest = np.divmod(rest, abs(steps[n]))
                reached &= (digits[n] >= 0) & (digits[n] < lengths[n])
            reached &= rest == 0
            if not reached.any():
                return [()]
            for n, digit in digits.items():
                points[n] = np.unique(digit[reached] if steps[n] > 0 else lengths[n] - 1 - digit[reached])
        return points

    def _lines(self, block: Block, store: Store, lengths: list[int]) -> list[tuple[int, list[int]] | None]:
        """Each axis's position as a start and a step for each loop; None where it is not linear or depends on data."""
        count, last = len(lengths), np.array(lengths, np.int64) - 1
        others = [last, *np.random.default_rng(0).integers(0, last + 1, (16, count))]
        probes = np.vstack([np.zeros(count, np.int64), np.eye(count, dtype=np.int64), *others])
        unknown = _Metered(self, lambda tensor: _Unknown((), self._scalar(tensor)))
        subscript: Vector = unknown.value(store.subscript, self._scope(block, list(probes.T), crossed=False))
        lines: list[tuple[int, list[int]] | None] = []
        for element in subscript:
            found = np.broadcast_to(element.nominal, len(probes))
            start, steps = found[0], found[1 : count + 1] - found[0]
            linear = np.all(element.low == element.high) and np.array_equal(found, start + probes @ steps)
            lines.append((int(start), steps.tolist()) if linear else None)
        return lines


def _cut(contents: Contents, window: Window) -> Contents:
    shape = tuple(map(len, window))
    value = spread(contents._at(np.ix_(*window)), shape)  # type: ignore[type-var]
    return Contents(shape, mapped(lambda array: np.append(array, np.zeros(1, array.dtype)), value))  # type: ignore[type-var]


def _place_in(positions: tuple[int, ...], element: Integers) -> Integers:
    """Where each value is among some positions, or -1."""
    axis = np.asarray(positions)
    places = np.searchsorted(axis, element.nominal).clip(0, len(axis) - 1)
    return known(np.where(axis[places] == element.nominal, places, -1))
