"""Constructors that simplify as they build, and rewriting on top of them.

They fold `int` and `truth` constants and resolve the structure of vectors. They never touch float
arithmetic, and never drop an operand that could raise.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce

from opkiln.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Attribute,
    Comprehension,
    Const,
    Convert,
    Expr,
    Index,
    Load,
    Named,
    Symbol,
    Tensor,
    TypeTest,
    Widen,
    integer,
)
from opkiln.ir.operations import ELEMENTWISE, STRUCTURAL
from opkiln.ir.types import F32, I32, INT, STRING, TRUTH, Scalar, Type

ZERO: Expr = integer(0)
ONE: Expr = integer(1)
EMPTY = Apply(INT, "pack", (), True)

_FOLDS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "sign": lambda a: (a > 0) - (a < 0),
    # A result that does not fit is not folded, so these need not work out one that is huge.
    "pow": lambda a, b: a ** min(b, 64 + b % 2) if b >= 0 else 1 << 63,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "bit_not": operator.invert,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}
_TESTS = ("is_permutation", "broadcastable", "same", "every", "inside")


def apply(operation: str, *operands: Expr, type_: Type | None = None) -> Expr:
    """`operation` on operands that already have the types it needs. Only `from_code` and `bitcast` need `type_`."""
    return _applied(operation, operands, type_)


@lru_cache(maxsize=1 << 14)
def _applied(operation: str, operands: tuple[Expr, ...], type_: Type | None) -> Expr:
    if operation in ELEMENTWISE:
        return _elementwise(operation, operands)
    if operation == "select":
        return select(*operands)
    simplify = _SIMPLIFIERS.get(operation)
    simpler = simplify(*operands) if simplify else None
    if simpler is not None:
        return simpler
    if operation in ("pack", "concat", "splat", "slice", "take", "element"):
        type_ = operands[0].type if operands else INT
    type_ = type_ or (TRUTH if operation in _TESTS else I32 if operation == "code" else INT)
    return Apply(type_, operation, operands, STRUCTURAL[operation])


def _elementwise(operation: str, operands: tuple[Expr, ...]) -> Expr:
    type_ = TRUTH if ELEMENTWISE[operation].gives_truth else operands[0].type
    if operands[0].vector:
        rows = _rows(operands)
        if rows is not None and any(_is(operand, "pack") for operand in operands):
            return pack(*(apply(operation, *row) for row in rows))
        return Apply(type_, operation, operands, True)
    simpler = None
    if operands[0].type == TRUTH:
        simpler = _logic(operation, *operands)
    elif operands[0].type in (INT, STRING):
        simpler = _arithmetic(operation, type_, operands)
    return simpler or Apply(type_, operation, operands)


def _logic(operation: str, a: Expr, b: Expr | None = None) -> Expr | None:
    if operation == "not":
        if isinstance(a, Apply) and a.operation == "not":
            return a.operands[0]
        return Const(TRUTH, not a.value) if isinstance(a, Const) else None
    if operation not in ("and", "or"):
        return None
    neutral, deciding = (TRUE, FALSE) if operation == "and" else (FALSE, TRUE)
    if a is neutral:
        return b
    if a is deciding or b is neutral or a is b:
        return a
    opposite = (_is(a, "not") and a.children[0] is b) or (b is not None and _is(b, "not") and b.children[0] is a)
    return deciding if (b is deciding or opposite) and not a.loads else None


def _arithmetic(operation: str, type_: Type, operands: tuple[Expr, ...]) -> Expr | None:
    values = [operand.value for operand in operands if isinstance(operand, Const)]
    if len(values) == len(operands) and operation in _FOLDS:
        result = _FOLDS[operation](*values)
        return Const(type_, result) if -(1 << 63) <= result < 1 << 63 else None
    a, b = operands[0], operands[-1]
    if (operation in ("add", "sub") and b is ZERO) or (operation in ("mul", "floordiv") and b is ONE):
        return a
    if (operation == "add" and a is ZERO) or (operation == "mul" and a is ONE):
        return b
    if a.loads or b.loads:
        return None
    if (operation == "mul" and ZERO in operands) or (operation == "mod" and b is ONE):
        return ZERO
    if a is b and len(operands) == 2:
        return {"sub": ZERO, "eq": TRUE, "le": TRUE, "ne": FALSE, "lt": FALSE, "min": a, "max": a}.get(operation)
    if operation in ("add", "sub") and isinstance(b, Const) and isinstance(a, Apply) and a.operation in ("add", "sub"):
        inner = a.operands[1]
        if isinstance(inner, Const):
            total = int(inner.value) * (1 if a.operation == "add" else -1) + int(b.value) * (
                1 if operation == "add" else -1
            )
            if abs(total) < 1 << 62:
                return apply("add" if total >= 0 else "sub", a.operands[0], integer(abs(total)))
    if operation == "sub" and isinstance(a, Apply) and a.operation == "add" and b in a.operands:
        return a.operands[1] if a.operands[0] is b else a.operands[0]
    return None


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    if isinstance(condition, Const):
        return a if condition.value else b
    if a is b and not condition.loads:
        return a
    return Apply(a.type, "select", (condition, a, b), a.vector)


def add(a: Expr, b: Expr) -> Expr:
    return apply("add", a, b)


def sub(a: Expr, b: Expr) -> Expr:
    return apply("sub", a, b)


def mul(a: Expr, b: Expr) -> Expr:
    return apply("mul", a, b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: apply("and", a, b), conditions, TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: apply("or", a, b), conditions, FALSE)


def pack(*scalars: Expr) -> Expr:
    return apply("pack", *scalars)


def join(*items: Expr) -> Expr:
    """The vector of scalars and vectors in turn: `[*a, k, *b]`."""
    return apply("concat", *(item if item.vector else pack(item) for item in items))


def rank(vector: Expr) -> Expr:
    return apply("rank", vector)


def ceildiv(count: Expr, size: Expr) -> Expr:
    """How many runs of a positive `size` hold so many things."""
    return add(apply("floordiv", sub(count, ONE), size), ONE)


def trip_count(index: Index) -> Expr:
    """How many values an index takes."""
    return apply("size", index.extent) if index.vector else index.extent


def unravelled(indices: Sequence[Index], ordinal: Expr) -> dict[Expr, Expr]:
    """The values that some indices have at a row-major ordinal."""
    values: dict[Expr, Expr] = {}
    for index in reversed(indices):
        size = trip_count(index)
        own = ordinal if index is indices[0] else apply("mod", ordinal, size)
        values[index] = apply("unravel", own, index.extent) if index.vector else own
        ordinal = apply("floordiv", ordinal, size)
    return values


def items(vector: Expr) -> tuple[Expr, ...]:
    """The scalars and vectors that `join` would make this vector from."""
    if isinstance(vector, Named):
        return items(vector.value) if _is(vector.value, "pack") or _is(vector.value, "concat") else (vector,)
    if isinstance(vector, Apply) and vector.operation == "pack":
        return vector.operands
    if isinstance(vector, Apply) and vector.operation == "concat":
        return tuple(item for part in vector.operands for item in items(part))
    return (vector,)


def elements(vector: Expr) -> tuple[Expr, ...] | None:
    """A vector's scalars, if its length is a constant."""
    length = rank(vector)
    if not isinstance(length, Const) or int(length.value) > 64:
        return None
    return tuple(apply("element", vector, integer(d)) for d in range(int(length.value)))


def _rows(vectors: tuple[Expr, ...]) -> list[tuple[Expr, ...]] | None:
    columns = [column for column in map(elements, vectors) if column is not None]
    if len(columns) < len(vectors) or len({len(column) for column in columns}) > 1:
        return None
    return list(zip(*columns, strict=True))


def _is(expr: Expr, operation: str) -> bool:
    return isinstance(expr, Apply) and expr.operation == operation


def _concat(*vectors: Expr) -> Expr:
    parts: list[Expr] = []
    for item in (item for vector in vectors for item in items(vector)):
        if item.vector:
            parts.append(item)
        elif parts and _is(parts[-1], "pack"):
            parts[-1] = pack(*items(parts[-1]), item)
        else:
            parts.append(pack(item))
    if len(parts) <= 1:
        return parts[0] if parts else EMPTY
    return Apply(parts[0].type, "concat", tuple(parts), True)


def _rank(vector: Expr) -> Expr | None:
    match vector:
        case Named(value=inner) | Index(extent=inner):
            return rank(inner)
        case Symbol(length=int(length)):
            return integer(length)
        case Comprehension(index=index):
            return index.extent
        case Apply(operation="pack", operands=operands):
            return integer(len(operands))
        case Apply(operation="concat", operands=operands):
            # Constants go last, where adding and subtracting more of them folds.
            return reduce(add, sorted(map(rank, operands), key=lambda length: isinstance(length, Const)))
        case Apply(operation="splat", operands=(_, length)):
            return length
        case Apply(operation="take" | "align" | "unravel", operands=(_, inner)):
            return rank(inner)
        case Apply(operation="select", operands=(condition, a, b)):
            return select(condition, rank(a), rank(b)) if condition.on_host and not condition.vector else rank(a)
        case Apply(operation="slice", operands=(inner, start, stop)) if not vector.on_host:
            return apply("max", sub(apply("min", stop, rank(inner)), start), ZERO)
        case Apply(operation=operation, operands=operands) if operation in ELEMENTWISE or operation == "inverse":
            return rank(operands[0])
    return None


def _boundary(vector: Expr, position: Expr) -> int | None:
    """How many of a vector's items lie before `position`, if it falls between two."""
    parts = items(vector)
    return next((n for n in range(len(parts) + 1) if rank(join(*parts[:n])) is position), None)


def _slice(vector: Expr, start: Expr, stop: Expr) -> Expr | None:
    first, last = _boundary(vector, start), _boundary(vector, stop)
    if first is not None and last is not None:
        return join(*items(vector)[first:last])
    scalars = elements(vector)
    if scalars is not None and isinstance(start, Const) and isinstance(stop, Const):
        return pack(*scalars[int(start.value) : int(stop.value)])
    return EMPTY if start is stop and not vector.loads else None


def _element(vector: Expr, position: Expr) -> Expr | None:
    parts, before = items(vector), _boundary(vector, position)
    if before is not None and before < len(parts) and not parts[before].vector:
        return parts[before]
    length = rank(vector)
    if not (isinstance(position, Const) and isinstance(length, Const) and 0 <= int(position.value) < int(length.value)):
        return None
    match vector:
        case Apply(operation="splat", operands=(value, _)):
            return value
        case Apply(operation="concat"):
            return [scalar for part in vector.operands for scalar in elements(part) or ()][int(position.value)]
        case Apply(operation=operation, operands=operands) if operation in ELEMENTWISE:
            return apply(operation, *(apply("element", operand, position) for operand in operands))
        case Comprehension(index=index, element=element):
            return substitute(element, {index: position})
    return None


def _size(vector: Expr) -> Expr | None:
    parts = items(vector)
    if parts == (vector,):
        return None
    if all(isinstance(part, Const) for part in parts):
        return integer(math.prod(int(part.value) for part in parts if isinstance(part, Const)))
    return reduce(mul, (apply("size", part) if part.vector else part for part in parts))


def _take(vector: Expr, positions: Expr) -> Expr | None:
    if _is(vector, "take") and _is(positions, "inverse") and positions.children[0] is vector.children[1]:
        return vector.children[0]
    return pack(*(apply("element", vector, each) for each in items(positions))) if _is(positions, "pack") else None


def _splat(value: Expr, length: Expr) -> Expr | None:
    return pack(*[value] * int(length.value)) if isinstance(length, Const) and int(length.value) <= 64 else None


def _ends_with(vector: Expr, tail: Expr) -> bool:
    count = len(items(tail))
    return count == 0 or items(vector)[-count:] == items(tail)


def _broadcast_parts(shape: Expr) -> set[Expr]:
    return {part for each in shape.children for part in _broadcast_parts(each)} if _is(shape, "broadcast") else {shape}


def _absorbs(a: Expr, b: Expr) -> bool:
    return all(any(_ends_with(whole, part) for whole in _broadcast_parts(a)) for part in _broadcast_parts(b))


def _broadcast(a: Expr, b: Expr) -> Expr | None:
    return a if _absorbs(a, b) else b if _absorbs(b, a) else None


def extents(position: Expr) -> Expr | None:
    """The box that a position made of bare indices runs over."""
    parts = items(position)
    indices = [part for part in parts if isinstance(part, Index)]
    return join(*(index.extent for index in indices)) if len(indices) == len(parts) else None


def _align(position: Expr, shape: Expr) -> Expr | None:
    tail = join(*items(position)[-len(items(shape)) :]) if items(shape) else EMPTY
    return tail if extents(tail) is shape else None


def _inside(position: Expr, shape: Expr) -> Expr | None:
    parts, sizes = items(position), items(shape)
    if len(parts) != len(sizes) or any(rank(join(p)) is not rank(join(s)) for p, s in zip(parts, sizes, strict=True)):
        rows = _rows((position, shape))
        return _inside_by_parts(parts, shape) if rows is None else all_of(_within(*row) for row in rows)
    return all_of(_within(part, size) for part, size in zip(parts, sizes, strict=True))


def _inside_by_parts(parts: tuple[Expr, ...], shape: Expr) -> Expr | None:
    """Tests each part of a position against its own stretch of the shape, which keeps affine parts affine."""
    ends = [rank(join(*parts[:count])) for count in range(len(parts) + 1)]
    if len(parts) < 2 or not all(each.on_host for each in (shape, *ends)):
        return None
    return all_of(
        _within(part, apply("slice", shape, start, stop) if part.vector else apply("element", shape, start))
        for part, start, stop in zip(parts, ends, ends[1:], strict=False)
    )


def _within(position: Expr, size: Expr) -> Expr:
    bare = position
    while isinstance(bare, Named):
        bare = bare.value
    if isinstance(bare, Index) and bare.extent is size:
        return TRUE
    if _is(bare, "unravel") and bare.children[1] is size and not bare.loads:
        return apply("lt", ZERO, apply("size", size))
    if position.vector:
        return Apply(TRUTH, "inside", (position, size))
    above = TRUE if isinstance(bare, Index) else apply("le", ZERO, position)
    return apply("and", above, apply("lt", position, size))


def _every(vector: Expr) -> Expr | None:
    return all_of(items(vector)) if _is(vector, "pack") else None


def _is_permutation(order: Expr) -> Expr | None:
    values = [int(item.value) for item in items(order) if isinstance(item, Const)]
    return Const(TRUTH, sorted(values) == list(range(len(values)))) if len(values) == len(items(order)) else None


def _inverse(order: Expr) -> Expr | None:
    if _is_permutation(order) is TRUE:
        return pack(*(integer(items(order).index(integer(axis))) for axis in range(len(items(order)))))
    return order.children[0] if _is(order, "inverse") else None


_SIMPLIFIERS: dict[str, Callable[..., Expr | None]] = {
    "concat": _concat,
    "rank": _rank,
    "slice": _slice,
    "element": _element,
    "size": _size,
    "take": _take,
    "splat": _splat,
    "broadcast": _broadcast,
    "align": _align,
    "inside": _inside,
    "every": _every,
    "broadcastable": lambda a, b: TRUE if _broadcast(a, b) is not None else None,
    "same": lambda a, b: TRUE if a is b else None,
    "inverse": _inverse,
    "is_permutation": _is_permutation,
}


def type_test(subject: Type, among: Iterable[Scalar]) -> Expr:
    chosen = frozenset(among) & set(subject.scalars)
    return FALSE if not chosen else TRUE if len(chosen) == len(subject.scalars) else TypeTest(TRUTH, subject, chosen)


def quantization(tensor: Tensor) -> tuple[Expr, ...]:
    """The (scale, zero point) that an input or output carries, if its type can be quantized."""
    if not tensor.type.ever("quantized"):
        return ()
    return Attribute(F32, tensor.name, "scale"), Attribute(I32, tensor.name, "zero_point")


def load(tensor: Tensor, subscript: Expr, proved: bool = False) -> Load:
    return Load(tensor.type, tensor, subscript, proved or apply("inside", subscript, tensor.shape) is TRUE)


def widen(value: Expr, scale_and_zero_point: tuple[Expr, ...] = ()) -> Expr:
    return value if value.type.wide == value.type else Widen(value.type.wide, value, scale_and_zero_point)


def convert(value: Expr, to: Type, saturate: bool = False, scale_and_zero_point: tuple[Expr, ...] = ()) -> Expr:
    if isinstance(value, Const) and value.type == TRUTH and to == INT:
        return integer(int(value.value))
    return value if value.type == to else Convert(to, value, saturate, scale_and_zero_point)


def rebuild(node: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`node` with `change` applied to each child, simplified anew if any differs."""
    changed = node.rebuilt(change)
    if changed is not node and isinstance(changed, Apply):
        return apply(changed.operation, *changed.operands, type_=changed.type)
    return changed


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to every node, from the leaves up, once for each."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rule(rebuild(node, visit))
        return done[node]

    return visit


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replaces nodes by other expressions, which are not searched in turn."""
    done = dict(values)

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rebuild(node, visit)
        return done[node]

    return visit(expr)
