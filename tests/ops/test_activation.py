import numpy as np

from tests.ops.activations import ACTIVATIONS, SCALARS, activated
from tests.ops.drawing import FLOATS, QUANTIZED, matrix
from tests.ops.expecting import assert_holds, quantization, real

NAMES = ACTIVATIONS[1:]
SPREAD = ("f16", "qu8", "f64", "bf16", "qi8", "qi16")
# These subtract on the way to their result.
CANCELLING = ("gelu", "gelu_tanh", "hard_swish", "linear")


@matrix(name=NAMES, type_=FLOATS + QUANTIZED, kernels=list(zip(NAMES, SPREAD * 3, strict=False)))
def test_activation(run, draw, name, type_):
    x = draw.tensor(type_, draw.shape(), special=True)
    scalars = draw.choice(SCALARS.get(name, ()), ())
    actual = run("gelu", x, approximate=True) if name == "gelu_tanh" else run(name, x, *scalars)
    size = np.abs(real(x)) + 1 if name in CANCELLING else 0
    assert_holds(actual, activated(real(x), name, *scalars), type_, quantization(x), size)


@matrix(name=NAMES, type_=("f32", "f16", "f64"), kernels=[("gelu", "f32"), ("clip", "f16"), ("elu", "f64")])
def test_fused_behind_arithmetic(run, draw, name, type_):
    a, b = (draw.tensor(type_, shape) for shape in draw.broadcastable())
    scalars = draw.choice(SCALARS.get(name, ()), ())
    actual = run("add", a, b, activation=name, **dict(zip(("alpha", "beta"), scalars, strict=False)))
    assert_holds(actual, activated(real(a) + real(b), name, *scalars), type_, size=8)


@matrix(type_=QUANTIZED, kernels=["qu8"])
def test_a_quantized_result_takes_the_calls_scale(run, draw, type_):
    x = draw.tensor(type_, draw.shape())
    actual = run("sigmoid", x, out_scale=1 / 128, out_zero_point=3)
    assert_holds(actual, activated(real(x), "sigmoid"), type_, (1 / 128, 3))
