"""Plants faults in the plain source of primitives, which the tile IR only names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable

from opkiln.ir.types import BY_NAME
from opkiln.testing.mutation.mutants import Mutant, Switches

_FLIPPED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_C_TYPE = r"(?:u?(?:char|short|int|long)|float|double)\d*"
# Each kind of fault, with a pattern and what takes its place.
_RULES: tuple[tuple[str, str, Callable[[re.Match[str]], str]], ...] = (
    ("comparison flipped", r"(?<= )(?:<=|>=|==|!=|<|>)(?= )", lambda match: _FLIPPED[match[0]]),
    # A name after a type is being declared.
    (
        "index off by one",
        r"(?:(?<=return )|(?<!\w )\b)(\w+)\[([^\[\]]+)\]",
        lambda match: f"{match[1]}[({match[2]}) + 1]",
    ),
    ("index off by one", r"(?<= )<(?= [^;{}]+; \w+\+\+\))", lambda _: "<="),
    ("wrong identity", rf"(\({_C_TYPE}\))0(?:\.0f?)?(?![\w.])", lambda match: f"{match[1]}1"),
    ("saturation removed", r"\badd_sat\((\w+), (\w+)\)", lambda match: f"({match[1]} + {match[2]})"),
    ("saturation removed", r"\bsub_sat\((\w+), (\w+)\)", lambda match: f"({match[1]} - {match[2]})"),
    ("saturation removed", r"\bclamp\((\w+), \w+, \w+\)", lambda match: match[1]),
)
_NAME = re.compile(r"^INLINE [^(]* (\w+)\(", re.MULTILINE)
_SUFFIXES = re.compile(rf"(?:_(?:{'|'.join(BY_NAME)}|truth|b8|v))+\b")
_PARTICULARS = re.compile(rf"{_SUFFIXES.pattern}|{_C_TYPE}|\b\d[\w.]*")


def planted(text: str, switches: Switches) -> str:
    """One primitive's text for some types. Lines that differ only in types and numbers hold the same mutants."""
    name, lines, seen = _NAME.search(text), text.split("\n"), Counter[str]()
    if name is None:
        return text
    for number, line in enumerate(lines):
        code = "" if line.startswith("#") else line.partition("//")[0]
        shape = _PARTICULARS.sub("", code).strip()
        seen[shape] += 1
        for rule, (kind, pattern, replacement) in enumerate(_RULES):
            for turn, match in enumerate(re.finditer(pattern, code)):
                place = f"{shape} {seen[shape]} {rule} {turn}"
                if switches.is_on(Mutant("primitives", _SUFFIXES.sub("", name[1]), place, kind, shared=True)):
                    lines[number] = line[: match.start()] + replacement(match) + line[match.end() :]
    return "\n".join(lines)
