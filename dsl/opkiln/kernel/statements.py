"""Statements, and the expression nodes that only they hold.

A value that *varies* has one element in each of the kernel's VEC lanes; any other is one scalar.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from opkiln.ir.expressions import Expr
from opkiln.ir.types import TRUTH, Type


class Variable(Expr):
    name: str
    varying: bool = False


class Helper(Expr):
    """A macro of the prelude, which every dialect defines. With no operands it is a plain name."""

    name: str
    operands: tuple[Expr, ...] = ()
    varying: bool = False


class TypeOperand(Expr):
    """Passes its type to a helper."""

    varying: bool = False


class Member(Expr):
    """A member of the geometry."""

    name: str


class Splat(Expr):
    """A scalar in every lane."""

    value: Expr


@lru_cache(maxsize=1 << 16)
def varies(node: Expr) -> bool:
    if isinstance(node, Variable | Helper | TypeOperand):
        return node.varying
    return isinstance(node, Splat) or any(map(varies, node.children))


def splat(value: Expr, varying: bool = True) -> Expr:
    return Splat(value.type, value) if varying and not varies(value) else value


def word(name: str, type_: Type = TRUTH, varying: bool = False) -> Expr:
    return Helper(type_, name, (), varying)


@dataclass(frozen=True)
class Define:
    variable: Variable
    value: Expr | None
    constant: bool = True


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Expr


@dataclass(frozen=True)
class Do:
    """A helper that is a statement."""

    name: str
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Branch:
    condition: Expr
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class Loop:
    """A `shared` loop is split over the lanes, team and parts, as the schedule has it."""

    counter: Variable
    extent: Expr
    body: tuple[Statement, ...]
    shared: bool = False
    unrolled: bool = False
    # Whether it is on the rare side of a choice, and so should stay small.
    rolled: bool = False


@dataclass(frozen=True)
class Return:
    value: Expr | None = None


@dataclass(frozen=True)
class Comment:
    text: str


Statement = Define | Assign | Do | Branch | Loop | Return | Comment


def ending_in(result: Variable, statements: Sequence[Statement], value: Expr) -> tuple[Statement, ...]:
    """`statements`, and then `result = value`. A last variable that only carries the value is left out."""
    match statements:
        case [*before, Define(variable=variable, value=None), Branch() as choice] if variable is value:
            return (*before, _redirected(choice, variable, result))
    return (*statements, Assign(result, value))


def _redirected(statement: Statement, old: Variable, new: Variable) -> Statement:
    if isinstance(statement, Branch):
        sides = (statement.then, statement.otherwise)
        return Branch(statement.condition, *(tuple(_redirected(each, old, new) for each in side) for side in sides))
    return Assign(new, statement.value) if isinstance(statement, Assign) and statement.variable is old else statement
