"""Turns the difference of two small integers, such as a weight and its zero point, into a float by its bits."""

from __future__ import annotations

from opkiln.ir import build
from opkiln.ir.expressions import Apply, Const, Convert, Expr, Named, Widen
from opkiln.ir.types import F32, I32, Scalar
from opkiln.schedules.lowering.nodes import Field, Host

# The bits of 2^23, whose last place is 1. They come from the host, since an instruction takes only one literal.
_WHOLE = Field(I32, Host(Named(I32, "whole_bits", Const(I32, 0x4B000000))))
_MOST = 1 << 16


def as_floats(value: Expr) -> Expr:
    """A mask then sets the exponent too, and no conversion is left."""
    return build.rewriter(_by_bits)(value)


def _by_bits(node: Expr) -> Expr:
    match node:
        case Convert(value=Apply(operation="sub", operands=(a, b))) if a.type == I32 and _is_small(a) and _is_small(b):
            if node.type.always("float") and node.type.wide == node.type:
                return build.convert(build.apply("sub", _lifted(a), _lifted(b)), node.type)
    return node


def _lifted(value: Expr) -> Expr:
    if isinstance(value, Const):
        return Const(F32, 2.0**23 + int(value.value))
    return Apply(F32, "bitcast", (build.apply("bit_or", value, _WHOLE),))


def _is_small(value: Expr) -> bool:
    """Whether it is neither negative nor large."""
    match value:
        case Const(value=int(number)):
            return 0 <= number < _MOST
        case Widen(value=stored):
            return stored.type.scalars == (Scalar.U8,)
        case Apply(operation="bit_and", operands=operands):
            return any(map(_is_small, operands))
        case Apply(operation="shr", operands=(whole, _)):
            return _is_small(whole)
        case Apply(operation="select", operands=(_, a, b)):
            return _is_small(a) and _is_small(b)
    return False
