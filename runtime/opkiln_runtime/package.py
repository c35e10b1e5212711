"""Generated packages: their ops load on first use, from a folder or from text in memory."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.abc
import importlib.resources
import json
import keyword
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from opkiln_runtime.abi import FORMAT
from opkiln_runtime.errors import Error
from opkiln_runtime.system import storage

_PREFIX = "_opkiln_package_"
# The files of each package that lives in memory, by its import name.
_in_memory: dict[str, Mapping[str, str]] = {}
# Each package as it was last imported.
_imported: dict[str, Files] = {}
# All of a package's ops rely on these. The second may be missing, and the third is there for GLES.
_SHARED = ("_planning.py", "_schedules.py", "prelude.glsl")
# A line of a kernel file that stands for another file of the package.
INCLUDE = re.compile(r'^#include "([^"\n]+)"(?=\r?$)', re.MULTILINE)


def digest(data: bytes) -> str:
    """Stands for a generated file's contents, also if git has checked it out with Windows line ends."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def check_format(found: int, what: str) -> None:
    if found > FORMAT:
        raise Error(
            f"{what} was generated in format {found}, but this opkiln_runtime reads formats up to {FORMAT}: "
            "upgrade opkiln, or generate the package again with this version"
        )


class Files:
    """Gives the text of a package's files, by relative path, and never mixes two versions of the package."""

    def __init__(self, package: str) -> None:
        self.package = package
        # What each file must be: what it was when it was first read or an op named it. None if it was missing.
        self._digests: dict[str, str | None] = {}

    def __call__(self, path: str) -> str:
        text = self._text(path)
        if text is None:
            raise FileNotFoundError(f"the package has no {path}")
        return text

    def _text(self, path: str) -> str | None:
        if self.package in _in_memory:
            return _in_memory[self.package].get(path)
        data = None
        # The specs are in `_specs/` if the package's `specs/` holds the user's own.
        for place in ("_" + path, path) if path.startswith("specs/") else (path,):
            with contextlib.suppress(OSError):
                data = pkgutil.get_data(self.package, place)
                break
        self._expect(path, None if data is None else digest(data))
        return None if data is None else data.decode()

    def _expect(self, path: str, found: str | None) -> None:
        known = self._digests.setdefault(path, found)
        # A module may give only the start of a digest.
        if known != found and not (known and found and known[: len(found)] == found[: len(known)]):
            raise self._changed(path, "is missing" if found is None else "has changed")

    def _changed(self, path: str, how: str) -> Error:
        return Error(
            f"{path} in the package {self.package} {how}: if the package was generated again after its import, "
            "restart Python or importlib.reload it; if not, generate it again"
        )

    def load(self, name: str) -> ModuleType:
        """Imports an op's module, and from then on holds the files that it reads later to its version."""
        if self.package in _in_memory:
            return importlib.import_module(f".{name}", self.package)
        for path in _SHARED:
            self._text(path)
        try:
            module = importlib.import_module(f".{name}", self.package)
        except ModuleNotFoundError as error:
            if error.name != f"{self.package}.{name}":
                raise
            raise self._changed(f"{name}.py", "is missing") from None
        # In format 1 they stand in the module.
        if digests := _op_in(module).definition.digests or getattr(module, "DIGESTS", None):
            shared = getattr(sys.modules.get(f"{self.package}._schedules"), "DIGESTS", {})
            for path, expected in {**shared, **digests}.items():
                self._expect(path, expected)
        else:
            # A module need not list them. Its files are then those that lie beside it now.
            folder = importlib.resources.files(self.package) / "specs"
            specs = [f"specs/{each.name}" for each in folder.iterdir()] if folder.is_dir() else []
            for path in ("prelude.cl", f"{name}.cl", f"{name}.glsl", *(each for each in specs if each.endswith(".op"))):
                self._text(path)
        return module

    def module(self) -> ModuleType:
        return importlib.import_module(self.package)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process can import a package that is on disk. One in memory has to travel.
        return (_register, (_in_memory[self.package],)) if self.package in _in_memory else (_files_of, (self.package,))


def _op_in(module: ModuleType) -> Any:
    return next(each for each in vars(module).values() if isinstance(each, type) and hasattr(each, "definition"))


def _files_of(package: str) -> Files:
    importlib.import_module(package)
    return _imported[package]


def exports(name: str, ops: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """The `__getattr__`, `__dir__` and `__all__` of a package whose ops are in these modules."""
    files = _imported[name] = Files(name)
    try:
        found = int(json.loads(files("manifest.json"))["format"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Error(f"the package {name} has no readable manifest.json ({error}): generate it again") from None
    check_format(found, f"the package {name}")
    namespace = vars(sys.modules[name])
    # After `importlib.reload`, nothing of the earlier version may be left to meet the new files.
    for stale in ("_planning", "_schedules", *ops, *ops.values()):
        namespace.pop(stale, None)
    for stale in ("_planning", "_schedules", *ops.values()):
        sys.modules.pop(f"{name}.{stale}", None)

    def load(attribute: str) -> Any:
        op = attribute[:-1] if attribute not in ops and keyword.iskeyword(attribute[:-1]) else attribute
        if op not in ops or attribute not in (op, op + "_"):
            # With `name` and `obj`, Python's traceback suggests the nearest op.
            raise AttributeError(f"there is no op named {attribute!r}", name=attribute, obj=sys.modules[name])
        # Threads that race here must all get the same op.
        return namespace.setdefault(op, _op_in(files.load(ops[op]))(files))

    return load, lambda: sorted(ops), list(ops)


class _MemoryImporter(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
    def _path(self, fullname: str) -> tuple[Mapping[str, str], str]:
        package, _, module = fullname.partition(".")
        return _in_memory.get(package, {}), f"{module or '__init__'}.py"

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        files, relative = self._path(fullname)
        return ModuleSpec(fullname, self, is_package=self.is_package(fullname)) if relative in files else None

    def is_package(self, fullname: str) -> bool:
        return "." not in fullname

    def get_source(self, fullname: str) -> str:
        files, relative = self._path(fullname)
        return files[relative]

    def get_code(self, fullname: str) -> CodeType:
        # A name in angle brackets would stop tracebacks from asking for the source.
        filename = f"{fullname.partition('.')[0]}/{self._path(fullname)[1]}"
        return compile(self.get_source(fullname), filename, "exec", dont_inherit=True)


_importer = _MemoryImporter()


def _register(files: Mapping[str, str]) -> Files:
    ordered = dict(sorted(files.items()))
    name = _PREFIX + storage.digest(*ordered, *ordered.values())[:16]
    _in_memory.setdefault(name, ordered)
    if _importer not in sys.meta_path:
        sys.meta_path.append(_importer)
    return _files_of(name)


def from_files(files: Mapping[str, str]) -> ModuleType:
    """Imports a generated package from its text. The same text gives the same module."""
    return _register(files).module()
