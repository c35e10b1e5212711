"""What a product's factors offer to matrix units: how short they are, and whether memory has them as they are.

Nothing is narrowed here. A factor counts as an `f16` only if the spec has made it one, by a tensor's type or by a cast.
"""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.host.descriptions import Shared
from opkiln.host.intrinsics import item_size
from opkiln.host.type_tests import with_plain_tests
from opkiln.ir import build
from opkiln.ir.build import ZERO
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Convert, Expr, TypeTest, Widen, walk
from opkiln.ir.types import INT, Scalar, Type, derive, fixed
from opkiln.schedules.lowering.blocks import INTERIOR
from opkiln.schedules.lowering.nodes import Access, Field, Lowered
from opkiln.schedules.lowering.static import Statics, to_host

# Both 16-bit formats hold the integers up to this size.
_SMALL = 256
_SMALL_INTEGER, _LONG = Scalar.I8, Scalar.F32
_KINDS = {Scalar.I8: "BYTE_UNITS", Scalar.BF16: "BRAIN_UNITS", Scalar.F16: "HALF_UNITS"}


@dataclass(frozen=True)
class Read:
    """In the interior, a factor is this read's element, if that has `item` bytes. The host makes those 0 otherwise."""

    access: Access
    item: Expr


def unit_type(total: Type, factors: list[Lowered]) -> Type:
    """`f16` or `bf16` if that holds all factors of an `f32` sum; `i8` for an `i32` sum over bytes; else `f32`."""
    values = [each.writes[0].value for each in factors]
    held = derive(_joined, *map(_held, values))
    stored = derive(_joined, *(derive(_as_byte, node.type) for node in walk(*values) if isinstance(node, Access)))
    return derive(_for_units, total, held, stored)


def unit_kind(type_: Type) -> Expr:
    """The planner's number for the units that take a `unit_type`, or 0."""
    kind: Expr = ZERO
    for scalar, name in _KINDS.items():
        kind = build.select(build.type_test(type_, [scalar]), Shared(INT, name), kind)
    return with_plain_tests(kind)


def plain_read(factor: Lowered, with_terms: bool = False) -> Read | None:
    value = build.substitute(factor.writes[0].value, {INTERIOR: TRUE})
    reads = list({node.affine: node for node in walk(value) if isinstance(node, Access)}.values())
    if len(reads) != 1 or (reads[0].terms and not with_terms) or reads[0].mask is not TRUE:
        return None
    item = build.select(with_plain_tests(_is_moved(value, reads[0])), item_size(reads[0].type), ZERO)
    return None if item is ZERO else Read(reads[0], item)


def is_widened(factor: Lowered) -> bool:
    """Whether it is a float in memory, converted to another at most once."""
    value = factor.writes[0].value
    value = value.value if isinstance(value, Convert) else value
    stored = value.value if isinstance(value, Widen) else value
    return isinstance(stored, Access) and stored.type.always("float") and factor.writes[0].value.type.always("float")


def is_zero(node: Expr) -> bool:
    match node:
        case Const(value=number):
            return number == 0
        case Convert(value=value) | Widen(value=value) if not node.quantization:
            return is_zero(value)
        case Apply(operation="select", operands=(_, a, b)):
            return is_zero(a) and is_zero(b)
        case Apply(operation="sub", operands=(a, b)):
            return a is b and node.type.always("integer")
    return False


def _held(node: Expr) -> Type:
    """The shortest format that is known to hold a value."""
    match node:
        case Const(value=int(number) | float(number)):
            return fixed(_SMALL_INTEGER if abs(number) <= _SMALL and number == int(number) else _LONG)
        case Widen(value=stored):
            return derive(_of_stored, stored.type)
        case Convert(value=value) if node.type.wide == node.type:
            return derive(_converted, node.type, value.type, _held(value))
        case Apply(operation="select", operands=(TypeTest(subject=subject, among=among), a, b)):
            return derive(lambda own, first, second: first if own in among else second, subject, _held(a), _held(b))
        case Apply(operation="select" | "neg" | "abs" | "min" | "max", operands=operands):
            return derive(_joined, *map(_held, operands[-2:]))
    return fixed(_LONG)


def _of_stored(stored: Scalar) -> Scalar:
    if stored in (Scalar.I8, Scalar.U8, Scalar.BOOL):
        return _SMALL_INTEGER
    return stored if stored in (Scalar.F16, Scalar.BF16) else _LONG


def _converted(to: Scalar, source: Scalar, held: Scalar) -> Scalar:
    if source is Scalar.TRUTH:
        return _SMALL_INTEGER
    return held if to.kind == "float" or (to.signed and source.kind == "integer") else _LONG


def _as_byte(stored: Scalar) -> Scalar:
    return _SMALL_INTEGER if stored.bits == 8 else _LONG


def _joined(*formats: Scalar) -> Scalar:
    others = set(formats) - {_SMALL_INTEGER}
    return _LONG if len(others) > 1 else next(iter(others), _SMALL_INTEGER)


def _for_units(total: Scalar, held: Scalar, stored: Scalar) -> Scalar:
    if total is Scalar.F32:
        return Scalar.F16 if held is _SMALL_INTEGER else held
    return stored if total is Scalar.I32 else _LONG


def _is_moved(node: Expr, read: Access) -> Expr:
    """The host condition under which a factor that the units can take is a read's element, or its code."""
    match node:
        case Access() if node is read and read.type.always("float"):
            return TRUE
        case Widen(value=value) | Apply(operation="code", operands=(value,)) if value is read:
            return build.apply("not", build.type_test(read.type, [Scalar.BOOL]))
        case Convert(value=value) if node.type.wide == node.type and not node.type.ever("bool"):
            return _is_moved(value, read)
        case Apply(operation="sub", operands=(value, Field() as zero_point)) if node.type.always("integer"):
            return build.apply(
                "and", build.apply("eq", to_host(zero_point), Const(node.type, 0)), _is_moved(value, read)
            )
        case Apply(operation="select", operands=(test, a, b)) if test in Statics():
            return build.select(to_host(test), _is_moved(a, read), _is_moved(b, read))
    return FALSE
