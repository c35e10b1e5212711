"""Prints host expressions as Python."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterable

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
from opkiln.ir.types import CLASSES, F32, INT, Planned, Scalar, Type, TypeVariable, instantiations, variable
from opkiln.schedules.routines.names import spelled
from opkiln.targets.brackets import LONGEST_LOCAL
from opkiln.targets.text import python_literal

_ATOM, _UNARY, _SUM, _COMPARISON, _NOT, _CHOICE = 16, 14, 12, 6, 5, 1
_ARITHMETIC = {"mul": ("*", 13), "add": ("+", _SUM), "sub": ("-", _SUM)}
_LOGIC = {"and": ("and", 4), "or": ("or", 3)}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "same": "=="}
_OPPOSITES = {"<": ">=", "<=": ">", "==": "!=", "!=": "=="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_BUILT_INS = {"rank": "len", "size": "math.prod", "every": "all"}
# What a planner's own text needs.
_RESERVED = "call target schedules math len min max abs all any sum range tuple plan _ l O I"

Text = tuple[str, int]


class Printer:
    """Spec names keep clear of the `helpers`: those that the text may import."""

    def __init__(self, helpers: Iterable[str] = ()) -> None:
        # The lines that name each type that the text has used: those that a call gives, and those that it plans.
        self.types: dict[str, None] = {}
        self.planned_types: dict[str, None] = {}
        self._names: dict[object, str] = {}
        self._texts: dict[Expr, Text] = {}
        self._taken = {*_RESERVED.split(), *helpers}

    def name(self, name: str, key: object = None) -> str:
        """The identifier for a symbol or tensor; or, with a `key`, for something else that has this name."""
        key = key or name
        if key not in self._names:
            unique = spelled(name)[:LONGEST_LOCAL]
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
        names = list(map(self._chosen, type_.variables))
        if type_ == variable(type_.variables[0]):
            return names[0]
        if type_ == variable(type_.variables[0]).wide:
            return self._type_variable(f"{names[0]}_wide", f"WIDE[{names[0]}]", type_)
        usual = max(type_.scalars, key=type_.table.count)
        cases = [case for case in instantiations(type_.variables) if type_.at(case) is not usual]
        table = {" ".join(map(str, case.values())): str(type_.at(case)) for case in cases}
        key = ' + " " + '.join(names)
        value = f"{python_literal(table)}.get({key}, {python_literal(str(usual))})"
        return self._type_variable(f"{'_'.join(names)}_{'_or_'.join(map(str, type_.scalars[:3]))}", value, type_)

    def _chosen(self, each: TypeVariable) -> str:
        if not isinstance(each, Planned):
            return self._type_variable(each.name, f"call.types[{python_literal(each.name)}]", variable(each))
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
            case Convert(value=value, saturate=saturate, quantization=quantization):
                more: tuple[Expr | str, ...] = (str(saturate), *quantization) if saturate or quantization else ()
                return self._call("convert", value, self.type(node.type), *more)
            case Widen(value=value, quantization=quantization):
                return self._call("widen", value, self.type(value.type), *quantization)
            case Apply():
                return self._operation(node)
            case Comprehension() | Reduce() | Fold():
                return self._loop(node)
        return self._of_schedule(node)

    def _of_schedule(self, node: Expr) -> Text:
        match node:
            case Intrinsic(name=name, operands=operands) if name.startswith("span_"):
                # A lone integer is the span of that value.
                ends = [build.items(each) for each in operands]
                return self._call(name, *(n[0] if len(n) == 2 and n[0] is n[1] else build.join(*n) for n in ends))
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
                return self._call(
                    "schedules." * function.islower() + function, *map(str.__add__, prefixes, map(self, operands))
                )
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
                values = list(map(self._scalar, node.operands))
        return f"({', '.join(values or texts)}{',' * (len(values or texts) == 1)})"

    def _scalar(self, node: Expr) -> str:
        if isinstance(node, Convert) and not node.saturate and not node.quantization:
            return self._call("typed", self.type(node.type), node.value)[0]
        return f"({self.type(node.type)}, {self(node)})"

    def _loop(self, node: Comprehension | Reduce | Fold) -> Text:
        if isinstance(node, Comprehension):
            return f"tuple({self(node.element)}{self._clauses([node.index])})", _ATOM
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
                parts = [f"*{self._operand(each, _SUM)}" if each.vector else self(each) for each in build.items(node)]
                return f"({', '.join(parts)}{',' * (len(parts) == 1)})", _ATOM
            case "splat", (value, length):
                return f"({self(value)},) * {self._operand(length, _UNARY)}", _ARITHMETIC["mul"][1]
            case "slice", (vector, start, stop):
                first, last = (
                    "" if start is build.ZERO else self(start),
                    "" if stop is build.rank(vector) else self(stop),
                )
                return f"{self._operand(vector, _ATOM)}[{first}:{last}]", _ATOM
            case "element", _:
                return self._call("at", *operands)
            case "select", (condition, a, b):
                taken, test = self._operand(a, _CHOICE + 1), self._operand(condition, _CHOICE + 1)
                return f"{taken} if {test} else {self._operand(b, _CHOICE)}", _CHOICE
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
        if name in _LOGIC or (type_ == INT and (name in _ARITHMETIC or divides)):
            sign, precedence = (_LOGIC | _ARITHMETIC).get(name) or ("//" if name == "floordiv" else "%", 13)
            # `and` inside `or` is clearer in brackets.
            tighter = 5 if name == "or" else precedence + 1
            chains = name not in _LOGIC or (isinstance(operands[0], Apply) and operands[0].operation == name)
            left = self._operand(operands[0], precedence if chains else tighter)
            return f"{left} {sign} {self._operand(operands[1], tighter)}", precedence
        if type_ == INT and name == "neg":
            return f"-{self._operand(operands[0], _ATOM)}", _UNARY
        if name in _BUILT_INS or (type_ == INT and name in ("min", "max", "abs")):
            return self._call(_BUILT_INS.get(name, name), *operands)
        if name not in ELEMENTWISE or (type_ == INT and name in ("floordiv", "mod")):
            return self._call(f"{name}", *operands)
        return self._call("compute", f'"{name}"', self.type(type_), *operands)

    def _on_each(self, node: Apply) -> Text:
        if node.operation in ("add", "sub", "mul", "neg"):
            return self._call(f"{node.operation}", *node.operands)
        # The lambda uses no other name, so it does no harm if these hide a spec's.
        scalars = tuple(Symbol(each.type, letter) for each, letter in zip(node.operands, "abc", strict=False))
        function = f"lambda {', '.join(map(self, scalars))}: {self(Apply(node.type, node.operation, scalars))}"
        return self._call("each", function, *node.operands)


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
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else f"{'-' * (value < 0)}math.inf", _UNARY
    text = python_literal(value)
    return text, _UNARY if text[0] == "-" else _ATOM
