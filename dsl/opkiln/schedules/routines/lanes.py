"""The ways to spread a block over vector lanes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from opkiln.ir.build import ZERO, items
from opkiln.ir.expressions import Expr, Fold, Index, Reduce, walk
from opkiln.ir.types import INT
from opkiln.schedules.lowering.nodes import Access, Affine, InBox, Lowered, Position, Watch
from opkiln.schedules.lowering.static import is_slow


@dataclass(frozen=True)
class Lanes:
    """Lanes run along the innermost `outer` axis or along the `shared` loops, or there are `none`.

    `listed` lanes are anywhere: the kernel passes each affine's value for each of them.
    """

    along: Literal["none", "outer", "shared", "listed"]
    # The nodes that differ from lane to lane, and with them all that depends on one.
    sources: frozenset[Expr] = frozenset()
    # The affines that must not change along the innermost axis.
    steady: tuple[Affine, ...] = ()

    def vary(self, node: Expr) -> bool:
        return not node.free.isdisjoint(self.sources)


NO_LANES = Lanes("none")


def along_outer_axis(lowered: Lowered) -> list[Lanes]:
    """First the way in which lanes share all subscripts and conditions, if it differs; then the one with masks."""
    nodes = list(walk(*lowered.roots))
    accesses = [node for node in nodes if isinstance(node, Access)]
    steering = [node for node in nodes if isinstance(node, Position)]
    steering += [
        source
        for access in accesses
        for part in (*access.terms, access.mask)
        for source in (each.position for each in walk(part) if isinstance(each, Access))
    ]
    steering += [
        each.position for node in nodes if isinstance(node, Index) for each in walk(node) if isinstance(each, Access)
    ]
    broadcast = [access.position for access in accesses if access.affine in lowered.broadcast]
    if any(is_slow(node) and node.free and node.free <= set(broadcast) for node in nodes):
        steering += broadcast
    everything = {*steering, *(access.position for access in accesses), *(n for n in nodes if isinstance(n, InBox))}
    # What is read along the long loops alone, such as each row's statistic in a sum down the columns, is one number.
    still = {each.position for each in accesses if each.terms and set(items(each.affine.steps)) == {ZERO}}
    everything -= still.difference(steering, (write.place.position for write in lowered.writes))
    ways = [closed(nodes, "outer", everything, ())]
    if steering and not any(write.place.position in steering for write in lowered.writes):
        steady = tuple(dict.fromkeys(position.affine for position in steering))
        ways.insert(0, closed(nodes, "outer", everything - {Position(INT, affine) for affine in steady}, steady))
    return [way for way in ways if way is not None]


def along_shared_loops(lowered: Lowered) -> Lanes | None:
    return along_loops(lowered, lowered.shared)


def along_loops(lowered: Lowered, sources: Iterable[Expr]) -> Lanes | None:
    return closed(list(walk(*lowered.roots)), "shared", set(sources), ())


def closed(
    nodes: list[Expr], along: Literal["outer", "shared"], sources: set[Expr], steady: tuple[Affine, ...]
) -> Lanes | None:
    """Adds the accumulators that vary. Lanes cannot run loops of different lengths, so then there is no way."""
    sources = set(sources)
    for node in reversed(nodes):
        if isinstance(node, Fold | Watch) and not node.free.isdisjoint(sources):
            sources.update(node.binds[1:])
    loops = [node.binds[0] for node in nodes if isinstance(node, Reduce | Fold | Watch)]
    if any(isinstance(loop, Index) and not loop.extent.free.isdisjoint(sources) for loop in loops):
        return None
    return Lanes(along, frozenset(sources), steady)
