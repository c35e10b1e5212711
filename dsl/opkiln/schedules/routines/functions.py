"""Builds the function that computes a lowered block at one point of its outer axes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, compress

from opkiln.host.tidying import is_zero
from opkiln.ir import expressions as ir
from opkiln.ir import types as ir_types
from opkiln.ir.expressions import Accumulator, Apply, Const, Fold, Index, Reduce, TypeTest, Widen
from opkiln.schedules.lowering.blocks import lone_value
from opkiln.schedules.lowering.faults import NO_FAULT
from opkiln.schedules.lowering.folds import Final
from opkiln.schedules.lowering.nodes import (
    Access,
    Addend,
    Affine,
    Field,
    Given,
    InBox,
    Interior,
    Lookup,
    Option,
    Position,
    Quotient,
    Rarely,
    Watch,
)
from opkiln.schedules.lowering.static import Statics, conjuncts, is_slow
from opkiln.schedules.routines import values
from opkiln.schedules.routines.accumulators import Round, Running, RunningWeights, partials
from opkiln.schedules.routines.body import Body, calls_function
from opkiln.schedules.routines.hooks import Hook
from opkiln.schedules.routines.lanes import Lanes
from opkiln.schedules.routines.memory import Memory
from opkiln.schedules.routines.names import spelled
from opkiln.schedules.routines.naming import Naming
from opkiln.schedules.routines.outlining import Called, Fn, outlined
from opkiln.schedules.routines.placement import Pass, Placed, Scope
from opkiln.schedules.routines.records import Records
from opkiln.schedules.routines.statements import (
    LINE,
    choice,
    ending_in,
    named,
    returning,
    rolled,
    unrolled_levels,
    without,
)
from opkiln.schedules.routines.strides import is_strided, leading_access
from opkiln.tile import build, nodes
from opkiln.tile.conversions import shortened
from opkiln.tile.nodes import (
    Array,
    Assign,
    Block,
    Comment,
    Do,
    Each,
    Expr,
    Function,
    If,
    Let,
    Loop,
    Statement,
    Variable,
)
from opkiln.tile.reading import Module
from opkiln.tile.types import I32, INDEX, TRUTH, Buffer, Value, Width, of_spec

# A choice whose sides have no more reads than this makes them all, without a branch.
_EARLY_READS = 2

# An op's functions so far, by the fn and by which of its operands have lanes.
Fns = dict[tuple[Fn, tuple[bool, ...]], Function]
# One side of a choice: its statements, and then its value.
_Side = tuple[Sequence[Statement], Expr]


class RoutineBuilder:
    """A routine takes the geometry and the buffers, and then whichever of its attributes here its frame passes."""

    def __init__(self, library: Module, records: Records, body: Body, fns: Fns, stages_rows: bool = False) -> None:
        body = _with_fns(body, records)
        self._library, self._records, self._body, self._fns, self._stages_rows = (
            library,
            records,
            body,
            fns,
            stages_rows,
        )
        self._lowered, self._lanes, self._placement = body.lowered, body.lanes, body.placement
        self._naming, self._statics = Naming(body.lowered), Statics()
        self._values: dict[Placed, Expr] = {}
        self._bound: dict[tuple[ir.Expr, Scope], Expr] = {}
        self._rounds: dict[Scope, Round] = {}
        self._states: dict[tuple[ir.Expr, Scope], dict[ir.State, Variable]] = {}
        self._held: dict[ir.Expr, Variable] = {}
        # The build options that a branch has found to hold.
        self._tested: dict[Scope, list[ir.Expr]] = {}
        # The rare test that leads to a scope, and that nothing within it need make again.
        self._rare: dict[Scope, Rarely] = {}
        # The number of each shared reduction's first partial result.
        shared = [node for each in self._placement.passes for node in each.reductions]
        self._partials = dict(zip(shared, accumulate(map(partials, shared), initial=0), strict=False))
        self._weights: RunningWeights | None = None
        self._skew: Expr = build.index(0)
        self.p = Variable("p", library.record("Point"))
        self.live = Variable("live", I32)
        self.interior = Variable("interior", TRUTH)
        self.team = Variable("team", library.record("Team"))
        self.coarsening, self.vectors = Variable("coarsening", INDEX), Variable("vectors", INDEX)
        self._sums = {each: self._sums_of(each) for each in self._lowered.writes if isinstance(each, Addend)}
        self.given: dict[str, Expr] = {}
        self.listed: dict[Affine, Expr] = {}
        self._point: Expr = self.p
        # The size of each state of two parts that a team shares.
        self.pair_bytes: list[Expr] = []

    def function(self, name: str, parameters: Sequence[Variable], comment: str) -> Function:
        placement, result = self._placement, None
        statements = self._alignment()
        for level in range(max(placement.level.values()) + 1):
            for number, each in enumerate(placement.passes):
                if each.level == level:
                    statements += self._pass(each, number)
            for placed in placement.root.placed:
                if placement.level[placed.node] == level and placed not in self._values:
                    statements += self._compute(placed)
        if self._body.returns:
            result = Value(
                of_spec(self._lowered.writes[0].value.type), "one" if self._lanes.along == "none" else "many"
            )
        statements += self._coarsened(self.vectors in parameters) if self._body.steady else self._ending(result)
        parameters = (self._records.g, self._records.data, *parameters)
        body = shortened((*map(Let, self._held.values()), *statements), self._library.function("convert"))
        return Function(name, "part", parameters, result, body, comments=(comment,))

    def hook(self, hook: Hook) -> Function:
        parameters: list[Variable] = []
        for each in hook.parameters:
            if isinstance(each, Index):
                variable = self._bound[each, self._placement.root] = Variable(each.name, INDEX, named=True)
            elif isinstance(each, Given):
                width: Width = "many" if self._lanes.vary(each) else "one"
                variable = self.given[each.name] = Variable(each.name, Value(of_spec(each.type), width))
            elif each == "sums":
                parameters += self._sums.values()
                continue
            else:
                variable = {"p": self.p, "live": self.live, "interior": self.interior, "team": self.team}[each]
            parameters.append(variable)
        return self.function(hook.name, parameters, hook.purpose)

    @staticmethod
    def _sums_of(addend: Addend) -> Variable:
        row = Buffer(Value(of_spec(addend.value.type), "many"), "private", True)
        return Variable(f"{addend.place.tensor.name}_sums", row)

    def _alignment(self) -> list[Statement]:
        leader = leading_access(self._lowered, self._lanes) if self._lowered.shared else None
        if leader is None:
            return []
        self._skew = skew = Variable("skew", INDEX)
        return [Let(skew, self._library.call("skew_of", self._records.affine(leader.affine), self.p))]

    def _coarsened(self, runs: bool) -> list[Statement]:
        """The work that all vectors share, and then a loop over them."""
        moving, placed = self._body.moving, self._placement.ending.placed
        assert moving is not None
        statements = [line for each in placed if not moving.vary(each.node) for line in self._compute(each)]
        plane, vector, zero, one = Variable("plane", INDEX), Variable("vector", INDEX), build.index(0), build.index(1)
        along = build.binary("mul", vector, self._library.value("VEC")) if runs else zero
        self._point = here = Variable("here", self.p.type)
        body: Block = (Let(here, self._library.call("moved", self.p, along, zero, plane)), *self._ending(None))
        body = (Loop(vector, zero, self.vectors, one, body),) if runs else body
        return [*statements, Loop(plane, zero, self.coarsening, one, body, "UNROLL_ON_GPU")]

    def _shared_loop(self, index: Index, scope: Scope) -> Each:
        """Its body is yet to come."""
        library, length = self._library, self._value(index.extent, self._placement.root)
        in_row = self._lanes.along == "shared"
        call = (
            library.call("each_vector", self.team, length, self._skew)
            if in_row
            else library.call("each_step", self.team, length)
        )
        counter, *rest = (Variable(each.name, each.type) for each in call.function.yields)
        counter.name, counter.named = index.name, True
        self._bound[index, scope] = counter
        self._rounds[scope] = Round(counter, *[self.live] * (not in_row), *rest)
        return Each(call, (counter, *rest), ())

    def _fetches(self, scope: Scope) -> list[Statement]:
        if self._lanes.along != "shared" or not self._lowered.sweep:
            return []
        return self._gpu_fetches(scope) + self._cpu_fetches(scope)

    def _gpu_fetches(self, scope: Scope) -> list[Statement]:
        """A team that takes rows in turn fetches the next in its first loop. A masked read may lie outside."""
        passes = self._placement.passes
        if not self._sums or scope is not (passes[0].scope if passes else self._placement.ending):
            return []
        reads = self._row_reads(scope)
        masked = _rows_of(read for read in reads if read.mask is not ir.TRUE)
        return [
            self._fetch("fetch_turn_ahead", scope, tensor, affine, self._records.reach(tensor))
            for tensor, affine in _rows_of(reads)
            if (tensor, affine) not in masked and not is_zero(affine.steps)
        ]

    def _cpu_fetches(self, scope: Scope) -> list[Statement]:
        """The busiest of a row's loops fetches the next row, so that the first pass over it need not wait.

        A busy pass also has the time to fetch the lines that the results go to.
        """
        placement, lowered = self._placement, self._lowered
        costly = [each.scope for each in placement.passes if any(map(calls_function, each.reductions))]
        if scope is not (*costly, placement.ending)[0]:
            return []
        fetches = [self._fetch("fetch_next_row", scope, *row) for row in _rows_of(self._row_reads(scope))]
        if self._body.is_busy:
            results = (write.place for write in lowered.writes if write not in self._sums)
            own = _rows_of(each for each in results if each.terms == (lowered.sweep,))
            fetches += [self._fetch("fetch_own_row", scope, *row) for row in own]
        return fetches

    def _row_reads(self, scope: Scope) -> list[Access]:
        places = [write.place for write in self._lowered.writes]
        reads = (node for node in ir.walk(*self._lowered.roots) if isinstance(node, Access) and node not in places)
        return [read for read in reads if read.terms == scope.binds]

    def _fetch(self, name: str, scope: Scope, tensor: ir.Tensor, affine: Affine, *rest: Expr) -> Statement:
        where = self._records.buffer(tensor), self._records.affine(affine), self.p, self._rounds[scope].counter
        return Do(self._library.call(name, *where, *rest))

    def _runs(self, phase: int) -> Expr:
        return self._library.call("runs", self.team, build.integer(phase))

    def _pass(self, each: Pass, number: int) -> list[Statement]:
        library, root, in_row = self._library, self._placement.root, self._lanes.along == "shared"
        running = [
            Running(library, node, self._naming(node), self._lanes.vary(node), "row" if in_row else "columns")
            for node in each.reductions
        ]
        loop = self._shared_loop(each.index, each.scope)
        body = self._fetches(each.scope) + self._statements(each.scope)
        for node, state in zip(each.reductions, running, strict=True):
            term, condition, position = (
                self._value(part, each.scope) for part in (node.term, node.condition, each.index)
            )
            body += state.take(term, condition, position, self._rounds[each.scope])
            self._values[self._placement.find(node, root)] = state.result
        need, names = self._static(each.need), ", ".join(state.result.name for state in running)
        statements: list[Statement] = [Comment(f"Pass {number + 1}: {names}.")]
        statements += [line for state in running for line in state.start()]
        online = self._body.online
        if online and number == 0:
            self._weights = RunningWeights(
                library, self._naming(online.total), online.total.type, self._value(online.rate, root)
            )
            statements += self._weights.start()
            body += self._weights.take(self._value(online.top.term, each.scope), self._rounds[each.scope])
        spared = self._weights if online and number == online.number else None
        need = build.unary("not", spared.used) if spared else need
        statements += build.branch(build.all_of(need, self._runs(number)), [replace(loop, body=tuple(body))])
        most = library.call("most_count", loop.call.operands[1], library.value("VEC") if in_row else build.integer(1))
        for node, state in zip(each.reductions, running, strict=True):
            statements += [*state.finish(most), *state.share(self.team, self.live, number, self._partials[node], need)]
            self.pair_bytes += state.pair_bytes
        if online and spared:
            numbers = self._partials[online.top], self._partials[online.total]
            statements += spared.share(self.team, numbers, self._value(online.top, root), running[0].result)
        return statements

    def _static(self, node: ir.Expr) -> Expr:
        if _is_leaf(node):
            return values.leaf(node)
        return values.computed(self._library, node, *map(self._static, node.children))

    def _ending(self, result: Value | None) -> list[Statement]:
        lowered, scope, sweep = self._lowered, self._placement.ending, self._lowered.sweep
        loop = (
            None
            if not sweep
            else self._shared_loop(sweep, scope)
            if lowered.shared
            else self._loop(sweep, scope, scope)
        )
        body = self._statements(scope)
        if lowered.fault is not NO_FAULT:
            body.append(self._report(self._value(lowered.fault, scope), scope))
        if result:
            return returning(body, build.coerce(self._value(lowered.writes[0].value, scope), result))
        team = self.team if self._stages_rows else None
        stores = [write for write in lowered.writes if write not in self._sums]
        writes = self._memory(scope).writes(stores, lowered.interleaved, team)
        for addend, sums in self._sums.items():
            total = build.item(sums, self._rounds[scope].slot)
            writes += (Assign(total, values.operation(self._library, "add", total, self._value(addend.value, scope))),)
        if not lowered.shared:
            return [replace(loop, body=(*body, *writes))] if loop else [*body, *writes]
        last = self._runs(len(self._placement.passes))
        if loop is None:
            return [*build.branch(build.all_of(last, self._library.call("leads", self.team)), [*body, *writes])]
        body = [*self._fetches(scope), *body, *build.branch(self._rounds[scope].due, writes)]
        return [Comment("The results."), *build.branch(last, [replace(loop, body=tuple(body))])]

    def _report(self, fault: Expr, scope: Scope) -> Statement:
        where = (build.member(self._records.data, name) for name in ("status", "token"))
        if build.varies(fault):
            return Do(self._library.call("report_lanes", *where, fault, self._live(scope)))
        return Do(self._library.call("report", *where, fault))

    def _statements(self, scope: Scope) -> list[Statement]:
        return [line for placed in scope.placed if placed not in self._values for line in self._compute(placed)]

    def _compute(self, placed: Placed) -> list[Statement]:
        """Gives a placed node its expression, after the statements that it needs."""
        node = placed.node
        if _is_leaf(node):
            return []
        if placed.recalled:
            return self._recall(placed)
        if self._is_early_negation(placed):
            return self._negate_at_each_use(placed)
        statements, value = self._evaluate(placed, placed.scope)
        moved = any(each.binds for use in placed.uses for each in _between(use, placed.scope))
        wants_name = len(placed.uses) > 1 or moved or placed.kept or node in self._lowered.names
        if not isinstance(value, Variable) and (
            (
                isinstance(node, Access)
                and not any(isinstance(each.node, Widen) and each.node.value is node for each in placed.scope.placed)
            )
            or (isinstance(node, Widen) and isinstance(node.value, Access))
            or len(nodes.walk(value)) > LINE * (1 + isinstance(node, Access))
            or (wants_name and not _is_brief(node, self._statics) and not self._is_plain(placed, value))
        ):
            variable = self._variable(node)
            statements += [Comment(note) for note in [self._lowered.names.get(("note", node))] if note]
            statements.append(Let(variable, build.coerce(value, variable.type)))
            value = variable
        if placed.kept:
            array = Array(value.type, self._library.value("HELD_LENGTH"))
            self._held[node] = Variable(f"{self._naming(node)}_held", array, mutable=True)
            statements += build.branch(self._holds(node), [Assign(self._slot(placed), value)])
        self._values[placed] = value
        return statements

    def _is_early_negation(self, placed: Placed) -> bool:
        node, placement = placed.node, self._placement
        if not (isinstance(node, ir.Apply) and node.operation == "neg" and node.type.ever("float")) or node.on_host:
            return False
        return placed.scope is placement.root and any(each.level > placement.level[node] for each in placement.passes)

    def _negate_at_each_use(self, placed: Placed) -> list[Statement]:
        """Across a barrier, Intel's CPU driver keeps one work-item's negated float for the whole group."""
        operand, statements = self._value(placed.node.children[0], placed.scope), list[Statement]()
        if not isinstance(operand, Variable):
            variable = self._variable(placed.node.children[0])
            statements, operand = [Let(variable, build.coerce(operand, variable.type))], variable
        self._values[placed] = values.operation(self._library, "neg", operand)
        return statements

    def _is_plain(self, placed: Placed, value: Expr) -> bool:
        """One comparison, or one conversion of an index, says more than a name that is made up for it."""
        node = placed.node
        is_light = node.type == ir_types.TRUTH or (isinstance(node, ir.Convert) and node.type == ir_types.INT)
        if not is_light or placed.kept or node in self._lowered.names or not isinstance(value, nodes.Apply):
            return False
        return value.operation not in ("and", "or") and len(nodes.walk(value)) <= LINE // 4

    def _holds(self, node: ir.Expr) -> Expr:
        """The builds in which a value is held. Along a row, a CPU reads a cheap one again from its cache instead."""
        anywhere = calls_function(node) or self._lanes.along != "shared"
        return build.all_of(build.TRUE if anywhere else self._library.value("GPU"), self._library.value("HELD"))

    def _slot(self, placed: Placed) -> Expr:
        return build.item(self._held[placed.node], self._rounds[placed.scope].slot)

    def _recall(self, placed: Placed) -> list[Statement]:
        fallback, variable = placed.inner[0], self._variable(placed.node, mutable=True)
        before = self._statements(fallback)
        statements, value = self._evaluate(placed, fallback)
        self._values[placed] = variable
        recalled, anew = ending_in(variable, [], self._slot(placed)), ending_in(variable, before + statements, value)
        return choice(variable, self._holds(placed.node), recalled, anew)

    def _evaluate(self, placed: Placed, scope: Scope) -> tuple[list[Statement], Expr]:
        node, library, records = placed.node, self._library, self._records
        match node:
            case Reduce():
                return self._reduce(node, scope, placed.inner[-1])
            case Fold() | Watch():
                return self._fold(node, scope, placed.inner[-1])
            case Final(loop=loop, number=number):
                return [], list(self._states[loop, scope.home(loop)].values())[number]
            case Apply(operation="select"):
                return self._select(node, scope, *placed.inner[-2:])
            case Called(fn=fn):
                operands = [self._value(child, scope) for child in node.children]
                return [], build.call(self._fn(fn, tuple(map(build.varies, operands))), *operands)
            case Rarely(test=test):
                return [], build.all_of(self._is_known(test), self._value(test, scope))
            case Access():
                return [], self._memory(scope).read(node, self._mask(node.mask, scope))
            case Position(affine=affine):
                return [], self._memory(scope).position(affine, self._lanes.vary(node))
            case InBox(limits=limits) if self._lanes.vary(node):
                return [], library.call("lanes_in_box", records.box(limits), self._point)
            case InBox(limits=limits):
                return [], library.call("in_box", records.box(limits), self._point, build.integer(1))
            case Quotient(dividend=dividend):
                value = self._value(dividend, scope)
                return [], library.call("quotient" + "_lanes" * build.varies(value), value, records.divisor(node))
            case Lookup(position=position):
                return [], records.looked_up(node, self._value(position, scope))
        return [], values.computed(library, node, *(self._value(child, scope) for child in node.children))

    def _mask(self, mask: ir.Expr, scope: Scope) -> Expr:
        """Without the tests that the branches around it have made."""
        made = {test for each in scope.outward() for test in self._tested.get(each, ())}
        value = self._value(mask, scope)
        return (
            build.TRUE
            if mask in made
            else value
            if isinstance(value, Variable)
            else without(value, {self._static(each) for each in made})
        )

    def _fn(self, fn: Fn, varying: tuple[bool, ...]) -> Function:
        if (fn, varying) not in self._fns:
            widths: dict[bool, Width] = {True: "many", False: "one"}
            given = {
                each.name: Variable(each.name, Value(of_spec(each.type), widths[lanes]))
                for each, lanes in zip(fn.parameters, varying, strict=True)
            }
            lanes = Lanes("outer" if any(varying) else "none", frozenset(compress(fn.parameters, varying)))
            result = Value(of_spec(fn.value.type), widths[any(varying)])
            body = self._returning(fn, fn.value, lanes, given)
            stem = f"fn_{spelled(fn.name).strip('_')}" + "_lanes" * any(varying)
            twins = sum(re.fullmatch(rf"{stem}(_\d+)?", each.name) is not None for each in self._fns.values())
            self._fns[fn, varying] = Function(
                f"{stem}_{twins + 1}" if twins else stem, "part", tuple(given.values()), result, body, stays=True
            )
        return self._fns[fn, varying]

    def _returning(self, fn: Fn, node: ir.Expr, lanes: Lanes, given: dict[str, Variable]) -> Block:
        """The sides of a choice that a build makes share nothing, so each stands by itself."""
        if isinstance(node, Apply) and node.operation == "select" and node.operands[0] in self._statics:
            then, otherwise = (self._returning(fn, each, lanes, given) for each in node.operands[1:])
            return build.branch(self._static(node.operands[0]), then, otherwise)
        place = self._lowered.writes[0].place
        place = Access(place.type, replace(place.tensor, name=fn.name), place.affine, (), (), ir.TRUE)
        lowered = lone_value(place, node, dict(fn.names))
        inner = RoutineBuilder(self._library, self._records, Body(lowered, lanes, returns=True), self._fns)
        inner.given |= given
        return inner.function(fn.name, (), "").body

    def _is_known(self, node: ir.Expr) -> Expr:
        """Whether a node has its value. In a split kernel's early launches, the passes that it needs have not run."""
        needed = sum(each.level <= self._placement.level[node] for each in self._placement.passes)
        return self._library.call("has_run", self.team, build.integer(needed)) if needed else build.TRUE

    def _select(self, node: Apply, scope: Scope, taken: Scope, untaken: Scope) -> tuple[list[Statement], Expr]:
        if any(self._rare.get(each) is node.operands[0] for each in scope.outward()):
            return self._statements(taken), self._value(node.operands[1], taken)
        condition = self._value(node.operands[0], scope)
        # Where lanes may disagree, both sides may be computed before any test.
        if not build.varies(condition):
            self._tested[taken] = [each for each in conjuncts(node.operands[0]) if each in self._statics]
        if isinstance(node.operands[0], Rarely):
            self._rare[taken] = node.operands[0]
        first, second = self._statements(taken), self._statements(untaken)
        a, b = self._value(node.operands[1], taken), self._value(node.operands[2], untaken)
        if isinstance(node.operands[0], Rarely) and first:
            return self._mended(node, condition, (rolled(first), a), (second, b))
        is_long = not build.varies(condition) and len(nodes.walk(a, b)) > LINE and node.operands[0] in self._statics
        if not (first or second or is_long) or self._takes_both(node, condition, taken, untaken):
            return [*first, *second], build.select(condition, a, b)
        if build.varies(condition) and not any(map(self._is_costly, _inside(untaken))):
            return self._mended(node, condition, (first, a), (second, b))
        result = self._variable(node, mutable=True)
        if not build.varies(condition):
            return choice(result, condition, ending_in(result, first, a), ending_in(result, second, b)), result
        opening, mask = named(condition, f"{result.name}_test")
        otherwise = ending_in(result, second, build.select(mask, result, b))
        return [
            *opening,
            Let(result, build.coerce(values.zero(build.value_type(result).scalar), result.type)),
            If(self._library.call("any_lane", mask), ending_in(result, first, a)),
            If(self._library.call("any_lane", build.unary("not", mask)), otherwise),
        ], result

    def _mended(self, node: Apply, condition: Expr, taken: _Side, untaken: _Side) -> tuple[list[Statement], Expr]:
        """The untaken side's value, which the other replaces where the condition holds."""
        result = self._variable(node, mutable=True)
        opening, test, value = list[Statement](), condition, taken[1]
        if build.varies(condition):
            opening, mask = named(condition, f"{result.name}_test")
            test, value = self._library.call("any_lane", mask), build.select(mask, value, result)
        test = self._library.call("seldom", test) if isinstance(node.operands[0], Rarely) else test
        mend = If(test, ending_in(result, taken[0], value))
        return [*opening, *untaken[0], Let(result, build.coerce(untaken[1], result.type)), mend], result

    def _is_costly(self, node: ir.Expr) -> bool:
        gathers = isinstance(node, Access) and self._lanes.vary(node) and not is_strided(node, self._lanes)
        return gathers or isinstance(node, Reduce | Fold | Watch)

    def _takes_both(self, select: Apply, condition: Expr, taken: Scope, untaken: Scope) -> bool:
        """Whether a choice had better compute both its sides than branch."""
        if build.varies(condition):
            # Lanes that disagree need both sides, so only a costly side is worth a test.
            return not any(map(self._is_costly, _inside(taken) + _inside(untaken)))
        if self._lanes.along == "none" or any(part in self._statics for part in conjuncts(select.operands[0])):
            return False
        # A branch that saves a few reads at most keeps them from being in flight with the others.
        sides = _inside(taken) + _inside(untaken)
        reads = sum(isinstance(node, Access) for node in sides)
        return 0 < reads <= _EARLY_READS and not any(
            self._is_costly(node) or is_slow(node) or (isinstance(node, Called) and calls_function(node.fn.value))
            for node in sides
        )

    def _loop(self, index: Index, scope: Scope, inner: Scope) -> Loop:
        """One that a work-item runs alone. Its body is yet to come."""
        self._bound[index, inner] = counter = Variable(index.name, INDEX, named=True)
        return Loop(counter, build.index(0), self._value(index.extent, scope), build.index(1), ())

    def _reduce(self, node: Reduce, scope: Scope, inner: Scope) -> tuple[list[Statement], Expr]:
        (index,) = node.indices
        state = Running(self._library, node, self._naming(node), self._lanes.vary(node))
        loop = self._loop(index, scope, inner)
        count = build.binary("add", loop.counter, loop.step)
        if index.extent in self._statics:
            # A compiler keeps registers for a short sum's levels, unless it unrolls the loop or is told.
            count = build.select(
                build.binary("lt", loop.stop, self._library.value("LEVEL_SIZE")), build.index(0), count
            )
        turn = Round(loop.counter, self.live, loop.counter, build.TRUE, count)
        body = self._statements(inner)
        body += state.take(self._value(node.term, inner), self._value(node.condition, inner), loop.counter, turn)
        # Each level multiplies the copies, and a third would make a build take half a minute.
        unrolled = index.extent in self._statics and unrolled_levels(body) < 2
        loop = replace(loop, body=tuple(body), unrolling="UNROLL_8" if unrolled else "")
        return [*state.start(), loop, *state.finish(loop.stop)], state.result

    def _fold(self, node: Fold | Watch, scope: Scope, inner: Scope) -> tuple[list[Statement], Expr]:
        states = self._states[node, scope.home(node)] = {
            each: self._variable(each.accumulator, mutable=True) for each in node.states
        }
        self._bound |= {(each.accumulator, inner): variable for each, variable in states.items()}
        loop, body = self._loop(node.index, scope, inner), self._statements(inner)
        start = [Let(each, build.coerce(self._value(state.start, scope), each.type)) for state, each in states.items()]
        result = start[0].variable
        if isinstance(node, Watch):
            result = self._variable(node, mutable=True)
            start.append(Let(result, build.coerce(values.leaf(NO_FAULT), result.type)))
            body.append(Assign(result, self._library.call("max", result, self._value(node.watched, inner))))
        steps = {each: build.coerce(self._value(state.step, inner), each.type) for state, each in states.items()}
        # A step that needs the old value of an earlier state is worked out before that changes.
        for number, (variable, step) in enumerate(list(steps.items())):
            if any(part is earlier for part in nodes.walk(step) for earlier in list(steps)[:number]):
                steps[variable] = following = Variable(f"next_{variable.name}", variable.type)
                body.append(Let(following, step))
        body += [Assign(variable, step) for variable, step in steps.items()]
        return [*start, replace(loop, body=tuple(body))], result

    def _value(self, node: ir.Expr, scope: Scope) -> Expr:
        match node:
            case Index() if node in self._lanes.sources:
                return self._library.call("lanes_from", self._bound[node, scope.home(node)])
            case Index() | Accumulator():
                return self._bound[node, scope.home(node)]
            case Field():
                return self._records.field(node)
            case Given(name=name):
                return self.given[name]
            case Interior():
                return self.interior
        return values.leaf(node) if _is_leaf(node) else self._values[self._placement.find(node, scope)]

    def _live(self, scope: Scope) -> Expr:
        if self._lanes.along == "outer" or (self._lanes.along == "shared" and not self._lowered.shared):
            return self.live
        return next(
            (self._rounds[each].live for each in scope.outward() if each in self._rounds), self._library.value("VEC")
        )

    def _memory(self, scope: Scope) -> Memory:
        return Memory(
            self._library,
            self._records,
            self._lanes,
            self.listed if self._lanes.along == "listed" else self._point,
            self._live(scope),
            lambda node: self._value(node, scope),
            lambda index: self._bound[index, scope.home(index)],
            self._lowered.spacings,
        )

    def _variable(self, node: ir.Expr, mutable: bool = False) -> Variable:
        type_ = Value(of_spec(node.type), "many" if self._lanes.vary(node) else "one")
        return Variable(self._naming(node), type_, mutable, named=node in self._lowered.names)


def _with_fns(body: Body, records: Records) -> Body:
    """A planner counts on the passes that a body has, and on the values that it holds."""
    lowered = outlined(body.lowered, {**records.geometry.scalars, **records.geometry.integers})
    if lowered is body.lowered or body.held:
        return body
    new = replace(body, lowered=lowered)
    passes = [[(each.level, each.need, len(each.reductions)) for each in one.placement.passes] for one in (body, new)]
    return new if passes[0] == passes[1] and not new.held and not body.online and new.steady == body.steady else body


def _rows_of(accesses: Iterable[Access]) -> list[tuple[ir.Tensor, Affine]]:
    return list(dict.fromkeys((each.tensor, each.affine) for each in accesses))


def _is_leaf(node: ir.Expr) -> bool:
    return isinstance(node, Const | Option | TypeTest | Field | Index | Accumulator | Given | Interior)


def _is_brief(node: ir.Expr, statics: Statics) -> bool:
    """A short static expression is clearer written out, unless it chooses among floats, which a name explains."""
    if node not in statics:
        return False
    parts = list(ir.walk(node))
    return len(parts) <= LINE // 3 and sum(isinstance(each, Const) and each.type.ever("float") for each in parts) < 2


def _inside(scope: Scope) -> list[ir.Expr]:
    """The nodes that are computed in a scope, and in those within it."""
    return [node for placed in scope.placed for nodes in ([placed.node], *map(_inside, placed.inner)) for node in nodes]


def _between(inner: Scope, outer: Scope) -> list[Scope]:
    scopes = list(inner.outward())
    return scopes[: scopes.index(outer)]
