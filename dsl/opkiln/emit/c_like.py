"""Prints the kernel IR in what the C-like dialects have in common. Each dialect adds its own expressions."""

from __future__ import annotations

from abc import ABC, abstractmethod

from opkiln.emit.c_types import TypeNames
from opkiln.ir.expressions import Apply, Const, Convert, Expr, Widen
from opkiln.ir.types import F32, I32
from opkiln.kernel.geometry import Geometry
from opkiln.kernel.statements import (
    Assign,
    Branch,
    Comment,
    Define,
    Do,
    Helper,
    Loop,
    Return,
    Statement,
    TypeOperand,
    Variable,
    splat,
    varies,
)
from opkiln.lowering.multiply_adds import MultiplyAdd, RoundedProduct

ATOM, UNARY, CHOICE = 15, 14, 3
INFIX = {
    "mul": ("*", 13), "div": ("/", 13), "add": ("+", 12), "sub": ("-", 12),
    "lt": ("<", 10), "le": ("<=", 10), "eq": ("==", 9), "ne": ("!=", 9),
    "bit_and": ("&", 8), "bit_xor": ("^", 7), "bit_or": ("|", 6), "and": ("&&", 5), "or": ("||", 4),
}  # fmt: skip
PREFIX = {"neg": "-", "not": "!", "bit_not": "~"}
_UNQUANTIZED = (Const(F32, 1.0), Const(I32, 0))

# An expression, and how tightly it binds.
Text = tuple[str, int]


class CLikePrinter(ABC):
    """Prints the routines that take one geometry. `shared_loop` is the macro that runs a long loop."""

    def __init__(self, types: TypeNames, shared_loop: str, geometry: Geometry) -> None:
        self._types, self._shared_loop, self._geometry = types, shared_loop, geometry

    @abstractmethod
    def _qualifier(self, definition: Define) -> str:
        """What goes before a variable's type."""

    @abstractmethod
    def _loop(self, loop: Loop) -> list[str]: ...

    @abstractmethod
    def _constant(self, node: Const) -> Text: ...

    @abstractmethod
    def _operation(self, node: Apply) -> Text: ...

    def lines(self, statements: tuple[Statement, ...]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _block(self, opening: str, body: tuple[Statement, ...], closing: str = "}") -> list[str]:
        return [opening, *(f"    {line}" for line in self.lines(body)), closing]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Comment(text=text):
                return [f"// {text}"]
            case Define(variable=variable, value=value):
                declared = f"{self._qualifier(statement)}{self._type(variable)} {variable.name}"
                return [f"{declared};" if value is None else f"{declared} = {self(value)};"]
            case Assign(variable=variable, value=value):
                return [f"{variable.name} = {self(value)};"]
            case Do(name=name, operands=operands):
                return [f"{name}({', '.join(map(self, operands))});"]
            case Return(value=value):
                return ["return;" if value is None else f"return {self(value)};"]
            case Branch(condition=condition, then=(Assign() | Return() | Do() as only,), otherwise=()):
                return [f"if ({self(condition)}) {self._statement(only)[0]}"]
            case Branch(condition=condition, then=then, otherwise=(Branch(otherwise=(_, *_)) as chained,)):
                opening, *rest = self._statement(chained)
                return [*self._block(f"if ({self(condition)}) {{", then, f"}} else {opening}"), *rest]
            case Branch(condition=condition, then=then, otherwise=otherwise):
                lines = self._block(f"if ({self(condition)}) {{", then)
                return lines[:-1] + self._block("} else {", otherwise) if otherwise else lines
        return self._loop(statement)

    def _counting(self, loop: Loop, counter_type: str) -> str:
        """The opening of a loop that one work-item runs alone."""
        k, limit = loop.counter.name, self._operand(loop.extent, INFIX["lt"][1] + 1)
        return f"for ({counter_type} {k} = 0; {k} < {limit}; {k}++) {{"

    def __call__(self, node: Expr) -> str:
        return self._text(node)[0]

    def _operand(self, node: Expr, binds: int) -> str:
        text, precedence = self._text(node)
        return text if precedence >= binds else f"({text})"

    def _call(self, name: str, *operands: Expr | str) -> Text:
        return f"{name}({', '.join(each if isinstance(each, str) else self(each) for each in operands)})", ATOM

    def _type(self, node: Expr) -> str:
        return self._types(node.type, varies(node))

    def _text(self, node: Expr) -> Text:
        match node:
            case Variable(name=name) | Helper(name=name, operands=()):
                return name, ATOM
            case Helper(name=name, operands=operands):
                return self._call(name, *operands)
            case TypeOperand():
                return self._type(node), ATOM
            case Const():
                return self._constant(node)
            case Widen(value=value, quantization=quantization):
                return self._call("WIDEN", self._type(value), value, *(quantization or _UNQUANTIZED))
            case Convert(value=value, saturate=saturate, quantization=quantization):
                if _is_plain_cast(node):
                    return self._call("CAST", self._type(node), value)
                types = self._type(node), self._type(value)
                return self._call("SATURATE" if saturate else "CONVERT", *types, value, *(quantization or _UNQUANTIZED))
            case MultiplyAdd() | RoundedProduct():
                name = "MULTIPLY_ADD" if isinstance(node, MultiplyAdd) else "ROUNDED_PRODUCT"
                return self._call(name, self._type(node), *(splat(each, varies(node)) for each in node.children))
            case Apply(operation="code", operands=(value,)):
                return self._call("CODE", self._type(value), value)
            case Apply(operation="from_code", operands=(value,)):
                return self._call("FROM_CODE", self._type(node), value)
            case Apply():
                return self._operation(node)
        raise TypeError(f"{type(node).__name__} is no part of the kernel IR")

    def _prefixed(self, operation: str, operand: Expr) -> Text:
        return PREFIX[operation] + self._operand(operand, ATOM), UNARY

    def _infixed(self, operation: str, a: Expr, b: Expr) -> Text:
        sign, precedence = INFIX[operation]
        # Compilers warn of the lower operators when they are mixed without brackets.
        right = precedence + 1 if precedence > 10 else 9 if precedence < 6 else 11
        chains = precedence > 10 or getattr(a, "operation", None) == operation in ("and", "or")
        return f"{self._operand(a, precedence if chains else right)} {sign} {self._operand(b, right)}", precedence

    def _choice(self, condition: Expr, a: Expr, b: Expr) -> Text:
        test, taken = self._operand(condition, CHOICE + 1), self._operand(a, CHOICE + 1)
        return f"{test} ? {taken} : {self._operand(b, CHOICE)}", CHOICE


def _is_plain_cast(node: Convert) -> bool:
    """Whether C's own conversion is the language's."""
    source, target = node.value.type, node.type
    if source.ever("bool") or not all(scalar.wide is scalar or scalar.kind == "integer" for scalar in target.table):
        return False
    return target.always("float") or (source.always("integer") and target.always("integer") and not node.saturate)
