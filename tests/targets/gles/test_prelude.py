"""Every operation and conversion of the shaders' prelude, on the values at which one could go wrong."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln.ir.operations import ELEMENTWISE
from tests.targets.gles.bounds import assert_within_bounds

FUNCTIONS = [name for name, each in ELEMENTWISE.items() if each.callable and each.arity == 1]
EDGES = [0, 1e-45, 2.0**-126, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 88.7228, 88.7229, 128, 2**24, 2**31, 2**32, 2**63]
FLOATS = np.float32([*EDGES, 2.0**64, 1e30, 3.4028235e38, np.inf, np.nan])
FLOATS = np.concatenate([FLOATS, -FLOATS])
NUMPY = {"i32": np.int32, "u32": np.uint32, "i64": np.int64, "u64": np.uint64, "f32": np.float32}


def kernel(source, expressions):
    """An op that computes each `type: expression` of `a` and `b`."""
    types, values = zip(*(each.split(": ") for each in expressions), strict=True)
    outputs = ", ".join(f"y{n}: {type_}[N]" for n, type_ in enumerate(types))
    stores = "\n".join(f"y{n}[i] = {value}" for n, value in enumerate(values))
    body = f"for i in N {{\nlet a = first[i]\nlet b = second[i]\n{stores}\n}}"
    return opkiln.compile(f"op each(first: {source}[N], second: {source}[N]) -> ({outputs}) {{\n{body}\n}}\n").each


def pairs(name):
    random = np.random.default_rng(0)
    if name == "f32":
        values = np.concatenate([FLOATS, random.normal(0, 5, 40), 10 ** random.uniform(-38, 38, 20)], dtype=np.float32)
    else:
        limits = np.iinfo(NUMPY[name])
        near = [2**n + d for n in (0, 1, 5, 6, 8, 16, 24, 31, 32, 33, 62, 63, 64) for d in (-1, 0, 1)]
        drawn = [int(each) >> shift for shift, each in enumerate(random.integers(0, 2**63, 60))]
        # Just past a tie in bf16 and in f32, which rounding twice would miss.
        ties = [2**30 + 2**22 + 1, 2**62 + 2**38 + 1]
        signed = {sign * each for each in (*near, *drawn[::2], *ties) for sign in (1, -1)}
        values = np.array([each for each in sorted(signed) if limits.min <= each <= limits.max], NUMPY[name])
    return [np.array(each) for each in zip(*itertools.product(values, repeat=2), strict=True)]


@pytest.mark.parametrize("names", [FUNCTIONS[start::3] for start in range(3)], ids=" ".join)
def test_functions_keep_to_their_bounds_in_every_binade(gles, names):
    binades = np.arange(0, 1 << 32, 131071, dtype=np.int64).astype(np.uint32).view(np.float32)
    dense = [np.linspace(-reach, reach, 8001) for reach in (1.1, 11, 160)]
    x = np.concatenate([binades, *dense, FLOATS, np.arange(2000) * np.pi / 2], dtype=np.float32)
    op = kernel("f32", [f"{'bool' if ELEMENTWISE[name].gives_truth else 'f32'}: {name}(a)" for name in names])
    evaluation = assert_within_bounds(op, gles, x, x)
    assert max(output.inconclusive_share for output in evaluation.outputs.values()) < 0.05


@pytest.mark.parametrize("name", NUMPY)
def test_arithmetic(gles, name):
    values = ["a + b", "a - b", "a * b", "a // b", "a % b", "a ** b", "min(a, b)", "max(a, b)", "-a"]
    tests = ["bool: a < b", "bool: a <= b", "bool: a == b", "bool: not (a != b)", "bool: not (a < b)"]
    assert_within_bounds(kernel(name, [f"{name}: {each}" for each in values] + tests), gles, *pairs(name))


@pytest.mark.parametrize("name", ["i32", "u32", "i64", "u64"])
def test_saturation_and_bits(gles, name):
    values = [f"saturate(a {sign} b)" for sign in "+-*"] + ["a << b", "a >> b", "a & b | ~a ^ b", "abs(a)", "sign(a)"]
    assert_within_bounds(kernel(name, [f"{name}: {each}" for each in values]), gles, *pairs(name))


@pytest.mark.parametrize("name", NUMPY)
def test_conversions(gles, name):
    integers = ["i8", "u8", "i16", "i32", "u32", "i64", "u64"]
    casts = [f"{each}: {each}(a)" for each in (*integers, "u16", "f16", "bf16", "f32", "bool")]
    x = np.unique(pairs(name)[0])
    assert_within_bounds(kernel(name, casts), gles, x, x)
    assert_within_bounds(kernel(name, [f"{each}: saturate(a, {each})" for each in integers]), gles, x, x)


@pytest.mark.parametrize("short", [np.float16, ml_dtypes.bfloat16])
def test_short_floats_widen_exactly_and_round_to_even(gles, short):
    every = np.arange(1 << 16, dtype=np.uint16).view(short)
    wide = every.astype(np.float32)
    usual = ~(np.abs(wide) < 2.0**-126)
    assert_array_equal(opkiln.ops.cast(every, dtype="f32", device=gles)[usual], wide[usual])
    with np.errstate(all="ignore"):
        ties = (wide[:-1].astype(np.float64) / 2 + wide[1:] / 2).astype(np.float32)[usual[:-1]]
        x = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
        expected = x.astype(short).astype(np.float32)
    assert_array_equal(opkiln.ops.cast(x, dtype=short, device=gles).astype(np.float32), expected)


def test_logarithms_and_powers_keep_their_digits_next_to_one(gles):
    x = np.float32(1 + np.outer([-1, 1], 2.0 ** -np.arange(2, 24)).ravel())
    y = np.float32(1 / np.abs(x - 1))
    found = kernel("f32", ["f32: log(a)", "f32: log2(a)", "f32: a ** b"])(x, y, device=gles)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(found, [np.log(exact), np.log2(exact), exact**y], rtol=1e-6)
