"""That the suite measures what it says. No time is held to any goal here."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import opkiln
from benchmarks import publish
from benchmarks.suite import goals, onnx_peer, report, torch_peer
from benchmarks.suite.measuring import OURS, Result, measure
from benchmarks.suite.rows import all_rows
from benchmarks.suite.work import Work, WrongResult
from opkiln.timing import Timing

ROWS = {row.label: row for row in all_rows()}
TINY = 1 / 128


def test_no_row_is_lost():
    assert len(ROWS) == len(all_rows()) >= 78


@pytest.mark.parametrize("label", [label for label in ROWS if not label.startswith(("matmul 4096", "embedding"))])
def test_every_library_is_given_the_same_work(label):
    work = Work(ROWS[label], TINY, "cpu")
    assert [output.shape for output in work.outputs] == [exact.shape for exact in work.expected]
    torch_peer.eager(work)
    onnx_peer.session(work)


@pytest.mark.parametrize(("label", "error"), [("gelu f32", 0.01), ("gelu f16", torch.nan), ("tanh qu8", 2)])
def test_one_wrong_element_is_caught(label, error):
    work = Work(ROWS[label], TINY, "cpu")
    result = torch_peer.on_stored_values(work)(*work.inputs.values())
    work.check([result], peer=False)
    result[3, 5] += error
    with pytest.raises(WrongResult, match=f"^1 of .* element {3 * 4096 + 5} "):
        work.check([result], peer=False)


def test_a_wrong_result_is_not_timed():
    row = replace(ROWS["add same shape f32"], op="sub")
    result = measure(Work(row, TINY, "cpu"), opkiln.device(), ["torch"], rounds=2)
    assert result.timings == {}
    assert "WrongResult" in result.failures[OURS]


def test_a_goal_takes_the_faster_peer_and_counts_failed_rows():
    def result(label, **seconds):
        return Result(label, "aligned", "f32", timings={name: Timing(time, 0) for name, time in seconds.items()})

    rows = [result("a", opkiln=1, torch=9, onnx=4), result("b", opkiln=1, torch=1, onnx=5)]
    verdict = goals.judge(goals.CPU_GOALS[0], rows)
    assert (verdict.mean, verdict.worst, verdict.worst_label, verdict.met) == (pytest.approx(2), 1, "b", True)
    for bad in (result("c", opkiln=2, torch=1.5), result("c")):
        verdict = goals.judge(goals.CPU_GOALS[0], [*rows, bad])
        assert (verdict.rows_below, verdict.met) == (("c",), False)


def test_the_command_writes_a_table_json_and_a_chart(tmp_path):
    words = ["add same shape f32", "--size", str(TINY), "--rounds", "2", "--device", "cpu", "--output", tmp_path]
    subprocess.run([sys.executable, "-m", "benchmarks", *words], cwd=Path(__file__).parents[2], check=True)
    (row,) = json.loads((tmp_path / "cpu.json").read_text())["rows"]
    assert (set(row["timings"]), row["schedules"]) == ({OURS, "copy", "torch", "onnx"}, ["map"])
    assert row["bytes_moved"] == 3 * 32 * 4096 * 4
    assert "| add same shape f32 " in (tmp_path / "cpu.md").read_text()
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        publish.main([str(tmp_path / "cpu.json")], tmp_path)


def test_saved_results_replace_their_own_part_of_the_manual(tmp_path):
    docs = shutil.copytree(publish.DOCS, tmp_path / "docs")
    (docs / "charts/cpu.png").unlink()
    times = {OURS: Timing(0.001, 0), "torch": Timing(0.003, 0), "onnx": Timing(0.002, 0)}
    results = [Result(label, row.kind, row.type, schedules=["map"], timings=times) for label, row in ROWS.items()]
    results[0].timings = {**times, OURS: Timing(0.004, 0)}
    report.write_json(tmp_path / "cpu.json", report.Run("cpu", "A CPU", "run", 1, ["torch", "onnx"], results), [])
    publish.main([str(tmp_path / "cpu.json")], docs)

    for page, line in [
        ("performance.md", "| 0.50 | mean 1.7, each 0.9 | **missed by 1 of the rows** |"),
        ("benchmarks.md", "| add same shape f32 | map | 1.000 | 0% | 3.00 | 2.00 |"),
    ]:
        old, new = (re.split("<!-- (?:end of )?cpu", (each / page).read_text()) for each in (publish.DOCS, docs))
        assert line in new[1]
        assert new[::2] == old[::2]
    assert (docs / "charts/cpu.png").read_bytes().startswith(b"\x89PNG")
