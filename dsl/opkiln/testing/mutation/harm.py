"""Which mutants may run on a GPU, where a stray access or an endless loop can take other programs down too.

Only those pass that can change no loop, and can move no address by more than the guard bytes.
"""

from __future__ import annotations

import re

from opkiln.ir.expressions import Index, walk
from opkiln.ir.program import Op, blocks
from opkiln.testing.mutation.mutants import Mutant
from opkiln.testing.mutation.sites import Words

_FLOATS = {"f32", "f32_v", "f64", "f64_v"}
_LOOPS_AND_MEMORY = {"for", "while", "do", "__global", "__local", "Geometry", "lane"}
# An address that is a whole operand of one element's read or write. A vector would lose its alignment.
_ONE_ELEMENT = re.compile(r"\b(?:ELEMENT|SET)\(\w+, \w+, $")


def risk(op: Op, mutant: Mutant, text: str, functions: list[Words]) -> str | None:
    """What a mutant in a file with this text might do to a GPU, or None if it is harmless."""
    line = text.split("\n")[mutant.line - 1]
    if not _changes_only_values(mutant, line, functions):
        return "it may move an address far, or change a loop's bounds"
    values = [store.value for block in blocks(op.body) for store in block.stores]
    if any(isinstance(node, Index) and node.extent.loads for node in walk(*values)):
        return "a wrong value may make a loop of the spec very long"
    return None


def _changes_only_values(mutant: Mutant, line: str, functions: list[Words]) -> bool:
    if all(words & _FLOATS and words.isdisjoint(_LOOPS_AND_MEMORY) for words in functions):
        return True
    match mutant.kind:
        case "barrier dropped" | "saturation removed":
            return True
        case "tail dropped":
            return mutant.rearrangement.startswith("0 *")
        case "index off by one":
            return line.startswith("AT(", mutant.start) and bool(_ONE_ELEMENT.search(line[: mutant.start]))
    return False
