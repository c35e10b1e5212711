"""Prints the kernel IR as OpenCL C."""

from __future__ import annotations

import math

import numpy as np

from opkiln.emit.c_types import TypeNames, integer_literal, is_among
from opkiln.emit.text import string_name
from opkiln.ir.expressions import Apply, Const, Convert, Expr, TypeTest, Widen
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import F32, I32, INT, STRING, TRUTH, Scalar, Type
from opkiln.kernel.names import spelled
from opkiln.kernel.statements import (
    Assign,
    Branch,
    Comment,
    Define,
    Do,
    Helper,
    Loop,
    Member,
    Return,
    Splat,
    Statement,
    TypeOperand,
    Variable,
    splat,
    varies,
)
from opkiln.lowering.nodes import Move, Option

# The operations that the prelude defines for each wide type, with their arity.
TYPED_OPERATIONS = {
    name: each.arity
    for name, each in ELEMENTWISE.items()
    if (each.accepts == "number" and not each.gives_truth) or name in ("shl", "shr")
}
# The functions for which the prelude may have something faster than the driver's.
OWN_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sqrt", "rsqrt")

_ATOM, _UNARY, _CHOICE = 15, 14, 3
_INFIX = {
    "mul": ("*", 13), "div": ("/", 13), "add": ("+", 12), "sub": ("-", 12),
    "lt": ("<", 10), "le": ("<=", 10), "eq": ("==", 9), "ne": ("!=", 9),
    "bit_and": ("&", 8), "bit_xor": ("^", 7), "bit_or": ("|", 6), "and": ("&&", 5), "or": ("||", 4),
}  # fmt: skip
_PREFIX = {"neg": "-", "not": "!", "bit_not": "~"}
_UNQUANTIZED = (Const(F32, 1.0), Const(I32, 0))

Text = tuple[str, int]


class Printer:
    """`shared_loop` is the macro that runs a long loop."""

    def __init__(self, types: TypeNames, shared_loop: str) -> None:
        self._types, self._shared_loop = types, shared_loop
        self.strings: dict[str, None] = {}

    def lines(self, statements: tuple[Statement, ...]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _block(self, opening: str, body: tuple[Statement, ...], closing: str = "}") -> list[str]:
        return [opening, *(f"    {line}" for line in self.lines(body)), closing]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Comment(text=text):
                return [f"// {text}"]
            case Define(variable=variable, value=value, constant=constant):
                declared = f"{'const ' * constant}{self._types(variable.type, variable.varying)} {variable.name}"
                return [f"{declared};" if value is None else f"{declared} = {self(value)};"]
            case Assign(variable=variable, value=value):
                return [f"{variable.name} = {self(value)};"]
            case Do(name=name, operands=operands):
                return [f"{name}({', '.join(map(self, operands))});"]
            case Return(value=value):
                return ["return;" if value is None else f"return {self(value)};"]
            case Branch(condition=condition, then=(Assign() | Return() | Do() as only,), otherwise=()):
                return [f"if ({self(condition)}) {self._statement(only)[0]}"]
            case Branch(condition=condition, then=then, otherwise=otherwise):
                lines = self._block(f"if ({self(condition)}) {{", then)
                return lines[:-1] + self._block("} else {", otherwise) if otherwise else lines
            case Loop(counter=counter, extent=extent, body=body, shared=True):
                return self._block(f"{self._shared_loop}({counter.name}, {self(extent)}, {{", body, "})")
        k, limit = statement.counter.name, self._operand(statement.extent, _INFIX["lt"][1] + 1)
        return self._block(
            f"{'UNROLL_SOME ' * statement.unrolled}for (ix {k} = 0; {k} < {limit}; {k}++) {{", statement.body
        )

    def __call__(self, node: Expr) -> str:
        return self._text(node)[0]

    def _operand(self, node: Expr, binds: int) -> str:
        text, precedence = self._text(node)
        return text if precedence >= binds else f"({text})"

    def _call(self, name: str, *operands: Expr | str) -> Text:
        return f"{name}({', '.join(each if isinstance(each, str) else self(each) for each in operands)})", _ATOM

    def _type(self, node: Expr) -> str:
        return self._types(node.type, varies(node))

    def _text(self, node: Expr) -> Text:
        match node:
            case Variable(name=name) | Helper(name=name, operands=()):
                return name, _ATOM
            case Helper(name=name, operands=operands):
                return self._call(name, *operands)
            case TypeOperand():
                return self._type(node), _ATOM
            case Member(name=name):
                return f"g->{name}", _ATOM
            case Const():
                return self._constant(node)
            case Option(name=name):
                plain = node.type in (TRUTH, STRING)
                return (
                    (f"OPT_{spelled(name)}", _ATOM) if plain else (f"({self._type(node)})OPT_{spelled(name)}", _UNARY)
                )
            case TypeTest(subject=subject, among=among):
                return is_among(self._types(subject), [each for each in Scalar if each in among]), _ATOM
            case Splat(value=value):
                return self._call("SPLAT", self._type(node), value)
            case Widen(value=value, quantization=quantization):
                return self._call("WIDEN", self._type(value), value, *(quantization or _UNQUANTIZED))
            case Convert(value=value, saturate=saturate, quantization=quantization):
                if _is_plain_cast(node):
                    return self._call("CAST", self._type(node), value)
                types = self._type(node), self._type(value)
                return self._call("SATURATE" if saturate else "CONVERT", *types, value, *(quantization or _UNQUANTIZED))
            case Move(value=value, before=before, after=after):
                return self._call("MOVE", self._type(node), value, *before, *after)
            case Apply():
                return self._operation(node)
        raise TypeError(f"{type(node).__name__} is no part of the kernel IR")

    def _constant(self, node: Const) -> Text:
        value, type_ = node.value, node.type
        if isinstance(value, str):
            self.strings[string_name(value)] = None
            return string_name(value), _ATOM
        if type_ == TRUTH:
            return str(int(bool(value))), _ATOM
        if type_.always("float") and type_.wide == type_:
            value = float(value)
        if isinstance(value, float):
            text, needs_cast = _real(value, self._type(node), type_)
        else:
            small = abs(value) < 1 << 31
            text = str(int(value)) if small else integer_literal(value, Scalar.I64 if value < 1 << 63 else Scalar.U64)
            needs_cast = not (small and type_ in (INT, I32))
        return (f"({self._type(node)}){text}", _UNARY) if needs_cast else (text, _UNARY if text[0] == "-" else _ATOM)

    def _operation(self, node: Apply) -> Text:
        name, varying = node.operation, varies(node)
        if name == "select":
            return self._select(node)
        if name in ("code", "from_code"):
            return self._call(name.upper(), self._type(node.operands[0] if name == "code" else node), *node.operands)
        type_ = node.operands[0].type
        if name in ("isnan", "isinf"):
            return self._masked(self._call(name, *node.operands), type_, varying)
        # An `int` is proved not to overflow; any other integer has to wrap.
        native = type_.always("float") or type_ == INT or name not in TYPED_OPERATIONS
        if native and name in _PREFIX:
            return _PREFIX[name] + self._operand(node.operands[0], _ATOM), _UNARY
        if native and name in _INFIX:
            sign, precedence = _INFIX[name]
            # A scalar truth is 1 where a lane's is -1.
            a, b = (splat(each, varying and type_.ever("bool")) for each in node.operands)
            # Compilers warn of the lower operators when they are mixed without brackets.
            left = (
                precedence
                if precedence > 10 or getattr(a, "operation", None) == name in ("and", "or")
                else 9
                if precedence < 6
                else 11
            )
            right = precedence + 1 if precedence > 10 else 9 if precedence < 6 else 11
            text = f"{self._operand(a, left)} {sign} {self._operand(b, right)}", precedence
            return self._masked(text, type_, varying) if ELEMENTWISE[name].gives_truth else text
        operands = [splat(each, varying) for each in node.operands]
        if name in TYPED_OPERATIONS or name in OWN_FUNCTIONS:
            return self._call(name.upper(), self._types(type_, varying), *operands)
        return self._call(name, *operands)

    def _masked(self, comparison: Text, compared: Type, varying: bool) -> Text:
        """Comparing 64-bit lanes gives 64-bit lanes, where a truth has 32."""
        return (
            self._call("MASK", self._types(compared, True), comparison[0])
            if varying and not _is_32_bits(compared)
            else comparison
        )

    def _select(self, node: Apply) -> Text:
        condition, a, b = node.operands
        a, b = splat(a, varies(node)), splat(b, varies(node))
        if varies(condition) and not _is_32_bits(node.type):
            return self._call("SELECT", self._type(node), condition, a, b)
        test, taken = self._operand(condition, _CHOICE + 1), self._operand(a, _CHOICE + 1)
        return f"{test} ? {taken} : {self._operand(b, _CHOICE)}", _CHOICE


def _is_32_bits(type_: Type) -> bool:
    return all(scalar.bits == 32 or scalar is Scalar.TRUTH for scalar in type_.table)


def _is_plain_cast(node: Convert) -> bool:
    """Whether C's own conversion is the language's."""
    source, target = node.value.type, node.type
    if source.ever("bool") or not all(scalar.wide is scalar or scalar.kind == "integer" for scalar in target.table):
        return False
    return target.always("float") or (source.always("integer") and target.always("integer") and not node.saturate)


def _real(value: float, name: str, type_: Type) -> tuple[str, bool]:
    """A float literal, and whether it needs a cast to its type."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not math.isfinite(value) or (type_ == F32 and not np.isfinite(single)):
        return "NAN" if math.isnan(value) else f"{'-' * (value < 0)}INFINITY", type_ != F32
    if type_ == F32 or float(single) == value:
        return f"{single!s}f", type_ != F32
    return f"REAL({name}, {value!r})", False
