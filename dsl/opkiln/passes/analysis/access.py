"""Which tensors a statement reads and writes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Checked, Expr, Index, Load, Tensor, walk
from opkiln.ir.program import Block, Op, Repeat, Statement, blocks


def roots(block: Block) -> list[Expr]:
    """The expressions that a block evaluates for each value of its indices."""
    return [part for store in block.stores for part in (store.subscript, store.value)]


@lru_cache(maxsize=2048)
def loads(block: Block) -> tuple[Load, ...]:
    return tuple(node for node in walk(*roots(block)) if isinstance(node, Load))


@lru_cache(maxsize=2048)
def loaded(statement: Statement) -> frozenset[Tensor]:
    return frozenset(load.tensor for block in blocks((statement,)) for load in loads(block))


@lru_cache(maxsize=2048)
def stored(statement: Statement) -> frozenset[Tensor]:
    return frozenset(store.tensor for block in blocks((statement,)) for store in block.stores)


def writers(body: tuple[Statement, ...]) -> dict[Tensor, list[Block]]:
    """The blocks that store each tensor, in program order."""
    found: dict[Tensor, list[Block]] = {}
    for block in blocks(body):
        for tensor in dict.fromkeys(store.tensor for store in block.stores):
            found.setdefault(tensor, []).append(block)
    return found


def commutes(block: Block, others: Iterable[Statement]) -> bool:
    """Whether `block` may run before or after all of `others` to the same effect."""
    return not any(stored(block) & (loaded(other) | stored(other)) or loaded(block) & stored(other) for other in others)


def can_raise(*exprs: Expr) -> bool:
    return any(isinstance(node, Checked) for node in walk(*exprs))


def checks_data(*exprs: Expr) -> bool:
    """Whether bad data, as opposed to a bad subscript in the spec, can raise. Such a check is never dropped."""
    return any(isinstance(node, Checked) and node.condition.loads for node in walk(*exprs))


def has_repeat(op: Op) -> bool:
    return any(isinstance(statement, Repeat) for statement in op.body)


def counters(body: tuple[Statement, ...]) -> frozenset[Expr]:
    repeats = [statement for statement in body if isinstance(statement, Repeat)]
    return frozenset[Expr](repeat.counter for repeat in repeats).union(*(counters(repeat.body) for repeat in repeats))


def mentions(expr: Expr, nodes: frozenset[Expr]) -> bool:
    return bool(nodes) and not nodes.isdisjoint(walk(expr))


def quotients_of(index: Index, *exprs: Expr) -> list[Apply]:
    """The nodes that divide an index as it stands, such as `h // 4`."""
    divisions = (node for node in walk(*exprs) if isinstance(node, Apply) and node.operation == "floordiv")
    return [node for node in divisions if bare(node.operands[0]) is index]
