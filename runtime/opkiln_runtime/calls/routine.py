"""A call's launches, built and ready to queue on any memory of the layouts they were planned for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opkiln_runtime import layouts
from opkiln_runtime.abi import WORKSPACE, Definition, Launch, Layout
from opkiln_runtime.backends.interface import NO_MEMORY, Memory, OutOfMemoryError, Step
from opkiln_runtime.calls.turns import Stretch
from opkiln_runtime.calls.windows import Box
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.memory import spoilage
from opkiln_runtime.memory.devices import Device, Tensor, layout_key
from opkiln_runtime.memory.recording import SHARED_WORKSPACE, Recorder
from opkiln_runtime.memory.status import Verdict

_STATUS = "$status"


class Built(NamedTuple):
    launch: Launch
    step: Step
    source: str
    token: int


class Routine:
    """Holds no tensor. Its caller passes the memories named in `given`, and it allocates the rest."""

    def __init__(
        self,
        device: Device,
        stretches: Sequence[tuple[Stretch, Sequence[Built]]],
        workspace_bytes: int,
        given: Sequence[str],
        arguments: Mapping[str, Any],
        outputs: Mapping[str, Layout],
        window: Box | None,
        definition: Definition,
    ) -> None:
        self.device = device
        self._stretches = stretches
        # Each launch of a stretch stands here once, however often it `repeats`.
        self.built = built = [each for _, own in stretches for each in own]
        self.repeats = any(stretch.repeats > 1 for stretch, _ in stretches)
        self.workspace_bytes = workspace_bytes
        pool = device._pool
        fresh = {name: layout for name, layout in outputs.items() if name not in given}
        self._fresh = [
            (pool.size_class(layouts.byte_count(layout)), layout, layout_key(device, layout))
            for layout in fresh.values()
        ]
        pool.check(workspace_bytes, "the workspace")
        self._scratch = 0 if WORKSPACE in given else pool.size_class(workspace_bytes)
        self._takes_turns = WORKSPACE in given and workspace_bytes > 0
        self._checked = any(launch.faults for launch, *_ in built)
        self.may_fault = any(launch.faults and launch.may_fault for launch, *_ in built)

        # The order in which `run` appends to the memories. The last one stands for all that are absent.
        names = [*given, *fresh, *[WORKSPACE] * bool(self._scratch), *[_STATUS] * self._checked]
        slots = {name: slot for slot, name in enumerate(names)}
        self._slots = slots
        self._steps = [pair for stretch, own in stretches for pair in self._steps_of(stretch, own)]
        self._reads = [(slots[name], spoilage.region(arguments[name])) for name in given if name in arguments]
        self._writes = [
            (slots[name], spoilage.region(layouts.subscript(layout, window.slices) if window else layout))
            for name, layout in outputs.items()
        ]
        self._updates = [(slots[name], spoilage.region(arguments[name])) for name in definition.inout]
        self._faults_spoil = definition.faults_spoil
        self._simple = not (self._scratch or self._takes_turns or self._checked)
        # Set if queuing this step is all that `run` does on memories without marks.
        self.only_step = self._steps[0] if self._simple and not fresh and len(built) == 1 and not self.repeats else None

    def _steps_of(self, stretch: Stretch, built: Sequence[Built]) -> list[tuple[Step, list[int]]]:
        steps = [
            (step, [self._slots.get(name, -1) for name in (*launch.buffers, *[_STATUS] * bool(launch.faults))])
            for launch, step, *_ in built
        ]
        relieve = self.device._pool.relieve

        def repeated(memories: Sequence[Memory], _: Sequence[int]) -> None:
            for geometries in stretch.geometries():
                for (step, slots), geometry in zip(steps, geometries, strict=True):
                    try:
                        step(memories, slots, geometry)
                    except OutOfMemoryError:
                        relieve()
                        try:
                            step(memories, slots, geometry)
                        except OutOfMemoryError as error:
                            # The caller must not try the whole stretch again.
                            raise DeviceError(*error.args) from None

        return steps if stretch.repeats == 1 else [(repeated, [])]

    def run(self, memories: list[Memory]) -> list[Tensor]:
        """Queues the launches, and gives the outputs that it allocated."""
        device = self.device
        results = []
        for size, layout, key in self._fresh:
            memory = device._pool.take(size)
            memories.append(memory)
            results.append(Tensor(device, memory, layout, key))
        simple = self._simple
        for memory in memories:
            if memory.marks:
                simple = False
        if not simple:
            self._run_with_care(memories)
            return results
        memories.append(NO_MEMORY)
        for step, slots in self._steps:
            try:
                step(memories, slots)
            except OutOfMemoryError:
                self.retry(step, memories, slots)
        return results

    def note(self, recorder: Recorder, memories: list[Memory], op: str) -> list[Tensor]:
        """As `run`, but the launches go to a recording."""
        results = [
            Tensor(self.device, recorder.result(size, spoilage.region(layout), op), layout, key)
            for size, layout, key in self._fresh
        ]
        memories += [result._memory for result in results]
        if self._scratch:
            memories.append(SHARED_WORKSPACE)
            recorder.workspace_bytes = max(recorder.workspace_bytes, self.workspace_bytes)
        memories.append(NO_MEMORY)
        for stretch, built in self._stretches:
            for launch, (_, _, source, token) in zip(stretch.written_out(), itertools.cycle(built)):
                recorder.launch(source, launch, token, [memories[self._slots.get(name, -1)] for name in launch.buffers])
        reads, writes, updates = (
            [(memories[slot], region) for slot, region in each] for each in (self._reads, self._writes, self._updates)
        )
        inherited = recorder.read(reads)
        recorder.write(writes, inherited or self.may_fault)
        recorder.write(updates, inherited or (self.may_fault and self._faults_spoil))
        return results

    def _run_with_care(self, memories: list[Memory]) -> None:
        faults = self.device._faults
        if self._scratch:
            memories.append(self.device._pool.take(self._scratch))
        verdict = faults.begin() if self.may_fault else None
        if self._checked:
            memories.append(verdict.word if verdict else faults.idle_word)
        memories.append(NO_MEMORY)
        inherited: frozenset[Verdict] = frozenset()
        for slot, region in self._reads:
            if memories[slot].marks:
                inherited |= spoilage.sources(memories[slot], region)
        sources = inherited | {verdict} if verdict else inherited
        try:
            self._queue(memories)
        finally:
            if verdict:
                faults.queued(verdict)
            for slot, region in self._writes:
                if sources or memories[slot].marks:
                    spoilage.write(memories[slot], region, sources)
            if doubts := sources if self._faults_spoil else inherited:
                for slot, region in self._updates:
                    spoilage.write(memories[slot], region, doubts)

    def _queue(self, memories: Sequence[Memory]) -> None:
        if self._takes_turns:
            with self.device._turn:
                self._queue_steps(memories)
        else:
            self._queue_steps(memories)

    def _queue_steps(self, memories: Sequence[Memory]) -> None:
        for step, slots in self._steps:
            try:
                step(memories, slots)
            except OutOfMemoryError:
                self.retry(step, memories, slots)

    def retry(self, step: Step, memories: Sequence[Memory], slots: Sequence[int]) -> None:
        """GPU drivers find a buffer its memory only when a launch first uses it."""
        self.device._pool.relieve()
        step(memories, slots)
