"""Ops that update tensors in place are checked as any other."""

import pytest
from hypothesis import given, settings

from opkiln.testing import calls
from tests.testing.checking.test_campaign import assert_reproduces, run
from tests.testing.spoiled import compiled, impostor

APPEND = """
op append(inout cache: f32[B, S], run: f32[B, L], at: i32[B] in 0..S) -> () {
    for b in B, l in L {
        cache[b, at[b] + l] = run[b, l]
    }
    example (cache = [[1.0, 2.0]], run = [[7.0]], at = [1]) -> (cache = [[1.0, 7.0]])
}
"""
DECAY = """
op decay(inout state: f32[N], x: f32[N]) -> (y: f32[N]) {
    let before = state
    state = state / 2
    y = x + state
    law "halved": state ~= before / 2
}
"""


@pytest.mark.parametrize("spec", [APPEND, DECAY], ids=["no output", "an output"])
def test_a_right_update_passes(spec):
    tally = run(compiled(spec), thorough=True, examples=60)
    assert tally.failures == []
    assert tally.cases == 60 and tally.refusals > 5 and tally.examples + len(tally.laws) == 1


@pytest.mark.parametrize(
    ("spec", "old", "new", "message"),
    [
        (APPEND, "= run[b, l]", "= run[b, 0]", "cache["),
        (APPEND, "at[b] + l]", "at[b] + L - 1 - l]", "cache["),
        (DECAY, "state / 2\n    y = x + state", "state / 4\n    y = x + state * 2", "state["),
    ],
)
def test_a_wrong_update_is_caught_and_can_be_run_again(spec, old, new, message):
    op = impostor(spec, spec.replace(old, new))
    (failure,) = run(op).failures
    assert message in failure and "expected" in failure
    assert_reproduces(op, failure)


def test_every_drawn_call_is_valid():
    op = compiled(APPEND)

    @given(calls(op))
    @settings(max_examples=25)
    def valid(call):
        assert op.reference(**call) is None

    valid()
