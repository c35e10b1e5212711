"""Each spec in faulty/ gives exactly the messages in the text file beside it."""

import re
from pathlib import Path

import pytest

from opkiln.diagnostics import SpecError
from opkiln.frontend.semantics import check_text
from opkiln.frontend.semantics.mistakes import Code

FOLDER = Path(__file__).with_name("faulty")
MANUAL = Path(__file__).parents[3] / "docs" / "errors.md"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.op")), ids=lambda path: path.stem)
def test_a_faulty_spec_gives_its_messages(path):
    with pytest.raises(SpecError) as caught:
        check_text(path.read_text(), path.stem)
    assert f"{caught.value}\n" == path.with_suffix(".txt").read_text()


def test_every_code_has_a_faulty_spec_and_an_entry_in_the_manual():
    codes = {code.value for code in Code}
    shown = {code for path in FOLDER.glob("*.txt") for code in re.findall(r"error\[(\w+)\]", path.read_text())}
    assert codes <= shown
    assert codes <= set(re.findall(r"^\| (E\d+) ", MANUAL.read_text(), re.MULTILINE))
