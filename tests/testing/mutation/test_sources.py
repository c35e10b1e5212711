"""A build's plain source is right as it stands, and holds the faults of just its own code."""

from dataclasses import replace
from difflib import unified_diff

import pytest

import opkiln
from opkiln import ops
from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import Origin
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.mutation.sources import sources_of
from opkiln.testing.running.harness import Harness
from opkiln_runtime.steering import Steering, steer
from tests.testing.spoiled import compiled

TOP = compiled("op top(x: f32[R, N]) -> (y: u8[R]) {\n for r in R {\n y[r] = saturate(max(x[r, k] for k in N))\n }\n}")


def build_of(kernel):
    steered = steer(TOP, Steering(kernel.endswith("gpu"), frozenset([kernel])))
    (launch,) = steered.plan(opkiln.device("cpu").empty((64, 1001), "f32")).kernels
    assert launch.name == kernel
    return launch.name, launch.options


@pytest.mark.parametrize(
    ("name", "kernel", "room"),
    [("softmax", "softmax_split_row_gpu", None), ("gelu", "gelu_map_cpu", None), ("gather", "gather_general", 256)],
)
def test_it_runs_in_place_of_the_packages_kernel(name, kernel, room, monkeypatch):
    """With little `room` for arguments, the geometry goes in a buffer."""
    if room:
        monkeypatch.setattr(opkiln.device("cpu")._backend, "_argument_bytes", room)
    settings = replace(PROFILES["quick"], builds=1, examples=8, kernels=(kernel,), device="cpu")
    job = campaign.Job(getattr(ops, name), Origin("op"), settings)
    batch = next(campaign.batches(job, job.chooser()))
    harness = Harness(job.subject, sources_of(job.op).op(batch.variant.steering, None), "cpu")
    outcomes = [harness.run(case) for case in batch.stream(harness).cases(batch.count)]
    assert [each.finding for each in outcomes if each.finding] == []
    assert any(kernel in each.kernels for each in outcomes)


def test_a_build_holds_only_the_faults_of_its_own_code():
    general, cpu, gpu = (
        sources_of(TOP).of(build_of(f"top_{each}"), None) for each in ("general", "row_cpu", "row_gpu")
    )
    assert ["barrier dropped" in {each.kind for each in own.mutants} for own in (general, cpu, gpu)] == [
        False,
        False,
        True,
    ]
    assert general.mutants & cpu.mutants & gpu.mutants


@pytest.mark.parametrize(
    ("kernel", "kind", "function", "before", "after"),
    [
        ("top_general", "comparison flipped", "run", "tile < nest_count", "tile >= nest_count"),
        ("top_general", "index off by one", "each_step", " < N;", " < N + 1;"),
        ("top_general", "wrong identity", "compute", "-INFINITY", "0.0f"),
        ("top_general", "saturation removed", "compute", "rint(", "whole_"),
        ("top_row_cpu", "tail dropped", "each_vector", "live", "? "),
        ("top_row_gpu", "barrier dropped", "across_team_max", "barrier(", ""),
    ],
)
def test_each_kind_of_fault_shows_in_the_source(kernel, kind, function, before, after):
    sources, build = sources_of(TOP), build_of(kernel)
    original = sources.of(build, None)

    def shows(mutant):
        changes = list(unified_diff(original.text.split("\n"), sources.of(build, mutant).text.split("\n"), n=0))[2:]
        gone, new = ("\n".join(line for line in changes if line[0] == sign) for sign in "-+")
        return before in gone and after in new

    assert any(shows(each) for each in sorted(original.mutants) if (each.kind, each.function) == (kind, function))
