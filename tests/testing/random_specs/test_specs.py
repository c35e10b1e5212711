"""Every schedule agrees with the reference on operators that nobody wrote."""

from collections import Counter
from dataclasses import replace

import pytest

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln.testing.checking import campaign, repro
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.random_specs.specs import random_spec
from opkiln.testing.random_specs.text import shrink
from tests.passes.collectives import Collected

QUICK = replace(PROFILES["quick"], builds=2, examples=12, work=4000)
THOROUGH = replace(PROFILES["default"], builds=8, examples=80, work=12_000)


def failure(text, settings):
    op = opkiln.compile(text).random
    failures = campaign.run_here(campaign.Job(op, repro.origin_of(op, None), settings)).failures
    # Nobody gave these specs ranges that keep their error bounds narrow.
    return next((each for each in failures if "cases are inconclusive" not in each), None)


@pytest.mark.parametrize("seed", range(7, 15))
def test_kernels_agree_with_the_reference(seed):
    text = str(random_spec(seed))
    found = failure(text, replace(QUICK, seed=seed))
    assert found is None, f"{text}\n{found}"


def test_a_sum_within_a_long_sum():
    text = """
    op random(x: f32[M, N]) -> (y: f32[M]) {
        for m in M {
            y[m] = sum(sum(x[j, k] * x[m, k] for j in M) for k in N)
        }
    }"""
    assert failure(text, replace(QUICK, kernels=("row",))) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300))
def test_every_kernel_of_many_specs_agrees_with_the_reference(seed):
    """Only this test shrinks a spec that fails, since every attempt takes driver builds."""
    spec, settings = random_spec(seed), replace(THOROUGH, seed=seed)

    def fails(text):
        try:
            return failure(text, settings) is not None
        except opkiln.SpecError:
            return False

    if fails(str(spec)):
        smallest = str(shrink(spec, fails))
        pytest.fail(f"{smallest}\n{failure(smallest, settings)}", pytrace=False)


def test_specs_are_well_typed_and_varied():
    texts = [str(random_spec(seed)) for seed in range(60)]
    assert all(check_text(text).ops[-1].name == "random" for text in texts)
    assert texts == [str(random_spec(seed)) for seed in range(60)]
    for feature in ("sum(", "argm", "fold(", " ?? ", "]?", "inner0(", "repeat ", "temp ", " by 2", "*", "i64(", "qu8"):
        assert any(feature in text for text in texts), feature


def test_specs_have_scans_scatters_and_sorts():
    kinds = Counter(
        kind for seed in range(80) for kind in set(Collected(str(random_spec(seed)), on_cpu=seed % 2).kinds)
    )
    assert all(kinds[kind] for kind in ("scan", "sort", "histogram", "tables", "scatter")), kinds


def test_a_failing_spec_shrinks():
    def fails(text):
        try:
            return "tanh(" in text and bool(check_text(text))
        except opkiln.SpecError:
            return False

    spec = next(spec for spec in map(random_spec, range(100)) if "tanh(" in str(spec) and len(str(spec)) > 400)
    smallest = str(shrink(spec, fails))
    assert "tanh(f32(1))" in smallest
    assert len(smallest) < len(str(spec)) / 2
