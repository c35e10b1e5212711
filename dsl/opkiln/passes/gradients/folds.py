"""Writes out as a `repeat` each fold that a gradient passes through, so that all its states are kept."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from opkiln.ir.build import ONE, ZERO, add, convert, join, widen
from opkiln.ir.expressions import Expr, Fold, Load, Symbol, Tensor, walk
from opkiln.ir.program import Block, Repeat, Statement
from opkiln.ir.types import INT
from opkiln.passes.editing import each_block, replacing, rewrite, unproved
from opkiln.passes.gradients.activity import NoDerivative, reached, varying
from opkiln.passes.gradients.binding import assigning
from opkiln.passes.gradients.facts import Facts


def unfolded(body: tuple[Statement, ...], active: set[Tensor], facts: Facts) -> tuple[Statement, ...]:
    active = set(active)

    def written_out(block: Block) -> list[Statement]:
        roots = [store.value for store in block.stores if store.tensor in active]
        live = varying(roots, active) & reached(roots)
        fold = next((node for node in reversed(list(walk(*roots))) if isinstance(node, Fold) and node in live), None)
        if fold is None:
            return [block]
        states, statements, result = _loop(fold, block, facts)
        active.update(states)
        return list(each_block((*statements, rewrite(block, replacing({fold: result}))), written_out))

    return each_block(body, written_out)


def _loop(fold: Fold, block: Block, facts: Facts) -> tuple[list[Tensor], list[Statement], Expr]:
    """Folds that differ only in their length, as those of a scan do, share one run of states."""
    turn = Symbol(INT, facts.temps.new(fold.index.name, INT, ONE).name)
    ragged = [] if fold.index.extent.on_host else [fold.index]
    starts = [state.start for state in fold.states]
    steps = [assigning({fold.index: turn})(unproved(state.step, ragged)) for state in fold.states]
    level = frozenset[Expr]().union(*(each.free for each in (*starts, *steps))).difference(fold.binds)
    count = facts.bound(fold.index.extent)
    if count is None or not facts.storable(level):
        message = "this fold has no derivative, since the host cannot tell how many states it has to keep"
        raise NoDerivative(fold, message, "loop over a range that the host knows, and filter with `if`")
    indices = facts.ordered(level, block.indices)
    rows = (facts.temp_for(state.accumulator.name, indices, state.accumulator)[0] for state in fold.states)
    temps = [replace(row, shape=join(add(facts.capacity(count), ONE), row.shape)) for row in rows]

    def held(place: Expr) -> dict[Expr, Expr]:
        loads = (widen(Load(temp.type, temp, join(place, *indices), True)) for temp in temps)
        return {each.accumulator: convert(load, each.type) for each, load in zip(fold.states, loads, strict=True)}

    def storing(place: Expr, values: Iterable[Expr]) -> Block:
        plain = facts.filling(indices, dict(zip(temps, values, strict=True)), block.when)
        stores = (replace(store, subscript=join(place, store.subscript)) for store in plain.stores)
        return replace(plain, stores=tuple(stores))

    loop = Repeat(turn, count, (storing(add(turn, ONE), map(assigning(held(turn)), steps)),))
    facts.add_counters([loop])
    return temps, [storing(ZERO, starts), loop], held(fold.index.extent)[fold.accumulator]
