"""Separates the usual case of a broadcast, in which nothing is repeated, so that it can be fused.

An output whose shape is spelled differently from its producer's, as `H // 2` is from a pool's count of windows, is
filled by a broadcast. Only the host can tell that the two shapes are equal.
"""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ONE, apply, items, join
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Load
from opkiln.ir.program import Block, Op, Statement
from opkiln.passes.analysis.access import commutes, loaded, loads, roots, stored
from opkiln.passes.analysis.conditions import both, negate
from opkiln.passes.analysis.cost import fits, reductions
from opkiln.passes.analysis.shapes import Shapes, domain
from opkiln.passes.editing import replacing, rewrite
from opkiln.passes.forwarding import forward
from opkiln.passes.grouping import well_placed


def specialise_broadcasts(op: Op) -> Op:
    shapes, body = Shapes(op), list(op.body)
    for producer in op.body:
        if not isinstance(producer, Block) or len(producer.stores) > 1 or producer not in body:
            continue
        users = [each for each in body if (loaded(each) | stored(each)) & stored(producer)]
        if len(users) != 2 or users[0] is not producer or not isinstance(users[1], Block):
            continue
        first, last = (body.index(user) for user in users)
        if commutes(producer, body[first + 1 : last]) and (cases := _cases(producer, users[1], shapes)):
            body[first : last + 1] = [*body[first + 1 : last], *cases]
    return replace(op, body=tuple(body))


def _cases(producer: Block, reader: Block, shapes: Shapes) -> list[Statement] | None:
    """The fused block for equal shapes, then the two blocks as they were for the rest."""
    (store,) = producer.stores
    temp, position = store.tensor, join(*reader.indices)
    if temp.role != "temp" or temp in stored(reader) | loaded(producer) or producer.when is not reader.when:
        return None
    if not reductions(store.value) or reductions(*roots(reader)) or not shapes.whole(producer, store):
        return None
    reads = [load for load in loads(reader) if load.tensor is temp]
    if not all(_broadcasts(load, reader) for load in reads) or shapes.divide(position, items(store.subscript)) is None:
        return None
    # An axis that the value does not depend on is there to be broadcast.
    if ONE in items(shapes.resolve(temp.shape)) or not set(producer.indices) <= store.value.free:
        return None
    equal = apply("same", domain(reader), temp.shape)
    direct = rewrite(reader, replacing({load: replace(load, subscript=position, proved=True) for load in reads}))
    fused = forward([producer], replace(direct, when=both(reader.when, equal)), shapes)
    if not fits(*roots(fused)) or not well_placed(fused):
        return None
    otherwise = both(reader.when, negate(equal))
    return [fused, replace(producer, when=otherwise), replace(reader, when=otherwise)]


def _broadcasts(load: Load, reader: Block) -> bool:
    subscript = bare(load.subscript)
    return (
        isinstance(subscript, Apply)
        and subscript.operation == "align"
        and subscript.operands[0] is join(*reader.indices)
    )
