"""Vectors in shaders."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ops
from tests.targets.gles.bounds import assert_within_bounds
from tests.targets.gles.test_operators import drawn

own = opkiln.compile("""
op looked_up(x: f32[N], at: i32[M]) -> (y: f32[M]) {
    for m in M { y[m] = x[at[m]] if at[m] != -1 else 0.5 }
}

op powers(x: u32[M], by: u32[K]) -> (y: u32[M]) {
    for m in M { y[m] = fold(total ** by[k] + x[m] for k in K with total = x[m]) }
}
""")


def lanes(op, device, *args, **kwargs):
    launches = op.plan(*args, **kwargs, device=device).kernels
    return {(each.schedule, 4 if "-DVEC=4" in each.options else 1) for each in launches}


@pytest.mark.parametrize(
    ("name", "schedule", "dtype", "shape", "options"),
    [
        ("softmax", "row", "f4", (5, 332), {}),
        ("softmax", "split", "f2", (1, 70_004), {}),
        ("softmax", "column", "f2", (3, 21, 36), {"axis": 1}),
        ("argmax", "row", "u1", (5, 332), {"axis": 1}),
        ("argmin", "column", "i8", (300, 12), {"axis": 0}),
        ("reduce_sum", "split", "f4", (9001, 36), {"axis": 0}),
        ("permute", "transpose", "i2", (3, 44, 68), {"order": (0, 2, 1)}),
        ("max_pool2d", "stencil", "i1", (1, 9, 11, 8), {"kernel": (3, 3), "pad": (1, 1, 1, 1), "layout": "NHWC"}),
    ],
)
def test_each_schedule_has_them(gles, name, schedule, dtype, shape, options):
    op, x = getattr(ops, name), (drawn("i4", *shape).astype(dtype) if dtype[0] != "f" else drawn(dtype, *shape))
    assert lanes(op, gles, x, **options) == {(schedule, 4)}
    assert_within_bounds(op, gles, x, **options)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8"])
def test_whole_words_are_read_and_written_in_place(gles, dtype):
    before = np.random.default_rng(0).integers(-(2**63), 2**63, (5, 20)).astype(dtype)
    whole, expected = gles.tensor(before), before.copy()
    a, b, out = whole[1:4, :8], whole[1:4, 19:], whole[1:4, 8:16]
    assert lanes(ops.add, gles, a, b, out=out) == {("map", 4)}
    ops.add(a, b, out=out)
    expected[1:4, 8:16] = before[1:4, :8] + before[1:4, 19:]
    assert_array_equal(whole.numpy(), expected)


@pytest.mark.parametrize("cut", [np.s_[:, 1:9], np.s_[:, :7], np.s_[:, ::2]], ids=["unaligned", "ragged", "strided"])
def test_only_whole_aligned_vectors_are_taken(gles, cut):
    x = gles.tensor(drawn("f2", 4, 24))[cut]
    assert lanes(ops.relu, gles, x) == {("map", 1)}


def test_a_table_is_read_by_each_lane(gles):
    x = gles.tensor(np.arange(4100).astype(np.uint8), scale=0.02, zero_point=120)
    scale = {"out_scale": 0.01, "out_zero_point": 128}
    assert lanes(ops.tanh, gles, x, **scale) == {("lookup", 4)}
    expected = ops.tanh(x[:256], **scale).numpy()
    assert_array_equal(ops.tanh(x, **scale).numpy(), np.resize(expected, 4100))


def test_any_lane_may_fail_and_a_masked_one_does_not(gles):
    x, at = np.float32([1, 2, 3]), np.int32([2, -1, 0, 1] * 2)
    assert lanes(own.looked_up, gles, x, at) == {("map", 4)}
    assert own.looked_up(x, at, device=gles).tolist() == [3, 0.5, 1, 2] * 2
    for lane in range(4):
        with pytest.raises(IndexError):
            own.looked_up(x, np.where(np.arange(8) == lane, np.int32(3), at), device=gles)


def test_lanes_do_not_multiply_the_rounds_of_an_operation_that_loops(gles):
    # Each power takes 33 rounds. Four lanes of them would be more than llvmpipe allows.
    x, by = np.uint32([2, 4, 6, 9]), np.full(900, 2**32 - 1, np.uint32)
    expected = x.tolist()
    for _ in by:
        expected = [(pow(total, 2**32 - 1, 2**32) + int(each)) % 2**32 for total, each in zip(expected, x, strict=True)]
    assert own.powers(x, by, device=gles).tolist() == expected
