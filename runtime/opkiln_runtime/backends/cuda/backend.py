"""The backend interface, on a CUDA stream."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cuda.bindings import driver

from opkiln_runtime.abi import Launch
from opkiln_runtime.backends.cuda.contexts import Context, failure
from opkiln_runtime.backends.interface import Backend, Command, Memory, Pinned, Step
from opkiln_runtime.errors import DeviceError, UnsupportedError
from opkiln_runtime.host import Array
from opkiln_runtime.system import forking
from opkiln_runtime.system.bounded import Bounded

_ARGUMENT_BYTES = 4096
_WORD = 8
# A replay that may fault takes any status word that is free, and has a graph for each.
_MOST_GRAPHS = 512

# Queues a launch on a stream, with its buffers at these addresses, and maybe with another geometry.
Launcher = Callable[..., None]


class Buffer:
    """Device memory, which lives as long as this or as its `owner`."""

    __slots__ = ("__weakref__", "address", "owner")

    def __init__(self, address: int, owner: Any = None) -> None:
        self.address, self.owner = address, owner


class _Graph:
    def __init__(self, context: Context, graph: Any) -> None:
        self.ready = context.call(driver.cuGraphInstantiate, graph, 0)
        context.call(driver.cuGraphDestroy, graph)
        _when_freed(self, context, (driver.cuGraphExecDestroy, self.ready))


class CudaBackend(Backend):
    """A subclass may supply its own streams and memory."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.traits = replace(
            context.traits, name=f"{context.traits.name} (cuda:{context.number})", cuda=context.number
        )
        # The legacy default stream, on which a consumer of DLPack is likely to work, keeps in order with this one.
        self._stream = context.call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_DEFAULT.value)
        self._uploads = self._side_stream()

    def _side_stream(self) -> Any:
        return self._context.call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def stream(self) -> Any:
        return self._stream

    def allocate(self, size: int) -> Buffer:
        buffer = Buffer(int(self._context.call(driver.cuMemAlloc, size)))
        _when_freed(
            buffer, self._context, (driver.cuStreamSynchronize, self._stream), (driver.cuMemFree, buffer.address)
        )
        return buffer

    def upload(self, data: Array) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self._context.call(driver.cuMemcpyHtoDAsync, buffer.address, data.ctypes.data, data.nbytes, self._uploads)
        self._context.call(driver.cuStreamSynchronize, self._uploads)
        return buffer

    def read(self, buffer: Buffer, offset: int, into: Array) -> None:
        self._context.call(
            driver.cuMemcpyDtoHAsync, into.ctypes.data, buffer.address + offset, into.nbytes, self.stream()
        )
        self.wait()

    def write(self, buffer: Buffer, offset: int, data: Array) -> None:
        self._context.call(
            driver.cuMemcpyHtoDAsync, buffer.address + offset, data.ctypes.data, data.nbytes, self.stream()
        )
        self.wait()

    def copy(self, source: Buffer, offset: int, size: int, destination: Buffer) -> None:
        self._context.call(driver.cuMemcpyDtoDAsync, destination.address, source.address + offset, size, self.stream())

    def wait(self) -> None:
        self._context.call(driver.cuStreamSynchronize, self.stream())

    def address(self, buffer: Buffer) -> int:
        self.wait()
        return buffer.address

    def vet(self, launch: Launch) -> None:
        if len(launch.geometry) + _WORD * (len(launch.buffers) + 2) > _ARGUMENT_BYTES:
            raise UnsupportedError(f"the arguments of {launch.name} do not fit in CUDA's {_ARGUMENT_BYTES} bytes")

    def launcher(self, source: str, launch: Launch, token: int) -> Launcher:
        function, context, call = self._context.function(source, launch), int(self._context.handle), self._context.call
        current, start = driver.cuCtxGetCurrent, driver.cuLaunchKernel
        geometry, count = ctypes.create_string_buffer(launch.geometry), len(launch.buffers) + bool(token)
        values = (ctypes.c_uint64 * (count + 1))(*[0] * count, token)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * (count + 2))(
            ctypes.addressof(geometry), *range(first, first + _WORD * (count + 1), _WORD)
        )
        groups, size, arguments, lock = launch.groups, launch.group_size, ctypes.addressof(pointers), threading.Lock()

        # The driver takes a pointer to each argument, and copies them all before it returns. A launch takes only
        # microseconds, so it spares `Context.call` where the thread has the context already.
        def launcher(stream: Any, addresses: list[int], own: bytes = launch.geometry, _kept: object = pointers) -> None:
            with lock:
                geometry.raw = own
                values[:count] = addresses  # type: ignore[assignment]
                if int(current()[1]) != context:
                    call(start, function, groups, 1, 1, size, 1, 1, 0, stream, arguments, 0)
                elif status := start(function, groups, 1, 1, size, 1, 1, 0, stream, arguments, 0)[0]:
                    raise failure("cuLaunchKernel", status)

        return launcher

    def build(self, source: str, launch: Launch, token: int) -> Step:
        launcher = self.launcher(source, launch, token)
        return lambda memories, slots, *geometry: launcher(
            self.stream(), [_address(memories[slot]) for slot in slots], *geometry
        )

    def pin(self, launches: Sequence[Pinned], relieve: Callable[[], None]) -> Command:
        """As one graph."""
        call = self._context.call
        launchers = [(self.launcher(*each[:3]), each.token, list(map(_address, each.memories))) for each in launches]
        graphs: Bounded[int, _Graph] = Bounded(_MOST_GRAPHS)

        def captured(word: int) -> _Graph:
            stream = self._side_stream()
            call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for launcher, token, addresses in launchers:
                    launcher(stream, [*addresses, word] if token else addresses)
            finally:
                graph = call(driver.cuStreamEndCapture, stream)
                call(driver.cuStreamDestroy, stream)
            return _Graph(self._context, graph)

        def command(word: Memory) -> None:
            address = _address(word)
            graph = graphs.get(address) or graphs.remember(address, captured(address))
            call(driver.cuGraphLaunch, graph.ready, self.stream())

        return command


def _address(memory: Memory) -> int:
    return memory.buffer.address if memory.buffer else 0


def _when_freed(holder: object, context: Context, *calls: tuple[Callable[..., Any], Any]) -> None:
    def release() -> None:
        try:
            for function, argument in () if forking.stranded else calls:
                context.call(function, argument)
        except DeviceError:
            return  # The context is lost, with all that it held, and the next call will say so.

    weakref.finalize(holder, release).atexit = False
