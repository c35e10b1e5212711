"""`calls` and `check(op, implementation=...)`, as a user's test suite has them."""

import textwrap

import numpy as np
import pytest
from hypothesis import find, given, settings

from opkiln import ops
from opkiln.testing import calls, check
from tests.testing.spoiled import SOFTMAX, compiled

softmax = compiled(SOFTMAX)


def numpy_softmax(x, axis):
    wide = x.astype(np.float64)
    powers = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


def test_a_right_implementation_passes_and_gets_numpy_arrays():
    seen = set()

    def recording(x, axis):
        seen.add((type(x), x.dtype.name))
        return numpy_softmax(x, axis)

    check(softmax, implementation=recording, examples=60)
    assert seen == {(np.ndarray, name) for name in ("float16", "float32", "float64")}


def test_a_softmax_that_overflows_fails_with_a_script():
    def naive(x, axis):
        powers = np.exp(x.astype(np.float64))
        return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)

    with pytest.raises(AssertionError, match=r"softmax: the implementation: y\[") as raised:
        check(softmax, implementation=naive, types=["f32"])
    script = textwrap.dedent(str(raised.value).partition("\n\n")[2])
    with pytest.raises(AssertionError), np.errstate(all="ignore"):
        exec(script, {"implementation": naive})
    exec(script, {"implementation": numpy_softmax})


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x, axis: numpy_softmax(x, axis) * np.float32(1.0001), "expected"),
        (lambda x, axis: numpy_softmax(x, axis).astype(np.float64), r"y is float64\[1\], not float32\[1\]"),
        (lambda x, axis: numpy_softmax(x, -1), "expected"),
        (lambda x, axis: 1 / 0, "a valid call raised ZeroDivisionError"),
    ],
)
def test_a_wrong_implementation_fails(wrong, message):
    with pytest.raises(AssertionError, match=message):
        check(softmax, implementation=wrong, types=[np.float32])


def test_arguments_go_by_name_or_by_position_and_the_rest_keep_their_defaults():
    check(softmax, implementation=lambda scores: numpy_softmax(scores, -1), examples=20)
    check(softmax, implementation=lambda scores, dim: numpy_softmax(scores, dim), examples=20)
    check(softmax, implementation=lambda **call: numpy_softmax(**call), examples=20)
    check(ops.tanh, implementation=np.tanh, types=["f64"], examples=20)
    with pytest.raises(TypeError, match="takes no x"):
        check(softmax, implementation=lambda *, axis: None)


def test_where_leaves_calls_out():
    def fussy(x, axis):
        assert x.size
        return numpy_softmax(x, axis)

    check(softmax, implementation=fussy, where=lambda call: call["x"].size > 0, examples=60)
    with pytest.raises(ValueError, match="left out every call"):
        check(softmax, implementation=fussy, where=lambda call: False, examples=5)


@pytest.mark.parametrize("name", ["max_pool2d", "reshape", "gather", "add", "fill"])
def test_every_drawn_call_is_valid(name):
    op = getattr(ops, name)

    @given(calls(op))
    @settings(max_examples=15)
    def valid(call):
        assert op.reference(**call).shape == op.plan(**call).outputs[0].shape

    valid()


def test_calls_shrink():
    call = find(calls(softmax, types=["f32"]), lambda call: call["x"].size > 2, settings=settings(max_examples=200))
    assert call["x"].dtype == np.float32
    assert call["x"].size <= 9
