"""The CUDA back end on a stand-in for its driver. `test_cuda.py` runs these in a process of their own."""

import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
import opkiln.testing
from opkiln import ops
from opkiln.torch import cuda, custom_ops, wrap
from opkiln_runtime import dlpack, host
from opkiln_runtime.choosing import discovery
from tests.runtime.backends.cuda_driver import CONTEXT, driver

specs = opkiln.compile("""
op put(inout x: f32[N], at: i32[], v: f32[M]) -> () {
    for m in M { x[at + m] = v[m] }
}
op centred(x: f32[M, N]) -> (y: f32[M, N], top: f32[M]) {
    for i in M { top[i] = max(x[i, k] for k in N) }
    temp mean: f32[N]
    for j in N { mean[j] = sum(x[k, j] for k in M) / M }
    for i in M, j in N { y[i, j] = x[i, j] - mean[j] - mean[N - 1 - j] }
}
""")
X = np.arange(60, dtype=np.float32).reshape(5, 12)


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    driver.install(tmp_path_factory.mktemp("cuda"))
    return opkiln.device("cuda")


@pytest.fixture(autouse=True)
def driver_is_content(dev):
    yield
    assert not driver.errors
    assert not driver.contexts


def test_arrays_and_views_give_their_results(dev):
    assert_array_equal(ops.add(X, 1, device=dev), X + 1)
    x = dev.tensor(X)
    assert_array_equal(ops.add(x[1:, ::-1], x[:-1]).numpy(), X[1:, ::-1] + X[:-1])
    assert driver.launched[-1][0].endswith("_gpu")
    assert opkiln.device("cuda:0") is dev is pickle.loads(pickle.dumps(dev))


def test_an_input_that_is_written_over_is_copied_first(dev):
    x = dev.tensor(X)
    ops.add(x[:, ::-1], 1, out=x)
    assert_array_equal(x.numpy(), X[:, ::-1] + 1)


def test_opkiln_check_runs_on_it(dev):
    opkiln.testing.check(specs.put, device="cuda", examples=20)
    assert driver.launched[-1][0].startswith("put")


def test_a_fault_is_an_index_error(dev):
    found = ops.gather(dev.tensor(X), dev.tensor(np.int32([1, 5])))
    with pytest.raises(IndexError, match="gather"):
        found.numpy()


def test_a_recording_is_one_graph(dev):
    x, at, v = dev.tensor(np.zeros(3, np.float32)), dev.tensor(np.int32(0)), dev.tensor(np.float32([7]))
    with dev.record() as step:
        specs.put(x, at, v)
        ops.add(at, 1, out=at)
    launched, before = len(driver.launched), driver.graph_launches
    for _ in range(2):
        step.run()
    assert_array_equal(x.numpy(), [7, 7, 0])
    step.run()
    step.run()
    with pytest.raises(IndexError, match="outside x"):
        dev.wait()
    assert driver.graph_launches - before == 4
    assert len(driver.launched) - launched == 2 * len(driver.graphs) <= 4
    del step
    gc.collect()
    assert not driver.graphs


def test_memory_is_freed_only_after_its_work_and_when_more_is_needed(dev, monkeypatch):
    y = ops.add(dev.tensor(X), 1)
    assert_array_equal(y.numpy(), X + 1)
    dev.empty((1 << 20,), "u8")
    monkeypatch.setattr(driver, "room", 3 << 19)
    kept = dev.empty((5 << 18,), "u8")
    with pytest.raises(opkiln.DeviceError, match="out of memory"):
        dev.empty(kept.shape, "u8")


def test_dlpack_names_the_gpu_and_the_elements_are_ready(dev):
    x = dev.tensor(X)
    y = ops.add(x, x)[1:]
    assert y.__dlpack_device__() == (dlpack.CUDA, 0)
    capsule = y.__dlpack__(stream=1)
    data, place = host.bytes_at(dlpack._address_of(capsule, b"dltensor"), 16, capsule).view("u8,2i4")[0]
    assert_array_equal(host.bytes_at(int(data), 48, capsule).view("f4"), 2 * X[1])
    assert tuple(place) == (dlpack.CUDA, 0)
    assert_array_equal(np.from_dlpack(y, device="cpu", copy=True), 2 * X[1:])


def test_a_gpu_that_is_not_there_is_refused(dev):
    with pytest.raises(opkiln.DeviceError, match="there is no cuda:3"):
        opkiln.device("cuda:3")


@pytest.fixture
def stream(dev, monkeypatch):
    """Sends torch's CPU tensors the way of CUDA's, on the stream that this gives."""
    stream, zeros = SimpleNamespace(cuda_stream=5), torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *sizes, pin_memory=False, **named: zeros(*sizes, **named))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: stream.cuda_stream, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.cuda_stream in driver.capturing)
    gpu = cuda.Gpu(discovery.cuda_context(0), torch.device("cpu"))
    monkeypatch.setattr(cuda, "gpu", lambda place: gpu)
    monkeypatch.setattr(custom_ops.TorchOp, "_place", lambda *_: torch.device("cuda", 0))
    return stream


def test_torchs_tensors_are_used_where_they_lie_on_its_stream(stream):
    x, blocks = torch.tensor(X).T[1:, 1::2], set(driver.blocks)
    for stream.cuda_stream in (0, 9):
        y, top = wrap(specs.centred)(x)
        assert_allclose(y, x - x.mean(0) - x.mean(0).flip(0), atol=1e-5)
        assert_array_equal(top, x.amax(1))
        _, used, addresses = driver.launched[-1]
        assert (used or 0) == stream.cuda_stream
        assert y.data_ptr() in addresses
    assert x.data_ptr() // 128 * 128 in addresses
    assert set(driver.blocks) <= blocks


def test_a_result_has_a_gradient_and_may_be_changed_in_place(stream):
    x = torch.tensor(X / 60, requires_grad=True)
    (ours,) = torch.autograd.grad(wrap(ops.tanh)(x).mul_(3).sum(), x)
    assert_allclose(ours, 3 / torch.cosh(x.detach()) ** 2, rtol=1e-5)
    assert wrap(ops.tanh)(x[:0]).shape == (0, 12)


def test_a_repeated_call_serves_a_thread_that_has_the_context_and_any_mode_of_autograd(stream):
    x, total = torch.tensor(X[2]), wrap(ops.reduce_sum)
    with torch.inference_mode():
        assert total(x, 0).is_inference()
    driver.contexts.append(CONTEXT)
    found = total(x, 0)
    assert driver.contexts == [CONTEXT]
    driver.contexts.clear()
    assert not found.is_inference()
    torch.testing.assert_close(found, x.sum())


def test_a_repeated_call_tells_its_arguments_apart(stream):
    x, minus, norm = torch.tensor(X), wrap(ops.sub), wrap(ops.softmax)
    first, second = (each.name for each in ops.sub.definition.parameters[:2])
    for _ in range(2):
        for a, b in (
            (x[1], x[2]),
            (x[2], x[1]),
            (x[:, 1], x[:, 2]),
            (x[0, 1:6], x[:, 2]),
            (x[3].double(), x[1].double()),
        ):
            assert_array_equal(minus(a, b), a - b)
            assert_array_equal(minus(**{second: b, first: a}), a - b)
            assert_array_equal(minus(a, 2), a - 2)
            assert_array_equal(minus(a, torch._neg_view(b)), a + b)
        for axis, beta in (0, 0.5), (1, 0.5), (1, 0.25):
            assert_allclose(norm(x, axis, beta=beta), (x * beta).softmax(axis), rtol=1e-5)
        assert wrap(ops.cast)(x, dtype=torch.float16).dtype == torch.float16
        assert wrap(ops.cast)(x, dtype="i32").dtype == torch.int32
        assert minus(x, x.clone().requires_grad_()).requires_grad


def test_an_input_may_overlap_an_inout_tensor(stream):
    x = torch.arange(300.0)
    wrap(specs.put)(x, torch.tensor(1, dtype=torch.int32), x[:-1])
    assert_array_equal(x, [0, *range(299)])


def test_the_call_raises_its_fault_and_a_later_one_that_of_a_graph(stream):
    x, at = torch.tensor(X), torch.tensor([1, 5])
    with pytest.raises(IndexError, match="gather"):
        wrap(ops.gather)(x, at)
    at[1] = 2
    driver.capturing[stream.cuda_stream] = []
    y = wrap(ops.gather)(x, at)
    (replay,) = driver.capturing.pop(stream.cuda_stream)
    replay()
    assert_array_equal(y, X[1:3])
    at[1] = 5
    replay()
    with pytest.raises(IndexError, match="earlier replay of a CUDA graph, gather"):
        wrap(ops.tanh)(x)
    assert_allclose(wrap(ops.tanh)(x), np.tanh(X), rtol=1e-6)
