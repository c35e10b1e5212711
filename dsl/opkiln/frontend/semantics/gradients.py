"""Checks `op g = grad(f, wrt = (x, w))` and `op g = saving(f)`, and gives the op that each stands for."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import names, operators
from opkiln.frontend.semantics.context import Context, Frame, Meaning
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake, did_you_mean
from opkiln.frontend.semantics.promotion import firm
from opkiln.frontend.semantics.values import Definition, Loose, Poison, Value, describe
from opkiln.frontend.syntax import tree
from opkiln.ir.build import items
from opkiln.ir.expressions import Apply, Const, Expr, Fold, Symbol, Tensor, walk
from opkiln.ir.program import Default, Define, Op, TensorParameter
from opkiln.ir.types import CLASSES
from opkiln.passes.gradients import NoDerivative, Saving, for_floats, gradient, saving

_USAGE = "write op backward = grad(forward), or grad(forward, wrt = (x, w))"
_KEYWORDS = {"grad": ["wrt"], "saving": []}


@dataclass(frozen=True)
class _Spelled:
    """An op, with the pieces of its signature."""

    op: Op
    # Each type variable's bound and default, and each parameter's and output's whole declaration, by name.
    variables: dict[str, tuple[str, str]]
    declarations: dict[str, str]
    # Each tensor's type as an output would declare it.
    types: dict[str, str]
    # Where each input is declared.
    places: dict[str, Span]
    # For `saving(f)`: `f` itself, and what is saved.
    saves: tuple[Op, Saving] | None = None


class _Tracing(Context):
    """Notes where each operation stands in the spec, for the error if it has no derivative."""

    traced: dict[object, Span] | None

    def evaluate(self, node: tree.Expr) -> Value:
        value = super().evaluate(node)
        if self.traced is not None and isinstance(node, tree.Call | tree.Reduction) and isinstance(value, Expr | Loose):
            for each in walk(firm(value)):
                self.traced.setdefault(_likeness(each), node.span)
        return value


def _likeness(node: Expr) -> object:
    """What a node keeps while it is rewritten."""
    if isinstance(node, Fold):
        return node.accumulator.serial
    return (node.operation if isinstance(node, Apply) else type(node)), len(node.free)


def check_gradient(cx: Context, node: tree.GradDef) -> Op:
    with suppress(NoDerivative):
        return _gradient(cx, node, None).op
    # The IR has no spans, so the op is checked once more to find the place.
    places: dict[object, Span] = {}
    try:
        return _gradient(cx, node, places).op
    except NoDerivative as error:
        where = places.get(_likeness(error.node), node.value.span)
        raise Mistake(Code.NO_DERIVATIVE, f"{error.message} (for {node.name.text})", error.hint, where) from None


def _gradient(cx: Context, node: tree.GradDef, places: dict[object, Span] | None) -> _Spelled:
    call = node.value
    if not (isinstance(call, tree.Call) and isinstance(call.function, tree.Name) and call.function.text in _KEYWORDS):
        raise Mistake(Code.WRONG_KIND, "an op without a body is the gradient of another", _USAGE, call.span)
    word = call.function.text
    is_grad = word == "grad"
    cx.note(call.function, Meaning(None, f"built-in {word}(op{', wrt = inputs' * is_grad})"))
    if len(call.arguments) != 1 or [keyword.name.text for keyword in call.keywords] not in ([], _KEYWORDS[word]):
        raise Mistake(
            Code.ARGUMENTS, f"{word} takes one op{', and wrt' * is_grad}", _USAGE if is_grad else None, call.span
        )
    definition = cx.evaluate(call.arguments[0])
    if isinstance(definition, Poison):
        raise Cascade
    if not (isinstance(definition, Definition) and isinstance(definition.node, tree.OpDef | tree.GradDef)):
        raise Mistake(
            Code.WRONG_KIND, f"{word} needs an op, but this is {describe(definition)}", None, call.arguments[0].span
        )
    cx.session.vet(definition)
    inner = _Tracing(cx.session, definition.namespace, Frame(definition.name))
    inner.traced = places
    forward = (
        _gradient(inner, definition.node, places)
        if isinstance(definition.node, tree.GradDef)
        else _as_written(inner, definition.node)
    )
    op = forward.saves[0] if forward.saves else forward.op
    refusal = partial(Mistake, Code.NO_DERIVATIVE, span=definition.node.name.span)
    if written := [
        each.name for each in op.parameters if isinstance(each, TensorParameter) and each.tensor.role != "input"
    ]:
        raise refusal(f"{op.name} has no gradient, since it changes {written[0]} in place", "return the new value")
    if not (outputs := [tensor.name for tensor in op.outputs if tensor.type.ever("float")]):
        raise refusal(f"{op.name} has no gradient, since none of its outputs holds floats")
    if not (wanted := _wanted(cx, call, forward)):
        raise refusal(f"{op.name} has no gradient, since none of its inputs is a tensor of floats")
    return _derived(node, forward, outputs, wanted) if is_grad else _saving(node, forward, op)


def _as_written(cx: Context, node: tree.OpDef) -> _Spelled:
    declared = (*node.parameters, *node.outputs)
    return _Spelled(
        operators.check_op(cx, node),
        {
            each.name.text: (names.one_line(each.bound.span), f" = {each.default.span.text}" if each.default else "")
            for each in node.type_variables
        },
        {each.name.text: names.one_line(each.span) for each in declared},
        {each.name.text: _unpinned(each.type) for each in declared if each.type and each.type.axes is not None},
        {each.name.text: each.name.span for each in node.parameters},
    )


def _unpinned(node: tree.Type) -> str:
    sizes = (names.one_line((axis.size if isinstance(axis, tree.Pinned) else axis).span) for axis in node.axes or ())
    return f"{names.one_line(node.choices[0].span)}[{', '.join(sizes)}]"


def _wanted(cx: Context, call: tree.Call, forward: _Spelled) -> list[str]:
    op = forward.op
    floats = [
        each.name for each in op.parameters if isinstance(each, TensorParameter) and each.tensor.type.ever("float")
    ]
    if not call.keywords:
        return floats
    value = call.keywords[0].value
    wanted: list[str] = []
    for name in value.items if isinstance(value, tree.Tuple) and value.items else (value,):
        if not isinstance(name, tree.Name):
            raise Mistake(Code.ARGUMENTS, "wrt lists the names of inputs", _USAGE, name.span)
        if name.text not in floats:
            hint = did_you_mean(name.text, floats) or (f"those are {', '.join(floats)}" if floats else None)
            raise Mistake(Code.ARGUMENTS, f"{name.text} is none of {op.name}'s float tensor inputs", hint, name.span)
        if name.text in wanted:
            raise Mistake(Code.ARGUMENTS, f"{name.text} is given twice", span=name.span)
        cx.note(name, Meaning(forward.places.get(name.text), forward.declarations[name.text]))
        wanted.append(name.text)
    return wanted


def _derived(node: tree.GradDef, forward: _Spelled, outputs: list[str], wanted: list[str]) -> _Spelled:
    op, saves = for_floats(forward.op, {*outputs, *wanted}), None
    taken = {each.name for each in op.parameters}
    if forward.saves:
        plain, saves = forward.saves
        op, saves = for_floats(plain, {*outputs, *wanted}), replace(saves, op=op)
        taken |= saves.added
    taken |= {step.symbol.name for step in op.steps if isinstance(step, Define | Default)}

    def fresh(name: str) -> str:
        name = f"grad_{name}"
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    results = {name: fresh(name) for name in wanted}
    seeds = {name: fresh(name) for name in outputs}
    types = forward.types | {new: forward.types[old] for old, new in (*results.items(), *seeds.items())}
    declarations = forward.declarations | {new: f"{new}: {types[new]}" for new in (*results.values(), *seeds.values())}
    derived = gradient(op, seeds, results, saves)
    variables = dict(forward.variables)
    for new in (each for each in derived.type_variables if each not in forward.op.type_variables):
        bound = "float" if new.domain == CLASSES["float"] else " | ".join(map(str, new.domain))
        variables[new.name] = bound, variables.get(new.name, ("", ""))[1]
    inputs = [each.tensor for each in derived.parameters if isinstance(each, TensorParameter)]
    spelled = _Spelled(derived, variables, declarations, types, forward.places)
    doc = f"The gradient of `{forward.op.name}` with respect to {', '.join(wanted)}."
    return _signed(node, spelled, [each for each in inputs if saves and each.name in saves.added], doc)


def _saving(node: tree.GradDef, forward: _Spelled, plain: Op) -> _Spelled:
    saves = saving(plain)
    doc = f"`{plain.name}`, and the results that its gradient reuses."
    return _signed(node, replace(forward, op=saves.op, saves=(plain, saves)), saves.outputs, doc)


def _signed(node: tree.GradDef, spelled: _Spelled, saved: list[Tensor], doc: str) -> _Spelled:
    """With its name, docstring and signature. No spec declares the `saved` tensors."""
    op = spelled.op
    types = {each.name: f"{each.type}[{', '.join(map(_size, items(each.shape)))}]" for each in saved}
    declarations = spelled.declarations | {name: f"{name}: {type_}" for name, type_ in types.items()}
    generic = ", ".join(f"{name}: {bound}{default}" for name, (bound, default) in spelled.variables.items())
    listed = (", ".join(declarations[each.name] for each in part) for part in (op.parameters, op.outputs))
    signature = node.name.text + f"<{generic}>" * bool(generic) + " -> ".join(f"({part})" for part in listed)
    op = replace(op, name=node.name.text, doc=node.doc or doc, signature=signature)
    return replace(spelled, op=op, declarations=declarations, types=spelled.types | types)


def _size(size: Expr) -> str:
    name = size.name if isinstance(size, Symbol) else str(size.value) if isinstance(size, Const) else "_"
    return "*" * size.vector + name
