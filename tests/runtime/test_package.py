import importlib
import json
import os
import pickle
import py_compile
import sys

import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln.cli import main
from opkiln_runtime import package
from tests.runtime.specs import ramp, run_python

X = ramp(2, 3)


def test_a_package_lists_its_ops(ops):
    assert dir(ops) == sorted(ops.__all__)
    assert ops.add is ops.add
    assert repr(ops.add).startswith("<op add<T: number>(")
    with pytest.raises(AttributeError, match="no op named 'ad'"):
        ops.ad  # noqa: B018


def test_a_newer_format_is_refused_with_what_to_upgrade(ops):
    files = {"__init__.py": ops.add.files("__init__.py"), "manifest.json": json.dumps({"format": 3})}
    with pytest.raises(opkiln.Error, match="format 3.*upgrade opkiln"):
        package.from_files(files)


@pytest.fixture
def generated(tmp_path, monkeypatch):
    """Writes the package `line_ops` from a formula, around its own folder of specs, and imports it."""
    folder = tmp_path / "line_ops"
    (folder / "specs").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)

    def generate(formula, *options, name="line"):
        head = f"import norms\nop {name}(x: f32[*S], a: f32 = 2.0, b: f32 = 1.0) -> (y: f32[*S])"
        (folder / "specs/line.op").write_text(f"{head} {{ y = {formula} }}\n")
        assert main(["gen", str(folder / "specs"), "-o", str(folder), *options]) == 0
        importlib.invalidate_caches()
        return importlib.import_module("line_ops")

    yield generate
    for name in [name for name in sys.modules if name.partition(".")[0] == "line_ops"]:
        del sys.modules[name]


@pytest.mark.parametrize("options", [(), ("--target", "gles")])
def test_a_planner_never_meets_the_kernels_of_another_version(generated, gles, options):
    line = generated("a * x + b").line
    module = generated("b - x * a", *options)
    for call in line, line.reference, lambda x: line(x, device=gles):
        with pytest.raises(opkiln.Error, match="package line_ops .*generated again after its import"):
            call(X)
    assert_array_equal(importlib.reload(module).line(X), 1 - 2 * X)


def test_an_op_that_loads_after_the_change_is_of_the_new_version(generated, tmp_path):
    generated("a * x + b")
    source = tmp_path / "line_ops/_line.py"
    py_compile.compile(source)
    written = source.stat().st_mtime_ns
    module = generated("a * x - b")
    # As if both versions were written within one second.
    os.utime(source, ns=(written, written))
    assert_array_equal(module.line(X), 2 * X - 1)
    assert_array_equal(module.line.reference(X), 2 * X - 1)


def test_an_op_that_is_gone_by_its_first_use_is_named(generated):
    generated("x")
    with pytest.raises(opkiln.Error, match="_line.py .* is missing"):
        generated("x", name="other").line(X)


def test_windows_line_ends_are_no_other_version(generated, tmp_path):
    module = generated("a * x + b")
    for path in (tmp_path / "line_ops").rglob("*.[co][lp]"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert_array_equal([module.line(X), module.line.reference(X)], [2 * X + 1] * 2)


def test_ops_and_their_results_pickle(ops):
    for op in ops.add, opkiln.ops.add:
        assert pickle.loads(pickle.dumps(op)) is op
    assert_array_equal(pickle.loads(pickle.dumps(ops.both(X, X))).total, 2 * X)


def test_a_compiled_op_runs_in_another_process_without_the_compiler(ops, tmp_path):
    (tmp_path / "call").write_bytes(pickle.dumps((ops.add, X)))
    script = f"""
        import pickle, sys
        sys.modules.update(dict.fromkeys(["opkiln", "lark", "jinja2", "hypothesis", "ml_dtypes"]))
        import opkiln_runtime
        add, x = pickle.load(open({str(tmp_path / "call")!r}, "rb"))
        print(add(x, x).sum())
        try:
            add.reference(x, x)
        except opkiln_runtime.Error as error:
            print(error)
    """
    result, complaint = run_python(script).splitlines()
    assert result == "30.0"
    assert "install opkiln" in complaint


def test_the_reference_takes_the_same_calls(ops, dev, backend_calls):
    assert_array_equal(ops.both.reference(X.astype(">f4"), X[::-1]).difference, X - X[::-1])
    assert ops.convert.reference([0.5, 1.5], dtype="qi8", out_scale=0.5).tolist() == [1, 3]
    assert backend_calls == []
    assert_array_equal(ops.add.reference(dev.tensor(X), 1), X + 1)
    with pytest.raises(opkiln.ArgumentError, match="takes no out="):
        ops.add.reference(X, X, out=X)


def test_the_installed_packages_are_searched_for_the_compiler_only_once(ops, monkeypatch):
    ops.add.reference(X, X)
    monkeypatch.delattr("importlib.metadata.entry_points")
    assert_array_equal(ops.add.reference(X, X), 2 * X)
