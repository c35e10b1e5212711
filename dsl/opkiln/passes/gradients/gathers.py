"""Gives each element of a tensor the gradients of all the loads that read it.

The element's position and a load's subscript are equations in the loop indices. Each one that can be solved takes a
loop away, and leaves a test that the index is in its range. Each other becomes the filter of a scatter.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opkiln.ir.build import (
    ONE,
    ZERO,
    add,
    apply,
    ceildiv,
    extents,
    items,
    join,
    mul,
    rank,
    rewriter,
    select,
    sub,
    substitute,
)
from opkiln.ir.expressions import FALSE, TRUE, Apply, Expr, Index, Load, integer, new_index
from opkiln.ir.polynomials import collected, linear
from opkiln.passes.analysis.conditions import negate
from opkiln.passes.analysis.cost import is_static
from opkiln.passes.editing import by_serial, unproved
from opkiln.passes.gradients.binding import assigning, renewed
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.flows import Flow
from opkiln.passes.gradients.ranges import bounds
from opkiln.passes.gradients.sums import changed, summed

# A subscript is split at so many of its choices, each of which doubles the gathers.
_MOST_CHOICES = 3


def cases(subscript: Expr, flow: Flow, choices: int = _MOST_CHOICES) -> Iterator[tuple[Expr, Flow]]:
    """A load whose subscript is chosen among several, as one load for each."""
    choice = _choice(subscript) if choices else None
    if choice is None:
        yield join(*map(_unshifted, items(subscript))), flow
        return
    test = choice.operands[0]
    for holds, arm in ((TRUE, choice.operands[1]), (FALSE, choice.operands[2])):
        # An index stays the one that the flow's scope names, whatever its extent holds.
        known = {index: index for index in flow.scope} | ({test: holds} if test.on_host else {})
        own = changed(flow, lambda expr: substitute(expr, known))  # noqa: B023
        if not (own := own.under(test if holds is TRUE else negate(test))).dead:
            yield from cases(substitute(subscript, known if test.on_host else known | {choice: arm}), own, choices - 1)


def _unshifted(item: Expr) -> Expr:
    """A broadcast to part of a box, as one from the same part of the tensor, plus that part's start."""
    if not (isinstance(item, Apply) and item.operation == "align") or extents(item.operands[0]) is not None:
        return item
    position, shape = item.operands
    parts = [linear(part, *part.free) if len(part.free) == 1 and not part.vector else None for part in items(position)]
    indices, starts = list[Expr](), list[Expr]()
    for part, split in zip(items(position), parts, strict=True):
        if not isinstance(part, Index) and not (split and split[0] is ONE and split[1].on_host):
            return item
        indices += part.free
        starts.append(split[1] if split else apply("splat", ZERO, rank(part)))
    box, ones = extents(join(*indices)) or shape, apply("splat", ONE, rank(shape))
    box, start = (apply("slice", each, sub(rank(box), rank(shape)), rank(box)) for each in (box, join(*starts)))
    moved = mul(start, apply("min", sub(shape, ones), ones))
    return add(apply("align", join(*indices), apply("min", shape, box)), moved)


def _choice(node: Expr) -> Apply | None:
    if not isinstance(node, Apply) or not node.free:
        return None
    if node.operation == "select":
        return None if node.operands[0].loads or node.operands[0].vector else node
    is_linear = node.operation in ("pack", "concat", "add", "sub", "mul", "neg")
    return next(filter(None, map(_choice, node.operands)), None) if is_linear else None


class Gather:
    """Solves `subscript == position`. The position's items are as long as the subscript's, and inside `sizes`."""

    def __init__(self, flow: Flow, subscript: Expr, position: Sequence[Expr], sizes: Sequence[Expr], facts: Facts):
        self._facts, self._sizes = facts, sizes
        self._given = frozenset[Expr]().union(*(each.free for each in position))
        loops, change = renewed(by_serial(flow.scope))
        self._loops, self._flow = list(loops), changed(flow.marked(), change)
        self._equations = list(zip(map(change, items(subscript)), position, sizes, strict=True))
        # Whether each load meets the gradients of neighbouring elements side by side, as a matrix product needs.
        self.regular = True
        self._tight: set[Index] = set()
        while self._equations:
            self._equations.sort(key=lambda each: (len(self._unknown(each[0])), not isinstance(each[0], Index)))
            item, target, size = self._equations.pop(0)
            if not (self._vector if item.vector else self._scalar)(item, target, size):
                self._search(item, target, size)

    def total(self) -> Flow:
        flow = summed(self._loops, replace(self._flow, scope=self._given | set(self._loops)), self._facts, self._tight)
        return changed(flow, rewriter(self._proved))

    def _proved(self, node: Expr) -> Expr:
        if isinstance(node, Load) and not node.proved and not node.subscript.loads:
            return replace(node, proved=self._facts.prover.inside(node.subscript, node.tensor.shape) is TRUE)
        return node

    def _unknown(self, expr: Expr) -> list[Index]:
        return [index for index in self._loops if index in expr.free]

    @property
    def _around(self) -> list[Index]:
        return [*by_serial(self._given), *self._loops]

    def _assume(self, *tests: Expr) -> None:
        for test in tests:
            self._flow = self._flow if self._facts.prover.holds(test) else self._flow.under(test)

    def _inside(self, value: Expr, extent: Expr) -> Expr:
        if self._facts.shapes.spans(join(value), join(extent)):
            return TRUE
        if (
            isinstance(value, Index)
            and value.vector
            and value.extent in (apply("min", extent, each) for each in self._sizes)
        ):
            return TRUE
        match extent:
            case Apply(operation="max", operands=(count, floor), is_vector=False) if floor is ZERO:
                extent = count
        return self._facts.prover.inside(join(value), join(extent))

    def _assign(self, values: dict[Index, Expr], loops: Sequence[Index] = (), inside: bool = False) -> None:
        """Gives indices their values, in terms of new `loops`. With `inside`, they are known to be in range."""
        move = assigning(dict(values.items()))
        tests = {index: TRUE if inside else self._inside(value, move(index.extent)) for index, value in values.items()}
        doubted = [index for index, test in tests.items() if test is not TRUE]
        self._flow = changed(self._flow, lambda expr: move(unproved(expr, doubted)))
        self._equations = [(move(unproved(item, doubted)), *rest) for item, *rest in self._equations]  # type: ignore[misc]
        first = min(map(self._loops.index, values), default=len(self._loops))
        later = [move(unproved(index, doubted)) for index in self._loops[first:] if index not in values]
        self._loops[first:] = [*loops, *later]  # type: ignore[list-item]
        self._assume(*tests.values())

    def _search(self, item: Expr, target: Expr, size: Expr) -> None:
        self.regular &= not self._unknown(item)
        if not item.vector:
            self._assume(apply("eq", item, target))
        elif self._unknown(item):
            self._assume(
                self._inside(item, size), apply("eq", apply("ravel", item, size), apply("ravel", target, size))
            )
        else:
            self._assume(apply("same", item, target))

    # Scalars

    def _scalar(self, item: Expr, target: Expr, size: Expr) -> bool:
        match item:
            case Apply(operation="ravel", operands=(position, shape)) if self._spans(position, shape):
                self._assume(self._inside(target, apply("size", shape)))
                self._assign(self._parts(position, apply("unravel", target, shape)))
                return True
        unknown = self._unknown(item)
        parts = {index: linear(item, index) for index in unknown}
        slopes = {index: each[0] for index, each in parts.items() if each and index not in each[1].free}
        if ragged := [index for index in slopes if not index.extent.on_host]:
            return self._solve(ragged[-1], item, target)
        if len(unknown) == 1:
            if slopes:
                return self._solve(unknown[0], item, target)
            tests = apply("le", target, item), apply("le", item, target)
            if item.loads or not all(bounds(test, unknown[0], self._facts, self._around) for test in tests):
                return False
            self._assume(*tests)
            return True
        if len(unknown) != 2 or not slopes:
            return False
        if len(slopes) == 2:
            return self._pair(item, target, slopes)
        # As for a channel within its group, the other index may be left with a short run.
        (index,) = slopes
        other = next(each for each in unknown if each is not index)
        start = apply("le", assigning({index: ZERO})(item), target)
        is_bounded = not item.loads and bounds(start, other, self._facts, self._around)
        return bool(is_bounded) and self._solve(index, item, target)

    def _solve(self, index: Index, item: Expr, target: Expr) -> bool:
        parts = linear(item, index)
        assert parts is not None
        slope, rest = parts[0], collected(sub(target, parts[1]))
        if slope in (ONE, integer(-1)):
            self._assign({index: collected(mul(slope, rest))})
            return True
        self.regular = False
        value, loops = apply("floordiv", rest, slope), []
        if not self._is_nonzero(slope):
            if not index.extent.on_host:
                return False
            loops = [new_index(index.name, select(apply("eq", slope, ZERO), index.extent, ONE))]
        self._assume(apply("eq", sub(rest, mul(value, slope)), ZERO))
        self._assign({index: add(value, loops[0]) if loops else value}, loops)
        return True

    def _is_nonzero(self, slope: Expr) -> bool:
        return any(self._facts.positive(each, self._around) for each in (slope, collected(apply("neg", slope))))

    def _pair(self, item: Expr, target: Expr, slopes: dict[Index, Expr]) -> bool:
        """A window: `i * stride + u * dilation`. One loop is left, which is the shorter of the two."""
        if not all(map(self._is_nonzero, slopes.values())):
            return False
        rest = collected(sub(target, assigning(dict.fromkeys(slopes, ZERO))(item)))
        units = (ONE, integer(-1))

        def step(looped: Index, other: Index) -> Expr:
            """Of a window without gaps, only every `stride`th member can meet a given element."""
            stride = slopes[other]
            if stride in units or not self._facts.positive(stride, self._around):
                return ONE
            return select(apply("eq", slopes[looped], ONE), stride, ONE)

        def count(looped: Index, other: Index) -> Expr:
            size = step(looped, other)
            if self._facts.shapes.same(size, looped.extent):
                return ONE
            return looped.extent if size is ONE else ceildiv(looped.extent, size)

        def values(looped: Index, other: Index, turn: Expr) -> dict[Index, Expr]:
            size = step(looped, other)
            own = add(apply("mod", rest, size), mul(turn, size))
            if size is not ONE and slopes[looped] is ONE:
                return {looped: own, other: sub(apply("floordiv", rest, size), turn)}
            left = sub(rest, mul(own, slopes[looped]))
            quotient = collected(mul(left, slopes[other])) if slopes[other] in units else None
            return {looped: own, other: quotient or apply("floordiv", left, slopes[other])}

        a, b = slopes
        orders = [(b, a), (a, b)]
        orders = [each for each in orders if count(*each) is ONE or is_static(each[0].extent)][:1] or orders
        counts = [count(*each) for each in orders]
        length = apply("min", counts[0], counts[-1])
        loops = [] if length is ONE else [new_index(orders[0][0].name, length)]
        first, last = (values(*each, loops[0] if loops else ZERO) for each in (orders[0], orders[-1]))
        solved = {index: select(apply("le", counts[0], counts[-1]), first[index], last[index]) for index in slopes}
        self.regular &= all(slope in units for slope in slopes.values())
        if any(slopes[looped] is not ONE or step(looped, other) is ONE for looped, other in orders):
            reached = add(*(mul(solved[index], slopes[index]) for index in slopes))
            self._assume(TRUE if set(slopes.values()) <= set(units) else apply("eq", sub(reached, rest), ZERO))
        self._tight.update(loops)
        self._assign(solved, loops)
        return True

    # Vectors

    def _spans(self, position: Expr, shape: Expr) -> bool:
        return set(items(position)) <= set(self._loops) and self._facts.shapes.spans(position, shape)

    def _parts(self, position: Expr, value: Expr) -> dict[Index, Expr]:
        indices = [each for each in items(position) if isinstance(each, Index)]
        return dict(zip(indices, self._facts.shapes.cut(value, indices), strict=True))

    def _vector(self, item: Expr, target: Expr, size: Expr) -> bool:
        unknown = self._unknown(item)
        match item:
            case _ if not unknown or item.loads:
                return False
            case Index():
                self._assign({item: target})
                return True
            case Apply(operation="add" | "sub" as operation, operands=(a, b)):
                # Of a window's two indices, the outer one is solved for.
                if isinstance(target, Apply) and target.operation == operation and target.operands[1] is b:
                    return self._vector(a, target.operands[0], size)
                if unknown[0] in a.free - b.free:
                    return self._vector(a, apply("sub" if operation == "add" else "add", target, b), size)
                if unknown[0] in b.free - a.free:
                    return self._vector(b, sub(target, a) if operation == "add" else sub(a, target), size)
            case Apply(operation="take", operands=(vector, order)) if self._facts.prover.is_permutation(order):
                if self._facts.prover.equal(rank(vector), rank(order)):
                    return self._vector(vector, apply("take", target, apply("inverse", order)), size)
            case Apply(operation="align", operands=(position, shape)):
                return self._broadcast(position, shape, target)
            case Apply(operation="unravel", operands=(ordinal, shape)) if self._counts_within(ordinal, shape):
                self._assume(self._inside(target, shape))
                self._equations.append((ordinal, apply("ravel", target, shape), apply("size", shape)))
                return True
            case Apply(operation="mul", operands=(a, b)) if a.on_host or b.on_host:
                return self._scaled(*((b, a) if a.on_host else (a, b)), target)
        return False

    def _counts_within(self, ordinal: Expr, shape: Expr) -> bool:
        match ordinal:
            case Apply(operation="ravel", operands=(position, box)) if self._spans(position, box):
                return self._facts.prover.at_most(apply("size", box), apply("size", shape))
        return self._inside(ordinal, apply("size", shape)) is TRUE

    def _broadcast(self, position: Expr, shape: Expr, target: Expr) -> bool:
        """An axis of size 1, or one that the tensor lacks, is summed over."""
        box = extents(position)
        if box is None or not self._spans(position, box):
            return False
        added = sub(rank(box), rank(shape))
        ones = apply("splat", ONE, rank(box))
        repeat = new_index("repeat", add(sub(box, join(apply("splat", ONE, added), shape)), ones))
        value = add(repeat, join(apply("splat", ZERO, added), target))
        self._assign(self._parts(position, value), [repeat], inside=True)
        return True

    def _scaled(self, vector: Expr, slopes: Expr, target: Expr) -> bool:
        ones = apply("splat", ONE, rank(slopes))
        match vector, slopes:
            case (
                Apply(operation="slice", operands=(Index() as index, _, stop)),
                Apply(operation="min", operands=(Apply(operation="sub", operands=(shape, one)), cap)),
            ) if _all_ones(one) and _all_ones(cap) and stop is rank(index) and self._absorbs(index.extent, shape):
                return self._broadcast(index, shape, target)
            case Index() as index, _:
                stands = sub(ones, apply("min", apply("abs", slopes), ones))
                repeat = new_index("repeat", add(ones, mul(stands, sub(index.extent, ones))))
                value = apply("floordiv", target, slopes)
                self.regular = False
                self._assume(apply("same", mul(value, slopes), target))
                self._assign({index: add(repeat, value)}, [repeat])
                return True
        return False

    def _absorbs(self, box: Expr, shape: Expr) -> bool:
        return self._facts.shapes.same(apply("broadcast", box, shape), box)


def _all_ones(vector: Expr) -> bool:
    return isinstance(vector, Apply) and vector.operation == "splat" and vector.operands[0] is ONE
