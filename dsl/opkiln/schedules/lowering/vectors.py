"""Vectors that depend on loop indices, taken apart element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Literal

from opkiln.host.intrinsics import intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply, rank, select
from opkiln.ir.expressions import (
    TRUE,
    Apply,
    Checked,
    Comprehension,
    Const,
    Expr,
    Index,
    Named,
    Reduce,
    integer,
    new_index,
)
from opkiln.ir.operations import ELEMENTWISE

_COMBINE = {"sum": ("add", ZERO), "prod": ("mul", ONE), "all": ("and", TRUE)}


def length(vector: Expr) -> Expr:
    """A vector's length, as a host value."""
    match vector:
        case Checked(value=inner) | Named(value=inner):
            return length(inner)
        case Apply(operation="select", operands=(condition, a, b)):
            return select(condition, length(a), length(b)) if condition.on_host and not condition.vector else length(a)
    return rank(vector)


def element(vector: Expr, d: Expr) -> Expr:
    """Element `d`, as a scalar expression that takes elements only of host vectors and of group indices."""
    if vector.on_host or isinstance(vector, Index):
        return apply("element", vector, d)
    match vector:
        case Named(value=inner) | Checked(value=inner):
            return element(inner, d)
        case Comprehension(index=index, element=value):
            return build.substitute(value, {index: d})
        case Apply(operation="pack" | "concat"):
            return _among(build.items(vector), d)
        case Apply(operation="splat", operands=(value, _)):
            return value
        case Apply(operation="slice", operands=(inner, start, _)):
            return element(inner, build.add(d, start))
        case Apply(operation="take", operands=(inner, positions)):
            return element(inner, element(positions, d))
        case Apply(operation="align", operands=(inner, shape)):
            own = element(inner, build.add(d, build.sub(length(inner), length(shape))))
            return select(apply("eq", element(shape, d), ONE), ZERO, own)
        case Apply(operation="unravel", operands=(ordinal, shape)):
            return apply("mod", apply("floordiv", ordinal, _inner_size(shape, d)), element(shape, d))
        case Apply(operation=operation, operands=operands) if operation in ELEMENTWISE or operation == "select":
            return apply(operation, *(element(each, d) if each.vector else each for each in operands))
    return vector.rebuilt(lambda child: element(child, d) if child.vector else child)


def over_elements(kind: Literal["sum", "prod", "all"], vector: Expr, term: Callable[[Expr], Expr]) -> Expr:
    """Reduces `term(d)` over the positions `d` of a vector."""
    count = length(vector)
    operation, identity = _COMBINE[kind]
    if isinstance(count, Const):
        terms = [term(integer(d)) for d in range(int(count.value))]
        return reduce(lambda a, b: apply(operation, a, b), terms, identity)
    d = new_index("axis", count)
    return Reduce(identity.type, kind, (d,), term(d), TRUE)


def scalarized(node: Apply) -> Expr:
    """A scalar operation on vectors, in terms of their elements."""
    first, last = node.operands[0], node.operands[-1]
    match node.operation:
        case "rank":
            return length(first)
        case "element":
            return element(first, last)
        case "size":
            return over_elements("prod", first, lambda d: element(first, d))
        case "ravel":
            return over_elements("sum", first, lambda d: build.mul(element(first, d), _inner_size(last, d)))
        case "every":
            return over_elements("all", first, lambda d: element(first, d))
        case "same":
            equal = over_elements("all", first, lambda d: apply("eq", element(first, d), element(last, d)))
            return apply("and", apply("eq", length(first), length(last)), equal)
        case "inside":
            return over_elements(
                "all", first, lambda d: apply("inside", build.pack(element(first, d)), build.pack(element(last, d)))
            )
    raise ValueError(f"{node.operation} needs host operands")


def _inner_size(shape: Expr, d: Expr) -> Expr:
    """The product of the sizes after axis `d`."""
    if shape.on_host:
        return apply("element", intrinsic("row_major", shape), d)
    return over_elements("prod", shape, lambda later: select(apply("lt", d, later), element(shape, later), ONE))


def _among(parts: tuple[Expr, ...], d: Expr) -> Expr:
    start: Expr = ZERO
    choices = []
    for part in parts:
        stop = build.add(start, length(part) if part.vector else ONE)
        choices.append((apply("lt", d, stop), element(part, build.sub(d, start)) if part.vector else part))
        start = stop
    return reduce(lambda rest, choice: select(choice[0], choice[1], rest), reversed(choices[:-1]), choices[-1][1])
