"""The tables schedule: a CPU's work-item reduces a part of the terms into bins of its own, in their order.

Float sums are compensated, since a bin may get any number of terms.
"""

from __future__ import annotations

from functools import cached_property

from opkiln.host.descriptions import invoke, label
from opkiln.host.intrinsics import item_size
from opkiln.ir.build import items, mul
from opkiln.ir.collectives import Accumulation
from opkiln.ir.expressions import Expr, integer
from opkiln.schedules.collectives.histogram import binned
from opkiln.schedules.collectives.hooks import Collective, Parts
from opkiln.schedules.description import Description, stage_record
from opkiln.schedules.stage import Framed
from opkiln.schedules.vectors import CPU_WIDTHS
from opkiln.tile.rules import RULES


class TablesStage(Collective):
    @property
    def _store(self) -> Accumulation:
        (store,) = self.block.stores
        assert isinstance(store, Accumulation)
        return store

    @property
    def _bins(self) -> Expr:
        return items(self._store.tensor.shape)[-1]

    @property
    def _is_compensated(self) -> bool:
        return self._store.kind == "sum" and self._store.tensor.type.ever("float")

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.block.indices, self.box, *binned(self._store), {"bins": self._bins})

    def workspace(self) -> Expr:
        along = self.block.indices[-1]
        bin_bytes = mul(item_size(self._store.tensor.type), integer(1 + self._is_compensated))
        sizes = along.extent, self.size_without(along), self._bins, bin_bytes
        return label(f"{self.prefix}_split", invoke("tables_split", stage_record(self), *sizes))

    def offer(self, block: Description) -> None:
        table, kind = self.fast.writes[0], self._store.kind
        kernel = Framed(
            self.name("tables"),
            "tables",
            "Each part of the terms goes into bins of its own, and then the parts are joined.",
            self.hooks,
            {"cpu": {"VEC": CPU_WIDTHS}},
            frame=f"tables_{'float_' * self._is_compensated}{kind}",
            template="tables",
            variant={"rule": RULES[kind], "compensated": self._is_compensated},
            types={"STATE_1": table.type},
            operands=(table.tensor, table.affine, *self.passed),
            has_workspace=True,
        )
        assert self.split is not None
        block.offer(kernel, "tables", self.place(self.block.indices[-1]), self._bins, *self.split)
