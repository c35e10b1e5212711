"""Holds the C program's answers to the float model's, and times it beside ONNX Runtime's 8-bit ResNet-18.

Needs the `resnet` and `peers` extras. Run it as `python -m examples.resnet18_c.compare PROGRAM FOLDER`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime import quantization

from examples import resnet18
from examples.resnet18 import Weights
from examples.resnet18_c import export


def in_onnx(weights: Weights) -> onnx.ModelProto:
    nodes, constants, layers = [], [], resnet18.convolutions(weights)

    def node(kind: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = []
        for each in inputs:
            if not isinstance(each, str):
                constants.append(numpy_helper.from_array(each, f"constant{len(constants)}"))
            names.append(each if isinstance(each, str) else constants[-1].name)
        nodes.append(helper.make_node(kind, names, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x: str, name: str, stride: int) -> str:
        return node("Conv", x, *layers[name], strides=[stride] * 2, pads=[layers[name][0].shape[-1] // 2] * 4)

    x = node("MaxPool", node("Relu", convolve("x", "conv1", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name, stride in resnet18.residual_blocks():
        y = convolve(node("Relu", convolve(x, f"{name}.conv1", stride)), f"{name}.conv2", 1)
        x = node("Relu", node("Add", y, convolve(x, f"{name}.downsample.0", stride) if stride > 1 else x))
    y = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), weights["fc.weight"], weights["fc.bias"], transB=1)
    shapes = {"x": (1, 3, resnet18.SIDE, resnet18.SIDE), y: (1, len(weights["fc.bias"]))}
    given, made = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shapes[name])] for name in shapes)
    graph = helper.make_graph(nodes, "resnet18", given, made, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def quantized_session(weights: Weights, inputs: Iterable[NDArray[Any]]) -> onnxruntime.InferenceSession:
    """With a scale for each channel, and unsigned activations, which its kernels for x86 prefer."""
    feeds = ({"x": each} for each in inputs)
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            in_onnx(weights),
            path := f"{folder}/model.onnx",
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="what main.c was built into")
    parser.add_argument("folder", type=Path, help="the one that export.py wrote")
    options = parser.parse_args()
    (weights, names), folder = resnet18.download(), options.folder
    inputs = (export.run_float(weights, photo).activations["input"].numpy() for photo in export.calibration_photos())
    session, ratios, agreed = quantized_session(weights, inputs), [], True
    for name, photo in export.sample_photos().items():
        network = export.run_float(weights, photo)
        expected, feed = names[str(network.classes.numpy()[0])], {"x": network.activations["input"].numpy()}
        command = [options.program.resolve(), folder / "resnet18.bin", folder / f"{name}.ppm", folder / "programs"]
        best, *_, timing = subprocess.check_output(command, text=True).splitlines()
        answer, ours = best.split(maxsplit=1)[1], float(timing.split()[0])
        theirs = statistics.median(timeit.repeat(lambda feed=feed: session.run(None, feed), number=1, repeat=11)) * 1e3
        ratios.append(theirs / ours)
        agreed &= answer == expected
        verdict = "as in f32" if answer == expected else f"but {expected} in f32"
        print(f"{name:22}{ours:7.1f} ms, ONNX Runtime {theirs:5.1f} ms   {answer.split(',')[0]}, {verdict}")
    print(f"speed as a share of ONNX Runtime's: {statistics.median(ratios):.2f}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
