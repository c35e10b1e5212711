"""Repeats a call on NumPy arrays, on a device that works in the host's memory.

A buffer starts on the device's boundary, and arrays that meet share one. So a routine serves the calls whose arrays lie
alike in their buffers. That also settles which of them overlap, so what was checked for the first call holds.
"""

from __future__ import annotations

from collections.abc import Sequence

from opkiln_runtime import host, layouts, quantized
from opkiln_runtime.backends.interface import Memory
from opkiln_runtime.calls.binding import Bound
from opkiln_runtime.calls.routine import Routine
from opkiln_runtime.calls.running import Ran
from opkiln_runtime.choosing import discovery
from opkiln_runtime.dtypes import ITEM_BYTES
from opkiln_runtime.memory import spoilage
from opkiln_runtime.system.bounded import Bounded

_PLACEMENTS = 64

# For each array, the number of its buffer and how many bytes into that its first element lies.
Placement = tuple[tuple[int, int], ...]


class ArrayShortcut:
    """For the calls of one key. Its arrays are the call's own, and then the new outputs."""

    def __init__(self, bound: Bound, ran: Ran, names_device: bool) -> None:
        self.device = ran.routine.device
        self._names_device = names_device
        self._names = [name for name in ran.operands if name not in bound.literals]
        self._literals = [tensor._memory for name, tensor in ran.operands.items() if name in bound.literals]
        self._outputs = [
            layouts.contiguous(*tensor._layout[:2], *tensor._layout[4:])
            for name, tensor in ran.operands.items()
            if name not in bound.tensors
        ]
        # The bytes that each array spans from its first element, and the boundary on which its buffer starts.
        self._extents = []
        for name in self._names:
            layout = ran.operands[name]._layout
            (low, high), item = layouts.span(layout._replace(offset=0)), ITEM_BYTES[layout.dtype]
            self._extents.append((low * item, high * item, max(ran.transfers.alignment or 1, item)))
        self._routines: Bounded[Placement, tuple[Routine, list[bool]]] = Bounded(_PLACEMENTS)

    def learn(self, arrays: Sequence[host.Array], ran: Ran) -> None:
        """Keeps the routine of a call that went the long way, if that used each array where it lies."""
        addresses = [array.ctypes.data for array in (*arrays, *ran.results)]
        placement, ranges = self._place(addresses)
        loans = [ran.transfers.loans.get(name) for name in self._names]
        writable = [False] * len(ranges)
        for loan, (number, _) in zip(loans, placement, strict=True):
            if loan is None or [loan.start, loan.end] != ranges[number]:
                return
            writable[number] = loan.writable
        self._routines.remember(placement, (ran.routine, writable))

    def run(self, arrays: Sequence[host.Array]) -> list[host.Array] | None:
        """The outputs; or None, with nothing done, if the call must go the long way."""
        device, backend = self.device, self.device._backend
        outputs = [host.empty(layout.dtype, layout.shape) for layout in self._outputs]
        everything = [*arrays, *outputs]
        placement, ranges = self._place([array.ctypes.data for array in everything])
        known = self._routines.get(placement)
        if not known or not (self._names_device or discovery.device() is device):
            return None
        routine, writable = known
        lent = [
            Memory(backend.borrow(host.bytes_at(start, end - start, everything), written), end - start)
            for (start, end), written in zip(ranges, writable, strict=True)
        ]
        memories = [lent[number] for number, _ in placement]
        memories[len(arrays) : len(arrays)] = self._literals
        try:
            routine.run(memories)
            for memory, written in zip(lent, writable, strict=True):
                if written:
                    backend.publish(memory.buffer, memory.size)
        finally:
            backend.wait()
        marked = [memory for memory in lent if memory.marks]
        device._faults.check([each for one in marked for each in spoilage.sources(one, spoilage.Region(0, one.size))])
        return list(map(quantized.result, outputs, self._outputs))

    def _place(self, addresses: Sequence[int]) -> tuple[Placement, list[list[int]]]:
        """Also gives each buffer's range of addresses."""
        spans = [
            ((address + low) // step * step, address + high, position)
            for position, (address, (low, high, step)) in enumerate(zip(addresses, self._extents, strict=True))
        ]
        homes: list[list[int]] = [[]] * len(spans)
        home = [0, 0]
        for start, end, position in sorted(spans):
            if start >= home[1]:
                home = [start, end]
            elif end > home[1]:
                home[1] = end
            homes[position] = home
        # They are numbered as the arrays come, so that the order of their addresses makes no difference.
        ranges: list[list[int]] = []
        for home in homes:
            if home not in ranges:
                ranges.append(home)
        return tuple((ranges.index(home), at - home[0]) for home, at in zip(homes, addresses, strict=True)), ranges
