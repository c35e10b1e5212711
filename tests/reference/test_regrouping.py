"""The bounds for another's kernel hold the usual ways to regroup a spec, and those for ours do not."""

import numpy as np
import pytest

import opkiln
from opkiln import reference
from opkiln.reference.precision import FOREIGN, declared
from opkiln.testing.drawing.subject import subject_of

F = np.float32


def outside(body, kernel, x, precision):
    """How many results of a kernel on the rows of x leave the bounds."""
    op = opkiln.compile(f"op f(x: f32[M, N]) -> (y: f32[M]) {{ for i in M {{ y[i] = {body} }} }}").f
    with np.errstate(all="ignore"):
        mismatch = (
            reference.evaluate(subject_of(op).checked, {}, {"x": x}, precision=precision)
            .outputs["y"]
            .compare(kernel(*x.T))
        )
    return mismatch.count if mismatch else 0


def one_pass(*columns):
    top, total = columns[0], columns[3]
    for score, value in zip(columns[1:3], columns[4:], strict=True):
        higher = np.maximum(top, score)
        top, total = higher, total * np.exp(top - higher) + np.exp(score - higher) * value
    return total


rng = np.random.default_rng(0)
WIDE = (rng.standard_normal((4000, 6)) * np.exp2(rng.integers(-6, 6, (4000, 6)))).astype(F)
ATTENTION = "sum(exp(x[i, k] - max(x[i, j] for j in 3)) * x[i, 3 + k] for k in 3)"
WAYS = {
    "terms": ("x[i, 0] + x[i, 1] - x[i, 2]", lambda a, b, c, *_: a + (b - c), WIDE),
    "factors": ("x[i, 0] * x[i, 1] * x[i, 2]", lambda a, b, c, *_: a * (b * c), WIDE),
    "bias first": ("sum(x[i, k] for k in 5) + x[i, 5]", lambda a, b, c, d, e, f: f + a + b + c + d + e, WIDE),
    "softplus": ("max(x[i, 0], 0) + log1p(exp(-abs(x[i, 0])))", lambda a, *_: np.log1p(np.exp(a)), WIDE.clip(-80, 80)),
    "one pass overflows": (ATTENTION, one_pass, np.array([[0, 0, 40, 3e38, 3e38, 1]], F)),
    "one pass rounds": (
        ATTENTION,
        one_pass,
        np.hstack([rng.uniform(-40, 40, (4000, 3)), [[1, 0, 0]] * 4000]).astype(F),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_regrouping_is_allowed_only_to_others(way):
    assert outside(*WAYS[way], FOREIGN) == 0
    assert outside(*WAYS[way], reference.OPENCL) > 0


@pytest.mark.parametrize("way", [way for way in WAYS if "overflows" not in way])
def test_an_error_of_one_in_ten_thousand_still_shows(way):
    body, kernel, x = WAYS[way]
    assert outside(body, lambda *columns: kernel(*columns) * F(1.0001), x, FOREIGN) > 0.9 * len(x)


def test_one_operation_stays_exact():
    assert outside("x[i, 0] + x[i, 1]", lambda a, b, *_: np.nextafter(a + b, F(np.inf)), WIDE, FOREIGN) == len(WIDE)


def test_a_fast_exponential_must_be_declared():
    way = "exp(x[i, 0])", lambda a, *_: np.exp2(a * F(np.log2(np.e))), WIDE.clip(-80, 80)
    assert outside(*way, FOREIGN) > 0
    assert outside(*way, declared(["fast_exp"])) == 0
