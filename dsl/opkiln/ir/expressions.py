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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, dataclass_transform

from opkiln.ir.types import INT, STRING, TRUTH, Scalar, Type

_interned: weakref.WeakValueDictionary[tuple[object, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_serials = itertools.count()


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interned(type):
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        dataclass(frozen=True, eq=False)(cls)  # type: ignore[arg-type]
        cls.field_names = tuple(field.name for field in fields(cls))  # type: ignore[arg-type]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        node = super().__call__(*args, **kwargs)
        values = [getattr(node, name) for name in cls.field_names]
        # repr tells 0.0 from -0.0 and 1 from True, and makes NaN equal to itself.
        key = (cls, *(repr(value) if isinstance(value, int | float) else value for value in values))
        with _interning:
            return _interned.setdefault(key, node)


class Expr(metaclass=_Interned):
    type: Type

    @property
    def vector(self) -> bool:
        return False

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        found: list[Expr] = []
        for name in type(self).field_names:
            value = getattr(self, name)
            found += [item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Expr)]
        return tuple(found)

    def rebuilt(self, change: Callable[[Expr], Expr]) -> Expr:
        """The same node with `change` applied to each child."""

        def changed(value: object) -> object:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, Expr) else value

        if not self.children:
            return self
        return type(self)(*(changed(getattr(self, name)) for name in type(self).field_names))  # type: ignore[arg-type]

    @property
    def binds(self) -> tuple[Expr, ...]:
        """The variables that this node introduces."""
        return ()

    @cached_property
    def free(self) -> frozenset[Expr]:
        """The `Index` and `Accumulator` nodes that the value depends on."""
        found = frozenset[Expr]().union(*(child.free for child in self.children)) - set(self.binds)
        return found | {self} if isinstance(self, Index | Accumulator) else found

    @cached_property
    def loads(self) -> bool:
        """Whether the value depends on the contents of a tensor."""
        return isinstance(self, Load) or any(child.loads for child in self.children)

    @property
    def on_host(self) -> bool:
        """Whether the value is known when a call is planned."""
        return not self.free and not self.loads


@dataclass(frozen=True, eq=False)
class Tensor:
    """An input, output or intermediate. Its name is unique in its op."""

    name: str
    type: Type
    shape: Expr
    role: Literal["input", "output", "temp"]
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


class Accumulator(Expr):
    """The running value of a `Fold`."""

    name: str
    serial: int


class Named(Expr):
    """A `let`. The name only serves whoever reads the generated code."""

    name: str
    value: Expr

    @property
    def vector(self) -> bool:
        return self.value.vector


class Apply(Expr):
    """An operation from `opkiln.ir.operations`. Build it with `opkiln.ir.build.apply`."""

    operation: str
    operands: tuple[Expr, ...]
    is_vector: bool = False

    @property
    def vector(self) -> bool:
        return self.is_vector


class Load(Expr):
    """An element as it is stored. Outside the tensor, or in an absent one, its bits are zero.

    `proved` says that the subscript is inside for all values of the indices, whatever conditions
    enclose the load.
    """

    tensor: Tensor
    subscript: Expr
    proved: bool = False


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


class Fold(Expr):
    """`accumulator = start`, then `accumulator = step` for each value of a scalar index in turn."""

    index: Index
    accumulator: Accumulator
    start: Expr
    step: Expr

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.index, self.accumulator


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
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(child, False) for child in reversed(node.children)]
