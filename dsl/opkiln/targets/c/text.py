"""Spec text and names, spelled for C99 and for C++."""

from __future__ import annotations

import re

from opkiln.ir.types import STORABLE, Scalar
from opkiln.schedules.routines.names import spelled

# C99 promises 4095 bytes for a string, after its pieces are joined, and as many for a line.
_LONGEST_STRING = 4000
_ESCAPES = {ord("\n"): "\\n", ord('"'): '\\"', ord("\\"): "\\\\"}
_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_MACROS = (
    "I complex errno far i386 imaginary interface linux math_errhandling near noreturn small stderr stdin stdout unix"
)
_TAKEN = frozenset((_KEYWORDS + _MACROS).split())
# What some header may have made a macro or a type.
_SUSPECT = re.compile(r"[A-Z][A-Z0-9_]+|(PRI|SCN|L_|P_|cl_|opkiln_)\w*|\w*_t")


def field_name(name: str) -> str:
    """A parameter or output as a member of a struct."""
    plain = spelled(name)
    if plain.startswith("_"):
        return f"p{plain}"
    return f"{plain}_" if plain in _TAKEN or _SUSPECT.fullmatch(plain) else plain


def distinct(name: str, taken: set[str]) -> str:
    """`name`, or if that is taken one that ends like it but has a number. The result becomes taken."""
    unique, number = name, 1
    while unique in taken:
        number += 1
        unique = f"{name.rstrip('_')}_{number}" + "_" * name.endswith("_")
    taken.add(unique)
    return unique


def type_constant(scalar: Scalar) -> str:
    return f"{'OPKILN' if scalar in STORABLE else 'OK'}_{str(scalar).upper()}"


def literal(text: str) -> str:
    """An expression for a string of any length. A null character would end it, so it gets UTF-8's long form."""
    data = text.encode().replace(b"\0", b"\xc0\x80")
    if len(data) <= _LONGEST_STRING:
        return _quoted(data)
    return "((const char[]){" + "".join(f"'\\{byte:o}', " for byte in data) + "0})"


def for_the_driver(source: str) -> str:
    """Kernel text without its indentation, blank lines and lines of comment. A line that continues another stays."""
    lines: list[str] = []
    for line in source.split("\n"):
        text = line.strip(" ")
        if lines and lines[-1].endswith("\\"):
            lines.append(" " * line.startswith(" ") + text)
        elif text and not (text.startswith("//") and "*/" not in text and not text.endswith("\\")):
            lines.append(text)
    return "".join(f"{line}\n" for line in lines)


def _quoted(data: bytes) -> str:
    text = re.sub(r"[^ -~]", lambda found: f"\\{ord(found[0]):03o}", data.decode("latin-1").translate(_ESCAPES))
    # Two question marks in a row may start a trigraph.
    return '"' + re.sub(r"(?<=\?)\?", r"\\?", text) + '"'
