"""The histogram schedule: adds 32-bit integers to the bins of a table, which gives the same in any order.

Each group adds to a copy of its own, and only its totals go to the table, by atomic additions.
"""

from __future__ import annotations

from functools import cached_property

from opkiln.ir.build import ZERO, items, join
from opkiln.ir.expressions import Const, Convert
from opkiln.ir.program import Store
from opkiln.ir.types import I32
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.collectives.hooks import Callback, Collective, Parts
from opkiln.schedules.description import Description
from opkiln.schedules.stage import Framed
from opkiln.schedules.vectors import CPU_WIDTHS, TILE_GROUP

_KNOBS: Knobs = {"cpu": {"VEC": CPU_WIDTHS}, "gpu": {"VEC": (1, 4), **TILE_GROUP, "TEAM": (1, 4, 16, 64, 256)}}


def binned(store: Store) -> tuple[tuple[Store], tuple[Callback, ...]]:
    """A store that finds the first bin of a scatter's row, and the hooks for each point's bin and value."""
    *rows, bin_ = items(store.subscript)
    assert isinstance(bin_, Convert)
    hooks = (
        Callback("bin_of", "The bin of each point from p on.", bin_.value),
        Callback("amount_of", "What each brings to its bin.", store.value),
    )
    return (Store(store.tensor, join(*rows, ZERO), Const(store.value.type, 0)),), hooks


class HistogramStage(Collective):
    @cached_property
    def parts(self) -> Parts:
        return Parts(self.block.indices, self.box, *binned(self.block.stores[0]))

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
