"""What each operator should give, in exact integers or in floats wider than ours, and without any care for range.

An entry takes rows that span a type, as a tensor `x` and as exact values `v`. It yields calls with their results.
"""

import itertools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opkiln_runtime.host import HostTensor
from tests.ops import test_detection, test_quantized_recurrent
from tests.ops.drawing import FLOATS, INTEGERS, QUANTIZED
from tests.ops.expecting import each, quantization, saturated, stored, wrapped
from tests.ops.extremes import WIDE, changed, exact
from tests.ops.test_conversion import toward_zero
from tests.ops.test_elementwise import ON_FLOATS, ON_INTEGERS, ON_REALS
from tests.ops.test_image import positions
from tests.ops.test_recurrent import plain_lstm


class Call(NamedTuple):
    arguments: tuple
    # A tuple for several outputs, where None leaves one out.
    expected: Any
    options: dict = {}  # noqa: RUF012
    # That of terms which may cancel on the way.
    size: Any = 0
    # A quantized result's scale and zero point, if they are not those of x.
    codes: Any = None


EXACT = {}
# The operators that go along a row, and so are tried on long ones too.
LONG = set()


def of(*names, long=False):
    def register(function):
        EXACT.update(dict.fromkeys(names, function))
        LONG.update(names if long else ())
        return function

    return register


def narrowed(values, type_):
    return wrapped(values, type_) if type_ in INTEGERS else values


def divided(totals, count, type_, rounding=round):
    return each(lambda total: rounding(Fraction(total, count)), totals) if type_ in INTEGERS else totals / count


def sizes(v):
    return np.abs(v).astype(WIDE)


def unless_it_overflows(size, type_):
    """Sums of products and running sums follow IEEE 754: a partial sum may overflow."""
    return np.where(size > np.finfo(np.float64 if type_ == "f64" else np.float32).max, np.inf, size)


def like(x, values):
    return np.asarray(values, float).astype(x.dtype)


def logistic(v):
    return 1 / (1 + np.exp(-v))


ACTIVATIONS = {
    "relu": lambda v: np.maximum(v, 0),
    "leaky_relu": lambda v: np.where(v < 0, v / 100, v),
    "elu": lambda v: np.where(v < 0, np.expm1(v), v),
    "softplus": lambda v: np.logaddexp(v, 0),
    "clip": lambda v: v,
    "sigmoid": logistic,
    "tanh": np.tanh,
    "silu": lambda v: v * logistic(v),
    "gelu": lambda v: v * each(math.erfc, -v.astype(float) / math.sqrt(2)).astype(WIDE) / 2,
    "hard_swish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "linear": lambda v: v,
}


@of(*ACTIVATIONS)
def activation(name, type_, x, v):
    # A gate's error is relative to a gate of 1.
    size = np.minimum(np.abs(v), 8) if name in ("gelu", "hard_swish") else 0
    yield Call((x,), ACTIVATIONS[name](v), size=size)
    if name == "gelu":
        gate = logistic(np.sqrt(8 / WIDE(np.pi)) * (v + 0.044715 * v**3))
        yield Call((x, True), v * gate, size=size)


def pairs(x):
    """Every row with every other, and its elements with different ones."""
    a, b = changed(x, lambda rows: rows[:, None]), changed(x, lambda rows: rows[:, ::-1])
    return a, b, exact(a), exact(b)


@of(*ON_INTEGERS, *ON_FLOATS)
def arithmetic(name, type_, x, v):
    a, b, p, q = pairs(x)
    if type_ in INTEGERS:
        yield Call((a, b), wrapped(each(ON_INTEGERS[name], p, q), type_))
    else:
        yield Call((a, b), (ON_REALS | ON_FLOATS)[name](p, q))
    if name in ("add", "sub", "mul") and type_ in INTEGERS:
        yield Call((a, b), saturated(each(ON_INTEGERS[name], p, q), type_), {"overflow": "saturate"})
    if name == "mul" and type_ in FLOATS:
        for scale in (2.0**-100, 2.0**100):
            yield Call((a, b, scale), p * q * scale)
        yield Call((a, b), p * q, {"dtype": "f32"})


@of("equal", "less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_xor")
def comparison(name, type_, x, v):
    a, b, p, q = pairs(x)
    operands = (p != 0, q != 0) if name.startswith("logical") else (p, q)
    yield Call((a, b), getattr(np, name)(*operands).astype(int))


MOVES = {
    "logical_not": ((), lambda v: (v == 0).astype(int)),
    "copy": ((), lambda v: v),
    "reshape": (((-1,),), np.ravel),
    "permute": (((1, 0),), np.transpose),
    "pad": (((0, 2), (1, 0), 0, "wrap"), lambda v: np.pad(v, ((0, 1), (2, 0)), "wrap")),
    "slice": (((0, -1), (2**62, -(2**62)), (1, -2)), lambda v: v[:, ::-2]),
    "flip": ((1,), np.fliplr),
    "gather": ((np.int64([-1, 0]), 1), lambda v: v[:, [-1, 0]]),
    "upsample_zeros": (((1, 2),), lambda v: np.stack([v, 0 * v], -1).reshape(len(v), -1)[:, :-1]),
}


@of(*MOVES)
def move(name, type_, x, v):
    arguments, function = MOVES[name]
    yield Call((x, *arguments), function(v))


@of("concat", "where")
def move_two(name, type_, x, v):
    other, picks = changed(x, np.flipud), np.arange(v.shape[1]) % 3 == 0
    if name == "concat":
        yield Call((x, other), np.concatenate([v, v[::-1]]))
    else:
        yield Call((picks, x, other), np.where(picks, v, v[::-1]))


@of("space_to_batch", "batch_to_space")
def blocks(name, type_, x, v):
    spread, dealt = (lambda rows: rows[None, :, :6]), (lambda rows: np.stack([rows[:, 0:6:2], rows[:, 1:6:2]]))
    source, target = (spread, dealt) if name == "space_to_batch" else (dealt, spread)
    yield Call((changed(x, source), (1, 2)), target(v))


@of("fill")
def fill(name, type_, x, v):
    codes = dict(zip(("out_scale", "out_zero_point"), quantization(x) or (), strict=False))
    for value in v[:, 0]:
        given = bool(value) if type_ == "bool" else value if type_ in INTEGERS else float(value)
        yield Call(((2,), given), np.array([value, value], v.dtype), {"dtype": type_, **codes})


@of("cast")
def cast(name, type_, x, v):
    whole = v.dtype == object
    for target in FLOATS:
        yield Call((x,), v.astype(WIDE), {"dtype": target})
    for target in INTEGERS:
        expected = wrapped(v, target) if whole else saturated(each(toward_zero, v.astype(float)), target)
        yield Call((x,), expected, {"dtype": target})


@of("quantize", "dequantize")
def requantize(name, type_, x, v):
    if name == "dequantize":
        yield from (Call((x,), v, {"dtype": target}) for target in FLOATS)
        return
    for target, scale in itertools.product(QUANTIZED, (2.0**-125, 0.25, 2.0**112)):
        yield Call((x,), v, {"dtype": target, "out_scale": scale, "out_zero_point": 5}, codes=(scale, 5))


@of("quantize_linear")
def quantize_linear(name, type_, x, v):
    scales = np.resize(np.float32([2.0**-100, 0.25, 2.0**100]), v.shape[1])
    steps = np.rint(np.nan_to_num(v / scales)).clip(-1e6, 1e6).astype(int)
    yield Call((x, scales, np.full(len(scales), 5, "i2")), saturated(steps + 5, "i16"))


@of("dequantize_linear")
def dequantize_linear(name, type_, x, v):
    scales = np.resize([2.0**-100, 0.25, 2.0**100], v.shape[1])
    yield Call((x, scales), v.astype(WIDE) * scales)


@of("reduce_sum", "cumsum", long=True)
def total(name, type_, x, v):
    if name == "cumsum":
        yield Call((x,), narrowed(v.cumsum(1), type_), size=unless_it_overflows(sizes(v).cumsum(1), type_))
        return
    yield Call((x,), narrowed(v.sum(1), type_), size=sizes(v).sum(1))
    if type_ in INTEGERS:
        yield Call((x,), wrapped(v.sum(1), "i64"), {"dtype": "i64"})


@of("reduce_mean", "global_avg_pool2d", long=True)
def mean(name, type_, x, v):
    length, size = v.shape[1], sizes(v).mean(1)
    if name == "reduce_mean":
        yield Call((x,), divided(v.sum(1), length, type_, math.trunc), size=size)
    else:
        image = changed(x, lambda rows: rows[:, None])
        yield Call((image,), divided(v.sum(1), length, type_)[:, None, None], size=size[:, None, None])


@of("reduce_max", "reduce_min", "argmax", "argmin", long=True)
def extreme(name, type_, x, v):
    yield Call((x,), getattr(np, name.removeprefix("reduce_"))(v, 1))


@of("sort", "argsort")
def in_order(name, type_, x, v):
    order = np.argsort(v, 1, kind="stable")
    yield Call((x,), order if name == "argsort" else np.take_along_axis(v, order, 1))


@of("bincount")
def bincount(name, type_, x, v):
    values = np.clip(v, 0, 100)
    yield Call((values.astype(x.dtype), 101), np.bincount(values.astype(int).ravel(), minlength=101))


@of("scatter_add")
def scatter_add(name, type_, x, v):
    size = unless_it_overflows(sizes(v).sum(1)[:, None], type_)
    yield Call((x[:, :1], np.zeros(v.shape[1] - 1, int), x[:, 1:], 1), narrowed(v.sum(1)[:, None], type_), size=size)


@of("top_k", long=True)
def top_k(name, type_, x, v):
    order = np.argsort(-v, 1, kind="stable")[:, :3]
    yield Call((x, 3), (np.take_along_axis(v, order, 1), order))


@of("softmax", "log_softmax", long=True)
def softmax(name, type_, x, v):
    codes = {"out_scale": 2.0**-7, "out_zero_point": 9} if type_ in QUANTIZED else {}
    for beta in (1.0, 0.25):
        below = beta * (v - v.max(1, keepdims=True))
        logarithm = below - np.log(np.exp(below).sum(1, keepdims=True))
        expected, size = (logarithm, 1) if name == "log_softmax" else (np.exp(logarithm), -below * np.exp(logarithm))
        yield Call((x, 1, beta), expected, codes, size, tuple(codes.values()))


def standardised(v, eps):
    """The rows, their means and their inverse deviations."""
    offsets = v - v[:, :1]
    centred = offsets - offsets.mean(1, keepdims=True)
    factor = 1 / np.sqrt(np.mean(centred**2, 1, keepdims=True) + eps)
    return centred * factor, v.mean(1), factor[:, 0]


@of("layer_norm", "mean_std_norm", "group_norm", "layer_norm_stats", long=True)
def layer_norm(name, type_, x, v):
    for eps in (1e-5, 0.0):
        normal, average, factor = standardised(v, eps)
        if name == "layer_norm_stats":
            yield Call((x, eps), (average, None), size=sizes(v).max(1))
            yield Call((x, eps), (None, factor))
        else:
            size = np.nan_to_num(np.abs(normal).max(1, keepdims=True)) + np.finfo(np.float32).tiny
            yield Call((x, 1) if name == "group_norm" else (x,), normal, {"eps": eps}, size)


@of("batch_norm")
def batch_norm(name, type_, x, v):
    centre, variance = x[:, 0].copy(), np.abs(x[:, 1])
    expected = (v - v[:, :1]) / np.sqrt(np.abs(v[:, 1:2]) + 1e-3)
    yield Call((x, centre, variance), expected, {"axis": 0})


def norms(v, p):
    """Along the last axis. The 16th power of an f64 is past even the wider floats."""
    unit = np.maximum(np.abs(v).max(-1), np.finfo(WIDE).tiny)
    return (np.abs(v / unit[..., None]) ** p).sum(-1) ** (1 / WIDE(p)) * unit


@of("rms_norm", "lp_norm", long=True)
def norm(name, type_, x, v):
    for eps in (1e-12, 0.0):
        if name == "rms_norm":
            yield Call((x,), v / np.sqrt(np.mean(v**2, 1, keepdims=True) + eps), {"eps": eps})
        else:
            yield from (Call((x, 1, p, eps), v / np.maximum(norms(v, p), eps)[:, None]) for p in (1, 2, 16))


@of("lrn")
def lrn(name, type_, x, v):
    squares = sliding_window_view(np.pad(v**2, ((0, 0), (1, 1))), 3, 1).sum(-1)
    for alpha, beta, kappa in ((2.0**-13, 0.75, 1.0), (1.0, 0.5, 0.0), (4.0, 1.5, 2.0), (0.0, 0.75, 2.0)):
        expected = v / (kappa + alpha * squares) ** beta
        # The divisor's error is that of a power, and may be met four times.
        yield Call((x[None], 3, alpha, beta, kappa, "row", False), expected[None], size=np.abs(expected))


POOLS = {
    "max": lambda windows, type_: windows.max(-1),
    "avg": lambda windows, type_: divided(windows.sum(-1), 3, type_),
}


@of(*(f"{kind}_pool{rank}d" for kind in POOLS for rank in (1, 2, 3)))
def pool(name, type_, x, v):
    kernel, windows = (1, 1, 3)[-int(name[-2]) :], sliding_window_view(v[None], 3, 2)
    image, size = changed(x, lambda rows: rows[None]), sizes(windows).mean(-1) * name.startswith("avg")
    yield Call((image, kernel, (1,) * len(kernel)), POOLS[name[:3]](windows, type_), size=size)


@of("l2_pool2d", "lp_pool2d")
def norm_pool(name, type_, x, v):
    windows = sliding_window_view(v, 3, 1)
    if name == "l2_pool2d":
        yield Call((x, (1, 3), (1, 1)), np.sqrt(np.mean(windows**2, -1)))
    else:
        yield from (Call((x, (1, 3), (1, 1)), norms(windows, p), {"p": p}) for p in (1, 2, 16))


@of("max_pool2d_with_indices", "max_unpool2d")
def pool_with_indices(name, type_, x, v):
    places, windows = np.arange(v.size).reshape(v.shape), sliding_window_view(v, 3, 1)
    if name == "max_unpool2d":
        yield Call((x, places[::-1], (1, 1)), v[::-1])
    else:
        yield Call((x, (1, 3), (1, 1)), (windows.max(-1), places[:, :-2] + windows.argmax(-1)))


@of("resize")
def resize(name, type_, x, v):
    rows, length = v.shape
    yield Call((x, (rows, length), "nearest"), v)
    if type_ in ("i64", "u64"):
        # An error is relative to how far apart the pixels are, and these rows are close to level.
        level = np.ptp(v, 1) < 8
        x, v, rows = x[level], v[level], level.sum()
    halves, size = v[:, :-1] + v[:, 1:], sizes(v).max(1, keepdims=True)
    doubled = np.stack([2 * v[:, :-1], halves], -1).reshape(rows, -1)
    even = changed(x, lambda pixels: pixels[:, : length // 2 * 2])
    yield Call((even, (rows, length // 2), "area"), divided(halves[:, ::2], 2, type_), size=size)
    expected = divided(np.column_stack([doubled, 2 * v[:, -1]]), 2, type_)
    yield Call((x, (rows, 2 * length - 1), "bilinear", "corners"), expected, size=size)
    if type_ in FLOATS:
        # These weights are rounded.
        places = positions("center", 97, length)
        left, part = np.array([math.floor(each) for each in places]), np.array([float(each % 1) for each in places])
        expected = v[:, left] + (v[:, np.minimum(left + 1, length - 1)] - v[:, left]) * part
        yield Call((x, (rows, 97)), expected, size=size)
        yield Call((x, (rows, 1), "area"), v.mean(1, keepdims=True), size=size)


@of("crop", "crop_resize")
def crop(name, type_, x, v):
    image, v = changed(x, lambda rows: rows.T[None, None, :2]), v.T[None, :2].astype(WIDE)
    if name == "crop":
        yield Call((image, (0, 0), (0, 1)), v)
    else:
        # Pixels are blended in the result's f32.
        size = unless_it_overflows(np.abs(v).max(1), "f32")
        expected = np.stack([v[:, 0], v.mean(1), v[:, 1]], 1)[None]
        yield Call((image, np.float32([[0, 0, 1, 1]]), np.int32([0]), (1, 3)), expected, size=size)


@of("matmul", "dense", "conv1d", "conv2d", "conv3d", "conv_transpose2d", long=True)
def contraction(name, type_, x, v):
    w = changed(x, lambda rows: rows[[1, -2]])
    if type_ in QUANTIZED:
        w = w._replace(scale=2.0**-10)
    expected, size = v @ exact(w).T, np.abs(v) @ np.abs(exact(w)).T
    codes, options = None, {}
    if type_ in QUANTIZED:
        if size.max() > np.finfo(np.float32).max:
            return
        # Sums of codes are exact.
        codes, size = (float(np.float32(size.max() / 100)), 3), 0
        options = dict(zip(("out_scale", "out_zero_point"), codes, strict=True))
    else:
        # Each product may be rounded to a subnormal number.
        size = unless_it_overflows(size, type_) + v.shape[1] * WIDE(np.finfo(np.result_type("f4", x.dtype)).tiny)
    w = changed(w, np.transpose) if name in ("matmul", "conv_transpose2d") else w
    if name.startswith("conv"):
        pixel = (..., *[None] * int(name[-2]))
        x, w = (changed(each, lambda rows: rows[pixel]) for each in (x, w))
        expected, size = expected[pixel], np.asarray(size)[pixel]
    yield Call((x, w), expected, options, size, codes)


@of("dense_4bit", long=True)
def dense_4bit(name, type_, x, v):
    blocks = -(-v.shape[1] // 32)
    w = np.random.default_rng(0).integers(0, 256, (2, blocks, 16), np.uint8)
    weights = (np.stack([w & 15, w >> 4], -1).reshape(2, -1)[:, : v.shape[1]].astype(WIDE) - 8) / 8
    size = unless_it_overflows(np.abs(v) @ np.abs(weights).T, type_) + v.shape[1] * WIDE(np.finfo("f4").tiny)
    yield Call((x, w, np.full((2, blocks), 0.125, "f4")), v @ weights.T, size=size)


@of("attention", long=True)
def attention(name, type_, x, v):
    """Each row is the values of one head, all of one weight; and then its keys."""
    ones, rows = like(x, np.ones((len(v), 1, 2, 1))), x[:, None, :, None]
    shown = np.broadcast_to(v.mean(axis=1)[:, None, None, None], ones.shape)
    yield Call((ones, like(x, np.zeros(rows.shape)), rows), shown, size=sizes(v).mean(axis=1)[:, None, None, None])
    values = like(x, np.broadcast_to(np.arange(v.shape[1]) % 7, v.shape))
    weights = np.exp(v - v.max(axis=1, keepdims=True))
    shown = (weights * exact(values)).sum(axis=1) / weights.sum(axis=1)
    yield Call((ones, rows, values[:, None, :, None]), np.broadcast_to(shown[:, None, None, None], ones.shape), size=6)


@of("fft")
def fft(name, type_, x, v):
    length = 2 ** int(math.log2(v.shape[1])) // 4 * 3
    tiny = WIDE(np.finfo(np.result_type("f4", x.dtype)).tiny)
    size = unless_it_overflows(np.abs(v[:, :length]).sum(1, keepdims=True), type_) + length * tiny
    for inverse, transform in enumerate((np.fft.fft, np.fft.ifft)):
        expected = transform(v[:, :length])
        yield Call((x[:, :length], None, 1, bool(inverse)), (expected.real, expected.imag), size=size / length**inverse)


@of("fft_conv2d")
def fft_conv2d(name, type_, x, v):
    expected = (v[:, :-1] - v[:, 1:] / 2)[:, None, None]
    # The inverse transform adds up the whole spectrum before it divides.
    bound = np.abs(v).max(1)[:, None, None, None]
    size = unless_it_overflows(bound * v.shape[1] ** 2, type_) / v.shape[1] ** 2 + np.finfo(np.float32).tiny
    yield Call((x[:, None, None], np.float32([[[[1, -0.5]]]])), expected, size=size)


@of("rnn", "tanh_rnn", long=True)
def rnn(name, type_, x, v):
    # Rows of one sign and small weights keep the sums in range, and well conditioned.
    w, r, zero = like(x, np.full((1, v.shape[1]), 2.0**-17)), like(x, [[0.5]]), like(x, np.zeros((len(v), 1)))
    fed = np.abs(v) @ exact(w).T
    y = np.stack([np.tanh(fed), np.tanh(fed + np.tanh(fed) / 2)])
    yield Call((np.abs(np.stack([x, x])), w, r, zero[0], zero), (y, y[-1]), size=1)


@of("lstm")
def lstm(name, type_, x, v):
    random = np.random.default_rng(0)
    w, r, norm = (like(x, random.uniform(-1, 1, shape)) for shape in ((76, 1), (76, 19), (76,)))
    steps = x.T[:1, :, None].copy()
    yield Call((steps, w, r), plain_lstm(exact(steps), exact(w), exact(r)), size=1)
    yield Call((steps, w, r), plain_lstm(exact(steps), exact(w), exact(r), norm=exact(norm)), {"norm": norm}, 1)


@of("qlstm", long=True)
def qlstm(name, type_, x, v):
    codes = stored(x)
    tensors = {
        "x": HostTensor(codes[None], "qi8", 2.0**-8, -128),
        "w": HostTensor(codes[[1, 0, 3, 1]], "qi8", float(np.float32(0.011 / codes.shape[1])), -128),
        "r": HostTensor(codes[:4, :1], "qi8", 2.0**-8, 0),
        "h0": HostTensor(codes[:, :1], "qi8", 2.0**-7, 0),
        "c0": HostTensor(codes[:, :1].astype(np.int16) * 256, "qi16", 2.0**-14, 0),
    }
    y, h, c = test_quantized_recurrent.whole_lstm(tensors)
    for expected, scale in (((y, h, None), 2.0**-7), ((None, None, c), 2.0**-14)):
        real = tuple(None if each is None else each * scale for each in expected)
        yield Call((), real, tensors, codes=(scale, 0))


@of("nms")
def nms(name, type_, x, v):
    corners = np.random.default_rng(0).integers(-8, 8, (v.shape[1], 4)) / 8
    # A power of two for each row's size, by which the boxes are scaled exactly.
    for exponent in sorted({np.frexp(size)[1] - 1 for size in np.abs(v).max(1)}):
        boxes, scores = like(x, np.ldexp(corners, exponent)), x[-3]
        kept = test_detection.suppressed(exact(boxes), exact(scores), test_detection.THRESHOLD, 9)
        yield Call((boxes, scores, test_detection.THRESHOLD, 9), (kept + [-1] * (9 - len(kept)), len(kept)))


@of("generate_proposals")
def generate_proposals(name, type_, x, v):
    if type_ in QUANTIZED:
        scores, anchors = changed(x, lambda rows: rows[None, None, -3:-2, :6]), np.float32([[0, 0, 15, 15]])
        deltas = changed(x, lambda rows: np.full((1, 4, 1, 6), x.zero_point, rows.dtype))
        found = test_detection.proposed(
            exact(scores)[0], exact(deltas)[0], exact(anchors), (40, 99), 16, 6, 6, 2, False
        )
        options = {"threshold": test_detection.THRESHOLD, "min_size": 2}
        yield Call((scores, deltas, anchors, (40, 99)), (found[:, :4], found[:, 4], None), options)
        return
    scores, anchors = x[None, None, -3:-2, :6], like(x, [[0, 0, 15, 15]])
    for rows in (x[8:12], x[-7:-3]):
        # Growths of every size, which the operator has to bound.
        deltas = (rows[:, :6] * like(x, [[0], [0], [1], [1]]))[None, :, None]
        found = test_detection.proposed(
            exact(scores)[0], exact(deltas)[0], exact(anchors), (40, 99), 16, 6, 6, 2, False
        )
        found = np.pad(found.reshape(-1, 5), ((0, 6 - len(found)), (0, 0)))
        options = {"threshold": test_detection.THRESHOLD, "min_size": 2}
        yield Call((scores, deltas, anchors, (40, 99)), (found[:, :4], None, None), options, 99)
        yield Call((scores, deltas, anchors, (40, 99)), (None, found[:, 4], None), options)
