import functools
import itertools
from dataclasses import replace

import numpy as np

from opkiln_runtime.host import HostTensor
from tests.onnx_cases.adapter import maps, need
from tests.onnx_cases.mappings.elementwise import QUANTIZED
from tests.onnx_cases.mappings.pooling import padding
from tests.ops.expecting import stored


@maps("MatMul")
def matmul(ops, node):
    return ops.matmul(*node.inputs)


@maps("Gemm")
def gemm(ops, node):
    a, b, c = map(node.input, range(3))
    w = b if node.get("transB") else b.T
    y = ops.dense(a.mT if node.get("transA") else a, w, activation="linear", alpha=node.get("alpha", 1.0))
    return y if c is None else ops.add(y, ops.linear(c, node.get("beta", 1.0)))


def sliding(node):
    """The options that all convolutions have."""
    _, _, stride, dilation = geometry(node)
    return {"stride": stride, "dilation": dilation, "groups": node.get("group", 1)}


def geometry(node):
    """The image's sizes, and the kernel, stride and dilation along each."""
    x, w = node.inputs[:2]
    steps = (node.get(name, [1] * (x.ndim - 2)) for name in ("strides", "dilations"))
    return x.shape[2:], w.shape[2:], *steps


def convolution(ops, node, x, w, bias=None, **more):
    node = replace(node, inputs=tuple(map(stored, (x, w))))
    operator, options = getattr(ops, f"conv{node.inputs[0].ndim - 2}d"), sliding(node)
    return operator(x, w, bias, pad=padding(node, *geometry(node)), **options, **more)


@maps("Conv")
def conv(ops, node):
    return convolution(ops, node, *node.inputs)


def with_scale(codes, scale, zero_point):
    return HostTensor(codes, QUANTIZED[codes.dtype.name], float(scale.item()), zero_point.item())


def quantized_operands(node):
    """The two operands of a QLinear node, and the options for the weights' scales and for the result."""
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point = node.inputs[:8]
    need(len(np.unique(w_zero_point)) == 1, "a zero point for each channel of quantized weights")
    options = {"out_scale": float(y_scale.item()), "out_zero_point": y_zero_point.item()}
    if w_scale.size > 1:
        w_scale, options["w_scale"] = np.float32(1), w_scale
    return with_scale(x, x_scale, x_zero_point), with_scale(w, w_scale, w_zero_point.flat[0]), options


@maps("QLinearMatMul")
def quantized_matmul(ops, node):
    a, b, options = quantized_operands(node)
    return ops.matmul(a, b, **options)


@maps("QLinearConv")
def quantized_conv(ops, node):
    x, w, options = quantized_operands(node)
    return convolution(ops, node, x, w, node.input(8), **options)


def steps(ops, codes, zero_point, axis):
    """Codes less their zero points, as `f64`, in which their products add up exactly."""
    shape = codes.shape[axis]
    zero_points = None if zero_point is None else np.broadcast_to(zero_point, shape)
    return ops.dequantize_linear(codes, np.ones(shape), zero_points, axis)


@maps("MatMulInteger")
def integer_matmul(ops, node):
    a, b = steps(ops, node.input(0), node.input(2), -2), steps(ops, node.input(1), node.input(3), -1)
    return ops.cast(ops.matmul(a, b), dtype="i32")


@maps("ConvInteger")
def integer_conv(ops, node):
    x, w = steps(ops, node.input(0), node.input(2), 1), steps(ops, node.input(1), node.input(3), 0)
    return ops.cast(convolution(ops, node, x, w), dtype="i32")


@maps("ConvTranspose")
def conv_transpose(ops, node):
    sizes, kernel, stride, dilation = map(np.array, geometry(node))
    pad, extra = node.get("pads", [0] * 2 * len(sizes)), np.array(node.get("output_padding", 0 * sizes))
    wanted = node.get("output_shape", sizes * stride if node.get("auto_pad", "").startswith("SAME") else None)
    if wanted is not None:
        surplus = (sizes - 1) * stride + (kernel - 1) * dilation + 1 + extra - wanted
        extra, surplus = extra - surplus.clip(max=0), surplus.clip(min=0)
        smaller, larger = (surplus // 2).tolist(), (surplus - surplus // 2).tolist()
        pad = smaller + larger if node.get("auto_pad") == "SAME_UPPER" else larger + smaller
    x, w, options = *node.inputs[:2], sliding(node) | {"output_pad": extra.tolist()}
    need(x.ndim <= 4, "a transposed convolution over three or more axes")
    if x.ndim == 4:
        return ops.conv_transpose2d(x, w, node.input(2), pad=pad, **options)
    # A 1-D case runs as images of one row.
    options |= {name: [first, *options[name]] for name, first in (("stride", 1), ("dilation", 1), ("output_pad", 0))}
    return ops.conv_transpose2d(x[:, :, None], w[:, :, None], node.input(2), pad=[0, pad[0], 0, pad[1]], **options)[
        :, :, 0
    ]


def recurrence(ops, node, layer):
    """Runs `layer(x, w, r, bias, *the other inputs, reverse)` in each direction, and gives the outputs asked for."""
    need(not node.attributes.keys() & {"activations", "clip", "input_forget"}, "other activations in a recurrence")
    batchwise = node.get("layout")
    x, w, r, bias, lengths, h0, c0, peephole = map(node.input, range(8))
    x, h0, c0 = (each.swapaxes(0, 1) if batchwise and each is not None else each for each in (x, h0, c0))
    need(lengths is None or (lengths == len(x)).all(), "sequences of several lengths")
    if bias is not None:
        bias = ops.add(*np.split(bias, 2, axis=1))
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        node.get("direction", "forward")
    ]
    results = [
        layer(x, *(None if each is None else each[d] for each in (w, r, bias, h0, c0, peephole)), reverse)
        for d, reverse in enumerate(directions)
    ]
    y, *states = (
        functools.reduce(ops.concat, (each[None] for each in outputs)) for outputs in zip(*results, strict=True)
    )
    if batchwise:
        outputs = y.transpose(2, 1, 0, 3), *(state.swapaxes(0, 1) for state in states)
    else:
        outputs = y.swapaxes(0, 1), *states
    # The cases that leave out the first output ask for the last state, or for every state.
    count = len(node.output_types)
    return outputs[:count] if batchwise else outputs[1 : 1 + count]


@maps("RNN")
def rnn(ops, node):
    return recurrence(ops, node, lambda x, w, r, bias, h0, _, __, reverse: ops.rnn(x, w, r, bias, h0, reverse))


@maps("LSTM")
def lstm(ops, node):
    def restacked(stack, order):
        """ONNX stacks the input, output, forget and cell gate."""
        rows = np.arange(len(order) * node.get("hidden_size")).reshape(len(order), -1)[order]
        return None if stack is None else ops.gather(stack, rows.ravel())

    def layer(x, w, r, bias, h0, c0, peephole, reverse):
        stacks = (restacked(stack, [0, 2, 3, 1]) for stack in (w, r, bias))
        return ops.lstm(x, *stacks, h0, c0, restacked(peephole, [0, 2, 1]), reverse=reverse)

    return recurrence(ops, node, layer)


@maps("TopK")
def top_k(ops, node):
    return tuple(ops.top_k(node.inputs[0], node.inputs[1].item(), node.get("axis", -1), bool(node.get("largest", 1))))


@maps("NonMaxSuppression")
def non_max_suppression(ops, node):
    boxes, scores = node.inputs[:2]
    limit, threshold, floor = (each.item() for each in node.inputs[2:])
    if node.get("center_point_box"):
        centres, halves = boxes[..., :2], ops.linear(boxes[..., 2:], 0.5)
        boxes = ops.concat(ops.sub(centres, halves), ops.add(centres, halves), -1)
    selected = []
    for image, kind in itertools.product(*map(range, scores.shape[:2])):
        indices, count = ops.nms(boxes[image], scores[image, kind], threshold, limit, floor)
        selected += [(image, kind, index) for index in indices[:count]]
    return np.array(selected, np.int64)
