"""Breaks the long lines of generated text: kernels, C, Python and JSON."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

WIDTH = 140
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_CHARACTER = re.compile(r"\\(?:ud[89ab]..\\ud...|x..|u....|U.{8}|[0-7]{1,3}|.)|.", re.DOTALL)
_COMMENT = re.compile(r"(//|# |/\* |\* ) *")
# What goes before a value that needs brackets before it can break, and what after it.
_PYTHON_STATEMENT = re.compile(r"( *(?:if |from \S+ import |[^(=\"']* = |(?=\w+\()))(.*?)(:(?:  # .*)?)?")
_SIDE_BY_SIDE = re.compile(rf"(?:{_STRING})(?: (?:{_STRING}))*")
_DEEPEST = 5


class _Language(NamedTuple):
    # Where a line may break, the loosest first. The last is for long names alone.
    joints: tuple[str, ...]
    string: str
    # In columns left empty: what it is worth to break outside one more bracket, and at the next looser joint.
    costs: tuple[int, int]
    # A line that goes on inside these is indented further for each. Without any, all have one indent.
    nests: str = ""


_C = _Language(
    (
        r"(?<=[{;]) ",
        r"(?<=,) ",
        r" (?=[?:] )",
        r" (?=\|\| |&& )",
        r" (?=[-+|&<>=!]+ )",
        r" (?=[*/%] )",
        r"(?<=\()",
        " ",
    ),
    r'"(?:[^"\\]|\\.)*"',
    (25, 4),
)
_PYTHON = _Language(
    (
        r"(?<=,) ",
        " (?=for |else |or )",
        " (?=if |and )",
        r" (?=[<>]=? |[=!]= |[-+] )",
        r" (?=\* |// |% )",
        r"(?<=[(\[{])",
        r" (?! # )|(?<=\w=)(?=[\"'])",
    ),
    _STRING,
    (64, 10),
    "([{",
)


def wrapped(lines: Iterable[str], *, in_macro: bool = False) -> str:
    """Lines of a C-like language as one text. A macro's are joined by backslashes."""
    found: list[str] = []
    for line in lines:
        is_directive = not in_macro and line.lstrip().startswith("#")
        width = WIDTH - 2 * (in_macro or is_directive)
        if len(line) <= width:
            found.append(line)
        else:
            pieces = _comment(line, width) or [piece for piece, _ in _pieces(line, width, _C)]
            found += [" \\\n".join(pieces)] if is_directive else pieces
    return (" \\\n" if in_macro else "\n").join(found)


def wrap_python(text: str) -> str:
    """It serves for JSON too, if each string there fits a line."""
    return "\n".join(line if len(line) <= WIDTH else _python_line(line) for line in text.split("\n"))


def cut(text: str, width: int) -> list[str]:
    """Pieces that join to give the text again. They end after a space where they can, and never inside an escape."""
    pieces = [""]
    for word in re.findall(r" *(?:\[[^]]{,40}\]|: |-> |[^ ])+ ?| +", text):
        for part in _CHARACTER.findall(word) if len(word) > width else [word]:
            if len(pieces[-1]) + len(part) > width:
                pieces.append("")
            pieces[-1] += part
    return pieces


def _comment(line: str, width: int) -> list[str]:
    text = line.lstrip()
    if not (found := _COMMENT.match(text)):
        return []
    indent, mark = line[: -len(text)], found[1].strip()
    later = f"{indent}{' *' if mark == '/*' else mark} "
    return textwrap.wrap(text[found.end() :], width, initial_indent=f"{indent}{mark} ", subsequent_indent=later)


def _python_line(line: str) -> str:
    if comment := _comment(line, WIDTH):
        return "\n".join(comment)
    pieces = list(_pieces(line, WIDTH, _PYTHON))
    if (found := _PYTHON_STATEMENT.fullmatch(line)) and not all(depth for _, depth in pieces[:-1]):
        pieces = list(_pieces("{}({}){}".format(*found.groups("")), WIDTH, _PYTHON))
    pieces = [(_SIDE_BY_SIDE.sub(_as_one, piece), depth) for piece, depth in pieces]
    is_statement = not line.lstrip().startswith('"')
    return "".join(piece + " \\" * (is_statement and not depth) + "\n" for piece, depth in pieces[:-1]) + pieces[-1][0]


def _as_one(strings: re.Match[str]) -> str:
    """The pieces of a string that have ended up on one line."""
    pieces, quote = re.findall(_STRING, strings[0]), strings[0][0]
    is_alike = all(each[0] == quote for each in pieces)
    return quote + "".join(each[1:-1] for each in pieces) + quote if is_alike else strings[0]


def _pieces(line: str, width: int, language: _Language) -> Iterator[tuple[str, int]]:
    """Each with how many brackets are open at its end. Few of those count most, and then a line that is well filled."""
    indent = len(line) - len(line.lstrip())
    # A heading goes on further in than its body does.
    later = indent + 4 * bool(language.nests and re.match(r" *(if|for) ", line))
    line = re.sub(language.string, lambda found: _in_pieces(found[0], width - later - 24), line)
    joints, start = list(_joints(line, language)), indent
    while indent + len(line) - start > width and (joints := [each for each in joints if each[0] > start + 3]):
        end = start + width - indent
        fitting = [each for each in joints if each[0] <= end - 2 * bool(language.nests and not each[1])] or joints[:1]
        at, depth, _ = max(
            fitting, key=lambda each: (each[0] - each[2] - 1000 * (indent + each[0] - start < width // 3), each[0])
        )
        yield " " * indent + line[start:at].rstrip(), depth
        start = len(line) - len(line[at:].lstrip())
        indent = later + 4 * (min(max(depth, 1), _DEEPEST) if language.nests else 1)
    yield " " * indent + line[start:], 0


def _in_pieces(string: str, width: int) -> str:
    """Strings side by side are one."""
    if len(string) <= width:
        return string
    return " ".join(string[0] + piece + string[0] for piece in cut(string[1:-1], max(width - 2, WIDTH // 4)))


@cache
def _marks(language: _Language) -> re.Pattern[str]:
    """Joints, and the brackets, strings and comments that bear on them. The first test only saves time."""
    others = language.string, r"[(\[{}\])]", *["  # .*"] * bool(language.nests)
    return re.compile(rf"(?!\B\w)(?:{'|'.join([*(f'({each})' for each in language.joints), *others])})")


def _joints(line: str, language: _Language) -> Iterator[tuple[int, int, int]]:
    """Where the line may break, how many brackets are open there, and what a break there costs, in columns."""
    kinds, depth = len(language.joints), 0
    for mark in _marks(language).finditer(line):
        if kind := mark.lastindex:
            is_between_strings = kind == kinds and line[mark.start() - 1] in "\"'" and line[mark.end()] in "\"'"
            last_resort = kind == kinds and not is_between_strings
            yield mark.start(), depth, language.costs[0] * depth + language.costs[1] * kind + 2000 * last_resort
        elif len(mark[0]) == 1:
            depth += (mark[0] in (language.nests or "([")) - (mark[0] in (")]}" if language.nests else ")]"))
