"""Compiles specs to ops in memory, from the same text that `opkiln gen` writes."""

import os
from pathlib import Path
from types import ModuleType

from opkiln.frontend.semantics import check_file, check_text
from opkiln.targets.package import generate
from opkiln_runtime.package import from_files


def load(path: str | os.PathLike[str]) -> ModuleType:
    """Compiles a `.op` file. Its ops are attributes of the result. Raises `SpecError` if it is at fault."""
    return from_files(generate([check_file(Path(path))]))


def compile(text: str) -> ModuleType:
    """Compiles a spec's text, whose imports come from the standard library. Otherwise as `load`."""
    return from_files(generate([check_text(text)]))
