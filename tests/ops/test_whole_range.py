"""Every operator against exact values, over the whole range of its types and at long lengths.

`opkiln check` cannot see what a spec's own rules get wrong, because its reference follows them.
"""

import numpy as np
import pytest

from opkiln import ops
from opkiln.frontend.semantics import check_file
from tests.ops.drawing import DTYPES, QUANTIZED, by_kernel, by_reference
from tests.ops.exact import EXACT, LONG
from tests.ops.expecting import quantization
from tests.ops.extremes import SCALES, WIDE, assert_right, exact, spanning
from tests.ops.test_library import SPECS

pytestmark = pytest.mark.skipif(np.finfo(WIDE).maxexp < 4096, reason="NumPy has no float here that is wider than f64")

SHORT = 37
# So many products of bytes pass 2^32, and a kernel splits such a row.
LENGTH = 70_001
TYPES = {
    op.name: [str(each) for each in op.type_variables[0].domain] if op.type_variables else [str(op.outputs[0].type)]
    for path in SPECS
    for op in check_file(path).ops
}
# A long row costs time, and the types that are left out add up as one of these does.
LONG_TYPES = ("f16", "f32", "f64", "i32", "u8", "u64", "qu8", "qi8", "qi16")

# The reference works in f64, so only a kernel shows an f32 leaving its range, or an accumulator wrapping.
ROW_WISE = (
    "reduce_sum reduce_mean global_avg_pool2d layer_norm layer_norm_stats group_norm rms_norm lp_norm log_softmax"
)
IN_F32 = f"""{ROW_WISE} softmax batch_norm lrn avg_pool1d avg_pool2d avg_pool3d l2_pool2d lp_pool2d resize mul nms lstm
    gelu silu sigmoid softplus elu hard_swish floor_div mod power"""
KERNELS = [
    *((name, "f32", SHORT) for name in IN_F32.split()),
    *((name, "f32", LENGTH) for name in ("reduce_mean", "layer_norm", "rms_norm")),
    *((name, "qu8", LENGTH) for name in ("reduce_mean", "matmul", "conv_transpose2d")),
    ("lp_norm", "f16", SHORT),
    ("layer_norm", "bf16", SHORT),
    ("layer_norm", "f64", SHORT),
    ("resize", "i64", SHORT),
    ("reduce_sum", "i32", LENGTH),
    ("qlstm", "qi8", LENGTH),
]


def test_no_operator_is_left_out():
    assert sorted(EXACT) == sorted(TYPES) == sorted(ops.__all__)


def type_of(array, given):
    """Codes are stored as integers are."""
    is_given = array.dtype == DTYPES[given]
    return given if is_given else next(name for name, dtype in DTYPES.items() if dtype == array.dtype)


def hold(run, name, type_, length):
    outputs = 0
    for scale in SCALES if type_ in QUANTIZED and name != "qlstm" else (1.0,):
        x = spanning(type_, length, scale, few=length > SHORT)
        with np.errstate(all="ignore"):
            for call in EXACT[name](name, type_, x, exact(x)):
                results = run(name, *call.arguments, **call.options)
                several = isinstance(call.expected, tuple)
                for actual, expected in (
                    zip(results, call.expected, strict=True) if several else [(results, call.expected)]
                ):
                    if expected is not None:
                        given = "qi16" if name == "qlstm" and actual.itemsize == 2 else call.options.get("dtype", type_)
                        assert_right(actual, expected, type_of(actual, given), call.codes or quantization(x), call.size)
                        outputs += 1
    assert outputs


@pytest.mark.parametrize("name", TYPES)
def test_the_spec_is_right_for_every_value(name):
    for type_ in TYPES[name]:
        try:
            hold(by_reference, name, type_, SHORT)
        except AssertionError as failure:
            raise AssertionError(f"for {type_}") from failure


@pytest.mark.parametrize(
    ("name", "type_"), [(name, type_) for name in sorted(LONG) for type_ in TYPES[name] if type_ in LONG_TYPES]
)
def test_the_spec_is_right_for_long_rows(name, type_):
    hold(by_reference, name, type_, LENGTH)


@pytest.mark.parametrize(("name", "type_", "length"), KERNELS)
def test_the_kernels_are_right(name, type_, length):
    hold(by_kernel, name, type_, length)
