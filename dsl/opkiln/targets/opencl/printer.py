"""What both ways of printing OpenCL C share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection

import numpy as np

from opkiln.ir import types as ir
from opkiln.ir.types import Scalar
from opkiln.targets import c_like
from opkiln.targets.c_like import ATOM, PREFIX, UNARY, Text
from opkiln.targets.opencl.spelling import integer_literal
from opkiln.targets.text import string_name
from opkiln.tile import build, nodes
from opkiln.tile.nodes import Apply, Array, Block, Call, Expr, Function, Let, Literal, Record, TileType, Variable
from opkiln.tile.types import IX, OFFSET, Buffer, Value

_KEYWORDS = """
    asm auto break case char const continue default do double else enum extern float for goto if inline int long
    register restrict return short signed sizeof static struct switch typedef typeof union unsigned void volatile while
    uniform true false defined main global local constant private generic kernel read_only write_only read_write pipe
    complex imaginary vec_step linux unix barrier min max select fabs rint floor ceil trunc sqrt rsqrt pow fma any
"""
KEYWORDS = frozenset(_KEYWORDS.split())
# Whole vectors of the widest type start at multiples of this, and so do four numbers in local memory of that.
_PRIVATE_ALIGNMENT, _LOCAL_ALIGNMENT = 128, 32


class Printer(c_like.Printer):
    spreads = True

    def __init__(self, reserved: Collection[str]) -> None:
        super().__init__(reserved)
        # The arrays of the function in hand that are seen as vectors, or by another function.
        self._lent: set[Expr] = set()
        # The parameters that are the address of a large record.
        self._addresses: set[Expr] = set()
        # Whether the statements in hand are a macro's argument, which a bare comma would end.
        self._in_argument = False

    @abstractmethod
    def _value_type(self, type_: Value) -> str: ...

    @abstractmethod
    def _by_lane(self, type_: Value) -> str: ...

    @abstractmethod
    def _lanes_cast(self, type_: Value, value: str) -> Text: ...

    @abstractmethod
    def _bits(self, type_: Value, value: str) -> Text: ...

    @abstractmethod
    def _every_lane(self, type_: Value, holds: Expr) -> Text: ...

    @abstractmethod
    def _select_lanes(self, node: Apply) -> Text: ...

    @abstractmethod
    def _aligned(self, size: int) -> str: ...

    def _aligned_local(self) -> str:
        return self._aligned(_LOCAL_ALIGNMENT)

    def type(self, type_: TileType) -> str:
        match type_:
            case Value():
                return self._value_type(type_)
            case Record():
                return type_.name
        space = "" if type_.space == "private" else f"__{type_.space} "
        return f"{space}{'const ' * (isinstance(type_, Buffer) and not type_.writable)}{self.type(type_.item)} *"

    def declarator(self, type_: TileType, name: str, by_lane: bool = False) -> str:
        if isinstance(type_, Array):
            space = "__local " * (type_.space == "local")
            return f"{space}{self.declarator(type_.item, name, by_lane)}[{self(type_.length)}]"
        spelled = self._by_lane(type_) if by_lane and isinstance(type_, Value) else self.type(type_)
        return f"{spelled}{'' if spelled.endswith('*') else ' '}{name}"

    def parameter(self, variable: Variable, restrict: bool = False) -> str:
        name, type_ = self.name(variable), variable.type
        if isinstance(type_, Record) and type_.large:
            self._addresses.add(variable)
            return f"const {type_.name} *{name}"
        return self.declarator(type_, f"restrict {name}" if restrict and isinstance(type_, Buffer) else name)

    def function(self, opening: str, function: Function, restrict: bool = False) -> list[str]:
        """`opening` is all that comes before the parameters."""
        self.enter(function)
        with self.scope():
            parameters = ", ".join(self.parameter(each, restrict) for each in function.parameters)
            body = self.indented(function.body)
        head = f"{opening}({parameters or 'void'}) {{"
        lines = [f"{head} {body[0].strip()} }}"] if len(body) == 1 and len(head + body[0]) < 136 else [head, *body, "}"]
        return [*(f"// {each}" for each in function.comments), *lines]

    def enter(self, function: Function) -> None:
        lends = (
            node
            for node in nodes.expressions(function.body)
            if (isinstance(node, Apply) and node.operation == "view")
            or (isinstance(node, Call) and node.function.kind != "macro")
        )
        self._lent = {each for node in lends for each in node.operands if isinstance(each, Variable)}

    def lines(self, block: Block) -> list[str]:
        """A blocked sum and its levels share a declaration, and so do arrays of one type."""
        if self._in_argument:
            return super().lines(block)
        found: list[str] = []
        for before, statement in zip((None, *block), block, strict=False):
            own = self._statement(statement)
            if isinstance(before, Let) and isinstance(statement, Let) and _goes_with(statement, before):
                _, name, rest = own.pop().partition(f" {self._names[statement.variable]}[")
                found[-1] = f"{found[-1][:-1]},{name}{rest}"
            found += own
        return found

    def _definition(self, let: Let) -> list[str]:
        variable, type_ = let.variable, let.variable.type
        value = None if let.value is None else self._initializer(let.value)
        text = self.declarator(type_, self._declare(variable), variable.by_lane)
        # Vectors have an alignment of their own, which may be larger.
        if isinstance(type_, Array) and type_.space == "local" and not getattr(type_.item, "varies", False):
            text += f" {self._aligned_local()}"
        elif (
            isinstance(type_, Array)
            and variable in self._lent
            and type_.item == build.value_type(Literal(type_.item, 0)).at("one")
        ):
            text += f" {self._aligned(_PRIVATE_ALIGNMENT)}"
        if value is None:
            return [f"{text};"]
        qualifier = "const " * (not variable.mutable and not isinstance(type_, Buffer))
        return [f"{qualifier}{text} = {f'{{{value}}}' if variable.by_lane else value};"]

    def _initializer(self, node: Expr) -> str:
        if isinstance(node, Literal) and isinstance(node.type, Array):
            # A bare 0 would stand for one lane of the first item.
            return f"{{({self.type(node.type.item)})0}}"
        if isinstance(node, Apply) and node.operation == "make":
            return self._braces(node)
        is_spread = isinstance(node, Apply) and node.operation == "splat" and isinstance(node.operands[0], Literal)
        return (
            self(node.operands[0])
            if isinstance(node, Apply) and is_spread and _is_32_bits(node.type, False)
            else self(node)
        )

    def _braces(self, node: Apply) -> str:
        texts = [
            self._braces(each) if isinstance(each, Apply) and each.operation == "make" else self(each)
            for each in node.operands
        ]
        if isinstance(node.type, Record) and "0" in texts:
            texts = [f".{name} = {text}" for name, text in zip(node.type.members, texts, strict=True) if text != "0"]
        return f"{{{', '.join(texts)}}}"

    def _barrier(self) -> list[str]:
        return ["barrier(CLK_LOCAL_MEM_FENCE);"]

    def argument(self, node: Expr) -> str:
        is_large = isinstance(node.type, Record) and node.type.large
        return (
            f"&{self(node)}"
            if is_large and not (isinstance(node, Variable) and node in self._addresses)
            else self(node)
        )

    def _variable(self, node: Variable) -> Text:
        return self._names[node] + ".all" * (node.by_lane and isinstance(node.type, Value)), ATOM

    def _literal(self, node: Literal) -> Text:
        value, type_ = node.value, node.type
        if isinstance(value, str):
            return string_name(value) if value else "0", ATOM
        if not isinstance(type_, Value):
            return "0", ATOM
        scalar = type_.scalar
        if scalar == ir.TRUTH:
            return str(bool(value)).lower(), ATOM
        if scalar.always("float") and scalar.wide == scalar:
            value = float(value)
        if isinstance(value, float):
            text, needs_cast = self._real(value, type_)
        elif scalar in (IX, OFFSET) and abs(value) < 1 << 31:
            text, needs_cast = str(int(value)), False
        elif not scalar.variables and scalar.always("integer") and scalar.wide == scalar:
            text, needs_cast = integer_literal(int(value), scalar.table[0]), False
        else:
            own = Scalar.I32 if abs(value) < 1 << 31 else Scalar.I64 if value < 1 << 63 else Scalar.U64
            text, needs_cast = integer_literal(int(value), own), True
        return (f"({self.type(type_)}){text}", UNARY) if needs_cast else (text, UNARY if text[0] == "-" else ATOM)

    def _real(self, value: float, type_: Value) -> tuple[str, bool]:
        """A float literal, and whether it needs a cast to its type."""
        with np.errstate(over="ignore"):
            single, is_single = np.float32(value), type_.scalar == ir.F32
        if not math.isfinite(value) or (is_single and not np.isfinite(single)):
            return "NAN" if math.isnan(value) else f"{'-' * (value < 0)}INFINITY", not is_single
        if (
            float(single) == value
            and abs(exponent := math.frexp(value)[1] - 1) > 16
            and abs(math.frexp(value)[0]) == 0.5
        ):
            return f"{'-' * (value < 0)}0x1p{exponent}f", not is_single
        if is_single or float(single) == value:
            return f"{single!s}f", not is_single
        return self._long_real(value, type_), False

    def _long_real(self, value: float, type_: Value) -> str:
        return repr(value)

    def _condition(self, node: Expr) -> Text:
        """An integer needs no comparison with 0."""
        is_test = isinstance(node, Apply) and node.operation == "ne" and build.constant(node.operands[1]) == 0
        is_option = isinstance(node, Apply) and is_test and isinstance(node.operands[0], nodes.Option)
        return self.text(node.operands[0] if isinstance(node, Apply) and is_option else node)

    def _operation(self, node: Apply) -> Text:
        name, first = node.operation, node.operands[0]
        if name in build.BINARY:
            return self._binary(node)
        if name in PREFIX:
            return self._prefixed(name, self.text(first))
        match name:
            case "member":
                sign = "->" if isinstance(first, Variable) and first in self._addresses else "."
                return f"{self.operand(first, ATOM)}{sign}{node.name}", ATOM
            case "item":
                whole = ".all" * (isinstance(first, Variable) and first.by_lane)
                return f"{self.operand(first, ATOM)}[{self(node.operands[1])}]{whole}", ATOM
            case "lane":
                return f"{self(first).removesuffix('.all')}.lane[{self(node.operands[1])}]", ATOM
            case "view":
                return f"({self.type(node.type)}){self.operand(first, UNARY)}", UNARY
            case "make":
                return f"({self.type(node.type)}){self._braces(node)}", ATOM
            case "promote":
                return self.text(first)
        return self._of_value(node, build.value_type(node))

    def _of_value(self, node: Apply, type_: Value) -> Text:
        first = node.operands[0]
        match node.operation:
            case "select" if build.varies(first) and not _is_32_bits(type_, True):
                return self._select_lanes(node)
            case "select":
                return self._choice(node.operands)
            case "splat" if type_.scalar == ir.TRUTH:
                return self._every_lane(type_, first)
            case "splat":
                text = self(first)
                bare = text.removeprefix(f"({self.type(first.type)})") if isinstance(first, Literal) else text
                simple = isinstance(first, Literal | Variable) and not bare.startswith("-")
                return f"({self.type(type_)}){bare if simple else f'({bare})'}", UNARY
            case "cast" if type_.varies:
                return self._lanes_cast(type_, self(first))
            case "cast":
                return f"({self.type(type_)}){self.operand(first, UNARY)}", UNARY
            case "bits":
                # C has promoted what is left of an operation on a short scalar.
                is_promoted = isinstance(first, Apply) and first.operation == "select" and not type_.varies
                return self._bits(type_, f"({self.type(first.type)})({self(first)})" if is_promoted else self(first))
            case "size":
                return f"(int)sizeof({self.type(first.type)})", UNARY
        return self.call(node.operation.upper(), self.type(first.type))

    def _binary(self, node: Apply) -> Text:
        name, type_ = node.operation, build.value_type(node.operands[0])
        if name in ("and", "or") and not type_.varies:
            return self._infixed(name, *map(self._condition, node.operands))
        # NVIDIA's compiler gets some chains of `||` on vectors wrong. A truth's bits all agree, so `|` will do.
        text = self._infixed(
            f"bit_{name}" if name in ("and", "or") else name, *map(self.text, c_like.operands_of(node))
        )
        if name in build.COMPARISONS and type_.varies and not _is_32_bits(type_, True):
            return self._lanes_cast(build.value_type(node), text[0])
        return text


def _goes_with(array: Let, before: Let) -> bool:
    type_, other = array.variable.type, before.variable
    if not isinstance(type_, Array) or type_.space != "private" or other.by_lane or array.variable.by_lane:
        return False
    is_levels = type_.item == other.type and isinstance(array.value, Literal)
    return other.mutable and array.variable.mutable and (is_levels or type_ == other.type)


def _is_32_bits(type_: TileType, or_truth: bool) -> bool:
    scalars = type_.scalar.scalars if isinstance(type_, Value) else ()
    return all(each.bits == 32 or (or_truth and each is Scalar.TRUTH) for each in scalars)
