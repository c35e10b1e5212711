"""Device memory, with freed buffers kept for the next request of their size.

Queued work may still be using a freed buffer. That is safe, as its next user queues behind that work.

No Python code runs when memory is freed, only dict methods as weak references' callbacks: Python drops any
exception in a finalizer, so a `__del__` would now and then swallow the user's Ctrl-C.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from opkiln_runtime.backends.interface import NO_MEMORY, Backend, Memory, OutOfMemoryError
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.host import Array
from opkiln_runtime.system import forking

# Also about what a driver spends on a buffer of any size, so the limit on bytes bounds their number.
_SMALLEST = 1024
_MOST_BYTES = 4 << 30


@dataclass(slots=True)
class _Kept:
    """A buffer that the pool keeps, and the memory that it was last handed out as."""

    buffer: Any
    size: int
    on_free: Callable[[Any], None]
    user: weakref.ref[Memory]


class Pool:
    def __init__(self, backend: Backend, keeps: bool = True) -> None:
        self.backend = backend
        self.traits = backend.traits
        # A simulator finds stray accesses by the edges of buffers, so it gets fresh ones of the exact size.
        self.limit = min(self.traits.memory_bytes // 4, _MOST_BYTES) if keeps and self.traits.kind != "simulator" else 0
        # By serial. Those in use count towards the limit too, as they may all become idle at any moment.
        self._kept: dict[int, _Kept] = {}
        self.kept_bytes = 0
        # The serials of the idle ones, by size.
        self._idle: dict[int, dict[int, Any]] = {}
        # The memory in use that goes back to the driver when it is freed, by serial.
        self._others: dict[int, tuple[int, weakref.ref[Memory]]] = {}
        # At least `held_bytes`, and cheaper to keep up.
        self._estimate = 0
        forking.holders.add(self)

    def holdings(self) -> object:
        return self.backend, list(self._kept.values()), [memory() for _, memory in self._others.values()]

    @property
    def held_bytes(self) -> int:
        """All that has been taken from the driver and not given back."""
        return self.kept_bytes + sum(size for size, _ in self._others.copy().values())

    def check(self, size: int, what: str = "a tensor") -> None:
        if size > self.traits.largest_allocation:
            raise DeviceError(
                f"{what} needs {size:,} bytes, but {self.traits.name} allocates at most "
                f"{self.traits.largest_allocation:,} bytes at once"
            )

    def size_class(self, size: int) -> int:
        """The size of the buffer that serves a request: at most an eighth more."""
        self.check(size)
        if not 0 < size <= self.limit:
            return size
        step = 1 << max(size.bit_length() - 4, 0)
        return min(max(-(-size // step) * step, _SMALLEST), self.traits.largest_allocation)

    def take(self, size: int) -> Memory:
        """Memory of a size that `size_class` gave."""
        try:
            serial, _ = self._idle[size].popitem()
            kept = self._kept[serial]
        except KeyError:
            return self._create(size, partial(self.backend.allocate, size), keep=size <= self.limit)
        memory = Memory(kept.buffer, size, serial)
        kept.user = weakref.ref(memory, kept.on_free)
        return memory

    def allocate(self, size: int) -> Memory:
        return self.take(self.size_class(size))

    def upload(self, data: Array) -> Memory:
        self.check(data.nbytes)
        return self._create(data.nbytes, partial(self.backend.upload, data), keep=False)

    def release(self) -> None:
        """Gives the idle buffers back to the driver, and those in use once they are freed."""
        kept, self._kept, self._idle, self.kept_bytes = self._kept, {}, {}, 0
        for each in kept.copy().values():
            if memory := each.user():
                self._count(memory)

    def relieve(self) -> None:
        """Frees all that can be freed, before a request that failed is made again."""
        gc.collect()
        self.release()
        self.backend.wait()

    def _count(self, memory: Memory) -> None:
        self._others[memory.serial] = memory.size, weakref.ref(memory, partial(self._others.pop, memory.serial))

    def _create(self, size: int, create: Callable[[], Any], keep: bool) -> Memory:
        if not size:
            return NO_MEMORY
        if keep and self.kept_bytes + size > self.limit:
            self.release()
        self._make_room(size)
        try:
            buffer = create()
        except OutOfMemoryError:
            self.relieve()
            try:
                buffer = create()
            except OutOfMemoryError:
                raise self._exhausted(size) from None
        memory = Memory(buffer, size)
        self._estimate += size
        if keep:
            on_free = partial(self._idle.setdefault(size, {}).__setitem__, memory.serial)
            self._kept[memory.serial] = _Kept(buffer, size, on_free, weakref.ref(memory, on_free))
            self.kept_bytes += size
        else:
            self._count(memory)
        return memory

    def _make_room(self, size: int) -> None:
        """Drivers promise more memory than there is, and the system kills a process that then touches it."""
        room = self.traits.memory_bytes - size
        if self._estimate > room:
            if self.held_bytes > room:
                self.relieve()
            self._estimate = self.held_bytes
            if self._estimate > room:
                raise self._exhausted(size)

    def _exhausted(self, size: int) -> DeviceError:
        return DeviceError(
            f"{self.traits.name} is out of memory: {size:,} bytes were asked for, and tensors and workspaces "
            f"already hold {self.held_bytes:,} of its {self.traits.memory_bytes:,}"
        )
