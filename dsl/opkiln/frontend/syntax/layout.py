"""Groups tokens into logical lines, and lines into items, so that one mistake spoils no more than its own line.

A newline ends a line except inside brackets. A bracket that is never closed would swallow the rest of the file; there,
indentation says where the line ends.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opkiln.diagnostics import Source, Span, SpecError
from opkiln.frontend.syntax import limits
from opkiln.frontend.syntax.tokens import INFIX_WORDS, ITEM_WORDS, Token, refusal, tokenize

CLOSERS = {"(": ")", "[": "]", "{": "}"}
TOO_DEEP = "E010"

# Outside a comment or a string, two words in a row that can only begin an item.
_ITEM_START = re.compile(rf"({'|'.join(ITEM_WORDS)})[^\S\n]+(?!(?:if|else|for|and|or)\b)([A-Za-z_]\w*)", re.ASCII)
_STATEMENT_ONLY = frozenset({"let", "require", "return", "{", "}"})


@dataclass(frozen=True, slots=True)
class Line:
    """A logical line's tokens, without comments and newlines, and its brackets that nothing closes."""

    tokens: Sequence[Token]
    unclosed: Sequence[Token] = ()

    @property
    def braces(self) -> int:
        """How many more braces it opens than it closes."""
        return sum((token.kind == "{") - (token.kind == "}") for token in self.tokens)

    @property
    def item_name(self) -> str | None:
        """The name of the item that begins here, if one does."""
        found = _item_start(self.tokens[0])
        return found[2] if found else None


def items(source: Source) -> Iterator[list[Line]]:
    """The lines of each item. An item ends where its braces balance, or where another plainly begins."""
    for rows in _stretches(source):
        item: list[Line] = []
        depth = 0
        for line in _lines(rows):
            if item and (depth <= 0 or line.item_name):
                yield item
                item, depth = [], 0
            item.append(line)
            depth += line.braces
            if depth > limits.DEPTH:
                raise too_deep(line.tokens[-1].span)
        if item:
            yield item


def indentation(token: Token) -> int:
    """How far the physical line that holds `token` is indented."""
    text = token.span.source.line_text(token.span.line).expandtabs(4)
    return len(text) - len(text.lstrip())


def after_continuation(lines: Sequence[Line], position: int) -> int:
    """The first line after `position` that is not indented as if it went on with that one."""
    return _indented([line.tokens for line in lines], position)


def too_deep(span: Span) -> SpecError:
    message = f"this is nested more than {limits.DEPTH} levels deep"
    return refusal(TOO_DEEP, message, span, "each operator of a chain counts as a level; name some parts with `let`")


def _item_start(token: Token) -> re.Match[str] | None:
    return _ITEM_START.match(token.span.source.text, token.span.start)


def _stretches(source: Source) -> Iterator[list[list[Token]]]:
    """The rows (physical lines) from one sure beginning of an item to the next. Their limit bounds all later work."""
    rows: list[list[Token]] = []
    length = total = 0
    begins_row = True
    for token in tokenize(source):
        if token.kind in ("NEWLINE", "COMMENT"):
            begins_row = True
            continue
        if begins_row:
            if rows and (found := _item_start(token)) and found[2] not in INFIX_WORDS:
                yield rows
                rows, length = [], 0
            rows.append([])
            begins_row = False
        rows[-1].append(token)
        length, total = length + 1, total + 1
        if total > limits.FILE_TOKENS:
            message = f"this spec is longer than the limit of {limits.FILE_TOKENS} tokens"
            raise refusal("E002", message, token.span, "split it into several files, and import them")
        if length > limits.ITEM_TOKENS:
            message = f"this item is longer than the limit of {limits.ITEM_TOKENS} tokens"
            raise refusal("E002", message, rows[0][0].span, "split it into fns and ops, or pass long data as a tensor")
    yield rows


def _lines(rows: Sequence[Sequence[Token]]) -> Iterator[Line]:
    start = 0
    while start < len(rows):
        end, unclosed = _balanced(rows, start)
        if unclosed:
            end = _indented(rows, start)
        tokens = [token for row in rows[start:end] for token in row]
        yield Line(tokens, [bracket for bracket in unclosed if bracket.span.start <= tokens[-1].span.start])
        start = end


def _balanced(rows: Sequence[Sequence[Token]], start: int) -> tuple[int, list[Token]]:
    """The row after the logical line that begins at `start`, and the brackets left open if that line has no end."""
    opened: list[Token] = []
    for end in range(start + 1, len(rows) + 1):
        for token in rows[end - 1]:
            if token.kind in ("(", "["):
                opened.append(token)
                if len(opened) > limits.DEPTH:
                    raise too_deep(token.span)
            elif opened and token.kind == CLOSERS[opened[-1].kind]:
                opened.pop()
            elif opened and (token.kind in (")", "]") or token.kind in _STATEMENT_ONLY):
                return end, opened
        if end < len(rows) and not opened and not _continues(rows[start], rows[end - 1][-1], rows[end][0]):
            break
    return end, opened


def _continues(first_row: Sequence[Token], last: Token, following: Token) -> bool:
    """Whether a newline outside brackets falls where no statement can end or begin."""
    if following.kind in ("{", "->") or (last.kind, following.kind) == ("}", "else"):
        return last.kind != "{"
    has_type_variables = first_row[0].text == "op" and [token.kind for token in first_row[2:3]] == ["<"]
    return has_type_variables and (last.kind in ("<", ",") or following.kind == ">")


def _indented(rows: Sequence[Sequence[Token]], start: int) -> int:
    """The row after those that look like the rest of row `start`."""
    margin = indentation(rows[start][0])
    for end in range(start + 1, len(rows)):
        first = rows[end][0]
        hangs = indentation(first) > margin or first.kind in (")", "]")
        if not hangs or rows[end - 1][-1].kind == "{" or first.kind == "}":
            return end
    return len(rows)
