"""The hot path: a call on device tensors that is like an earlier one goes straight to its launches.

Two calls are alike if their keys are equal. A key holds every argument's value and Python type, and every
tensor's device and layout, so whatever was checked for the first call holds for the second.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opkiln_runtime import binding, forking, results, running
from opkiln_runtime.abi import WORKSPACE, Definition
from opkiln_runtime.backend import Memory
from opkiln_runtime.binding import Bound
from opkiln_runtime.bounded import Bounded
from opkiln_runtime.devices import Device
from opkiln_runtime.dtypes import ITEM_BYTES
from opkiln_runtime.planner import CACHED_CALLS, Planner
from opkiln_runtime.tensor import Tensor, Workspace

# Stands for a value that cannot be part of a key. No key that holds it is ever stored.
_UNKEYED = object()
_OWN_TOKENS = frozenset({int, str, type(None), type, type(Ellipsis), Device})
_LONGEST_SEQUENCE = 32


def _token(value: Any, memories: list[Memory]) -> Hashable:
    """Python holds 1, 1.0 and True equal, and 0.0 and -0.0. Their tokens differ."""
    kind = type(value)
    if kind in _OWN_TOKENS:
        return value  # type: ignore[no-any-return]
    if kind is Tensor or kind is Workspace:
        memories.append(value._memory)
        return value._key  # type: ignore[no-any-return]
    if kind is float:
        return kind, value or math.copysign(math.inf, value), not value
    if kind is bool or isinstance(value, np.dtype):
        return kind, value
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if kind is slice:
        value = value.start, value.stop, value.step
    elif not isinstance(value, tuple | list) or len(value) > _LONGEST_SEQUENCE:
        return _UNKEYED
    tokens = [_token(item, memories) for item in value]
    return _UNKEYED if _UNKEYED in tokens else (kind, *tokens)


class Shortcut:
    __slots__ = ("apart", "literals", "may_fault", "out", "outputs", "run")

    def __init__(self, definition: Definition, bound: Bound, repeatable: running.Repeatable) -> None:
        routine, operands = repeatable
        self.run = routine.run
        self.outputs = definition.outputs
        self.literals = [tensor._memory for name, tensor in operands.items() if name in bound.literals]
        # The keyword that holds the outputs, if the caller gives them.
        self.out = None
        if bound.out:
            self.out = next(word for word, meaning in binding.spellings(definition).items() if meaning == "$out")
        self.may_fault = routine.may_fault

        def in_place(name: str, output: str) -> bool:
            a, b = operands[name]._layout, operands[output]._layout
            same = a[1:4] == b[1:4] and ITEM_BYTES[a.dtype] == ITEM_BYTES[b.dtype]
            return same and name in definition.in_place and output != WORKSPACE

        # The pairs of memories that must differ. Where they do not, the long way looks closer.
        slots = {name: slot for slot, name in enumerate(operands) if name not in bound.literals}
        written = [name for name in slots if name in bound.out or name == WORKSPACE]
        self.apart = [
            (slots[name], slots[output])
            for output in written
            for name in slots
            if name != output and not in_place(name, output)
        ]


class Caller(ABC):
    """What ops and plans share: they are called alike, and differ in how they bind arguments."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._shortcuts: Bounded[tuple[Hashable, ...], Shortcut] = Bounded(CACHED_CALLS)

    @abstractmethod
    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Bound, Device | None]:
        """The call, and the device to use if it names none."""

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        key: list[Hashable] = [len(args), *kwargs]
        memories = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is Tensor:
                key.append(value._key)
                memories.append(value._memory)
            else:
                key.append(_token(value, memories))
        shortcut = self._shortcuts.get(tuple(key))
        if shortcut is None or forking.stranded:
            return self._call_in_full(args, kwargs, key)
        for one, other in shortcut.apart:
            if memories[one] is memories[other]:
                return self._call_in_full(args, kwargs, key)
        if shortcut.literals:
            memories += shortcut.literals
        values = shortcut.run(memories)
        if shortcut.out is None:
            return values[0] if len(values) == 1 else results.pack(shortcut.outputs, values)
        out = kwargs[shortcut.out]
        if type(out) is Tensor and not shortcut.may_fault:
            return out
        given = binding.listed(out)
        for tensor in given if shortcut.may_fault else ():
            tensor._status = tensor.device._faults.status()
        return results.pack(shortcut.outputs, given)

    def _call_in_full(self, args: Sequence[Any], kwargs: Mapping[str, Any], key: Sequence[Hashable]) -> Any:
        definition = self._planner.definition
        bound, fallback = self._bind(args, kwargs)
        values, repeatable = running.run(self._planner, bound, fallback)
        if repeatable and _UNKEYED not in key:
            self._shortcuts.remember(tuple(key), Shortcut(definition, bound, repeatable))
        return results.pack(definition.outputs, values)
