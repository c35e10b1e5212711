"""Computes a map's costly functions of position once, as a table, where many points have the same ones."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ONE, apply, join
from opkiln.ir.expressions import Apply, Const, Expr, Index, Load, integer, walk
from opkiln.ir.program import Block, Op, Statement, Store
from opkiln.passes.analysis.access import can_raise, roots
from opkiln.passes.analysis.conditions import both, negate
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.editing import Temps, recall, replacing, rewrite

_COSTLY = ("sin", "cos", "sinpi", "cospi", "pow", "atan", "atan2")
# Below these, the table's own launch costs more than it saves.
_LEAST_USES = 4
_LEAST_POINTS = 1 << 14


def tabulate(op: Op) -> Op:
    temps = Temps(op)
    body: list[Statement] = []
    for statement in op.body:
        body += _with_table(statement, temps) if isinstance(statement, Block) else [statement]
    return replace(op, body=tuple(body))


def _with_table(block: Block, temps: Temps) -> list[Block]:
    """The table, the block that reads it, and the block as it was for the calls that are too small.

    Functions that do not change along the innermost index need none: a kernel shares them among its lanes.
    """
    if len(block.indices) < 2 or reductions(*roots(block)):
        return [block]
    found = [node for node in walk(*roots(block)) if _is_costly(node) and _is_shared(node, block)]
    if not found:
        return [block]
    free = found[-1].free
    inner = set(walk(*(child for node in found if node.free == free for child in node.children)))
    own = [index for index in block.indices if index in free]
    uses, points = (
        apply("size", join(ONE, *(index.extent for index in block.indices if index not in skipped)))
        for skipped in (free, ())
    )
    if isinstance(uses, Const) and int(uses.value) <= _LEAST_USES:
        return [block]
    pays = apply("and", apply("le", integer(_LEAST_USES), uses), apply("le", integer(_LEAST_POINTS), points))
    when, values, stores = both(block.when, pays), dict[Expr, Expr](), list[Store]()
    for node in (node for node in found if node.free == free and node not in inner):
        assert isinstance(node, Apply)
        table, producer = temps.compute(f"{node.operation}_table", own, node)
        stores += producer.stores
        values[node] = recall(table, join(*own), node.type, proved=True)
    reader = replace(rewrite(block, replacing(values)), when=when)
    return [Block(tuple(own), tuple(stores), when), reader, replace(block, when=both(block.when, negate(pays)))]


def _is_costly(node: Expr) -> bool:
    return isinstance(node, Apply) and node.operation in _COSTLY and node.type.always("float")


def _is_shared(node: Expr, block: Block) -> bool:
    """Whether it changes with the innermost index itself, as opposed to what is read there, and lacks another."""
    last: Index = block.indices[-1]
    reads = any(isinstance(each, Load) and last in each.free for each in walk(node))
    return last in node.free and node.free < set(block.indices) and not reads and not can_raise(node)
