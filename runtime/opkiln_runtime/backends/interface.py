"""What the runtime needs from a device API. Everything above this is the same for all of them."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from opkiln_runtime.abi import Launch, Layout, Target
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.host import Array

# Never reused, unlike addresses, so a kernel can tell that an argument is unchanged without holding it.
_serials = itertools.count(1)


class Memory:
    """One of a backend's buffers."""

    __slots__ = ("__weakref__", "buffer", "marks", "serial", "size")

    def __init__(self, buffer: Any, size: int, serial: int = 0) -> None:
        self.buffer = buffer
        self.size = size
        self.serial = serial or next(_serials)
        # Its parts that a failed checked read may have spoiled; see `spoilage`.
        self.marks: tuple[Any, ...] = ()


# What a kernel gets for an absent or empty tensor.
NO_MEMORY = Memory(None, 0)

# Queues one launch. Its buffers are the memories at the given positions. A third argument, which GLES does not take,
# is a geometry to use in place of the launch's own.
Step: TypeAlias = Callable[..., None]
# Queues work on buffers that are settled. It takes the status word.
Command: TypeAlias = Callable[[Memory], None]


class OutOfMemoryError(DeviceError):
    """The driver found no memory. Nothing was queued, so the request can be made again."""


class GroupTooLargeError(DeviceError):
    """The driver cannot run a kernel in work-groups as large as planned."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit


@dataclass(frozen=True)
class Traits:
    """What a device is, and can do."""

    name: str
    # "cpu", "gpu", "accelerator" or "simulator".
    kind: str
    # Changes when the device or its driver does. Names its files in the cache.
    fingerprint: str
    target: Target
    # Of kernel files, with its dot.
    suffix: str
    largest_allocation: int
    memory_bytes: int
    missing_types: frozenset[str] = frozenset()
    # The boundary on which host memory must start for `borrow`; None if the device cannot use it.
    host_alignment: int | None = None
    # Whether kernels work on the same bytes that the host sees through `Backend.share`.
    shares_memory: bool = False
    # The GPU's number, if its work goes through CUDA.
    cuda: int | None = None


class Adopted(NamedTuple):
    """Where an array of the device API's own library keeps its elements."""

    memory: Memory
    layout: Layout


class Pinned(NamedTuple):
    """What `Backend.build` takes, and the launch's buffers."""

    source: str
    launch: Launch
    token: int
    memories: Sequence[Memory]


class Backend(ABC):
    """One in-order queue on one device. Any thread may call any method. Failures are `DeviceError`s."""

    traits: Traits
    # The API's own queue object, for users who mix in their own work.
    queue: Any = None

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A new buffer. It is freed once it is unreferenced and the queued work is done with it."""

    @abstractmethod
    def upload(self, data: Array) -> Any:
        """A new buffer with a copy of these bytes. Does not wait for the queue."""

    @abstractmethod
    def read(self, buffer: Any, offset: int, into: Array) -> None:
        """Waits for the queue, and fills `into` with the bytes from `offset` on."""

    @abstractmethod
    def write(self, buffer: Any, offset: int, data: Array) -> None:
        """Waits for the queue, and stores these bytes from `offset` on."""

    @abstractmethod
    def copy(self, source: Any, offset: int, size: int, destination: Any) -> None:
        """Queues a copy to the start of `destination`."""

    @abstractmethod
    def build(self, source: str, launch: Launch, token: int) -> Step:
        """Makes a launch ready to queue. `token` is 0 unless its last buffer is a status word."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when everything queued has run."""

    def pin(self, launches: Sequence[Pinned], relieve: Callable[[], None]) -> Command:
        """Makes launches ready to queue in turn, from one thread at a time. The caller keeps their memories alive.

        A launch that finds no memory is tried once more, after `relieve`.
        """
        steps = [(self.build(source, launch, token), memories, token) for source, launch, token, memories in launches]

        def command(word: Memory) -> None:
            for step, memories, token in steps:
                arguments = [*memories, word], range(len(memories) + bool(token))
                try:
                    step(*arguments)
                except OutOfMemoryError:
                    relieve()
                    step(*arguments)

        return command

    def vet(self, launch: Launch) -> None:  # noqa: B027
        """Raises `UnsupportedError` if a launch is beyond a limit that planners do not know of."""

    def borrow(self, data: Array, writable: bool) -> Any:
        """A buffer that is these very bytes. They must outlive the work that uses it."""
        raise DeviceError(f"{self.traits.name} cannot work in the host's memory")

    def publish(self, buffer: Any, size: int) -> None:  # noqa: B027
        """Makes what was written to a borrowed buffer visible to the host by the next wait."""

    def share(self, buffer: Any, size: int) -> Array:
        """The very bytes of a buffer that `allocate` or `upload` made, on a device that `shares_memory`."""
        raise DeviceError(f"{self.traits.name} does not keep its buffers in the host's memory")

    def address(self, buffer: Any) -> int:
        """Waits for the queue, and gives a buffer's address on a `cuda` device."""
        raise DeviceError(f"the buffers of {self.traits.name} have no addresses")

    def adopt(self, array: Any) -> Adopted:
        """Wraps an array of the API's own library without a copy."""
        raise DeviceError(f"{self.traits.name} cannot use a {type(array).__name__}")

    def follow(self, adopted: Sequence[Any]) -> None:  # noqa: B027
        """Makes what is queued next wait for the work that adopted arrays' owners have queued on them."""

    def precede(self, adopted: Sequence[Any]) -> None:  # noqa: B027
        """Makes the owners' later work on adopted arrays wait for what is queued now."""
