"""Reductions that groups of neighbours share."""

import numpy as np
import pytest

import opkiln
from tests.passes.specs import Optimized, data


def spec(value):
    return f"""
    op f(x: i32[N, M], size: int in 0.., free: int) -> (y: i64[N, M]) {{
        for n in N, m in M {{ y[n, m] = {value} }}
    }}"""


@pytest.mark.parametrize(
    ("value", "temps"),
    [
        ("x[n, m] - max(x[n, m // 8 * 8 + k] ?? 0 for k in 8)", 1),
        ("x[n, m] * sum(x[n, m // size * size + k] ?? 1 for k in size)", 1),
        ("sum(x[n // 2 * 2 + j, m // 4 * 4 + k] ?? 0 for j in 2, k in 4)", 1),
        ("sum(x[n, k] * max(x[n, k // 8 * 8 + j] ?? 0 for j in 8) for k in M if k != m)", 1),
        ("sum(x[n, m // 8 * 8 + k] ?? m for k in 8)", 0),
        ("sum(x[n, m // 8 + m // 4 + k] ?? 0 for k in 8)", 0),
        ("sum(x[n, m // 2 * 2 + k] ?? 0 for k in 2)", 0),
        ("sum(x[n, m // free + k] ?? 0 for k in 8)", 0),
    ],
)
def test_a_group_takes_its_reduction_once(value, temps):
    found = Optimized(spec(value))
    assert sum(each.name == "shared" for each in found.temps) == temps
    for length in (0, 1, 8, 21):
        for size in (0, 1, 5, 30):
            found.agrees(x=data(3, length, dtype=np.int32), size=size, free=-size)


def test_a_block_that_leaves_its_tensor_still_raises():
    op = opkiln.compile(spec("max(x[n, m // 8 * 8 + k] for k in 8)")).f
    x = np.arange(32, dtype=np.int32).reshape(2, 16)
    np.testing.assert_array_equal(op(x, 0, 0), x | 7)
    with pytest.raises(IndexError):
        op(x[:, :12], 0, 0)


def test_a_group_norm_as_it_is_plainly_written():
    op = opkiln.compile("""
    op f(x: f32[N, C, L], size: int in 1..) -> (y: f32[N, C, L]) {
        require C % size == 0, "the channels must fall into groups"
        for n in N, c in C, l in L {
            let first = c // size * size
            let centre = mean(x[n, first + k, j] for k in size, j in L)
            y[n, c, l] = (x[n, c, l] - centre) * rsqrt(mean((x[n, first + k, j] - centre) ** 2 for k in size, j in L))
        }
    }""").f
    x = np.random.default_rng(0).standard_normal((2, 6, 50), np.float32)
    groups = x.reshape(2, 2, -1)
    expected = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    np.testing.assert_allclose(op(x, 3), expected.reshape(x.shape), rtol=1e-5, atol=1e-6)
    assert "c_group" in op.files("_f.cl")
