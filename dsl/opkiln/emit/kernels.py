"""Prepares what the kernel templates lay out: one file for each op, and the prelude."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from functools import lru_cache

from jinja2 import Environment

from opkiln.emit.c_types import TypeNames, rows
from opkiln.emit.dialects import Dialect
from opkiln.emit.glsl_blocks import StorageBlock, block_names, storage_blocks
from opkiln.emit.text import comment, string_name
from opkiln.ir.expressions import Const, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import ValueParameter
from opkiln.ir.types import TRUTH
from opkiln.kernel.names import Reserved, spelled
from opkiln.schedules.planner import Scheduled
from opkiln.schedules.stage import Kernel, Lowering, Routine, Stage

# The variables that the skeletons and the prelude's macros put in a routine's way.
_LOCALS = """
    g p geometry nest live interior team due slot status token workspace tile start stop row rows group part parts
    size teams item member number first stride scratch corner width height along values round lane column columns
    left top block next at own vectors whole staged turn length table code codes layer
    Geometry Nest Point Form Box Reach Divisor Slot Team Stack Offset ix
"""
# Of those, the ones that a routine's own variables could hide.
_IN_ROUTINES = "g p nest live interior team due slot status token Geometry Point Team Offset ix"


@dataclass(frozen=True)
class FactorText:
    side: str
    type: str
    forms: dict[str, bool]
    lines: list[str]


@dataclass(frozen=True)
class ReadText:
    type: str
    buffer: str
    form: str


@dataclass(frozen=True)
class RoutineText:
    name: str
    along: str
    teamed: bool
    passes: int
    returns: str | None
    lines: list[str]
    # How many of them, at the start, hold for several vectors; and whether those may follow along axis 0.
    steady_lines: int
    runs: bool
    kernels: list[Kernel]
    factors: list[FactorText]
    looked_up: ReadText | None


@dataclass(frozen=True)
class Section:
    """The kernels that take one geometry."""

    title: str
    types: list[str]
    members: list[tuple[str, list[str]]]
    tables: list[tuple[str, int]]
    parameters: list[str]
    arguments: list[str]
    # How many of those are buffers. The rest are for reporting faults.
    buffers: int
    interior: str | None
    sweeps: bool
    output: str
    output_type: str
    output_form: str
    routines: list[RoutineText]
    kernels: list[Kernel]
    # For a language without pointers: the storage blocks, and the one that `output` is in.
    blocks: list[StorageBlock]
    output_block: str
    repeatable: bool


def prelude(templates: Environment, dialect: Dialect) -> str:
    return templates.get_template(dialect.template("prelude")).render(dialect.tables)


@lru_cache(maxsize=4)
def reserved_names(prelude_text: str, keywords: str) -> Reserved:
    code = re.sub(r"//.*", "", prelude_text)
    used = {*re.findall(r"(\w+)\(", code), *re.findall(r"#define (\w+)", code), *(row.tag for row in rows())}
    used |= {*keywords.split(), *_IN_ROUTINES.split(), *ELEMENTWISE, "clamp", "clz"}
    return Reserved(frozenset(used), frozenset(used | set(_LOCALS.split())))


def kernel_file(templates: Environment, dialect: Dialect, scheduled: Scheduled, spec: str) -> str:
    op = scheduled.op
    sections = [
        _section(dialect, stage, lowering, number, len(scheduled.stages))
        for number, stage in enumerate(scheduled.stages, start=1)
        for lowering in dict.fromkeys(kernel.routine.lowering for kernel in stage.kernels)
    ]
    signature = textwrap.wrap(op.signature, 112, subsequent_indent="    ")
    heading = [comment(line) for line in (*signature, *(("", *op.doc.splitlines()) if op.doc else ()))]
    lowerings = [kernel.routine.lowering for stage in scheduled.stages for kernel in stage.kernels]
    choices = [choice for each in op.parameters if isinstance(each, ValueParameter) for choice in each.choices]
    literals = [
        node.value
        for each in lowerings
        for node in walk(*each.lowered.roots)
        if isinstance(node, Const) and isinstance(node.value, str)
    ]
    options = [("BUILD_<kernel>=1", "which kernel to build")]
    variables = dict.fromkeys((*op.type_variables, *(each for one in lowerings for each in one.type_variables)))
    options += [(f"TYPE_{spelled(each.name)}", " | ".join(map(str, each.domain))) for each in variables]
    for name, values in option_values(scheduled).items():
        names = [string_name(each) if isinstance(each, str) else str(int(each)) for each in values]
        options.append((f"OPT_{spelled(name)}", " | ".join(names) or "an integer"))
    strings = list(dict.fromkeys(map(string_name, (*choices, *literals))))
    template = templates.get_template(dialect.template("op"))
    return template.render(spec=comment(spec), heading=heading, options=options, strings=strings, sections=sections)


def option_values(scheduled: Scheduled) -> dict[str, tuple[str | bool, ...]]:
    """The build options that come from the op's parameters, with their values; none are listed for an integer."""
    choices = {each.name: each.choices for each in scheduled.op.parameters if isinstance(each, ValueParameter)}
    options = [
        each for stage in scheduled.stages for each in (*stage.fast.geometry.options, *stage.exact.geometry.options)
    ]
    return {each.name: (False, True) if each.type == TRUTH else choices.get(each.name, ()) for each in options}


def _section(dialect: Dialect, stage: Stage, lowering: Lowering, number: int, stages: int) -> Section:
    geometry, lowered, types = lowering.geometry, lowering.lowered, dialect.type_names()
    kernels = [kernel for kernel in stage.kernels if kernel.routine.lowering is lowering]
    parameters = [
        f"__global {'const ' * (tensor not in geometry.written)}{types(tensor.type)} *restrict {name}"
        for tensor, name in geometry.buffers.items()
    ]
    arguments = list(geometry.buffers.values())
    if lowered.fault_messages:
        parameters += ["__global uint *status", "const uint token"]
        arguments += ["status", "token"]
    output = lowered.writes[0].place
    routines = [
        _routine(dialect, types, routine, [kernel for kernel in kernels if kernel.routine is routine])
        for routine in dict.fromkeys(kernel.routine for kernel in kernels)
    ]
    tables = [(name, length) for (_, length), name in geometry.tables.items()]
    members = [
        ("Slot", geometry.scalars.values()),
        ("Product" if routines[0].factors else "Nest", ["nest"]),
        ("Form", geometry.forms.values()),
        ("Box", geometry.boxes.values()),
        ("Reach", geometry.reaches.values()),
        ("Divisor", geometry.divisors.values()),
        ("ix", [f"{name}[{length}]" for name, length in tables]),
        ("ix", geometry.integers.values()),
    ]
    written = ", ".join(comment(tensor.name) for tensor in geometry.buffers if tensor in geometry.written)
    by_whom = "fast kernels" if lowering is stage.fast else f"{kernels[0].schedule} kernel"
    title = f"Stage {number}: " * (stages > 1) + f"{written}, by the {by_whom}"
    return Section(
        title,
        types.definitions,
        [(type_, list(names)) for type_, names in members if names],
        tables,
        parameters,
        arguments,
        len(geometry.buffers),
        geometry.boxes.get(lowered.limits),
        lowered.sweep is not None,
        geometry.buffers[output.tensor],
        types(output.type),
        geometry.forms[output.form],
        routines,
        kernels,
        storage_blocks(geometry, any(each.schedule == "split" for each in kernels), bool(lowered.fault_messages)),
        block_names(geometry)[geometry.buffers[output.tensor]],
        stage.repeatable,
    )


def _routine(dialect: Dialect, types: TypeNames, routine: Routine, kernels: list[Kernel]) -> RoutineText:
    geometry, lowered, along = routine.lowering.geometry, routine.lowering.lowered, routine.lanes.along
    body, read = routine.body, routine.looked_up
    lines = dialect.printer(types, "EACH_VECTOR" if along == "shared" else "EACH_STEP", geometry).lines
    source = ReadText(types(read.type), geometry.buffers[read.tensor], geometry.forms[read.form]) if read else None
    return RoutineText(
        name=routine.name,
        along=along,
        teamed=bool(lowered.shared),
        passes=body.passes,
        returns=types(lowered.writes[0].place.type, along != "none") if routine.returns else None,
        lines=lines(body.statements),
        steady_lines=len(lines(body.statements[: body.steady])),
        runs=bool(body.steady and routine.lanes.steady),
        kernels=kernels,
        factors=[
            FactorText(each.side, types(each.type), dict(each.forms), lines(each.body.statements))
            for each in routine.factors
        ],
        looked_up=source,
    )
