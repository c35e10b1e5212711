import numpy as np
import pytest

from opkiln.ir.expressions import Reduce
from opkiln.ir.types import I32
from opkiln.reference import Operand
from tests.passes.specs import Optimized

CODES = Operand(np.array([-128, 5, 127, -7, 0], np.int8), 0.3, 9)


def windows(term, kind="max", condition=""):
    reduction = f"{kind}({term} for k in 3{condition})"
    return Optimized(
        f"op f<T: float | quantized>(x: T[N]) -> (y: f32[8]) {{ for n in 8 {{ y[n] = f32({reduction}) }} }}"
    )


def compares_codes(spec):
    return any(node.type == I32 for node in spec.nodes(Reduce))


@pytest.mark.parametrize(("kind", "outside"), [("max", "-inf"), ("min", "inf")])
def test_an_extreme_is_taken_on_codes(kind, outside):
    spec = windows(f"x[n + k - 1] ?? {outside}", kind)
    assert compares_codes(spec)
    (y,) = spec.agrees({"T": "qi8"}, x=CODES)
    assert y[-1] == float(outside)
    spec.agrees({"T": "f16"}, x=np.float16([1, np.nan, 3, -4, 5]))


def test_a_filter_may_leave_no_code():
    spec = windows("x[n + k]", condition=" if n + k < N")
    assert compares_codes(spec)
    assert spec.agrees({"T": "qi8"}, x=CODES)[0][-1] == -np.inf


@pytest.mark.parametrize("term", ["x[n + k] ?? 0", "x[n + k] ?? inf", "-(x[n + k] ?? -inf)"])
def test_other_terms_are_left_alone(term):
    spec = windows(term)
    assert not compares_codes(spec)
    spec.agrees({"T": "qi8"}, x=CODES)
