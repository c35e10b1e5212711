import functools
import itertools

import numpy as np

from tests.onnx_cases.adapter import maps, need
from tests.onnx_cases.mappings.pooling import padding


@maps("MatMul")
def matmul(ops, node):
    return ops.matmul(*node.inputs)


@maps("Gemm")
def gemm(ops, node):
    a, b, c = map(node.input, range(3))
    w = b if node.get("transB") else b.T
    y = ops.dense(a.mT if node.get("transA") else a, w, activation="linear", alpha=node.get("alpha", 1.0))
    return y if c is None else ops.add(y, ops.linear(c, node.get("beta", 1.0)))


def convolution(operator, node, pad, **extras):
    """A 1-D case runs as images of one row."""
    x, w = node.inputs[:2]
    need(x.ndim <= 4, "a convolution over three or more axes")
    lifted = 4 - x.ndim
    options = {"stride": node.get("strides", []), "dilation": node.get("dilations", [])}
    options = {name: [1, 1, *value][-2:] for name, value in options.items()}
    options |= {name: [0, *value][-2:] for name, value in extras.items()}
    if lifted:
        x, w, pad = x[:, :, None], w[:, :, None], [0, pad[0], 0, pad[1]]
    y = operator(x, w, node.input(2), pad=pad, groups=node.get("group", 1), **options)
    return y[:, :, 0] if lifted else y


def geometry(node):
    """The image's sizes, and the kernel, stride and dilation along each."""
    x, w = node.inputs[:2]
    steps = (node.get(name, [1] * (x.ndim - 2)) for name in ("strides", "dilations"))
    return x.shape[2:], w.shape[2:], *steps


@maps("Conv")
def conv(ops, node):
    return convolution(ops.conv2d, node, padding(node, *geometry(node)))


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
    return convolution(ops.conv_transpose2d, node, pad, output_pad=extra.tolist())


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
