"""Constructors that check types, widen operands to meet each other, and fold integer and truth constants."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from opkiln.ir import types as ir
from opkiln.ir.types import Scalar, Type
from opkiln.tile.nodes import (
    Apply,
    Array,
    Block,
    Call,
    Expr,
    Function,
    If,
    Literal,
    Record,
    Statement,
    TileType,
    TypeTest,
    Variable,
)
from opkiln.tile.types import (
    GENERIC,
    I32,
    INDEX,
    IX,
    OFFSET,
    TRUTH,
    Binding,
    Buffer,
    Value,
    Width,
    bind,
    size_of,
    substituted,
)
from opkiln_runtime.errors import Error

# Nothing divides a negative number, so it does not matter that C's quotient is not floored.
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "div": lambda a, b: a // b if b else 0, "mod": lambda a, b: a % b if b else 0,
    "shl": operator.lshift, "shr": operator.rshift,
    "bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor,
}  # fmt: skip
COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
BINARY = frozenset({*_ARITHMETIC, *COMPARISONS, "and", "or"})
UNARY = frozenset({"neg", "not", "bit_not"})
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
# The integers that meet without a cast, narrowest first.
_PROMOTED = (ir.I32, IX, OFFSET, ir.I64)

TRUE, FALSE = Literal(TRUTH, True), Literal(TRUTH, False)


class TileError(Error):
    """A kernel is not well formed: a schedule or a template is at fault."""


def integer(value: int, type_: TileType = I32) -> Literal:
    return Literal(type_, value)


def index(value: int) -> Literal:
    return Literal(INDEX, value)


def value_type(node: Expr) -> Value:
    if not isinstance(node.type, Value):
        raise TileError(f"a number is needed, not {describe(node.type)}")
    return node.type


def varies(node: Expr) -> bool:
    return isinstance(node.type, Value) and node.type.varies


def constant(node: Expr) -> int | None:
    """The value of an integer or a truth that is the same in every lane, if it is known."""
    if isinstance(node, Apply) and node.operation == "splat":
        node = node.operands[0]
    known = isinstance(node, Literal) and isinstance(node.type, Value) and not node.type.scalar.ever("float")
    return node.value if isinstance(node, Literal) and known and isinstance(node.value, int) else None


def describe(type_: TileType) -> str:
    match type_:
        case Value():
            return str(type_.scalar).strip() + (f" ({type_.width} lanes)" if type_.varies else "")
        case Record():
            return type_.name
    return f"{type_.space} memory of {describe(type_.item)}"


def resolved(type_: TileType, binding: Binding, width: Width) -> TileType:
    """A generic function's type, as a caller sees it."""
    match type_:
        case Value():
            return Value(substituted(type_.scalar, binding), width if type_.width == "like" else type_.width)
        case Buffer():
            return Buffer(value_type(Literal(resolved(type_.item, binding, width), 0)), type_.space, type_.writable)
        case Array():
            return Array(resolved(type_.item, binding, width), type_.length, type_.space)
    return type_


def coerce(node: Expr, to: TileType) -> Expr:
    """`node` where a `to` is wanted. Scalars spread over lanes, integers widen, and a literal takes any type."""
    have = node.type
    if have == to:
        return node
    if isinstance(have, Value) and isinstance(to, Value):
        if have.scalar == to.scalar and "running" in (have.width, to.width) and have.varies:
            return node
        if not have.varies and to.varies:
            return splat(coerce(node, to.at("one")), to.width)
        if have.scalar == to.scalar and have.width == "running":
            return node
        if have.width == to.width and isinstance(node, Literal) and have == I32:
            return Literal(to, bool(node.value) if to == TRUTH else node.value)
        if have.width == to.width and have.scalar in _PROMOTED and to.scalar in _PROMOTED:
            return cast(node, to.scalar, "cast" if to.varies else "promote")
    elif isinstance(have, Array | Buffer) and isinstance(to, Buffer):
        if (have.item, have.space) == (to.item, to.space) and (getattr(have, "writable", True) or not to.writable):
            return node
    elif node == integer(0):
        return Literal(to, 0)
    raise TileError(f"{describe(to)} is needed, not {describe(have)}")


def common(*nodes: Expr) -> Value:
    """The type in which operands meet."""
    types = [value_type(node) for node in nodes]
    firm = [type_.scalar for node, type_ in zip(nodes, types, strict=True) if not _is_loose(node)] or [ir.I32]
    scalar = max(firm, key=_PROMOTED.index) if all(each in _PROMOTED for each in firm) else firm[0]
    return Value(scalar, next((each.width for each in types if each.varies), "one"))


def _is_loose(node: Expr) -> bool:
    return isinstance(node, Literal) and node.type == I32


def splat(node: Expr, width: Width = "many") -> Expr:
    type_ = value_type(node)
    return node if type_.varies or width == "one" else Apply(type_.at(width), "splat", (node,))


def cast(node: Expr, to: Type, operation: str = "cast") -> Expr:
    type_ = value_type(node)
    if type_.scalar == to:
        return node
    if isinstance(node, Apply) and node.operation == "splat":
        return splat(cast(node.operands[0], to), type_.width)
    value = constant(node)
    if value is not None and all(_holds(each, value) for each in to.scalars) and not type_.varies:
        return Literal(Value(to), float(value) if to.always("float") else int(value))
    return Apply(Value(to, type_.width), operation, (node,))


def _holds(scalar: Scalar, value: int) -> bool:
    if scalar.kind == "float":
        return scalar.wide is scalar and abs(value) < 1 << 24
    return scalar.kind == "integer" and scalar.limits[0] <= value <= scalar.limits[1]


def bits(node: Expr, to: Type) -> Expr:
    type_ = value_type(node)
    return node if type_.scalar == to else Apply(Value(to, type_.width), "bits", (node,))


def size(type_: Type) -> Expr:
    sizes = set(map(size_of, type_.scalars))
    return integer(sizes.pop()) if len(sizes) == 1 else Apply(I32, "size", (Literal(Value(type_), 0),))


def extreme(end: str, type_: Type) -> Expr:
    """The `lowest` or the `highest` value of a wide type."""
    if type_.variables:
        return Apply(Value(type_), end, (Literal(Value(type_), 0),))
    ends = (-math.inf, math.inf) if type_.always("float") else type_.table[0].limits
    return Literal(Value(type_), ends[end == "highest"])


def type_test(subject: Type, among: frozenset[Scalar]) -> Expr:
    possible = among & set(subject.scalars)
    return FALSE if not possible else TRUE if len(possible) == len(subject.scalars) else TypeTest(subject, possible)


def truth(node: Expr) -> Expr:
    """An integer holds unless it is 0."""
    return node if value_type(node).scalar == ir.TRUTH else binary("ne", node, integer(0))


def unary(operation: str, node: Expr) -> Expr:
    node = truth(node) if operation == "not" else node
    type_, value = value_type(node), constant(node)
    if operation == "not" and value is not None:
        return splat(Literal(TRUTH, not value), type_.width)
    if operation == "neg" and isinstance(node, Literal) and not isinstance(node.value, str):
        return Literal(type_, -node.value)
    if isinstance(node, Apply) and node.operation == operation:
        return node.operands[0]
    # With NaN, an order and its opposite can both be false.
    is_order = operation == "not" and isinstance(node, Apply) and node.operation in _OPPOSITES
    if isinstance(node, Apply) and is_order and not value_type(node.operands[0]).scalar.ever("float"):
        return Apply(type_, _OPPOSITES[node.operation], node.operands)
    return Apply(type_, operation, (node,))


def binary(operation: str, a: Expr, b: Expr) -> Expr:
    if operation in ("and", "or"):
        a, b = truth(a), truth(b)
    type_ = common(a, b)
    a, b = coerce(a, type_), coerce(b, type_)
    result = TRUTH.at(type_.width) if operation in COMPARISONS else type_
    if isinstance(a, Literal) and isinstance(b, Literal) and isinstance(a.value, str):
        return Literal(TRUTH, COMPARISONS[operation](a.value, b.value))
    if type_.scalar == ir.TRUTH and operation not in COMPARISONS:
        simpler = _logic(operation.removeprefix("bit_"), a, b)
    else:
        simpler = None if type_.scalar.ever("float") else _arithmetic(operation, a, b, result)
    return simpler or Apply(result, operation, (a, b))


def _logic(operation: str, a: Expr, b: Expr) -> Expr | None:
    for known, other in ((a, b), (b, a)):
        if (value := constant(known)) is not None:
            return other if bool(value) == (operation == "and") else known
    return None


def _arithmetic(operation: str, a: Expr, b: Expr, result: Value) -> Expr | None:
    left, right = constant(a), constant(b)
    if left is not None and right is not None:
        value = (COMPARISONS | _ARITHMETIC)[operation](left, right)
        if operation in COMPARISONS or all(_holds(each, value) for each in result.scalar.scalars):
            return splat(Literal(result.at("one"), value), result.width)
    if (right == 0 and operation in ("add", "sub", "shl", "shr")) or (right == 1 and operation in ("mul", "div")):
        return a
    if (left == 0 and operation in ("add", "bit_or")) or (left == 1 and operation == "mul"):
        return b
    vanishes = (operation == "mul" and 0 in (left, right)) or (operation == "mod" and right == 1)
    if vanishes or (operation == "sub" and a == b):
        return coerce(integer(0), result)
    if operation == "sub" and isinstance(a, Apply) and a.operation == "add" and a.operands[0] == b:
        return a.operands[1]
    if operation == "add" and right is not None and right < 0 and not result.varies:
        return Apply(result, "sub", (a, Literal(result, -right)))
    return None


def all_of(*conditions: Expr) -> Expr:
    return binary("and", all_of(*conditions[:-1]), conditions[-1]) if conditions else TRUE


def any_of(*conditions: Expr) -> Expr:
    return binary("or", any_of(*conditions[:-1]), conditions[-1]) if conditions else FALSE


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    condition = truth(condition)
    type_ = common(a, b)
    type_ = type_.at(value_type(condition).width) if varies(condition) else type_
    a, b = coerce(a, type_), coerce(b, type_)
    if isinstance(condition, Apply) and condition.operation == "splat":
        condition = condition.operands[0]
    if (value := constant(condition)) is not None:
        return a if value else b
    return a if a == b and not type_.scalar.ever("float") else Apply(type_, "select", (condition, a, b))


def member(record: Expr, name: str) -> Expr:
    if not isinstance(record.type, Record) or name not in record.type.members:
        raise TileError(f"{describe(record.type)} has no member {name}")
    if isinstance(record, Apply) and record.operation == "make":
        return record.operands[list(record.type.members).index(name)]
    return Apply(record.type.members[name], "member", (record,), name)


def item(whole: Expr, position: Expr) -> Expr:
    """An element of an array or a buffer, or a lane of a variable."""
    if value_type(position).varies or not value_type(position).scalar.always("integer"):
        raise TileError(f"a subscript cannot be {describe(position.type)}")
    if isinstance(whole, Apply) and whole.operation == "make" and (at := constant(position)) is not None:
        return whole.operands[at]
    if isinstance(whole.type, Array | Buffer):
        return Apply(whole.type.item, "item", (whole, position))
    type_ = value_type(whole)
    if not type_.varies:
        return whole
    owner = whole.operands[0] if isinstance(whole, Apply) and whole.operation == "item" else whole
    if not isinstance(owner, Variable):
        raise TileError("only a variable's lanes have subscripts")
    owner.by_lane = True
    return Apply(type_.at("one"), "lane", (whole, position))


def view(memory: Expr, as_: Value) -> Expr:
    type_ = memory.type
    if not isinstance(type_, Array | Buffer):
        raise TileError(f"{describe(type_)} is no memory")
    if type_.item == as_:
        return memory
    return Apply(Buffer(as_, type_.space, getattr(type_, "writable", True)), "view", (memory,))


def make(type_: Record | Array, values: Sequence[Expr]) -> Expr:
    wanted = list(type_.members.values()) if isinstance(type_, Record) else [type_.item] * (constant(type_.length) or 0)
    if len(values) != len(wanted):
        raise TileError(f"{describe(type_)} has {len(wanted)} parts, not {len(values)}")
    return Apply(type_, "make", tuple(map(coerce, values, wanted)))


def call(function: Function, *operands: Expr, types: tuple[Type, ...] = (), binding: Binding = ()) -> Call:
    """A generic function's first type comes from its operands, and `types` has any other.

    `binding` fills in the types that a frame leaves open.
    """
    parameters = function.parameters
    if len(operands) != len(parameters):
        raise TileError(f"{function.name} takes {len(parameters)} operands, not {len(operands)}")
    pairs = list(zip(parameters, operands, strict=True))
    like = [operand for each, operand in pairs if isinstance(each.type, Value) and each.type.width == "like"]
    width = common(*like).width if like else "one"
    if function.generic:
        types = (common(*(_example(operand) for each, operand in pairs if _is_generic(each.type))).scalar, *types)
        binding = bind(GENERIC, types)
    for each, operand in pairs:
        if each.mutable and isinstance(operand, Variable):
            operand.mutable = True
    given = tuple(coerce(operand, resolved(each.type, binding, width)) for each, operand in pairs)
    return Call(resolved(function.result or TRUTH, binding, width), function, given, types, width)


def _is_generic(type_: TileType) -> bool:
    return (
        _is_generic(type_.item) if isinstance(type_, Array | Buffer) else getattr(type_, "scalar", None) is GENERIC[0]
    )


def _example(node: Expr) -> Expr:
    return item(node, integer(0)) if isinstance(node.type, Array | Buffer) else node


def branch(
    condition: Expr, then: Sequence[Statement], otherwise: Sequence[Statement] = (), static: bool = False
) -> Block:
    """An `If`, or the arm that a constant takes."""
    condition = coerce(truth(condition), TRUTH)
    if (value := constant(condition)) is not None:
        return tuple(then if value else otherwise)
    if not then:
        condition, then, otherwise = unary("not", condition), otherwise, then
    return (If(condition, tuple(then), tuple(otherwise), static),) if then else ()
