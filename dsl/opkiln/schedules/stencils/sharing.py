"""Lets a vector's lanes share what neighbouring columns have in common, as the column sums of a separable filter.

A value that a stencil needs at several columns is computed for the first and the last of them, and for every fourth.
The others are lanes of those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache, reduce
from itertools import pairwise
from math import gcd

from opkiln.ir import build
from opkiln.ir.build import ONE, apply
from opkiln.ir.expressions import Apply, Const, Convert, Expr, Index, Load, Named, Widen, integer, walk
from opkiln.ir.polynomials import collected, linear
from opkiln.ir.products import is_product
from opkiln.ir.program import Block
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import work
from opkiln.passes.editing import replacing, rewrite

# The narrowest vector that such a stencil may have.
LEAST_LANES = 4
_SHORT = 1 << 15


class Between(Expr):
    """The value that `low` has so many columns further on (`by`). `high` is that `span` columns further on."""

    low: Expr
    high: Expr
    by: int
    span: int


def with_shared_columns(block: Block) -> Block:
    """`block` is a stencil's interior. Sums of integers are regrouped by columns, if that lets them share."""
    columns = _Columns(block.indices[-1])
    plain = rewrite(block, build.rewriter(_in_one_spelling), block.indices)
    found = columns.shared(rewrite(plain, columns.regrouped, block.indices))
    return found if any(isinstance(node, Between) for node in walk(*roots(found))) else block


def _in_one_spelling(node: Expr) -> Expr:
    if isinstance(node, Load) and not node.subscript.loads:
        parts = (each if each.vector else collected(each) for each in build.items(node.subscript))
        return Load(node.type, node.tensor, build.join(*parts), node.proved)
    return node.value if isinstance(node, Named) else node


class _Columns:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.regrouped, self._first = cache(self._regrouped), cache(self._find_first)
        self._shift = cache(lambda by: replacing({index: build.add(index, integer(by))}))
        self._tidy = build.rewriter(_in_one_spelling)

    def _find_first(self, node: Expr) -> int | None:
        """The offset of the first column that a value reads, if it follows the column in no other way."""
        if isinstance(node, Load) and self._index in node.free:
            *before, last = build.items(node.subscript)
            parts = linear(last, self._index) if node.proved and not last.vector else None
            is_tap = parts and parts[0] is ONE and not any(self._index in each.free for each in before)
            return int(parts[1].value) if parts and is_tap and isinstance(parts[1], Const) else None
        offsets = [self._first(each) for each in node.children if self._index in each.free]
        known = [each for each in offsets if each is not None]
        return min(known) if known and known == offsets and not node.binds else None

    def _regrouped(self, node: Expr) -> Expr:
        if not node.loads:
            return node
        is_sum = isinstance(node, Apply) and node.operation in ("add", "sub") and not node.vector
        weights = _terms(node) if is_sum and (node.type == INT or node.type.always("integer")) else {}
        by_column: dict[int | None, dict[Expr, int]] = defaultdict(dict)
        for term, weight in weights.items():
            by_column[self._first(term)][term] = weight
        rest = by_column.pop(None, {})
        if len(by_column) < 3 or any(len(each) < 2 or 0 in each.values() for each in by_column.values()):
            return build.rebuild(node, self.regrouped)
        for terms in by_column.values():
            factor = gcd(*terms.values()) * (1 if next(iter(terms.values())) > 0 else -1)
            rest[_weighted({term: weight // factor for term, weight in terms.items()})] = factor
        return _weighted(rest) if all(abs(each) < _SHORT for each in weights.values()) else node

    def shared(self, block: Block) -> Block:
        twins: dict[Expr, dict[int, Expr]] = defaultdict(dict)
        for node in walk(*roots(block)):
            if node.children and not node.type.ever("bool") and (first := self._first(node)) is not None:
                twins[self._tidy(self._shift(-first)(node))][first] = node
        values: dict[Expr, Expr] = {}
        for own in twins.values():
            anchors = _anchors(own)
            if (len(own) - len(anchors)) * (work(own[anchors[0]]) - 2) >= len(own):
                for low, high in pairwise(anchors):
                    for at in own.keys() & range(low + 1, high):
                        values[own[at]] = Between(own[at].type, own[low], own[high], at - low, high - low)
        # Nothing within a `Between` is replaced, since its anchors may have parts that are each other's twins.
        kept = {each: each for node in values.values() for each in node.children if each not in values}
        return rewrite(block, replacing(kept | values), block.indices)


def _anchors(offsets: Iterable[int]) -> list[int]:
    """The fewest of them, from the first to the last, that leave no wider gap than a vector spans."""
    first, *left = sorted(offsets)
    found = [first]
    for at, following in zip(left, [*left[1:], None], strict=False):
        if following is None or following - found[-1] > LEAST_LANES:
            found.append(at)
    return found


@lru_cache(maxsize=4096)
def _terms(node: Expr) -> dict[Expr, int]:
    """The terms of a sum, with their literal weights."""
    match node:
        case Apply(operation="add" | "sub" as operation, operands=(a, b)):
            left, right, sign = _terms(a), _terms(b), 1 if operation == "add" else -1
            return {term: left.get(term, 0) + sign * right.get(term, 0) for term in left | right}
        case Apply(operation="mul") if scaled := _scaled(node):
            return {term: weight * scaled[0] for term, weight in _terms(scaled[1]).items()}
        case Convert(value=product, saturate=False) if (scaled := _scaled(product)) and _is_short(scaled[1]):
            return {build.convert(scaled[1], node.type): scaled[0]}
    return {node: 1}


def _scaled(node: Expr) -> tuple[int, Expr] | None:
    """A product as its small literal weight and the rest."""
    for factor, rest in (node.children, node.children[::-1]) if is_product(node) else ():
        literal = factor.value if isinstance(factor, Convert) else factor
        if isinstance(literal, Const) and type(literal.value) is int and 0 <= literal.value < _SHORT:
            return literal.value, rest
    return None


def _is_short(node: Expr) -> bool:
    """Whether it is an integer of so few bits that its product with such a weight cannot wrap."""
    scalars = node.value.type.scalars if isinstance(node, Widen) else ()
    return bool(scalars) and all(each.kind == "integer" and each.bits <= 16 for each in scalars)


def _weighted(weights: dict[Expr, int]) -> Expr:
    """Terms of one weight are added before they are multiplied."""
    total: Expr | None = None
    for weight in sorted(set(weights.values()), reverse=True):
        terms = reduce(build.add, (term for term in weights if weights[term] == weight))
        part = terms if abs(weight) == 1 else build.mul(terms, Const(terms.type, abs(weight)))
        if total is None:
            total = part if weight >= 0 else apply("neg", part)
        else:
            total = apply("add" if weight >= 0 else "sub", total, part)
    assert total is not None
    return total
