from importlib import import_module

import pytest

import opkiln
from benchmarks.workloads.__main__ import groups
from benchmarks.workloads.workload import COPY, OURS, Job, Workload, measure, normal
from opkiln import ops

X = normal(8, 16)


def test_every_workload_has_a_label_of_its_own():
    labels = [each.label for name in groups() for each in import_module(f"benchmarks.workloads.{name}").workloads()]
    assert len(set(labels)) == len(labels) > len(groups())


@pytest.mark.parametrize(("against_copy", "rival"), [(False, "numpy"), (True, COPY)])
def test_a_job_is_timed_beside_its_rival(against_copy, rival):
    workload = Workload("abs", lambda: Job(ops.abs, {"x": X}, {"numpy": lambda: abs(X)}), 1.0, against_copy)
    outcome = measure(workload, opkiln.device("cpu"), rounds=2)
    assert (set(outcome.timings), outcome.rival, outcome.launches) == ({OURS, rival}, rival, 1)


def test_a_wrong_result_is_not_timed():
    workload = Workload("abs", lambda: Job(ops.abs, {"x": X}, {"numpy": lambda: X}, 1e-3), 1.0)
    with pytest.raises(AssertionError, match="Not equal"):
        measure(workload, opkiln.device("cpu"), rounds=2)
