"""Prints an op's planner as the body of a C function."""

from __future__ import annotations

from itertools import groupby

from opkiln.host import statements as host
from opkiln.host.descriptions import Invoke
from opkiln.host.intrinsics import Window
from opkiln.ir import build
from opkiln.ir.program import Declare, Default, Require, TensorParameter
from opkiln.ir.types import INT
from opkiln.schedules.planner import Scheduled
from opkiln.targets.c.expressions import Printer, unboxed
from opkiln.targets.c.functions import Translator
from opkiln.targets.c.text import literal
from opkiln.targets.text import comment


class Planner:
    """`lines` is the text, and `faults` are the messages that its launches refer to by position."""

    def __init__(self, scheduled: Scheduled, shared: Translator) -> None:
        op = scheduled.op
        self._text = text = Printer(op, shared)
        self._fields, self.faults = text.fields, text.faults
        self._reserves = any(isinstance(statement, host.Reserve) for statement in scheduled.planner)
        for number, each in enumerate(op.parameters):
            value = f"c->values[{number}]"
            if isinstance(each, TensorParameter):
                text.lines.append(f"ok_layout {text.name(each.name)} = {value}.layout;")
            elif each.symbol.vector or each.kind == "choice":
                text.declare(each.symbol, text(each.symbol), f"{value}.{'ints' if each.symbol.vector else 'choice'}")
            else:
                text.declare(each.symbol, text(each.symbol), unboxed(each.symbol.type, f"{value}.number"))
        self._statements(scheduled.planner, set())
        self.lines = [*text.tables, *text.lines]

    def _add(self, line: str) -> None:
        self._text.lines.append(line)

    def _statements(self, body: tuple[host.Statement, ...], outer: set[str]) -> None:
        declared = set(outer)
        for statement in body:
            self._statement(statement, declared)

    def _statement(self, statement: host.Statement, declared: set[str]) -> None:
        text = self._text
        match statement:
            case host.Assign(symbol=symbol, value=value) if symbol.name in declared:
                self._add(f"{text(symbol)} = {text(value)};")
            case host.Assign(symbol=symbol, value=value):
                declared.add(symbol.name)
                text.declare(value if isinstance(value, Invoke) else symbol, text(symbol), text(value))
            case host.SetMember(record=record, name=name, value=value):
                self._add(f"{text(record)}->{name} = {text(value)};")
            case host.Do(value=value):
                self._add(f"{text(value)};")
            case Default(symbol=symbol, value=value):
                with text.block(f"if (!c->values[{self._fields[symbol.name]}].given)", braced=False):
                    self._add(f"{text(symbol)} = {text(value)};")
            case Require(condition=condition, message=message):
                with text.block(f"if (!{text.operand(condition)})", braced=False):
                    parts = [part if isinstance(part, str) else [text.shown(part)] for part in message]
                    self._add(f"OK_REFUSE({_listed(parts)});")
            case Declare(tensor=tensor, quantization=quantization):
                scale, zero_point = map(text.number, quantization or (build.ZERO, build.ZERO))
                facts = f"{self._fields[tensor.name]}, {text.type(tensor.type)}, {text(tensor.shape)}"
                self._add(f"ok_layout {text.name(tensor.name)} = ok_output(c, {facts}, {scale}, {zero_point});")
            case host.StopIfInferring():
                self._add(f"if (c->goal {'== OK_OUTPUTS' if self._reserves else '!= OK_LAUNCHES'}) return;")
            case host.ReadWindow(tensor=name):
                for part in ("start", "extent"):
                    window = Window(INT, name, part)
                    text.declare(window, text(window), f"ok_window_{part}(c, {text.name(name)}.shape)")
            case host.Place(tensor=tensor, shape=shape, byte_offset=offset):
                facts = f"{text.type(tensor.type)}, {text(shape)}, {text(offset)}"
                self._add(f"ok_layout {text.name(tensor.name)} = ok_temp(c, {facts});")
            case host.Reserve(workspace_bytes=size):
                self._add(f"c->workspace_bytes = {text(size)};")
                self._add("if (c->goal == OK_WORKSPACE_SIZE) return;")
            # Only a kernel language that has no C host gives one an `otherwise`.
            case host.If(condition=condition, body=body, otherwise=()):
                with text.block(f"if ({text(condition)})", braced=not isinstance(body[0], host.Do)):
                    self._statements(body, declared)
            case host.For(counter=counter, count=count, body=body):
                with text.loop(text(counter), text(count)):
                    self._statements(body, declared)
            case host.Stage(purpose=purpose, condition=condition, body=body):
                self._add(f"/* Computes {comment(purpose)}. */")
                with text.block(f"if ({text(condition)})"):
                    self._add("ok_begin_stage(c);")
                    self._statements(body, declared)
                    self._add("ok_end_stage(c);")
            case _:
                raise TypeError(f"{type(statement).__name__} has no C form")


def _listed(parts: list[str | list[str]]) -> str:
    """C strings, from plain text and from C expressions, which come in lists."""
    texts: list[str] = []
    for plain, run in groupby(parts, lambda part: isinstance(part, str)):
        flat = [piece for part in run for piece in part]
        texts += [literal("".join(flat))] if plain else flat
    return ", ".join(texts) or '""'
