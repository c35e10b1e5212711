"""Finds the specs and ops that a command line names."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from opkiln.cli.failures import CommandError
from opkiln.diagnostics import Diagnostic, SpecError
from opkiln.frontend.syntax.reading import is_spec, specs_in
from opkiln.ir.program import Module
from opkiln_runtime import Op

SPECS_HELP = "a .op file, a folder of them, or a family of the standard library"


def spec_paths(names: Iterable[str]) -> list[Path]:
    """The `.op` files that files, folders and library families stand for, each once."""
    found: dict[Path, Path] = {}
    for name in names:
        for path in _paths_of(name):
            found.setdefault(path.resolve(), path)
    return list(found.values())


def own_specs(folder: Path) -> list[Path]:
    """The specs in a folder, without a generated package's copies of the library's."""
    return [path for path in specs_in(folder) if not path.stem.startswith("opkiln.")]


def check_all(paths: Iterable[Path]) -> list[Module]:
    """Checks every file. The `SpecError` holds the errors of them all."""
    # `opkiln fmt` uses this module too, and should not wait for the checker to load.
    from opkiln.frontend.semantics import check_file

    modules: list[Module] = []
    diagnostics: list[Diagnostic] = []
    for path in paths:
        try:
            modules.append(check_file(path))
        except SpecError as error:
            diagnostics += error.diagnostics
    if diagnostics:
        raise SpecError(diagnostics)
    return modules


def find_op(spec: str, name: str) -> Op:
    """Compiles the op of this name, from a file, a folder or a library family."""
    from opkiln.targets.package import generate
    from opkiln_runtime.package import from_files

    modules = check_all(spec_paths([spec]))
    for module in modules:
        for checked in module.ops:
            if checked.name == name:
                op: Op = getattr(from_files(generate([replace(module, ops=(checked,))])), name)
                return op
    known = [checked.name for module in modules for checked in module.ops]
    raise CommandError(f"{spec} has no op {name!r}{suggestion(name, known)}")


def suggestion(name: str, known: Sequence[str]) -> str:
    """The end of a message about an unknown name."""
    if close := difflib.get_close_matches(name, known, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; there are: {', '.join(known)}" if known else ""


def _paths_of(name: str) -> list[Path]:
    path = Path(name)
    families = {family.stem: family for family in specs_in(Path(str(files("opkiln.specs"))))}
    if path.is_dir() and (inside := own_specs(path)):
        return inside
    if is_spec(path):
        return [path]
    if name in families:
        return [families[name]]
    if path.is_dir():
        raise CommandError(f"{name}: this folder holds no .op file")
    if path.exists():
        raise CommandError(f"{name}: a spec is a file whose name ends in .op")
    if path.suffix or len(path.parts) > 1:
        raise CommandError(f"{name}: no such file or folder")
    raise CommandError(f"{name}: no such file, folder or library family{suggestion(name, list(families))}")
