"""The pytest plugin, in projects of a user's."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

import opkiln
import opkiln_runtime

RIGHT = "op double(x: f32[N]) -> (y: f32[N]) {\n y = x * 2\n}\n"
WRONG = "op triple(x: f32[N]) -> (y: f32[N]) {\n y = x * 3\n example (x = [1.0]) -> (y = [4.0])\n}\n"
FAULTY = "op broken(x: f32[N]) -> (y: f32[N]) {\n y = z\n}\n"
TEST = "def test_it():\n    pass\n"
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def run(tmp_path):
    def run(files, *arguments):
        for name, text in {"pytest.ini": "[pytest]\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        plugin = PROJECT["entry-points"]["pytest11"]["opkiln"]
        command = [sys.executable, "-m", "pytest", "-q", "-p", plugin, *arguments]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def collected(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(line for line in done.stdout.splitlines() if "::" in line)


def test_each_op_is_a_test_under_xdist_with_a_junit_report(run, tmp_path):
    files = {"specs/mine.op": RIGHT + WRONG, "pytest.ini": "[pytest]\nopkiln_specs = specs\nopkiln_profile = quick\n"}
    files["pytest.ini"] += "testpaths = tests\n"
    done = run({**files, "tests/test_a.py": TEST}, "-p", "xdist.plugin", "-n", "1", "--junitxml=report.xml")
    assert done.returncode == 1 and "1 failed, 2 passed" in done.stdout
    results = {each.get("name"): each for each in ElementTree.parse(tmp_path / "report.xml").iter("testcase")}
    assert "mine.op:6: the example has y[0] = 4.0, but the spec gives 3.0" in results["triple"].find("failure").text
    assert results["double"].find("properties/property").get("value").startswith("36 cases, 3 builds")
    assert not (tmp_path / ".hypothesis").exists()


def test_named_files_and_folders_are_collected_and_k_selects(run):
    files = {
        "specs/a.op": RIGHT + WRONG,
        "specs/deep/b.op": RIGHT,
        "specs/package/manifest.json": "{}",
        "specs/package/specs/a.op": RIGHT,
        "other/c.op": RIGHT,
        "other/d.op": RIGHT,
    }
    found = collected(run(files, "--collect-only", "specs/", "other/c.op", "-k", "double"))
    assert found == ["other/c.op::double", "specs/a.op::double", "specs/deep/b.op::double"]


def test_a_spec_with_errors_is_a_collection_error(run):
    done = run({"bad.op": FAULTY}, "bad.op")
    assert done.returncode == 2
    assert "ERROR collecting bad.op" in done.stdout and "bad.op:2:6: error[" in done.stdout
    assert "Traceback" not in done.stdout and ".py:" not in done.stdout


@pytest.mark.parametrize("arguments", [(), ("tests",), (".",)])
def test_another_project_runs_as_it_did_and_loads_nothing_more(run, arguments):
    loaded = "sorted(name for name in sys.modules if name.startswith(('opkiln', 'numpy', 'hypothesis')))"
    test = f"import sys\ndef test_it():\n    assert {loaded} == ['opkiln', 'opkiln.pytest_plugin']\n"
    files = {"tests/test_a.py": test, "tests/circuit.op": "V(1) = 5.0\n", "tests/data/bad.op": FAULTY, "a/b.op": FAULTY}
    done = run(files, *arguments)
    assert done.returncode == 0 and "1 passed in" in done.stdout, done.stdout


def test_once_installed_it_loads_by_itself_and_opkiln_is_imported_as_ever(tmp_path):
    """A wheel lists its packages, and pytest would rewrite every module in them."""
    record = tmp_path / "opkiln-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: opkiln\nVersion: 0\n")
    (record / "RECORD").write_text("opkiln/__init__.py,,\nopkiln_runtime/__init__.py,,\n")
    (record / "entry_points.txt").write_text(f"[pytest11]\nopkiln = {PROJECT['entry-points']['pytest11']['opkiln']}\n")
    for package in opkiln, opkiln_runtime:
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    (tmp_path / "test_a.py").write_text(
        "import opkiln.diagnostics, opkiln_runtime\n"
        "def test_it(pytestconfig):\n"
        "    assert pytestconfig.getoption('opkiln_seed') == 0\n"
        "    assert '@pytest_ar' not in vars(opkiln.diagnostics) | vars(opkiln_runtime)\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "test_a.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
