"""How a reduction starts, takes a term, and ends."""

from __future__ import annotations

from collections.abc import Callable

from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Apply, Const, Expr, Reduce
from opkiln.ir.types import INT, Type
from opkiln.kernel.statements import (
    Assign,
    Branch,
    Define,
    Do,
    Helper,
    Statement,
    TypeOperand,
    Variable,
    splat,
    varies,
    word,
)

_OPERATIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "argmax": "max", "argmin": "min"}


def partials(node: Reduce) -> int:
    """How many values each part of a split loop leaves in the workspace."""
    return 2 if node.kind in ("argmax", "argmin") else 1


class Running:
    """The state of one reduction. `result` holds its value once `finish` has run.

    A `shared` loop is one that a team runs. If `across_lanes`, its lanes have different terms of one reduction.
    """

    def __init__(
        self, node: Reduce, result: Variable, fresh: Callable[[str], str], *, shared: bool, across_lanes: bool = False
    ) -> None:
        self.result = result
        self._operation = _OPERATIONS[node.kind]
        self._shared, self._across_lanes = shared, across_lanes
        self._varying = across_lanes or result.varying
        self._type = node.term.type
        self._finds_position = node.kind in ("argmax", "argmin")
        # Float sums go through a ladder of partial sums, which bounds their rounding error.
        self._ladder = node.kind == "sum" and self._type.ever("float")
        stem = result.name
        own = across_lanes or self._ladder
        self._state = Variable(node.type, fresh(f"{stem}_so_far"), self._varying) if own else result
        if self._finds_position:
            self._best = Variable(self._type, fresh(f"{stem}_best"), self._varying)
            self._overall = Variable(self._type, fresh(f"{stem}_top")) if across_lanes else self._best

    def start(self) -> list[Statement]:
        if self._finds_position:
            nowhere = splat(Const(INT, -1), self._varying)
            return [Define(self._best, self._identity(), False), Define(self._state, nowhere, False)]
        if self._ladder:
            return [Do("LADDER", (self._state_type(), self._state))]
        if self._across_lanes:
            return [Do("START", (self._state_type(), self._state, self._identity(False)))]
        return [Define(self._state, self._identity(), False)]

    def take(self, term: Expr, condition: Expr, position: Expr) -> list[Statement]:
        if self._shared and (self._finds_position or not self._across_lanes):
            due = word("DUE_LANES", varying=True) if self._across_lanes else word("due")
            condition = build.apply("and", due, condition)
        if self._finds_position:
            operands = (splat(each, self._varying) for each in (term, position, condition))
            return [Do("CONSIDER", (self._typed(), self._order(), self._best, self._state, *operands))]
        # A shared ladder counts rounds, so it must not miss one.
        if varies(condition) or (self._shared and self._ladder and condition is not TRUE):
            term, condition = Apply(self._type, "select", (condition, term, self._identity(False))), TRUE
        step = self._step(splat(term, self._varying))
        return [step if condition is TRUE else Branch(condition, (step,))]

    def _step(self, term: Expr) -> Statement:
        if self._across_lanes:
            term = Helper(self._type, "DUE_TERMS", (self._typed(), self._order(), term, self._identity(False)), True)
        if self._ladder:
            return Do("CLIMB_SHARED" if self._shared else "CLIMB", (self._state_type(), self._state, term))
        if self._across_lanes:
            return Do("TAKE", (self._state_type(), self._order(), self._state, term))
        return Assign(self._state, Apply(self._type, self._operation, (self._state, term)))

    def finish(self) -> list[Statement]:
        """Ends the work-item's own share."""
        value: Expr = self._state
        if self._ladder:
            value = Helper(self._type, "TOTAL", (self._state_type(), self._state), self._varying)
        if self._across_lanes and self._finds_position:
            found = (self._best, self._state, self._overall, self.result)
            return [
                Define(self._overall, None, False),
                Define(self.result, None, False),
                Do("BEST_LANE", (self._typed(), self._order(), *found)),
            ]
        if self._across_lanes:
            value = Helper(self._type, "ACROSS_LANES", (self._state_type(), self._order(), value))
        return [] if value is self.result else [Define(self.result, value, False)]

    def share(self, number: int, slot: int) -> Statement:
        """Combines the shares of the team's members, and those of a split loop's parts."""
        typed, where = TypeOperand(self._type, self.result.varying), (Const(INT, number), Const(INT, slot))
        if self._finds_position:
            return Do("COMBINE_BEST", (typed, self._order(), self._overall, self.result, *where))
        return Do("COMBINE", (typed, self._order(), self.result, *where))

    def _typed(self) -> Expr:
        return TypeOperand(self._type, self._varying)

    def _state_type(self) -> Expr:
        return Helper(self._type, "RUNNING", (self._typed(),), True) if self._across_lanes else self._typed()

    def _order(self) -> Expr:
        return word(self._operation.upper())

    def _identity(self, spread: bool = True) -> Expr:
        return splat(_identity(self._operation, self._type), spread and self._varying)


def _identity(operation: str, type_: Type) -> Expr:
    if operation in ("add", "mul"):
        return Const(type_, int(operation == "mul"))
    return Helper(type_, "LOWEST" if operation == "max" else "HIGHEST", (TypeOperand(type_),))
