"""Decides where each node of a lowered block is computed.

A node goes to the innermost branch that holds all its uses, and outside every loop that it does not
depend on. That is safe anywhere, because lowered expressions cannot fail.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from opkiln.host.tidying import is_zero
from opkiln.ir.expressions import TRUE, Apply, Expr, Fold, Index, Reduce, Widen, walk
from opkiln.schedules.lowering.nodes import Access, Addend, Lowered, Rarely, Watch
from opkiln.schedules.lowering.static import needs


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    # A scope that binds variables is a loop's body; any other is a branch, or the root.
    binds: tuple[Expr, ...] = ()
    # Whether this only runs in builds that hold no values between passes.
    fallback: bool = False
    # A rare branch computes all that follows these variables for itself, so that the usual way need hold none of it.
    apart: tuple[Expr, ...] = ()
    placed: list[Placed] = field(default_factory=list)

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def home(self, node: Expr) -> Scope:
        """The outermost scope in which the node has its meaning here."""
        scope, free = self, node.free
        while scope.parent is not None and (not scope.binds or free.isdisjoint(scope.binds)):
            if scope.apart and not free.isdisjoint(scope.apart) and node not in scope.apart:
                break
            scope = scope.parent
        return scope


@dataclass(eq=False)
class Placed:
    node: Expr
    scope: Scope
    uses: list[Scope]
    # A loop's body; a select's two branches; or where a recalled value is computed if it was not held.
    inner: tuple[Scope, ...] = ()
    # A value that several passes need is kept by the first and recalled by the others.
    kept: bool = False
    recalled: bool = False


@dataclass(eq=False)
class Pass:
    """One run through a shared loop, for the reductions that can be computed side by side."""

    level: int
    index: Index
    # The static condition under which a build needs it.
    need: Expr
    scope: Scope
    reductions: list[Reduce] = field(default_factory=list)


class Placement:
    def __init__(self, lowered: Lowered) -> None:
        self.root = Scope()
        # Where the writes are: in the sweep's body, else in a branch that one member of a team takes.
        self.ending = Scope(self.root, (lowered.sweep,) if lowered.sweep else ())
        self.passes: list[Pass] = []
        # How many passes must run, one after another, before a node's value is known.
        self.level: dict[Expr, int] = {}
        self._shared = lowered.shared
        self._placed: dict[tuple[Expr, Scope], Placed] = {}
        self._uses: defaultdict[Expr, list[Scope]] = defaultdict(list)
        order = list(walk(*lowered.roots))
        self._find_passes(order, needs(*lowered.roots) if lowered.shared else {})
        if lowered.sweep:
            self._use(self.root, lowered.sweep.extent)
        for write in lowered.writes:
            self._use(self.ending, write.value, *write.place.children)
        self._use(self.ending, lowered.fault)
        if self.passes and any(isinstance(write, Addend) for write in lowered.writes):
            # A team that takes its rows in turn waits for memory once in each, if the first pass makes all the reads.
            self._use(self.passes[0].scope, *(node for node in order if _reads_the_row(node, self.passes[0].index)))
        for node in reversed(order):
            self._place(node)

    def find(self, node: Expr, scope: Scope) -> Placed:
        return self._placed[node, scope.home(node)]

    def pass_of(self, node: Expr) -> Pass | None:
        return next((each for each in self.passes if node in each.reductions), None)

    def _find_passes(self, order: list[Expr], need: Mapping[Expr, Expr]) -> None:
        for node in order:
            self.level[node] = max((self.level[child] for child in node.children), default=0)
            if isinstance(node, Reduce) and node.indices[0] in self._shared:
                self.level[node] += 1
                key = self.level[node], node.indices[0], need[node]
                found = next((each for each in self.passes if (each.level, each.index, each.need) == key), None)
                if found is None:
                    found = Pass(*key, Scope(self.root, node.indices))
                    self.passes.append(found)
                found.reductions.append(node)
        self.passes.sort(key=lambda each: each.level)

    def _use(self, scope: Scope, *nodes: Expr) -> None:
        for node in nodes:
            self._uses[node].append(scope)

    def _place(self, node: Expr) -> None:
        if isinstance(node, Index):
            return
        by_home: defaultdict[Scope, list[Scope]] = defaultdict(list)
        for use in self._uses.pop(node, ()):
            by_home[use.home(node)].append(use)
        own_pass = self.pass_of(node) if isinstance(node, Reduce) else None
        keeper, recallers = self._holders(node, by_home)
        for home, uses in by_home.items():
            held = home is keeper or home in recallers
            placed = Placed(node, home if own_pass or held else _meeting(uses, home), uses)
            placed.kept, placed.recalled = home is keeper, home in recallers
            self._placed[node, home] = placed
            # Nodes are placed from the users down, and computed the other way round.
            placed.scope.placed.insert(0, placed)
            self._use_operands(placed, own_pass)

    def _use_operands(self, placed: Placed, own_pass: Pass | None) -> None:
        node, scope = placed.node, placed.scope
        if placed.recalled:
            scope = Scope(scope, fallback=True)
            placed.inner = (scope,)
        match node:
            case Reduce(indices=(index,), term=term, condition=condition):
                body = own_pass.scope if own_pass else Scope(scope, node.binds)
                placed.inner += (body,)
                self._use(scope, index.extent)
                self._use(body, term, condition)
            case Fold() | Watch():
                body = Scope(scope, node.binds)
                placed.inner += (body,)
                self._use(scope, node.index.extent, *(each.start for each in node.states))
                self._use(body, *(each.step for each in node.states))
                self._use(body, *((node.watched,) if isinstance(node, Watch) else ()))
            case Apply(operation="select", operands=(condition, a, b)):
                is_rare = isinstance(condition, Rarely) and scope is self.ending and bool(self.passes)
                taken, untaken = Scope(scope, apart=scope.binds * is_rare), Scope(scope)
                placed.inner += (taken, untaken)
                self._use(scope, condition)
                self._use(taken, a)
                self._use(untaken, b)
            case _:
                self._use(scope, *node.children)

    def _holders(self, node: Expr, by_home: dict[Scope, list[Scope]]) -> tuple[Scope | None, list[Scope]]:
        """The pass that keeps a value and those that recall it, if several need it."""
        if len(by_home) < 2 or not node.loads or (isinstance(node, Fold) and node.others):
            return None, []
        loops = [(each.scope, each.need) for each in self.passes] + [(self.ending, TRUE)]
        needing = [
            (scope, need)
            for scope, need in loops
            if any(not any(each.fallback for each in use.outward()) for use in by_home.get(scope, ()))
        ]
        if len(needing) < 2:
            return None, []
        (keeper, kept_if), later = needing[0], needing[1:]
        recallers = [scope for scope, need in later if kept_if in (TRUE, need)]
        return (keeper, recallers) if recallers else (None, [])


def _reads_the_row(node: Expr, along: Index) -> bool:
    match node:
        case Widen(value=Access(affine=affine, terms=terms)):
            return terms == (along,) and not is_zero(affine.steps)
    return False


def _meeting(uses: list[Scope], home: Scope) -> Scope:
    """The innermost scope around all the uses, but outside any loop between them and `home`."""
    around = [set(use.outward()) for use in set(uses) - {uses[0]}]
    place = common = next(scope for scope in uses[0].outward() if all(scope in each for each in around))
    for scope in common.outward():
        if scope is home:
            break
        if scope.binds and scope.parent is not None:
            place = scope.parent
    return place
