"""The statements of a planner. Beside these it has the `Default`, `Require` and `Declare` steps of its op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from opkiln.ir.expressions import Expr, Symbol, Tensor
from opkiln.ir.program import Declare, Default, Require


@dataclass(frozen=True)
class Assign:
    symbol: Symbol
    value: Expr


@dataclass(frozen=True)
class SetMember:
    record: Expr
    name: str
    value: Expr


@dataclass(frozen=True)
class Do:
    """Calls a shared function."""

    value: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class For:
    counter: Symbol
    count: Expr
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class StopIfInferring:
    """Ends the planner of a call that has no target."""


@dataclass(frozen=True)
class ReadWindow:
    tensor: str


@dataclass(frozen=True)
class Place:
    """Lays a temp out in row-major order, from a byte offset in the workspace."""

    tensor: Tensor
    shape: Expr
    byte_offset: Expr


@dataclass(frozen=True)
class Reserve:
    workspace_bytes: Expr


@dataclass(frozen=True)
class Guard:
    """A condition, with what to tell the user when it is false."""

    condition: Expr
    otherwise: str


@dataclass(frozen=True)
class Stage:
    """The planning of one block, which computes `purpose`, if `condition` holds."""

    purpose: str
    condition: Expr
    body: tuple[Statement, ...]


Statement = (
    Assign
    | SetMember
    | Do
    | If
    | For
    | StopIfInferring
    | ReadWindow
    | Place
    | Reserve
    | Stage
    | Default
    | Require
    | Declare
)

# The fields that hold a statement's expressions, and those that hold other statements.
EXPRESSIONS: dict[type, tuple[str, ...]] = {
    Assign: ("value",), SetMember: ("value",), Do: ("value",), If: ("condition",), For: ("count",),
    Place: ("shape", "byte_offset"), Reserve: ("workspace_bytes",), Stage: ("condition",),
    Default: ("value",), Require: ("condition",),
}  # fmt: skip
BODIES: dict[type, tuple[str, ...]] = {If: ("body", "otherwise"), For: ("body",), Stage: ("body",)}


def inside(statement: Statement) -> list[Statement]:
    """The statement and all below it."""
    bodies = [getattr(statement, name) for name in BODIES.get(type(statement), ())]
    return [statement, *(each for body in bodies for inner in body for each in inside(inner))]


def rewritten(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    changes: dict[str, Any] = {name: change(getattr(statement, name)) for name in EXPRESSIONS.get(type(statement), ())}
    for name in BODIES.get(type(statement), ()):
        changes[name] = tuple(rewritten(inner, change) for inner in getattr(statement, name))
    if isinstance(statement, Require):
        changes["message"] = tuple(part if isinstance(part, str) else change(part) for part in statement.message)
    if isinstance(statement, Declare):
        changes["tensor"] = replace(statement.tensor, shape=change(statement.tensor.shape))
        changes["quantization"] = tuple(map(change, statement.quantization))
    return replace(statement, **changes)
