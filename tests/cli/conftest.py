from typing import NamedTuple

import pytest

from opkiln.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `opkiln` in an empty folder. Any error that would read as an internal one fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPKILN_TRACEBACK", raising=False)

    def run(*words):
        outcome = Outcome(main(list(map(str, words))), *capsys.readouterr())
        assert "internal error" not in outcome.err
        return outcome

    return run
