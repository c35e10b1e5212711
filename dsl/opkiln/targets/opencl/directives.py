"""Lets definitions that choose by the same `#if`s share them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby

from opkiln.targets.wrapping import WIDTH

_CHOOSING_BODY = re.compile(r"(?P<head>INLINE .* \{)\n(?P<arms>(?:#(?:if|el).*\n    \S.*;\n)+#endif)\n\}")


def sharing_directives(definitions: Iterable[str]) -> list[str]:
    """The same definitions, in the same order for any one build."""
    found: list[str] = []
    for directives, group in groupby(definitions, lambda text: list(_arms(text))):
        if len(texts := list(group)) == 1 or not directives:
            found += texts
            continue
        arms = list(map(_arms, texts))
        for directive in directives:
            found += [directive, *(line for each in arms for line in each[directive])]
        found.append("#endif")
    return found


def _arms(text: str) -> dict[str, list[str]]:
    """The lines after each directive, if the text is one chain of them, or a function whose body is."""
    if function := _CHOOSING_BODY.fullmatch(text):
        arms = _arms(function["arms"]).items()
        short = {directive: [f"{function['head']} {line.strip()} }}"] for directive, (line,) in arms}
        return short if "#else" in short and all(len(line) <= WIDTH for (line,) in short.values()) else {}
    found: dict[str, list[str]] = {}
    own, depth = list[str](), 0
    for line in text.split("\n"):
        opens = line.startswith("#if")
        if depth == 0 and (found or not opens):
            return {}
        depth += opens - (line == "#endif")
        if depth == 1 and line.startswith(("#if", "#el")):
            own = found.setdefault(line, [])
        elif depth:
            own.append(line)
    return found
