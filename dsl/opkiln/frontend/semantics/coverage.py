"""Proves that every output element is written, and that no element is read before it is written."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opkiln.diagnostics import Span
from opkiln.frontend.semantics.mistakes import Code, Mistake, as_written, axis_name
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.conditions import conjuncts
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Index, Tensor, integer, walk
from opkiln.ir.prover import Prover

# From low up to high, for each item of a tensor's shape. A group counts as an axis of size 1, all or nothing.
Box = tuple[tuple[Expr, Expr], ...]
Conditions = tuple[tuple[Expr, bool], ...]
# For some axes: the axis, a step, and the remainder that a position has of that step.
Steps = tuple[tuple[int, int, int], ...]

_MOST_CASE_SPLITS = 8
_LONGEST_STEP = 64
_MOST_SEARCH_STEPS = 2000


@dataclass(frozen=True)
class Access:
    """A read or write, under the conditions of `path`. Without a subscript, it is of the whole tensor."""

    tensor: Tensor
    subscript: Expr | None
    path: tuple[Expr, ...]
    span: Span
    writes: bool = False


@dataclass(frozen=True)
class Iteration:
    counter: Expr
    count: Expr
    events: list[Event] = field(default_factory=list)


Event = Access | Iteration


class _Region(NamedTuple):
    tensor: Tensor
    box: Box
    conditions: Conditions
    # Where it holds only every so many elements of its box.
    steps: Steps = ()


def check_coverage(events: Sequence[Event], outputs: dict[Tensor, Span], facts: Prover) -> Iterator[Mistake]:
    regions: list[_Region] = []
    yield from _check_reads(events, regions, facts)
    for tensor, span in outputs.items():
        own = [region for region in regions if region.tensor is tensor]
        if not _Search(tensor).covered(own, _everything(tensor), (), facts):
            if any(access.tensor is tensor for access in _writes(events)):
                where, hint = _gap(tensor, own, facts)
                yield Mistake(Code.UNWRITTEN, f"some elements of {tensor.name} may never be written{where}", hint, span)
            else:
                yield Mistake(Code.UNWRITTEN, f"output {tensor.name} is never written", span=span)


def _gap(tensor: Tensor, regions: list[_Region], facts: Prover) -> tuple[str, str]:
    """Words for an axis that the regions fail to cover, and for what would mend that."""
    whole, sizes = _everything(tensor), build.items(tensor.shape)
    parts = walk(*(end for region in regions for bounds in region.box for end in bounds), tensor.shape)
    for division in (each for part in parts for each in walk(facts.definition(part))):
        match division:
            case Apply(operation="floordiv", operands=(size, by), is_vector=False) if division.on_host:
                size = size.children[0] if isinstance(size, Apply) and size.operation == "neg" else size
                divides = build.apply("eq", build.apply("mod", size, by), ZERO)
                needed = build.apply("and", facts.unproved(build.apply("lt", ZERO, by)), divides)
                if _Search(tensor).covered(regions, whole, (), facts.assuming([needed])):
                    remedy = f"add `require {as_written(needed)}`, or store the rest too"
                    break
    else:
        remedy = "store the rest too, whichever way each `if` goes, or `require` that there is none"
        remedy += f", or begin with `{tensor.name} = 0`"
    for axis, size in enumerate(sizes):
        along = [
            each._replace(box=(*whole[:axis], each.box[axis], *whole[axis + 1 :]), conditions=(), steps=steps)
            for each in regions
            for steps in [tuple(step for step in each.steps if step[0] == axis)]
        ]
        if regions and not size.vector and not _Search(tensor).covered(along, whole, (), facts):
            return f": the stores do not fill {axis_name(sizes, axis)}, of size {as_written(size)}", remedy
    return "", remedy


def _writes(events: Sequence[Event]) -> Iterator[Access]:
    for event in events:
        if isinstance(event, Iteration):
            yield from _writes(event.events)
        elif event.writes:
            yield event


def _check_reads(events: Sequence[Event], regions: list[_Region], facts: Prover) -> Iterator[Mistake]:
    """Checks the reads in order, and adds to `regions` what is written."""
    for event in events:
        if isinstance(event, Iteration):
            inner = facts.assuming([build.apply("lt", event.counter, event.count)])
            inner.counters[event.counter] = event.count
            each_time = _adjoined(_written([*event.events], inner), inner)
            earlier = [swept for region in each_time for swept in _swept(region, event.counter, event.counter, inner)]
            yield from _check_reads(event.events, regions + earlier, inner)
        elif not event.writes and FALSE not in event.path:
            own = [region for region in regions if region.tensor is event.tensor]
            box = touched(event.tensor, event.subscript, facts)
            search = _Search(event.tensor, _steps(event, facts) if any(each.steps for each in own) else ())
            if not search.covered(own, box, _conditions(event.path), facts.assuming(event.path)):
                hint = "a block reads what tensors held before it began; write it in an earlier statement"
                message = f"{event.tensor.name} {'may be' if own else 'is'} read here before it is written"
                yield Mistake(Code.READ_TOO_EARLY, message, hint, event.span)
                regions.append(_Region(event.tensor, box, ()))
        for region in _written([event], facts):
            _add(regions, region)


def _written(events: Sequence[Event], facts: Prover) -> list[_Region]:
    regions: list[_Region] = []
    for event in events:
        if isinstance(event, Iteration):
            for region in _adjoined(_written(event.events, facts), facts):
                regions += _swept(region, event.counter, event.count, facts)
        elif event.writes and (filled := _filled(event, facts)) is not None:
            _add(regions, filled)
    return regions


def _adjoined(regions: list[_Region], facts: Prover) -> list[_Region]:
    """With the regions that a round of a `repeat` writes one after another, as in `y[2 * t]` and `y[2 * t + 1]`."""
    found = list(regions)
    last = regions[0] if regions else None
    for region in regions[1:]:
        assert last is not None
        alike = region._replace(box=()) == last._replace(box=()) and not region.steps
        axes = [n for n, (p, q) in enumerate(zip(last.box, region.box, strict=False)) if p != q]
        if alike and len(axes) == 1 and facts.equal(last.box[axes[0]][1], region.box[axes[0]][0]):
            bounds = last.box[axes[0]][0], region.box[axes[0]][1]
            region = region._replace(box=(*region.box[: axes[0]], bounds, *region.box[axes[0] + 1 :]))
            found.append(region)
        last = region
    return found


def _add(regions: list[_Region], new: _Region) -> None:
    """Adds a region, and joins it with the same one from the other arm of an `if`."""
    while new.conditions:
        *shared, (last, holds) = new.conditions
        if (other := new._replace(conditions=(*shared, (last, not holds)))) not in regions:
            break
        regions.remove(other)
        new = new._replace(conditions=tuple(shared))
    # One that holds whatever the conditions leaves nothing to add, however many `if`s write the same box again.
    if new not in regions and new._replace(conditions=()) not in regions:
        regions.append(new)


def _conditions(path: Sequence[Expr]) -> Conditions:
    found: list[tuple[Expr, bool]] = []
    for condition in path:
        parts = list(conjuncts(condition))
        # Both arms of an `if` must speak of one condition, so `a and b` stays whole.
        found += parts if len(parts) == 1 else [(each, not holds) for each, holds in conjuncts(condition, False)]
    return tuple(found)


def _swept(region: _Region, counter: Expr, count: Expr, facts: Prover) -> list[_Region]:
    """What the first `count` rounds of a `repeat` write, if each writes `region`."""

    def varies(*exprs: Expr) -> bool:
        return any(node is counter for node in walk(*exprs))

    def at(expr: Expr, value: Expr) -> Expr:
        return build.substitute(expr, {counter: value})

    if varies(*(condition for condition, _ in region.conditions)):
        return []
    ends = [end for bounds in region.box for end in bounds]
    selects = (node for node in walk(*ends) if isinstance(node, Apply) and node.operation == "select" and varies(node))
    test = next((node.operands[0] for node in selects if not varies(node.operands[0])), None)
    if test is not None and len(region.conditions) < _MOST_CASE_SPLITS:
        # As in `y[L - 1 - t if reverse else t]`: each direction is swept on its own.
        cases = [
            region._replace(box=_given(region.box, [(test, h)]), conditions=(*region.conditions, (test, h)))
            for h in (True, False)
        ]
        return [swept for case in cases for swept in _swept(case, counter, count, facts)]
    moving = [axis for axis, bounds in enumerate(region.box) if varies(*bounds)]
    if not moving:
        return [region._replace(conditions=(*region.conditions, (build.apply("lt", ZERO, count), True)))]
    axis, following = moving[0], build.add(counter, ONE)
    low, high = region.box[axis]
    if len(moving) == 1 and facts.equal(at(low, following), high):
        bounds = at(low, ZERO), at(low, count)
    elif len(moving) == 1 and facts.equal(at(high, following), low):
        bounds = at(high, count), at(high, ZERO)
    else:
        return []
    return [region._replace(box=(*region.box[:axis], bounds, *region.box[axis + 1 :]))]


def _given(box: Box, conditions: Iterable[tuple[Expr, bool]]) -> Box:
    values = {condition: TRUE if holds else FALSE for condition, holds in conditions}
    return tuple((build.substitute(low, values), build.substitute(high, values)) for low, high in box)


def _everything(tensor: Tensor) -> Box:
    return tuple((ZERO, ONE if size.vector else size) for size in build.items(tensor.shape))


def _parts(tensor: Tensor, subscript: Expr | None) -> list[tuple[Expr, Expr]] | None:
    """Each item of the subscript with its size, if the two have one structure."""
    parts, sizes = build.items(subscript or build.EMPTY), build.items(tensor.shape)
    if [part.vector for part in parts] != [size.vector for size in sizes]:
        return None
    return list(zip(parts, sizes, strict=True))


def _filled(store: Access, facts: Prover) -> _Region | None:
    """The region that a store writes all of."""
    tensor, subscript, conditions = store.tensor, store.subscript, _conditions(store.path)
    if subscript is None or build.extents(subscript) is tensor.shape:
        return _Region(tensor, _everything(tensor), conditions)
    parts = _parts(tensor, subscript)
    if parts is None or any(p.vector and not (isinstance(p, Index) and p.extent is size) for p, size in parts):
        return None
    if sum(len(part.free) for part, _ in parts) > len(subscript.free):
        return None  # A diagonal.
    box, steps = list(touched(tensor, subscript, facts)), _steps(store, facts)
    for axis, (part, _) in enumerate(parts):
        slopes = {index: facts.slope(part, index) for index in part.free if not part.vector}
        if list(slopes.values()) not in ([], [ONE]):
            step = next((step for at, step, _ in steps if at == axis), 1)
            if (bounds := _run(part, slopes, step, facts)) is None:
                return None
            box[axis] = bounds
    return _Region(tensor, tuple(box), conditions, steps)


def _steps(access: Access, facts: Prover) -> Steps:
    """Those of a subscript's items, as `2 * d + 1` is odd."""
    parts = _parts(access.tensor, access.subscript) or ()
    found = ((axis, *facts.congruence(part)) for axis, (part, _) in enumerate(parts) if part.free and not part.vector)
    return tuple((axis, step, rest % step) for axis, step, rest in found if step > 1)


def _run(item: Expr, slopes: dict[Expr, Expr], step: int, facts: Prover) -> tuple[Expr, Expr] | None:
    """Bounds between which an item takes every `step`-th value, if its indices count as the digits of a number do."""
    low, length = build.substitute(item, dict.fromkeys(slopes, ZERO)), build.add(ZERO, integer(step))
    waiting = {index: slope for index, slope in slopes.items() if isinstance(index, Index)}
    while waiting:
        digits = (
            (n, sign) for n in waiting for sign in (1, -1) if facts.equal(waiting[n], build.mul(length, integer(sign)))
        )
        index, sign = next(digits, (None, 0))
        if index is None:
            return None
        if sign < 0:
            low = build.sub(low, build.mul(length, build.sub(index.extent, ONE)))
        length = build.mul(length, index.extent)
        del waiting[index]
    return build.sub(low, integer(step - 1)), build.add(low, length)


def touched(tensor: Tensor, subscript: Expr | None, facts: Prover) -> Box:
    """A box that holds every element that a subscript reaches."""
    parts = _parts(tensor, subscript)
    if parts is None:
        return _everything(tensor)
    spans = ((ZERO, ZERO) if part.vector else facts.span(part) for part, _ in parts)
    return tuple(
        (span[0], build.add(span[1], ONE)) if span else (ZERO, size)
        for span, (_, size) in zip(spans, parts, strict=True)
    )


def _joined(boxes: list[Box]) -> list[Box]:
    """Makes one box of neighbours with constant ends, since a table may be written an element at a time."""
    for axis in reversed(range(len(boxes[0]) if len(boxes) > 1 else 0)):
        others: list[Box] = []
        runs: list[tuple[int, int, Box]] = []
        for box in boxes:
            match box[axis]:
                case Const(value=int(low)), Const(value=int(high)) if low <= high:
                    runs.append((low, high, box[:axis] + box[axis + 1 :]))
                case _:
                    others.append(box)
        starts: dict[tuple[int, Box], int] = {}
        for low, high, rest in sorted(runs, key=lambda run: run[:2]):
            start = starts.pop((low, rest), low)
            starts[high, rest] = min(start, starts.get((high, rest), start))
        joined = ((*rest[:axis], (integer(low), integer(high)), *rest[axis:]) for (high, rest), low in starts.items())
        boxes = [*others, *joined]
    return boxes


def _at_remainder(regions: list[_Region], axis: int, rest: int) -> list[_Region]:
    return [
        region._replace(steps=tuple(step for step in region.steps if step[0] != axis))
        for region in regions
        if all(rest % step == own for at, step, own in region.steps if at == axis)
    ]


class _Search:
    """Looks for regions that tile a box."""

    def __init__(self, tensor: Tensor, wanted: Steps = ()) -> None:
        """Only the elements at the `wanted` steps matter."""
        self.wanted = wanted
        self.whole = _everything(tensor)
        self.steps_left = _MOST_SEARCH_STEPS

    def covered(self, regions: list[_Region], box: Box, known: Conditions, facts: Prover, splits: int = 0) -> bool:
        if stepping := [step for region in regions for step in region.steps]:
            # The positions that have one remainder are a case of their own, in which no region has gaps.
            axis = stepping[0][0]
            period = math.lcm(*(step for at, step, _ in stepping if at == axis))
            return period <= _LONGEST_STEP and all(
                self.covered(_at_remainder(regions, axis, rest), box, known, facts, splits)
                for rest in range(period)
                if all((rest - own) % math.gcd(step, period) == 0 for at, step, own in self.wanted if at == axis)
            )
        given = set(known) | {part for each, holds in known for part in conjuncts(each, holds)}

        if any((condition, not holds) in given for condition, holds in given):
            return True
        box = _given(box, given)

        def decided(condition: Expr, holds: bool) -> bool:
            parts = conjuncts(condition, holds)
            return (condition, holds) in given or all(p in given or (p[1] and facts.holds(p[0])) for p in parts)

        possible = [each for each in regions if not any(decided(c, not holds) for c, holds in each.conditions)]
        pending = [[c for c, holds in each.conditions if not decided(c, holds)] for each in possible]
        certain = [each.box for each, left in zip(possible, pending, strict=True) if not left]
        if self.whole in certain or self._tiled(_joined(certain), box, 0, facts):
            return True
        split = next((left[0] for left in pending if left), None)
        if split is None or splits == _MOST_CASE_SPLITS:
            return False
        cases = ((True, split), (False, build.apply("not", split)))
        return all(
            self.covered(possible, box, (*known, (split, holds)), facts.assuming([case]), splits + 1)
            for holds, case in cases
        )

    def _tiled(self, boxes: list[Box], box: Box, axis: int, facts: Prover) -> bool:
        if axis == len(box):
            return bool(boxes)
        (start, stop), (_, size) = box[axis], self.whole[axis]
        ends = list(dict.fromkeys(each[axis][1] for each in boxes))
        reached = [start]
        for cursor in reached:
            self.steps_left -= 1
            if facts.at_most(stop, cursor) or facts.at_most(size, cursor):
                return True
            begun = [each for each in boxes if facts.at_most(each[axis][0], cursor) or each[axis][0] is ZERO]
            for end in (end for end in ends if end not in reached and self.steps_left > 0):
                if self._tiled([each for each in begun if facts.at_most(end, each[axis][1])], box, axis + 1, facts):
                    reached.append(end)
        return False
