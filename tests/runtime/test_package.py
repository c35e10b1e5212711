import json
import pickle

import pytest
from numpy.testing import assert_array_equal

import opkiln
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
    files = {"__init__.py": ops.add.files("__init__.py"), "manifest.json": json.dumps({"format": 2})}
    with pytest.raises(opkiln.Error, match="format 2.*upgrade opkiln"):
        package.from_files(files)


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
