"""Finds the blocks that one pass over their keys can compute, as attention's is.

They are a function of a softmax's maximum and total for each row, and of its weighted sum for each row and column. The
score is a function of one sum over a row and a key, such as their dot product, and does not depend on the column.

Such a block's gradient has *plain* ones, with no softmax: their weight is `Paired`, and a function of one or two sums.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from opkiln.ir.build import ONE, ZERO, apply, join, rank, rewriter, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import (
    TRUE,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Paired,
    Reduce,
    Symbol,
    integer,
    new_index,
    walk,
)
from opkiln.ir.polynomials import collected
from opkiln.ir.products import is_product
from opkiln.ir.program import Block
from opkiln.ir.prover import Prover, largest
from opkiln.ir.types import F32, Type
from opkiln.passes.analysis.access import quotients_of, roots
from opkiln.passes.analysis.cost import is_heavy, loop_indices, reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.analysis.softmax import Softmax, has_weights, softmax_in
from opkiln.passes.editing import Statistic, replacing, rewrite, unproved

# Fewer keys than this, if the spec fixes their number, are better unrolled.
_LEAST_KEYS = 32
# The extent of keys whose number only the data tells.
_UNBOUNDED = integer(1 << 62)


@dataclass(frozen=True)
class Dot:
    """A sum that a score is a function of, and the two operands of its term: the row's and the key's."""

    total: Reduce
    left: Expr
    right: Expr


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
    dots: tuple[Dot, ...]
    score: Expr
    # Without one, the score is the weight.
    softmax: Softmax | None
    # What the score and the condition read of each key's own, and the same for all rows that share it.
    statistics: tuple[Expr, ...]
    # What the score reads of each row's own.
    row_statistics: tuple[Expr, ...]
    value: Expr
    # None if only the softmax's maximum or total is wanted.
    weighted: Expr | None
    # For each axis but the column's, how many neighbours have the same keys and values; 0: all.
    shares: Expr


def unchecked(expr: Expr) -> Expr:
    return rewriter(_plain)(expr)


def is_paired(*exprs: Expr) -> bool:
    return any(isinstance(node, Paired) for node in walk(*exprs))


def one_pass(block: Block, shapes: Shapes) -> OnePass | None:
    has_either = has_weights(*roots(block)) or is_paired(*roots(block))
    if not has_either or any(store.scatter or store.indirect for store in block.stores):
        return None
    block = rewrite(block, rewriter(_plain))
    nodes = reductions(*roots(block))
    for node in reversed(nodes):
        is_whole = isinstance(node, Reduce) and _is_plain_sum(node) and node.free == set(block.indices)
        if isinstance(node, Reduce) and is_whole and (found := _paired(node) or softmax_in(node, nodes, shapes)):
            return _assembled(block, node, *found)
    return None


def _paired(node: Reduce) -> tuple[None, Expr, Expr] | None:
    term = bare(node.term)
    return (None, *term.children) if is_product(term) and isinstance(term.children[0], Paired) else None  # type: ignore[return-value]


def _plain(node: Expr) -> Expr:
    match node:
        case Checked(value=value):
            return value
        case Apply(operation="lt", operands=(Index(extent=extent), size), is_vector=False) if extent is size:
            return TRUE
    return node


def _is_plain_sum(node: Reduce) -> bool:
    return node.kind == "sum" and node.type.always("float") and len(node.indices) == 1 and not node.indices[0].vector


def _dot(node: Expr, key: Index) -> Dot | None:
    if not (isinstance(node, Reduce) and _is_plain_sum(node) and node.condition is TRUE):
        return None
    operands = _operands(node.term, key)
    if not operands or not node.indices[0].extent.on_host or any(each.type != node.type for each in operands):
        return None
    return Dot(node, *operands)


def multiplies(dot: Dot) -> bool:
    term = bare(dot.total.term)
    return is_product(term) and set(term.children) == {dot.left, dot.right}


def _dots(score: Expr, key: Index, most: int) -> list[Dot]:
    """Several must be sums of products, in one type."""
    sums = [each for each in reductions(score) if key in each.free]
    dots = list(filter(None, (_dot(each, key) for each in sums)))
    are_alike = len(dots) == 1 or (all(map(multiplies, dots)) and len({each.type for each in sums}) == 1)
    return dots if len(dots) == len(sums) <= most and are_alike else []


def _assembled(block: Block, node: Reduce, softmax: Softmax | None, score: Expr, value: Expr | None) -> OnePass | None:
    (key,), condition = node.indices, node.condition
    rows = softmax.tops[0].free if softmax else score.free | condition.free
    columns = [index for index in block.indices if index not in rows]
    dots = _dots(score, key, 1 if softmax else 2)
    if len(columns) != (value is not None) or any(each.vector for each in columns) or not dots:
        return None
    weighted, value = value and node, value or Const(node.type, 0.0)
    given: dict[Expr, Expr] = {dot.total: Symbol(dot.total.type, f"dot {n}") for n, dot in enumerate(dots)}
    of_rows = (*softmax.tops, *softmax.totals) if softmax else ()
    known = {each: Symbol(each.type, "known ") for each in (*of_rows, *filter(None, [weighted]))}
    rest = [substitute(root, known) for root in roots(block)]
    rest += [substitute(score, given), *(dot.total.term for dot in dots), value, condition, key.extent]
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

    value = for_some_row(value)
    dots = [
        Dot(replace(dot.total, term=for_some_row(dot.total.term)), for_some_row(dot.left), for_some_row(dot.right))
        for dot in dots
    ]
    totals: dict[Expr, Expr] = {symbol: dot.total for symbol, dot in zip(given.values(), dots, strict=True)}
    score, filter_ = substitute(for_any_row(substitute(score, given)), totals), for_any_row(condition)
    statistics = tuple(each for each in walk(score, filter_) if shared in each.free and _is_statistic(each, node.type))
    outer = [index for index in block.indices if index not in columns]
    shares = [_share(index, *(dot.right for dot in dots), value, *statistics) for index in outer]
    if all(share is None for share in shares):
        return None
    return OnePass(
        block,
        columns[0] if columns else new_index("column", ONE),
        shared,
        start,
        stop,
        filter_,
        not key.extent.on_host or condition is not TRUE or not softmax,
        tuple(dots),
        score,
        softmax,
        statistics,
        tuple(each for each in walk(score) if shared not in each.free and _is_statistic(each, node.type)),
        value,
        weighted,
        join(*(_for_each_axis(index, share or ONE) for index, share in zip(outer, shares, strict=True))),
    )


def _is_statistic(node: Expr, real: Type) -> bool:
    return isinstance(node, Load) and isinstance(node.tensor, Statistic) and node.type in (real, F32)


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
