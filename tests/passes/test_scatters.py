import numpy as np
import pytest

from opkiln.ir.expressions import integer
from opkiln.passes import scatters
from tests.passes.collectives import Collected
from tests.passes.specs import data

EXTREMES = [
    "max(k for k in K if keys[r, k] == j)",
    "min(k for k in K if j == keys[r, k])",
    "max(k for k in K if k % 2 == 0 and keys[r, k] == j and j != 3 and keys[r, k] != 1)",
    "max(i32(keys[r, k]) * k - 9 for k in K if keys[r, k] == j - 2)",
    "max(u * K + k for u in R, k in K if keys[u, k] == j)",
    "max(k for k in K if keys[0, k] == r and keys[1, k] == j)",
    "max(k for k in K if keys[0, k] == r * size + j)",
]
HISTOGRAMS = [
    "count(keys[r, k] == j for k in K)",
    "count(keys[u, k] == j + 1 and k != 2 for u in R, k in K if j != 3)",
    "sum(1 if keys[0, k] == r and keys[1, k] == j else 0 for k in K)",
    "sum(i64(keys[r, k] == j) for k in K)",
    "count(keys[0, k] == j and x[r, k] > 0 for k in K)",
    "i32(sum(i32(keys[r, k]) * k for k in K if keys[r, k] == j))",
    "count(f32(keys[r, k]) / 2 == j for k in K)",
    "1 if any(keys[r, k] == j for k in K) else 0",
    "1 if all(keys[r, k] != j or k < 4 for k in K) else 0",
]
GROUPS = [
    "sum(x[r, k] for k in K if keys[r, k] == j)",
    "sum(x[r, k] for k in K if keys[0, k] == j and x[r, k] > -50 and j != 2)",
    "sum(x[r, k] if keys[0, k] == j else 0 for k in K)",
    "sum(0 if keys[0, k] != j - 1 else x[r, k] for k in K)",
    "sum(x[u, k] * i64(keys[u, k] == j) for u in R, k in K)",
    "sum(x[u, k] for u in R, k in K if keys[u, k] == j and keys[0, k] % 3 == r)",
    "sum(x[r, k] * j for k in K if keys[r, k] == j and k > j)",
    "sum(x[r, k] for k in K if k // 3 == j)",
    "prod(x[r, k] for k in K if keys[0, k] == j)",
    "min(x[r, k] for k in K if keys[0, k] == j)",
    "i64(max(f32(x[r, k]) if keys[r, k] == j else -inf for k in K))",
    "argmax(x[r, k] % 3 for k in K if keys[0, k] == j)",
    "fold(3 * acc + x[r, k] for k in K if keys[0, k] == j with acc = i64(j))",
    "fold((b + x[r, k], a - b) for k in K if keys[0, k] == j with a, b = (i64(j), i64(1)))[0]",
    "sum(x[r, k] for k in K if keys[0, k] == j) - max(x[r, k] for k in K if keys[0, k] == j)",
]


def spec_of(value, on_cpu=False):
    return Collected(
        f"""
        op f(keys: i64[R, K], x: i64[R, K], size: int in 0..) -> (y: i64[R, size]) {{
            require R >= 2, "too few rows"
            for r in R, j in size {{ y[r, j] = {value} }}
        }}""",
        on_cpu,
    )


@pytest.mark.parametrize(
    ("value", "kinds"),
    [
        *((value, ["scatter"]) for value in EXTREMES),
        *((value, ["histogram"]) for value in HISTOGRAMS),
        *((value, ["sort", "scatter"]) for value in GROUPS),
    ],
)
def test_spellings(value, kinds, monkeypatch):
    monkeypatch.setattr(scatters, "_PIECE", integer(3))
    spec = spec_of(value)
    assert spec.kinds == kinds
    assert_agrees(spec)


@pytest.mark.parametrize(
    "value", [value for value in GROUPS if not any(word in value for word in ("* j", "arg", "fold"))]
)
def test_a_cpu_takes_plain_terms_into_tables(value):
    spec = spec_of(value, on_cpu=True)
    assert "tables" in spec.kinds
    assert_agrees(spec)


def assert_agrees(spec):
    for length, size in ((0, 2), (3, 0), (29, 6)):
        keys = np.random.default_rng(3).choice([-2, -1, 0, 1, 1, 1, 1, 1, 2, 3, 3, 3, 8, 2**32 + 1], (3, length))
        spec.agrees(keys=keys, x=data(3, length, dtype=np.int64), size=size)


@pytest.mark.parametrize(
    "value",
    [
        "max(k for k in K if keys[r, k] == 2 * j)",
        "sum(x[r, k] for k in K if keys[r, k] + j == j * j)",
        "sum(x[r, k] for k in K if keys[r, k] == j or k == 1)",
        "i64(sum(f32(x[r, k]) * f32(keys[r, k] == j) for k in K))",
    ],
)
def test_what_is_no_scatter_is_left_alone(value):
    assert spec_of(value).kinds == ["quadratic"]


@pytest.mark.parametrize("term", ["x[r, keys[1, k]]", "i32(x[r, keys[1, k]])"])
def test_only_terms_that_have_a_bin_can_raise(term):
    spec = spec_of(f"i32(sum({term} for k in K if keys[0, k] == j))")
    assert "quadratic" not in spec.kinds
    x = data(2, 3, dtype=np.int64)
    assert len(spec.agrees(keys=np.int64([[0, 5, 1], [2, 9, 0]]), x=x, size=5)) == 1
    assert "outside" in spec.agrees(keys=np.int64([[0, 4, 1], [2, 9, 0]]), x=x, size=5)


@pytest.mark.parametrize(
    "value",
    [
        "count(keys[r, k] <= j for k in K)",
        "count(j > keys[u, k] and k != 2 for u in R, k in K)",
        "sum(x[r, k] for k in K if keys[0, k] >= j)",
        "max(x[r, k] for k in K if keys[0, k] > j)",
    ],
)
def test_keys_up_to_an_index_are_a_scatter_and_a_scan(value):
    spec = spec_of(value)
    assert (spec.kinds[-1], "quadratic" in spec.kinds) == ("scan", False)
    assert_agrees(spec)


def test_sizes_may_be_literal():
    spec = Collected("op f(x: u8[99]) -> (y: i32[7]) { for b in 7 { y[b] = count(x[k] == b for k in 99) } }")
    assert spec.kinds == ["histogram"]
    spec.agrees(x=data(99, dtype=np.uint8) % 9)


def test_a_key_is_read_only_behind_the_tests_before_it():
    spec = spec_of("sum(x[r, k] for k in K if keys[0, k] >= 0 and x[0, keys[0, k]] == j)")
    assert spec.kinds == ["sort", "scatter"]
    x = np.int64([[1, 0, 1], [5, 6, 7]])
    assert len(spec.agrees(keys=np.int64([[0, -1, 2]] * 2), x=x, size=2)) == 1
    assert "outside" in spec.agrees(keys=np.int64([[0, 3, 2]] * 2), x=x, size=2)
    assert len(spec.agrees(keys=np.int64([[0, 3, 2]] * 2), x=x, size=0)) == 1
