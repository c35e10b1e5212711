"""Breaks the long lines of C-like text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator

WIDTH = 140
# Where a line may break, the loosest first.
_BREAKS = (
    r"(?<=[{;]) ",
    r"(?<=,) ",
    r" (?=[?:] )",
    r" (?=\|\| |&& )",
    r" (?=[-+|&<>=!]+ )",
    r" (?=[*/%] )",
    r"(?<=\()",
)
_PATTERN = re.compile("|".join(f"({each})" for each in _BREAKS))


def wrapped(lines: Iterable[str], *, in_macro: bool = False) -> str:
    """The lines as one text. A macro's are joined by backslashes."""
    joint = " \\\n" if in_macro else "\n"
    return joint.join(piece for line in lines for piece in _pieces(line, in_macro))


def _pieces(line: str, in_macro: bool) -> Iterator[str]:
    text = line.lstrip()
    indent, is_directive = line[: len(line) - len(text)], text.startswith("#") and not in_macro
    width = WIDTH - 2 * (in_macro or is_directive)
    if len(line) > width and text.startswith("//"):
        yield from textwrap.wrap(
            text[2:].lstrip(), width, initial_indent=f"{indent}// ", subsequent_indent=f"{indent}// "
        )
        return
    while len(line) > width and (at := _best_break(line, len(indent) + 8, width)):
        yield line[:at].rstrip() + " \\" * is_directive
        line = f"{indent}    {line[at:].lstrip()}"
    yield line


def _best_break(line: str, least: int, most: int) -> int:
    """Few brackets around it count most, and then a line that is well filled."""
    best = (0.0, 0)
    for match in _PATTERN.finditer(line, least, most + 3):
        before = line[: match.start()]
        if match.start() <= most and before.count('"') % 2 == 0:
            depth = before.count("(") + before.count("[") - before.count(")") - before.count("]")
            score = match.start() - 25 * depth - 4 * (match.lastindex or 0) - 1000 * (match.start() < most // 3)
            best = max(best, (score + 1e6, match.start()))
    return best[1]
