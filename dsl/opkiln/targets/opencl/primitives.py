"""Spells primitives for concrete types, from the macros in `templates/opencl/primitives/`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import Environment

from opkiln.ir.types import BY_NAME, Scalar
from opkiln.targets.opencl.spelling import Spelled

_FILES = {
    "arithmetic": "Arithmetic",
    "functions": "Functions of floats",
    "conversions": "Conversions",
    "lanes": "Lanes and copies",
    "units": "Matrix units",
    "warp_groups": "Matrix units, by warp groups",
}
_MACRO = re.compile(r"((?:^//.*\n)*)^\{% macro (\w+)\(", re.MULTILINE)
_ONE_LINER = re.compile(r"INLINE [^(]*\((?P<parameters>[^)]*)\) \{\s*(?:(?:return )?(?P<value>[^;{}#]*);)?\s*\}")


@dataclass(frozen=True)
class Family:
    """A primitive for all types. Each may use only those of a lower `rank`, and itself for other types."""

    title: str
    rank: int
    comment: str
    macro: Any


@dataclass(frozen=True)
class Instance:
    name: str
    family: str
    types: tuple[Spelled, ...]
    text: str
    uses: tuple[Instance, ...]


def instance_name(family: str, types: Sequence[Spelled]) -> str:
    return "_".join([family, *(each.tag for each in types)]) + "_v" * any(each.many for each in types)


def one_liner(text: str) -> tuple[list[str], str] | None:
    """The parameters and the expression of a function that is no more than that, and uses none of them twice."""
    match = _ONE_LINER.fullmatch(text)
    if not match or "_Pragma" in text:
        return None
    parameters, value = re.findall(r"(\w+)(?:,|$)", match["parameters"].removesuffix("void")), match["value"] or ""
    words = re.findall(r"\w+", value)
    return (parameters, value) if all(words.count(each) <= 1 for each in parameters) else None


class Primitives:
    """For a package; or for plain source, whose vectors have `count` lanes and whose indices are of the type `ix`."""

    def __init__(self, templates: Environment, count: int | None = None, ix: str | None = None) -> None:
        self._templates, self._count, self._ix = templates, count, ix
        self._instances: dict[tuple[str, tuple[Spelled, ...]], Instance] = {}
        self._using: list[Instance] = []

    @cached_property
    def _sources(self) -> dict[str, str]:
        assert self._templates.loader is not None
        paths = {name: f"opencl/primitives/{name}.cl.j2" for name in _FILES}
        return {name: self._templates.loader.get_source(self._templates, path)[0] for name, path in paths.items()}

    @cached_property
    def called(self) -> frozenset[str]:
        """The names of the functions that primitives may call."""
        return frozenset(re.findall(r"(\w+)\(", re.sub(r"\{[{%#].*?[#%}]\}|//.*", "", "".join(self._sources.values()))))

    @cached_property
    def _families(self) -> dict[str, Family]:
        names = {
            "use": self._use,
            "vector": lambda name: Spelled(BY_NAME.get(name, Scalar.TRUTH), True, self._count),
            "ix": self._ix or "ix",
            "offset": self._ix or "Offset",
        }
        found: dict[str, Family] = {}
        for file, title in _FILES.items():
            module = self._templates.get_template(f"opencl/primitives/{file}.cl.j2").make_module(names)
            for comment, name in _MACRO.findall(self._sources[file]):
                found[name] = Family(title, len(found), comment.rstrip(), getattr(module, name))
        return found

    def family(self, name: str) -> Family:
        own = self._families.get(name)
        return own or self._families["built_in"]

    def instance(self, family: str, *types: Spelled) -> Instance:
        if (family, types) not in self._instances:
            outer, self._using = self._using, []
            name = instance_name(family, types)
            text = str(self.family(family).macro(*[family] * (family not in self._families), *types))
            text = re.sub(r"\n\s*\n", "\n", re.sub(r"\bNAME\b", name, text)).strip()
            self._instances[family, types] = Instance(name, family, types, text, tuple(self._using))
            self._using = outer
        return self._instances[family, types]

    def _use(self, family: str, *types: Spelled) -> str:
        found = self.instance(family, *types)
        self._using.append(found)
        return found.name
