"""Scalar types, and types that depend on an op's type variables."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache


class Scalar(Enum):
    """A concrete type. Tensors hold the storable ones; arithmetic runs in the wide ones."""

    kind: str
    bits: int
    signed: bool

    BOOL = "bool", "bool", 8, False
    I8 = "i8", "integer", 8, True
    I16 = "i16", "integer", 16, True
    I32 = "i32", "integer", 32, True
    I64 = "i64", "integer", 64, True
    U8 = "u8", "integer", 8, False
    U16 = "u16", "integer", 16, False
    U32 = "u32", "integer", 32, False
    U64 = "u64", "integer", 64, False
    F16 = "f16", "float", 16, True
    BF16 = "bf16", "float", 16, True
    F32 = "f32", "float", 32, True
    F64 = "f64", "float", 64, True
    QU8 = "qu8", "quantized", 8, False
    QI8 = "qi8", "quantized", 8, True
    QI16 = "qi16", "quantized", 16, True
    # Sizes, indices and `int` parameters. A kernel holds them in 32 bits when its plan proves they fit.
    INT = "int", "integer", 64, True
    # The value of a condition: what a stored `bool` is read as.
    TRUTH = "truth", "bool", 1, False
    STRING = "string", "string", 0, False

    def __new__(cls, spelling: str, kind: str, bits: int, signed: bool) -> Scalar:
        member = object.__new__(cls)
        member._value_ = spelling
        member.kind, member.bits, member.signed = kind, bits, signed
        return member

    def __str__(self) -> str:
        return str(self._value_)

    __repr__ = __str__
    __hash__ = object.__hash__

    @property
    def wide(self) -> Scalar:
        """The type that a stored value of this type is read as."""
        if self is Scalar.BOOL:
            return Scalar.TRUTH
        if self.kind == "integer" and self.bits < 32:
            return Scalar.I32
        if self.kind == "quantized" or (self.kind == "float" and self.bits < 32):
            return Scalar.F32
        return self

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest integer, or code of a quantized type."""
        if self.signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1


STORABLE = tuple(s for s in Scalar if s not in (Scalar.INT, Scalar.TRUTH, Scalar.STRING))
BY_NAME = {str(scalar): scalar for scalar in STORABLE}
CLASSES = {
    "float": tuple(s for s in STORABLE if s.kind == "float"),
    "integer": tuple(s for s in STORABLE if s.kind == "integer"),
    "quantized": tuple(s for s in STORABLE if s.kind == "quantized"),
    "number": tuple(s for s in STORABLE if s.kind != "bool"),
    "any": STORABLE,
}


@dataclass(frozen=True)
class TypeVariable:
    name: str
    domain: tuple[Scalar, ...]


class Planned(TypeVariable):
    """A variable that no call sets. It is its first type if the planner's truth of this name holds, else its second."""


# A concrete type for each type variable, by name.
Instantiation = Mapping[str, Scalar]

_types: dict[tuple[object, ...], Type] = {}


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar type for every instantiation of the variables that it depends on.

    Build types with `fixed`, `variable` and `derive`. They drop the variables that make no
    difference, and intern the rest: two types are one object exactly when they agree in every instantiation.
    """

    variables: tuple[TypeVariable, ...]
    table: tuple[Scalar, ...]

    def __new__(cls, variables: tuple[TypeVariable, ...], table: tuple[Scalar, ...]) -> Type:
        return _types.setdefault((variables, table), super().__new__(cls))

    def __reduce__(self) -> tuple[type[Type], tuple[object, ...]]:
        return Type, (self.variables, self.table)

    def at(self, instantiation: Instantiation) -> Scalar:
        position = 0
        for each in self.variables:
            position = position * len(each.domain) + each.domain.index(instantiation[each.name])
        return self.table[position]

    @cached_property
    def scalars(self) -> tuple[Scalar, ...]:
        """Every type that this one can be."""
        return tuple(dict.fromkeys(self.table))

    @cached_property
    def wide(self) -> Type:
        return derive(_wide, self)

    def always(self, kind: str) -> bool:
        return all(scalar.kind == kind for scalar in self.scalars)

    def ever(self, kind: str) -> bool:
        return any(scalar.kind == kind for scalar in self.scalars)

    def __str__(self) -> str:
        if not self.variables:
            return str(self.table[0])
        for each in self.variables:
            if self == variable(each):
                return each.name
            if self == variable(each).wide:
                return f"wide({each.name})"
        return " | ".join(map(str, self.scalars))

    __repr__ = __str__


def _wide(scalar: Scalar) -> Scalar:
    return scalar.wide


def instantiations(variables: tuple[TypeVariable, ...]) -> Iterator[dict[str, Scalar]]:
    names = [each.name for each in variables]
    for scalars in itertools.product(*(each.domain for each in variables)):
        yield dict(zip(names, scalars, strict=True))


def fixed(scalar: Scalar) -> Type:
    return Type((), (scalar,))


def variable(each: TypeVariable) -> Type:
    return Type((each,), each.domain) if len(each.domain) > 1 else fixed(each.domain[0])


@lru_cache(maxsize=4096)
def derive(rule: Callable[..., Scalar], *operands: Type) -> Type:
    """The type that `rule` gives for the operands' types, in every instantiation."""
    found = {each for operand in operands for each in operand.variables}
    variables = tuple(sorted(found, key=lambda each: each.name))
    cases = list(instantiations(variables))
    columns = [each.table if each.variables == variables else map(each.at, cases) for each in operands]
    results = map(rule, *columns) if operands else [rule()]
    table = dict(zip(itertools.product(*(each.domain for each in variables)), results, strict=True))
    for position in reversed(range(len(variables))):
        without = {key[:position] + key[position + 1 :]: value for key, value in table.items()}
        if all(without[key[:position] + key[position + 1 :]] is value for key, value in table.items()):
            variables, table = variables[:position] + variables[position + 1 :], without
    return Type(variables, tuple(table.values()))


INT = fixed(Scalar.INT)
TRUTH = fixed(Scalar.TRUTH)
STRING = fixed(Scalar.STRING)
I32 = fixed(Scalar.I32)
I64 = fixed(Scalar.I64)
F32 = fixed(Scalar.F32)
F64 = fixed(Scalar.F64)
