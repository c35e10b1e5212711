import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln_runtime import host
from opkiln_runtime.calls import running
from tests.runtime.specs import ramp


def views(block, skip):
    """Pairs of one shape: apart, the same, overlapping, reversed, strided and broadcast."""
    x = block[skip:]
    yield x[:8], x[200:208]
    yield x[200:208], x[:8]
    yield x[:8], x[:8]
    yield x[:8], x[3:11]
    yield x[3:11], x[:8]
    yield x[7::-1], x[100:108]
    yield x[:16:2], x[1:16:2]
    yield np.broadcast_to(x[5:6], (8,)), x[40:48]


def test_arrays_that_lie_as_in_an_earlier_call_go_the_short_way(ops, monkeypatch):
    first, second = host.empty("f32", (256,)), host.empty("f32", (256,))
    first[:], second[:] = ramp(256), 1000 - 3 * ramp(256)
    for block in first, second:
        for skip in 0, 1, 31:
            for a, b in views(block, skip):
                assert_array_equal(ops.add(a, b), a + b)
                assert_array_equal(ops.add(2, b), b + 2)
                assert_array_equal(ops.both(a[None], b=b[None]).difference, [a - b])
        monkeypatch.delattr(running, "run", raising=False)


def test_a_failed_read_raises_on_the_short_way(ops):
    table, ids = ramp(5), np.int32([1, 2])
    for _ in range(2):
        ids[1] = 2
        assert ops.look_up(table, ids).tolist() == [1, 2]
        ids[1] = 5
        with pytest.raises(IndexError, match="look_up"):
            ops.look_up(table, ids)


def test_an_update_in_place_goes_the_short_way_unless_its_input_overlaps_it(monkeypatch):
    gain = opkiln.compile(
        "op gain(inout x: f32[N], by: f32[N]) -> () { for n in N { x[n] = x[n] + by[N - 1 - n] } }"
    ).gain
    block, expected = host.empty("f32", (256,)), ramp(256)
    block[:] = expected

    def update(start, other):
        assert gain(block[start : start + 8], block[other : other + 8]) is None
        expected[start : start + 8] += expected[other : other + 8][::-1].copy()
        assert_array_equal(block, expected)

    for start, other in [(0, 3), (0, 8), (0, 100), (0, 0)] * 2:
        update(start, other)
    block.flags.writeable = False
    with pytest.raises(opkiln.ArgumentError, match="read-only"):
        update(0, 100)
    block.flags.writeable = True
    monkeypatch.delattr(running, "run")
    update(0, 8)
    update(0, 100)
