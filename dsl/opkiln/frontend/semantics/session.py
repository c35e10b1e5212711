"""One run of the checker over a file: checks each item once, and collects what it finds."""

from __future__ import annotations

from dataclasses import dataclass, field

from opkiln.diagnostics import Diagnostic, Span
from opkiln.frontend.semantics import calls, declarations, expressions, gradients, names, operators
from opkiln.frontend.semantics.context import Context, Frame, Meaning
from opkiln.frontend.semantics.mistakes import MAX_CALL_DEPTH, MAX_FILE_EXPRESSIONS, Cascade, Code, Exhausted, Mistake
from opkiln.frontend.semantics.values import POISON, Definition, Namespace, Value
from opkiln.frontend.syntax import limits, tree
from opkiln.ir.program import Op


@dataclass
class Session:
    diagnostics: list[Diagnostic] = field(default_factory=list)
    meanings: dict[Span, Meaning] = field(default_factory=dict)
    _sound: dict[Definition, bool] = field(default_factory=dict)
    _ops: dict[Definition, tuple[Context, Op]] = field(default_factory=dict)
    _excused: list[Diagnostic] = field(default_factory=list)
    _active: list[Definition] = field(default_factory=list)
    _depths: dict[Definition, int] = field(default_factory=dict)
    _work: int = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_FILE_EXPRESSIONS:
            message = f"with their calls expanded, this file's ops have more than {MAX_FILE_EXPRESSIONS} expressions"
            raise Exhausted(message, "split it into several files")
        if len(self.diagnostics) > limits.ERRORS:
            raise Exhausted("there are too many errors; the rest are not shown")

    def evaluate(self, cx: Context, node: tree.Expr) -> Value:
        return expressions.evaluate(cx, node)

    def check(self, namespace: Namespace) -> tuple[Op, ...]:
        """The file's own ops. They are only of use if there are no diagnostics."""
        for item in namespace.file.items:
            if isinstance(item, tree.Import) and isinstance(module := namespace.imports[item.name.text], Namespace):
                self.meanings[item.name.span] = Meaning(Span(module.file.source, 0, 0), f"import {module.name}")
        ops = []
        for definition in namespace.own.values():
            if not isinstance(definition, Definition):
                continue
            node = definition.node
            try:
                self.spend(0)
                self._check(definition)
                if definition in self._ops:
                    cx, op = self._ops.pop(definition)
                    ops.append(operators.with_tests(cx, node, op) if isinstance(node, tree.OpDef) else op)
                    if cx.failed and not self.diagnostics:
                        self.diagnostics += cx.excused or self._excused
            except (Exhausted, RecursionError) as error:
                limit = error if isinstance(error, Exhausted) else Exhausted("this is nested too deeply to check")
                span = limit.span or node.name.span
                self.diagnostics.append(Diagnostic(Code.LIMIT.value, limit.message, span, limit.hint))
                break
        return tuple(ops)

    def vet(self, definition: Definition) -> None:
        if definition in self._active:
            cycle = [each.name for each in (*self._active[self._active.index(definition) :], definition)]
            hint = (
                None if isinstance(definition.node, tree.TypeDef) else "nothing can call itself; use a fold or a repeat"
            )
            raise Mistake(Code.CYCLE, f"these definitions form a cycle: {' -> '.join(cycle)}", hint)
        sound = self._check(definition)
        if self._active:
            # One that was checked before adds nothing to `_active`, however deep its own calls go.
            caller = self._active[-1]
            self._depths[caller] = max(self._depths.get(caller, 0), self._depths.get(definition, 0) + 1)
            _limit_calls(self._depths[caller])
        if not sound:
            raise Cascade

    def _check(self, definition: Definition) -> bool:
        if definition not in self._sound:
            _limit_calls(len(self._active))
            self.meanings[definition.node.name.span] = names.meaning(definition)
            cx = Context(self, definition.namespace, Frame(definition.name))
            self._active.append(definition)
            reported = len(self.diagnostics)
            with cx.recovering(definition.node.name.span):
                self._check_item(cx, definition)
            self._active.pop()
            self._excused += cx.excused if cx.failed else []
            # A fn is checked with poison for its arguments, so its context always fails.
            self._sound[definition] = len(self.diagnostics) == reported and (cx.vetting_fn or not cx.failed)
        return self._sound[definition]

    def _check_item(self, cx: Context, definition: Definition) -> None:
        match definition.node:
            case tree.TypeDef():
                declarations.alias(cx, definition)
            case tree.OpDef() as op:
                self._ops[definition] = cx, operators.check_op(cx, op)
            case tree.GradDef() as gradient:
                self._ops[definition] = cx, gradients.check_gradient(cx, gradient)
            case tree.FnDef() as fn:
                cx.vetting_fn = cx.in_law = True
                for parameter in fn.parameters:
                    with cx.recovering(parameter.span):
                        _check_fn_parameter(cx, parameter)
                    cx.bind(parameter.name, names.one_line(parameter.span), POISON)
                calls.fn_body(cx, fn)


def _limit_calls(depth: int) -> None:
    if depth > MAX_CALL_DEPTH:
        raise Exhausted(f"calls are nested more than {MAX_CALL_DEPTH} deep")


def _check_fn_parameter(cx: Context, parameter: tree.Parameter) -> None:
    if parameter.default is not None:
        cx.evaluate(parameter.default)
    if parameter.const or parameter.range:
        raise Mistake(Code.ANNOTATION, "a fn's parameter is never const, and has no range", "use a require")
    if parameter.type is not None and declarations.annotation(cx, parameter.type).kind == "tensor":
        raise Mistake(Code.ANNOTATION, "a fn's parameter cannot declare a shape", "leave its type out to pass a tensor")
