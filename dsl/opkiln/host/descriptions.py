"""The host expressions with which a planner describes a block to the functions that all planners share."""

from __future__ import annotations

from opkiln.ir.build import EMPTY, ZERO
from opkiln.ir.expressions import FALSE, Expr
from opkiln.ir.types import INT, TRUTH


class Label(Expr):
    """A value that gets a variable of this name; unless `always`, only if it is used twice."""

    name: str
    value: Expr
    always: bool

    @property
    def vector(self) -> bool:
        return self.value.vector


class Invoke(Expr):
    """A call of a shared function, or a new record: either counts as a truth. The last operands have `keywords`."""

    function: str
    operands: tuple[Expr, ...]
    keywords: tuple[str, ...]


class Member(Expr):
    record: Expr
    name: str


class Item(Expr):
    """An element that a vector is known to have."""

    source: Expr
    position: Expr


class Shared(Expr):
    """The planner's `call` or `target`, or a constant of the shared functions."""

    name: str


class Listing(Expr):
    """Values that each language holds in its own way. `kind` is what the shared functions call their type.

    "Options" and "Guards" have a text for each operand, "Faults" and "BufferName" have only texts, and "Scalars" and
    the name of a record have only operands.
    """

    kind: str
    operands: tuple[Expr, ...]
    texts: tuple[str, ...] = ()


CALL, TARGET = Shared(INT, "call"), Shared(INT, "target")


def label(name: str, value: Expr, always: bool = True) -> Expr:
    return Label(value.type, name, value, always) if value.children else value


def invoke(function: str, *operands: Expr, **named: Expr) -> Expr:
    """Leaves out the keywords whose value is false, 0 or empty, as their defaults are."""
    given = {name: value for name, value in named.items() if not is_blank(value)}
    return Invoke(TRUTH, function, (*operands, *given.values()), tuple(given))


def is_blank(value: Expr) -> bool:
    return not (value.operands or value.texts) if isinstance(value, Listing) else value in (FALSE, ZERO, EMPTY)
