import array
import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ArgumentError, DeviceError, Tensor
from opkiln_runtime.steering import Steering, steer
from tests.runtime.specs import ramp

X = ramp(4, 6)


def unaligned(source):
    copy = np.zeros(source.nbytes + 1, np.uint8)[1:].view(source.dtype).reshape(source.shape)
    copy[...] = source
    return copy


def field_of_records(source):
    records = np.zeros(source.shape, [("value", "f4"), ("flag", "u1")])
    records["value"] = source
    return records["value"]


WRITABLE = {
    "contiguous": np.copy,
    "fortran": np.asfortranarray,
    "reversed": lambda x: x.copy()[::-1, ::-1],
    "gaps": lambda x: x.copy()[1:, ::2],
    "swapped": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "records": field_of_records,
    "0-d": lambda x: x.copy()[1, 1, ...],
    "empty": lambda x: x.copy()[:0],
}
READABLE = WRITABLE | {"broadcast": lambda x: np.broadcast_to(x[0], x.shape)}


@pytest.fixture(params=["in place", "aligned", "copied"])
def host_access(request, dev, monkeypatch):
    """Each way in which a device reaches host memory: as PoCL, other CPU drivers and GPUs do."""
    if request.param != "in place":
        alignment = 128 if request.param == "aligned" and dev.kind == "cpu" else None
        monkeypatch.setattr(dev, "_traits", dataclasses.replace(dev._traits, host_alignment=alignment))
        monkeypatch.setattr(dev._backend, "traits", dev._traits)


@pytest.fixture
def add(ops, host_access):
    return steer(ops.add, Steering(kernels=frozenset()))


@pytest.mark.parametrize("form", READABLE)
def test_any_array_is_an_input(add, form):
    a = READABLE[form](X)
    for step in 1, 2:
        result = add(a, np.full(a.shape, step, np.float32))
        assert type(result) is np.ndarray
        assert_array_equal(result, (a + step).astype(np.float32), strict=True)


@pytest.mark.parametrize("form", WRITABLE)
def test_any_writable_array_is_an_output(add, form):
    out = WRITABLE[form](X)
    expected = out + 1
    assert add(out.copy(), 1, out=out) is out
    assert_array_equal(out, expected)


def test_a_window_of_an_array_writes_no_other_byte(add):
    block, expected = np.full((2, 6, 14), -1, np.float32)
    add(X, X, out=block[1:5, 1:13:2], window=(slice(1, 3), slice(-2, 99)))
    expected[1:5, 1:13:2][1:3, -2:] = 2 * X[1:3, -2:]
    assert_array_equal(block, expected)


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize(
    ("source", "target"),
    [(np.s_[:], np.s_[:]), (np.s_[::-1], np.s_[:]), (np.s_[:-1], np.s_[1:]), (np.s_[:1], np.s_[:])],
)
def test_an_output_that_overlaps_an_input_gives_the_same_result(add, dev, where, source, target):
    place = dev.tensor if where == "device" else np.copy
    # The first call leaves a shortcut that the second must not take.
    add(place(X)[source], place(X)[target], out=place(X)[target])
    block, expected = place(X), X.copy()
    add(block[source], block[target], out=block[target])
    expected[target] += X[source]
    assert_array_equal(block, expected)


def test_only_a_real_overlap_is_copied(ops, dev, backend_calls):
    t = dev.tensor(X)
    ops.add(t, t, out=t)
    ops.add(t[:, :3], t[:, :3], out=t[:, 3:])
    assert "copy" not in backend_calls
    assert_array_equal(t, np.hstack([2 * X[:, :3], 4 * X[:, :3]]))


def test_a_cpu_device_works_in_the_arrays_own_memory(ops, dev, backend_calls):
    ops.add(X, X[::-1], out=np.empty_like(X))
    assert ({"upload", "allocate", "read"} & set(backend_calls) == set()) == (dev.kind == "cpu")


@pytest.mark.parametrize("alignment", [1, 128])
def test_no_two_buffers_of_a_call_overlap_in_the_hosts_memory(ops, dev, monkeypatch, alignment):
    if dev.kind != "cpu":
        pytest.skip("only a CPU device works in the host's memory")
    lent, borrow = [], dev._backend.borrow
    monkeypatch.setattr(dev, "_traits", dataclasses.replace(dev._traits, host_alignment=alignment))
    monkeypatch.setattr(dev._backend, "borrow", lambda data, writable: lent.append(data) or borrow(data, writable))
    add, x = steer(ops.add, Steering(kernels=frozenset())), X.copy()
    for a, b, out in [
        (x, X, None),
        (x, x, None),
        (x, x, x),
        (x[:-1], x[1:], None),
        (x[:, ::2], x[::-1, 1::2], x[:, ::2]),
        (x[0], x[1], x[2]),
    ]:
        lent.clear()
        expected = a + b
        assert_array_equal(add(a, b, out=out), expected)
        assert lent
        assert not any(itertools.starmap(np.may_share_memory, itertools.combinations(lent, 2)))


def test_arrays_that_together_pass_the_allocation_limit_are_not_lent_as_one(ops, dev, monkeypatch):
    monkeypatch.setattr(dev, "_traits", dataclasses.replace(dev._traits, largest_allocation=1200))
    x = ramp(500)
    assert_array_equal(ops.add(x[:256], x[244:]), x[:256] + x[244:])


def test_mixed_inputs_give_a_tensor_that_later_changes_to_the_array_do_not_reach(ops, dev):
    for rows in 4, 5000:
        source = ramp(rows, 6)
        result = ops.add(dev.tensor(source), source)
        source[...] = 0
        assert isinstance(result, Tensor)
        assert_array_equal(result, 2 * ramp(rows, 6))


def test_bad_outputs_are_refused_and_untouched(ops, dev):
    read_only, spare = X.copy(), X.copy()
    read_only.flags.writeable = False
    for out, message in [
        (read_only, "read-only"),
        (np.lib.stride_tricks.as_strided(spare, (4, 6), (4, 4)), "overlaps itself"),
        (dev.tensor(X).strided((4, 6), (0, 1)), "overlaps itself"),
        (spare.T, r"out must have shape \(4, 6\), not \(6, 4\)"),
        (spare.view(np.int32), "out must have type f32, not i32"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            ops.add(X, X, out=out)
    with pytest.raises(ArgumentError, match="overlap each other"):
        ops.both(X, X, out=(spare, spare[::-1]))
    assert_array_equal(spare, X)


def test_several_outputs_are_a_named_tuple(ops, dev):
    t = dev.tensor(X)
    for _ in range(2):
        assert_array_equal(ops.both(X, X + 1).total, 2 * X + 1)
        assert_array_equal(ops.both(t, t).total, 2 * X)
        mine = dev.empty(X.shape), dev.empty(X.shape)
        assert ops.both(t, t, out=mine) == mine
        assert_array_equal(mine[0], 2 * X)
        total, difference = ops.both(t, t, out=(None, mine[0]))
        assert difference is mine[0]
        assert_array_equal([total, difference], [2 * X, 0 * X])


def test_a_repeated_call_tells_equal_arguments_apart(ops, dev):
    for value in 0.0, -0.0, 0.0:
        assert ops.fill((3,), value, device=dev).numpy().tobytes() == np.full(3, value, np.float32).tobytes()
    for size in 2, 3:
        assert ops.fill(np.array([size]), 0.0, device=dev).shape == (size,)
    for x in X[0], dev.tensor(X[0]):
        for window in 1, np.array(2), np.array(3):
            assert_array_equal(ops.shift(x, window=window), X[0] + window)
        for window in True, 1.0:
            with pytest.raises(ArgumentError, match="must be an integer"):
                ops.shift(x, window=window)


def test_a_repeated_call_finds_its_tensors_in_any_order(ops, dev):
    for place in dev.tensor, np.copy:
        x, bias = place(X[0]), place(X[1])
        for _ in range(2):
            assert_array_equal(ops.shift(bias=bias, lambda_=2, x=x), 2 * X[0] + X[1])
            assert_array_equal(ops.shift(x=bias, lambda_=2, bias=x), 2 * X[1] + X[0])
            assert_array_equal(ops.shift(out=place(X[2]), x=x, lambda_=2), 2 * X[0])


def test_quantized_outputs(ops, dev):
    values = dev.tensor([0.5, 1.5, 2.5, 1e10])
    q = ops.convert(values, dtype="qu8", out_scale=1, out_zero_point=3)
    assert (q.type, q.scale, q.zero_point, q.numpy().tolist()) == ("qu8", 1, 3, [3, 5, 5, 255])
    assert ops.convert(values, out=dev.empty(4, "qu8", scale=0.5)).numpy().tolist() == [1, 3, 5, 255]
    assert ops.add(-2.75, q).numpy().tolist() == [0, 2, 2, 252]
    with pytest.raises(ArgumentError, match="but the call asks for 2"):
        ops.convert(values, out=q, out_scale=2)


def test_buffers_and_torch_tensors_are_inputs(ops):
    torch = pytest.importorskip("torch")
    assert_array_equal(ops.add(array.array("f", [1, 2]), torch.ones(2)), [2, 3])
    tracked = torch.ones(2, requires_grad=True)
    for call in ops.add, ops.add.plan(tracked, tracked).run:
        with pytest.raises(opkiln.ArgumentError, match="add: b requires grad.*opkiln.torch.wrap"):
            call(torch.ones(2), b=tracked)
    with torch.no_grad():
        assert_array_equal(ops.add(tracked, tracked), [2, 2])
    out = torch.zeros(2, dtype=torch.bfloat16)
    assert ops.add(out + 1, np.array([1, 2], ml_dtypes.bfloat16), out=out).tolist() == [2, 3]


def test_autograd_never_uses_a_tensor_that_was_overwritten(ops):
    torch = pytest.importorskip("torch")
    w, x = torch.ones(2, requires_grad=True), torch.tensor([3.0, 4.0])
    y = (w * x).exp()
    with pytest.raises(ArgumentError, match="out requires grad"):
        ops.add(x, x, out=y)
    assert y.tolist() == x.exp().tolist()
    for saved in lambda y: x[:], torch.Tensor.detach:
        y = (w * x).exp()
        ops.add(x, -1, out=saved(y))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    with torch.no_grad():
        assert ops.add(w, 1, out=w).tolist() == [2, 2]
    with torch.inference_mode():
        assert ops.add(w, 1, out=torch.empty(2)).tolist() == [3, 3]


def test_an_output_that_gives_only_a_copy_is_refused(ops):
    class Stored:
        def __array__(self, dtype=None, copy=None):
            return X.copy()

    with pytest.raises(ArgumentError, match="out is a Stored that gives only a copy"):
        ops.add(X, X, out=Stored())


def test_a_users_queue_arrays_and_events_are_respected(ops, dev):
    other = cl.CommandQueue(dev.queue.context)
    a, out = cl.array.zeros(other, X.shape, np.float32), cl.array.zeros(other, X.shape, np.float32)
    gate = cl.UserEvent(other.context)
    a.add_event(cl.enqueue_copy(other, a.data, X, wait_for=[gate], is_blocking=False))
    try:
        ops.add(dev.tensor(a), dev.tensor(a), out=dev.tensor(out))
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_array_equal(out.get(), 2 * X)

    assert ops.add(out[::-1], a, out=out) is out
    assert_array_equal(out.get(), 2 * X[::-1] + X)
    assert ops.add(a, a).device is opkiln.device(queue=other)
    with pytest.raises(ArgumentError, match="must be on one device"):
        ops.add(a, dev.tensor(X))


def test_an_array_of_another_context_is_refused(dev):
    context = cl.Context([dev.queue.device])
    stranger = cl.array.to_device(cl.CommandQueue(context), X)
    with pytest.raises(ArgumentError, match="another OpenCL context"):
        dev.tensor(stranger)


def test_an_out_of_order_queue_is_kept_in_order(ops, dev):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    mine = opkiln.device(queue=cl.CommandQueue(dev.queue.context, properties=unordered))
    t = mine.tensor(X)
    for _ in range(200):
        ops.add(t, 1, out=t)
    assert_array_equal(t, X + 200)


def test_a_type_that_the_device_lacks_is_refused_by_name(ops, dev, monkeypatch):
    monkeypatch.setattr(dev, "_traits", dataclasses.replace(dev._traits, missing_types=frozenset({"f64"})))
    with pytest.raises(DeviceError, match="convert: .* does not support f64"):
        ops.convert(X, dtype="f64")


def test_an_output_past_the_allocation_limit_is_refused_with_both_sizes(ops, dev):
    limit = dev._traits.largest_allocation
    with pytest.raises(DeviceError, match=f"fill: y needs {4 * limit:,} bytes.* {limit:,} bytes"):
        ops.fill((limit,), 0.0)
