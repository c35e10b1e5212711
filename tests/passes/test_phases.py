"""Transposed convolutions, as users spell them."""

import itertools

import numpy as np
import pytest

import opkiln
from tests.passes.specs import Optimized, data

SPELLINGS = [
    "sum((x[n, c, (i + p - u) // s] ?? 0) * w[c, o, u] for c in C, u in K if (i + p - u) % s == 0)",
    "sum((x[n, c, (i + u - p) // s] ?? 2) * w[c, o, K - 1 - u] for u in K, c in C if 0 == (u + i - p) % s)",
    "sum(x[n, c, a] * w[c, o, u] for c in C, a in H, u in K if a * s + u - p == i)",
    "sum(x[n, c, a] * w[c, o, u] if i + p == u + 3 * a else 0 for c in C, a in H, u in K)",
    "sum((x[n, c, (i + p) // 2 - a] ?? 0) * (w[c, o, (i + p) % 2 + 2 * a] ?? 0) for c in C, a in 2)",
]


def spec(value, type_="f32"):
    return f"""
    op f(x: {type_}[N, C, H], w: {type_}[C, O, K], s: int in 1.., p: int, L: int in 0..) -> (y: {type_}[N, O, L]) {{
        for n in N, o in O, i in L {{ y[n, o, i] = {value} }}
    }}"""


@pytest.mark.parametrize("value", SPELLINGS)
def test_the_phases_give_the_same(value):
    found = Optimized(spec(value, "i32"))
    assert [each.name for each in found.temps] == ["phases"]
    for s, p, taps, length in itertools.product((1, 2, 5), (-3, 0, 2), (0, 1, 4), (0, 11)):
        found.agrees(x=data(2, 2, 3, dtype=np.int32), w=data(2, 3, taps, dtype=np.int32), s=s, p=p, L=length)


@pytest.mark.parametrize(
    "value",
    [
        "sum((x[n, c, (i + p - u) // s] ?? 0) * w[c, o, u] * i for c in C, u in K if (i + p - u) % s == 0)",
        "sum(x[n, c, (i + p - u) // s] * w[c, o, u] for c in C, u in K if (i + p - u) % s == 0)",
        "sum((x[n, c, (i - u) // p] ?? 0) * w[c, o, u] for c in C, u in K if (i - u) % p == 0)",
    ],
    ids=["another use of the index", "a read that may raise", "a stride that may be 0"],
)
def test_other_sums_stay(value):
    assert not Optimized(spec(value)).temps


def test_a_huge_stride_takes_no_room():
    x, w = data(1, 2, 1), data(2, 3, 4)
    assert opkiln.compile(spec(SPELLINGS[0])).f.plan(x, w, 10**9, 0, 4).workspace_bytes < 1024


def test_the_product_is_tiled_and_meets_no_missing_tap():
    op, x, w = opkiln.compile(spec(SPELLINGS[2])).f, np.round(data(2, 8, 20)), np.round(data(8, 16, 3))
    x[0, 0, 5], w[1, 2, 0] = np.inf, -np.inf
    assert op.plan(x, w, 2, 1, 39).kernels[0].schedule == "contraction"
    np.testing.assert_array_equal(op(x, w, 2, 1, 39), op.reference(x, w, 2, 1, 39))
