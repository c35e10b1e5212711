"""How a read's or a write's address moves from lane to lane."""

from __future__ import annotations

from opkiln.ir.expressions import Expr, Index, walk
from opkiln.schedules.lowering.nodes import Access, Lowered
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.routines.lanes import Lanes


def lane_factor(access: Access, lanes: Lanes) -> Expr | None:
    """The host value by which the address moves from lane to lane of a shared loop, if it moves evenly."""
    moving = [(term, factor) for term, factor in zip(access.terms, access.factors, strict=True) if lanes.vary(term)]
    if lanes.along == "shared" and len(moving) == 1 and isinstance(moving[0][0], Index):
        return to_host(moving[0][1])
    return None


def is_strided(access: Access, lanes: Lanes) -> bool:
    """Whether the lanes' addresses are evenly spaced, so that no gather is needed."""
    if lanes.along == "shared":
        return lane_factor(access, lanes) is not None
    return access.position in lanes.sources and not any(map(lanes.vary, access.terms))


def leading_access(lowered: Lowered, lanes: Lanes) -> Access | None:
    """The access whose addresses decide where a row's whole vectors start."""
    accesses = [node for node in walk(*lowered.roots) if isinstance(node, Access)] if lanes.along == "shared" else []
    return next((each for each in accesses if is_strided(each, lanes) and not each.tensor.optional), None)
