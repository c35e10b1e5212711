"""The struct of host values that a lowered block's kernels take."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from opkiln.ir.expressions import Attribute, Const, Convert, Expr, Named, Symbol, Tensor, walk
from opkiln.ir.types import INT, TRUTH
from opkiln.schedules.lowering.nodes import (
    Access,
    Affine,
    Field,
    InBox,
    Limit,
    Lookup,
    Lowered,
    Option,
    Position,
    Quotient,
)
from opkiln.schedules.routines.names import Names
from opkiln.schedules.routines.naming import Naming

_Key = TypeVar("_Key")
# A short host expression is named after what it says.
_WORDS = {"add": "plus", "sub": "minus", "mul": "times", "floordiv": "over", "lt": "below", "le": "up_to"}
_WORDS |= {"eq": "is", "ne": "is_not"}
_COUNTS: dict[float, str] = {0: "zero", 1: "one", 2: "two"}


@dataclass(frozen=True)
class Geometry:
    """Member names by what they hold, in the struct's order. The nest comes between `scalars` and `affines`."""

    scalars: dict[Field, str]
    affines: dict[Affine, str]
    boxes: dict[tuple[Limit, ...], str]
    # The range of addresses that a tensor's view covers, within which a whole vector may be read.
    reaches: dict[Tensor, str]
    divisors: dict[Expr, str]
    tables: dict[tuple[Expr, int], str]
    integers: dict[Field, str]
    buffers: dict[Tensor, str]
    written: frozenset[Tensor]
    options: tuple[Option, ...]


def lay_out(lowered: Lowered, reserved: frozenset[str]) -> Geometry:
    nodes = list(walk(*lowered.roots))
    members, parameters = (
        Names({*reserved, "nest", "interior"}),
        Names({*reserved, "status", "token"}),
    )

    def named(keys: Iterable[tuple[_Key, str]]) -> dict[_Key, str]:
        found: dict[_Key, str] = {}
        for key, name in keys:
            if key not in found:
                found[key] = members.fresh(name)
        return found

    naming = Naming(lowered)
    fields = [
        (node, _name(node.host.value) or lowered.names.get(node) or naming.of_field(node))
        for node in nodes
        if isinstance(node, Field)
    ]
    accesses = [node for node in nodes if isinstance(node, Access)]
    written = frozenset(write.place.tensor for write in lowered.writes)
    tensors = sorted(dict.fromkeys(access.tensor for access in accesses), key=lambda tensor: tensor in written)
    buffers = {tensor: parameters.fresh(tensor.name) for tensor in tensors}
    reaches = {tensor: members.claim(f"{name}_reach") for tensor, name in buffers.items()}
    # The first write's affine leads: the host orders the axes by its steps.
    affines = [lowered.writes[0].place.affine, *(node.affine for node in nodes if isinstance(node, Access | Position))]
    interior = {lowered.limits: "interior"} if lowered.limits else {}
    return Geometry(
        scalars=named(each for each in fields if each[0].type not in (INT, TRUTH)),
        affines=named((affine, lowered.names[affine]) for affine in affines),
        boxes=interior
        | named((node.limits, "box") for node in nodes if isinstance(node, InBox) and node.limits not in interior),
        reaches=reaches,
        divisors=named(
            (node.divisor.value, f"by_{_name(node.divisor.value) or 'size'}")
            for node in nodes
            if isinstance(node, Quotient)
        ),
        tables=named(
            ((node.table.value, node.length), _name(node.table.value) or "table")
            for node in nodes
            if isinstance(node, Lookup)
        ),
        integers=named(each for each in fields if each[0].type in (INT, TRUTH)),
        buffers=buffers,
        written=written,
        options=tuple(node for node in nodes if isinstance(node, Option)),
    )


def _number(value: Expr) -> str | None:
    return _COUNTS.get(value.value) if isinstance(value, Const) and isinstance(value.value, int | float) else None


def _name(value: Expr, depth: int = 2) -> str | None:
    if isinstance(value, Symbol | Named):
        return value.name
    if isinstance(value, Convert):
        name, kinds = _name(value.value, depth), {each.kind for each in value.type.scalars}
        return f"{name}_as_{kinds.pop() if len(kinds) == 1 else 'number'}" if name and value.value.type == INT else name
    if isinstance(value, Attribute):
        return f"{value.tensor}_{value.name}"
    match getattr(value, "operation", None), value.children:
        case "element", (Symbol(name=name), position):
            return f"{name}_{position.value}" if isinstance(position, Const) else f"{name}_element"
        case "size" | "rank" as operation, (Symbol(name=name),):
            return f"{operation}_of_{name}"
        case "max", (a, Const(value=0)):
            return _name(a, depth)
        case "neg", (a,) if own := _name(a, depth):
            return f"minus_{own}"
        case operation, (a, b) if depth and operation in _WORDS and not value.vector:
            left, right = (_number(each) or _name(each, depth - 1) for each in (a, b))
            if left and right:
                return f"{left}_{_WORDS[operation]}_{right}"
    return None
