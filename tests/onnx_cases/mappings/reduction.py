from tests.onnx_cases.adapter import maps, need

REDUCTIONS = {
    "ReduceSum": "reduce_sum",
    "ReduceMean": "reduce_mean",
    "ReduceMax": "reduce_max",
    "ReduceMin": "reduce_min",
}


@maps("Softmax", "LogSoftmax")
def softmax(ops, node):
    return (ops.softmax if node.op_type == "Softmax" else ops.log_softmax)(*node.inputs, node.get("axis", -1))


@maps(*REDUCTIONS)
def reduction(ops, node):
    x = node.inputs[0]
    need(x.dtype != bool, "the largest or smallest of truth values")
    axes = node.ints(1, node.get("axes"))
    if not axes and node.get("noop_with_empty_axes"):
        return ops.copy(x)
    for axis in sorted((axis % x.ndim for axis in axes or range(x.ndim)), reverse=True):
        x = getattr(ops, REDUCTIONS[node.op_type])(x, axis, keepdims=bool(node.get("keepdims", 1)))
    return x


@maps("ArgMax", "ArgMin")
def position(ops, node):
    options = {"keepdims": bool(node.get("keepdims", 1)), "last": bool(node.get("select_last_index"))}
    return getattr(ops, node.op_type.lower())(*node.inputs, node.get("axis", 0), **options)


@maps("CumSum")
def cumsum(ops, node):
    x, axis, exclusive = node.inputs[0], node.ints(1), bool(node.get("exclusive"))
    if node.get("reverse"):
        return ops.flip(ops.cumsum(ops.flip(x, axis), axis, exclusive), axis)
    return ops.cumsum(x, axis, exclusive)
