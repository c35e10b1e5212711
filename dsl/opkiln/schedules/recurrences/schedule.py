"""The recurrence schedule: a work-item or a team takes some points of the owned indices through all of a loop.

If every block is elementwise, that is the loop's only kernel. Otherwise the planner decides, before it lays out the
workspace, between this kernel and a launch for each block in each turn.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

from opkiln.host import statements as host_ir
from opkiln.host.descriptions import invoke, label
from opkiln.host.intrinsics import Intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.expressions import FALSE, TRUE, Expr, Index, Tensor
from opkiln.ir.program import Block, Op, Repeat, Statement, blocks
from opkiln.passes.analysis.access import counters, loaded, mentions, roots, stored
from opkiln.passes.analysis.cost import is_heavy, loop_indices, reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.ownership import has_long_loop, uses
from opkiln.schedules.abilities import Abilities, Knobs
from opkiln.schedules.description import Description, stage_record, truth
from opkiln.schedules.lowering.spans import Spans
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.recurrences.gathering import Recurrence
from opkiln.schedules.recurrences.lowering import RecurrenceLowering, lower_recurrence, steps_of
from opkiln.schedules.routines.body import Body
from opkiln.schedules.stage import Kernel, Routine, Stage
from opkiln.schedules.vectors import RAGGED, STREAM, Strides, describe_sharing

_TEAMS = (1, 2, 8, 32, 64, 128, 256)


@dataclass
class RecurrenceStage(Stage):
    """Its `block` has only the owned indices, and the stores of all the steps."""

    recurrence: Recurrence = field(kw_only=True)

    @cached_property
    def sweep(self) -> Index | None:
        return None

    @cached_property
    def fast(self) -> RecurrenceLowering:
        return lower_recurrence(self.recurrence, Shapes(self.op), self.reserved)

    @cached_property
    def taken(self) -> Expr:
        """Whether a call runs this kernel."""
        recurrence, body = self.recurrence, blocks(self.recurrence.steps)
        if self.fast.lanes is None:
            return FALSE
        if self.fast.state_bytes is None and not any(recurrence.inner(each) or has_long_loop(each) for each in body):
            return TRUE
        points = _count(recurrence.owned)
        work = reduce(build.add, map(self._work, blocks(recurrence.loop.body)))
        facts = {"state_bytes": self._state_bytes, "teams": truth(self._has_teams), "strided": truth(self._is_strided)}
        decision = invoke("in_one_launch", stage_record(self), points, work, **facts)
        return label(f"{self.prefix}_fused", decision)

    @property
    def _state_bytes(self) -> Expr:
        return label(f"{self.prefix}_bytes", self.fast.state_bytes or ZERO)

    def _work(self, block: Block) -> Expr:
        """About how many elements and terms a block has for each point."""
        varying = counters(self.recurrence.steps)
        long = [loop_indices(node) for node in reductions(*roots(block)) if is_heavy(node)]
        known = [[n for n in each if n.extent.on_host and not mentions(n, varying)] for each in long]
        terms = reduce(build.add, dict.fromkeys(map(_count, known))) if known else ONE
        return build.mul(_count(self.recurrence.inner(block)), terms)

    @property
    def _is_strided(self) -> bool:
        """Whether the turns go through rows in memory along an inner index, so that lanes would run across these."""
        varying, owned = counters(self.recurrence.steps), set(self.recurrence.owned)
        written = stored(self.recurrence.loop)
        return any(
            (mentions(subscript, varying) or tensor in written)
            and owned & subscript.free
            and build.items(subscript)[-1].free - owned
            and list(self.recurrence.owned)[-1] in subscript.free
            for block in blocks(self.recurrence.loop.body)
            for tensor, subscript in uses(block)
            if tensor not in self.recurrence.state
        )

    @property
    def _has_teams(self) -> bool:
        """A barrier orders only local memory. So no member may use an element in memory that another has stored."""
        recurrence, varying = self.recurrence, counters(self.recurrence.steps)
        body = blocks(recurrence.steps)
        stores = [store for block in body for store in block.stores if store.tensor not in recurrence.state]
        tensors = {store.tensor for store in stores}
        moving = (part for store in stores for part in build.items(store.subscript) if mentions(part, varying))
        is_apart = len(tensors) == len(stores) and not any(tensors & loaded(block) for block in body)
        return any(map(recurrence.inner, body)) and is_apart and all(part.on_host for part in moving)

    def plan(self, in_turn: Callable[[], tuple[host_ir.Statement, ...]]) -> tuple[host_ir.Statement, ...]:
        """`in_turn` plans a launch for each block in each turn."""
        if self.taken is FALSE:
            return in_turn()
        block, has_work = self._offered(), apply("lt", ZERO, apply("size", build.join(ONE, self.box[1])))
        if len(self.recurrence.body) == 1:
            has_work = apply("and", apply("lt", ZERO, self.recurrence.loop.count), has_work)
        purpose = ", ".join(dict.fromkeys(each.tensor.name for each in self.fast.writes))
        body = (*block.statements({}), *map(host_ir.Do, block.offers))
        fused = host_ir.Stage(f"{purpose}, all turns in one launch", apply("and", self.taken, has_work), body)
        return (fused,) if self.taken is TRUE else (fused, host_ir.If(apply("not", self.taken), in_turn()))

    def _offered(self) -> Description:
        lowering, recurrence = self.fast, self.recurrence
        block, lanes = Description(self, lowering), lowering.lanes
        assert lanes is not None
        block.spans = _TurnSpans(block.extent, lowering.spans).computed_in(*lowering.lowered.roots)
        if lanes.steady:
            describe_sharing(block, lanes)
        inner = [label("inner", _count(recurrence.inner(each)), False) for each in blocks(recurrence.loop.body)]
        routine = Routine(self.name("steps_at"), lowering, lanes, Body(lowering.lowered, lanes), returns=False)
        turned = [pair for step in steps_of(lowering.program) for pair in step.turned.items()]
        along = [
            build.select(lowering.needs[each], to_host(each.factors[each.terms.index(n)]), ONE) for each, n in turned
        ]
        knobs: Knobs = {
            "cpu": {"VEC": (1, 4, 8, 16), "STEP": (0, 1), **RAGGED, **STREAM, **({"TILE": (0, 1)} if turned else {})},
            "gpu": {"TEAM": _TEAMS} if self._has_teams else {"AHEAD": (1, 2)},
        }
        guard = "always" if self.taken is TRUE else "unless its state does not fit on chip; it has too few points"
        kernel = Kernel(self.name("steps"), "recurrence", "All the turns of a `repeat`.", routine, knobs, guard)
        rereads = (stored(recurrence.loop) & loaded(recurrence.loop)).difference(recurrence.state)
        block.offer(
            kernel,
            "recurrence",
            Strides(block, lanes).record(),
            recurrence.loop.count,
            state_bytes=self._state_bytes,
            unit=ZERO if lowering.state_bytes is None else lowering.unit,
            shared=reduce(lambda a, b: apply("max", a, b), dict.fromkeys(inner)) if self._has_teams else ZERO,
            rereads=truth(rereads),
            along=build.pack(*dict.fromkeys(along)),
        )
        return block


class _TurnSpans(Spans):
    def __init__(self, extent: Expr, known: Mapping[Expr, Expr]) -> None:
        super().__init__(extent)
        self._known = known

    def _derive(self, node: Expr) -> Expr:
        span = self._known.get(node) or super()._derive(node)
        return label("span", span, always=False) if isinstance(span, Intrinsic) or node in self._known else span


def _count(indices: Sequence[Index]) -> Expr:
    return apply("size", build.join(ONE, *(index.extent for index in indices)))


class Recurrences:
    """The stages of an op's recurrences. Their kernels' names start with its `name`."""

    def __init__(self, op: Op, name: str, reserved: frozenset[str], abilities: Abilities) -> None:
        self._stages: dict[int, RecurrenceStage] = {}
        found = _recurrences(op.body)
        for number, each in enumerate(found, start=1):
            stores = tuple(store for block in blocks(each.steps) for store in block.stores)
            block, prefix = Block(each.owned, stores), f"{name}_repeat" + f"_{number}" * (len(found) > 1)
            self._stages[id(each)] = RecurrenceStage(
                op, block, prefix, reserved, abilities, None, True, recurrence=each
            )

    def __getitem__(self, recurrence: Recurrence) -> RecurrenceStage:
        return self._stages[id(recurrence)]

    def in_memory(self, temp: Tensor) -> Expr:
        """Whether a temp needs room in the workspace."""
        taken = (each.taken for each in self._stages.values() if temp in each.recurrence.state)
        return apply("not", next(taken, FALSE))

    def among(self, stages: Sequence[Stage]) -> tuple[Stage, ...]:
        """All stages that have kernels. That of a recurrence goes before those of its blocks."""
        first = {id(blocks(each.recurrence.body)[0]): each for each in self._stages.values()}
        return tuple(each for stage in stages for each in (first.get(id(stage.block)), stage) if each and each.kernels)


def _recurrences(body: tuple[Statement, ...]) -> list[Recurrence]:
    loops = [each for each in body if isinstance(each, Repeat)]
    return [each for loop in loops for each in ([loop] if isinstance(loop, Recurrence) else _recurrences(loop.body))]
