"""Prints host expressions as Python."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from opkiln.host.descriptions import Invoke, Item, Listing, Member, Shared
from opkiln.host.intrinsics import Intrinsic, ItemSize, TargetFact, TypeName, Window
from opkiln.host.tidying import choice_of, operands_of
from opkiln.ir import build
from opkiln.ir.expressions import (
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
    walk,
)
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import CLASSES, F32, F64, I32, INT, Planned, Scalar, Type, TypeVariable, instantiations, variable
from opkiln.schedules.routines.names import spelled
from opkiln.targets.text import LONGEST_LOCAL, python_literal

_ATOM, _UNARY, _SUM, _COMPARISON, _NOT, _CHOICE = 16, 14, 12, 6, 5, 1
_ARITHMETIC = {"mul": ("*", 13), "add": ("+", _SUM), "sub": ("-", _SUM)}
_LOGIC = {"and": ("and", 4), "or": ("or", 3)}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "same": "=="}
_OPPOSITES = {"<": ">=", "<=": ">", "==": "!=", "!=": "=="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_BUILT_INS = {"rank": "len", "size": "prod", "every": "all"}
_ON_INTS = {"shl": "shl", "shr": "shr", "pow": "power"}
_ON_SPANS = {f"span_{name}": each for name, each in (_ARITHMETIC | {"div": ("//", 13), "mod": ("%", 13)}).items()}
_ORDINALS = [
    "second",
    "third",
    "fourth",
    "fifth",
    "sixth",
    "seventh",
    "eighth",
    "ninth",
    "tenth",
    "eleventh",
    "twelfth",
    "thirteenth",
    "fourteenth",
    "fifteenth",
    "sixteenth",
]
# What a planner's own text needs.
_RESERVED = "call target float len min max abs all any sum range tuple plan _ l O I"

Text = tuple[str, int]


class Printer:
    """Spec names keep clear of the `helpers`: those that the text may import."""

    def __init__(self, helpers: Iterable[str] = ()) -> None:
        # The variable for each of the call's types that the text has used, and the lines that name other types.
        self.given_types: dict[str, str] = {}
        self.types: dict[str, None] = {}
        self.planned_types: dict[str, None] = {}
        # Those of the vectors that the planner has checked so far.
        self.lengths: dict[Expr, int] = {}
        # The variables that hold a `Span` now.
        self.spans: set[Expr] = set()
        self._names: dict[object, str] = {}
        self._texts: dict[Expr, Text] = {}
        self._taken = {*_RESERVED.split(), *helpers}

    def name(self, name: str, key: object = None) -> str:
        """The identifier for a symbol or tensor; or, with a `key`, for something else that has this name."""
        key = key or name
        if key not in self._names:
            unique = _with_ordinal(spelled(name)[:LONGEST_LOCAL])
            while unique in self._taken or keyword.iskeyword(unique):
                unique += "_"
            self._taken.add(unique)
            self._names[key] = unique
        return self._names[key]

    def __call__(self, node: Expr) -> str:
        return self._text(node)[0]

    def type(self, type_: Type) -> str:
        """An expression for the type's name."""
        if not type_.variables:
            return python_literal(str(type_.table[0]))
        first = type_.variables[0]
        if type_ == variable(first):
            return self._chosen(first)
        if type_ == variable(first).wide:
            return self._type_variable(f"{self._chosen(first)}_wide", f"WIDE[{self._chosen(first)}]", type_)
        name = f"{type_.variables[-1].name}_{'_or_'.join(map(str, type_.scalars[:3]))}"
        return self._type_variable(name, self._looked_up(type_, list(instantiations(type_.variables))), type_)

    def _looked_up(self, type_: Type, cases: list[Any]) -> str:
        """A type's name in some of its instantiations."""
        varying = [each for each in type_.variables if len({case[each.name] for case in cases}) > 1]
        for each in varying:
            if isinstance(each, Planned):
                a, b = (self._looked_up(type_, [n for n in cases if n[each.name] is one]) for one in each.domain)
                return a if a == b else f"{f'({a})' if ' if ' in a else a} if {self.name(each.name)} else {b}"
        if len(varying) > 1:
            return self._by_first_variable(type_, cases, varying[0])
        found = {" ".join(str(case[each.name]) for each in varying): str(type_.at(case)) for case in cases}
        usual = max(found.values(), key=list(found.values()).count)
        if not (table := {key: value for key, value in found.items() if value != usual}):
            return python_literal(usual)
        key = self._chosen(varying[0])
        other = {str(each): found[str(each)] for each in varying[0].domain if str(each.wide) != found[str(each)]}
        if len(other) < len(table):
            return f"{python_literal(other)}.get({key}, WIDE[{key}])" if other else f"WIDE[{key}]"
        return f"{python_literal(table)}.get({key}, {python_literal(usual)})"

    def _by_first_variable(self, type_: Type, cases: list[Any], first: TypeVariable) -> str:
        """A choice for each set of that variable's types under which the others decide alike."""
        alike: dict[str, list[str]] = {}
        for scalar in first.domain:
            own = self._looked_up(type_, [case for case in cases if case[first.name] is scalar])
            alike.setdefault(f"({own})" if " if " in own else own, []).append(str(scalar))
        *others, last = sorted(alike, key=lambda text: len(alike[text]))
        tests = (
            f"== {python_literal(own[0])}" if len(own) == 1 else f"in {python_literal(tuple(own))}"
            for own in map(alike.__getitem__, others)
        )
        return (
            "".join(f"{text} if {self._chosen(first)} {test} else " for text, test in zip(others, tests, strict=True))
            + last
        )

    def _chosen(self, each: TypeVariable) -> str:
        if not isinstance(each, Planned):
            self.given_types[each.name] = self.name(each.name, ("type", each.name))
            return self.given_types[each.name]
        first, second = (python_literal(str(scalar)) for scalar in each.domain)
        return self._type_variable(
            f"{each.name}_type", f"{first} if {self.name(each.name)} else {second}", variable(each)
        )

    def _type_variable(self, name: str, value: str, type_: Type) -> str:
        local = self.name(name, ("type", value))
        is_planned = any(isinstance(each, Planned) for each in type_.variables)
        (self.planned_types if is_planned else self.types)[f"{local} = {value}"] = None
        return local

    def _operand(self, node: Expr, binds: int) -> str:
        text, precedence = self._text(node)
        return text if precedence >= binds else f"({text})"

    def _call(self, name: str, *operands: Expr | str) -> Text:
        return f"{name}({', '.join(each if isinstance(each, str) else self(each) for each in operands)})", _ATOM

    def _text(self, node: Expr) -> Text:
        if node not in self._texts:
            self._texts[node] = self._spelled(node)
        return self._texts[node]

    def forget(self) -> None:
        """For when variables come to stand for other things."""
        self._texts.clear()

    def _spelled(self, node: Expr) -> Text:
        match node:
            case Const():
                return _constant(node)
            case Symbol(name=name):
                return self.name(name), _ATOM
            case Index(name=name, serial=serial) | Accumulator(name=name, serial=serial):
                return self.name(name, serial), _ATOM
            case Named(value=value) | Checked(value=value):
                return self._text(value)
            case Attribute(tensor=tensor, name="present"):
                return f"{self.name(tensor)} is not ABSENT", _COMPARISON
            case Attribute(tensor=tensor, name=name):
                return f"{self.name(tensor)}.{name}", _ATOM
            case TypeTest():
                return self._type_test(node, True)
            case Convert(value=value, quantization=()) if node.type == INT and value.type == I32:
                return self._text(value)
            case Convert(value=value, quantization=()) if node.type == F64 and value.type in (INT, F32):
                return self._call("float", value)
            case Convert(value=value, saturate=saturate, quantization=quantization):
                more: tuple[Expr | str, ...] = (str(saturate), *quantization) if saturate or quantization else ()
                return self._call("convert", value, self.type(node.type), *more)
            case Widen(value=value, quantization=quantization):
                return self._call("widen", value, self.type(value.type), *quantization)
            case Apply(operation="neg", operands=(Apply(operation="floordiv", operands=(a, b)),)) if (
                node.type == INT and not node.vector and isinstance(a, Apply) and a.operation == "neg"
            ):
                return self._call("ceildiv", a.operands[0], b)
            case Apply():
                return self._operation(node)
            case Comprehension() | Reduce() | Fold():
                return self._in_own_scope(node)
        return self._of_schedule(node)

    def _of_schedule(self, node: Expr) -> Text:
        match node:
            case Intrinsic(name=name, operands=(a, b)) if name in _ON_SPANS:
                sign, binds = _ON_SPANS[name]
                a, b = (b, a) if sign in "+*" and _span_or_value(a) is not a else (a, b)
                value = _span_or_value(b)
                right = self._span(b, binds + 1) if value is b else self._operand(value, binds + 1)
                return f"{self._span(a, binds)} {sign} {right}", binds
            case Intrinsic(name=name, operands=operands) if name.startswith("span_"):
                return self._call(name, *map(_span_or_value, operands))
            case Intrinsic(name="reach", operands=(shape, steps, Const(value=0))):
                return self._call("reach", shape, steps)
            case Intrinsic(name="affine", operands=(Attribute(tensor=tensor) as base, steps, start)) if (
                base.name == "offset" and steps is Attribute(INT, tensor, "strides")
            ):
                return self._call("place", self.name(tensor), start)
            case Intrinsic(name=name, operands=operands):
                return self._call(f"{name}", *operands)
            case TargetFact(name=name):
                return f"target.{name}", _ATOM
            case ItemSize(subject=subject):
                return f"BYTES[{self.type(subject)}]", _ATOM
            case TypeName(subject=subject):
                return self.type(subject), _ATOM
            case Invoke(function=function, operands=operands, keywords=keywords):
                prefixes = [*[""] * (len(operands) - len(keywords)), *(f"{each}=" for each in keywords)]
                return self._call(function, *map(str.__add__, prefixes, map(self, operands)))
            case Member(record=record, name=name):
                return f"{self(record)}.{name}", _ATOM
            case Item(source=source, position=position):
                return f"{self._operand(source, _ATOM)}[{self(position)}]", _ATOM
            case Shared(name=name):
                return name, _ATOM
            case Listing():
                return self._listing(node), _ATOM
            case Window(tensor=tensor, part=part):
                return self.name(f"{tensor}_{part}", node), _ATOM
        raise TypeError(f"{type(node).__name__} is no host expression")

    def is_span(self, node: Expr) -> bool:
        if isinstance(node, Apply) and node.operation == "select":
            return any(map(self.is_span, node.operands[1:]))
        return (
            node.name.startswith(("span_", "reach", "unbounded")) if isinstance(node, Intrinsic) else node in self.spans
        )

    def _span(self, node: Expr, binds: int) -> str:
        """A vector of two as a `Span`."""
        if self.is_span(node):
            return self._operand(node, binds)
        if (value := _span_or_value(node)) is not node:
            return self._call("exactly", value)[0]
        return f"between({self.items(node)})"

    def items(self, vector: Expr) -> str:
        return ", ".join(
            f"*{self._operand(each, _ATOM)}" if each.vector else self(each) for each in build.items(vector)
        )

    def _listing(self, node: Listing) -> str:
        texts, values = list(map(python_literal, node.texts)), list(map(self, node.operands))
        match node.kind:
            case "BufferName":
                return texts[0]
            case "Options":
                return f"{{{', '.join(map('{}: {}'.format, texts, values))}}}"
            case "Guards":
                values = list(map("({}, {})".format, values, texts))
            case "Scalars":
                text = ", ".join(map(self._scalar, node.operands))
                text = re.sub(r'\("f32", (\w+)\.scale\), \("i32", \1\.zero_point\)', r"*quantization(\1)", text)
                while (joined := re.sub(r"(\*quantization\([\w, ]+)\), \*quantization\(", r"\1, ", text)) != text:
                    text = joined
                if re.fullmatch(r"\*quantization\([\w, ]+\)", text):
                    return text[1:]
                return f"({text}{',' * (len(values) == 1)})"
        return f"({', '.join(values or texts)}{',' * (len(values or texts) == 1)})"

    def _scalar(self, node: Expr) -> str:
        if isinstance(node, Convert) and not node.saturate and not node.quantization:
            return self._call("typed", self.type(node.type), node.value)[0]
        return f"({self.type(node.type)}, {self(node)})"

    def _in_own_scope(self, node: Comprehension | Reduce | Fold) -> Text:
        """Later loops may give their indices the same names."""
        known, text = set(self._texts), self._loop(node)
        for each in node.binds:
            self._taken.discard(self._names.pop(getattr(each, "serial", None), ""))
        self._texts = {each: found for each, found in self._texts.items() if each in known or not each.free}
        return text

    def _loop(self, node: Comprehension | Reduce | Fold) -> Text:
        if isinstance(node, Comprehension):
            return f"tuple({self(node.element)}{self._clauses([node.index])})", _ATOM
        if isinstance(node, Fold) and node.others:
            names = ", ".join(self(state.accumulator) for state in node.states)
            step = f"lambda {names}, {self(node.index)}: ({', '.join(self(state.step) for state in node.states)})"
            return self._call("fold_several", step, node.index.extent, *(state.start for state in node.states))
        if isinstance(node, Fold):
            step = f"lambda {self(node.accumulator)}, {self(node.index)}: {self(node.step)}"
            return self._call("fold", step, node.index.extent, node.start)
        clauses = self._clauses(node.indices) + (
            "" if node.condition is TRUE else f" if {self._operand(node.condition, _CHOICE + 1)}"
        )
        if node.kind in ("argmax", "argmin"):
            return self._call(
                "position_of", f'"{node.kind}"', f"(({self(node.indices[0])}, {self(node.term)}){clauses})"
            )
        if node.kind in ("any", "all") or (node.kind == "sum" and node.type == INT):
            return f"{node.kind}({self(node.term)}{clauses})", _ATOM
        return self._call("reduce", f'"{node.kind}"', self.type(node.type), f"({self(node.term)}{clauses})")

    def _clauses(self, indices: Iterable[Index]) -> str:
        return "".join(
            f" for {self(each)} in {'positions' if each.vector else 'range'}({self(each.extent)})" for each in indices
        )

    def _operation(self, node: Apply) -> Text:
        name, operands = node.operation, node.operands
        if operands and operands[0].vector and node.vector and (name == "select" or name in ELEMENTWISE):
            return self._on_each(node)
        match name, operands:
            case "pack" | "concat", _:
                return f"({self.items(node)}{',' * (len(build.items(node)) == 1)})", _ATOM
            case "splat", (Const(value=0), length) if node.type == INT:
                return self._call("zeros", length)
            case "splat", (value, length):
                return f"({self(value)},) * {self._operand(length, _UNARY)}", _ARITHMETIC["mul"][1]
            case "slice", (vector, start, stop):
                first, last = (
                    "" if start is build.ZERO else self(start),
                    "" if stop is build.rank(vector) else self(stop),
                )
                return f"{self._operand(vector, _ATOM)}[{first}:{last}]", _ATOM
            case "element", (vector, Const(value=position)) if 0 <= int(position) < self.lengths.get(vector, 0):
                return f"{self._operand(vector, _ATOM)}[{position}]", _ATOM
            case "element", _:
                return self._call("at", *operands)
            case "select", (condition, a, b):
                branch, test = (
                    self._span if self.is_span(node) else self._operand,
                    self._operand(condition, _CHOICE + 1),
                )
                return f"{branch(a, _CHOICE + 1)} if {test} else {branch(b, _CHOICE)}", _CHOICE
            case "or", _ if len(subjects := set(map(choice_of, tests := operands_of("or", node)))) == 1 and all(
                subjects
            ):
                choices = ", ".join(self(test.children[1]) for test in tests)
                return f"{self._operand(tests[0].children[0], _COMPARISON + 1)} in ({choices})", _COMPARISON
            case "not", (value,):
                return self._negation(value)
            case comparison, (a, b) if comparison in _COMPARISONS:
                return self._comparison(_COMPARISONS[comparison], a, b)
            case "code", (value,):
                return self._text(value)
            case "bitcast", (value,):
                return self._call("bitcast", value, self.type(value.type), self.type(node.type))
            case "from_code", (value,):
                return self._call("clamp_code", value, self.type(node.type))
        return self._arithmetic(node)

    def _comparison(self, sign: str, a: Expr, b: Expr) -> Text:
        # A constant, or a dimension, reads best on the right.
        if _is_plain(a) > _is_plain(b):
            sign, a, b = _MIRRORED.get(sign, sign), b, a
        return f"{self._operand(a, _COMPARISON + 1)} {sign} {self._operand(b, _COMPARISON + 1)}", _COMPARISON

    def _type_test(self, test: TypeTest, holds: bool) -> Text:
        names = [str(each) for each in Scalar if each in test.among]
        if kind := next((name for name, scalars in CLASSES.items() if set(scalars) == test.among), None):
            return f"{self.type(test.subject)} {'in' if holds else 'not in'} {kind.upper()}", _COMPARISON
        if len(names) == 1:
            return f"{self.type(test.subject)} {'==' if holds else '!='} {python_literal(names[0])}", _COMPARISON
        return f"{self.type(test.subject)} {'in' if holds else 'not in'} {python_literal(names)}", _COMPARISON

    def _negation(self, node: Expr) -> Text:
        match node:
            case TypeTest():
                return self._type_test(node, False)
            case Attribute(tensor=tensor, name="present"):
                return f"{self.name(tensor)} is ABSENT", _COMPARISON
            # With NaN, an order and its opposite can both be false.
            case Apply(operation=name, operands=(a, b)) if name in _COMPARISONS and (name[0] != "l" or a.type == INT):
                return self._comparison(_OPPOSITES[_COMPARISONS[name]], a, b)
        return f"not {self._operand(node, _COMPARISON + 1)}", _NOT

    def _arithmetic(self, node: Apply) -> Text:
        name, operands, type_ = node.operation, node.operands, node.operands[0].type
        divides = name in ("floordiv", "mod") and isinstance(operands[1], Const) and operands[1].value != 0
        if name in _LOGIC or (type_ in (INT, F64) and name in _ARITHMETIC) or (type_ == INT and divides):
            sign, precedence = (_LOGIC | _ARITHMETIC).get(name) or ("//" if name == "floordiv" else "%", 13)
            # `and` inside `or` is clearer in brackets.
            tighter = 5 if name == "or" else precedence + 1
            chains = name not in _LOGIC or (isinstance(operands[0], Apply) and operands[0].operation == name)
            left = self._operand(operands[0], precedence if chains else tighter)
            return f"{left} {sign} {self._operand(operands[1], tighter)}", precedence
        if type_ == INT and name == "neg":
            return f"-{self._operand(operands[0], _ATOM)}", _UNARY
        if type_ == INT and name in _ON_INTS:
            return self._call(_ON_INTS[name], *operands)
        if name in _BUILT_INS or (type_ == INT and name in ("min", "max", "abs")):
            return self._call(_BUILT_INS.get(name, name), *operands)
        if name not in ELEMENTWISE or (type_ == INT and name in ("floordiv", "mod")):
            return self._call(name, *operands)
        return self._call("compute", f'"{name}"', self.type(type_), *operands)

    def _on_each(self, node: Apply) -> Text:
        if node.operation in ("add", "sub", "mul", "neg"):
            return self._call(f"{node.operation}", *node.operands)
        # The lambda uses no other name, so it does no harm if these hide a spec's.
        scalars = tuple(Symbol(each.type, letter) for each, letter in zip(node.operands, "abc", strict=False))
        function = f"lambda {', '.join(map(self, scalars))}: {self(Apply(node.type, node.operation, scalars))}"
        return self._call("each", function, *node.operands)


def _with_ordinal(name: str) -> str:
    """`second_x_at` for `x_2_at`: the number of one of several that had the same name."""
    found = re.fullmatch(r"(\D\w*)_([2-9]|1[0-6])(?!_split)(_\D+)?", name)
    if found is None:
        return name
    stem, ordinal = found[1] + (found[3] or ""), _ORDINALS[int(found[2]) - 2]
    return f"{ordinal}_{stem}" if _with_ordinal(stem) == stem else f"{_with_ordinal(stem)}_{ordinal}"


def _span_or_value(span: Expr) -> Expr:
    """A lone integer is the span of that value."""
    ends = build.items(span)
    return ends[0] if len(ends) == 2 and ends[0] is ends[1] else span


def _is_plain(node: Expr) -> int:
    """2 for a literal and 1 for an expression of names in capitals, as dimensions have."""
    leaves = [each for each in walk(node) if not each.children]
    if all(isinstance(each, Const | Apply) for each in leaves):
        return 2
    return int(all(isinstance(each, Const) or (isinstance(each, Symbol) and each.name.isupper()) for each in leaves))


def _constant(node: Const) -> Text:
    value = node.value
    if node.type.always("float") and not isinstance(value, str):
        with np.errstate(over="ignore"):
            value = float(np.float32(value)) if node.type == F32 else float(value)
    text = python_literal(value)
    return text, _UNARY if text[0] == "-" else _ATOM
