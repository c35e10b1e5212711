"""Users' own pyopencl arrays: their memory, and the events that order work on them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from opkiln_runtime import layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.backends.interface import NO_MEMORY, Adopted, Memory
from opkiln_runtime.dtypes import type_name
from opkiln_runtime.errors import ArgumentError

# Overlap is found by comparing `Memory` objects, so each buffer must have only one.
_memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def adopt(array: Any, queue: Any) -> Adopted:
    name, item = type_name(array.dtype), array.dtype.itemsize
    if array.context != queue.context:
        raise ArgumentError("belongs to another OpenCL context: open the device with device(queue=array.queue)")
    if not array.size:
        return Adopted(NO_MEMORY, layouts.contiguous(name, array.shape))
    buffer, offset = array.base_data, array.offset
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise ArgumentError("is in shared virtual memory, but kernels take buffers")
    whole: Any = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    if whole is not None:
        buffer, offset = whole, offset + buffer.get_info(cl.mem_info.OFFSET)
    if not array.dtype.isnative or any(step % item for step in (offset, *array.strides)):
        raise ArgumentError("must have the host's byte order, and strides and an offset of whole elements")
    layout = Layout(name, tuple(map(int, array.shape)), tuple(int(step) // item for step in array.strides))
    memory = _memories.setdefault(buffer.int_ptr, Memory(buffer, buffer.size))
    return Adopted(memory, layout._replace(offset=int(offset) // item))


def follow(arrays: Sequence[Any], queue: Any) -> None:
    events = [event for array in arrays for event in array.events]
    # A user's own kernel leaves no event on the array, only work in its queue.
    for other in {array.queue for array in arrays if array.queue is not None and array.queue != queue}:
        events.append(cl.enqueue_marker(other))
        other.flush()
    cl.enqueue_barrier(queue, wait_for=events)


def precede(arrays: Sequence[Any], queue: Any) -> None:
    done = cl.enqueue_marker(queue)
    queue.flush()
    for array in arrays:
        array.add_event(done)
