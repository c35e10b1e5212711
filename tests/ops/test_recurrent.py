import numpy as np
import pytest
import torch

from opkiln import ArgumentError, ops
from tests.ops.drawing import FLOATS, both_ways, matrix
from tests.ops.expecting import assert_holds, real

# The tensors and flags that each variant has, beyond x, w and r.
VARIANTS = {
    "bare": (),
    "usual": ("bias", "h0", "c0"),
    "coupled": ("bias", "c0", "peephole", "coupled", "cell_clip", "reverse"),
    "projected": ("h0", "peephole", "projection", "projection_bias", "projection_clip"),
    "normed": ("bias", "c0", "norm", "coupled"),
    "all": ("bias", "h0", "c0", "peephole", "projection", "projection_bias", "norm", "cell_clip", "projection_clip"),
}


def lstm_shapes(variant, steps, batch, inputs, cells):
    rows = cells * (3 if "coupled" in variant else 4)
    width = 6 if "projection" in variant else cells
    optional = {"bias": (rows,), "h0": (batch, width), "c0": (batch, cells), "peephole": (rows - cells,)}
    optional |= {"projection": (width, cells), "projection_bias": (width,), "norm": (rows,)}
    shapes = {"x": (steps, batch, inputs), "w": (rows, inputs), "r": (rows, width)}
    return shapes | {name: shape for name, shape in optional.items() if name in variant}


def lstm_options(variant):
    options = {"coupled": True, "reverse": True, "cell_clip": 0.5, "projection_clip": 0.25}
    return {name: value for name, value in options.items() if name in variant}


def sigmoid(v):
    return 1 / (1 + np.exp(-v))


def plain_lstm(x, w, r, coupled=False, reverse=False, cell_clip=np.inf, projection_clip=np.inf, **given):
    names = "fgo" if coupled else "ifgo"
    cells = len(w) // len(names)

    def by_gate(name, gates=names):
        return dict(zip(gates, np.split(given[name], len(gates)), strict=True)) if name in given else {}

    bias, norm, peephole = by_gate("bias"), by_gate("norm"), by_gate("peephole", names.replace("g", ""))

    def gate(name, sums, c):
        v = np.split(sums, len(names), axis=1)[names.index(name)] + peephole.get(name, 0) * c
        if norm:
            v = (v - v.mean(axis=1, keepdims=True)) / np.sqrt(v.var(axis=1, keepdims=True) + 1e-8) * norm[name]
        return v + bias.get(name, 0)

    h, c = (given.get(name, np.zeros((x.shape[1], size))) for name, size in (("h0", r.shape[1]), ("c0", cells)))
    y = np.empty((len(x), *h.shape))
    for t in range(len(x))[:: -1 if reverse else 1]:
        sums = x[t] @ w.T + h @ r.T
        forget = sigmoid(gate("f", sums, c))
        admit = 1 - forget if coupled else sigmoid(gate("i", sums, c))
        c = np.clip(forget * c + admit * np.tanh(gate("g", sums, c)), -cell_clip, cell_clip)
        h = sigmoid(gate("o", sums, c)) * np.tanh(c)
        if "projection" in given:
            h = np.clip(h @ given["projection"].T + given.get("projection_bias", 0), -projection_clip, projection_clip)
        y[t] = h
    return y, h, c


@matrix([("f32", "all")], examples=2, type_=FLOATS, variant=VARIANTS)
def test_lstm(run, draw, type_, variant):
    shapes = lstm_shapes(VARIANTS[variant], draw.choice(3, 4), draw.integer(1, 3), draw.length(), draw.choice(19, 8))
    tensors = {name: draw.tensor(type_, shape, low=-0.7, high=0.7) for name, shape in shapes.items()}
    options = lstm_options(VARIANTS[variant])
    expected = plain_lstm(**{name: real(each) for name, each in tensors.items()}, **options)
    for actual, values in zip(run("lstm", **tensors, **options), expected, strict=True):
        assert_holds(actual, values, type_, size=1.0)


def weights(module):
    """Those of a torch layer, with its two biases as one."""
    w, r, first, second, *projection = (each.detach().numpy() for each in module.parameters())
    return (w, r, first + second), projection


@both_ways
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("width", [0, 5])
def test_lstm_takes_the_weights_of_torch(run, width):
    torch.manual_seed(0)
    module, x = torch.nn.LSTM(7, 19, proj_size=width), torch.randn(40, 3, 7)
    layer, projection = weights(module)
    y, (h, c) = module(x)
    actual = run("lstm", x.numpy(), *layer, projection=projection[0] if width else None)
    for ours, theirs in zip(actual, (y, h[0], c[0]), strict=True):
        assert_holds(ours, theirs.detach().numpy(), "f32", size=1.0)


@both_ways
@pytest.mark.parametrize(("activation", "reverse", "steps"), [("tanh", False, 9), ("relu", True, 4)])
def test_rnn_equals_that_of_torch(run, activation, reverse, steps):
    torch.manual_seed(0)
    module, x, h0 = torch.nn.RNN(7, 19, nonlinearity=activation), torch.randn(steps, 3, 7), torch.randn(1, 3, 19)
    flipped = [0] if reverse else []
    y, h = module(x.flip(flipped), h0)
    actual = run("rnn", x.numpy(), *weights(module)[0], h0[0].numpy(), reverse, activation)
    for ours, theirs in zip(actual, (y.flip(flipped), h[0]), strict=True):
        assert_holds(ours, theirs.detach().numpy(), "f32", size=1.0)


@both_ways
def test_an_empty_sequence_leaves_the_state(run):
    x, w, r, h0 = (np.full(shape, 0.5, "f4") for shape in ((0, 3, 7), (19, 7), (19, 19), (3, 19)))
    y, h = run("tanh_rnn", x, w, r, w[:, 0], h0)
    assert y.shape == (0, 3, 19)
    np.testing.assert_array_equal(h, h0)


def test_a_plain_lstm_takes_two_launches_a_step():
    def launches(steps):
        return len(ops.lstm.plan(*(np.zeros(shape, "f4") for shape in ((steps, 2, 3), (16, 3), (16, 4)))).kernels)

    assert launches(11) - launches(1) == 20


@pytest.mark.parametrize(
    ("rows", "width", "options", "message"),
    [
        (6, 1, {}, "as many rows for each gate"),
        (8, 2, {"coupled": True}, "as many rows for each gate"),
        (8, 3, {}, "without a projection"),
        (8, 2, {"projection_bias": np.zeros(2, "f4")}, "needs a projection"),
        (8, 2, {"peephole": np.zeros(8, "f4")}, "peephole"),
    ],
)
def test_refusals_name_their_cause(rows, width, options, message):
    with pytest.raises(ArgumentError, match=message):
        ops.lstm(*(np.zeros(shape, "f4") for shape in ((1, 1, 5), (rows, 5), (rows, width))), **options)
