import numpy as np
import pytest

import opkiln
from opkiln.ir.expressions import walk
from opkiln.passes import scans
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import is_heavy
from opkiln.reference import evaluate
from tests.passes.specs import Optimized, data


def scan(value):
    return Optimized(f"""
        op f<T: number>(x: T[*A, N @ axis, *B], axis: int = -1, skip: int in 0..2 = 0) -> (y: T[*A, N, *B]) {{
            for *a in A, n in N, *b in B {{ y[*a, n, *b] = {value} }}
        }}""")


def assert_linear(spec):
    assert len(spec.blocks) > 1
    assert not any(map(is_heavy, walk(*roots(spec.blocks[-1]))))


@pytest.fixture
def short_runs(monkeypatch):
    """So that small tensors reach every level."""
    monkeypatch.setattr(scans, "_RUNS", (2, 3, 2))


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize(
    "value",
    [
        "sum(x[*a, k, *b] for k in 0..n + 1)",
        "sum(x[*a, k, *b] for k in n)",
        "sum(x[*a, k, *b] for k in 0..n + 1 - skip)",
        "sum(x[*a, k - skip, *b] ?? 0 for k in 0..n + 1)",
        "sum(x[*a, k, *b] for k in N if k <= n)",
        "sum(x[*a, k, *b] for k in n..N)",
        "sum(x[*a, k, *b] for k in 0..n + 1 if x[*a, k, *b] > 0)",
        "prod(x[*a, k, *b] * 2 + 1 for k in 0..n + 1)",
        "max(x[*a, k, *b] for k in n)",
        "min(x[*a, k, *b] for k in n + 1..N)",
        "count(x[*a, k, *b] > 0 for k in 0..n + 1)",
        "1 if any(x[*a, k, *b] > 90 for k in 0..n + 1) else 0",
    ],
)
def test_forms(value):
    spec = scan(value)
    assert_linear(spec)
    for length in (0, 1, 2, 3, 7, 13, 53):
        spec.agrees({"T": "i32"}, x=data(2, length, 2, dtype=np.int32), axis=1, skip=length % 2)


@pytest.mark.parametrize("length", [8, 9, 128, 129, 16385])
def test_long_rows_are_exact(length):
    x = data(length, dtype=np.int32)
    evaluation = evaluate(scan("sum(x[*a, k, *b] for k in 0..n + 1)").op, {"T": "i32"}, {"x": x}, precision=None)
    assert np.array_equal(evaluation.outputs["y"].array, np.cumsum(x))


def test_floats_stay_within_their_bounds():
    scan("sum(x[*a, k, *b] for k in 0..n + 1)").agrees(x=data(300, 2), axis=0)


def test_a_term_that_depends_on_the_element_is_left_alone():
    assert len(scan("sum(x[*a, k, *b] * (n - k) for k in 0..n + 1)").blocks) == 1


@pytest.mark.usefixtures("short_runs")
def test_a_summed_area_table_scans_twice():
    spec = Optimized("""
        op f(x: i32[H, W]) -> (y: i32[H, W]) {
            for i in H, j in W { y[i, j] = sum(x[u, v] for u in 0..i + 1, v in 0..j + 1) }
        }""")
    assert_linear(spec)
    x = data(9, 14, dtype=np.int32)
    assert np.array_equal(spec.agrees(x=x)[0], x.cumsum(0).cumsum(1))


@pytest.mark.usefixtures("short_runs")
def test_only_terms_that_some_element_takes_can_raise():
    spec = Optimized("""
        op f(x: f32[V], ids: i32[N]) -> (y: f32[N]) {
            for n in N { y[n] = sum(x[ids[k]] for k in n) }
        }""")
    assert_linear(spec)
    assert len(spec.agrees(x=data(3), ids=np.array([0, 1, 2, 0, 1, 7], np.int32))) == 1
    assert "outside" in spec.agrees(x=data(3), ids=np.array([0, 7, 2, 0, 1, 1], np.int32))


def test_kernels_run_every_level():
    op = opkiln.compile("op f(x: i32[N]) -> (y: i32[N]) { for n in N { y[n] = sum(x[k] for k in 0..n + 1) } }").f
    x = data(40_001, dtype=np.int32)
    assert np.array_equal(op(x), np.cumsum(x))
