"""Joins a stencil to the one that reads its result, so that the temp between them is a tile in registers."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.program import Block, Op, Statement
from opkiln.passes.analysis.access import can_raise, loaded, roots, stored, writers
from opkiln.passes.analysis.conditions import implies
from opkiln.passes.analysis.cost import fits, is_heavy, reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.forwarding import forward
from opkiln.schedules.stencils.lowering import lower_stencil

# In additions for each point: what a launch's trip through memory is worth.
_TRIP = 48


def chain_stencils(op: Op, reserved: frozenset[str]) -> Op:
    body, shapes = list(op.body), Shapes(op)
    for first in [each for each in op.body if isinstance(each, Block)]:
        place = next(n for n, each in enumerate(body) if stored(each) == stored(first) and isinstance(each, Block))
        readers = [n for n, each in enumerate(body) if loaded(each) & stored(first)]
        if len(readers) == 1 and place < readers[0] and (fused := _fused(body, place, readers[0], shapes, reserved)):
            body[readers[0]] = fused
            del body[place]
    return replace(op, body=tuple(body))


def _fused(body: list[Statement], first: int, last: int, shapes: Shapes, reserved: frozenset[str]) -> Block | None:
    producer, reader, writing = body[first], body[last], writers(tuple(body))
    if not (type(producer) is type(reader) is Block and implies(reader.when, producer.when)):
        return None
    for store in producer.stores:
        if store.tensor.role != "temp" or len(writing[store.tensor]) > 1 or not shapes.whole(producer, store):
            return None
    both = *roots(producer), *roots(reader)
    if can_raise(*roots(producer)) or any(map(is_heavy, reductions(*both))) or loaded(reader) & stored(reader):
        return None
    if any(store.scatter or store.indirect for store in reader.stores):
        return None
    if any(loaded(producer) & stored(each) for each in body[first : last + 1]):
        return None
    if not (apart := lower_stencil(producer, shapes, reserved)) or apart.is_joined:
        return None
    fused = forward([producer], reader, shapes)
    together = lower_stencil(fused, shapes, reserved) if fits(*roots(fused)) else None
    if not together or together.is_joined:
        return None
    second = lower_stencil(reader, shapes, reserved)
    return fused if together.work <= apart.work + (second.work if second else 0) + _TRIP else None
