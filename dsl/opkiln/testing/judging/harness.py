"""Calls an implementation in guarded memory, and judges what it does."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from opkiln.reference import Mismatch, Output
from opkiln.reference.formats import bits_of, decode
from opkiln.reference.windows import Window
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.values import Array
from opkiln.testing.judging import calls
from opkiln.testing.judging.calls import Call, Expected, Natives
from opkiln.testing.judging.libraries import Library, Native
from opkiln.testing.judging.signatures import Signature
from opkiln.testing.running.findings import Finding
from opkiln_runtime import ArgumentError, host
from opkiln_runtime.dtypes import CODES, ITEM_BYTES, numpy_dtype, type_name
from opkiln_runtime.host import HostTensor

# Hears of each call as it starts, and gets None when it has ended.
Listener = Callable[[Call | None], None]

# How long a wrong result is watched, in case that work is still under way on it.
_PATIENCE = 0.25
# Beyond this many bytes, the implementation's oldest tensors are inspected early and let go.
_MOST_KEPT = 1 << 28


@dataclass
class Verdict:
    """Of some calls on the same memory."""

    finding: Finding | None = None
    # The calls that were made. A finding is about the last.
    made: list[Case] = field(default_factory=list)
    # Whether the finding is known to come from the call before.
    follows: bool = False
    # Whether the last call has been made, and has passed, before.
    repeated: bool = False
    # Whether no call has said much, and how many elements all have judged.
    inconclusive: bool = True
    elements: int = 0
    # By the type of an output, the worst error as a share of its bound.
    shares: dict[str, float] = field(default_factory=dict)


class _Earlier(NamedTuple):
    """A result of the call before: what it held then, and just before this call."""

    result: Native
    seen: Array
    held: Array


class _Allocations:
    """The memory of the tensors that an implementation makes during a call: poisoned, and between guards."""

    def __init__(self, library: Library, poison: int) -> None:
        self._library, self._poison = library, poison
        self._blocks: deque[tuple[Native, int]] = deque()
        self._kept = 0
        self._finding: Finding | None = None

    def allocate(self, size: int, zeroed: bool) -> Native:
        guard = 4 * calls.guard_for(size // 4)
        block = self._library.empty(size + 2 * guard)
        block[:] = self._poison
        if zeroed:
            block[guard:-guard] = 0
        self._blocks.append((block, guard))
        self._kept += len(block)
        while self._kept > _MOST_KEPT and len(self._blocks) > 4:
            self._inspect()
        return block[guard:-guard]

    def _inspect(self) -> None:
        block, guard = self._blocks.popleft()
        self._kept -= len(block)
        size = len(block) - 2 * guard
        for start in (guard + size, 0):
            changed = np.flatnonzero(self._library.read(block[start : start + guard]) != self._poison)
            if changed.size and not self._finding:
                position, tensor = start - guard + int(changed[0]), f"a tensor of {size} bytes that it had allocated"
                self._finding = calls.written_beside(tensor, position, size, "byte")

    def stray(self) -> Finding | None:
        while self._blocks:
            self._inspect()
        return self._finding


class Harness:
    def __init__(self, subject: Subject, function: Callable[..., Any], library: Library, listener: Listener) -> None:
        self._function, self._library, self._listener = function, library, listener
        self.signature = Signature(subject, function)
        self._inout = [tensor.name for tensor in subject.checked.inout]
        self._patience = _PATIENCE

    def run(self, sequence: Iterable[Call], *, guarding: bool = True) -> Verdict:
        """Makes calls that differ in their values at most, on the very same tensors, until one fails.

        Unless it is `guarding`, the implementation's own tensors get their usual memory.
        """
        verdict, earlier = Verdict(), dict[str, _Earlier]()
        for call in sequence:
            expected = call.expected
            if not verdict.made:
                buffers, tensors = self._laid_out(call)
            call.load(self._library, buffers)
            for tensor in tensors.values():
                host.announce_write(tensor.array if isinstance(tensor, HostTensor) else tensor)
            # A result may be a view of an input, and then it has just changed.
            earlier = {name: each._replace(held=self._library.read(each.result)) for name, each in earlier.items()}
            verdict.repeated = bool(verdict.made) and verdict.made[-1] is call.case
            verdict.made += [call.case] * (not verdict.repeated)
            self._listener(call)
            answer = self._answer(call, buffers, tensors, guarding)
            self._listener(None)
            verdict.finding = answer if isinstance(answer, Finding) else self._judged(call, *answer, earlier, verdict)
            if verdict.finding:
                verdict.inconclusive = False
                break
            verdict.inconclusive = verdict.inconclusive and _inconclusive(expected)
            # A large result must not be held while the next is made.
            del answer
        return verdict

    def _laid_out(self, call: Call) -> tuple[Natives, Natives]:
        buffers, tensors = {}, {}
        for name in (*call.case.inputs, *self.signature.outputs * bool(self.signature.targets)):
            layout = call.memory.places[name].layout
            item = ITEM_BYTES[layout.dtype]
            buffers[name] = self._library.empty(call.memory.lengths[name] * item)
            view = self._library.view(buffers[name][layout.offset * item :], layout.dtype, layout.shape, layout.strides)
            tensors[name] = HostTensor(view, layout.dtype, *layout[4:]) if layout.dtype in CODES else view
        return buffers, tensors

    def _answer(
        self, call: Call, buffers: Natives, tensors: Natives, guarding: bool
    ) -> tuple[Natives, list[Array]] | Finding:
        """The results, and what their windows held at the moment when the call returned."""
        library, allocations = self._library, _Allocations(self._library, call.poison)
        positional, keywords = self.signature.arguments(call.case, tensors)
        keywords |= {name: library.dtype(type_name(v)) for name, v in keywords.items() if isinstance(v, np.dtype)}
        try:
            with np.errstate(all="ignore"), library.allocating(allocations.allocate) if guarding else nullcontext():
                returned = self._function(*positional, **keywords)
            results = self._results(call, returned, tensors)
            if isinstance(results, Finding):
                return results
            seen = [library.read(results[output.name], window) for window, output in call.expected]
            library.wait()
        except Exception as error:  # On a valid call, any error is a finding. A device may raise it late.
            return Finding("error", f"a valid call raised {type(error).__name__}: {error}")
        written = (*self._inout, *self.signature.outputs)
        return call.stray(library, buffers, written) or allocations.stray() or (results, seen)

    def _judged(
        self, call: Call, results: Natives, seen: list[Array], earlier: dict[str, _Earlier], verdict: Verdict
    ) -> Finding | None:
        """Notes in `verdict` what it has judged, and in `earlier` what the next call must leave alone."""
        library = self._library
        more = call.suspects(library, results)
        seen += [library.read(results[output.name], window) for window, output in more]
        for (window, output), found in zip([*call.expected, *more], seen, strict=True):
            name, before = output.name, earlier.get(output.name)
            if verdict.repeated and before and _same(before.seen, found):
                continue
            mismatch = output.compare(_by_value(found, output))
            if self._changes(results[name], window, found, patiently=mismatch is not None):
                return Finding("stray", f"{name} was still being written after the call had returned")
            if mismatch:
                verdict.follows = before is not None and _same(before.seen, found)
                return _wrong(mismatch, Expected(window, output), found, call.poison, stale=verdict.follows)
            returned = not self.signature.targets and name not in self._inout
            if before and returned and not _same(library.read(before.result), before.held):
                verdict.follows = True
                return Finding("stray", f"it overwrote the {name} that it had returned from the call before")
            verdict.elements += found.size
            if output.type.kind == "float" and found.size:
                share = float(_shares(found, output).max())
                verdict.shares[str(output.type)] = max(verdict.shares.get(str(output.type), 0.0), share)
            if window is None:
                earlier[name] = _Earlier(results[name], found, found)
        return None

    def _results(self, call: Call, returned: Any, tensors: Natives) -> Natives | Finding:
        names = self.signature.outputs
        found = {name: tensors[name] for name in (*self._inout, *names * bool(self.signature.targets))}
        if names and not self.signature.targets:
            several = isinstance(returned, tuple | list) and not isinstance(returned, HostTensor)
            given = list(returned) if several else [] if returned is None else [returned]
            if len(given) != len(names):
                return Finding("inference", f"it gave {len(given)} results, not {', '.join(names)}")
            found |= zip(names, given, strict=True)
        results = {}
        for name, each in found.items():
            layout = call.memory.places[name].layout
            wanted = numpy_dtype(layout.dtype)
            try:
                result = results[name] = self._library.adopt(_typed(each, wanted))
                held = numpy_dtype(type_name(result.dtype))
            except ArgumentError as error:
                return Finding("inference", f"{name} {error}")
            if (tuple(result.shape), held) != (layout.shape, wanted):
                return Finding("inference", f"{name} is {held}{list(result.shape)}, not {wanted}{list(layout.shape)}")
        return results

    def _changes(self, result: Native, window: Window | None, seen: Array, *, patiently: bool) -> bool:
        """Only the first wrong result that stays as it is gets waited for: shrinking makes hundreds."""
        deadline = time.monotonic() + self._patience * patiently
        while _same(self._library.read(result, window), seen):
            if time.monotonic() >= deadline:
                self._patience *= not patiently
                return False
            time.sleep(_PATIENCE / 50)
        return True


def _typed(result: Any, wanted: np.dtype[Any]) -> Any:
    """A Python number has no type of its own."""
    if isinstance(result, HostTensor):
        return result.array
    if isinstance(result, bool | int | float) and not isinstance(result, np.generic):
        return (
            np.asarray(result).astype(wanted) if np.can_cast(type(result), wanted, "same_kind") else np.asarray(result)
        )
    return result


def _same(a: Array, b: Array) -> bool:
    return a.tobytes() == b.tobytes()


def _by_value(found: Array, output: Output) -> Array:
    """With the spec's bits wherever the value is the same: which zero or which NaN another's kernel gives is open."""
    if output.type.kind != "float":
        return found
    with np.errstate(all="ignore"):
        ours, theirs = decode(output.array, output.type), decode(found.astype(output.array.dtype), output.type)
    return np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), output.array, found)


def _shares(found: Array, output: Output) -> Array:
    """Each element's error over the room that its bounds leave on that side; 0 where either is not finite."""
    with np.errstate(all="ignore"):
        nominal = decode(output.array, output.type)
        error = decode(found.astype(output.array.dtype), output.type) - nominal
        room = np.where(error > 0, output.high, output.low) - nominal
        return np.asarray(np.nan_to_num(error / room, posinf=0, neginf=0))


def _inconclusive(expected: list[Expected]) -> bool:
    for name in {each.output.name for each in expected}:
        marks = np.concatenate([np.ravel(each.output.inconclusive) for each in expected if each.output.name == name])
        if 2 * marks.sum() > marks.size:
            return True
    return False


def _wrong(mismatch: Mismatch, expected: Expected, found: Array, poison: int, *, stale: bool) -> Finding:
    (window, output), at = expected, mismatch.index
    if window is not None:
        mismatch = replace(mismatch, index=tuple(axis[place] for axis, place in zip(window, at, strict=True)))
    text = str(mismatch)
    if set(bits_of(found)[at].tobytes()) == {poison} and (found.itemsize > 1 or mismatch.count > 1):
        text += ". These are the bytes that unused memory was filled with: it was never written, or came from there"
    elif stale:
        text += f". This is the {output.name} of the call before, which had other values"
    elif output.type.kind == "float" and (share := _shares(found, output)[at]) > 1:
        text += f". The error is {share:.3g} times its bound"
    return Finding("value", text, mismatch=mismatch)
