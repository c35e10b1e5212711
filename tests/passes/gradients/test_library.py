"""Every library op that has a gradient, against torch's autograd of the same function."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import opkiln
from opkiln import ops
from tests.passes.gradients.deriving import LIBRARY, assert_like_autograd, derived

RNG = np.random.default_rng(0)


def n(*shape):
    return RNG.standard_normal(shape)


def positive(*shape):
    return np.abs(n(*shape)) + 0.25


def ties(*shape):
    return RNG.integers(-1, 2, shape).astype(float)


def recurrent(kind, names, hidden, **options):
    def peer(x, *tensors):
        weights, states = dict(zip(names, tensors, strict=False)), [each[None] for each in tensors[len(names) :]]
        layer = kind(x.shape[-1], hidden, **options).double()
        weights["bias_hh_l0"] = torch.zeros_like(weights["bias_ih_l0"])
        y, last = torch.func.functional_call(layer, weights, (x, tuple(states) if len(states) > 1 else states[0]))
        return y, *(each[0] for each in (last if isinstance(last, tuple) else (last,)))

    return peer


def fourier(re, im):
    spectrum = torch.fft.fft(torch.complex(re, im), dim=0)
    return spectrum.real, spectrum.imag


def statistics(x):
    return x.mean(-1), (x.var(-1, correction=0) + 1e-5).rsqrt()


def attention(q, k, v, mask, bias):
    added = bias.masked_fill(~(mask & torch.ones(5, 5, dtype=torch.bool).tril()), -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, added, enable_gqa=True)


def crop_resize(x, boxes, batch):
    steps = torch.linspace(0, 1, 3, dtype=x.dtype)
    rows, columns = (boxes[:, [d]] + steps * (boxes[:, [d + 2]] - boxes[:, [d]]) for d in (0, 1))
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), -1) * 2 - 1
    return F.grid_sample(x[batch].permute(0, 3, 1, 2), grid, align_corners=True).permute(0, 2, 3, 1)


def proposals(scores, deltas, anchors):
    """Of one anchor at one pixel, well inside the image."""
    size, moves = anchors[:, 2:] - anchors[:, :2] + 1, deltas.reshape(1, 4)
    centre, half = anchors[:, :2] + size * (0.5 + moves[:, :2]), size * moves[:, 2:].exp() / 2
    return torch.cat((centre - half, centre + half), 1), scores.reshape(1)


def from_nibbles(x, w, scales):
    codes = torch.stack((w & 15, w >> 4), -1).flatten(-2).double() - 8
    return x @ (codes * scales[..., None]).flatten(1).T


WEIGHTS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0")
RNN = {"x": n(3, 2, 4), "w": n(3, 4), "r": n(3, 3), "bias": n(3), "h0": n(2, 3)}
LSTM = {"x": n(3, 2, 4), "w": n(8, 4), "r": n(8, 2), "bias": n(8), "h0": n(2, 2), "c0": n(2, 2)}
KINKS = np.array([-4.0, -1.0, 0.0, 0.5, 1.0, 4.0])
PAIR = {"a": n(2, 1, 3), "b": n(4, 1)}
POOL = {"kernel": (3, 2), "stride": (2, 1), "pad": (1, 1, 1, 1)}
# The op, its arguments with the tensors first, and the same function of those tensors in torch.
CASES = [
    ("relu", {"x": KINKS}, torch.relu),
    ("leaky_relu", {"x": n(6), "alpha": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
    ("elu", {"x": KINKS}, F.elu),
    ("softplus", {"x": KINKS}, F.softplus),
    ("clip", {"x": KINKS, "low": 0.0, "high": 1.0}, lambda x: x.clamp(0, 1)),
    ("sigmoid", {"x": KINKS * 300}, torch.sigmoid),
    ("tanh", {"x": KINKS}, torch.tanh),
    ("silu", {"x": np.append(KINKS, -1000)}, F.silu),
    ("gelu", {"x": KINKS}, F.gelu),
    ("gelu", {"x": KINKS, "approximate": True}, lambda x: F.gelu(x, approximate="tanh")),
    ("hard_swish", {"x": KINKS}, F.hardswish),
    ("abs", {"x": KINKS}, torch.abs),
    ("square", {"x": KINKS}, torch.square),
    ("sqrt", {"x": positive(4)}, torch.sqrt),
    ("exp", {"x": KINKS}, torch.exp),
    ("log", {"x": positive(4)}, torch.log),
    ("linear", {"x": KINKS, "a": 3.0, "b": 1.0}, lambda x: 3 * x + 1),
    ("add", PAIR | {"activation": "relu"}, lambda a, b: (a + b).relu()),
    ("sub", PAIR, torch.sub),
    ("mul", PAIR | {"scale": 0.5}, lambda a, b: a * b / 2),
    ("div", PAIR, torch.div),
    ("floor_div", PAIR, lambda a, b: (a / b).floor()),
    ("mod", PAIR, torch.remainder),
    ("maximum", {"a": ties(9), "b": ties(9)}, torch.maximum),
    ("minimum", {"a": ties(9), "b": ties(2, 1)}, torch.minimum),
    ("squared_diff", PAIR, lambda a, b: (a - b) ** 2),
    ("power", {"a": np.array([0.0, 0.0, 2.0, 0.5]), "b": np.array([0.0, 2.0, 0.0, -1.5])}, torch.pow),
    ("prelu", {"x": n(2, 3), "slope": n(3)}, F.prelu),
    ("where", {"cond": n(3) > 0} | PAIR, torch.where),
    ("cast", {"x": n(3)}, torch.clone),
    ("dequantize_linear", {"x": np.int8([[3, -4], [5, 6]]), "scale": n(2)}, torch.mul),
    ("copy", {"x": n(2, 3)}, torch.clone),
    ("reshape", {"x": n(2, 6), "shape": (3, -1, 2)}, lambda x: x.reshape(3, -1, 2)),
    ("permute", {"x": n(2, 3, 4), "order": (2, 0, 1)}, lambda x: x.permute(2, 0, 1)),
    *(
        (
            "pad",
            {"x": n(1, 4), "before": (0, 2), "after": (0, 3), "mode": ours},
            lambda x, m=theirs: F.pad(x, (2, 3), m),
        )
        for ours, theirs in {
            "constant": "constant",
            "reflect": "reflect",
            "edge": "replicate",
            "wrap": "circular",
        }.items()
    ),
    ("slice", {"x": n(5, 4), "start": (1, 3), "stop": (5, 0), "step": (2, -1)}, lambda x: x[1::2, 1:].flip(1)),
    ("flip", {"x": n(2, 3), "axis": 0}, lambda x: x.flip(0)),
    ("concat", {"a": n(2, 3), "b": n(2, 1), "axis": 1}, lambda a, b: torch.cat((a, b), 1)),
    ("gather", {"x": n(2, 4), "indices": np.array([[3, -1], [0, 3]]), "axis": 1}, lambda x, at: x[:, at]),
    ("space_to_batch", {"x": n(1, 2, 4), "block": (1, 2)}, lambda x: x.reshape(2, 2, 2).permute(2, 0, 1)),
    ("batch_to_space", {"x": n(2, 2, 2), "block": (1, 2)}, lambda x: x.permute(1, 2, 0).reshape(1, 2, 4)),
    ("upsample_zeros", {"x": n(2, 3), "stride": (1, 2)}, lambda x: F.pad(x[..., None], (0, 1)).flatten(1)[:, :-1]),
    ("crop", {"x": n(2, 3, 4, 2), "start": (2, 1), "end": (0, 1), "batch": 1}, lambda x: x[1, :, 1:2].flip(0)),
    (
        "crop_resize",
        {"x": n(2, 4, 5, 2), "boxes": RNG.random((3, 4)), "batch": np.array([1, 0, 1]), "size": (3, 3)},
        crop_resize,
    ),
    ("resize", {"x": n(1, 2, 3, 4), "size": (5, 3)}, lambda x: F.interpolate(x, (5, 3), mode="bilinear")),
    (
        "resize",
        {"x": n(1, 2, 3, 4), "size": (5, 3), "method": "nearest", "sampling": "top_left"},
        lambda x: F.interpolate(x, (5, 3)),
    ),
    ("resize", {"x": n(1, 2, 4, 6), "size": (2, 2), "method": "area"}, lambda x: F.interpolate(x, (2, 2), mode="area")),
    ("reduce_sum", {"x": n(2, 3, 4), "axis": 1, "keepdims": True}, lambda x: x.sum(1, keepdim=True)),
    ("reduce_mean", {"x": n(2, 3), "axis": 0}, lambda x: x.mean(0)),
    ("reduce_max", {"x": ties(3, 6)}, lambda x: x.amax(-1)),
    ("reduce_min", {"x": ties(6, 3), "axis": 0}, lambda x: x.amin(0)),
    ("cumsum", {"x": n(5, 2), "axis": 0, "exclusive": True}, lambda x: x.cumsum(0) - x),
    ("sort", {"x": ties(2, 7), "descending": True}, lambda x: x.sort(descending=True, stable=True).values),
    (
        "scatter_add",
        {"x": n(4, 2), "indices": np.array([3, 0, 3]), "updates": n(3, 2)},
        lambda x, at, updates: x.index_add(0, at, updates),
    ),
    ("top_k", {"x": n(2, 7), "k": 3}, lambda x: x.topk(3).values),
    (
        "generate_proposals",
        {
            "scores": n(1, 1, 1, 1),
            "deltas": n(1, 4, 1, 1) / 9,
            "anchors": np.array([[40.0, 40, 80, 90]]),
            "image_size": (200, 200),
            "post_nms": 1,
        },
        proposals,
    ),
    ("softmax", {"x": n(2, 4, 3), "axis": 1, "beta": 2.0}, lambda x: (2 * x).softmax(1)),
    ("log_softmax", {"x": ties(4, 5), "beta": 0.5}, lambda x: (x / 2).log_softmax(-1)),
    (
        "batch_norm",
        {"x": n(2, 3, 2), "mean": n(3), "var": positive(3), "gamma": n(3), "beta": n(3)},
        lambda x, m, v, g, b: ((x.mT - m) * (v + 1e-3).rsqrt() * g + b).mT,
    ),
    ("layer_norm", {"x": n(2, 3, 5), "weight": n(5), "bias": n(5)}, lambda x, w, b: F.layer_norm(x, (5,), w, b)),
    ("layer_norm_stats", {"x": n(2, 5)}, statistics),
    ("mean_std_norm", {"x": n(2, 5)}, lambda x: F.layer_norm(x, (5,), eps=1e-8)),
    ("rms_norm", {"x": n(3, 5), "weight": n(5)}, lambda x, w: F.rms_norm(x, (5,), w, 1e-5)),
    (
        "group_norm",
        {"x": n(2, 6, 3), "weight": n(6), "bias": n(6), "groups": 2},
        lambda x, w, b: F.group_norm(x, 2, w, b),
    ),
    *(("lp_norm", {"x": n(2, 5), "p": p}, lambda x, p=p: F.normalize(x, p)) for p in (1, 2, 3)),
    ("lrn", {"x": n(1, 5, 2, 2), "size": 3, "alpha": 0.5}, lambda x: F.local_response_norm(x, 3, 0.5)),
    (
        "max_pool1d",
        {"x": ties(2, 9), "kernel": (3,), "stride": (2,), "dilation": (2,)},
        lambda x: F.max_pool1d(x, 3, 2, dilation=2),
    ),
    ("max_pool2d", {"x": ties(2, 5, 4)} | POOL, lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1)),
    ("max_pool3d", {"x": ties(1, 4, 4, 5), "kernel": (2, 2, 2)}, lambda x: F.max_pool3d(x, 2)),
    ("max_pool2d_with_indices", {"x": ties(2, 5, 4)} | POOL, lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1)),
    (
        "max_unpool2d",
        {"x": n(1, 1, 2), "indices": np.array([[[5, 2]]]), "kernel": (2, 2)},
        lambda x, at: F.max_unpool2d(x, at, 2),
    ),
    ("avg_pool1d", {"x": n(2, 8), "kernel": (3,), "ceil_mode": True}, lambda x: F.avg_pool1d(x, 3, ceil_mode=True)),
    ("avg_pool2d", {"x": n(2, 5, 4)} | POOL, lambda x: F.avg_pool2d(x, (3, 2), (2, 1), 1, count_include_pad=False)),
    ("avg_pool3d", {"x": n(1, 4, 4, 5), "kernel": (2, 2, 2)}, lambda x: F.avg_pool3d(x, 2)),
    ("l2_pool2d", {"x": n(2, 4, 4), "kernel": (2, 2)}, lambda x: F.lp_pool2d(x, 2, 2) / 2),
    (
        "lp_pool2d",
        {"x": positive(2, 4, 4), "kernel": (2, 2), "stride": (1, 1), "p": 3},
        lambda x: F.lp_pool2d(x, 3, 2, 1),
    ),
    ("global_avg_pool2d", {"x": n(2, 3, 4)}, lambda x: x.mean((1, 2), keepdim=True)),
    *(
        ("matmul", {"a": n(*a), "b": n(*b)}, torch.matmul)
        for a, b in (((2, 1, 3, 4), (5, 4, 2)), ((4,), (3, 4, 2)), ((3, 4), (4,)))
    ),
    (
        "dense",
        {"x": n(2, 3, 4), "w": n(5, 4), "bias": n(5), "w_scale": n(5), "activation": "gelu"},
        lambda x, w, b, s: F.gelu(x @ w.T * s + b),
    ),
    ("dense_4bit", {"x": n(2, 32), "w": RNG.integers(0, 256, (3, 2, 8), np.uint8), "scales": n(3, 2)}, from_nibbles),
    (
        "conv1d",
        {"x": n(2, 3, 9), "w": n(4, 3, 3), "stride": (2,), "dilation": (2,)},
        lambda x, w: F.conv1d(x, w, stride=2, dilation=2),
    ),
    (
        "conv2d",
        {"x": n(2, 3, 5, 4), "w": n(4, 3, 3, 2), "bias": n(4), "stride": (2, 1), "pad": (1, 1, 1, 1)},
        lambda *t: F.conv2d(*t, (2, 1), 1),
    ),
    (
        "conv2d",
        {"x": n(1, 4, 3, 4), "w": n(6, 2, 2, 2), "groups": 2, "layout": "NHWC"},
        lambda x, w: F.conv2d(x.movedim(3, 1), w, groups=2).movedim(1, 3),
    ),
    ("conv3d", {"x": n(1, 2, 3, 4, 3), "w": n(2, 2, 2, 2, 2)}, F.conv3d),
    (
        "conv_transpose2d",
        {"x": n(1, 4, 3, 2), "w": n(4, 2, 3, 2), "bias": n(4), "stride": (2, 1), "groups": 2},
        lambda *t: F.conv_transpose2d(*t, (2, 1), groups=2),
    ),
    (
        "attention",
        {
            "q": n(2, 4, 5, 3),
            "k": n(2, 2, 5, 3),
            "v": n(2, 2, 5, 2),
            "mask": np.arange(5) != 2,
            "bias": n(4, 1, 5),
            "causal": True,
        },
        attention,
    ),
    ("rnn", RNN | {"activation": "relu"}, recurrent(torch.nn.RNN, WEIGHTS, 3, nonlinearity="relu")),
    ("tanh_rnn", RNN, recurrent(torch.nn.RNN, WEIGHTS, 3)),
    ("lstm", LSTM, recurrent(torch.nn.LSTM, WEIGHTS, 2)),
    ("fft", {"re": n(12, 2), "im": n(12, 2), "axis": 0}, fourier),
    ("fft_conv2d", {"x": n(1, 2, 4, 3), "w": n(2, 2, 2, 2), "bias": n(2)}, F.conv2d),
]
# These take a second or more to derive.
LARGE = {"lstm", "fft_conv2d", "generate_proposals", "conv3d", "conv1d", "conv_transpose2d", "tanh_rnn"}


@pytest.mark.parametrize(
    ("name", "arguments", "peer"),
    [pytest.param(*case, id=case[0], marks=[pytest.mark.sweep] * (case[0] in LARGE)) for case in CASES],
)
def test_an_op_agrees_with_autograd(name, arguments, peer):
    assert_like_autograd(derived(name), peer, arguments)


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(LIBRARY.keys() - {name for name, _, _ in CASES}))
def test_the_other_ops_have_no_floats_to_differentiate(name):
    with pytest.raises(opkiln.SpecError, match="has no gradient"):
        derived(name)


@pytest.mark.parametrize(
    ("name", "arguments", "peer"),
    [
        ("leaky_relu", {"alpha": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
        ("elu", {"alpha": 0.7}, lambda x: F.elu(x, 0.7)),
        ("prelu", {"slope": np.array([0.3])}, F.prelu),
    ],
)
def test_a_rectifier_has_its_left_slope_at_zero(name, arguments, peer):
    assert_like_autograd(derived(name), peer, {"x": np.array([-1.0, 0.0, 2.0]), **arguments})


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_rescaled_row_has_its_gradient(name, size):
    """The first row's squares leave the range of f32, and the second's do not."""
    x, seed = np.float32(n(2, 40) * [[size], [1]]), np.float32(n(2, 40))
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    getattr(F, name)(leaf, (40,), eps=0.0).backward(torch.tensor(seed))
    ours = opkiln.grad(getattr(ops, name), "x")(x, eps=0.0, grad_y=seed)
    np.testing.assert_allclose(ours * [[size], [1]], leaf.grad.numpy() * [[size], [1]], atol=1e-5)
