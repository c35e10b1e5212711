"""Takes values as the kind of operand that their place calls for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opkiln.diagnostics import Span
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.coverage import Access
from opkiln.frontend.semantics.mistakes import MAX_VECTOR, Cascade, Code, Exhausted, Mistake
from opkiln.frontend.semantics.promotion import adapt, as_int, expect, firm, floating, is_truth, typed
from opkiln.frontend.semantics.values import POISON, WHOLE, Loose, Number, Value, View, unexpected
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.conditions import conjuncts
from opkiln.ir.expressions import FALSE, TRUE, Expr
from opkiln.ir.types import INT, TRUTH


@contextmanager
def at(span: Span) -> Iterator[None]:
    """Points an error from inside at `span`, unless it has a place of its own."""
    try:
        yield
    except Mistake as mistake:
        mistake.span = mistake.span or span
        raise


def evaluate_all(cx: Context, nodes: Sequence[tree.Expr]) -> list[Value]:
    """The values of expressions. Each one's errors are reported before any stops the work."""
    values = [cx.evaluate(node) for node in nodes]
    if POISON in values:
        raise Cascade
    return values


def element_of(cx: Context, view: View, subscript: Expr, span: Span, proved: bool) -> Number:
    """The widened element of a tensor."""
    if view.present is FALSE:
        return adapt(build.ZERO, view.tensor.type.wide)
    if view.tensor.role != "input" and not cx.inlined:
        cx.events.append(Access(view.tensor, None if subscript is WHOLE else subscript, cx.path, span))
    if view.loose:
        type_, holder = view.loose
        return typed(type_, lambda to: adapt(build.widen(build.load(holder(to), subscript, proved)), to))
    return build.widen(build.load(view.tensor, subscript, proved), build.quantization(view.tensor))


def check_present(cx: Context, view: View) -> None:
    if view.present is TRUE or cx.inlined or cx.dead:
        return
    if not any((view.present, True) in conjuncts(condition) for condition in (*cx.required, *cx.path)):
        hint = f"give a value for its absence with ??, or read it under `if present({view.name})`"
        raise Mistake(Code.OPTIONAL, f"{view.name} is optional, so it may not be there to read", hint)


def whole(cx: Context, view: View, span: Span) -> Number:
    """A tensor that is used without a subscript."""
    if view.shape is build.EMPTY:
        return element_of(cx, view, build.EMPTY, span, proved=True)
    if cx.parallel is not None:
        message = f"{view.name} is a tensor, but a block works on elements"
        raise Mistake(
            Code.WRONG_KIND, message, f"give it a subscript; {view.declaration}" if view.declaration else None
        )
    cx.frame.views[view.tensor] = view
    return element_of(cx, view, WHOLE, span, proved=True)


def operand(cx: Context, value: Value, span: Span) -> Number:
    """A scalar, a vector or a whole tensor."""
    with at(span):
        if isinstance(value, View):
            check_present(cx, value)
            return whole(cx, value, span)
        if isinstance(value, tuple):
            return joined([integer(cx, item, span, "an element of a vector") for item in value])
        if isinstance(value, Expr | Loose):
            return value
        raise unexpected(value, "a value")


def scalar(cx: Context, value: Value, span: Span) -> Number:
    found = operand(cx, value, span)
    if isinstance(found, Expr) and found.vector:
        raise unexpected(value, "a single value", span)
    return found


def integer(cx: Context, value: Value, span: Span, what: str) -> Expr:
    with at(span):
        found = as_int(cx, scalar(cx, value, span), what)
    if WHOLE in found.free:
        raise unexpected(found, "an integer", span)
    return found


def vector(cx: Context, value: Value, span: Span) -> Expr:
    found = operand(cx, value, span) if isinstance(value, tuple) else value
    if not (isinstance(found, Expr) and found.vector and found.type == INT):
        raise unexpected(value, "a vector of integers", span)
    return found


def condition(cx: Context, value: Value, span: Span) -> Expr:
    found = operand(cx, value, span)
    with at(span):
        if isinstance(found, Expr) and found.vector:
            raise Mistake(Code.WRONG_KIND, "expected a condition, but this is a vector", "use all(...) or any(...)")
        expect(cx, found, is_truth, "a condition must be a bool", "compare it, as in v != 0")
    return build.convert(firm(found), TRUTH)


def on_host(cx: Context, expr: Expr, span: Span, what: str) -> Expr:
    """Checks that a step can compute `expr`."""
    if cx.planned(expr):
        return expr
    source = "a tensor's contents" if expr.loads else "a loop index" if expr.free else "a repeat's counter"
    hint = "it may use shapes, parameters and dims"
    raise Mistake(Code.NOT_ON_HOST, f"{what} must be known before the op runs, but depends on {source}", hint, span)


def joined(items: Sequence[Expr]) -> Expr:
    found = build.join(*items)
    if len(build.items(found)) > MAX_VECTOR:
        raise Exhausted(f"a vector has more than {MAX_VECTOR} items")
    return found


def spread(shape: Expr) -> Expr:
    """A vector with each part whose length is a constant written out, so that axes line up one to one."""
    parts: list[Expr] = []
    for item in build.items(shape):
        scalars = build.elements(item) if item.vector else None
        parts += [item] if scalars is None else scalars
    return joined(parts)


def gathered(cx: Context, nodes: Sequence[tree.Expr | tree.Starred], what: str) -> Expr:
    """The vector that `a, *b, c` spells."""
    values = evaluate_all(cx, [node.value if isinstance(node, tree.Starred) else node for node in nodes])
    items = []
    for node, value in zip(nodes, values, strict=True):
        if isinstance(node, tree.Starred):
            items.append(vector(cx, value, node.value.span))
        elif isinstance(value, Expr) and value.vector:
            message = f"{what} must be an integer, but this is a vector"
            raise Mistake(Code.WRONG_KIND, message, f"spread it with a star: *{node.span.text}", node.span)
        else:
            items.append(integer(cx, value, node.span, what))
    return joined(items)


def lifted(value: Number, change: Callable[[Expr], Expr]) -> Number:
    """Applies `change` to a value, which stays loose if it was."""
    return typed(value.type, lambda to: change(value.at(floating(to)))) if isinstance(value, Loose) else change(value)
