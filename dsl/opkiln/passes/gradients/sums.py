"""Sums a flow over some indices, in the forms that the passes and schedules make fast."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import reduce

from opkiln.ir.build import ONE, ZERO, add, all_of, apply, convert, join, mul, select, sub
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Apply, Convert, Expr, Index, Load, Named, Reduce, new_index, walk
from opkiln.ir.polynomials import collected
from opkiln.ir.types import INT, TRUTH
from opkiln.passes.analysis.cost import contractions, is_static
from opkiln.passes.editing import by_serial, unproved
from opkiln.passes.gradients.binding import Change, assigning
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.flows import Flow, guarded, is_zero
from opkiln.passes.gradients.ranges import bounds


class Spoiled(Named):
    """The test that a matrix product is NaN. Only then are its terms added one by one."""


def changed(flow: Flow, change: Change) -> Flow:
    plain = replace(flow, value=change(flow.value), tests=(), idle=change(flow.idle))
    return reduce(Flow.under, map(change, flow.tests), plain)


def summed(indices: Sequence[Index], flow: Flow, facts: Facts, tight: Container[Index] = ()) -> Flow:
    """Its tests that none of the indices reach stay outside the sum. The `tight` loops are as short as they can be."""
    is_plain = indices and all(index.extent.on_host for index in indices)
    match flow.value:
        case Apply(operation="neg", operands=(inner,)) | Convert(value=inner) if inner.type.always("float"):
            total = summed(indices, replace(flow, value=inner), facts, tight)
            return replace(total, value=flow.value.rebuilt(lambda _: total.value))
        # A sum that needs no other then shares its pass.
        case Apply(operation="mul" | "div" as operation) as node if is_plain and (parts := _steady_last(node, indices)):
            inner, same = parts
            total = summed(indices, replace(flow, value=inner), facts, tight)
            busy = apply("lt", ZERO, apply("size", join(*(index.extent for index in indices))))
            return replace(total, value=guarded([busy], apply(operation, total.value, same)))
    return _summed(indices, flow, facts, tight)


def _steady_last(node: Apply, indices: Sequence[Index]) -> tuple[Expr, Expr] | None:
    """The operands of a product or a quotient, if the indices reach only what may stand first."""
    a, b = node.operands
    orders = [(a, b), (b, a)] if node.operation == "mul" else [(a, b)]
    return next(((a, b) for a, b in orders if b.free.isdisjoint(indices) and not a.free.isdisjoint(indices)), None)


def _summed(indices: Sequence[Index], flow: Flow, facts: Facts, tight: Container[Index]) -> Flow:
    scope = flow.scope - set(indices)
    loops, flow = _narrowed(*_pinned(list(indices), flow, facts), facts, tight, evenly=True)
    total = _product(loops, flow, facts) if loops else flow.value
    if total is None and any(_is_search(test) and not test.free.isdisjoint(loops) for test in flow.tests):
        loops, flow = _rectangular(loops, flow, facts, steady=True)
    elif total is None:
        loops, flow = _narrowed(loops, flow, facts, tight, evenly=False)
    inner = tuple(test for test in flow.tests if not test.free.isdisjoint(loops))
    idle_inside = not flow.idle.free.isdisjoint(loops)
    if total is None:
        total = Reduce(flow.value.type, "sum", tuple(loops), flow.cleaned if idle_inside else flow.value, all_of(inner))
    outer = tuple(test for test in flow.tests if test not in inner)
    return Flow(total, scope, outer, is_zero(total) if inner or idle_inside else flow.idle)


def _pinned(loops: list[Index], flow: Flow, facts: Facts) -> tuple[list[Index], Flow]:
    """Drops each loop whose index must equal another value: the gradient of a scatter is a gather."""
    for test in filter(_is_search, flow.tests):
        for index, value in (test.children, test.children[::-1]):
            if index in loops and index not in value.free and not any(index in each.extent.free for each in loops):
                assert isinstance(index, Index)
                move = assigning({index: value})
                rest = replace(flow, tests=tuple(each for each in flow.tests if each is not test))
                rest = changed(rest, lambda expr: move(unproved(expr, [index])))  # noqa: B023
                inside = facts.prover.inside(join(value), join(index.extent))
                return _pinned([each for each in loops if each is not index], rest.under(inside), facts)
    return loops, flow


def _narrowed(
    loops: list[Index], flow: Flow, facts: Facts, tight: Container[Index], evenly: bool
) -> tuple[list[Index], Flow]:
    """Runs each loop only as far as the tests let it. `evenly` keeps to loops whose length the host knows."""
    around = [*by_serial(flow.scope), *loops]
    for place in reversed(range(len(loops))):
        index, inner = loops[place], set(loops[place:])
        if index.vector or index in tight or is_static(index.extent):
            continue
        found = {test: bounds(test, index, facts, around) for test in flow.tests if index in test.free}
        usable = {
            test: each
            for test, each in found.items()
            if each and not any(end.free & inner or end.loads for end in (*each.lows, *each.highs))
        }
        lows, highs = ([end for each in usable.values() for end in each[side]] for side in (0, 1))
        if evenly:
            spans = ((low, high, collected(add(sub(high, low), ONE))) for low in lows for high in highs)
            if (span := next((each for each in spans if each[2].on_host), None)) is None:
                continue
            low, high, count = span
            left = [apply("le", each, index) for each in (ZERO, *lows) if each is not low]
            left += [apply("le", index, each) for each in (sub(index.extent, ONE), *highs) if each is not high]
        elif lows or highs:
            low, high = _extreme("max", [*lows, ZERO], facts), _extreme("min", [*highs, sub(index.extent, ONE)], facts)
            count, left = collected(add(sub(high, low), ONE)), []
        else:
            continue
        loop = new_index(index.name, count if facts.prover.natural(count) else apply("max", count, ZERO))
        own = [] if count is ONE else [loop]
        move = assigning({index: add(low, loop) if own else low})
        tests = (*(test for test in flow.tests if test not in usable), *left)
        tests += tuple(other for each in usable.values() for other in each.others)
        doubted = [] if all(facts.prover.holds(move(test)) for test in left) else [index]
        flow = changed(replace(flow, tests=tests), lambda expr: move(unproved(expr, doubted)))  # noqa: B023
        flow = replace(flow, tests=tuple(test for test in flow.tests if not facts.prover.holds(test)))
        loops[place:] = [*own, *(move(unproved(each, doubted)) for each in loops[place + 1 :])]  # type: ignore[list-item]
    return loops, flow


def _extreme(kind: str, ends: list[Expr], facts: Facts) -> Expr:
    def wins(a: Expr, b: Expr) -> bool:
        return facts.prover.at_most(*((b, a) if kind == "max" else (a, b)))

    return reduce(lambda a, b: a if wins(a, b) else b if wins(b, a) else apply(kind, a, b), ends)


def in_tiles(node: Reduce, facts: Facts) -> Expr:
    """A sum as a matrix product if it is one. Any reduction over a product's results gets rows of one length."""
    flow = Flow(node.term, node.free | set(node.indices)).under(node.condition).marked()
    is_inner = node.kind == "sum" and all(not test.free.isdisjoint(node.indices) for test in flow.tests)
    if is_inner and (product := _product(list(node.indices), flow, facts)):
        return product
    rows = (each for each in walk(node.term) if isinstance(each, Load) and each.tensor.role == "temp")
    if not any(each.free >= flow.scope for each in rows):
        return node
    loops, flow = _rectangular(list(node.indices), flow, facts)
    return Reduce(node.type, node.kind, tuple(loops), flow.value, all_of(flow.tests))


def _rectangular(loops: list[Index], flow: Flow, facts: Facts, steady: bool = False) -> tuple[list[Index], Flow]:
    """Runs each loop as far as it ever goes, if `steady` in any turn of a `repeat`, and tests for its own end."""
    loops = list(loops)
    for place in range(len(loops)):
        index = loops[place]
        most = facts.bound(index.extent)
        most = facts.capacity(most) if most is not None and steady and not index.vector else most
        if most is not None and most is not index.extent:
            whole = new_index(index.name, most)
            move = assigning({index: whole})
            flow = changed(flow, lambda expr: move(unproved(expr, [index])))  # noqa: B023
            flow = flow.under(apply("lt", whole, index.extent))
            loops[place:] = [whole, *(move(unproved(each, [index])) for each in loops[place + 1 :])]  # type: ignore[list-item]
    return loops, flow


def _product(loops: list[Index], flow: Flow, facts: Facts) -> Expr | None:
    """The sum as one of `left * right` without a filter, if it is a matrix product."""
    loops, flow = _rectangular(loops, flow, facts)
    inner = [test for test in flow.tests if not test.free.isdisjoint(loops)]
    if not all(index.extent.on_host for index in loops) or any(map(_is_search, inner)):
        return None

    def outer(node: Expr) -> frozenset[Expr]:
        return node.free - set(loops)

    factors, scales = list[Expr](), list[tuple[str, Expr]]()
    waiting = [flow.value]
    while waiting:
        match bare(node := waiting.pop()):
            case _ if node.on_host:
                scales.append(("mul", node))
            case Apply(operation="div", operands=(a, b)) if b.on_host:
                scales.append(("div", b))
                waiting.append(a)
            case Apply(operation="mul", operands=(a, b)) if outer(node) == outer(flow.value):
                waiting += [b, a]
            case _:
                factors.append(node)
    reaches = list(dict.fromkeys(map(outer, factors)))
    sides = [reach for reach in reaches if not any(reach < other for other in reaches)]
    if len(sides) != 2 or not all(any(outer(test) <= side for side in sides) for test in inner):
        return None
    left = reduce(mul, (factor for factor in factors if outer(factor) <= sides[0]))
    right = reduce(mul, (factor for factor in factors if not outer(factor) <= sides[0]))
    # A test empties each factor that has all its indices, so that the other's 0 meets no NaN there.
    on_right = [test for test in inner if test.free <= right.free]
    on_left = [test for test in inner if test.free <= left.free or (test not in on_right and outer(test) <= sides[0])]
    on_right += [test for test in inner if test not in on_left and test not in on_right]
    total: Expr = Reduce(left.type, "sum", tuple(loops), mul(guarded(on_left, left), guarded(on_right, right)), TRUE)
    if total not in contractions(total):
        return None
    for operation, scale in scales:
        total = apply(operation, total, scale)
    if not flow.masks or set(on_left) == set(on_right):
        return total
    # A term that is left out may have made it NaN, by way of the factor that its test could not empty.
    spoiled = Spoiled(TRUTH, "spoiled", apply("isnan", total))
    again = new_index("again", convert(spoiled, INT))
    return select(spoiled, Reduce(total.type, "sum", (again, *loops), flow.cleaned, all_of(inner)), total)


def _is_search(test: Expr) -> bool:
    """Whether a test picks the few terms that belong to one element, as a scatter's does."""
    return isinstance(test, Apply) and test.operation == "eq" and all(
        each.type == INT and each.free for each in test.operands
    )  # fmt: skip
