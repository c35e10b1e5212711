"""The language's operations on values of the tile IR."""

from __future__ import annotations

from opkiln.ir import expressions as ir
from opkiln.ir.products import MultiplyAdd, RoundedProduct
from opkiln.ir.types import STRING, TRUTH, Scalar, Type
from opkiln.schedules.lowering.nodes import Option
from opkiln.schedules.routines.names import spelled
from opkiln.tile import build, nodes
from opkiln.tile.conversions import is_cast
from opkiln.tile.library import OPERATIONS
from opkiln.tile.nodes import Expr, Literal
from opkiln.tile.reading import Module
from opkiln.tile.types import IX, Value, of_spec

# C's own operators will do for floats, and for an `int`, which is proved not to overflow.
_NATIVE = ("add", "sub", "mul", "neg")


def leaf(node: ir.Expr) -> Expr:
    type_ = Value(of_spec(node.type))
    match node:
        case ir.Const(value=value):
            is_real = node.type.always("float") and node.type.wide == node.type
            return Literal(type_, float(value) if is_real else value)
        case ir.TypeTest(subject=subject, among=among):
            return nodes.TypeTest(
                of_spec(subject), frozenset(Scalar.I64 if each is Scalar.INT else each for each in among)
            )
    assert isinstance(node, Option)
    name = f"OPT_{spelled(node.name)}"
    return nodes.Option(type_, name)


def operation(library: Module, name: str, *operands: Expr) -> Expr:
    """An element-wise operation, or a `select`."""
    if name == "select":
        return build.select(*operands)
    type_ = build.value_type(operands[0]).scalar
    if name in OPERATIONS and not (name in _NATIVE and (type_.always("float") or type_ == IX)):
        return library.call(name, *operands)
    return build.unary(name, *operands) if name in build.UNARY else build.binary(name, *operands)


def computed(library: Module, node: ir.Expr, *operands: Expr) -> Expr:
    """What a node makes of its children's values."""
    to, scaled = of_spec(node.type), len(operands) > 1
    match node:
        case MultiplyAdd() | RoundedProduct():
            return library.call("multiply_add" if isinstance(node, MultiplyAdd) else "rounded_product", *operands)
        case ir.Widen():
            return library.call("dequantize" if scaled else "widen", *operands)
        case ir.Convert() if is_cast(node.value.type, node.type) and (node.type.always("float") or not node.saturate):
            return build.cast(operands[0], to)
        case ir.Convert(saturate=saturate):
            name = ("saturate" if saturate else "convert") + "_scaled" * scaled
        case ir.Apply(operation="code"):
            return library.call("code", *operands)
        case ir.Apply(operation="from_code" | "bitcast"):
            name = node.operation
        case _:
            assert isinstance(node, ir.Apply)
            return operation(library, node.operation, *operands)
    return build.call(library.function(name), *operands, types=(to,))


def zero(type_: Type) -> Expr:
    return Literal(Value(type_), False if type_ == TRUTH else "" if type_ == STRING else 0)
