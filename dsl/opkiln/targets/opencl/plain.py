"""One call's kernels as plain OpenCL C, with its types, options, knobs and sizes folded in."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jinja2 import Environment

from opkiln.ir.types import Scalar
from opkiln.schedules.kernels import build_kernels
from opkiln.schedules.planner import Scheduled
from opkiln.targets.opencl.builds import facts_of
from opkiln.targets.opencl.folded import Definitions, FoldedPrinter
from opkiln.targets.text import comment
from opkiln.tile import build, nodes, shortcuts
from opkiln.tile.folding import fold
from opkiln.tile.geometry import Leaf, unpacked
from opkiln.tile.library import Library
from opkiln.tile.nodes import Expr, Function, Kernel, Literal, Variable
from opkiln.tile.types import Buffer, Value, substituted
from opkiln.tile.verifier import verify
from opkiln_runtime.abi import WORKSPACE, Launch

# Plain source has each primitive in its portable form.
_PORTABLE = {"TUNED": 0, "PTX": 0, "MMA": 0, "WGMMA": 0, "SUB_GROUPS": 0, "SHADER": 0}
# A build with more geometries than this is printed once, with parameters for the numbers that differ.
_MOST_COPIES = 4
_MOST_LISTED = 12
_FORMATS = {Scalar.F32: "<f", Scalar.F64: "<d", Scalar.I32: "<i", Scalar.I64: "<q", Scalar.U32: "<I", Scalar.U64: "<Q"}
# What stands for the status word among a run's arguments.
STATUS = "$status"


@dataclass(frozen=True)
class Run:
    """A launch. An argument is a tensor's name, `WORKSPACE`, `STATUS`, or a number with its type's name."""

    kernel: str
    groups: int
    group_size: int
    arguments: tuple[str | tuple[str, float], ...]


@dataclass(frozen=True)
class Plain:
    source: str
    runs: tuple[Run, ...]


def plain_source(
    templates: Environment, scheduled: Scheduled, launches: Sequence[Launch], local_bytes: int | None = None
) -> Plain:
    library = Library(templates, _PORTABLE, to_fold=True)
    names = {launch.name.removesuffix("_cpu").removesuffix("_gpu") for launch in launches}
    stages = (stage for stage in scheduled.stages if any(each.name in names for each in stage.kernels))
    kernels = {each.entry.name: each for own in build_kernels(stages, library) for each in own}
    builds: dict[tuple[str, ...], list[Launch]] = {}
    for launch in launches:
        builds.setdefault(launch.options, []).append(launch)
    definitions, runs = Definitions(templates), dict[int, Run]()
    for own in builds.values():
        kernel = kernels[own[0].name.removesuffix("_cpu").removesuffix("_gpu")]
        alike: dict[bytes, list[Launch]] = {}
        for launch in own:
            alike.setdefault(launch.geometry, []).append(launch)
        for group in alike.values() if len(alike) <= _MOST_COPIES else [own]:
            made = _Build(kernel, library, scheduled, group).printed(definitions, local_bytes)
            runs |= dict(zip(map(id, group), made, strict=True))
    ordered = tuple(runs[id(launch)] for launch in launches)
    source = templates.get_template("opencl/plain.cl.j2").render(
        pieces=[*definitions.texts, *[_listing(ordered)] * bool(ordered)],
        uses_f64=any("double" in each for each in definitions.texts),
    )
    return Plain(source, ordered)


def _listing(runs: Sequence[Run]) -> str:
    lines = []
    for run in runs[:_MOST_LISTED]:
        arguments = (each.lstrip("$") if isinstance(each, str) else str(each[1]) for each in run.arguments)
        lines.append(
            comment(f"// Launch {run.kernel}({', '.join(arguments)}) on {run.groups} work-groups of {run.group_size}.")
        )
    more = len(runs) - _MOST_LISTED
    return "\n".join([*lines, *[f"// And {more} more launches."] * (more > 0)])


class _Build:
    """Launches of one kernel, with the same build options."""

    def __init__(self, kernel: Kernel, library: Library, scheduled: Scheduled, launches: Sequence[Launch]) -> None:
        self._kernel, self._library, self._launches = kernel, library, launches
        spans = {
            "group_number": (0, max(each.groups for each in launches) - 1),
            "group_count": (min(each.groups for each in launches), max(each.groups for each in launches)),
            "item_number": (0, launches[0].group_size - 1),
        }
        self._facts = replace(facts_of(scheduled, kernel, launches[0].options, _PORTABLE), spans=spans)
        self._options = self._facts.options
        # The numbers that differ among the launches.
        self._differing: dict[Variable, list[float]] = {}

    def printed(self, definitions: Definitions, local_bytes: int | None) -> list[Run]:
        entry, first = self._kernel.entry, self._launches[0]
        geometry, _ = unpacked(self._kernel.geometry, self._options["INDEX"] // 8, self._leaf)
        given: dict[Variable, Variable] = {each: self._parameter(each) for each in entry.parameters[1:]}
        # The status word is 0 at first, so that a failed read leaves its number there, from 1.
        arguments = [each if isinstance(each.type, Buffer) else Literal(each.type, 1) for each in given.values()]
        body = fold(self._kernel, self._library.shared, self._facts, [geometry, *arguments])
        used = set(nodes.expressions(body))
        buffers = {new: self._kernel.tensors.get(old, STATUS) for old, new in given.items() if new in used}
        numbers = {each: values for each, values in self._differing.items() if each in used}
        verify(first.name, body, numbers, self._options["VEC"], local_bytes)
        notes = [*entry.comments]
        if shared := [each.name for each, name in buffers.items() if name == WORKSPACE and each.name != "workspace"]:
            notes.append(f"Pass the workspace for {' and '.join(shared)}.")
        if STATUS in buffers.values():
            notes += [
                f"It sets a status of 0 to {number} for: {fault.splitlines()[0]}"
                for number, fault in enumerate(first.faults, 1)
            ]
        function = Function(first.name, "part", (*buffers, *numbers), None, body, comments=tuple(map(comment, notes)))
        name = FoldedPrinter(definitions, self._options).kernel(function, first.group_size)
        return [
            Run(
                name,
                launch.groups,
                launch.group_size,
                (*buffers.values(), *((build.describe(each.type), values[number]) for each, values in numbers.items())),
            )
            for number, launch in enumerate(self._launches)
        ]

    def _parameter(self, variable: Variable) -> Variable:
        return Variable(variable.name, build.resolved(variable.type, self._facts.types, "one"))

    def _leaf(self, leaf: Leaf) -> Expr:
        type_ = Value(substituted(leaf.type.scalar, self._facts.types))
        values = [_number(launch.geometry, leaf.offset, type_.scalar.table[0]) for launch in self._launches]
        if len(set(map(repr, values))) == 1:
            return shortcuts.literal(type_, values[0], leaf.name if leaf.is_own else "")
        variable = Variable(leaf.name, type_, named=True)
        self._differing[variable] = values
        return variable


def _number(geometry: bytes, offset: int, scalar: Scalar) -> float:
    if scalar in _FORMATS:
        return struct.unpack_from(_FORMATS[scalar], geometry, offset)[0]  # type: ignore[no-any-return]
    return int.from_bytes(
        geometry[offset : offset + scalar.bits // 8], "little", signed=scalar.signed and scalar.kind != "float"
    )
