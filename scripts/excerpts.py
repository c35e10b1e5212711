"""Fills the manual's blocks that are marked `shows="..."` with what the compiler makes of the page's spec."""

import contextlib
import io
import re
import shlex
import tempfile
import textwrap
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from opkiln.cli import main
from opkiln.frontend.semantics import check_text
from opkiln.frontend.syntax import parse
from opkiln.schedules.kernels import build_kernels
from opkiln.targets.package import Generator, generate
from opkiln.targets.text import environment
from opkiln.tile.library import Library

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "architecture.md")
_SPEC = re.compile(r'^```op title="(\w+)\.op"\n(.*?)^```$', re.MULTILINE | re.DOTALL)
_SHOWN = re.compile(r'^```\w+ shows="(\w+)"\n(.*?)^```$', re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ opkiln (.*)$", re.MULTILINE)
_LEFT_OUT = ("span", "type", "proved", "types", "width", "scatter", "condition", "mask")


def brief(node: Any) -> str:
    """A node of any of the IRs. What has a name goes by that, and types, spans and defaults are left out."""
    if isinstance(node, tuple):
        return f"[{', '.join(map(brief, node))}]"
    if not is_dataclass(node):
        return str(node)
    kind = type(node).__name__
    if kind in ("Const", "Literal", "Host"):
        return brief(node.value)
    if kind == "Apply":
        if node.operation == "element":
            return "{}[{}]".format(*map(brief, node.operands))
        operands = brief(node.operands)
        return operands if node.operation == "pack" else f"{node.operation}({operands[1:-1]})"
    if kind == "Attribute":
        return f"{node.tensor}.{node.name}"
    if isinstance(name := getattr(node, "name", None) or getattr(node, "text", None), str):
        return name
    values = [(getattr(node, each.name), each) for each in fields(node) if each.name not in _LEFT_OUT]
    kept = [value for value, each in values if value != each.default and value not in (None, ())]
    return f"{kind}({', '.join(map(brief, kept))})"


def _lines(*nodes: object) -> str:
    return "".join(textwrap.fill(brief(each), 120, subsequent_indent="    ") + "\n" for each in nodes)


def _between(text: str, first: str, last: str) -> str:
    found = re.search(rf"^[^\n]*{first}.*?{last}[^\n]*\n", text, re.MULTILINE | re.DOTALL)
    if not found:
        raise LookupError(f"no lines from {first!r} to {last!r} in:\n{text}")
    return textwrap.dedent(found[0])


class Excerpts:
    """Each method but `output` is one step's result."""

    def __init__(self, name: str, spec: str) -> None:
        self._name, self._spec, self._module = name, spec, check_text(spec, name)
        self._scheduled = Generator().scheduled(self._module.ops[0])

    @cached_property
    def _files(self) -> dict[str, str]:
        return generate([self._module])

    def syntax(self) -> str:
        return _lines(parse(self._spec).items[0].body[-1])

    def checked(self) -> str:
        return _lines(*self._module.ops[0].body)

    def optimized(self) -> str:
        return _lines(*self._scheduled.op.body)

    def lowered(self) -> str:
        return _lines(*self._scheduled.stages[0].fast.lowered.writes)

    def kernels(self) -> str:
        return "".join(f"{each.name + ':':<21}{each.purpose}\n" for each in self._scheduled.stages[0].kernels)

    def tile(self) -> str:
        (kernels,) = build_kernels(self._scheduled.stages, Library(environment(None), {}, to_fold=False))
        return _lines(*next(each for each in kernels if each.entry.name == f"{self._name}_row").entry.body)

    def package(self) -> str:
        return _between(self._files[f"_{self._name}.cl"], r"// Pass 1", r"\n *COMBINE_")

    def planner(self) -> str:
        return _between(self._files[f"_{self._name}.py"], r"# Computes", r"\bgeneral\(")

    def output(self, command: str) -> str:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path(f"{self._name}.op").write_text(self._spec, encoding="utf-8")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                if main(shlex.split(command)):
                    raise RuntimeError(f"opkiln {command} failed")
        return printed.getvalue()


def refreshed(page: Path) -> str:
    """A block that shows "output" has all that the last command above it prints."""
    text = page.read_text(encoding="utf-8")
    excerpts = Excerpts(*_SPEC.findall(text)[0])

    def filled(block: re.Match[str]) -> str:
        commands = _COMMAND.findall(text, 0, block.start())[-1:] if block[1] == "output" else []
        return text[block.start() : block.start(2)] + getattr(excerpts, block[1])(*commands) + "```"

    return _SHOWN.sub(filled, text)


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(refreshed(each), encoding="utf-8")
