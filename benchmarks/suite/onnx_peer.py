"""ONNX Runtime on the CPU, with all its graph optimisations and a ready output."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from benchmarks.suite.row import SCALE, ZERO_POINT
from benchmarks.suite.work import TORCH_TYPES, Work
from opkiln.timing import Stopwatch, host_stopwatch

_ERRORS_ONLY = 3


def session(work: Work) -> Stopwatch:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ERRORS_ONLY
    # Its threads still spin within a run, but not on into another library's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runner = onnxruntime.InferenceSession(_model(work).SerializeToString(), options, ["CPUExecutionProvider"])

    binding = runner.io_binding()
    for node, tensor in zip(runner.get_inputs(), _run_time_inputs(work).values(), strict=True):
        binding.bind_cpu_input(node.name, tensor)
    results = [
        torch.empty(exact.shape, dtype=TORCH_TYPES[output.type])
        for exact, output in zip(work.expected, work.outputs, strict=True)
    ]
    for node, result in zip(runner.get_outputs(), results, strict=True):
        binding.bind_output(node.name, "cpu", 0, result.numpy().dtype, result.shape, result.data_ptr())

    def run() -> list[torch.Tensor]:
        runner.run_with_iobinding(binding)
        return results

    work.check(run(), peer=True)
    return host_stopwatch(run)


def _run_time_inputs(work: Work) -> dict[str, np.ndarray]:
    return {name: x.numpy() for name, x in work.inputs.items() if work.row.tensors[name].grows is not None}


def _model(work: Work) -> onnx.ModelProto:
    """The row's graph. Quantized tensors get the conversions that ONNX Runtime fuses into its integer kernels."""
    graph = onnx.parser.parse_graph(f"row () => () {{ {work.row.onnx} }}")
    variable = _run_time_inputs(work)
    for name, tensor in work.inputs.items():
        stored = name
        if work.types[name] == "qu8":
            stored = f"{name}_codes"
            parameters = _quantization(graph, name, SCALE, ZERO_POINT)
            graph.node.insert(0, helper.make_node("DequantizeLinear", [stored, *parameters], [name]))
        if name in variable:
            graph.input.append(_declaration(stored, variable[name].dtype, variable[name].shape))
        else:
            graph.initializer.append(numpy_helper.from_array(tensor.numpy(), stored))
    for name, output in zip(("y", "h"), work.outputs, strict=False):
        stored = name
        if output.type == "qu8":
            stored = f"{name}_codes"
            parameters = _quantization(graph, name, output.scale, output.zero_point)
            graph.node.append(helper.make_node("QuantizeLinear", [name, *parameters], [stored]))
        graph.output.append(_declaration(stored, output.dtype, None))
    opsets = [helper.make_opsetid("", work.row.opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _quantization(graph: onnx.GraphProto, name: str, scale: float, zero_point: int) -> list[str]:
    values = {f"{name}_scale": np.array(scale, np.float32), f"{name}_zero_point": np.array(zero_point, np.uint8)}
    graph.initializer.extend(numpy_helper.from_array(value, key) for key, value in values.items())
    return list(values)


def _declaration(name: str, dtype: np.dtype, shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
