import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opkiln import ArgumentError
from opkiln_runtime import dtypes


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("i8", "i8"), ("f16", "f16"), ("int8", "i8"), (np.float16, "f16"), (np.dtype(">u4"), "u32"), (bool, "bool")],
)
def test_types_go_by_our_names_or_numpys(spelling, name):
    assert dtypes.type_name(spelling) == name


@pytest.mark.parametrize("spelling", [np.complex64, "f128", np.dtype(object), np.floating, str, 3])
def test_other_types_are_refused(spelling):
    with pytest.raises(ArgumentError, match="unknown type"):
        dtypes.type_name(spelling)


@given(st.floats(width=32), st.floats(0.5, 1), st.sampled_from(["f16", "bf16", "f32", "f64"]))
def test_scalars_round_as_numpy_does(value, factor, name):
    # ml_dtypes rounds a double twice, so bf16 is compared on floats only.
    value *= 1 if name == "bf16" else factor
    with np.errstate(over="ignore"):
        expected = float(np.array(value).astype(ml_dtypes.bfloat16 if name == "bf16" else dtypes.numpy_dtype(name)))
    if math.isinf(expected) and math.isfinite(value):
        with pytest.raises(ArgumentError, match=f"must fit in {name}"):
            dtypes.fit(value, name)
    else:
        assert repr(dtypes.fit(value, name)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "name"),
    [(256, "u8"), (-1, "u64"), (2**63, "i64"), (1.0, "i32"), (True, "i32"), (True, "f32"), (2, "bool"), ("1", "f32")],
)
def test_scalars_that_a_type_cannot_hold_are_refused(value, name):
    with pytest.raises(ArgumentError, match="must"):
        dtypes.fit(value, name)


def test_the_edge_of_a_float_type():
    assert dtypes.fit(65519.9, "f16") == 65504
    for value, name in (65520, "f16"), (10**5000, "f64"):
        with pytest.raises(ArgumentError, match="must fit"):
            dtypes.fit(value, name)
