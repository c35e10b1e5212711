"""A validated call, without its tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opkiln_runtime import layouts
from opkiln_runtime.abi import Launch, Layout
from opkiln_runtime.calls import binding, planning, running, tuning, windows
from opkiln_runtime.calls.binding import Bound
from opkiln_runtime.calls.shortcuts import Caller
from opkiln_runtime.dtypes import about
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.memory import coercion
from opkiln_runtime.memory.devices import Device
from opkiln_runtime.memory.views import TensorInfo

_RUN_OPTIONS = ("$out", "$workspace", "$window", "$device")


class Plan(Caller):
    """Runs one op on any tensors of the planned shapes and types, from any thread. `Op.plan` makes one."""

    def __init__(self, op: Caller, given: Mapping[str, Any]) -> None:
        super().__init__(op._planner)
        definition = self._planner.definition
        bound = binding.bind_matched(definition, given, data=False)
        self._op = op
        self._outputs = self._planner.outputs(bound)
        self._window = planning.partial_window(definition, given.get("$window"), self._outputs)
        values = {**given, **dict(zip(definition.outputs, binding.listed(given.get("$out")), strict=False))}
        values = {name: value for name, value in values.items() if name[0] != "$"}
        self._device = running.named_device(definition.name, bound.options, values)
        options = {name: value for name, value in bound.options.items() if name not in ("out", "workspace")}
        self._bound = bound._replace(options=options)
        self._inputs = {name: value for name, value in bound.arguments.items() if isinstance(value, Layout)}
        # What every run is given beside its own arguments.
        self._settings = {
            **{name: value for name, value in bound.arguments.items() if not isinstance(value, Layout | None)},
            **{"$" + name: value for name, value in options.items() if name != "device"},
        }
        self._literals = {name: given[name] for name in bound.literals}
        # A device that cannot serve every call says so now, not at the first run.
        if self._device is not None and self._device._traits.missing_types:
            self._planned  # noqa: B018

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """Each output's `.shape`, `.dtype`, `.type`, `.scale` and `.zero_point`. This needs no device."""
        return tuple(TensorInfo(layouts.contiguous(*each[:2], *each[4:])) for each in self._outputs.values())

    @property
    def window(self) -> tuple[slice, ...]:
        """The box that a run writes, unless it is given another."""
        return (self._window or windows.whole(self.outputs[0].shape if self.outputs else ())).slices

    @property
    def device(self) -> Device:
        """The device that `kernels` and `workspace_bytes` are for."""
        return self._device or self._planner.default_device()

    @property
    def workspace_bytes(self) -> int:
        return self._planned.workspace_bytes

    @property
    def kernels(self) -> tuple[Launch, ...]:
        """The launches for the planned layouts, in order, each with `.name`, `.schedule` and `.options`."""
        return self._planned.launches

    @functools.cached_property
    def _planned(self) -> planning.Planned:
        return self._planner.launches(self.device, self._bound, self._window)

    if TYPE_CHECKING:

        def run(self, *tensors: Any, **options: Any) -> Any:
            """Takes the op's tensors in any layout, and `out=`, `workspace=`, `window=` and `device=`."""

    else:
        run = Caller._call

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Bound, Device | None]:
        definition = self._planner.definition
        op = definition.name
        declared = [parameter.name for parameter in definition.parameters if parameter.kind == "tensor"]
        # Optional tensors that the plan lacks may be skipped, or given as None.
        skipped = len(args) <= len(self._inputs) and not any(value is None for value in args)
        given = binding.match(definition, list(self._inputs) if skipped else declared, args, kwargs)
        for name in given:
            if name not in self._inputs and name not in _RUN_OPTIONS:
                raise ArgumentError(f"{op}: {name.lstrip('$')} is settled by plan(), so run() does not take it")
        for name, planned in self._inputs.items():
            if name not in given:
                raise ArgumentError(f"{op}: {name} is missing: the plan is for {layouts.spell(planned)}")
            if not coercion.is_literal(given[name]):
                with about(f"{op}: {name}"):
                    _check_like(planned, binding.description(given[name]))
        for name, value in self._settings.items():
            given.setdefault(name, value)
        if not self._inputs and "device" in self._bound.options:
            given.setdefault("$device", self._device)
        bound = binding.bind_matched(definition, given, types=self._bound.types)
        for name in bound.literals:
            with about(f"{op}: {name}"):
                _check_like(self._inputs[name], bound.arguments[name])
        return bound, self._device

    def _save_knobs(self, winners: Mapping[tuple[str, str], int]) -> Path:
        """Keeps settings for the calls that are like this one, on its device. Ops that plan from now on use them."""
        traits, planner = self.device._traits, self._planner
        call = tuning.case(self._bound.types, [*self._bound.arguments.values(), *self._outputs.values()])
        file = tuning.save(traits, planner.definition.name, planner.kernel_text(traits), call, winners)
        self._op._forget()
        return file

    def __repr__(self) -> str:
        inputs = [f"{name}: {layouts.spell(layout)}" for name, layout in self._inputs.items()]
        inputs += [f"{name}={value!r}" for name, value in self._settings.items() if name[0] != "$"]
        outputs = [f"{name}: {layouts.spell(layout)}" for name, layout in self._outputs.items()]
        return f"<Plan {self._planner.definition.name}({', '.join(inputs)}) -> ({', '.join(outputs)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        given = {**self._inputs, **self._settings, **self._literals}
        if self._bound.out:
            given["$out"] = tuple(self._bound.out.get(name) for name in self._outputs)
        if "device" in self._bound.options:
            given["$device"] = self._device
        return Plan, (self._op, given)


def _check_like(planned: Layout, given: Layout) -> None:
    if given.shape != planned.shape:
        raise ArgumentError(f"has shape {given.shape}, but the plan is for shape {planned.shape}")
    if given.dtype != planned.dtype:
        raise ArgumentError(f"has type {given.dtype}, but the plan is for {planned.dtype}")
