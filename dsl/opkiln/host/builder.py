"""Builds a planner statement by statement, naming each value once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from opkiln.host.formulas import formula
from opkiln.host.intrinsics import TARGET
from opkiln.host.statements import Assign, Guard, Stage, Statement
from opkiln.ir import build
from opkiln.ir.expressions import Const, Expr, Named, Symbol, walk
from opkiln.ir.types import INT, Type

# A part that a statement needs twice gets a name of its own from this many nodes up.
_WORTH_A_NAME = 6


class Builder:
    """A planner under construction.

    Formulas see the target's facts and whatever `let` or `bind` has named in the scopes still open.
    """

    def __init__(self, taken: Iterable[str]) -> None:
        self.statements: list[Statement] = []
        self._names: dict[str, Expr] = dict(TARGET)
        self._known: dict[Expr, Expr] = {}
        self._taken = set(taken)
        # Whether each name that this function has had was a plain integer. Only those may be used twice.
        self._was_integer: dict[str, bool] = {}

    def __call__(self, value: str | Expr, /, **names: Expr) -> Expr:
        """A formula's expression, or any expression, in terms of the values already named."""
        expr = formula(value, self._names | names) if isinstance(value, str) else value
        return self._shorten(expr)

    def bind(self, **names: Expr) -> None:
        """Lets formulas use these names, at no cost in the planner."""
        self._names.update(names)

    def let(self, name: str, value: str | Expr, /, **names: Expr) -> Expr:
        expr = formula(value, self._names | names) if isinstance(value, str) else value
        self._names[name] = self.define(name, expr)
        return self._names[name]

    def define(self, name: str, expr: Expr) -> Expr:
        """As `let`, for a name that comes from a spec and so must stay out of formulas."""
        short = self._shorten(expr)
        if not short.children:
            return short
        self._known[expr] = self._known[short] = self.variable(name, short)
        return self._known[expr]

    def variable(self, name: str, start: Expr) -> Symbol:
        """A new symbol, which may be assigned again."""
        symbol = self.symbol(name, start.type, start.vector)
        self.add(Assign(symbol, start))
        return symbol

    def symbol(self, name: str, type_: Type = INT, vector: bool = False) -> Symbol:
        is_integer = type_ == INT and not vector
        unique = next(
            each
            for each in _spellings(name)
            if each not in self._taken and (each not in self._was_integer or (is_integer and self._was_integer[each]))
        )
        self._was_integer[unique] = is_integer
        self._taken.add(unique)
        return Symbol(type_, unique, vector)

    def guard(self, condition: str | Expr, otherwise: str, /, **names: Expr) -> Guard:
        return Guard(self(condition, **names), otherwise)

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)

    @contextmanager
    def scope(self, wrap: Callable[[tuple[Statement, ...]], Statement]) -> Iterator[None]:
        """Gathers the statements added inside, and adds what `wrap` makes of them."""
        outer = self.statements, self._names, self._known, self._taken
        self.statements, had = [], dict(self._was_integer)
        self._names, self._known, self._taken = dict(self._names), dict(self._known), set(self._taken)
        yield
        body = tuple(self.statements)
        self.statements, self._names, self._known, self._taken = outer
        self.add(statement := wrap(body))
        if isinstance(statement, Stage):
            self._was_integer = had

    def _shorten(self, expr: Expr) -> Expr:
        if not expr.children:
            return expr
        uses = Counter([child for node in walk(expr) for child in node.children])
        done: dict[Expr, Expr] = {}
        sizes: dict[Expr, int] = {}

        def visit(node: Expr) -> Expr:
            if not node.children:
                return node
            if node not in done:
                done[node] = self._known.get(node) or shortened(node)
            return done[node]

        def shortened(node: Expr) -> Expr:
            short = visit(node.value) if isinstance(node, Named) else build.rebuild(node, visit)
            short = self._known.get(short, short)
            sizes[short] = size = 1 + sum(sizes.get(child, 1) for child in short.children)
            if node.free or isinstance(short, Const) or not short.children or node is expr:
                return short
            if isinstance(node, Named) or (uses[node] > 1 and size >= _WORTH_A_NAME):
                name = node.name if isinstance(node, Named) else "part"
                self._known[node] = self._known[short] = self.variable(name, short)
                return self._known[node]
            return short

        return visit(expr)


def _spellings(name: str) -> Iterator[str]:
    yield name
    number = 2
    while True:
        yield f"{name}_{number}"
        number += 1
