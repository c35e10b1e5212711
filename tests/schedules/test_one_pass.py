"""The one-pass schedule, on users' specs."""

import numpy as np
import pytest

import opkiln
from opkiln_runtime.steering import Steering, steer

SPECS = """
import softmax

# A query sees a range of keys, which the data gives. Its tensors are named like the kernel's own variables.
op ranged(weights: f32[L, H, E], values: f32[S, G, E], state: f32[S, G, D], low: i32[L], high: i32[L])
    -> (unit: f32[L, H, D], Tile: f32[L, H, D]) {
    require G > 0 and H % G == 0, "bad heads"
    for l in L, h in H, d in D {
        let g = h // (H // G)
        let start = max(0, int(low[l]))
        let top = max(sum(weights[l, h, e] * values[s, g, e] for e in E) for s in start..high[l])
        let total = sum(exp(sum(weights[l, h, e] * values[s, g, e] for e in E) - top) for s in start..high[l])
        let weighted = sum(
            exp(sum(weights[l, h, e] * values[s, g, e] for e in E) - top) * state[s, g, d] for s in start..high[l]
        )
        unit[l, h, d] = weighted / total
        Tile[l, h, d] = top + log(total)
    }
}

op divided(q: f32[L, E], k: f32[S, E], v: f32[S, D], by: f32) -> (y: f32[L, D]) {
    temp score: f32[L, S]
    for i in L, j in S { score[i, j] = sum(q[i, e] * k[j, e] for e in E) / by }
    let p = softmax(score)
    for i in L, d in D { y[i, d] = sum(p[i, j] * v[j, d] for j in S) }
}

# A mask of -inf, and a term that is no product.
op banded(q: f32[L, E], k: f32[S, E], v: f32[S, D], reach: int) -> (y: f32[L, D]) {
    temp score: f32[L, S]
    for i in L, j in S {
        score[i, j] = -sum(abs(q[i, e] - k[j, e]) for e in E) if abs(i - j) <= reach else -inf
    }
    let p = softmax(score, beta = 0.5)
    for i in L, d in D {
        y[i, d] = sum(p[i, j] * v[j, d] for j in S)
    }
}
"""
KERNELS = [(form, schedule) for form in ("cpu", "gpu", "few") for schedule in ("one_pass", "split_one_pass")]
KNOBS = {
    "cpu": {"ROWS": 6, "COLUMNS": 128, "INDEX": 32},
    "gpu": {"METHOD": 0, "ROWS": 4, "COLUMNS": 64, "GROUP": 64, "INDEX": 32},
    "few": {"METHOD": 1, "ROWS": 2, "COLUMNS": 64, "GROUP": 64, "INDEX": 32},
}


@pytest.fixture(scope="module")
def ops():
    return opkiln.compile(SPECS)


@pytest.fixture(scope="module", params=KERNELS, ids="-".join)
def ranged(request, ops):
    return forced(ops.ranged, *request.param)


@pytest.fixture(scope="module", params=[*KERNELS[::3], KERNELS[4]], ids="-".join)
def banded(request, ops):
    return forced(ops.banded, *request.param)


def forced(op, form, schedule):
    """Short levels let a few hundred keys fill them all."""
    name = f"{op.definition.name}_{schedule}_{'cpu' if form == 'cpu' else 'gpu'}"
    knobs = {(name, knob): value for knob, value in KNOBS[form].items()}
    steered = steer(op, Steering(form != "cpu", frozenset([name]), knobs, options={"LEVEL_SIZE": 4}))

    def run(*arguments, **options):
        assert {each.schedule for each in steered.plan(*arguments, **options).kernels} == {schedule}
        return steered(*arguments, **options)

    return run


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ranged_call(rows, heads, groups, keys, depth, columns):
    low, high = np.sort(np.random.default_rng(0).integers(0, keys + 1, (2, rows), np.int32), axis=0)
    low[0], high[0] = -3, keys
    return normal(rows, heads, depth), normal(keys, groups, depth), normal(keys, groups, columns) + 1, low, high


def plain_ranged(q, k, v, low, high):
    k, v = (np.repeat(each.astype(float), q.shape[1] // k.shape[1], axis=1) for each in (k, v))
    averages, logarithms = np.empty((2, *q.shape[:2], v.shape[2]))
    for row, keys in enumerate(map(slice, np.maximum(low, 0), high)):
        with np.errstate(all="ignore"):
            scores = np.einsum("he,she->sh", q[row], k[keys])
            top = scores.max(axis=0, initial=-np.inf)
            weights = np.exp(scores - top)
            averages[row] = (weights[..., None] * v[keys]).sum(axis=0) / weights.sum(axis=0)[:, None]
            logarithms[row] = (top + np.log(weights.sum(axis=0)))[:, None]
    return averages, logarithms


def plain_banded(q, k, v, reach):
    distances = np.abs(np.subtract.outer(np.arange(len(q)), np.arange(len(k))))
    scores = np.where(distances <= reach, -np.abs(q[:, None].astype(float) - k).sum(axis=2), -np.inf)
    with np.errstate(all="ignore"):
        weights = np.exp((scores - scores.max(axis=1, keepdims=True, initial=-np.inf)) / 2)
        return ((weights / weights.sum(axis=1, keepdims=True))[..., None] * v).sum(axis=1)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=3e-5, atol=3e-5)


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1, 1, 1), (7, 6, 2, 37, 19, 17), (50, 3, 3, 700, 5, 3), (3, 5, 1, 70, 0, 131), (2, 2, 2, 0, 4, 4)],
)
def test_tiles_may_hang_over_every_edge(ranged, sizes):
    call = ranged_call(*sizes)
    assert_close(ranged(*call), plain_ranged(*call))


def test_few_rows_read_aligned_keys_in_vectors(ops):
    call = normal(3, 72), normal(300, 72), normal(300, 100) + 1, 8.0
    op = steer(ops.divided, Steering(True, frozenset(["divided_one_pass_gpu"])))
    assert {"-DMETHOD=1", "-DROW_COPY=1", "-DVEC=4"} <= set(op.plan(*call).kernels[0].options)
    assert_close(op(*call), ops.divided.reference(*call))


@pytest.mark.parametrize("divisor", [3.0, -0.7, 1e-35, 1e38])
def test_a_score_may_be_divided_by_any_number(ops, divisor):
    q, k, v = normal(9, 4) * np.float32(min(abs(divisor), 1e37)), normal(20, 4), normal(20, 3)
    assert_close(forced(ops.divided, "cpu", "one_pass")(q, k, v, divisor), ops.divided.reference(q, k, v, divisor))


def test_any_strides_will_do(ranged):
    call = ranged_call(9, 4, 2, 50, 9, 9)
    turned = [np.asfortranarray(each[::-1])[::-1] for each in call]
    assert_close(ranged(*turned), plain_ranged(*call))


def test_a_maximum_may_rise_with_every_tile(ranged):
    q, k, v, low, high = ranged_call(3, 1, 1, 900, 1, 4)
    q, k = np.float32([0.01, 1, 1e30]).reshape(q.shape), np.arange(900, dtype=np.float32).reshape(k.shape)
    assert_close(ranged(q, k, v, low, high), plain_ranged(q, k, v, low, high))


def test_nothing_of_a_key_that_a_row_leaves_out_reaches_it(ranged):
    q, k, v, low, high = ranged_call(20, 2, 1, 90, 3, 5)
    k[40], v[41, 0, 1], v[60, 0, 2] = np.nan, np.nan, np.inf
    expected = plain_ranged(q, k, v, low, high)
    assert np.isfinite(expected[0]).all(axis=(1, 2)).any()
    assert_close(ranged(q, k, v, low, high), expected)


def test_scores_may_be_minus_infinity_for_some_tiles_or_for_all(ranged):
    q, k, v, _, _ = ranged_call(2, 1, 1, 200, 1, 2)
    q[:], k[:150] = 1, -np.inf
    low, high = np.int32([0, 0]), np.int32([200, 150])
    expected = plain_ranged(q, k, v, low, high)
    assert np.isnan(expected[1][:, 0, 0]).tolist() == [False, True]
    assert_close(ranged(q, k, v, low, high), expected)


def test_a_range_that_leaves_the_keys_raises(ranged):
    q, k, v, low, high = ranged_call(5, 2, 1, 40, 3, 3)
    high[3] = 41
    with pytest.raises(IndexError, match="values|state"):
        ranged(q, k, v, low, high)


@pytest.mark.parametrize("reach", [-1, 0, 9, 1000])
@pytest.mark.parametrize("keys", [0, 150, 300])
def test_tiles_that_a_mask_rules_out_change_nothing(banded, reach, keys):
    call = normal(200, 5), normal(keys, 5), normal(keys, 7), reach
    assert_close(banded(*call), plain_banded(*call))


def test_a_weight_of_zero_still_makes_nan_of_an_infinite_value(banded):
    q, k, v = normal(200, 5), normal(300, 5), normal(300, 7)
    v[299, 2], v[100, 4] = np.inf, np.nan
    expected = plain_banded(q, k, v, 3)
    assert np.isnan(expected).all(axis=0).tolist() == [False, False, True, False, True, False, False]
    assert_close(banded(q, k, v, 3), expected)


def test_an_average_of_huge_values_does_not_overflow(banded):
    q, k, v = np.zeros((3, 1), np.float32), np.zeros((300, 1), np.float32), np.full((300, 2), 3e38, np.float32)
    assert_close(banded(q, k, v, 1000), v[:3])


def test_a_window_may_cut_rows_and_columns(banded):
    call, window = (normal(40, 5), normal(50, 5), normal(50, 21), 9), np.s_[3:31, 2:19]
    out = np.zeros((40, 21), np.float32)
    banded(*call, out=out, window=window)
    expected = np.zeros_like(out)
    expected[window] = plain_banded(*call)[window]
    assert_close(out, expected)


def like(*shape, dtype=np.float32):
    return np.broadcast_to(dtype(0), shape)


def test_no_scores_are_kept(ops):
    plan = ops.banded.plan(like(1 << 16, 64), like(1 << 16, 64), like(1 << 16, 64), 100)
    assert ([each.schedule for each in plan.kernels], plan.workspace_bytes) == (["one_pass"], 0)


def test_one_row_against_many_keys_is_split(ops):
    plan = ops.banded.plan(like(1, 64), like(1 << 20, 64), like(1 << 20, 64), 1 << 20)
    assert [each.schedule for each in plan.kernels] == ["split_one_pass"] * 2
    assert plan.workspace_bytes <= 64 * 1024


OTHERS = """
fn dot(x, w, a, n, v) = sum(x[*a, n, e] * w[v, e] for e in shape(w)[1])

fn average(x, w, a, n, d) {
    let top = max(dot(x, w, a, n, v) for v in shape(w)[0])
    let total = sum(exp(dot(x, w, a, n, v) - top) for v in shape(w)[0])
    return sum(exp(dot(x, w, a, n, v) - top) * w[v, d] for v in shape(w)[0]) / total
}

op only_rows(x: f32[*A, N, E], w: f32[V, E]) -> (y: f32[*A, N]) {
    for *a in A, n in N {
        let top = max(dot(x, w, a, n, v) for v in V)
        y[*a, n] = top + log(sum(exp(dot(x, w, a, n, v) - top) for v in V))
    }
}

op literal_sizes(x: f32[*A, N, 5], w: f32[40, 5]) -> (y: f32[*A, N, 5]) {
    for *a in A, n in N, d in 5 { y[*a, n, d] = average(x, w, a, n, d) }
}

op in_a_loop(x: f32[*A, N, E], w: f32[V, E]) -> (y: f32[*A, N, E]) {
    y = x
    repeat t in 3 {
        for *a in A, n in N, d in E { y[*a, n, d] = average(y, w, a, n, d) }
    }
}
"""


@pytest.fixture(scope="module")
def others():
    return opkiln.compile(OTHERS)


@pytest.mark.parametrize("name", ["only_rows", "literal_sizes", "in_a_loop"])
def test_other_regions(others, name):
    op, call = getattr(others, name), (normal(2, 3, 9, 5), normal(40, 5))
    assert "one_pass" in {each.schedule for each in op.plan(*call).kernels}
    assert_close(op(*call), op.reference(*call))
