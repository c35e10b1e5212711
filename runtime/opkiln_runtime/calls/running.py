"""Runs a bound call of any kind. `shortcuts` repeats the common ones without coming here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkiln_runtime import host, layouts, quantized
from opkiln_runtime.abi import WORKSPACE, Layout
from opkiln_runtime.calls import binding, planning, staging
from opkiln_runtime.calls.binding import Bound, Operand
from opkiln_runtime.calls.planner import Planner
from opkiln_runtime.calls.routine import Routine
from opkiln_runtime.calls.staging import Transfers
from opkiln_runtime.calls.windows import Box
from opkiln_runtime.choosing import discovery
from opkiln_runtime.dtypes import CODES, describe
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.host import HostTensor
from opkiln_runtime.memory import recording, spoilage
from opkiln_runtime.memory.devices import Device, Tensor, Workspace
from opkiln_runtime.memory.recording import Recorder
from opkiln_runtime.system import forking


class Ran(NamedTuple):
    """A call's results, and what it takes to run it again on other data of the same layouts."""

    results: list[Any]
    routine: Routine
    # What the routine was given, by name: the call's tensors in its order, its literals, then new outputs.
    operands: Mapping[str, Tensor]
    # Whether the routine ran on the call's own device tensors, and nothing else had to be done.
    on_given_tensors: bool
    # Whether it ran on lent arrays, and its outputs are whole new ones.
    on_given_arrays: bool
    transfers: Transfers


def named_device(op: str, options: Mapping[str, Any], values: Mapping[str, Any]) -> Device | None:
    """The device that a call names or that its tensors are on, if any."""
    device, first = options.get("device"), "device="
    if isinstance(device, str):
        device = discovery.device(device)
    if not isinstance(device, Device | None):
        raise ArgumentError(f"{op}: device must be a device or the name of one, not {describe(device)}")
    workspace = options.get("workspace")
    if not isinstance(workspace, Workspace | None):
        raise ArgumentError(f"{op}: workspace must come from dev.workspace(nbytes), not {describe(workspace)}")
    for name, value in (*values.items(), ("workspace", workspace)):
        if isinstance(value, Tensor | Workspace):
            if device is None:
                device, first = value.device, name
            elif value.device is not device:
                raise ArgumentError(
                    f"{op}: {first} and {name} must be on one device with one queue, "
                    f"but are on {device.name} and {value.device.name}"
                )
    return device


def run(planner: Planner, bound: Bound, fallback: Device | None = None) -> Ran:
    definition = planner.definition
    outputs = planner.outputs(bound)
    window = planning.partial_window(definition, bound.options.get("window"), outputs)
    targets = {name: bound.tensors[name] for name in bound.out}
    staging.check_written(definition.name, bound)
    forking.check()
    device = named_device(definition.name, bound.options, bound.tensors) or fallback or planner.default_device()
    if recorder := recording.current():
        _check_recordable(definition.name, recorder, device, bound, window is not None and len(targets) < len(outputs))
    for name, layout in outputs.items():
        device._pool.check(layouts.byte_count(layout), f"{definition.name}: {name}")

    results = dict(zip(definition.outputs, binding.listed(bound.options.get("out")), strict=False))
    on_device = _results_stay_on_device(bound)
    for name, layout in outputs.items():
        if name not in targets and (window or not on_device):
            target = targets[name] = _new_output(device, layout, on_device, zeroed=window is not None)
            results[name] = target.array if isinstance(target, HostTensor) else target

    for value in (*bound.inout.values(), *(results[name] for name in bound.out)):
        host.announce_write(value)
    adopted = [each._adopted for each in _device_tensors(bound) if each._adopted is not None]
    if recorder:
        recorder.adopted |= {id(each): each for each in adopted}
    elif adopted:
        device._backend.follow(adopted)
    transfers = _stage(planner, device, bound, targets, outputs)
    routine, operands, fresh = _launch(planner, device, bound, transfers, window, adopted)
    results.update(zip([name for name in outputs if name not in targets], fresh, strict=True))
    carrying = [name for name, layout in bound.out.items() if layout.dtype in CODES]
    for name, target in targets.items():
        if isinstance(target, HostTensor) and outputs[name].dtype in CODES and name not in carrying:
            results[name] = quantized.result(target.array, outputs[name])

    as_given = all(transfers.tensors[name] is each or name in bound.literals for name, each in bound.tensors.items())
    all_or_none = len(targets) == len(bound.out) and len(targets) in (0, len(outputs))
    on_tensors = as_given and all_or_none and not adopted and not transfers.waits
    lent = transfers.loans.keys() >= operands.keys() - bound.literals
    on_arrays = lent and not on_device and not bound.out and window is None
    return Ran([results[name] for name in definition.outputs], routine, operands, on_tensors, on_arrays, transfers)


def _check_recordable(op: str, recorder: Recorder, device: Device, bound: Bound, zeroed: bool) -> None:
    refuse = recording.refuse_while_recording
    for name, tensor in bound.tensors.items():
        if isinstance(tensor, HostTensor) and name not in bound.literals:
            refuse(f"{op}: {name} is an array, which", "make it a tensor with dev.tensor() before the `with` block")
    if not _results_stay_on_device(bound):
        refuse(f"{op}: a call without a device tensor gives an array, which", "pass device=")
    if zeroed:
        refuse(f"{op}: zeroing a new output around its window", "pass out=")
    if device._pool is not recorder.pool:
        raise ArgumentError(f"{op}: runs on {device.name}, which is not the device that this thread is recording")


def _results_stay_on_device(bound: Bound) -> bool:
    inputs = [each for name, each in bound.tensors.items() if name not in bound.out and name not in bound.literals]
    if inputs:
        return any(isinstance(each, Tensor) for each in inputs)
    return "device" in bound.options or any(isinstance(each, Tensor) for each in bound.tensors.values())


def _device_tensors(bound: Bound) -> list[Tensor]:
    tensors = [each for each in bound.tensors.values() if isinstance(each, Tensor)]
    return [*tensors, bound.options["workspace"]._bytes] if "workspace" in bound.options else tensors


def _new_output(device: Device, layout: Layout, on_device: bool, zeroed: bool) -> Operand:
    """`zeroed` is for a run with a window, whose result would otherwise show what the memory held before."""
    if on_device:
        return Tensor(device, device._pool.upload(np.zeros(layouts.byte_count(layout), np.uint8)), layout)
    array = host.empty(layout.dtype, layout.shape)
    if zeroed:
        array[...] = 0
    return HostTensor(array, layout.dtype, layout.scale, layout.zero_point)


def _stage(
    planner: Planner, device: Device, bound: Bound, targets: Mapping[str, Operand], outputs: Mapping[str, Layout]
) -> Transfers:
    written = [bound.tensors[name] for name in (*bound.out, *bound.inout)]
    to_host = any(isinstance(each, HostTensor) for each in (*targets.values(), *written))
    transfers = Transfers(device, planner.wants_gpu_forms(device._traits), waits=to_host)
    for name, source in bound.tensors.items():
        if name in bound.inout:
            transfers.output(name, source, keeps=True)
        elif name not in bound.out:
            copy = staging.endangered(planner.definition, name, source, written)
            if copy and isinstance(source, Tensor) and (recorder := recording.current()):
                source, copy = _noted_copy(recorder, source, planner.definition.name), False
            transfers.input(name, source, copy, literal=name in bound.literals)
    for name, target in targets.items():
        if isinstance(target, HostTensor):
            layout = outputs[name]
            target = HostTensor(target.array, layout.dtype, layout.scale, layout.zero_point)
        transfers.output(name, target)
    transfers.lend()
    return transfers


def _noted_copy(recorder: Recorder, tensor: Tensor, op: str) -> Tensor:
    layout = tensor._layout
    memory = recorder.copy(tensor._memory, spoilage.region(layout), op)
    return Tensor(tensor.device, memory, layout._replace(offset=layout.offset - layouts.span(layout)[0]))


def _launch(
    planner: Planner, device: Device, bound: Bound, transfers: Transfers, window: Box | None, adopted: Sequence[Any]
) -> tuple[Routine, dict[str, Tensor], list[Tensor]]:
    op, output_names = planner.definition.name, planner.definition.outputs
    workspace: Workspace | None = bound.options.get("workspace")
    available = {**transfers.tensors, WORKSPACE: workspace._bytes} if workspace else transfers.tensors
    called = [name for given in bound.order for name in (output_names if given == "$out" else [given])]
    order = [name for name in called if name in available and name not in bound.literals]
    operands = {name: available[name] for name in (*order, *available)}

    arguments = {**bound.arguments, **transfers.layouts_of(bound.arguments)}
    staged = bound._replace(arguments=arguments, out=transfers.layouts_of(output_names), tensors={})
    routine = planner.routine(device, staged, window, tuple(operands))
    if workspace:
        if workspace.nbytes < routine.workspace_bytes:
            raise ArgumentError(
                f"{op}: workspace has {workspace.nbytes} bytes, but this call needs {routine.workspace_bytes}"
            )
        for name, tensor in bound.tensors.items():
            if staging.overlap(workspace._bytes, tensor):
                raise ArgumentError(f"{op}: workspace overlaps {name}")
    memories = [tensor._memory for tensor in operands.values()]
    if recorder := recording.current():
        return routine, operands, routine.note(recorder, memories, op)
    try:
        fresh = routine.run(memories)
        transfers.collect(window)
    finally:
        # Even after Ctrl-C, lent memory must not be freed under a running kernel.
        if transfers.waits:
            device._backend.wait()
        if adopted:
            device._backend.precede(adopted)
    if transfers.waits:
        written = (transfers.tensors[name] for name in (*staged.out, *bound.inout))
        device._faults.check([verdict for tensor in written for verdict in tensor._sources()])
    return routine, operands, fresh
