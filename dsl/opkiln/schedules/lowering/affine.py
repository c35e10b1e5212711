"""Splits an address or an index into a part that is affine in the outer indices, and the rest.

An address is `dot(subscript, strides)`. The strides are pushed down through the subscript as weights,
each operation transposed, until they reach the indices. All of that is host arithmetic, so permuting,
cropping, flipping and broadcasting cost the kernel nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from opkiln.host.intrinsics import intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply, select
from opkiln.ir.expressions import Apply, Checked, Const, Expr, Index, Named, integer
from opkiln.schedules.lowering import vectors
from opkiln.schedules.lowering.nodes import Affine
from opkiln.schedules.lowering.vectors import length

# Beyond this many steps, what is left of an expression is a term. Shared parts would multiply otherwise.
_BUDGET = 400


@dataclass
class Linear:
    """`constant + sum(weight * outer index) + sum(factor * term)`, with host weights and factors."""

    outer: tuple[Index, ...]
    # Whether an ordinal that is unravelled only to be weighted again may stay an ordinal.
    may_assume_flat: bool = False
    constant: Expr = ZERO
    weights: dict[Index, Expr] = field(default_factory=dict)
    terms: dict[Expr, Expr] = field(default_factory=dict)
    assumptions: list[Expr] = field(default_factory=list)
    _steps: int = 0

    @property
    def affine(self) -> Affine:
        return Affine(self.constant, build.join(*(self.weights.get(index) or _zero(index) for index in self.outer)))

    def add(self, value: Expr, weight: Expr = ONE) -> Linear:
        """Adds `value * weight`, or their dot product if they are vectors."""
        self._steps += 1
        if weight is ZERO:
            return self
        if value.on_host:
            self.constant = build.add(self.constant, _dot(value, weight))
        elif isinstance(value, Index) and value in self.outer:
            self.weights[value] = build.add(self.weights[value], weight) if value in self.weights else weight
        elif self._steps > _BUDGET or not self._descend(value, weight):
            self._keep(value, weight)
        return self

    def _keep(self, value: Expr, weight: Expr) -> None:
        scalars = build.elements(value) if value.vector else None
        if scalars is not None:
            for d in map(integer, range(len(scalars))):
                self.add(vectors.element(value, d), apply("element", weight, d))
            return
        if value.vector:
            vector, weights = value, weight
            value = vectors.over_elements(
                "sum", vector, lambda d: build.mul(vectors.element(vector, d), apply("element", weights, d))
            )
            weight = ONE
        self.terms[value] = build.add(self.terms.get(value, ZERO), weight)

    def _descend(self, value: Expr, weight: Expr) -> bool:
        """Passes the weight on to the operands, if the operation is linear in them."""
        if isinstance(value, Named | Checked):
            # A `let` that is not linear stays whole, so that the kernel computes it once, by name.
            inner = value.value
            return (inner.vector or isinstance(inner, Index) or _is_sum(inner)) and bool(self.add(inner, weight))
        if not isinstance(value, Apply):
            return False
        parts = self._parts(value, weight)
        for operand, share in parts or ():
            self.add(operand, share)
        return parts is not None

    def _parts(self, value: Apply, weight: Expr) -> list[tuple[Expr, Expr]] | None:
        match value.operation, value.operands:
            case "add", (a, b):
                return [(a, weight), (b, weight)]
            case "sub", (a, b):
                return [(a, weight), (b, apply("neg", weight))]
            case "neg", (a,):
                return [(a, apply("neg", weight))]
            case "mul", (a, b) if a.on_host or b.on_host:
                return [(b, build.mul(weight, a)) if a.on_host else (a, build.mul(weight, b))]
            case "select", (condition, a, b) if condition.on_host and not condition.vector:
                return [(a, select(condition, weight, _zero(a))), (b, select(condition, _zero(b), weight))]
            case "pack" | "concat", _:
                return _split(value, weight)
            case "splat", (scalar, count):
                return [(scalar, _dot(weight, apply("splat", ONE, count)))]
            case "slice", (vector, start, _):
                return [(vector, intrinsic("embed", weight, start, length(vector)))]
            case "take", (vector, positions):
                return [(vector, intrinsic("spread", weight, positions, length(vector)))]
            case "align", (vector, shape):
                return [(vector, intrinsic("unalign", weight, shape, length(vector)))]
            case "element", (vector, position) if position.on_host:
                if isinstance(vector, Index):
                    return [(vector, intrinsic("embed", build.pack(weight), position, length(vector)))]
                return [(vectors.element(vector, position), weight)]
            case "ravel", (position, shape) if shape.on_host:
                return [(position, build.mul(intrinsic("row_major", shape), apply("splat", weight, length(shape))))]
            case "unravel", (ordinal, shape) if self.may_assume_flat and _stays_in(ordinal, shape):
                self.assumptions.append(intrinsic("is_flat", shape, weight))
                self.assumptions.append(apply("le", _size_of(ordinal) or ZERO, apply("size", shape)))
                return [(ordinal, intrinsic("flat_step", shape, weight))]
        return None


def _size_of(ordinal: Expr) -> Expr | None:
    """A bound on an ordinal that cannot be negative, if its form shows one."""
    while isinstance(ordinal, Named):
        ordinal = ordinal.value
    if isinstance(ordinal, Index) and ordinal.extent.on_host:
        return ordinal.extent
    if isinstance(ordinal, Apply) and ordinal.operation == "ravel" and ordinal.operands[1].on_host:
        return apply("size", ordinal.operands[1]) if is_within(*ordinal.operands) else None
    return None


def _stays_in(ordinal: Expr, shape: Expr) -> bool:
    return shape.on_host and _size_of(ordinal) is not None


def is_within(position: Expr, shape: Expr) -> bool:
    inside = apply("inside", position, shape)
    return isinstance(inside, Const) and bool(inside.value)


def _is_sum(value: Expr) -> bool:
    if not isinstance(value, Apply):
        return isinstance(value, Named)
    if value.operation == "mul":
        return any(operand.on_host for operand in value.operands)
    return value.operation in ("add", "sub", "neg", "element", "ravel") or (
        value.operation == "select" and value.operands[0].on_host
    )


def _split(vector: Expr, weight: Expr) -> list[tuple[Expr, Expr]]:
    start: Expr = ZERO
    parts = []
    for item in build.items(vector):
        stop = build.add(length(item), start) if item.vector else build.add(start, ONE)
        parts.append((item, apply("slice", weight, start, stop) if item.vector else apply("element", weight, start)))
        start = stop
    return parts


def _zero(like: Expr) -> Expr:
    return apply("splat", ZERO, length(like)) if like.vector else ZERO


def _dot(a: Expr, b: Expr) -> Expr:
    return intrinsic("dot", a, b) if a.vector else build.mul(a, b)
