"""The histogram schedule: adds 32-bit integers to the bins of a table, which gives the same in any order.

Each group adds to a copy of its own, and only its totals go to the table, by atomic additions.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from opkiln.ir.build import ZERO, convert, items, join
from opkiln.ir.expressions import Const, Convert
from opkiln.ir.types import I32
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.collectives.hooks import Callback, Collective, Framed, Parts
from opkiln.schedules.description import Description
from opkiln.schedules.vectors import CPU_WIDTHS, TILE_GROUP

_KNOBS: Knobs = {"cpu": {"VEC": CPU_WIDTHS}, "gpu": {"VEC": (1, 4), **TILE_GROUP, "TEAM": (1, 4, 16, 64, 256)}}


class HistogramStage(Collective):
    @cached_property
    def parts(self) -> Parts:
        (store,) = self.block.stores
        *rows, bin_ = items(store.subscript)
        hooks = (
            Callback(
                "bin_of",
                "The bin of each point from p on, or -1.",
                convert(bin_.value if isinstance(bin_, Convert) else bin_, I32),
            ),
            Callback("amount_of", "What each adds to its bin.", store.value),
        )
        table = replace(store, subscript=join(*rows, ZERO), value=Const(I32, 0), scatter=False)
        return Parts(self.block.indices, self.box, (table,), hooks)

    def offer(self, block: Description) -> None:
        table = self.fast.writes[0]
        kernel = Framed(
            self.name("histogram"),
            "histogram",
            "Each group adds a tile to bins of its own, and then those to the table.",
            self.hooks,
            _KNOBS,
            frame="histogram",
            template="histogram",
            operands=(table.tensor, table.affine),
            local=(("shared", I32, "LOCAL_LENGTH"),),
        )
        block.offer(kernel, "histogram", items(table.tensor.shape)[-1], rounds=self.rounds)
