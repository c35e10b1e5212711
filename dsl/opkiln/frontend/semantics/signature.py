"""Brings an op's parameters into scope, and makes the steps that validate its arguments.

A signature may refer to any of its parameters, so each name is worked out when it is first needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import declarations, names, operands, reach, shapes
from opkiln.frontend.semantics.arithmetic import cast, check_among, compare
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.coverage import Access
from opkiln.frontend.semantics.declarations import Annotation
from opkiln.frontend.semantics.mistakes import MAX_VECTOR, Cascade, Code, Mistake
from opkiln.frontend.semantics.promotion import adapt, check_literals, expect, firm, is_number, spelled
from opkiln.frontend.semantics.values import POISON, Binding, Loose, Number, Value, View, unexpected
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Attribute, Const, Expr, Symbol, Tensor, integer, new_index, string
from opkiln.ir.program import Axes, Default, Parameter, Range, TensorParameter, ValueParameter
from opkiln.ir.types import F64, INT, STRING, TRUTH, Scalar, Type, derive


@dataclass(frozen=True)
class Argument:
    """What a call in a spec passes. For a tensor parameter, the value is a `View`."""

    value: Value
    span: Span


class Signature:
    """With `arguments`, the op is being inlined; without, its parameters become symbols."""

    def __init__(self, cx: Context, node: tree.OpDef, arguments: Mapping[str, Argument] | None = None) -> None:
        self.cx, self.node, self.arguments = cx, node, arguments
        self._surroundings = {"scope": cx.scope, "namespace": cx.namespace, "path": cx.path, "calls": cx.calls}
        self._parameters: dict[str, Parameter] = {}
        self._matches: dict[str, shapes.Match] = {}
        self._splits: dict[str, Callable[[], None]] = {}
        # By tensor and axis, what takes its value from there.
        self._binds: dict[str, dict[int, Binding]] = {}
        # The parameter that each dimension takes its value from.
        self._owners: dict[str, str] = {}
        self._range_checks: list[tuple[Span, Callable[[], None]]] = []

    def bind(self) -> tuple[Parameter, ...]:
        cx, bindings = self.cx, []
        for parameter in self.node.parameters:
            binding = cx.bind(parameter.name, names.one_line(parameter.span))
            binding.resolve = partial(self._resolve, parameter, binding)
            bindings.append(binding)
        tensors = [each for each in self.node.parameters if each.type and declarations.is_tensor(cx, each.type)]
        tensors.sort(key=lambda each: bool(each.type and each.type.optional))
        for parameter in tensors:
            self._declare_dimensions(parameter)
        while sum(map(self._declare_solved, tensors)):
            pass
        for parameter, binding in zip(self.node.parameters, bindings, strict=True):
            if isinstance(view := names.resolved(binding, parameter.name.text), View):
                cx.frame.inputs.append(view)
        for span, check in self._range_checks:
            with cx.recovering(span):
                check()
        listed = (each.name.text for each in self.node.parameters)
        return tuple(self._parameters[name] for name in listed if name in self._parameters)

    def _resolve(self, parameter: tree.Parameter, binding: Binding) -> None:
        cx, node = self.cx, parameter.type
        assert node is not None
        with cx.changed(**self._surroundings), cx.recovering(parameter.span):
            kind = declarations.annotation(cx, node)
            if parameter.inout and (kind.kind != "tensor" or node.optional):
                hint = "a single value is the tensor T[]" if kind.kind != "tensor" else "drop the ?"
                raise Mistake(Code.ANNOTATION, "only a tensor that is not optional can be inout", hint)
            make = self._tensor if kind.kind == "tensor" else self._value
            binding.value = make(parameter, node, kind)

    # Tensors

    def _declare_dimensions(self, parameter: tree.Parameter) -> None:
        cx, name, node = self.cx, parameter.name.text, parameter.type
        assert node is not None
        binds = self._binds.setdefault(name, {})
        for at, axis in enumerate(node.axes or ()):
            size = (
                axis.value if isinstance(axis, tree.Starred) else axis.size if isinstance(axis, tree.Pinned) else axis
            )
            if isinstance(size, tree.Name) and not cx.scope.find(size.text):
                star = "*" if isinstance(axis, tree.Starred) else ""
                binds[at] = cx.bind(size, f"dim {star}{size.text}, from {name}: {names.one_line(node.span)}")
                self._owners[size.text] = name
        actual, present = self._actual(name, node)
        started = False

        def split() -> None:
            nonlocal started
            if started:
                raise Mistake(Code.CYCLE, f"the axes of {name} cannot be told apart without knowing them first")
            started = True
            with cx.changed(**self._surroundings), cx.recovering(node.span):
                match = shapes.Match(cx, name, node, actual, binds, present)
                match.split()
                self._matches[name] = match
            for binding in binds.values():
                binding.value = POISON if binding.value is None else binding.value

        for binding in binds.values():
            binding.resolve = split
        self._splits[name] = lambda: None if started else split()

    def _declare_solved(self, parameter: tree.Parameter) -> bool:
        """Finds the sizes, such as `2 * R`, with one name that has no value yet. Says whether there were any."""
        cx, name, node = self.cx, parameter.name.text, parameter.type
        assert node is not None
        binds, before = self._binds[name], len(self._binds[name])
        for at, axis in enumerate(node.axes or ()):
            size = axis.size if isinstance(axis, tree.Pinned) else axis
            if at in binds or not isinstance(size, tree.Binary):
                continue
            unknown = {each.text: each for each in _summands(size) if not names.is_defined(cx, each.text)}
            if len(unknown) == 1:
                (dimension,) = unknown.values()
                binds[at] = Binding(size.span, "")
                binding = cx.bind(dimension, f"dim {dimension.text}, from {name}: {names.one_line(node.span)}")
                binding.resolve = partial(self._solve, name, at, dimension.text, binding)
                self._owners[dimension.text] = name
        return len(binds) > before

    def _solve(self, tensor: str, at: int, name: str, binding: Binding) -> None:
        cx = self.cx
        self._splits[tensor]()
        if tensor not in self._matches:
            return
        match = self._matches[tensor]
        node, actual, unknown = match.items[at].size, match.binds[at].value, new_index(name, build.ZERO)
        assert isinstance(actual, Expr)
        with cx.changed(**self._surroundings), cx.recovering(node.span):
            with cx.nested():
                cx.scope.bindings[name] = replace(binding, value=unknown)
                size = operands.integer(cx, cx.evaluate(node), node.span, "a size")
            step, base = cx.facts.slope(size, unknown), build.substitute(size, {unknown: build.ZERO})
            if not (step.on_host and base.on_host):
                hint = f"give the axis a name, and work {name} out from it with `dim`"
                raise Mistake(Code.SHAPE, f"{name} cannot be worked out from this size", hint)
            solved = apply("floordiv", build.sub(actual, base), step)
            value = cx.define(name, solved if cx.facts.natural(solved) else apply("max", solved, build.ZERO))
            message = f"{tensor} has shape ", match.actual, f", but no {name} makes {node.span.text} equal to ", actual
            with cx.assuming(match.present):
                cx.require(apply("eq", actual, build.substitute(size, {unknown: value})), *message)
            binding.value = value

    def _actual(self, name: str, node: tree.Type) -> tuple[Expr, Expr]:
        if self.arguments is None:
            return Attribute(INT, name, "shape"), Attribute(TRUTH, name, "present") if node.optional else TRUE
        given = self.arguments[name].value if name in self.arguments else None
        return (given.shape, given.present) if isinstance(given, View) else (build.EMPTY, FALSE)

    def _tensor(self, parameter: tree.Parameter, node: tree.Type, kind: Annotation) -> View:
        cx, name = self.cx, parameter.name.text
        if parameter.const or parameter.default is not None:
            hint = f"to make it optional, write {name}: {node.span.text}?"
            cx.report(Mistake(Code.ANNOTATION, "a tensor is never const, and has no default", hint), parameter.span)
        self._splits[name]()
        if name not in self._matches:
            raise Cascade
        match = self._matches[name]
        sizes = [shapes.size_of(cx, item) for item in match.items]
        shape = operands.spread(build.join(*sizes))
        with cx.assuming(match.present):
            self._agree(match, shape)
        declaration = f"{name} is declared as {names.one_line(node.span)} on line {node.span.line}"
        view = partial(View, name, shape=shape, present=match.present, declaration=declaration)
        view = partial(view, writable=parameter.inout, inout=parameter.inout)
        if self.arguments is not None:
            given = self.arguments[name].value if name in self.arguments else None
            tensor = given.tensor if isinstance(given, View) else Tensor(name, kind.type, shape, "input", True)
            if match.present is TRUE and shape is not tensor.shape:
                cx.facts.shapes.setdefault(shape, tensor.shape)
            return view(tensor)
        tensor = Tensor(name, kind.type, shape, "inout" if parameter.inout else "input", node.optional)
        if parameter.inout:
            cx.events.append(Access(tensor, None, (), parameter.span, writes=True))
        for at, binding in match.binds.items():
            sizes[at] = binding.value if isinstance(binding.value, Expr) else sizes[at]
        axes = tuple(Axes(size, at in match.binds, match.pins.get(at)) for at, size in enumerate(sizes))
        self._parameters[name] = TensorParameter(tensor, axes)
        if parameter.range:
            self._range_checks.append((parameter.range.span, partial(self._guide, name, parameter.range)))
        return view(tensor)

    def _agree(self, match: shapes.Match, shape: Expr) -> None:
        cx = self.cx
        if len(match.binds) < len(match.items):
            used = (
                node for at, item in enumerate(match.items) if at not in match.binds for node in tree.walk(item.size)
            )
            owners = {
                self._owners[node.text]: None
                for node in used
                if isinstance(node, tree.Name) and node.text in self._owners
            }
            others = " and ".join(owner for owner in owners if owner != match.name)
            message = f"{match.name} has shape ", match.actual, f", but {shapes.pattern(match.node)} must be ", shape
            same = apply("same", match.actual, shape)
            if cx.facts.constant(build.sub(build.rank(match.actual), build.rank(shape))):
                same = FALSE
            cx.require(same, *message, f" to agree with {others}" if others else "")
        if not cx.inlined and any(item.group for item in match.items):
            shapes.limit_rank(cx, shape, f"{match.name} has ")

    def _guide(self, name: str, node: tree.Range) -> None:
        ends = [end if end is None or isinstance(end, Expr) else end.at(F64) for end in self._ends(node)]
        self._parameters[name] = replace(self._parameters[name], range=Range(*ends))

    def _ends(self, node: tree.Range) -> list[Number | None]:
        cx = self.cx
        ends = [operands.scalar(cx, cx.evaluate(end), end.span) if end else None for end in (node.low, node.high)]
        for end in ends:
            if end is not None:
                expect(cx, end, is_number, "a range's end must be a number")
                operands.on_host(cx, firm(end), node.span, "a range")
        return ends

    # Other parameters

    def _value(self, parameter: tree.Parameter, node: tree.Type, kind: Annotation) -> Value:
        cx, name = self.cx, parameter.name.text
        length = self._length(node, kind)
        given = self.arguments.get(name) if self.arguments is not None else None
        default = None
        if given is None and parameter.default is not None:
            default = self._passed(Argument(cx.evaluate(parameter.default), parameter.default.span), kind, length)
        if self.arguments is None:
            value: Expr = self._symbol(parameter, kind, length, default)
        elif given is not None:
            value = self._passed(given, kind, length)
        else:
            assert default is not None
            value = default
        if length is not None:
            # The symbol's own length is a constant, which is what this step makes true.
            actual = Apply(INT, "rank", (value,)) if self.arguments is None else build.rank(value)
            cx.require(apply("eq", actual, length), f"{name} is ", value, ", but must have length ", length)
        if kind.kind == "perm" and not cx.facts.is_permutation(value):
            value = self._permutation(name, value)
        if parameter.range:
            check = partial(self._check_range, name, value, kind, parameter.range)
            self._range_checks.append((parameter.range.span, check))
        if kind.kind != "float":
            return value
        return Loose.of(float(value.value)) if isinstance(value, Const) else Loose(partial(build.convert, value))

    def _permutation(self, name: str, given: Expr) -> Expr:
        """The order of axes, with negative ones counted from the end."""
        cx, count = self.cx, build.rank(given)
        order = given
        if not cx.facts.natural(given):
            low, high, length = (apply("splat", each, count) for each in (integer(-1), build.ZERO, count))
            wraps = apply("max", apply("min", given, high), low)
            order = cx.define(f"{name}_axes", apply("sub", given, apply("mul", wraps, length)))
        message = f"{name} is ", given, ", but must be a permutation: it must name each of ", count, " axes once"
        cx.require(apply("is_permutation", order), *message)
        return order

    def _length(self, node: tree.Type, kind: Annotation) -> Expr | None:
        axis = node.axes[0] if node.axes else None
        if axis is None or isinstance(axis, tree.AnyLength | tree.Starred | tree.Pinned):
            return None
        size = shapes.size_of(self.cx, shapes.Item(axis, group=kind.kind == "perm"))
        length = build.rank(size) if kind.kind == "perm" else size
        if isinstance(length, Const) and not 0 <= int(length.value) <= MAX_VECTOR:
            raise Mistake(Code.ANNOTATION, f"a vector has 0 to {MAX_VECTOR} elements", span=axis.span)
        return length

    def _symbol(self, parameter: tree.Parameter, kind: Annotation, length: Expr | None, default: Expr | None) -> Symbol:
        cx, name = self.cx, parameter.name.text
        if parameter.const and kind.kind in ("scalar", "float", "perm", "ints") and not isinstance(length, Const):
            hint = "const suits int, and int[n] with a literal n"
            cx.report(Mistake(Code.ANNOTATION, f"{name} cannot be a build option", hint), parameter.span)
        static = parameter.const or kind.kind in ("bool", "choice")
        fixed_length = int(length.value) if isinstance(length, Const) else None
        symbol = Symbol(kind.type.wide, name, kind.kind in ("ints", "perm"), static, fixed_length)
        if default is not None:
            cx.steps.append(Default(symbol, default))
        if kind.choices:
            cx.choices[symbol] = kind.choices
        if kind.kind == "scalar":
            cx.limits[symbol] = kind.type
        reported = "scalar" if kind.kind in ("float", "tensor") else kind.kind
        self._parameters[name] = ValueParameter(symbol, reported, kind.type, default, Range(), length, kind.choices)
        return symbol

    def _passed(self, argument: Argument, kind: Annotation, length: Expr | None) -> Expr:
        """An argument or a default, as the value that its parameter holds."""
        with operands.at(argument.span):
            value = coerced(self.cx, argument, kind, length)
            return operands.on_host(self.cx, value, argument.span, "a parameter's value")

    def _check_range(self, name: str, value: Expr, kind: Annotation, node: tree.Range) -> None:
        cx = self.cx
        if kind.kind in ("bool", "choice"):
            raise Mistake(Code.ANNOTATION, "only numbers have a range")
        low, high = (_rounded(cx, end, kind.type) if end else None for end in self._ends(node))
        tests = [compare(cx, "<=", low, value)] if low else []
        tests += [compare(cx, "<", value, high)] if high else []
        wanted: list[str | Expr] = ["at least ", _shown(node.low, low)] if node.low and low else []
        if node.high and high:
            wanted += [" and " if low else "", "below ", _shown(node.high, high)]
        condition = build.all_of(apply("every", test) if test.vector else test for test in tests)
        subject = "each element " if value.vector else ""
        cx.require(condition, f"{name} is ", value, f", but {subject}must be ", *wanted)
        if name in self._parameters:
            self._parameters[name] = replace(self._parameters[name], range=Range(low, high))


def _summands(node: tree.Expr) -> list[tree.Name]:
    """The names that a size adds up and multiplies."""
    if isinstance(node, tree.Binary) and node.operator in ("+", "-", "*"):
        return [*_summands(node.left), *_summands(node.right)]
    return [node] if isinstance(node, tree.Name) else []


def _shown(node: tree.Expr, end: Expr) -> str | Expr:
    literal = not any(isinstance(each, tree.Name) for each in tree.walk(node))
    return names.one_line(node.span) if literal else end


def _rounding(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "float" else Scalar.F32


def _rounded(cx: Context, end: Number, type_: Type) -> Expr:
    """A range's end in a float parameter's type. Integers compare exactly, so they need no rounding."""
    if type_.always("float") or (isinstance(end, Loose) and type_.ever("float")):
        return cast(cx, end, derive(_rounding, type_))
    return firm(end)


def _takes(to: Scalar, value: Scalar) -> bool:
    return value is not Scalar.STRING and (to.kind not in ("integer", "bool") or value.kind != "float")


def coerced(cx: Context, argument: Argument, kind: Annotation, length: Expr | None = None) -> Expr:
    """A value as a parameter of some kind holds it."""
    value, span = argument.value, argument.span
    match kind.kind:
        case "ints" | "perm":
            if isinstance(value, Expr) and not value.vector and length is not None:
                return apply("splat", operands.integer(cx, value, span, "this argument"), length)
            return operands.vector(cx, value, span)
        case "int":
            return operands.integer(cx, value, span, "this argument")
        case "bool":
            return reach.settled(operands.condition(cx, value, span))
        case "choice":
            if not (isinstance(value, Expr) and value.type == STRING):
                raise unexpected(value, "a string", span)
            _check_choices(cx, value, kind.choices)
            return value
    number = operands.scalar(cx, value, span)
    if found := cx.offender(_takes, kind.type, firm(number).type):
        (to, given), when = found
        raise Mistake(Code.NARROWING, f"expected {to}, but this is {spelled(given)}{when}", "cast it")
    if kind.type.ever("integer"):
        check_literals(cx, derive(_literal_home, kind.type), number)
    return adapt(cast(cx, number, kind.type), kind.type.wide)


def _literal_home(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "integer" else Scalar.F64


def _check_choices(cx: Context, value: Expr, choices: tuple[str, ...]) -> None:
    match bare(value):
        case Const(value=text):
            check_among(str(text), choices)
        case Apply(operation="select", operands=(_, a, b)):
            _check_choices(cx, a, choices)
            _check_choices(cx, b, choices)
        case other if not set(cx.choices.get(other, ())) <= set(choices) and cx.planned(value):
            among = build.any_of(apply("eq", value, string(choice)) for choice in choices)
            cx.require(among, value, f" is not one of {', '.join(choices)}")
