"""Rewrites a folded function without vectors: each becomes an array, and work on it an unrolled loop over its lanes.

GLSL has vectors of only some types, and its GPUs compute lane by lane anyway. They gain from moving whole words.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from opkiln.tile import build, nodes
from opkiln.tile.nodes import (
    Apply,
    Array,
    Assign,
    Block,
    Call,
    Do,
    Expr,
    Function,
    Let,
    Literal,
    Loop,
    Option,
    TileType,
    Variable,
)
from opkiln.tile.types import I32, Buffer, Value

# How many lanes VEC is, where it is not one.
LANES = 4
VEC = Option(I32, "VEC")
_ZERO, _ONE = build.integer(0), build.integer(1)
# The primitives that tell one lane from another.
_CROSSING = ("first_lane", "any_lane", "lane_numbers", "swap_1", "swap_2")


class Splitter:
    """One serves all functions of a shader, each after those that it calls."""

    def __init__(self) -> None:
        self._variables: dict[Variable, Variable] = {}
        self._functions: dict[Function, Function] = {}
        # Helpers that treat all lanes alike. Each is written for one, and called for each.
        self._of_one_lane: set[Function] = set()
        self._is_one_lane = False
        self._before: list[nodes.Statement] = []

    def function(self, function: Function) -> Function:
        self._is_one_lane = function.result is not None and _treats_lanes_alike(function, self._of_one_lane)
        if self._is_one_lane:
            self._of_one_lane.add(function)
        parameters, result = tuple(map(self._declared, function.parameters)), function.result
        new = replace(
            function, parameters=parameters, result=result and self._type(result), body=self._block(function.body)
        )
        self._functions[function] = new
        return new

    def _type(self, type_: TileType) -> TileType:
        if isinstance(type_, Array):
            return replace(type_, item=self._type(type_.item))
        if isinstance(type_, Value) and type_.varies:
            return type_.at("one") if self._is_one_lane else Array(type_.at("one"), VEC)
        return type_

    def _declared(self, variable: Variable) -> Variable:
        type_ = self._type(variable.type)
        self._variables[variable] = variable if type_ == variable.type else replace(variable, type=type_)
        return self._variables[variable]

    def _is_vector(self, node: Expr) -> bool:
        return build.varies(node) and not self._is_one_lane

    def _takes_vectors(self, function: Function) -> bool:
        return function.has_body and function not in self._of_one_lane

    def _apart(self, work: Callable[[], object]) -> Block:
        """The statements that some work adds."""
        outer, self._before = self._before, []
        work()
        found, self._before = tuple(self._before), outer
        return found

    def _block(self, block: Block) -> Block:
        return tuple(new for each in block for new in self._apart(partial(self._statement, each)))

    def _statement(self, statement: nodes.Statement) -> None:
        new: nodes.Statement = statement
        match statement:
            case Let(variable=variable, value=value) if value and isinstance(self._type(variable.type), Array):
                self._define(self._declared(variable), value)
                return
            case Let(variable=variable, value=value):
                new = Let(self._declared(variable), value and self._one(value))
            case Assign(target=target, value=value):
                self._assign(self._whole(target), value)
                return
            case Do(call=Call(function=Function(name="copy_2" | "copy_4" as name), operands=(to, at, tile, start))):
                n = Variable("n", I32)
                copy = Assign(
                    *(build.item(each, build.binary("add", first, n)) for each, first in ((to, at), (tile, start)))
                )
                new = Loop(n, _ZERO, build.integer(int(name[-1])), _ONE, (copy,), "UNROLL")
            case Do(call=call):
                new = Do(self._call(call))
            case nodes.Return(value=value):
                new = nodes.Return(value and self._whole(value))
            case nodes.If():
                new = nodes.with_blocks(replace(statement, condition=self._one(statement.condition)), self._block)
            case Loop():
                start, stop = self._one(statement.start), self._one(statement.stop)
                new = nodes.with_blocks(replace(statement, start=start, stop=stop), self._block)
            case nodes.While():
                new = nodes.with_blocks(statement, self._block)
        self._before.append(new)

    def _define(self, variable: Variable, value: Expr) -> None:
        if isinstance(value.type, Array) and value.type == variable.type:
            self._before.append(Let(variable, value))
            return
        if isinstance(value, Call) and self._takes_vectors(value.function):
            self._before.append(Let(variable, self._call(value)))
            return
        self._before.append(Let(variable))
        if isinstance(type_ := value.type, Array):
            # Zeros are the only value that an array starts with.
            n = Variable("n", I32)
            body = self._apart(lambda: self._assign(build.item(variable, n), Literal(type_.item, 0)))
            self._before.append(Loop(n, _ZERO, type_.length, _ONE, body, "UNROLL"))
        else:
            self._assign(variable, value)

    def _assign(self, target: Expr, value: Expr) -> None:
        """`target` has been rewritten already."""
        if not self._is_vector(value):
            self._before.append(Assign(target, self._one(value)))
        elif isinstance(value, Call) and self._takes_vectors(value.function):
            self._before.append(Assign(target, self._call(value)))
        elif isinstance(value, Call) and value.function.name == "load" and isinstance(target.type, Array):
            self._before.append(Do(replace(value, operands=(target, *map(self._one, value.operands)))))
        else:
            lane = Variable("lane", I32)
            copy = Assign(self._lane_of(target, lane), self._one(value, lane))
            self._before.append(Loop(lane, _ZERO, VEC, _ONE, (copy,), "UNROLL"))

    def _whole(self, node: Expr) -> Expr:
        """A vector as something that has a subscript for each lane; anything else as it is."""
        if not self._is_vector(node) or isinstance(node, Variable):
            return self._one(node)
        if isinstance(node, Apply) and node.operation == "item":
            whole, at = map(self._one, node.operands)
            return Apply(node.type if isinstance(whole.type, Buffer) else self._type(node.type), "item", (whole, at))
        return self._named(node)

    def _named(self, node: Expr) -> Variable:
        variable = Variable("lanes" if self._is_vector(node) else "for_all", self._type(node.type))
        if self._is_vector(node):
            self._define(variable, node)
        else:
            self._before.append(Let(variable, self._one(node)))
        return variable

    def _lane_of(self, whole: Expr, lane: Expr) -> Expr:
        if isinstance(whole.type, Array):
            return build.item(whole, lane)
        # Memory that is seen as vectors has their lanes side by side.
        assert isinstance(whole, Apply)
        memory, at = whole.operands
        place = build.binary("add", build.binary("mul", at, VEC), lane)
        return Apply(build.value_type(whole).at("one"), "item", (memory, place))

    def _call(self, call: Call) -> Call:
        operands = tuple(map(self._whole, call.operands))
        if call.function.name == "store" and not isinstance(operands[2].type, Array):
            operands = (*operands[:2], self._named(call.operands[2]))
        function = self._functions.get(call.function, call.function)
        return replace(call, type=self._type(call.type), function=function, operands=operands)

    def _one(self, node: Expr, lane: Expr | None = None) -> Expr:
        """A scalar, or one `lane` of a vector. What serves all lanes is worked out before them."""
        if not self._is_vector(node):
            if lane is not None and any(isinstance(each, Call) for each in nodes.walk(node)):
                return self._named(node)
            lane = None
        type_ = node.type.at("one") if isinstance(node.type, Value) else node.type
        name = node.function.name if isinstance(node, Call) else node.operation if isinstance(node, Apply) else ""
        if isinstance(node, Variable):
            variable = self._variables.get(node, node)
            return variable if lane is None else build.item(variable, lane)
        if not isinstance(node, Apply | Call):
            return replace(node, type=type_) if isinstance(node, Literal) else node
        if isinstance(node, Call) and self._takes_vectors(node.function):
            return self._call(node) if lane is None else build.item(self._named(node), lane)
        first = node.operands[0] if node.operands else _ZERO
        match name:
            case "splat":
                return self._one(first, lane)
            case "lane":
                return self._lane_of(self._whole(first), self._one(node.operands[1]))
            case "first_lane":
                return self._one(first, _ZERO)
            case "any_lane":
                return self._any(first)
            case "byte_values":
                return build.cast(self._one(first, lane), I32.scalar)
            case "select" | "and" | "or" if not self._is_vector(first):
                return self._choice(node, lane)
        if lane is not None:
            if name == "lane_numbers":
                return lane
            if name in ("item", "load"):
                return self._lane_of(self._whole(node), lane)
            if name.startswith("swap_"):
                # The lanes are copied first, since the result may take their place.
                other = build.binary("bit_xor", lane, build.integer(int(name.removeprefix("swap_"))))
                return build.item(self._named(first), build.binary("mod", other, VEC))
        operands = tuple(self._one(each, lane) for each in node.operands)
        if isinstance(node, Call):
            return Call(type_, self._functions.get(node.function, node.function), operands, node.types)
        return replace(node, type=type_, operands=operands)

    def _any(self, mask: Expr) -> Expr:
        found, lane = Variable("in_any", build.TRUE.type), Variable("lane", I32)
        step = Assign(found, build.binary("or", found, self._one(mask, lane)))
        self._before += [Let(found, build.FALSE), Loop(lane, _ZERO, VEC, _ONE, (step,), "UNROLL")]
        return found

    def _choice(self, node: Apply | Call, lane: Expr | None) -> Expr:
        """Only one side is evaluated, so one that takes statements of its own takes a branch."""
        assert isinstance(node, Apply)
        test, sides = self._one(node.operands[0], lane), list[Expr]()
        if not self._apart(lambda: sides.extend(self._one(each, lane) for each in node.operands[1:])):
            return replace(node, type=sides[0].type, operands=(test, *sides))
        given = {"and": (node.operands[1], build.FALSE), "or": (build.TRUE, node.operands[1])}
        taken, untaken = given.get(node.operation, node.operands[1:])
        chosen = Variable("chosen", self._type(node.type))
        then, otherwise = (self._apart(partial(self._assign, chosen, each)) for each in (taken, untaken))
        self._before += [Let(chosen), nodes.If(test, then, otherwise)]
        return chosen if lane is None else build.item(chosen, lane)


def _treats_lanes_alike(function: Function, helpers: set[Function]) -> bool:
    """Whether it gives a vector, each of whose lanes follows from the same lane of its operands, without any loop."""
    loops = any(isinstance(each, Loop | nodes.While | Do) for each in nodes.statements(function.body))
    crosses = any(
        (each.function not in helpers if each.function.has_body else each.function.name in _CROSSING)
        if isinstance(each, Call)
        else isinstance(each.type, Array | Buffer) or (isinstance(each, Apply) and each.operation == "lane")
        for each in nodes.expressions(function.body)
    )
    return isinstance(function.result, Value) and function.result.varies and not loops and not crosses
