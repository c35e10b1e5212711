"""Runs an op on a device whose kernel language its package was not generated for.

A package holds its specs, so the compiler can make the op again in any language.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from opkiln_runtime import package
from opkiln_runtime.system import hooks


@lru_cache(maxsize=256)
def language_of(files: Callable[[str], str]) -> str:
    """That of a package's kernels. Its manifest says so too, but is slower to read."""
    try:
        files("prelude.glsl")
    except FileNotFoundError:
        return "opencl"
    return "gles"


@lru_cache(maxsize=256)
def translated(files: Callable[[str], str], spec: str, name: str, language: str) -> Any:
    """An op of this package, generated for another language; or None if no compiler is installed."""
    if not (translate := hooks.find("translation")):
        return None
    return getattr(package.from_files(translate(files, spec, name, language)), name)
