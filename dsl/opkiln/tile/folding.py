"""Folds a kernel for what is known of a build: its options, its types, and perhaps a call's geometry.

What is left has no frame, macro or record. It is one function, and the few helpers that are worth a name.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from opkiln.ir import types as ir
from opkiln.tile import build, nodes, shortcuts
from opkiln.tile.nodes import (
    Apply,
    Array,
    Block,
    Call,
    Expr,
    Function,
    Kernel,
    Let,
    Literal,
    Option,
    Record,
    Return,
    Statement,
    TileType,
    Variable,
)
from opkiln.tile.reading import Module
from opkiln.tile.spans import Span, Spans
from opkiln.tile.tidying import reads_memory, tidied
from opkiln.tile.types import GENERIC, Binding, Buffer, Value, Width, bind, substituted

# Primitives that only make a kernel faster on some drivers.
_HINTS = ("fetch_past", "fetch_line", "end_stream")


@dataclass(frozen=True)
class Facts:
    """A string option's value is its number in `strings`. Without `pointers`, a helper knows what memory it gets."""

    options: Mapping[str, int]
    types: Binding
    strings: Mapping[str, int] | None = None
    spans: Mapping[str, Span] = field(default_factory=dict)
    pointers: bool = True


@dataclass(frozen=True)
class _Frame:
    """One call that is being written out."""

    values: dict[Variable, Expr]
    types: Binding = ()
    width: Width = "one"
    # The loop whose body goes where the function yields, and the call that has it.
    loop: tuple[nodes.Each, _Frame] | None = None


def fold(kernel: Kernel, library: Module, facts: Facts, arguments: Sequence[Expr], opening: Block = ()) -> Block:
    """The entry's body for these `arguments`, in which a record is a `make`. `opening` defines their variables."""
    folder = _Folder(kernel, library, facts)
    body = (
        *opening,
        *folder.block(kernel.entry.body, _Frame(dict(zip(kernel.entry.parameters, arguments, strict=True)))),
    )
    return folder.settled(body)


class _Folder:
    def __init__(self, kernel: Kernel, library: Module, facts: Facts) -> None:
        self._kernel, self._library, self._facts = kernel, library, facts
        self._spans = Spans(dict(facts.spans))
        self._one_lane = facts.options.get("VEC") == 1
        self._helpers: dict[tuple[object, ...], tuple[Function, list[bool]]] = {}
        self._made: set[Function] = set()
        # Where statements go that must run before the expression in hand, and whether that may not be evaluated at all.
        self._before: list[Statement] = []
        self._is_conditional = False

    def settled(self, body: Block) -> Block:
        """Tidying shows more values to be constant."""
        return tidied(self.block(tidied(body), _Frame({})))

    def type(self, type_: TileType, frame: _Frame) -> TileType:
        match type_:
            case Value(scalar=scalar, width=width):
                for binding in (frame.types, self._kernel.types, self._facts.types):
                    scalar = substituted(scalar, binding)
                if width == "running":
                    width = "one" if self._facts.options["GPU"] else "many"
                width = frame.width if width == "like" else width
                is_string = scalar == ir.STRING and self._facts.strings is not None
                return Value(ir.I32 if is_string else scalar, "one" if self._one_lane else width)
            case Array():
                return Array(self.type(type_.item, frame), self._value(type_.length, frame), type_.space)
            case Buffer():
                return Buffer(self._value_type(type_.item, frame), type_.space, type_.writable)
        return type_

    def _value_type(self, type_: TileType, frame: _Frame) -> Value:
        return build.value_type(Literal(self.type(type_, frame), 0))

    def block(self, block: Block, frame: _Frame) -> Block:
        outer, self._before, self._is_conditional = (self._before, self._is_conditional), [], False
        for statement in block:
            found = self._statement(statement, frame)
            if (
                not found
                and isinstance(statement, Let)
                and self._before
                and isinstance(self._before[-1], nodes.Comment)
            ):
                self._before.pop()
            self._before += found
        found = tuple(self._before)
        self._before, self._is_conditional = outer
        return found

    def _statement(self, statement: Statement, frame: _Frame) -> Block:
        match statement:
            case Let(variable=variable, value=value):
                return self._let(variable, value and self._value(value, frame), frame)
            case nodes.Assign(target=target, value=value):
                new, place = self._value(value, frame), self._value(target, frame)
                return () if new is place else (nodes.Assign(place, build.coerce(new, place.type)),)
            case nodes.If(condition=condition, then=then, otherwise=otherwise, static=static):
                test = self._value(condition, frame)
                if (taken := build.constant(test)) is not None:
                    return self.block(then if taken else otherwise, frame)
                return build.branch(test, self.block(then, frame), self.block(otherwise, frame), static)
            case nodes.Loop():
                return self._loop(statement, frame)
            case nodes.While(condition=condition, body=body):
                with self._perhaps():
                    test = self._value(condition, frame)
                return (nodes.While(test, self.block(body, frame)),)
            case nodes.Each(call=call):
                self._call(call, frame, (statement, frame))
                return ()
            case nodes.Yield(values=values):
                assert frame.loop is not None
                loop, caller = frame.loop
                for variable, value in zip(loop.variables, values, strict=True):
                    self._before += self._let(variable, self._value(value, frame), caller)
                return self.block(loop.body, caller)
            case nodes.Do(call=call):
                return self._effect(self._call(call, frame))
            case Return(value=value):
                return (Return(value and self._value(value, frame)),)
        return (statement,)

    def _effect(self, call: Expr) -> Block:
        if not isinstance(call, Call) or (call.function.name in _HINTS and not self._facts.options["TUNED"]):
            return ()
        if call.function.name == "store" and self._one_lane:
            buffer, at, value = call.operands
            return (nodes.Assign(build.item(buffer, at), value),)
        return (nodes.Do(call),)

    def _let(self, variable: Variable, value: Expr | None, frame: _Frame) -> Block:
        """Gives a variable its meaning: its value itself, if that is as plain as a name."""
        type_ = self.type(variable.type, frame)
        if value is not None and not variable.mutable:
            if isinstance(value, Apply) and value.operation == "make":
                frame.values[variable] = self._settled_parts(value, variable.name)
                return ()
            by_lane = variable.by_lane and build.varies(value) and isinstance(value, Variable)
            if _is_atom(value) and not by_lane:
                if variable.named and isinstance(value, Variable) and not value.named and isinstance(type_, Value):
                    value.name, value.named = variable.name, True
                frame.values[variable] = value
                return ()
        if isinstance(type_, Array) and type_.space == "private" and build.constant(type_.length) == 1:
            type_ = type_.item
        frame.values[variable] = new = Variable(variable.name, type_, variable.mutable, named=variable.named)
        if value is not None and not new.mutable:
            self._spans.variables[new] = self._spans(value)
        return (Let(new, value if value is None or isinstance(type_, Array) else build.coerce(value, type_)),)

    def _settled_parts(self, node: Expr, name: str) -> Expr:
        """A record whose parts are each computed once."""
        if isinstance(node, Apply) and node.operation == "make":
            return replace(node, operands=tuple(map(self._settled_parts, node.operands, _part_names(node, name))))
        part, frame = Variable(name, node.type), _Frame({})
        self._before += self._let(part, node, frame)
        return frame.values[part]

    def _loop(self, loop: nodes.Loop, frame: _Frame) -> Block:
        start, stop, step = (self._value(each, frame) for each in (loop.start, loop.stop, loop.step))
        first, end, stride = map(self._spans, (start, stop, step))
        if first and end and end[1] <= first[0]:
            return ()
        if first and end and stride and first[1] < end[0] and end[1] <= first[0] + stride[0]:
            self._before += self._let(loop.counter, start, frame)
            return self.block(loop.body, frame)
        counter = Variable(loop.counter.name, self.type(loop.counter.type, frame), named=loop.counter.named)
        frame.values[loop.counter] = counter
        if first and end:
            is_even = stride and first[0] == first[1] and stride[0] == stride[1] > 0
            self._spans.variables[counter] = (
                first[0],
                end[1] - 1 - ((end[1] - 1 - first[0]) % stride[0] if stride and is_even else 0),
            )
        return (nodes.Loop(counter, start, stop, step, self.block(loop.body, frame), loop.unrolling),)

    @contextmanager
    def _perhaps(self) -> Iterator[None]:
        outer, self._is_conditional = self._is_conditional, True
        yield
        self._is_conditional = outer

    def _value(self, node: Expr, frame: _Frame) -> Expr:
        match node:
            case Variable():
                return frame.values.get(node, node)
            case Literal(value=str(text)) if self._facts.strings is not None:
                return build.integer(self._facts.strings.get(text, -1))
            case Literal():
                type_ = self.type(node.type, frame)
                return (
                    shortcuts.literal(type_, node.value, node.name) if isinstance(type_, Value) else Literal(type_, 0)
                )
            case Option(value=None):
                type_, known = self._value_type(node.type, frame), self._facts.options.get(node.name)
                return replace(node, type=type_) if known is None else shortcuts.literal(type_, known)
            case Option(value=value):
                assert value is not None
                return self._value(value, frame)
            case nodes.TypeTest(subject=subject, among=among):
                return build.type_test(self._value_type(Value(subject), frame).scalar, among)
            case Call():
                return self._spans.narrowed(self._call(node, frame))
        assert isinstance(node, Apply)
        return self._spans.narrowed(self._operation(node, frame))

    def _operation(self, node: Apply, frame: _Frame) -> Expr:
        name, type_ = node.operation, self.type(node.type, frame)
        first = self._value(node.operands[0], frame)
        known = build.constant(first)
        if name == "select" and known is not None:
            return build.coerce(self._value(node.operands[1 if known else 2], frame), type_)
        if name in ("and", "or") and known is not None and bool(known) == (name == "or"):
            return first
        outer = self._is_conditional
        self._is_conditional |= name in ("select", "and", "or") and known is None and not build.varies(first)
        rest = [self._value(each, frame) for each in node.operands[1:]]
        self._is_conditional = outer
        if name in build.BINARY:
            return build.binary(name, first, *rest)
        if name in build.UNARY:
            return build.unary(name, first)
        match name, type_:
            case "select", _:
                return build.select(first, *rest)
            case "member", _:
                return build.member(first, node.name)
            case "item", _:
                # An array of one item has become a variable.
                return first if isinstance(first.type, Value) else build.item(first, *rest)
            case "lane", _:
                return (
                    first.operands[0]
                    if isinstance(first, Apply) and first.operation == "splat"
                    else build.item(first, *rest)
                )
            case "known", _:
                return build.TRUE if known else build.FALSE
            case "view", Buffer(item=item):
                whole = first.operands[0] if isinstance(first, Apply) and first.operation == "view" else first
                return Literal(type_, 0) if isinstance(first, Literal) else build.view(whole, item)
            case "cast" | "promote", Value(scalar=scalar):
                return shortcuts.cast(first, scalar)
            case "bits", Value(scalar=scalar):
                return build.bits(first, scalar)
            case "splat", Value(width=width):
                return build.splat(first, width)
            case "size", _:
                return build.size(build.value_type(first).scalar)
            case "lowest" | "highest", Value(scalar=scalar):
                return build.extreme(name, scalar)
        return Apply(type_, name, (first, *rest))

    def _call(self, call: Call, frame: _Frame, loop: tuple[nodes.Each, _Frame] | None = None) -> Expr:
        """Its value, after any statements that it needs."""
        function = self._kernel.hooks[call.function.name] if call.function.kind == "hook" else call.function
        operands = tuple(self._value(each, frame) for each in call.operands)
        types = tuple(self._value_type(Value(each), frame).scalar for each in call.types)
        width = self._value_type(Value(ir.I32, call.width), frame).width
        plain = Call(self.type(call.type, frame), function, operands, types, width)
        if function in self._made:
            return plain
        if not function.has_body:
            return shortcuts.simplified(plain, self._library, self._one_lane)
        body = self._written_out(function, operands, _Frame({}, bind(GENERIC, types), width, loop))
        is_part = function.kind in ("part", "macro") and not function.stays
        if not is_part or self._is_conditional:
            body = tuple(each for each in tidied(body) if not isinstance(each, nodes.Comment))
        named = [each.value for each in body if isinstance(each, Let) and each.value and not each.variable.mutable]
        is_straight = len(named) >= len(body) - 1 and not isinstance(body[-1] if body else None, nodes.Loop | nodes.If)
        if self._is_conditional:
            fits = is_straight and not any(map(reads_memory, named))
        else:
            fits = is_part or is_straight or (function.stays and len(list(nodes.statements(body))) < 4)
        return self._spliced(body, plain) if fits else self._through_helper(plain)

    def _written_out(self, function: Function, operands: Sequence[Expr], frame: _Frame) -> Block:
        outer, self._before = self._before, []
        for parameter, operand in zip(function.parameters, operands, strict=True):
            if parameter.mutable or isinstance(parameter.type, Buffer):
                frame.values[parameter] = operand
            else:
                self._before += self._let(parameter, operand, frame)
        opening, self._before = self._before, outer
        return (*opening, *self.block(function.body, frame))

    def _spliced(self, body: Block, call: Call) -> Expr:
        if body and isinstance(last := body[-1], Return) and last.value is not None:
            self._before += body[:-1]
            return last.value
        result = Variable("result", call.type, mutable=True)
        self._before += [*[Let(result)] * bool(call.function.result), *_assigning(body, result)]
        return result

    def _through_helper(self, call: Call) -> Expr:
        """A call of a copy of the function, made for those operands that are the same at every call of it."""
        function, given = call.function, [leaf for each in call.operands for leaf in _leaves(each)]
        key = function, call.types, *(each if self._is_fixed(each) else each.type for each in given)
        if key not in self._helpers:
            parameters: list[Variable] = []
            operands = [
                self._abstracted(each, parameter.name, parameters)
                for each, parameter in zip(call.operands, function.parameters, strict=True)
            ]
            body = self.settled(
                self._written_out(function, operands, _Frame({}, bind(GENERIC, call.types), call.width))
            )
            used = set(nodes.expressions(body))
            result = call.type if function.result else None
            kept = tuple(each for each in parameters if each in used)
            helper = Function(function.name, "helper", kept, result, body, comments=function.comments)
            self._helpers[key] = helper, [each in used for each in parameters]
            self._made.add(helper)
        helper, is_used = self._helpers[key]
        free = (each for each in given if not self._is_fixed(each))
        return Call(call.type, helper, tuple(each for each, wanted in zip(free, is_used, strict=True) if wanted))

    def _is_fixed(self, node: Expr) -> bool:
        if isinstance(node.type, Buffer | Array):
            return not self._facts.pointers or isinstance(node, Literal)
        return _is_static(node)

    def _abstracted(self, node: Expr, name: str, parameters: list[Variable]) -> Expr:
        if isinstance(node, Apply) and node.operation == "make":
            parts = zip(node.operands, _part_names(node, name), strict=True)
            return replace(node, operands=tuple(self._abstracted(*each, parameters) for each in parts))
        if self._is_fixed(node):
            return _nameless(node)
        type_ = node.type
        parameters.append(
            Variable(
                name,
                Buffer(self._value_type(type_.item, _Frame({})), type_.space) if isinstance(type_, Array) else type_,
            )
        )
        return parameters[-1]


def _nameless(node: Expr) -> Expr:
    """Only the entry declares a call's numbers."""
    if isinstance(node, Apply):
        return replace(node, operands=tuple(map(_nameless, node.operands)))
    return replace(node, name="") if isinstance(node, Literal) else node


def _is_static(node: Expr) -> bool:
    return all(isinstance(each, Literal | Option | nodes.TypeTest | Apply) for each in nodes.walk(node))


def _is_atom(node: Expr) -> bool:
    if isinstance(node, Apply) and node.operation == "splat":
        return _is_atom(node.operands[0])
    is_name = isinstance(node, Variable) and not node.mutable
    return is_name or isinstance(node.type, Buffer | Array) or (_is_static(node) and len(nodes.walk(node)) < 8)


def _part_names(node: Apply, name: str) -> list[str]:
    if isinstance(node.type, Record):
        return [f"{name}_{member}" if node.type.large else member for member in node.type.members]
    return [f"{name}{number}" for number in range(len(node.operands))]


def _leaves(node: Expr) -> list[Expr]:
    is_made = isinstance(node, Apply) and node.operation == "make"
    return [leaf for each in node.operands for leaf in _leaves(each)] if isinstance(node, Apply) and is_made else [node]


def _assigning(block: Block, result: Variable) -> Block:
    """A function's body, which leaves its value in `result`."""
    match block:
        case [*before, Return(value=value)]:
            return (*before, *([nodes.Assign(result, value)] if value else []))
        case [*before, nodes.If() as last]:
            then, otherwise = (_assigning(each, result) for each in (last.then, last.otherwise))
            return (*before, *build.branch(last.condition, then, otherwise, last.static))
    return block
