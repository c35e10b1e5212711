"""Runs an op on torch's CUDA tensors: where they lie, on torch's current stream, and with memory from its allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opkiln.torch.repeats import Repeat
from opkiln_runtime import Device, Op, Tensor, host
from opkiln_runtime.abi import WORKSPACE, Layout
from opkiln_runtime.backends.cuda.backend import Buffer, CudaBackend
from opkiln_runtime.backends.cuda.contexts import Context
from opkiln_runtime.backends.interface import NO_MEMORY, Backend, Memory
from opkiln_runtime.calls import binding
from opkiln_runtime.choosing import discovery
from opkiln_runtime.dtypes import type_name
from opkiln_runtime.memory.status import Faults, Verdict


def _memory(tensor: torch.Tensor) -> Memory:
    return Memory(Buffer(tensor.data_ptr(), tensor), tensor.nbytes)


def _layout(tensor: torch.Tensor, offset: int) -> Layout:
    return Layout(type_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset)


class _TorchsBackend(CudaBackend):
    def __init__(self, context: Context, place: torch.device) -> None:
        super().__init__(context)
        self._place = place

    def stream(self) -> Any:
        return torch._C._cuda_getCurrentRawStream(self._place.index)

    def allocate(self, size: int) -> Buffer:
        block = torch.empty(size, dtype=torch.uint8, device=self._place)
        return Buffer(block.data_ptr(), block)


class _TorchsFaults(Faults):
    """A call that may fault waits for its stream. A graph's replay runs no Python, so a later call raises for it."""

    def __init__(self, backend: Backend, place: torch.device) -> None:
        super().__init__(backend)
        self._place = place
        # Kernels can write the host's pinned memory, and the host can read it without a wait.
        self.idle_word = _memory(pinned := torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True))
        self._from_graphs = memoryview(pinned.numpy())

    def begin(self) -> Verdict:
        if torch.cuda.is_current_stream_capturing():
            return Verdict(self.idle_word)
        return Verdict(_memory(torch.zeros(1, dtype=torch.int32, device=self._place)))

    def queued(self, verdict: Verdict) -> None:
        verdict.message = "" if verdict.word is self.idle_word else self.message(int(verdict.word.buffer.owner))
        if verdict.message:
            raise IndexError(verdict.message)

    def check_graphs(self) -> None:
        if status := self._from_graphs[0]:
            self._from_graphs[0] = 0
            raise IndexError(f"in an earlier replay of a CUDA graph, {self.message(status)}")


class Gpu:
    def __init__(self, context: Context, place: torch.device) -> None:
        self._place, self._backend = place, _TorchsBackend(context, place)
        self._faults = _TorchsFaults(self._backend, place)
        # torch's allocator knows which stream may still be using a block, so it alone keeps any.
        self._device = Device(self._backend, self._faults, keeps_memory=False)

    def repeat(self, op: Op, given: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]) -> Repeat | None:
        """For the calls that are like this one, with their tensors in its order; unless they may fault or are long."""
        tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
        layouts = {
            name: _layout(each, each.data_ptr() % host.ALIGNMENT // each.itemsize) for name, each in tensors.items()
        }
        bound = binding.bind_matched(op.definition, {**given, **layouts}, data=False)
        outputs = op._planner.outputs(bound)
        if any(each.dtype not in dtypes for each in outputs.values()):
            return None
        routine = op._planner.routine(self._device, bound, None, [*tensors, *outputs])
        if routine.may_fault or routine.repeats:
            return None
        # After the outputs come the workspace, the status word, and 0 for all that is absent.
        slots = {name: slot for slot, name in enumerate([*tensors, *outputs, WORKSPACE])}
        steps = [
            (
                self._backend.launcher(source, launch, token),
                [*(slots.get(name, -1) for name in launch.buffers), *[-2] * bool(token)],
            )
            for launch, _, source, token in routine.built
        ]
        makers = [self._maker(each.shape, dtypes[each.dtype]) for each in outputs.values()]
        scratch = self._maker((routine.workspace_bytes,), torch.uint8) if routine.workspace_bytes else None
        word = self._faults.idle_word.buffer.address
        check_graphs, current_stream = self._faults.check_graphs, self._backend.stream

        def repeat(addresses: list[int]) -> list[torch.Tensor]:
            check_graphs()
            results = []
            for make in makers:
                results.append(result := make())
                addresses.append(result.data_ptr())
            workspace = scratch() if scratch else None
            addresses += 0 if workspace is None else workspace.data_ptr(), word, 0
            stream = current_stream()
            for launcher, own in steps:
                launcher(stream, [addresses[slot] for slot in own])
            return results

        return repeat

    def _maker(self, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """torch reads keywords and a tuple of sizes half as fast as it does bare sizes."""
        new_empty = torch.empty(0, dtype=dtype, device=self._place).new_empty
        return functools.partial(new_empty, *shape) if shape else functools.partial(new_empty, ())

    def viewed(self, values: Sequence[Any]) -> list[Any]:
        """With a device tensor for each of torch's. Those of one storage have one memory, so overlaps are seen."""
        self._faults.check_graphs()
        memories: dict[int, Memory] = {}
        return [self._view(each, memories) if isinstance(each, torch.Tensor) else each for each in values]

    def _view(self, tensor: torch.Tensor, memories: dict[int, Memory]) -> Tensor:
        storage = tensor.untyped_storage()
        first = storage.data_ptr()
        # Kernels count on the alignment of a buffer's start. They read nothing before the tensor's own elements.
        start = first - first % host.ALIGNMENT
        if first not in memories:
            memories[first] = Memory(Buffer(start, storage), first - start + storage.nbytes()) if first else NO_MEMORY
        offset = (first - start) // tensor.element_size() + tensor.storage_offset()
        return Tensor(self._device, memories[first], _layout(tensor, offset))

    def result(self, made: Tensor, dtype: torch.dtype) -> torch.Tensor:
        """It owns its storage, and is no view."""
        if not made.size:
            return torch.empty(made.shape, dtype=dtype, device=self._place)
        return torch.empty(0, dtype=dtype, device=self._place).set_(
            made._memory.buffer.owner.untyped_storage(), 0, made.shape
        )


@functools.cache
def gpu(place: torch.device) -> Gpu:
    return Gpu(discovery.cuda_context(place.index), place)
