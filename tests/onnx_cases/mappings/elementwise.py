from functools import reduce

import numpy as np

from opkiln_runtime.host import HostTensor
from tests.onnx_cases.adapter import maps, need

SAME_ARGUMENTS = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "PRelu": "prelu",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Not": "logical_not",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Where": "where",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Softplus": "softplus",
    "HardSwish": "hard_swish",
    "Abs": "abs",
    "Sqrt": "sqrt",
    "Exp": "exp",
    "Log": "log",
}
QUANTIZED = {"uint8": "qu8", "int8": "qi8", "int16": "qi16"}
TRUNCATION = "signed division or remainder that rounds toward zero"
FLOATS_ONLY = "integer operands for an operator that takes floats"


def is_integer(x):
    return x.dtype.kind in "iu"


@maps(*SAME_ARGUMENTS)
def same_arguments(ops, node):
    return getattr(ops, SAME_ARGUMENTS[node.op_type])(*node.inputs)


@maps("Max", "Min", "Sum")
def variadic(ops, node):
    op = getattr(ops, {"Max": "maximum", "Min": "minimum", "Sum": "add"}[node.op_type])
    return reduce(op, node.inputs) if len(node.inputs) > 1 else ops.copy(*node.inputs)


@maps("Div")
def divide(ops, node):
    a, b = node.inputs
    need(a.dtype.kind != "i", TRUNCATION)
    return ops.floor_div(a, b) if is_integer(a) else ops.div(a, b)


@maps("Mod")
def remainder(ops, node):
    need(not node.get("fmod"), TRUNCATION)
    return ops.mod(*node.inputs)


@maps("Pow")
def power(ops, node):
    need(not any(map(is_integer, node.inputs)), FLOATS_ONLY)
    return ops.power(*node.inputs)


@maps("Elu", "LeakyRelu")
def rectifier(ops, node):
    return (ops.elu if node.op_type == "Elu" else ops.leaky_relu)(*node.inputs, **node.attributes)


@maps("Gelu")
def gelu(ops, node):
    return ops.gelu(*node.inputs, approximate=node.get("approximate") == "tanh")


@maps("Swish")
def swish(ops, node):
    need(node.get("alpha", 1) == 1, "a Swish with another slope than 1")
    return ops.silu(*node.inputs)


@maps("HardSigmoid")
def hard_sigmoid(ops, node):
    return ops.clip(ops.linear(*node.inputs, node.get("alpha", 0.2), node.get("beta", 0.5)), 0.0, 1.0)


@maps("Clip")
def clip(ops, node):
    x = node.inputs[0]
    if is_integer(x):
        limits = np.iinfo(x.dtype)
        return ops.minimum(ops.maximum(x, node.input(1, limits.min)), node.input(2, limits.max))
    return ops.clip(x, float(node.input(1, -np.inf)), float(node.input(2, np.inf)))


@maps("Cast", "CastLike")
def cast(ops, node):
    return ops.cast(node.inputs[0], dtype=node.output_types[0])


def has_one_scale(node, codes):
    return node.input(1).size == 1 and codes.name in QUANTIZED


def quantization(node, codes):
    return QUANTIZED[codes.name], node.input(1).item(), node.input(2, np.zeros((), int)).item()


def by_axis(node):
    """The arguments of `quantize_linear` and `dequantize_linear`. One scale serves all of the last axis."""
    x, *parameters = map(node.input, range(3))
    if parameters[0].size > 1:
        return x, *parameters, node.get("axis", 1), node.get("block_size", 0)
    return x, *(None if each is None else np.broadcast_to(each, x.shape[-1]) for each in parameters), -1


@maps("QuantizeLinear")
def quantize(ops, node):
    codes = node.output_types[0]
    if not has_one_scale(node, codes):
        return ops.quantize_linear(*by_axis(node), dtype=codes)
    type_, scale, zero_point = quantization(node, codes)
    return ops.quantize(node.inputs[0], out_scale=scale, out_zero_point=zero_point, dtype=type_)


@maps("DequantizeLinear")
def dequantize(ops, node):
    codes = node.inputs[0]
    if not has_one_scale(node, codes.dtype):
        return ops.dequantize_linear(*by_axis(node))
    return ops.dequantize(HostTensor(codes, *quantization(node, codes.dtype)), dtype=node.output_types[0])
