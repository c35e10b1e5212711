"""Writes the entries of docs/operators.md from the specs: `python -m scripts.operators_page`."""

from collections.abc import Iterator
from pathlib import Path

from opkiln.frontend.semantics import check_file
from opkiln.ir.program import Op, ValueParameter
from opkiln.ir.types import CLASSES, TypeVariable

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "operators.md"
MARKER = "<!-- The rest is generated from dsl/ops: python -m scripts.operators_page -->\n"
WIDTH = 110


def _types(variable: TypeVariable) -> str:
    """The types of a variable, with a whole class of them in one phrase."""
    left, phrases = list(variable.domain), []
    for name in ("any", "number", "float", "integer", "quantized"):
        if set(CLASSES[name]) <= set(left):
            phrases.append("any type" if name == "any" else f"any {name} type")
            left = [scalar for scalar in left if scalar not in CLASSES[name]]
    return f"`{variable.name}`: " + " or ".join(phrases + [f"`{scalar}`" for scalar in left])


def _choices(op: Op) -> Iterator[str]:
    for parameter in op.parameters:
        # The head of the page explains these two.
        if (
            isinstance(parameter, ValueParameter)
            and parameter.choices
            and parameter.name not in ("activation", "layout")
        ):
            yield f"`{parameter.name}`: " + ", ".join(f'`"{choice}"`' for choice in parameter.choices)


def _wrapped(signature: str) -> str:
    """The signature on short lines, broken only between parameters."""
    lines, depth, start = [""], 0, 0
    for end, character in enumerate(signature, 1):
        depth += (character in "([") - (character in ")]")
        if (character == "," and depth == 1 and "->" not in signature[:end]) or end == len(signature):
            piece, start = signature[start:end], end
            if lines[-1] and len(lines[-1] + piece) > WIDTH:
                lines.append("   ")
            lines[-1] += piece
    return "\n".join(lines)


def _entry(op: Op) -> Iterator[str]:
    yield f"### {op.name}"
    yield f"```text\n{_wrapped(op.signature)}\n```"
    yield op.doc
    if facts := [*map(_types, op.type_variables), *_choices(op)]:
        yield "; ".join(facts) + "."


def page() -> str:
    modules = [check_file(path) for path in sorted((ROOT / "dsl" / "ops").glob("*.op"))]
    families = [module for module in modules if module.ops]
    index = ["| family | operators |", "|---|---|"]
    index += [f"| [{each.name}](#{each.name}) | {', '.join(f'`{op.name}`' for op in each.ops)} |" for each in families]
    parts = ["## Families", "\n".join(index)]
    for family in families:
        parts += [f"## {family.name}", *(part for op in family.ops for part in _entry(op))]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
