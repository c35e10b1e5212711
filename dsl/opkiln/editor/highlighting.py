"""A Pygments lexer for specs, found by the name `opkiln` or `op` and by the suffix `.op`."""

from __future__ import annotations

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from opkiln.frontend.syntax.tokens import INFIX_WORDS, RESERVED

_TYPES = r"\b(?:bool|int|perm|[iu](?:8|16|32|64)|f(?:16|32|64)|bf16|q(?:u8|i8|i16)|float|integer|quantized|number)\b"
_ANY = r"\bany\b(?![ \t]*\()"
_INFIX = rf"(?:{'|'.join(sorted(INFIX_WORDS))})\b"
# What may follow a name but no keyword: `dim = 1`, `in[i]`, `f(by, with)`.
_NOT_AS_NAME = r"(?![ \t]*[=:,)\]]|\[)"
_NUMBER = r"0[xXbBoO]\w+|(?:\d[\d_]*(?:\.(?!\.)[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]?\d+)?"


def _item(keywords: str, name_kind: object) -> tuple[str, object]:
    """The rule for an item's keyword and name."""
    kinds = bygroups(Keyword.Declaration, Whitespace, name_kind)  # type: ignore[no-untyped-call]
    return rf"^({keywords})([ \t]+)(\w+)", kinds


class OpkilnLexer(RegexLexer):
    name = "opkiln"
    aliases = ("opkiln", "op")
    filenames = ("*.op",)

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r'"(?:[^"\\\n]|\\.)*"', String.Double),
            _item("op|fn", Name.Function),
            _item("type", Name.Class),
            _item("import", Name.Namespace),
            (words(sorted(RESERVED), suffix=r"\b"), Keyword),
            (rf"(?:const|inout|temp|dim|repeat)(?=[ \t]+(?:\*\w|(?!{_INFIX}|if\b|for\b|else\b)[A-Za-z_]))", Keyword),
            (r'law(?=[ \t]*")|example(?=[ \t]*\()', Keyword),
            (rf"(?<=\s){_INFIX}{_NOT_AS_NAME}", Keyword),
            (words(("true", "false", "inf", "nan", "pi"), suffix=r"\b"), Keyword.Constant),
            (f"{_TYPES}|{_ANY}", Keyword.Type),
            (r"[A-Za-z_]\w*(?=\()", Name.Function),
            (r"[A-Za-z_]\w*", Name),
            (r"\.\.|[-+*/%&|^~<>=!@?]+", Operator),
            (_NUMBER, Number),
            (r"[()\[\]{},:.]", Punctuation),
        ]
    }
