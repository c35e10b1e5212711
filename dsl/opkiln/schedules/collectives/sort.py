"""The sort schedule: finds the first elements of each row in a stable order, and reads the row once to do so.

A CPU's work-item takes a row. It keeps the candidates that beat the best so far, and sorts them by radix. A GPU's
group sorts a tile in local memory, and later launches sort or merge what the tiles have kept.
"""

from __future__ import annotations

from functools import cached_property

from opkiln.host.descriptions import invoke, label
from opkiln.host.intrinsics import item_size
from opkiln.ir.build import ONE, ZERO, add, apply, convert, sub, substitute
from opkiln.ir.collectives import Sorted, SortedKey
from opkiln.ir.expressions import Const, Expr, Index, new_index
from opkiln.ir.types import I32, I64, INT, Scalar, Type, derive
from opkiln.passes.editing import replacing, rewrite
from opkiln.passes.replacements import clamped
from opkiln.passes.sorts import as_sort
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.collectives.hooks import Callback, Collective, Parts
from opkiln.schedules.description import Description, stage_record
from opkiln.schedules.lowering.nodes import Given
from opkiln.schedules.stage import Framed
from opkiln.schedules.vectors import CPU_WIDTHS, TILE_GROUP
from opkiln.tile.types import unsigned

_KNOBS: Knobs = {"cpu": {"VEC": CPU_WIDTHS}, "gpu": {**TILE_GROUP, "HELD": (4, 8, 16)}}


class SortStage(Collective):
    @cached_property
    def _sorted(self) -> tuple[Sorted, Index]:
        node = as_sort(self.block)
        assert node is not None
        assert isinstance(node.rank, Index)
        return node, node.rank

    @property
    def _type(self) -> Type:
        type_ = self._sorted[0].key.type
        return I64 if type_ == INT else type_

    @cached_property
    def parts(self) -> Parts:
        """One index stands for the elements in the first hook, and for their ranks in the second."""
        node, rank = self._sorted
        length, (first, count) = node.index.extent, self.boxes[rank]
        last, source = add(first, count), Given(I32, "source")
        both = rank if length is rank.extent else new_index(rank.name, apply("max", length, rank.extent))
        indices = tuple(both if each is rank else each for each in self.block.indices)
        # An integer's ordinal counts from the lowest one.
        ordinal = Given(derive(unsigned, self._type), "ordinal")
        values: dict[Expr, Expr] = {node: clamped(source, sub(length, ONE)), rank: both}
        values[SortedKey(I32, node)] = add(convert(ordinal, I32), Const(I32, Scalar.I32.limits[0]))
        block = rewrite(self.block, replacing(values), indices)
        written = ", ".join(dict.fromkeys(store.tensor.name for store in block.stores))
        key = convert(substitute(node.key, {node.index: both}), self._type)
        hooks = (
            Callback("sort_key", "What the elements from p on are sorted by.", key),
            Callback(
                "compute",
                f"Writes {written} for the rank p, which the element at `source` has.",
                None,
                (source, ordinal),
                False,
            ),
        )
        passed = {"length": length, "first": first, "last": last, "descending": node.descending}
        return Parts(indices, self.box_with(rank, ZERO, both.extent), block.stores, hooks, passed)

    def workspace(self) -> Expr:
        node, rank = self._sorted
        sizes = node.index.extent, rank.extent, self.size_without(rank), item_size(self._type)
        return label(f"{self.prefix}_split", invoke("sort_split", stage_record(self), *sizes))

    def offer(self, block: Description) -> None:
        key, passed = derive(unsigned, self._type), self.parts.passed
        kernel = Framed(
            self.name("sort"),
            "sort",
            "Sorts each row, as far as its ranks are needed.",
            self.hooks,
            _KNOBS,
            frame="sort",
            template="sort",
            types={"VALUE": self._type, "KEY": key},
            operands=self.passed,
            local=(("keys", key, "LOCAL_LENGTH"), ("places", I32, "LOCAL_LENGTH")),
            has_workspace=True,
        )
        assert self.split is not None
        block.offer(kernel, "sort_rows", self.place(self._sorted[1]), passed["length"], passed["last"], *self.split)
