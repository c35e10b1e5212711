"""Sums that come from a sort equal those that go through every term."""

import numpy as np
import pytest

from opkiln.frontend.semantics import check_text
from opkiln.reference import evaluate, searches

P, Q = "x[a, k]", "x[a, n]"
BY_SORTING = [
    f"count({P} < {Q} or {P} == {Q} and k < n for k in N)",
    f"count({P} > {Q} or isnan({P}) and not isnan({Q}) or k <= n and ({P} == {Q} or {P} != {P}) for k in N)",
    f"count(not x[0, k] <= {Q} + 1 for k in N)",
    f"count((n - 2 > k if {P} == {Q} else {P} == {P}) for k in N)",
    f"sum(k * k - 9 for k in N if i32({P}) == n - a)",
    f"sum(m for m in N if count({P} < x[a, m] for k in N) == n)",
]
AS_WRITTEN = [
    f"count({P} < {Q} and k < n for k in N)",
    f"count({P} < {Q} and {P} > 0 for k in N)",
    f"count({P} < {Q} or -{P} == {Q} for k in N)",
    f"sum(k * n for k in N if i32({P}) == n)",
]


@pytest.mark.parametrize("value", BY_SORTING + AS_WRITTEN)
def test_a_sum_is_the_same_either_way(value, monkeypatch):
    text = f"op f(x: f32[A, N]) -> (y: i64[A, N]) {{ for a in A, n in N {{ y[a, n] = {value} }} }}"
    (op,) = check_text(text).ops
    x = np.random.default_rng(0).choice([0.0, -0.0, 1, 1, 2, -3, np.inf, np.nan, np.nan], (3, 23)).astype("f4")
    expected = evaluate(op, {}, {"x": x}, precision=None).outputs["y"].array
    found, searched = [], searches.searched
    monkeypatch.setattr(searches, "LONG", 2)
    monkeypatch.setattr(searches, "searched", lambda *given: found.append(searched(*given)) or found[-1])
    np.testing.assert_array_equal(evaluate(op, {}, {"x": x}, precision=None).outputs["y"].array, expected)
    assert {each is not None for each in found} == {value in BY_SORTING}
