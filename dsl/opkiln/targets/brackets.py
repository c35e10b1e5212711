"""Breaks the long lines of generated Python and C, at the loosest joints first."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass

WIDTH = 136
# A planner's variable keeps no more of the name that a spec gave it.
LONGEST_LOCAL = 48
_INDENT = 4
# Deeper brackets are indented no further, so that a line always has room.
_DEEPEST = 36
STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_MARKS = re.compile(rf"{STRING}|[()\[\]{{}}]")
_CHARACTER = re.compile(r"\\(?:ud[89ab]..\\ud...|x..|u....|U.{8}|[0-7]{1,3}|.)|.", re.DOTALL)
# The spaces at which a line may break, from the loosest binding to the tightest.
_JOINTS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=[,;]) ",
        r" (?=for )",
        r" (?=else |: )",
        r" (?=if |\? )",
        r" (?=or |\|\| )",
        r" (?=and |&& )",
        r" (?=[<>=!]= |[<>] |in |not in |is )",
        r" (?=[-+|] )",
        r" (?=\* |// |% )",
    )
]
_PYTHON_STATEMENT = re.compile(r"((?:if|elif) |from \S+ import |[^(=]* = )(.*?)(:?)")
_COMMENT = re.compile(r"(#|/\*|\*) ")


def wrap_python(text: str) -> str:
    return "\n".join(_PYTHON.line(line) if len(line) > WIDTH else line for line in text.split("\n"))


def wrap_c(text: str) -> str:
    return "\n".join(_C.line(line) if len(line) > WIDTH else line for line in text.split("\n"))


def wrap_json(text: str) -> str:
    """Its strings must be short, as they cannot be broken."""
    return "\n".join(_JSON.line(line) if len(line) > WIDTH else line for line in text.split("\n"))


def cut(text: str, width: int) -> list[str]:
    """Pieces that join to give the text again. They end after a space where they can, and never inside an escape."""
    pieces = [""]
    for word in re.findall(r" *(?:\[[^]]{,40}\]|: |-> |[^ ])+ ?| +", text):
        for part in _CHARACTER.findall(word) if len(word) > width else [word]:
            if len(pieces[-1]) + len(part) > width:
                pieces.append("")
            pieces[-1] += part
    return pieces


def _outline(text: str) -> tuple[str, list[tuple[int, int]]]:
    """The text with the insides of its outermost brackets and strings blanked, and where those insides are."""
    insides, depth, start = [], 0, 0
    for mark in _MARKS.finditer(text):
        if mark[0] in "([{":
            start, depth = start if depth else mark.end(), depth + 1
        elif mark[0] in ")]}" and depth:
            if not (depth := depth - 1):
                insides.append((start, mark.start()))
        elif not depth and len(mark[0]) > 1:
            insides.append((mark.start() + 1, mark.end() - 1))
    outline = list(text)
    for start, end in insides:
        outline[start:end] = "." * (end - start)
    return "".join(outline), insides


def _parts(text: str, outline: str) -> list[str]:
    for joint in _JOINTS:
        if ends := [found.start() for found in joint.finditer(outline)]:
            return [text[start + 1 : end] for start, end in zip([-1, *ends], [*ends, len(text)], strict=True)]
    return [text]


@dataclass(frozen=True)
class _Language:
    # Python's statements break only inside brackets, and a heading's last bracket sets it off from its body.
    is_python: bool
    # Whether strings side by side are one.
    joins_strings: bool = True

    def line(self, line: str) -> str:
        text = line.lstrip(" ")
        indent = len(line) - len(text)
        if comment := _COMMENT.match(text):
            later = " " * indent + {"/*": " * "}.get(comment[1], comment[0])
            return textwrap.fill(line, WIDTH, subsequent_indent=later)
        outline, insides = _outline(text)
        if self.is_python and (found := _PYTHON_STATEMENT.fullmatch(text)):
            head, value, colon = found.groups()
            if len(_parts(value, outline[len(head) :].removesuffix(colon))) > 1 or not value.endswith((")", "]", "}")):
                text = f"{head}({value}){colon}"
                outline, insides = _outline(text)
        is_item = text.endswith(",") or (not self.is_python and text[0] == '"')
        return "\n".join(self._fold(text, indent) if is_item else self._open(text, outline, insides, indent, False))

    def _fold(self, text: str, indent: int) -> list[str]:
        """For text that may break anywhere between tokens."""
        if indent + len(text) <= WIDTH:
            return [" " * indent + text]
        outline, insides = _outline(text)
        parts = _parts(text, outline)
        if len(parts) == 1:
            return self._open(text, outline, insides, indent, True)
        lines: list[str] = []
        has_room = False
        for part in parts:
            if has_room and len(lines[-1]) + 1 + len(part) <= WIDTH:
                lines[-1] += f" {part}"
            else:
                lines += (folded := self._fold(part, indent))
                has_room = len(folded) == 1
        return lines

    def _open(self, text: str, outline: str, insides: list[tuple[int, int]], indent: int, is_free: bool) -> list[str]:
        """Breaks inside the largest bracket or string."""
        margin, inner = " " * indent, max(min(indent + _INDENT, _DEEPEST), indent)
        insides = [each for each in insides if self.joins_strings or text[each[0] - 1] != '"']
        start, end = max(insides, key=lambda inside: inside[1] - inside[0], default=(0, 0))
        if indent + start > WIDTH or start == end:
            return self._at_space(text, outline, indent, is_free)
        head, tail = text[:start], text[end:]
        if head[-1] in "\"'":
            pieces = cut(text[start:end], max(WIDTH - indent - len(head) - 3, WIDTH // 3))
            lines = [f"{margin}{head[-1]}{piece}{head[-1]}" for piece in pieces]
            lines[0] = margin + head[:-1] + lines[0].lstrip(" ")
            return [*lines[:-1], *self._ending(lines[-1], tail[1:], indent, True)]
        lines = [margin + head, *self._fold(text[start:end], inner)]
        if not self.joins_strings and len(head) == 1:
            # An object's members line up behind its brace.
            lines = self._fold(text[start:end], indent + 1)
            lines[0] = margin + head + lines[0].lstrip(" ")
        if self.is_python and tail.endswith((":", "...")):
            lines.append(margin)
        return [*lines[:-1], *self._ending(lines[-1], tail, indent, is_free)]

    def _ending(self, last: str, tail: str, indent: int, is_free: bool) -> list[str]:
        if len(last) + len(tail) <= WIDTH + _INDENT:
            return [last + tail]
        outline, insides = _outline(tail)
        rest = self._fold(tail.lstrip(" "), indent) if is_free else self._open(tail, outline, insides, indent, False)
        return [last, *rest] if last.strip() else rest

    def _at_space(self, text: str, outline: str, indent: int, is_free: bool) -> list[str]:
        """The last resort, for long names."""
        space = outline.rfind(" ", 1, WIDTH - indent)
        if indent + len(text) <= WIDTH or (space < 0 and (space := outline.find(" ")) < 0):
            return [" " * indent + text]
        rest, joiner = text[space + 1 :], " \\" * (self.is_python and not is_free)
        return [" " * indent + text[:space] + joiner, *self._open(rest, *_outline(rest), indent, is_free)]


_PYTHON, _C, _JSON = _Language(True), _Language(False), _Language(False, False)
