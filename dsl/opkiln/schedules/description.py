"""What an op's planner says of a block, and the kernels that it offers the block to.

The records and functions that are named here are those of `templates/python/schedules/`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from opkiln.host import functions, intrinsics
from opkiln.host.descriptions import CALL, TARGET, Label, Listing, invoke, is_blank, label
from opkiln.host.intrinsics import Intrinsic, intrinsic, item_size
from opkiln.host.naming import own_symbol
from opkiln.host.statements import Assign, For, Guard, SetMember, Statement
from opkiln.host.tidying import factored, is_zero
from opkiln.ir import build
from opkiln.ir.build import ONE
from opkiln.ir.expressions import FALSE, TRUE, Const, Expr, Symbol, Tensor, integer, string, walk
from opkiln.ir.types import INT, TRUTH, Scalar, variable
from opkiln.schedules.limits import has_looping_operation, has_own, uses
from opkiln.schedules.lowering.blocks import AXIS
from opkiln.schedules.lowering.nodes import Affine, Limit
from opkiln.schedules.lowering.spans import Spans
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.routines.names import spelled
from opkiln.schedules.stage import Kernel, Lowering, Stage

BLOCK = own_symbol("block", TRUE)
# By form, the knobs that every kernel has. Each is as small as the call allows, unless it is pinned higher.
_PROVED = {"any": {"INDEX": (32, 64)}, "cpu": {"INDEX": (32, 64)}, "gpu": {"INDEX": (32, 64), "RANK": (1, 4)}}


def truth(value: object) -> Expr:
    return Const(TRUTH, bool(value))


def stage_record(stage: Stage) -> Expr:
    return invoke("Stage", CALL, TARGET, string(stage.prefix))


class _NamedSpans(Spans):
    """A span that is needed twice is named after its value."""

    def __init__(self, extent: Expr, names: Mapping[object, str]) -> None:
        super().__init__(extent)
        self._names = names

    def of(self, node: Expr) -> Expr:
        span, name = super().of(node), self._names.get(getattr(node, "affine", node), "").removesuffix("_at")
        is_long = isinstance(span, Intrinsic) and span.name.startswith(("span", "reach"))
        return label(f"{name}_span", span, always=False) if name and is_long else span


def _unproved(spans: list[Expr], values: Expr) -> Expr:
    """The ends of the spans, but for those that fit 32 bits if the `values` do."""
    proved = {
        bound for value in build.items(values) for bound in (value, *[build.sub(value, ONE)] * (not value.vector))
    }
    ends = dict.fromkeys(build.items(build.join(*spans)))
    small = {end for end in ends if isinstance(end, Const) and abs(int(end.value)) < 1 << 31}
    return build.join(*(end for end in ends if end not in proved and end not in small and not _is_of_axis(end)))


def _is_of_axis(span: Expr) -> bool:
    """Whether it is that of an outer index, which the block's count bounds."""
    match span.value if isinstance(span, Label) else span:
        case Intrinsic(name="reach", operands=(_, steps, Const(value=0))):
            return [step for step in build.items(steps) if not is_zero(step)] == [ONE]
    return False


class Description:
    """One lowering of a stage's block, over a box of outer axes. `prefix` goes before the names of its variables."""

    def __init__(self, stage: Stage, lowering: Lowering, box: tuple[Expr, Expr] | None = None, prefix: str = ""):
        self.stage, self.lowering, self._prefix = stage, lowering, prefix
        self._start, self.extent = box or stage.box
        self._is_exact = lowering is not stage.fast and box is None
        self._statements: list[Statement] = []
        self._boxes = {limits: self.box(limits, name) for limits, name in lowering.geometry.boxes.items()}
        # What its kernels take for granted; and the fields of its `Block` that only some schedules need.
        self.guards: list[Guard] = []
        self.facts: dict[str, Expr] = {}
        self.spans: list[Expr] | None = None
        self.lanes: dict[Expr, Expr] = {}
        # Each is true if its kernel has taken the block. The fastest comes first.
        self.offers: list[Expr] = []

    def affine(self, affine: Affine) -> Expr:
        """An affine as a host vector, counted from the start of the box."""
        known = self.stage.fast if self._is_exact else self.lowering
        name = known.geometry.affines.get(affine) or f"general_{self.lowering.geometry.affines[affine]}"
        return label(self._prefix + name, self._shifted(affine), always=False)

    def _shifted(self, affine: Affine) -> Expr:
        return intrinsic("affine", affine.base, affine.steps, self._start)

    def box(self, limits: tuple[Limit, ...], name: str) -> Expr:
        """The part of the call's box in which the limits hold."""
        box = own_symbol(self._prefix + name.removeprefix("my_"), self.extent)
        whole = intrinsic("whole_box", self.extent)
        if limits and limits[0].count is not None:
            self._statements.append(Assign(box, whole))
            whole = box
        for limit in limits:
            narrowed = Assign(box, intrinsic("limit", whole, self._shifted(limit.affine)))
            self._statements.append(narrowed if limit.count is None else For(AXIS, limit.count, (narrowed,)))
            whole = box
        return box

    def assume_fast(self) -> None:
        """Adds what all kernels on the fast lowering need."""
        stage, lowered = self.stage, self.lowering.lowered
        self.guards += lowered.guards
        if stage.abilities.counts_rounds:
            self.facts["lanes_loop"] = has_looping_operation(lowered)
        tested = {getattr(node, "limits", None) for node in walk(*lowered.roots)}
        for limits, box in self._boxes.items():
            if limits in tested:
                self.guards.append(Guard(intrinsic("is_exact", box), "a subscript mixes several axes"))
        if stage.pieces:
            self.guards.append(Guard(stage.pieces.are_whole, "the window cuts an axis that is stored in pieces"))
        if stage.sweep and stage.window:
            ours, whole = stage.boxes[stage.sweep][1], stage.sweep.extent
            is_whole = build.apply("same" if whole.vector else "eq", ours, whole)
            self.guards.append(Guard(is_whole, f"the window cuts axis {stage.sweep.name}"))

    def offer(self, kernel: Kernel, function: str, *operands: Expr, false: Collection[str] = (), **named: Expr) -> None:
        """Adds a kernel, and the call that may choose it. `false` names what is never true in that function."""
        abilities = self.stage.abilities
        knobs = abilities.narrowed({form: {**each, **_PROVED[form]} for form, each in kernel.knobs.items()})
        if not knobs:
            return
        legal, profitable = list[str](), list[str]()
        assumed = [guard.otherwise for guard in self.guards if guard.condition is not TRUE]
        for kind, reason in functions.built_in().reasons(function, false):
            (profitable if kind == "prefer" else legal).extend(assumed if kind == "assume" else [reason])
        legal += ["its indices may need 64 bits"] * (kernel.forms and "INDEX" in abilities.pinned)
        reasons = "; ".join(dict.fromkeys((*legal, *profitable)))
        self.stage.kernels.append(replace(kernel, knobs=knobs, guard=f"unless {reasons}" if reasons else kernel.guard))
        self.offers.append(invoke(function, BLOCK, *operands, **named))

    def statements(self, known: dict[str, Expr]) -> list[Statement]:
        """Those that make the `Block`, or change one whose fields are `known`. These are brought up to date."""
        statements, fields = list(self._statements), self._fields()
        if known:
            changed = [name for name, value in fields.items() if known.get(name) is not value]
            changed = [name for name in changed if name in known or not is_blank(fields[name])]
            statements += [SetMember(BLOCK, name, fields[name]) for name in changed]
        else:
            required = [fields[name] for name in ("extent", "affines", "buffers")]
            named = {name: value for name, value in fields.items() if name not in ("extent", "affines", "buffers")}
            statements.append(Assign(BLOCK, invoke("Block", stage_record(self.stage), *required, **named)))
        known |= fields
        return statements

    def _fields(self) -> dict[str, Expr]:
        lowered, geometry = self.lowering.lowered, self.lowering.geometry
        tables = [intrinsic("table", CALL, table, integer(length)) for table, length in geometry.tables]
        values = build.join(*tables, *(each.host.value for each in geometry.integers))
        spans = (
            _NamedSpans(self.extent, lowered.names).computed_in(*lowered.roots) if self.spans is None else self.spans
        )
        may_fault = FALSE if lowered.interior_is_safe or not lowered.fault_messages else TRUE
        if may_fault is FALSE and lowered.fault_messages and lowered.limits:
            may_fault = build.apply("not", intrinsic("covers", self._boxes[lowered.limits], self.extent))
        fields = {
            "extent": self.extent,
            "affines": build.join(*map(self.affine, geometry.affines)),
            "buffers": Listing(INT, "Buffer", tuple(map(self._buffer, geometry.buffers))),
            "options": self._options(),
            "scalars": Listing(INT, "Scalars", tuple(each.host.value for each in geometry.scalars)),
            "values": values,
            "divisors": build.join(*geometry.divisors),
            "spans": _unproved(spans, values),
            "faults": Listing(INT, "Faults", (), lowered.fault_messages),
            "may_fault": may_fault,
        }
        # The general kernel has none of these.
        if not self._is_exact:
            fields["boxes"] = build.join(*self._boxes.values())
            fields["lengths"] = build.join(*(to_host(index.extent) for index in lowered.shared))
            guards = [guard for guard in self.guards if guard.condition is not TRUE]
            conditions, reasons = tuple(each.condition for each in guards), tuple(each.otherwise for each in guards)
            fields["assumes"] = Listing(INT, "Guards", conditions, reasons)
        if self.lowering is self.stage.fast:
            fields |= {"item": item_size(self.lowering.writes[0].type), "sweeps": truth(lowered.sweep)}
        return fields | self.facts

    def _buffer(self, tensor: Tensor) -> Expr:
        name = [Listing(INT, "BufferName", (), (tensor.name,))] * (tensor.role != "temp")
        changes = self.stage.is_rewritten(tensor, self.lowering.geometry)
        return invoke("changed" if changes else "unchanged", Symbol(INT, tensor.name), *name)

    def _options(self) -> Expr:
        lowering, lowered = self.lowering, self.lowering.lowered
        options = {
            f"TYPE_{spelled(each.name)}": intrinsics.type_name(variable(each)) for each in lowering.type_variables
        }
        options |= {f"OPT_{spelled(each.name)}": each.host.value for each in lowering.geometry.options}
        if Scalar.F64 not in self.stage.abilities.missing_types and has_own(lowered, Scalar.F64):
            options["USES_F64"] = factored(uses(lowered, Scalar.F64))
        return Listing(INT, "Options", tuple(options.values()), tuple(options))
