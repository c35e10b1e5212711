"""A block's vector accesses, as its planner describes them."""

from __future__ import annotations

from opkiln.host.descriptions import Listing, invoke, label
from opkiln.host.intrinsics import item_size
from opkiln.host.tidying import factored
from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Expr
from opkiln.ir.types import I32, INT
from opkiln.schedules.description import Description
from opkiln.schedules.lowering.nodes import Access, Affine
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.routines.lanes import Lanes
from opkiln.schedules.routines.strides import is_strided
from opkiln.schedules.steps import Steps

CPU_WIDTHS = (4, 8, 16)
GPU_WIDTHS = (1, 2, 4, 8, 16)
TILE_GROUP = {"GROUP": (64, 128, 256)}
RAGGED = {"RAGGED": (0, 1)}
STREAM = {"STREAM": (0, 1)}


class Strides:
    """The accesses of a stage's fast lowering that are strided along some lanes."""

    def __init__(self, block: Description, lanes: Lanes) -> None:
        self._block, self._lanes = block, lanes
        self.reads = [access for access in block.lowering.reads if is_strided(access, lanes)]
        self.writes = [access for access in block.lowering.writes if is_strided(access, lanes)]

    def record(self) -> Expr:
        """The planner's `Lanes`."""
        reads, writes = self._listing(self.reads, "read"), self._listing(self.writes, "write")
        types = [access.type for access in (*self.reads, *self.writes)]
        record, known = invoke("Lanes", reads, writes, item_size(*types or [I32])), self._block.lanes
        name = "lanes" if not known else "sharing_lanes" if self._lanes.steady else "outer_lanes"
        return known.setdefault(record, label(name, record))

    def _listing(self, accesses: list[Access], verb: str) -> Expr:
        """Accesses that differ only in what the planner does not see are one."""
        lowering = self._block.lowering
        needs: dict[tuple[str, Affine, Expr], dict[Expr, None]] = {}
        for access in accesses:
            pairs = sorted(
                zip(access.terms, access.factors, strict=True), key=lambda n: n[0] not in lowering.lowered.shared
            )
            if self._lanes.along == "shared":
                pairs.sort(key=lambda pair: not self._lanes.vary(pair[0]))
            factors = build.pack(*(to_host(factor) for _, factor in pairs))
            needs.setdefault((access.tensor.name, access.affine, factors), {})[lowering.needs[access]] = None
        records = []
        for (name, affine, factors), conditions in needs.items():
            unused = build.apply("not", TRUE if TRUE in conditions else factored(build.any_of(conditions)))
            record = invoke("Access", self._block.affine(affine), factors=factors, unused=unused)
            records.append(label(f"{name}_{verb}", record, always=False) if len(record.children) > 1 else record)
        return Listing(INT, "Access", tuple(records))

    def may_turn(self) -> bool:
        """Whether a read may jump along the innermost axis, and be dense along another."""
        steps = Steps(self._block)
        return any(steps.may_turn(read, write) for read in self.reads for write in self._block.lowering.writes)

    def may_be_steady(self) -> bool:
        """False if the lanes would disagree along every axis, in every build."""
        lowering = self._block.lowering
        always = [build.elements(affine.steps) for affine in self._lanes.steady if lowering.has_affine(affine) is TRUE]
        return not Steps(self._block).change_along_every_axis(list(filter(None, always)))


def describe_sharing(block: Description, lanes: Lanes) -> None:
    """Notes the affines that a build's steady lanes must agree on."""
    affines = [
        build.select(block.lowering.has_affine(affine), block.affine(affine), build.EMPTY) for affine in lanes.steady
    ]
    block.facts |= {"shares": TRUE, "steady": build.join(*affines)}
