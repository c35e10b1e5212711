"""Matrix products and convolutions, beside torch and ONNX Runtime."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from benchmarks.workloads.workload import Job, Workload, normal, specs
from opkiln import ops

# The widest layer of Llama 3 8B.
OUTPUTS, INPUTS = 14336, 4096
BLOCK = 32
TOLERANCE = 1e-4


def _onnx(op_type: str, x: Any, constants: Mapping[str, Any], result: Any, **attributes: Any) -> Callable[[], Any]:
    """One node of ONNX Runtime, whose inputs are x and then the constants. None leaves one out."""
    names = ["x", *(name if value is not None else "" for name, value in constants.items())]
    given, made = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, dtype, shape in (("x", x.dtype, x.shape), ("y", result, None))
    )
    weights = [numpy_helper.from_array(np.asarray(constants[name]), name) for name in names[1:] if name]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, ["y"], **attributes)], op_type, [given], [made], weights
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def matmul_n_bits(x: Any, w: Any, scales: Any, zero_points: Any = None, bias: Any = None) -> Callable[[], Any]:
    """ONNX Runtime's product with weights of 4 bits. It keeps x in `f32`."""
    constants = {"w": w, "scales": scales, "zero_points": zero_points, "groups": None, "bias": bias}
    sizes = {"K": x.shape[-1], "N": len(w), "bits": 4, "block_size": 2 * w.shape[-1]}
    return _onnx("MatMulNBits", x, constants, np.float32, domain="com.microsoft", **sizes)


def _codes(dtype: Any, *shape: int) -> Any:
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def _torch(function: Callable[..., Any], *arrays: Any, **options: Any) -> dict[str, Callable[[], Any]]:
    return {"torch": partial(function, *map(torch.from_numpy, arrays), **options)}


def _matmul(rows: int, depth: int, columns: int) -> Job:
    a, b = normal(rows, depth), normal(depth, columns, seed=1)
    return Job(ops.matmul, {"a": a, "b": b}, _torch(torch.matmul, a, b, out=torch.empty(rows, columns)), TOLERANCE)


def _dense(rows: int, outputs: int = OUTPUTS, inputs: int = INPUTS) -> Job:
    x, w = normal(rows, inputs), normal(outputs, inputs, seed=1)
    return Job(ops.dense, {"x": x, "w": w}, _torch(functional.linear, x, w), TOLERANCE)


def _mixed(dtype: Any) -> Job:
    x, w = normal(1, INPUTS), normal(OUTPUTS, INPUTS).astype(dtype)
    peers = {"NumPy": lambda: x @ w.astype(np.float32).T}
    return Job(specs("language_model").wmix, {"x": x, "w": w}, peers, TOLERANCE)


def _bytes(outputs: int = OUTPUTS, inputs: int = INPUTS) -> Job:
    x, w, scale = normal(1, inputs), _codes(np.int8, outputs, inputs), normal(outputs)
    peers = {"NumPy": lambda: x @ w.astype(np.float32).T * scale}
    return Job(specs("language_model").w8, {"x": x, "w": w, "scale": scale}, peers, TOLERANCE)


def _nibbles(name: str, rows: int, outputs: int = OUTPUTS, inputs: int = INPUTS, beside_floats: bool = False) -> Job:
    x, w = normal(rows, inputs), _codes(np.uint8, outputs, inputs // BLOCK, BLOCK // 2)
    scale = normal(outputs, inputs // BLOCK).astype(np.float16)
    reference = matmul_n_bits(x, w, scale.astype(np.float32))
    if name == "dense_4bit":
        op, arguments = ops.dense_4bit, {"x": x, "w": w, "scales": scale.astype(np.float32)}
    elif name == "w4":
        op, arguments = specs("language_model").w4, {"x": x, "w": w.reshape(outputs, -1), "scale": scale}
    else:
        # A byte of this layout has the weights of elements j and j + 16.
        halves = x.reshape(rows, -1, BLOCK // 2, 2).swapaxes(2, 3).reshape(rows, -1, BLOCK)
        op, arguments = specs("language_model").w4b, {"x": halves, "w": w, "scale": scale}
    peers = _dense(rows).peers if beside_floats else {"ONNX Runtime": reference}
    return Job(op, arguments, peers, TOLERANCE, reference)


def _quantized(side: int) -> Job:
    # ONNX Runtime's products saturate on AVX2 unless the weights keep to 7 bits.
    x, w, step = _codes(np.uint8, side, side), _codes(np.int8, side, side) >> 1, np.float32(1 / 64)
    scales = {"x_scale": step, "x_zero_point": np.uint8(120), "w": w.T, "w_scale": step, "w_zero_point": np.int8(0)}
    peer = _onnx("QLinearMatMul", x, scales | {"y_scale": np.float32(1), "y_zero_point": np.uint8(128)}, np.uint8)
    quantization = {name: {"scale": float(step), "zero_point": zero} for name, zero in (("x", 120), ("w", 0))}
    arguments = {"x": x, "w": w, "out_scale": 1.0, "out_zero_point": 128}
    return Job(ops.dense, arguments, {"ONNX Runtime": peer}, 1 / 200, quantization=quantization)


def _gated(rows: int, outputs: int, inputs: int) -> Job:
    x, w = normal(rows, inputs), normal(2, outputs, inputs)

    def gated(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return functional.gelu(functional.linear(x, w[0])) * functional.linear(x, w[1])

    return Job(specs("language_model").geglu, {"x": x, "w": w}, _torch(gated, x, w), TOLERANCE)


def _distances(name: str, power: int) -> Job:
    a, b = normal(1024, 256), normal(1024, 256, seed=1)
    peers = _torch(torch.cdist, a, b, p=power, compute_mode="donot_use_mm_for_euclid_dist")
    return Job(getattr(specs("contractions"), name), {"a": a, "b": b}, peers, TOLERANCE)


def _convolution(name: str, layout: str, image: tuple[int, ...], filters: tuple[int, ...], **options: int) -> Job:
    x, w, axes = normal(*image), normal(*filters), len(image) - 2
    tensors = [torch.from_numpy(each) for each in (x, w)]
    if layout == "NHWC":
        tensors = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in tensors]
        x = tensors[0].movedim(1, -1).numpy()

    def peer() -> Any:
        y = getattr(functional, name)(*tensors, padding=1, **options)
        return y.movedim(1, -1) if layout == "NHWC" else y

    arguments = {"x": x, "w": w, "pad": (1,) * 2 * axes, "layout": layout, **options}
    return Job(getattr(ops, name), arguments, {"torch": peer}, TOLERANCE)


def _depthwise_codes() -> Job:
    x, w = _codes(np.int8, 8, 56, 56, 128), _codes(np.int8, 3, 3, 128)
    bias, multiplier, shift = (np.full(128, value, np.int32) for value in (100, 1 << 30, 7))
    arguments = {"x": x, "w": w, "bias": bias, "multiplier": multiplier, "shift": shift}
    one, zero, filters = np.float32(1), np.int8(0), w.transpose(2, 0, 1)[:, None]
    constants = {"x_scale": one, "x_zero_point": np.uint8(128), "w": filters, "w_scale": one, "w_zero_point": zero}
    constants |= {"y_scale": np.float32(256), "y_zero_point": np.uint8(128), "bias": bias}
    options = {"domain": "com.microsoft", "channels_last": 1, "group": 128, "pads": [1] * 4}
    peer = _onnx("QLinearConv", x.view(np.uint8) ^ 128, constants, np.uint8, **options)
    quantization = {"x": {"scale": 1.0, "zero_point": 0}}
    return Job(specs("vision").depthwise, arguments, {"ONNX Runtime": peer}, 0.01, lambda: peer() - 128.0, quantization)


def _products() -> Iterator[Workload]:
    for sizes in ((4096, 4096, 4096), (1024, 1024, 1024), (1001, 1003, 997)):
        yield Workload("`matmul`, {:,} x {:,} x {:,}".format(*sizes), partial(_matmul, *sizes), 1.0)
    yield Workload("`matmul`, a long sum, 16 x 1,048,576 x 16", partial(_matmul, 16, 1 << 20, 16), 1.0)
    yield Workload("`dense`, 512 rows against 3,072 x 768", partial(_dense, 512, 3072, 768), 1.0)
    for rows in (1, 4, 16, 64):
        yield Workload(f"`dense`, {rows} against 14,336 x 4,096", partial(_dense, rows), 1.0)
    yield Workload("`dense`, 8 bits, 1,024 cubed", partial(_quantized, 1024), 0.7)
    yield Workload("`geglu`, 512 rows against 2 x 2,048 x 1,024", partial(_gated, 512, 2048, 1024), 0.9)
    yield Workload("`geglu`, 1 row against 2 x 8,192 x 2,048", partial(_gated, 1, 8192, 2048), 0.9)
    for name, power in (("manhattan", 1), ("euclidean", 2)):
        yield Workload(f"`{name}` distances, 1,024 x 256 x 1,024", partial(_distances, name, power), 1.0)


def _narrow_weights() -> Iterator[Workload]:
    for name, dtype in (("f16", np.float16), ("bf16", ml_dtypes.bfloat16)):
        yield Workload(f"`wmix`, `{name}` weights, 1 row", partial(_mixed, dtype), 0.8, against_copy=True)
    yield Workload("`w8`, 1 row", _bytes, 0.8, against_copy=True)
    for name in ("w4", "w4b", "dense_4bit"):
        yield Workload(f"`{name}` beside `f32` weights", partial(_nibbles, name, 1, beside_floats=True), 3.0)
        for rows in (1, 64):
            yield Workload(f"`{name}`, {rows} against 14,336 x 4,096", partial(_nibbles, name, rows), 0.8)


def _convolutions() -> Iterator[Workload]:
    for layout in ("NCHW", "NHWC"):

        def row(label: str, name: str, goal: float, *shapes: Any, layout: str = layout, **options: int) -> Workload:
            return Workload(
                f"`{name}`, {label}, {layout}", partial(_convolution, name, layout, *shapes, **options), goal
            )

        for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
            image = (8, channels, side, side)
            yield row(f"3x3, {channels} channels", "conv2d", 0.9, image, (channels, channels, 3, 3))
        for channels, side, stride in ((128, 56, 1), (128, 56, 2), (512, 14, 1)):
            label, image = f"depthwise, {channels} channels, stride {stride}", (8, channels, side, side)
            yield row(label, "conv2d", 0.8, image, (channels, 1, 3, 3), groups=channels, stride=stride)
        yield row("32 groups of 8", "conv2d", 0.8, (8, 256, 28, 28), (256, 8, 3, 3), groups=32)
        yield row("4x4, stride 2", "conv_transpose2d", 0.8, (8, 128, 32, 32), (128, 64, 4, 4), stride=2)
        yield row("3x3x3", "conv3d", 0.8, (2, 32, 16, 32, 32), (32, 32, 3, 3, 3))
    yield Workload("`depthwise`, 8 bits", _depthwise_codes, 0.8)


def workloads(gpu: bool) -> list[Workload]:
    if not gpu:
        return [*_products(), *_narrow_weights(), *_convolutions()]
    # Its other products are in `halves`. This layer, of Llama 3 70B, is larger than its cache.
    jobs = {"w8": _bytes, **{name: partial(_nibbles, name, 1) for name in ("w4", "w4b", "dense_4bit")}}
    return [
        Workload(f"`{name}`, 1 against 28,672 x 8,192", partial(job, 28672, 8192), 0.7, against_copy=True)
        for name, job in jobs.items()
    ]
