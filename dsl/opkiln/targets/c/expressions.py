"""Prints host expressions as C.

An `int`, a truth and a string have C's own types, and a vector is an `ok_vector`. Any other value is an
`ok_number`, which carries its type, because the call may decide that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from opkiln.host.descriptions import CALL, Invoke, Item, Listing, Member, Shared
from opkiln.host.intrinsics import Intrinsic, ItemSize, TargetFact, TypeName, Window
from opkiln.ir import build
from opkiln.ir.expressions import (
    FALSE,
    TRUE,
    Accumulator,
    Apply,
    Attribute,
    Checked,
    Comprehension,
    Const,
    Convert,
    Expr,
    Fold,
    Index,
    Named,
    Reduce,
    Symbol,
    TypeTest,
    Widen,
)
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Op
from opkiln.ir.types import F64, INT, STRING, TRUTH, Planned, Scalar, Type, TypeVariable, variable
from opkiln.schedules.routines.names import spelled
from opkiln.targets.c.functions import Translator, bare, joined
from opkiln.targets.c.text import distinct, literal, type_constant
from opkiln.targets.text import LONGEST_LOCAL

_C_TYPES = {INT: "int64_t", TRUTH: "bool", STRING: "const char *"}
_SIGNS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
# The operations on `int`s that have a function of their own. Those that may refuse the call take it first.
_MAY_REFUSE = ("add", "sub", "mul", "floordiv", "neg", "abs")
_TOTAL = ("mod", "min", "max", "slice", "same", "every", "broadcastable", "inside")
_LOWEST, _HIGHEST = Scalar.INT.limits


class Printer:
    """Gives an expression's text. C has no loops in expressions, so those are first added to `lines`."""

    def __init__(self, op: Op, shared: Translator) -> None:
        self.lines: list[str] = []
        # The declarations of the tables of types that the text refers to.
        self.tables: list[str] = []
        # The messages that launches refer to by position, and the number of each field of the argument struct.
        self.faults: list[str] = []
        self.fields = {each.name: number for number, each in enumerate((*op.parameters, *op.outputs))}
        self._fault_positions: dict[tuple[str, ...], int] = {(): 0}
        self._variables, self._shared = [each.name for each in op.type_variables], shared
        self._table_names: dict[Type, str] = {}
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()

    def name(self, name: str, key: object = None) -> str:
        """The identifier for a symbol or tensor; or, with a `key`, for something else that has this name."""
        key = key or name
        if key not in self._names:
            self._names[key] = distinct(f"{spelled(name)[:LONGEST_LOCAL].strip('_') or 'unnamed'}_", self._taken)
        return self._names[key]

    def declare(self, like: Expr, name: str, value: str | None = None) -> str:
        c_type = "ok_vector" if like.vector else _C_TYPES.get(like.type, "ok_number")
        if isinstance(like, Invoke):
            c_type = str(self._shared.c_type(self._shared.result(like.function)))
        self.lines.append(f"{c_type}{' ' * (c_type[-1] != '*')}{name}{f' = {value}' if value else ''};")
        return name

    @contextmanager
    def block(self, opening: str, braced: bool = True) -> Iterator[None]:
        outer, self.lines = self.lines, []
        yield
        inner = [f"{opening} {{", *(f"    {line}" if line else "" for line in self.lines), "}"]
        self.lines = [*outer, *([f"{opening} {self.lines[0]}"] if len(self.lines) == 1 and not braced else inner)]

    @contextmanager
    def loop(self, counter: str, count: str) -> Iterator[None]:
        end = self._temporary("end")
        with self.block(f"for (int64_t {counter} = 0, {end} = {count}; ok_below(c, {counter}, {end}); {counter}++)"):
            yield

    def type(self, type_: Type) -> str:
        if not type_.variables:
            return type_constant(type_.table[0])
        first = type_.variables[0]
        if not isinstance(first, Planned) and type_ in (variable(first), variable(first).wide):
            given = f"c->types[{self._variables.index(first.name)}]"
            return given if type_ == variable(first) else f"ok_types[{given}].wide"
        if type_ not in self._table_names:
            name = self._table_names[type_] = self._temporary("types")
            self.tables.append(f"static const ok_type {name}[] = {{{', '.join(map(type_constant, type_.table))}}};")
        position = self._case(first)
        for each in type_.variables[1:]:
            position = f"({position}) * {len(each.domain)} + {self._case(each)}"
        return f"{self._table_names[type_]}[{position}]"

    def _case(self, each: TypeVariable) -> str:
        """The position of a variable's type in its domain."""
        return (
            f"!{self.name(each.name)}" if isinstance(each, Planned) else f"c->cases[{self._variables.index(each.name)}]"
        )

    def __call__(self, node: Expr) -> str:
        """Text that needs brackets before it is an operand."""
        return bare(self.operand(node))

    def number(self, node: Expr) -> str:
        """A scalar as an `ok_number`."""
        if node.type == INT:
            return f"ok_int({self(node)})"
        return f"ok_truth({self(node)})" if node.type == TRUTH else self(node)

    def operand(self, node: Expr) -> str:
        """Text that binds as tightly as a name does. If it starts with a bracket, the matching one ends it."""
        match node:
            case Const():
                return self._constant(node)
            case Symbol(name=name):
                return self.name(name)
            case Index(name=name, serial=serial) | Accumulator(name=name, serial=serial):
                return self.name(name, (type(node), serial))
            case Named(value=value) | Checked(value=value):
                return self.operand(value)
            case Attribute(tensor=tensor, name=name):
                return f"{self.name(tensor)}.{name}"
            case TypeTest(subject=subject, among=among):
                bits = " | ".join(f"OK_BIT({type_constant(each)})" for each in subject.scalars if each in among)
                return f"((OK_BIT({self.type(subject)}) & ({bits or 0})) != 0)"
            case Convert(value=value, saturate=saturate, quantization=quantization):
                arguments = self.number(value), self.type(node.type), str(saturate).lower(), *map(self, quantization)
                return unboxed(node.type, self._call("quantize" if quantization else "convert", *arguments))
            case Widen(value=value, quantization=quantization):
                function = "dequantize" if quantization else "widen"
                return unboxed(node.type, self._call(function, self.number(value), *quantization))
            case Apply():
                return self._operation(node)
            case Comprehension():
                return self._comprehension(node)
            case Fold():
                return self._fold(node)
            case Reduce():
                return self._search(node) if node.kind in ("argmax", "argmin") else self._reduction(node)
        return self._of_schedule(node)

    def _of_schedule(self, node: Expr) -> str:
        match node:
            case Intrinsic(name=name, operands=operands):
                return self._call(name, "c", *(each for each in operands if each is not CALL))
            case TargetFact(name=name):
                return f"c->target.{name}"
            case ItemSize(subject=subject):
                return f"ok_types[{self.type(subject)}].bytes"
            case TypeName(subject=subject):
                return self._call("type_option", self.type(subject))
            case Invoke(function=function, operands=operands, keywords=keywords):
                texts, count = list(map(self.operand, operands)), len(operands) - len(keywords)
                return self._shared.call(function, texts[:count], dict(zip(keywords, texts[count:], strict=True)))
            case Member(record=record, name=name):
                return f"{self(record)}->{name}"
            case Item(source=source, position=position):
                return f"{self.operand(source)}.at[{self(position)}]"
            case Shared(name=name):
                return f"OK_{name}" if name.isupper() else f"&c->{name}"
            case Listing():
                return self._listing(node)
            case Window(tensor=tensor, part=part):
                return self.name(f"{tensor}_{part}", node)
        raise TypeError(f"{type(node).__name__} is no host expression")

    def _listing(self, node: Listing) -> str:
        values, texts = node.operands, node.texts
        match node.kind:
            case "BufferName":
                return str(self.fields[texts[0]])
            case "Faults":
                if texts not in self._fault_positions:
                    self._fault_positions[texts] = len(self.faults) + 1
                    self.faults += texts
                return str(self._fault_positions[texts])
            case "Guards":
                return self.operand(build.apply("not", build.all_of(values)))
            case "Scalars":
                return joined([(f"ok_slot({self.number(each)})", False) for each in values])
            case "Options":
                parts = [f"{literal(f' -D{name}=')}, {self._option(values[n])}" for n, name in enumerate(texts)]
                return f"OK_TEXT({', '.join(parts)})" if parts else '""'
        return f"OK_LIST(ok_{node.kind}, {', '.join([*map(self, values), 'NULL'])})"

    def _option(self, value: Expr) -> str:
        if isinstance(value, TypeName):
            return self(value)
        if value.type == STRING:
            return self._call("string_option", "c", value)
        return self._call("show_int", "c", value) if value.type in (INT, TRUTH) else self.shown(value)

    def shown(self, value: Expr) -> str:
        """A value as text."""
        if value.vector:
            return f"ok_show_vector(c, {self(value)}, {self.type(value.type)})"
        if value.type == INT:
            return self._call("show_int", "c", value)
        return self(value) if value.type == STRING else f"ok_show(c, {self.number(value)})"

    def _temporary(self, name: str) -> str:
        return distinct(name, self._taken)

    def _call(self, name: str, *operands: Expr | str) -> str:
        return f"ok_{name}({', '.join(each if isinstance(each, str) else self(each) for each in operands)})"

    def _constant(self, node: Const) -> str:
        value = node.value
        if isinstance(value, str):
            return literal(value)
        if node.type == TRUTH:
            return "true" if value else "false"
        if node.type == INT:
            if not _LOWEST <= value <= _HIGHEST:
                return "ok_beyond_64_bits(c)"
            return "INT64_MIN" if value == _LOWEST else str(int(value))
        if isinstance(value, float) or not _LOWEST < value < 1 << 64:
            real = float(value)
            text = "NAN" if math.isnan(real) else repr(real).replace("inf", "INFINITY")
            exact = f"ok_real({text})"
        else:
            exact = f"ok_int({int(value)})" if value <= _HIGHEST else f"ok_wrapped(OPKILN_U64, {value}u)"
        is_f64 = node.type == F64 and exact.startswith("ok_real")
        return exact if is_f64 else self._call("convert", exact, self.type(node.type), "false")

    def _operation(self, node: Apply) -> str:
        name, operands = node.operation, node.operands
        if operands and operands[0].vector and node.vector and (name == "select" or name in ELEMENTWISE):
            return self._on_each(node)
        match name, operands:
            case "pack" | "concat", _:
                return joined([(self.operand(item), item.vector) for item in build.items(node)])
            case "select", (condition, a, b):
                return self._choice(node, condition, a, b)
            case "and", (a, b):
                return self._choice(node, a, b, FALSE)
            case "or", (a, b):
                return self._choice(node, a, TRUE, b)
            case "not", (value,):
                return f"(!{self.operand(value)})"
            case "element", _:
                return self._call("at", *operands)
            case "rank", (vector,):
                return f"{self.operand(vector)}.count"
            case "add" | "sub", (a, b) if _is_small(node):
                return f"({self.operand(a)} {'+' if name == 'add' else '-'} {self.operand(b)})"
            case "code", (value,):
                return self._call("code", self.number(value))
            case "from_code" | "bitcast", (value,):
                return unboxed(node.type, self._call(name, self.number(value), self.type(node.type)))
            case "eq" | "ne", (a, b) if a.type == STRING:
                return f"ok_is({self(a)}, {self(b)})" if name == "eq" else f"(!ok_is({self(a)}, {self(b)}))"
            case _, (a, b) if name in _SIGNS and a.type in (INT, TRUTH):
                return f"({self.operand(a)} {_SIGNS[name]} {self.operand(b)})"
        if name not in ELEMENTWISE or (operands[0].type == INT and name in (*_MAY_REFUSE, *_TOTAL)):
            return self._call(name, *(() if name in _TOTAL else ("c",)), *operands)
        arguments = f"OK_OP_{name.upper()}", *map(self.number, (*operands, build.ZERO)[:2])
        if ELEMENTWISE[name].gives_truth:
            return self._call("test", *arguments)
        return unboxed(node.type, self._call("compute", "c", *arguments))

    def _apart(self, node: Expr) -> tuple[list[str], str]:
        """An operand's text, and the lines that must come before it."""
        outer, self.lines = self.lines, []
        text = self.operand(node)
        lines, self.lines = self.lines, outer
        return lines, text

    def _choice(self, node: Apply, condition: Expr, a: Expr, b: Expr) -> str:
        """Only the branch that is taken may run, since the other might refuse the call."""
        test = self.operand(condition)
        (a_lines, a_text), (b_lines, b_text) = self._apart(a), self._apart(b)
        if not a_lines and not b_lines:
            if node.operation == "select":
                return f"({test} ? {a_text} : {b_text})"
            test = bare(test) if getattr(condition, "operation", None) == node.operation else test
            return f"({test} && {a_text})" if node.operation == "and" else f"({test} || {b_text})"
        result = self.declare(node, self._temporary("chosen"))
        for opening, lines, text in ((f"if ({test})", a_lines, a_text), ("else", b_lines, b_text)):
            with self.block(opening):
                self.lines += [*lines, f"{result} = {text};"]
        return result

    def _new_vector(self, like: Expr, count: str) -> tuple[str, str]:
        """The names of a new vector and of its elements."""
        result, elements = self.declare(like, self._temporary("vector")), self._temporary("elements")
        self.lines.append(f"int64_t *{elements} = ok_new(c, &{result}, {count});")
        return result, elements

    def _on_each(self, node: Apply) -> str:
        if node.operation in ("add", "sub", "mul", "floordiv"):
            return self._call("each", "c", f"ok_{node.operation}", *node.operands)
        vectors = [self.declare(each, self._temporary("operand"), self(each)) for each in node.operands]
        count = f"{vectors[0]}.count"
        for vector in vectors[1:]:
            count = f"ok_max({count}, {vector}.count)"
        result, elements = self._new_vector(node, count)
        scalars = tuple(Symbol(each.type, f"each {letter}") for each, letter in zip(node.operands, "abc", strict=False))
        position = self._temporary("position")
        with self.loop(position, f"{result}.count"):
            for scalar, vector in zip(scalars, vectors, strict=True):
                self.declare(scalar, self(scalar), f"ok_at({vector}, {position})")
            self._assign(f"{elements}[{position}]", Apply(node.type, node.operation, scalars))
        return result

    def _assign(self, place: str, value: Expr) -> None:
        text = self(value)
        self.lines.append(f"{place} = {text};")

    def _comprehension(self, node: Comprehension) -> str:
        result, elements = self._new_vector(node, self(node.index.extent))
        with self.loop(self(node.index), f"{result}.count"):
            self._assign(f"{elements}[{self(node.index)}]", node.element)
        return result

    def _fold(self, node: Fold) -> str:
        results = [self.declare(each, self._temporary("folded"), self(each.start)) for each in node.states]
        with self.loop(self(node.index), self(node.index.extent)):
            for state, result in zip(node.states, results, strict=True):
                self.declare(state, self(state.accumulator), result)
            for state, result in zip(node.states, results, strict=True):
                self._assign(result, state.step)
        return results[0]

    @contextmanager
    def _terms(self, indices: tuple[Index, ...], condition: Expr) -> Iterator[None]:
        """Lines that are added inside run once for each term of a reduction."""
        if not indices:
            if condition is not TRUE:
                test = self.operand(condition)
                self.lines.append(f"if (!{test}) continue;")
            yield
        elif indices[0].vector:
            extent = self.declare(indices[0], self._temporary("extent"), self(indices[0].extent))
            ordinal = self._temporary("ordinal")
            with self.loop(ordinal, f"ok_size(c, {extent})"):
                self.declare(indices[0], self(indices[0]), f"ok_unravel(c, {ordinal}, {extent})")
                with self._terms(indices[1:], condition):
                    yield
        else:
            with self.loop(self(indices[0]), self(indices[0].extent)), self._terms(indices[1:], condition):
                yield

    def _reduction(self, node: Reduce) -> str:
        operation = {"sum": "add", "prod": "mul", "any": "or", "all": "and"}.get(node.kind, node.kind)
        if node.kind in ("max", "min"):
            start = unboxed(node.type, self._call("extreme", self.type(node.type), str(node.kind == "min").lower()))
        else:
            start = self(Const(node.type, int(node.kind in ("prod", "all"))))
        if node.kind == "sum" and node.type.ever("float"):
            return self._float_sum(node, start)
        total = Symbol(node.type, self._temporary("running total"))
        result = self.declare(node, self(total), start)
        with self._terms(node.indices, node.condition):
            self._assign(result, Apply(node.type, operation, (total, node.term)))
        return result

    def _float_sum(self, node: Reduce, zero: str) -> str:
        pairs = self._temporary("pairs")
        self.lines.append(f"ok_pairs {pairs} = {{0}};")
        with self._terms(node.indices, node.condition):
            term = self.number(node.term)
            self.lines.append(f"ok_add_in_pairs(c, &{pairs}, {term});")
        return self.declare(node, self._temporary("total"), f"ok_sum_of_pairs(c, &{pairs}, {zero})")

    def _search(self, node: Reduce) -> str:
        found, best, term = self.declare(node, self._temporary("found"), "-1"), *map(self._temporary, ("best", "term"))
        self.lines.append(f"ok_number {best} = ok_int(0);")
        with self._terms(node.indices, node.condition):
            value = self.number(node.term)
            self.lines.append(f"ok_number {term} = {value};")
            with self.block(f"if ({found} < 0 || ok_beats({term}, {best}, {str(node.kind == 'argmax').lower()}))"):
                self.lines += [f"{found} = {self(node.indices[0])};", f"{best} = {term};"]
        return found


def _is_small(node: Expr) -> bool:
    """Whether it is a sum of lengths and small numbers, which cannot overflow."""
    if isinstance(node, Apply) and node.operation in ("add", "sub"):
        return all(map(_is_small, node.operands))
    is_short = isinstance(node, Const) and node.type == INT and abs(int(node.value)) < 1 << 16
    return is_short or (isinstance(node, Apply) and node.operation == "rank")


def unboxed(type_: Type, number: str) -> str:
    """An `ok_number` as the C type that values of its type have."""
    if type_ == INT:
        return f"{number}.whole"
    return f"({number}.whole != 0)" if type_ == TRUTH else number
