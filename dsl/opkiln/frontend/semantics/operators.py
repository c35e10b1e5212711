"""Checks one op, from its type variables to its laws, and assembles its IR."""

from __future__ import annotations

import math
from dataclasses import replace

from opkiln.frontend.semantics import declarations, names, operands, quantization, reach, statements, tensors
from opkiln.frontend.semantics.context import Context, place
from opkiln.frontend.semantics.coverage import check_coverage
from opkiln.frontend.semantics.examples import example
from opkiln.frontend.semantics.loops import reduced
from opkiln.frontend.semantics.mistakes import MAX_INSTANTIATIONS, Code, Exhausted, Mistake
from opkiln.frontend.semantics.promotion import firm
from opkiln.frontend.semantics.signature import Signature
from opkiln.frontend.semantics.values import POISON, WHOLE, Value, View
from opkiln.frontend.syntax import tree
from opkiln.ir.expressions import FALSE, TRUE, Expr, Tensor
from opkiln.ir.program import Law, Op
from opkiln.ir.types import Type, TypeVariable, variable


def check_op(cx: Context, node: tree.OpDef) -> Op:
    """The op without its laws and examples. It is only of use if `cx` has not failed."""
    cx.names.update(each.name.text for each in node.type_variables)
    cx.names.update(each.name.text for each in (*node.parameters, *node.outputs))
    variables = _type_variables(cx, node)
    defaults = _type_defaults(cx, node, variables)
    parameters = Signature(cx, node).bind()

    def output(declared: tree.Parameter, type_: Type, shape: Expr) -> View:
        tensor = Tensor(declared.name.text, type_, shape, "output")
        tensors.inherit_quantization(cx, tensor)
        return View(tensor.name, tensor, shape, writable=True)

    if not node.outputs and not any(each.inout for each in node.parameters):
        hint = "name one, as in -> (y: T[N]), or put inout before a tensor that the op updates"
        cx.report(Mistake(Code.UNWRITTEN, f"{node.name.text} has no outputs", hint), node.name.span)
    views = zip(statements.op_body(cx, node, output), node.outputs, strict=True)
    outputs = {view.tensor: declared.name.span for view, declared in views if isinstance(view, View)}
    for mistake in check_coverage(cx.events, outputs, cx.facts):
        cx.report(mistake, node.span)
    steps, body = quantization.settle(cx, tuple(outputs), node.name.span)
    listed = tuple(variables.values())
    return Op(
        node.name.text,
        node.doc,
        names.signature(node),
        listed,
        parameters,
        tuple(outputs),
        steps,
        body,
        type_defaults=defaults,
        places=cx.places,
    )


def with_tests(cx: Context, node: tree.OpDef, op: Op) -> Op:
    """Adds the laws and examples. They come last because a law may call its own op."""
    laws, examples = [], []
    for statement in node.body:
        with cx.recovering(statement.span):
            if isinstance(statement, tree.Law):
                laws.append(_law(cx, statement))
            elif isinstance(statement, tree.Example):
                examples.append(example(cx, statement, node, op.parameters))
    return replace(op, laws=tuple(laws), examples=tuple(examples))


def _type_variables(cx: Context, node: tree.OpDef) -> dict[str, TypeVariable]:
    variables: dict[str, TypeVariable] = {}
    for each in node.type_variables:
        name = each.name.text
        value: Value = POISON
        with cx.recovering(each.bound.span):
            if each.bound.axes is not None or each.bound.optional:
                raise Mistake(Code.ANNOTATION, "a type variable ranges over element types, which have no shape")
            variables[name] = TypeVariable(name, declarations.scalars(cx, each.bound.choices))
            value = variable(variables[name])
        cx.bind(each.name, names.one_line(each.span), value)
    if math.prod(len(each.domain) for each in variables.values()) > MAX_INSTANTIATIONS:
        raise Exhausted(
            f"this op's type variables combine in more than {MAX_INSTANTIATIONS} ways", "narrow their bounds"
        )
    return variables


def _type_defaults(cx: Context, node: tree.OpDef, variables: dict[str, TypeVariable]) -> tuple[tuple[str, str], ...]:
    defaults = []
    for at, each in enumerate(node.type_variables):
        if each.default is None or each.name.text not in variables:
            continue
        with cx.recovering(each.default.span):
            type_ = declarations.as_type(cx, cx.evaluate(each.default))
            text, domain = each.default.span.text, variables[each.name.text].domain
            earlier = [other.name.text for other in node.type_variables[:at]]
            if text not in earlier and (type_.variables or text in variables):
                raise Mistake(Code.ANNOTATION, "a type variable's default is a type, or a variable declared before it")
            if not set(type_.scalars) & set(domain):
                raise Mistake(Code.ANNOTATION, f"{text} is not among {names.one_line(each.bound.span)}")
            defaults.append((each.name.text, text if text in earlier else str(type_)))
    return tuple(defaults)


def _law(cx: Context, node: tree.Law) -> Law:
    fresh: dict[str, object] = {"steps": [], "last_steps": [], "body": [], "events": [], "quantized_temps": []}
    with cx.changed(**fresh, tested=set(), facts=cx.facts.assuming(()), required=list(cx.required), in_law=True):
        when = TRUE
        if node.condition is not None:
            with cx.recovering(node.condition.span):
                when = reach.settled(_for_every_element(cx, node.condition))
        # The law's steps only run if its condition holds, so they need not test it again.
        cx.required.append(when)
        cx.facts.learn(when)
        with cx.assuming(FALSE if when is FALSE else TRUE):
            claim = FALSE
            with cx.recovering(node.claim.span):
                claim = _for_every_element(cx, node.claim)
        steps, body = quantization.settle(cx, (), node.span)
        resolve = quantization.resolver(cx)
        return Law(node.name.value, place(node.span), resolve(when), steps, body, resolve(claim))


def _for_every_element(cx: Context, node: tree.Expr) -> Expr:
    claim = operands.condition(cx, cx.evaluate(node), node.span)
    cx.limit_depth(claim)
    if WHOLE not in claim.free:
        return claim
    indices, element = tensors.over_elements(cx, claim, tensors.shape_of(cx, claim))
    return firm(reduced(cx, "all", indices, element, TRUE, node.span))
