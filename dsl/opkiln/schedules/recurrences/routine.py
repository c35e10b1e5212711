"""Builds the function that runs a recurrence's steps for a work-item's, or a team's, points."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby
from typing import Self

from opkiln.ir import expressions as ir
from opkiln.passes.analysis.cost import unrolls_well
from opkiln.schedules.lowering.blocks import lone_value
from opkiln.schedules.lowering.nodes import Access, Write
from opkiln.schedules.lowering.static import conjuncts, needs
from opkiln.schedules.recurrences.lowering import ON_CHIP, RecurrenceLowering, Step, Turns
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.functions import Fns, RoutineBuilder
from opkiln.schedules.routines.lanes import NO_LANES
from opkiln.schedules.routines.memory import Memory
from opkiln.schedules.routines.placement import Placed, Scope
from opkiln.schedules.routines.records import Records
from opkiln.schedules.routines.strides import is_strided
from opkiln.schedules.routines.values import zero
from opkiln.tile import build, nodes
from opkiln.tile.nodes import (
    Array,
    Assign,
    Block,
    Comment,
    Do,
    Expr,
    Function,
    Let,
    Loop,
    Return,
    Statement,
    Variable,
)
from opkiln.tile.reading import Module
from opkiln.tile.types import I32, INDEX, Buffer, Value, of_spec

# For each temp of the state: the memory that holds it, and where a vector of points has its own.
_State = Mapping[ir.Tensor, tuple[Expr, Expr]]


class RecurrenceBuilder:
    def __init__(self, library: Module, records: Records, lowering: RecurrenceLowering, fns: Fns) -> None:
        self._library, self._records, self._lowering, self._fns = library, records, lowering, fns
        self._first, self._length = Variable("first", library.record("Point")), Variable("length", INDEX)
        self._team = Variable("team", library.record("Team"))
        self._vectors = Variable("vectors", INDEX)
        self._counters: dict[ir.Expr, Variable] = {}
        self._memories: dict[ir.Tensor, Variable] = {}
        self._squares: list[Statement] = []

    def function(self) -> Function:
        library, lowering, records = self._library, self._lowering, self._records
        opening: list[Statement] = [Let(self._vectors, library.call("vectors_in", self._length))]
        for tensor in lowering.state:
            item = Value(of_spec(tensor.type), "many")
            if lowering.state_bytes is None:
                memory = Variable(tensor.name, Array(item, library.value("HELD_LENGTH")), mutable=True, named=True)
                opening.append(Let(memory))
            else:
                memory = Variable(tensor.name, Buffer(item, "local"), named=True)
                opening.append(Let(memory, build.view(build.member(self._team, "scratch"), item)))
            self._memories[tensor] = memory
        parameters = (records.g, records.data, self._first, self._length, self._team)
        written = ", ".join(dict.fromkeys(each.tensor.name for each in lowering.writes))
        comment = f"Writes {written} for `length` points from the first on, through all the turns of a `repeat`."
        steps = self._program(lowering.program)
        body = (*opening, *self._squares, *steps)
        return Function("compute", "part", parameters, None, body, comments=(comment,))

    def _program(self, program: tuple[Step | Turns, ...]) -> Block:
        found: list[Statement] = []
        for _, run in groupby(program, type):
            parts = list(run)
            found += self._vector_by_vector([each for each in parts if isinstance(each, Step)])
            found += [line for each in parts if isinstance(each, Turns) for line in self._turns(each)]
        return tuple(found)

    def _turns(self, turns: Turns) -> Block:
        before, count = self._scalar(turns.index.extent)
        self._counters[turns.index] = counter = Variable(turns.index.name, INDEX, named=True)
        body = self._program(turns.body)
        del self._counters[turns.index]
        steps = [each.lowered for each in turns.body if isinstance(each, Step)]
        unrolls = len(steps) == len(turns.body) and unrolls_well(*(root for each in steps for root in each.roots))
        unrolls = unrolls and self._lowering.state_bytes is None and not any(each.sweep for each in steps)
        return *before, Loop(counter, build.index(0), count, build.index(1), body, "UNROLL_TURNS" if unrolls else "")

    def _scalar(self, node: ir.Expr) -> tuple[Block, Expr]:
        """A value that all points agree on, after the statements that it needs."""
        place = replace(self._lowering.writes[0], terms=(), factors=(), mask=ir.TRUE)
        alone = lone_value(place, node, self._lowering.lowered.names)
        builder = _StepBuilder(self._library, self._records, Body(alone, NO_LANES, returns=True), self._fns)
        *before, last = builder.within(self._counters, {}, self._team, self._vectors).function("", (), "").body
        assert isinstance(last, Return) and last.value is not None
        return tuple(before), last.value

    def _vector_by_vector(self, steps: list[Step]) -> Block:
        """A vector of points goes through some steps in a row, while its state and its rows are at hand."""
        library, vector, zero = self._library, Variable("vector", INDEX), build.index(0)
        state: dict[ir.Tensor, tuple[Expr, Expr]] = {}
        starts: dict[Expr, Let] = {}
        for tensor, memory in self._memories.items():
            start = library.call("start_of_state", self._team, vector, size := build.size(of_spec(tensor.type)))
            starts.setdefault(size, Let(Variable("own", start.type), start))
            state[tensor] = memory, vector if self._lowering.state_bytes is None else starts[size].variable
        along = build.binary("mul", vector, library.value("VEC"))
        p = Let(Variable("p", self._first.type), library.call("moved", self._first, along, zero, zero))
        live = Let(Variable("live", I32), library.call("live_in", build.binary("sub", self._length, along)))
        body = [line for step in steps for line in self._step(step, state, p.variable, live.variable)]
        used = {each for each in nodes.expressions(body) if isinstance(each, Variable)}
        opening = [each for each in (*starts.values(), p, live) if each.variable in used]
        return (Loop(vector, zero, self._vectors, build.index(1), (*opening, *body)),) if steps else ()

    def _step(self, step: Step, state: _State, p: Variable, live: Variable) -> Block:
        library, lowering, team = self._library, self._lowering, self._team
        assert lowering.lanes is not None
        builder = _StepBuilder(library, self._records, Body(step.lowered, lowering.lanes), self._fns)
        builder.p, builder.live = p, live
        for access, index in step.turned.items():
            square = Array(Value(of_spec(access.type), "many"), library.value("SQUARE"))
            builder.squares[access] = Variable(f"{access.tensor.name}_square", square, mutable=True), index
            self._squares.append(Let(builder.squares[access][0]))
        body = builder.within(self._counters, state, team, self._vectors).function("", (), "").body
        before, when = self._scalar(step.when)
        takes_part = build.member(team, "active") if step.lowered.sweep else library.call("leads", team)
        names = ", ".join(dict.fromkeys(write.place.tensor.name for write in step.lowered.writes))
        return (
            Comment(f"Stores {names}."),
            *before,
            *build.branch(build.all_of(takes_part, when), body),
            *[Do(library.call("end_step"))] * (lowering.state_bytes is not None),
        )


class _StepBuilder(RoutineBuilder):
    """A team shares the loop over a block's inner indices."""

    @cached_property
    def squares(self) -> dict[Access, tuple[Variable, ir.Index]]:
        return {}

    def within(self, counters: Mapping[ir.Expr, Variable], state: _State, team: Variable, vectors: Variable) -> Self:
        self._bound |= {(index, self._placement.root): counter for index, counter in counters.items()}
        self._counters, self._state, self.team, self.vectors = list(counters), state, team, vectors
        self._point = self.p
        return self

    def _evaluate(self, placed: Placed, scope: Scope) -> tuple[list[Statement], Expr]:
        statements, value = super()._evaluate(placed, scope)
        node = placed.node
        if isinstance(node, Access) and node.affine != ON_CHIP and is_strided(node, self._lanes):
            per_turn = (
                dict(zip(node.terms, node.factors, strict=True)).get(self._counters[-1]) if self._counters else None
            )
            if per_turn:
                statements += self._if_built(node, self._memory(scope).fetch_for_later(node, per_turn, self.vectors))
        return statements, value

    def _statements(self, scope: Scope) -> list[Statement]:
        if scope is not self._placement.ending:
            return super()._statements(scope)
        memory, places = self._memory(scope), [write.place for write in self._lowered.writes]
        reads = (each for each in self.squares if each not in places)
        squares = [line for each in reads for line in self._if_built(each, memory.read_square(each))]
        return [*squares, *super()._statements(scope)]

    def _if_built(self, access: Access, statement: Statement) -> Block:
        """Only in the builds that make a read, and so have its tensor."""
        tests = [needs(*self._lowered.roots)[access], *(n for n in conjuncts(access.mask) if n in self._statics)]
        return build.branch(build.all_of(*map(self._static, dict.fromkeys(tests))), [statement])

    def _loop(self, index: ir.Index, scope: Scope, inner: Scope) -> Loop:
        loop = super()._loop(index, scope, inner)
        if inner is not self._placement.ending:
            return loop
        start, step = build.member(self.team, "member"), self._library.value("TEAM")
        return replace(loop, start=build.coerce(start, INDEX), step=build.coerce(step, INDEX))

    def _memory(self, scope: Scope) -> _StepMemory:
        return _StepMemory(**vars(super()._memory(scope)), state=self._state, squares=self.squares)


@dataclass(frozen=True)
class _StepMemory(Memory):
    state: _State
    squares: Mapping[Access, tuple[Variable, ir.Index]]

    def read(self, access: Access, mask: Expr) -> Expr:
        if access.affine == ON_CHIP:
            return build.select(mask, self._element(access), zero(of_spec(access.type)))
        if access not in self.squares:
            return super().read(access, mask)
        square, _, _, *along = self._square(access)
        held = build.item(square, self.library.call("in_square", *along))
        return build.select(self.library.value("TILE"), held, super().read(access, mask))

    def read_square(self, access: Access) -> Statement:
        return Do(self.library.call("read_square", *self._square(access), self.records.reach(access.tensor)))

    def fetch_for_later(self, access: Access, per_turn: ir.Expr, vectors: Expr) -> Statement:
        where = self.records.buffer(access.tensor), self._place(access)
        return Do(self.library.call("fetch_for_later", *where, self.value(per_turn), vectors))

    def _square(self, access: Access) -> tuple[Expr, ...]:
        square, index = self.squares[access]
        per_index = access.factors[access.terms.index(index)]
        return square, self.records.buffer(access.tensor), self._place(access), self.value(index), self.value(per_index)

    def write(self, write: Write, team: Expr | None) -> Block:
        if write.place in self.squares:
            length = self.value(self.squares[write.place][1].extent)
            return (
                Do(
                    self.library.call(
                        "write_square", *self._square(write.place), length, self.live, self.value(write.value)
                    )
                ),
            )
        if write.place.affine != ON_CHIP:
            return super().write(write, team)
        element = self._element(write.place)
        return (Assign(element, build.coerce(self.value(write.value), element.type)),)

    def _element(self, access: Access) -> Expr:
        memory, start = self.state[access.tensor]
        pairs = zip(access.terms, access.factors, strict=True)
        terms = (
            build.binary("mul", build.coerce(self.value(term), start.type), self.value(factor))
            for term, factor in pairs
        )
        return build.item(memory, reduce(lambda a, b: build.binary("add", a, b), terms, start))
