"""Narrows an op's type variables to the types that a package is to hold."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

from opkiln.ir import build
from opkiln.ir.expressions import FALSE, Apply, Attribute, Const, Convert, Expr, Tensor, TypeTest, Widen
from opkiln.ir.program import Declare, Op, Require, TensorParameter
from opkiln.ir.types import BY_NAME, Scalar, Type, TypeVariable, derive, variable


def narrow_types(op: Op, wanted: Collection[Scalar]) -> Op:
    """A variable that can be none of the `wanted` types keeps all of its own, and so does that of an index.

    An op whose variables can all be none of them keeps only its signature, and refuses every call.
    """
    domains = {each.name: {*each.domain} & {*wanted} for each in op.type_variables}
    if domains and not any(domains.values()):
        names = " or ".join(map(str, op.type_variables[0].domain))
        refusal = Require(FALSE, (f"the package holds it for no type: generate it with a --type of {names} too",))
        return replace(op, steps=(refusal,), body=())
    for each in op.type_variables:
        is_written = any(each in tensor.type.variables for tensor in (*op.outputs, *op.inout))
        is_index = len(domains) > 1 and not is_written and variable(each).always("integer")
        if is_index or not domains[each.name]:
            domains[each.name] = {*each.domain}
    # A call that leaves a variable to its default must still work.
    for name, default in op.type_defaults * len(op.type_defaults):
        domains[name] |= domains[default] if default in domains else {BY_NAME[default]}
    variables = {
        each: TypeVariable(each.name, tuple(scalar for scalar in each.domain if scalar in domains[each.name]))
        for each in op.type_variables
    }
    narrowed = with_domains(op, variables)
    if narrowed is op:
        return op
    pairs = zip(_tensors(op), _tensors(narrowed), strict=True)
    lost = {old.name: [each for each in old.type.scalars if each not in new.type.scalars] for old, new in pairs}
    return replace(narrowed, left_out=tuple((name, tuple(map(str, each))) for name, each in lost.items() if each))


def with_domains(op: Op, variables: dict[TypeVariable, TypeVariable]) -> Op:
    """The op with each type variable replaced by one that has some of its types."""
    if all(old == new for old, new in variables.items()):
        return op
    narrower = _Narrower(variables, {each.name: each.type for each in _tensors(op)})
    narrowed: Op = narrower.of(replace(op, laws=(), examples=()))
    return narrowed


def in_doubles(op: Op) -> Op:
    """The op with `f64` for every float type, whatever its type variables are."""
    variables = {each: each for each in op.type_variables}
    narrower = _Narrower(variables, {each.name: each.type for each in _tensors(op)}, Scalar.F64)
    doubled: Op = narrower.of(replace(op, laws=(), examples=()))
    return doubled


def _tensors(op: Op) -> list[Tensor]:
    return [*(each.tensor for each in op.parameters if isinstance(each, TensorParameter)), *op.outputs]


class _Narrower:
    def __init__(
        self, variables: dict[TypeVariable, TypeVariable], tensor_types: dict[str, Type], floats: Scalar | None = None
    ) -> None:
        self._variables, self._tensor_types, self._floats = variables, tensor_types, floats
        self.type = cache(self._type)
        # By identity, as each tensor must stay one object. The original is kept, so that its `id` stays its own.
        self._done: dict[int, tuple[object, object]] = {}

    def _type(self, type_: Type) -> Type:
        names = [each.name for each in type_.variables]
        operands = (variable(self._variables[each]) for each in type_.variables)

        def at(*case: Scalar) -> Scalar:
            scalar = type_.at(dict(zip(names, case, strict=True)))
            return self._floats if self._floats and scalar.kind == "float" else scalar

        return derive(at, *operands)

    def of(self, value: Any) -> Any:
        """Any part of an op."""
        if isinstance(value, TypeVariable):
            return self._variables[value]
        if isinstance(value, Type):
            return self.type(value)
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if not is_dataclass(value):
            return value
        if id(value) not in self._done:
            changed = type(value)(*(self.of(getattr(value, field.name)) for field in fields(value)))  # type: ignore[misc]
            self._done[id(value)] = value, self._simplified(changed)
        return self._done[id(value)][1]

    def _simplified(self, node: object) -> object:
        """As the checker would have built it for these types."""
        match node:
            case TypeTest(subject=subject, among=among):
                return build.type_test(subject, among)
            case Apply(operation=operation, operands=operands, type=type_):
                return build.apply(operation, *operands, type_=type_)
            case Widen(value=value, quantization=quantization):
                return build.widen(value, _if_quantized(value.type, quantization))
            case Convert(value=value, type=type_, saturate=saturate, quantization=quantization):
                return build.convert(value, type_, saturate, _if_quantized(type_, quantization))
            case Declare(tensor=tensor, quantization=quantization):
                return Declare(tensor, _if_quantized(tensor.type, quantization))
            case Attribute(tensor=tensor, name="scale" | "zero_point" as name, type=type_):
                if tensor in self._tensor_types and not self.type(self._tensor_types[tensor]).ever("quantized"):
                    return Const(type_, 1.0 if name == "scale" else 0)
        return node


def _if_quantized(type_: Type, quantization: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return quantization if type_.ever("quantized") else ()
