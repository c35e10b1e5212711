"""Searches by rank, and the ranks themselves."""

import numpy as np
import pytest

from tests.passes.collectives import Collected

P, Q = "x[a, k]", "x[a, n]"
NANS_LAST = f"({P} < {Q} or isnan({Q}) and not isnan({P}))"
EQUAL = f"({P} == {Q} or {P} != {P} and {Q} != {Q})"
TOTAL_ORDERS = [
    f"count({NANS_LAST} or {EQUAL} and k < n for k in N)",
    f"count((k <= n if {EQUAL} else not {NANS_LAST}) for k in N) - 1",
    f"sum(1 if ({P} > {Q} or isnan({Q}) and not isnan({P})) or {EQUAL} and n > k else 0 for k in N)",
    f"count((k < n if {EQUAL} else {NANS_LAST} == flag) for k in N)",
    f"count(i32({P}) > i32({Q}) or i32({P}) == i32({Q}) and k < n for k in N)",
]
OTHER_COUNTS = [
    f"count({P} < {Q} or {P} == {Q} and k < n for k in N)",
    f"count({P} < {Q} for k in N) + count({P} == {Q} for k in n)",
    f"count({P} > {Q} for k in N)",
    f"count(not {P} < {Q} for k in N)",
    f"count(({P} != {Q} if flag else {P} <= {Q}) for k in N)",
    f"count({NANS_LAST} or {EQUAL} and k > n for k in N)",
]


def spec_of(rank, value, size="N"):
    return Collected(f"""
        op f<T: f32 | i32>(x: T[A, N], flag: bool, K: int in 0..) -> (y: i64[A, {size}]) {{
            temp ranks: i32[A, N]
            for a in A, n in N {{ ranks[a, n] = {rank} }}
            for a in A, r in {size} {{ y[a, r] = {value} }}
        }}""")


def assert_agrees(spec):
    x = np.random.default_rng(0).choice([0.0, -0.0, 1, 1, 2, -3, np.inf, np.nan, np.nan], (2, 13)).astype("f4")
    for flag, count in ((False, 4), (True, 15)):
        spec.agrees({"T": "f32"}, x=x, flag=flag, K=count)
        spec.agrees({"T": "i32"}, x=np.nan_to_num(x, posinf=9).astype("i4"), flag=flag, K=count)
    spec.agrees({"T": "f32"}, x=x[:, :0], flag=True, K=2)


@pytest.mark.parametrize("rank", TOTAL_ORDERS)
def test_a_search_by_rank_is_one_sort(rank):
    spec = spec_of(rank, "max(n for n in N if ranks[a, n] == r)", "K")
    assert (spec.kinds, len(spec.blocks)) == (["sort"], 1)
    assert_agrees(spec)


@pytest.mark.parametrize(
    "value",
    [
        "sum(i64(x[a, n]) * r if r == ranks[a, n] else 0 for n in N)",
        "argmin(x[a, n] for n in N if n > 2 and ranks[a, n] == 2 * r - 1)",
        "min(n for n in N if ranks[a, n] == N // 2) + r",
        "sum(n for n in N if ranks[a, n] == r) + ranks[a, r]",
    ],
)
def test_other_searches(value):
    spec = spec_of(TOTAL_ORDERS[0], value)
    assert set(spec.kinds) == {"sort"}
    assert_agrees(spec)


@pytest.mark.parametrize("rank", TOTAL_ORDERS + OTHER_COUNTS)
def test_a_rank_comes_from_a_sort(rank):
    spec = spec_of(rank, "ranks[a, r]")
    assert spec.kinds == ["sort"]
    assert_agrees(spec)


def test_ranks_that_nans_spoil_are_searched_as_written():
    spec = spec_of(OTHER_COUNTS[0], "max(n for n in N if ranks[a, n] == r)")
    assert spec.kinds == ["sort", "scatter"]
    assert_agrees(spec)


@pytest.mark.parametrize(
    "rank",
    [f"count({P} < {Q} for k in n)", f"count({P} < {Q} + 1 for k in N)", f"count({P} < {Q} and k != 3 for k in N)"],
)
def test_what_is_no_rank_is_left_alone(rank):
    assert spec_of(rank, "ranks[a, r]").kinds == ["quadratic"]
