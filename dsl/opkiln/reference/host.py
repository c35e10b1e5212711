"""What the host works out before any device work: dimensions, requirements and the outputs' shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkiln.ir.expressions import Attribute, Expr, Symbol
from opkiln.ir.program import Declare, Default, Define, Op, Require, Step, TensorParameter, ValueParameter
from opkiln.ir.types import BY_NAME, Scalar
from opkiln.reference.expressions import Evaluator
from opkiln.reference.formats import nearest
from opkiln.reference.precision import Rules
from opkiln.reference.scopes import Scope
from opkiln_runtime.errors import ArgumentError

Types = Mapping[str, Scalar | str]
Arguments = Mapping[str, Any]
# The scale and zero point that a call gives its outputs, by name. Either may be None.
Quantization = Mapping[str, tuple[float | None, int | None]]


class Operand(NamedTuple):
    """A tensor argument with its quantization; `array` then holds codes."""

    array: Any
    scale: float = 1.0
    zero_point: int = 0


class Shaped(NamedTuple):
    """All that the host knows of a tensor."""

    shape: tuple[int, ...]
    scale: float = 1.0
    zero_point: int = 0


@dataclass(frozen=True)
class Inference:
    """Each parameter's and dimension's value, and the outputs, by name."""

    values: dict[str, Any]
    outputs: dict[str, Shaped]


class Unbound(LookupError):
    """An expression needs a value that is not known yet."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has no value yet")
        self.name = name


def array_of(argument: Any) -> Any:
    return getattr(argument, "array", argument)


def _shaped(argument: Any) -> Shaped:
    array = array_of(argument)
    shape = tuple(array.shape) if hasattr(array, "shape") else np.shape(array)
    scale, zero_point = getattr(argument, "scale", None), getattr(argument, "zero_point", None)
    return Shaped(shape, 1.0 if scale is None else scale, zero_point or 0)


class Host:
    """The names of one call, and their values."""

    def __init__(self, op: Op, types: Types, arguments: Arguments, quantization: Quantization | None = None) -> None:
        self.op = op
        self.types: Mapping[str, Scalar] = {name: BY_NAME[str(scalar)] for name, scalar in types.items()}
        self.values: dict[str, Any] = {}
        self.tensors: dict[str, Shaped | None] = {}
        self._quantization = quantization or {}
        self._definitions: dict[str, Expr] = {}
        self._evaluator = Evaluator(self, Rules(None, stepwise=True))
        self._scope = Scope()
        parameters = {parameter.name: parameter for parameter in op.parameters}
        for name, argument in arguments.items():
            parameter = parameters.get(name)
            if isinstance(parameter, TensorParameter):
                self.tensors[name] = None if argument is None else _shaped(argument)
            elif argument is not None:
                self.values[name] = self._rounded(parameter, argument) if parameter else argument

    def _rounded(self, parameter: ValueParameter, argument: Any) -> Any:
        if parameter.symbol.vector:
            return tuple(argument)
        if parameter.kind != "scalar" or any(each.name not in self.types for each in parameter.type.variables):
            return argument
        scalar = parameter.type.at(self.types)
        if scalar.wide.kind != "float":
            return argument
        with np.errstate(all="ignore"):
            return float(nearest(np.float64(argument), scalar if scalar.kind == "float" else scalar.wide))

    def lookup(self, node: Symbol | Attribute, rules: Rules) -> Any:
        if isinstance(node, Attribute):
            return self._attribute(node)
        # A kernel gets the host's rounding of a float that is computed here, so that needs its interval too.
        bounded = rules.precision is not None and node.type.at(self.types).kind == "float"
        if node.name in self._definitions and (bounded or node.name not in self.values):
            return self._definitions[node.name]
        if node.name not in self.values:
            raise Unbound(node.name)
        return self.values[node.name]

    def _attribute(self, node: Attribute) -> Any:
        if node.tensor not in self.tensors:
            raise Unbound(node.tensor)
        tensor = self.tensors[node.tensor]
        return tensor is not None if node.name == "present" else getattr(tensor or Shaped(()), node.name)

    def value(self, expr: Expr) -> Any:
        """A host expression as a Python value."""
        with np.errstate(all="ignore"):
            found = self._evaluator.value(expr, self._scope)
        return tuple(element.nominal.item() for element in found) if expr.vector else found.nominal.item()

    def assign(self, symbol: Symbol, value: Any) -> None:
        if symbol.name in self.values:
            self._scope = Scope()
        self.values[symbol.name] = value

    def define_on_demand(self, left_out: Iterable[str]) -> None:
        """Lets symbols be worked out when they are needed, with no step run and nothing required."""
        defaulted = set(left_out)
        for step in self.op.steps:
            if isinstance(step, Define) or (isinstance(step, Default) and step.symbol.name in defaulted):
                self._definitions[step.symbol.name] = step.value

    def start(self) -> None:
        """Runs the op's own steps, on all the arguments that the call has."""
        for parameter in self.op.parameters:
            if isinstance(parameter, TensorParameter):
                missing = self.tensors.setdefault(parameter.name, None) is None and not parameter.tensor.optional
            else:
                missing = parameter.name not in self.values and parameter.default is None
            if missing:
                raise self._refusal(f"{parameter.name} is missing")
        self.run(self.op.steps)

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            match step:
                case Default(symbol=symbol) if symbol.name in self.values:
                    pass
                case Define(symbol=symbol, value=value) | Default(symbol=symbol, value=value):
                    self.assign(symbol, self.value(value))
                    if isinstance(step, Define):
                        self._definitions[symbol.name] = value
                case Require(condition=condition, message=message) if not self.value(condition):
                    raise self._refusal(
                        "".join(part if isinstance(part, str) else self._shown(part) for part in message)
                    )
                case Declare():
                    self.tensors[step.tensor.name] = self._declared(step)

    def _shown(self, expr: Expr) -> str:
        return str(self.value(expr))

    def _refusal(self, message: str) -> ArgumentError:
        return ArgumentError(f"{self.op.name}: {message}")

    def _declared(self, step: Declare) -> Shaped:
        name, shape = step.tensor.name, self.value(step.tensor.shape)
        if step.tensor.type.at(self.types).kind != "quantized":
            return Shaped(shape)
        given, defaults = self._quantization.get(name, (None, None)), map(self.value, step.quantization)
        scale, zero_point = (default if own is None else own for own, default in zip(given, defaults, strict=True))
        if not scale:
            raise self._refusal(f"{name} is quantized, so the call needs out_scale")
        return Shaped(shape, float(np.float32(scale)), int(zero_point))

    @property
    def outputs(self) -> dict[str, Shaped]:
        return {tensor.name: shaped for tensor in self.op.outputs if (shaped := self.tensors[tensor.name])}


def infer(op: Op, types: Types, arguments: Arguments, quantization: Quantization | None = None) -> Inference:
    """Runs an op's host steps alone. A tensor may be anything with a `shape`, such as a `Shaped`.

    Raises the `ArgumentError` that a call would.
    """
    host = Host(op, types, arguments, quantization)
    host.start()
    return Inference(host.values, host.outputs)


def host_value(op: Op, expr: Expr, types: Types, known: Arguments) -> Any:
    """A host expression's Python value, given some of an op's parameters, dimensions and tensors by name.

    Any other symbol is worked out from its definition, and a parameter that is None takes its default.
    Raises `Unbound` if that is not enough.
    """
    host = Host(op, types, known)
    host.define_on_demand(name for name, value in known.items() if value is None)
    return host.value(expr)
