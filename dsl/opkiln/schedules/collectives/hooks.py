"""What the collective schedules share. Their frames call several hooks, each of which is a map over the same indices.

The hooks test all their bounds, and so take nothing for granted: such a stage needs no general kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Const, Expr, Fold, Index, walk
from opkiln.ir.program import Block, Store
from opkiln.ir.types import I32, INT
from opkiln.schedules.description import Description
from opkiln.schedules.limits import rounds_per_point
from opkiln.schedules.lowering.blocks import lower_exactly
from opkiln.schedules.lowering.faults import NO_FAULT
from opkiln.schedules.lowering.nodes import Access, Field, Given, Host, Lowered, Position, Watch, Write
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.hooks import Hook
from opkiln.schedules.routines.lanes import NO_LANES, Lanes
from opkiln.schedules.stage import Lowering, Routine, Stage


@dataclass(frozen=True)
class Callback:
    """A hook that gives a `value` at a point, or else does the stores. The frame passes what is `given`."""

    name: str
    purpose: str
    value: Expr | None = None
    given: tuple[Given, ...] = ()
    has_lanes: bool = True


@dataclass(frozen=True)
class Parts:
    """A block as a frame sees it, over a `box` of its indices. Its kernels get the host values that are `passed`."""

    indices: tuple[Index, ...]
    box: tuple[Expr, Expr]
    stores: tuple[Store, ...]
    hooks: Sequence[Callback]
    passed: Mapping[str, Expr] = field(default_factory=dict)


class Collective(Stage):
    """A stage that only its own schedule can take."""

    @cached_property
    def parts(self) -> Parts:
        raise NotImplementedError

    def workspace(self) -> Expr | None:
        """The planner's `Split`, if its kernels may need workspace."""
        return None

    def offer(self, block: Description) -> None:
        """The last kernel that it offers takes every block."""
        raise NotImplementedError

    def described(self) -> Description:
        block = Description(self, self.fast, self.parts.box)
        self.offer(block)
        return block

    @cached_property
    def fast(self) -> Lowering:
        return self.hooks.lowering

    @cached_property
    def passed(self) -> tuple[Field, ...]:
        return tuple(Field(value.type, Host(value)) for value in self.parts.passed.values())

    @property
    def rounds(self) -> Expr:
        """The loop rounds that the hooks take at one point, on a target that counts them."""
        return rounds_per_point(self.fast.lowered, self.parts.box[1]) if self.abilities.counts_rounds else build.ZERO

    def place(self, index: Index) -> Expr:
        """Which axis of the block a scalar index is."""
        return build.rank(build.join(*self.block.indices[: self.block.indices.index(index)]))

    def size_without(self, *indices: Index) -> Expr:
        return build.apply("size", build.join(build.ONE, *(n.extent for n in self.block.indices if n not in indices)))

    def box_with(self, index: Index, start: Expr, extent: Expr) -> tuple[Expr, Expr]:
        boxes = self.boxes | {index: (start, extent)}
        first, size = (build.join(*(boxes[each][part] for each in self.block.indices)) for part in (0, 1))
        return first, size

    @cached_property
    def hooks(self) -> Routine:
        parts = self.parts
        main = self._lower(parts.stores)
        lead = main.writes[0].place
        names, messages = dict(main.names), list(main.fault_messages)
        own: dict[Callback, Lowered] = {}
        for hook in parts.hooks:
            if hook.value is None:
                own[hook] = main
                continue
            lowered = self._lower((Store(lead.tensor, build.EMPTY, hook.value),))
            fault, before = lowered.fault, Const(I32, len(messages))
            if messages and fault is not NO_FAULT:
                fault = build.select(build.apply("eq", fault, NO_FAULT), NO_FAULT, build.add(fault, before))
            place = Access(lead.type, replace(lead.tensor, name=hook.name), lead.affine, (), (), TRUE)
            names = {**lowered.names, **names}
            own[hook] = replace(
                lowered, writes=(Write(place, lowered.writes[0].value, False),), fault=fault, names=names
            )
            messages += lowered.fault_messages
        names |= dict(zip(self.passed, parts.passed, strict=True))
        values = [each.writes[0].value for each in own.values() if each is not main]
        faults = [each.fault for each in own.values() if each.fault is not NO_FAULT]
        whole = replace(
            main,
            writes=(*main.writes, *(Write(lead, value, False) for value in (*values, *self.passed))),
            fault=reduce(lambda a, b: build.apply("max", a, b), faults) if faults else NO_FAULT,
            fault_messages=tuple(messages),
            interior_is_safe=not messages,
            names=names,
        )
        lowering = self._lowering(whole)
        hooks = tuple(self._hook(*each) for each in own.items())
        return Routine(self.name("hooks"), lowering, NO_LANES, Body(main, NO_LANES), False, hooks=hooks)

    def _lower(self, stores: tuple[Store, ...]) -> Lowered:
        return lower_exactly(Block(self.parts.indices, stores), None, None)

    def _hook(self, hook: Callback, lowered: Lowered) -> Hook:
        lowered = self._lowering(lowered).lowered
        nodes = list(walk(*lowered.roots))
        sources: set[Expr] = {Position(INT, node.affine) for node in nodes if isinstance(node, Access | Position)}
        sources.update(hook.given)
        for node in reversed(nodes):
            if isinstance(node, Fold | Watch) and not node.free.isdisjoint(sources):
                sources.update(node.binds[1:])
        lanes = Lanes("outer", frozenset(sources)) if hook.has_lanes else NO_LANES
        body = Body(lowered, lanes, returns=hook.value is not None)
        return Hook(hook.name, hook.purpose, body, ("p", "live", *hook.given) if hook.has_lanes else ("p", *hook.given))
