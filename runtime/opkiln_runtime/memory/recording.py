"""Recordings: a thread's calls are noted instead of run, and are later queued again and again with no planning."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from opkiln_runtime.abi import Launch
from opkiln_runtime.backends.interface import NO_MEMORY, Command, Memory, Pinned
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.memory import spoilage
from opkiln_runtime.memory.pool import Pool
from opkiln_runtime.memory.spoilage import Region
from opkiln_runtime.memory.status import Faults, Verdict
from opkiln_runtime.system import forking

# What the threads that are inside a `with dev.record()` have noted, by their ids.
recorders: dict[int, Recorder] = {}
# Stands for the workspace that all of a recording's calls share, whose size is known only at the end.
SHARED_WORKSPACE = Memory(None, 0)

Place = tuple[Memory, Region]


def current() -> Recorder | None:
    return recorders.get(threading.get_ident())


def refuse_while_recording(what: str, remedy: str) -> None:
    if recorders and current():
        raise ArgumentError(f"{what} needs the host, so it cannot be recorded: {remedy}")


class _Result(Memory):
    """The memory of a recorded call's new output. Once no tensor has it, a later call's output may get its block."""

    __slots__ = ("block",)

    def __init__(self, block: Memory) -> None:
        super().__init__(block.buffer, block.size, block.serial)
        self.block = block


class Recorder:
    """The calls of a recording that is still being made."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.workspace_bytes = 0
        self.may_fault = False
        self.adopted: dict[int, Any] = {}
        # All the memory that the entries use.
        self.held: set[Memory] = set()
        self.entries: list[Pinned | Command] = []
        # What a replay reads before it has written it, and what it writes outside the results.
        self.reads: dict[Place, None] = {}
        self.writes: dict[Place, None] = {}
        # The memory that a fault of the replay would spoil.
        self.doubtful: weakref.WeakSet[Memory] = weakref.WeakSet()
        # By block: its latest result, with the op that makes it.
        self.results: dict[Memory, tuple[weakref.ref[_Result], Region, str]] = {}
        # The blocks whose results have been dropped, by size.
        self._idle: dict[int, dict[Memory, object]] = {}
        # For each memory that is written, a twin whose marks cover what is not yet.
        self._unwritten: dict[Memory, Memory] = {}

    def result(self, size: int, region: Region, op: str) -> Memory:
        """Memory for a new output, of a size that `Pool.size_class` gave."""
        if not size:
            return NO_MEMORY
        idle = self._idle.setdefault(size, {})
        block = idle.popitem()[0] if idle else self.pool.take(size)
        memory = _Result(block)
        self.results[block] = weakref.ref(memory, partial(idle.__setitem__, block)), region, op
        return memory

    def launch(self, source: str, launch: Launch, token: int, memories: Sequence[Memory]) -> None:
        self.entries.append(Pinned(source, launch, token, list(map(self._hold, memories))))
        self.may_fault |= bool(launch.faults and launch.may_fault)

    def copy(self, source: Memory, region: Region, op: str) -> Memory:
        size, backend = region.high - region.low, self.pool.backend
        copied = self.result(self.pool.size_class(size), Region(0, size), op)
        buffers = self._hold(source).buffer, self._hold(copied).buffer
        self.entries.append(lambda _: backend.copy(buffers[0], region.low, size, buffers[1]))
        self.write([(copied, Region(0, size))], self.read([(source, region)]))
        return copied

    def read(self, places: Sequence[Place]) -> bool:
        """Says whether a fault of the replay would spoil any of them."""
        for memory, region in places:
            twin = self._unwritten.get(memory)
            if not self._owns(memory) and (twin is None or spoilage.sources(twin, region)):
                self.reads[memory, region] = None
        return any(memory in self.doubtful for memory, _ in places)

    def write(self, places: Sequence[Place], doubtful: bool) -> None:
        for memory, region in places:
            if doubtful and memory is not NO_MEMORY:
                self.doubtful.add(memory)
            if not self._owns(memory):
                self.writes[memory, region] = None
                if memory not in self._unwritten:
                    self._unwritten[memory] = Memory(None, 0)
                    spoilage.write(self._unwritten[memory], Region(0, memory.size), frozenset([Verdict(NO_MEMORY)]))
                spoilage.write(self._unwritten[memory], region, frozenset())

    def _owns(self, memory: Memory) -> bool:
        return isinstance(memory, _Result) and memory.block in self.results

    def _hold(self, memory: Memory) -> Memory:
        if isinstance(memory, _Result) and self._owns(memory):
            memory = memory.block
        self.held.add(memory)
        return memory


class _Held:
    """A recording's memory and kernels, which a forked child must not release."""

    def __init__(self, objects: object) -> None:
        self._objects = objects

    def holdings(self) -> object:
        return self._objects


class Recording:
    """Calls on device tensors, which `run` repeats. `with dev.record() as step:` makes one."""

    def __init__(self, pool: Pool, faults: Faults, turn: threading.Lock) -> None:
        self._pool, self._faults, self._turn = pool, faults, turn
        self._thread: int | None = None
        self._commands: list[Command] | None = None
        self._kernels: tuple[Launch, ...] = ()
        self._workspace_bytes = 0

    def __enter__(self) -> Self:
        forking.check()
        if current():
            raise ArgumentError("record: this thread is recording already, and recordings do not nest")
        if self._thread is not None:
            raise ArgumentError("record: a recording is made once; call dev.record() for another")
        self._thread = threading.get_ident()
        recorders[self._thread] = Recorder(self._pool)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._thread is not None
        recorder = recorders.pop(self._thread)
        for result, region, op in recorder.results.values():
            if memory := result():
                recorder.writes[memory, region] = None
                unset = Verdict(NO_MEMORY, ArgumentError)
                unset.message = f"{op}: its result has no value, because the recording that makes it has not run"
                spoilage.write(memory, region, frozenset([unset]))
        if error is None:
            self._finish(recorder)

    def _finish(self, recorder: Recorder) -> None:
        # The queue runs one launch at a time, so every call can have the same bytes.
        workspace = self._pool.allocate(recorder.workspace_bytes)
        commands: list[Command] = []
        for _, entries in itertools.groupby(recorder.entries, type):
            launches = []
            for entry in entries:
                if isinstance(entry, Pinned):
                    memories = [workspace if each is SHARED_WORKSPACE else each for each in entry.memories]
                    launches.append(entry._replace(memories=memories))
                else:
                    commands.append(entry)
            if launches:
                commands.append(self._pool.backend.pin(launches, self._pool.relieve))
        self._held = _Held((recorder.held, workspace, commands))
        forking.holders.add(self._held)
        self._reads = list(recorder.reads)
        self._writes = [(memory, region, memory in recorder.doubtful) for memory, region in recorder.writes]
        self._may_fault, self._adopted = recorder.may_fault, list(recorder.adopted.values())
        self._idle_word = self._faults.idle_word
        self._kernels = tuple(entry.launch for entry in recorder.entries if isinstance(entry, Pinned))
        self._workspace_bytes, self._commands = recorder.workspace_bytes, commands

    @property
    def kernels(self) -> tuple[Launch, ...]:
        """Its launches in order, as in `Plan.kernels`."""
        return self._kernels

    @property
    def workspace_bytes(self) -> int:
        """The size of the one workspace that its calls share."""
        return self._workspace_bytes

    def run(self) -> None:
        """Queues the recorded launches, on the same tensors, and does not wait. Any thread may call it."""
        if forking.stranded or recorders:
            forking.check()
            refuse_while_recording("run() of a recording", "call it after the `with` block")
        if self._commands is None:
            raise ArgumentError("run: the recording is not complete: its `with` block must end, with no exception")
        with self._turn:
            if self._adopted:
                self._pool.backend.follow(self._adopted)
            verdict = self._faults.begin() if self._may_fault else None
            word = verdict.word if verdict else self._idle_word
            inherited: frozenset[Verdict] = frozenset()
            for memory, region in self._reads:
                if memory.marks:
                    inherited |= spoilage.sources(memory, region)
            sources = inherited | {verdict} if verdict else inherited
            try:
                for command in self._commands:
                    command(word)
            finally:
                if verdict:
                    self._faults.queued(verdict)
                for memory, region, doubtful in self._writes:
                    if doubtful or inherited or memory.marks:
                        spoilage.write(memory, region, sources if doubtful else inherited)
                if self._adopted:
                    self._pool.backend.precede(self._adopted)

    def __repr__(self) -> str:
        return f"<Recording of {len(self._kernels)} launches on {self._pool.traits.name}>"
