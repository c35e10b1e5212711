import math

from tests.onnx_cases.adapter import maps, need


def padding(node, sizes, kernel, stride, dilation):
    """The explicit padding that `auto_pad` or `pads` asks for: all the near sides, then all the far ones."""
    if not node.get("auto_pad", "").startswith("SAME"):
        return node.get("pads", [0] * 2 * len(sizes))
    totals = [
        max((math.ceil(size / s) - 1) * s + (k - 1) * d + 1 - size, 0)
        for size, k, s, d in zip(sizes, kernel, stride, dilation, strict=True)
    ]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if node.get("auto_pad") == "SAME_UPPER" else larger + smaller


def sliding(node):
    kernel = node.get("kernel_shape")
    stride, dilation = (node.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pad = padding(node, node.inputs[0].shape[2:], kernel, stride, dilation)
    return {
        "kernel": kernel,
        "stride": stride,
        "pad": pad,
        "dilation": dilation,
        "ceil_mode": bool(node.get("ceil_mode")),
    }


def as_image(x, options):
    """A 1-D case as images of one row."""
    need(x.ndim <= 4, "an Lp pool or an unpool over three or more axes")
    if x.ndim == 4:
        return x, options
    lifted = {name: [1, *value] for name, value in options.items() if name not in ("pad", "ceil_mode")}
    before, after = options["pad"]
    return x[:, :, None], options | lifted | {"pad": [0, before, 0, after]}


def need_one_image(x):
    need(x.shape[:2] == (1, 1), "indices that count across images and channels")


@maps("AveragePool")
def average_pool(ops, node):
    (x,) = node.inputs
    options, count_pad = sliding(node), bool(node.get("count_include_pad"))
    # ONNX expects this of dilated windows alone, and ONNX Runtime gives our result instead.
    counts_overhang = count_pad and options["ceil_mode"] and max(options["dilation"]) > 1
    need(not counts_overhang, "an average that counts the overhang of `ceil_mode`")
    return getattr(ops, f"avg_pool{x.ndim - 2}d")(x, **options, count_pad=count_pad)


@maps("MaxPool")
def max_pool(ops, node):
    (x,) = node.inputs
    if len(node.output_types) == 1:
        return getattr(ops, f"max_pool{x.ndim - 2}d")(x, **sliding(node))
    need_one_image(x)
    need(not node.get("storage_order"), "indices in column-major order")
    return ops.max_pool2d_with_indices(x, **sliding(node))


@maps("LpPool")
def lp_pool(ops, node):
    x, options = as_image(node.inputs[0], sliding(node))
    y = ops.lp_pool2d(x, **options, p=node.get("p", 2))
    return y if node.inputs[0].ndim == 4 else y[:, :, 0]


@maps("MaxUnpool")
def max_unpool(ops, node):
    need_one_image(node.inputs[0])
    options = {name: value for name, value in sliding(node).items() if name in ("kernel", "stride", "pad")}
    x, options = as_image(node.inputs[0], options | ({"size": node.ints(2)[2:]} if node.ints(2) else {}))
    y = ops.max_unpool2d(x, node.inputs[1].reshape(x.shape), **options)
    return y if node.inputs[0].ndim == 4 else y[:, :, 0]


@maps("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(ops, node):
    (x,) = node.inputs
    rows = x.reshape(*x.shape[:2], 1, -1)
    if node.op_type == "GlobalAveragePool":
        y = ops.global_avg_pool2d(x if x.ndim == 4 else rows)
    elif node.op_type == "GlobalMaxPool":
        y = ops.reduce_max(rows)
    else:
        y = ops.lp_pool2d(rows, rows.shape[2:], p=node.get("p", 2))
    return y.reshape(x.shape[:2] + (1,) * (x.ndim - 2))
