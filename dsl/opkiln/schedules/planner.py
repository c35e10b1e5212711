"""Schedules a whole op: its kernels, and the planner that validates a call and launches them."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from opkiln.host import statements as host_ir
from opkiln.host.descriptions import Member, label
from opkiln.host.intrinsics import TargetFact, Window, intrinsic, item_size
from opkiln.host.naming import with_names
from opkiln.host.tidying import tidier, without_repeats
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Load, Symbol, Tensor, integer, walk
from opkiln.ir.program import Block, Define, Op, Repeat, Require, Statement, TensorParameter, blocks
from opkiln.ir.types import INT, TRUTH
from opkiln.schedules import collectives, contractions, one_pass
from opkiln.schedules.abilities import Abilities
from opkiln.schedules.collectives.hooks import Collective
from opkiln.schedules.description import BLOCK, Description, truth
from opkiln.schedules.limits import require_within
from opkiln.schedules.lowering.accumulators import choose_accumulators
from opkiln.schedules.lowering.multiply_adds import settle_products
from opkiln.schedules.lowering.static import Statics
from opkiln.schedules.maps import map as map_
from opkiln.schedules.recurrences.gathering import Recurrence, gather_recurrences
from opkiln.schedules.recurrences.schedule import Recurrences
from opkiln.schedules.reductions import column, row, teams
from opkiln.schedules.reductions.crossings import Crossing, gather_crossings
from opkiln.schedules.reductions.two_way import TwoWayStage
from opkiln.schedules.routines.lanes import NO_LANES
from opkiln.schedules.routines.names import spelled
from opkiln.schedules.row_results import write_rows_directly
from opkiln.schedules.stage import Kernel, Stage
from opkiln.schedules.stencils import schedule as taps
from opkiln.schedules.stencils.chains import chain_stencils

_LONGEST_STEM = 48


@dataclass(frozen=True)
class Scheduled:
    op: Op
    planner: tuple[host_ir.Statement, ...]
    stages: tuple[Stage, ...]
    # False if a call must write the whole of its outputs.
    windows: bool


def schedule(op: Op, reserved: frozenset[str], abilities: Abilities) -> Scheduled:
    """`op` has been through the passes. Kernels avoid the `reserved` identifiers."""
    op = collectives.for_forms(op, abilities)
    op = op if abilities.widths else chain_stencils(op, reserved)
    op = choose_accumulators(_with_static_dimensions_inlined(op))
    if abilities.counts_rounds:
        # Its driver would stop a work-item that takes a long recurrence, or many rows.
        return _Planner(settle_products(op), (), reserved, abilities).run()
    op, crossings = gather_crossings(write_rows_directly(op))
    return _Planner(gather_recurrences(settle_products(op)), crossings, reserved, abilities).run()


def shortened(name: str) -> str:
    """An op's name as part of longer ones, which must fit a line."""
    return name if len(name) <= _LONGEST_STEM else f"{name[: _LONGEST_STEM - 8]}{zlib.crc32(name.encode()):08x}"


class _Planner:
    def __init__(self, op: Op, crossings: Sequence[Crossing], reserved: frozenset[str], abilities: Abilities) -> None:
        self._op, self._reserved, self._abilities = op, reserved, abilities
        self._blocks = blocks(op.body)
        self._windows = not op.inout and not any(isinstance(statement, Repeat) for statement in op.body)
        self._name = shortened(spelled(op.name).strip("_") or "op")
        self._recurrences = Recurrences(op, self._name, reserved, abilities)
        # By the number of their first block.
        self._two_ways = {each.places.start: stage for each in crossings if (stage := self._two_way(each)).is_possible}
        lifetimes = _lifetimes(op.body, [each.crossing.places for each in self._two_ways.values()]).items()
        self._lifetimes = {temp: span for temp, span in lifetimes if self._recurrences.in_memory(temp) is not FALSE}
        self._stages = [collectives.refined(self._stage(block, number)) for number, block in enumerate(self._blocks)]

    def run(self) -> Scheduled:
        op = self._op
        steps = [host_ir.Assign(step.symbol, step.value) if isinstance(step, Define) else step for step in op.steps]
        windows = map(
            host_ir.ReadWindow, dict.fromkeys(each.block.stores[0].tensor.name for each in self._stages if each.window)
        )
        launching = [*self._require_form(), *self._lay_out_workspace(), *windows, *self._statements(op.body, 0)]
        inputs = [each.tensor for each in op.parameters if isinstance(each, TensorParameter)]
        tidy = tidier([*inputs, *op.outputs, *self._lifetimes])
        planner = [*steps, host_ir.StopIfInferring(), *(host_ir.rewritten(each, tidy) for each in launching)]
        stages = [each for n, own in enumerate(self._stages) for each in (self._two_ways.get(n), own) if each]
        return Scheduled(op, with_names(without_repeats(planner)), self._recurrences.among(stages), self._windows)

    def _require_form(self) -> list[Require]:
        if (form := self._abilities.only_form) is None:
            return []
        gpu, other = TargetFact(TRUTH, "gpu"), "cpu" if form == "gpu" else "gpu"
        message = f"the device needs {other} kernels, which the package lacks: generate it with --form {other} too"
        return [Require(gpu if form == "gpu" else build.apply("not", gpu), (message,))]

    def _stage(self, block: Block, number: int) -> Stage:
        tensor, window = block.stores[0].tensor, None
        if self._windows and tensor.role == "output":
            window = Window(INT, tensor.name, "start"), Window(INT, tensor.name, "extent")
        prefix = self._name if len(self._blocks) == 1 else f"{self._name}_{number + 1}"
        in_repeat = not any(block is statement for statement in self._op.body)
        return Stage(self._op, block, prefix, self._reserved, self._abilities, window, in_repeat)

    def _two_way(self, crossing: Crossing) -> TwoWayStage:
        prefix = f"{self._name}_{crossing.places.start + 1}_to_{crossing.places.stop}"
        return TwoWayStage(
            self._op, crossing.block, prefix, self._reserved, self._abilities, None, False, crossing=crossing
        )

    def _lay_out_workspace(self) -> list[host_ir.Statement]:
        """Gives every temp, and every split stage's partial results, bytes that nothing else needs meanwhile."""
        sizes: list[Expr] = []
        for tensor in self._lifetimes:
            writers = [block for block in self._blocks if any(store.tensor is tensor for store in block.stores)]
            conditions = [block.when for block in writers]
            in_use = TRUE if self._depends_on_counter(*conditions) else build.any_of(conditions)
            size = build.mul(build.apply("max", build.apply("size", tensor.shape), ZERO), item_size(tensor.type))
            sizes.append(build.select(build.all_of([in_use, self._recurrences.in_memory(tensor)]), size, ZERO))
        records = {n: (_split(stage), *_for_products(stage)) for n, stage in enumerate(self._stages)}
        splits = {number: own for number, own in records.items() if any(own)}
        for number, own in splits.items():
            when = TRUE if self._depends_on_counter(self._blocks[number].when) else self._blocks[number].when
            split, cut, packing = map(_room, own)
            needs = [each for each in (split, build.add(cut, packing)) if each is not ZERO]
            sizes.append(build.select(when, reduce(partial(build.apply, "max"), needs), ZERO))
        sizes += [build.select(each.block.when, _room(each.workspace), ZERO) for each in self._two_ways.values()]
        if not sizes:
            return []
        spans = [*self._lifetimes.values(), *((number, number) for number in (*splits, *self._two_ways))]
        first, last = (build.pack(*(integer(span[end]) for span in spans)) for end in (0, 1))
        offsets = label("offsets", intrinsic("pack_temps", build.pack(*sizes), first, last))
        places = iter(build.apply("element", offsets, integer(number)) for number in range(len(sizes) + 1))
        temps = [host_ir.Place(tensor, tensor.shape, next(places)) for tensor in self._lifetimes]
        for number, own in splits.items():
            stage, place = self._stages[number], next(places)
            starts = place, place, build.add(place, _room(own[1]))
            stage.split, stage.cut, stage.packing = (
                (record, start) if record else None for record, start in zip(own, starts, strict=True)
            )
        for each in self._two_ways.values():
            each.split = each.workspace, next(places)
        return [*temps, host_ir.Reserve(next(places))]

    def _depends_on_counter(self, *values: Expr) -> bool:
        counters = _counters(self._op.body)
        return any(isinstance(node, Symbol) and node.name in counters for node in walk(*values))

    def _statements(self, body: tuple[Statement, ...], number: int) -> tuple[host_ir.Statement, ...]:
        found: list[host_ir.Statement] = []
        for statement in body:
            if isinstance(statement, Recurrence):
                found += self._recurrences[statement].plan(partial(self._statements, statement.body, number))
            elif isinstance(statement, Repeat):
                found.append(host_ir.For(statement.counter, statement.count, self._statements(statement.body, number)))
            else:
                found.append(_plan(self._stages[number]))
            number += len(blocks((statement,)))
            for each in (each for each in self._two_ways.values() if each.crossing.places.stop == number):
                count = len(each.crossing.places)
                found[-count:] = [each.plan(self._stages[number - count : number], tuple(found[-count:]))]
        return tuple(found)


def _split(stage: Stage) -> Expr | None:
    if isinstance(stage, Collective):
        return stage.workspace()
    return one_pass.split(stage, stage.region) if stage.region else teams.split(stage)


def _for_products(stage: Stage) -> tuple[Expr | None, Expr | None]:
    return (None, None) if isinstance(stage, Collective) else (contractions.cut(stage), contractions.packing(stage))


def _room(record: Expr | None) -> Expr:
    return Member(INT, record, "workspace_bytes") if record else ZERO


def _offers(stage: Stage) -> list[Description]:
    """Offers a block to its kernels, fastest first. The last takes every block."""
    if isinstance(stage, Collective):
        return [stage.described()]
    tiled = [one_pass.schedule(stage, stage.region)] if stage.region else contractions.schedule(stage)
    tiled = tiled or list(filter(None, [taps.schedule(stage)]))
    fast = Description(stage, stage.fast)
    if not stage.region:
        fast.assume_fast()
        map_.schedule(fast)
        row.schedule(fast)
        column.schedule(fast)
    general = _offer_general(fast)
    return [each for each in dict.fromkeys((*tiled, fast, general)) if each and each.offers]


def _plan(stage: Stage) -> host_ir.Statement:
    extents = stage.window[1] if stage.window else build.join(*(index.extent for index in stage.block.indices))
    extents = stage.box[1] if stage.pieces else extents
    has_work = build.apply("lt", ZERO, build.apply("size", build.join(ONE, extents)))
    purpose = ", ".join(dict.fromkeys(store.tensor.name for store in stage.block.stores))
    body = _in_turn(_offers(stage), {})
    return host_ir.Stage(purpose, build.apply("and", stage.block.when, has_work), body)


def _offer_general(fast: Description) -> Description:
    """Where the fast kernels take nothing for granted, it calls a routine of theirs with vectors of one lane."""
    stage = fast.stage
    outer = (each.routine for each in stage.kernels if each.schedule in ("map", "stencil", "column"))
    routine = next((each for each in outer if not each.lanes.steady), None)
    assumes = any(guard.condition is not TRUE for guard in fast.guards)
    block = fast
    if routine is None or assumes or (stage.abilities.counts_rounds and stage.fast.lowered.shared):
        block, routine = Description(stage, stage.exact), stage.routine("general", stage.exact, NO_LANES)
    kernel = Kernel(stage.name("general"), "general", "Any strides, one element at a time.", routine, {"any": {}})
    block.offer(kernel, "general", anew=truth(block is not fast))
    return block


def _in_turn(descriptions: list[Description], known: dict[str, Expr]) -> tuple[host_ir.Statement, ...]:
    block, *others = descriptions
    statements = block.statements(known)
    limits = tuple(require_within(block.stage.abilities, block.lowering.lowered, BLOCK, block.extent))
    if not others:
        *faster, general = block.offers
        last = host_ir.Do(general)
        return (
            *statements,
            host_ir.If(build.apply("not", build.any_of(faster)), (last,), ()) if faster else last,
            *limits,
        )
    return *statements, host_ir.If(build.apply("not", build.any_of(block.offers)), _in_turn(others, known), limits)


def _counters(body: tuple[Statement, ...]) -> list[str]:
    repeats = [statement for statement in body if isinstance(statement, Repeat)]
    return [name for repeat in repeats for name in (repeat.counter.name, *_counters(repeat.body))]


def _lifetimes(body: tuple[Statement, ...], joint: Sequence[range]) -> dict[Tensor, tuple[int, int]]:
    """The first and last block that needs each temp. It lives through all of a `repeat`, or of `joint` blocks."""
    found: dict[Tensor, tuple[int, int]] = {}
    first = 0
    for statement in body:
        inside = blocks((statement,))
        own = next((each for each in joint if first in each), range(first, first + len(inside)))
        for store in (store for block in inside for store in block.stores):
            loaded = [node.tensor for node in walk(store.subscript, store.value) if isinstance(node, Load)]
            for tensor in (*loaded, store.tensor):
                if tensor.role == "temp":
                    found[tensor] = found.get(tensor, (own.start,))[0], own.stop - 1
        first += len(inside)
    return found


def _with_static_dimensions_inlined(op: Op) -> Op:
    """Lets kernels see that a dimension made of `const` parameters is a constant."""
    statics, values = Statics(), dict[Expr, Expr]()
    for step in op.steps:
        if isinstance(step, Define):
            value = build.substitute(step.value, values)
            packed = isinstance(value, Apply) and value.operation == "pack"
            if (
                isinstance(value, Const)
                or value in statics
                or (packed and all(each in statics for each in value.children))
            ):
                values[step.symbol] = value
    if not values:
        return op

    def inlined(statement: Statement) -> Statement:
        if isinstance(statement, Repeat):
            return replace(statement, body=tuple(map(inlined, statement.body)))
        change = partial(build.substitute, values=values)
        stores = tuple(replace(s, subscript=change(s.subscript), value=change(s.value)) for s in statement.stores)
        return Block(tuple(map(change, statement.indices)), stores, statement.when)  # type: ignore[arg-type]

    return replace(op, body=tuple(map(inlined, op.body)))
