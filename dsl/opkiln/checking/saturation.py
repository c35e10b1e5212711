"""Computes the operand of `saturate` without wrapping, by following the ranges of its values."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from opkiln.checking.context import Context
from opkiln.checking.faults import Code, Fault
from opkiln.checking.promotion import adapt
from opkiln.checking.values import bare
from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.expressions import Apply, Const, Convert, Expr, Named, Reduce, TypeTest, Widen, walk
from opkiln.ir.types import CLASSES, INT, Instantiation, Scalar, Type, TypeVariable, derive, variable

Interval = tuple[int, int]

_FOLLOWED = ("add", "sub", "mul", "neg", "abs", "min", "max", "select", "floordiv", "mod", "shl", "shr", "pow")
_CLAMPING = ("add", "sub", "mul", "neg", "abs")
_MOST_TERMS = 1 << 31
_UNBOUNDED = (-(1 << 200), 1 << 200)
# Stands for "cannot be done" in a table of types.
_INEXACT = Scalar.STRING


def exact(cx: Context, value: Expr, target: Type) -> Expr:
    """An expression that clamps to `target` as the true value of `value` does."""
    if not value.type.ever("integer") or not (target.ever("integer") or target.ever("quantized")):
        return value
    variables = tuple(dict.fromkeys(each for node in walk(value) for each in _variables(node)))
    variables += tuple(each for each in target.variables if each not in variables)

    @cache
    def plan(*scalars: Scalar) -> tuple[Scalar, bool]:
        case = {each.name: scalar for each, scalar in zip(variables, scalars, strict=True)}
        return _Ranges(cx, case).plan(value, target.at(case))

    def table(rule: Callable[[Scalar, bool], Scalar]) -> Type:
        return derive(lambda *scalars: rule(*plan(*scalars)), *map(variable, variables))

    if found := cx.offender(lambda scalar: scalar is not _INEXACT, table(lambda scalar, _: scalar)):
        hint = "saturate each step in turn, cast the operands to narrower types, or compute in a float type"
        raise Fault(Code.SATURATE, f"this value may not fit 64 bits{found[1]}, so it cannot be computed exactly", hint)
    type_ = table(lambda scalar, _: Scalar.I64 if scalar is _INEXACT else scalar)
    clamps = Scalar.TRUTH in table(lambda _, clamping: Scalar.TRUTH if clamping else Scalar.INT).scalars
    return _Retyping(cx, type_).top(value) if clamps else _Retyping(cx, type_).inner(value)


def _variables(node: Expr) -> tuple[TypeVariable, ...]:
    return node.subject.variables if isinstance(node, TypeTest) else node.type.variables


def _parts(cx: Context, node: Expr) -> tuple[Expr, ...]:
    """The operands whose true values make a node's true value. With none, the node is taken as it is."""
    match node:
        case Named(value=inner):
            return (inner,)
        case Convert(value=inner) if node not in cx.casts and node.type.wide == node.type and node.type != INT:
            return (inner,) if inner.type.ever("integer") else ()
        case Apply(operation=operation, operands=operands) if operation in _FOLLOWED:
            return operands[1:] if operation == "select" else operands
        case Reduce(kind="sum" | "prod" | "max" | "min", term=term):
            return (term,)
    return ()


def _within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class _Ranges:
    """The true values of an expression's nodes, in one instantiation."""

    def __init__(self, cx: Context, case: Instantiation) -> None:
        self.cx, self.case = cx, case
        self.of = cache(self._of)
        self.holds = cache(self._holds)

    def plan(self, value: Expr, target: Scalar) -> tuple[Scalar, bool]:
        """The type to compute in, and whether the last operations must clamp."""
        natural = value.type.at(self.case)
        if natural.kind != "integer" or target.kind != "integer":
            return natural, False
        for scalar in (natural, Scalar.I64, Scalar.U64):
            if self.holds(value, scalar):
                return scalar, False
            if self._clamps(value, scalar, target):
                return scalar, True
        return _INEXACT, False

    def _live(self, node: Expr) -> tuple[Expr, ...]:
        parts = _parts(self.cx, node)
        test = bare(node.operands[0]) if isinstance(node, Apply) and node.operation == "select" else None
        if isinstance(test, TypeTest):
            return (parts[test.subject.at(self.case) not in test.among],)
        return parts

    def _holds(self, node: Expr, scalar: Scalar) -> bool:
        return _within(self.of(node), scalar.limits) and all(self.holds(part, scalar) for part in self._live(node))

    def _clamps(self, node: Expr, scalar: Scalar, target: Scalar) -> bool:
        if self.holds(node, scalar):
            return True
        if _passes_on(node):
            return all(self._clamps(part, scalar, target) for part in self._live(node))
        if not (isinstance(node, Apply) and node.operation in _CLAMPING):
            return False
        (low, high), (least, most) = self.of(node), target.limits
        kept = _within((max(low, least), min(high, most)), scalar.limits)
        return kept and all(self.holds(part, scalar) for part in node.operands)

    def _of(self, node: Expr) -> Interval:
        if node.type.at(self.case).kind == "float":
            return _UNBOUNDED
        parts = [self.of(part) for part in self._live(node)]
        if parts:
            kind = node.operation if isinstance(node, Apply) else node.kind if isinstance(node, Reduce) else "select"
            low, high = _combined(kind, parts)
            return max(low, _UNBOUNDED[0]), min(high, _UNBOUNDED[1])
        match node:
            case Const(value=value):
                return int(value), int(value)
            case Widen(value=stored) | Apply(operation="code", operands=(stored,)):
                scalar = stored.type.at(self.case)
                return (0, 1) if scalar.kind == "bool" else scalar.limits
            case Convert(value=inner) if inner.type.at(self.case).kind != "float":
                limits = node.type.at(self.case).limits
                unchanged = self.holds(inner, inner.type.at(self.case)) and _within(self.of(inner), limits)
                return self.of(inner) if unchanged else limits
            case Apply(operation="bit_and", operands=operands):
                masks = [int(each.value) for each in operands if isinstance(each, Const) and int(each.value) >= 0]
                return (0, masks[0]) if masks else node.type.at(self.case).limits
            case Apply(operation="sign"):
                return -1, 1
        return self.cx.limits.get(node, node.type).at(self.case).limits


def _passes_on(node: Expr) -> bool:
    """Whether clamping a node's operands clamps the node."""
    return isinstance(node, Named) or (isinstance(node, Apply) and node.operation in ("select", "min", "max"))


def _combined(operation: str, parts: list[Interval]) -> Interval:
    (low, high), (least, most) = parts[0], parts[-1]
    largest = max(-low, high)
    match operation:
        case "add":
            return low + least, high + most
        case "sub":
            return low - most, high - least
        case "neg":
            return -high, -low
        case "abs":
            return 0, largest
        case "min" | "max":
            pick = min if operation == "min" else max
            return pick(low, least), pick(high, most)
        case "select":
            return min(low, least), max(high, most)
        case "floordiv" | "shr":
            return (min(low, 0), max(high, 0)) if least >= 0 or operation == "shr" else (-largest, largest)
        case "mod":
            return min(least + 1, 0), max(most - 1, 0)
        case "pow" if most <= 64:
            return (0 if low >= 0 else -(largest ** max(most, 1))), max(largest ** max(most, 1), 1)
        case "shl" if most <= 64:
            least, most = 0, 1 << max(most, 0)
        case "sum":
            least, most = 0, _MOST_TERMS
        case "pow" | "shl" | "prod":
            return _UNBOUNDED
    corners = [a * b for a in (low, high) for b in (least, most)]
    return min(corners), max(corners)


class _Retyping:
    """Rebuilds the arithmetic of an expression in another type, where that type is an integer."""

    def __init__(self, cx: Context, type_: Type) -> None:
        self.cx, self.type = cx, type_
        self.inner = cache(self._inner)
        self.top = cache(self._top)

    def _inner(self, node: Expr) -> Expr:
        parts = _parts(self.cx, node)
        if not parts or (node.type != self.type and not self.type.always("integer") and node.type.always("float")):
            return adapt(node, self.type)
        if isinstance(node, Convert):
            return self.inner(parts[0])
        return self._rebuilt(node, self.inner)

    def _rebuilt(self, node: Expr, change: Callable[[Expr], Expr]) -> Expr:
        parts = list(map(change, _parts(self.cx, node)))
        match node:
            case Named(name=name):
                return Named(self.type, name, parts[0])
            case Reduce():
                return Reduce(self.type, node.kind, node.indices, parts[0], node.condition)
            case Apply(operation="select"):
                return build.select(node.operands[0], *parts)
        assert isinstance(node, Apply)
        return apply(node.operation, *parts)

    def _top(self, node: Expr) -> Expr:
        if _passes_on(node):
            return self._rebuilt(node, self.top)
        if not (isinstance(node, Apply) and node.operation in _CLAMPING):
            return self.inner(node)
        operands = list(map(self.inner, node.operands))
        if len(operands) == 2:
            return apply(f"{node.operation}_sat", *operands)
        negated = apply("sub_sat", adapt(ZERO, self.type), operands[0])
        clamped = negated if node.operation == "neg" else apply("max", operands[0], negated)
        # On floats, those forms would lose the sign of a zero.
        return build.select(build.type_test(self.type, CLASSES["float"]), self.inner(node), clamped)
