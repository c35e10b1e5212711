import numpy as np

from tests.ops.drawing import DTYPES, NUMBERS, QUANTIZED, TYPES, matrix
from tests.ops.expecting import assert_holds, assert_same_bits, quantization, real

COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")


@matrix(
    name=("logical_and", "logical_or", "logical_xor", "logical_not"),
    type_=("bool", "u8"),
    kernels=[("logical_and", "u8"), ("logical_not", "u8")],
)
def test_connectives(run, draw, name, type_):
    operands = [draw.tensor(type_, shape) for shape in draw.broadcastable()][: getattr(np, name).nin]
    assert_same_bits(run(name, *operands), getattr(np, name)(*operands).astype(DTYPES[type_]))


@matrix(name=COMPARISONS, type_=NUMBERS, kernels=[("equal", "f16"), ("less", "qu8"), ("greater", "bf16")], examples=4)
def test_comparisons(run, draw, name, type_):
    a, b = (draw.tensor(type_, shape, special=True) for shape in draw.broadcastable())
    assert_same_bits(run(name, a, b), np.asarray(getattr(np, name)(real(a), real(b)), bool))


@matrix(condition=("bool", "u8"), type_=TYPES, kernels=[("u8", "f16"), ("bool", "qi8")])
def test_where(run, draw, condition, type_):
    first, second = draw.broadcastable()
    cond = draw.tensor(condition, draw.choice(first, second, (2, 1, 1, 1)))
    a, b = draw.tensor(type_, first, special=True), draw.tensor(type_, second, special=True)
    if type_ in QUANTIZED:
        assert_holds(run("where", cond, a, b), np.where(cond, real(a), real(b)), type_, quantization(a))
    else:
        assert_same_bits(run("where", cond, a, b), np.where(cond, a, b))
