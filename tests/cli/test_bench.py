import json
import re
from pathlib import Path

import pytest

import opkiln
from opkiln import timing, tuning
from opkiln_runtime.steering import Steering, steer

SPEC = """
op doubled(x: f32[N]) -> (y: f32[N]) {
    y = 2 * x
}

op pick(x: f32[N], at: i32[K] in 0..N) -> (y: f32[K]) {
    for k in K {
        y[k] = x[at[k]]
    }
}
"""


@pytest.fixture
def bench(command, monkeypatch, tmp_path):
    """Timing is by a clock that says that each later contender is twice as fast."""

    def interleave(stopwatches):
        assert all(stopwatch(1) > 0 for stopwatch in stopwatches.values())
        return {name: timing.Timing(0.5**place, 0.0) for place, name in enumerate(stopwatches)}

    monkeypatch.setattr(timing, "interleave", interleave)
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    Path("a.op").write_text(SPEC)
    return lambda *words: command("bench", "a.op", *words)


def saved_knobs():
    (file,) = Path("cache/tuning").glob("*.json")
    (calls,) = json.loads(file.read_text())["ops"].values()
    (kernels,) = calls.values()
    return {(kernel, name): value for kernel, knobs in kernels.items() for name, value in knobs.items()}


def test_it_reports_time_and_share_of_a_copy(bench):
    outcome = bench("doubled", "x=f32[4096]")
    assert outcome.status == 0
    for text in ("(map)", "time: 1000 ms", "32,768 bytes", "share of copy bandwidth: 50%"):
        assert text in outcome.out
    assert not Path("cache/tuning").exists()


def test_random_data_keeps_to_the_specs_range(bench):
    assert bench("pick", "x=f32[3]", "at=i32[1000]").status == 0


def test_an_empty_call_is_refused(bench):
    outcome = bench("doubled", "x=f32[0]")
    assert outcome.status == 1
    assert "nothing to time" in outcome.err


def test_tuning_saves_winners_that_later_plans_use(bench):
    x = opkiln.device().empty((1 << 16,), "f32")
    untuned = opkiln.load("a.op").doubled.plan(x).kernels
    assert bench("doubled", "x=f32[65536]", "--tune").status == 0
    op = opkiln.load("a.op").doubled
    assert op.plan(x).kernels == steer(op, Steering(knobs=saved_knobs())).plan(x).kernels != untuned


def test_tuning_rejects_a_candidate_with_a_wrong_result(bench, monkeypatch):
    def wrong_unless_planned(op, steering):
        edit = (lambda text: text.replace("2.0f", "3.0f")) if steering.knobs else None
        return steer(op, Steering(knobs=steering.knobs, edit=edit))

    monkeypatch.setattr(tuning, "steer", wrong_unless_planned)
    outcome = bench("doubled", "x=f32[65536]", "--tune")
    assert re.search(r"rejected: doubled: y\[\d+\] is", outcome.out)
    assert saved_knobs() == {}
