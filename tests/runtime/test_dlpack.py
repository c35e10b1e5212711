import gc

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.runtime.specs import ramp


def test_a_cpu_devices_tensor_shares_its_memory_both_ways(ops, dev):
    t = ops.add(dev.tensor(ramp(3, 4)), 1)
    shared = torch.from_dlpack(t[1:, ::2].T)
    assert_array_equal(shared, (ramp(3, 4) + 1)[1:, ::2].T)
    shared[0, 0] = -5
    ops.add(t, 100, out=t)
    dev.wait()
    assert shared.tolist() == [[95, 109], [107, 111]]


def test_the_consumer_keeps_the_memory_from_the_pool(ops, dev):
    x = dev.tensor(ramp(64))
    shared = np.from_dlpack(ops.add(x, 1))
    gc.collect()
    others = [ops.add(x, 100) for _ in range(20)]
    assert_array_equal(others[-1].numpy(), ramp(64) + 100)
    assert_array_equal(shared, ramp(64) + 1)


@pytest.mark.parametrize("shape", [(), (0, 2), (5,)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "float64"])
def test_types_and_shapes(dev, dtype, shape):
    values = ramp(*shape, dtype=getattr(ml_dtypes, dtype, dtype))
    t = dev.tensor(np.asarray(values))
    for shared in torch.from_dlpack(t), torch.from_dlpack(t.__dlpack__()):
        assert (shared.dtype, shared.shape) == (getattr(torch, dtype), shape)
        assert_array_equal(shared.double(), values.astype(float))


def test_what_cannot_be_shared_is_refused_but_can_be_copied(ops, dev, gles):
    for t, why in (dev.tensor(ramp(4)[::-1])[::-1], "negative stride"), (gles.tensor(ramp(4)), "cannot share"):
        with pytest.raises(BufferError, match=why):
            t.__dlpack__()
        assert_array_equal(torch.from_dlpack(t.__dlpack__(copy=True)), ramp(4))
        assert_array_equal(ops.add([t, t], 0), [ramp(4)] * 2)


def test_a_spoiled_tensor_is_not_shared(ops, dev):
    y = ops.look_up(dev.tensor(ramp(4)), dev.tensor(np.int32([9])))
    for _ in range(2):
        with pytest.raises(IndexError):
            np.from_dlpack(y)
