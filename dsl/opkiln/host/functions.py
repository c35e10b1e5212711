"""The functions that all planners of a package share: each schedule's choice of knobs, and its launch arithmetic.

They are written once, in `templates/python/schedules/`. A package gets those that its ops call: as they stand for
Python, and translated for C. So they keep to the part of Python that `targets/c/functions.py` lists.
"""

from __future__ import annotations

import ast
import re
import symtable
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import resources
from typing import Any

_FOLDER = "python/schedules"
# The folder's other files build on these, and follow in the order of their names.
_FIRST = ("blocks.py.j2", "maps.py.j2", "contractions.py.j2", "reductions.py.j2")


@dataclass(frozen=True)
class Passage:
    """A function, a record, or some constants that share a comment."""

    text: str
    nodes: tuple[ast.stmt, ...]

    @property
    def is_constant(self) -> bool:
        return isinstance(self.nodes[0], ast.Assign)


class Functions:
    def __init__(self, source: str) -> None:
        self.passages: list[Passage] = []
        self.nodes: dict[str, ast.stmt] = {}
        self._uses: dict[str, set[str]] = {}
        lines, start = source.split("\n"), 0
        for node in ast.parse(source).body:
            text, nodes = "\n".join(lines[start : node.end_lineno]), (node,)
            if isinstance(node, ast.Assign) and node.lineno == start + 1 and start and self.passages[-1].is_constant:
                earlier = self.passages.pop()
                text, nodes = f"{earlier.text}\n{text}", (*earlier.nodes, node)  # type: ignore[assignment]
            self.passages.append(Passage(text.strip("\n"), nodes))
            self._uses[name_of(node)] = outer_names("\n".join(lines[start : node.end_lineno]))
            self.nodes[name_of(node)], start = node, node.end_lineno or 0
        self._reasons: dict[tuple[str, frozenset[str]], list[tuple[str, str]]] = {}

    def text(self, roots: Iterable[str]) -> str:
        """The source of some definitions and of all that they need, and no other constant."""
        passages, names = self.needed(roots)
        text, last = "", None
        for each in passages:
            text += "" if last is None else "\n\n" if last.is_constant and each.is_constant else "\n\n\n"
            unused = [name for name in map(name_of, each.nodes) if name not in names]
            text += re.sub(rf"(?m)^(?:{'|'.join(unused)}) = .*\n?", "", each.text).rstrip() if unused else each.text
            last = each
        return text

    def needed(self, roots: Iterable[str]) -> tuple[list[Passage], set[str]]:
        """The passages that some definitions need, and all names that occur in those."""
        names, pending = set[str](), [name for name in roots if name in self.nodes]
        while pending:
            if (name := pending.pop()) not in names:
                names.add(name)
                pending += self._uses.get(name, ())
        return [each for each in self.passages if any(name_of(node) in names for node in each.nodes)], names

    def constant(self, name: str) -> Any:
        node = self.nodes[name]
        assert isinstance(node, ast.Assign)
        return ast.literal_eval(node.value)

    def reasons(self, function: str, false: Collection[str]) -> list[tuple[str, str]]:
        """Why a schedule may pass a block over, in order: "require", "assume" or "prefer", with the message.

        It leaves out what stands under an `if` of one of the names that are known to be `false`.
        """
        key = function, frozenset(false)
        if key not in self._reasons:
            self._reasons[key] = list(self._search(self.nodes[function], false))
        return self._reasons[key]

    def _search(self, node: ast.AST, false: Collection[str]) -> Iterator[tuple[str, str]]:
        match node:
            case ast.If(test=ast.Name(id=name) | ast.Attribute(attr=name)) if name in false:
                return
            case ast.Call(func=ast.Attribute(attr="require" | "prefer" | "assume" as kind), args=arguments):
                yield kind, ast.literal_eval(arguments[1]) if arguments else ""
            case ast.Call(func=ast.Name(id=name)) if isinstance(self.nodes.get(name), ast.FunctionDef):
                yield from self.reasons(name, false)
        for child in ast.iter_child_nodes(node):
            yield from self._search(child, false)


def outer_names(source: str) -> set[str]:
    """Those that some source uses, other than a function's own variables."""
    scopes, names = [symtable.symtable(source, "generated", "exec")], set[str]()
    for scope in scopes:
        scopes += scope.get_children()
        names |= {each.get_name() for each in scope.get_symbols() if each.is_referenced() and each.is_global()}
    return names


def name_of(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)):
            return name
    raise ValueError(f"a schedule's template cannot hold {ast.unparse(node)!r}")


_parsed = lru_cache(maxsize=2)(Functions)


def read(template: Callable[[str], str]) -> Functions:
    """`template` gives a template's text by its path."""
    names = sorted(each.name for each in resources.files("opkiln.templates").joinpath(_FOLDER).iterdir())
    others = [name for name in names if name.endswith(".py.j2") and name not in _FIRST]
    return _parsed("\n".join(template(f"{_FOLDER}/{name}") for name in (*_FIRST, *others)))


@cache
def built_in() -> Functions:
    return read(lambda path: resources.files("opkiln.templates").joinpath(path).read_text(encoding="utf-8"))
