"""What every schedule starts from: one block and its lowerings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from opkiln.host.descriptions import label
from opkiln.host.tidying import factored
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import Comprehension, Expr, Index, Named, Symbol, Tensor, TypeTest, walk
from opkiln.ir.program import Block, Define, Op
from opkiln.ir.types import Type, TypeVariable
from opkiln.passes import sweep_index
from opkiln.passes.analysis.one_pass import OnePass, one_pass
from opkiln.passes.analysis.shapes import Shapes
from opkiln.schedules.abilities import Abilities
from opkiln.schedules.aliasing import in_place_inputs
from opkiln.schedules.lowering.blocks import lower_exactly, lower_fast
from opkiln.schedules.lowering.nodes import Access, Affine, Field, Lowered, OnlyIf, Position
from opkiln.schedules.lowering.products import Product, lower_products
from opkiln.schedules.lowering.rarity import deferred
from opkiln.schedules.lowering.static import is_function, needs, to_host
from opkiln.schedules.lowering.widening import widened
from opkiln.schedules.pieces import Pieces, pieces_of
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.geometry import Geometry, lay_out
from opkiln.schedules.routines.hooks import Hook
from opkiln.schedules.routines.lanes import Lanes
from opkiln.schedules.routines.placement import Pass, Placement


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

    def has_affine(self, affine: Affine) -> Expr:
        """The host condition under which a build uses an affine."""
        users = [node for node in self._conditions if isinstance(node, Access | Position) and node.affine == affine]
        return factored(to_host(build.any_of(self._conditions[node] for node in users)))

    @cached_property
    def passes(self) -> list[Pass]:
        return Placement(self.lowered).passes if self.lowered.shared else []

    @property
    def is_costly(self) -> Expr:
        """The host condition under which a build calls a function such as `exp`."""
        found = self._conditions.items()
        return factored(to_host(build.any_of(dict.fromkeys(need for node, need in found if is_function(node)))))

    @cached_property
    def type_variables(self) -> tuple[TypeVariable, ...]:
        types = [node.subject if isinstance(node, TypeTest) else node.type for node in walk(*self.lowered.roots)]
        return tuple(sorted({each for type_ in types for each in type_.variables}, key=lambda each: each.name))


@dataclass(frozen=True, eq=False)
class Routine:
    """A function that computes the block at one point. Several kernels may call it."""

    name: str
    lowering: Lowering
    lanes: Lanes
    body: Body
    # Whether it gives its value to the kernel instead of writing it.
    returns: bool
    # If it has one, the kernel computes its sums, and passes it the results.
    product: Product | None = None
    # If it has one, the kernel makes this read, and passes it each value that the read could give.
    looked_up: Access | None = None
    # If it has any, they are all its functions, and the kernel runs the loops.
    hooks: tuple[Hook, ...] = ()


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


@dataclass(frozen=True, kw_only=True)
class Framed(Kernel):
    """Its frame's `run` takes the `operands`, then the `local` arrays, and then the workspace if it `has_workspace`."""

    frame: str
    template: str
    variant: Mapping[str, object] = field(default_factory=dict)
    # What the frame's placeholders stand for.
    types: Mapping[str, Type] = field(default_factory=dict)
    operands: tuple[Field | Affine | Tensor | bool, ...] = ()
    # Each has a name, a type, and the frame's name for its length.
    local: tuple[tuple[str, Type, str], ...] = ()
    has_workspace: bool = False
    # Whether the frame also serves kernels that have none, and asks SPLIT which this is.
    may_split: bool = False
    # Otherwise, its planner sets SPLIT.
    always_splits: bool = True


@dataclass
class Stage:
    """One block. Schedules add their kernels here, fastest first."""

    op: Op
    block: Block
    # Goes before the names of its kernels.
    prefix: str
    reserved: frozenset[str]
    abilities: Abilities
    # The start and extent of the call's window, if the block is limited to it.
    window: tuple[Expr, Expr] | None
    in_repeat: bool
    kernels: list[Kernel] = field(default_factory=list)
    # The planner's `Split`, and where in the workspace a split kernel may leave its partial results.
    split: tuple[Expr, Expr] | None = None
    # The same for its `Cut`, and after that its `Packing`. No call needs these and the first, so they share its bytes.
    cut: tuple[Expr, Expr] | None = None
    packing: tuple[Expr, Expr] | None = None

    @cached_property
    def region(self) -> OnePass | None:
        """The block's parts, if one pass over its keys can compute it."""
        return one_pass(self.block, Shapes(self.op)) if self.abilities.regions else None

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
    def pieces(self) -> Pieces | None:
        """How the window bears on the block, if that stores an output at other subscripts than its indices."""
        stores = (store for store in self.block.stores if not isinstance(store.value, OnlyIf))
        is_whole = all(store.subscript is build.join(*self.block.indices) for store in stores)
        return None if self.window is None or is_whole else pieces_of(self.block, *self.window)

    @cached_property
    def boxes(self) -> dict[Index, tuple[Expr, Expr]]:
        """The start and extent of each parallel index."""
        if self.pieces:
            return self.pieces.boxes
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
    def box(self) -> tuple[Expr, Expr]:
        """The start and extent of the outer indices."""
        if self.window and not self.sweep and not self.pieces:
            return self.window
        start, extent = (build.join(*(self.boxes[index][part] for index in self.outer)) for part in (0, 1))
        return label("start", start, always=False), label("extent", extent, always=False)

    @cached_property
    def fast(self) -> Lowering:
        return self._lowering(lower_fast(self.block, self.sweep))

    @cached_property
    def exact(self) -> Lowering:
        window = self.boxes[self.sweep] if self.sweep and self.window else None
        return self._lowering(lower_exactly(self.block, self.sweep, window, self.pieces.masks if self.pieces else ()))

    @cached_property
    def products(self) -> tuple[Product, ...]:
        """The ways in which the contraction schedule can take the block."""
        found = () if self.sweep or self.pieces else lower_products(self.block, not self.abilities.counts_rounds)
        return tuple(each.with_parts(widened) for each in found) if self.abilities.pinned.get("INDEX") == 32 else found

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
        body = Body(lowering.lowered, lanes, returns, moving)
        return Routine(self.name(f"{suffix}_at"), lowering, lanes, body, returns)

    @property
    def repeatable(self) -> bool:
        """Whether computing a point again gives the same: the block reads nothing that it may write over."""
        return not any(self.is_rewritten(access.tensor, self.fast.geometry) for access in self.fast.reads)

    def is_rewritten(self, tensor: Tensor, geometry: Geometry) -> bool:
        return tensor in geometry.written or tensor.name in in_place_inputs(self.op)
