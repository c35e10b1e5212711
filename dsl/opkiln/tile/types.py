"""The tile IR's numbers, vectors and buffers. Records and arrays can hold expressions, so they are in `nodes`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Literal

from opkiln.ir import types as ir
from opkiln.ir.types import STORABLE, Scalar, Type, TypeVariable, derive, variable

# "many" is VEC lanes. A "running" value has them on a CPU, and one on a GPU. In a generic function, "like" is the
# width that its caller has.
Width = Literal["one", "many", "running", "like"]
Space = Literal["global", "local", "private"]


@dataclass(frozen=True)
class Value:
    """A number or a truth, or a vector of them."""

    scalar: Type
    width: Width = "one"

    @property
    def varies(self) -> bool:
        return self.width != "one"

    def at(self, width: Width) -> Value:
        return Value(self.scalar, width)


@dataclass(frozen=True)
class Buffer:
    """Memory that belongs to someone else."""

    item: Value
    space: Space = "global"
    writable: bool = True


def placeholder(name: str, domain: tuple[Scalar, ...] = (*STORABLE, Scalar.TRUTH)) -> Type:
    """A type that a caller or a build chooses. The space in its name keeps it apart from a spec's variables."""
    return variable(TypeVariable(f"{name} ", domain))


# Index arithmetic, whose width the build option INDEX gives.
IX = placeholder("ix", (Scalar.I32, Scalar.I64))
# A position in a buffer. A CPU steps through a loop's positions fastest if they are as wide as its pointers.
OFFSET = placeholder("Offset", (Scalar.I32, Scalar.I64))
# The types of a generic function.
GENERIC = (placeholder("t"), placeholder("u"))

INDEX, TRUTH, I32 = Value(IX), Value(ir.TRUTH), Value(ir.I32)

# A type for each placeholder or type variable, by its name.
Binding = tuple[tuple[str, Type], ...]


def bind(placeholders: tuple[Type, ...], types: tuple[Type, ...]) -> Binding:
    return tuple((each.variables[0].name, type_) for each, type_ in zip(placeholders, types, strict=False))


@cache
def substituted(type_: Type, binding: Binding) -> Type:
    given, names = dict(binding), [each.name for each in type_.variables]
    if given.keys().isdisjoint(names):
        return type_
    operands = (given.get(each.name) or variable(each) for each in type_.variables)
    return derive(lambda *scalars: type_.at(dict(zip(names, scalars, strict=True))), *operands)


@cache
def of_spec(type_: Type) -> Type:
    """An `int` that is one only in some instantiations has no proof that it fits 32 bits."""
    return IX if type_ == ir.INT else derive(lambda each: Scalar.I64 if each is Scalar.INT else each, type_)


def size_of(scalar: Scalar) -> int:
    return 4 if scalar is Scalar.TRUTH else scalar.bits // 8


def unsigned(scalar: Scalar) -> Scalar:
    """The unsigned integer of the same size."""
    return ir.BY_NAME[f"u{8 * size_of(scalar)}"]
