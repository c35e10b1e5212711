"""Puts scales and zero points in place, once a body has had its say on them.

While a body is checked, a temp's scale and zero point are `Attribute`s, as an argument's are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import tensors
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.ir import build
from opkiln.ir.build import apply
from opkiln.ir.expressions import FALSE, TRUE, Apply, Attribute, Const, Expr, Tensor, walk
from opkiln.ir.program import Block, Declare, Default, Define, Require, Statement, Step, Store


def resolver(cx: Context) -> Callable[[Expr], Expr]:
    """A function that replaces the attributes of temps by their values."""
    pending = {attribute for tensor in cx.temps for attribute in tensors.attributes(tensor.name)}
    active: set[Expr] = set()

    def rule(node: Expr) -> Expr:
        if not (isinstance(node, Attribute) and node in pending):
            return node
        if node in active:
            raise Mistake(Code.CYCLE, f"the {node.name} of {node.tensor} is defined in terms of itself")
        active.add(node)
        return resolve(cx.quantization[node][0])

    resolve = build.rewriter(rule)
    return resolve if pending else lambda expr: expr


def settle(cx: Context, outputs: tuple[Tensor, ...], span: Span) -> tuple[tuple[Step, ...], tuple[Statement, ...]]:
    """The steps, with a `Declare` for each output, and the body."""
    with cx.recovering(span):
        resolve = resolver(cx)
        for tensor, when, where in cx.quantized_temps:
            with cx.recovering(where):
                scale = resolve(tensors.attributes(tensor.name)[0])
                unused = apply("not", apply("and", when, tensors.is_quantized(tensor.type)))
                message = f"{tensor.name} is quantized, but no input, out_scale or `.scale =` gives it a positive scale"
                cx.require(apply("or", unused, _positive(scale)), message, last=True)
        steps = [_step(step, resolve) for step in (*cx.steps, *cx.last_steps)]
        return _with_outputs(cx, steps, outputs, resolve), _body(cx.body, resolve)
    return (), ()


def _positive(scale: Expr) -> Expr:
    match scale:
        case Const(value=value):
            return TRUE if float(value) > 0 else FALSE
        case Apply(operation="select", operands=(test, a, b)):
            return build.select(test, _positive(a), _positive(b))
    return TRUE if isinstance(scale, Attribute) else apply("lt", tensors.NO_SCALE, scale)


def _with_outputs(
    cx: Context, steps: list[Step], outputs: tuple[Tensor, ...], resolve: Callable[[Expr], Expr]
) -> tuple[Step, ...]:
    undeclared = {tensor.name for tensor in outputs if tensor.type.ever("quantized")}

    def waits(*exprs: Expr) -> bool:
        return bool(undeclared) and any(isinstance(n, Attribute) and n.tensor in undeclared for n in walk(*exprs))

    late = [step for step in steps if waits(*_expressions(step))]
    ordered = [step for step in steps if not waits(*_expressions(step))]
    if not all(isinstance(step, Require) for step in late):
        raise Mistake(Code.CYCLE, "a size cannot depend on an output's scale or zero point")
    for tensor in outputs:
        pair = tensors.attributes(tensor.name) if tensor.type.ever("quantized") else ()
        ordered.append(Declare(tensor, tuple(resolve(cx.quantization[each][0]) for each in pair)))
        if waits(*_expressions(ordered[-1])):
            raise Mistake(Code.CYCLE, f"the quantization of {tensor.name} depends on itself, or on a later output's")
        undeclared.discard(tensor.name)
    return (*ordered, *late)


def _expressions(step: Step) -> Iterable[Expr]:
    match step:
        case Require():
            return step.condition, *(part for part in step.message if isinstance(part, Expr))
        case Declare():
            return step.tensor.shape, *step.quantization
    return (step.value,)


def _step(step: Step, resolve: Callable[[Expr], Expr]) -> Step:
    if isinstance(step, Require):
        message = tuple(resolve(part) if isinstance(part, Expr) else part for part in step.message)
        return replace(step, condition=resolve(step.condition), message=message)
    return replace(step, value=resolve(step.value)) if isinstance(step, Define | Default) else step


def _body(body: Iterable[Statement], resolve: Callable[[Expr], Expr]) -> tuple[Statement, ...]:
    def settled(store: Store) -> Store:
        return replace(store, subscript=resolve(store.subscript), value=resolve(store.value))

    return tuple(
        replace(each, stores=tuple(map(settled, each.stores)), when=resolve(each.when))
        if isinstance(each, Block)
        else replace(each, body=_body(each.body, resolve))
        for each in body
    )
