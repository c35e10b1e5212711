"""Where each number of a kernel's geometry lies in the bytes that a launch passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opkiln.tile import build
from opkiln.tile.nodes import Apply, Array, Expr, Record, TileType
from opkiln.tile.types import Value

SLOT_BYTES = 8


class Leaf(NamedTuple):
    """`is_own` says that it is a member by itself, such as a size or a parameter of the spec."""

    name: str
    type: Value
    offset: int
    is_own: bool


def unpacked(geometry: Record, word_bytes: int, value: Callable[[Leaf], Expr]) -> tuple[Expr, int]:
    """The geometry as a `make` of each leaf's value, and how many bytes those take."""
    offset = 0

    def visit(type_: TileType, name: str, size: int, is_own: bool = False) -> Expr:
        nonlocal offset
        if isinstance(type_, Value):
            offset += size
            return value(Leaf(name, type_, offset - size, is_own))
        if isinstance(type_, Record):
            return Apply(
                type_, "make", tuple(visit(each, f"{name}_{member}", size) for member, each in type_.members.items())
            )
        assert isinstance(type_, Array)
        count = build.constant(type_.length) or 0
        return Apply(type_, "make", tuple(visit(type_.item, f"{name}{number}", size) for number in range(count)))

    members = enumerate(geometry.members.items())
    parts = [
        visit(type_, name, SLOT_BYTES if number < geometry.slots else word_bytes, True)
        for number, (name, type_) in members
    ]
    return Apply(geometry, "make", tuple(parts)), offset
