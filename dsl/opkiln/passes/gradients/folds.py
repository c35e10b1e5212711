"""Writes out as a `repeat` each fold that a gradient passes through, so that all its states are kept."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ONE, ZERO, add, convert, join, substitute, widen
from opkiln.ir.expressions import Expr, Fold, Load, Symbol, Tensor, walk
from opkiln.ir.program import Block, Repeat, Statement
from opkiln.ir.types import INT
from opkiln.passes.editing import each_block, replacing, rewrite, unproved
from opkiln.passes.gradients.activity import NoDerivative, varying
from opkiln.passes.gradients.binding import assigning
from opkiln.passes.gradients.facts import Facts


def unfolded(body: tuple[Statement, ...], active: set[Tensor], facts: Facts) -> tuple[Statement, ...]:
    active = set(active)

    def written_out(block: Block) -> list[Statement]:
        roots = [store.value for store in block.stores if store.tensor in active]
        live = varying(roots, active)
        fold = next((node for node in reversed(list(walk(*roots))) if isinstance(node, Fold) and node in live), None)
        if fold is None:
            return [block]
        states, statements, result = _loop(fold, block, facts)
        active.add(states)
        return list(each_block((*statements, rewrite(block, replacing({fold: result}))), written_out))

    return each_block(body, written_out)


def _loop(fold: Fold, block: Block, facts: Facts) -> tuple[Tensor, list[Statement], Expr]:
    """Folds that differ only in their length, as those of a scan do, share one run of states."""
    turn = Symbol(INT, facts.temps.new(fold.index.name, INT, ONE).name)
    step = assigning({fold.index: turn})(fold.step if fold.index.extent.on_host else unproved(fold.step, [fold.index]))
    level, count = (step.free | fold.start.free) - {fold.accumulator}, facts.bound(fold.index.extent)
    if count is None or not facts.storable(level):
        message = "this fold has no derivative, since the host cannot tell how many states it has to keep"
        raise NoDerivative(fold, message, "loop over a range that the host knows, and filter with `if`")
    indices = facts.ordered(level, block.indices)
    row, _ = facts.temp_for(fold.accumulator.name, indices, fold)
    states = replace(row, shape=join(add(facts.capacity(count), ONE), row.shape))

    def state(place: Expr) -> Expr:
        return convert(widen(Load(states.type, states, join(place, *indices), True)), fold.type)

    def storing(place: Expr, value: Expr) -> Block:
        plain = facts.filling(indices, {states: value}, block.when)
        return replace(
            plain, stores=tuple(replace(each, subscript=join(place, each.subscript)) for each in plain.stores)
        )

    loop = Repeat(turn, count, (storing(add(turn, ONE), substitute(step, {fold.accumulator: state(turn)})),))
    facts.add_counters([loop])
    return states, [storing(ZERO, fold.start), loop], state(fold.index.extent)
