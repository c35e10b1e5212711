import math

import numpy as np

from tests.onnx_cases.adapter import maps, need
from tests.onnx_cases.mappings.movement import per_axis

METHODS = {"nearest": "nearest", "linear": "bilinear"}
NEAREST = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"}
# The two variants of "half_pixel" differ from it only for a length of 1, or for a scale that gives no whole size.
SAMPLINGS = {
    "half_pixel": "center",
    "half_pixel_symmetric": "center",
    "pytorch_half_pixel": "center",
    "asymmetric": "top_left",
    "align_corners": "corners",
}


def resized_shape(node, scales):
    shape = node.inputs[0].shape
    axes, sizes = node.get("axes", range(len(shape))), node.ints(3)
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch":
        ratios = [size / shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
    if scales:
        sizes = [shape[axis] * scale for axis, scale in zip(axes, scales, strict=True)]
        need(all(size == math.floor(size) for size in sizes), "a scale that gives no whole size")
    result = per_axis(shape, axes, map(int, sizes))
    need(len(shape) == 4 and result[:2] == list(shape[:2]), "resizing other axes than rows and columns")
    return result


def crop_and_resize(ops, node, size):
    x, roi = node.inputs[:2]
    axes = node.get("axes", range(x.ndim))
    start, end = (per_axis([side] * x.ndim, axes, half) for side, half in enumerate(roi.reshape(2, -1)))
    boxes, batch = np.float32([start[2:] + end[2:]] * len(x)), np.arange(len(x), dtype=np.int32)
    method, outside = METHODS[node.get("mode", "nearest")], node.get("extrapolation_value", 0.0)
    return ops.crop_resize(x.transpose(0, 2, 3, 1), boxes, batch, size, method, outside).transpose(0, 3, 1, 2)


@maps("Resize")
def resize(ops, node):
    mode, coordinates = node.get("mode", "nearest"), node.get("coordinate_transformation_mode", "half_pixel")
    need(mode in METHODS and not node.get("antialias"), "cubic or antialiased resampling")
    size = resized_shape(node, node.ints(2))[2:]
    if coordinates == "tf_crop_and_resize":
        return crop_and_resize(ops, node, size)
    need(
        coordinates != "pytorch_half_pixel" or 1 not in size,
        "centre sampling that takes the first pixel for a length of 1",
    )
    nearest = NEAREST[node.get("nearest_mode", "round_prefer_floor")]
    return ops.resize(node.inputs[0], size, METHODS[mode], SAMPLINGS[coordinates], nearest=nearest)


@maps("Upsample")
def upsample(ops, node):
    return ops.resize(node.inputs[0], resized_shape(node, node.ints(1))[2:], METHODS[node.get("mode")], "top_left")
