"""A failure's report says whether the spec, opkiln or the driver is the likely cause."""

import re
from dataclasses import replace

import pytest

from opkiln.frontend.semantics import check_text
from opkiln.targets.package import generate
from opkiln.testing.checking import campaign, causes
from opkiln.testing.checking.repro import Origin
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.running import oclgrind
from opkiln_runtime.backends.opencl import drivers
from opkiln_runtime.package import from_files
from tests.testing.spoiled import compiled, impostor, only_op

WAVE = "op wave(x: f32[N] in 1.0..2.0) -> (y: f32[N]) {\n y = cos(x)\n}\n"
WRONG, CRASH = "#undef cos\n#define cos(x) sin(x)", "#undef cos\n#define cos(x) (*(volatile __global int *)8 = 0, x)"
# The runtime defines this for Oclgrind alone.
BUT_ON_OCLGRIND = "#ifndef restrict\n%s\n#endif"
SETTINGS = replace(PROFILES["quick"], builds=1, examples=4, kernels=("general",), device="cpu")


@pytest.fixture
def oclgrind_is_second():
    if not oclgrind.available() or len({each.platform.name for each in drivers.installed()} - {"Oclgrind"}) > 1:
        pytest.skip("it needs Oclgrind and just one other driver")


def spoiled(lines):
    files = generate([check_text(WAVE)])
    files["prelude.cl"] = f"\n{lines}\n{files['prelude.cl']}"
    return only_op(from_files(files))


def report(op):
    *_, last = campaign.run_in_children([campaign.Job(op, Origin("faulty"), SETTINGS)], 1, quiet=True)
    return last.tally.failures[0].partition("\n\n")[0]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (WRONG, "expected .*\nlikely cause: opkiln, since the same kernel fails on Oclgrind too: y.* expected"),
        (
            BUT_ON_OCLGRIND % WRONG,
            r"expected .*\nlikely cause: the driver \(.+\), since .* passes this call on Oclgrind$",
        ),
        (CRASH, "died of SIG.*\nlikely cause: opkiln, since the same kernel fails on Oclgrind too: .*Invalid write"),
        (BUT_ON_OCLGRIND % CRASH, "died of SIG.*\nlikely cause: the driver "),
    ],
    ids=["wrong on both", "wrong on one", "crash on both", "crash on one"],
)
def test_a_second_driver_tells_opkiln_from_the_first(oclgrind_is_second, lines, expected):
    assert re.search(expected, report(spoiled(lines)))


def test_a_false_law_is_the_specs_fault():
    assert "likely cause: the spec" in report(compiled(WAVE.replace("\n}", '\n law "same": y == x\n}')))


def failure_of(op):
    job, messages = campaign.Job(op, Origin("faulty"), SETTINGS), []
    next(campaign.batches(job, job.chooser()))(messages.append)
    return next(each for each in messages if isinstance(each, causes.Failure))


def test_a_wrong_plan_is_opkilns_fault():
    op = impostor(WAVE, WAVE.replace("\n y", "\n require N > 1000000\n y"))
    assert "likely cause: opkiln, since the fault lies in its planning" in report(op)


def test_without_a_second_drivers_word_the_cause_is_called_a_guess(monkeypatch):
    failure, messages = failure_of(spoiled(WRONG)), []
    monkeypatch.setattr(causes, "_others", lambda own: [])
    failure(messages.append)
    assert "likely cause: opkiln, but no second driver could run this call" in messages[-1].failures[0]

    crash = replace(failure, finding=replace(failure.finding, kind="crash"))
    slow, dead = causes.Lost("no answer", hung=True), causes.Lost("the process died")
    assert "the driver, but no second driver" in crash.lost(causes.Asking("Oclgrind"), slow).failures[0]
    assert "opkiln, since the same kernel fails on Other too" in crash.lost(causes.Asking("Other"), dead).failures[0]
