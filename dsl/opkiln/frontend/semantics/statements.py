"""The statements of an op's body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from opkiln.frontend.semantics import blocks, declarations, operands, reach, shapes, tensors
from opkiln.frontend.semantics.context import Context, Destination
from opkiln.frontend.semantics.coverage import Access, Iteration
from opkiln.frontend.semantics.folding import folded
from opkiln.frontend.semantics.functions import FUNCTIONS
from opkiln.frontend.semantics.lets import kept, let, requirement
from opkiln.frontend.semantics.loops import progression
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake, did_you_mean
from opkiln.frontend.semantics.names import one_line, resolved
from opkiln.frontend.semantics.narrowing import stored_code, stored_value
from opkiln.frontend.semantics.promotion import adapt, expect, is_integer, is_number
from opkiln.frontend.semantics.values import POISON, Binding, Definition, Poison, Value, View, unexpected
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import apply
from opkiln.ir.expressions import FALSE, TRUE, Const, Expr, Symbol
from opkiln.ir.program import Repeat, Statement
from opkiln.ir.types import F32, I32, INT, Type

# Makes an output from its name, type and shape.
MakeOutput = Callable[[tree.Parameter, Type, Expr], View]


def op_body(cx: Context, node: tree.OpDef, make: MakeOutput) -> list[Value]:
    """Checks an op's statements, but for its laws and examples, and gives its outputs.

    An output is made when it is first used, since its shape may have dims that the body defines.
    """
    surroundings = {"scope": cx.scope, "path": cx.path, "guarded": cx.guarded, "namespace": cx.namespace}
    surroundings |= {"calls": cx.calls, "parallel": None, "frame": cx.frame, "destination": None}
    facts = cx.facts

    def resolve(output: tree.Parameter, binding: Binding) -> None:
        with cx.changed(**surroundings, facts=facts), cx.recovering(output.span):
            binding.value = _tensor(cx, output.name, output.type, partial(make, output))
        if isinstance(binding.value, View) and cx.facts is not facts:
            for size in build.items(binding.value.shape):
                cx.facts.learn_floor(size)

    bindings = [cx.bind(output.name, one_line(output.span)) for output in node.outputs]
    for output, binding in zip(node.outputs, bindings, strict=True):
        binding.resolve = partial(resolve, output, binding)
    statements(cx, [each for each in node.body if not isinstance(each, tree.Law | tree.Example)])
    return [resolved(binding, output.name.text) for output, binding in zip(node.outputs, bindings, strict=True)]


def _tensor(cx: Context, name: tree.Name, node: tree.Type | None, make: Callable[[Type, Expr], View]) -> View:
    if node is None or node.axes is None or node.optional:
        hint = "write T[N], or T[] for a single value"
        raise Mistake(Code.ANNOTATION, f"{name.text} must be a tensor that is not optional", hint, (node or name).span)
    type_ = None
    with cx.recovering(node.span):
        type_ = declarations.element_type(cx, node)
    shape = shapes.declared(cx, name.text, node)
    if type_ is None:
        raise Cascade
    declaration = f"{name.text} is declared as {one_line(node.span)} on line {node.span.line}"
    return replace(make(type_, shape), declaration=declaration)


def statements(cx: Context, body: Sequence[tree.Statement]) -> None:
    # A scale holds wherever it is set, so it can wait until its tensor's dims are all defined.
    for node in sorted(body, key=_sets_quantization):
        _guarded(cx, node)


def _sets_quantization(node: tree.Statement) -> bool:
    return isinstance(node, tree.Assign) and any(isinstance(each, tree.Attribute) for each in node.targets[:1])


def _guarded(cx: Context, node: tree.Statement) -> None:
    failed_before, cx.failed = cx.failed, False
    with cx.recovering(node.span):
        _statement(cx, node)
    if cx.failed:
        # Whatever a faulty statement meant to write counts as written, lest one error bring more.
        for name in blocks.assigned(node):
            binding = cx.scope.find(name)
            if binding and isinstance(view := resolved(binding, name), View):
                cx.events.append(Access(view.tensor, None, (), node.span, writes=True))
    cx.failed |= failed_before


def _statement(cx: Context, node: tree.Statement) -> None:
    match node:
        case tree.Let():
            let(cx, node, between_blocks=True)
        case tree.Dim():
            _dim(cx, node)
        case tree.Require():
            if requirement(cx, node):
                hint = "inside a `for` block it may depend on indices and data, and raises IndexError"
                message = "this require must be known before the op runs"
                raise Mistake(Code.NOT_ON_HOST, message, hint, node.condition.span)
        case tree.Temp(name=name):
            value: Value = POISON
            with cx.recovering(node.span):
                value = _tensor(cx, name, node.type, partial(tensors.new_temp, cx, name.text, span=node.span))
            cx.bind(name, f"temp {name.text}: {one_line(node.type.span)}", value)
        case tree.Assign(targets=(tree.Attribute() as target,)):
            _quantization(cx, target, node.value)
        case tree.For() | tree.Assign(targets=(tree.Subscript() | tree.Call(arguments=(tree.Subscript(),)),)):
            blocks.block(cx, node)
        case tree.Assign(targets=(), value=call):
            _update(cx, call)
        case tree.Assign():
            _assign(cx, node.targets, node.value)
        case tree.Repeat():
            _repeat(cx, node)
        case tree.If():
            _branch(cx, node.condition, lambda: statements(cx, node.then), lambda: statements(cx, node.otherwise))
        case tree.Return():
            raise Mistake(Code.MISPLACED, "an op does not return", "assign to its outputs")
        case _:
            raise Mistake(Code.MISPLACED, "laws and examples stand directly in an op's body")


def _is_small(size: Expr) -> bool:
    return not size.vector and all(not child.children for child in size.children)


def _dim(cx: Context, node: tree.Dim) -> None:
    name = node.name.text
    value: Value = POISON
    with cx.recovering(node.span):
        size = shapes.size_of(cx, shapes.Item(node.value, group=node.starred))
        if cx.inlined:
            parts = build.items(operands.spread(build.join(folded(size, cx.facts))))
            named = [part if _is_small(part) else cx.define(name, part) for part in parts]
            size = build.join(*named) if size.vector else named[0]
        elif not isinstance(size, Const):
            size = cx.define(name, size, always=not size.vector)
        shapes.require_natural(cx, size, f"{name} would be ", size, ", but a size cannot be negative")
        value = size
    cx.bind(node.name, f"dim {'*' if node.starred else ''}{name} = {one_line(node.value.span)}", value)


def _quantization(cx: Context, target: tree.Attribute, source: tree.Expr) -> None:
    view = blocks.written(cx, target.value)
    if target.name.text not in ("scale", "zero_point"):
        hint = did_you_mean(target.name.text, ("scale", "zero_point"))
        raise Mistake(Code.TARGET, "only a tensor's scale and zero_point can be set", hint, target.name.span)
    if view.inout:
        message = f"{view.name} is inout, so it keeps the scale and zero point that it comes with"
        raise Mistake(Code.TARGET, message, span=target.span)
    if not view.tensor.type.ever("quantized") and not cx.inlined and not view.tensor.type.variables:
        raise Mistake(Code.TARGET, f"{view.name} is not quantized", view.declaration, target.span)
    if not all(map(cx.planned, cx.path)):
        raise Mistake(Code.NOT_ON_HOST, "a tensor has one scale and zero point, whatever a repeat's counter is")
    is_scale = target.name.text == "scale"
    path = cx.path
    with cx.assuming(tensors.is_quantized(view.tensor.type)), cx.recovering(source.span):
        number = operands.scalar(cx, cx.evaluate(source), source.span)
        expect(
            cx,
            number,
            *((is_number, "a scale is a number") if is_scale else (is_integer, "a zero point is an integer")),
        )
        value = operands.on_host(cx, adapt(number, F32 if is_scale else I32), source.span, f"a {target.name.text}")
        if not cx.dead:
            with cx.changed(path=path):
                tensors.set_quantization(cx, tensors.attributes(view.tensor.name)[not is_scale], value)


def _calls_op(cx: Context, node: tree.Expr) -> bool:
    calls = (each.function for each in tree.walk(node) if isinstance(each, tree.Call))
    found = (cx.namespace.find(each.text) if isinstance(each, tree.Name) else None for each in calls)
    ops = (each.name for each in found if isinstance(each, Definition) and isinstance(each.node, tree.OpDef))
    return any(name not in FUNCTIONS or FUNCTIONS[name].gives_way for name in ops)


def _update(cx: Context, call: tree.Expr) -> None:
    """A call that stands alone."""
    with cx.changed(destination=Destination(call, (), writes=True)):
        value = cx.evaluate(call)
    if value != () and value is not POISON:
        hint = f"name it, as in let t = {one_line(call.span)}"
        raise Mistake(Code.MISPLACED, "nothing uses the result of this call", hint)


def _assign(cx: Context, targets: tuple[tree.Expr, ...], source: tree.Expr) -> None:
    if isinstance(source, tree.Conditional) and _calls_op(cx, source):
        test = cx.evaluate(source.condition)
        if isinstance(test, Expr) and test.on_host:
            # The op of the untaken branch neither runs nor has a say in the shapes.
            arms = (partial(_assign, cx, targets, arm) for arm in (source.then, source.otherwise))
            _branch(cx, source.condition, *arms)
            return
    views: list[View] = []
    codes = [
        isinstance(each, tree.Call) and each.function.span.text == "code" and len(each.arguments) == 1
        for each in targets
    ]
    for target, is_code in zip(targets, codes, strict=True):
        with cx.recovering(target.span):
            views.append(
                blocks.written(cx, target.arguments[0] if isinstance(target, tree.Call) and is_code else target)
            )
    ready = len(views) == len(targets)
    with cx.changed(destination=Destination(source, tuple(views) if ready and not any(codes) else (), writes=True)):
        value = cx.evaluate(source)
    if not ready or isinstance(value, Poison):
        raise Cascade
    if len({view.tensor for view in views}) < len(views):
        raise Mistake(Code.RACE, "this assignment names one tensor twice")
    parts = value if len(views) > 1 else (value,)
    if not isinstance(parts, tuple) or len(parts) != len(views):
        raise unexpected(value, f"{len(views)} values", source.span)
    if len(views) > 1 and not isinstance(source, tree.Call):
        # As in `a, b = b, a`, each value is what it was before any target changed.
        parts = tuple(kept(cx, view.name, part, source.span) for view, part in zip(views, parts, strict=True))
    for view, part, is_code in zip(views, parts, codes, strict=True):
        if not (isinstance(part, View) and part.tensor is view.tensor and not part.writable):
            tensors.fill(cx, view, part, source.span, narrow=stored_code if is_code else stored_value)


def _branch(cx: Context, node: tree.Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    test = None
    with cx.recovering(node.span):
        condition = reach.settled(operands.condition(cx, cx.evaluate(node), node.span))
        if not condition.on_host:
            hint = "choose between values inside a block: a if condition else b"
            raise Mistake(Code.NOT_ON_HOST, "an `if` around blocks cannot depend on a tensor's contents", hint)
        test = condition
    for holds, arm in ((test, then), (test and apply("not", test), otherwise)):
        if holds is not FALSE or not cx.inlined:
            with cx.nested(), cx.guarding(holds or TRUE):
                arm()


def _repeat(cx: Context, node: tree.Repeat) -> None:
    loop = node.loop
    counter = Symbol(INT, cx.fresh(loop.index.text))
    count: Expr = build.ONE
    value: Value = POISON
    with cx.recovering(loop.span):
        if loop.starred:
            raise Mistake(Code.WRONG_KIND, "a repeat counts along one axis", "drop the star")
        if node.condition is not None:
            hint = "repeat a fixed number of times, and let the blocks keep their old values once the work is done"
            raise Mistake(Code.NOT_ON_HOST, "a repeat cannot stop early", hint, node.condition.span)
        start, step, count = progression(cx, loop.domain)
        if not count.on_host:
            operands.on_host(cx, count, loop.domain.span, "a repeat's count")
        value = build.add(start, build.mul(counter, step))
    iteration = Iteration(counter, count)
    body: list[Statement] = []
    cx.facts.counters[counter] = count
    with cx.nested(), cx.changed(body=body, events=iteration.events):
        cx.bind(loop.index, f"repeat {one_line(loop.span)}", value)
        statements(cx, node.body)
    del cx.facts.counters[counter]
    cx.events += iteration.events if isinstance(value, Poison) else [iteration]
    if body:
        cx.body.append(Repeat(counter, count, tuple(body)))
