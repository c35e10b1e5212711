"""Runs an op on a device whose kernel language its package was not generated for.

A package holds its specs, so the compiler can make the op again in any language.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from opkiln_runtime import hooks, package

if TYPE_CHECKING:
    from opkiln_runtime.devices import Device
    from opkiln_runtime.op import Op


@lru_cache(maxsize=256)
def language_of(files: Callable[[str], str]) -> str:
    """That of a package's kernels. Its manifest says so too, but is slower to read."""
    try:
        files("prelude.glsl")
    except FileNotFoundError:
        return "opencl"
    return "gles"


@lru_cache(maxsize=256)
def translated(files: Callable[[str], str], spec: str, name: str, language: str) -> Op | None:
    """An op of this package, generated for another language; or None if no compiler is installed."""
    if not (translate := hooks.find("translation")):
        return None
    op: Op = getattr(package.from_files(translate(files, spec, name, language)), name)
    return op


def for_device(op: Op, device: Device) -> Op:
    """The op whose manifest lists the kernels that run on a device."""
    language = device._traits.target.language
    if language_of(op.files) == language:
        return op
    return translated(op.files, op.definition.spec, op.definition.name, language) or op
