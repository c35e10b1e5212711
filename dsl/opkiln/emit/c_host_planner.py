"""Prints an op's planner as the body of a C function."""

from __future__ import annotations

from itertools import groupby

from opkiln.emit.c_host_expressions import Printer, unboxed
from opkiln.emit.c_host_text import literal
from opkiln.emit.text import comment
from opkiln.host import statements as host
from opkiln.host.intrinsics import TypeName
from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Const, Expr
from opkiln.ir.program import Declare, Default, Require, TensorParameter
from opkiln.ir.types import INT, STRING, TRUTH
from opkiln.schedules.planner import Scheduled
from opkiln_runtime.abi import WORKSPACE


class Planner:
    """`lines` is the text, and `faults` are the messages that its launches refer to by position."""

    def __init__(self, scheduled: Scheduled) -> None:
        op = scheduled.op
        self._text = text = Printer(op.type_variables)
        self._fields = {each.name: number for number, each in enumerate((*op.parameters, *op.outputs))}
        self._reserves = any(isinstance(statement, host.Reserve) for statement in scheduled.planner)
        self._fault_positions: dict[tuple[str, ...], int] = {(): 0}
        self.faults: list[str] = []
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
                text.declare(symbol, text(symbol), text(value))
            case Default(symbol=symbol, value=value):
                with text.block(f"if (!c->values[{self._fields[symbol.name]}].given)"):
                    self._add(f"{text(symbol)} = {text(value)};")
            case Require(condition=condition, message=message):
                with text.block(f"if (!{text.operand(condition)})"):
                    parts = [part if isinstance(part, str) else [self._shown(part)] for part in message]
                    self._add(f"OK_REFUSE({_listed(parts)});")
            case Declare(tensor=tensor, quantization=quantization):
                scale, zero_point = map(text.number, quantization or (build.ZERO, build.ZERO))
                facts = f"{self._fields[tensor.name]}, {text.type(tensor.type)}, {text(tensor.shape)}"
                self._add(f"ok_layout {text.name(tensor.name)} = ok_output(c, {facts}, {scale}, {zero_point});")
            case host.StopIfInferring():
                self._add(f"if (c->goal {'== OK_OUTPUTS' if self._reserves else '!= OK_LAUNCHES'}) return;")
            case host.Place(tensor=tensor, shape=shape, byte_offset=offset):
                facts = f"{text.type(tensor.type)}, {text(shape)}, {text(offset)}"
                self._add(f"ok_layout {text.name(tensor.name)} = ok_temp(c, {facts});")
            case host.Reserve(workspace_bytes=size):
                self._add(f"c->workspace_bytes = {text(size)};")
                self._add("if (c->goal == OK_WORKSPACE_SIZE) return;")
            case host.If(condition=condition, body=body):
                with text.block(f"if ({text(condition)})"):
                    self._statements(body, declared)
            case host.For(counter=counter, count=count, body=body):
                with text.loop(text(counter), text(count)):
                    self._statements(body, declared)
            case host.Stage(purpose=purpose, body=body):
                self._add(f"/* Computes {comment(purpose)}. */")
                self._add("ok_begin_stage(c);")
                with text.block("do", "} while (false);"):
                    self._statements(body, declared)
                self._add("ok_end_stage(c);")
            case host.Attempt():
                self._attempt(statement, declared)
            case _:
                self._enqueue(statement)

    def _attempt(self, attempt: host.Attempt, declared: set[str]) -> None:
        guards = () if attempt.general else (*attempt.legal, *attempt.profitable)
        condition = build.all_of([guard.condition for guard in guards])
        if condition is TRUE:
            opening = f"/* {attempt.kernel} */"
        else:
            opening = f"if ({self._text(condition)})"
        with self._text.block(opening):
            self._statements(attempt.body, declared)
            self._add("break;")

    def _shown(self, value: Expr) -> str:
        text = self._text
        if value.vector:
            return f"ok_show_vector(c, {text(value)}, {text.type(value.type)})"
        return text(value) if value.type == STRING else f"ok_show(c, {text.number(value)})"

    def _option(self, value: Expr) -> str | list[str]:
        text = self._text
        if isinstance(value, Const) and value.type in (INT, TRUTH):
            return str(int(value.value))
        if isinstance(value, TypeName):
            return [text(value)]
        if value.type == STRING:
            return [f"ok_string_option(c, {text(value)})"]
        return [f"ok_show_int(c, {text(value)})" if value.type in (INT, TRUTH) else self._shown(value)]

    def _enqueue(self, launch: host.Enqueue) -> None:
        text = self._text
        options: list[str | list[str]] = []
        for name, value in launch.options:
            options += [f"{' ' if options else ''}-D{name}=", self._option(value)]
        grid = f"{str(launch.forms).lower()}, {text(launch.groups)}, {text(launch.group_size)}"
        self._add(f"ok_launch_kernel(c, {literal(launch.kernel)}, {grid},")
        self._add(f"    OK_PARTS({_listed(options)}));")

        scalars = f"(const ok_number[]){{{', '.join(map(text.number, launch.scalars))}}}" if launch.scalars else "NULL"
        self._add(f"ok_pass_geometry(c, {text(launch.index_bits)}, {text(launch.words)},")
        self._add(f"    {len(launch.scalars)}, {scalars});")

        if launch.faults not in self._fault_positions:
            self._fault_positions[launch.faults] = len(self.faults) + 1
            self.faults += launch.faults
        fields = ["OK_WORKSPACE" if name == WORKSPACE else str(self._fields[name]) for name in launch.buffers]
        faults = f"{self._fault_positions[launch.faults]}, {text(launch.may_fault)}"
        self._add(f"ok_pass_buffers(c, OK_PACK({len(fields)}, {', '.join(fields)}), {faults});")


def _listed(parts: list[str | list[str]]) -> str:
    """C strings, from plain text and from C expressions, which come in lists."""
    texts: list[str] = []
    for plain, run in groupby(parts, lambda part: isinstance(part, str)):
        flat = [piece for part in run for piece in part]
        texts += [literal("".join(flat))] if plain else flat
    return ", ".join(texts) or '""'
