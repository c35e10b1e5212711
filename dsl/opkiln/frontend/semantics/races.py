"""Proves that the stores of a block never write one element twice.

Take two points of the block, and suppose that they store to the same element. An axis on which the two positions
cannot be equal refutes that. Failing one, an axis may show that an index is the same at both points, as `d` does, or
`h * D + d` for `h`. That makes more terms cancel on the other axes: `at[b] + l` fixes `l` once `b` is fixed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from opkiln.frontend.semantics.coverage import touched
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Checked, Const, Convert, Expr, Index, integer, new_index, walk
from opkiln.ir.program import Store
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT


def first_race(indices: Sequence[Index], stores: Sequence[Store], facts: Prover) -> tuple[int, int] | None:
    """The places of the first two stores that may write the same element."""
    boxes = [touched(store.tensor, store.subscript, facts) for store in stores]
    # The stores so far to a tensor, those at some constant on an axis, and those at one constant.
    seen: defaultdict[object, set[int]] = defaultdict(set)
    for later, (store, box) in enumerate(zip(stores, boxes, strict=True)):
        points = [
            ((store.tensor, axis), low)
            for axis, (low, high) in enumerate(box)
            if isinstance(low, Const) and high is build.add(low, ONE)
        ]
        for earlier in sorted(seen[store.tensor].difference(*(seen[axis] - seen[axis, low] for axis, low in points))):
            pairs = zip(boxes[earlier], box, strict=True)
            if any(facts.at_most(p[1], q[0]) or facts.at_most(q[1], p[0]) for p, q in pairs):
                continue
            if unfixed(stores[earlier].subscript, store.subscript, indices, facts) is not None:
                return earlier, later
        for key in (store.tensor, *points, *(axis for axis, _ in points)):
            seen[key].add(later)
    return None


def unfixed(a: Expr, b: Expr, indices: Sequence[Index], facts: Prover) -> list[Index] | None:
    """The indices that may differ between two points where the subscripts are equal. None if they never are."""
    facts = facts.assuming(apply("lt", ZERO, index.extent) for index in indices if not index.vector)
    twins: dict[Expr, Expr] = {index: new_index(index.name, index.extent) for index in indices}
    pairs, count = list(_axes(a, b, facts)), -1
    while count != len(twins):
        count = len(twins)
        for p, q in pairs:
            if p.vector:
                if p is q:
                    twins.pop(_shifted_group(p, twins), None)
                continue
            p, q = _unwrapped(p, substitute(q, twins), facts)
            if a is not b and facts.differ(exact(p), exact(q)):
                return None
            gap = build.sub(exact(p), exact(q))
            for index in [each for each in twins if each in p.free and not each.vector]:
                if _fixes(gap, index, twins[index], facts):
                    gap = substitute(gap, {twins.pop(index): index})
    return [index for index in indices if index in twins]


def _axes(a: Expr, b: Expr, facts: Prover) -> Iterator[tuple[Expr, Expr]]:
    """Pairs of values that are equal where the subscripts are."""
    left, right = ([_plain(item) for item in build.items(each)] for each in (a, b))
    for p, q in zip(left, right, strict=False):
        if p.vector != q.vector or build.rank(build.join(p)) is not build.rank(build.join(q)):
            return
        yield p, q
        match p:
            case Apply(operation="floordiv", operands=(dividend, by), is_vector=False) if a is b:
                if apply("mod", dividend, by) in left and by.on_host and facts.below(ZERO, exact(by)):
                    yield dividend, dividend


def _plain(item: Expr) -> Expr:
    """An item in the type that it is computed in."""
    item = bare(item)
    if isinstance(item, Checked) or (isinstance(item, Convert) and item.type == INT and _is_integer(item.value)):
        return _plain(item.value)
    return item


def _is_integer(value: Expr) -> bool:
    return value.type.always("integer")


def _shifted_group(item: Expr, twins: dict[Expr, Expr]) -> Expr:
    """The group index that an item moves by an amount which is the same at both points; else the item."""
    match item:
        case Apply(operation="add", operands=(a, b)):
            return bare(a) if b.free.isdisjoint(twins) else bare(b) if a.free.isdisjoint(twins) else item
    return item


def _unwrapped(p: Expr, q: Expr, facts: Prover) -> tuple[Expr, Expr]:
    """Places on a ring are equal just where their counts are, if those are less than a turn apart."""
    match p, q:
        case Apply(operation="mod", operands=(a, size)), Apply(operation="mod", operands=(b, other)) if size is other:
            if _is_below(build.sub(exact(a), exact(b)), exact(size), facts):
                return a, b
    return p, q


def _is_below(value: Expr, bound: Expr, facts: Prover) -> bool:
    return facts.below(value, bound) and facts.below(apply("neg", value), bound)


def _fixes(gap: Expr, index: Expr, twin: Expr, facts: Prover) -> bool:
    """Whether one step of an index outweighs all else in a difference, which is then 0 only if it has not moved."""
    step = facts.slope(gap, index)
    if not step.on_host:
        return False
    rest = build.sub(gap, build.mul(step, build.sub(index, twin)))
    return _is_below(rest, step, facts) or _is_below(rest, apply("neg", step), facts)


@lru_cache(maxsize=1024)
def exact(value: Expr) -> Expr:
    """An integer of any type as `int` arithmetic. The two agree in their low 32 bits, and wholly unless it wraps."""
    match bare(value):
        case Const(value=int(whole)) if abs(whole) < 1 << 63:
            return integer(whole)
        case Checked(value=inner):
            return exact(inner)
        case Convert(value=inner, type=to, saturate=saturate) if _is_integer(inner) and (to == INT or not saturate):
            return exact(inner)
        case Apply(operation="add" | "sub" | "mul" | "neg" as operation, operands=operands):
            return apply(operation, *map(exact, operands))
        case other:
            return build.convert(other, INT)


def wrapping(subscript: Expr) -> Iterator[tuple[Expr, bool]]:
    """The parts of a subscript of which the proof assumes that they do not wrap, each with whether it is on a ring."""
    for item in map(_plain, build.items(subscript)):
        on_ring = isinstance(item, Apply) and item.operation == "mod"
        part = item.children[0] if on_ring else item
        if not item.vector and any(node.type != INT for node in walk(part)):
            yield part, on_ring
