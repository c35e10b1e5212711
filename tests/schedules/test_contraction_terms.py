"""Contractions with several sums, with terms that are no products, and with packed operands. Every sum is exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln.targets.package import generate
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_contraction import SMALL_TILE, whole

SPECS = """
op gated(x: f32[L, I], w: f32[2, O, I]) -> (y: f32[L, O]) {
    for l in L, o in O { y[l, o] = sum(x[l, i] * w[0, o, i] for i in I) * max(sum(x[l, k] * w[1, o, k] for k in I), 1) }
}

# Its term is not 0 where both factors are.
op distance(a: f32[M, D], b: f32[N, D], slack: f32) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(abs(a[i, d] - b[j, d]) + slack for d in D) }
}

op filtered(a: f32[M, D], b: f32[N, D]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, d] * b[j, d] for d in D if d != j) }
}

# Each test belongs to one factor.
op masked(a: f32[M, D], b: f32[N, D], keep: bool[M, D]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, d] * b[j, d + j] for d in D if keep[i, d] and d + j < D) }
}

op matches(a: u8[M, D], b: u8[N, D]) -> (y: i32[M, N]) {
    for i in M, j in N { y[i, j] = sum(i32(a[i, d] == b[j, d]) for d in D) }
}

# Both sides read the same subscript of the sum.
op weighted(a: f32[M, I, J], b: f32[N, J, I]) -> (y: f32[M, N]) {
    for m in M, n in N { y[m, n] = sum((a[m, i, j] + j) * (b[n, j, i] - j) for i in I, j in J) }
}

op nibbles<S: f16 | f32>(x: f32[L, I], w: u8[O, ceildiv(I, 2)], scale: S[O, ceildiv(I, 32)]) -> (y: f32[L, O]) {
    for l in L, o in O {
        y[l, o] = sum(x[l, i] * (((w[o, i // 2] >> (4 * (i % 2))) & 15) - 8) * scale[o, i // 32] for i in I)
    }
}

op one_row(x: f32[I], w: u8[O, I // 2], scale: f16[O, I // size], size: int in 1..) -> (y: f32[O]) {
    for o in O { y[o] = sum(scale[o, i // size] * (x[i] * ((w[o, i >> 1] >> 4 * (i & 1) & 15) - 8)) for i in I) }
}

op halves(x: f32[L, B, 32], w: u8[O, B, 16], scale: f16[O, B]) -> (y: f32[L, O]) {
    for l in L, o in O {
        y[l, o] = sum(
            scale[o, b] * (x[l, b, j] * ((w[o, b, j] & 15) - 8) + x[l, b, j + 16] * ((w[o, b, j] >> 4) - 8))
            for b in B, j in 16
        )
    }
}
"""
WAYS = {
    "tiles": (False, {"METHOD": 0}),
    "swapped": (False, {"METHOD": 0, "SWAP": 1, "PANEL": 24}),
    "dots": (False, {"METHOD": 1, "ROWS": 3}),
    "gpu": (True, SMALL_TILE),
}
each_way = pytest.mark.parametrize("way", ["tiles", "dots", "gpu", pytest.param("swapped", marks=pytest.mark.sweep)])


@pytest.fixture(scope="module")
def ops():
    return opkiln.compile(SPECS)


def run(op, way, *arguments, kernel="contraction"):
    gpu, knobs = WAYS[way]
    name = f"{op.definition.name}_{kernel}_{'gpu' if gpu else 'cpu'}"
    op = steer(op, Steering(gpu, frozenset([name]), {(name, knob): value for knob, value in knobs.items()}))
    assert [each.name for each in op.plan(*arguments).kernels] == [name]
    return op(*arguments)


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def unpacked(w, scale, size):
    weights = np.stack([w & 15, w >> 4], -1).reshape(len(w), -1) - 8.0
    return weights * scale.repeat(size, 1)[:, : weights.shape[1]]


@each_way
def test_two_sums_share_an_operand(ops, way):
    x, w = whole(29, 432), whole(2, 141, 432)
    assert_array_equal(run(ops.gated, way, x, w), x @ w[0].T * np.maximum(x @ w[1].T, 1))


@each_way
def test_a_term_may_be_another_function(ops, way):
    a, b = whole(13, 212), whole(37, 212)
    assert_array_equal(run(ops.distance, way, a, b, 0.5), (np.abs(a[:, None] - b) + 0.5).sum(-1))


def test_a_term_that_is_filtered_out_counts_for_nothing(ops):
    a, b = whole(9, 20), whole(20, 20)
    expected = a @ (b * (1 - np.eye(20))).T
    np.fill_diagonal(b, np.inf)
    assert_array_equal(run(ops.filtered, "tiles", a, b), expected)


@pytest.mark.parametrize("way", ["tiles", "gpu"])
def test_a_filter_on_each_factor_keeps_infinities_out(ops, way):
    a, b, keep = whole(19, 40), whole(21, 40), whole(19, 40) > -2
    a[3, 39], a[~keep], b[5, 9] = np.inf, np.nan, -np.inf
    expected = ops.masked.reference(a, b, keep)
    assert np.isfinite(expected[3, 1:5]).all()
    assert_array_equal(run(ops.masked, way, a, b, keep), expected)


def test_such_a_filter_leaves_a_plain_product():
    assert "add_terms" not in generate([check_text(SPECS)])["_masked.cl"]


def test_factors_may_be_narrower_than_the_sum(ops):
    a, b = codes(9, 50) & 131, codes(21, 50) & 131
    assert_array_equal(run(ops.matches, "tiles", a, b), (a[:, None] == b).sum(-1))


@pytest.mark.parametrize("way", ["tiles", "gpu"])
def test_each_side_places_a_shared_subscript_on_its_own_axes(ops, way):
    a, b, j = whole(7, 5, 6), whole(9, 6, 5), np.arange(6)
    assert_array_equal(run(ops.weighted, way, a, b), np.einsum("mij,nji->mn", a + j, b - j[:, None]))


@each_way
def test_packed_weights_are_read_in_digits(ops, way):
    x, w, scale = whole(7, 448), codes(37, 224), whole(37, 14, dtype=np.float16)
    assert_array_equal(run(ops.nibbles, way, x, w, scale, kernel="digits_contraction"), x @ unpacked(w, scale, 32).T)


def test_a_sum_that_ends_within_a_block_is_still_tiled(ops):
    x, w, scale = whole(20, 70), codes(21, 35), whole(21, 3, dtype=np.float16)
    assert [each.name for each in ops.nibbles.plan(x, w, scale).kernels] == ["nibbles_contraction_cpu"]
    assert_array_equal(ops.nibbles(x, w, scale), x @ unpacked(w, scale, 32).T)


def test_a_scale_joins_the_weight_only_if_that_cannot_overflow(ops):
    x, w, scale = np.full((1, 32), 2.0**-100, "f4"), np.zeros((4, 16), "u1"), np.full((4, 1), 2.0**127, "f4")
    assert (run(ops.nibbles, "dots", x, w, scale, kernel="digits_contraction") == -(2.0**35)).all()


@pytest.mark.parametrize(("size", "in_digits"), [(64, True), (32, True), (3, False)])
def test_shifts_and_a_block_size_from_the_host_are_digits_too(ops, size, in_digits):
    x, w, scale = whole(192), codes(50, 96), whole(50, 192 // size, dtype=np.float16)
    (launch,) = ops.one_row.plan(x, w, scale, size).kernels
    assert ("-DMETHOD=1" in launch.options) == in_digits
    assert_array_equal(ops.one_row(x, w, scale, size), unpacked(w, scale, size) @ x)


def test_a_weight_past_the_end_is_still_an_error(ops):
    with pytest.raises(IndexError):
        ops.one_row(whole(33), codes(8, 16), whole(8, 3, dtype=np.float16), 11)


@pytest.mark.sweep
@each_way
def test_a_term_may_have_several_factors_from_each_side(ops, way):
    x, w, scale = whole(5, 7, 32), codes(19, 7, 16), whole(19, 7, dtype=np.float16)
    weights = (np.concatenate([w & 15, w >> 4], -1) - 8.0) * scale[..., None]
    assert_array_equal(run(ops.halves, way, x, w, scale), np.tensordot(x, weights, ((1, 2), (1, 2))))
