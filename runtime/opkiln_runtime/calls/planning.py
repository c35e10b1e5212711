"""Runs an op's planner: without a device to validate a call, and with one to list its launches."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from opkiln_runtime import layouts
from opkiln_runtime.abi import Definition, Launch, Layout, Target
from opkiln_runtime.calls import windows
from opkiln_runtime.calls.binding import Bound
from opkiln_runtime.calls.turns import PERIOD, Drift, Moving, Repeats, Stretch
from opkiln_runtime.calls.windows import Box
from opkiln_runtime.dtypes import CODES, about, fit_scale, fit_zero_point, type_name
from opkiln_runtime.errors import ArgumentError, UnsupportedError
from opkiln_runtime.host import HostTensor

# A shorter loop is planned turn by turn, as is the rest of one after so many stretches that did not repeat.
LEAST_REPEATED_TURNS = 256
_MOST_FAILURES = 8


class Planned(NamedTuple):
    stretches: tuple[Stretch, ...]
    workspace_bytes: int

    @property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(launch for stretch in self.stretches for launch in stretch.written_out())


class _Call:
    """The `abi.Call` that planners get."""

    target: Target | None = None

    def __init__(self, definition: Definition, bound: Bound) -> None:
        self.definition, self.bound = definition, bound
        self.types, self.arguments = bound.types, bound.arguments
        self.outputs: dict[str, Layout] = {}
        self.box: Box | None = None
        self.kernels: frozenset[str] | None = None
        self.knobs: Mapping[tuple[str, str], int] = {}
        self.stretches: list[Stretch] = []
        # Those since the last stretch.
        self._launches: list[Launch] = []
        self._drifts: list[Drift] = []
        self._is_in_stretch = False
        self.workspace_bytes = 0

    def run(self) -> None:
        try:
            self.definition.planner(self)
            self._end_stretch(1)
        except (OverflowError, struct.error) as error:
            self.refuse(f"its sizes or parameters are too large to plan ({error})")

    def refuse(self, message: str) -> NoReturn:
        if self.target is not None and self.target.language == "gles":
            # The call was valid without a target.
            raise UnsupportedError(message)
        raise ArgumentError(f"{self.definition.name}: {message}")

    def output(self, name: str, dtype: str, shape: tuple[int, ...], scale: float = 1.0, zero_point: int = 0) -> Layout:
        shape = tuple(shape)
        if len(shape) > layouts.MAX_RANK or min(shape, default=0) < 0:
            self.refuse(f"{name} would have shape {shape}; at most {layouts.MAX_RANK} sizes, none negative, can be")
        layout = self.bound.out.get(name) or layouts.contiguous(CODES.get(dtype, dtype), shape)
        if name in self.bound.out:
            self._check_out(name, layout, dtype, shape)
        if dtype in CODES:
            scale, zero_point = self._quantization(name, dtype, layout, scale, zero_point)
            layout = layout._replace(dtype=dtype, scale=scale, zero_point=zero_point)
        self.outputs[name] = layout
        return layout

    def _check_out(self, name: str, given: Layout, dtype: str, shape: tuple[int, ...]) -> None:
        label = "out" if len(self.definition.outputs) == 1 else f"out for {name}"
        # An array cannot carry a scale, so one of the codes' type serves for a quantized output.
        on_host = isinstance(self.bound.tensors.get(name), HostTensor | None)
        if given.dtype != dtype and not (on_host and given.dtype == CODES.get(dtype)):
            self.refuse(f"{label} must have type {dtype}, not {given.dtype}")
        if given.shape != shape:
            self.refuse(f"{label} must have shape {shape}, not {given.shape}")

    def _quantization(self, name: str, dtype: str, given: Layout, scale: float, zero_point: int) -> tuple[float, int]:
        op, options = self.definition.name, self.bound.options
        scale, zero_point = self._past_literals(scale, zero_point)
        if given.dtype == dtype:
            scale, zero_point = given.scale, given.zero_point
        if not scale and "out_scale" not in options:
            self.refuse(f"{name} is {dtype}, so the call needs out_scale=")
        with about(f"{op}: out_scale"):
            scale = fit_scale(options.get("out_scale", scale))
        try:
            with about(f"{op}: out_zero_point"):
                zero_point = fit_zero_point(options.get("out_zero_point", zero_point), dtype)
        except ArgumentError:
            if "out_zero_point" in options:
                raise
            problem = f"{name} would inherit the zero point {zero_point}, which {dtype} cannot hold"
            raise ArgumentError(f"{op}: {problem}, so the call needs out_zero_point=") from None
        if given.dtype == dtype and (scale, zero_point) != (given.scale, given.zero_point):
            self.refuse(f"out is {layouts.spell(given)}, but the call asks for {scale:.6g} and {zero_point}")
        return scale, zero_point

    def _past_literals(self, scale: float, zero_point: int) -> tuple[float, int]:
        """A literal's scale only serves to hold it exactly, so an output inherits the first real input's instead."""
        literal: list[tuple[float, int]] = []
        real: list[tuple[float, int]] = []
        for name, value in self.arguments.items():
            if isinstance(value, Layout) and value.dtype in CODES:
                (literal if name in self.bound.literals else real).append((value.scale, value.zero_point))
        return real[0] if real and (scale, zero_point) in literal else (scale, zero_point)

    def window(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.box or windows.whole(tuple(shape))

    def reserve(self, workspace_bytes: int) -> None:
        self.workspace_bytes = max(self.workspace_bytes, workspace_bytes)

    def wants(self, kernel: str, profitable: bool) -> bool:
        return profitable if self.kernels is None else kernel in self.kernels

    def knob(self, kernel: str, name: str, value: int) -> int:
        return self.knobs.get((kernel, name), value)

    def launch(self, launch: Launch) -> None:
        self._launches.append(launch)

    def packed(self, words: Sequence[Any], pack: Callable[[Sequence[int], bool], bytes], word_bytes: int) -> bytes:
        if not self._is_in_stretch:
            return pack(words, True)
        self._drifts.append(
            Drift(word_bytes, pack([each.step if type(each) is Moving else 0 for each in words], False))
        )
        return pack([each.first if type(each) is Moving else each for each in words], True)

    def turns(self, count: int) -> Iterator[Any]:
        done, failures = 0, 0
        # A shader's geometry is a buffer of its own.
        is_long = (
            not self._is_in_stretch and count >= LEAST_REPEATED_TURNS and self.target and self.target.language != "gles"
        )
        while is_long and count - done >= 2 * PERIOD and failures < _MOST_FAILURES:
            self._end_stretch(1)
            repeats, self._is_in_stretch = Repeats((count - done) // PERIOD), True
            yield from (Moving(done + turn, PERIOD, repeats) for turn in range(PERIOD))
            self._launches = [
                each._replace(groups=int(each.groups), group_size=int(each.group_size)) for each in self._launches
            ]
            self._end_stretch(repeats.count)
            done, failures = done + PERIOD * repeats.count, failures + (repeats.count == 1)
        yield from range(done, count)

    def _end_stretch(self, repeats: int) -> None:
        if self._launches:
            self.stretches.append(Stretch(tuple(self._launches), tuple(self._drifts), repeats))
        self._launches, self._drifts, self._is_in_stretch = [], [], False


def infer(definition: Definition, bound: Bound) -> dict[str, Layout]:
    """Checks all that the spec requires of a call, and gives its outputs' layouts."""
    call = _Call(definition, bound)
    call.run()
    types = [layout.dtype for layout in call.outputs.values()]
    for option in ("out_scale", "out_zero_point"):
        if option in bound.options and not any(name in CODES for name in types):
            call.refuse(f"{option} is for quantized outputs, but the result is {', '.join(types)}")
    if "dtype" in bound.options:
        with about(f"{definition.name}: dtype"):
            asked = type_name(bound.options["dtype"])
        if not any(asked in (name, CODES.get(name)) for name in types) and not _chooses_a_type(definition, bound):
            call.refuse(f"dtype is {asked}, but the arguments make the result {', '.join(types)}")
    return call.outputs


class _AllDeclared(Exception):
    pass


class _ShapesCall(_Call):
    def output(self, name: str, dtype: str, shape: tuple[int, ...], scale: float = 1.0, zero_point: int = 0) -> Layout:
        self.outputs[name] = Layout(dtype, tuple(shape), (0,) * len(shape))
        if len(self.outputs) == len(self.definition.outputs):
            raise _AllDeclared
        return self.outputs[name]


def shapes(definition: Definition, bound: Bound) -> list[tuple[str, tuple[int, ...]]]:
    """The outputs' types and shapes. The planner goes no further than it must, so sizes may be symbols."""
    call = _ShapesCall(definition, bound)
    with contextlib.suppress(_AllDeclared):
        call.run()
    return [(call.outputs[name].dtype, call.outputs[name].shape) for name in definition.outputs]


def _chooses_a_type(definition: Definition, bound: Bound) -> bool:
    # The variable of an optional tensor is no choice either: without that tensor it makes no difference.
    fixed = {
        parameter.type
        for parameter in definition.parameters
        if parameter.kind == "tensor" and parameter.name not in bound.literals
    }
    return not fixed.issuperset(definition.type_variables)


def partial_window(definition: Definition, window: object, outputs: Mapping[str, Layout]) -> Box | None:
    """The box that the `window` option names, or None if that is everything."""
    if window is None:
        return None
    shapes = [layout.shape for layout in outputs.values()]
    with about(f"{definition.name}: window"):
        box = windows.box(window, shapes[0])
        if box.extent == shapes[0]:
            return None
        if not definition.windows:
            raise ArgumentError("must be the whole output, because each step of this op needs all of the one before")
        if len(set(shapes)) > 1:
            raise ArgumentError(f"must be the whole output, because the outputs differ in shape: {shapes}")
    return box


def plan_launches(
    definition: Definition,
    bound: Bound,
    window: Box | None,
    target: Target,
    kernels: frozenset[str] | None = None,
    knobs: Mapping[tuple[str, str], int] | None = None,
) -> Planned:
    """The launches of a call that `infer` has accepted."""
    call = _Call(definition, bound)
    call.target, call.box, call.kernels, call.knobs = target, window, kernels, knobs or {}
    call.run()
    nothing_to_write = window is not None and not math.prod(window.extent)
    return Planned(() if nothing_to_write else tuple(call.stretches), call.workspace_bytes)


def signature(bound: Bound) -> str:
    """All that inference depends on. Text tells -0.0 from 0.0 and finds a NaN again, which a tuple would not."""
    options = bound.options
    asked = options.get("out_scale"), options.get("out_zero_point"), options.get("dtype")
    on_host = [isinstance(bound.tensors.get(name), HostTensor | None) for name in bound.out]
    values = [tuple(value) if isinstance(value, Layout) else value for value in bound.arguments.values()]
    return repr((bound.types, values, bound.out, on_host, bound.literals, asked))
