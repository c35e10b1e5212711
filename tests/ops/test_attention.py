import numpy as np
import pytest
import torch

from opkiln import ops
from tests.ops.drawing import FLOATS, matrix
from tests.ops.expecting import assert_holds, real


@matrix(type_=FLOATS, kernels=["f32"], examples=12)
def test_against_torch(run, draw, type_):
    batch, groups, share = draw.choice(1, 2), draw.choice(1, 2), draw.choice(1, 3)
    queries, keys, depth, columns = (draw.choice(1, 5, 19) for _ in range(4))
    rng = np.random.default_rng([queries, keys, depth, columns])
    shapes = (groups * share, queries, depth), (groups, keys, depth), (groups, keys, columns)
    q, k, v, bias = (
        rng.standard_normal(shape).astype(draw.tensor(type_, ()).dtype)
        for shape in (*((batch, *each) for each in shapes), (batch, 1, 1, keys))
    )
    mask, scale = rng.random((queries, keys)) < 0.7, draw.choice(0.3, 1.0)
    added = np.where(mask & np.tri(queries, keys, dtype=bool), real(bias), -np.inf)
    tensors = [torch.tensor(each) for each in (real(q), real(k), real(v), added)]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=scale, enable_gqa=True).numpy()
    assert_holds(run("attention", q, k, v, mask, bias, causal=True, scale=scale), expected, type_, None, 16)


def test_a_cache_beyond_its_length_has_no_effect():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 1, 40, 8), np.float32)
    q, lengths = q[:, :, :2], np.int32([17, 40])
    expected = ops.attention.reference(q[:1], k[:1, :, :17], v[:1, :, :17], causal=True, offset=15)
    k[0, :, 17:] = v[0, :, 17:] = np.nan
    np.testing.assert_allclose(ops.attention(q, k, v, lengths=lengths, causal=True)[:1], expected, atol=1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_it_is_one_launch_and_needs_no_workspace(causal):
    x = np.broadcast_to(np.float16(0), (1, 8, 16384, 64))
    plan = ops.attention.plan(x, x, x, causal=causal)
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)
