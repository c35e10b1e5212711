"""Whatever the text, parsing and checking give a module or a `SpecError`, and nothing else."""

import re

import pytest
from hypothesis import given, settings

from opkiln.diagnostics import SpecError
from opkiln.frontend.semantics import check_text
from opkiln.frontend.syntax import limits
from tests.frontend.syntax.specs import EVERY_FORM, ROOT, damaged, transplanted

SEEDS = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("tests/ops/as_written/*.op"))]
SPECS = damaged([*SEEDS, EVERY_FORM]) | transplanted(SEEDS)


def check(text):
    try:
        check_text(text)
    except SpecError as error:
        assert error.diagnostics
        for diagnostic in error.diagnostics:
            assert re.match(r".+:\d+:\d+: error\[E\d{3}\]: \S", str(diagnostic))


@given(SPECS)
@settings(max_examples=200, derandomize=True, deadline=None)
def test_only_spec_errors_come_out(text):
    check(text)


@pytest.mark.slow
@given(SPECS)
@settings(max_examples=20_000, derandomize=True, deadline=None)
def test_only_spec_errors_come_out_at_length(text):
    check(text)


@pytest.mark.parametrize(
    "wrap",
    ["{} + x[i]", "-{}", "abs({})", "x[i] if x[i] > 0 else {}", "x[i] ?? {}", "max({}, 1)", "sum({} for k in 1)"],
)
def test_the_deepest_expression_that_parses_can_be_checked(wrap):
    value = "x[i]"
    for level in range(limits.DEPTH - 8):
        value = wrap.replace(" k ", f" k{level} ").format(value)
    module = check_text(f"op deep(x: f32[N]) -> (y: f32[N]) {{\n for i in N {{\n y[i] = {value}\n }}\n}}")
    assert [op.name for op in module.ops] == ["deep"]
