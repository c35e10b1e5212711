"""Computes on integers in 8, 16 or 32 bits where their ranges allow, so that a register holds more lanes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from opkiln.ir.expressions import Apply, Const, Convert, Expr, Widen
from opkiln.ir.types import Scalar, Type, fixed
from opkiln.schedules.stencils.sharing import Between

# The least and the greatest value.
_Range = tuple[int, int]
_WIDTHS = (Scalar.U8, Scalar.I8, Scalar.I16, Scalar.U16, Scalar.I32)
_AT_THE_ENDS: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b, "min": min, "max": max,
}  # fmt: skip


class Narrow(Expr):
    """A `cast`, or an operation on operands of its own type. Either is exact, save a last cast, which may wrap."""

    operation: str
    operands: tuple[Expr, ...]


class Narrower:
    """`names` are those of lowered nodes, and gain those of the nodes that replace them."""

    def __init__(self, names: dict[object, str]) -> None:
        self._names = names
        self.visit, self._range, self._narrow = cache(self._visit), cache(self._find_range), cache(self._narrowed)

    def _visit(self, node: Expr) -> Expr:
        """A node of the same type and value."""
        is_integer = len(node.type.scalars) == 1 and node.type.always("integer")
        if node.loads and isinstance(node, Convert) and is_integer and (ends := self._range(node.value)):
            value, (low, high) = self._narrow(node.value), node.type.scalars[0].limits
            for operation, limit, is_past in (("max", low, ends[0] < low), ("min", high, ends[1] > high)):
                if node.saturate and is_past:
                    value = Narrow(value.type, operation, (value, Const(value.type, limit)))
            return _cast(value, node.type)
        if node.loads and isinstance(node, Convert) and self._range(node.value):
            return Convert(
                node.type, _cast(self._narrow(node.value), fixed(Scalar.I32)), node.saturate, node.quantization
            )
        if node.loads and isinstance(node, Apply) and self._range(node):
            return _cast(self._narrow(node), node.type)
        return self._named(node, node.rebuilt(self.visit))

    def _named(self, old: Expr, new: Expr) -> Expr:
        if old in self._names:
            self._names.setdefault(new, self._names[old])
        return new

    def _find_range(self, node: Expr) -> _Range | None:
        """If it is known, and both 32 bits and the node's own type hold it."""
        if not all(each.kind == "integer" or each is Scalar.INT for each in node.type.scalars):
            return None
        ends = self._derive(node)
        holding = (Scalar.I32, *(each for each in node.type.scalars if each is not Scalar.INT))
        return ends if ends and all(_holds(each, ends) for each in holding) else None

    def _derive(self, node: Expr) -> _Range | None:
        match node:
            case Const(value=int(value)):
                return value, value
            case Widen(value=stored):
                return _join(*(each.limits for each in stored.type.scalars))
            case Convert(value=value):
                return self._range(value)
            case Apply(operation="select", operands=(_, a, b)) | Between(low=a, high=b):
                return _join(self._range(a), self._range(b))
            case Apply(operation="neg" | "abs", operands=(a,)) if ends := self._range(a):
                return (-ends[1], -ends[0]) if node.operation == "neg" else (0, max(map(abs, ends)))
            case Apply(operation=operation, operands=(a, b)) if (left := self._range(a)) and (right := self._range(b)):
                return _combined(operation.removesuffix("_sat"), left, right)
        return None

    def _narrowed(self, node: Expr) -> Expr:
        """A node whose range is known, in the narrowest type that serves."""
        if isinstance(node, Widen) and len(node.value.type.scalars) == 1:
            return self._named(node, self.visit(node.value))
        if isinstance(node, Convert):
            return self._named(node, self._narrow(node.value))
        if isinstance(node, Between):
            low = self._narrow(node.low)
            return Between(low.type, low, _cast(self._narrow(node.high), low.type), node.by, node.span)
        operation = node.operation.removesuffix("_sat") if isinstance(node, Apply) else "cast"
        operands = node.operands[operation == "select" :] if isinstance(node, Apply) else ()
        ends = _join(*map(self._range, (node, *operands)))
        assert ends is not None
        ends = _join(ends, (-ends[1], -ends[0])) or ends if operation in ("abs", "neg") else ends
        # Bytes have no products or shifts of their own on most machines, and a shift's count must be below the width.
        least = 8 if operation in ("min", "max", "select", "cast") else 16
        type_ = fixed(next((each for each in _WIDTHS if each.bits >= least and _holds(each, ends)), Scalar.I32))
        if not isinstance(node, Apply):
            return Const(type_, node.value) if isinstance(node, Const) else _cast(self.visit(node.children[0]), type_)
        parts = tuple(_cast(self._narrow(each), type_) for each in operands)
        if operation == "select":
            return self._named(node, Apply(type_, operation, (self.visit(node.operands[0]), *parts)))
        if operation == "abs":
            operation, parts = "max", (*parts, Narrow(type_, "neg", parts))
        return self._named(node, Narrow(type_, "div" if operation == "floordiv" else operation, parts))


def _combined(operation: str, a: _Range, b: _Range) -> _Range | None:
    if operation in _AT_THE_ENDS:
        values = [_AT_THE_ENDS[operation](left, right) for left in a for right in b]
        return min(values), max(values)
    by = b[0] if b[0] == b[1] else -1
    if operation in ("shl", "shr") and 0 <= by < (16 if max(map(abs, a)) < 1 << 16 else 32):
        return (a[0] >> by, a[1] >> by) if operation == "shr" else (a[0] << by, a[1] << by) if a[0] >= 0 else None
    return (a[0] // by, a[1] // by) if operation == "floordiv" and by > 0 and a[0] >= 0 else None


def _join(*ranges: _Range | None) -> _Range | None:
    known = [each for each in ranges if each]
    return (min(low for low, _ in known), max(high for _, high in known)) if len(known) == len(ranges) else None


def _holds(scalar: Scalar, ends: _Range) -> bool:
    return scalar.limits[0] <= ends[0] and ends[1] <= scalar.limits[1]


def _cast(value: Expr, to: Type) -> Expr:
    if isinstance(value, Const) and len(to.scalars) == 1 and _holds(to.scalars[0], (int(value.value),) * 2):
        return Const(to, value.value)
    return value if value.type == to else Narrow(to, "cast", (value,))
