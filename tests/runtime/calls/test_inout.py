"""What a call does with the tensors that it updates in place."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ArgumentError

specs = opkiln.compile("""
op put<T: f32 | qu8>(inout line: T[S], value: T[], at: i32[]) -> () {
    line[at] = value
}

op take(inout y: f32[N], x: f32[M], ids: i32[N]) -> () {
    for n in N { y[n] = x[ids[n]] }
}

op exchange(inout a: f32[N], inout b: f32[N]) -> (y: f32[N]) {
    a, b = b, a
    y = a - b
}
""")
SEVEN, TWO = np.array(7, np.float32), np.array(2, np.int32)


def counting(count=6):
    return np.arange(count, dtype=np.float32)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::-2],
        lambda a: a[1:5],
        lambda a: a.astype(">f4"),
        lambda a: np.frombuffer(bytearray(b"." + a.tobytes()), np.float32, offset=1),
    ],
    ids=["backwards", "slice", "big-endian", "unaligned"],
)
def test_an_array_of_any_layout_is_updated_where_it_lies(view):
    line = view(counting())
    expected = line.copy()
    expected[2] = 7
    specs.put(line, SEVEN, TWO)
    assert_array_equal(line, expected)


def test_repeated_calls_update_a_tensor_and_an_array_alike(dev):
    for line in (dev.tensor(counting()), counting()):
        on = dev.tensor if isinstance(line, opkiln.Tensor) else np.array
        for at in range(3):
            assert specs.put(line, on(SEVEN), on(np.array(at, np.int32))) is None
        assert np.asarray(line).tolist() == [7, 7, 7, 3, 4, 5]


def test_a_plan_and_a_recording_update_too(dev):
    line, value, at = dev.tensor(counting()), dev.tensor(SEVEN), dev.tensor(TWO)
    plan = pickle.loads(pickle.dumps(specs.put.plan(line, value, at)))
    assert plan.outputs == ()
    assert plan.run(line[::-1], value, at) is None
    with dev.record() as step:
        specs.put(line, value, at)
    assert line.numpy().tolist() == [0, 1, 2, 7, 4, 5]
    step.run()
    assert line.numpy().tolist() == [0, 1, 7, 7, 4, 5]


def test_a_quantized_tensor_keeps_its_scale(dev):
    line = dev.tensor(np.zeros(3, np.uint8), scale=0.5, zero_point=10)
    specs.put(line, dev.tensor(np.array(6, np.uint8), scale=2.0), TWO)
    assert np.asarray(line.numpy()).tolist() == [0, 0, 34]


def test_an_input_that_overlaps_it_is_read_as_it_was(dev):
    ids = np.arange(3000, dtype=np.int32)[::-1]
    for y in (dev.tensor(counting(3000)), counting(3000)):
        on_device = dev.tensor(ids)
        specs.take(y, dev.tensor(counting(3000)), on_device)
        specs.take(y, y, on_device)
        assert_array_equal(np.asarray(y), counting(3000))


def test_a_position_out_of_range_leaves_the_tensor_fit_for_use(dev):
    line = dev.tensor(counting())
    specs.put(line, dev.tensor(SEVEN), dev.tensor(np.array(6, np.int32)))
    with pytest.raises(IndexError, match=r"line\[at\] is outside line"):
        line.numpy()
    assert_array_equal(line.numpy(), counting())


def test_a_failed_read_spoils_it(dev):
    y = dev.tensor(counting(1))
    specs.take(y, dev.tensor(counting()), dev.tensor(np.array([6], np.int32)))
    for _ in range(2):
        with pytest.raises(IndexError, match="is outside x"):
            y.numpy()


def read_only():
    array = counting()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ([1.0, 2.0, 3.0], {}, "line is updated in place, so it must be a tensor or an array"),
        (read_only(), {}, "line is read-only"),
        (np.lib.stride_tricks.as_strided(counting(), (6,), (0,)), {}, "line overlaps itself"),
        (counting(), {"window": slice(0, 2)}, "takes no window"),
        (counting(), {"out": counting()}, "takes no out"),
    ],
)
def test_what_cannot_be_updated_is_refused(line, options, message):
    for call in (specs.put, specs.put.reference):
        with pytest.raises(ArgumentError, match=message):
            call(line, SEVEN, TWO, **options)


def test_two_tensors_that_are_written_may_not_overlap(dev):
    a, b = dev.tensor(counting()), dev.tensor(counting() * 3)
    assert_array_equal(specs.exchange(a, b).numpy(), counting() * 2)
    with pytest.raises(ArgumentError, match="a and b are both written, and overlap"):
        specs.exchange(a, a)
    with pytest.raises(ArgumentError, match="b and out are both written, and overlap"):
        specs.exchange(a, b, out=b)
