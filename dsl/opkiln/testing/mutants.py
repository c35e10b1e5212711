"""Faults to plant in kernel text, and which of them lie in the code that a build compiles."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from opkiln_runtime import Error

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
# An array's length is no index.
_DECLARATION = re.compile(r"(?:^|[;{]|\)(?= t ))\s*(?:__local |const )*(?!else |return )\w+(?:\(.*?\))? [\w, \[\]]*$")
_DEFINE = re.compile(r"#define (\w+)(?:\([^)]*\))?")
_MARKER = re.compile(r"opkiln_mutant_(\d+)")
_TOKEN = re.compile(r"\w+|[(){};]")


@dataclass(frozen=True)
class Mutant:
    kind: str
    file: str
    # Lines count from 1 and columns from 0.
    line: int
    start: int
    stop: int
    replacement: str

    def applied(self, text: str) -> str:
        lines = text.split("\n")
        old = lines[self.line - 1]
        lines[self.line - 1] = old[: self.start] + self.replacement + old[self.stop :]
        return "\n".join(lines)

    def excuse(self, text: str) -> str | None:
        """Why this mutant cannot change what a kernel does, where its line alone shows that."""
        rest = text.split("\n")[self.line - 1][self.stop :]
        if self.replacement == "<=" and re.match(r" VEC; (\w+)\+\+\) if \(\1 < live\)", rest):
            return "the loop's extra turn does nothing, since `live` is at most VEC"
        return None

    def describe(self, text: str) -> str:
        old = text.split("\n")[self.line - 1]
        context = old[max(self.start - 45, 0) : self.stop + 35].strip(" \\")
        change = f"`{old[self.start : self.stop]}` becomes `{self.replacement}`"
        return f"{self.file}:{self.line}:{self.start + 1}: {self.kind}: {change} in: {context}"


def _selectors(source: str) -> set[str]:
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
        for kind, pattern, replacement in RULES:
            for match in re.compile(pattern).finditer(line, first):
                if not (match[0].startswith("[") and _DECLARATION.search(line[first : match.start()])):
                    new = replacement(match) if callable(replacement) else match.expand(replacement)
                    yield Mutant(kind, file, number, match.start(), match.end(), new)


class Sites:
    """The mutants of a program, whose `files` are its parts in order."""

    def __init__(self, files: Mapping[str, str]) -> None:
        selectors = _selectors("\n".join(files.values()))
        self.mutants = [mutant for file, text in files.items() for mutant in mutants_of(file, text, selectors)]
        lines = {file: text.split("\n") for file, text in files.items()}
        for number, mutant in sorted(enumerate(self.mutants), key=lambda each: -each[1].start):
            old = lines[mutant.file][mutant.line - 1]
            lines[mutant.file][mutant.line - 1] = f"{old[: mutant.start]} opkiln_mutant_{number} {old[mutant.start :]}"
        self._marked = "\n".join(line for part in lines.values() for line in part)

    def compiled(self, options: Sequence[str]) -> set[Mutant]:
        """Those that these build options leave in the kernel, or in a function that it can reach."""
        command = [*preprocessor(), "-P", "-w", "-undef", "-nostdinc", "-D__clang__", "-Dcl_khr_fp64", *options, "-"]
        done = subprocess.run(command, input=self._marked, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"{command[0]} could not preprocess a kernel:\n{done.stderr[:1000]}")
        functions = _functions(done.stdout)
        waiting, reached = [name for name, words in functions.items() if "__kernel" in words], set[str]()
        while waiting:
            words = functions.pop(waiting.pop(), set())
            reached |= words
            waiting += words & functions.keys()
        return {self.mutants[int(match[1])] for match in map(_MARKER.fullmatch, reached) if match}


@cache
def preprocessor() -> tuple[str, ...]:
    for command in (("cpp",), ("clang", "-E", "-xc"), ("cc", "-E", "-xc")):
        if shutil.which(command[0]):
            return command
    raise Error("mutation needs a C preprocessor to see which code a kernel compiles: install cpp or clang")


def _functions(source: str) -> dict[str, set[str]]:
    """The words in each function of preprocessed C."""
    found: dict[str, set[str]] = {}
    tokens, start, braces, parentheses, name = _TOKEN.findall(source), 0, 0, 0, ""
    for position, token in enumerate(tokens):
        if token == "(" and not braces and not parentheses:
            name = tokens[position - 1]
        parentheses += (token == "(") - (token == ")")
        braces += (token == "{") - (token == "}")
        if token in ";}" and not braces:
            found.setdefault(name, set()).update(tokens[start:position])
            start, name = position + 1, ""
    found.pop("", None)
    return {name: words for name, words in found.items() if name != "__attribute__"}
