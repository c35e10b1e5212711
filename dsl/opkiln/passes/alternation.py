"""Lets a `repeat` that replaces its state in every turn alternate between two buffers, instead of copying."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opkiln.ir.build import ONE, ZERO, all_of, any_of, apply, items, join, mul, rewriter, sub
from opkiln.ir.expressions import TRUE, Expr, Load, Tensor, integer, new_index
from opkiln.ir.program import Block, Op, Repeat, Require, Statement, Store, blocks
from opkiln.ir.prover import Prover
from opkiln.passes.analysis.access import loaded, mentions, stored, writers
from opkiln.passes.analysis.conditions import conjuncts, exclusive, implies
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Temps, each_block, rewrite
from opkiln.passes.hazards import hazards

_TWO = integer(2)


def alternate_buffers(op: Op) -> Op:
    required = [step.condition for step in op.steps if isinstance(step, Require) and step.written]
    return replace(op, body=_alternating(op.body, Shapes(op), required, Temps(op), outermost=True))


def _alternating(
    statements: tuple[Statement, ...], shapes: Shapes, required: Sequence[Expr], temps: Temps, outermost: bool = False
) -> tuple[Statement, ...]:
    before: tuple[Statement, ...] = ()
    after = statements
    while after:
        statement, after = after[0], after[1:]
        if isinstance(statement, Block):
            before += (statement,)
            continue
        loop = replace(statement, body=_alternating(statement.body, shapes, required, temps))
        for state in writers(loop.body):
            when = _replaced_when(state, loop, shapes, required)
            if when is None:
                continue
            pair = temps.new(f"{state.name}_pair", state.type, join(_TWO, state.shape))
            last = apply("mod", apply("max", loop.count, ZERO), _TWO)
            loop = _through(pair, state, loop)
            rewritten = any(isinstance(other, Repeat) and state in stored(other) for other in after)
            if outermost and state.role == "temp" and when is TRUE and not rewritten:
                # Nothing else needs the temp in one place, so it can spend its whole life in the pair.
                before, after = _moved(before, state, pair, ZERO, ZERO), _moved(after, state, pair, last, last)
            else:
                p = new_index("p", state.shape)
                before += (Block((p,), (Store(pair, join(ZERO, p), Load(state.type, state, p, True)),), when),)
                after = (Block((p,), (Store(state, p, Load(state.type, pair, join(last, p), True)),), when), *after)
        before += (loop,)
    return before


def _replaced_when(state: Tensor, loop: Repeat, shapes: Shapes, required: Sequence[Expr]) -> Expr | None:
    """The condition under which the loop uses `state`, if each turn then computes all of it anew, once, from itself."""
    places = [n for n, statement in enumerate(loop.body) if state in stored(statement)]
    writing = [each for each in loop.body[places[0] : places[-1] + 1] if state in stored(each) | loaded(each)]
    cases = [each for each in writing if isinstance(each, Block) and state in stored(each)]
    if cases != writing or not any(state in hazards(case) for case in cases):
        return None
    if not all(_fills(case, state, shapes, required) for case in cases) or not exclusive(
        *(case.when for case in cases)
    ):
        return None
    users = [block for block in blocks(loop.body) if state in stored(block) | loaded(block)]
    steady = [test for test in conjuncts(cases[0].when) if not mentions(test, frozenset({loop.counter}))]
    when = all_of(test for test in steady if all(implies(user.when, test) for user in users))
    return when if implies(when, any_of(case.when for case in cases)) else None


def _fills(block: Block, state: Tensor, shapes: Shapes, required: Sequence[Expr]) -> bool:
    """Whether a block stores every element. No two stores race, so it does if it stores as many as there are."""
    stores = [store for store in block.stores if store.tensor is state]
    if len(stores) == 1 or any(store.scatter or store.indirect for store in stores):
        return len(stores) == 1 and shapes.whole(block, stores[0])
    whole = list(map(shapes.resolve, items(state.shape)))
    own = [shapes.resolve(index.extent) for index in block.indices]
    for size in list(own):
        if size in whole:
            whole.remove(size)
            own.remove(size)
    if any(size.vector for size in (*whole, *own)):
        return False
    count = mul(integer(len(stores)), apply("size", join(ONE, *own)))
    return (
        Prover().assuming(map(shapes.resolve, (*required, block.when))).equal(count, apply("size", join(ONE, *whole)))
    )


def _through(pair: Tensor, state: Tensor, loop: Repeat) -> Repeat:
    old = apply("mod", loop.counter, _TWO)
    new = sub(ONE, old)
    end = 1 + max(n for n, statement in enumerate(loop.body) if state in stored(statement))
    body = _moved(loop.body[:end], state, pair, old, new) + _moved(loop.body[end:], state, pair, new, new)
    return replace(loop, body=body)


def _moved(
    statements: tuple[Statement, ...], state: Tensor, pair: Tensor, read: Expr, written: Expr
) -> tuple[Statement, ...]:
    """The statements, with `state` loaded from one half of the pair and stored to one."""

    def from_half(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor is state:
            return Load(node.type, pair, join(read, node.subscript), node.proved)
        return node

    def to_half(store: Store) -> Store:
        return replace(store, tensor=pair, subscript=join(written, store.subscript)) if store.tensor is state else store

    change = rewriter(from_half)
    return each_block(
        statements, lambda block: [rewrite(replace(block, stores=tuple(map(to_half, block.stores))), change)]
    )
