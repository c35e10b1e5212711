"""A call in the making: its dimensions and parameters, each drawn when something first needs it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from random import Random
from typing import Any, NamedTuple

from opkiln.ir.expressions import Apply, Attribute, Expr, Fold, Named, Reduce, Symbol, walk
from opkiln.ir.program import Axes, Range, TensorParameter, ValueParameter
from opkiln.reference import Shaped, host_value
from opkiln.testing.drawing import pools
from opkiln.testing.drawing.pools import pick
from opkiln.testing.drawing.unknowns import Choices, Statics, Unknowns

# What one turn of a sequential loop costs the reference, in elements.
_TURN = 400
_MEMORY_LIMIT = 50_000


class Problem(NamedTuple):
    """A reason why a partial call is not valid, the expressions behind it, and how far from solved it is."""

    culprits: tuple[Expr, ...]
    distance: int = 1


class PartialCall:
    """Keeps the `given` choices as far as they fit each other, and draws the rest.

    A parameter whose choice is None is left out of the call, and so is an output's scale or zero point.
    In a `busy` partial, an empty output counts as a problem.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        statics: Statics,
        given: Choices,
        rng: Random,
        busy: bool = False,
        known: Mapping[Expr | str, Any] | None = None,
    ) -> None:
        self.unknowns, self.statics, self.busy = unknowns, statics, busy
        self.choices: dict[str, Any] = {**given, **statics.choices}
        self._rng = rng
        # By name or by expression.
        self._values: dict[Expr | str, Any] = dict(known or {})
        self._unfit: list[Problem] = []
        for name in unknowns.outline:
            if name not in self._values:
                self.value(name)
        for tensor in (*unknowns.tensors, *unknowns.outputs):
            self.quantization(tensor)

    def changed(self, changes: Choices, rng: Random) -> PartialCall:
        """What the changes cannot affect is not worked out again."""
        causes, values = self.unknowns.causes, {} if self._unfit else self._values
        known = {key: value for key, value in values.items() if causes[key].isdisjoint(changes)}
        return PartialCall(self.unknowns, self.statics, {**self.choices, **changes}, rng, self.busy, known)

    def value(self, name: str) -> Any:
        """A choice's value, after defaults; or a tensor's shape."""
        if name not in self._values:
            # An expression that depends on itself sees this in the meantime.
            self._values[name] = () if name.endswith(".shape") else self.choices.get(name) or 0
            self._values[name] = self._settle(name)
        return self._values[name]

    def shape(self, tensor: str) -> tuple[int, ...]:
        return tuple(self.value(f"{tensor}.shape"))

    def present(self, tensor: str) -> bool:
        return not self.unknowns.tensor(tensor).optional or bool(self.value(f"{tensor}.present"))

    def quantization(self, tensor: str) -> tuple[float, int]:
        if self.unknowns.tensor(tensor).type.at(self.statics.types).kind != "quantized":
            return 1.0, 0
        return self.value(f"{tensor}.scale"), self.value(f"{tensor}.zero_point")

    def evaluate(self, expr: Expr) -> Any:
        value = self._values.get(expr)
        if value is None:
            if isinstance(expr, Symbol) and expr.name not in self.unknowns.definitions:
                return self.value(expr.name)
            if isinstance(expr, Attribute) and expr.name == "shape":
                return self.value(f"{expr.tensor}.shape")
            is_loop = isinstance(expr, Reduce | Fold)
            value = self._values[expr] = self._loop_value(expr) if is_loop else self._value_of(expr)
        return value

    def _value_of(self, expr: Expr) -> Any:
        formula = self.unknowns.formulas.of(expr)
        return formula(self.evaluate) if formula else self._host_value(expr)

    def _loop_value(self, loop: Expr) -> Any:
        """A loop is slow to evaluate, and few partial calls give it new operands."""
        key = (loop, *map(self.evaluate, _operands(loop)), *self.statics.types.values())
        memory = self.unknowns.memory
        if key not in memory:
            memory[key] = self._value_of(loop)
        return memory[key]

    def _host_value(self, expr: Expr) -> Any:
        needs = self.unknowns.needs(expr)
        values = tuple(map(self.value, needs))
        key = (expr, values, *self.statics.types.values())
        memory = self.unknowns.memory
        if key not in memory:
            if len(memory) > _MEMORY_LIMIT:
                memory.clear()
            known = {name: value for name, value in zip(needs, values, strict=True) if "." not in name}
            for tensor in {name.rpartition(".")[0] for name in needs if "." in name}:
                shape = self.shape(tensor) if f"{tensor}.shape" in needs else ()
                wanted = {f"{tensor}.scale", f"{tensor}.zero_point"}.intersection(needs)
                quantization = self.quantization(tensor) if wanted else (1.0, 0)
                known[tensor] = Shaped(shape, *quantization) if self.present(tensor) else None
            memory[key] = host_value(self.unknowns.op, expr, self.statics.types, known)
        return memory[key]

    def ends(self, range_: Range) -> tuple[Any, Any]:
        low, high = (None if end is None else self.evaluate(end) for end in (range_.low, range_.high))
        return low, high

    @cached_property
    def problems(self) -> list[Problem]:
        conditions = self.unknowns.conditions + self.unknowns.occupied * self.busy
        failed = [condition for condition in conditions if not self.evaluate(condition)]
        return self._unfit + [Problem((condition,), self._distance(condition)) for condition in failed]

    @property
    def distance(self) -> int:
        return sum(problem.distance for problem in self.problems)

    @cached_property
    def work(self) -> int:
        """About how many elements the reference and the device will go through."""
        tensors = (*self.unknowns.tensors, *self.unknowns.outputs)
        # An empty tensor may still have long axes, and planners loop over some of those.
        total = max(math.prod(size or 1 for size in self.shape(name)) for name in tensors)
        for loop in self.unknowns.loops:
            turns = math.prod(map(self._length, loop.steps))
            elements = math.prod(map(self._length, loop.extents))
            total = max(total, turns * max(elements, _TURN if loop.steps else 0))
        return total

    @property
    def turns(self) -> int:
        """The length of the longest sequential loop."""
        return max((math.prod(map(self._length, loop.steps)) for loop in self.unknowns.loops if loop.steps), default=0)

    def _length(self, bounds: tuple[Expr, ...]) -> int:
        values = map(self.evaluate, bounds)
        return max(1, *(math.prod(size or 1 for size in each) if isinstance(each, tuple) else each for each in values))

    def _distance(self, condition: Expr) -> int:
        """How many separate things are wrong with a condition: 0 if it holds."""
        if self.evaluate(condition):
            return 0
        match condition:
            case Named(value=inner):
                return self._distance(inner)
            case Apply(operation="and", operands=operands):
                return sum(map(self._distance, operands))
            case Apply(operation="or", operands=operands):
                return max(map(self._distance, operands))
            case Apply(operation="every", operands=(vector,)):
                return sum(not each for each in self.evaluate(vector))
            case Apply(operation="same" | "broadcastable" as operation, operands=operands):
                a, b = (self.evaluate(operand)[::-1] for operand in operands)
                pairs = [pair for pair in zip(a, b, strict=False) if operation == "same" or 1 not in pair]
                return max(1, sum(one != other for one, other in pairs))
        return 1

    def _settle(self, name: str) -> Any:
        if name in self.unknowns.parameters:
            return self._parameter(self.unknowns.parameters[name])
        if name in self.unknowns.sizes:
            return self._size(name, *self.unknowns.sizes[name])
        tensor, _, attribute = name.rpartition(".")
        if attribute == "shape":
            return self._shape(tensor)
        if attribute == "present":
            if not self.unknowns.tensor(tensor).optional:
                return True
            if name not in self.choices:
                self.choices[name] = pools.happens(self._rng, 60)
            return self.choices[name]
        return self._quantization(tensor, attribute)

    def _shape(self, name: str) -> tuple[int, ...]:
        if name in self.unknowns.outputs:
            return tuple(self.evaluate(self.unknowns.outputs[name].tensor.shape))
        if not self.present(name):
            return ()
        items = self.unknowns.tensors[name].axes
        shape = tuple(size for axes in items for size in self._sizes(axes))
        if len(shape) > pools.MAX_RANK or any(size < 0 for size in shape):
            self._unfit.append(Problem(tuple(expr for axes in items for expr in (axes.size, axes.pin) if expr)))
        return shape

    def _sizes(self, axes: Axes) -> tuple[int, ...]:
        value = self.evaluate(axes.size)
        return tuple(value) if axes.size.vector else (value,)

    def _size(self, name: str, tensor: TensorParameter, position: int) -> int | tuple[int, ...]:
        is_group = tensor.axes[position].size.vector
        if not self.present(tensor.name):
            return () if is_group else 0
        if not is_group:
            if name not in self.choices:
                self.choices[name] = self._rng.choice(pools.SMALL_SIZES)
            return int(self.choices[name])
        length = self._pinned_rank(tensor, position)
        if length is None and name not in self.choices:
            length = pick(self._rng, pools.ranks(sum(axes.size.vector for axes in tensor.axes)))
        sizes = list(self.choices.get(name, ()))
        while length is not None and len(sizes) < length:
            sizes.insert(0, self._rng.choice(pools.SMALL_SIZES[: None if length < 4 else 7]))
        self.choices[name] = tuple(sizes if length is None else sizes[len(sizes) - length :])
        return tuple(self.choices[name])

    def _pinned_rank(self, tensor: TensorParameter, position: int) -> int | None:
        """The length that a group must have to put the tensor's pinned dimension on its axis, if it has a say."""
        for place, axes in enumerate(tensor.axes):
            if axes.pin is None:
                continue
            axis = self.evaluate(axes.pin)
            side = range(place) if axis >= 0 else range(place + 1, len(tensor.axes))
            if position in side:
                others = [tensor.axes[each] for each in side if each != position]
                taken = sum(len(self._sizes(other)) if other.size.vector else 1 for other in others)
                length = (axis if axis >= 0 else -axis - 1) - taken
                if 0 <= length < pools.MAX_RANK:
                    return int(length)
                self._unfit.append(Problem((axes.pin,)))
        return None

    def _parameter(self, parameter: ValueParameter) -> Any:
        name = parameter.name
        default = self.unknowns.defaults.get(name)
        if name not in self.choices:
            left_out = default is not None and not pools.happens(self._rng, 75)
            self.choices[name] = None if left_out else self.draw(parameter, self._rng)
        if default is not None and self.choices[name] is None:
            return self.evaluate(default)
        if parameter.length is not None and name not in self.statics.choices:
            given, length = self.choices[name], max(0, self.evaluate(parameter.length))
            if len(given) != length:
                fresh = self.draw(parameter, self._rng)
                self.choices[name] = fresh if parameter.kind == "perm" else (*fresh, *given)[len(given) :]
        return self.choices[name]

    def draw(self, parameter: ValueParameter, rng: Random) -> Any:
        """A new value for a parameter, within its range."""
        if parameter.kind in ("bool", "choice"):
            return rng.choice(parameter.choices or (False, True))
        low, high = self.ends(parameter.range)
        if low is not None and high is not None and low >= high:
            high = None
        if parameter.kind == "scalar":
            return pick(rng, pools.scalars(parameter.type.at(self.statics.types), low, high))
        if parameter.kind == "int":
            return pick(rng, pools.integers(low, high))
        length = pick(rng, pools.ranks(1)) if parameter.length is None else self.evaluate(parameter.length)
        length = max(0, min(length, 64))
        if parameter.kind == "perm":
            return tuple(rng.sample(range(length), length))
        if parameter.length is None and not pools.happens(rng, 15):
            sizes = [size for size in pools.SMALL_SIZES if size >= (low or 0) and (high is None or size < high)]
            if sizes:
                return tuple(rng.choice(sizes) for _ in range(length))
        return tuple(pick(rng, pools.integers(low, high)) for _ in range(length))

    def _quantization(self, tensor: str, attribute: str) -> float | int:
        name, type_ = f"{tensor}.{attribute}", self.unknowns.tensor(tensor).type.at(self.statics.types)
        if type_.kind != "quantized":
            return 1.0 if attribute == "scale" else 0
        default: tuple[Any, ...] = ()
        if tensor in self.unknowns.outputs:
            default = tuple(map(self.evaluate, self.unknowns.outputs[tensor].quantization))
        optional = bool(default and default[0]) and type_.limits[0] <= default[1] <= type_.limits[1]
        if name not in self.choices:
            # `out_scale=` goes to all outputs alike, which is seldom what several of them need.
            left_out = optional and (len(self.unknowns.outputs) > 1 or not pools.happens(self._rng, 50))
            self.choices[f"{tensor}.scale"] = None if left_out else pick(self._rng, pools.SCALES)
            self.choices[f"{tensor}.zero_point"] = None if left_out else pick(self._rng, pools.zero_points(type_))
        chosen: float | int = self.choices[name]
        return default[attribute != "scale"] if chosen is None else chosen


@lru_cache(maxsize=256)
def _operands(loop: Expr) -> tuple[Expr, ...]:
    """The values that a loop takes from outside."""
    inner = [node for node in walk(loop) if node.free or node is loop]
    return tuple(dict.fromkeys(child for node in inner for child in node.children if not child.free))
