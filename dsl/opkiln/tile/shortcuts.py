"""What a primitive comes to once its types and the number of lanes are known."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opkiln.ir import types as ir
from opkiln.ir.types import Scalar
from opkiln.tile import build
from opkiln.tile.nodes import Apply, Call, Expr, Literal
from opkiln.tile.reading import Module
from opkiln.tile.types import Value

_FLOAT_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "neg": "neg", "add_sat": "add", "sub_sat": "sub"}
_UNSCALED = {"dequantize": "widen", "convert_scaled": "convert", "saturate_scaled": "saturate"}


def literal(type_: Value, value: bool | float | str, name: str = "") -> Literal:
    """Code that a build never runs may hold a literal of another kind than its type."""
    if type_.scalar == ir.F32 and not isinstance(value, str):
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    elif type_.scalar.always("integer") and isinstance(value, float):
        value = int(value) if math.isfinite(value) else 0
    return Literal(type_, value, name)


def cast(value: Expr, to: ir.Type) -> Expr:
    if (
        isinstance(value, Literal)
        and to in (ir.F32, ir.F64)
        and (isinstance(value.value, float) or abs(int(value.value)) < 1 << 53)
    ):
        return literal(Value(to), float(value.value), value.name if value.type == Value(to) else "")
    return build.cast(value, to)


def simplified(call: Call, library: Module, one_lane: bool) -> Expr:
    name, operands, result = call.function.name, call.operands, build.value_type(call)
    own = call.types[0] if call.types else None
    first = operands[0] if operands else build.FALSE
    if name in _UNSCALED and not any(each.ever("quantized") for each in call.types):
        return simplified(
            replace(call, function=library.function(_UNSCALED[name]), operands=(first,)), library, one_lane
        )
    if name in ("widen", "convert", "saturate") and own == result.scalar:
        return first
    if name in ("widen", "convert", "saturate") and own and _is_plain(own, result.scalar, name == "saturate"):
        return cast(first, result.scalar)
    if own and own.always("float") and name in _FLOAT_OPERATORS:
        return build.unary(name, first) if name == "neg" else build.binary(_FLOAT_OPERATORS[name], *operands)
    if own and own.always("float") and name in ("rounded_product", "mul_sat") and (other := _unless_one(*operands)):
        return other
    if name in ("first_lane", "any_lane") and isinstance(first, Apply) and first.operation == "splat":
        return first.operands[0]
    if name == "floordiv" and build.constant(operands[1]) == 1:
        return first
    if name == "either":
        return build.select(*operands)
    return _of_one_lane(call) if one_lane else call


def _is_plain(source: ir.Type, to: ir.Type, saturates: bool) -> bool:
    """Whether C's own conversion is the language's."""
    if source.variables or to.variables or source.table[0].kind not in ("integer", "float"):
        return False
    if to in (ir.F32, ir.F64):
        return source.table[0] not in (Scalar.F16, Scalar.BF16)
    return source.always("integer") and to.always("integer") and not saturates


def _unless_one(a: Expr, b: Expr) -> Expr | None:
    for factor, other in ((a, b), (b, a)):
        factor = factor.operands[0] if isinstance(factor, Apply) and factor.operation == "splat" else factor
        if isinstance(factor, Literal) and factor.value == 1 and not factor.name:
            return other
    return None


def _of_one_lane(call: Call) -> Expr:
    match call.function.name, call.operands:
        case "first_lane" | "any_lane", (value,):
            return value
        case "lane_numbers", ():
            return build.integer(0)
        case "byte_values", (value,):
            return build.cast(value, ir.I32)
        case "load", (buffer, at):
            return build.item(buffer, at)
        case "load_when", (test, buffer, at):
            return build.select(test, build.item(buffer, at), build.integer(0))
    return call
