"""Each float operation's bounds hold what a kernel may compute, and little else."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.reference import OPENCL, Precision, floats
from opkiln.reference.precision import Rules
from opkiln.reference.values import Floats

RULES = Rules(OPENCL)
OPERATIONS = [name for name, each in ELEMENTWISE.items() if each.accepts in ("number", "float", "any")]
OPERATIONS.remove("close")
DTYPES = {Scalar.F32: np.float32, Scalar.F64: np.float64}
WITHOUT_NUMPY = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "sinpi": np.vectorize(lambda x: float(mpmath.sinpi(x)) if math.isfinite(x) else math.nan),
    "cospi": np.vectorize(lambda x: float(mpmath.cospi(x)) if math.isfinite(x) else math.nan),
}


@pytest.fixture(autouse=True, scope="module")
def _quiet():
    with np.errstate(all="ignore"):
        yield


def samples(rng, dtype, count):
    info = np.finfo(dtype)
    edges = [0, 0.5, 1, 2, 3, 1 + info.eps, 88.7, 709.7, info.max, info.tiny, info.smallest_subnormal, np.inf]
    any_size = np.exp2(rng.uniform(info.minexp - 20, info.maxexp, count))
    sizes = np.choose(rng.integers(3, size=count), [rng.choice(edges, count), rng.uniform(0, 5, count), any_size])
    return (sizes * rng.choice([-1, 1], count)).astype(dtype)


def operand(rng, scalar, count):
    """An operand with points and intervals in it, and a value from each that a kernel may hold."""
    dtype = DTYPES[scalar]
    held = samples(rng, dtype, count)
    held[rng.random(count) < 0.03] = np.nan
    moved = floats.given(held.astype(np.float64), scalar, RULES)
    exact = rng.random(count) < 0.5
    others = [np.where(rng.random(count) < 0.5, samples(rng, dtype, count), held * dtype(1.001)) for _ in range(2)]
    low = np.where(exact, moved.low, np.fmin(moved.low, np.fmin(*others)))
    high = np.where(exact, moved.high, np.fmax(moved.high, np.fmax(*others)))
    return Floats(moved.nominal, low, high, moved.nan, exact), held


def flush(array):
    return np.where(np.abs(array) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), array), array)


def outside(bounds, actual):
    inside = (bounds.low <= actual) & (actual <= bounds.high)
    return ~(inside | (bounds.nan & np.isnan(actual)) if isinstance(bounds, Floats) else inside)


@pytest.mark.parametrize("scalar", DTYPES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_bounds_hold_what_numpy_computes(operation, scalar):
    rng, count = np.random.default_rng(1), 2000 if operation in WITHOUT_NUMPY else 40000
    values, held = zip(*(operand(rng, scalar, count) for _ in range(ELEMENTWISE[operation].arity)), strict=True)
    bounds = floats.apply(operation, scalar, RULES, *values)
    function = WITHOUT_NUMPY.get(operation) or getattr(np, ELEMENTWISE[operation].numpy)

    def kernel(*arrays):
        return function(*arrays).astype(bool if ELEMENTWISE[operation].gives_truth else DTYPES[scalar])

    results = [kernel(*held)]
    if scalar is Scalar.F32:
        results += [kernel(*map(flush, held))] + ([] if results[0].dtype == bool else [flush(results[0])])
    for actual in results:
        for at in np.flatnonzero(outside(bounds, actual))[:1]:
            spans = [(value.low[at], value.high[at]) for value in values]
            pytest.fail(f"{[x[at] for x in held]} in {spans} gives {actual[at]}, not {bounds.low[at], bounds.high[at]}")


def exactly(value, scalar=Scalar.F64):
    return floats.given(np.float64(value), scalar, RULES)


@settings(max_examples=300)
@given(st.sampled_from(["add", "sub", "mul", "div"]), *[st.floats(allow_nan=False, allow_infinity=False)] * 2)
def test_f64_arithmetic_bounds_hold_the_exact_result(operation, a, b):
    b = b or 1.0
    bounds = floats.apply(operation, Scalar.F64, RULES, exactly(a), exactly(b))
    a, b = Fraction(a), Fraction(b)
    assert (
        float(bounds.low) <= {"add": a + b, "sub": a - b, "mul": a * b, "div": a / b}[operation] <= float(bounds.high)
    )


TRUE_FUNCTIONS = {
    name: getattr(mpmath, name)
    for name in ["exp", "expm1", "tanh", "erf", "erfc", "sin", "cos", "sinpi", "cospi", "atan"]
}
TRUE_FUNCTIONS |= {name: getattr(mpmath, name) for name in ("sqrt", "log", "log1p")}
TRUE_FUNCTIONS |= {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2), "rsqrt": lambda x: x**-0.5}


@pytest.mark.parametrize("operation", TRUE_FUNCTIONS)
@settings(max_examples=40)
@given(x=st.floats(-25, 25).filter(lambda x: abs(x) > 1e-300))
def test_f64_function_bounds_hold_the_true_result_with_its_whole_allowance(operation, x):
    x = abs(x) if operation in ("sqrt", "rsqrt", "log", "log2", "log1p") else x
    bounds = floats.apply(operation, Scalar.F64, RULES, exactly(x))
    with mpmath.workprec(200):
        true = TRUE_FUNCTIONS[operation](mpmath.mpf(x))
        allowed = ELEMENTWISE[operation].ulp * math.ulp(float(true)) if true else 0
        assert float(bounds.low) <= true - allowed
        assert true + allowed <= float(bounds.high)
        assert bounds.high - bounds.low <= 64 * 2**-52 * abs(true) + 1e-320


@pytest.mark.parametrize(
    ("operation", "operands", "result"),
    [
        ("add", (1.5, 2.25), 3.75),
        ("mul", (3.0, 0.5), 1.5),
        ("sub", (np.inf, np.inf), np.nan),
        ("mul", (0.0, np.inf), np.nan),
        ("div", (0.0, 0.0), np.nan),
        ("div", (1.0, -0.0), -np.inf),
        ("div", (1.0, np.inf), 0.0),
        ("exp", (-np.inf,), 0.0),
        ("log", (0.0,), -np.inf),
        ("sqrt", (-1.0,), np.nan),
        ("pow", (-2.0, 0.5), np.nan),
        ("floordiv", (-7.0, 2.0), -4.0),
        ("mod", (-7.0, 2.0), 1.0),
        ("max", (np.nan, 1.0), np.nan),
    ],
)
@pytest.mark.parametrize("scalar", DTYPES)
def test_results_that_are_certain(operation, operands, result, scalar):
    bounds = floats.apply(operation, scalar, RULES, *(exactly(x, scalar) for x in operands))
    np.testing.assert_array_equal([bounds.nominal, bounds.low, bounds.high], result)
    assert bounds.nan == np.isnan(result)


def test_a_fused_multiply_add_that_breaks_a_tie_passes():
    a, b, c = (exactly(x, Scalar.F32) for x in (4097.0, 4097.0, 1e-30))
    bounds = floats.apply("add", Scalar.F32, RULES, floats.apply("mul", Scalar.F32, RULES, a, b), c)
    assert (bounds.low, bounds.high) == (4097**2 - 1, 4097**2 + 1)


def test_another_target_brings_its_own_limits():
    loose = Precision({**OPENCL.ulp, "exp": lambda x: 3 + 2 * np.abs(x)})
    exp = floats.apply("exp", Scalar.F32, Rules(loose), exactly(10.0))
    assert exp.high / exp.nominal - 1 == pytest.approx(23 * 2**-23, rel=0.05)
