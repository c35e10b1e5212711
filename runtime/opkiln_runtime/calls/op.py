"""The base class of generated ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np

from opkiln_runtime import layouts, package, quantized
from opkiln_runtime.abi import Definition, Layout
from opkiln_runtime.calls import binding, results, staging, translation
from opkiln_runtime.calls.binding import Bound
from opkiln_runtime.calls.plan import Plan
from opkiln_runtime.calls.planner import Planner
from opkiln_runtime.calls.shortcuts import Caller
from opkiln_runtime.errors import ArgumentError, Error
from opkiln_runtime.host import HostTensor, addressable, announce_write, packed
from opkiln_runtime.memory.devices import Device, Tensor, Workspace
from opkiln_runtime.steering import Steering, steer
from opkiln_runtime.system import hooks


class RunOptions(TypedDict, total=False):
    """The keywords that every op takes beside its own."""

    out: Any
    workspace: Workspace | None
    window: slice | Sequence[slice] | None
    device: Device | str | None
    dtype: Any
    out_scale: float | None
    out_zero_point: int | None


@dataclass(frozen=True)
class ReferenceCall:
    """A valid call, for the compiler package to evaluate from the spec. It answers with an array for each output."""

    name: str
    # The stem of the file in `specs/` that defines the op.
    spec: str
    # Reads its package's files. There is one for each package, and it is hashable.
    files: Callable[[str], str]
    types: Mapping[str, str]
    # As a planner gets them, but with a `HostTensor` for each tensor.
    arguments: Mapping[str, Any]
    outputs: Mapping[str, Layout]


class Op(Caller):
    """An operator. Call it on arrays or device tensors, or `plan` it first."""

    definition: ClassVar[Definition]

    def __init__(self, files: Callable[[str], str], steering: Steering | None = None) -> None:
        package.check_format(self.definition.format, f"the op {self.definition.name}")
        super().__init__(Planner(self.definition, files, steering))
        self.files = files
        self.__name__ = self.definition.name
        self._steering = steering

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    else:
        __call__ = Caller._call

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Validates a call and infers its outputs. Tensors need only `.shape` and `.dtype`."""
        names = [parameter.name for parameter in self.definition.parameters]
        return Plan(self, binding.match(self.definition, names, args, kwargs))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the spec says that the result is, worked out by NumPy alone. It updates `inout` arrays too."""
        definition = self.definition
        bound = binding.bind(definition, args, kwargs)
        for option in ("out", "workspace", "window", "device"):
            if option in bound.options:
                raise ArgumentError(f"{definition.name}: reference runs no kernel, so it takes no {option}=")
        inferred = self._planner.outputs(bound)
        staging.check_written(definition.name, bound)
        updated = {name: each for name in bound.inout if isinstance(each := bound.tensors[name], HostTensor)}
        if on_device := next((name for name in bound.inout if name not in updated), None):
            raise ArgumentError(f"{definition.name}: reference runs no kernel, so {on_device} must be an array")
        outputs = {name: layouts.contiguous(each.dtype, each.shape, *each[4:]) for name, each in inferred.items()}
        arguments = {**bound.arguments, **{name: _on_host(each) for name, each in bound.tensors.items()}}
        call = ReferenceCall(definition.name, definition.spec, self.files, bound.types, arguments, outputs)
        if not (answer := hooks.find("reference")):
            raise Error(f"{definition.name}.reference evaluates the spec, which needs the compiler: install opkiln")
        arrays = answer(call)
        for (name, tensor), array in zip(updated.items(), arrays[len(outputs) :], strict=True):
            announce_write(bound.inout[name])
            tensor.array[...] = array
        return results.pack(definition.outputs, list(map(quantized.result, arrays, outputs.values())))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Bound, Device | None]:
        return binding.bind(self.definition, args, kwargs), None

    def __repr__(self) -> str:
        return f"<op {self.definition.signature.removeprefix('op ')}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.files, self.definition.name, self._steering)


def for_device(op: Op, device: Device) -> Op:
    """The op whose manifest lists the kernels that run on a device."""
    language = device._traits.target.language
    if translation.language_of(op.files) == language:
        return op
    return translation.translated(op.files, op.definition.spec, op.definition.name, language) or op


def _restore(files: package.Files, name: str, steering: Steering | None) -> Op:
    op: Op = getattr(files.module(), name)
    return op if steering is None else steer(op, steering)


def _on_host(tensor: Tensor | HostTensor) -> HostTensor:
    if isinstance(tensor, Tensor):
        return HostTensor(np.asarray(tensor), tensor.type, tensor._layout.scale, tensor._layout.zero_point)
    return tensor if addressable(tensor.array) else packed(tensor)
