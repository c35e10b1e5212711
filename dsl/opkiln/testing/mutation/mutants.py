"""Faults to plant in kernel text."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

_FLIPPED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_BALANCED = r"\((?:[^()]|\([^()]*\))*\)"

# Each kind of fault, with a pattern and what takes its place.
RULES: tuple[tuple[str, str, str | Callable[[re.Match[str]], str]], ...] = (
    ("comparison flipped", r"(?<= )(?:<=|>=|==|!=|<|>)(?= )", lambda match: _FLIPPED[match[0]]),
    ("index off by one", rf"\bAT(?:_LANES)?{_BALANCED}(?<!\(form\))", r"(\g<0> + 1)"),
    ("index off by one", r"(?<=[\w\]])\[([^\[\]]+)\]", r"[(\1) + 1]"),
    ("index off by one", r"(?<= )<(?= [^;(){}]+; [^;]*(?:\+\+|\+=)[^;]*\))", "<="),
    ("tail dropped", r"(?<=\blive = )(?!VEC\b)([^;,(]*(?:" + _BALANCED + r")?)", r"0 * (\1)"),
    ("tail dropped", r"\b(?:LIVE|DUE)_LANES\b", "SPLAT(truth_v, true)"),
    ("barrier dropped", rf"\bbarrier{_BALANCED}", "(void)0"),
    ("wrong identity", rf"\b(?:LOWEST|HIGHEST){_BALANCED}", "0"),
    ("wrong identity", r"(?<=\w\))0(?=\.0f?\b|\b(?![.x]))", "1"),
    ("saturation removed", r"\bSATURATE(?=\()", "CONVERT"),
    ("saturation removed", r"\b(ADD|SUB|MUL)_SAT(?=\()", r"\1"),
    ("saturation removed", r"\bCLAMP_TO(?=\()", "CONVERT_INTEGER"),
)
# The prelude's macros that mark a value as having no bearing on any result.
_MARKS = {
    "FOR_SPEED": "it only chooses among ways that come to the same result",
    "FILLER": "it fills lanes or places that nothing uses",
}
# An array's length is no index.
_DECLARATION = re.compile(
    r"(?:(?:^|[;{]|\)(?= t ))\s*(?:__local |const )*(?!else |return )\w+(?:\(.*?\))?|\b(?:struct|union) \{.*\})"
    r" (?:[\w, ]|\[[^\[\]]*\])*$"
)
_DEFINE = re.compile(r"#define (\w+)(?:\([^)]*\))?")


@dataclass(frozen=True)
class Mutant:
    kind: str
    file: str
    # Lines count from 1 and columns from 0.
    line: int
    start: int
    stop: int
    rearrangement: str

    def applied(self, text: str) -> str:
        lines = text.split("\n")
        old = lines[self.line - 1]
        lines[self.line - 1] = old[: self.start] + self.rearrangement + old[self.stop :]
        return "\n".join(lines)

    def excuse(self, text: str) -> str | None:
        """Why this mutant cannot change what a kernel does, where the text around it shows that."""
        line, *following = text.split("\n")[self.line - 1 : self.line + 2]
        if self.rearrangement == "<=" and re.match(r" VEC; (\w+)\+\+\) if \(\1 < live\)", line[self.stop :]):
            return "the loop's extra turn does nothing, since `live` is at most VEC"
        if self.rearrangement == "<=" and (loop := re.match(r" (\w+); (\S+) \+= VEC\)", line[self.stop :])):
            left = f"{loop[1]} - {loop[2]}"
            if any(count in each for each in following for count in (f"min({left}, VEC)", f"VEC, {left})")):
                return "the loop's extra turn has a vector of no lanes"
        enclosing = list[str]()
        for name, bracket in re.findall(r"(\w*)([()])", line[: self.start]):
            enclosing = [*enclosing, name] if bracket == "(" else enclosing[:-1]
        return next((_MARKS[name] for name in enclosing if name in _MARKS), None)

    def describe(self, text: str) -> str:
        old = text.split("\n")[self.line - 1]
        context = old[max(self.start - 45, 0) : self.stop + 35].strip(" \\")
        change = f"`{old[self.start : self.stop]}` becomes `{self.rearrangement}`"
        return f"{self.file}:{self.line}:{self.start + 1}: {self.kind}: {change} in: {context}"


def selectors_of(source: str) -> set[str]:
    """The macros that `#if` uses. They choose code, and are none themselves."""
    found = set(re.findall(r"\w+", " ".join(re.findall(r"^\s*#(?:if|elif) (.*)", source, re.MULTILINE))))
    for name, body in re.findall(r"^#define (\w+)(.*)", source, re.MULTILINE)[::-1] * 2:
        found.update(re.findall(r"\w+", body) if name in found else ())
    return found


def mutants_of(file: str, text: str, selectors: Collection[str] = ()) -> Iterator[Mutant]:
    for number, whole in enumerate(text.split("\n"), 1):
        line = whole.partition("//")[0]
        definition = _DEFINE.match(line)
        if definition[1] in selectors if definition else line.lstrip().startswith(("#", "typedef")):
            continue
        first = definition.end() if definition else 0
        for kind, pattern, rearrangement in RULES:
            for match in re.compile(pattern).finditer(line, first):
                if not (match[0].startswith("[") and _DECLARATION.search(line[first : match.start()])):
                    new = rearrangement(match) if callable(rearrangement) else match.expand(rearrangement)
                    yield Mutant(kind, file, number, match.start(), match.end(), new)
