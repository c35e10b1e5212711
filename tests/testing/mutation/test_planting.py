"""What becomes of planted faults."""

import re
from dataclasses import replace

import pytest

import opkiln
from opkiln.cli import main
from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import Origin
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.mutation import planting, sources
from opkiln.testing.mutation.trials import Control, Trial
from opkiln.testing.running import oclgrind
from opkiln.testing.running.workers import Lost
from tests.testing.spoiled import DOUBLE, compiled

SETTINGS = replace(PROFILES["quick"], builds=1, examples=16, kernels=("general",), device="cpu")
CHOICE = "op f(x: f32[N]) -> (y: f32[N]) {\n for n in N {\n y[n] = %s if x[n] > 1.0 else 2.0\n }\n}"


@pytest.fixture
def without_oclgrind(monkeypatch):
    monkeypatch.setattr(oclgrind, "available", lambda: False)


def planted(op):
    sent = []
    planting.Planting(campaign.Job(op, Origin("op"), SETTINGS), None)(sent.append)
    (summary,) = (each for each in sent if isinstance(each, planting.Planted))
    return summary, [each for each in sent if isinstance(each, Trial)]


def result(task):
    sent = []
    task(sent.append)
    return sent[-1]


def test_a_sample_is_scored_and_all_but_the_caught_are_listed(tmp_path, capsys):
    spec = tmp_path / "double.op"
    spec.write_text(DOUBLE)
    options = ["--kernel", "general", "--builds", "1", "--examples", "8", "--jobs", "1"]
    assert main(["check", str(spec), "--mutate", "--sample", "3", *options]) == 0
    printed = capsys.readouterr().out
    caught, tried = map(int, re.search(r"caught (\d+) of (\d+) \(.*\) of all mutants", printed).groups())
    assert 0 < caught <= tried == 3
    assert len(re.findall(r"^(?:survived|set aside): double: ", printed, re.MULTILINE)) == tried - caught
    assert "set aside as equivalent" in printed


def test_a_shared_fault_that_one_op_cannot_show_is_caught_by_another(without_oclgrind):
    spec = "op %s(x: f32[N]) -> (y: i32[N]) {\n y = i32(%s)\n}\n"
    found = {
        name: planted(compiled(spec % (name, value)))
        for name, value in (("tame", "1.0 if x > 0 else 2.0"), ("wild", "x"))
    }
    # This one turns NaN into 1.
    (trial,) = (
        each for each in found["tame"][1] if (each.mutant.function, each.mutant.kind) == ("whole", "wrong identity")
    )
    second = result(trial)
    assert result(second).fate == "survived"
    verdict = result(planting._widened(second, {name: summary for name, (summary, _) in found.items()}))
    assert (verdict.fate, verdict.elsewhere) == ("caught", True)
    assert verdict.description.endswith("by wild")


def test_a_mutant_is_caught_only_where_the_original_passes(without_oclgrind, monkeypatch):
    def flipped(op):
        (trial,) = (each for each in planted(op)[1] if each.mutant.only_floats)
        return trial

    trial = flipped(compiled(CHOICE % "3.0"))
    assert re.fullmatch(
        r"f: comparison flipped in compute, as in f_general:\n  - .* [<>] .*\n  \+ .* [<>]= .*", trial.description
    )
    assert result(trial).fate == "caught"
    # With this, no source writes anything.
    monkeypatch.setattr(
        sources, "_OPENING", f"{sources._OPENING}\n#undef get_group_id\n#define get_group_id(axis) 100000"
    )
    trial = flipped(compiled(CHOICE % "4.0"))
    for verdict in result(trial), result(Control(trial, trial.batches[0])):
        assert verdict.fate == "faulty"
        assert re.search(r"because with no fault planted: y\[.* expected", verdict.description)

    real = trial.batches[0]
    simulated = replace(real, job=replace(real.job, settings=real.job.settings.simulated()))
    slow, dead = Lost("no answer", hung=True), Lost("the process died")
    fates = [trial.lost(*each).fate for each in ((simulated, slow), (simulated, dead), (real, slow))]
    assert fates == ["unjudged", "faulty", "faulty"]


@pytest.mark.parametrize(
    ("value", "harmless"), [("3.0", 1), ("sum(x[n] for k in int(x[n]))", 0)], ids=["plain", "ragged"]
)
def test_a_gpu_gets_only_faults_that_move_no_address_and_no_loop(value, harmless, without_oclgrind, monkeypatch):
    monkeypatch.setattr(opkiln.Device, "kind", "gpu")
    summary, trials = planted(compiled(CHOICE % value))
    assert [each.mutant.kind for each in trials] == ["comparison flipped"] * harmless
    assert summary.count == harmless
    assert summary.left_out > 10
