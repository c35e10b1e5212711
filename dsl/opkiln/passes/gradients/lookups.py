"""Makes before a `repeat` the reads whose positions come from data that it does not change.

Their gradient is then one scatter after the loop. Inside it, each turn's would go over the whole table.
"""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import convert, substitute, widen
from opkiln.ir.expressions import TRUE, Index, Load, Tensor, new_index, walk
from opkiln.ir.program import Block, Repeat, Statement
from opkiln.passes.analysis.access import loads, stored
from opkiln.passes.editing import replacing, rewrite
from opkiln.passes.gradients.facts import Facts


def with_lookups_ahead(body: tuple[Statement, ...], active: set[Tensor], facts: Facts) -> tuple[Statement, ...]:
    """Adds the temps that it makes to the `active` tensors."""
    statements: list[Statement] = []
    for statement in body:
        if isinstance(statement, Repeat):
            loop = replace(statement, body=with_lookups_ahead(statement.body, active, facts))
            inside = []
            for each in loop.body:
                *ahead, rest = _split(each, loop, active, facts) if isinstance(each, Block) else [each]
                statements += ahead
                inside.append(rest)
            statement = replace(statement, body=tuple(inside))
        statements.append(statement)
    return tuple(statements)


def _split(block: Block, loop: Repeat, active: set[Tensor], facts: Facts) -> list[Statement]:
    for load in loads(block):
        read = {node.tensor for node in walk(load) if isinstance(node, Load)}
        is_fixed = read.isdisjoint(stored(loop)) and load.type.always("float")
        is_box = all(isinstance(each, Index) and each.extent.on_host and not facts.varies(each) for each in load.free)
        if not (load.tensor in active and load.subscript.loads and is_fixed and is_box and facts.varies(load)):
            continue
        turn = new_index("turn", loop.count)
        value = widen(substitute(replace(load, proved=False), {loop.counter: turn}))
        indices = [turn, *facts.ordered(load.free, block.indices)]
        temp, looked_up = facts.temp_for(f"{load.tensor.name}_rows", indices, value)
        active.add(temp)
        here = convert(substitute(looked_up, {turn: loop.counter}), load.type)
        rest = rewrite(block, replacing({load: here}), block.indices)
        when = TRUE if facts.varies(block.when) else block.when
        return [facts.filling(indices, {temp: value}, when), *_split(rest, loop, active, facts)]
    return [block]
