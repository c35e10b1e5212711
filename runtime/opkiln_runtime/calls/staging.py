"""Puts a call's operands where its kernels can reach them, and brings results back to the host."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from opkiln_runtime import host, layouts
from opkiln_runtime.abi import Definition, Layout
from opkiln_runtime.backends.interface import NO_MEMORY, Memory
from opkiln_runtime.calls.binding import Bound, Operand
from opkiln_runtime.calls.windows import Box
from opkiln_runtime.dtypes import ITEM_BYTES, describe
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.host import HostTensor
from opkiln_runtime.memory import spoilage
from opkiln_runtime.memory.devices import Device, Tensor
from opkiln_runtime.memory.lending import Loan, Loans

# Up to this size, a copy costs less than the wait that lending an array would add.
_CHEAP_COPY_BYTES = 1 << 16


def _addresses(a: Operand, b: Operand) -> tuple[host.Array, host.Array] | None:
    """Arrays that overlap as two operands do; None if the two are in different memories."""
    if isinstance(a, HostTensor) and isinstance(b, HostTensor):
        return a.array, b.array
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a._memory is b._memory and a.size and b.size:
        return layouts.phantom(a._layout), layouts.phantom(b._layout)
    return None


def overlap(a: Operand, b: Operand) -> bool:
    both = _addresses(a, b)
    return both is not None and layouts.overlap(*both)


def check_written(op: str, bound: Bound) -> None:
    """Refuses the `inout` and `out` tensors that a run could not write, element by element."""
    checked: list[tuple[str, Operand]] = []
    for name in (*bound.inout, *bound.out):
        label, each = name if name in bound.inout else "out", bound.tensors[name]
        if name in bound.literals:
            given = describe(bound.inout[name])
            raise ArgumentError(f"{op}: {name} is updated in place, so it must be a tensor or an array, not {given}")
        if isinstance(each, HostTensor):
            array = each.array
            if not array.flags.writeable:
                raise ArgumentError(f"{op}: {label} is read-only")
            # In bytes, as an array's strides need not be whole elements.
            layout = Layout("u8", (*array.shape, array.itemsize), (*array.strides, 1))
        else:
            layout = each._layout
        if layouts.overlaps_itself(layout):
            raise ArgumentError(f"{op}: {label} overlaps itself: some of its elements share their memory")
        if earlier := next((other for other, operand in checked if overlap(each, operand)), None):
            both = "the tensors in out" if earlier == label else f"{earlier} and {label} are both written, and"
            raise ArgumentError(f"{op}: {both} overlap each other")
        checked.append((label, each))


def endangered(definition: Definition, name: str, source: Operand, outputs: Sequence[Operand]) -> bool:
    """Whether writing the outputs could change an element of an input before it is read."""
    for output in outputs:
        both = _addresses(source, output)
        if both and layouts.overlap(*both) and not (name in definition.in_place and layouts.coincide(*both)):
            return True
    return False


class Transfers:
    """The operands of one run, as device tensors."""

    def __init__(self, device: Device, gpu_forms: bool, waits: bool) -> None:
        self._device = device
        self.alignment = device._traits.host_alignment
        if self.alignment and gpu_forms:
            self.alignment = host.ALIGNMENT
        # Whether the run ends with a wait. It must, once host memory is lent to the device.
        self.waits = waits
        self.tensors: dict[str, Tensor] = {}
        # Those of the operands that stay in the host's memory.
        self.loans: dict[str, Loan] = {}
        self._loans = Loans(self.alignment or 1, device._traits.largest_allocation)
        self._lent_outputs: list[Memory] = []
        self._detours: list[tuple[Tensor, host.Array]] = []

    def input(self, name: str, source: Operand, copy: bool, literal: bool) -> None:
        if isinstance(source, Tensor):
            self.tensors[name] = self._copied(source) if copy else source
            return
        worth_lending = self.waits or source.array.nbytes > _CHEAP_COPY_BYTES
        if source.array.size and self.alignment and worth_lending and not literal:
            if not copy and self._loans.add(name, source, writable=False):
                self.waits = True
                return
            self._device._pool.check(source.array.nbytes, name)
            source = host.packed(source)
            if self._loans.add(name, source, writable=False):
                self.waits = True
                return
        self.tensors[name] = self._device._upload(source)

    def output(self, name: str, destination: Operand, keeps: bool = False) -> None:
        """If it `keeps` its elements, the kernels find them there."""
        if isinstance(destination, Tensor):
            self.tensors[name] = destination
            return
        layout = layouts.contiguous(destination.type, destination.array.shape, *destination[2:])
        if not destination.array.size:
            self.tensors[name] = Tensor(self._device, NO_MEMORY, layout)
        elif not (self.alignment and self._loans.add(name, destination, writable=True)):
            pool = self._device._pool
            if keeps:
                is_packed = destination.array.flags.c_contiguous and host.addressable(destination.array)
                memory = pool.upload(host.spanned_bytes(destination if is_packed else host.packed(destination)))
            else:
                memory = pool.allocate(layouts.byte_count(layout))
            self.tensors[name] = Tensor(self._device, memory, layout)
            self._detours.append((self.tensors[name], destination.array))

    def lend(self) -> None:
        """Makes the tensors of the operands that stay in the host's memory, once all operands are known."""
        for loan in self._loans.all:
            # The buffer holds `data`, which holds the arrays.
            data = loan.data()
            memory = Memory(self._device._backend.borrow(data, loan.writable), data.nbytes)
            for name, layout in loan.layouts():
                # The key is never looked at.
                self.tensors[name] = Tensor(self._device, memory, layout, b"lent")
            if loan.writable:
                self._lent_outputs.append(memory)
            self.loans |= dict.fromkeys(loan.tensors, loan)

    def layouts_of(self, names: Iterable[str]) -> dict[str, Layout]:
        return {name: self.tensors[name]._layout for name in names if name in self.tensors}

    def collect(self, window: Box | None) -> None:
        """Brings what the launches wrote to the host's arrays, by the next wait at the latest."""
        backend = self._device._backend
        for memory in self._lent_outputs:
            backend.publish(memory.buffer, memory.size)
        for tensor, array in self._detours:
            if window is None and array.flags.c_contiguous and array.dtype.isnative:
                backend.read(tensor._memory.buffer, 0, array.reshape(-1).view("u1"))
            else:
                part: Any = (*window.slices, ...) if window else ...
                array[part] = tensor[part]._read()

    def _copied(self, tensor: Tensor) -> Tensor:
        layout, item = tensor._layout, ITEM_BYTES[tensor.type]
        low, high = layouts.span(layout)
        memory = self._device._pool.allocate((high - low) * item)
        self._device._backend.copy(tensor._memory.buffer, low * item, (high - low) * item, memory.buffer)
        spoilage.write(memory, spoilage.Region(0, (high - low) * item), tensor._sources())
        return Tensor(self._device, memory, layout._replace(offset=layout.offset - low))
