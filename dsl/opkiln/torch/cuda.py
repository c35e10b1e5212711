"""Runs an op on torch's CUDA tensors: where they lie, on torch's current stream, and with memory from its allocator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opkiln_runtime import Device, Tensor, host
from opkiln_runtime.abi import Layout
from opkiln_runtime.backends.cuda.backend import Buffer, CudaBackend
from opkiln_runtime.backends.cuda.contexts import Context
from opkiln_runtime.backends.interface import NO_MEMORY, Backend, Memory
from opkiln_runtime.choosing import discovery
from opkiln_runtime.dtypes import type_name
from opkiln_runtime.memory.status import Faults, Verdict


def _memory(tensor: torch.Tensor) -> Memory:
    return Memory(Buffer(tensor.data_ptr(), tensor), tensor.nbytes)


class _TorchsBackend(CudaBackend):
    def __init__(self, context: Context, place: torch.device) -> None:
        super().__init__(context)
        self._place = place

    def stream(self) -> Any:
        return torch.cuda.current_stream(self._place).cuda_stream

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
        self._from_graphs = pinned.numpy()

    def begin(self) -> Verdict:
        if torch.cuda.is_current_stream_capturing():
            return Verdict(self.idle_word)
        return Verdict(_memory(torch.zeros(1, dtype=torch.int32, device=self._place)))

    def queued(self, verdict: Verdict) -> None:
        verdict.message = "" if verdict.word is self.idle_word else self.message(int(verdict.word.buffer.owner))
        if verdict.message:
            raise IndexError(verdict.message)

    def check_graphs(self) -> None:
        if status := int(self._from_graphs[0]):
            self._from_graphs[0] = 0
            raise IndexError(f"in an earlier replay of a CUDA graph, {self.message(status)}")


class Gpu:
    def __init__(self, context: Context, place: torch.device) -> None:
        self._place, backend = place, _TorchsBackend(context, place)
        self._faults = _TorchsFaults(backend, place)
        # torch's allocator knows which stream may still be using a block, so it alone keeps any.
        self._device = Device(backend, self._faults, keeps_memory=False)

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
        return Tensor(
            self._device, memories[first], Layout(type_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset)
        )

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
