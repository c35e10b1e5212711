"""`atan2`, `bitcast`, `popcount`, random numbers, and folds with several states, wherever they can run."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from tests.schedules import everywhere
from tests.targets.gles.bounds import assert_within_bounds

specs = opkiln.compile("""
op angle(y: f32[N], x: f32[N]) -> (a: f32[N]) { a = atan2(y, x) }

op bits(h: f16[N], b: bf16[N], x: f32[N], c: i8[N]) -> (hu: u16[N], bh: f16[N], xi: i32[N], cu: u8[N], up: f32[N]) {
    hu = bitcast(h, u16)
    bh = bitcast(b, f16)
    xi = bitcast(x, i32)
    cu = bitcast(c, u8)
    up = bitcast(bitcast(x, u32) ^ 0x80000000, f32)
}

op counts(a: i32[N], b: u64[N]) -> (p: i32[N], q: i32[N]) {
    p = popcount(a)
    q = popcount(b)
}

op words(seed: u64[N], position: u64[N], stream: u64[N]) -> (y: u32[N, 4], u: f32[N]) {
    for n in N, k in 4 { y[n, k] = philox(seed[n], position[n], stream[n])[k] }
    u = random(seed, position, stream)
}

op noise(seed: u64, rows: int in 0.., columns: int in 0..) -> (y: f32[rows, columns]) {
    for *p in (rows, columns) { y[*p] = random(seed, p) }
}

op on_host(v: f32, h: f16, n: int in 0..20) -> (y: i32[M]) {
    dim M = popcount(bitcast(v, u32)) + popcount(bitcast(h, i16) & 0xFFFF)
    require atan2(v, bitcast(0x3F800000, f32)) < 1 and random(7, n) < 1
    let last, _ = fold((b, a + b) for k in n with a, b = (0, 1))
    y = last
}

op ends(x: f32[M, N]) -> (low: f32[M], high: f32[M]) {
    for m in M {
        let least, most = fold((min(a, x[m, k]), max(b, x[m, k])) for k in N with a, b = (inf, -inf))
        low[m] = least
        high[m] = most
    }
}

op filtered(x: i32[M, N], next: i32[N]) -> (y: i32[M], z: i64[M]) {
    for m in M {
        let state = fold((s[1], s[0] + x[m, s[2]], next[s[2]]) for k in N if k != 2 with s = (0, 1, 0))
        y[m] = state[0] - state[1]
        z[m] = state[2]
    }
}
""")


run = everywhere.run


SPECIAL = np.array([0.0, -0.0, 1, -1, 0.3, -7e5, 1e-30, 3e38, np.inf, -np.inf, np.nan], np.float32)


def test_atan2_in_every_quadrant_and_on_every_edge(run):
    y, x = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
    found, expected = run(specs.angle, y, x), np.arctan2(y, x)
    assert_allclose(found, expected, rtol=1e-6, atol=1e-37)
    assert_array_equal(np.signbit(found)[found == found], np.signbit(expected)[found == found])


def test_a_shaders_atan2_is_within_its_bounds(gles):
    rng = np.random.default_rng(0)
    y, x = (rng.normal(size=(2, 20_000)) * 10.0 ** rng.choice([-40, -20, 0, 0, 0, 0, 0, 20], (2, 20_000))).astype("f4")
    assert assert_within_bounds(specs.angle, gles, y, x).outputs["a"].inconclusive_share < 0.15


def test_bitcast_keeps_every_bit(run):
    halves = np.arange(1 << 16).astype(np.uint16)
    words = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16).astype(np.uint32)
    found = run(specs.bits, halves.view("f2"), halves.view(ml_dtypes.bfloat16), words.view("f4"), halves.astype("i1"))
    assert_array_equal(found.hu, halves)
    assert_array_equal(found.bh.view("u2"), halves)
    assert_array_equal(found.xi, words.view("i4"))
    assert_array_equal(found.cu, halves.astype("u1"))
    assert_array_equal(found.up.view("u4"), words ^ 0x80000000)


def test_popcount(run):
    b = np.array([0, 1, 2**64 - 1, 2**63, 0xF0F0_0000_0001, *range(3, 4000, 97)], np.uint64)
    p, q = run(specs.counts, b.astype(np.int32), b)
    assert p.tolist() == [(each % 2**32).bit_count() for each in b.tolist()]
    assert q.tolist() == [each.bit_count() for each in b.tolist()]


# The known answers that Random123 publishes for philox4x32 with 10 rounds: counter, key and result.
PUBLISHED = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [*[0xFFFFFFFF] * 6, 0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [
            0x243F6A88,
            0x85A308D3,
            0x13198A2E,
            0x03707344,
            0xA4093822,
            0x299F31D0,
            0xD16CFE09,
            0x94FDCCEB,
            0x5001E420,
            0x24126EA1,
        ],
    ],
    "<u4",
)


def test_philox_gives_the_published_words(run):
    position, stream, seed = PUBLISHED.view("<u8").T[:3]
    words, uniform = run(specs.words, seed, position, stream)
    assert_array_equal(words, PUBLISHED[:, 6:])
    assert_array_equal(uniform, ((PUBLISHED[:, 6] >> 9) + 0.5) / 2**23)


def test_indices_count_in_row_major_order(run):
    found, count = run(specs.noise, 2**40 + 5, 37, 101), 37 * 101
    ordinals = np.arange(count, dtype=np.uint64)
    assert_array_equal(
        found.ravel(), specs.words.reference(np.full_like(ordinals, 2**40 + 5), ordinals, 0 * ordinals).u
    )
    assert abs(found.mean() - 0.5) < 4 / (12 * count) ** 0.5


def test_a_planner_has_them_too(run):
    # 1.5 is 0x3FC00000, and -2 as an f16 is 0xC000.
    assert run(specs.on_host, 1.5, -2.0, 10).tolist() == [55] * 10
    with pytest.raises(opkiln.ArgumentError, match="atan2"):
        run(specs.on_host, 1.6, 0.0, 1)


def test_a_fold_with_states_that_do_not_meet(run):
    x = np.random.default_rng(0).normal(size=(37, 11)).astype(np.float32)
    assert_array_equal(run(specs.ends, x), (x.min(1), x.max(1)))


def test_each_step_takes_the_old_states(run):
    x, following = np.random.default_rng(0).integers(-9, 9, (21, 6), np.int32), np.array([3, 0, 1, 5, 2, 4], np.int32)
    a, b, at = 0, 1, 0
    for _ in range(5):
        a, b, at = b, a + x[:, at], following[at]
    y, z = run(specs.filtered, x, following)
    assert_array_equal(y, a - b)
    assert z.tolist() == [at] * 21
    with pytest.raises(IndexError, match="is outside"):
        run(specs.filtered, x, following + 3)


def test_the_states_share_one_loop():
    x = np.zeros((64, 9), np.float32)
    assert len(specs.ends.plan(x).kernels) == 1
    source = specs.ends.files("_ends.cl")
    assert source.count(" k = 0;") == source.count(" a = INFINITY") > 0
