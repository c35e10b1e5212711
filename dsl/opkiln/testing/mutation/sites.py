"""Finds the mutants that lie in the code that a build compiles."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache

from opkiln.testing.mutation import compilers
from opkiln.testing.mutation.mutants import Mutant, mutants_of, selectors_of
from opkiln_runtime import Error

_MARKER = re.compile(r"opkiln_mutant_(\d+)")
_TOKEN = re.compile(r"\w+|[(){};]")
_TESTED = re.compile(r"(?:\bdefined\(|#ifdef )((?:__|cl_)\w+)")

# All that is kept of a preprocessed function.
Words = set[str]


class Sites:
    """The mutants of a program, whose `files` are its parts in order."""

    def __init__(self, files: Mapping[str, str]) -> None:
        source = "\n".join(files.values())
        selectors = selectors_of(source)
        self._tested = tuple(sorted(set(_TESTED.findall(source))))
        self.mutants = [mutant for file, text in files.items() for mutant in mutants_of(file, text, selectors)]
        lines = {file: text.split("\n") for file, text in files.items()}
        for number, mutant in sorted(enumerate(self.mutants), key=lambda each: -each[1].start):
            old = lines[mutant.file][mutant.line - 1]
            lines[mutant.file][mutant.line - 1] = f"{old[: mutant.start]} opkiln_mutant_{number} {old[mutant.start :]}"
        self._marked = "\n".join(line for part in lines.values() for line in part)

    def compiled(self, where: str | None, options: Sequence[str]) -> dict[Mutant, list[Words]]:
        """Those that a device's compiler finds in the kernel or what it calls, with the functions they are in."""
        macros = [f"-D{name}" for name in compilers.predefined(where, self._tested)]
        macros += [option for option in compilers.own_options(where) if option.startswith("-D")]
        command = [*preprocessor(), "-P", "-w", "-undef", "-nostdinc", *macros, *options, "-"]
        done = subprocess.run(command, input=self._marked, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"{command[0]} could not preprocess a kernel:\n{done.stderr[:1000]}")
        functions, found = _functions(done.stdout), dict[Mutant, list[Words]]()
        waiting = [name for name, words in functions.items() if "__kernel" in words]
        while waiting:
            words = functions.pop(waiting.pop(), set())
            waiting += words & functions.keys()
            for match in filter(None, map(_MARKER.fullmatch, words)):
                found.setdefault(self.mutants[int(match[1])], []).append(words)
        return found


@cache
def preprocessor() -> tuple[str, ...]:
    for command in (("cpp",), ("clang", "-E", "-xc"), ("cc", "-E", "-xc")):
        if shutil.which(command[0]):
            return command
    raise Error("mutation needs a C preprocessor to see which code a kernel compiles: install cpp or clang")


def _functions(source: str) -> dict[str, Words]:
    """The words in each function of preprocessed C."""
    found: dict[str, Words] = {}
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
