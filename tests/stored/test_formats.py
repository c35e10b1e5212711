"""What was written in each format goes on working. Never regenerate or edit a `format_*/`."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln.cli import main
from opkiln_runtime import abi
from opkiln_runtime.calls import tuning
from opkiln_runtime.system import storage

FIRST = Path(__file__).with_name("format_1")
ONLY_FIRST = pytest.mark.parametrize("copied", [1], indirect=True)
X = np.arange(8 * 64, dtype=np.float32).reshape(8, 64)
TABLE, IDS = np.float32([10, 20, 30]), np.int32([2, 0, 1, 1])


@pytest.fixture(params=range(1, abi.FORMAT + 1))
def copied(request, tmp_path, monkeypatch):
    """Copies a frozen package to a folder that is on the import path."""
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda target: shutil.copytree(FIRST.with_name(f"format_{request.param}") / target, tmp_path / "kept_ops")
    for name in [name for name in sys.modules if name.partition(".")[0] == "kept_ops"]:
        del sys.modules[name]


def imported(folder):
    importlib.invalidate_caches()
    return importlib.import_module(folder.name)


def assert_right_values(package, device):
    assert_array_equal(package.affine(X, X[0], 3, "down", device=device), 3 * X - X[0])
    assert_array_equal(package.affine(X.astype(np.float16).T, device=device), 2 * X.T)
    codes = device.tensor(np.uint8([[3, 5, 255]]), scale=0.5, zero_point=3)
    assert package.affine(codes, out_zero_point=1).numpy().tolist() == [[1, 5, 255]]

    out = np.full_like(X, -1)
    package.affine(X, X[0], 3, "down", out=out, window=(slice(2, 4), slice(None)), device=device)
    assert_array_equal(out[2:4], (3 * X - X[0])[2:4])
    assert (np.delete(out, [2, 3], 0) == -1).all()

    plan = package.ring.plan(TABLE, IDS, step=1, turns=3, device=device)
    assert plan.workspace_bytes > 0
    assert plan.run(TABLE, IDS, workspace=device.workspace(plan.workspace_bytes)).tolist() == [20, 30, 10, 20]
    with pytest.raises(IndexError, match="kept.op:"):
        plan.run(TABLE, IDS + 1)
    with pytest.raises(opkiln.ArgumentError, match="the ring is empty"):
        package.ring(TABLE, IDS[:0], device=device)


def test_an_opencl_package_runs(copied):
    assert_right_values(imported(copied("opencl")), opkiln.device())


def test_a_gles_package_runs(copied, gles):
    assert_right_values(imported(copied("gles")), gles)


def test_its_specs_still_give_a_reference_and_other_targets(copied, gles):
    package = imported(copied("opencl"))
    assert package.ring.reference(TABLE, IDS, turns=3).tolist() == [20, 30, 10, 20]
    assert_array_equal(package.affine(X, device=gles), 2 * X)


@ONLY_FIRST
def test_a_tuning_file_still_sets_its_knobs(copied, tmp_path, monkeypatch):
    package, device = imported(copied("opencl")), opkiln.device()
    width = "-DVEC=4" if device.kind == "cpu" else "-DVEC=2"
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "untuned"))
    assert width not in package.affine.plan(X).kernels[0].options

    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "tuned"))
    storage.replace(tmp_path / f"tuned/tuning/{device._traits.fingerprint}.json", (FIRST / "tuning.json").read_bytes())
    assert width in package.affine.plan(X).kernels[0].options
    assert_array_equal(package.affine(X), 2 * X)


def test_tuning_again_keeps_the_settings_of_earlier_packages(tmp_path, monkeypatch):
    """They may name knobs that today's kernels no longer have."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    traits, stored = opkiln.device()._traits, json.loads((FIRST / "tuning.json").read_text())
    ((entry, calls),) = stored["ops"].items()
    ((call, kernels),) = calls.items()
    kernels["affine_map_gpu"]["LAYERS"] = 2
    storage.replace(tuning.path(traits), json.dumps(stored).encode())

    file = tuning.save(traits, "affine", "other kernels", call, {("affine_map_gpu", "COARSENING"): 4})
    assert json.loads(file.read_text())["ops"][entry] == calls
    old = tuning.knobs(traits, "affine", (FIRST / "opencl/_affine.cl").read_text(), call)
    assert old["affine_map_gpu", "LAYERS"] == 2
    assert tuning.knobs(traits, "affine", "other kernels", call) == {("affine_map_gpu", "COARSENING"): 4}


@pytest.mark.parametrize(("name", "use"), [("_affine.cl", "__call__"), ("specs/kept.op", "reference")])
def test_a_loaded_op_takes_no_file_of_another_version(copied, name, use):
    folder = copied("opencl")
    affine = imported(folder).affine
    (folder / name).write_text((folder / name).read_text().replace("gain", "loss"))
    with pytest.raises(opkiln.Error, match=f"{name} .* has changed"):
        getattr(affine, use)(X)


def test_gen_upgrades_a_package_in_place(copied, tmp_path):
    folder = copied("opencl")
    (folder / "notes.txt").write_text("mine")
    spec = tmp_path / "kept.op"
    spec.write_text((folder / "specs/kept.op").read_text().replace("op ring(", "op wheel("))
    assert main(["gen", str(spec), "-o", str(folder)]) == 0
    assert main(["gen", str(spec), "-o", str(folder), "--check"]) == 0

    assert (folder / "notes.txt").read_text() == "mine"
    assert list(folder.glob("_ring.*")) == []
    assert json.loads((folder / "manifest.json").read_text())["format"] == abi.FORMAT
    assert imported(folder).wheel(TABLE, IDS, turns=3).tolist() == [20, 30, 10, 20]


@ONLY_FIRST
def test_gen_keeps_what_it_replaces_where_the_ledger_has_no_digests(copied, tmp_path):
    folder = copied("opencl")
    spec = shutil.copy(folder / "specs/kept.op", tmp_path)
    (folder / "_ring.cl").write_text("an edit that this ledger cannot show")
    assert main(["gen", spec, "-o", str(folder)]) == 0
    (kept,) = folder.glob(".replaced-*")
    assert (kept / "_ring.cl").read_text() == "an edit that this ledger cannot show"
