"""A lowered block's geometry and buffers, as the records that its routines take."""

from __future__ import annotations

from functools import reduce

from opkiln.ir.expressions import Tensor
from opkiln.ir.types import INT, Scalar, fixed
from opkiln.schedules.lowering.blocks import MAX_RANK
from opkiln.schedules.lowering.nodes import Affine, Field, Limit, Lookup, Lowered, Quotient
from opkiln.schedules.routines.geometry import Geometry
from opkiln.tile import build
from opkiln.tile.nodes import Array, Expr, Function, Record, Return, TileType, Variable
from opkiln.tile.reading import Module
from opkiln.tile.types import INDEX, Buffer, Value, of_spec

_WORD = Value(fixed(Scalar.U32))


class Records:
    """`g` is the geometry, whose `nest` is of the named record. `data` has the buffers and the status word."""

    def __init__(self, library: Module, lowered: Lowered, geometry: Geometry, nest: str) -> None:
        self._library, self.geometry = library, geometry
        members: dict[str, TileType] = {name: Value(of_spec(field.type)) for field, name in geometry.scalars.items()}
        members["nest"] = library.record(nest)
        for record, names in (
            ("Affine", geometry.affines),
            ("Box", geometry.boxes),
            ("Reach", geometry.reaches),
            ("Divisor", geometry.divisors),
        ):
            members |= dict.fromkeys(names.values(), library.record(record))
        for (_, length), name in geometry.tables.items():
            members[name] = library.record("PerAxis") if length == MAX_RANK else Array(INDEX, build.integer(length))
        members |= dict.fromkeys(geometry.integers.values(), INDEX)
        buffers: dict[str, TileType] = {
            name: Buffer(Value(of_spec(tensor.type)), writable=tensor in geometry.written)
            for tensor, name in geometry.buffers.items()
        }
        if lowered.fault_messages:
            buffers |= {"status": Buffer(_WORD), "token": _WORD}
        self.g = Variable("g", Record("Geometry", members, large=True, slots=len(geometry.scalars)))
        self.data = Variable("data", Record("Buffers", buffers))
        self._pickers: dict[tuple[str, bool], Function] = {}

    def affine(self, affine: Affine) -> Expr:
        return build.member(self.g, self.geometry.affines[affine])

    def box(self, limits: tuple[Limit, ...]) -> Expr:
        return build.member(self.g, self.geometry.boxes[limits])

    def reach(self, tensor: Tensor) -> Expr:
        return build.member(self.g, self.geometry.reaches[tensor])

    def divisor(self, node: Quotient) -> Expr:
        return build.member(self.g, self.geometry.divisors[node.divisor.value])

    def buffer(self, tensor: Tensor) -> Expr:
        return build.member(self.data, self.geometry.buffers[tensor])

    def field(self, node: Field) -> Expr:
        if node in self.geometry.scalars:
            return build.member(self.g, self.geometry.scalars[node])
        word = build.member(self.g, self.geometry.integers[node])
        return word if node.type == INT else build.truth(word)

    def looked_up(self, node: Lookup, position: Expr) -> Expr:
        """Compares the position with each of the table's: a subscript would take the geometry out of its registers."""
        name, varying = self.geometry.tables[node.table.value, node.length], build.varies(position)
        if node.length == MAX_RANK:
            return self._library.call("of_axis" + "_lanes" * varying, build.member(self.g, name), position)
        if (name, varying) not in self._pickers:
            table, wanted = build.member(self.g, name), Variable("position", position.type)
            entries = [(build.integer(d), build.item(table, build.integer(d))) for d in reversed(range(node.length))]
            found = reduce(
                lambda rest, entry: build.select(build.binary("eq", wanted, entry[0]), entry[1], rest),
                entries,
                build.coerce(build.integer(0), position.type),
            )
            title = f"element_of_{name}" + "_lanes" * varying
            self._pickers[name, varying] = Function(title, "helper", (self.g, wanted), position.type, (Return(found),))
        return build.call(self._pickers[name, varying], self.g, position)
