"""Saves what a store overwrites, so that the backward sweep can put it back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from opkiln.ir.build import ZERO, items, join, rank, substitute
from opkiln.ir.expressions import Apply, Expr, Index, Load, Symbol, walk
from opkiln.ir.polynomials import linear
from opkiln.ir.program import Block, Repeat, Statement, Store
from opkiln.ir.types import INT
from opkiln.passes.analysis.conditions import exclusive
from opkiln.passes.analysis.shapes import domain
from opkiln.passes.gradients.activity import NoDerivative
from opkiln.passes.gradients.facts import Facts

Loops = tuple[Repeat, ...]


def placed(body: tuple[Statement, ...], loops: Loops = ()) -> Iterator[tuple[Block, Loops]]:
    """Each block, with the `repeat`s around it."""
    for statement in body:
        yield from (
            placed(statement.body, (*loops, statement)) if isinstance(statement, Repeat) else [(statement, loops)]
        )


def overwriting(body: tuple[Statement, ...], facts: Facts) -> set[Store]:
    """The stores that may replace a value that was stored before."""
    stores = [(block, loops, store) for block, loops in placed(body) for store in block.stores]
    found = set()
    for place, (block, loops, store) in enumerate(stores):
        rivals = [
            (other, around, each)
            for n, (other, around, each) in enumerate(stores)
            if each.tensor is store.tensor and n != place and (n < place or (loops and around[:1] == loops[:1]))
        ]
        moves = all(_moves(store.subscript, loop.counter, loops, facts) for loop in loops)
        if not moves or not all(_apart(block, store, other, each, facts) for other, _, each in rivals):
            found.add(store)
    return found


def _moves(subscript: Expr, counter: Symbol, loops: Loops, facts: Facts) -> bool:
    """Whether some item of a subscript has another value in each turn of a loop."""

    def steps(item: Expr) -> bool:
        if isinstance(item, Apply) and item.operation == "select" and not facts.varies(item.operands[0]):
            return all(map(steps, item.operands[1:]))
        parts = linear(item, counter)
        return parts is not None and not any(map(facts.varies, parts)) and facts.prover.differ(parts[0], ZERO)

    return any(item.on_host and not item.vector and steps(item) for item in items(subscript))


def _apart(block: Block, store: Store, other_block: Block, other: Store, facts: Facts) -> bool:
    """Whether two stores never write the same element, in whichever turns they run."""
    whens = block.when, other_block.when
    if not any(map(facts.varies, whens)) and exclusive(*whens):
        return True
    counters = facts.prover.counters
    # The other store has its own turns and its own work-items.
    own = {node for node in walk(other.subscript) if node in counters or isinstance(node, Index)}
    twins: dict[Expr, Expr] = {
        node: Index(INT, "other", counters.get(node) or node.children[0], -place - 1) for place, node in enumerate(own)
    }
    for a, b in zip(items(store.subscript), items(substitute(other.subscript, twins)), strict=False):
        if a.vector != b.vector or rank(join(a)) is not rank(join(b)):
            break
        if not a.vector and facts.prover.differ(a, b):
            return True
    return False


def taped(block: Block, store: Store, loops: Loops, facts: Facts) -> tuple[Store, Store]:
    """A store for the same block that saves the old value, and one that restores it."""
    if store.tensor in (node.tensor for node in walk(store.subscript) if isinstance(node, Load)):
        message = f"this has no derivative, since {store.tensor.name} is stored at positions that it holds itself"
        raise NoDerivative(store.subscript, message, "read the positions from a copy")
    shape, position = domain(block), join(*block.indices)
    if facts.varies(shape):
        shape = join(*map(facts.capacity, items(shape)))
    counts = (facts.capacity(loop.count) for loop in loops)
    tape = facts.temps.new(f"{store.tensor.name}_before", store.tensor.type, join(*counts, shape))
    position = join(*(loop.counter for loop in loops), position)
    old = Load(tape.type, store.tensor, store.subscript, not store.indirect)
    return Store(tape, position, old), replace(store, value=Load(tape.type, tape, position, True))
