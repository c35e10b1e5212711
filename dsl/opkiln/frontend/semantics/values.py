"""What a name or an expression can stand for while a spec is checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

from opkiln.diagnostics import Span
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake
from opkiln.frontend.syntax import tree
from opkiln.ir.expressions import TRUE, Const, Expr, Symbol, Tensor, new_index
from opkiln.ir.types import F32, INT, STRING, TRUTH, Scalar, Type, derive, fixed

# The subscript of a tensor that is used without one. An expression that depends on it is a whole tensor.
WHOLE = new_index("whole", Symbol(INT, "whole", True))


class Poison:
    """The value of something whose error is already reported."""


POISON = Poison()


# In the type of a `Loose`: a float of open precision. No arithmetic runs in f16, and it gives way to any other float.
OPEN = Scalar.F16
_ALWAYS_OPEN = fixed(OPEN)


def _closed(own: Scalar, precision: Scalar) -> Scalar:
    return precision if own is OPEN else own


def closed(type_: Type, precision: Type = F32) -> Type:
    return derive(_closed, type_, precision)


class Loose:
    """A float made of literals and integers alone. It is computed in the precision of whatever it meets.

    It may be that in some instantiations only: `type` is `OPEN` in those. `make` builds it in a closed type.
    """

    def __init__(self, make: Callable[[Type], Expr], constant: float | None = None, type_: Type = _ALWAYS_OPEN) -> None:
        self._make: Callable[[Type], Expr] = cache(make)
        self.constant, self.type = constant, type_

    def at(self, precision: Type) -> Expr:
        return self._make(closed(self.type, precision))

    @staticmethod
    def of(constant: float) -> Loose:
        return Loose(lambda type_: Const(type_, constant), constant)


@dataclass(frozen=True, eq=False)
class Saturate:
    """`saturate(e)`, which waits for the type that it is stored to."""

    value: Expr | Loose
    span: Span


@dataclass(frozen=True, eq=False)
class Branches:
    """A conditional with a `Saturate` in a branch."""

    condition: Expr
    then: Value
    otherwise: Value


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as the op at hand declares it. In a called op, `name` and `shape` are the callee's."""

    name: str
    tensor: Tensor
    shape: Expr
    writable: bool = False
    present: Expr = TRUE
    declaration: str | None = None
    # For a `let` of a `Loose`: its type, and the tensor that holds it in any closed one.
    loose: tuple[Type, Callable[[Type], Tensor]] | None = None
    # Whether it is an `inout` parameter, which has its elements before any is stored.
    inout: bool = False


@dataclass(frozen=True, eq=False)
class Definition:
    node: tree.TypeDef | tree.FnDef | tree.OpDef | tree.GradDef
    namespace: Namespace

    @property
    def name(self) -> str:
        return self.node.name.text


@dataclass(eq=False)
class Namespace:
    """A file's own items, and those that it imports."""

    name: str
    file: tree.File
    own: dict[str, Definition | Poison] = field(default_factory=dict)
    imports: dict[str, Namespace | Poison] = field(default_factory=dict)

    def _by_distance(self) -> Iterator[list[Namespace]]:
        """This file, then those that it imports, then those that they import."""
        level, seen = [self], {self}
        while level:
            yield level
            imported = (each for namespace in level for each in namespace.imports.values())
            level = [each for each in dict.fromkeys(imported) if isinstance(each, Namespace) and each not in seen]
            seen.update(level)

    def find(self, name: str) -> Definition | Poison | None:
        for level in self._by_distance():
            owners = [each for each in level if name in each.own]
            if len(owners) > 1:
                first, second = owners[0].name, owners[1].name
                raise Mistake(Code.DUPLICATE, f"both {first} and {second} define {name}", f"write {first}.{name}")
            if owners:
                return owners[0].own[name]
        return None

    def names(self) -> list[str]:
        return [name for level in self._by_distance() for each in level for name in each.own]

    @property
    def incomplete(self) -> bool:
        """Whether an import failed, which any unknown name might have come from."""
        return any(POISON in each.imports.values() for level in self._by_distance() for each in level)


Number: TypeAlias = Expr | Loose
Value: TypeAlias = "Number | Saturate | Branches | View | Type | Definition | Namespace | Poison | tuple[Value, ...]"


@dataclass(eq=False)
class Binding:
    """A local name. One that a signature defines has a `resolve` that gives it its value on first use."""

    span: Span
    description: str
    value: Value | None = None
    resolve: Callable[[], None] | None = None


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    bindings: dict[str, Binding] = field(default_factory=dict)

    def find(self, name: str) -> Binding | None:
        return self.bindings.get(name) or (self.parent.find(name) if self.parent else None)

    def names(self) -> list[str]:
        return [*self.bindings, *(self.parent.names() if self.parent else ())]


def describe(value: Value) -> str:
    """What kind of thing a value is, for a message."""
    match value:
        case Expr() if WHOLE in value.free:
            return "a tensor"
        case Expr(vector=True):
            return "a vector"
        case Expr():
            return {STRING: "a string", TRUTH: "a bool", INT: "an int"}.get(value.type, f"a value of type {value.type}")
        case Definition(node=tree.OpDef() | tree.GradDef()):
            return "an op"
        case Definition(node=tree.FnDef()):
            return "a fn"
    kinds = {Loose: "a float", View: "a tensor", tuple: "a tuple", Namespace: "a module"}
    return "a type" if isinstance(value, Type | Definition) else kinds.get(type(value), "a saturated value")


def unexpected(value: Value, wanted: str, span: Span | None = None) -> Exception:
    if isinstance(value, Poison):
        return Cascade()
    if isinstance(value, Saturate | Branches):
        message = "saturate(e) without a type can only be stored"
        return Mistake(Code.SATURATE, message, "name the type to clamp to, as in saturate(e, i16)", span)
    return Mistake(Code.WRONG_KIND, f"expected {wanted}, but this is {describe(value)}", span=span)
