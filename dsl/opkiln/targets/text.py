"""Jinja set-up, and spec text made safe to put in generated files."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib import resources
from pathlib import Path

from jinja2 import BaseLoader, ChoiceLoader, Environment, FileSystemLoader, StrictUndefined

from opkiln.host import functions
from opkiln.targets.wrapping import WIDTH, cut

# A planner's variable keeps no more of the name that a spec gave it.
LONGEST_LOCAL = 48


def environment(overrides: Path | None) -> Environment:
    """The built-in templates, after those in `overrides`, which are read anew each time."""
    return _built_in() if overrides is None else _environment(ChoiceLoader([FileSystemLoader(overrides), _loader()]))


def _loader() -> BaseLoader:
    return FileSystemLoader(str(resources.files("opkiln.templates")))


@cache
def _built_in() -> Environment:
    return _environment(_loader())


def _environment(loader: BaseLoader) -> Environment:
    found = Environment(
        loader=loader,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    found.filters.update(python=python_literal, docstring=docstring)
    found.filters["replace_word"] = lambda text, word, new: re.sub(rf"\b{word}\b", new, text)
    found.filters["xor_digit"] = lambda number, other: f"{number ^ other:x}"
    return found


def shared_functions(templates: Environment) -> functions.Functions:
    """Their templates are Python as they stand."""
    loader = templates.loader or _loader()
    return functions.read(lambda path: loader.get_source(templates, path)[0])


def python_literal(value: object) -> str:
    match value:
        case str():
            return json.dumps(value) if value.isascii() and '"' not in value else ascii(value)
        case tuple() | list():
            return f"({', '.join(map(python_literal, value))}{',' * (len(value) == 1)})"
        case dict():
            return (
                "{" + ", ".join(f"{python_literal(key)}: {python_literal(item)}" for key, item in value.items()) + "}"
            )
    return repr(value)


def docstring(text: str) -> str:
    escaped = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text.replace("\\", "\\\\"))
    escaped = escaped.replace('"""', '\\"\\"\\"')
    lines = [piece.rstrip(" ") for line in escaped.split("\n") for piece in cut(line, WIDTH - len('    """"""'))]
    escaped = "\n".join(lines)
    return f'"""{escaped}\n"""' if "\n" in escaped or escaped.endswith('"') else f'"""{escaped}"""'


def comment(text: str) -> str:
    """One line of ASCII that stays inside a C comment of either kind, and joins no next line to it."""
    plain = "".join(c if " " <= c <= "~" else " " if c.isspace() else ascii(c)[1:-1] for c in text).rstrip()
    plain = plain.replace("*/", "* /").replace("/*", "/ *").replace("??/", "?? /")
    return plain + "." if plain.endswith("\\") else plain


def string_name(value: str) -> str:
    """The C identifier for a string. The planners' `flag` spells it the same way."""
    return "is_" + re.sub("(?!_[A-Za-z])[^A-Za-z0-9]", lambda odd: f"_0{ord(odd[0]):x}_", value)
