"""From a spec to typed IR: names, types, shapes, and the proofs about its stores.

`session` checks each item of a file once. `operators` takes an op through its `signature` and its
`statements`, whose `expressions` become IR; `calls` expands fns and ops by checking them again in place.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from opkiln.diagnostics import Diagnostic, Span, SpecError
from opkiln.frontend.semantics.context import Meaning
from opkiln.frontend.semantics.imports import Importer
from opkiln.frontend.semantics.session import Session
from opkiln.frontend.syntax import read_source
from opkiln.ir.program import Module

__all__ = ["Analysis", "Meaning", "analyse", "check_file", "check_sources", "check_text"]


@dataclass(frozen=True)
class Analysis:
    """What an editor needs: the errors, and the meaning of each name."""

    diagnostics: tuple[Diagnostic, ...]
    symbols: Mapping[Span, Meaning]


def check_file(path: str | Path) -> Module:
    """Raises `SpecError` with every error in the file, as the other `check_` functions do."""
    path = Path(path)
    return _module(Importer([], path.parent), path.stem, str(path), read_source(path))


def check_text(text: str, name: str = "spec", folder: Path | None = None) -> Module:
    """Imports come from `folder`, if there is one, and else from the standard library."""
    return _module(Importer([], folder), name, f"{name}.op", text)


def check_sources(name: str, sources: Mapping[str, str]) -> Module:
    """Checks a module again from its `Module.sources`, and reads no file."""
    return _module(Importer([], sources=sources), name, f"{name}.op", sources[name])


def analyse(text: str, path: Path, read: Callable[[Path], str] = read_source) -> Analysis:
    """Checks a file that is being edited. `read` gives the text of its imports."""
    importer = Importer([], path.parent, read)
    session = Session(importer.diagnostics)
    session.check(importer.load(path.stem, str(path), text))
    return Analysis(SpecError(session.diagnostics).diagnostics, session.meanings)


def _module(importer: Importer, name: str, path: str, text: str) -> Module:
    session = Session(importer.diagnostics)
    ops = session.check(importer.load(name, path, text))
    if session.diagnostics:
        raise SpecError(session.diagnostics)
    return Module(name, ops, tuple(importer.texts.items()))
