"""Prints the kernel IR as OpenCL C."""

from __future__ import annotations

import math

import numpy as np

from opkiln.emit.c_like import ATOM, INFIX, PREFIX, UNARY, CLikePrinter, Text
from opkiln.emit.c_types import integer_literal, is_among
from opkiln.emit.text import string_name
from opkiln.ir.expressions import Apply, Const, Expr, TypeTest
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import F32, I32, INT, STRING, TRUTH, Scalar, Type
from opkiln.kernel.names import spelled
from opkiln.kernel.statements import Define, Loop, Member, Splat, splat, varies
from opkiln.lowering.nodes import Option

# The operations that the prelude defines for each wide type, with their arity.
TYPED_OPERATIONS = {
    name: each.arity
    for name, each in ELEMENTWISE.items()
    if (each.accepts == "number" and not each.gives_truth) or name in ("shl", "shr")
}
# The functions for which the prelude may have something faster than the driver's.
OWN_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sqrt", "rsqrt")


class Printer(CLikePrinter):
    def _qualifier(self, definition: Define) -> str:
        return "const " * definition.constant

    def _loop(self, loop: Loop) -> list[str]:
        if loop.shared:
            return self._block(f"{self._shared_loop}({loop.counter.name}, {self(loop.extent)}, {{", loop.body, "})")
        hint = "ROLLED " if loop.rolled else "UNROLL_SOME " * loop.unrolled
        return self._block(hint + self._counting(loop, "ix"), loop.body)

    def _text(self, node: Expr) -> Text:
        match node:
            case Member(name=name):
                return f"g->{name}", ATOM
            case Option(name=name):
                plain = node.type in (TRUTH, STRING)
                return (f"OPT_{spelled(name)}", ATOM) if plain else (f"({self._type(node)})OPT_{spelled(name)}", UNARY)
            case TypeTest(subject=subject, among=among):
                return is_among(self._types(subject), among, subject.scalars), ATOM
            case Splat(value=value):
                return self._call("SPLAT", self._type(node), value)
        return super()._text(node)

    def _constant(self, node: Const) -> Text:
        value, type_ = node.value, node.type
        if isinstance(value, str):
            return string_name(value), ATOM
        if type_ == TRUTH:
            return str(int(bool(value))), ATOM
        if type_.always("float") and type_.wide == type_:
            value = float(value)
        if isinstance(value, float):
            text, needs_cast = _real(value, self._type(node), type_)
        else:
            small = abs(value) < 1 << 31
            text = str(int(value)) if small else integer_literal(value, Scalar.I64 if value < 1 << 63 else Scalar.U64)
            needs_cast = not (small and type_ in (INT, I32))
        return (f"({self._type(node)}){text}", UNARY) if needs_cast else (text, UNARY if text[0] == "-" else ATOM)

    def _operation(self, node: Apply) -> Text:
        name, varying = node.operation, varies(node)
        if name == "select":
            return self._select(node)
        if varying and name in ("and", "or"):
            # NVIDIA's compiler gets some chains of `||` on vectors wrong. A truth's bits all agree, so `|` will do.
            return self._infixed(f"bit_{name}", *map(splat, node.operands))
        type_ = node.operands[0].type
        if name in ("isnan", "isinf"):
            return self._masked(self._call(name, *node.operands), type_, varying)
        # An `int` is proved not to overflow; any other integer has to wrap.
        native = type_.always("float") or type_ == INT or name not in TYPED_OPERATIONS
        if native and name in PREFIX:
            return self._prefixed(name, *node.operands)
        if native and name in INFIX:
            # A scalar truth is 1 where a lane's is -1.
            a, b = (splat(each, varying and type_.ever("bool")) for each in node.operands)
            text = self._infixed(name, a, b)
            return self._masked(text, type_, varying) if ELEMENTWISE[name].gives_truth else text
        operands = [splat(each, varying) for each in node.operands]
        if name in TYPED_OPERATIONS or name in OWN_FUNCTIONS:
            return self._call(name.upper(), self._types(type_, varying), *operands)
        return self._call(name, *operands)

    def _masked(self, comparison: Text, compared: Type, varying: bool) -> Text:
        """Comparing 64-bit lanes gives 64-bit lanes, where a truth has 32."""
        return (
            self._call("MASK", self._types(compared, True), comparison[0])
            if varying and not _is_32_bits(compared)
            else comparison
        )

    def _select(self, node: Apply) -> Text:
        condition, a, b = node.operands
        a, b = splat(a, varies(node)), splat(b, varies(node))
        if varies(condition) and not _is_32_bits(node.type):
            return self._call("SELECT", self._type(node), condition, a, b)
        return self._choice(condition, a, b)


def _is_32_bits(type_: Type) -> bool:
    return all(scalar.bits == 32 or scalar is Scalar.TRUTH for scalar in type_.table)


def _real(value: float, name: str, type_: Type) -> tuple[str, bool]:
    """A float literal, and whether it needs a cast to its type."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not math.isfinite(value) or (type_ == F32 and not np.isfinite(single)):
        return "NAN" if math.isnan(value) else f"{'-' * (value < 0)}INFINITY", type_ != F32
    if type_ == F32 or float(single) == value:
        return f"{single!s}f", type_ != F32
    return f"REAL({name}, {value!r})", False
