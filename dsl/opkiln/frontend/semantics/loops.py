"""Loop headers, and the expressions that have them: reductions, folds and comprehensions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import operands
from opkiln.frontend.semantics.arithmetic import choose, compute
from opkiln.frontend.semantics.context import Context, Meaning, place
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake, did_you_mean
from opkiln.frontend.semantics.promotion import adapt, common_type, firm, floating, lengthened, operand_type, typed
from opkiln.frontend.semantics.values import OPEN, POISON, WHOLE, Number, Scope, Value, closed, unexpected
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply, trip_count, unravelled
from opkiln.ir.expressions import (
    TRUE,
    Accumulator,
    Comprehension,
    Const,
    Expr,
    Index,
    Reduce,
    State,
    fold_of,
    integer,
    new_accumulator,
    new_index,
)
from opkiln.ir.types import INT, TRUTH, Scalar, Type, derive

REDUCTIONS = ("sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "all", "count", "fold")


def progression(cx: Context, domain: tree.Expr | tree.Range) -> tuple[Expr, Expr, Expr]:
    """The start, step and count of `N` or `lo..hi by s`."""
    ends = [domain.low, domain.high, domain.step] if isinstance(domain, tree.Range) else [None, domain, None]
    given = [end for end in ends if end is not None]
    values = dict(zip(map(id, given), operands.evaluate_all(cx, given), strict=True))
    if isinstance(value := values.get(id(domain)), Expr) and value.vector:
        message = "this is a group of axes, so its index needs a star"
        raise Mistake(Code.WRONG_KIND, message, f"write *i in {domain.span.text}", domain.span)
    low, high, step = (
        operands.integer(cx, values[id(end)], end.span, "a loop's bound") if end else default
        for end, default in zip(ends, (ZERO, ZERO, ONE), strict=True)
    )
    backwards = isinstance(step, Const) and int(step.value) < 0
    distance = cx.facts.simplified(build.sub(low, high) if backwards else build.sub(high, low))
    stride = apply("neg", step) if backwards else step
    if cx.planned(stride):
        cx.require(apply("lt", ZERO, stride), f"the step of {domain.span.text} is ", step, ", but must be positive")
    count = distance if stride is ONE else ceildiv(distance, stride)
    return low, step, count if cx.facts.natural(count) else apply("max", count, ZERO)


def ceildiv(a: Expr, b: Expr) -> Expr:
    return apply("neg", apply("floordiv", apply("neg", a), b))


def bind_loops(cx: Context, loops: Sequence[tree.Loop]) -> tuple[list[Index], list[Value]]:
    """Brings loop variables into the current scope. Gives their indices, and each one's value or poison."""
    indices: list[Index] = []
    values: list[Value] = []
    for loop in loops:
        name = loop.index.text
        value: Value = POISON
        with cx.recovering(loop.domain.span):
            if loop.starred:
                group = _group(cx, loop)
                indices += group
                value = build.join(*group)
            else:
                start, step, count = progression(cx, loop.domain)
                indices.append(new_index(name, count))
                value = build.add(start, build.mul(indices[-1], step))
        cx.bind(loop.index, f"{'*' if loop.starred else ''}{name} in {loop.domain.span.text}", value)
        values.append(value)
        cx.places.update({index.serial: place(loop.domain.span) for index in indices if index.serial not in cx.places})
    return indices, values


def _group(cx: Context, loop: tree.Loop) -> list[Index]:
    span = loop.domain.span
    if isinstance(loop.domain, tree.Range):
        raise Mistake(Code.WRONG_KIND, "a starred index runs over a shape, not a range", "drop the star")
    shape = operands.vector(cx, cx.evaluate(loop.domain), span)
    sizes = []
    for size in build.items(operands.spread(shape)):
        if size.vector:
            operands.on_host(cx, size, span, "a group's shape")
        zero = apply("splat", ZERO, build.rank(size)) if size.vector else ZERO
        sizes.append(size if cx.facts.natural(size) else apply("max", size, zero))
    stem = loop.index.text
    return [new_index(stem if len(sizes) == 1 else f"{stem}{axis}", size) for axis, size in enumerate(sizes)]


def _filter(cx: Context, node: tree.Expr | None) -> Expr | None:
    if node is None:
        return TRUE
    with cx.recovering(node.span):
        return operands.condition(cx, cx.evaluate(node), node.span)
    return None


def reduction(cx: Context, node: tree.Reduction) -> Value:
    kind = node.function.text
    if kind not in REDUCTIONS:
        hint = did_you_mean(kind, REDUCTIONS) or f"the reductions are {', '.join(REDUCTIONS)}"
        cx.report(Mistake(Code.UNKNOWN_NAME, f"{kind} is not a reduction", hint), node.function.span)
    elif (kind == "fold") != (node.state is not None):
        hint = "write fold(step for k in N with acc = start)"
        raise Mistake(Code.ARGUMENTS, "a fold, and no other reduction, has a state after `with`", hint)
    cx.note(node.function, Meaning(None, f"built-in reduction {kind}"))
    start = cx.evaluate(node.state.value) if node.state else None
    with cx.nested():
        indices, values = bind_loops(cx, node.loops)
        if node.state and start is not None:
            return _fold(cx, node, node.state, start, indices, POISON in values)
        condition = _filter(cx, node.condition)
        with cx.assuming(condition or TRUE):
            element = cx.evaluate(node.element)
            if condition is None or POISON in values or kind not in REDUCTIONS:
                raise Cascade
            term = operands.scalar(cx, element, node.element.span)
    if kind in ("argmax", "argmin"):
        return _position(cx, kind, indices, [each for each in values if isinstance(each, Expr)], term, condition)
    return reduced(cx, kind, indices, term, condition, node.element.span)


def reduced(cx: Context, kind: str, indices: Sequence[Index], term: Number, condition: Expr, span: Span) -> Number:
    """Any reduction but `argmax`, `argmin` and `fold`."""
    # A called op's group can turn out to have no axes, and then has one term.
    over = tuple(indices) or (new_index("once", ONE),)
    if kind in ("any", "all", "count"):
        truth = operands.condition(cx, term, span)
        if kind == "count":
            return _count(over, apply("and", condition, truth))
        return Reduce(TRUTH, "any" if kind == "any" else "all", over, truth, condition)
    with operands.at(span):
        type_ = operand_type(cx, kind, "number", term)
    if kind == "mean":
        total = typed(derive(_averaged, type_), lambda to: Reduce(to, "sum", over, adapt(term, to), condition))
        return compute(cx, "div", total, _count(over, condition))
    type_ = derive(lengthened, type_) if kind in ("sum", "prod") else type_
    return typed(type_, lambda to: Reduce(to, kind, over, adapt(term, to), condition))  # type: ignore[arg-type]


def _averaged(term: Scalar) -> Scalar:
    """Integers add up exactly, but for those of 64 bits, whose sum could wrap."""
    return OPEN if term.kind == "integer" and term.bits == 64 else lengthened(term)


def _independent(indices: Sequence[Index]) -> bool:
    return not any(index.extent.free.intersection(indices) for index in indices)


def _count(indices: tuple[Index, ...], condition: Expr) -> Expr:
    if condition is TRUE and _independent(indices):
        return reduce(build.mul, map(trip_count, indices))
    return Reduce(INT, "sum", indices, ONE, condition)


def _flattened(indices: Sequence[Index]) -> tuple[Index, dict[Expr, Expr]]:
    """One scalar index that runs through all the others in order, and their values in terms of it."""
    if len(indices) == 1 and not indices[0].vector:
        return indices[0], {}
    if not _independent(indices):
        hint = "loop over the full range, and filter with `if`"
        raise Mistake(Code.SHAPE, "these loops run as one, so no range may depend on another's index", hint)
    flat = new_index(
        "".join(index.name for index in indices) or "once", reduce(build.mul, [ONE, *map(trip_count, indices)])
    )
    return flat, unravelled(indices, flat)


def _position(cx: Context, kind: str, indices: list[Index], values: list[Expr], term: Number, test: Expr) -> Value:
    flat, parts = _flattened(indices)
    compared = adapt(term, closed(operand_type(cx, kind, "number", term)))
    compared, test = build.substitute(compared, parts), build.substitute(test, parts)
    found = Reduce(INT, "argmax" if kind == "argmax" else "argmin", (flat,), compared, test)

    def result(value: Expr) -> Expr:
        if value is flat:
            return found
        nothing = apply("splat", integer(-1), build.rank(value)) if value.vector else integer(-1)
        chosen = build.substitute(build.substitute(value, parts), {flat: found})
        return build.select(apply("lt", found, ZERO), nothing, chosen)

    return result(values[0]) if len(values) == 1 else tuple(map(result, values))


def _fold(
    cx: Context, node: tree.Reduction, state: tree.Let, start: Value, indices: list[Index], broken: bool
) -> Value:
    if broken or start is POISON:
        for name in state.names:
            cx.bind(name, name.text, POISON)
        cx.evaluate(node.element)
        raise Cascade
    is_tuple, is_whole = isinstance(start, tuple) or len(state.names) > 1, len(state.names) == 1
    count = len(start) if isinstance(start, tuple) and is_whole else len(state.names)
    firsts = _scalars(cx, start, count if is_tuple else None, state.value.span)
    names = (
        [f"{state.names[0].text}_{n}" for n in range(count)] if is_tuple and is_whole else [n.text for n in state.names]
    )
    types = [first.type for first in firsts]
    # A state has the type in which its start and its step meet, which in turn depends on the states' types.
    for _ in range(3 + count):
        accumulators = [new_accumulator(name, type_) for name, type_ in zip(names, types, strict=True)]
        running = [typed(each.type, partial(_retyped, each)) for each in accumulators]
        with cx.changed(scope=Scope(cx.scope)):
            for name, value in zip(state.names, [tuple(running)] if is_tuple and is_whole else running, strict=True):
                cx.bind(name, name.text if isinstance(value, tuple) else f"{name.text}: {closed(value.type)}", value)
            condition = _filter(cx, node.condition)
            with cx.assuming(condition or TRUE):
                steps = _scalars(cx, cx.evaluate(node.element), count if is_tuple else None, node.element.span)
        if condition is None:
            raise Cascade
        types = [common_type(cx, old, step) for old, step in zip(running, steps, strict=True)]
        if types == [each.type for each in accumulators]:
            break
    flat, parts = _flattened(indices)
    taken = [choose(cx, condition or TRUE, step, old) for step, old in zip(steps, running, strict=True)]
    numbers = {each.serial: number for number, each in enumerate(accumulators)}
    floats = [each for each in running if isinstance(each, Expr) and each.type.ever("float")]

    def fold(wanted: int, to: Type) -> Expr:
        # An open state has the precision of the others.
        precision = floating(common_type(None, *floats, *[Const(to, 0)] * to.ever("float")))
        own = [
            _retyped(each, to if n == wanted else closed(each.type, precision)) for n, each in enumerate(accumulators)
        ]
        needed, states = [wanted], []
        for number in needed:
            type_ = own[number].type
            value = adapt(taken[number], type_)
            # A comparison in the step may have taken an open state in another precision.
            used = {n: numbers[n.serial] for n in value.free if isinstance(n, Accumulator) and n.serial in numbers}
            value = build.substitute(value, parts | {n: build.convert(own[at], n.type) for n, at in used.items()})
            states.append(State(type_, own[number], adapt(firsts[number], type_), value))
            needed += sorted(set(used.values()) - set(needed))
        return fold_of(flat, states)

    results = tuple(typed(each.type, partial(fold, number)) for number, each in enumerate(accumulators))
    return results if is_tuple else results[0]


def _scalars(cx: Context, value: Value, count: int | None, span: Span) -> list[Number]:
    """A fold's states: `count` of them in a tuple, or else a single one."""
    if count is None:
        return [operands.scalar(cx, value, span)]
    parts = build.elements(value) if isinstance(value, Expr) and value.vector else value
    if not isinstance(parts, tuple) or not count:
        raise unexpected(value, f"a value for each of the fold's {count} states", span)
    if len(parts) != count:
        raise Mistake(Code.ARGUMENTS, f"this fold has {count} states, but this gives {len(parts)} values", span=span)
    return [operands.scalar(cx, each, span) for each in parts]


def _retyped(accumulator: Accumulator, to: Type) -> Accumulator:
    return Accumulator(to, accumulator.name, accumulator.serial)


def comprehension(cx: Context, node: tree.Comprehension) -> Expr:
    if len(node.loops) != 1 or node.loops[0].starred or node.condition is not None:
        raise Mistake(Code.SHAPE, "a comprehension has one plain index and no `if`", "write [e for d in n]")
    with cx.nested():
        indices, values = bind_loops(cx, node.loops)
        value = cx.evaluate(node.element)
        if POISON in values:
            raise Cascade
        element = firm(operands.scalar(cx, value, node.element.span))
    if element.type != TRUTH or WHOLE in element.free:
        element = operands.integer(cx, element, node.element.span, "an element of a vector")
    operands.on_host(cx, indices[0].extent, node.loops[0].domain.span, "a vector's length")
    found = Comprehension(element.type, indices[0], element)
    scalars = build.elements(found)
    return build.pack(*scalars) if scalars or (scalars is not None and element.type == INT) else found
