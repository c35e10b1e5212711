"""Expression nodes.

Nodes are interned: equal expressions are one object, so `is` compares them and an expression is
a graph with its common parts shared. Every node is well typed in every instantiation, and every
node but `Checked` is total: it has a value for any operands, and may be evaluated anywhere.

A node is a scalar or, if `vector` is set, a vector of `int` or `truth` whose length is known on
the host. Vectors are shapes, `int[n]` parameters, group indices and subscripts.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, ClassVar, Literal, dataclass_transform

from opkiln.ir.types import INT, STRING, TRUTH, Scalar, Type


class _Entry(weakref.ref["Expr"]):
    """A `WeakValueDictionary` would do, but takes a tenth of the compiler's time."""

    __slots__ = ("key",)
    key: tuple[object, ...]


_interned: dict[tuple[object, ...], _Entry] = {}
_interning = threading.RLock()
_serials = itertools.count()
_NOTHING: frozenset[Expr] = frozenset()


def _forget(entry: Any, entries: dict[tuple[object, ...], _Entry] = _interned, lock: Any = _interning) -> None:
    """It may run while Python exits and the module's names are gone."""
    with lock:
        if entries.get(key := entry.key) is entry:
            del entries[key]


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interned(type):
    """Makes each subclass a frozen dataclass whose constructor returns the one node with those fields."""

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        dataclass(frozen=True, eq=False)(cls)  # type: ignore[arg-type]
        own = fields(cls)  # type: ignore[arg-type]
        cls.field_names = tuple(field.name for field in own)
        cls.defaults = tuple(field.default for field in own)

    def __call__(cls, *values: Any, **named: Any) -> Any:
        given = len(values)
        if given < len(cls.defaults):
            values += tuple(map(named.get, cls.field_names[given:], cls.defaults[given:]))
        # repr tells 0.0 from -0.0 and 1 from True, and makes NaN equal to itself.
        key = (cls, values[0], repr(values[1])) if cls.__name__ == "Const" else (cls, *values)
        if (entry := _interned.get(key)) and (node := entry()):
            return node
        made = cls._create(values)
        with _interning:
            if (entry := _interned.get(key)) and (node := entry()):
                return node
            _interned[key] = new = _Entry(made, _forget)
            new.key = key
        return made

    def _create(cls, values: tuple[Any, ...]) -> Expr:
        node: Expr = object.__new__(cls)  # type: ignore[arg-type]
        facts = node.__dict__
        facts.update(zip(cls.field_names, values, strict=True))
        children: list[Expr] = []
        for value in values:
            if isinstance(value, Expr):
                children.append(value)
            elif type(value) is tuple:
                children += [item for item in value if isinstance(item, Expr)]
        free, loads = _NOTHING, node.reads_memory
        for child in children:
            loads = loads or child.loads
            if child.free:
                free = free | child.free if free else child.free
        if free and (bound := node.binds):
            free = free.difference(bound)
        if own := node.stands_for:
            free = free.union(own)
        facts.update(children=tuple(children), free=free, loads=loads)
        return node


class _Facts:
    """What is worked out once, when a node is made."""

    children: tuple[Expr, ...]
    # The `Index` and `Accumulator` nodes that the value depends on.
    free: frozenset[Expr]
    # Whether the value depends on the contents of a tensor.
    loads: bool


class Expr(_Facts, metaclass=_Interned):
    type: Type

    reads_memory: ClassVar[bool] = False

    @property
    def vector(self) -> bool:
        return False

    def rebuilt(self, change: Callable[[Expr], Expr]) -> Expr:
        """The same node with `change` applied to each child."""
        changed = tuple(map(change, self.children))
        if changed == self.children:
            return self
        supply, facts = iter(changed), self.__dict__
        values = [facts[name] for name in type(self).field_names]
        for number, value in enumerate(values):
            if type(value) is tuple:
                values[number] = tuple([next(supply) if isinstance(item, Expr) else item for item in value])
            elif isinstance(value, Expr):
                values[number] = next(supply)
        return type(self)(*values)

    @property
    def binds(self) -> tuple[Expr, ...]:
        """The variables that this node introduces."""
        return ()

    @property
    def stands_for(self) -> tuple[Expr, ...]:
        """The variables that this node is a use of."""
        return ()

    @property
    def on_host(self) -> bool:
        """Whether the value is known when a call is planned."""
        return not self.free and not self.loads


@dataclass(frozen=True, eq=False)
class Tensor:
    """An input, output or intermediate, or a parameter that the op updates in place. Its name is unique in its op."""

    name: str
    type: Type
    shape: Expr
    role: Literal["input", "inout", "output", "temp"]
    optional: bool = False


class Const(Expr):
    """A literal of a wide type, or a string. In a float type it stands for its nearest value."""

    value: bool | int | float | str


class Symbol(Expr):
    """A parameter (of its wide type), a dimension or a group: anything named on the host.

    A `static` one becomes a build option. `length` is a vector's length where it is a constant.
    """

    name: str
    is_vector: bool = False
    static: bool = False
    length: int | None = None

    @property
    def vector(self) -> bool:
        return self.is_vector


class Attribute(Expr):
    """A fact about a tensor argument that the host knows.

    `shape` is an input's actual shape. `present` says whether an optional input was given.
    `scale` (f32) and `zero_point` (i32) are 1 and 0 where the type is not quantized; an output has
    them once its `Declare` has run. `strides` and `offset` count elements; only planners use them.
    """

    tensor: str
    name: Literal["shape", "present", "scale", "zero_point", "strides", "offset"]

    @property
    def vector(self) -> bool:
        return self.name in ("shape", "strides")


class TypeTest(Expr):
    """Whether `subject` is one of some types in this instantiation."""

    subject: Type
    among: frozenset[Scalar]


class Index(Expr):
    """A loop variable that runs from 0 up to `extent`, which is not negative.

    With a vector extent it is a group index, and runs over the box in row-major order. A scalar
    extent may depend on outer indices and on loads; a vector extent is known on the host.
    """

    name: str
    extent: Expr
    serial: int

    @property
    def vector(self) -> bool:
        return self.extent.vector

    @property
    def stands_for(self) -> tuple[Expr, ...]:
        return (self,)


class Accumulator(Expr):
    """The running value of a `Fold`."""

    name: str
    serial: int

    @property
    def stands_for(self) -> tuple[Expr, ...]:
        return (self,)


class Named(Expr):
    """A `let`. The name only serves whoever reads the generated code."""

    name: str
    value: Expr

    @property
    def vector(self) -> bool:
        return self.value.vector


class Rare(Named):
    """`rarely(value)`. Like a name, it changes no value: it tells the schedules that the condition seldom holds."""


class Paired(Named):
    """A weight for each pair of a row and a key, which a gradient computes in tiles rather than keep it in memory."""


class Returned(Named):
    """What the `fn` of this name gave, where it was expanded.

    The `arguments` are parts of the value, by the names of their `parameters`. The first pass makes them `Passed`.
    """

    parameters: tuple[str, ...] = ()
    arguments: tuple[Expr, ...] = ()


class Passed(Named):
    """What a `fn` got for its parameter of this name."""

    fn: str


class Apply(Expr):
    """An operation from `opkiln.ir.operations`. Build it with `opkiln.ir.build.apply`."""

    operation: str
    operands: tuple[Expr, ...]
    is_vector: bool = False

    @property
    def vector(self) -> bool:
        return self.is_vector


class Load(Expr):
    """An element as it is stored. Outside the tensor, or in an absent one, it is a value that no result depends on.

    `proved` says that the subscript is inside for all values of the indices, whatever conditions
    enclose the load.
    """

    tensor: Tensor
    subscript: Expr
    proved: bool = False

    reads_memory = True


class Widen(Expr):
    """A stored value as its wide type. `quantization` is (scale, zero point) if it can be quantized."""

    value: Expr
    quantization: tuple[Expr, ...] = ()


class Convert(Expr):
    """A wide value as any other type, stored or wide.

    To a float: nearest even. To a quantized type: `round(value / scale) + zero_point`, half to even,
    clamped, and the zero point for NaN. To `bool` or `truth`: `value != 0`. Float to integer: toward
    zero, or half to even with `saturate`; both clamp and give 0 for NaN. Integer to integer: wraps,
    or clamps with `saturate`. `truth` converts as 0 or 1.
    """

    value: Expr
    saturate: bool = False
    quantization: tuple[Expr, ...] = ()


class Reduce(Expr):
    """A reduction of `term` over `indices`, outermost first, where `condition` holds.

    `argmax` and `argmin` have one scalar index and give its value as `int`, or -1 if there is no term.
    """

    kind: Literal["sum", "prod", "max", "min", "any", "all", "argmax", "argmin"]
    indices: tuple[Index, ...]
    term: Expr
    condition: Expr

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.indices


class State(Expr):
    """One of the running values of a `Fold`. It has no value of its own."""

    accumulator: Accumulator
    start: Expr
    step: Expr


class Fold(Expr):
    """`accumulator = start`, then `accumulator = step` for each value of a scalar index in turn.

    `others` are the further states that it depends on. All steps take the states from before any of them.
    """

    index: Index
    accumulator: Accumulator
    start: Expr
    step: Expr
    others: tuple[State, ...] = ()

    @property
    def states(self) -> tuple[State, ...]:
        return State(self.type, self.accumulator, self.start, self.step), *self.others

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.index, self.accumulator, *(each.accumulator for each in self.others)


def fold_of(index: Index, states: Sequence[State]) -> Fold:
    """The fold that gives the first of some states."""
    first = states[0]
    return Fold(first.type, index, first.accumulator, first.start, first.step, tuple(states[1:]))


class Comprehension(Expr):
    """The vector of `element` for each value of a scalar index, whose extent is known on the host."""

    index: Index
    element: Expr

    @property
    def vector(self) -> bool:
        return True

    @property
    def binds(self) -> tuple[Expr, ...]:
        return (self.index,)


class Checked(Expr):
    """`value`, but an `IndexError` with `message` if the value is needed and `condition` is false.

    A value is not needed in the untaken branch of a `select`, in the second operand of an `and` or
    `or` that the first decides, or in a term that a reduction's condition leaves out.
    """

    condition: Expr
    value: Expr
    message: str


TRUE: Expr = Const(TRUTH, True)
FALSE: Expr = Const(TRUTH, False)


@lru_cache(maxsize=256, typed=True)
def integer(value: int) -> Const:
    return Const(INT, value)


def string(value: str) -> Const:
    return Const(STRING, value)


def new_index(name: str, extent: Expr) -> Index:
    return Index(INT, name, extent, next(_serials))


def new_accumulator(name: str, type_: Type) -> Accumulator:
    return Accumulator(type_, name, next(_serials))


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every node below the roots once, children before their parents."""
    return iter(_walked(roots))


# A pass asks many questions of one block.
@lru_cache(maxsize=256)
def _walked(roots: tuple[Expr, ...]) -> list[Expr]:
    seen: set[Expr] = set()
    order: list[Expr] = []
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                if child.children:
                    stack.append((child, iter(child.children)))
                    break
                order.append(child)
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order
