"""Cuts a spec's text into tokens, and gives literals their values."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.diagnostics import Diagnostic, Source, Span, SpecError
from opkiln.frontend.syntax import limits, tree

RESERVED = frozenset({"and", "else", "for", "if", "let", "not", "or", "require", "return"})
ITEM_WORDS = ("import", "type", "fn", "op")
# Keywords that follow an expression or a name. Like the item words, they are names anywhere else.
INFIX_WORDS = frozenset({"by", "fails", "in", "is", "while", "with"})

_ESCAPES = {"\\": "\\", '"': '"', "n": "\n", "t": "\t"}

# A number takes in any letters that touch it, so that `1.0f` is one error; it never takes the dot of a `..`.
# Python 3.11.0 to 3.11.4 get possessive repeats wrong, so there are none. Some branch matches wherever the blanks end,
# and a string can be read in only one way, so the time is linear without them.
_TOKEN = re.compile(
    r"""[ \t\f]*(?:
      (?P<NAME>[A-Za-z_]\w*)
    | (?P<NUMBER>0[xX]\w* | \.?\d\w* (?: (?: (?<=[eE])[-+]\d | \.(?!\.) ) \w* )* )
    | (?P<SYMBOL>\*\* | // | << | >> | [<>=!~]= | \?\? | -> | \.\. | [-+*/%&|^~<>=@?:,.()\[\]{}])
    | (?P<NEWLINE>\n)
    | (?P<COMMENT>\#.*)
    | (?P<STRING>"[^"\\\n]*(?:\\.[^"\\\n]*)*")
    | (?P<INVALID>".* | [\u201c-\u201e][^"\u201c-\u201e\n]*["\u201c-\u201e]?
        | ['\u2018\u2019][^'\u2018\u2019\n]*['\u2018\u2019]? | [^\0-\x7f]+ | .)
    | \Z)""",
    re.VERBOSE | re.ASCII,
)

# What a character that word processors and other languages supply was probably meant to be.
_MEANT = {
    **dict.fromkeys("'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb", 'write strings in straight double quotes: "text"'),
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "write the ASCII minus sign, `-`"),
    **dict.fromkeys("\u00d7\u00b7\u22c5\u2217", "write `*`"),
    "\u00f7": "write `/`",
    "\u2264": "write `<=`",
    "\u2265": "write `>=`",
    "\u2260": "write `!=`",
    "\u2248": "write `~=`",
    "\u2192": "write `->`",
    "\u2026": "write `..`",
    "\u221e": "write `inf`",
    "\u00b2": "write `** 2`",
    ";": "a statement ends at the end of its line",
    "!": "write `not`",
    "\\": "to continue on the next line, put the expression in parentheses",
}


@dataclass(frozen=True, slots=True)
class Token:
    """`kind` is NAME, NUMBER, STRING, NEWLINE, COMMENT or INVALID; for a symbol or a reserved word it is the text."""

    kind: str
    text: str
    span: Span


def tokenize(source: Source) -> Iterator[Token]:
    """Every token, with comments and newlines. What is no token comes as INVALID, for `leaf` to explain."""
    for match in _TOKEN.finditer(source.text):
        if kind := match.lastgroup:
            text = match[kind]
            span = Span(source, *match.span(kind))
            yield Token(text if kind == "SYMBOL" or text in RESERVED else kind, text, span)


def leaf(token: Token) -> tree.Name | tree.Integer | tree.Float | tree.String | None:
    """The node for a name or a literal, and `None` for other tokens. Raises `SpecError` for a malformed token."""
    match token.kind:
        case "NAME":
            _check_length(token, "name", len(token.text), limits.NAME_LENGTH)
            return tree.Name(token.span, token.text)
        case "NUMBER":
            _check_length(token, "number", len(token.text), limits.NUMBER_LENGTH)
            return _number(token)
        case "STRING":
            _check_length(token, "string", len(token.text) - 2, limits.STRING_LENGTH)
            return _string(token)
        case "INVALID":
            raise _invalid(token)
    return None


def refusal(code: str, message: str, span: Span, hint: str | None = None) -> SpecError:
    return SpecError([Diagnostic(code, message, span, hint)])


def _check_length(token: Token, what: str, length: int, limit: int) -> None:
    if length > limit:
        raise refusal("E006", f"this {what} has {length} characters; the limit is {limit}", token.span)


def _number(token: Token) -> tree.Integer | tree.Float:
    text = token.text
    try:
        is_float = text[:2].lower() != "0x" and any(mark in text for mark in ".eE")
        value = float(text) if is_float else int(text, 0)
    except ValueError:
        hint = "numbers look like 12, 0xFF, 0.5 and 1e-5, with no suffix or leading zero; a product needs its `*`"
        raise refusal("E005", f"`{text}` is not a number", token.span, hint) from None
    if isinstance(value, float):
        if math.isinf(value):
            raise refusal("E006", f"{text} is too large for f64", token.span, "for infinity, write `inf`")
        return tree.Float(token.span, value)
    if value.bit_length() > limits.INTEGER_BITS:
        message = f"{text} does not fit in {limits.INTEGER_BITS} bits"
        raise refusal("E006", message, token.span, "write it as a float, with a `.0` or an exponent")
    return tree.Integer(token.span, value)


def _string(token: Token) -> tree.String:
    def unescape(escape: re.Match[str]) -> str:
        if escape[1] not in _ESCAPES:
            start = token.span.start + 1 + escape.start()
            span = Span(token.span.source, start, start + 2)
            raise refusal("E004", "this is not an escape", span, r"the escapes are \\, \", \n and \t")
        return _ESCAPES[escape[1]]

    return tree.String(token.span, re.sub(r"\\(.)", unescape, token.text[1:-1]))


def _invalid(token: Token) -> SpecError:
    character, span = token.text[0], token.span
    if character == '"':
        if not (curly := re.search("[\u201c-\u201e]", token.text)):
            return refusal("E004", "this string is not closed", span, 'a string ends with " on the same line')
        character, span = curly[0], Span(span.source, span.start + curly.start(), span.start + curly.end())
    return refusal("E003", f"{_character_name(character)} is not part of the language", span, _meant(character))


def _character_name(character: str) -> str:
    if character.isascii() and character.isprintable():
        return f"the character `{character}`"
    name = f"U+{ord(character):04X} {unicodedata.name(character, 'control character')}"
    return f"`{character}` ({name})" if character.isprintable() else name


def _meant(character: str) -> str | None:
    if character in _MEANT:
        return _MEANT[character]
    if character.isspace():
        return "it looks like a space: replace it with a plain one"
    if not character.isprintable():
        return "it is invisible: delete it"
    if not character.isascii() and (plain := unicodedata.normalize("NFKC", character)).isascii():
        return f"write `{plain}`"
    if character.isalpha():
        return "names use ASCII letters, digits and `_`; comments and strings may hold any text"
    return None
