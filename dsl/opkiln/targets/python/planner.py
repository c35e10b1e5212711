"""Prints an op's planner as the body of a Python function."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterable
from itertools import dropwhile, takewhile
from operator import not_

from opkiln.host import statements as host
from opkiln.host.descriptions import Invoke, Shared
from opkiln.host.intrinsics import Intrinsic, Window
from opkiln.host.tidying import operands_of
from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Apply, Const, Expr, integer, walk
from opkiln.ir.program import Declare, Default, Require, TensorParameter
from opkiln.ir.types import INT
from opkiln.schedules.planner import Scheduled
from opkiln.targets.python.expressions import Printer
from opkiln.targets.text import comment, python_literal
from opkiln.targets.wrapping import WIDTH

_ASSIGNMENT = re.compile(r"( +)(\w+(?:, \w+)*) = (.*)")
_MOST_SIDE_BY_SIDE = 4
# What many planners have, such as the checks that the front end adds, and the helpers that say the same.
_USUAL_LINES = {
    r"(\w+) = pack_temps\((.*(?:\n.* = temp\(.*)*)\n    call\.reserve\(\1\[\d+\]\)": r"\1 = reserve(call, \2",
    r'(\w+) = (\w+)\.shape\n +require\(call, len\(\1\) <= 8, "(\w+) has {} axes, but at most 8 are supported", '
    r"len\(\1\)\)": r'\1 = shape_of(call, "\3", \2)',
    r'require\(call, len\((\w+)\) == (\d+), "\1 is {}, but must have length \2", '
    r"\1\)": r"require_length(call, \2, \1=\1)",
    r'require\(call, (\w+)\[0\] >= (\d+)(?: and \1\[\d\] >= \2)*, "\1 is {}, but each element must be at least \2", '
    r"\1\)": r"require_least(call, \2, \1=\1)",
    r'require\(call, (\w+) >= 0, "\1 would be {}, but a size cannot be negative", \1\)': r"require_sizes(call, \1=\1)",
}
_SAME_CHECK = re.compile(r"^(( +require_\w+\(call, (?:\d+, )?)(?=\w+=).*)\)\n\2(?=\w+=)", re.MULTILINE)


def planner_lines(scheduled: Scheduled, helpers: Iterable[str]) -> list[str]:
    """`helpers` are the names that the text may import."""
    roots = [getattr(each, name) for each in _all(scheduled) for name in host.EXPRESSIONS.get(type(each), ())]
    shared = [
        node.function if isinstance(node, Invoke) else node.name
        for node in walk(*roots)
        if isinstance(node, Invoke | Shared)
    ]
    return _PlannerText(scheduled, Printer([*helpers, *shared])).lines()


def _all(scheduled: Scheduled) -> list[host.Statement]:
    return [each for statement in scheduled.planner for each in host.inside(statement)]


class _PlannerText:
    def __init__(self, scheduled: Scheduled, text: Printer) -> None:
        self._scheduled, self._text = scheduled, text
        # A vector that is set more than once needs a type that serves for any length.
        assigned = Counter(each.symbol for each in _all(scheduled) if isinstance(each, host.Assign))
        self._untyped = {symbol for symbol, count in assigned.items() if count > 1}
        self._typed: set[Expr] = set()

    def lines(self) -> list[str]:
        """Arguments come first, those with a literal default together with it."""
        text, planner = self._text, self._scheduled.planner
        literal = {each.symbol.name: each for each in planner if isinstance(each, Default) and _is_literal(each.value)}
        defaults = {name: text(each.value) for name, each in literal.items()}
        for each in self._scheduled.op.parameters:
            text.name(each.name)
        end = planner.index(host.StopIfInferring()) + 1
        inferring = self._lines(tuple(each for each in planner[:end] if each not in literal.values()))
        launching = self._lines(planner[end:])
        lines = [*self._arguments(defaults), *text.types, *inferring, *text.planned_types, *launching]
        body = "\n".join(self._block("", lines)[1:]).replace("\n\n", "\n", 1)
        for spelled_out, short in _USUAL_LINES.items():
            body = re.sub(rf"(?m)(?<=^    ){spelled_out}$", short, body)
        while _SAME_CHECK.search(body):
            body = _SAME_CHECK.sub(r"\1, ", body)
        return _side_by_side(body.split("\n"))

    def _arguments(self, defaults: dict[str, str]) -> list[str]:
        parameters = self._scheduled.op.parameters
        defaults |= {
            each.name: "ABSENT" for each in parameters if isinstance(each, TensorParameter) and each.tensor.optional
        }
        names = sorted((each.name for each in parameters), key=defaults.__contains__)
        operands = [_keyword(name, defaults[name]) if name in defaults else python_literal(name) for name in names]
        types = self._text.given_types
        operands[:0] = [python_literal(f"<{name}>") for name in types]
        targets = _targets([*types.values(), *map(self._text.name, names)])
        return [f"{targets} = arguments(call, {', '.join(operands)})"] if operands else []

    def _lines(self, body: tuple[host.Statement, ...]) -> list[str]:
        lines: list[str] = []
        while body:
            found, count = self._unpacking(body) or (self._statement(body[0]), 1)
            lines, body = [*lines, *found], body[count:]
        return lines

    def _unpacking(self, body: tuple[host.Statement, ...]) -> tuple[list[str], int] | None:
        """One line for the first few statements, if they unpack a vector, narrow one box or change one record."""
        if isinstance(first := body[0], host.SetMember):
            both = list(takewhile(lambda each: isinstance(each, host.Assign | host.SetMember), body))
            lines, record = self._lines(tuple(filter(_is_assignment, both))), self._text(first.record)
            changes = [f"{each.name}={self._text(each.value)}" for each in both if isinstance(each, host.SetMember)]
            return [*lines, f"{record} = replace({record}, {', '.join(changes)})"], len(both)
        text, run = self._text, [each for each in takewhile(_is_assignment, body) if isinstance(each, host.Assign)]
        match run[0].value if run else None:
            case Apply(operation="element", operands=(vector, _)) if (count := text.lengths.get(vector, 0)) > 1:
                elements = [build.apply("element", vector, integer(number)) for number in range(count)]
                if [each.value for each in run[:count]] == elements:
                    return [f"{_targets([text(each.symbol) for each in run[:count]])} = {text(vector)}"], count
            case Intrinsic(name="limit", operands=operands):
                box = run[0].symbol
                later = list(takewhile(lambda each: each.symbol is box and _narrows(each.value, box), run[1:]))
                whole = Intrinsic(INT, "limit", (*operands, *(each.value.children[1] for each in later)))
                return self._statement(host.Assign(box, whole)), 1 + len(later)
        return None

    def _block(self, opening: str, body: list[str]) -> list[str]:
        return [opening, *(f"    {line}" if line else "" for line in body or ["pass"])]

    def _statement(self, statement: host.Statement) -> list[str]:
        text = self._text
        match statement:
            case host.Assign(symbol=symbol, value=value):
                is_spelled = isinstance(value, Apply) and value.operation in ("pack", "concat")
                needs_type = symbol.vector and symbol in self._untyped and not isinstance(value, Intrinsic)
                line = f"{text(symbol)} = " + (
                    f"ints({text.items(value)})" if needs_type and is_spelled else text(value)
                )
                if needs_type and not is_spelled and symbol not in self._typed:
                    line = line.replace(" = ", ": Ints = ", 1)
                self._typed.add(symbol)
                (text.spans.add if text.is_span(value) else text.spans.discard)(symbol)
                return [line]
            case host.Do(value=value):
                return [text(value)]
            case Default(symbol=symbol, value=value):
                return [f"{text(symbol)} = given({text(symbol)}, {text(value)})"]
            case Require(condition=condition, message=message):
                line = f"require(call, {text(condition)}, {self._message(message)})"
                for each in operands_of("and", condition):
                    match each:
                        case Apply(operation="eq", operands=(Const() as count, rank) | (rank, Const() as count)):
                            if isinstance(rank, Apply) and rank.operation == "rank":
                                text.lengths[rank.operands[0]] = int(count.value)
                return [line]
            case Declare(tensor=tensor, quantization=quantization):
                facts = [python_literal(tensor.name), text.type(tensor.type), *map(text, (tensor.shape, *quantization))]
                return [f"{text.name(tensor.name)} = call.output({', '.join(facts)})"]
            case host.StopIfInferring():
                return ["if (target := call.target) is None:", "    return"] if self._scheduled.stages else []
            case host.ReadWindow(tensor=name):
                start, extent = (text(Window(INT, name, part)) for part in ("start", "extent"))
                return [f"{start}, {extent} = call.window({text.name(name)}.shape)"]
            case host.Place(tensor=tensor, shape=shape, byte_offset=offset):
                return [f"{text.name(tensor.name)} = temp({text.type(tensor.type)}, {text(shape)}, {text(offset)})"]
            case host.Reserve(workspace_bytes=size):
                return [f"call.reserve({text(size)})"]
            case host.If(
                condition=Apply(operation="not", operands=(faster,)), body=(host.Do(value=last),), otherwise=()
            ):
                return [f"{text(faster)} or {text(last)}"]
            case host.If(condition=condition, body=body, otherwise=otherwise):
                lines = self._block(f"if {text(condition)}:", self._lines(body))
                return [*lines, *self._block("else:", self._lines(otherwise))] if otherwise else lines
            case host.For(counter=counter, count=count, body=body):
                return self._block(
                    f"for {text(counter)} in call.turns({text(count)}):", list(dropwhile(not_, self._lines(body)))
                )
        assert isinstance(statement, host.Stage), "a record's changes are printed together"
        text.forget()
        lines, remark = self._lines(statement.body), f"# Computes {comment(statement.purpose)}."
        if statement.condition is TRUE:
            return ["", remark, *lines]
        opening = f"if {text(statement.condition)}:"
        is_short = len(opening + remark) < WIDTH - 24
        return ["", *[remark] * (not is_short), *self._block(opening + f"  {remark}" * is_short, lines)]

    def _message(self, parts: tuple[str | Expr, ...]) -> str:
        pattern = "".join(
            part.replace("{", "{{").replace("}", "}}") if isinstance(part, str) else "{}" for part in parts
        )
        values = [self._text(part) for part in parts if not isinstance(part, str)]
        return ", ".join([python_literal(pattern if values else "".join(map(str, parts))), *values])


def _side_by_side(lines: list[str]) -> list[str]:
    """Short assignments share a line, if none uses another."""
    done: list[str] = []
    names: list[str] = []
    for line in lines:
        found = None if " if " in line else _ASSIGNMENT.fullmatch(line)
        if found and "," not in found[2] and 0 < len(names) < _MOST_SIDE_BY_SIDE:
            left, _, right = done[-1].partition(" = ")
            both = f"{left}, {found[2]} = {right}, {found[3]}"
            is_apart = set(names).isdisjoint(re.findall(r"(?<![.\w])\w+", line))
            if is_apart and left.startswith(found[1] + names[0]) and len(both) <= WIDTH:
                done[-1] = both
                names.append(found[2])
                continue
        done.append(line)
        names = [found[2]] if found and "," not in found[2] else []
    return done


def _targets(names: list[str]) -> str:
    return f"[{names[0]}]" if len(names) == 1 else ", ".join(names)


def _keyword(name: str, value: str) -> str:
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"
    return f"{name}={value}" if is_plain else f"**{{{python_literal(name)}: {value}}}"


def _is_assignment(statement: host.Statement) -> bool:
    return isinstance(statement, host.Assign)


def _narrows(value: Expr, box: Expr) -> bool:
    return isinstance(value, Intrinsic) and value.name == "limit" and value.operands[0] is box


def _is_literal(value: Expr) -> bool:
    return all(isinstance(item, Const) for item in build.items(value))
