"""What the runtime calls when a package has no kernels in a device's language."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from opkiln.reference.hook import checked_spec
from opkiln.targets.package import generate


def translate(files: Callable[[str], str], spec: str, name: str, language: str) -> dict[str, str]:
    """The files of a package that has just this op, made from the specs of the given one."""
    module = checked_spec(files, spec)
    return generate([replace(module, ops=tuple(op for op in module.ops if op.name == name))], target=language)
