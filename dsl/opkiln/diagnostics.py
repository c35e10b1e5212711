"""Places in a spec, and the errors that point at them."""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from opkiln_runtime.errors import Error

# A longer source line is quoted in part, around the place at fault.
_QUOTE_WIDTH = 160


@dataclass(frozen=True)
class Source:
    """A spec's text, whose lines end in a bare line feed, and the path that messages call it by."""

    path: str
    text: str = field(repr=False)

    @cached_property
    def line_starts(self) -> tuple[int, ...]:
        return (0, *(match.end() for match in re.finditer("\n", self.text)))

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of an offset, both counted from 1."""
        line = bisect_right(self.line_starts, offset)
        return line, offset - self.line_starts[line - 1] + 1

    def line_text(self, line: int) -> str:
        start = self.line_starts[line - 1]
        end = self.text.find("\n", start)
        return self.text[start:] if end < 0 else self.text[start:end]


@dataclass(frozen=True, slots=True)
class Span:
    """The characters from `start` up to, but not including, `end`."""

    source: Source
    start: int
    end: int

    @property
    def path(self) -> str:
        return self.source.path

    @property
    def line(self) -> int:
        return self.source.position(self.start)[0]

    @property
    def column(self) -> int:
        return self.source.position(self.start)[1]

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def to(self, last: Span) -> Span:
        """The span from the start of this one to the end of `last`."""
        return Span(self.source, self.start, last.end)

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One error in a spec. docs/errors.md explains each `code`."""

    code: str
    message: str
    span: Span
    hint: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.span}: error[{self.code}]: {self.message}", *_quote(self.span)]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class SpecError(Error):
    """A spec is at fault. `diagnostics` holds each error found, once, in the order of the text."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(sorted(dict.fromkeys(diagnostics), key=lambda one: (one.span.path, one.span.start)))
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


def _quote(span: Span) -> list[str]:
    """The span's first line, and carets under the span."""
    line = span.source.line_text(span.line)
    if not line.strip():
        return []
    start = span.column - 1
    first = max(0, min(start - _QUOTE_WIDTH // 2, len(line) - _QUOTE_WIDTH))
    last = first + _QUOTE_WIDTH
    before = _printable(("..." if first else "") + line[first:start])
    marked = _printable(line[start : min(start + span.end - span.start, last)])
    after = _printable(line[start:last] + ("..." if last < len(line) else ""))
    return [(before + after).rstrip(), " " * _width(before) + "^" * max(1, _width(marked))]


def _printable(text: str) -> str:
    """Keeps tabs from shifting the carets, and control characters from reaching a terminal."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text.replace("\t", "    "))


def _width(text: str) -> int:
    """How many terminal cells the text fills."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if not unicodedata.combining(c))
