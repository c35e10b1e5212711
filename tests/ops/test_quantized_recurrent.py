import math

import numpy as np
import pytest

import opkiln
from opkiln import ops
from opkiln_runtime.host import HostTensor
from tests.ops.drawing import matrix
from tests.ops.expecting import each, real
from tests.ops.test_recurrent import VARIANTS, lstm_options, lstm_shapes, sigmoid

GATE_SCALE, HIDDEN_SCALE, HIDDEN_ZERO_POINT = 2.0**-11, 0.0078125, -3


def rescale(values, ratio):
    shift = 31 - math.frexp(ratio)[1]
    return (values * round(ratio * 2**shift) + 2 ** (shift - 1)) >> shift


def narrow(values, bits):
    return np.clip(values, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def decay(v):
    halvings, rest = divmod(abs(v) << 14, round(math.log(2) * 2**30))
    series = 2**30
    for n in range(7, 0, -1):
        series = 2**30 - (rest * series >> 30) // n
    return series >> halvings


def nearest(numerator, denominator):
    return (2 * numerator + denominator) // (2 * denominator)


def whole_sigmoid(v):
    upper = nearest(2**45, 2**30 + decay(v))
    return min(upper if v >= 0 else 2**15 - upper, 2**15 - 1)


def whole_tanh(v):
    size = nearest(2**15 * (2**30 - decay(2 * v)), 2**30 + decay(2 * v))
    return min(size if v >= 0 else -size, 2**15 - 1)


def whole_lstm(tensors, coupled=False, reverse=False, cell_clip=1e9, projection_clip=1e9):
    """`qlstm` on Python's integers."""
    scale = {name: x.scale for name, x in tensors.items() if isinstance(x, HostTensor)}
    steps = {name: x.array.astype(object) - x.zero_point if name in scale else real(x) for name, x in tensors.items()}
    names, normed = "fgo" if coupled else "ifgo", "norm" in steps
    unit, zero_point = GATE_SCALE if normed else 2.0**-12, tensors["h0"].zero_point

    def of_gate(values, name, gates=names):
        return np.split(values, len(gates), axis=-1)[gates.index(name)]

    def gate(name, sums, c):
        v = of_gate(sums, name)
        if "peephole" in steps and name != "g":
            seen = of_gate(steps["peephole"], name, names.replace("g", "")) * c
            v = narrow(v + narrow(rescale(seen, scale["peephole"] * scale["c0"] / unit), 16), 16)
        if normed:
            cells, total = v.shape[1], v.sum(axis=1, keepdims=True)
            root = each(math.isqrt, cells * (v**2).sum(axis=1, keepdims=True) - total**2 + cells**2)
            v = (cells * v - total) * 1024 // root * of_gate(steps["norm"], name) + of_gate(steps["bias"], name)
            v = narrow(rescale(narrow(v, 32), scale["norm"] * 4), 16)
        return each(whole_tanh if name == "g" else whole_sigmoid, v << 4)

    def clip(values, bound):
        return np.clip(values, -round(bound), round(bound))

    h, c, y = steps["h0"], steps["c0"], []
    for x in steps["x"][:: -1 if reverse else 1]:
        fed = rescale(x @ steps["w"].T + (0 if normed else steps.get("bias", 0)), scale["x"] * scale["w"] / unit)
        sums = narrow(narrow(fed, 16) + narrow(rescale(h @ steps["r"].T, scale["h0"] * scale["r"] / unit), 16), 16)
        forget = gate("f", sums, c)
        admitted = (2**15 - 1 - forget if coupled else gate("i", sums, c)) * gate("g", sums, c)
        c = narrow(
            clip(nearest(forget * c, 2**15) + rescale(admitted, 2**-30 / scale["c0"]), cell_clip / scale["c0"]), 16
        )
        h = gate("o", sums, c) * each(whole_tanh, rescale(c, scale["c0"] * 2**16))
        if "projection" in steps:
            h = narrow(rescale(h, 2**-30 / HIDDEN_SCALE) + HIDDEN_ZERO_POINT, 8) - HIDDEN_ZERO_POINT
            h = h @ steps["projection"].T + steps["projection_bias"]
            h = clip(rescale(h, HIDDEN_SCALE * scale["projection"] / scale["h0"]), projection_clip / scale["h0"])
        else:
            h = rescale(h, 2**-30 / scale["h0"])
        h = narrow(h + zero_point, 8) - zero_point
        y.append(h + zero_point)
    return np.array(y[:: -1 if reverse else 1]), h + zero_point, c


def drawn_layer(draw, variant, gain):
    """Tensors that are `gain` times as large as those of a layer that seldom saturates."""
    quantized = {
        "x": (1 / 100, 5),
        "w": (1 / 300, 0),
        "r": (1 / 400, 0),
        "h0": (1 / 120, -4),
        "projection": (1 / 300, 0),
    }
    quantized |= {"c0": (2**-14, 0), "peephole": (1 / 50000, 0), "norm": (1 / 30000, 0)}
    tensors = {}
    for name, shape in lstm_shapes((*variant, "h0", "c0"), 5, 2, 9, 19).items():
        if name in quantized:
            scale, zero_point = quantized[name]
            bits = 16 if name in ("c0", "peephole", "norm") else 8
            codes = draw.random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, f"int{bits}")
            scale = float(np.float32(scale * (1 if name == "h0" else gain)))
            tensors[name] = HostTensor(codes, f"qi{bits}", scale, zero_point)
        else:
            most = 10**7 if name == "bias" and "norm" in variant else 5000
            tensors[name] = draw.random.integers(-most, most, shape, "i4")
    return tensors


def run_layer(run, tensors, options):
    scales = {"gate_scale": GATE_SCALE, "hidden_scale": HIDDEN_SCALE, "hidden_zero_point": HIDDEN_ZERO_POINT}
    return run("qlstm", **tensors, **options, **scales)


@matrix([("all", 1), ("all", 7)], examples=2, variant=VARIANTS, gain=(1, 7))
def test_qlstm_is_exact(run, draw, variant, gain):
    tensors, options = drawn_layer(draw, VARIANTS[variant], gain), lstm_options(VARIANTS[variant])
    for actual, expected in zip(run_layer(run, tensors, options), whole_lstm(tensors, **options), strict=True):
        assert actual.tolist() == expected.tolist()


@matrix([], examples=2, variant=VARIANTS)
def test_qlstm_stays_close_to_lstm(run, draw, variant):
    tensors, options = drawn_layer(draw, VARIANTS[variant], 1), lstm_options(VARIANTS[variant])
    # With these, the cell state has room to grow.
    tensors["c0"] = tensors["c0"]._replace(array=tensors["c0"].array // 16, scale=2**-11)
    values = {name: real(x).astype(float) for name, x in tensors.items()}
    if "bias" in values:
        values["bias"] *= tensors["norm"].scale / 1024 if "norm" in values else tensors["x"].scale * tensors["w"].scale
    if "projection_bias" in values:
        values["projection_bias"] *= HIDDEN_SCALE * tensors["projection"].scale
    (y, _, c), expected = run_layer(run, tensors, options), ops.lstm.reference(**values, **options)
    two_steps = 2 * tensors["h0"].scale
    np.testing.assert_allclose(real(tensors["h0"]._replace(array=y)), expected.y, atol=two_steps)
    np.testing.assert_allclose(real(tensors["c0"]._replace(array=c)), expected.c, atol=two_steps)


@pytest.mark.parametrize(("name", "function"), [("fixed_logistic", sigmoid), ("fixed_tanh", np.tanh)])
def test_a_gate_function_is_rounded_well_for_every_argument(name, function):
    spec = opkiln.compile(
        f"import fixed_point\nop f(x: i32[N]) -> (y: i32[N]) {{ for n in N {{ y[n] = {name}(x[n]) }} }}"
    )
    x = np.append(np.arange(-(2**19), 2**19, 16), [-(2**30), 2**30]).astype("i4")
    with np.errstate(over="ignore"):
        exact = np.minimum(function(x / 2**16) * 2**15, 2**15 - 1)
    assert np.abs(spec.f.reference(x) - exact).max() < 0.55
