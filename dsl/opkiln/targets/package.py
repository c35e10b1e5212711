"""Assembles the files of a generated package."""

from __future__ import annotations

import keyword
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from opkiln.ir.program import Module, Op
from opkiln.ir.types import BY_NAME
from opkiln.passes import optimize
from opkiln.passes.narrowing import narrow_types
from opkiln.schedules.planner import Scheduled, schedule, shortened
from opkiln.schedules.routines.names import spelled
from opkiln.targets import headings
from opkiln.targets.c import host as c_host
from opkiln.targets.dialects import DIALECTS
from opkiln.targets.files import Packager, Piece
from opkiln.targets.manifest import manifest
from opkiln.targets.python import modules as python_modules
from opkiln.targets.text import environment, python_literal
from opkiln.targets.wrapping import wrap_python
from opkiln_runtime.errors import Error
from opkiln_runtime.package import INCLUDE, digest


@dataclass(frozen=True)
class _Entry:
    name: str
    attribute: str
    module: str
    class_name: str


@dataclass(frozen=True)
class Part:
    """What one spec adds to a package. It depends on no other part, so parts can be made side by side."""

    spec: str
    files: dict[str, str]
    # What the manifest says of each op, by name.
    ops: dict[str, dict[str, object]]
    # What its kernels need of the prelude.
    pieces: set[Piece]
    # Each op with its kernels' text, if a C host is wanted.
    for_c: list[tuple[Scheduled, str]]


def generate(
    modules: Sequence[Module], *, target: str = "opencl", hosts: Sequence[str] = (), templates: Path | None = None
) -> dict[str, str]:
    """The text of each file, by its path in the package. `templates` holds any that replace the built-in ones."""
    generator = Generator(target, tuple(hosts), templates)
    return generator.assemble([generator.part(module) for module in modules])


@dataclass(frozen=True)
class Generator:
    target: str = "opencl"
    hosts: tuple[str, ...] = ()
    templates: Path | None = None
    # The names of the types, and the forms, that the package is to hold. If none is named, it holds all.
    types: tuple[str, ...] = ()
    forms: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.target not in DIALECTS or any((self.target, host) != ("opencl", "c") for host in self.hosts):
            raise Error(f"there is no generator for {' and '.join([self.target, *self.hosts])}")
        if unknown := sorted({*self.types} - {*BY_NAME}) + sorted({*self.forms} - {"cpu", "gpu"}):
            raise Error(f"there is no type or form named {unknown[0]}")
        if "cpu" in self.forms and not DIALECTS[self.target].abilities.cpu_forms:
            raise Error(f"{self.target} kernels have no cpu form")

    def scheduled(self, op: Op) -> Scheduled:
        abilities = DIALECTS[self.target].abilities
        if abilities.cpu_forms:
            abilities = replace(abilities, only_form=self._only_form)
        op = narrow_types(op, [BY_NAME[name] for name in self.types]) if self.types else op
        return schedule(optimize(op, abilities.regions), self._packager.reserved, abilities)

    @property
    def _packager(self) -> Packager:
        build = _built_in_packager if self.templates is None else _packager
        return build(self.target, self.templates, self._only_form)

    @property
    def _only_form(self) -> str | None:
        return self.forms[0] if len({*self.forms}) == 1 else None

    def part(self, module: Module) -> Part:
        jinja, dialect, packager = environment(self.templates), DIALECTS[self.target], self._packager
        specs = {f"specs/{name}.op": text for name, text in module.sources}
        part = Part(module.name, dict(specs), {}, set(), [])
        for op in module.ops:
            entry = _entry(op.name)
            scheduled = self.scheduled(op)
            kernels = packager.files(scheduled, module.name)
            part.files.update({f"{entry.module}{dialect.suffix}": kernels.source, **kernels.shared})
            part.pieces.update(kernels.pieces)
            digests = _digests(part.files, [f"{entry.module}{dialect.suffix}", *specs])
            text = python_modules.op_module(jinja, scheduled, entry.class_name, module.name, digests)
            part.files[f"{entry.module}.py"] = text
            part.ops[op.name] = {"spec": module.name, **_describe(scheduled)}
            if self.hosts:
                part.for_c.append((scheduled, kernels.source))
        return part

    def assemble(self, parts: Sequence[Part]) -> dict[str, str]:
        jinja, dialect = environment(self.templates), DIALECTS[self.target]
        kernels = {text for part in parts for path, text in part.files.items() if path.endswith(dialect.suffix)}
        prelude = self._packager.prelude({piece for part in parts for piece in part.pieces}, kernels)
        files = {f"prelude{dialect.suffix}": prelude}
        parts = sorted(parts, key=lambda part: part.spec)
        ops: dict[str, dict[str, object]] = {}
        for part in parts:
            if twice := next((name for name in part.ops if name in ops), None):
                raise Error(f"op {twice} is defined in both {ops[twice]['spec']}.op and {part.spec}.op")
            ops |= part.ops
            for path, text in part.files.items():
                if files.setdefault(path, text) != text:
                    raise Error(f"two different specs are both named {Path(path).name}; one package cannot hold both")
        entries = list(map(_entry, ops))
        included = {path for each in entries for path in INCLUDE.findall(files[f"{each.module}{dialect.suffix}"])}
        files |= python_modules.shared_modules(
            jinja,
            [files[f"{each.module}.py"] for each in entries],
            dialect.abilities.pinned,
            _digests(files, [f"prelude{dialect.suffix}", *sorted(included)]),
        )
        if self.hosts:
            files |= c_host.files(
                jinja,
                prelude,
                [(op, INCLUDE.sub(lambda line: files[line[1]], text)) for part in parts for op, text in part.for_c],
                self._only_form,
            )
        odd = {each.name: each.module for each in entries if each.module != f"_{each.name}"}
        files["__init__.py"] = wrap_python(jinja.get_template("python/init.py.j2").render(ops=entries, odd=odd))
        files["manifest.json"] = manifest(self.target, ops)
        files["py.typed"] = ""
        return files


def _packager(target: str, templates: Path | None, form: str | None) -> Packager:
    return DIALECTS[target].packager(environment(templates), form)


_built_in_packager = cache(_packager)


def _digests(files: dict[str, str], paths: list[str]) -> str:
    """By these the runtime knows the files that a module was made with."""
    return python_literal({path: digest(files[path].encode())[:8] for path in paths})


def _entry(name: str) -> _Entry:
    """A module starts with an underscore, or importing it would replace the op as its package's attribute."""
    stem = shortened(spelled(name).strip("_")).lower()
    class_name = "".join(part.capitalize() for part in stem.split("_")) + "Op"
    # Names that differ only in case, say, still need files that differ on any file system.
    if stem != name or stem in ("planning", "schedules", "package", "typing"):
        stem = f"{stem or 'op'}__{zlib.crc32(name.encode()):08x}"
    class_name = class_name if class_name.isidentifier() and class_name != "Op" else f"The{class_name}"
    return _Entry(name, name + "_" * keyword.iskeyword(name), f"_{stem}", class_name)


def _describe(scheduled: Scheduled) -> dict[str, object]:
    options: dict[str, object] = {each.name: list(map(str, each.domain)) for each in scheduled.op.type_variables}
    options |= {name: list(values) or "int" for name, values in headings.option_values(scheduled).items()}
    stages = {
        stage.prefix: [
            {"suffix": each.name.removeprefix(stage.name(""))}
            | {"schedule": each.schedule, "guard": each.guard, "knobs": each.knobs}
            for each in stage.kernels
        ]
        for stage in scheduled.stages
    }
    return {"options": options, "stages": stages}
