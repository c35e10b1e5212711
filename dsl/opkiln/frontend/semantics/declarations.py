"""Reads type annotations: element types, bounds of type variables, and the kinds of parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from opkiln.frontend.semantics import names, operands
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake
from opkiln.frontend.semantics.values import Definition, Poison, Scope, Value, describe, unexpected
from opkiln.frontend.syntax import tree
from opkiln.ir.types import CLASSES, F64, INT, STORABLE, STRING, Scalar, Type, derive, fixed

# What a union can be made of.
Member = Type | str


@dataclass(frozen=True)
class Annotation:
    """A `float` is an f64 that adapts to the other operand, as a literal does."""

    kind: Literal["tensor", "int", "bool", "scalar", "float", "ints", "perm", "choice"]
    type: Type
    choices: tuple[str, ...] = ()


def members(cx: Context, choices: tuple[tree.Expr, ...]) -> list[Member]:
    """The types and strings of a union, with classes and aliases spread."""
    found: list[Member] = []
    for choice in choices:
        if isinstance(choice, tree.String):
            found.append(choice.value)
        elif _is_builtin(cx, choice, *CLASSES):
            found += map(fixed, CLASSES[choice.span.text])
        else:
            with operands.at(choice.span):
                value = names.lookup(cx, choice, CLASSES) if isinstance(choice, tree.Name) else cx.evaluate(choice)
                found += _members_of(cx, value)
    return list(dict.fromkeys(found))


def _is_builtin(cx: Context, node: tree.Expr, *spellings: str) -> bool:
    if not (isinstance(node, tree.Name) and node.text in spellings):
        return False
    local, item = cx.scope.find(node.text), cx.namespace.find(node.text)
    aliased = isinstance(item, Definition) and isinstance(item.node, tree.TypeDef)
    return not aliased and not (local and isinstance(local.value, Type))


def _members_of(cx: Context, value: Value) -> list[Member]:
    if isinstance(value, Type):
        return [value]
    if isinstance(value, Definition) and isinstance(value.node, tree.TypeDef):
        cx.session.vet(value)
        return alias(cx, value)
    if isinstance(value, Poison):
        raise Cascade
    raise Mistake(Code.ANNOTATION, f"expected a type, but this is {describe(value)}")


def alias(cx: Context, definition: Definition) -> list[Member]:
    assert isinstance(definition.node, tree.TypeDef)
    node = definition.node.type
    if node.axes is not None or node.optional:
        raise Mistake(Code.ANNOTATION, "an alias names types or strings, without a shape or ?", span=node.span)
    cx.spend(len(node.choices))
    with cx.changed(namespace=definition.namespace, scope=Scope()):
        found = members(cx, node.choices)
    if len({isinstance(each, str) for each in found}) > 1:
        raise Mistake(Code.ANNOTATION, "a union holds strings or types, not both", span=node.span)
    return found


def as_type(cx: Context, value: Value) -> Type:
    """A value that must be one type, or an alias of one."""
    if not isinstance(value, Type | Definition):
        raise unexpected(value, "a type")
    return _single(_members_of(cx, value))


def _single(found: list[Member]) -> Type:
    if len(found) != 1 or not isinstance(found[0], Type):
        hint = "declare a type variable for it, as in op f<T: float>(x: T[N])"
        raise Mistake(Code.ANNOTATION, "expected one type, but this stands for several, or for a string", hint)
    return found[0]


def scalars(cx: Context, choices: tuple[tree.Expr, ...]) -> tuple[Scalar, ...]:
    """The storable types that a bound or a type test lists, in their usual order."""
    found = members(cx, choices)
    if not all(isinstance(each, Type) and not each.variables and each != INT for each in found):
        hint = f"the classes are {', '.join(CLASSES)}"
        raise Mistake(Code.ANNOTATION, "expected element types or classes of them, as in float | u8", hint)
    return tuple(scalar for scalar in STORABLE if fixed(scalar) in found)


def element_type(cx: Context, node: tree.Type) -> Type:
    with operands.at(node.span):
        type_ = _single(members(cx, node.choices))
        if type_ == INT:
            raise Mistake(Code.ANNOTATION, "int is not an element type", "use i32 or i64")
    return stored(type_)


def stored(type_: Type) -> Type:
    """The type of a tensor that holds values of `type_`."""
    return derive(_stored, type_)


def _stored(scalar: Scalar) -> Scalar:
    return {Scalar.TRUTH: Scalar.BOOL, Scalar.INT: Scalar.I64}.get(scalar, scalar)


def is_tensor(cx: Context, node: tree.Type) -> bool:
    return node.axes is not None and not _is_builtin(cx, node.choices[0], "int", "perm")


def annotation(cx: Context, node: tree.Type) -> Annotation:
    if is_tensor(cx, node):
        return Annotation("tensor", element_type(cx, node))
    with operands.at(node.span):
        if node.optional:
            raise Mistake(Code.ANNOTATION, "only a tensor can be optional", "give the parameter a default")
        if node.axes is not None:
            if len(node.choices) > 1 or len(node.axes) != 1 or isinstance(node.axes[0], tree.Starred | tree.Pinned):
                raise Mistake(Code.ANNOTATION, "a vector's type is int[n], int[*] or perm[S]")
            return Annotation("ints" if node.choices[0].span.text == "int" else "perm", INT)
        if len(node.choices) == 1 and _is_builtin(cx, node.choices[0], "float"):
            return Annotation("float", F64)
        found = members(cx, node.choices)
        strings = tuple(each for each in found if isinstance(each, str))
        if len(strings) == len(found):
            return Annotation("choice", STRING, strings)
        type_ = _single(found)
        if type_ == INT:
            return Annotation("int", INT)
        return Annotation("bool" if type_ == fixed(Scalar.BOOL) else "scalar", stored(type_))
