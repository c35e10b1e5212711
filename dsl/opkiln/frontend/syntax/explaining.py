"""Words for the place where the parser got stuck: what it expected, and what the author probably meant."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from itertools import pairwise

from opkiln.diagnostics import Span, SpecError
from opkiln.frontend.syntax.automaton import KEYWORD_BEFORE, Stuck
from opkiln.frontend.syntax.layout import CLOSERS, indentation
from opkiln.frontend.syntax.tokens import ITEM_WORDS, RESERVED, Token, refusal

_STATEMENT_WORDS = ("let", "dim", "require", "temp", "for", "repeat", "if", "return", "law", "example")
OPERATORS = frozenset("+ - * / // % ** << >> & | ^ ?? == != < <= > >= ~= and or if is ( [ .".split())  # noqa: SIM905
_KINDS = {"NAME": "a name", "STRING": "a string", "NEWLINE": "the end of the line", "$END": "the end of the line"}
_BREAK_HINT = "a newline ends a statement; to go on in the next line, put the expression in parentheses"

# Habits from other languages, by the token before the one that does not fit and that token; `None` matches any.
_HABITS: dict[tuple[str | None, str | None], str] = {
    ("&", "&"): "write `and`",
    ("|", "|"): "write `or`",
    ("/", "*"): "comments begin with `#`",
    ("=", ">"): "an op's outputs follow `->`",
    ("==", "="): "write `==`",
    ("..", "="): "a range leaves out its upper end; write `lo..hi + 1` to include it",
    ("..", "{"): "a loop's range needs both ends",
    (None, "//"): "comments begin with `#`",
    (None, "/"): "comments begin with `#`",
    (None, "@"): "`@` only pins a dimension in a shape; write a matrix product with `sum`",
    (None, "?"): "write `a if condition else b`; only an optional tensor's type ends in `?`",
    (None, "elif"): "write `else if`",
}
_FOREIGN_WORDS = {
    "def": "fn",
    "func": "fn",
    "function": "fn",
    "kernel": "op",
    "from": "import",
    "use": "import",
    "var": "let",
    "const": "let",
    "assert": "require",
    "while": "repeat",
    "elif": "else if",
}


def explain(tokens: Sequence[Token], stuck: Stuck, unclosed: Sequence[Token]) -> SpecError:
    """`tokens` are one item's, and `unclosed` its round and square brackets that nothing closes."""
    before, rest = tokens[: stuck.position], tokens[stuck.position :]
    if not rest and (braces := _open(before, "{")):
        return _not_closed(_misaligned_brace(before) or braces[-1])
    end = tokens[-1].span
    found = rest[0] if rest else Token("NEWLINE", "\n", Span(end.source, end.end, end.end))
    line = _line_so_far(before)
    if word := _reserved_name(line, found, rest[1:2], stuck.expected):
        message = f"`{word.text}` is a reserved word, so it cannot be a name"
        return refusal("E009", message, word.span, f"call it something else, such as `{word.text}_`")
    if error := _bracket_error(line, found, unclosed) or _generator_error(line, found):
        return error
    if [token.text for token in line] == ["law"]:
        hint = 'a law is `law "name": claim`'
        return refusal("E007", f"expected the law's name as a string, but found {_quote(found)}", found.span, hint)
    if found.kind == "NAME" and len(line) == 1 and line[0].kind == "NAME" and "=" in stuck.expected:
        hint = _suggestion(line[0].text, _STATEMENT_WORDS) or "to name a value, write `let name = value`"
        return refusal("E007", f"no statement begins with `{line[0].text}` and a name", line[0].span, hint)
    message = f"expected {_describe(stuck.expected)}, but found {_quote(found)}"
    return refusal("E007", message, found.span, _hint(line, found, stuck.expected))


def _line_so_far(before: Sequence[Token]) -> Sequence[Token]:
    for position in reversed(range(len(before))):
        if before[position].kind in ("NEWLINE", "{"):
            return before[position + 1 :]
    return before


def _open(tokens: Sequence[Token], openers: str) -> list[Token]:
    """The brackets still open after tokens that the parser has accepted."""
    closers = [CLOSERS[opener] for opener in openers]
    opened: list[Token] = []
    for token in tokens:
        if token.kind in openers:
            opened.append(token)
        elif token.kind in closers:
            opened.pop()
    return opened


def _misaligned_brace(tokens: Sequence[Token]) -> Token | None:
    """The first `{` that is closed further left than its statement begins: that `}` was meant for an outer one."""
    opened: list[tuple[Token, int]] = []
    first = tokens[0]
    for previous, token in pairwise(tokens):
        if previous.kind == "NEWLINE":
            first = token
        if token.kind == "{":
            opened.append((token, indentation(first)))
        elif token.kind == "}":
            brace, margin = opened.pop()
            if indentation(token) < margin:
                return brace
    return None


def _not_closed(bracket: Token) -> SpecError:
    return refusal("E008", f"this `{bracket.text}` is never closed", bracket.span, f"add a `{CLOSERS[bracket.kind]}`")


def _reserved_name(
    line: Sequence[Token], found: Token, following: Sequence[Token], expected: frozenset[str]
) -> Token | None:
    if len(line) == 1 and line[0].kind in RESERVED and found.kind == "=" and line[0].kind != "let":
        return line[0]
    reads_as_name = any(token.kind in (":", "=", ",", ")", "]", "<") or token.text == "in" for token in following)
    if found.kind in RESERVED and "NAME" in expected and (reads_as_name or "INTEGER" not in expected):
        return found
    return None


def _bracket_error(line: Sequence[Token], found: Token, unclosed: Sequence[Token]) -> SpecError | None:
    opened = _open(line, "([")
    if found.kind in (")", "]"):
        if not opened:
            return refusal("E008", f"this `{found.text}` closes nothing", found.span)
        if CLOSERS[opened[-1].kind] != found.kind:
            last = opened[-1]
            hint = f"the `{last.text}` at line {last.span.line}, column {last.span.column} is still open"
            return refusal("E008", f"expected `{CLOSERS[last.kind]}`, but found `{found.text}`", found.span, hint)
    elif found.kind == "}" and not opened and (not line or line[-1].kind == "}"):
        return refusal("E008", "this `}` closes nothing", found.span)
    elif culprits := [bracket for bracket in opened if bracket in unclosed]:
        return _not_closed(culprits[-1])
    return None


def _generator_error(line: Sequence[Token], found: Token) -> SpecError | None:
    if found.kind == "for" and _open(line, "([") and line[-1].kind in ("NAME", "NUMBER", ")", "]"):
        message = "a generator must be the only argument of a reduction"
        return refusal("E011", message, found.span, "write, for example, `max(0, max(x[k] for k in N))`")
    return None


def _quote(token: Token) -> str:
    return "a string" if token.kind == "STRING" else _KINDS["NEWLINE"] if token.kind == "NEWLINE" else f"`{token.text}`"


def _describe(expected: frozenset[str]) -> str:
    if "import" in expected:
        return "`import`, `type`, `fn` or `op`"
    if "let" in expected:
        return "a statement"
    if "INTEGER" in expected:
        return "an expression"
    if {"NAME", "STRING"} <= expected:
        return "a type"
    # Any operator may follow an expression; what would end it says more.
    endings = expected - OPERATORS if "**" in expected else expected - {"[", ".", "("} or expected
    if "NEWLINE" in endings:
        endings -= {"}"}
    words = sorted({_KINDS.get(kind, f"`{kind}`") for kind in endings - set(KEYWORD_BEFORE)})
    if "**" in expected:
        words.append("an operator")
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def _hint(line: Sequence[Token], found: Token, expected: frozenset[str]) -> str | None:
    previous = line[-1].text if line else None
    if habit := _HABITS.get((previous, found.text)) or _HABITS.get((None, found.text)):
        return habit
    if "import" in expected:
        is_statement = found.text in _STATEMENT_WORDS
        return "statements belong inside an op or a fn" if is_statement else _suggestion(found.text, ITEM_WORDS)
    if line and line[0].text == "import":
        return "write `import name`, one to a line, to read name.op"
    if line and line[0].kind == "let" and found.kind == ":":
        return "a `let` takes its value's type; to choose one, cast the value, as in `f32(e)`"
    if line and line[0].text == "example" and "NAME" in expected and "INTEGER" not in expected:
        return "an example names each value, as in `example (x = [1, 2]) -> (y = [2, 4])`"
    if "->" in expected and "fails" not in expected:
        return "an op names its outputs, as in `-> (y: T[N])`"
    if previous == "->":
        return "outputs are named and go in parentheses, as in `-> (y: T[N])`, or `-> (y = [1, 2])` in an example"
    if "{" in expected and found.kind in (":", "NEWLINE"):
        return "a body goes between `{` and `}`"
    if "else" in expected and "**" in expected:
        return "a conditional expression is `a if condition else b`"
    if found.kind == "=" and "==" in expected:
        return "to compare, write `==`"
    if "=" in expected and found.kind in OPERATORS and "**" not in expected and line[0].kind == "NAME":
        return "a statement stores with a plain `=`; to accumulate, use a reduction such as `sum`"
    if (found.kind == "NEWLINE" and previous in (*OPERATORS, "=")) or (not line and found.kind in OPERATORS):
        return _BREAK_HINT
    if expected == {":"}:
        return "a type must follow, as in `x: f32[N]`"
    if found.kind == "NAME" and len(found.text) > 1:
        return _suggestion(found.text, sorted(word for word in expected if word.islower()))
    return None


def _suggestion(word: str, keywords: Sequence[str]) -> str | None:
    foreign = _FOREIGN_WORDS.get(word, "")
    close = [foreign] if foreign.removeprefix("else ") in keywords else get_close_matches(word.lower(), keywords, 1)
    return f"did you mean `{close[0]}`?" if close else None
