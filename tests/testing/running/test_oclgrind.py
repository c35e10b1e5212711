"""Every schedule's CPU and GPU form, free of stray accesses, races and divergent barriers."""

import os
from dataclasses import replace

import pytest

from opkiln import ops
from opkiln.targets import manifest
from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import origin_of
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.coverage.variants import Chooser
from opkiln.testing.drawing.subject import kernels_of
from opkiln.testing.running import oclgrind
from opkiln_runtime import DeviceError
from tests.testing.spoiled import DOUBLE, SOFTMAX, doubling_after, edited, impostor

# Between them, these have every schedule. Any other op adds the schedules that none before it has.
FIRST = ("softmax", "add", "max_pool2d", "argmax")
MANIFEST = manifest.read(ops.softmax.files("manifest.json"))["ops"]
SETTINGS = replace(PROFILES["quick"].simulated(), thorough=True, builds=1)
CASES_PER_KERNEL = 4


@pytest.fixture(autouse=True)
def _needs_oclgrind():
    if not oclgrind.available():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Oclgrind is not installed")


def simulate(op, kernels, **changes):
    settings = replace(SETTINGS, **changes, kernels=tuple(kernels), examples=CASES_PER_KERNEL * len(kernels))
    return campaign.Job(op, origin_of(op, oclgrind.NAME), settings)


def tallies(jobs):
    return [state.tally for state in campaign.run_in_children(jobs, 1, quiet=True) if state.done]


def test_every_schedule_runs_clean_in_both_forms():
    seen, jobs = set(), []
    for name in (*FIRST, *MANIFEST):
        # The first loop of `fft` runs only for lengths that are too much work for the simulator.
        kernels = [each for each in MANIFEST[name]["kernels"] if not each["name"].startswith("fft_repeat_1")]
        forms = {(each["schedule"], each["form"]): each["name"] for each in kernels[::-1]}
        wanted = [kernel for form, kernel in forms.items() if form not in seen]
        if name == FIRST[0]:
            wanted = [each["name"] for each in MANIFEST[name]["kernels"]]
        seen.update(forms)
        jobs += [simulate(getattr(ops, name), wanted)] * bool(wanted)

    found = tallies(jobs)
    assert not [failure for tally in found for failure in tally.failures], next(
        t.failures[0] for t in found if t.failures
    )
    ran = {kernel for tally in found for kernel in tally.kernels}
    assert {(each.schedule, each.form) for job in jobs for each in kernels_of(job.op) if each.name in ran} == seen


def test_wrong_results_and_faults_that_leave_them_right_are_found():
    racing = edited(SOFTMAX, {"prelude.cl": ("barrier(CLK_LOCAL_MEM_FENCE)", "(void)0")})
    reading = doubling_after("const float before = ((__global const volatile float *)data.x)[-1];")
    # The optimiser would drop this array, and the write past it.
    overrunning = doubling_after("int spare[2]; for (int n = 0; n <= 2; n++) spare[n] = n;")
    wrong = impostor(DOUBLE, DOUBLE.replace("* 2", "* 3"))
    general = [simulate(op, ["general"]) for op in (reading, overrunning, wrong)]
    race, read, overrun, value = tallies([simulate(racing, ["softmax_row_gpu"], work=60), *general])
    assert "outside a private or local array" in overrun.failures[0]
    assert "expected" in value.failures[0]
    assert "data race" in race.failures[0]
    assert "Invalid read" in read.failures[0]


def test_a_process_that_cannot_read_the_reports_is_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(oclgrind, "device", lambda name: "opened before")
    with pytest.raises(DeviceError, match="has used Oclgrind before"):
        oclgrind.start.__wrapped__()


def test_builds_are_chosen_whose_calls_launch_few_work_items():
    # Only planning is needed, so any device will do.
    job = campaign.Job(ops.softmax, origin_of(ops.softmax, None), replace(SETTINGS, device=None))
    limits = SETTINGS.limits(job.subject)
    chooser = Chooser(job.subject, None, 0, limits, SETTINGS.types)
    split = [each for each in job.kernels if each.name == "softmax_split_row_gpu"]
    variants = list(chooser.variants(split, 4, every_kernel=True))
    assert len(variants) > 1
    for variant in variants:
        launches = campaign.Batch(job, variant, 0, 0).harness().plan(variant.witness).kernels
        assert sum(each.groups * each.group_size for each in launches) <= limits.items


def test_an_op_whose_smallest_call_is_large_runs():
    (tally,) = tallies([simulate(ops.nms, ["nms_5_general"])])
    assert not tally.failures, tally.failures[0]
    assert "nms_5_general" in tally.kernels
