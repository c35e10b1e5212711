import copy
import pickle

import numpy as np
import pytest

from opkiln import ArgumentError

REAL = np.float32([[0, 50, 100]])


@pytest.fixture
def q(ops):
    return ops.convert(REAL, dtype="qu8", out_scale=0.5, out_zero_point=10)


def parts(array):
    assert isinstance(array, np.ndarray)
    return array.dtype, array.ravel().tolist(), array.scale, array.zero_point


def test_a_result_is_an_array_of_codes_that_the_next_op_takes_as_quantized(ops, dev, q):
    total = (np.uint8, [10, 210, 255], 0.5, 10)
    for _ in range(2):
        assert parts(ops.convert(REAL, dtype="qu8", out_scale=0.5, out_zero_point=10)) == parts(q)
        assert parts(ops.add(q, q)) == total
    assert parts(ops.add.reference(q, q)) == parts(ops.add.plan(q, q).run(q, q)) == total
    assert parts(ops.add(dev.tensor(q), q).numpy()) == total
    assert ops.add(np.asarray(q), np.asarray(q)).tolist() == [[20, 220, 164]]


@pytest.mark.parametrize(
    "move",
    [
        lambda q: q[0, ::1],
        lambda q: q[:, [0, 1, 2]].T,
        lambda q: q.reshape(3, 1).squeeze(),
        lambda q: q.copy().flatten(),
        lambda q: np.concatenate([q[:, :1], q[:, 1:]], axis=1),
        lambda q: np.stack([q]),
        lambda q: np.broadcast_to(q, (1, 1, 3)),
        lambda q: np.moveaxis(q, 0, 1),
        lambda q: pickle.loads(pickle.dumps(q, 5)),
        np.copy,
        copy.deepcopy,
    ],
)
def test_moving_the_codes_keeps_the_scale(q, move):
    assert parts(move(q)) == (np.uint8, [10, 110, 210], 0.5, 10)


def test_what_numpy_computes_from_the_codes_has_no_scale(ops, q):
    other = ops.add(q, q, out_scale=1)
    for plain in q + 1, q > 1, q.sum(0), q.astype(np.uint8), np.concatenate([q, other]), (q - 10.0) * q.scale:
        assert type(plain) is np.ndarray
    assert type(q.max()) is np.uint8
    for retyped in q.view(np.int8), q.argsort():
        assert retyped.scale is None
        assert ops.add.plan(retyped, 1).outputs[0].scale is None


def test_out_has_a_scale_of_its_own_or_gets_one_in_the_result(ops, q):
    plain = np.zeros((1, 3), np.uint8)
    coarse = ops.add(q, q, out=plain, out_scale=2, out_zero_point=0)
    assert parts(coarse) == (np.uint8, [0, 50, 100], 2, 0)
    assert ops.add(q, 0, out=coarse) is coarse
    assert plain.tolist() == [[0, 25, 50]]
    with pytest.raises(ArgumentError, match="but the call asks for 1"):
        ops.add(q, q, out=coarse, out_scale=1)


def test_codes_that_have_lost_their_scale_are_not_taken_for_real_values(ops, q):
    assert parts(ops.add(q, q[0, 1, ...]))[1] == [110, 210, 255]
    with pytest.raises(ArgumentError, match="may be a code or a real value"):
        ops.add(q, q[0, 1])
    with pytest.raises(ArgumentError, match="np.stack"):
        ops.add([q, q], 1)
    with pytest.raises(ArgumentError, match="value must"):
        ops.fill((1,), q[0, 1, ...], dtype="f32")
