"""Lowers the blocks of a recurrence for one kernel, to which a `repeat`'s counter is the index of a loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

from opkiln.host.descriptions import label
from opkiln.host.intrinsics import TargetFact, intrinsic, item_size, strides
from opkiln.ir import build
from opkiln.ir.build import EMPTY, ONE, ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Const, Expr, Index, Reduce, Tensor, integer, new_index, walk
from opkiln.ir.program import Block, Repeat, Statement, blocks
from opkiln.ir.types import I32, INT, TRUTH, Type
from opkiln.passes.analysis.access import counters, loaded
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import replacing, rewrite
from opkiln.passes.ownership import by_axis, sizes
from opkiln.schedules.lowering.affine import Linear
from opkiln.schedules.lowering.blocks import NO_INT_WRAPS, BlockLowering, may_wrap
from opkiln.schedules.lowering.faults import NO_FAULT
from opkiln.schedules.lowering.nodes import Access, Affine, Host, Lowered, Option, Position
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.recurrences.gathering import Recurrence
from opkiln.schedules.routines.geometry import lay_out
from opkiln.schedules.routines.lanes import Lanes, closed
from opkiln.schedules.stage import Lowering

# Stands for the place of a point's state, in the accesses of that.
ON_CHIP = Affine(ZERO, Const(INT, "on chip"))
# Whether each temp of the state has its elements side by side.
_IN_ROWS = Option(TRUTH, "state_in_rows", Host(TargetFact(TRUTH, "gpu")))


@dataclass(frozen=True)
class Step:
    """A block, whose `sweep` is the loop over its inner indices, and the condition under which it runs."""

    lowered: Lowered
    when: Expr
    # The accesses that may run along rows while lanes run across these, each with the index of the loop that does so.
    turned: Mapping[Access, Index] = field(default_factory=dict)


@dataclass(frozen=True)
class Turns:
    index: Index
    body: tuple[Step | Turns, ...]


def _everything(program: tuple[Step | Turns, ...]) -> Iterator[Step | Turns]:
    for each in program:
        yield each
        yield from _everything(each.body if isinstance(each, Turns) else ())


def steps_of(program: tuple[Step | Turns, ...]) -> list[Step]:
    return [each for each in _everything(program) if isinstance(each, Step)]


@dataclass(frozen=True)
class LoweredRecurrence(Lowered):
    """Its writes and its fault are those of all the steps of its `program`."""

    program: tuple[Step | Turns, ...] = ()

    @property
    def roots(self) -> tuple[Expr, ...]:
        parts = _everything(self.program)
        return tuple(
            n for each in parts for n in ((each.when, *each.lowered.roots) if isinstance(each, Step) else (each.index,))
        )


@dataclass(frozen=True, eq=False)
class RecurrenceLowering(Lowering):
    """Its reads and writes leave out those of the `state`."""

    program: tuple[Step | Turns, ...]
    state: tuple[Tensor, ...]
    # The bytes of local memory that each point's state takes, a multiple of the `unit`. None: it is in registers.
    state_bytes: Expr | None
    unit: Expr
    # None if its loops differ in length from one point to the next.
    lanes: Lanes | None
    # Those of the products and powers that depend on counters alone. No rule bounds them.
    spans: Mapping[Expr, Expr]

    @cached_property
    def reads(self) -> list[Access]:
        return [each for each in Lowering(self.lowered, self.geometry).reads if each.affine != ON_CHIP]

    @property
    def writes(self) -> list[Access]:
        return [write.place for write in self.lowered.writes if write.place.affine != ON_CHIP]


def lower_recurrence(recurrence: Recurrence, shapes: Shapes, reserved: frozenset[str]) -> RecurrenceLowering:
    lowering = _StepLowering(recurrence, shapes)
    program = lowering.program(recurrence.steps, {})
    steps = steps_of(program)
    in_loop = {
        write for each in program if isinstance(each, Turns) for n in steps_of((each,)) for write in n.lowered.writes
    }
    writes = [write for step in steps for write in step.lowered.writes]
    # The first write's strides decide along which axis lanes run.
    writes.sort(key=lambda write: (write.place.affine == ON_CHIP, write not in in_loop))
    fault = reduce(lambda a, b: apply("max", a, b), (step.lowered.fault for step in steps))
    names = steps[0].lowered.names
    whole = LoweredRecurrence(
        tuple(writes), None, fault, tuple(lowering.messages), False, (), (), (), names, program=program
    )
    geometry = lay_out(whole, reserved)
    geometry = replace(
        geometry,
        affines={affine: name for affine, name in geometry.affines.items() if affine != ON_CHIP},
        reaches={tensor: name for tensor, name in geometry.reaches.items() if tensor not in recurrence.state},
        buffers={tensor: name for tensor, name in geometry.buffers.items() if tensor not in recurrence.state},
    )
    state_bytes = lowering.state_bytes if lowering.is_local else None
    return RecurrenceLowering(
        whole, geometry, program, recurrence.state, state_bytes, lowering.unit, lowering.lanes(whole), lowering.spans
    )


class _Place(NamedTuple):
    """Where a temp lies in a point's state, counted in its own elements. It is interleaved `among` so many."""

    start: Expr
    number: Expr
    shape: Expr
    among: Expr


class _StepLowering(BlockLowering):
    def __init__(self, recurrence: Recurrence, shapes: Shapes) -> None:
        super().__init__(Block(recurrence.owned, ()), None, fast=False)
        self._recurrence, self._shapes = recurrence, shapes
        self.messages: list[str] = []
        self.spans: dict[Expr, Expr] = {}
        self._counters: list[Index] = []
        # The affines that all points agree on, and those that the points along the last owned index do.
        self._fixed: set[Affine] = set()
        self._steady: dict[Affine, None] = {}
        # No smaller than a bank of local memory.
        self.unit = label("unit", item_size(I32, *(each.type for each in recurrence.state)), always=False)
        self.state_bytes: Expr = ZERO
        self._places = self._laid_out()
        has_inner = any(map(recurrence.inner, blocks(recurrence.steps)))
        self._is_elementwise = not has_inner and len(counters(recurrence.steps)) == 1
        self.is_local = bool(self._places) and (has_inner or any(n.shape is not EMPTY for n in self._places.values()))

    def _laid_out(self) -> dict[Tensor, _Place]:
        """On a CPU, temps of one type and shape are interleaved. Apart, they would compete for the lines of a cache.

        On a GPU they follow each other, so that neighbours read different banks.
        """
        alike: dict[tuple[Type, Expr], dict[Tensor, None]] = defaultdict(dict)
        for store in (store for block in blocks(self._recurrence.steps) for store in block.stores):
            if (tensor := store.tensor) in self._recurrence.state:
                parts = by_axis(tensor, store.subscript, self._shapes) or ()
                pairs = zip(parts, sizes(tensor.shape, self._shapes), strict=True)
                shape = build.join(*(size for part, size in pairs if bare(part) not in self._outer))
                alike[tensor.type, shape][tensor] = None
        places: dict[Tensor, _Place] = {}
        for (type_, shape), tensors in alike.items():
            item, count = item_size(type_), integer(len(tensors))
            start = ZERO if self.state_bytes is ZERO else apply("floordiv", self.state_bytes, item)
            places |= {each: _Place(start, integer(n), shape, count) for n, each in enumerate(tensors)}
            size = build.mul(apply("size", build.join(count, shape)), item)
            self.state_bytes = build.add(self.state_bytes, build.mul(intrinsic("ceildiv", size, self.unit), self.unit))
        return places

    def program(self, body: tuple[Statement, ...], turns: Mapping[Expr, Expr]) -> tuple[Step | Turns, ...]:
        found: list[Step | Turns] = []
        for each in body:
            if isinstance(each, Repeat):
                index = new_index(each.counter.name, build.substitute(each.count, turns))
                self._counters.append(index)
                found.append(Turns(self.index(index), self.program(each.body, {**turns, each.counter: index})))
            else:
                found.append(self._step(each, turns))
        return tuple(found)

    def _step(self, block: Block, turns: Mapping[Expr, Expr]) -> Step:
        inner = self._recurrence.inner(block)
        values, sweep = dict(turns), inner[0] if inner else None
        if len(inner) > 1 or (sweep and sweep.vector):
            extent = build.join(*(index.extent for index in inner))
            sweep = new_index("".join(index.name for index in inner), apply("size", extent))
            values |= dict(zip(inner, self._shapes.cut(apply("unravel", sweep, extent), inner), strict=True))
        self._block = rewrite(block, replacing(values), self._outer)
        lowered = self.run(sweep, {})
        if lowered.fault is not NO_FAULT and self.messages:
            numbered = apply("add", lowered.fault, Const(I32, len(self.messages)))
            lowered = replace(lowered, fault=build.select(apply("lt", NO_FAULT, lowered.fault), numbered, NO_FAULT))
        self.messages += lowered.fault_messages
        # A read may be inside its tensor only because the block has elements, and yet stand before their loop.
        has_work = apply("lt", ZERO, sweep.extent) if sweep else TRUE
        when = self.lower(apply("and", build.substitute(block.when, turns), has_work))
        self._names.setdefault(when, "applies")
        # A loop over the turns will do, if each of them has one element, and the work-item one vector.
        along = lowered.sweep or (
            self.index(self._counters[0]) if self._is_elementwise and turns and when is TRUE else None
        )
        accesses = (node for node in walk(*lowered.roots) if isinstance(node, Access))
        return Step(lowered, when, {each: along for each in accesses if along and self._may_turn(each, along)})

    def _may_turn(self, access: Access, along: Index) -> bool:
        """Its square is read early or written late, so nothing else may write the tensor, or read it meanwhile."""
        if access.affine == ON_CHIP or access.affine in self._fixed or access.affine in self._steady or not self._outer:
            return False
        body, counters = blocks(self._recurrence.steps), set(map(self.index, self._counters))
        stores = sum(store.tensor is access.tensor for block in body for store in block.stores)
        is_read = access.tensor in frozenset[Tensor]().union(*map(loaded, body))
        return along in access.terms and set(access.terms) <= {along, *counters} and stores + is_read == 1

    def _lower(self, node: Expr) -> Expr:
        lowered = super()._lower(node)
        grows = getattr(node, "kind", None) == "prod" or getattr(node, "operation", None) == "pow"
        if grows and node.type == INT and not node.loads and node.free and node.free <= set(self._counters):
            turns = tuple(each for each in self._counters if each in node.free)
            self.spans[lowered] = build.pack(
                Reduce(INT, "min", turns, node, TRUE), Reduce(INT, "max", turns, node, TRUE)
            )
        return lowered

    def _access(self, tensor: Tensor, subscript: Expr, proved: bool) -> Access:
        if tensor not in self._places:
            access = super()._access(tensor, subscript, proved)
            if tensor.role == "temp":
                # A factor that is a literal saves a product in each round of a loop.
                known = {strides(tensor): _row_major(tensor.shape)}
                access = replace(
                    access, factors=self._each(tuple(build.substitute(to_host(n), known) for n in access.factors))
                )
            if self._outer and subscript.free.isdisjoint(self._outer):
                self._fixed.add(access.affine)
            elif self._outer and not self._outer[-1].vector and self._outer[-1] not in subscript.free:
                self._steady[access.affine] = None
            return access
        start, number, shape, count = self._places[tensor]
        parts = by_axis(tensor, subscript, self._shapes) or ()
        position = build.join(*(part for part in parts if bare(part) not in self._outer))
        among, apart = ONE, ONE
        if count is not ONE and shape is not EMPTY:
            among, apart = (
                build.select(_IN_ROWS, ONE, count),
                build.select(_IN_ROWS, self.lower(apply("size", shape)), ONE),
            )
        address = Linear(()).add(position, _row_major(shape))
        for term, stem in ((start, "at"), *((each, "step") for each in address.terms.values())):
            if not isinstance(term, Const):
                self._names.setdefault(self.lower(term), f"{tensor.name}_{stem}")
        terms = [(self.lower(term), build.mul(self.lower(step), among)) for term, step in address.terms.items()]
        # A literal last term lets interleaved temps share an address.
        literals = (start, ONE), (address.constant, among), (number, apart)
        terms += [(self.lower(each), factor) for each, factor in literals if each is not ZERO and self.is_local]
        self._names.setdefault(ON_CHIP, "state")
        mask = self.lower(apply("inside", position, shape))
        if proved:
            mask = apply("or", NO_INT_WRAPS, mask) if any(map(may_wrap, address.terms)) else TRUE
        return Access(tensor.type, tensor, ON_CHIP, tuple(n for n, _ in terms), tuple(n for _, n in terms), mask)

    def lanes(self, lowered: Lowered) -> Lanes | None:
        nodes = list(walk(*lowered.roots))
        moving: set[Expr] = {node for node in nodes if isinstance(node, Position)}
        shared = self._fixed.union(self._steady)
        moving |= {node.position for node in nodes if isinstance(node, Access) and node.affine not in shared}
        return closed(nodes, "outer", moving, tuple(self._steady))


def _row_major(shape: Expr) -> Expr:
    if (known := build.elements(shape)) is None:
        return intrinsic("row_major", shape)
    return build.pack(*(reduce(build.mul, known[axis + 1 :], ONE) for axis in range(len(known))))
