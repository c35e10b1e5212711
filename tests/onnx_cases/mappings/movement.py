from functools import reduce

import numpy as np

from tests.onnx_cases.adapter import maps


def per_axis(defaults, axes, values):
    """`defaults`, with `values` in place along `axes`."""
    result = list(defaults)
    for axis, value in zip(axes, values, strict=True):
        result[axis] = value
    return result


@maps("Identity")
def identity(ops, node):
    return ops.copy(*node.inputs)


@maps("ConstantOfShape")
def constant(ops, node):
    value = node.get("value", np.float32(0))
    return ops.fill(node.ints(0), value.item(), dtype=value.dtype)


@maps("Transpose")
def transpose(ops, node):
    (x,) = node.inputs
    return ops.permute(x, node.get("perm", list(reversed(range(x.ndim)))))


@maps("Reshape")
def reshape(ops, node):
    x = node.inputs[0]
    shape = [size if size or node.get("allowzero") else x.shape[axis] for axis, size in enumerate(node.ints(1))]
    return ops.reshape(x, shape)


@maps("Pad")
def pad(ops, node):
    x, pads, mode = node.inputs[0], node.ints(1), node.get("mode", "constant")
    axes = node.ints(3, range(x.ndim))
    before, after = (per_axis([0] * x.ndim, axes, side) for side in (pads[: len(axes)], pads[len(axes) :]))

    def grow(x):
        sides = ([max(amount, 0) for amount in side] for side in (before, after))
        return ops.pad(x, *sides, node.input(2, np.zeros((), x.dtype)).item(), mode)

    def trim(x):
        stop = [size + min(amount, 0) for size, amount in zip(x.shape, after, strict=True)]
        return ops.slice(x, [max(-amount, 0) for amount in before], stop) if min(pads) < 0 else x

    # A negative amount may cut into a constant, while the other modes repeat only what is left.
    return trim(grow(x)) if mode == "constant" else grow(trim(x))


@maps("Slice")
def slice_(ops, node):
    x, start, stop = node.inputs[0], node.ints(1), node.ints(2)
    axes, step = node.ints(3, range(len(start))), node.ints(4, [1] * len(start))
    return ops.slice(
        x, per_axis([0] * x.ndim, axes, start), per_axis(x.shape, axes, stop), per_axis([1] * x.ndim, axes, step)
    )


@maps("Concat")
def concat(ops, node):
    return reduce(lambda a, b: ops.concat(a, b, node.get("axis")), node.inputs)


@maps("Gather")
def gather(ops, node):
    return ops.gather(*node.inputs, node.get("axis", 0))
