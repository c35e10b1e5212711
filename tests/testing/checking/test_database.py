"""A failure is kept in Hypothesis's example database, and the next check tries it first."""

from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis.database import InMemoryExampleDatabase

from opkiln import ops
from opkiln.ir.types import Scalar
from opkiln.testing.checking import campaign, database
from opkiln.testing.checking.repro import Origin
from opkiln.testing.checking.settings import PROFILES
from tests.testing.spoiled import compiled, doubling_after, impostor

SPEC = "op double<T: float>(x: T[N]) -> (y: T[N]) {\n y = x * 2\n}\n"
RARELY_WRONG = SPEC.replace("x * 2", "x * 2 if x != -inf else 0.0")


@pytest.fixture
def entries():
    """What the database holds, which is the default one meanwhile."""
    kept = InMemoryExampleDatabase()
    settings.register_profile("keeping", database=kept, derandomize=False)
    settings.load_profile("keeping")
    yield lambda: [entry for own in kept.data.values() for entry in own]
    settings.load_profile("seeded")


def job_of(op, **changes):
    chosen = {"builds": 1, "kernels": ("general",), "types": (Scalar.F32,), **changes}
    return campaign.Job(op, Origin("faulty"), replace(PROFILES["quick"], **chosen))


def test_a_failure_is_tried_first_under_any_seed_until_it_is_mended(entries):
    wrong = impostor(SPEC, RARELY_WRONG)
    assert not campaign.run_here(job_of(wrong, seed=1, examples=1)).failures
    assert entries() == []
    first = campaign.run_here(job_of(wrong))
    again = campaign.run_here(job_of(wrong, seed=1, examples=1))
    assert again.failures == first.failures != []
    assert again.cases == 1 and "failed in an earlier check" in again.notes[0]

    assert not campaign.run_here(job_of(wrong, seed=1, examples=1, types=(Scalar.F16,))).failures
    assert len(entries()) == 1
    assert not campaign.run_here(job_of(compiled(SPEC), examples=1)).failures
    assert entries() == []


def test_a_crash_in_a_child_process_is_kept_too(entries):
    job = job_of(doubling_after("__builtin_trap();"), device="cpu")
    *_, last = campaign.run_in_children([job], 1, quiet=True)
    assert "died of SIG" in last.tally.failures[0]
    assert database.read(job.subject, *entries()).case.inputs["x"].dtype == "f32"


def test_a_call_that_the_spec_now_rules_out_is_dropped(entries):
    false = SPEC.replace("\n}", '\n law "positive": y == abs(y)\n}')
    assert "does not hold" in campaign.run_here(job_of(compiled(false))).failures[0]
    longer = job_of(compiled(false.replace("\n y", "\n require N > 3\n y")))
    assert database.read(longer.subject, *entries()) is None
    assert not campaign.run_here(job_of(compiled(false.replace("x: T[N]", "x: T[N] in 0.0..")), examples=1)).failures
    assert entries() == []


def test_a_damaged_entry_is_dropped(entries):
    job = job_of(compiled(SPEC), examples=1)
    for damaged in b"\xff", b"[]", b'{"inputs": 3}':
        job.database.save(damaged)
    assert not campaign.run_here(job).failures
    assert entries() == []


@pytest.mark.parametrize("name", ["add", "pad", "max_pool2d"])
def test_an_entry_gives_the_same_call_back(name):
    job = campaign.Job(getattr(ops, name), Origin("op"), replace(PROFILES["quick"], examples=12))
    for batch in campaign.batches(job, job.chooser()):
        harness = batch.harness()
        for case in batch.stream(harness).cases(batch.count):
            kept = database.read(job.subject, database.Kept(case, batch.variant.steering).entry())
            assert (kept.steering, kept.case.arrangement) == (batch.variant.steering, case.arrangement)
            assert harness.plan(kept.case).kernels == harness.plan(case).kernels
            assert all(kept.case.data[each].tobytes() == array.tobytes() for each, array in case.data.items())
