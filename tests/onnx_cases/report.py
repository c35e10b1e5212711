"""Writes the tables of docs/onnx.md: `python -m tests.onnx_cases.report`."""

from collections import defaultdict
from functools import cache
from pathlib import Path

import onnx

from tests.onnx_cases.adapter import cases, cause, mappings

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
MARKER = "<!-- The rest is generated: python -m tests.onnx_cases.report -->\n"


@cache
def causes(op_type):
    """For each case of an ONNX operator, by name, why it does not map, or None."""
    return {case.name.removeprefix("test_"): cause(case) for case in cases(op_type)}


def mapped(op_types):
    """How many cases of these operators map, and how many there are."""
    found = [each for op_type in op_types for each in causes(op_type).values()]
    return found.count(None), len(found)


def _coverage():
    families = defaultdict(list)
    for op_type, mapping in mappings().items():
        families[mapping.__module__.rpartition(".")[2]].append(op_type)
    yield "| family | cases that map | ONNX operators |\n|---|---|---|"
    for family, op_types in sorted(families.items()):
        yield "| {} | {} of {} | {} |".format(family, *mapped(op_types), ", ".join(op_types))


def _unmapped():
    rows = defaultdict(lambda: defaultdict(list))
    for op_type in mappings():
        for name, why in causes(op_type).items():
            if why:
                rows[why][op_type].append(name)
    yield "| we have no counterpart for | count | cases |\n|---|---|---|"
    for why, groups in sorted(rows.items()):
        listed = [
            f"{len(names)} of {op_type}" if len(names) > 16 else ", ".join(f"`{name}`" for name in sorted(names))
            for op_type, names in groups.items()
        ]
        yield f"| {why} | {sum(map(len, groups.values()))} | {', '.join(listed)} |"


def page():
    version = ".".join(onnx.__version__.split(".")[:2])
    total = "Of the {1} cases that `onnx` {2} has for these operators, {0} map.".format(*mapped(mappings()), version)
    parts = ["## Coverage", total, "\n".join(_coverage()), "## Cases that do not map", "\n".join(_unmapped())]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
