"""Matches a call's arguments to an op's parameters, and settles its types. No device is involved."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opkiln_runtime import host, layouts
from opkiln_runtime.abi import Definition, Layout, Parameter
from opkiln_runtime.choosing import discovery
from opkiln_runtime.dtypes import (
    CODES,
    QUANTIZED,
    about,
    describe,
    fit,
    fit_scale,
    fit_zero_point,
    numpy_dtype,
    type_name,
)
from opkiln_runtime.errors import ArgumentError
from opkiln_runtime.host import HostTensor
from opkiln_runtime.memory import coercion
from opkiln_runtime.memory.devices import Tensor
from opkiln_runtime.memory.views import TensorInfo

OPTIONS = ("out", "workspace", "window", "device", "dtype", "out_scale", "out_zero_point")

Operand: TypeAlias = Tensor | HostTensor


class Bound(NamedTuple):
    """A call whose arguments have the right kinds and types. Its planner checks the rest."""

    types: Mapping[str, str]
    # By parameter, as the planner takes them.
    arguments: Mapping[str, Any]
    # The data behind each layout in `arguments` and `out`, by parameter or output.
    tensors: Mapping[str, Operand]
    # The layouts of the outputs that the caller gave.
    out: Mapping[str, Layout]
    # The run options that were given.
    options: Mapping[str, Any]
    # The tensors that were written as numbers or lists.
    literals: tuple[str, ...]
    # The parameters and options (these after a "$") in the order in which the call gave them.
    order: tuple[str, ...]
    # The `inout` arguments as the call gave them.
    inout: Mapping[str, Any] = MappingProxyType({})


def spellings(definition: Definition) -> dict[str, str]:
    """What each keyword that a call may use stands for: a parameter, or an option after a "$"."""
    names = {parameter.name: parameter.name for parameter in definition.parameters}
    for name in list(names):
        if keyword.iskeyword(name):
            names.setdefault(name + "_", name)
    for option in OPTIONS:
        spelling = option
        while spelling in names:
            spelling += "_"
        names[spelling] = "$" + option
    return names


def match(
    definition: Definition, positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The call's values by what they stand for, in its order, without those that are None."""
    if len(args) > len(positional):
        expected = f"{len(positional)} positional arguments ({', '.join(positional)})"
        raise ArgumentError(f"{definition.name}: takes at most {expected}, but got {len(args)}")
    given = dict(zip(positional, args, strict=False))
    known = spellings(definition) if kwargs else {}
    for spelling, value in kwargs.items():
        if spelling not in known:
            raise ArgumentError(f"{definition.name}: has no parameter {spelling!r}; it takes {', '.join(known)}")
        if known[spelling] in given:
            raise ArgumentError(f"{definition.name}: {spelling} is given twice")
        given[known[spelling]] = value
    return {name: value for name, value in given.items() if value is not None}


def bind(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any], *, data: bool = True) -> Bound:
    """Binds a call. Without `data`, a tensor need only have a shape and a type, and none is kept."""
    given = match(definition, [parameter.name for parameter in definition.parameters], args, kwargs)
    return bind_matched(definition, given, data=data)


def bind_matched(
    definition: Definition, given: Mapping[str, Any], *, data: bool = True, types: Mapping[str, str] | None = None
) -> Bound:
    """Binds what `match` gave. `types` stand for the variables that no input tensor fixes."""
    op = definition.name
    options = {name[1:]: value for name, value in given.items() if name[0] == "$"}
    if definition.inout and "window" in options:
        raise ArgumentError(f"{op}: takes no window, as it updates {definition.inout[0]} in place: pass it views")
    arguments: dict[str, Any] = {}
    tensors: dict[str, Operand] = {}
    literals = []

    def layout_of(name: str, value: Any) -> Layout:
        if not data:
            return description(value)
        found = tensors[name] = operand(value, options.get("device"))
        return _within_rank(found._layout if isinstance(found, Tensor) else found.layout)

    for parameter in definition.parameters:
        name, value = parameter.name, given.get(parameter.name)
        arguments[name] = None
        with about(f"{op}: {name}"):
            if value is None:
                if parameter.required:
                    raise ArgumentError(f"is missing from {definition.signature}")
            elif parameter.kind == "tensor":
                if coercion.is_literal(value):
                    literals.append(name)
                else:
                    arguments[name] = layout_of(name, value)
                    if name in definition.inout and isinstance(updated := tensors.get(name), HostTensor):
                        host.check_writable(value, updated.array)
            elif parameter.kind != "scalar":
                arguments[name] = coercion.setting(parameter, value)

    out = {}
    for name, value in _outputs_given(definition, options.get("out")).items():
        with about(f"{op}: out"):
            if coercion.is_literal(value):
                raise ArgumentError(f"must be a tensor or an array, not {describe(value)}")
            out[name] = layout_of(name, value)
            if isinstance(written := tensors.get(name), HostTensor):
                host.check_writable(value, written.array)

    if definition.left_out:
        _require_held(definition, {**arguments, **out}, options.get("dtype"))
    fixed = _types_of_tensors(definition, arguments)
    settled = {**types, **fixed} if types is not None else _settle(definition, fixed, given, out)
    for parameter in definition.parameters:
        name = parameter.name
        if name in given and arguments[name] is None:
            assert parameter.type is not None
            wanted = settled.get(parameter.type, parameter.type)
            with about(f"{op}: {name}"):
                if parameter.kind == "scalar":
                    arguments[name] = fit(given[name], wanted)
                else:
                    literal = tensors[name] = _literal(given[name], wanted, arguments)
                    arguments[name] = _within_rank(literal.layout)
    inout = {name: given[name] for name in definition.inout if data}
    return Bound(settled, arguments, tensors if data else {}, out, options, tuple(literals), tuple(given), inout)


def operand(value: Any, device: Any = None) -> Operand:
    """A tensor argument as a device tensor or a host one, with no copy."""
    if isinstance(value, Tensor):
        return value
    if host.is_opencl_array(value):
        if device is None and value.queue is None:
            raise ArgumentError("is a pyopencl array without a queue: wrap it with dev.tensor(...)")
        if not hasattr(device, "tensor"):
            device = discovery.device(device) if device else discovery.device(queue=value.queue)
        adopted: Tensor = device.tensor(value)
        return adopted
    tensor = host.as_host_tensor(value)
    if tensor.type not in CODES:
        return tensor
    return HostTensor(tensor.array, tensor.type, *_quantization(tensor.type, tensor.scale, tensor.zero_point))


def description(value: Any) -> Layout:
    """The layout of anything with a shape and a type. It is contiguous unless the value says otherwise."""
    if isinstance(value, TensorInfo):
        layout = value._layout
    elif isinstance(value, Layout):
        layout = value
    elif isinstance(value, np.ndarray) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        found = operand(value)
        layout = found._layout if isinstance(found, Tensor) else found.layout
    else:
        with about("has a shape that"):
            shape = coercion.integers(value.shape)
        if min(shape, default=0) < 0:
            raise ArgumentError(f"has a negative size in its shape {shape}")
        name, scale = type_name(value.dtype), getattr(value, "scale", None)
        if scale is not None:
            name = QUANTIZED.get(name, name)
        layout = layouts.contiguous(name, shape)
        if name in CODES:
            zero_point = getattr(value, "zero_point", None) or 0
            layout = layouts.contiguous(name, shape, *_quantization(name, 1.0 if scale is None else scale, zero_point))
    return _within_rank(layout)


def _quantization(name: str, scale: object, zero_point: object) -> tuple[float, int]:
    with about("has a scale that"):
        fitted = fit_scale(scale)
    with about("has a zero point that"):
        return fitted, fit_zero_point(zero_point, name)


def _within_rank(layout: Layout) -> Layout:
    if len(layout.shape) > layouts.MAX_RANK:
        raise ArgumentError(f"has {len(layout.shape)} axes, but the most is {layouts.MAX_RANK}")
    return layout


def listed(out: Any) -> Sequence[Any]:
    """The `out` option, as one value for each output."""
    return out if isinstance(out, tuple | list) and not isinstance(out, HostTensor | Layout) else [out]


def _outputs_given(definition: Definition, out: Any) -> dict[str, Any]:
    if out is None:
        return {}
    values = listed(out)
    if values and not definition.outputs:
        raise ArgumentError(f"{definition.name}: takes no out, as it only updates {', '.join(definition.inout)}")
    if len(values) != len(definition.outputs):
        wanted = f"one tensor for each output ({', '.join(definition.outputs)})"
        raise ArgumentError(f"{definition.name}: out must hold {wanted}, but holds {len(values)}")
    return {name: value for name, value in zip(definition.outputs, values, strict=True) if value is not None}


def _require_held(definition: Definition, layouts: Mapping[str, Any], dtype: object) -> None:
    with about(f"{definition.name}: dtype"):
        asked = None if dtype is None else type_name(dtype)
    for name, missing in definition.left_out:
        found = layouts[name].dtype if layouts.get(name) else asked if name in definition.outputs else None
        if found in missing:
            remedy = f"generate it with --type {found} too"
            raise ArgumentError(f"{definition.name}: {name} has type {found}, which the package lacks: {remedy}")


def _types_of_tensors(definition: Definition, arguments: Mapping[str, Any]) -> dict[str, str]:
    types: dict[str, str] = {}
    fixed_by: dict[str, str] = {}
    for parameter in definition.parameters:
        layout, declared = arguments[parameter.name], parameter.type
        if parameter.kind != "tensor" or layout is None or declared is None:
            continue
        domain = definition.type_variables.get(declared, (declared,))
        if layout.dtype not in domain:
            hint = "; dev.tensor(codes, scale=...) makes one quantized" if QUANTIZED.get(layout.dtype) in domain else ""
            raise ArgumentError(
                f"{definition.name}: {parameter.name} must have type {_either(domain)}, not {layout.dtype}{hint}"
            )
        if declared in definition.type_variables:
            first = fixed_by.setdefault(declared, parameter.name)
            if types.setdefault(declared, layout.dtype) != layout.dtype:
                raise ArgumentError(
                    f"{definition.name}: {first} has type {types[declared]} and {parameter.name} has type "
                    f"{layout.dtype}, but they must have the same type"
                )
    return types


def _either(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else names[0]


def _settle(
    definition: Definition, fixed: Mapping[str, str], given: Mapping[str, Any], out: Mapping[str, Layout]
) -> dict[str, str]:
    """Gives the other variables a type: from `dtype=` or `out=`, their defaults, or their literals."""
    types, variables = dict(fixed), definition.type_variables
    free = [variable for variable in variables if variable not in types]

    def users(variable: str) -> list[Parameter]:
        return [parameter for parameter in definition.parameters if parameter.type == variable]

    # A variable that no input could have fixed is the one that `dtype=` is there for.
    chosen = [each for each in free if all(user.kind != "tensor" for user in users(each))] or free
    asked = None
    if "$dtype" in given:
        with about(f"{definition.name}: dtype"):
            asked = type_name(given["$dtype"])
    elif out:
        asked = next(iter(out.values())).dtype
    for variable in chosen if asked else ():
        domain, quantized = variables[variable], QUANTIZED.get(asked or "")
        if quantized in domain and (asked not in domain or "$out_scale" in given):
            types[variable] = str(quantized)
        elif asked in domain:
            types[variable] = str(asked)
    if "$dtype" in given and chosen and not any(variable in types for variable in chosen):
        raise ArgumentError(f"{definition.name}: dtype must be {_either(variables[chosen[0]])}, not {asked}")

    defaults = dict(definition.type_defaults)
    # The outputs' types or variables, which only the signature tells before the planner runs.
    results = re.findall(r": (\w+)\[", definition.signature.rpartition(" -> ")[2])
    asked_results = [types[each] for each in results if each in types]

    # It is passed itself: as a closure that named itself, it would keep the call's tensors until a garbage collection.
    def resolve(variable: str, again: Callable[..., str]) -> str:
        if variable in types or variable not in variables:
            return types.get(variable, variable)
        domain = variables[variable]
        written = [user.name for user in users(variable) if user.name in given]
        # Arrays in a list count as a tensor does, and so come before a default.
        lists = [given[user.name] for user in users(variable) if isinstance(given.get(user.name), list | tuple)]
        if variable in defaults and not any(map(coercion.holds_typed, lists)):
            name = again(defaults[variable], again)
        elif written:
            with about(f"{definition.name}: {' or '.join(written)}"):
                stored = [types.get(each, defaults.get(each, each)) for each in results]
                wide = "f64" in stored or not {"i64", "u64"}.isdisjoint(asked_results)
                values = [given[each] for each in written]
                name = coercion.natural_type(values, domain, wide, () if variable in stored else stored)
        elif len(domain) == 1 or users(variable):
            name = "f32" if "f32" in domain else domain[0]
        else:
            name = ""
        if name not in domain:
            raise ArgumentError(f"{definition.name}: needs dtype=, which may be {_either(domain)}")
        types[variable] = name
        return name

    return {variable: resolve(variable, resolve) for variable in variables}


def _literal(value: Any, name: str, arguments: Mapping[str, Any]) -> HostTensor:
    if name not in CODES:
        return coercion.literal_tensor(value, name)
    if isinstance(value, np.generic) and value.dtype == numpy_dtype(name):
        raise ArgumentError(
            f"is a lone {value.dtype}, which may be a code or a real value: pass q[i, ...] for the one, "
            "and a Python number for the other"
        )
    for other in arguments.values():
        if isinstance(other, Layout) and other.dtype == name:
            return coercion.quantized_literal(value, name, other.scale, other.zero_point)
    raise ArgumentError(f"must be a {name} tensor, as no other argument has a scale to give it")
