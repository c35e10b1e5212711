"""How much workspace a call reserves. Planning builds nothing, so these use real sizes."""

import math

import numpy as np
import pytest

import opkiln
from opkiln import ops
from opkiln_runtime.abi import Layout
from tests.schedules.test_choice import dense, either_form, planned, schedules

own = opkiln.compile("""
op rows_by_id(g: f32[N, D], ids: i64[N] in 0..V, V: int in 0..) -> (dw: f32[V, D]) {
    for v in V, d in D { dw[v, d] = sum(g[n, d] for n in N if ids[n] & v == 1) }
}
# Neither is a contraction. The second's lanes disagree, so its columns cannot be cut.
op distances(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = max(abs(a[i, k] - b[k, j]) for k in K) }
}
op marked(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(abs(a[i, k] - b[k, j]) + f32(i == j) for k in K) }
}
op late_total(x: u8[N], terms: f32[K]) -> (y: f32[1], z: u8[2]) {
    temp top: u8[N]
    for n in N { top[n] = max(x[n + k] ?? 0 for k in K) }
    for m in 1 { y[m] = sum(terms[k] for k in K) }
    for m in 2 { z[m] = max(top[m + k] ?? 0 for k in 3) }
}
""")


@either_form
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ops.matmul, [(8192, 1024), (1024, 8192)]),
        (ops.matmul, [(128, 4096), (4096, 128)]),
        (ops.matmul, [(16, 4096), (4096, 4096)]),
        (ops.matmul, [(32, 512, 2048), (32, 2048, 512)]),
        (ops.conv2d, [(8, 2048, 14, 14), (512, 2048, 1, 1)]),
        (ops.conv2d, [(8, 1024, 14, 14), (1024, 1024, 3, 3)]),
    ],
)
def test_a_tiled_product_has_no_workspace(op, shapes, gpu):
    plan = planned(op, gpu, *(dense(*shape) for shape in shapes))
    assert (schedules(plan), plan.workspace_bytes) == (["contraction"], 0)


@either_form
def test_many_sums_over_few_elements_are_not_split(gpu):
    plan = planned(own.rows_by_id, gpu, dense(2048, 576), dense(2048, dtype="i64"), 49152)
    assert (schedules(plan), plan.workspace_bytes) == (["column"], 0)


@either_form
@pytest.mark.parametrize("rows", [1, 3, 8, 64, 512, 8192])
@pytest.mark.parametrize("op", [ops.matmul, own.distances, own.marked], ids=["matmul", "distances", "marked"])
def test_a_workspace_is_used_and_no_larger_than_the_inputs(op, rows, gpu):
    a, b = dense(rows, 4096), dense(4096, 2048)
    plan = planned(op, gpu, a, b)
    assert plan.workspace_bytes <= 4 * (math.prod(a.shape) + math.prod(b.shape))
    assert (plan.workspace_bytes > 0) == ("split" in schedules(plan))


@either_form
def test_partial_results_far_into_the_workspace_take_64_bit_indices(gpu):
    def bits(size):
        plan = planned(own.late_total, gpu, Layout("u8", (size,), (0,)), dense(1 << 20))
        return {"-DINDEX=32" in kernel.options for kernel in plan.kernels if kernel.schedule == "split"}

    assert (bits(1 << 30), bits(1 << 33)) == ({True}, {False})


def test_a_cpu_still_takes_long_columns_in_bands():
    assert schedules(planned(ops.reduce_sum, False, dense(4096, 4096), axis=0)) == ["split"] * 2
    assert schedules(planned(ops.matmul, False, dense(1, 4096), dense(4096, 4096))) == ["split"] * 2


def test_fewer_bands_give_the_same_results():
    a, b = (np.random.default_rng(0).integers(0, 9, shape).astype(np.float32) for shape in ((64, 1024), (1024, 64)))
    plan = planned(own.distances, False, a, b)
    assert 0 < plan.workspace_bytes <= a.nbytes + b.nbytes
    np.testing.assert_array_equal(plan.run(a, b), np.abs(a[:, :, None] - b).max(1))


@pytest.mark.parametrize(("channels", "side", "kernel"), [(64, 224, 9), (256, 56, 7)])
def test_fft_conv2d_does_not_hold_every_filters_whole_spectrum(channels, side, kernel):
    x, w = dense(1, channels, side, side), dense(channels, channels, kernel, kernel)
    tensors = 4 * (2 * math.prod(x.shape) + math.prod(w.shape))
    assert ops.fft_conv2d.plan(x, w, pad=(kernel // 2,) * 4).workspace_bytes < 10 * tensors


def test_fft_conv2d_is_right_in_several_bands_of_which_the_last_is_short():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((1, 24, 3, 20), (24, 24, 2, 3)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (2, 3))
    np.testing.assert_allclose(ops.fft_conv2d(x, w), np.einsum("ncijuv,ocuv->noij", windows, w), atol=1e-3)
