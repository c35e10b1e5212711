"""Wrapped ops, recordings and the judge, on a real GPU."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opkiln
from opkiln import ops
from opkiln.reference.precision import unit_depth
from opkiln.testing import check
from opkiln.torch import wrap

pytestmark = pytest.mark.cuda
product = opkiln.compile("""
op product(a: bf16[M, K], b: bf16[N, K]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k] * b[j, k] for k in K) }
}
""").product


def normal(*shape, **options):
    return torch.randn(*shape, device="cuda", generator=torch.Generator("cuda").manual_seed(sum(shape)), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_views_give_torchs_values(dtype):
    for x in normal(70, 130, dtype=dtype), normal(130, 70, dtype=dtype).T, normal(70, 130, dtype=dtype)[1:, 3::2]:
        for _ in range(2):
            torch.testing.assert_close(wrap(ops.softmax)(x), x.softmax(-1))


def test_floats_round_to_bf16_as_torchs_do():
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32, device="cuda") << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32, device="cuda")
    x = (upper[:, None] | lower).view(torch.float32)
    found = wrap(ops.cast)(x, dtype=torch.bfloat16)
    torch.testing.assert_close(found, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_opcheck_and_gradcheck_pass():
    x, weight = (normal(*shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 8), (8,)))
    torch.library.opcheck(wrap(ops.rms_norm), (x, weight))
    assert torch.autograd.gradcheck(wrap(ops.rms_norm), (x, weight))


def test_it_compiles_whole_with_dynamic_sizes():
    compiled = torch.compile(lambda x: wrap(ops.softmax)(x * 2).square().sum(), fullgraph=True, dynamic=True)
    for rows in (5, 9):
        x = normal(rows, 40, requires_grad=True)
        expected = torch.autograd.grad((x * 2).softmax(-1).square().sum(), x)
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x), expected)


def test_a_call_keeps_its_place_on_a_side_stream():
    x, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    wrap(ops.tanh)(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        y = wrap(ops.tanh)(x.add_(1))
    side.synchronize()
    torch.testing.assert_close(y, torch.ones_like(x).tanh())


def test_a_graph_replays_it_and_a_later_call_raises_its_fault():
    x, at, graph = normal(5, 12), torch.tensor([1, 2], device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(IndexError, match="gather"):
        wrap(ops.gather)(x, at + 3)
    wrap(ops.cumsum)(wrap(ops.gather)(x, at), -1)
    with torch.cuda.graph(graph):
        y = wrap(ops.cumsum)(wrap(ops.gather)(x, at), -1)
    at += 2
    graph.replay()
    torch.testing.assert_close(y, x[3:].cumsum(-1))
    at += 1
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="earlier replay of a CUDA graph"):
        wrap(ops.tanh)(x)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_matrix_units_give_torchs_values(dtype, tolerance):
    q, k, v = normal(3, 2, 4, 333, 64, dtype=dtype)
    expected = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    torch.testing.assert_close(wrap(ops.attention)(q, k, v, causal=True).double(), expected, atol=tolerance, rtol=0)
    a, b = normal(2, 520, 520, dtype=dtype) / 5
    for right in b, b.T, b[:, 1:]:
        torch.testing.assert_close(wrap(ops.matmul)(a, right), (a.double() @ right.double()).to(dtype))


def test_a_long_run_on_matrix_units_keeps_to_its_bound():
    """Each term after the first is just too small for the units to keep."""
    for exponent in range(22, 28):
        a = torch.full((128, 4096), 2.0**-exponent * (2 - 2.0**-7), device="cuda", dtype=torch.bfloat16)
        a[:, 0] = 1
        exact = a[0].double().sum()
        errors = (wrap(product)(a, torch.ones_like(a)).double() - exact).abs() / exact
        assert errors.max() < unit_depth(np.array(4096)) * 2.0**-24


def test_torch_takes_a_device_tensor_by_dlpack():
    x = opkiln.device("cuda").tensor(np.arange(6, dtype=np.float32))
    taken = torch.from_dlpack(ops.add(x, x))
    assert taken.is_cuda
    assert taken.tolist() == [0, 2, 4, 6, 8, 10]


def test_a_recording_replays():
    device = opkiln.device("cuda")
    x = device.tensor(np.zeros(3, np.float32))
    with device.record() as step:
        ops.add(ops.add(x, 1), 2, out=x)
    for _ in range(3):
        step.run()
    assert x.numpy().tolist() == [9, 9, 9]


def test_the_judge_finds_work_that_is_left_on_another_stream():
    side = torch.cuda.Stream()

    def late(x):
        y = torch.empty_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            y.copy_(x.abs())
        return y

    options = {"tensors": "torch", "device": "cuda", "types": ["f32"], "examples": 10}
    check(ops.abs, implementation=lambda x: x.abs(), **options)
    with pytest.raises(AssertionError, match="still being written"):
        check(ops.abs, implementation=late, **options)


@pytest.mark.parametrize(
    ("dtype", "length", "size"),
    [(torch.float32, 1333, 40), (torch.float16, 1333, 64), (torch.bfloat16, 1333, 128), (torch.bfloat16, 4133, 64)],
)
def test_attentions_gradient_is_torchs(dtype, length, size):
    q, k, v, seed = (each.requires_grad_() for each in normal(4, 2, 4, length, size, dtype=dtype))
    wide = [each.detach().double().requires_grad_() for each in (q, k, v)]
    expected = torch.autograd.grad(functional.scaled_dot_product_attention(*wide, is_causal=True), wide, seed.double())
    found = torch.autograd.grad(wrap(ops.attention)(q, k, v, causal=True), (q, k, v), seed)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=3e-5, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norms_gradient_is_torchs(dtype):
    x, seed = normal(2, 3001, 2048, dtype=dtype)
    x[7] *= 1e30
    given = [each.requires_grad_() for each in (x, *normal(2, 2048, dtype=dtype))]
    wide = [each.detach().double().requires_grad_() for each in given]
    expected = torch.autograd.grad(functional.layer_norm(wide[0], (2048,), *wide[1:]), wide, seed.double())
    for ours, theirs in zip(torch.autograd.grad(wrap(ops.layer_norm)(*given), given, seed), expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=1e-5 * theirs.abs().max(), rtol=torch.finfo(dtype).eps)


def test_a_long_loop_of_launches_is_torchs():
    x, w, r = normal(700, 3, 8), normal(16, 8) / 4, normal(16, 16) / 8
    state = torch.zeros(3, 16, device="cuda")
    for row in x:
        state = torch.tanh(row @ w.T + state @ r.T)
    torch.testing.assert_close(wrap(ops.rnn)(x, w, r).h, state)
