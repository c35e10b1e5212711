"""Expands calls of fns and of other ops where they stand."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import declarations, names, operands, statements, tensors
from opkiln.frontend.semantics.context import Context, Destination, Frame
from opkiln.frontend.semantics.coverage import Access
from opkiln.frontend.semantics.lets import let, requirement
from opkiln.frontend.semantics.marks import marked
from opkiln.frontend.semantics.mistakes import MAX_CALL_DEPTH, Cascade, Code, Exhausted, Mistake, counted, did_you_mean
from opkiln.frontend.semantics.promotion import adapt, common_type, firm, floating
from opkiln.frontend.semantics.signature import Argument, Signature, coerced
from opkiln.frontend.semantics.values import POISON, Branches, Definition, Loose, Saturate, Scope, Value, View
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Checked, Expr, Reduce, Tensor, walk
from opkiln.ir.program import blocks
from opkiln.ir.types import F32, I32, INT, Scalar, Type, derive, fixed

RUN_OPTIONS = ("dtype", "out_scale", "out_zero_point")
# What expanding an op costs, counted in expressions.
_OP_WORK = 50


def _halved(scalar: Scalar) -> Scalar:
    return {Scalar.I64: Scalar.I32, Scalar.U64: Scalar.U32}.get(scalar, scalar)


def matched(
    definition: Definition, node: tree.Call, values: list[Value], options: Collection[str] = ()
) -> dict[str, Argument]:
    """A call's arguments by parameter name. `values` has the positional ones, then the keywords'."""
    assert not isinstance(definition.node, tree.TypeDef)
    if isinstance(definition.node, tree.GradDef):
        raise Mistake(Code.MISPLACED, f"{definition.name} is derived from another op, so a spec cannot call it")
    parameters, name = definition.node.parameters, definition.name
    known = [each.name.text for each in parameters]
    usage = names.meaning(definition).description
    if len(node.arguments) > len(known):
        message = f"{name} takes {counted(len(known), 'argument')}, but this call gives {len(node.arguments)}"
        raise Mistake(Code.ARGUMENTS, message, usage)
    found = {key: Argument(value, each.span) for key, each, value in zip(known, node.arguments, values, strict=False)}
    for keyword, value in zip(node.keywords, values[len(node.arguments) :], strict=True):
        key = keyword.name.text
        if key not in known and key not in options:
            hint = did_you_mean(key, [*known, *options]) or usage
            raise Mistake(Code.ARGUMENTS, f"{name} has no parameter {key}", hint, keyword.name.span)
        if key in found:
            raise Mistake(Code.ARGUMENTS, f"{key} is given twice", span=keyword.name.span)
        found[key] = Argument(value, keyword.value.span)
    needed = [each for each in parameters if each.default is None and not (each.type and each.type.optional)]
    if missing := [each.name.text for each in needed if each.name.text not in found]:
        raise Mistake(Code.ARGUMENTS, f"this call of {name} lacks {', '.join(missing)}", usage)
    return found


@contextmanager
def _inside(cx: Context, definition: Definition, span: Span) -> Iterator[None]:
    if len(cx.calls) >= MAX_CALL_DEPTH:
        raise Exhausted(f"calls are nested more than {MAX_CALL_DEPTH} deep")
    with cx.changed(namespace=definition.namespace, scope=Scope(), calls=(*cx.calls, (span, definition.name))):
        yield


def call_fn(cx: Context, definition: Definition, arguments: dict[str, Argument], span: Span) -> Value:
    node = definition.node
    assert isinstance(node, tree.FnDef)
    values: dict[str, Value] = {}
    with _inside(cx, definition, span):
        for parameter in node.parameters:
            argument = arguments.get(parameter.name.text)
            if argument is None:
                assert parameter.default is not None
                argument = Argument(cx.evaluate(parameter.default), parameter.default.span)
            value: Value = POISON
            with cx.recovering(argument.span):
                value = _annotated(cx, argument, parameter.type)
            cx.bind(parameter.name, "", value)
            values[parameter.name.text] = value
        return marked(node.name.text, values, fn_body(cx, node))


def _annotated(cx: Context, argument: Argument, node: tree.Type | None) -> Value:
    if node is None:
        return argument.value
    kind = declarations.annotation(cx, node)
    if kind.kind == "float":
        number = operands.scalar(cx, argument.value, argument.span)
        return Loose(lambda to: adapt(number, to)) if number.type == INT else number
    return coerced(cx, argument, kind)


def fn_body(cx: Context, node: tree.FnDef) -> Value:
    checks: list[tuple[Expr, str]] = []
    result: Value = POISON
    with cx.nested():
        for statement in node.body:
            with cx.recovering(statement.span):
                match statement:
                    case tree.Let():
                        let(cx, statement)
                    case tree.Require():
                        checks += requirement(cx, statement)
                    case tree.Return() if statement is node.body[-1]:
                        result = cx.evaluate(statement.value)
                    case _:
                        raise Mistake(Code.MISPLACED, "a fn holds only let and require, and ends in one return")
    if not any(isinstance(statement, tree.Return) for statement in node.body):
        raise Mistake(Code.MISPLACED, f"{node.name.text} does not end in a return", span=node.name.span)
    for condition, message in reversed(checks):
        result = _checked(cx, result, condition, message, node.span)
    if isinstance(result, Expr | Loose):
        cx.limit_depth(firm(result))
    return result


def _checked(cx: Context, value: Value, condition: Expr, message: str, span: Span) -> Value:
    cx.spend(1)
    match value:
        case tuple():
            return tuple(_checked(cx, each, condition, message, span) for each in value)
        case Saturate():
            return Branches(Checked(TRUE.type, condition, TRUE, message), value, value)
        case Branches():
            return replace(value, condition=Checked(TRUE.type, condition, value.condition, message))
        case Expr(vector=True):
            ones = build.apply("splat", Checked(INT, condition, build.ZERO, message), build.rank(value))
            return build.add(operands.vector(cx, value, span), ones)
    number = operands.scalar(cx, value, span)
    return operands.lifted(number, lambda each: Checked(each.type, condition, each, message))


def call_op(cx: Context, definition: Definition, arguments: dict[str, Argument], call: tree.Call) -> Value:
    """Adds the callee's steps and blocks to the op at hand, and gives its outputs."""
    node = definition.node
    assert isinstance(node, tree.OpDef)
    if cx.parallel is not None:
        hint = f"call it before the block, as in let t = {definition.name}(...), and read t here"
        raise Mistake(Code.MISPLACED, "an op works on whole tensors, so it cannot be called inside a `for`", hint)
    if cx.dead:
        raise Mistake(Code.MISPLACED, "this call can never run")
    cx.spend(_OP_WORK)
    destination = cx.destination if cx.destination and cx.destination.call is call else None
    if any(each.inout for each in node.parameters) and not (destination and destination.writes):
        hint = f"write {definition.name}(...) on a line of its own, or as all of the right side of a let or a store"
        raise Mistake(
            Code.MISPLACED, f"{definition.name} updates a tensor, so it cannot be part of an expression", hint
        )
    if destination and len(destination.views) != len(node.outputs):
        destination = None
    own = {each.name.text for each in node.parameters}
    options = {key: arguments.pop(key) for key in RUN_OPTIONS if key in arguments and key not in own}
    failed_before, cx.failed = cx.failed, False
    try:
        with cx.guarding(TRUE):
            outputs = _Inlining(cx, definition, node, arguments, options, destination, call.span).run()
        if cx.failed:
            raise Cascade
    finally:
        cx.failed |= failed_before
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Inlining:
    def __init__(
        self,
        cx: Context,
        definition: Definition,
        node: tree.OpDef,
        arguments: dict[str, Argument],
        options: dict[str, Argument],
        destination: Destination | None,
        span: Span,
    ) -> None:
        self.cx, self.definition, self.node, self.span = cx, definition, node, span
        self.arguments, self.options, self.destination = arguments, options, destination
        self.caller = cx.frame
        self.types: dict[str, Type] = {}
        with _inside(cx, definition, span):
            self.domains = {
                each.name.text: declarations.scalars(cx, each.bound.choices) for each in node.type_variables
            }
            self.tensors = {
                each.name.text: each.type
                for each in node.parameters
                if each.type and declarations.is_tensor(cx, each.type)
            }

    def run(self) -> list[View]:
        cx = self.cx
        for name, argument in self.arguments.items():
            if isinstance(argument.value, View) and argument.value.loose:
                self.arguments[name] = Argument(operands.operand(cx, argument.value, argument.span), argument.span)
        self._separate()
        self._infer_types()
        for name in self.tensors:
            if name in self.arguments:
                self.arguments[name] = self._tensor_argument(name, self.arguments[name])
        self.quantization = [self._option(key, type_) for key, type_ in (("out_scale", F32), ("out_zero_point", I32))]
        with self._callee(), cx.changed(frame=Frame(self.definition.name, self.caller), in_law=False):
            Signature(cx, self.node, self.arguments).bind()
            outputs = statements.op_body(cx, self.node, self._output)
        views = [
            View(f"{self.definition.name}(...)", each.tensor, each.tensor.shape)
            for each in outputs
            if isinstance(each, View)
        ]
        if not cx.inlined:
            cx.events += [Access(view.tensor, None, cx.path, self.span, writes=True) for view in views]
        return views

    def _separate(self) -> None:
        """Checks the `inout` arguments. Any other that is one of them gets a copy of what it holds now."""
        updated: dict[Tensor, str] = {}
        for name in (each.name.text for each in self.node.parameters if each.inout):
            view, span = self.arguments[name].value, self.arguments[name].span
            if not (isinstance(view, View) and view.writable):
                message = f"{self.definition.name} updates {name}, so this must be an inout tensor, an output or a temp"
                raise Mistake(Code.TARGET, message, span=span)
            if updated.setdefault(view.tensor, name) != name:
                raise Mistake(Code.RACE, f"{view.name} is given for both {updated[view.tensor]} and {name}", span=span)
        for name, argument in self.arguments.items():
            if isinstance(view := argument.value, View) and updated.get(view.tensor, name) != name:
                with self.cx.guarding(TRUE):
                    copy = tensors.new_temp(self.cx, f"{view.name}_before", view.tensor.type, view.shape, argument.span)
                    tensors.copy(self.cx, view, copy, argument.span)
                self.arguments[name] = Argument(copy, argument.span)

    @contextmanager
    def _callee(self) -> Iterator[None]:
        with _inside(self.cx, self.definition, self.span):
            for variable in self.node.type_variables:
                self.cx.bind(variable.name, "", self.types.get(variable.name.text, POISON))
            yield

    def _variable(self, node: tree.Type | None) -> str | None:
        text = node.choices[0].span.text if node else None
        return text if text in self.domains else None

    def _infer_types(self) -> None:
        given = [
            (self._variable(node), self.arguments[name])
            for name, node in self.tensors.items()
            if name in self.arguments
        ]
        for variable, argument in sorted(given, key=lambda pair: self._holds_sum(pair[1].value)):
            if variable and isinstance(argument.value, View):
                self._fix(variable, self._offered(variable, argument.value, argument.value.tensor.type), argument.span)
        # Other values take the type that the tensors have fixed, and literals have the last word.
        numbers = [(variable, each) for variable, each in given if isinstance(each.value, Expr | Loose)]
        for variable, argument in sorted(numbers, key=lambda pair: not firm(pair[1].value).loads):  # type: ignore[arg-type]
            if variable and variable not in self.types:
                number = operands.scalar(self.cx, argument.value, argument.span)
                others = [each.value for name, each in numbers if name == variable]
                own = number.at(self._precision(variable, others)).type if isinstance(number, Loose) else number.type
                usable = [each for each in (Scalar.I32, Scalar.F32) if each in self.domains[variable]]
                own = fixed([*usable, self.domains[variable][0]][0]) if own == INT else declarations.stored(own)
                self._fix(variable, self._offered(variable, number, own), argument.span)
        open_ = [each for each in self.node.type_variables if each.name.text not in self.types]
        if (dtype := self.options.get("dtype")) and not open_:
            raise Mistake(
                Code.ARGUMENTS, f"the tensors fix all of {self.definition.name}'s types", "drop dtype", dtype.span
            )
        for each in open_:
            self._fix(each.name.text, self._open_type(each), dtype.span if dtype else self.span)

    def _holds_sum(self, value: Value) -> bool:
        """Whether an expression or a `let` may owe its 64 bits to a sum. It then gives way to a 32-bit type."""
        if isinstance(value, View) and not value.writable and value.tensor.role == "temp":
            stores = (store for block in blocks(tuple(self.cx.body)) for store in block.stores)
            return any(self._holds_sum(store.value) for store in stores if store.tensor is value.tensor)
        if not isinstance(value, Expr) or not any(each.kind == "integer" for each in value.type.scalars):
            return False
        return any(isinstance(node, Reduce) and node.kind in ("sum", "prod") for node in walk(value))

    def _offered(self, variable: str, value: Value, own: Type) -> Type:
        refused = self.cx.offender(self.domains[variable].__contains__, own)
        return derive(_halved, own) if refused and self._holds_sum(value) else own

    def _precision(self, variable: str, arguments: list[Value]) -> Type:
        """What a loose argument meets: the others of its type variable, and the targets of the outputs that have it."""
        views = zip(self.node.outputs, self.destination.views, strict=True) if self.destination else ()
        met = [
            build.widen(build.load(view.tensor, build.EMPTY))
            for each, view in views
            if self._variable(each.type) == variable
        ]
        met += [each for each in arguments if isinstance(each, Expr) and each.type.ever("float")]
        return floating(common_type(None, *met)) if Scalar.F64 in self.domains[variable] else F32

    def _open_type(self, variable: tree.TypeVariable) -> Type:
        cx, name = self.cx, variable.name.text
        of_outputs = [self._variable(each.type) for each in self.node.outputs]
        only_absent = name in map(self._variable, self.tensors.values()) and name not in of_outputs
        if (dtype := self.options.get("dtype")) and not only_absent:
            with operands.at(dtype.span):
                return declarations.stored(declarations.as_type(cx, dtype.value))
        if variable.default is not None:
            with self._callee():
                return declarations.stored(declarations.as_type(cx, cx.evaluate(variable.default)))
        if self.destination and name in of_outputs:
            return self.destination.views[of_outputs.index(name)].tensor.type
        if only_absent:
            return fixed(self.domains[name][0])
        raise Mistake(Code.ARGUMENTS, f"nothing fixes {self.definition.name}'s type {name}", "pass dtype = ...")

    def _fix(self, variable: str, type_: Type, span: Span) -> None:
        if variable in self.types:
            return
        domain = self.domains[variable]
        if found := self.cx.offender(domain.__contains__, type_):
            bound = next(each.bound for each in self.node.type_variables if each.name.text == variable)
            message = f"{self.definition.name} takes {names.one_line(bound.span)}, but this is {found[0][0]}{found[1]}"
            raise Mistake(Code.TENSOR_TYPE, message, span=span)
        self.types[variable] = type_

    def _tensor_argument(self, name: str, argument: Argument) -> Argument:
        cx, view, node = self.cx, argument.value, self.tensors[name]
        with self._callee():
            wanted = declarations.element_type(cx, node)
        if not isinstance(view, View) or (
            self._holds_sum(view) and view.tensor.type != wanted == derive(_halved, view.tensor.type)
        ):
            number = operands.scalar(cx, view, argument.span)
            view = tensors.materialized(cx, f"{self.definition.name}_{name}", number, wanted, argument.span)
        if found := cx.offender(operator.is_, wanted, view.tensor.type):
            (needed, given), when = found
            message = f"{name} of {self.definition.name} must be {needed} here, but this is {given}{when}"
            raise Mistake(Code.TENSOR_TYPE, message, "store it in a temp of that type first", argument.span)
        if not node.optional:
            with operands.at(argument.span):
                operands.check_present(cx, view)
            view = replace(view, present=TRUE)
        if view.tensor.role != "input" and not cx.inlined:
            cx.events.append(Access(view.tensor, None, cx.path, argument.span))
        return Argument(view, argument.span)

    def _option(self, key: str, type_: Type) -> Expr | None:
        if key not in self.options:
            return None
        argument = self.options[key]
        value = coerced(self.cx, argument, declarations.Annotation("scalar", type_))
        return operands.on_host(self.cx, value, argument.span, key)

    def _output(self, output: tree.Parameter, type_: Type, shape: Expr) -> View:
        """A temp for an output of the callee, or the caller's target itself where that comes to the same."""
        cx, name, destination = self.cx, output.name.text, self.destination
        target = destination.views[[each is output for each in self.node.outputs].index(True)] if destination else None
        read = [each.value.tensor for each in self.arguments.values() if isinstance(each.value, View)]
        same_type = target is not None and target.tensor.type == type_
        given: list[Expr | None] = list(self.quantization)
        if (
            target
            and same_type
            and destination
            and destination.writes
            and target.tensor not in read
            and cx.facts.same_shape(shape, target.shape)
        ):
            view = View(name, target.tensor, shape, writable=True)
        else:
            view = tensors.new_temp(cx, name, type_, shape, self.span)
            if target and same_type and target.tensor.type.ever("quantized"):
                # The result is rounded once, to the scale that it ends up in.
                pair = build.quantization(target.tensor)
                given = [own or other for own, other in zip(given, pair, strict=True)]
        if type_.ever("quantized"):
            with cx.changed(frame=self.caller):
                for attribute, value in zip(tensors.attributes(view.tensor.name), given, strict=True):
                    if value is not None:
                        tensors.set_quantization(cx, attribute, value)
        return view
