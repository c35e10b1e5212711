"""The bounds of reductions hold in every order of evaluation, and catch what is merely close."""

import tracemalloc
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln.reference import expressions
from tests.reference.specs import SOFTMAX, f32, normal, output, row_op

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
F32 = {"T": "f32"}
ROWS = st.lists(st.floats(width=32) | st.floats(-4, 4, width=32), min_size=1, max_size=12)


def flush(value):
    return np.float32(0) if abs(value) < np.finfo(np.float32).tiny else value


def in_several_orders(combine, terms):
    def tree(part):
        return part[0] if len(part) == 1 else combine(tree(part[::2]), tree(part[1::2]))

    yield from (reduce(combine, order) for order in (terms, terms[::-1], np.sort(terms), sorted(terms, key=abs)))
    yield tree(terms)
    yield reduce(lambda a, b: flush(combine(a, b)), map(flush, terms))


@pytest.mark.parametrize(("kind", "combine"), [("sum", np.add), ("prod", np.multiply), ("max", np.maximum)])
@settings(max_examples=150)
@given(row=ROWS)
def test_every_order_passes(kind, combine, row):
    y = output(row_op(f"{kind}(x[m, k] * 3 for k in N)"), F32, x=f32([row]))
    for result in in_several_orders(combine, f32(row) * 3):
        assert y.compare(f32([result])) is None


@settings(max_examples=200)
@given(ROWS)
def test_softmax_passes_in_every_order(row):
    y, powers = output(SOFTMAX, F32, x=f32(row)), np.exp(f32(row) - f32(row).max())
    for total in in_several_orders(np.add, powers):
        assert y.compare(powers / total) is None
        assert y.compare(powers * (1 / total)) is None


@settings(max_examples=200)
@given(st.lists(st.floats(-1e150, 1e150), min_size=1, max_size=12))
def test_an_f64_dot_product_holds_the_exact_and_the_rounded_sum(row):
    x = np.array(row)
    y = output(row_op("sum(x[m, k] * x[m, N - 1 - k] for k in N)"), {"T": "f64"}, x=x[None])
    assert y.low.item() <= sum(Fraction(a) * Fraction(b) for a, b in zip(x, x[::-1], strict=True)) <= y.high.item()
    assert y.compare([reduce(np.add, x * x[::-1])]) is None


@pytest.mark.parametrize("length", [3, 100, 100_000])
def test_a_softmax_that_is_off_by_one_part_in_10000_is_caught(length):
    y = output(SOFTMAX, F32, x=normal(2, length))
    assert y.inconclusive_share == 0
    for factor in (1.0001, 0.9999):
        assert y.compare(y.array * np.float32(factor)).count == y.array.size


def test_an_f16_sum_must_be_accumulated_in_f32():
    x = np.abs(normal(8, 64, dtype=np.float16))
    y = output(row_op("sum(x[m, k] for k in N)"), {"T": "f16"}, x=x)
    assert y.compare(x.astype(np.float32).sum(axis=1).astype(np.float16)) is None
    assert y.compare(reduce(np.add, x.T)) is not None


def test_a_long_sum_must_be_blocked():
    x = np.full((1, 1 << 20), 0.1, np.float32)
    y = output(row_op("sum(x[m, k] for k in N)"), F32, x=x)
    assert y.compare(x.sum(axis=1)) is None
    assert y.compare(x.cumsum(axis=1)[:, -1]) is not None


@pytest.mark.parametrize(
    ("kind", "types", "result"),
    [
        ("sum", "f32", 0),
        ("prod", "i32", 1),
        ("max", "f32", -np.inf),
        ("min", "i64", 2**63 - 1),
        ("mean", "f32", np.nan),
    ],
)
def test_an_empty_reduction_gives_its_identity(kind, types, result):
    spec = row_op(f"{kind}(x[m, k] for k in N)").replace("number", types + " | f64")
    y = output(spec, {"T": types}, x=np.zeros((1, 0)))
    np.testing.assert_array_equal([y.array, y.low, y.high], result)


@pytest.fixture(params=[1, 5, 1 << 16])
def _chunked(request, monkeypatch):
    monkeypatch.setattr(expressions, "CHUNK", request.param)


@pytest.mark.usefixtures("_chunked")
def test_argmax_takes_the_first_of_equals_and_the_first_nan():
    x = f32([[1, 3, 3, 2], [1, np.nan, 5, np.nan], [-np.inf] * 4, [0, 1, 2, 3]])
    y = output(row_op("argmax(x[m, k] for k in N)", "i64"), F32, x=x)
    assert y.array.tolist() == y.low.tolist() == y.high.tolist() == [1, 1, 0, 3]
    y = output(row_op("argmin(x[m, k] for k in N if x[m, k] > 1)", "i64"), F32, x=x)
    assert y.array.tolist() == y.low.tolist() == y.high.tolist() == [3, 2, -1, 2]


@pytest.mark.usefixtures("_chunked")
def test_argmax_lets_either_of_a_near_tie_pass():
    y = output(row_op("argmax(exp(x[m, k]) for k in N)", "i64"), F32, x=f32([[0, 1, 1.0000001, 0], [0, 1, 1.001, 0]]))
    assert (y.low.tolist(), y.high.tolist()) == ([1, 2], [2, 2])


@pytest.mark.usefixtures("_chunked")
def test_extents_may_depend_on_indices_and_data():
    x = np.arange(15, dtype=np.int32).reshape(3, 5) % 4
    spec = row_op("sum(x[m, u] * v for u in m..N, v in u + x[m, 0] if v != 1)").replace("number", "i32 | i64")
    expected = [sum(x[m, u] * v for u in range(m, 5) for v in range(u + x[m, 0]) if v != 1) for m in range(3)]
    assert output(spec, {"T": "i32"}, x=x).array.tolist() == expected


def peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_contraction_never_holds_all_its_terms():
    spec = """
    op matmul(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {
        for m in M, n in N {
            y[m, n] = sum(a[m, k] * b[k, n] for k in K)
        }
    }"""
    a, b = normal(100, 400), normal(400, 100)
    y, peak = peak_bytes(lambda: output(spec, a=a, b=b))
    assert y.compare(a @ b) is None
    assert peak < 100 * 100 * 400 * 4


def test_softmax_needs_memory_in_proportion_to_its_row():
    x = normal(200_000)
    assert peak_bytes(lambda: output(SOFTMAX, F32, x=x))[1] < 100 * x.nbytes


SCAN = "op f<T: f32 | i32>(x: T[M, N]) -> (y: wide(T)[M, N]) {\n for m in M, n in N {\n y[m, n] = %s\n }\n}"


@pytest.mark.parametrize("scalar", ["f32", "i32"])
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_a_scan_gives_what_its_reductions_would_one_by_one(kind, scalar):
    x = normal(3, 37) * 100
    x[1, 20], x[2, 30] = np.inf, np.nan
    scan = output(SCAN % f"{kind}(x[m, k] for k in n if k != 3)", {"T": scalar}, x=x)
    plain = output(SCAN % f"{kind}(x[m, k] for k in N if k != 3 and k < n)", {"T": scalar}, x=x)
    for field in ("array", "low", "high", "nan"):
        np.testing.assert_array_equal(getattr(scan, field), getattr(plain, field))


def test_a_scan_does_not_visit_every_pair(monkeypatch):
    monkeypatch.delattr(expressions.Evaluator, "chunks")
    x = np.ones((1, 100_000), np.int32)
    assert output(SCAN % "sum(x[m, k] for k in 0..n + 1)", {"T": "i32"}, x=x).array.tolist() == [list(x.cumsum())]
