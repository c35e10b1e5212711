"""Recognises loops whose results differ only in how many of the same terms they take, and blocks that scan them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from opkiln.ir.build import ONE, ZERO, add, apply, mul, rewriter, sub, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Apply, Expr, Fold, Index, Reduce, new_index
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block
from opkiln.ir.prover import Prover, largest
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import can_raise, roots
from opkiln.passes.analysis.conditions import needed
from opkiln.passes.analysis.cost import loop_indices, reductions
from opkiln.passes.analysis.filters import Loop, filtered, inside, over

# A kernel holds the states of so many scans at once.
_MOST_SCANS = 4


@dataclass(frozen=True)
class Prefix:
    """A loop that takes the first `count` terms of `whole`, or none if that is negative.

    If it runs `backwards`, it meets them from the last to the first. One that takes every so-manieth element, from
    its own on, has a sequence of terms for each `residue`: an index that `whole` uses, and its value.
    """

    whole: Loop
    count: Expr
    backwards: bool
    residue: tuple[Index, Expr] | None = None

    @property
    def index(self) -> Index:
        return loop_indices(self.whole)[0]

    @property
    def along(self) -> Index:
        (index,) = self.count.free
        assert isinstance(index, Index)
        return index

    @property
    def limits(self) -> tuple[Expr, tuple[Expr, ...]]:
        """The count is the least of a value that varies and of some host values."""
        count, limits = self.count, list[Expr]()
        while isinstance(count, Apply) and count.operation == "min":
            count, limit = sorted(map(bare, count.operands), key=lambda each: each.on_host)
            limits.append(limit)
        return count, tuple(limits)

    @property
    def slope(self) -> int:
        """1 or -1 if each step along its index adds a term or drops one, and else 0."""
        return 0 if self.residue else _slope(self.limits[0], self.along)


@lru_cache(maxsize=256)
def as_prefix(loop: Loop) -> Prefix | None:
    index, *others = loop_indices(loop)
    if others or index.vector or index.extent.on_host or not loop.loads:
        return None
    count = rewriter(_monotone)(unclamped(index.extent))
    length = _longest(count)
    if length is None:
        return None
    (along,) = count.free
    assert isinstance(along, Index)
    position = new_index(index.name, length)
    for backwards in (False, True)[: 1 + isinstance(loop, Reduce)]:
        whole = _tidied(over(loop, position, {index: sub(sub(count, ONE), position) if backwards else position}), along)
        if along not in whole.free:
            return Prefix(whole, count, backwards)
    return _strided(loop, count, position, along)


def _strided(loop: Loop, count: Expr, position: Index, along: Index) -> Prefix | None:
    """As in `k in n..N by step`, where the count is a quotient."""
    match count:
        case Apply(operation="floordiv", operands=(reach, step)) if isinstance(loop, Reduce):
            if not (slope := _slope(reach, along)):
                return None
            taken, residue = new_index("taken", position.extent), new_index("residue", step)
            distance = sub(add(mul(step, taken), residue), substitute(reach, {along: ZERO}))
            values: dict[Expr, Expr] = {loop.indices[0]: sub(sub(taken, ONE), position)}
            values[along] = distance if slope > 0 else sub(ZERO, distance)
            whole = _tidied(over(loop, position, values), taken)
            # A term that no element takes may lie outside its tensor.
            least, most = (substitute(reach, {along: end}) for end in (ZERO, sub(along.extent, ONE))[::slope])
            furthest = sub(most, apply("mod", sub(most, residue), step))
            is_taken = apply("le", apply("max", least, add(mul(step, add(position, ONE)), residue)), furthest)
            whole = filtered(whole, [is_taken] * can_raise(whole))
            return None if taken in whole.free else Prefix(whole, count, True, (residue, apply("mod", reach, step)))
    return None


def unclamped(count: Expr) -> Expr:
    match bare(count):
        case Apply(operation="max", operands=(a, b)) if ZERO in (a, b):
            return a if b is ZERO else b
    return count


def _monotone(node: Expr) -> Expr:
    """In the operations that `largest` follows. The step of a range is positive."""
    match bare(node):
        case Apply(operation="neg", operands=(Apply(operation="floordiv", operands=(a, step)),)) if not a.on_host:
            return apply("floordiv", collected(sub(sub(step, ONE), a)), step)
        case Apply(operation="neg", operands=(a,)) if not a.on_host:
            return sub(ZERO, a)
    return node if node.on_host else bare(node)


def _longest(count: Expr) -> Expr | None:
    if (length := largest(count)) is None:
        return None
    (along,) = count.free
    assert isinstance(along, Index)
    if slope := _slope(count, along):
        length = collected(substitute(count, {along: sub(along.extent, ONE) if slope > 0 else ZERO}))
    return length if length is along.extent else apply("max", length, ZERO)


def _slope(value: Expr, index: Index) -> int:
    return 1 if collected(sub(value, index)).on_host else -1 if collected(add(value, index)).on_host else 0


def _tidied(loop: Loop, index: Index) -> Loop:
    changed = cancelled(loop, index)
    assert isinstance(changed, Reduce | Fold)
    return changed


def cancelled(expr: Expr, index: Index) -> Expr:
    """`expr` with like terms added up in the sums that `index` is part of."""

    def cancel(node: Expr) -> Expr:
        is_sum = isinstance(node, Apply) and node.operation in ("add", "sub") and not node.vector
        return collected(node) if is_sum and index in node.free and node.type == INT and not node.loads else node

    return rewriter(cancel)(expr)


@dataclass(frozen=True)
class Scan:
    """A block that one walk `along` an index computes: forwards if the `slope` is 1, and else backwards."""

    along: Index
    slope: int
    prefixes: dict[Loop, Prefix]

    @property
    def lead(self) -> Expr:
        """How many steps the walk takes before the first value of its index, which has several terms already."""
        first, lead = ZERO if self.slope > 0 else sub(self.along.extent, ONE), ZERO
        for prefix in self.prefixes.values():
            early = collected(sub(substitute(prefix.limits[0], {self.along: first}), ONE))
            lead = lead if Prover().at_most(early, ZERO) else apply("max", lead, early)
        return lead


def as_scan(block: Block) -> Scan | None:
    """If its only loops are prefixes that each use all of its indices, and grow by a term at a time along one."""
    indices = set(block.indices)
    loops = [each for each in reductions(*roots(block)) if isinstance(each, Reduce | Fold) and each.free <= indices]
    prefixes = {loop: prefix for loop in loops if loop.free == indices and (prefix := as_prefix(loop))}
    ways = {(prefix.along, prefix.slope) for prefix in prefixes.values()}
    if len(ways) != 1 or len(prefixes) < len(loops) or len(loops) > _MOST_SCANS:
        return None
    ((along, slope),) = ways
    if not slope or any(store.scatter or store.indirect for store in block.stores):
        return None
    for loop, prefix in prefixes.items():
        is_always_needed = needed(roots(block), {loop}.__contains__, known=lambda _: True) is TRUE
        if not suits_lanes(*inside(prefix.whole)) or (can_raise(loop) and not is_always_needed):
            return None
    return Scan(along, slope, prefixes)


def suits_lanes(*exprs: Expr) -> bool:
    """Whether neighbours can compute these side by side: any loop in them has the same length for all."""
    return all(index.extent.on_host for loop in reductions(*exprs) for index in loop_indices(loop))
