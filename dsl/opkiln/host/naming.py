"""Gives variables to a planner's labelled values, and to those that it would otherwise spell out twice."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.host import statements as host
from opkiln.host.descriptions import Invoke, Label, Listing
from opkiln.host.intrinsics import Intrinsic, ItemSize, Window
from opkiln.ir import build
from opkiln.ir.expressions import Apply, Attribute, Convert, Expr, Named, Reduce, Symbol, Widen, walk
from opkiln.ir.program import Declare, Require
from opkiln.ir.types import TRUTH

# A value gets a variable if that saves this many nodes.
_WORTH_A_NAME = 12
_NOUNS = {
    "add": "sum", "sub": "difference", "mul": "product", "floordiv": "quotient", "div": "ratio", "mod": "remainder",
    "select": "choice", "concat": "joined", "pack": "packed",
}  # fmt: skip


def own_symbol(name: str, like: Expr) -> Symbol:
    """No name in a spec ends in a space, so printers keep the two apart."""
    return Symbol(like.type, f"{name} ", like.vector)


def with_names(planner: Iterable[host.Statement]) -> tuple[host.Statement, ...]:
    """Each variable is set before the first statement that needs it, and serves until that statement's scope ends."""
    planner = tuple(planner)
    checks = planner[: planner.index(host.StopIfInferring())]
    scope = _Scope({}, set(), {}, _uses(checks), {})
    first, scope.uses = scope.named(checks), None
    return first + scope.named(planner[len(checks) :])


@dataclass
class _Scope:
    known: dict[Expr, Expr]
    taken: set[str]
    # What each name has stood for anywhere. A type checker wants that to stay the same.
    kinds: dict[str, object]
    # How often the whole stage uses each node, if this scope is part of one.
    uses: _Uses | None
    values: dict[str, Expr]

    def named(self, body: Iterable[host.Statement]) -> tuple[host.Statement, ...]:
        done: list[host.Statement] = []
        for statement in body:
            is_stage = isinstance(statement, host.Stage)
            uses = self.uses or _uses(host.inside(statement) if is_stage else [statement])
            shortener = _Shortener(self, uses, done)
            changes: dict[str, object] = {
                name: shortener.whole(getattr(statement, name)) for name in host.EXPRESSIONS.get(type(statement), ())
            }
            if isinstance(statement, Declare):
                changes["quantization"] = tuple(map(shortener.whole, statement.quantization))
            if isinstance(statement, Require):
                changes["message"] = tuple(
                    n
                    if isinstance(n, str)
                    else shortener.whole(n)
                    if isinstance(n, Label)
                    else build.substitute(n, self.known)
                    for n in statement.message
                )
            if isinstance(statement, host.Assign):
                self.taken.add(statement.symbol.name)
                if not statement.symbol.name.endswith(" ") and statement.value.children:
                    value = statement.value
                    self.known |= dict.fromkeys((value, *value.children * isinstance(value, Named)), statement.symbol)
            for part in host.BODIES.get(type(statement), ()):
                if inner := getattr(statement, part):
                    within = uses if is_stage else self.uses
                    scope = _Scope(dict(self.known), set(self.taken), self.kinds, within, dict(self.values))
                    changes[part] = scope.named(inner)
            done.append(replace(statement, **changes))  # type: ignore[arg-type]
        return tuple(done)

    def variable(self, name: str, value: Expr) -> Symbol:
        kind = value.function if isinstance(value, Invoke) else (value.type, value.vector)
        # A second one of that name goes by what only it is made of.
        others = {_subject(node) for node in walk(self.values.get(name, value))}
        own = [
            f"{each}_{name}" for each in map(_subject, walk(value)) if each and each not in others and each not in name
        ]
        for each in itertools.chain([name], own[:2], (f"{name}_{number}" for number in itertools.count(2))):
            symbol = own_symbol(each, value)
            if symbol.name not in self.taken and self.kinds.setdefault(symbol.name, kind) == kind:
                break
        self.taken.add(symbol.name)
        self.values[each] = value
        return symbol


class _Uses(NamedTuple):
    counts: Counter[Expr]
    # Names for the parts of affines.
    hints: dict[Expr, str]


def _uses(statements: Sequence[host.Statement]) -> _Uses:
    roots = [getattr(each, name) for each in statements for name in host.EXPRESSIONS.get(type(each), ())]
    roots += [value for each in statements for value in getattr(each, "quantization", ())]
    nodes, hints = list(walk(*roots)), dict[Expr, str]()
    for node in nodes:
        if isinstance(node, Label) and isinstance(node.value, Intrinsic) and node.value.name == "affine":
            stem = node.name.removeprefix("product_").replace("_at", "")
            hints = dict(zip(node.value.operands, (f"{stem}_base", f"{stem}_steps"), strict=False)) | hints
    return _Uses(Counter([*roots, *(child for node in nodes for child in node.children)]), hints)


class _Shortener:
    def __init__(self, scope: _Scope, uses: _Uses, statements: list[host.Statement]) -> None:
        self._scope, (self._uses, self._hints), self._statements = scope, uses, statements
        self._done: dict[Expr, Expr] = {}
        self._sizes: dict[Expr, int] = {}

    def whole(self, node: Expr) -> Expr:
        if not node.children:
            return node
        if node not in self._done:
            self._done[node] = self._scope.known.get(node) or self._shortened(node)
        return self._done[node]

    def _shortened(self, node: Expr) -> Expr:
        short = self.whole(node.value) if isinstance(node, Named | Label) else build.rebuild(node, self.whole)
        self._sizes[short] = size = 1 + sum(self._sizes.get(child, 1) for child in short.children)
        if node.free or not short.children or isinstance(node, Listing | Invoke):
            return short
        is_repeated = self._uses[node] > 1
        if isinstance(node, Named | Label):
            name = node.name if is_repeated or getattr(node, "always", True) else None
        else:
            is_worth_it = size * (self._uses[node] - 1) >= _WORTH_A_NAME and size > _WORTH_A_NAME // 2
            name = (self._hints.get(node) or _likely_name(short)) if is_worth_it else None
        if name is None:
            return short
        self._scope.known[node] = symbol = self._scope.variable(name, short)
        if isinstance(node, Named):
            self._scope.known[node.value] = symbol
        self._statements.append(host.Assign(symbol, short))
        return symbol


def _likely_name(value: Expr) -> str:
    """What a value is mostly about, and what was last done to that."""
    nodes = sorted(walk(value), key=lambda node: not (isinstance(node, Symbol) and node.name.endswith("_steps ")))
    subject = next(filter(None, map(_subject, nodes)), "constant")
    while isinstance(value, Convert | Widen):
        value = value.value
    if value.type == TRUTH:
        return f"{subject}_holds"
    if isinstance(value, Intrinsic):
        return f"{subject}_{'span' if value.name.startswith(('span', 'reach')) else value.name}"
    noun = value.operation if isinstance(value, Apply) else value.kind if isinstance(value, Reduce) else "value"
    return f"{subject}_{_NOUNS.get(noun, noun)}"


def _subject(node: Expr) -> str | None:
    if isinstance(node, Symbol):
        # That of a value which itself has only a likely name.
        return node.name.partition("_")[0].strip() if node.name.endswith(" ") else node.name
    if isinstance(node, Attribute):
        return node.tensor if node.name in ("shape", "present") else f"{node.tensor}_{node.name}"
    return node.tensor if isinstance(node, Window) else "item" if isinstance(node, ItemSize) else None
