"""What every schedule starts from: one block, its lowerings, and the planner under construction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

from opkiln.host import intrinsics
from opkiln.host.builder import Builder
from opkiln.host.intrinsics import Knob, intrinsic
from opkiln.host.statements import Assign, Attempt, Enqueue, For, Guard
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import (
    FALSE,
    TRUE,
    Comprehension,
    Expr,
    Index,
    Named,
    Symbol,
    Tensor,
    TypeTest,
    integer,
    walk,
)
from opkiln.ir.program import Block, Define, Op, Require
from opkiln.ir.types import INT, Scalar, Type, TypeVariable, variable
from opkiln.kernel.body import Body, build_body
from opkiln.kernel.geometry import Geometry, lay_out
from opkiln.kernel.lanes import Lanes
from opkiln.kernel.names import Reserved, spelled
from opkiln.kernel.placement import Pass, Placement
from opkiln.lowering.blocks import AXIS, lower_exactly, lower_fast
from opkiln.lowering.nodes import Access, Form, Limit, Lowered, Position
from opkiln.lowering.products import Product, lower_product
from opkiln.lowering.rarity import deferred
from opkiln.lowering.spans import Spans
from opkiln.lowering.static import is_function, needs, to_host
from opkiln.lowering.widening import widened
from opkiln.passes import sweep_index
from opkiln.schedules.abilities import Abilities
from opkiln.schedules.aliasing import in_place_inputs
from opkiln.schedules.limits import has_own, require_within, uses
from opkiln_runtime.abi import WORKSPACE

# The words of the forms and boxes, for a kernel that runs over `axes`.
_PLACED = "place_forms(axes, extent, forms), place_boxes(axes, extent, boxes)"
# By form, the knobs that every kernel has. Each is as small as the call allows, unless it is pinned higher.
_PROVED = {"any": {"INDEX": (32, 64)}, "cpu": {"INDEX": (32, 64)}, "gpu": {"INDEX": (32, 64), "RANK": (1, 4)}}


@dataclass(frozen=True, eq=False)
class Lowering:
    """A lowered block with the struct that its kernels take."""

    lowered: Lowered
    geometry: Geometry

    @cached_property
    def reads(self) -> list[Access]:
        values = [write.value for write in self.lowered.writes] + [self.lowered.fault]
        values += [part for write in self.lowered.writes for part in write.place.children]
        return [node for node in walk(*values) if isinstance(node, Access)]

    @property
    def writes(self) -> list[Access]:
        return [write.place for write in self.lowered.writes]

    @cached_property
    def _conditions(self) -> Mapping[Expr, Expr]:
        return needs(*self.lowered.roots)

    @cached_property
    def needs(self) -> dict[Expr, Expr]:
        """For each access, the host condition under which a build has it."""
        return {access: to_host(self._conditions[access]) for access in (*self.reads, *self.writes)}

    def has_form(self, form: Form) -> Expr:
        """The host condition under which a build uses a form."""
        users = [node for node in self._conditions if isinstance(node, Access | Position) and node.form == form]
        return to_host(build.any_of(self._conditions[node] for node in users))

    @cached_property
    def passes(self) -> list[Pass]:
        return Placement(self.lowered).passes if self.lowered.shared else []

    @property
    def is_costly(self) -> Expr:
        """The host condition under which a build calls a function such as `exp`."""
        found = self._conditions.items()
        return to_host(build.any_of(dict.fromkeys(need for node, need in found if is_function(node))))

    @cached_property
    def type_variables(self) -> tuple[TypeVariable, ...]:
        types = [node.subject if isinstance(node, TypeTest) else node.type for node in walk(*self.lowered.roots)]
        return tuple(sorted({each for type_ in types for each in type_.variables}, key=lambda each: each.name))


@dataclass(frozen=True, eq=False)
class Factor:
    """A function that gives the `left` or `right` factor of a sum's terms."""

    side: str
    type: Type
    # The names of the forms that it takes, and whether each can change from one sum to another.
    forms: Mapping[str, bool]
    body: Body


@dataclass(frozen=True, eq=False)
class Routine:
    """A function that computes the block at one point. Several kernels may call it."""

    name: str
    lowering: Lowering
    lanes: Lanes
    body: Body
    # Whether it gives its value to the kernel instead of writing it.
    returns: bool
    # If it has any, the kernel sums their products, and passes it the result.
    factors: tuple[Factor, ...] = ()
    # If it has one, the kernel makes this read, and passes it each value that the read could give.
    looked_up: Access | None = None


@dataclass(frozen=True)
class Kernel:
    """One entry point; with `forms`, one for CPUs and one for GPUs."""

    name: str
    schedule: str
    purpose: str
    routine: Routine
    # The values that each knob may take, by form: "cpu" and "gpu", or "any".
    knobs: Mapping[str, Mapping[str, tuple[int, ...]]]
    guard: str = "always"

    @property
    def forms(self) -> bool:
        return "any" not in self.knobs


@dataclass
class Stage:
    """One block. Schedules add their kernels here, and their attempts to `host`, fastest first.

    In formulas, `start` and `extent` are the box of the outer indices that the call covers.
    """

    op: Op
    block: Block
    # Goes before the names of its kernels.
    prefix: str
    host: Builder
    reserved: Reserved
    abilities: Abilities
    # The start and extent of the call's window, if the block is limited to it.
    window: tuple[Expr, Expr] | None
    in_repeat: bool
    kernels: list[Kernel] = field(default_factory=list)
    # Where in the workspace a split kernel may leave its partial results.
    partials_at: Expr = ZERO

    @cached_property
    def sweep(self) -> Index | None:
        """An axis of size 1, such as one that a reduction keeps, is not worth a loop."""
        index = sweep_index(self.block)
        if index is None:
            return None
        values = {step.symbol: step.value for step in self.op.steps if isinstance(step, Define)}
        extent = values.get(index.extent, index.extent) if isinstance(index.extent, Symbol) else index.extent
        while isinstance(extent, Named):
            extent = extent.value
        sizes = (extent.element,) if isinstance(extent, Comprehension) else build.items(extent)
        return None if all(size is ONE for size in sizes) else index

    @property
    def outer(self) -> tuple[Index, ...]:
        return tuple(index for index in self.block.indices if index is not self.sweep)

    @cached_property
    def boxes(self) -> dict[Index, tuple[Expr, Expr]]:
        """The start and extent of each parallel index."""
        found: dict[Index, tuple[Expr, Expr]] = {}
        before: list[Expr] = []
        for index in self.block.indices:
            first, last = (build.rank(build.join(*each)) for each in (before, [*before, index.extent]))
            before.append(index.extent)
            if self.window is None:
                found[index] = (build.apply("splat", ZERO, build.rank(index)) if index.vector else ZERO), index.extent
            else:
                start, extent = (
                    build.apply("slice", part, first, last) if index.vector else build.apply("element", part, first)
                    for part in self.window
                )
                found[index] = start, extent
        return found

    @cached_property
    def fast(self) -> Lowering:
        return self._lowering(lower_fast(self.block, self.sweep))

    @cached_property
    def exact(self) -> Lowering:
        window = self.boxes[self.sweep] if self.sweep and self.window else None
        return self._lowering(lower_exactly(self.block, self.sweep, window))

    @cached_property
    def product(self) -> Product | None:
        """The block as a sum of products, if the contraction schedule can take it."""
        return lower_product(self.block) if self.abilities.has("contraction") and not self.sweep else None

    def _lowering(self, lowered: Lowered) -> Lowering:
        # A driver that counts a work-item's rounds would stop one that runs through a long row alone.
        if not self.abilities.counts_rounds:
            lowered = deferred(lowered)
        if self.abilities.pinned.get("INDEX") == 32:
            lowered = widened(lowered)
        return Lowering(lowered, lay_out(lowered, self.reserved))

    def name(self, suffix: str) -> str:
        return f"{self.prefix}_{suffix}"

    def routine(
        self, suffix: str, lowering: Lowering, lanes: Lanes, returns: bool = False, moving: Lanes | None = None
    ) -> Routine:
        body = build_body(lowering.lowered, lowering.geometry, lanes, self.reserved, returns, moving)
        return Routine(self.name(f"{suffix}_at"), lowering, lanes, body, returns)

    def knob(self, kernel: str, name: str, default: str, **names: Expr) -> Expr:
        """Names a knob's value in lower case."""
        if name in self.abilities.pinned:
            return self.host.let(name.lower(), integer(self.abilities.pinned[name]))
        return self.host.let(name.lower(), Knob(INT, kernel, name, self.host(default, **names)))

    def form(self, lowering: Lowering, form: Form) -> Expr:
        """A form as a host vector, counted from the start of the box."""
        return self.host.define(lowering.geometry.forms[form], self._shifted(form))

    def _shifted(self, form: Form) -> Expr:
        return self.host("form(base, steps, start)", base=form.base, steps=form.steps)

    def prepare(self, lowering: Lowering) -> None:
        """Names `forms`, `boxes`, the merged `axes`, `fields`, and `narrow`: whether 32 bits are enough."""
        host, geometry = self.host, lowering.geometry
        self._name_forms(lowering)
        boxes = [self.box(limits, name) for limits, name in geometry.boxes.items()]
        host.let("boxes", build.join(*boxes))
        host.bind(**{f"box_{number}": box for number, box in enumerate(boxes)})
        host.let("axes", "collapse(extent, forms, boxes)")
        if any(tensor.role == "temp" for tensor in geometry.written):
            host.add(Require(host("rank(axes) == 24"), ("an intermediate has more than 8 axes that do not merge",)))
        self.name_fields(lowering, "size(extent)", Spans(host("extent")).computed_in(*lowering.lowered.roots))

    def _name_forms(self, lowering: Lowering) -> None:
        self.host.let("forms", build.join(*(self.form(lowering, form) for form in lowering.geometry.forms)))

    def name_fields(self, lowering: Lowering, count: str, spans: list[Expr]) -> None:
        """Names `forms`, `fields` and `narrow`, for a kernel that counts up to `count` and computes in `spans`."""
        host, geometry = self.host, lowering.geometry
        self._name_forms(lowering)
        reaches = host.let("reaches", build.join(*map(_reach, geometry.reaches)))
        tables = [intrinsic("padded", table, integer(length)) for table, length in geometry.tables]
        for table, length in geometry.tables:
            if (fits := host("rank(table) <= n", table=table, n=integer(length))) is not TRUE:
                host.add(Require(fits, (f"a kernel cannot index a vector of more than {length} elements: ", table)))
        values = host.let("values", build.join(*tables, *(each.host.value for each in geometry.integers)))
        # Kernels step a little past the end of an axis or a loop.
        ends = [host(count), *(to_host(index.extent) for index in lowering.lowered.shared)]
        ends = [build.add(end, integer(1 << 20)) for end in ends]
        sizes = build.join(*ends, host("forms"), reaches, values, *geometry.divisors, *spans)
        host.let("narrow", intrinsic("fits_32_bits", sizes))
        # A kernel that may write over its input reads no element that is not its own.
        guarded = build.join(
            *(
                build.pack(ONE, ZERO) if self._is_rewritten(tensor, geometry) else _reach(tensor)
                for tensor in geometry.reaches
            )
        )
        host.let("fields", build.join(guarded, *(intrinsic("divisor", each) for each in geometry.divisors), values))

    @property
    def repeatable(self) -> bool:
        """Whether computing a point again gives the same: the block reads nothing that it may write over."""
        return not any(self._is_rewritten(access.tensor, self.fast.geometry) for access in self.fast.reads)

    def _is_rewritten(self, tensor: Tensor, geometry: Geometry) -> bool:
        return tensor in geometry.written or tensor.name in in_place_inputs(self.op)

    def box(self, limits: tuple[Limit, ...], name: str) -> Expr:
        """Names the part of the call's box in which the limits hold."""
        host = self.host
        box = host.variable(name, host("whole_box(extent)"))
        for limit in limits:
            if limit.count is None:
                host.add(Assign(box, intrinsic("limit", box, self._shifted(limit.form))))
                continue
            axis, count = host.symbol("axis"), host(limit.count)
            with host.scope(partial(For, axis, count)):
                form = Form(*(build.substitute(part, {AXIS: axis}) for part in (limit.form.base, limit.form.steps)))
                host.add(Assign(box, intrinsic("limit", box, self._shifted(form))))
        return box

    def assumptions(self) -> list[Guard]:
        """What all kernels on the fast lowering need."""
        lowered = self.fast.lowered
        guards = [self.host.guard(guard.condition, guard.otherwise) for guard in lowered.guards]
        tested = {getattr(node, "limits", None) for node in walk(*lowered.roots)}
        for number, limits in enumerate(self.fast.geometry.boxes):
            if limits in tested:
                guards.append(self.host.guard(f"is_exact(box_{number})", "a subscript mixes several axes"))
        if self.sweep and self.window:
            whole = build.apply("same", build.join(self.boxes[self.sweep][1]), build.join(self.sweep.extent))
            guards.append(self.host.guard(whole, f"the window cuts axis {self.sweep.name}"))
        return guards

    @contextmanager
    def attempt(self, kernel: Kernel, legal: list[Guard], profitable: list[Guard]) -> Iterator[None]:
        """Adds a kernel. Inside, launch it."""
        general = kernel.schedule == "general"
        if "INDEX" in self.abilities.pinned:
            self.host.bind(index=integer(self.abilities.pinned["INDEX"]))
            if not general:
                legal = [*legal, self.host.guard("index == 64 or narrow", "its indices may need 64 bits")]
        else:
            self.host.let("index", "index if narrow else 64", index=Knob(INT, kernel.name, "INDEX", integer(32)))
        legal, profitable = (
            [guard for guard in guards if guard.condition is not TRUE] for guards in (legal, profitable)
        )
        reasons = "; ".join(dict.fromkeys(guard.otherwise for guard in (*legal, *profitable)))
        knobs = self.abilities.narrowed({form: {**each, **_PROVED[form]} for form, each in kernel.knobs.items()})
        guard = f"unless {reasons}" if reasons else kernel.guard
        self.kernels.append(Kernel(kernel.name, kernel.schedule, kernel.purpose, kernel.routine, knobs, guard))
        with self.host.scope(partial(Attempt, kernel.name, general, tuple(legal), tuple(profitable))):
            yield

    def launch(
        self, kernel: Kernel, groups: str, group_size: str, options: Mapping[str, str], nest: str, placed: str = _PLACED
    ) -> None:
        """Launches a kernel over `axes`. All values are formulas; `nest` gives the words of its `Nest`."""
        host, lowering = self.host, kernel.routine.lowering
        geometry, lowered = lowering.geometry, lowering.lowered
        team, parts = host(options.get("TEAM", "1")), host("parts" if "SPLIT" in options else "1")
        require_within(self.abilities, host, lowered, team, parts)
        settings = {}
        if kernel.forms:
            self.knob(kernel.name, "RANK", "1")
            fewest = "8 if size(slice(axes, 4, 8)) > 1 else rank if gpu and size(slice(axes, 1, 4)) == 1 else 4"
            settings = {"GPU": "gpu", "RANK": fewest}
        settings |= {"INDEX": "index", "GROUP": group_size, **options}
        chosen = [
            (f"BUILD_{kernel.name}", ONE),
            *((f"TYPE_{spelled(each.name)}", intrinsics.type_name(variable(each))) for each in lowering.type_variables),
            *((f"OPT_{spelled(each.name)}", each.host.value) for each in geometry.options),
            *((name, host(value)) for name, value in settings.items()),
        ]
        if Scalar.F64 not in self.abilities.missing_types and has_own(lowered, Scalar.F64):
            chosen.append(("USES_F64", host(uses(lowered, Scalar.F64))))
        words = f"({nest}, {placed}, fields)"
        partials = (WORKSPACE,) if "SPLIT" in options else ()
        may_fault = (
            TRUE if not lowered.interior_is_safe else host("not covers(box_0, extent)") if lowered.limits else FALSE
        )
        host.add(
            Enqueue(
                kernel.name,
                kernel.forms,
                kernel.schedule,
                tuple(chosen),
                host(groups),
                host(group_size),
                host("index"),
                tuple(host(each.host.value) for each in geometry.scalars),
                host(words),
                (*(WORKSPACE if tensor.role == "temp" else tensor.name for tensor in geometry.buffers), *partials),
                lowered.fault_messages,
                may_fault if lowered.fault_messages else FALSE,
            )
        )


def _reach(tensor: Tensor) -> Expr:
    return intrinsic("reach", tensor.shape, intrinsics.strides(tensor), intrinsics.offset(tensor))
