"""Writes down the calls in which an implementation fails, as Python."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.reference import Mismatch
from opkiln.testing.checking import literals
from opkiln.testing.checking.attachments import Attachments
from opkiln.testing.drawing.arrangement import View
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.judging.signatures import Signature
from opkiln_runtime.dtypes import CODES, numpy_dtype


@dataclass(frozen=True)
class Script:
    """Calls `implementation` for each case, on the same tensors: torch's on a `device`, or else NumPy's."""

    made: Sequence[Case]
    # The tensors that it is given, the names of those that it returns, and the text of its arguments.
    given: Sequence[str]
    returned: Sequence[str]
    arguments: str
    device: str | None

    @classmethod
    def of(cls, signature: Signature, made: Sequence[Case], device: str | None) -> Script:
        first = made[0]
        given = (*first.inputs, *signature.outputs * bool(signature.targets))
        tensors = {}
        for name in given:
            layout, variable = {**first.inputs, **first.outputs}[name], literals.variable(name)
            quantized = f"Quantized({variable}, {layout.dtype!r}, {layout.scale}, {layout.zero_point})"
            tensors[name] = literals.Code(quantized if layout.dtype in CODES else variable)
        positional, keywords = signature.arguments(first, tensors)
        if device:
            keywords |= {name: literals.Code(f"torch.{v}") for name, v in keywords.items() if isinstance(v, np.dtype)}
        returned = [name for name in signature.outputs if name not in given]
        return cls(made, given, returned, literals.call_text(keywords, positional), device)

    def text(self, mismatch: Mismatch | None = None) -> str:
        """Indented, to follow a finding."""
        first, device = replace(self.made[0], arrangement=replace(self.made[0].arrangement, guard=0)), self.device
        memory, files = Memory(first), Attachments("implementation")
        lines = [literals.imports(first, *["torch"] * bool(device))]
        if any(memory.places[name].layout.dtype in CODES for name in self.given):
            lines[0] += ", collections"
            lines.append("Quantized = collections.namedtuple('Quantized', 'array type scale zero_point')")
        laid_out = [
            name
            for name in self.given
            if len(self.made) > 1
            or name not in first.data
            or first.arrangement.view(name) != View()
            or (device and first.inputs[name].dtype == "bf16")
        ]
        lines += [_tensor(memory, name, first.arrangement.poison, device) for name in laid_out]
        results = ", ".join(map(literals.variable, self.returned))
        for case in self.made:
            for name, array in case.data.items():
                variable = literals.variable(name)
                lines += files.assignment("values" if name in laid_out else variable, array)
                if name in laid_out:
                    lines.append(_filled(memory, name, device))
                elif device:
                    lines.append(f"{variable} = torch.from_numpy({variable}).to({device!r})")
            lines.append(f"{results}{' = ' * bool(results)}implementation({self.arguments})")
        if mismatch:
            result = literals.variable(mismatch.output)
            # NumPy takes no bf16 from torch.
            widened = ".float()" * (first.written[mismatch.output].dtype == "bf16")
            found = f"{result}{widened}.numpy(force=True)" if device else f"np.asarray({result})"
            lines.append(literals.assertion(found, replace(mismatch, bits=None), first))
        return "\n\n" + textwrap.indent(files.script(lines), "    ")


def _tensor(memory: Memory, name: str, poison: int, device: str | None) -> str:
    variable, layout = literals.variable(name), memory.places[name].layout
    held = numpy_dtype(layout.dtype)
    size = memory.lengths[name] * held.itemsize
    if device:
        flat = f"torch.full(({size},), {poison:#x}, dtype=torch.uint8, device={device!r}).view(torch.{held.name})"
        return f"{variable} = {flat}.as_strided({layout.shape}, {layout.strides}, {layout.offset})"
    strides = tuple(stride * held.itemsize for stride in layout.strides)
    place = f"np.full({size}, {poison:#x}, np.uint8), {layout.offset * held.itemsize}, {strides}"
    return f"{variable} = np.ndarray({layout.shape}, {held.name!r}, {place})"


def _filled(memory: Memory, name: str, device: str | None) -> str:
    variable, layout = literals.variable(name), memory.places[name].layout
    if not device:
        return f"{variable}[...] = values"
    # Torch takes no bf16 from NumPy, and writes to no axis that repeats.
    source = "torch.from_numpy(values.astype(np.float32))" if layout.dtype == "bf16" else "torch.from_numpy(values)"
    firsts = ", ".join(":" if stride else ":1" for stride in layout.strides)
    return f"{variable}[{firsts}] = {source}[{firsts}]" if 0 in layout.strides else f"{variable}[...] = {source}"
