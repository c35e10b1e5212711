"""One valid call with its data, as plain values that can travel between processes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import numpy as np

from opkiln import reference
from opkiln.ir.types import BY_NAME, Scalar
from opkiln.testing.drawing import pools, values
from opkiln.testing.drawing.arrangement import Arrangement
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Choices, Statics
from opkiln.testing.drawing.values import Array
from opkiln_runtime import ArgumentError, layouts
from opkiln_runtime.abi import Layout
from opkiln_runtime.dtypes import CODES
from opkiln_runtime.host import HostTensor


@dataclass(frozen=True, eq=False)
class Case:
    types: Mapping[str, Scalar]
    # What the call was made from, for shrinking to change.
    choices: Choices
    # Contiguous layouts, of the inputs that are present and of the outputs.
    inputs: Mapping[str, Layout]
    outputs: Mapping[str, Layout]
    # The parameters that are given and are no tensors.
    settings: Mapping[str, Any]
    # Any of `dtype`, `out_scale` and `out_zero_point`.
    options: Mapping[str, Any]
    data: Mapping[str, Array] = field(default_factory=dict)
    arrangement: Arrangement = field(default_factory=Arrangement)
    # The inputs that the op updates in place.
    inout: tuple[str, ...] = ()

    @property
    def written(self) -> dict[str, Layout]:
        return {**self.outputs, **{name: self.inputs[name] for name in self.inout}}

    @property
    def unwritten(self) -> list[str]:
        """The inputs that may repeat elements, and overlap an output."""
        return [name for name in self.inputs if name not in self.inout]

    @property
    def window(self) -> tuple[slice, ...] | None:
        return self.arrangement.window(next(iter(self.written.values())).shape)

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments as the reference takes them."""
        tensors = {name: HostTensor(self.data[name], each.dtype, *each[4:]) for name, each in self.inputs.items()}
        return {**tensors, **self.settings}

    @property
    def quantization(self) -> dict[str, tuple[float | None, int | None]]:
        return dict.fromkeys(self.outputs, (self.options.get("out_scale"), self.options.get("out_zero_point")))

    def choices_for(self, subject: Subject, statics: Statics) -> Choices:
        """Scales, zero points and scalars suit only the types that they were drawn for."""
        if statics.types == self.types:
            return self.choices
        typed = {name for name, each in subject.unknowns.parameters.items() if each.kind == "scalar"}
        typed.update(name for name in self.choices if name.endswith((".scale", ".zero_point")))
        return {name: each for name, each in self.choices.items() if name not in typed}

    def keywords(self, subject: Subject, tensors: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """The op's keyword arguments, in its signature's order, with these tensors and further run options."""
        given = {**tensors, **self.settings}
        ordered = {each.name: given[each.name] for each in subject.checked.parameters if each.name in given}
        options = {**self.options, **options}
        return ordered | {subject.keywords[name]: value for name, value in options.items() if value is not None}

    def arranged(self, arrangement: Arrangement) -> Case:
        """The case in other memory. An axis that its view repeats takes the values of its first element."""
        data = dict(self.data)
        for name, array in data.items():
            strides = arrangement.view(name).lay_out(self.inputs[name], 0)[0].strides
            if 0 in strides:
                firsts = tuple(slice(None) if stride else slice(1) for stride in strides)
                data[name] = np.array(np.broadcast_to(array[firsts], array.shape), order="C")
        return replace(self, data=data, arrangement=arrangement)


def outline(subject: Subject, partial: PartialCall) -> Case | None:
    """A case without data. None if the spec refuses the call after all, as when a scalar rounds out of range."""
    unknowns, types = subject.unknowns, partial.statics.types
    inputs = {
        name: layouts.contiguous(str(each.tensor.type.at(types)), partial.shape(name), *_rounded(partial, name))
        for name, each in unknowns.tensors.items()
        if partial.present(name)
    }
    settings = {name: partial.choices[name] for name in unknowns.parameters if partial.choices[name] is not None}
    options: dict[str, Any] = {}
    scaled = [name for name in unknowns.outputs if partial.choices.get(f"{name}.scale") is not None]
    if scaled:
        scale, zero_point = _rounded(partial, scaled[0])
        options = {"out_scale": scale, "out_zero_point": zero_point if len(unknowns.outputs) == 1 else 0}
    if dtype := dtype_option(subject, types):
        options["dtype"] = dtype
    try:
        case = with_outputs(subject, Case(types, partial.choices, inputs, {}, settings, options))
    except ArgumentError:
        return None
    # An output may inherit a zero point that its own type cannot hold.
    limits = [(BY_NAME[each.dtype].limits, each.zero_point) for each in case.outputs.values()]
    return case if all(low <= zero_point <= high for (low, high), zero_point in limits) else None


def with_outputs(subject: Subject, case: Case) -> Case:
    """Infers a case's outputs from the spec. Raises `ArgumentError` if the spec refuses it."""
    shaped = {name: reference.Shaped(each.shape, each.scale, each.zero_point) for name, each in case.inputs.items()}
    given = case.options.get("out_scale"), case.options.get("out_zero_point")
    quantization = dict.fromkeys(subject.unknowns.outputs, given)
    inferred = reference.infer(subject.checked, case.types, {**shaped, **case.settings}, quantization).outputs
    names = {tensor.name: str(tensor.type.at(case.types)) for tensor in subject.checked.outputs}
    outputs = {name: layouts.contiguous(names[name], *each) for name, each in inferred.items()}
    return replace(case, outputs=outputs, inout=tuple(each.name for each in subject.checked.inout))


def _rounded(partial: PartialCall, tensor: str) -> tuple[float, int]:
    scale, zero_point = partial.quantization(tensor)
    return float(np.float32(scale)), zero_point


def open_variables(subject: Subject) -> list[str]:
    """The type variables that `dtype=` sets."""
    tensors = [each for each in subject.op.definition.parameters if each.kind == "tensor"]
    return [name for name in subject.op.definition.type_variables if all(each.type != name for each in tensors)]


def dtype_option(subject: Subject, types: Mapping[str, Scalar]) -> str | None:
    defaults, domains = dict(subject.checked.type_defaults), subject.op.definition.type_variables
    for name in open_variables(subject):
        default = defaults.get(name, "")
        if len(domains[name]) > 1 and types.get(default, BY_NAME.get(default)) is not types[name]:
            return str(types[name])
    return None


def filled(subject: Subject, partial: PartialCall, case: Case, rng: Random, kind: str, *, astray: bool = False) -> Case:
    """Gives a case data of one of the `values.KINDS`.

    A range only guides tests, so kernels must be right outside it too. A case that goes `astray` has one
    subscript out of its range, and ignores the ranges of the tensors that hold none.
    """
    generator = np.random.default_rng(rng.randrange(1 << 32))
    data = {}
    for name, layout in case.inputs.items():
        type_ = BY_NAME[layout.dtype]
        low, high = _ends(partial, name, layout)
        if astray and name not in subject.unknowns.subscripts:
            low = high = None
        own = rng.choice(values.TAME) if len(case.inputs) > 1 and pools.happens(rng, 30) else kind
        subscripts = type_.kind == "integer" and name in subject.unknowns.subscripts
        if subscripts:
            longest = max(max(each.shape, default=1) for each in case.inputs.values())
            low, high = low or 0, rng.choice((1, 2, 3, longest)) if high is None else high
            end_of_range = high
            # A run of stores that starts at such a position must end inside the tensor too.
            if subject.unknowns.stores_indirectly and pools.happens(rng, 50):
                high = min(high, low + rng.choice((1, 1, 2, 3)))
            own = rng.choice(("wide", "wide", "special", "ramp"))
        array = data[name] = values.draw(generator, type_, layout.shape, own, low, high)
        if subscripts and astray and array.size:
            ends = [end for end in (end_of_range, low - 1, *type_.limits) if type_.limits[0] <= end <= type_.limits[1]]
            array.flat[rng.randrange(array.size)] = rng.choice(ends)
    return replace(case, data=data).arranged(case.arrangement)


def _ends(partial: PartialCall, name: str, layout: Layout) -> tuple[Any, Any]:
    """A tensor's range, in codes if it is quantized."""
    low, high = partial.ends(partial.unknowns.tensors[name].range)
    if layout.dtype in CODES:
        low, high = (None if end is None else np.ceil(end / layout.scale) + layout.zero_point for end in (low, high))
    return low, high


def keeps_to_ranges(subject: Subject, statics: Statics, case: Case) -> bool:
    """Whether its tensors lie in their ranges, as a law may count on."""
    partial = PartialCall(subject.unknowns, statics, case.choices, Random(0))
    for name, layout in case.inputs.items():
        (low, high), numbers = _ends(partial, name, layout), case.data[name].astype(np.float64)
        if (low is not None and not (numbers >= low).all()) or (high is not None and not (numbers < high).all()):
            return False
    return True


def evaluate(subject: Subject, case: Case, precision: reference.Precision = reference.OPENCL) -> reference.Evaluation:
    return reference.evaluate(subject.checked, case.types, case.arguments, case.quantization, precision=precision)
