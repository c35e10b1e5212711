"""Turns a lowered block into the statements that compute it at one point of its outer axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Accumulator, Apply, Const, Expr, Fold, Index, Reduce, TypeTest, Widen, walk
from opkiln.ir.types import I32, INT, TRUTH
from opkiln.kernel.accumulators import Running, partials
from opkiln.kernel.geometry import Geometry
from opkiln.kernel.lanes import Lanes
from opkiln.kernel.memory import Memory, is_strided, leading_access
from opkiln.kernel.names import Names, Reserved
from opkiln.kernel.placement import Pass, Placed, Placement, Scope
from opkiln.kernel.statements import (
    Assign,
    Branch,
    Comment,
    Define,
    Do,
    Helper,
    Loop,
    Member,
    Return,
    Statement,
    TypeOperand,
    Variable,
    ending_in,
    splat,
    varies,
    word,
)
from opkiln.lowering.faults import NO_FAULT
from opkiln.lowering.nodes import (
    Access,
    Field,
    Given,
    InBox,
    Interior,
    Lookup,
    Lowered,
    Option,
    Position,
    Quotient,
    Rarely,
    Watch,
)
from opkiln.lowering.static import Statics, conjuncts, is_slow

# An expression of more nodes than this gets a line of its own.
_LINE = 14
# A choice whose sides have no more reads than this makes them all, without a branch.
_EARLY_READS = 2
_NAMES = {
    **dict.fromkeys(("lt", "le", "eq", "ne", "and", "or", "not"), "test"),
    "add": "sum",
    "sub": "difference",
    "mul": "product",
    "div": "ratio",
    "select": "chosen",
}


@dataclass(frozen=True)
class Body:
    statements: tuple[Statement, ...]
    passes: int
    # How many values it can hold from one pass to a later one.
    held: int
    # How many of those are costly, so that a CPU holds them even where it would read the others again.
    held_costly: int = 0
    # How many statements, at the start, give the same for all the vectors that it is run for at once.
    steady: int = 0


def build_body(
    lowered: Lowered, geometry: Geometry, lanes: Lanes, reserved: Reserved, returns: bool, moving: Lanes | None = None
) -> Body:
    """If `returns`, the body gives its one value to the caller instead of writing it.

    A body may be run for several vectors at once. `moving` says what differs between them, and the rest goes first.
    """
    return _Builder(lowered, geometry, lanes, reserved).run(returns, moving)


class _Builder:
    def __init__(self, lowered: Lowered, geometry: Geometry, lanes: Lanes, reserved: Reserved) -> None:
        self._lowered, self._geometry, self._lanes = lowered, geometry, lanes
        self._placement = Placement(lowered)
        self._names = Names(reserved.variables)
        for name in geometry.buffers.values():
            self._names.claim(name)
        self._statics = Statics()
        self._values: dict[Placed, Expr] = {}
        self._bound: dict[tuple[Expr, Scope], Variable] = {}
        self._held: dict[Expr, Variable] = {}
        self._counters: dict[Index, Variable] = {}
        self._partials = 0

    def run(self, returns: bool, moving: Lanes | None) -> Body:
        placement = self._placement
        statements: list[Statement] = []
        if leader := leading_access(self._lowered, self._lanes):
            statements.append(Do("ALIGN_TO", (Member(INT, self._geometry.forms[leader.form]),)))
        for level in range(max(placement.level.values()) + 1):
            for number, each in enumerate(placement.passes):
                if each.level == level:
                    statements += self._pass(each, number)
            for placed in placement.root.placed:
                if placement.level[placed.node] == level and placed not in self._values:
                    statements += self._compute(placed)
        if moving:
            statements += self._steady_work(moving)
        steady = len(statements) if moving else 0
        statements += self._ending(returns)
        arrays = [Do("HOLD", (TypeOperand(array.type, array.varying), array)) for array in self._held.values()]
        costly = sum(map(_calls_function, self._held))
        return Body((*arrays, *statements), len(placement.passes), len(self._held), costly, steady)

    def _steady_work(self, moving: Lanes) -> list[Statement]:
        scope = self._placement.ending
        shared = [placed for placed in scope.placed if not moving.vary(placed.node)]
        scope.placed = [placed for placed in scope.placed if moving.vary(placed.node)]
        return [statement for placed in shared for statement in self._compute(placed)]

    def _fetches(self, scope: Scope, counter: Variable) -> list[Statement]:
        """The busiest of a row's loops fetches the next row, so that the first pass over it need not wait."""
        placement, lowered = self._placement, self._lowered
        costly = [each.scope for each in placement.passes if any(_calls_function(node) for node in each.reductions)]
        if self._lanes.along != "shared" or not lowered.sweep or scope is not (*costly, placement.ending)[0]:
            return []
        places = [write.place for write in lowered.writes]
        reads = [node for node in walk(*lowered.roots) if isinstance(node, Access) and node not in places]
        rows = dict.fromkeys((read.tensor, read.form) for read in reads if read.terms == scope.binds)
        buffers, forms = self._geometry.buffers, self._geometry.forms
        return [Do("FETCH_NEXT_ROW", (word(buffers[each]), Member(INT, forms[form]), counter)) for each, form in rows]

    def _pass(self, each: Pass, number: int) -> list[Statement]:
        root, in_row = self._placement.root, self._lanes.along == "shared"
        running = [
            Running(node, self._variable(node), self._names.fresh, shared=True, across_lanes=in_row)
            for node in each.reductions
        ]
        counter = self._enter(each.index, each.scope)
        body = self._fetches(each.scope, counter) + self._statements(each.scope)
        for node, state in zip(each.reductions, running, strict=True):
            term, condition, position = (
                self._value(part, each.scope) for part in (node.term, node.condition, each.index)
            )
            body += state.take(term, condition, position)
            self._values[self._placement.find(node, root)] = state.result
        runs = build.apply("and", each.need, _runs(number))
        loop = Loop(counter, self._value(each.index.extent, root), tuple(body), shared=True)
        statements: list[Statement] = [
            Comment(f"Pass {number + 1}: {', '.join(state.result.name for state in running)}.")
        ]
        statements += [line for state in running for line in state.start()]
        statements += [Branch(runs, (loop,)), *(line for state in running for line in state.finish())]
        sharing: list[Statement] = []
        for node, state in zip(each.reductions, running, strict=True):
            sharing.append(state.share(number, self._partials))
            self._partials += partials(node)
        return statements + (sharing if each.need is TRUE else [Branch(each.need, tuple(sharing))])

    def _ending(self, returns: bool) -> list[Statement]:
        lowered, scope = self._lowered, self._placement.ending
        counter = self._enter(lowered.sweep, scope) if lowered.sweep else None
        body = self._statements(scope)
        if lowered.fault is not NO_FAULT:
            fault = self._value(lowered.fault, scope)
            body.append(Do("REPORT_LANES" if varies(fault) else "REPORT", (fault,)))
        if returns:
            return [*body, Return(splat(self._value(lowered.writes[0].value, scope), self._lanes.along != "none"))]
        writes = [self._memory(scope).write(write) for write in lowered.writes]
        if counter is None or lowered.sweep is None:
            leads = build.apply("and", _runs(len(self._placement.passes)), word("LEADS"))
            return [Branch(leads, (*body, *writes))] if lowered.shared else [*body, *writes]
        extent = self._value(lowered.sweep.extent, self._placement.root)
        if not lowered.shared:
            return [Loop(counter, extent, (*body, *writes))]
        body = [*self._fetches(scope, counter), *body, Branch(word("due"), tuple(writes))]
        loop = Loop(counter, extent, tuple(body), shared=True)
        return [Comment("The results."), Branch(_runs(len(self._placement.passes)), (loop,))]

    def _statements(self, scope: Scope) -> list[Statement]:
        return [statement for placed in scope.placed for statement in self._compute(placed)]

    def _compute(self, placed: Placed) -> list[Statement]:
        """Gives a placed node its expression, after the statements that it needs."""
        node = placed.node
        if _is_leaf(node):
            return []
        if placed.recalled:
            return self._recall(placed)
        statements, value = self._evaluate(placed, placed.scope)
        moved = any(any(each.binds for each in _between(use, placed.scope)) for use in placed.uses)
        wants_name = len(placed.uses) > 1 or moved or placed.kept or node in self._lowered.names
        if not isinstance(value, Variable) and (
            isinstance(node, Access)
            or sum(1 for _ in walk(value)) > _LINE
            or (wants_name and not _is_brief(node, self._statics))
        ):
            variable = self._variable(node)
            statements.append(Define(variable, splat(value, variable.varying)))
            value = variable
        if placed.kept:
            self._held[node] = Variable(
                node.type, self._names.fresh(f"{getattr(value, 'name', 'value')}_held"), varies(value)
            )
            statements.append(Branch(_holds(node), (Do("KEEP", (self._held[node], value)),)))
        self._values[placed] = value
        return statements

    def _recall(self, placed: Placed) -> list[Statement]:
        fallback, variable = placed.inner[0], self._variable(placed.node)
        before = self._statements(fallback)
        statements, value = self._evaluate(placed, fallback)
        self._values[placed] = variable
        recalled = Helper(variable.type, "RECALL", (self._held[placed.node],), variable.varying)
        anew = (*before, *statements, Assign(variable, splat(value, variable.varying)))
        return [Define(variable, None, False), Branch(_holds(placed.node), (Assign(variable, recalled),), anew)]

    def _evaluate(self, placed: Placed, scope: Scope) -> tuple[list[Statement], Expr]:
        node = placed.node
        match node:
            case Reduce():
                return self._reduce(node, scope, placed.inner[-1])
            case Fold() | Watch():
                return self._fold(node, scope, placed.inner[-1])
            case Apply(operation="select"):
                return self._select(node, scope, *placed.inner[-2:])
            case Rarely(test=test):
                return [], build.apply("and", self._is_known(test), self._value(test, scope))
            case Access():
                return [], self._memory(scope).read(node)
            case Position(form=form) if self._lanes.along == "listed":
                return [], Helper(INT, "LISTED", (word(self._geometry.forms[form]),), True)
            case Position(form=form):
                varying = self._lanes.vary(node)
                return [], Helper(
                    INT, "AT_LANES" if varying else "AT", (Member(INT, self._geometry.forms[form]),), varying
                )
            case InBox(limits=limits):
                varying, box = self._lanes.vary(node), Member(INT, self._geometry.boxes[limits])
                return [], Helper(TRUTH, "LANES_IN" if varying else "IN_BOX", (box,), varying)
            case Quotient(dividend=dividend, divisor=divisor):
                value, by = self._value(dividend, scope), Member(INT, self._geometry.divisors[divisor.value])
                return [], Helper(INT, "QUOTIENT", (TypeOperand(INT, varies(value)), value, by), varies(value))
            case Lookup(table=table, length=length, position=position):
                value, name = self._value(position, scope), self._geometry.tables[table.value, length]
                return [], Helper(INT, f"pick_{name}{'_v' * varies(value)}", (word("g"), value), varies(value))
        return [], node.rebuilt(lambda child: self._value(child, scope))

    def _is_known(self, node: Expr) -> Expr:
        """Whether a node has its value. In a split kernel's early launches, the passes that it needs have not run."""
        passes = self._placement.passes
        needed = sum(each.level <= self._placement.level[node] for each in passes)
        return build.any_of(map(_runs, range(needed, len(passes) + 1))) if needed else TRUE

    def _select(self, node: Apply, scope: Scope, taken: Scope, untaken: Scope) -> tuple[list[Statement], Expr]:
        condition = self._value(node.operands[0], scope)
        first, second = self._statements(taken), self._statements(untaken)
        a, b = self._value(node.operands[1], taken), self._value(node.operands[2], untaken)
        if isinstance(node.operands[0], Rarely) and first:
            result, in_lanes = self._variable(node), varies(condition)
            a, b = splat(a, result.varying), splat(b, result.varying)
            mend = Assign(result, Apply(node.type, "select", (condition, a, result)) if in_lanes else a)
            test = Helper(TRUTH, "RARELY", (Helper(TRUTH, "ANY", (condition,)) if in_lanes else condition,))
            return [*second, Define(result, b, False), Branch(test, (*_rolled(first), mend))], result
        if not (first or second) or self._takes_both(node, condition, taken, untaken):
            return [*first, *second], Apply(node.type, "select", (condition, a, b))
        result = self._variable(node)
        a, b = splat(a, result.varying), splat(b, result.varying)
        if not varies(condition):
            branch = Branch(condition, ending_in(result, first, a), ending_in(result, second, b))
            return [Define(result, None, False), branch], result
        mask = Variable(TRUTH, self._names.fresh("test"), True)
        return [
            Define(mask, condition),
            Define(result, Helper(node.type, "FILLER", (splat(Const(node.type, 0)),), True), False),
            Branch(Helper(TRUTH, "ANY", (mask,)), (*first, Assign(result, a))),
            Branch(
                Helper(TRUTH, "ANY", (Apply(TRUTH, "not", (mask,)),)),
                (*second, Assign(result, Apply(node.type, "select", (mask, result, b)))),
            ),
        ], result

    def _is_costly(self, node: Expr) -> bool:
        gathers = isinstance(node, Access) and self._lanes.vary(node) and not is_strided(node, self._lanes)
        return gathers or isinstance(node, Reduce | Fold | Watch)

    def _takes_both(self, select: Apply, condition: Expr, taken: Scope, untaken: Scope) -> bool:
        """Whether a choice had better compute both its sides than branch."""
        if varies(condition):
            # Lanes that disagree need both sides, so only a costly side is worth a test.
            return not any(map(self._is_costly, _inside(taken) + _inside(untaken)))
        if self._lanes.along == "none" or any(part in self._statics for part in conjuncts(select.operands[0])):
            return False
        # A branch that saves a few reads at most keeps them from being in flight with the others.
        sides = _inside(taken) + _inside(untaken)
        reads = sum(isinstance(node, Access) for node in sides)
        return 0 < reads <= _EARLY_READS and not any(self._is_costly(node) or is_slow(node) for node in sides)

    def _reduce(self, node: Reduce, scope: Scope, inner: Scope) -> tuple[list[Statement], Expr]:
        (index,) = node.indices
        state = Running(node, self._variable(node), self._names.fresh, shared=False)
        counter = self._enter(index, inner)
        body = self._statements(inner)
        body += state.take(self._value(node.term, inner), self._value(node.condition, inner), counter)
        # Each level multiplies the copies, and a third would make a build take half a minute.
        unrolled = index.extent in self._statics and _unrolled_levels(body) < 2
        loop = Loop(counter, self._value(index.extent, scope), tuple(body), unrolled=unrolled)
        return [*state.start(), loop, *state.finish()], state.result

    def _fold(self, node: Fold | Watch, scope: Scope, inner: Scope) -> tuple[list[Statement], Expr]:
        state = Variable(
            node.accumulator.type, self._names.fresh(node.accumulator.name), self._lanes.vary(node.accumulator)
        )
        self._bound[node.accumulator, inner] = state
        counter = self._enter(node.index, inner)
        body = self._statements(inner)
        start: list[Statement] = [Define(state, splat(self._value(node.start, scope), state.varying), False)]
        result = state
        if isinstance(node, Watch):
            result = self._variable(node)
            start.append(Define(result, splat(NO_FAULT, result.varying), False))
            body.append(Assign(result, Apply(I32, "max", (result, self._value(node.watched, inner)))))
        body.append(Assign(state, splat(self._value(node.step, inner), state.varying)))
        return [*start, Loop(counter, self._value(node.index.extent, scope), tuple(body))], result

    def _value(self, node: Expr, scope: Scope) -> Expr:
        match node:
            case Index():
                counter = self._bound[node, scope.home(node)]
                return Helper(INT, "LANES_FROM", (counter,), True) if node in self._lanes.sources else counter
            case Accumulator():
                return self._bound[node, scope.home(node)]
            case Field() if node in self._geometry.integers:
                member = Member(INT, self._geometry.integers[node])
                return member if node.type == INT else Apply(TRUTH, "ne", (member, Const(INT, 0)))
            case Field():
                return Helper(node.type, "SCALAR", (TypeOperand(node.type), Member(INT, self._geometry.scalars[node])))
            case Given(name=name):
                return word(name, node.type, self._lanes.vary(node))
            case Interior():
                return word("interior")
        return node if _is_leaf(node) else self._values[self._placement.find(node, scope)]

    def _memory(self, scope: Scope) -> Memory:
        return Memory(
            self._geometry,
            self._lanes,
            lambda node: self._value(node, scope),
            lambda index: self._bound[index, scope.home(index)],
        )

    def _enter(self, index: Index, body: Scope) -> Variable:
        if index not in self._counters:
            self._counters[index] = Variable(INT, self._names.fresh(index.name))
        self._bound[index, body] = self._counters[index]
        return self._counters[index]

    def _variable(self, node: Expr) -> Variable:
        name = self._lowered.names.get(node)
        if isinstance(node, Access):
            name = name or f"{node.tensor.name}_read"
        elif isinstance(node, Widen) and isinstance(node.value, Access):
            name = name or f"{node.value.tensor.name}_value"
        elif isinstance(node, Reduce):
            name = name or f"{node.kind}_of"
        elif isinstance(node, Apply):
            name = name or _NAMES.get(node.operation, f"{node.operation}_of" if node.operation.isalpha() else None)
        return Variable(node.type, self._names.fresh(name or "value"), self._lanes.vary(node))


def _runs(phase: int) -> Expr:
    """A split kernel's launch runs one loop. It still meets every barrier: drivers mishandle those in branches."""
    return Helper(TRUTH, "RUNS", (Const(INT, phase),))


def _is_leaf(node: Expr) -> bool:
    return isinstance(node, Const | Option | TypeTest | Field | Index | Accumulator | Given | Interior)


def _rolled(body: Sequence[Statement]) -> tuple[Statement, ...]:
    def rolled(statement: Statement) -> Statement:
        if isinstance(statement, Loop):
            return replace(statement, body=_rolled(statement.body), unrolled=False, rolled=True)
        if isinstance(statement, Branch):
            return Branch(statement.condition, _rolled(statement.then), _rolled(statement.otherwise))
        return statement

    return tuple(map(rolled, body))


def _unrolled_levels(body: Sequence[Statement]) -> int:
    levels = [0]
    for each in body:
        if isinstance(each, Loop):
            levels.append(each.unrolled + _unrolled_levels(each.body))
        elif isinstance(each, Branch):
            levels.append(_unrolled_levels((*each.then, *each.otherwise)))
    return max(levels)


def _is_brief(node: Expr, statics: Statics) -> bool:
    """A short static expression is clearer written out, and a preprocessor can see through it."""
    return node in statics and sum(1 for _ in walk(node)) <= _LINE // 2


def _inside(scope: Scope) -> list[Expr]:
    """The nodes that are computed in a scope, and in those within it."""
    return [node for placed in scope.placed for nodes in ([placed.node], *map(_inside, placed.inner)) for node in nodes]


def _between(inner: Scope, outer: Scope) -> list[Scope]:
    scopes = list(inner.outward())
    return scopes[: scopes.index(outer)]


def _holds(node: Expr) -> Expr:
    """The build option under which a value is held. A CPU reads a cheap one again from its cache instead."""
    return word("HELD" if _calls_function(node) else "HELD_READS")


def _calls_function(node: Expr) -> bool:
    return any(map(is_slow, walk(node)))
