"""The prelude's own functions, against f64 over a dense sweep of every binade and the special values."""

import math

import numpy as np
import pytest

import opkiln
from opkiln.ir.operations import ELEMENTWISE
from opkiln_runtime.steering import Steering, steer

EXACT = {"erf": np.vectorize(math.erf), "rsqrt": lambda x: 1 / np.sqrt(x)}
EDGES = [0.0, 1.0, 2.0, np.inf, np.nan, 1e-45, 2.0**-126, 3.4028235e38, 88.72283, 88.72284, 103.97, 128.0, 149.0, 176.0]
OWN_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sqrt", "rsqrt")
NAMES = (*OWN_FUNCTIONS, "floor", "ceil", "trunc", "round", "abs")


@pytest.fixture(scope="module")
def arguments():
    every_binade = np.arange(0, 1 << 32, 8191, dtype=np.int64).astype(np.uint32).view(np.float32)
    dense = [np.linspace(-reach, reach, 200_001) for reach in (1, 5, 180)]
    halves = np.arange(-8, 8, 0.5)
    return np.concatenate([every_binade, *dense, halves, EDGES, np.negative(EDGES)], dtype=np.float32)


@pytest.fixture(scope="module", params=["each_map", "each_general"])
def results(request, arguments):
    """One kernel computes every function, on vectors or on scalars."""
    outputs = ", ".join(f"y_{name}: f32[N]" for name in NAMES)
    stores = "\n".join(f"y_{name}[n] = {name}(x[n])" for name in NAMES)
    op = opkiln.compile(f"op each(x: f32[N]) -> ({outputs}) {{\nfor n in N {{\n{stores}\n}}\n}}\n").each
    kernel = request.param
    form = "_gpu" if opkiln.device().kind == "gpu" else "_cpu"
    steered = steer(op, Steering(kernels=frozenset({kernel + form})))
    assert [each.name.removesuffix(form) for each in steered.plan(arguments).kernels] == [kernel]
    return dict(zip(NAMES, steered(arguments), strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_stays_within_its_limit(name, arguments, results):
    operation, actual = ELEMENTWISE[name], results[name]
    with np.errstate(all="ignore"):
        exact = (EXACT.get(name) or getattr(np, operation.numpy))(arguments.astype(np.float64))
        rounded = exact.astype(np.float32)
    special = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(actual[special], rounded[special])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))

    unit = 2.0 ** np.maximum(np.frexp(exact[~special])[1] - 24, -149)
    errors = np.abs(actual[~special] - exact[~special]) / unit
    assert errors.max() <= operation.ulp, f"at {arguments[~special][errors.argmax()]!r}"


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_never_passes_one(name, results):
    assert np.nanmax(np.abs(results[name])) == 1


def test_an_exponential_does_not_depend_on_its_neighbours():
    ordinary = np.linspace(-87, 87, 100_000, dtype=np.float32)
    beside_huge = np.stack([ordinary, np.full_like(ordinary, -200)], axis=1).ravel()
    np.testing.assert_array_equal(opkiln.ops.exp(ordinary), opkiln.ops.exp(beside_huge)[::2])
