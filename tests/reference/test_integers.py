"""Integer operations and conversions against Python's own integers."""

import itertools
import operator

import numpy as np
import pytest

from opkiln.ir.types import CLASSES, Scalar
from opkiln.reference import OPENCL, conversions, integers
from opkiln.reference.formats import dtype_of
from opkiln.reference.precision import Rules
from opkiln.reference.values import Integers, known, point

WIDE = [Scalar.I32, Scalar.U32, Scalar.I64, Scalar.U64]
RULES = Rules(OPENCL)
PYTHON = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "add_sat": operator.add,
    "sub_sat": operator.sub,
    "mul_sat": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "pow": lambda a, b: pow(a, b, 1 << 64) if b >= 0 else a ** (b % 2) * (abs(a) == 1),
    "min": min,
    "max": max,
    "bit_and": operator.and_,
    "bit_xor": operator.xor,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "lt": operator.lt,
    "eq": operator.eq,
    "ne": operator.ne,
    "neg": operator.neg,
    "abs": abs,
    "bit_not": operator.invert,
}
UNARY = ("neg", "abs", "bit_not")


@pytest.fixture(autouse=True, scope="module")
def _quiet():
    with np.errstate(all="ignore"):
        yield


def edges(scalar):
    least, most = scalar.limits
    values = (least, least + 1, -129, -7, -2, -1, 0, 1, 2, 3, 31, 32, 63, 64, 256, 70000, most - 1, most)
    return sorted({value for value in values if least <= value <= most})


def narrowed(value, scalar, saturate):
    least, most = scalar.limits
    return min(max(value, least), most) if saturate else (value - least) % (most - least + 1) + least


@pytest.mark.parametrize("scalar", WIDE)
@pytest.mark.parametrize("operation", PYTHON)
def test_operations_are_exact_on_arrays_and_scalars(operation, scalar):
    rows = list(itertools.product(edges(scalar), repeat=1 if operation in UNARY else 2))
    expected = [narrowed(PYTHON[operation](*row), scalar, operation.endswith("_sat")) for row in rows]
    columns = np.array(rows, dtype_of(scalar)).T
    result = integers.apply(operation, *map(known, columns)).nominal
    assert result.tolist() == expected
    assert result.dtype in (dtype_of(scalar), bool)
    assert [integers.apply(operation, *map(known, row)).nominal.item() for row in columns.T] == expected


def uncertain(rng, scalar):
    choices = np.array(edges(scalar), dtype_of(scalar))
    places = rng.integers(len(choices), size=3000) + rng.integers(-2, 3, size=(3, 3000))
    low, held, high = np.sort(choices[places.clip(0, len(choices) - 1)], axis=0)
    return Integers(low, low, high), known(held)


@pytest.mark.parametrize("scalar", WIDE)
@pytest.mark.parametrize("operation", PYTHON)
def test_bounds_hold_every_value_of_uncertain_operands(operation, scalar):
    rng = np.random.default_rng(2)
    ranges, held = zip(*(uncertain(rng, scalar) for _ in range(1 if operation in UNARY else 2)), strict=True)
    bounds, actual = integers.apply(operation, *ranges), integers.apply(operation, *held).nominal
    assert ((bounds.low <= actual) & (actual <= bounds.high)).all()


def test_a_little_doubt_stays_little():
    doubtful = Integers(np.int32(6), np.int32(6), np.int32(7))
    results = [integers.apply(name, doubtful, known(np.int32(4))) for name in ("mul", "mod", "floordiv", "bit_xor")]
    assert [(each.low, each.high) for each in results] == [(24, 28), (2, 3), (1, 1), (2, 3)]


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("source", WIDE)
def test_integer_conversions(source, saturate):
    bounds, held = uncertain(np.random.default_rng(3), source)
    for target in CLASSES["integer"]:
        actual = conversions.convert(held, source, target, RULES, saturate, ()).nominal
        assert actual.tolist() == [narrowed(value, target, saturate) for value in held.nominal.tolist()]
        converted = conversions.convert(bounds, source, target, RULES, saturate, ())
        assert ((converted.low <= actual) & (actual <= converted.high)).all()


@pytest.mark.parametrize("target", CLASSES["integer"])
def test_floats_clamp_and_nan_is_zero(target):
    values = [-1e30, -2.5, -0.9, 0.5, 1.5, 2.5, 2.0**31, 2.0**63, 2.0**64]
    for saturate, rounding in ((False, int), (True, round)):
        result = conversions.convert(point(np.array([np.nan, *values])), Scalar.F64, target, RULES, saturate, ())
        assert result.certain
        assert result.nominal.tolist() == [0, *(narrowed(rounding(value), target, True) for value in values)]


def test_a_large_integer_is_rounded_to_f32_once():
    just_past_a_tie = np.array([(1 << 60) + (1 << 36) + 1, -(1 << 60) - (1 << 36) - 1])
    result = conversions.convert(known(just_past_a_tie), Scalar.I64, Scalar.F32, RULES, False, ())
    assert result.nominal.tolist() == [2.0**60 + 2.0**37, -(2.0**60) - 2.0**37]
