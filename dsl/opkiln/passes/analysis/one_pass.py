"""Finds the blocks that one pass over their keys can compute, as attention's is. For each row and column, they have

    top = max(score for key)
    total = sum(exp(score - top) for key)
    weighted = sum(exp(score - top) * value for key)        # or with `/ total`

and any function of these. The score is a function of one sum over a query and a key, and does not depend on the column.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from opkiln.ir.build import ONE, ZERO, all_of, apply, join, rank, rewriter, substitute, type_test
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import (
    TRUE,
    Apply,
    Checked,
    Const,
    Convert,
    Expr,
    Index,
    Reduce,
    Symbol,
    integer,
    new_index,
    walk,
)
from opkiln.ir.polynomials import collected
from opkiln.ir.products import RoundedProduct
from opkiln.ir.program import Block, Op
from opkiln.ir.prover import Prover, largest
from opkiln.ir.types import Scalar, derive
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import is_heavy, loop_indices, reductions
from opkiln.passes.analysis.equivalence import pattern
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import replacing, rewrite, unproved

# Fewer keys than this, if the spec fixes their number, are better unrolled.
_LEAST_KEYS = 32
# The extent of keys whose number only the data tells.
_UNBOUNDED = integer(1 << 62)
# Within these, a factor of `score - top` is positive and finite in any precision.
_FACTORS = 1e-30, 1e30


@dataclass(frozen=True)
class OnePass:
    """The parts of such a block, without their checks. `key` is the same index for all rows."""

    block: Block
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
    value: Expr
    # `weight` is `exp(gap)` or the like, and falls with `gap` if the host condition `falls` holds.
    gap: Expr
    weight: Expr
    falls: Expr
    # The host condition under which no weight is narrowed on its way to the sum.
    unrounded: Expr
    tops: tuple[Expr, ...]
    totals: tuple[Expr, ...]
    weighted: Expr
    # Whether its terms are divided by the total.
    normalised: bool
    # For each axis but the column's, how many neighbours have the same keys and values; 0: all.
    shares: Expr


@dataclass(frozen=True)
class _Term:
    weight: Expr
    values: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()
    unrounded: Expr = TRUE


def has_weights(*exprs: Expr) -> bool:
    """A quick test that most blocks fail."""
    nodes = list(walk(*exprs))
    return any(map(is_maximum, nodes)) and any(map(_is_exponential, nodes))


def unchecked(expr: Expr) -> Expr:
    return rewriter(_plain)(expr)


def one_pass(block: Block, op: Op) -> OnePass | None:
    if not has_weights(*roots(block)) or any(store.scatter or store.indirect for store in block.stores):
        return None
    block, shapes = rewrite(block, rewriter(_plain)), Shapes(op)
    whole = [node for node in reductions(*roots(block)) if node.free == set(block.indices)]
    found = (_matched(block, node, shapes) for node in whole if _is_sum(node) and isinstance(node, Reduce))
    return next(filter(None, found), None)


def _plain(node: Expr) -> Expr:
    match node:
        case Checked(value=value):
            return value
        case Apply(operation="lt", operands=(Index(extent=extent), size), is_vector=False) if extent is size:
            return TRUE
    return node


def _matched(block: Block, weighted: Reduce, shapes: Shapes) -> OnePass | None:
    (key,) = weighted.indices
    term = _term(weighted.term, key)
    if term is None or len(term.values) != 1 or len(term.divisors) > 1 or not (found := _gap(term.weight)):
        return None
    gap, falls = found
    score, top, (value,) = gap.children[0], bare(gap.children[1]), term.values
    columns = [index for index in block.indices if index not in top.free]
    dots = [node for node in reductions(score) if key in node.free]
    if len(columns) != 1 or columns[0].vector or len(dots) != 1 or not isinstance(dot := dots[0], Reduce):
        return None
    if not (_is_sum(dot) and dot.condition is TRUE and dot.indices[0].extent.on_host):
        return None

    nodes = reductions(*roots(block))
    tops = _alike(Reduce(top.type, "max", (key,), score, weighted.condition), nodes, shapes, {})
    marked: dict[Expr, Expr] = dict.fromkeys(tops, Symbol(top.type, "top "))
    totals = _alike(Reduce(top.type, "sum", (key,), term.weight, weighted.condition), nodes, shapes, marked)
    if top not in tops or not set(map(bare, term.divisors)) <= set(totals):
        return None
    known = {each: Symbol(each.type, "known ") for each in (*tops, *totals, weighted)}
    rest = [substitute(root, known) for root in roots(block)]
    rest += [substitute(score, {dot: Symbol(dot.type, "dot ")}), dot.term, value, weighted.condition, key.extent]
    is_long = is_heavy(top) or (isinstance(key.extent, Const) and int(key.extent.value) >= _LEAST_KEYS)
    operands = _operands(dot.term, key)
    if not is_long or any(map(is_heavy, reductions(*rest))) or reductions(weighted.condition) or not operands:
        return None
    loops = [index for node in reductions(*rest) for index in loop_indices(node)]
    if any(each.type != dot.type for each in operands) or not all(index.extent.on_host for index in loops):
        return None

    start = _start(key, score, value, weighted.condition)
    stop = apply("add", start, key.extent)
    shared = new_index(key.name, _most(stop))
    moved = replacing({key: apply("sub", shared, start)} | dict.fromkeys(_shifts(key, start, weighted), shared))
    # A row's scores are also computed for its neighbours' keys, and the keys between two rows' are nobody's.
    ragged = [key] * (not key.extent.on_host)
    shifted = [key] * (start is not ZERO)
    left, right, value = (moved(unproved(each, shifted)) for each in (*operands, value))
    outer = [index for index in block.indices if index is not columns[0]]
    shares = [_share(index, right, value) for index in outer]
    if all(share is None for share in shares):
        return None
    own = Symbol(dot.type, "dot ")
    dot = replace(dot, term=moved(unproved(dot.term, shifted)))
    score = substitute(moved(unproved(substitute(score, {dots[0]: own}), ragged)), {own: dot})
    return OnePass(
        block,
        columns[0],
        shared,
        start,
        stop,
        moved(unproved(weighted.condition, ragged)),
        bool(ragged) or weighted.condition is not TRUE,
        dot,
        left,
        right,
        score,
        value,
        gap,
        term.weight,
        falls,
        term.unrounded,
        tops,
        totals,
        weighted,
        bool(term.divisors),
        join(*(_for_each_axis(index, share or ONE) for index, share in zip(outer, shares, strict=True))),
    )


def _is_sum(node: Expr) -> bool:
    is_sum = isinstance(node, Reduce) and node.kind == "sum" and node.type.always("float")
    return is_sum and len(node.binds) == 1 and not node.binds[0].vector


def is_maximum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.kind == "max" and node.type.always("float")


def _is_exponential(node: Expr) -> bool:
    return isinstance(node, Apply) and node.operation in ("exp", "exp2")


def _is_product(node: Expr) -> bool:
    return isinstance(node, RoundedProduct) or (isinstance(node, Apply) and node.operation == "mul")


def _is_one(node: Expr) -> bool:
    return isinstance(node := bare(node), Const) and node.value == 1


def _reciprocal_of(node: Expr) -> Expr | None:
    match bare(node):
        case Apply(operation="div", operands=(one, divisor)) if _is_one(one):
            return divisor
    return None


def _narrows(target: Scalar, source: Scalar) -> Scalar:
    return Scalar.I64 if target.bits < source.bits else Scalar.I32


def _term(node: Expr, key: Index) -> _Term | None:
    """A term as its weight, and what that is multiplied and divided by."""
    node = bare(node)
    if _is_exponential(node):
        return _Term(node) if key in node.free else None
    if isinstance(node, Convert) and node.type.wide == node.type and node.value.type.always("float"):
        keeps = type_test(derive(_narrows, node.type, node.value.type), [Scalar.I32])
        inner = _term(node.value, key)
        if inner is None or (inner.values and node.type != node.value.type):
            return None
        return replace(inner, unrounded=all_of([inner.unrounded, keeps]))
    if isinstance(node, Apply) and node.operation == "div":
        inner = _term(node.operands[0], key)
        return inner and replace(inner, divisors=(*inner.divisors, node.operands[1]))
    for own, other in (node.children, node.children[::-1]) if _is_product(node) else ():
        if (inner := _term(own, key)) and has_weights(inner.weight):
            if divisor := _reciprocal_of(other):
                return replace(inner, divisors=(*inner.divisors, divisor))
            return inner if _is_one(other) else replace(inner, values=(*inner.values, other))
    return None


def _gap(weight: Expr) -> tuple[Expr, Expr] | None:
    """`score - top`, and the host condition under which what it is multiplied or divided by is positive."""
    node, falls = bare(weight.children[0]), TRUE
    while not (isinstance(node, Apply) and node.operation == "sub"):
        divides = isinstance(node, Apply) and node.operation == "div"
        if not (divides or _is_product(node)):
            return None
        inner, factor = node.children if divides or node.children[1].on_host else node.children[::-1]
        if not factor.on_host:
            return None
        low, high = (Const(factor.type, each) for each in _FACTORS)
        if not (isinstance(known := bare(factor), Const) and _FACTORS[0] <= float(known.value) <= _FACTORS[1]):
            falls = all_of([falls, apply("le", low, factor), apply("le", factor, high)])
        node = bare(inner)
    return (node, falls) if is_maximum(bare(node.operands[1])) else None


def _alike(model: Reduce, nodes: list[Expr], shapes: Shapes, values: dict[Expr, Expr]) -> tuple[Expr, ...]:
    """The nodes that differ from the model only in their names and their own indices."""

    def outline(node: Expr) -> object:
        return pattern(shapes.resolve(unproved(substitute(node, values))))

    wanted = outline(model)
    return tuple(node for node in nodes if getattr(node, "kind", "") == model.kind and outline(node) == wanted)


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
    quotients = [
        node
        for node in walk(*operands)
        if isinstance(node, Apply) and node.operation == "floordiv" and bare(node.operands[0]) is index
    ]
    divisors = {node.operands[1] for node in quotients}
    apart = replacing(dict.fromkeys(quotients, ZERO))
    if index.vector or len(divisors) != 1 or any(index in apart(each).free for each in operands):
        return None
    return apply("max", by, ONE) if (by := divisors.pop()).on_host else None


def _for_each_axis(index: Index, value: Expr) -> Expr:
    return apply("splat", value, rank(index)) if index.vector else value
