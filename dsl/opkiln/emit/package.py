"""Assembles the files of a generated package."""

from __future__ import annotations

import json
import keyword
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opkiln.emit import c_host, kernels, python_module
from opkiln.emit.dialects import DIALECTS
from opkiln.emit.text import environment
from opkiln.ir.program import Module
from opkiln.kernel.names import spelled
from opkiln.passes import optimize
from opkiln.schedules.planner import Scheduled, schedule
from opkiln_runtime.abi import FORMAT
from opkiln_runtime.errors import Error


@dataclass(frozen=True)
class _Entry:
    name: str
    attribute: str
    module: str
    class_name: str


def generate(
    modules: Sequence[Module], *, target: str = "opencl", hosts: Sequence[str] = (), templates: Path | None = None
) -> dict[str, str]:
    """The text of each file, by its path in the package. `templates` holds any that replace the built-in ones."""
    if target not in DIALECTS or any((target, host) != ("opencl", "c") for host in hosts):
        raise Error(f"there is no generator for {' and '.join([target, *hosts])}")
    jinja, dialect = environment(templates), DIALECTS[target]
    prelude = kernels.prelude(jinja, dialect)
    files = {f"prelude{dialect.suffix}": prelude, "_planning.py": python_module.planning_module(jinja)}
    reserved = kernels.reserved_names(prelude, dialect.keywords)
    entries: list[_Entry] = []
    for_c: list[tuple[Scheduled, str]] = []
    described: dict[str, dict[str, object]] = {}
    for module in sorted(modules, key=lambda each: each.name):
        for name, text in module.sources:
            if files.setdefault(f"specs/{name}.op", text) != text:
                raise Error(f"two different specs are both named {name}.op; one package cannot hold both")
        for op in module.ops:
            if op.name in described:
                raise Error(f"op {op.name} is defined in both {described[op.name]['spec']}.op and {module.name}.op")
            entry, scheduled = _entry(op.name, entries), schedule(optimize(op), reserved, dialect.abilities)
            entries.append(entry)
            files[f"{entry.module}{dialect.suffix}"] = kernels.kernel_file(jinja, dialect, scheduled, module.name)
            files[f"{entry.module}.py"] = python_module.op_module(
                jinja, scheduled, entry.module, entry.class_name, module.name
            )
            described[op.name] = {"module": entry.module, "spec": module.name, **_describe(scheduled)}
            if hosts:
                for_c.append((scheduled, files[f"{entry.module}{dialect.suffix}"]))
    if hosts:
        files |= c_host.files(jinja, prelude, for_c)
    files["__init__.py"] = jinja.get_template("python/init.py.j2").render(ops=entries)
    files["manifest.json"] = _manifest({"format": FORMAT, "target": target, "ops": described})
    files["py.typed"] = ""
    return files


def _entry(name: str, others: list[_Entry]) -> _Entry:
    """A module starts with an underscore, or importing it would replace the op as its package's attribute."""
    stem = spelled(name).strip("_").lower() or "op"
    taken = {"_planning", "_package", "_typing", *(each.module for each in others)}
    while f"_{stem}" in taken:
        stem += "_op"
    class_name = "".join(part.capitalize() for part in stem.split("_")) + "Op"
    while not class_name.isidentifier() or any(class_name == each.class_name for each in others):
        class_name = f"The{class_name}"
    return _Entry(name, name + "_" * keyword.iskeyword(name), f"_{stem}", class_name)


def _describe(scheduled: Scheduled) -> dict[str, object]:
    options: dict[str, object] = {each.name: list(map(str, each.domain)) for each in scheduled.op.type_variables}
    options |= {name: list(values) or "int" for name, values in kernels.option_values(scheduled).items()}
    described = [
        {
            "name": kernel.name if form == "any" else f"{kernel.name}_{form}",
            "stage": number,
            "schedule": kernel.schedule,
            "form": form,
            "guard": kernel.guard,
            "knobs": knobs,
        }
        for number, stage in enumerate(scheduled.stages, start=1)
        for kernel in stage.kernels
        for form, knobs in kernel.knobs.items()
    ]
    return {"signature": scheduled.op.signature, "options": options, "kernels": described}


def _manifest(value: object, depth: int = 0) -> str:
    """JSON with one line for each option and kernel."""
    if depth == 4 or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        items, brackets = [f"{json.dumps(key)}: {_manifest(item, depth + 1)}" for key, item in value.items()], "{}"
    else:
        items, brackets = [_manifest(item, depth + 1) for item in value], "[]"
    inside = ",\n".join("  " * (depth + 1) + item for item in items)
    return f"{brackets[0]}\n{inside}\n{'  ' * depth}{brackets[1]}" + "\n" * (depth == 0)
