"""The dialects must keep up with the kernel IR that they share."""

import ast
import re
from pathlib import Path

import pytest

import opkiln.kernel
from opkiln.emit import kernels
from opkiln.emit.dialects import DIALECTS
from opkiln.emit.text import environment


def helpers():
    """Every helper is a word in capitals in the kernel IR's source, so this covers any spec, not just the library."""
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in Path(opkiln.kernel.__file__).parent.glob("*.py")]
    strings = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return {each for each in strings if isinstance(each, str) and re.fullmatch("[A-Z][A-Z_]+", each)}


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_each_helper_is_defined(dialect):
    templates = environment(None)
    text = kernels.prelude(templates, dialect) + templates.loader.get_source(templates, dialect.template("op"))[0]
    defined = set(re.findall(r"^(?:#define|INLINE \w+) (\w+)", text, re.MULTILINE))
    assert {"ELEMENT", "COMBINE", "HELD_READS", "DUE_LANES"} < helpers()
    only_in_contractions = set() if dialect.abilities.has("contraction") else {"FETCH", "LISTED"}
    assert helpers() - defined == only_in_contractions
