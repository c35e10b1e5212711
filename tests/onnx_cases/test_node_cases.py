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
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), case.rtol, case.atol, err_msg=case.name
        )


@pytest.mark.parametrize("op_type", mappings())
@pytest.mark.parametrize("library", [References(), ops], ids=["reference", "kernel"])
def test_every_case_that_maps_passes(library, op_type):
    passed = 0
    for case in cases(op_type):
        try:
            pairs = run(case, library)
        except Unmapped:
            continue
        for actual, expected in pairs:
            assert_agrees(actual, expected, case)
        passed += 1
    assert passed > 0


@pytest.mark.parametrize(
    "family", [("Softmax",), ("Pool", "Unpool"), ("Transpose",), ("Pad",), ("Normalization", "LRN")], ids=str
)
def test_most_cases_map(family):
    mapped, total = report.mapped(op_type for op_type in mappings() if op_type.endswith(family))
    assert mapped >= 0.85 * total > 0


def test_the_page_is_current():
    assert report.PAGE.read_text() == report.page(), "run: python -m tests.onnx_cases.report"
