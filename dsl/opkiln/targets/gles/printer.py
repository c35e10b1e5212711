"""Prints folded functions that have no vectors left as GLSL ES 3.10. Types and knobs stay options."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np

from opkiln.ir import types as ir
from opkiln.targets import c_like
from opkiln.targets.c_like import ATOM, PREFIX, UNARY, Text
from opkiln.targets.gles.lanes import VEC
from opkiln.targets.gles.types import GlslTypeNames, glsl_name
from opkiln.targets.text import string_name
from opkiln.targets.type_names import tests_for
from opkiln.tile import build, nodes
from opkiln.tile.nodes import Apply, Array, Call, Expr, Function, Literal, Option, TileType, TypeTest, Variable
from opkiln.tile.types import Buffer, Value, size_of

# The GLSL types in which an operator means what the tile IR's does. The prelude has a function for the rest.
_WORDS = frozenset({"int", "uint"})
_NATIVE = {
    **dict.fromkeys(("add", "sub", "mul", "neg"), _WORDS | {"float"}),
    # A compiler may assume that the floats in a comparison are not NaN.
    **dict.fromkeys(("lt", "le", "gt", "ge", "div", "mod", "shl", "shr"), _WORDS),
    **dict.fromkeys(
        ("eq", "ne", "and", "or", "not", "bit_and", "bit_or", "bit_xor", "bit_not"), _WORDS | {"bool", "ivec2", "uvec2"}
    ),
}
_PRIMITIVES = {
    "group_number": "(launch.x + int(gl_WorkGroupID.x))",
    "item_number": "int(gl_LocalInvocationID.x)",
    "seldom": "({})",
    "rounded_product": "MUL({}, {})",
    "multiply_add": "ADD(MUL({}, {}), {})",
    "upper_half": "high_product({}, {})",
    "widen": "widen({}, 1.0, 0)",
    "dequantize": "widen({}, {}, {})",
    "convert": "narrow({to}(0), {}, false, 1.0, 0)",
    "convert_scaled": "narrow({to}(0), {}, false, {}, {})",
    "saturate": "narrow({to}(0), {}, true, 1.0, 0)",
    "saturate_scaled": "narrow({to}(0), {}, true, {}, {})",
    "code": "words_of({}).x",
    "from_code": "narrow({to}(0), {}, true, 1.0, 0)",
    "bitcast": "from_words({to}(0), words_of({}))",
    "raise_to": "atomicMax({}[{}], {})",
    "add_to": "atomicAdd({}[{}], {})",
    "add_to_local": "atomicAdd({}[{}], {})",
    "set_once": "atomicCompSwap({}[0], 0, int({}))",
    "load": "LOAD({t}, {}, {}, {})",
    "store": "STORE({t}, {}, {}, {})",
}
# The prelude has a macro that writes out a loop of each of these lengths: those that the frames have.
UNROLLED = (2, 3, 4, 8, 28, 32)


class Printer(c_like.Printer):
    """`raw` names the arrays of words, whose elements are of whatever type they are seen as."""

    def __init__(self, reserved: Collection[str], types: GlslTypeNames, raw: Mapping[Variable, str]) -> None:
        super().__init__(reserved)
        self._types, self._raw, self._helpers = types, raw, dict[Function, str]()
        self._names |= raw
        self._visible |= set(raw.values())

    def shared(self, variable: Variable) -> str:
        """The declaration of some local memory."""
        array = variable.type
        assert isinstance(array, Array)
        if variable in self._raw:
            return f"shared int {self._raw[variable]}[2 * {self.operand(array.length, ATOM)}];"
        return f"shared {self.type(array.item)} {self.name(variable)}[{self(array.length)}];"

    def function(self, function: Function) -> list[str]:
        name = "main" if function.kind == "part" else self.name(Variable(function.name, build.TRUE.type))
        self._helpers[function] = name
        with self.scope():
            parameters = ", ".join(f"{self.type(each.type)} {self.name(each)}" for each in function.parameters)
            body = self.indented(function.body)
        result = self.type(function.result) if function.result else "void"
        return [*(f"// {each}" for each in function.comments), f"{result} {name}({parameters}) {{", *body, "}"]

    def type(self, type_: TileType) -> str:
        lengths = ""
        while isinstance(type_, Array):
            lengths += f"[{self(type_.length)}]"
            type_ = type_.item
        assert isinstance(type_, Value)
        return self._types(type_.scalar) + lengths

    def _definition(self, let: nodes.Let) -> list[str]:
        type_, value = let.variable.type, "" if let.value is None else f" = {self(let.value)}"
        if isinstance(type_, Array) and type_.space == "local":
            return []
        item = type_
        while isinstance(item, Array):
            item = item.item
        is_float = isinstance(item, Value) and item.scalar.ever("float")
        return [f"{'precise ' * is_float}{self.type(type_)} {self.name(let.variable)}{value};"]

    def _assignment(self, target: Expr, value: Expr) -> str:
        if isinstance(target, Apply) and nodes.root_of(target) in self._raw:
            return self.call("SET", self.type(target.type), *target.operands, value)[0]
        return super()._assignment(target, value)

    def _statement(self, statement: nodes.Statement) -> list[str]:
        """A macro that is a statement takes no semicolon, which would part an `if` from its `else`."""
        if isinstance(statement, nodes.Do) and statement.call.function.name in ("load", "store"):
            return [self(statement.call)]
        return super()._statement(statement)

    def _loop(self, loop: nodes.Loop) -> list[str]:
        """GLSL cannot ask for a loop to be unrolled, so a macro writes it out."""
        start, stop, step = map(build.constant, (loop.start, loop.stop, loop.step))
        rounds = len(range(0, stop, step)) if stop and step else 0
        if loop.unrolling != "UNROLL" or start != 0 or not (rounds in UNROLLED or loop.stop == VEC):
            return super()._loop(loop)
        with self.scope():
            turn = loop.counter if step == 1 else Variable("turn", loop.counter.type)
            opening = f"{f'UNROLL_{rounds}' if rounds else 'EACH_LANE'}({self.name(turn)}, "
            stepping = [nodes.Let(loop.counter, build.binary("mul", turn, loop.step))] * (step != 1)
            body = self.indented((*stepping, *loop.body))
        return [f"{opening}{body[0].strip()})"] if len(body) == 1 else [f"{opening}{{", *body, "})"]

    def _barrier(self) -> list[str]:
        return ["memoryBarrierShared();", "barrier();"]

    def _option(self, node: Option) -> Text:
        names = _names(node.type)
        if names == {"int"}:
            return node.name, ATOM
        return self.call("bool", node.name) if names == {"bool"} else self._cast(node.type, node.name)

    def _type_test(self, node: TypeTest) -> Text:
        cases = [case for case in ir.instantiations(node.subject.variables) if node.subject.at(case) in node.among]
        tests = tests_for(node.subject.variables, cases)
        return (tests[0] if len(tests) == 1 else f"({' || '.join(tests)})"), ATOM

    def _cast(self, type_: TileType, value: str) -> Text:
        return self.call("narrow", f"{self.type(type_)}(0)", value, "false", "1.0", "0")

    def _literal(self, node: Literal) -> Text:
        value, type_ = node.value, node.type
        if isinstance(value, str):
            return string_name(value), ATOM
        if isinstance(type_, Array):
            return self.call(self.type(type_), *[Literal(type_.item, 0)] * (build.constant(type_.length) or 0))
        names = _names(type_)
        if names == {"bool"}:
            return str(bool(value)).lower(), ATOM
        name, text = _real(float(value)) if names == {"float"} or isinstance(value, float) else _whole(int(value))
        if names == {name}:
            return text, UNARY if text[0] == "-" else ATOM
        if name == "int" and names == {"ivec2"}:
            return f"ivec2({text}, {-(int(value) < 0)})", ATOM
        if name == "int" and names == {"uint"} and int(value) >= 0:
            return f"{text}u", ATOM
        return self.call(self.type(type_), "0") if text == "0" else self._cast(type_, text)

    def _call(self, node: Call) -> Text:
        name = node.function.name
        if node.function in self._helpers:
            return self.call(self._helpers[node.function], *node.operands)
        if name in ("word", "slot"):
            vector, part = divmod(build.constant(node.operands[0]) or 0, 4)
            words = f"words[{vector}].{'xyzw'[part : part + 1 + (name == 'slot')]}"
            return (words, ATOM) if name == "word" else self.call("from_words", Literal(node.type, 0), words)
        if name not in _PRIMITIVES:
            return self.call(name.upper(), *node.operands)
        own = self._types(node.types[0]) if name in ("load", "store") else ""
        return _PRIMITIVES[name].format(*map(self, node.operands), to=self.type(node.type), t=own), ATOM

    def _operation(self, node: Apply) -> Text:
        name, operands, first = node.operation, node.operands, node.operands[0]
        match name:
            case "select":
                return self._choice(operands)
            case "view":
                return self.text(first)
            case "item" if nodes.root_of(node) in self._raw:
                return self.call("ELEMENT", self.type(node.type), *operands)
            case "item":
                return f"{self.operand(first, ATOM)}[{self(operands[1])}]", ATOM
            case "cast" if _names(node.type) | _names(first.type) <= _WORDS and len(_names(node.type)) == 1:
                return self.call(self.type(node.type), first)
            case "cast":
                is_wide = build.value_type(first).scalar.wide == build.value_type(first).scalar
                return self._cast(node.type, self(first) if is_wide else f"widen({self(first)}, 1.0, 0)")
            case "bits":
                return self.call("from_words", f"{self.type(node.type)}(0)", f"words_of({self(first)})")
            case "lowest" | "highest":
                return self.call(f"{name}_of", f"{self.type(first.type)}(0)")
            case "size":
                return self.text(_size(build.value_type(first).scalar))
        name = name.removeprefix("bit_") if _names(first.type) == {"bool"} else name
        if _names(first.type) <= _NATIVE[name]:
            texts = list(map(self.text, operands))
            return self._prefixed(name, *texts) if name in PREFIX else self._infixed(name, *texts)
        mirrored = {"gt": "lt", "ge": "le"}
        return self.call(mirrored.get(name, name).upper(), *(operands[::-1] if name in mirrored else operands))


def _size(type_: ir.Type) -> Expr:
    """As a constant expression."""
    *rest, last = sorted(set(map(size_of, type_.scalars)))
    found: Expr = build.integer(last)
    for size in rest:
        test = build.type_test(type_, frozenset(each for each in type_.scalars if size_of(each) == size))
        found = build.select(test, build.integer(size), found)
    return found


def _names(type_: TileType) -> set[str]:
    """The GLSL types that a type may be."""
    assert not isinstance(type_, Buffer)
    return set(map(glsl_name, type_.scalar.scalars)) if isinstance(type_, Value) else set()


def _real(value: float) -> tuple[str, str]:
    """The type and the text of a float literal."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isfinite(single):
        return "float", str(single)
    return "float", "NAN" if math.isnan(value) else f"{'-' * (value < 0)}INFINITY"


def _whole(value: int) -> tuple[str, str]:
    """The type and the text of an integer literal."""
    if -(1 << 31) <= value < 1 << 31:
        # The lowest value has no literal: its magnitude does not fit.
        return "int", f"({value + 1} - 1)" if value == -(1 << 31) else str(value)
    name = "ivec2" if value < 1 << 63 else "uvec2"
    return name, f"{name}(0x{value & 0xFFFFFFFF:X}u, 0x{value >> 32 & 0xFFFFFFFF:X}u)"
