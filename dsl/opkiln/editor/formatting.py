"""Formats a spec: spaces, indentation and blank lines. Tokens, comments and the author's line breaks stay."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.diagnostics import SpecError
from opkiln.frontend.syntax import parse, tree
from opkiln.frontend.syntax.tokens import Token, tokenize

_INDENT = "    "
_MARK = "\N{BYTE ORDER MARK}"


def format_text(text: str, path: str = "spec.op") -> str:
    """The formatted spec, with the line ends and byte order mark of `text`. Raises `SpecError` for a syntax error."""
    file = parse(text, path)
    if file.diagnostics:
        raise SpecError(file.diagnostics)
    printer = _Printer()
    for word in _words(file):
        printer.add(word)
    line_end = re.search(r"\r\n?|\n|\Z", text)
    newline = (line_end and line_end[0]) or "\n"
    return (_MARK if text.startswith(_MARK) else "") + "".join(line + newline for line in printer.lines)


@dataclass(frozen=True, slots=True)
class _Word:
    """A token and the part that it plays.

    `role` is "operand", "prefix", "open", "close", "slice" or "comment"; for any other token it is the text.
    """

    token: Token
    role: str
    newlines_before: int

    @property
    def ends_operand(self) -> bool:
        return self.role == "operand" or (self.role == "close" and self.token.kind != "}")


def _words(file: tree.File) -> Iterator[_Word]:
    # Only the tree knows whether a word such as `in` is a name, and which `<` begins type variables.
    names = [node.span for item in file.items for node in tree.walk(item) if isinstance(node, tree.Name)]
    in_names = {offset for span in names for offset in range(span.start, span.end)}
    op_names = {item.name.span for item in file.items if isinstance(item, tree.OpDef)}
    brackets: list[str] = []
    previous: _Word | None = None
    newlines = 0
    for token in tokenize(file.source):
        match token.kind:
            case "NEWLINE":
                newlines += 1
                continue
            case "COMMENT":
                role = "comment"
            case "NAME":
                role = "operand" if token.span.start in in_names else token.text
            case "NUMBER" | "STRING":
                role = "operand"
            case kind if kind in "([{" or (kind == "<" and previous and previous.token.span in op_names):
                role = "open"
                brackets.append(kind)
            case kind if kind in ")]}" or (kind == ">" and brackets[-1:] == ["<"]):
                role = "close"
                brackets.pop()
            case "-" | "+" | "~" | "*" if not (previous and previous.ends_operand):
                role = "prefix"
            case ":" if brackets[-1:] == ["["]:
                role = "slice"
            case kind:
                role = kind
        word = _Word(token, role, newlines)
        yield word
        newlines = 0
        if role != "comment":
            previous = word


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._previous: _Word | None = None
        self._level = 0
        # For each open bracket, the level that its closer returns to.
        self._margins: list[int] = []
        self._after_body = False

    def add(self, word: _Word) -> None:
        previous = self._previous
        if previous is None or self._breaks(previous, word):
            if previous and self._wants_blank_line(previous, word):
                self.lines.append("")
            self._level = self._margins[-1] + (word.role != "close") if self._margins else 0
            self.lines.append(_INDENT * self._level)
            self._after_body = False
        else:
            self.lines[-1] += _gap(previous, word)
        self.lines[-1] += word.token.text.rstrip()
        if word.role == "open":
            # A body is indented from its statement, even if the `{` is on one of the statement's later lines.
            self._margins.append(len(self._margins) if word.token.kind == "{" else self._level)
        elif word.role == "close":
            self._margins.pop()
            self._after_body = word.token.kind == "}" and not self._margins
        self._previous = word

    @staticmethod
    def _breaks(previous: _Word, word: _Word) -> bool:
        joins = word.token.kind in ("{", "->") or (previous.token.kind, word.token.kind) == ("}", "else")
        return word.newlines_before > 0 and (previous.role == "comment" or not joins)

    def _wants_blank_line(self, previous: _Word, word: _Word) -> bool:
        return self._after_body or (word.newlines_before > 1 and previous.role != "open" and word.role != "close")


def _gap(left: _Word, right: _Word) -> str:
    """What goes between two neighbours on a line."""
    if right.role == "comment":
        return "  "
    if left.token.kind == "{" or right.token.kind in ("{", "}"):
        return "" if (left.role, right.role) == ("open", "close") else " "
    if left.token.kind == "NUMBER" and (right.role == "." or (right.role == ".." and left.token.text.endswith("."))):
        return " "  # Without it, the number would gain or lose a dot.
    if right.role in ("close", ",", ":", "?", ".") or left.role in ("open", "prefix", ".", "slice"):
        return ""
    if right.role in ("open", "slice", ".."):
        return "" if left.ends_operand or left.role == ".." else " "
    return "" if left.role == ".." and right.role != "=" else " "
