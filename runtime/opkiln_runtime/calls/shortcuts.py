"""The hot path: a call that is like an earlier one goes straight to its launches.

Two calls are alike if their keys are equal. A key holds every argument's value and Python type, and every
tensor's device and layout, so whatever was checked for the first call holds for the second.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkiln_runtime import host
from opkiln_runtime.abi import WORKSPACE, Definition
from opkiln_runtime.backends.interface import NO_MEMORY, OutOfMemoryError
from opkiln_runtime.calls import binding, results, running
from opkiln_runtime.calls.binding import Bound
from opkiln_runtime.calls.borrowing import ArrayShortcut
from opkiln_runtime.calls.planner import CACHED_CALLS, Planner
from opkiln_runtime.calls.running import Ran
from opkiln_runtime.dtypes import ITEM_BYTES
from opkiln_runtime.memory import recording
from opkiln_runtime.memory.devices import Device, Tensor, Workspace
from opkiln_runtime.memory.recording import recorders
from opkiln_runtime.system import forking
from opkiln_runtime.system.bounded import Bounded

# Stands for a value that cannot be part of a key. No key that holds it is ever stored.
_UNKEYED = object()
_OWN_TOKENS = frozenset({int, str, type(None), type, type(Ellipsis), Device})
_LONGEST_SEQUENCE = 32


def _token(value: Any, data: list[Any]) -> object:
    """A value's part of a key. The memory or array that the key leaves out is added to `data`."""
    kind = type(value)
    if kind in _OWN_TOKENS:
        return value
    if kind is Tensor or kind is Workspace:
        data.append(value._memory)
        return value._key
    # Python holds 1, 1.0 and True equal, and 0.0 and -0.0. Their tokens must differ.
    if kind is float:
        return kind, value, math.copysign(1.0, value)
    if kind is bool or isinstance(value, np.dtype):
        return kind, value
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if kind is np.ndarray and value.size and (flags := value.flags).aligned:
        data.append(value)
        return kind, value.dtype, value.shape, value.strides, flags.writeable
    if kind is slice:
        value = value.start, value.stop, value.step
    elif not isinstance(value, tuple | list) or len(value) > _LONGEST_SEQUENCE:
        return _UNKEYED
    tokens = [_token(item, data) for item in value]
    return _UNKEYED if _UNKEYED in tokens else (kind, *tokens)


class Shortcut:
    """Repeats a call on device tensors."""

    __slots__ = ("apart", "literals", "only_step", "out", "outputs", "routine")

    def __init__(self, definition: Definition, bound: Bound, ran: Ran) -> None:
        routine, operands = ran.routine, ran.operands
        self.routine = routine
        self.only_step = routine.only_step
        self.outputs = definition.outputs
        self.literals = [tensor._memory for name, tensor in operands.items() if name in bound.literals]
        if self.only_step and -1 in self.only_step[1]:
            self.literals.append(NO_MEMORY)
        # The keyword that holds the outputs, if the caller gives them.
        self.out = ""
        if bound.out:
            self.out = next(word for word, meaning in binding.spellings(definition).items() if meaning == "$out")
        if definition.outputs and type(bound.options.get("out")) is not Tensor:
            self.only_step = None

        def in_place(name: str, output: str) -> bool:
            a, b = operands[name]._layout, operands[output]._layout
            same = (a.shape, a.strides, a.offset) == (b.shape, b.strides, b.offset)
            return same and ITEM_BYTES[a.dtype] == ITEM_BYTES[b.dtype] and name in definition.in_place

        # The pairs of memories that must differ. Where they do not, the long way looks closer.
        slots = {name: slot for slot, name in enumerate(operands) if name not in bound.literals}
        self.apart = [
            (slots[name], slots[written])
            for written in slots
            for name in slots
            if name != written
            and (written in (WORKSPACE, *bound.inout) or (written in bound.out and not in_place(name, written)))
        ]


class Caller(ABC):
    """What ops and plans share: they are called alike, and differ in how they bind arguments."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._shortcuts: Bounded[tuple[object, ...], Shortcut] = Bounded(CACHED_CALLS)
        self._array_shortcuts: Bounded[tuple[object, ...], ArrayShortcut] = Bounded(CACHED_CALLS)

    @abstractmethod
    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Bound, Device | None]:
        """The call, and the device to use if it names none."""

    def _forget(self) -> None:
        """Makes later calls plan afresh."""
        self._shortcuts.clear()
        self._array_shortcuts.clear()
        self._planner.forget()

    # A launch takes only microseconds, so this spells out what further calls would say more neatly.
    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        key: list[object] = []
        memories = []
        for value in args:
            if type(value) is Tensor:
                key.append(value._key)
                memories.append(value._memory)
            else:
                key.append(value if type(value) is int else (_token(value, memories),))
        for word in kwargs:
            value = kwargs[word]
            key.append(word)
            if type(value) is Tensor:
                key.append(value._key)
                memories.append(value._memory)
            else:
                key.append(value if type(value) is int else (_token(value, memories),))
        shortcut = self._shortcuts.get(tuple(key))
        if shortcut is None or forking.stranded or (recorders and recording.current()):
            return self._call_in_full(args, kwargs, tuple(key), memories)
        for one, other in shortcut.apart:
            if memories[one] is memories[other]:
                return self._call_in_full(args, kwargs, tuple(key), memories)
        if shortcut.literals:
            memories += shortcut.literals
        if shortcut.only_step:
            for memory in memories:
                if memory.marks:
                    break
            else:
                step, slots = shortcut.only_step
                try:
                    step(memories, slots)
                except OutOfMemoryError:
                    shortcut.routine.retry(step, memories, slots)
                return kwargs.get(shortcut.out)
        values = shortcut.routine.run(memories)
        if shortcut.out:
            return results.pack(shortcut.outputs, binding.listed(kwargs[shortcut.out]))
        return values[0] if len(values) == 1 else results.pack(shortcut.outputs, values)

    def _call_in_full(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], key: tuple[object, ...], data: Sequence[Any]
    ) -> Any:
        definition = self._planner.definition
        on_arrays = self._array_shortcuts.get(key)
        if on_arrays and not forking.stranded and not recording.current():
            values = on_arrays.run(data)
            if values is not None:
                return results.pack(definition.outputs, values)

        bound, fallback = self._bind(args, kwargs)
        given = [value for value in (*args, *kwargs.values()) if value is not None]
        for name, value in zip(bound.order, given, strict=False):
            host.check_untracked(value, f"{definition.name}: {name}")
        ran = running.run(self._planner, bound, fallback)
        # An array that stood for a setting would be in `data`, and its value in no key.
        operands = len(bound.tensors) - len(bound.literals) + ("workspace" in bound.options)
        if (_UNKEYED,) not in key and len(data) == operands:
            if ran.on_given_tensors:
                self._shortcuts.remember(key, Shortcut(definition, bound, ran))
            elif ran.on_given_arrays and all(type(each) is np.ndarray for each in data):
                names_device = fallback is not None or "device" in bound.options
                if on_arrays is None or on_arrays.device is not ran.routine.device:
                    on_arrays = self._array_shortcuts.remember(key, ArrayShortcut(bound, ran, names_device))
                on_arrays.learn(data, ran)
        return results.pack(definition.outputs, ran.results)
