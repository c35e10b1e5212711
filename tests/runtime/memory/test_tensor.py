import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ArgumentError, DeviceError
from opkiln_runtime import layouts
from opkiln_runtime.abi import Layout
from tests.runtime.specs import ramp


@given(st.data())
def test_views_are_numpys(data):
    array = ramp(*data.draw(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)))
    tensor = opkiln.device().tensor(array)
    for _ in range(2):
        key = data.draw(basic_indices(array.shape, allow_newaxis=True))
        array, tensor = np.asarray(array[key]).T, tensor[key].T
    assert_array_equal(tensor.numpy(), array, strict=True)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-6, 6)), max_size=3))
def test_self_overlap_is_decided_exactly(axes):
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    addresses = [np.dot(index, strides) for index in np.ndindex(shape)]
    assert layouts.overlaps_itself(Layout("u8", shape, strides)) == (len(set(addresses)) < len(addresses))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16, np.float64])
def test_a_tensor_is_a_copy_of_its_array(dev, dtype):
    array = ramp(2, 3, dtype=dtype)
    tensor = dev.tensor(array[:, ::-1])
    expected, array[...] = array[:, ::-1].copy(), 0
    assert (tensor.shape, tensor.dtype, tensor.scale) == ((2, 3), dtype, None)
    assert tensor.numpy().tobytes() == expected.tobytes()


def test_other_views(dev):
    array = ramp(2, 3, 4)
    tensor = dev.tensor(array)
    assert_array_equal(tensor.transpose(1, -1, 0), array.transpose(1, 2, 0))
    assert_array_equal(tensor[1].reshape(-1, 2), array[1].reshape(-1, 2))
    assert_array_equal(tensor[1].strided((2, 2), (-1, 0), offset=1), [[13, 13], [12, 12]])
    assert [row.shape for row in tensor] == [(3, 4)] * 2


@pytest.mark.parametrize(
    ("view", "error"),
    [
        (lambda t: t[2], IndexError),
        (lambda t: t[0, 0, 0], IndexError),
        (lambda t: t[[0, 1]], ArgumentError),
        (lambda t: t.transpose(0, 0), ArgumentError),
        (lambda t: t.reshape(4, -1), ArgumentError),
        (lambda t: t.T.reshape(6), ArgumentError),
        (lambda t: t.strided((7,), (1,)), ArgumentError),
        (lambda t: t.strided((2,), (-1,)), ArgumentError),
    ],
)
def test_impossible_views_are_refused(dev, view, error):
    with pytest.raises(error):
        view(dev.tensor(ramp(2, 3)))


def test_a_quantized_tensor_keeps_its_scale_through_views_and_pickles(dev):
    tensor = pickle.loads(pickle.dumps(dev.tensor(ramp(2, 3, dtype=np.int8), scale=0.1, zero_point=-3).T))
    assert (tensor.type, tensor.scale, tensor.zero_point) == ("qi8", float(np.float32(0.1)), -3)
    assert_array_equal(tensor.numpy(), ramp(2, 3, dtype=np.int8).T, strict=True)
    assert repr(tensor) == f"<Tensor qi8[3, 2] (scale 0.1, zero point -3) on {dev.name}>"


@pytest.mark.parametrize(
    ("dtype", "settings", "message"),
    [
        (np.uint8, {"scale": 0}, "scale must be a positive"),
        (np.uint8, {"scale": np.nan}, "scale must be a positive"),
        (np.uint8, {"scale": 1e-42}, "scale must be a positive"),
        (np.uint8, {"scale": 1, "zero_point": -1}, "zero_point must fit in u8"),
        (np.uint8, {"scale": 1, "zero_point": 1.5}, "zero_point must be an integer"),
        (np.uint8, {"zero_point": 1}, "needs scale="),
        (np.float32, {"scale": 1}, "not f32"),
    ],
)
def test_bad_quantization_is_refused(dev, dtype, settings, message):
    with pytest.raises(ArgumentError, match=message):
        dev.tensor(np.zeros(2, dtype), **settings)


def test_a_tensor_past_the_allocation_limit_is_refused_with_both_sizes(dev):
    limit = dev._traits.largest_allocation
    for make in dev.empty, lambda shape, _: dev.tensor(np.broadcast_to(np.uint8(0), shape)):
        with pytest.raises(DeviceError, match=f"{limit + 1:,} bytes.* {limit:,} bytes"):
            make((limit + 1,), "u8")
