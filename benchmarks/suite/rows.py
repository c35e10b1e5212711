"""The suite's rows. They were fixed before any tuning: add rows, but never change or drop one to meet a goal.

Shapes are those for a CPU, about 2^24 elements each.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.suite.row import Kind, Random, Row, takes_out

ELEMENTS = 1 << 24


def all_rows() -> list[Row]:
    families = (softmaxes, pools, maps, permutes, images, norms, reductions, fused, contractions)
    return [row for family in families for row in family()]


def rows_of(length: int) -> Random:
    return Random((ELEMENTS // length, length))


def weight(*shape: int, low: float = -1.0, high: float = 1.0) -> Random:
    return Random(shape, low, high, grows=None)


def kind_of(length: int) -> Kind:
    """Rows are aligned if each starts on a 128-byte boundary in f32."""
    return "aligned" if length % 32 == 0 else "awkward"


def softmax(op: str, name: str, x: Random, axis: int, kind: Kind) -> Row:
    # The public functions take `out` only by copying to it.
    function, node = (torch._softmax, "Softmax") if op == "softmax" else (torch._log_softmax, "LogSoftmax")
    return Row(
        f"{op} {name}",
        op,
        {"x": x},
        lambda x, out=None: function(x, axis, False, out=out),
        f"y = {node}<axis={axis}>(x)",
        {"axis": axis},
        kind,
    )


def softmaxes() -> Iterator[Row]:
    other_types = {("softmax", 4096): ["f16"], ("softmax", 1000): ["qu8"], ("log_softmax", 50257): ["f16"]}
    for op in ("softmax", "log_softmax"):
        for length in (7, 128, 1000, 4096, 4097, 50257):
            row = softmax(op, f"rows of {length}", rows_of(length), -1, kind_of(length))
            yield from row.also(*other_types.get((op, length), []))
        yield replace(softmax(op, "one row of 2^24", Random((ELEMENTS,)), -1, "awkward"), fixed=True)
        yield softmax(op, "middle axis", Random((12, 21, 256, 256)), 1, "aligned")


def in_layout(row: Row, layout: str) -> Row:
    """An image row, which is written for NCHW, in either layout."""
    row = replace(row, name=f"{row.name} {layout}")
    if layout == "NCHW":
        return row
    assert not callable(row.arguments)
    n, c, h, w = row.tensors["x"].shape
    function = row.torch
    graph = row.onnx.replace("(x", "(planes").replace("y = ", "result = ")

    def channels_last(x: Tensor, out: Tensor | None = None) -> Tensor:
        planes = x.permute(0, 3, 1, 2)
        result = function(planes) if out is None else function(planes, out=out.permute(0, 3, 1, 2))
        return result.permute(0, 2, 3, 1).contiguous()

    return replace(
        row,
        tensors={"x": Random((n, h, w, c))},
        torch=channels_last if takes_out(function) else lambda x: channels_last(x),
        onnx=f"planes = Transpose<perm=[0,3,1,2]>(x) {graph} y = Transpose<perm=[0,2,3,1]>(result)",
        arguments={**row.arguments, "layout": "NHWC"},
    )


def pool(reduction: str, kernel: int, stride: int, pad: int) -> Row:
    def largest(x: Tensor) -> Tensor:
        return functional.max_pool2d(x, kernel, stride, pad)

    def average(x: Tensor, out: Tensor | None = None) -> Tensor:
        return functional.avg_pool2d(x, kernel, stride, pad, count_include_pad=False, out=out)

    function, node = (largest, "MaxPool") if reduction == "max" else (average, "AveragePool")
    return Row(
        f"{reduction} pool {kernel}x{kernel} stride {stride}",
        f"{reduction}_pool2d",
        {"x": Random((20, 64, 112, 112))},
        function,
        f"y = {node}<kernel_shape={[kernel] * 2}, strides={[stride] * 2}, pads={[pad] * 4}>(x)",
        {"kernel": (kernel, kernel), "stride": (stride, stride), "pad": (pad,) * 4},
    )


def pools() -> Iterator[Row]:
    whole = Row(
        "global avg pool",
        "global_avg_pool2d",
        {"x": Random((160, 2048, 7, 7))},
        lambda x, out=None: torch.mean(x, (2, 3), keepdim=True, out=out),
        "y = GlobalAveragePool(x)",
    )
    for layout in ("NCHW", "NHWC"):
        yield in_layout(pool("max", 2, 2, 0), layout)
        yield from in_layout(pool("max", 3, 2, 1), layout).also(*(["f16", "qu8"] if layout == "NHWC" else []))
        yield in_layout(pool("avg", 2, 2, 0), layout)
        yield in_layout(pool("avg", 3, 1, 1), layout)
        yield in_layout(replace(whole, kind="awkward" if layout == "NCHW" else "aligned"), layout)


def add(name: str, a: Random, b: Random, kind: Kind = "aligned") -> Row:
    return Row(
        f"add {name}",
        "add",
        {"a": a, "b": b},
        lambda a, b, out=None: torch.add(a, b, out=out),
        "y = Add(a, b)",
        kind=kind,
    )


def maps() -> Iterator[Row]:
    x = rows_of(4096)
    yield from add("same shape", x, x).also("f16", "qu8")
    yield add("bias", rows_of(768), weight(768))
    yield add("row by column", Random((4096, 1)), weight(1, 4096))
    yield add("odd offsets", Random((ELEMENTS - 1,), offset=1), Random((ELEMENTS - 1,), offset=3), "awkward")
    gelu = Row("gelu", "gelu", {"x": x}, lambda x, out=None: functional.gelu(x, out=out), "y = Gelu(x)")
    yield from gelu.also("f16")
    yield from Row("tanh", "tanh", {"x": x}, lambda x, out=None: torch.tanh(x, out=out), "y = Tanh(x)").also("qu8")


def copied(view: Tensor, out: Tensor | None) -> Tensor:
    return view.contiguous() if out is None else out.copy_(view)


def permute(name: str, shape: tuple[int, ...], order: tuple[int, ...], kind: Kind = "aligned") -> Row:
    return Row(
        f"permute {name}",
        "permute",
        {"x": Random(shape)},
        lambda x, out=None: copied(x.permute(order), out),
        f"y = Transpose<perm={list(order)}>(x)",
        {"order": order},
        kind,
        on_codes=True,
    )


def permutes() -> Iterator[Row]:
    yield from permute("2-D", (4096, 4096), (1, 0)).also("f16")
    yield permute("NCHW to NHWC, 3 channels", (112, 3, 224, 224), (0, 2, 3, 1), "awkward")
    yield from permute("NCHW to NHWC, 64 channels", (84, 64, 56, 56), (0, 2, 3, 1)).also("qu8")
    yield permute("attention heads", (42, 512, 12, 64), (0, 2, 1, 3))


def crop_and_resize(x: Tensor, boxes: Tensor, batch: Tensor) -> Tensor:
    """Samples 14x14 points in each box. There is one image, so `batch` is all 0."""
    steps = torch.linspace(0, 1, 14, dtype=x.dtype, device=x.device)
    top, left, bottom, right = (2 * boxes - 1)[:, :, None, None].unbind(1)
    columns, rows = torch.broadcast_tensors(left + (right - left) * steps, top + (bottom - top) * steps[:, None])
    grid = torch.stack([columns, rows], -1).reshape(1, -1, 14, 2)
    samples = functional.grid_sample(x.permute(0, 3, 1, 2), grid, align_corners=True)
    return samples.permute(0, 2, 3, 1).contiguous().view(-1, 14, 14, x.shape[3])


def resize(method: str) -> Row:
    mode, onnx_mode = ("bilinear", "linear") if method == "bilinear" else ("nearest-exact", "nearest")
    return Row(
        f"resize {method} 2x",
        "resize",
        {"x": Random((20, 64, 56, 56))},
        lambda x: functional.interpolate(x, (112, 112), mode=mode),
        f'factors = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>() y = Resize<mode="{onnx_mode}">(x, , factors)',
        {"size": (112, 112), "method": method},
        on_codes=method == "nearest",
    )


def images() -> Iterator[Row]:
    yield from Row(
        "pad by 1",
        "pad",
        {"x": Random((84, 64, 56, 56))},
        lambda x: functional.pad(x, (1, 1, 1, 1)),
        "pads = Constant<value_ints=[0,0,1,1,0,0,1,1]>() y = Pad(x, pads)",
        {"before": (0, 0, 1, 1), "after": (0, 0, 1, 1)},
        "awkward",
    ).also("f16")
    yield from Row(
        "crop 3 channels",
        "crop",
        {"x": Random((1, 1440, 3840, 3), grows=1)},
        lambda x, out=None: copied(x[0, 5:-5, 5:-5], out),
        """starts = Constant<value_ints=[5,5]>() ends = Constant<value_ints=[-5,-5]>()
        axes = Constant<value_ints=[1,2]>() first = Constant<value_ints=[0]>()
        box = Slice(x, starts, ends, axes) image = Squeeze(box, first) y = Cast<to=1>(image)""",
        lambda shape: {"start": (5, 5), "end": (shape[1] - 6, shape[2] - 6)},
        "awkward",
        gathers=True,
    ).also("qu8")
    yield Row(
        "crop_resize to 14x14",
        "crop_resize",
        {
            "x": Random((1, 64, 64, 256), grows=None),
            "boxes": Random((334, 4), 0.01, 0.99, "f32"),
            "batch": Random((334,), 0, 1, "i32"),
        },
        crop_and_resize,
        """planes = Transpose<perm=[0,3,1,2]>(x) size = Constant<value=int32[2] {14, 14}>()
        crops = com.microsoft.CropAndResize(planes, boxes, batch, size) y = Transpose<perm=[0,2,3,1]>(crops)""",
        {"size": (14, 14)},
        "awkward",
        # A position is rounded to f32, and neighbouring pixels differ by up to 8.
        tolerance=1e-3,
    )
    yield in_layout(resize("bilinear"), "NCHW")
    yield from in_layout(resize("bilinear"), "NHWC").also("f16")
    yield replace(in_layout(resize("nearest"), "NHWC"), type="qu8")


def norms() -> Iterator[Row]:
    yield from Row(
        "layer norm rows of 768",
        "layer_norm",
        {"x": rows_of(768), "weight": weight(768), "bias": weight(768)},
        lambda x, weight, bias: functional.layer_norm(x, (768,), weight, bias),
        "y = LayerNormalization(x, weight, bias)",
    ).also("f16")
    yield Row(
        "rms norm rows of 4096",
        "rms_norm",
        {"x": rows_of(4096), "weight": weight(4096)},
        lambda x, weight: functional.rms_norm(x, (4096,), weight, 1e-5),
        "y = RMSNormalization(x, weight)",
        opset=23,
    )
    statistics = {"mean": weight(64), "var": weight(64, low=0.5, high=2.0), "gamma": weight(64), "beta": weight(64)}
    yield Row(
        "batch norm NCHW",
        "batch_norm",
        {"x": Random((84, 64, 56, 56)), **statistics},
        lambda x, mean, var, gamma, beta: functional.batch_norm(x, mean, var, gamma, beta, eps=1e-3),
        "y = BatchNormalization<epsilon=0.001>(x, gamma, beta, mean, var)",
    )


def reduction(name: str, op: str, x: Random, axis: int, kind: Kind = "aligned") -> Row:
    function: Any = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[op]
    return Row(
        f"{op} {name}",
        f"reduce_{op}",
        {"x": x},
        lambda x, out=None: function(x, axis, out=out),
        f"axes = Constant<value_ints=[{axis}]>() y = Reduce{op.title()}<keepdims=0>(x, axes)",
        {"axis": axis},
        kind,
        on_codes=op == "max",
    )


def reductions() -> Iterator[Row]:
    yield reduction("rows of 4096", "sum", rows_of(4096), -1)
    yield reduction("columns", "sum", rows_of(4096), 0)
    yield reduction("of everything", "sum", Random((ELEMENTS,), 0.0, 1.0), 0)
    yield from reduction("rows of 768", "mean", rows_of(768), -1).also("f16")
    yield from reduction("rows of 1000", "max", rows_of(1000), -1, "awkward").also("qu8")
    yield Row(
        "argmax rows of 50257",
        "argmax",
        {"x": rows_of(50257)},
        lambda x, out=None: torch.argmax(x, -1, out=out),
        "y = ArgMax<axis=-1, keepdims=0>(x)",
        kind="awkward",
    )


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return functional.rms_norm(h, (4096,), weight, 1e-5), h


def fused() -> Iterator[Row]:
    """The ops of examples/user.op."""
    yield from Row(
        "add_rms_norm",
        "add_rms_norm",
        {"x": rows_of(4096), "residual": rows_of(4096), "weight": weight(4096)},
        add_rms_norm,
        'y, "", "", h = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.00001>(x, residual, weight)',
    ).also("f16")
    yield Row(
        "biased_softmax",
        "biased_softmax",
        {"scores": rows_of(1024), "bias": weight(1024)},
        lambda scores, bias: torch.softmax(scores + bias, -1),
        "biased = Add(scores, bias) y = Softmax(biased)",
    )
    yield Row(
        "embedding",
        "embedding",
        {"table": weight(50257, 768), "ids": Random((ELEMENTS // 768,), 0, 50257, "i32")},
        lambda table, ids, out=None: torch.index_select(table, 0, ids, out=out),
        "y = Gather(table, ids)",
        gathers=True,
    )


def contractions() -> Iterator[Row]:
    for side in (1024, 4096):
        yield Row(
            f"matmul {side}",
            "matmul",
            {"a": Random((side, side)), "b": weight(side, side)},
            lambda a, b, out=None: torch.matmul(a, b, out=out),
            "y = MatMul(a, b)",
            kind="matmul",
            fixed=True,
        )
    # The four stages of ResNet-18, in batches of 8 on a CPU and 32 on a GPU.
    for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
        yield Row(
            f"conv2d 3x3, {channels} channels",
            "conv2d",
            {"x": Random((8, channels, side, side)), "w": weight(channels, channels, 3, 3)},
            lambda x, w: functional.conv2d(x, w, padding=1),
            "y = Conv<pads=[1,1,1,1]>(x, w)",
            {"pad": (1, 1, 1, 1)},
            "convolution",
        )
