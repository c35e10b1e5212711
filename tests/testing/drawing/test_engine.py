"""Hypothesis draws and shrinks: alike in every process, whatever the user's settings, and without litter."""

import os
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import currently_in_test_context, given, settings
from hypothesis import strategies as st

from opkiln.testing.drawing.engine import drawn, simplest

DRAWS = """
from opkiln.testing.drawing.engine import drawn
print([drawn(lambda rng: [rng.randrange(10**6) for _ in range(20)], str(n)) for n in range(10)])
"""


def test_choices_are_drawn_by_hypothesis_and_evenly():
    assert drawn(lambda rng: currently_in_test_context(), "any")
    found = [drawn(lambda rng: (rng.choice("abc"), rng.randrange(1 << 32)), str(n)) for n in range(90)]
    assert min(Counter(letter for letter, _ in found).values()) > 15
    assert len({wide for _, wide in found}) == 90


def test_draws_do_not_depend_on_what_a_process_has_imported_and_leave_no_files(tmp_path):
    (tmp_path / "numbers_.py").write_text(f"NUMBERS = {list(range(0, 10**6, 9973))}, {list(range(50, 150))}")

    def printed(code):
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)

    assert printed(DRAWS) == printed("import numbers_" + DRAWS)
    assert [each.name for each in tmp_path.iterdir()] == ["numbers_.py"]


def test_a_case_may_take_more_choices_than_hypothesis_holds():
    assert len(set(drawn(lambda rng: [rng.randrange(1 << 32) for _ in range(5000)], "any"))) > 4990


def test_an_error_in_making_a_case_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        drawn(lambda rng: rng.randrange(5) / 0, "any")


def test_shrinking_starts_from_a_failure_that_no_search_would_find():
    options = [range(90)] * 8

    def fails(picks):
        return picks[0] == picks[3] == picks[6] == 89 and picks[5] > 40

    assert simplest(options, fails) == [89, 0, 0, 89, 0, 41, 89, 0]
    assert simplest(options, lambda picks: False) is None


@given(st.none())
@settings(max_examples=1)
def test_both_work_inside_a_test_of_the_users(_):
    assert drawn(lambda rng: rng.choice([7]), "any") == 7
    assert simplest([range(9)], lambda picks: picks[0] > 3) == [4]
