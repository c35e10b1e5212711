"""How a reduction starts, takes a term, and ends."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.ir.expressions import Const, Reduce
from opkiln.ir.types import Type
from opkiln.schedules.routines.values import operation
from opkiln.tile import build
from opkiln.tile.nodes import Array, Assign, Block, Do, Expr, Let, Literal, Statement, Variable
from opkiln.tile.reading import Module
from opkiln.tile.rules import RULES
from opkiln.tile.types import INDEX, Value, Width, of_spec

# How many levels a blocked sum has above the lowest, and how many terms need none of them.
_LEVELS = 3
_SHORT_SUM = 64


def partials(node: Reduce) -> int:
    """How many values each part of a split loop leaves in the workspace."""
    return len(RULES[node.kind].state)


@dataclass(frozen=True)
class Round:
    """One turn of a loop. The last four are what `each_vector` yields."""

    counter: Expr
    live: Expr
    slot: Expr
    due: Expr
    count: Expr


class Running:
    """The state of one reduction, which has the `name`. `result` holds its value once `finish` or `share` has run.

    A team runs the loop along a "row", with different terms in the lanes, or down "columns"; or else it is `alone`.
    """

    def __init__(self, library: Module, node: Reduce, name: str, varying: bool, shape: str = "alone") -> None:
        self._library, self._rule, self._shape = library, RULES[node.kind], shape
        self._type, (index,) = of_spec(node.term.type), node.indices
        is_short = isinstance(index.extent, Const) and int(index.extent.value) <= _SHORT_SUM
        width: Width = "many" if varying or shape != "alone" else "one"
        width = "running" if shape == "row" and self._rule.operation else width
        self.result = Variable(name, Value(of_spec(node.type), "many" if varying else "one"), mutable=True, named=True)
        # The last part of the state is the result.
        last = Value(of_spec(node.type), width)
        self._state = [self.result if last == self.result.type else Variable(f"{name}_so_far", last, mutable=True)]
        if not self._rule.operation:
            self._state.insert(0, Variable(f"{name}_best", Value(self._type, width), mutable=True))
        self._levels = None
        if node.kind == "sum" and self._type.ever("float") and not is_short:
            self._levels = Variable(f"{name}_levels", Array(last, build.integer(_LEVELS)), mutable=True)

    def start(self) -> list[Statement]:
        values = (self._identity(), build.integer(-1))
        found = [Let(each, build.coerce(value, each.type)) for each, value in zip(self._state, values, strict=False)]
        return [*found, *([Let(self._levels, Literal(self._levels.type, 0))] if self._levels else [])]

    def take(self, term: Expr, condition: Expr, position: Expr, turn: Round) -> list[Statement]:
        carry = [self._do("carry", self._state[0], self._levels, turn.count)] if self._levels else []
        return [*self._step(term, condition, position, turn), *carry]

    def _step(self, term: Expr, condition: Expr, position: Expr, turn: Round) -> Block:
        library, rule, (state, *_) = self._library, self._rule, self._state
        if not rule.operation:
            live = library.call("live_lanes", turn.live) if self._shape == "row" else build.TRUE
            name = f"take_{rule.name}" + "_lanes" * build.varies(state)
            return (self._do(name, *self._state, term, position, build.all_of(turn.due, live, condition)),)
        condition = condition if self._shape == "row" else build.all_of(turn.due, condition)
        # A branch around a team's sum would keep its reads from being in flight together.
        if build.varies(condition) or (self._shape != "alone" and rule.name == "sum"):
            term, condition = build.select(condition, term, self._identity()), build.TRUE
        if self._shape == "row":
            return build.branch(condition, [self._do(f"take_{rule.name}", state, term, turn.live, turn.due)])
        return build.branch(condition, [Assign(state, operation(library, rule.operation, state, term))])

    def finish(self, most_count: Expr) -> list[Statement]:
        """Ends the work-item's own share. No round's count has been above `most_count`."""
        found: list[Statement] = []
        if self._levels:
            found.append(self._do("add_levels", self._state[0], self._levels, most_count))
        if self._shape != "row":
            return found
        if self._rule.operation:
            found += [Let(self.result), self._do(f"finish_{self._rule.name}", self.result, *self._state)]
            self._state = [self.result]
            return found
        found.append(self._do(f"across_lanes_{self._rule.name}", *self._state))
        firsts = [Variable(f"{self.result.name}_top", Value(self._type), mutable=True), self.result]
        found += [
            Let(first, self._library.call("first_lane", each)) for first, each in zip(firsts, self._state, strict=True)
        ]
        self._state = firsts
        return found

    def share(self, team: Expr, live: Expr, phase: int, number: int, need: Expr) -> list[Statement]:
        """Combines the shares of the team's members and of a split loop's parts, in the builds that `need` it."""
        where = (team, *[live] * (self._shape == "columns"), build.integer(phase), build.integer(number))
        found = [*build.branch(need, [self._do(f"combine_{self._shape}_{self._rule.name}", *where, *self._state)])]
        if self._state[-1] is not self.result:
            found.append(Let(self.result, self._library.call("first_lane", self._state[-1])))
        return found

    @property
    def pair_bytes(self) -> list[Expr]:
        """The size of its state, if that has two parts."""
        return [] if self._rule.operation else [build.binary("add", build.size(self._type), build.size(INDEX.scalar))]

    def _do(self, name: str, *operands: Expr) -> Statement:
        return Do(self._library.call(name, *operands))

    def _identity(self) -> Expr:
        identity = self._rule.identity
        if identity.isdecimal():
            return Literal(Value(self._type), int(identity))
        return build.extreme(identity.removesuffix("(T)"), self._type)


class RunningWeights:
    """The state of a softmax's total, which has the `name`, in the builds that take it along with the maximum."""

    def __init__(self, library: Module, name: str, type_: Type, rate: Expr) -> None:
        self._library, self._type, self._rate = library, of_spec(type_), rate
        self._top, self._total = (
            Variable(f"{name}_{each}", Value(self._type), mutable=True) for each in ("top", "own")
        )
        self.used = library.value("ONLINE")

    def start(self) -> list[Statement]:
        return [Let(self._top, build.extreme("lowest", self._type)), Let(self._total, Literal(self._total.type, 0))]

    def take(self, score: Expr, turn: Round) -> Block:
        call = self._library.call("take_weights", self._top, self._total, score, self._rate, turn.live, turn.due)
        return build.branch(self.used, [Do(call)])

    def share(self, team: Expr, numbers: tuple[int, int], top: Expr, result: Variable) -> Block:
        """`numbers` are those of the maximum's partial results, and of the total's."""
        operands = *map(build.integer, numbers), self._top, top, self._rate, self._total
        return build.branch(
            self.used, [Do(self._library.call("combine_weights", team, *operands)), Assign(result, self._total)]
        )
