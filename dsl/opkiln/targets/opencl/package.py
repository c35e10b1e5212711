"""The OpenCL C of a package: a file for each op, the frames that those include, and the prelude."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from jinja2 import Environment

from opkiln.schedules.kernels import build_kernels
from opkiln.schedules.planner import Scheduled
from opkiln.targets import headings
from opkiln.targets.files import KernelFiles, Piece
from opkiln.targets.opencl.generic import GenericPrinter
from opkiln.targets.opencl.prelude import Prelude, declaration
from opkiln.targets.opencl.primitives import Primitives
from opkiln.targets.opencl.printer import KEYWORDS
from opkiln.targets.opencl.spelling import ALL
from opkiln.targets.text import comment, string_name
from opkiln.targets.type_names import TypeNames, tag
from opkiln.targets.wrapping import wrapped
from opkiln.tile import nodes
from opkiln.tile.library import OPERATIONS, Library
from opkiln.tile.nodes import Function, Kernel
from opkiln.tile.reading import Module
from opkiln.tile.types import Binding, Buffer, Value

# The prelude's and the frames' own types, and what every kernel file defines.
_TAKEN = "ix Offset Result Element Factor Sum Geometry Buffers run compute left_factor right_factor Dot Real"
_TAKEN += " compute_inside"


class Packager:
    """If the package has only one `form`, its kernels say nothing of the other."""

    def __init__(self, templates: Environment, form: str | None = None) -> None:
        fixed = {"SHADER": 0} | ({"GPU": int(form == "gpu")} if form else {})
        self._templates, self._library = templates, Library(templates, fixed, to_fold=False)
        plain = (name for module in self._library.modules for name in module.names if name not in OPERATIONS)
        called = {name for name in plain if not self._library.is_generic(name)}
        self.reserved = frozenset({*KEYWORDS, *_TAKEN.split(), *map(tag, ALL), *called})
        self._prelude = Prelude(templates, self._library, Primitives(templates), self.reserved)
        self._frame = cache(self._frame_files)
        self._frame_needs = cache(self._find_frame_needs)

    def prelude(self, pieces: Iterable[Piece]) -> str:
        return self._prelude.text(pieces)

    def files(self, scheduled: Scheduled, spec: str) -> KernelFiles:
        stages = build_kernels(scheduled.stages, self._library)
        kernels = [kernel for stage in stages for kernel in stage]
        hooks = list(dict.fromkeys(hook for kernel in kernels for hook in kernel.hooks.values()))
        names = TypeNames()
        sections = [
            self._section(own, f"Stage {number}: " * (len(stages) > 1), len(_grouped(stage, "geometry")) > 1, names)
            for number, stage in enumerate(stages, start=1)
            for own in _grouped(stage, "geometry")
        ]
        outlined = [each for each in nodes.callees(hooks, self._library.has) if each.stays]
        functions = [self._outlined(each, kernels, names) for each in outlined]
        strings = list(map(string_name, headings.strings(scheduled, hooks)))
        own_types = [each for each in names.definitions if each not in names.common]
        source = self._templates.get_template("opencl/op.cl.j2").render(
            spec=comment(spec),
            heading=headings.heading(scheduled),
            options=headings.option_lines(scheduled),
            definitions=wrapped([*[f"enum {{ {', '.join(strings)} }};"] * bool(strings), *own_types]),
            functions=functions,
            sections=sections,
        )
        pieces = set[Piece]().union(
            *map(self._prelude.needs, hooks), *(self._frame_needs(each.frame, each.types) for each in kernels)
        )
        pieces |= {Piece((-1,), "The specs' type variables, and their wide types", each) for each in names.common}
        frames = {path: text for each in kernels for path, text in self._frame(each.frame).items()}
        return KernelFiles(source, frames, frozenset(pieces))

    def _outlined(self, function: Function, kernels: Sequence[Kernel], names: TypeNames) -> str:
        users = [each for each in kernels if function in nodes.callees(each.hooks.values(), self._library.has)]
        text = GenericPrinter(self.reserved, names).definition(function)
        return text if len(users) == len(kernels) else f"{_condition(users)}\n{text}\n#endif"

    def _section(self, kernels: list[Kernel], stage: str, has_twin: bool, names: TypeNames) -> dict[str, object]:
        first, printer = kernels[0], GenericPrinter(self.reserved, names)
        written = ", ".join(
            name
            for name, type_ in first.buffers.members.items()
            if isinstance(type_, Buffer) and type_.writable and name != "status"
        )
        by_whom = ", by the fast kernels" if len(kernels) > 1 else f", by {first.entry.name}"
        hooks = [hook for kernel in kernels for hook in kernel.hooks.values()]
        own = [printer.definition(each) for each in nodes.callees(hooks, self._library.has) if not each.stays]
        routines = [
            {
                "condition": _condition(sharing),
                "functions": "\n\n".join(map(printer.definition, sharing[0].hooks.values())),
                "types": {name.strip(): printer.scalar(type_) for each in sharing for name, type_ in each.types},
                "kernels": [self._kernel(each, printer) for each in sharing],
            }
            for sharing in _grouped(kernels, "hooks")
        ]
        return {
            "title": comment(stage + written + by_whom * has_twin)[:110],
            "condition": _condition(kernels),
            "records": "\n".join([printer.record(first.geometry), printer.record(first.buffers), *own]),
            "routines": routines,
        }

    def _kernel(self, kernel: Kernel, printer: GenericPrinter) -> dict[str, object]:
        entry = kernel.entry
        printer.enter(entry)
        with printer.scope():
            g = printer.parameter(entry.parameters[0]).rpartition("*")[2]
            given = printer.name(replace(entry.parameters[0], name="given"))
            parameters = ", ".join(printer.parameter(each, restrict=True) for each in entry.parameters[1:])
            body = printer.indented(entry.body)
        opening = f"KERNEL({entry.name})" if kernel.has_forms else f"__kernel void {entry.name}"
        lines = [f"{opening}(GIVEN_GEOMETRY {given}, {parameters}) {{", f"    OPEN_GEOMETRY({g}, {given});", *body, "}"]
        return {"name": entry.name, "frames": self._frame(kernel.frame), "entry": wrapped(lines)}

    def _find_frame_needs(self, name: str, types: Binding) -> set[Piece]:
        return self._prelude.needs(self._library.frames[name].function("run"), types)

    def _frame_files(self, name: str) -> dict[str, str]:
        """A frame's text by its path, after that of any frame that it stands within."""
        frame, (own, *outer) = self._library.frames[name], name.split()
        run = frame.function("run")
        used = [*nodes.callees([run], self._library.has), run]
        modules = {**{each: self._library.frames[each] for each in outer}, own: frame}
        return {f"frames/{stem}.cl": self._frame_text(module, used) for stem, module in modules.items()}

    def _frame_text(self, frame: Module, called: list[Function]) -> str:
        printer = GenericPrinter(self.reserved, TypeNames())
        used = [each for each in called if frame.owner(each.name) is frame]
        left_open = [
            each for each in frame.declared if each in ("Geometry", "Buffers") or isinstance(frame[each], Value)
        ]
        declared = "\n".join(declaration(printer, frame[each]) for each in frame.declared if each not in left_open)
        hooks = ", ".join([*left_open, *(each.name for each in used if each.kind == "hook")])
        hooks += " and included the frame that it stands within" * (frame.outer is not self._library.shared)
        pieces = [*[declared] * bool(declared), *(printer.definition(each) for each in used if each.has_body)]
        return self._templates.get_template("opencl/frame.cl.j2").render(hooks=hooks, pieces=pieces)


def _grouped(kernels: Sequence[Kernel], attribute: str) -> list[list[Kernel]]:
    """By the very object that they share."""
    groups: dict[int, list[Kernel]] = {}
    for kernel in kernels:
        groups.setdefault(id(getattr(kernel, attribute)), []).append(kernel)
    return list(groups.values())


def _condition(kernels: Sequence[Kernel]) -> str:
    return wrapped([f"#if {' || '.join(f'BUILD_{each.entry.name}' for each in kernels)}"])
