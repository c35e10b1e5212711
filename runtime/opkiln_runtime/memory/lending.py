"""Lends arrays' own memory to a device. OpenCL leaves buffers that overlap undefined, so such arrays share one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from opkiln_runtime import host, layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.host import Array, HostTensor


class Loan(NamedTuple):
    """A range of addresses, which becomes one buffer, and the operands in it."""

    start: int
    end: int
    tensors: dict[str, HostTensor]
    writable: bool

    def data(self) -> Array:
        return host.bytes_at(self.start, self.end - self.start, self.tensors)

    def layouts(self) -> Iterator[tuple[str, Layout]]:
        for name, tensor in self.tensors.items():
            yield name, tensor.layout._replace(offset=(tensor.array.ctypes.data - self.start) // tensor.array.itemsize)


class Loans:
    """The memory that one run borrows."""

    def __init__(self, alignment: int, largest: int) -> None:
        self._alignment, self._largest = alignment, largest
        self.all: list[Loan] = []

    def add(self, name: str, tensor: HostTensor, writable: bool) -> bool:
        """False if kernels cannot reach the array where it lies."""
        if not host.addressable(tensor.array):
            return False
        layout, item = tensor.layout, tensor.array.itemsize
        first = tensor.array.ctypes.data - layout.offset * item
        loan = self._aligned(Loan(first, first + layouts.span(layout)[1] * item, {name: tensor}, writable))
        others = list(self.all)
        while met := next((each for each in others if each.start < loan.end and loan.start < each.end), None):
            others = [each for each in others if each is not met]
            start, end = min(loan.start, met.start), max(loan.end, met.end)
            loan = self._aligned(Loan(start, end, met.tensors | loan.tensors, met.writable or loan.writable))
        if loan.end - loan.start > self._largest:
            return False
        self.all = [*others, loan]
        return True

    def _aligned(self, loan: Loan) -> Loan:
        """Starts it on the device's boundary, and whole elements before each array. That is never on another page."""
        step = max(self._alignment, *(tensor.array.itemsize for tensor in loan.tensors.values()))
        return loan._replace(start=loan.start - loan.start % step)
