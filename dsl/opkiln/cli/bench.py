"""`opkiln bench`: times an op beside a copy of the same bytes, and with `--tune` searches its knobs."""

import argparse
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opkiln import reference, timing, tuning
from opkiln.calling import ReadyCall
from opkiln.cli import values
from opkiln.cli.failures import CommandError
from opkiln.cli.sources import find_op
from opkiln.ir import program
from opkiln.ir.types import BY_NAME
from opkiln.reference.hook import checked_spec
from opkiln.reference.host import Quantization
from opkiln.reference.precision import for_launches
from opkiln_runtime import Device, Op
from opkiln_runtime.calls import binding
from opkiln_runtime.host import HostTensor

# Where a spec leaves a float's range open, values reach this far from 0 or from the other end.
_REACH = 4.0


def configure(parser: argparse.ArgumentParser) -> None:
    values.add_call(parser, "a literal, a .npy file, or a type and shape such as f32[8,128] for random data")
    parser.add_argument("--tune", action="store_true", help="try the kernels' settings, and keep the fastest")


def run(arguments: argparse.Namespace) -> int:
    texts = values.split(arguments.values)
    op = find_op(arguments.spec, arguments.op)
    given = values.read(op, texts)
    # A wrong call is refused here, before any data is made.
    outputs = zip(op.definition.outputs, op.plan(**given).outputs, strict=True)
    quantization = {name: (output.scale, output.zero_point) for name, output in outputs}
    checked = next(each for each in checked_spec(op.files, op.definition.spec).ops if each.name == arguments.op)
    bound = binding.bind(op.definition, (), _with_data(op, checked, given, quantization))
    arrays = {name: tensor for name, tensor in bound.tensors.items() if isinstance(tensor, HostTensor)}
    others = {name: value for name, value in given.items() if name not in arrays}
    device = timing.open_device(arguments.device)
    tensors = {name: device.tensor(array) for name, array in arrays.items()}
    print(f"device: {device.name} ({device.kind})", flush=True)
    call = ReadyCall(op, device, tensors, others)
    if not call.plan.kernels:
        raise CommandError("the outputs are empty, so there is nothing to time")

    if arguments.tune:
        precision = for_launches(reference.BY_LANGUAGE[device._traits.target.language], call.plan.kernels)
        inputs = {**bound.arguments, **arrays}
        expected = reference.evaluate(checked, bound.types, inputs, quantization, precision=precision)
        winners = tuning.Search(op, device, tensors, others, expected, print).run()
        print(f"kept: {tuning.spelling(winners)}\nsaved in {call.plan._save_knobs(winners)}")
        call = ReadyCall(op, device, tensors, others)
    _report(call, device, sum(tensor.nbytes for tensor in (*tensors.values(), *call.outputs)))
    return 0


def _report(call: ReadyCall, device: Device, bytes_moved: int) -> None:
    stopwatches = {"op": timing.device_stopwatch(device, call.run), "copy": timing.copy_stopwatch(device, bytes_moved)}
    ours, copy = timing.interleave(stopwatches).values()
    for name, schedule in dict.fromkeys((launch.name, launch.schedule) for launch in call.plan.kernels):
        print(f"kernel: {name} ({schedule})")
    print(f"time: {ours}")
    print(f"bandwidth: {bytes_moved / ours.median / 1e9:.3g} GB/s over {bytes_moved:,} bytes of inputs and outputs")
    print(f"share of copy bandwidth: {copy.median / ours.median:.0%}; the copy takes {copy}")


def _with_data(op: Op, checked: program.Op, given: dict[str, Any], quantization: Quantization) -> dict[str, Any]:
    """The call, with seeded random data for each tensor that has none, in the range that its spec gives."""
    bound = binding.bind(op.definition, (), given, data=False)
    known = {**bound.arguments, **reference.infer(checked, bound.types, bound.arguments, quantization).values}
    generator = np.random.default_rng(0)
    call = dict(given)
    for parameter in checked.parameters:
        tensor = given.get(parameter.name)
        if isinstance(parameter, program.TensorParameter) and isinstance(tensor, values.Described):
            ends = (parameter.range.low, parameter.range.high)
            low, high = (
                None if end is None else reference.host_value(checked, end, bound.types, known) for end in ends
            )
            array = _random(generator, tensor, low, high) if tensor.array is None else tensor.array
            call[parameter.name] = tensor.holding(array)
    return call


def _random(generator: np.random.Generator, tensor: values.Described, low: Any, high: Any) -> NDArray[Any]:
    kind = BY_NAME[tensor.type].kind
    if kind == "bool":
        return np.asarray(generator.random(tensor.shape) < 0.5)
    if kind == "float":
        if low is None:
            low = -_REACH if high is None else min(-_REACH, high - _REACH)
        if high is None:
            high = max(_REACH, low + _REACH)
        return np.asarray(generator.uniform(low, high, tensor.shape)).astype(tensor.dtype)
    if tensor.scale is not None:
        low, high = (None if end is None else end / tensor.scale + tensor.zero_point for end in (low, high))
    limits = np.iinfo(tensor.dtype)
    least = limits.min if low is None else min(max(math.ceil(low), limits.min), limits.max)
    most = limits.max if high is None else max(min(math.ceil(high) - 1, limits.max), least)
    return np.asarray(generator.integers(least, most, tensor.shape, tensor.dtype, endpoint=True))
