"""The functions that all planners of a package share: each schedule's choice of knobs, and its launch arithmetic.

They are written once, in `templates/python/schedules/`. A package gets those that its ops call: as they stand for
Python, and translated for C. So they keep to the part of Python that `emit/c_host_functions.py` lists.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import resources
from typing import Any

_FILES = ("blocks", "maps", "contractions", "reductions")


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
        lines, start = source.split("\n"), 0
        for node in ast.parse(source).body:
            text, nodes = "\n".join(lines[start : node.end_lineno]), (node,)
            if isinstance(node, ast.Assign) and node.lineno == start + 1 and start and self.passages[-1].is_constant:
                earlier = self.passages.pop()
                text, nodes = f"{earlier.text}\n{text}", (*earlier.nodes, node)  # type: ignore[assignment]
            self.passages.append(Passage(text.strip("\n"), nodes))
            self.nodes[name_of(node)], start = node, node.end_lineno or 0
        self._uses = {name: _free_names(node) for name, node in self.nodes.items()}
        self._reasons: dict[tuple[str, frozenset[str]], list[tuple[str, str]]] = {}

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


def _free_names(node: ast.stmt) -> set[str]:
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    bound = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return {each.id for each in names} - bound - {each.id for each in names if isinstance(each.ctx, ast.Store)}


def name_of(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    raise ValueError(f"a schedule's template cannot hold {ast.unparse(node)!r}")


_parsed = lru_cache(maxsize=2)(Functions)


def read(template: Callable[[str], str]) -> Functions:
    """`template` gives a template's text by its path."""
    return _parsed("\n".join(template(f"python/schedules/{name}.py.j2") for name in _FILES))


@cache
def built_in() -> Functions:
    return read(lambda path: resources.files("opkiln.templates").joinpath(path).read_text(encoding="utf-8"))
