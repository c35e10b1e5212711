import numpy as np
import pytest

from tests.passes.collectives import Collected
from tests.passes.specs import data


def scan(value, length="N"):
    return Collected(f"""
        op f(x: i32[A, N], skip: int in -2..3, step: int in 1.., M: int in 0..) -> (y: i32[A, {length}]) {{
            for a in A, n in {length} {{ y[a, n] = {value} }}
        }}""")


def assert_agrees(spec):
    for length in (0, 1, 2, 7):
        x = data(2, length, dtype=np.int32) % 5 - 2
        spec.agrees(x=x, skip=length % 5 - 2, step=length % 3 + 2, M=(3 * length + 2) % 13)


# These need no block but the scan's own.
IN_PLACE = [
    "sum(x[a, k] for k in 0..n + 1)",
    "sum(x[a, k] for k in n)",
    "sum(x[a, k] ?? 7 for k in 0..n + skip)",
    "sum(x[a, k] for k in n..N)",
    "sum(x[a, k] ?? 7 for k in n + skip..N)",
    "sum(x[a, k] for k in n..-1 by -1)",
    "sum(x[a, k] for k in N if k <= n)",
    "sum(x[a, k] for k in N if k >= n)",
    "sum(x[a, k] for k in N if x[a, k] > 0 and n + skip < k and k != 3)",
    "sum(x[a, k] for k in N if not k > n - skip)",
    "sum(x[a, k] for k in 1..N if k < n)",
    "sum(x[a, k] if k <= n else 0 for k in N)",
    "sum(x[a, k] * i32(k >= n) for k in N)",
    "prod(x[a, k] * 2 + 1 for k in 0..n + 1)",
    "max(x[a, k] for k in n)",
    "min(x[a, k] for k in n + 1..N)",
    "count(x[a, k] > 0 and k <= n for k in N)",
    "1 if any(x[a, k] > 1 for k in 0..n + 1) else 0",
    "1 if all(k < n or x[a, k] > -2 for k in N) else 0",
    "i32(9 * mean(x[a, k] for k in 0..n + 1 if x[a, k] > 0))",
    "argmax(x[a, k] for k in 0..n + 1)",
    "argmin(x[a, k] for k in N if k > n + skip)",
    "fold(3 * acc + x[a, k] for k in 0..n + 1 with acc = x[a, 0])",
    "fold(3 * acc + x[a, k] for k in N - 1..n - 1 by -1 with acc = i32(1))",
    "fold(3 * acc + x[a, k] for k in N if k < n and acc != 4 with acc = i32(1))",
    "fold((b + x[a, k], c - b) for k in N if k <= n with c, b = (i32(2), i32(1)))[0]",
    "sum(x[a, k] for k in min(n + 1, int(x[a, 0] ?? 0) + 4))",
]
THROUGH_A_TEMP = [
    "sum(x[a, k] for k in 0..n + 1 by 2)",
    "sum(x[a, k] for k in 0..n + 1 by step)",
    "sum(x[a, k] for k in 0..N by 2 if k >= n)",
    "sum(x[a, k] for k in n..N by step)",
    "argmax(x[a, k] for k in n..-1 by -3)",
    "argmax(x[a, k] for k in N if 2 * k >= n)",
    "sum(x[a, k] ?? 1 for k in 2 * n + skip)",
    "fold(3 * acc + x[a, k] for k in n // 2 with acc = i32(1))",
    "sum(x[0, k] for k in 0..n + 1) * x[a, n]",
    "sum(x[a, k] for k in 0..n + 1) - max(x[a, k] for k in n..N)",
]


@pytest.mark.parametrize("value", IN_PLACE + THROUGH_A_TEMP)
def test_spellings(value):
    spec = scan(value)
    assert set(spec.kinds) == {"scan"}
    assert (len(spec.blocks) == 1) == (value in IN_PLACE)
    assert_agrees(spec)


@pytest.mark.parametrize("test", ["k <= n + skip", "k > n + skip"])
def test_the_results_may_be_more_or_fewer_than_the_terms(test):
    spec = scan(f"argmax(x[a, k] for k in N if {test})", "M")
    assert spec.kinds == ["scan"]
    assert_agrees(spec)


@pytest.mark.parametrize(
    "value",
    [
        "sum(x[a, k] * (n - k) for k in 0..n + 1)",
        "sum(x[a, k] for k in N if n - skip <= k <= n)",
        "fold(3 * acc + x[a, k] for k in n..N with acc = i32(1))",
        "fold(3 * acc + x[a, k] for k in n with acc = x[a, n])",
    ],
)
def test_what_is_no_prefix_is_left_alone(value):
    assert scan(value).kinds == ["quadratic"]


@pytest.mark.parametrize(
    "value",
    [
        "sum(x[u, k] for u in 0..a + 1, k in 0..n + 1)",
        "sum(x[u, k] for u in A, k in N if k >= n and u <= a)",
        "sum(max(x[u, k] for k in n..N) for u in a)",
    ],
)
def test_a_table_over_boxes_scans_twice(value):
    spec = scan(value)
    assert spec.kinds == ["scan", "scan"]
    assert_agrees(spec)


@pytest.mark.parametrize(
    "value",
    [
        "sum(x[a, k] * sum(x[u, k] for u in A) for k in n..N if max(x[u, k] for u in A) > 0)",
        "fold(3 * acc + x[a, k] * max(x[u, k] for u in A) for k in n with acc = i32(1))",
        "max(sum(x[a, k] for k in 0..m + 1) for m in N) + n",
    ],
)
def test_a_scan_and_a_reduction_nest(value):
    spec = scan(value)
    assert spec.kinds.count("scan") == 1
    assert all(len(temp.shape.children) <= 2 for temp in spec.temps)
    assert_agrees(spec)


@pytest.mark.parametrize("terms", ["k in n", "k in 0..n by 2"])
def test_only_terms_that_some_element_takes_can_raise(terms):
    spec = Collected(f"""
        op f(x: f32[V], ids: i32[N]) -> (y: f32[N]) {{
            for n in N {{ y[n] = sum(x[ids[k]] for {terms}) }}
        }}""")
    assert spec.kinds == ["scan"]
    assert len(spec.agrees(x=data(3), ids=np.array([0, 1, 2, 0, 1, 7], np.int32))) == 1
    assert "outside" in spec.agrees(x=data(3), ids=np.array([0, 1, 7, 0, 1, 1], np.int32))
