"""What holds for the standard library as a whole."""

import subprocess
import sys
from importlib.resources import files

import pytest

from opkiln.frontend.semantics import check_file
from scripts import operators_page

SPECS = sorted(path for path in files("opkiln.specs").iterdir() if path.name.endswith(".op"))


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_every_operator_has_a_docstring_and_a_law_or_an_example(path):
    assert [op.name for op in check_file(path).ops if not (op.doc and (op.laws or op.examples))] == []


def test_the_page_is_current():
    assert operators_page.PAGE.read_text() == operators_page.page(), "run: python -m scripts.operators_page"


def test_an_operator_is_loaded_on_first_use():
    script = (
        "import sys; from opkiln import ops\n"
        "def loaded(): return sorted(name for name in sys.modules if name.startswith('opkiln_ops.'))\n"
        "print(loaded()); ops.relu; print(loaded())"
    )
    before, after = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert before == "[]"
    assert "relu" in after
    assert "softmax" not in after
