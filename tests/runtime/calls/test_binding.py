from types import SimpleNamespace

import numpy as np
import pytest

import opkiln
from opkiln import ArgumentError, ops
from opkiln_runtime.calls.binding import bind
from opkiln_runtime.host import HostTensor
from tests.runtime.specs import ramp

X = ramp(3)


def result_type(op, *args, **kwargs):
    return op.plan(*args, **kwargs).outputs[0].type


def test_settings_reach_the_planner_as_python_values(ops):
    bound = bind(ops.shift.definition, (X, None, np.float64(0.1), np.int8(2)), {"twice": np.True_, "window_": ()})
    settings = {name: value for name, value in bound.arguments.items() if name != "x"}
    assert repr(settings) == repr(
        {"bias": None, "lambda": float(np.float32(0.1)), "window": 2, "way": None, "twice": True}
    )
    assert bound.options == {"window": ()}


@pytest.mark.parametrize("spelling", ["lambda", "lambda_"])
def test_a_python_keyword_may_take_an_underscore(ops, spelling):
    assert bind(ops.shift.definition, (X,), {spelling: 2}).arguments["lambda"] == 2


@pytest.mark.parametrize("shape", [(2, 3), [2, np.int64(3)], np.array([2, 3], np.uint8), range(2, 4)])
def test_integer_vectors(ops, shape):
    assert ops.fill.plan(shape, 0).outputs[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.shift(), "shift: x is missing"),
        (lambda ops: ops.shift(X, wey="up"), "no parameter 'wey'; it takes x, bias"),
        (lambda ops: ops.shift(X, x=X), "x is given twice"),
        (lambda ops: ops.add(X, X, X), "at most 2 positional arguments"),
        (lambda ops: ops.shift(X, window=True), "window must be an integer .*, not True"),
        (lambda ops: ops.shift(X, window=1.0), "window must be an integer .*, not 1.0"),
        (lambda ops: ops.shift(X, window=2**63), "window must fit in i64"),
        (lambda ops: ops.shift(X, twice=1), "twice must be True or False, not 1"),
        (lambda ops: ops.shift(X, way="left"), "way must be one of 'up', 'down', not 'left'"),
        (lambda ops: ops.shift(X, lambda_=1e39), "lambda must fit in f32"),
        (lambda ops: ops.shift("text"), "x must be a tensor, an array or a number, not 'text'"),
        (lambda ops: ops.shift(X.astype(np.int32)), "x must have type f16, bf16, f32 or f64, not i32"),
        (lambda ops: ops.shift(X.astype(np.complex64)), "x has the unknown type complex64"),
        (lambda ops: ops.shift(np.ma.array(X)), "x is a masked array"),
        (lambda ops: ops.shift([[1.0], [1.0, 2.0]]), "rows differ in length"),
        (lambda ops: ops.shift(X, dtype="f16"), "dtype is f16, but the arguments make the result f32"),
        (lambda ops: ops.shift(X, out_scale=0.5), "out_scale is for quantized outputs"),
        (lambda ops: ops.shift(X, device=0), "device must be a device"),
        (lambda ops: ops.shift(X, workspace=X), "workspace must come from dev.workspace"),
        (lambda ops: ops.add(X, X.astype(np.float64)), "a has type f32 and b has type f64"),
        (lambda ops: ops.add(X.astype(np.uint8), 256), "b must fit in u8"),
        (lambda ops: ops.add(X.astype(np.uint8), [1, 2, -3]), "b must fit in u8"),
        (lambda ops: ops.add(X.astype(np.int32), 0.5), "b must be an integer"),
        (lambda ops: ops.add(np.zeros((1,) * 9, np.float32), X), "a has 9 axes, but the most is 8"),
        (lambda ops: ops.add(X, ramp(4)), "add: .*broadcast"),
        (lambda ops: ops.fill((2.0,), 0), "shape must be a sequence of 64-bit integers"),
        (lambda ops: ops.convert(X, dtype="i32"), "dtype must be f16, .*, not i32"),
        (lambda ops: ops.convert(X, dtype="qu8"), "needs out_scale="),
        (lambda ops: ops.convert(X, dtype="qu8", out_scale=1, out_zero_point=256), "out_zero_point must fit in u8"),
        (lambda ops: ops.both(ramp(1, 1), ramp(1, 1), out=X), r"each output \(total, difference\)"),
    ],
)
def test_a_wrong_call_is_refused_by_name_before_any_device_work(ops, backend_calls, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(ops)
    assert backend_calls == []


def test_where_types_come_from(ops):
    assert [result_type(ops.fill, (2,), value) for value in (1.5, 1, 2**40, True, np.float16(1))] == [
        *("f32", "i32", "i64", "bool", "f16")
    ]
    assert result_type(ops.fill, (2,), 1, dtype=np.uint8) == "u8"
    assert result_type(ops.fill, (2,), 1, dtype=np.uint8, out_scale=0.5) == "qu8"
    assert result_type(ops.fill, (2,), 1, out=np.zeros(2, np.float16)) == "f16"
    assert result_type(ops.convert, X.astype(np.float16)) == "f16"
    assert result_type(ops.convert, X, dtype="bf16") == "bf16"
    assert result_type(ops.convert, 1) == "f32"
    assert result_type(ops.add, 1, 2.5) == "f32"
    assert result_type(ops.add, np.float64(2), X.astype(np.float16)) == "f16"


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([16777217.0, 0.1, 1e300], "f64"),
        (16777217.0, "f64"),
        ([2**53 - 1], "f64"),
        ([2.0**40 + 1], "i64"),
        ([16777217.0], "i32"),
        ([2**64 - 1, 1], "u64"),
    ],
)
def test_numbers_reach_a_wide_result_whole(numbers, dtype):
    assert ops.cast(numbers, dtype=dtype).tolist() == numbers


def test_numbers_are_as_wide_as_a_result_that_the_spec_fixes():
    wide = opkiln.compile(
        "op third<T: float>(x: T[N]) -> (y: f64[N]) { y = x / 3 }\n"
        "op square<T: integer>(x: T[N]) -> (y: i64[N]) { y = x * x }\n"
        "op same<T: float = f32>(x: T[N]) -> (y: T[N]) { y = x }"
    )
    assert wide.third.reference([1]).tolist() == [1 / 3]
    assert wide.square.reference([2**20]).tolist() == [2**40]
    assert wide.same.reference([np.float64(0.1)]).tolist() == [0.1]


def test_numbers_need_no_f64_for_narrow_results_and_positions():
    assert bind(ops.cast.definition, ([0.1],), {"dtype": "i32"}).types["T"] == "f32"
    assert bind(ops.argmax.definition, ([0.1],), {}).types["T"] == "f32"
    assert bind(ops.top_k.definition, ([1], 1), {}).types["T"] == "i32"


def test_arrays_and_numpy_scalars_in_a_list_keep_their_type(dev):
    assert ops.reduce_sum([np.array([2**30, 2**30])]).tolist() == [2**31]
    for dtype in np.float64, np.float16, np.uint8, np.int64:
        for numbers in [np.ones(2, dtype)] * 2, [(dtype(1), dtype(2))]:
            assert dev.tensor(numbers).dtype == ops.add.plan(numbers, numbers).outputs[0].dtype == dtype
    assert result_type(ops.add, [np.float16(1), np.float32(1)], 1.0) == "f32"
    assert result_type(ops.add, np.float64(16777217), 1) == result_type(ops.add, [np.int64(1)], 0.5) == "f64"
    assert result_type(ops.add, [np.int8(1)], 300) == "i32"
    assert result_type(ops.add, [np.float16(1)], 1e6) == "f32"
    with pytest.raises(ArgumentError, match="masked"):
        ops.add([np.ma.array(X)], 1)


def test_a_number_beside_a_quantized_tensor_is_exact_and_leaves_the_output_its_scale(ops):
    codes = HostTensor(np.array([4], np.uint8), "qu8", 0.5, 2)
    for number in 1.0, -100.25, 0:
        literal = bind(ops.add.definition, (number, codes), {}).tensors["a"]
        assert (int(literal.array) - literal.zero_point) * literal.scale == number
        (output,) = ops.add.plan(number, codes).outputs
        assert (output.scale, output.zero_point) == (0.5, 2)


def test_a_plan_needs_only_shapes_and_types(ops, monkeypatch):
    monkeypatch.setenv("OPKILN_DEVICE", "one that does not exist")
    huge = SimpleNamespace(shape=(2**30, 1), dtype=np.dtype(np.int16))
    (output,) = ops.add.plan(huge, SimpleNamespace(shape=[5], dtype="i16")).outputs
    assert (output.shape, output.dtype, output.nbytes) == ((2**30, 5), np.int16, 10 * 2**30)


def test_dtype_is_not_spent_on_an_absent_tensors_type():
    x = np.ones((2, 2), np.float16)
    with pytest.raises(ArgumentError, match="dtype is f32, but the arguments make the result f16"):
        ops.dense.plan(x, x, dtype="f32")


def test_a_lone_integer_stands_for_every_element_of_a_vector_of_fixed_length():
    x = ramp(1, 6, 8)
    assert ops.max_pool2d.plan(x, 3, stride=np.int64(2), pad=1).outputs[0].shape == (1, 3, 4)
    assert ops.max_pool2d.reference(x, 2).tolist() == x[:, 1::2, 1::2].tolist()
    with pytest.raises(ArgumentError, match=r"kernel is \(2,\), but must have length 2"):
        ops.max_pool2d.plan(x, (2,))


def test_a_zero_point_that_the_output_cannot_inherit_is_named_as_such():
    codes = HostTensor(np.array([4], np.uint8), "qu8", 0.5, 200)
    with pytest.raises(
        ArgumentError, match="y would inherit the zero point 200, which qi8 cannot hold.*out_zero_point="
    ):
        ops.cast.plan(codes, dtype="qi8")
    assert ops.cast.plan(codes, dtype="qi8", out_zero_point=72).outputs[0].zero_point == 72
