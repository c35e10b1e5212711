"""Builds a stage's kernels in the tile IR: each is an op's routines, inside the frame of its schedule."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from opkiln.ir.expressions import Tensor
from opkiln.ir.types import Scalar, Type, derive, fixed
from opkiln.schedules import stage as planned
from opkiln.schedules.lowering.factors import SIDES
from opkiln.schedules.lowering.nodes import Affine, Field
from opkiln.schedules.recurrences.lowering import RecurrenceLowering
from opkiln.schedules.recurrences.routine import RecurrenceBuilder
from opkiln.schedules.routines import products
from opkiln.schedules.routines.functions import Fns, RoutineBuilder
from opkiln.schedules.routines.records import Records
from opkiln.schedules.stage import Framed, Lowering, Routine, Stage
from opkiln.schedules.stencils.lowering import StencilLowering
from opkiln.schedules.stencils.routine import stencil_hooks
from opkiln.tile import build, types
from opkiln.tile.library import Library
from opkiln.tile.nodes import Array, Do, Expr, Function, Kernel, Let, Literal, Record, Variable
from opkiln.tile.reading import Module
from opkiln.tile.types import Buffer, Value, of_spec
from opkiln_runtime.abi import WORKSPACE

_SLOT = Value(fixed(Scalar.U64))


@dataclass(frozen=True)
class _Built:
    """A routine's functions, by the names that frames know them by."""

    hooks: dict[str, Function]
    # The size of each state of two parts that a team shares.
    pair_bytes: list[Expr]


def build_kernels(stages: Iterable[Stage], library: Library) -> list[list[Kernel]]:
    """Those of each of an op's stages."""
    fns: Fns = {}
    return [list(map(_Builder(stage, library, fns).kernel, stage.kernels)) for stage in stages]


class _Builder:
    def __init__(self, stage: Stage, library: Library, fns: Fns) -> None:
        self._stage, self._library, self._shared, self._fns = stage, library, library.shared, fns
        self._records: dict[Lowering, Records] = {}
        self._routines: dict[Routine, _Built] = {}

    def kernel(self, kernel: planned.Kernel) -> Kernel:
        routine = kernel.routine
        lowering = routine.lowering
        if lowering not in self._records:
            nest = "Product" if routine.product else "Nest"
            self._records[lowering] = Records(self._shared, lowering.lowered, lowering.geometry, nest)
        if routine not in self._routines:
            self._routines[routine] = self._routine(routine, self._records[lowering])
        entry = _Entry(kernel, routine, self._records[lowering], self._routines[routine], self._library)
        if isinstance(kernel, Framed):
            return entry.framed(kernel)
        match kernel.schedule:
            case "general":
                return entry.general()
            case "map" | "stencil":
                return entry.map(self._stage.repeatable)
            case "transpose":
                return entry.transpose()
            case "lookup":
                return entry.lookup()
            case "short_rows":
                return entry.short_rows()
            case "contraction" | "units":
                return entry.contraction()
            case "taps":
                return entry.taps()
            case "recurrence":
                return entry.recurrence()
        return entry.teams()

    def _routine(self, routine: Routine, records: Records) -> _Built:
        if routine.hooks:
            builders = ((each, RoutineBuilder(self._shared, records, each.body, self._fns)) for each in routine.hooks)
            return _Built({each.name: builder.hook(each) for each, builder in builders}, [])
        if isinstance(routine.lowering, StencilLowering):
            return _Built(stencil_hooks(self._shared, records, routine.lowering, self._fns), [])
        if isinstance(routine.lowering, RecurrenceLowering):
            return _Built(
                {"compute": RecurrenceBuilder(self._shared, records, routine.lowering, self._fns).function()}, []
            )
        lowered, along, body = routine.lowering.lowered, routine.lanes.along, routine.body
        stages_rows = any(each.routine is routine and each.schedule == "short_rows" for each in self._stage.kernels)
        builder = RoutineBuilder(self._shared, records, body, self._fns, stages_rows)
        hooks: dict[str, Function] = {}
        parameters = [builder.p, *[builder.live] * (along == "outer")]
        if routine.looked_up:
            parameters = [Variable("element", Value(of_spec(routine.looked_up.type)))]
            builder.given["element_"] = parameters[0]
        elif routine.product:
            parameters += products.sums_given(builder, routine.product)
            for_units = any(each.routine is routine and each.schedule == "units" for each in self._stage.kernels)
            hooks |= products.hooks(self._shared, records, routine.product, routine.lanes, self._fns, for_units)
        elif lowered.limits:
            parameters.append(builder.interior)
        if lowered.shared:
            parameters.append(builder.team)
        if body.steady:
            parameters += [builder.coarsening, *[builder.vectors] * bool(routine.lanes.steady)]
        hooks["compute"] = builder.function("compute", parameters, _purpose(routine))
        return _Built(hooks, builder.pair_bytes)


def _purpose(routine: Routine) -> str:
    written = ", ".join(dict.fromkeys(write.place.tensor.name for write in routine.lowering.lowered.writes))
    if routine.looked_up:
        return f"What {written} is for one element of {routine.looked_up.tensor.name}."
    if routine.product:
        return f"Writes {written}, given the sums for `live` points from p on."
    verb = "Gives" if routine.returns else "Writes"
    if routine.lanes.along == "outer":
        return (
            f"{verb} {written} for `live` points from p on"
            + ", which share their subscripts" * bool(routine.lanes.steady)
            + "."
        )
    return (
        f"{verb} {written} at the point p"
        + ", with vectors along its long loops" * (routine.lanes.along == "shared")
        + "."
    )


class _Entry:
    """Calls a frame's `run`, with what that takes beyond the geometry and the buffers."""

    def __init__(
        self, kernel: planned.Kernel, routine: Routine, records: Records, built: _Built, library: Library
    ) -> None:
        self._kernel, self._routine, self._records, self._built, self._library = (
            kernel,
            routine,
            records,
            built,
            library,
        )
        lowered = routine.lowering.lowered
        self._interior, place = bool(lowered.limits), lowered.writes[0].place
        self._result = of_spec(place.type)
        self._types = {"Result": self._result}
        self._buffers = {name: Variable(name, type_) for name, type_ in _record(records.data).members.items()}
        self._output = [self._buffers[records.geometry.buffers[place.tensor]], records.affine(place.affine)]
        self._opening: list[Let] = []
        self._name = ""

    def general(self) -> Kernel:
        routine = self._routine
        flags = {"lanes": routine.lanes.along != "none", "returns": routine.returns, "coarsened": routine.body.steady}
        frame = self._frame("general", **flags, interior=self._interior, team=bool(routine.lowering.lowered.shared))
        return self._calling(frame, *self._output * routine.returns, VEC=1, GPU=0, TEAM=1)

    def map(self, repeatable: bool) -> Kernel:
        routine, coarsened = self._routine, self._routine.body.steady
        runs = coarsened and bool(routine.lanes.steady)
        frame = self._frame(
            "map",
            returns=routine.returns,
            coarsened=coarsened,
            runs=runs,
            interior=self._interior,
            repeatable=repeatable,
        )
        return self._calling(frame, *self._output * routine.returns)

    def taps(self) -> Kernel:
        lowering = self._routine.lowering
        assert isinstance(lowering, StencilLowering)
        self._name = "taps" + f"_{lowering.rows}_rows" * (lowering.rows > 1)
        return self._calling(self._library.frame(self._name, "taps", together=lowering.rows))

    def transpose(self) -> Kernel:
        frame = self._frame("transpose", interior=self._interior)
        return self._calling(frame, *self._output, self._local("tile", self._result, frame.value("TILE_LENGTH")))

    def lookup(self) -> Kernel:
        frame, records, read = self._frame("lookup"), self._records, self._routine.looked_up
        assert read is not None
        self._types["Element"] = of_spec(read.type)
        source = (
            self._buffers[records.geometry.buffers[read.tensor]],
            records.affine(read.affine),
            records.reach(read.tensor),
        )
        return self._calling(
            frame, *self._output, *source, self._local("table", self._result, frame.value("TABLE_LENGTH"))
        )

    def short_rows(self) -> Kernel:
        frame = self._frame("short_rows", interior=self._interior)
        staged = self._local("staged", self._result, frame.value("STAGED_LENGTH"))
        return self._calling(frame, *self._output, staged, STAGED=1)

    def teams(self) -> Kernel:
        shared, routine, split = self._library.shared, self._routine, self._kernel.schedule == "split"
        columns = routine.lanes.along != "shared"
        frame = self._frame("teams", columns=columns, split=split, interior=self._interior)
        # A slot holds any one number, and most pairs.
        wide = build.any_of(
            *(build.binary("gt", each, build.integer(8)) for each in dict.fromkeys(self._built.pair_bytes))
        )
        factors = [
            shared.value("GROUP"),
            *[shared.value("VEC")] * columns,
            build.select(wide, build.integer(2), build.integer(1)),
        ]
        scratch = self._local("scratch", _SLOT.scalar, reduce(lambda a, b: build.binary("mul", a, b), factors))
        if not split:
            return self._calling(frame, scratch)
        nest = build.member(self._records.g, "nest")
        parts = build.member(nest, "parts")
        if routine.lowering.lowered.sweep is None:
            # The last launch only has to combine the parts and write.
            early = build.binary("lt", build.member(nest, "phase"), build.integer(routine.body.passes))
            parts = build.select(early, parts, build.integer(1))
        return self._calling(frame, scratch, Variable("workspace", Buffer(_SLOT)), parts, SPLIT=1)

    def contraction(self) -> Kernel:
        product, records = self._routine.product, self._records
        assert product is not None
        schedule = self._kernel.schedule
        self._name = f"{schedule} {products.factors_frame(self._library, product, schedule == 'units')}"
        frame = self._library.frame(self._name, schedule)
        factor = of_spec(product.type)
        self._types |= {"Factor": factor, "Sum": derive(_summed, factor)}
        affines = Variable("affines", frame.record("Affines"))
        listed = [records.affine(affine) for side in (0, 1) for affine in product.affines(side)]
        self._opening.append(Let(affines, build.make(frame.record("Affines"), listed)))
        if schedule == "units":
            staged = self._local("tiles", fixed(Scalar.U32), frame.value("TILES_LENGTH"))
            return self._calling(frame, affines, staged, Variable("workspace", Buffer(_SLOT)))
        tiles = (
            self._local(f"{side}_tile", self._types["Sum"], frame.value(f"{side.upper()}_LENGTH")) for side in SIDES
        )
        cuts = any("CUTS" in each for each in self._kernel.knobs.values())
        workspace = Variable("workspace", Buffer(_SLOT)) if cuts else Literal(Buffer(_SLOT), 0)
        return self._calling(frame, affines, *tiles, workspace)

    def recurrence(self) -> Kernel:
        lowering = self._routine.lowering
        assert isinstance(lowering, RecurrenceLowering)
        frame = self._frame("recurrence", local=lowering.state_bytes is not None)
        if lowering.state_bytes is None:
            return self._calling(frame)
        state = Variable("state", Array(_SLOT.at("many"), frame.value("STATE"), "local"), mutable=True)
        self._opening.append(Let(state))
        return self._calling(frame, state)

    def framed(self, kernel: Framed) -> Kernel:
        self._name = kernel.frame
        frame = self._library.frame(kernel.frame, kernel.template, **kernel.variant)
        self._types = {name: of_spec(type_) for name, type_ in kernel.types.items()}
        local = [self._local(name, of_spec(type_), frame.value(length)) for name, type_, length in kernel.local]
        operands = [*map(self._operand, kernel.operands), *local]
        if kernel.has_workspace:
            splits = int(kernel.may_split) if kernel.always_splits else None
            return self._calling(frame, *operands, Variable("workspace", Buffer(_SLOT)), SPLIT=splits)
        return self._calling(frame, *operands, *[Literal(Buffer(_SLOT), 0)] * kernel.may_split)

    def _operand(self, operand: Field | Affine | Tensor | bool) -> Expr:
        if isinstance(operand, bool):
            return Literal(types.TRUTH, operand)
        if isinstance(operand, Tensor):
            return self._buffers[self._records.geometry.buffers[operand]]
        return self._records.field(operand) if isinstance(operand, Field) else self._records.affine(operand)

    def _frame(self, template: str, **flags: bool) -> Module:
        self._name = "_".join([template, *(name for name, holds in flags.items() if holds)])
        return self._library.frame(self._name, template, **flags)

    def _local(self, name: str, item: Type, length: Expr) -> Variable:
        self._opening.append(Let(Variable(name, Array(Value(item), length, "local"), mutable=True)))
        return self._opening[-1].variable

    def _calling(self, frame: Module, *operands: Expr, **fixed_options: int | None) -> Kernel:
        records, buffers = self._records, list(self._buffers.values())
        named = {
            name: type_
            for name, type_ in self._types.items()
            if frame.owner(name) and (name != "Result" or self._output[0] in operands)
        }
        binding = types.bind(tuple(map(types.placeholder, named)), tuple(named.values()))
        data = build.make(_record(records.data), buffers)
        call = build.call(frame.function("run"), records.g, data, *operands, binding=binding)
        # A split kernel's last buffer is the workspace.
        count = len(records.geometry.buffers)
        extra = [
            each
            for each in operands
            if isinstance(each, Variable) and isinstance(each.type, Buffer) and each not in buffers
        ]
        parameters = (records.g, *buffers[:count], *extra, *buffers[count:])
        entry = Function(
            self._kernel.name, "part", parameters, None, (*self._opening, Do(call)), comments=(self._kernel.purpose,)
        )
        given = {"SPLIT": 0, "STAGED": 0, **fixed_options}
        options = {name: value for name, value in given.items() if value is not None}
        names = (WORKSPACE if each.role == "temp" else each.name for each in records.geometry.buffers)
        tensors = dict(zip(buffers, names, strict=False)) | dict.fromkeys(extra, WORKSPACE)
        return Kernel(
            entry, _record(records.data), tensors, self._kernel.forms, self._name, self._built.hooks, binding, options
        )


def _record(variable: Variable) -> Record:
    assert isinstance(variable.type, Record)
    return variable.type


def _summed(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "float" else types.unsigned(scalar)
