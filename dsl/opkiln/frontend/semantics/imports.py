"""Finds and parses the files that a spec imports, and lists the items of each."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import resources
from pathlib import Path

from opkiln.diagnostics import Diagnostic, SpecError
from opkiln.frontend.semantics.mistakes import MAX_IMPORT_DEPTH, Code, did_you_mean
from opkiln.frontend.semantics.values import POISON, Definition, Namespace, Poison
from opkiln.frontend.syntax import limits, parse, read_source, tree
from opkiln.frontend.syntax.reading import spec_named, specs_in

# In `Module.sources`, this goes before the names of the standard library's files, since a user's may have the same.
_LIBRARY = "opkiln."

# Most specs import the same few files.
_parse = lru_cache(maxsize=128)(parse)


def _standard_library() -> Path:
    return Path(str(resources.files("opkiln.specs")))


def possible_sources(path: Path) -> dict[str, str]:
    """The text of a spec and of every file that it may import, by path. It parses nothing, and so may list more."""
    texts: dict[str, str] = {}
    pending = [path]
    while pending:
        if str(file := pending.pop()) in texts:
            continue
        try:
            text = texts[str(file)] = read_source(file)
        except SpecError as error:
            texts[str(file)] = str(error)
            continue
        for name in set(re.findall(r"(?=\bimport\s+(\w{1,100})\b)", text, re.ASCII)):
            pending += filter(None, (spec_named(name, folder) for folder in (path.parent, _standard_library())))
    return texts


@dataclass
class Importer:
    """Looks in `sources` if it is given, and else in `folder` and then in the standard library."""

    diagnostics: list[Diagnostic]
    folder: Path | None = None
    read: Callable[[Path], str] = read_source
    sources: Mapping[str, str] | None = None
    # The text of each file, by the name that a stored package knows it by.
    texts: dict[str, str] = field(default_factory=dict)
    _loaded: dict[str, Namespace | Poison] = field(default_factory=dict)
    _of_library: set[str] = field(default_factory=set)
    _active: list[Namespace] = field(default_factory=list)

    def load(self, name: str, path: str, text: str, key: str | None = None) -> Namespace:
        file = _parse(text, path)
        self.diagnostics += file.diagnostics
        self.texts[key or name] = file.source.text
        namespace = self._loaded[path] = Namespace(name, file)
        self._active.append(namespace)
        for item in file.items:
            if isinstance(item, tree.Import):
                namespace.imports[item.name.text] = self._import(item.name, namespace)
            elif isinstance(earlier := namespace.own.get(item.name.text), Definition):
                message = f"{item.name.text} is already defined on line {earlier.node.name.span.line}"
                self._report(Code.DUPLICATE, message, item.name, "choose another name")
            else:
                namespace.own[item.name.text] = Definition(item, namespace)
        for broken in file.broken:
            namespace.own.setdefault(broken, POISON)
        self._active.pop()
        return namespace

    def _report(self, code: Code, message: str, name: tree.Name, hint: str | None = None) -> Poison:
        if len(self.diagnostics) <= limits.ERRORS:
            self.diagnostics.append(Diagnostic(code.value, message, name.span, hint))
        return POISON

    def _import(self, name: tree.Name, importer: Namespace) -> Namespace | Poison:
        if len(self.diagnostics) > limits.ERRORS:
            return POISON
        found = self._find(name.text, importer)
        if found is None:
            hint = did_you_mean(name.text, self._available() - {importer.name})
            return self._report(
                Code.IMPORT, f"there is no {name.text}.op beside this file or in the standard library", name, hint
            )
        key, path = found
        known = self._loaded.get(path)
        if known in self._active:
            names = [each.name for each in self._active[self._active.index(known) :]]
            hint = "move what they share into a file of its own"
            return self._report(
                Code.CYCLE, f"these imports form a cycle: {' -> '.join([*names, name.text])}", name, hint
            )
        if known is not None:
            return known
        if len(self._active) >= MAX_IMPORT_DEPTH:
            return self._report(Code.LIMIT, f"imports are nested more than {MAX_IMPORT_DEPTH} deep", name)
        try:
            text = self.sources[key] if self.sources is not None else self.read(Path(path))
        except SpecError as error:
            self.diagnostics += error.diagnostics
            self._loaded[path] = POISON
            return POISON
        if key.startswith(_LIBRARY):
            self._of_library.add(path)
        return self.load(name.text, path, text, key)

    def _find(self, name: str, importer: Namespace) -> tuple[str, str] | None:
        """The key and the path of an imported file. The standard library imports only from itself."""
        nearby = name != importer.name and importer.file.source.path not in self._of_library
        if self.sources is not None:
            keys = [name, _LIBRARY + name] if nearby else [_LIBRARY + name]
            return next(((key, f"{key.replace('.', '/')}.op") for key in keys if key in self.sources), None)
        if nearby and self.folder is not None and (beside := spec_named(name, self.folder)):
            return name, str(beside)
        path = _standard_library() / f"{name}.op"
        itself = (
            self.folder is not None
            and not nearby
            and name == importer.name
            and self.folder.resolve() == path.parent.resolve()
        )
        return (_LIBRARY + name, str(path)) if path.is_file() and not itself else None

    def _available(self) -> set[str]:
        if self.sources is not None:
            return {key.removeprefix(_LIBRARY) for key in self.sources}
        return {path.stem for folder in (self.folder, _standard_library()) if folder for path in specs_in(folder)}
