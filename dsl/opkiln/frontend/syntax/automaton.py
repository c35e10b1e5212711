"""Runs tokens through Lark's LALR automaton, deciding as it goes which words are keywords."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import lark
from lark.parsers.lalr_interactive_parser import InteractiveParser

from opkiln.frontend.syntax import tree
from opkiln.frontend.syntax.building import Builder
from opkiln.frontend.syntax.tokens import Token, leaf
from opkiln_runtime.system import storage

_LEAVES = {tree.Name: "NAME", tree.Integer: "INTEGER", tree.Float: "FLOAT", tree.String: "STRING"}

# Where a name would fit too, these words are keywords only before one of these kinds of token.
KEYWORD_BEFORE = {
    "const": ("NAME",),
    "dim": ("NAME", "*"),
    "example": ("(",),
    "inout": ("NAME",),
    "law": ("STRING",),
    "repeat": ("NAME", "*"),
    "temp": ("NAME",),
}


@dataclass(frozen=True, slots=True)
class Stuck:
    """No rule fits the token at `position`, which is one past the last if the tokens ran out.

    `expected` holds the keywords, symbols and kinds of token that would have fitted.
    """

    position: int
    expected: frozenset[str]


def grammar() -> str:
    return resources.files("opkiln.frontend.syntax").joinpath("grammar.lark").read_text(encoding="utf-8")


def run(tokens: Sequence[Token]) -> tree.Item | Stuck:
    """The item that the tokens spell. Raises `SpecError` for a malformed literal or call."""
    parser = _parser().parse_interactive()
    position = 0
    try:
        while position < len(tokens):
            _feed(parser, tokens, position)
            position += 1
        item: tree.Item = parser.feed_token(lark.Token("$END", ""))
    except lark.UnexpectedToken:
        return Stuck(position, _expected(tokens, position))
    return item


@cache
def _parser() -> lark.Lark:
    """Making the tables takes longer than compiling a small spec, so they are kept in the user's cache."""
    options: dict[str, Any] = {"parser": "lalr", "lexer": "basic", "start": "item", "keep_all_tokens": True}
    entry = f"grammar/{storage.digest(grammar(), repr(options), lark.__version__, sys.version)}"
    # Lark would write its file in place and read it unchecked, so it only gets a copy.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        file = Path(folder, "tables")
        if stored := storage.load(entry):
            file.write_bytes(stored)
        parser = lark.Lark(grammar(), transformer=Builder(), cache=str(file), **options)
        if not stored:
            storage.store(entry, file.read_bytes())
        return parser
    return lark.Lark(grammar(), transformer=Builder(), **options)


@cache
def _terminals() -> dict[str, str]:
    """Lark's name for each keyword and symbol."""
    return {terminal.pattern.value: terminal.name for terminal in _parser().terminals}


def _feed(parser: InteractiveParser, tokens: Sequence[Token], position: int) -> None:
    token = tokens[position]
    node = leaf(token)
    terminal = _terminals().get(token.text, token.kind)
    value: Token | tree.Node = token
    if node and not (token.text in _terminals() and _is_keyword(parser, tokens, position)):
        terminal, value = _LEAVES[type(node)], node
    parser.feed_token(lark.Token(terminal, token.text))
    # The builder wants our token or node, with its span, where Lark has just pushed its own token.
    parser.parser_state.value_stack[-1] = value


def _is_keyword(parser: InteractiveParser, tokens: Sequence[Token], position: int) -> bool:
    choices = parser.choices()  # type: ignore[no-untyped-call]
    word = tokens[position].text
    if _terminals()[word] not in choices:
        return False
    if "NAME" not in choices:
        return True
    return position + 1 < len(tokens) and tokens[position + 1].kind in KEYWORD_BEFORE.get(word, ())


def _expected(tokens: Sequence[Token], position: int) -> frozenset[str]:
    # An LALR parser may reduce before it finds that a token does not fit, and so forget choices. Hence a fresh one.
    parser = _parser().parse_interactive()
    for earlier in range(position):
        _feed(parser, tokens, earlier)
    texts = {name: text for text, name in _terminals().items()}
    return frozenset(texts.get(name, name) for name in parser.accepts())  # type: ignore[no-untyped-call]
