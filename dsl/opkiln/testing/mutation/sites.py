"""Puts every fault into an op's tile IR at once, each behind a build option of its own.

Folding reads the options of just the code that a build keeps, and takes the faulty arm of the one that is set.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from opkiln.ir import types as ir
from opkiln.testing.mutation.mutants import Mutant
from opkiln.tile import build, nodes
from opkiln.tile.library import Library
from opkiln.tile.nodes import Apply, Block, Call, Expr, Function, Kernel, Literal, Option, Statement, Variable
from opkiln.tile.types import I32, IX, OFFSET, TRUTH, Value

_FLIPPED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_WRAPPING = {"saturate": "convert", "saturate_scaled": "convert_scaled", "add_sat": "add", "sub_sat": "sub"}
_WRAPPING |= {"mul_sat": "mul"}
# The templates' names for a position in a buffer: as a function's result, and as a parameter.
_ADDRESSES, _POSITIONS = ("affine_at", "at_lanes"), ("at", "offset")
# And for how many of a vector's lanes hold elements, and which.
_LIVE, _LIVE_LANES = "live", "live_lanes"
# Their operand only shows a type.
_OF_A_TYPE = ("size", "lowest", "highest")
_VEC = Option(I32, "VEC")


class Sites:
    """`mutants` has the fault behind each option."""

    def __init__(self, op: str, library: Library) -> None:
        self.library, self._op, self._own = library, op, count(1)
        self.mutants: dict[str, Mutant] = {}
        self._functions: dict[Function, Function] = {}

    def kernel(self, kernel: Kernel) -> Kernel:
        hooks = {name: self.function(each) for name, each in kernel.hooks.items()}
        return replace(kernel, entry=self.function(kernel.entry), hooks=hooks)

    def function(self, function: Function) -> Function:
        if function.has_body and function not in self._functions:
            modules = {each.name: each for each in self.library.modules}
            modules |= {f"frame {name}": each for name, each in self.library.frames.items()}
            name = function.name
            owner = next(
                (key for key, each in modules.items() if each.owner(name) is each and each[name] is function), None
            )
            blank = Mutant(owner or f"{self._op}, function {next(self._own)}", name, "", "", owner is not None)
            self._functions[function] = replace(function, body=_Body(self, function, blank).block(function.body))
        return self._functions.get(function, function)


class _Body:
    """One function's."""

    def __init__(self, sites: Sites, function: Function, blank: Mutant) -> None:
        self._sites, self._function, self._blank, self._places = sites, function, blank, count(1)

    def _switch(self, kind: str, only_floats: bool = False) -> Option:
        option = Option(TRUTH, f"mutant {len(self._sites.mutants)}")
        place = str(next(self._places))
        self._sites.mutants[option.name] = replace(self._blank, place=place, kind=kind, only_floats=only_floats)
        return option

    def _either(self, kind: str, wrong: Expr, right: Expr, only_floats: bool = False) -> Expr:
        return Apply(right.type, "select", (self._switch(kind, only_floats), wrong, right))

    def _off_by_one(self, node: Expr) -> Expr:
        one = build.coerce(build.integer(1), node.type)
        return self._either("index off by one", Apply(node.type, "add", (node, one)), node)

    def _without_tail(self, live: Expr) -> Expr:
        whole = Apply(TRUTH, "eq", (live, _VEC))
        return self._either("tail dropped", Apply(live.type, "select", (whole, live, Literal(live.type, 0))), live)

    def block(self, block: Block) -> Block:
        return tuple(self._statement(nodes.with_blocks(each, self.block)) for each in block)

    def _statement(self, statement: Statement) -> Statement:
        match statement:
            case nodes.Barrier():
                return nodes.If(self._switch("barrier dropped"), (), (statement,))
            case nodes.Let(variable=variable, value=value) if value is not None:
                return replace(statement, value=self._given(variable, value))
            case nodes.Yield(values=values):
                return nodes.Yield(tuple(map(self._given, self._function.yields, values)))
            case nodes.Do(call=call) | nodes.Each(call=call):
                return replace(statement, call=self._call(call))
        fields = ("target", "value", "condition", "start", "stop", "step")
        changed: dict[str, Any] = {name: self._value(own) for name in fields if (own := getattr(statement, name, None))}
        if isinstance(statement, nodes.Loop):
            changed["stop"] = self._off_by_one(changed["stop"])
        return replace(statement, **changed)

    def _given(self, variable: Variable, value: Expr) -> Expr:
        if variable.name == _LIVE and value.type == I32 and not _is_static(value):
            return self._without_tail(self._value(value))
        if variable.mutable and value.type == I32 and build.constant(value) == 0:
            return self._either("wrong identity", build.integer(1), value)
        return self._value(value)

    def _call(self, call: Call) -> Call:
        operands = (
            self._off_by_one(self._value(operand)) if _is_position(each) else self._value(operand)
            for each, operand in zip(call.function.parameters, call.operands, strict=True)
        )
        return replace(call, function=self._sites.function(call.function), operands=tuple(operands))

    def _value(self, node: Expr) -> Expr:
        right = node
        if isinstance(node, Call):
            right = self._call(node)
            if node.function.name in _ADDRESSES:
                return self._off_by_one(right)
        elif isinstance(node, Apply):
            # What options and types alone decide chooses code, and is none itself.
            if node.operation in _FLIPPED and _is_static(node):
                return node
            operands = list(node.operands if node.operation in _OF_A_TYPE else map(self._value, node.operands))
            if node.operation in ("item", "lane"):
                operands[1] = self._off_by_one(operands[1])
            right = replace(node, operands=tuple(operands))
        for kind, wrong, only_floats in self._wrong(right):
            return self._either(kind, wrong, right, only_floats)
        return right

    def _wrong(self, node: Expr) -> Iterator[tuple[str, Expr, bool]]:
        match node:
            case Apply(operation=name, operands=(first, _)) if name in _FLIPPED:
                yield "comparison flipped", replace(node, operation=_FLIPPED[name]), _is_float(first)
            case Apply(operation="lowest" | "highest"):
                yield "wrong identity", Literal(node.type, 0), _is_float(node)
            case Literal(type=Value(scalar=scalar), value=int(value) | float(value)):
                if math.isinf(value) or (scalar == ir.I32 and value in ir.Scalar.I32.limits):
                    yield "wrong identity", Literal(node.type, 0), _is_float(node)
                elif value == 0 and scalar not in (ir.I32, IX, OFFSET, ir.TRUTH):
                    yield "wrong identity", Literal(node.type, 1), _is_float(node)
            case Call(function=Function(name=name)) if name in _WRAPPING and self._sites.library.has(node.function):
                wrapping = self._sites.library.shared.function(_WRAPPING[name])
                yield "saturation removed", replace(node, function=wrapping), False
            case Call(function=Function(name=name)) if name == _LIVE_LANES:
                yield "tail dropped", build.coerce(build.TRUE, node.type), False


def _is_static(node: Expr) -> bool:
    return not any(isinstance(each, Variable | Call) for each in nodes.walk(node))


def _is_position(parameter: Variable) -> bool:
    return parameter.name in _POSITIONS and isinstance(parameter.type, Value) and parameter.type.scalar in (IX, OFFSET)


def _is_float(node: Expr) -> bool:
    return isinstance(node.type, Value) and node.type.scalar.always("float")
