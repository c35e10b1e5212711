"""Generated packages: their ops load on first use, from a folder or from text in memory."""

from __future__ import annotations

import importlib
import importlib.abc
import json
import keyword
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from opkiln_runtime import storage
from opkiln_runtime.abi import FORMAT
from opkiln_runtime.errors import Error

_PREFIX = "_opkiln_package_"
# The files of each package that lives in memory, by its import name.
_in_memory: dict[str, Mapping[str, str]] = {}


def check_format(found: int, what: str) -> None:
    if found > FORMAT:
        raise Error(
            f"{what} was generated in format {found}, but this opkiln_runtime reads formats up to {FORMAT}: "
            "upgrade opkiln, or generate the package again with this version"
        )


@dataclass(frozen=True)
class Files:
    """Gives the text of a package's files, by relative path."""

    package: str

    def __call__(self, path: str) -> str:
        if self.package in _in_memory:
            text = _in_memory[self.package].get(path)
        else:
            data = pkgutil.get_data(self.package, path)
            text = None if data is None else data.decode()
        if text is None:
            raise FileNotFoundError(f"the package has no {path}")
        return text

    def module(self) -> ModuleType:
        return importlib.import_module(self.package)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process can import a package that is on disk. One in memory has to travel.
        return (_register, (_in_memory[self.package],)) if self.package in _in_memory else (Files, (self.package,))


def exports(name: str, ops: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """The `__getattr__`, `__dir__` and `__all__` of a package whose ops are in these modules."""
    files = Files(name)
    try:
        found = int(json.loads(files("manifest.json"))["format"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Error(f"the package {name} has no readable manifest.json ({error}): generate it again") from None
    check_format(found, f"the package {name}")
    namespace = vars(sys.modules[name])

    def load(attribute: str) -> Any:
        op = attribute[:-1] if attribute not in ops and keyword.iskeyword(attribute[:-1]) else attribute
        if op not in ops or attribute not in (op, op + "_"):
            # With `name` and `obj`, Python's traceback suggests the nearest op.
            raise AttributeError(f"there is no op named {attribute!r}", name=attribute, obj=sys.modules[name])
        module = importlib.import_module(f".{ops[op]}", name)
        # Threads that race here must all get the same op.
        return namespace.setdefault(op, module.OP(files))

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
    return Files(name)


def from_files(files: Mapping[str, str]) -> ModuleType:
    """Imports a generated package from its text. The same text gives the same module."""
    return _register(files).module()
