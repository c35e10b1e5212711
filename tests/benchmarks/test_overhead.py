import numpy as np

import opkiln
from benchmarks import overhead


def test_the_bare_launch_and_each_kind_of_call_run():
    calls = overhead.contenders(opkiln.device())
    assert set(calls) == {overhead.BARE, *overhead.GOALS}
    np.testing.assert_array_equal(calls["plain call, new output"]().numpy(), 2 * np.arange(64) + 1)


def test_a_replay_and_its_bare_launches_run():
    calls = overhead.replays(opkiln.device())
    assert set(calls) == {overhead.BARE, *overhead.REPLAY_GOALS}
    calls["replay"]()
    np.testing.assert_array_equal(calls[overhead.BARE]().numpy(), overhead.RECORDED_CALLS + 1)
