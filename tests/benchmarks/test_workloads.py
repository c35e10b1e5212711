import pytest

import opkiln
from benchmarks.workloads import halves
from benchmarks.workloads.running import groups, rows_of
from benchmarks.workloads.workload import COPY, OURS, Job, Workload, normal, prepare
from opkiln import ops

X = normal(8, 16)


def measure(workload, device, rounds):
    return prepare(workload, device).timed(rounds)


@pytest.mark.parametrize("gpu", [False, True])
def test_every_workload_has_a_label_of_its_own(gpu):
    labels = [each.label for name in groups() for each in rows_of(name, gpu)]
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


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "text",
    [
        "4,001",
        "`dense`, 16 ",
        "geglu",
        "256 channels, NHWC",
        "`rounded`, 1,024 x 64, causal",
        "a cap",
        "window",
        "i8",
        "capped",
        "`attend`, one",
    ],
)
def test_the_rows_for_a_gpu_agree_with_their_peers(text):
    (workload,) = (each for each in halves.rows(halves.Setting("f16", lambda f: f, 32)) if text in each.label)
    assert measure(workload, opkiln.device("cpu"), rounds=2).launches > 0
