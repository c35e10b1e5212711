"""Device memory, with freed buffers kept for the next request of their size."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from opkiln_runtime.backend import NO_MEMORY, Backend, Memory, OutOfMemoryError, serials
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.host import Array

# Also about what a driver spends on a buffer of any size, so the limit on idle bytes bounds their number.
_SMALLEST = 1024
_MOST_IDLE_BYTES = 2 << 30


class Lease(Memory):
    """Memory that goes back to its pool when the last tensor on it does.

    Queued work may still be using it. That is safe, as its next user queues behind that work.
    """

    __slots__ = ("pool", "reusable")

    def __init__(self, pool: Pool, buffer: Any, size: int, serial: int, reusable: bool) -> None:
        self.buffer = buffer
        self.size = size
        self.serial = serial
        self.reusable = reusable
        self.pool = pool

    def __del__(self) -> None:
        # The collector can run this in the middle of anything, so it must take no lock.
        pool, size = self.pool, self.size
        pool.used_bytes -= size
        if self.reusable and size <= pool.idle_limit:
            if pool.idle_bytes + size > pool.idle_limit:
                pool.release()
            pool.idle_bytes += size
            pool.idle.setdefault(size, []).append((self.buffer, self.serial))


class Pool:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.traits = backend.traits
        self.idle: dict[int, list[tuple[Any, int]]] = {}
        self.idle_bytes = 0
        self.used_bytes = 0
        # A simulator finds stray accesses by the edges of buffers, so it gets fresh ones of the exact size.
        self.idle_limit = 0 if self.traits.kind == "simulator" else min(self.traits.memory_bytes // 4, _MOST_IDLE_BYTES)

    def check(self, size: int, what: str = "a tensor") -> None:
        if size > self.traits.largest_allocation:
            raise DeviceError(
                f"{what} needs {size:,} bytes, but {self.traits.name} allocates at most "
                f"{self.traits.largest_allocation:,} bytes at once"
            )

    def size_class(self, size: int) -> int:
        """The size of the buffer that serves a request: at most an eighth more."""
        self.check(size)
        if not 0 < size <= self.idle_limit:
            return size
        step = 1 << max(size.bit_length() - 4, 0)
        return min(max(-(-size // step) * step, _SMALLEST), self.traits.largest_allocation)

    def take(self, size: int) -> Memory:
        """Memory of a size that `size_class` gave."""
        try:
            buffer, serial = self.idle[size].pop()
        except LookupError:
            return self._create(size, lambda: self.backend.allocate(size), reusable=True)
        self.idle_bytes -= size
        self.used_bytes += size
        return Lease(self, buffer, size, serial, True)

    def allocate(self, size: int) -> Memory:
        return self.take(self.size_class(size))

    def upload(self, data: Array) -> Memory:
        self.check(data.nbytes)
        return self._create(data.nbytes, lambda: self.backend.upload(data), reusable=False)

    def release(self) -> None:
        """Gives the idle buffers back to the driver."""
        self.idle, self.idle_bytes = {}, 0

    def relieve(self) -> None:
        """Frees all that can be freed, before a request that failed is made again."""
        gc.collect()
        self.release()
        self.backend.wait()

    def _create(self, size: int, create: Callable[[], Any], reusable: bool) -> Memory:
        if not size:
            return NO_MEMORY
        # Drivers promise more memory than there is, and the system kills a process that then touches it.
        if self.used_bytes + self.idle_bytes + size > self.traits.memory_bytes:
            self.relieve()
            if self.used_bytes + size > self.traits.memory_bytes:
                raise self._exhausted(size)
        try:
            buffer = create()
        except OutOfMemoryError:
            self.relieve()
            try:
                buffer = create()
            except OutOfMemoryError:
                raise self._exhausted(size) from None
        self.used_bytes += size
        return Lease(self, buffer, size, next(serials), reusable)

    def _exhausted(self, size: int) -> DeviceError:
        return DeviceError(
            f"{self.traits.name} is out of memory: {size:,} bytes were asked for, and tensors and workspaces "
            f"already hold {self.used_bytes:,} of its {self.traits.memory_bytes:,}"
        )
