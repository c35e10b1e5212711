"""Prints the kernel IR as GLSL ES 3.10. A vector has one lane there, so every value is a scalar."""

from __future__ import annotations

import math

import numpy as np

from opkiln.emit.c_like import ATOM, INFIX, PREFIX, UNARY, CLikePrinter, Text
from opkiln.emit.c_types import TypeNames, instantiated
from opkiln.emit.glsl_blocks import block_names
from opkiln.emit.glsl_types import glsl_name
from opkiln.emit.text import string_name
from opkiln.ir.expressions import Apply, Const, Expr, TypeTest
from opkiln.ir.types import INT, STRING, TRUTH, Type
from opkiln.kernel.geometry import Geometry
from opkiln.kernel.names import spelled
from opkiln.kernel.statements import Define, Helper, Loop, Member, Splat
from opkiln.lowering.nodes import Option

# The GLSL types in which an operator means what the language does. The prelude has a function for the rest.
_ANY_TYPE = frozenset({"bool", "int", "uint", "ivec2", "uvec2"})
_NATIVE = {
    **dict.fromkeys(("add", "sub", "mul", "neg"), frozenset({"float", "int", "uint"})),
    # A compiler may assume that the floats in a comparison are not NaN.
    **dict.fromkeys(("lt", "le"), frozenset({"int", "uint"})),
    **dict.fromkeys(("eq", "ne", "and", "or", "not", "bit_and", "bit_or", "bit_xor", "bit_not"), _ANY_TYPE),
}


class Printer(CLikePrinter):
    def __init__(self, types: TypeNames, shared_loop: str, geometry: Geometry) -> None:
        super().__init__(types, shared_loop, geometry)
        # A number is no condition in GLSL.
        self._words = {**block_names(geometry), "HELD": "HOLDS"}

    def _qualifier(self, definition: Define) -> str:
        return "precise " * definition.variable.type.ever("float")

    def _loop(self, loop: Loop) -> list[str]:
        shared = f"{self._shared_loop}({loop.counter.name}, {self(loop.extent)}) {{"
        return self._block(shared if loop.shared else self._counting(loop, "int"), loop.body)

    def _text(self, node: Expr) -> Text:
        match node:
            case Helper(name=name, operands=()):
                return self._words.get(name, name), ATOM
            case Helper(name=name, operands=operands):
                return self._call(name.removesuffix("_v"), *operands)
            case Member(name=name):
                return f"g.{name}", ATOM
            case Option(name=name):
                option = f"OPT_{spelled(name)}"
                if node.type in (INT, STRING):
                    return option, ATOM
                return self._call("bool", option) if node.type == TRUTH else self._cast(node.type, option)
            case TypeTest(subject=subject, among=among):
                tests = instantiated(subject, among)
                return (tests[0] if len(tests) == 1 else f"({' || '.join(tests)})"), ATOM
            case Splat(value=value):
                return self._text(value)
        return super()._text(node)

    def _cast(self, type_: Type, text: str) -> Text:
        return self._call("CAST", self._types(type_), text)

    def _constant(self, node: Const) -> Text:
        value, names = node.value, _names(node.type)
        if isinstance(value, str):
            return string_name(value), ATOM
        if names == {"bool"}:
            return str(bool(value)).lower(), ATOM
        name, text = _real(float(value)) if names == {"float"} or isinstance(value, float) else _whole(int(value))
        if names == {name}:
            return text, UNARY if text[0] == "-" else ATOM
        if name == "int" and names == {"ivec2"}:
            return f"ivec2({text}, {-(int(value) < 0)})", ATOM
        return self._call(self._type(node), "0") if text == "0" else self._cast(node.type, text)

    def _operation(self, node: Apply) -> Text:
        name, operands = node.operation, node.operands
        if name == "select":
            return self._choice(*operands)
        if _names(operands[0].type) <= _NATIVE.get(name, frozenset()):
            if name in PREFIX:
                return self._prefixed(name, *operands)
            if name in INFIX:
                return self._infixed(name, *operands)
        return self._call(name.upper(), *operands)


def _names(type_: Type) -> set[str]:
    """The GLSL types that a type may be."""
    return {"int"} if type_ in (INT, STRING) else set(map(glsl_name, type_.scalars))


def _real(value: float) -> tuple[str, str]:
    """The type and the text of a float literal."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isfinite(single):
        return "float", str(single)
    return "float", "NAN" if math.isnan(value) else f"{'-' * (value < 0)}INFINITY"


def _whole(value: int) -> tuple[str, str]:
    """The type and the text of an integer literal."""
    if -(1 << 31) <= value < 1 << 31:
        # The lowest value has no literal: its magnitude does not fit.
        return "int", f"({value + 1} - 1)" if value == -(1 << 31) else str(value)
    name = "ivec2" if value < 1 << 63 else "uvec2"
    return name, f"{name}(0x{value & 0xFFFFFFFF:X}u, 0x{value >> 32 & 0xFFFFFFFF:X}u)"
