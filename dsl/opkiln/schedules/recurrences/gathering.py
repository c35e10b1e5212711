"""Finds the loops that one launch can run, with the blocks that set up their state and hand it over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.ir.build import ONE, items, join
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Expr, Index, Load, Tensor
from opkiln.ir.program import Block, Op, Repeat, Statement, Store, blocks
from opkiln.passes.analysis.access import commutes, counters, loaded, loads, mentions, stored
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import each_block, replacing, rewrite
from opkiln.passes.ownership import (
    by_axis,
    has_long_loop,
    owned_in_one_launch,
    owned_indices,
    ungrouped,
    uses,
)


@dataclass(frozen=True)
class Recurrence(Repeat):
    """Runs once. Its `body` is a loop and the blocks around that, and `steps` says the same for one kernel.

    All the blocks of `steps` have the `owned` indices. Nothing else uses the `state`, whose temps can so stay on chip.
    """

    steps: tuple[Statement, ...]
    owned: tuple[Index, ...]
    state: tuple[Tensor, ...]

    @property
    def loop(self) -> Repeat:
        return next(each for each in self.steps if isinstance(each, Repeat))

    def inner(self, block: Block) -> tuple[Index, ...]:
        return tuple(index for index in block.indices if index not in self.owned)


def gather_recurrences(op: Op) -> Op:
    return replace(op, body=_gathered(op.body, Shapes(op), outermost=True)) if counters(op.body) else op


def _gathered(statements: tuple[Statement, ...], shapes: Shapes, outermost: bool) -> tuple[Statement, ...]:
    before: list[Statement] = []
    after = list(statements)
    while after:
        statement = after.pop(0)
        if isinstance(statement, Repeat):
            found = _recurrence(statement, before, after, shapes) if outermost else _alone(statement, shapes)
            statement = found or replace(statement, body=_gathered(statement.body, shapes, outermost=False))
        before.append(statement)
    return tuple(before)


def _spelled(body: Sequence[Statement], shapes: Shapes) -> tuple[Statement, ...]:
    return each_block(body, lambda block: [ungrouped(block, shapes)])


def _owned_count(loop: Repeat, body: Sequence[Statement], shapes: Shapes) -> int | None:
    owned = owned_in_one_launch(Repeat(loop.counter, ONE, _spelled(body, shapes)), shapes)
    return None if owned is None else len(owned[0])


def _alone(loop: Repeat, shapes: Shapes) -> Recurrence | None:
    """Within another loop, temps may carry values from one of its turns to the next, and so stay in memory."""
    return None if _owned_count(loop, [loop], shapes) is None else _made(loop, [loop], frozenset(), shapes)


def _recurrence(loop: Repeat, before: list[Statement], after: list[Statement], shapes: Shapes) -> Recurrence | None:
    """Takes the blocks that join the loop out of those `before` and `after` it."""
    if (count := _owned_count(loop, [loop], shapes)) is None:
        return None
    body: list[Statement] = [loop]
    temps = frozenset(tensor for tensor in stored(loop) if tensor.role == "temp")
    widest = max(len(block.indices) for block in blocks(_spelled(body, shapes)))
    has_long_loops = any(map(has_long_loop, blocks(loop.body)))
    for others, goes_first in ((before, True), (after, False)):
        for block in list(reversed(others) if goes_first else others):
            if not isinstance(block, Block) or not temps & (stored(block) | loaded(block)):
                continue
            place = next(n for n, each in enumerate(others) if each is block)
            between, longer = (others[place + 1 :], [block, *body]) if goes_first else (others[:place], [*body, block])
            is_small = len(ungrouped(block, shapes).indices) <= widest and (has_long_loops or not has_long_loop(block))
            if is_small and commutes(block, between) and _owned_count(loop, longer, shapes) == count:
                body = longer
                del others[place]
    outside = frozenset[Tensor]().union(*(stored(each) | loaded(each) for each in (*before, *after)))
    return _made(loop, body, temps - outside, shapes)


def _made(loop: Repeat, body: Sequence[Statement], private: frozenset[Tensor], shapes: Shapes) -> Recurrence:
    spelled = _spelled(body, shapes)
    each = blocks(spelled)
    twins = owned_indices(each, shapes)
    # They come in the order in which the loop stores them, so that the last is likely to be contiguous.
    first = len(blocks(tuple(body[: list(body).index(loop)])))
    model = max(range(first, len(each)), key=lambda n: (bool(stored(each[n]) - private), -n))
    order = sorted(range(len(twins[model])), key=lambda n: each[model].indices.index(twins[model][n]))
    owned, supply = tuple(twins[model][n] for n in order), iter(twins)

    def renamed(block: Block) -> list[Block]:
        own = next(supply)
        names: dict[Expr, Expr] = {own[n]: index for n, index in zip(order, owned, strict=True)}
        return [rewrite(block, replacing(names), (*owned, *(index for index in block.indices if index not in names)))]

    steps = each_block(spelled, renamed)
    places = [use for block in blocks(steps) for use in uses(block)]
    strays = {tensor for tensor, at in places if tensor in private and not _is_alike_in_all(tensor, at, owned, shapes)}
    state = tuple(dict.fromkeys(tensor for tensor, _ in places if tensor in private - strays))
    # A loop that stays only for its checks has nothing else to write, and a kernel's axes follow its first write.
    state = () if frozenset[Tensor]().union(*map(stored, steps)) <= set(state) else state
    return _with_copies(Recurrence(loop.counter, ONE, tuple(body), steps, owned, state), shapes)


def _with_copies(recurrence: Recurrence, shapes: Shapes) -> Recurrence:
    """Adds to the state what each turn would read again from rows that lie across the points, as a table's do."""
    loop, owned = recurrence.loop, recurrence.owned
    written = frozenset[Tensor]().union(*map(stored, recurrence.steps))
    copies: list[Block] = []
    values: dict[Expr, Expr] = {}
    for load in (load for block in blocks(loop.body) if block.when is TRUE for load in loads(block)):
        parts = [part for part in map(bare, items(load.subscript)) if isinstance(part, Index)]
        inner = [part for part in parts if part not in owned]
        if load in values or load.tensor in written or not shapes.spans(load.subscript, load.tensor.shape):
            continue
        is_known = all(each.extent.on_host and not mentions(each, counters((loop,))) for each in inner)
        if set(owned[-1:]) & set(parts) and parts[-1] in inner and is_known:
            indices = (*owned, *inner)
            name = f"{load.tensor.name}_copy" + f"_{len(copies) + 1}" * bool(copies)
            copy = Tensor(name, load.type, join(*(index.extent for index in indices)), "temp")
            copies.append(Block(indices, (Store(copy, join(*indices), load),)))
            values[load] = Load(load.type, copy, join(*indices), True)
    change = replacing(values)
    reading = replace(loop, body=each_block(loop.body, lambda block: [rewrite(block, change)]))
    place = recurrence.steps.index(loop)
    steps = (*recurrence.steps[:place], *copies, reading, *recurrence.steps[place + 1 :])
    return replace(recurrence, steps=steps, state=(*recurrence.state, *(each.stores[0].tensor for each in copies)))


def _is_alike_in_all(tensor: Tensor, subscript: Expr, owned: tuple[Index, ...], shapes: Shapes) -> bool:
    """Whether all the points of the owned indices take the same element of their state, as a vector's lanes must."""
    parts = by_axis(tensor, subscript, shapes)
    inner = [part for part in parts or () if bare(part) not in owned]
    if parts is None or len(parts) - len(inner) != len(owned):
        return False
    return not any(part.loads or any(not isinstance(n, Index) or n in owned for n in part.free) for part in inner)
