"""Schedules a whole op: its kernels, and the planner that validates a call and launches them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from opkiln.host import statements as host_ir
from opkiln.host.builder import Builder
from opkiln.host.intrinsics import Window, intrinsic, item_size
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import TRUE, Apply, Const, Expr, Load, Symbol, Tensor, integer, walk
from opkiln.ir.program import Block, Declare, Default, Define, Op, Repeat, Require, Statement, Store, blocks
from opkiln.ir.types import INT
from opkiln.kernel.names import Reserved, spelled
from opkiln.lowering.accumulators import choose_accumulators
from opkiln.lowering.multiply_adds import settle_products
from opkiln.lowering.static import Statics
from opkiln.schedules import column, contraction, general, row, teams
from opkiln.schedules import map as map_
from opkiln.schedules.abilities import Abilities
from opkiln.schedules.stage import Stage


@dataclass(frozen=True)
class Scheduled:
    op: Op
    planner: tuple[host_ir.Statement, ...]
    stages: tuple[Stage, ...]
    # False if a call must write the whole of its outputs.
    windows: bool


def schedule(op: Op, reserved: Reserved, abilities: Abilities) -> Scheduled:
    """`op` has been through the passes. Kernels avoid the `reserved` identifiers."""
    op = settle_products(choose_accumulators(_with_static_dimensions_inlined(op)))
    return _Planner(op, reserved, abilities).run()


class _Planner:
    def __init__(self, op: Op, reserved: Reserved, abilities: Abilities) -> None:
        self._op, self._reserved, self._abilities = op, reserved, abilities
        self._blocks = blocks(op.body)
        self._windows = not any(isinstance(statement, Repeat) for statement in op.body)
        self._lifetimes = _lifetimes(op.body)
        defined = [step.symbol.name for step in op.steps if isinstance(step, Define)]
        tensors = [tensor.name for tensor in (*op.outputs, *self._lifetimes)]
        self._host = Builder([*(each.name for each in op.parameters), *defined, *tensors, *_counters(op.body)])
        if not abilities.cpu_forms:
            self._host.bind(gpu=TRUE)
        self._stages: list[Stage] = []
        self._splits: dict[int, teams.Split] = {}

    def run(self) -> Scheduled:
        host = self._host
        for step in self._op.steps:
            host.add(self._step(step))
        host.add(host_ir.StopIfInferring())
        self._stages = [self._stage(block, number) for number, block in enumerate(self._blocks)]
        self._lay_out_workspace()
        self._statements(self._op.body, 0)
        return Scheduled(self._op, tuple(host.statements), tuple(self._stages), self._windows)

    def _step(self, step: Define | Default | Require | Declare) -> host_ir.Statement:
        host = self._host
        match step:
            case Define(symbol=symbol, value=value):
                return host_ir.Assign(symbol, host(value))
            case Default(value=value):
                return replace(step, value=host(value))
            case Require(condition=condition):
                return replace(step, condition=host(condition))
        return step

    def _stage(self, block: Block, number: int) -> Stage:
        tensor, window = block.stores[0].tensor, None
        if self._windows and tensor.role == "output":
            start, extent = (
                self._host.define(f"window_{part}", Window(INT, tensor.shape, part)) for part in ("start", "extent")
            )
            window = start, extent
        name = spelled(self._op.name).strip("_") or "op"
        prefix = name if len(self._blocks) == 1 else f"{name}_{number + 1}"
        in_repeat = not any(block is statement for statement in self._op.body)
        return Stage(self._op, block, prefix, self._host, self._reserved, self._abilities, window, in_repeat)

    def _lay_out_workspace(self) -> None:
        """Gives every temp, and every split stage's partial results, bytes that nothing else needs meanwhile."""
        host = self._host
        sizes: list[Expr] = []
        spans: list[tuple[int, int]] = []
        for tensor, span in self._lifetimes.items():
            writers = [block for block in self._blocks if any(store.tensor is tensor for store in block.stores)]
            conditions = [block.when for block in writers]
            in_use = TRUE if self._depends_on_counter(*conditions) else build.any_of(conditions)
            sizes.append(
                host(
                    "max(size(shape), 0) * item if in_use else 0",
                    shape=tensor.shape,
                    item=item_size(tensor.type),
                    in_use=in_use,
                )
            )
            spans.append(span)
        for number, stage in enumerate(self._stages):
            if teams.may_split(stage):
                self._splits[number] = teams.Split(stage)
                sizes.append(build.select(stage.block.when, self._splits[number].workspace_bytes, ZERO))
                spans.append((number, number))
        if not sizes:
            return
        first, last = (build.pack(*(integer(span[end]) for span in spans)) for end in (0, 1))
        offsets = host.let("offsets", intrinsic("pack_temps", build.pack(*sizes), first, last))
        places = iter(build.apply("element", offsets, integer(number)) for number in range(len(sizes) + 1))
        for tensor in self._lifetimes:
            host.add(host_ir.Place(tensor, host(tensor.shape), next(places)))
        for number in self._splits:
            self._stages[number].partials_at = next(places)
        host.add(host_ir.Reserve(next(places)))

    def _depends_on_counter(self, *values: Expr) -> bool:
        counters = _counters(self._op.body)
        return any(isinstance(node, Symbol) and node.name in counters for node in walk(*values))

    def _statements(self, body: tuple[Statement, ...], number: int) -> None:
        host = self._host
        for statement in body:
            if isinstance(statement, Repeat):
                with host.scope(partial(host_ir.For, statement.counter, host(statement.count))):
                    self._statements(statement.body, number)
            else:
                self._block(self._stages[number], number)
            number += len(blocks((statement,)))

    def _block(self, stage: Stage, number: int) -> None:
        host = self._host
        boxes = [stage.boxes[index] for index in stage.block.indices]
        has_work = build.apply("lt", ZERO, build.apply("size", build.join(ONE, *(extent for _, extent in boxes))))
        if stage.window and not stage.sweep:
            has_work = build.apply("lt", ZERO, build.apply("size", stage.window[1]))
        purpose = ", ".join(dict.fromkeys(store.tensor.name for store in stage.block.stores))
        with (
            host.scope(partial(host_ir.If, host(build.apply("and", stage.block.when, has_work)))),
            host.scope(partial(host_ir.Stage, number + 1, purpose)),
        ):
            for position, part in enumerate(("start", "extent")):
                whole = stage.window[position] if stage.window and not stage.sweep else None
                host.let(part, whole or build.join(*(stage.boxes[index][position] for index in stage.outer)))
            contraction.schedule(stage)
            stage.prepare(stage.fast)
            split = self._splits.get(number)
            map_.schedule(stage)
            row.schedule(stage, split)
            column.schedule(stage, split)
            general.schedule(stage)


def _counters(body: tuple[Statement, ...]) -> list[str]:
    repeats = [statement for statement in body if isinstance(statement, Repeat)]
    return [name for repeat in repeats for name in (repeat.counter.name, *_counters(repeat.body))]


def _lifetimes(body: tuple[Statement, ...]) -> dict[Tensor, tuple[int, int]]:
    """The first and last block that needs each temp. One that a `repeat` uses lives through all of it."""
    found: dict[Tensor, tuple[int, int]] = {}
    first = 0
    for statement in body:
        inside = blocks((statement,))
        last = first + len(inside) - 1
        for store in (store for block in inside for store in block.stores):
            loaded = [node.tensor for node in walk(store.subscript, store.value) if isinstance(node, Load)]
            for tensor in (*loaded, store.tensor):
                if tensor.role == "temp":
                    found[tensor] = found.get(tensor, (first, last))[0], last
        first = last + 1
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
        stores = tuple(Store(s.tensor, change(s.subscript), change(s.value), s.scatter) for s in statement.stores)
        return Block(tuple(map(change, statement.indices)), stores, statement.when)  # type: ignore[arg-type]

    return replace(op, body=tuple(map(inlined, op.body)))
