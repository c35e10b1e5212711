import numpy as np

from tests.onnx_cases.adapter import maps, need


@maps("BatchNormalization")
def batch_norm(ops, node):
    need(not node.get("training_mode"), "running statistics for training")
    x, gamma, beta, mean, var = node.inputs
    return ops.batch_norm(x, mean, var, gamma, beta, node.get("epsilon", 1e-5))


def as_rows(node):
    """x with its normalised axes as one, and the other inputs to match."""
    x, *affine = node.inputs
    axis = node.get("axis", -1)
    return x.reshape(*x.shape[:axis], -1), *(np.broadcast_to(each, x.shape[axis:]).ravel() for each in affine)


@maps("LayerNormalization")
def layer_norm(ops, node):
    shape, eps = node.inputs[0].shape, node.get("epsilon", 1e-5)
    rows, *affine = as_rows(node)
    kept = rows.shape[:-1] + (1,) * (len(shape) - rows.ndim + 1)
    statistics = [each.reshape(kept) for each in ops.layer_norm_stats(rows, eps)]
    return (ops.layer_norm(rows, *affine, eps=eps).reshape(shape), *statistics)[: len(node.output_types)]


@maps("RMSNormalization")
def rms_norm(ops, node):
    return ops.rms_norm(*as_rows(node), eps=node.get("epsilon", 1e-5)).reshape(node.inputs[0].shape)


@maps("GroupNormalization", "InstanceNormalization")
def group_norm(ops, node):
    x, weight, bias = node.inputs
    return ops.group_norm(x, node.get("num_groups", x.shape[1]), weight, bias, node.get("epsilon", 1e-5))


@maps("MeanVarianceNormalization")
def mean_variance_norm(ops, node):
    # ONNX adds its epsilon to the standard deviation. The default, 1e-9, only serves to keep 0 / 0 away.
    need(node.get("epsilon") is None, "an epsilon that is added to the standard deviation")
    (x,) = node.inputs
    axes = node.get("axes", [0, 2, 3])
    last = range(-len(axes), 0)
    moved = np.moveaxis(x, axes, last)
    y = ops.mean_std_norm(moved.reshape(*moved.shape[: -len(axes)], -1), eps=1e-18)
    return np.moveaxis(y.reshape(moved.shape), last, axes)


@maps("LpNormalization")
def lp_norm(ops, node):
    return ops.lp_norm(*node.inputs, **node.attributes)


@maps("LRN")
def lrn(ops, node):
    options = {"kappa" if name == "bias" else name: value for name, value in node.attributes.items()}
    return ops.lrn(*node.inputs, **options)
