"""Writes a failure down, with the Python that reproduces it. That uses public names only."""

from __future__ import annotations

import json
import keyword
import math
import sys
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.reference.formats import bits_of
from opkiln.reference.hook import checked_spec
from opkiln.testing.checking.attachments import WIDTH, Attachments, fits
from opkiln.testing.checking.literals import Code, assertion, call_text, imports, type_text, variable
from opkiln.testing.drawing.arrangement import View
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory, Place
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.running.findings import Finding
from opkiln_runtime import Op
from opkiln_runtime.abi import WORKSPACE, Layout
from opkiln_runtime.dtypes import CODES
from opkiln_runtime.steering import Steering

_NAMED_KERNELS = 6
# Oclgrind's reports have as many lines. A longer text is a compiler's log.
_TEXT_LINES, _LOGGED_ERRORS = 13, 4


@dataclass(frozen=True)
class Origin:
    """How a script gets at the op, and at the device. With no expression for the op, it compiles the op's spec."""

    op: str | None
    device: str | None = None


def attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}{'_' * keyword.iskeyword(name)}"


def origin_of(op: Op, device: str | None) -> Origin:
    """For an op that the caller holds: from its package if that can be imported, else from its spec's text."""
    name, package = op.definition.name, type(op).__module__.rpartition(".")[0]
    if package == "opkiln_ops":
        return Origin(attribute("opkiln.ops", name), device)
    if getattr(sys.modules.get(package), "__file__", None):
        return Origin(attribute(f"__import__({package!r}, fromlist=['*'])", name), device)
    return Origin(None, device)


def report(subject: Subject, origin: Origin, steering: Steering, case: Case, finding: Finding, cause: str = "") -> str:
    more = len(finding.kernels) - _NAMED_KERNELS
    names = ", ".join(finding.kernels[:_NAMED_KERNELS]) + f" and {more} more" * (more > 0)
    heading = f"kernel{'s' * (len(finding.kernels) > 1)} {names}: " if finding.kernels else ""
    for is_terse in (False, True):
        files = Attachments(subject.name)
        text = _excerpt(files, finding.text) + f"\nlikely cause: {_cut(cause)}" * bool(cause)
        lines = [imports(case, "opkiln"), _op(files, subject, origin), *_pins(files, steering, finding)]
        lines += [_device(origin), *_tensors(files, case, is_terse), *_call(subject, case, finding)]
        if fits(lines):
            break
    return f"{heading}{text}\n\n{textwrap.indent(files.script(lines), '    ')}"


def _excerpt(files: Attachments, text: str) -> str:
    """A long text's first line and first errors. All of it then goes into a file."""
    first, *rest = text.splitlines()
    if len(rest) >= _TEXT_LINES:
        rest = ([line for line in rest if "error" in line.lower()] or rest)[:_LOGGED_ERRORS]
    if (excerpt := "\n".join(map(_cut, [first, *rest]))) == text.rstrip("\n"):
        return excerpt
    files.file("log.txt", text)
    return f"{excerpt}\n(log.txt has all of this)"


def _cut(line: str) -> str:
    return line if len(line) <= 3 * WIDTH else f"{line[: 3 * WIDTH]}..."


def _op(files: Attachments, subject: Subject, origin: Origin) -> str:
    if origin.op is not None:
        return f"op = {origin.op}"
    module = checked_spec(subject.op.files, subject.op.definition.spec)
    own = {name: text for name, text in module.sources if not name.startswith("opkiln.") or name == module.name}
    owner = f"opkiln.compile({own[module.name]!r})"
    if len(own) > 1 or len(owner) > 2 * WIDTH:
        paths = {name: files.file(f"{name}.op", text) for name, text in own.items()}
        owner = f"opkiln.load({paths[module.name]})"
    return f"op = {attribute(owner, subject.name)}"


def _pins(files: Attachments, steering: Steering, finding: Finding) -> list[str]:
    if steering.kernels is None:
        return []
    kernels: dict[str, dict[str, int]] = {name: {} for name in finding.kernels or sorted(steering.kernels)}
    for (name, knob), value in steering.knobs.items():
        if name in kernels:
            kernels[name][knob] = value
    spelled = repr(kernels)
    if len(spelled) > 2 * WIDTH:
        spelled = f"__import__('json').loads({files.saved('kernels', np.array(json.dumps(kernels)))}.item())"
    form = "" if steering.gpu is None else f", form={'gpu' if steering.gpu else 'cpu'!r}"
    return [f"op = opkiln.testing.pin(op, {spelled}{form}{f', options={steering.options}' * bool(steering.options)})"]


def _call(subject: Subject, case: Case, finding: Finding) -> list[str]:
    inputs = {name: Code(variable(name)) for name in case.inputs}
    out = tuple(Code(variable(name)) for name in case.outputs)
    options: dict[str, Any] = {"out": out[0] if len(out) == 1 else out or None, "window": case.window}
    if finding.kind == "inference":
        return [f"print(op.plan({call_text(case.keywords(subject, inputs))}).outputs)"]
    lines = []
    if len(finding.kernels) > 1 or (finding.place and finding.place[0] == WORKSPACE):
        lines.append(f"size = op.plan({call_text(case.keywords(subject, inputs, **options))}).workspace_bytes")
        lines.append(f"scratch = dev.tensor(np.full(size + 128, {case.arrangement.poison:#x}, np.uint8))")
        options["workspace"] = Code("dev.workspace(scratch[:size])")
    return [*lines, f"op({call_text(case.keywords(subject, inputs, **options))})", *_verdict(case, finding)]


def plan_script(subject: Subject, origin: Origin, keywords: Mapping[str, Any]) -> str:
    """For a call that is wrongly taken or refused. Its tensors are given as layouts."""

    def spelled(value: Any) -> Any:
        if isinstance(value, Layout):
            quantization = f", scale={value.scale}, zero_point={value.zero_point}" * (value.dtype in CODES)
            return Code(f"dev.empty({value.shape}, {value.dtype!r}{quantization})")
        return tuple(map(spelled, value)) if isinstance(value, tuple) else value

    call = call_text({name: spelled(value) for name, value in keywords.items() if value is not None})
    files = Attachments(subject.name)
    return files.script(
        ["import numpy as np, opkiln", _op(files, subject, origin), _device(origin), f"op.plan({call})"]
    )


def _device(origin: Origin) -> str:
    return f"dev = opkiln.device({origin.device!r})" if origin.device else "dev = opkiln.device()"


def _quantized(tensor: str, layout: Layout) -> str:
    quantization = f", scale={np.float32(layout.scale)!s}, zero_point={layout.zero_point}"
    return f"dev.tensor({tensor}{quantization * (layout.dtype in CODES)})"


def _poison(case: Case, layout: Layout, length: int) -> str:
    held = Memory.held(layout)
    return f"np.full({length * held.itemsize}, {case.arrangement.poison:#x}, np.uint8).view({type_text(held)})"


def _tensors(files: Attachments, case: Case, is_terse: bool) -> list[str]:
    """The lines that put the tensors on the device. If they must be terse, whole buffers come from the file."""
    memory = Memory(case)
    if not is_terse:
        places = memory.places.items()
        return [line for name, at in places for line in _tensor(files, case, name, at, memory.lengths[at.buffer])]
    lines, before = [], memory.initial()
    for name, place in memory.places.items():
        buffer = f"{place.buffer}_memory"
        made = f"({buffer} := dev.tensor({files.saved(name, before[name])}))" if place.buffer == name else buffer
        lines.append(_view(name, made, place.layout))
    return lines


def _view(name: str, buffer: str, layout: Layout) -> str:
    view = f"{buffer}.strided({layout.shape}, {layout.strides}, {layout.offset})"
    return f"{variable(name)} = {_quantized(view, layout) if layout.dtype in CODES else view}"


def _tensor(files: Attachments, case: Case, name: str, place: Place, length: int) -> list[str]:
    """The lines that put one tensor on the device as the case has it."""
    own, layout, arrangement = variable(name), place.layout, case.arrangement
    lines = files.assignment(own, case.data[name]) if name in case.data else []
    if not arrangement.guard and arrangement.view(name) == View() and arrangement.shared != place.buffer:
        host = own if lines else f"{_poison(case, layout, math.prod(layout.shape))}.reshape({layout.shape})"
        if len(lines) == 1:
            host = lines.pop().partition(" = ")[2]
        return [*lines, f"{own} = {_quantized(host, layout)}"]
    buffer = f"{place.buffer}_memory"
    if place.buffer == name and name in case.data:
        places = f"{layout.offset} + np.tensordot({layout.strides}, np.indices({layout.shape}), 1)"
        lines.append(f"{buffer} = {_poison(case, layout, length)}")
        lines += [f"{buffer}[{places if layout.shape else layout.offset}] = {own}"]
        lines.append(f"{buffer} = dev.tensor({buffer})")
    elif place.buffer == name:
        lines.append(f"{buffer} = dev.tensor({_poison(case, layout, length)})")
    return [*lines, _view(name, buffer, layout)]


def _verdict(case: Case, finding: Finding) -> list[str]:
    """Lines that fail as the check did."""
    if finding.mismatch:
        return [assertion(f"{variable(finding.mismatch.output)}.numpy()", finding.mismatch, case)]
    if finding.place:
        buffer, position = finding.place
        if buffer == WORKSPACE:
            return [f"assert scratch.numpy()[{position}] == {case.arrangement.poison:#x}"]
        before = bits_of(Memory(case).initial()[buffer])
        return [f"assert {buffer}_memory.numpy().view(np.{before.dtype})[{position}] == {before[position]:#x}"]
    if finding.kind == "law":
        return [f"print({', '.join(f'{variable(name)}.numpy()' for name in case.written)})"]
    return ["dev.wait()" + "  # must raise IndexError" * (finding.kind == "unchecked")]
