"""An op's results, and holding a kernel's against them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opkiln.ir.program import Op
from opkiln.ir.types import Scalar
from opkiln.reference.formats import FORMATS, as_stored, bits_of, decode, dtype_of, encode
from opkiln.reference.host import Arguments, Host, Quantization, Shaped, Types
from opkiln.reference.precision import OPENCL, Precision, Rules
from opkiln.reference.statements import Machine
from opkiln.reference.values import Array, Floats, Number

# An interval says nothing once it is wider than this share of its value, or of the output's typical value.
_TOO_WIDE = 1 / 16
# A typical value is taken to be no smaller than this, or an output that cancels to zero could never be judged.
_NEGLIGIBLE = 2.0**-16


@dataclass(frozen=True)
class Mismatch:
    """The worst of the `count` elements that are outside their bounds."""

    output: str
    index: tuple[int, ...]
    expected: Any
    actual: Any
    low: Any
    high: Any
    count: int
    # The expected and the actual bits, if the value was only moved and so must keep them.
    bits: tuple[int, int] | None = None

    def __str__(self) -> str:
        if self.bits:
            bound = f"it is only moved, so its bits must be {self.bits[0]:#x}, not {self.bits[1]:#x}"
        elif self.low != self.low:
            bound = "it must be NaN"
        else:
            bound = "exactly" if self.low == self.high else f"between {self.low!r} and {self.high!r}"
        place = ", ".join(map(str, self.index)) or "()"
        others = f"; {self.count} elements are wrong" if self.count > 1 else ""
        return f"{self.output}[{place}] is {self.actual!r}, expected {self.expected!r} ({bound}){others}"


class Output:
    """One output: `array` is what the spec means, and a correct kernel's value lies in `low..high`.

    A float may be NaN where `nan` holds, and must be where the bounds are NaN. A quantized output holds codes.
    """

    def __init__(self, name: str, scalar: Scalar, shaped: Shaped, value: Number) -> None:
        self.name, self.type = name, scalar
        self.scale, self.zero_point = shaped.scale, shaped.zero_point
        self.low, self.high = value.low, value.high
        self._value = value
        if isinstance(value, Floats):
            self.array, self.nan = encode(value.nominal, scalar), value.nan
        else:
            self.array, self.nan = value.nominal.astype(dtype_of(scalar)), np.zeros(shaped.shape, bool)

    @cached_property
    def inconclusive(self) -> Array:
        """Where the bounds are too wide to tell a right kernel from a wrong one."""
        if self.type.kind == "bool":
            return self.low != self.high
        with np.errstate(all="ignore"):
            low, high, nominal = (array.astype(np.float64) for array in (self.low, self.high, self._value.nominal))
            if self.type.kind != "float":
                return high - low > np.maximum(2, _TOO_WIDE * np.abs(nominal - self.zero_point))
            largest = FORMATS[self.type].largest
            low, high, size = (array.clip(-largest, largest) for array in (low, high, np.abs(nominal)))
            finite = size[size < largest]
            typical = max(float(np.median(finite)) if finite.size else 0.0, _NEGLIGIBLE)
            return (high - low > _TOO_WIDE * np.fmax(size, typical)) & ~self._value.exact  # type: ignore[union-attr]

    @property
    def inconclusive_share(self) -> float:
        return float(np.mean(self.inconclusive)) if self.array.size else 0.0

    def compare(self, actual: Any, window: tuple[slice, ...] | None = None) -> Mismatch | None:
        """Holds a kernel's whole output against the bounds, or only a window of it. None means that it is right."""
        actual = as_stored(actual, self.type)
        if actual.shape != self.array.shape:
            raise ValueError(f"{self.name} has shape {self.array.shape}, not {actual.shape}")
        with np.errstate(all="ignore"):
            found = decode(actual, self.type) if self.type.kind == "float" else actual
            right = (self.low <= found) & (found <= self.high)
            moved = np.zeros(actual.shape, bool)
            if isinstance(self._value, Floats):
                moved = self._value.exact
                right = np.where(moved, bits_of(actual) == bits_of(self.array), right | (self.nan & np.isnan(found)))
            elif self.type.kind == "bool":
                right = right & (bits_of(actual) <= 1)
            wrong = np.zeros(actual.shape, bool)
            wrong[window or ...] = ~np.asarray(right)[window or ...]
            if not wrong.any():
                return None
            low, high, number = (np.asarray(array, np.float64) for array in (self.low, self.high, found))
            miss = np.nan_to_num(np.maximum(low - number, number - high), nan=np.inf).clip(0)
            at = np.unravel_index(np.argmax(np.where(wrong, miss, -1)), wrong.shape)
            expected = decode(self.array, self.type) if self.type.kind == "float" else self.array
        return Mismatch(
            self.name,
            tuple(map(int, at)),
            expected[at].item(),
            found[at].item(),
            self.low[at].item(),
            self.high[at].item(),
            int(wrong.sum()),
            (int(bits_of(self.array)[at]), int(bits_of(actual)[at])) if moved[at] else None,
        )


@dataclass(frozen=True)
class Evaluation:
    """What a call gives: its outputs, and then its `inout` tensors. Where a checked read fails, they mean nothing."""

    outputs: dict[str, Output]
    # The messages of the checked reads that may fail in a correct kernel, and the first that fails in the spec.
    faults: tuple[str, ...]
    fault: str | None
    # Whether every correct kernel raises `IndexError`.
    must_fault: bool


def evaluate(
    op: Op,
    types: Types,
    arguments: Arguments,
    quantization: Quantization | None = None,
    *,
    precision: Precision | None = OPENCL,
) -> Evaluation:
    """Runs an op on NumPy. Raises `ArgumentError` if its spec refuses the call.

    `types` has a type for each type variable. A tensor argument is an array or an `Operand`; an
    argument that is missing or None is left out. With no `precision`, only nominal values are
    computed, which is faster.
    """
    host = Host(op, types, arguments, quantization)
    host.start()
    with np.errstate(all="ignore"):
        machine = Machine(host, arguments, Rules(precision))
        checks = machine.watch_checks(op.body)
        machine.run(op.body)
        outputs = {
            tensor.name: Output(tensor.name, tensor.type.at(host.types), shaped, machine.contents(tensor).elements)
            for tensor in (*op.outputs, *op.inout)
            if (shaped := host.tensors[tensor.name])
        }
    return Evaluation(
        outputs,
        faults=tuple(check.message for check in checks if check.possible),
        fault=next((check.message for check in checks if check.happens), None),
        must_fault=any(check.certain for check in checks),
    )
