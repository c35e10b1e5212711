"""Finds the blocks that one pass over their keys can compute, as attention's is.

They are a function of a softmax's maximum and total for each row, and of its weighted sum for each row and column. The
score is a function of one sum over a row and a key, such as their dot product, and does not depend on the column.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from opkiln.ir.build import ONE, ZERO, apply, join, rank, rewriter, substitute
from opkiln.ir.expressions import (
    TRUE,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Reduce,
    Symbol,
    integer,
    new_index,
    walk,
)
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block, Op
from opkiln.ir.prover import Prover, largest
from opkiln.passes.analysis.access import quotients_of, roots
from opkiln.passes.analysis.cost import is_heavy, loop_indices, reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.analysis.softmax import Softmax, has_weights, softmax_in
from opkiln.passes.editing import replacing, rewrite, unproved

# Fewer keys than this, if the spec fixes their number, are better unrolled.
_LEAST_KEYS = 32
# The extent of keys whose number only the data tells.
_UNBOUNDED = integer(1 << 62)


@dataclass(frozen=True)
class OnePass:
    """The parts of such a block, without their checks. `key` is the same index for all rows."""

    block: Block
    # In a block that has only rows, it is no index of the block, and has one value.
    column: Index
    key: Index
    # A row's terms are those from `start` up to `stop` for which `condition` holds. If `filtered`, rows differ in that.
    start: Expr
    stop: Expr
    condition: Expr
    filtered: bool
    # The score's sum, and the two operands of its term.
    dot: Reduce
    left: Expr
    right: Expr
    score: Expr
    softmax: Softmax
    value: Expr
    # None if only the softmax's maximum or total is wanted.
    weighted: Expr | None
    # For each axis but the column's, how many neighbours have the same keys and values; 0: all.
    shares: Expr


def unchecked(expr: Expr) -> Expr:
    return rewriter(_plain)(expr)


def one_pass(block: Block, op: Op) -> OnePass | None:
    if not has_weights(*roots(block)) or any(store.scatter or store.indirect for store in block.stores):
        return None
    block, shapes = rewrite(block, rewriter(_plain)), Shapes(op)
    nodes = reductions(*roots(block))
    for node in reversed(nodes):
        is_whole = isinstance(node, Reduce) and _is_plain_sum(node) and node.free == set(block.indices)
        if isinstance(node, Reduce) and is_whole and (found := softmax_in(node, nodes, shapes)):
            return _assembled(block, node, *found)
    return None


def _plain(node: Expr) -> Expr:
    match node:
        case Checked(value=value):
            return value
        case Apply(operation="lt", operands=(Index(extent=extent), size), is_vector=False) if extent is size:
            return TRUE
    return node


def _is_plain_sum(node: Reduce) -> bool:
    return node.kind == "sum" and node.type.always("float") and len(node.indices) == 1 and not node.indices[0].vector


def _assembled(block: Block, node: Reduce, softmax: Softmax, score: Expr, value: Expr | None) -> OnePass | None:
    (key,), condition = node.indices, node.condition
    columns = [index for index in block.indices if index not in softmax.tops[0].free]
    dots = [each for each in reductions(score) if key in each.free]
    if len(columns) != (value is not None) or any(each.vector for each in columns) or len(dots) != 1:
        return None
    if not (isinstance(dot := dots[0], Reduce) and _is_plain_sum(dot) and dot.condition is TRUE):
        return None
    operands = _operands(dot.term, key)
    if not operands or not dot.indices[0].extent.on_host or any(each.type != dot.type for each in operands):
        return None
    weighted, value, given = value and node, value or Const(node.type, 0.0), Symbol(dot.type, "dot ")
    known = {each: Symbol(each.type, "known ") for each in (*softmax.tops, *softmax.totals, *filter(None, [weighted]))}
    rest = [substitute(root, known) for root in roots(block)]
    rest += [substitute(score, {dot: given}), dot.term, value, condition, key.extent]
    loops = [index for each in reductions(*rest) for index in loop_indices(each)]
    is_long = is_heavy(node) or (isinstance(key.extent, Const) and int(key.extent.value) >= _LEAST_KEYS)
    if not is_long or any(map(is_heavy, reductions(*rest))) or not all(index.extent.on_host for index in loops):
        return None

    start = _start(key, score, value, condition)
    stop = apply("add", start, key.extent)
    shared = new_index(key.name, _most(stop))
    moved = replacing({key: apply("sub", shared, start)} | dict.fromkeys(_shifts(key, start, node), shared))

    # A row's scores are also computed for its neighbours' keys, and the keys between two rows' are nobody's.
    def for_any_row(expr: Expr) -> Expr:
        return moved(unproved(expr, [key] * (not key.extent.on_host)))

    def for_some_row(expr: Expr) -> Expr:
        return moved(unproved(expr, [key] * (start is not ZERO)))

    left, right, value = map(for_some_row, (*operands, value))
    outer = [index for index in block.indices if index not in columns]
    shares = [_share(index, right, value) for index in outer]
    if all(share is None for share in shares):
        return None
    shared_dot = replace(dot, term=for_some_row(dot.term))
    return OnePass(
        block,
        columns[0] if columns else new_index("column", ONE),
        shared,
        start,
        stop,
        for_any_row(condition),
        not key.extent.on_host or condition is not TRUE,
        shared_dot,
        left,
        right,
        substitute(for_any_row(substitute(score, {dot: given})), {given: shared_dot}),
        softmax,
        value,
        weighted,
        join(*(_for_each_axis(index, share or ONE) for index, share in zip(outer, shares, strict=True))),
    )


def _operands(term: Expr, key: Index) -> tuple[Expr, Expr] | None:
    """The one part of a term that is the same for all keys, and the one other part that it meets."""
    level = [term]
    while level and not (same := [each for each in level if key not in each.free]):
        parts = (child for each in level if each.loads for child in each.children)
        level = list(dict.fromkeys(each for each in parts if each.loads and each.type.ever("float")))
    if not level:
        return None
    left = same[0]

    @cache
    def others(node: Expr) -> frozenset[Expr]:
        if node is left or node.on_host:
            return frozenset()
        return frozenset[Expr]().union(*map(others, node.children)) if left in walk(node) else frozenset([node])

    return (left, *others(term)) if len(others(term)) == 1 else None  # type: ignore[return-value]


def _shifts(key: Index, start: Expr, *exprs: Expr) -> Iterator[Expr]:
    for node in walk(*exprs):
        if isinstance(node, Apply) and node.operation == "add" and set(node.operands) == {key, start}:
            yield node


def _start(key: Index, *exprs: Expr) -> Expr:
    """Where a range such as `low..high` starts, if that differs from row to row. Its index counts from 0."""
    sums = [node for node in walk(*exprs) if isinstance(node, Apply) and node.operation == "add"]
    starts = {other for node in sums if key in node.operands for other in node.operands if other is not key}
    starts = {each for each in starts if each in walk(key.extent) and not each.on_host and Prover().natural(each)}
    return starts.pop() if len(starts) == 1 else ZERO


def _most(stop: Expr) -> Expr:
    return largest(stop) or largest(collected(stop)) or _UNBOUNDED


def _share(index: Index, *operands: Expr) -> Expr | None:
    """How many neighbours along an index have the same operands; 0 for all, and None for none."""
    if not any(index in each.free for each in operands):
        return ZERO
    quotients = quotients_of(index, *operands)
    divisors = {node.operands[1] for node in quotients}
    apart = replacing(dict.fromkeys(quotients, ZERO))
    if index.vector or len(divisors) != 1 or any(index in apart(each).free for each in operands):
        return None
    return apply("max", by, ONE) if (by := divisors.pop()).on_host else None


def _for_each_axis(index: Index, value: Expr) -> Expr:
    return apply("splat", value, rank(index)) if index.vector else value
