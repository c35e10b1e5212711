"""Writes a failure down, with the Python that reproduces it."""

from __future__ import annotations

import keyword
import math
import sys
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.reference import Mismatch
from opkiln.reference.formats import bits_of
from opkiln.testing.drawing.arrangement import View
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory, Place
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.values import Array, period
from opkiln.testing.running.findings import Finding
from opkiln_runtime import Op
from opkiln_runtime.abi import WORKSPACE, Layout
from opkiln_runtime.dtypes import CODES
from opkiln_runtime.steering import Steering

_SPELLED_OUT = 24
_LONGEST = 4096
_TAKEN = ("np", "opkiln", "op", "dev", "steer", "Steering", "ml_dtypes", "workspace", "scratch", "implementation")


@dataclass(frozen=True)
class Origin:
    """How a script gets at the op and at the device."""

    op: str
    device: str | None = None


def attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}{'_' * keyword.iskeyword(name)}"


def origin_of(op: Op, device: str | None) -> Origin:
    """For an op that the caller holds: from its package if that can be imported, else from its spec's text."""
    definition, package = op.definition, type(op).__module__.rpartition(".")[0]
    if package == "opkiln_ops":
        owner = "opkiln.ops"
    elif getattr(sys.modules.get(package), "__file__", None):
        owner = f"__import__({package!r}, fromlist=['*'])"
    else:
        owner = f"opkiln.compile({op.files(f'specs/{definition.spec}.op')!r})"
    return Origin(attribute(owner, definition.name), device)


def report(subject: Subject, origin: Origin, steering: Steering, case: Case, finding: Finding) -> str:
    kernels = f"kernel{'s' * (len(finding.kernels) > 1)} {', '.join(finding.kernels)}: " if finding.kernels else ""
    return (
        f"{kernels}{finding.text}\n\n{textwrap.indent(device_script(subject, origin, steering, case, finding), '    ')}"
    )


def device_script(subject: Subject, origin: Origin, steering: Steering, case: Case, finding: Finding) -> str:
    lines = [_imports(case, "opkiln"), f"op = {origin.op}"]
    if steering != Steering():
        knobs = {
            key: value for key, value in steering.knobs.items() if key[0] in finding.kernels or not finding.kernels
        }
        lines.insert(1, "from opkiln_runtime.steering import Steering, steer")
        rest = f"{knobs}, options={steering.options}" if steering.options else knobs
        lines.append(f"op = steer(op, Steering({steering.gpu}, frozenset({sorted(steering.kernels or ())}), {rest}))")
    lines.append(_device(origin))
    memory = Memory(case)
    for name, place in memory.places.items():
        lines += _tensor(case, name, place, memory.lengths[place.buffer])

    names = {name: _Code(_variable(name)) for name in memory.places}
    out = tuple(names[name] for name in case.outputs)
    options: dict[str, Any] = {"out": out if len(out) > 1 else out[0], "window": case.window}
    inputs = {name: names[name] for name in case.inputs}
    if finding.kind == "inference":
        return "\n".join([*lines, f"print(op.plan({call_text(case.keywords(subject, inputs))}).outputs)"])
    if len(finding.kernels) > 1 or (finding.place and finding.place[0] == WORKSPACE):
        lines.append(f"size = op.plan({call_text(case.keywords(subject, inputs, **options))}).workspace_bytes")
        lines.append(f"scratch = dev.tensor(np.full(size + 128, {case.arrangement.poison:#x}, np.uint8))")
        options["workspace"] = _Code("dev.workspace(scratch[:size])")
    lines.append(f"op({call_text(case.keywords(subject, inputs, **options))})")
    return "\n".join(lines + _verdict(case, finding))


def host_script(case: Case, call: str, finding: Finding) -> str:
    """For a failure of a Python implementation. `call` is its arguments, from `variables`."""
    lines = [_imports(case)]
    for name, array in case.data.items():
        variable, layout = _variable(name), case.inputs[name]
        lines += _assignment(variable, array)
        if layout.dtype in CODES:
            lines.insert(1, "from opkiln_runtime.host import HostTensor")
            lines.append(f"{variable} = HostTensor({variable}, {layout.dtype!r}, {layout.scale}, {layout.zero_point})")
    lines = list(dict.fromkeys(lines))
    results = ", ".join(map(_variable, case.outputs))
    lines.append(f"{results} = implementation({call})")
    if finding.mismatch:
        lines.append(_assertion(f"np.asarray({_variable(finding.mismatch.output)})", finding.mismatch, case))
    return "\n".join(lines)


def plan_script(origin: Origin, keywords: Mapping[str, Any]) -> str:
    """For a call that is wrongly taken or refused. Its tensors are given as layouts."""

    def spelled(value: Any) -> Any:
        if isinstance(value, Layout):
            quantization = f", scale={value.scale}, zero_point={value.zero_point}" * (value.dtype in CODES)
            return _Code(f"dev.empty({value.shape}, {value.dtype!r}{quantization})")
        return tuple(map(spelled, value)) if isinstance(value, tuple) else value

    call = call_text({name: spelled(value) for name, value in keywords.items() if value is not None})
    return "\n".join(["import numpy as np, opkiln", f"op = {origin.op}", _device(origin), f"op.plan({call})"])


def _device(origin: Origin) -> str:
    return f"dev = opkiln.device({origin.device!r})" if origin.device else "dev = opkiln.device()"


def variables(case: Case) -> dict[str, object]:
    return {name: _Code(_variable(name)) for name in case.inputs}


def call_text(keywords: Mapping[str, Any], positional: tuple[Any, ...] = ()) -> str:
    named = [f"{name}{'_' * keyword.iskeyword(name)}={_literal(value)}" for name, value in keywords.items()]
    return ", ".join([*map(_literal, positional), *named])


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _variable(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) or name in (*_TAKEN, "size") else name


def _imports(case: Case, *more: str) -> str:
    needed = any(each.dtype == "bf16" for each in (*case.inputs.values(), *case.outputs.values()))
    return "import " + ", ".join(["numpy as np", *["ml_dtypes"] * needed, *more])


def _literal(value: Any) -> str:
    match value:
        case float() if not math.isfinite(value):
            return ("-" if math.copysign(1, value) < 0 else "") + ("np.nan" if math.isnan(value) else "np.inf")
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case (slice(step=None), *_):
            return f"np.s_[{', '.join(f'{part.start}:{part.stop}' for part in value)}]"
        case np.dtype():
            return _type_text(value)
    return repr(value)


def _type_text(held: np.dtype[Any]) -> str:
    return "ml_dtypes.bfloat16" if held.name == "bfloat16" else f"np.{held.name}"


def _numbers(array: Array) -> str:
    """Nested lists, in the fewest digits that give the same values back."""
    if array.dtype.kind in "iub":
        return _literal(array.tolist())
    exact = array.astype(np.float32) if array.dtype.kind != "f" else array
    short = [float(str(each)) if each == each else float(each) for each in exact.ravel()]
    return _literal(np.array(short).reshape(array.shape).tolist())


def _assignment(target: str, array: Array) -> list[str]:
    held, flat = _type_text(array.dtype), array.ravel()
    if not array.size:
        return [f"{target} = np.zeros({array.shape}, {held})"]
    if array.size <= _SPELLED_OUT:
        return [f"{target} = np.array({_numbers(array)}, {held})"]
    found, counts = np.unique(bits_of(flat), return_counts=True)
    others = np.flatnonzero(bits_of(flat) != found[counts.argmax()])
    length = period(array)
    if 2 * len(others) < length:
        usual = found[counts.argmax()].reshape(()).view(array.dtype)
        lines = [f"{target} = np.full({array.shape}, {_numbers(np.asarray(usual))}, {held})"]
        return lines + [f"{target}.flat[{others.tolist()}] = {_numbers(flat[others])}"] * bool(others.size)
    cut = f"  # the first {_LONGEST} values, repeated" if length > _LONGEST else ""
    return [f"{target} = np.resize(np.array({_numbers(flat[: min(length, _LONGEST)])}, {held}), {array.shape}){cut}"]


def _quantized(tensor: str, layout: Layout) -> str:
    quantization = f", scale={np.float32(layout.scale)!s}, zero_point={layout.zero_point}"
    return f"dev.tensor({tensor}{quantization * (layout.dtype in CODES)})"


def _poison(case: Case, layout: Layout, length: int) -> str:
    held = Memory.held(layout)
    return f"np.full({length * held.itemsize}, {case.arrangement.poison:#x}, np.uint8).view({_type_text(held)})"


def _tensor(case: Case, name: str, place: Place, length: int) -> list[str]:
    """The lines that put one tensor on the device as the case has it."""
    variable, layout, arrangement = _variable(name), place.layout, case.arrangement
    lines = _assignment(variable, case.data[name]) if name in case.data else []
    if not arrangement.guard and arrangement.view(name) == View() and arrangement.shared != place.buffer:
        host = variable if lines else f"{_poison(case, layout, math.prod(layout.shape))}.reshape({layout.shape})"
        if len(lines) == 1 and "#" not in lines[0]:
            host = lines.pop().partition(" = ")[2]
        return [*lines, f"{variable} = {_quantized(host, layout)}"]
    buffer = f"{place.buffer}_memory"
    if place.buffer == name and name in case.data:
        places = f"{layout.offset} + np.tensordot({layout.strides}, np.indices({layout.shape}), 1)"
        lines.append(f"{buffer} = {_poison(case, layout, length)}")
        lines += [f"{buffer}[{places if layout.shape else layout.offset}] = {variable}"]
        lines.append(f"{buffer} = dev.tensor({buffer})")
    elif place.buffer == name:
        lines.append(f"{buffer} = dev.tensor({_poison(case, layout, length)})")
    view = f"{buffer}.strided({layout.shape}, {layout.strides}, {layout.offset})"
    return [*lines, f"{variable} = {_quantized(view, layout) if layout.dtype in CODES else view}"]


def _verdict(case: Case, finding: Finding) -> list[str]:
    """Lines that fail as the check did."""
    if finding.mismatch:
        return [_assertion(f"{_variable(finding.mismatch.output)}.numpy()", finding.mismatch, case)]
    if finding.place:
        buffer, position = finding.place
        if buffer == WORKSPACE:
            return [f"assert scratch.numpy()[{position}] == {case.arrangement.poison:#x}"]
        before = bits_of(Memory(case).initial()[buffer])
        return [f"assert {buffer}_memory.numpy().view(np.{before.dtype})[{position}] == {before[position]:#x}"]
    if finding.kind == "law":
        return [f"print({', '.join(f'{_variable(name)}.numpy()' for name in case.outputs)})"]
    return ["dev.wait()" + "  # must raise IndexError" * (finding.kind == "unchecked")]


def _assertion(array: str, mismatch: Mismatch, case: Case) -> str:
    index, layout = ", ".join(map(str, mismatch.index)) or "()", case.outputs[mismatch.output]
    if mismatch.bits or layout.dtype == "bool":
        wanted = mismatch.bits[0] if mismatch.bits else int(mismatch.expected)
        return f"assert {array}.view(np.uint{8 * Memory.held(layout).itemsize})[{index}] == {wanted:#x}"
    element = f"{array}[{index}].item()"
    if isinstance(mismatch.low, float) and math.isnan(mismatch.low):
        return f"assert np.isnan({element})"
    if mismatch.low == mismatch.high:
        return f"assert {element} == {_literal(mismatch.low)}"
    return f"assert {_literal(mismatch.low)} <= {element} <= {_literal(mismatch.high)}"
