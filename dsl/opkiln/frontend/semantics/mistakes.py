"""What checking can refuse, and the limits that it holds specs to. docs/errors.md explains each code."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from enum import Enum

from opkiln.diagnostics import Span
from opkiln.ir.expressions import Apply, Const, Expr, Named, Symbol

MAX_RANK = 8
MAX_VECTOR = 64
MAX_CALL_DEPTH = 32
MAX_IMPORT_DEPTH = 32
MAX_INSTANTIATIONS = 4096
# Of one op, with all its calls expanded.
MAX_EXPRESSIONS = 20_000
MAX_EXPRESSION_DEPTH = 150
# Of all the ops of a file, and those that they call. It bounds the wait for a refusal of the last.
MAX_FILE_EXPRESSIONS = 200_000
# Comparing names is slow, so of very many, only those that are near in the alphabet are compared.
_MOST_COMPARED = 400
_OPERATORS = {"and": ("and", 1), "eq": ("==", 2), "lt": ("<", 2), "add": ("+", 3), "sub": ("-", 3)}
_OPERATORS |= {"mul": ("*", 4), "floordiv": ("//", 4), "mod": ("%", 4)}


class Code(Enum):
    UNKNOWN_NAME = "E020"
    DUPLICATE = "E021"
    IMPORT = "E022"
    CYCLE = "E023"
    LIMIT = "E024"
    MISPLACED = "E025"
    ANNOTATION = "E026"
    WRONG_KIND = "E027"
    ARGUMENTS = "E028"
    OPERAND = "E030"
    MIXED_TYPES = "E031"
    NARROWING = "E032"
    LITERAL = "E033"
    SATURATE = "E034"
    CHOICE = "E035"
    TENSOR_TYPE = "E036"
    RANK = "E040"
    SHAPE = "E041"
    NOT_ON_HOST = "E042"
    ALWAYS_FAILS = "E043"
    OPTIONAL = "E044"
    TARGET = "E050"
    RACE = "E051"
    UNWRITTEN = "E052"
    READ_TOO_EARLY = "E053"
    EXAMPLE = "E060"
    NO_DERIVATIVE = "E070"


class Mistake(Exception):
    """An error in a spec. Without a `span`, it points at the innermost expression or statement."""

    def __init__(self, code: Code, message: str, hint: str | None = None, span: Span | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.hint, self.span = code, message, hint, span


class Cascade(Exception):
    """Work cannot go on because of an error that is already reported."""


class Exhausted(Exception):
    """A spec went past a limit, so checking stops altogether."""

    def __init__(self, message: str, hint: str | None = None, span: Span | None = None) -> None:
        super().__init__(message)
        self.message, self.hint, self.span = message, hint, span


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    names = sorted(set(known))
    near = names[max(min(bisect(names, name) - _MOST_COMPARED // 2, len(names) - _MOST_COMPARED), 0) :][:_MOST_COMPARED]
    close = [each for each in names if each.lower() == name.lower()] or get_close_matches(name, near, n=1)
    return f"did you mean {close[0]}?" if close else None


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def axis_name(items: Sequence[Expr], at: int) -> str:
    """For one item of a shape or a subscript. Axes count from the end where a group stands before them."""
    if items[at].vector:
        return "a group of axes"
    if not any(item.vector for item in items[:at]):
        return f"axis {at}"
    return "an axis between its groups" if any(item.vector for item in items[at:]) else f"axis {at - len(items)}"


def as_written(expr: Expr, within: int = 0) -> str:
    """A host value as a spec would have it, as an operand of an operator that binds so tightly."""
    match expr:
        case Const(value=value):
            return str(value)
        case Symbol(name=name) | Named(name=name):
            return name
        case Apply(operation=operation, operands=(a, b)) if operation in _OPERATORS:
            symbol, level = _OPERATORS[operation]
            text = f"{as_written(a, level)} {symbol} {as_written(b, level + 1)}"
            return f"({text})" if level < within else text
        case Apply(operation="neg", operands=(a,)):
            return f"-{as_written(a, len(_OPERATORS))}"
        case Apply(operation="min" | "max" as operation, operands=(a, b)):
            return f"{operation}({as_written(a)}, {as_written(b)})"
    return "..."
