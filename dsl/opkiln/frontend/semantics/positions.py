"""A store's subscript: that each point of the block has its own, and that it is inside the tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import races
from opkiln.frontend.semantics.context import Context, place
from opkiln.frontend.semantics.mistakes import Code, Mistake, axis_name
from opkiln.frontend.semantics.names import one_line
from opkiln.frontend.semantics.values import View
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Expr, Index, Reduce, integer, new_index, walk
from opkiln.ir.types import TRUTH

_FARTHEST = 1 << 31


@dataclass(frozen=True)
class Position:
    subscript: Expr
    indirect: bool = False
    # What a kernel must test, and its message.
    checks: tuple[tuple[Expr, str], ...] = ()


def checked(cx: Context, view: View, subscript: Expr, span: Span) -> Position:
    indices = cx.parallel or ()
    parts = [_shifted(cx, item) for item in build.items(subscript)]
    subscript = build.join(*(part or bare(item) for part, item in zip(parts, build.items(subscript), strict=True)))
    for index in indices:
        if index not in subscript.free:
            hint = f"add {index.name} to the subscript, or reduce over it instead"
            raise Mistake(Code.RACE, f"every value of {index.name} would store to the same element", hint)
    if None in parts and not cx.inlined and (unfixed := races.unfixed(subscript, subscript, indices, cx.facts)):
        raise _race(view, subscript, unfixed[0], cx)
    inside = cx.facts.inside(subscript, view.shape)
    busy = build.all_of(apply("lt", ZERO, apply("size", build.join(index.extent))) for index in indices)
    corners = _corners(cx, subscript, indices, busy)
    # Under an `if`, a position may be outside wherever nothing is stored to it.
    if corners and not (view.inout and len(cx.path) > cx.guarded and inside is not TRUE):
        if inside is not TRUE:
            _require_inside(cx, view, corners, busy, span)
        return Position(subscript)
    if not all(cx.planned(index.extent) for index in indices):
        hint = "loop over the full range, and store under an `if`"
        raise Mistake(Code.NOT_ON_HOST, "this store needs loops whose ranges are the same in every round", hint)
    if any(item.vector and item.loads and build.elements(item) is None for item in build.items(subscript)):
        raise Mistake(Code.RANK, "a position that comes from data must have a fixed number of axes", "list its items")
    where = f"{place(span)}: {one_line(span)}"
    checks = [(test, f"{where} overflows") for test in _without_wrapping(cx, subscript, indices, where)]
    if inside is not TRUE and not cx.facts.assuming(cx.path).holds(inside):
        checks.append((inside, f"{where} is outside {view.name}"))
    return Position(subscript, True, tuple(checks))


def _shifted(cx: Context, item: Expr) -> Expr | None:
    """An item as a parallel index plus a host value, if it is that or one of them."""
    item = bare(item)
    if item.on_host or isinstance(item, Index):
        return item
    match item:
        case Apply(operation="add", operands=(a, b)) if item.vector:
            for index, offset in ((bare(a), b), (bare(b), a)):
                if isinstance(index, Index) and offset.on_host:
                    return build.add(index, offset)
        case _ if not item.vector and not item.loads:
            for variable in item.free:
                offset = cx.facts.simplified(build.sub(item, variable)) if not variable.vector else item
                if isinstance(variable, Index) and offset.on_host:
                    return build.add(variable, offset)
    return None


def _race(view: View, subscript: Expr, index: Index, cx: Context) -> Mistake:
    parts = build.items(subscript)
    at = next(n for n, item in enumerate(parts) if index in item.free)
    name, item = index.name, races.exact(parts[at]) if not parts[at].vector else parts[at]
    message = f"two values of {name} may store to the same element of {view.name}, along {axis_name(parts, at)}"
    if not item.vector and cx.facts.slope(item, index).on_host and not item.loads:
        hint = f"one step of {name} must move the position further than the other indices can: `require` that"
    elif any(isinstance(node, Apply) and node.operation == "mod" and index in node.free for node in walk(item)):
        hint = f"`require` that {name} has no more values than the divisor of the %"
    else:
        hint = f"give {name} an axis of its own, or store in turn with `repeat {name} in ...`, or reduce over {name}"
    return Mistake(Code.RACE, message, hint)


def _corners(cx: Context, subscript: Expr, indices: Sequence[Index], busy: Expr) -> list[Expr] | None:
    """The first and the last corner of the box that a subscript runs over, if it moves evenly with each index."""

    def first(index: Expr) -> Expr:
        return apply("splat", ZERO, build.rank(index)) if index.vector else ZERO

    def last(index: Index) -> Expr:
        return build.sub(index.extent, apply("splat", ONE, build.rank(index)) if index.vector else ONE)

    ends: list[Sequence[Expr]] = []
    for item in build.items(subscript):
        if _shifted(cx, item) is not None:
            ends.append([build.substitute(item, {index: end(index) for index in indices}) for end in (first, last)])
            continue
        is_even = not item.vector and all(not n.vector and cx.facts.slope(item, n).on_host for n in item.free)
        if not is_even or (span := cx.facts.assuming([busy]).span(item)) is None:
            return None
        ends.append(span)
    return [build.join(*(each[side] for each in ends)) for side in (0, 1)]


def _require_inside(cx: Context, view: View, corners: list[Expr], busy: Expr, span: Span) -> None:
    """The host makes sure of the corners, so that the store needs no check as it runs."""
    facts = cx.facts.assuming([busy])
    inside = build.all_of(facts.inside(corner, view.shape) for corner in corners)
    if inside is FALSE and busy is TRUE and not cx.inlined:
        raise Mistake(Code.ALWAYS_FAILS, f"this store is outside {view.name}", view.declaration)
    claim = apply("or", apply("not", busy), inside)
    claim = apply(
        "or", apply("not", build.all_of(each for each in cx.path if each.on_host and not cx.planned(each))), claim
    )
    for counter, count in reversed(cx.facts.counters.items()):
        if any(each is counter for each in walk(claim)):
            index = new_index("round", count)
            claim = Reduce(TRUTH, "all", (index,), build.substitute(claim, {counter: index}), TRUE)
    where = f"{place(span)}: {one_line(span)} would be outside {view.name}, whose shape is "
    cx.require(claim, where, view.shape)


def _without_wrapping(cx: Context, subscript: Expr, indices: Sequence[Index], where: str) -> Iterator[Expr]:
    """Keeps 32-bit arithmetic from coming round to a position again. Gives the tests that only a kernel can make."""
    for part, on_ring in races.wrapping(subscript):
        steps = {n: cx.facts.slope(races.exact(part), n) for n in indices if n in part.free and not n.vector}
        steps = {index: step for index, step in steps.items() if cx.planned(step)}
        if not steps:
            continue
        reach = reduce(build.add, (build.mul(apply("abs", step), index.extent) for index, step in steps.items()))
        cx.require(apply("le", reach, integer(_FARTHEST)), f"{where} spans more than {_FARTHEST} positions")
        if on_ring:
            lowest: dict[Expr, Expr] = {
                index: build.select(apply("lt", step, ZERO), build.sub(index.extent, ONE), ZERO)
                for index, step in steps.items()
            }
            yield apply("le", build.substitute(part, lowest), part)
