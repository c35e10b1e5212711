"""A reproducer fits a screen, uses public names only, and fails as the check did."""

import re
import runpy
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import configuration

import opkiln
from opkiln import ops
from opkiln.testing import check, pin
from opkiln.testing.checking import campaign, repro
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.running.findings import Finding
from opkiln.testing.running.harness import Harness
from tests.testing.spoiled import DOUBLE, compiled, doubling_after


@pytest.fixture(autouse=True)
def home(tmp_path):
    before = configuration.storage_directory(intent_to_write=False).path
    configuration.set_hypothesis_home_dir(tmp_path / "it's here")
    yield tmp_path / "it's here"
    configuration.set_hypothesis_home_dir(before)


def script_of(report):
    assert len(report) < 3000 and len(report.splitlines()) < 36
    script = textwrap.dedent(report.partition("\n\n")[2])
    assert "opkiln_runtime" not in script
    assert set(re.findall(r"\bopkiln\.(\w+)", script)) <= set(opkiln.__all__)
    return script


@pytest.mark.parametrize("name", ["add", "softmax", "batch_norm"])
def test_even_an_unshrunk_call_fits_and_has_the_same_launches_and_data(name):
    op = getattr(ops, name)
    job = campaign.Job(op, repro.origin_of(op, None), replace(PROFILES["quick"], examples=18))
    for batch in campaign.batches(job, job.chooser()):
        harness = batch.harness()
        for case in batch.stream(harness).cases(batch.count):
            launches = harness.plan(case).kernels
            finding = Finding("crash", "it died", tuple(dict.fromkeys(each.name for each in launches)))
            script, names = script_of(repro.report(job.subject, job.origin, batch.variant.steering, case, finding)), {}
            exec(script.partition("\nop(")[0], names)
            pinned = Harness(job.subject, names["op"], None).plan(case).kernels
            assert [each[:5] for each in pinned] == [each[:5] for each in launches]
            for each, array in case.data.items():
                assert names[each].shape == array.shape
                assert str(names[each].numpy().tolist()) == str(array.tolist())
            assert Memory(case).places.keys() <= names.keys()


def test_a_build_failure_is_short_and_its_log_is_in_a_file(home):
    op = doubling_after(" ".join(f"lost_{number}++;" for number in range(15)))
    with pytest.raises(AssertionError, match=r"(?s)could not build.*lost_0.*log.txt has all") as raised:
        check(op, profile="quick")
    assert not re.search(r"\d\.\d{4}", script_of(str(raised.value)))
    assert "lost_14" in next(home.rglob("log.txt")).read_text()


def test_a_long_spec_and_its_imports_go_beside_the_script(tmp_path, home):
    (tmp_path / "parts.op").write_text("fn twice(v) = v * 2\n")
    spec = DOUBLE.replace("x * 2", 'twice(x)\n    law "same": y == x')
    (tmp_path / "mine.op").write_text("import parts\n" + "# A remark.\n" * 99 + spec)
    with pytest.raises(AssertionError, match="does not hold") as raised:
        check(opkiln.load(tmp_path / "mine.op").double, profile="quick")
    assert "A remark" not in script_of(str(raised.value))
    names = runpy.run_path(str(next(home.rglob("repro.py"))))
    assert names["y"].numpy() == 2 * names["x"].numpy() != 0


def test_a_report_is_not_lost_where_no_file_can_be_written(home):
    Path(home).write_text("")
    with pytest.raises(AssertionError, match=r"(?s)does not hold.*files could not be written"):
        check(compiled("# A remark.\n" * 99 + DOUBLE.replace("\n}", '\n law "same": y == x\n}')), profile="quick")


def test_pin_runs_what_it_is_told_to_and_names_a_mistake():
    x = opkiln.device().empty((64,), "f32")
    (launch,) = pin(ops.abs, {"abs_map_gpu": {"VEC": 2}}, form="gpu", options={"RANK": 8}).plan(x).kernels
    assert launch.name == "abs_map_gpu" and {"-DVEC=2", "-DRANK=8"} <= set(launch.options)
    with pytest.raises(ValueError, match="abs has no kernel 'map'"):
        pin(ops.abs, {"map": {}})
    with pytest.raises(ValueError, match="no knob 'WIDTH'; it has: .*VEC"):
        pin(ops.abs, {"abs_map_gpu": {"WIDTH": 2}})
