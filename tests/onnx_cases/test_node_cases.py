import re

import numpy as np
import pytest

from opkiln import ops
from tests.onnx_cases import report
from tests.onnx_cases.adapter import References, Unmapped, cases, mappings, run


def assert_agrees(actual, expected, case):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected, case.name)
    else:
        # ONNX's own runner allows two units in the last place of a bf16, since its reference rounds every step to that.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, case.atol, err_msg=case.name)


def passing(chosen, library):
    """Checks those of some cases that map, and counts them."""
    passed = 0
    for case in chosen:
        try:
            pairs = run(case, library)
        except Unmapped:
            continue
        for actual, expected in pairs:
            assert_agrees(actual, expected, case)
        passed += 1
    return passed


def is_integer_variant(case):
    """ONNX repeats many a case for each integer type, and each of those costs a driver build."""
    return re.fullmatch(r"test_[a-z_]+_u?int\d+", case.name) is not None


@pytest.mark.parametrize("op_type", mappings())
def test_on_the_reference(op_type):
    assert passing(cases(op_type), References()) > 0


@pytest.mark.parametrize("op_type", mappings())
def test_on_kernels(op_type):
    assert passing([case for case in cases(op_type) if not is_integer_variant(case)], ops) > 0


@pytest.mark.slow
def test_integer_variants_on_kernels():
    assert passing([case for op_type in mappings() for case in cases(op_type) if is_integer_variant(case)], ops) > 0


@pytest.mark.parametrize("family", [".*Softmax", ".*[Pp]ool", "Transpose", "Pad", ".*Normalization|LRN"])
def test_most_cases_map(family):
    mapped, total = report.mapped(op_type for op_type in mappings() if re.fullmatch(family, op_type))
    assert mapped >= 0.85 * total > 0


def test_the_page_is_current():
    assert report.PAGE.read_text() == report.page(), "run: python -m tests.onnx_cases.report"
