"""Computes the operand of `saturate` without wrapping, by following the ranges of its values."""

from __future__ import annotations

from functools import cache, cached_property

from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.frontend.semantics.promotion import adapt, lengthened
from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.conditions import bare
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
    if not value.type.ever("integer"):
        return value
    variables = tuple(dict.fromkeys(each for node in walk(value) for each in _variables(node)))
    variables += tuple(each for each in target.variables if each not in variables)

    clamping: set[Expr] = set()

    def plan(*scalars: Scalar) -> Scalar:
        case = {each.name: scalar for each, scalar in zip(variables, scalars, strict=True)}
        scalar, nodes = _Ranges(cx, case).plan(value, target.at(case))
        clamping.update(nodes)
        return scalar

    planned = derive(plan, *map(variable, variables))
    if found := cx.offender(_is_exact, planned):
        hint = "saturate each step in turn, cast the operands to narrower types, or compute in a float type"
        raise Mistake(
            Code.SATURATE, f"this value may not fit 64 bits{found[1]}, so it cannot be computed exactly", hint
        )
    return _Retyping(cx, derive(_any_type, planned), clamping).retyped(value)


def _is_exact(scalar: Scalar) -> bool:
    return scalar is not _INEXACT


def _integer_or_widest(scalar: Scalar) -> Scalar:
    return scalar if scalar.kind == "integer" else Scalar.I64


def _any_type(scalar: Scalar) -> Scalar:
    return Scalar.I64 if scalar is _INEXACT else scalar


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
        self.clamping = cache(self._clamping)

    def plan(self, value: Expr, target: Scalar) -> tuple[Scalar, frozenset[Expr]]:
        """The type to compute in, and the operations that must clamp in it."""
        natural = value.type.at(self.case)
        if natural.kind != "integer":
            return natural, frozenset()
        if target.kind != "integer":
            roomy = (scalar for scalar in (natural, Scalar.I64, Scalar.U64) if self.holds(value, scalar))
            return next(roomy, lengthened(natural)), frozenset()
        for scalar in (natural, Scalar.I64, Scalar.U64):
            if (nodes := self.clamping(value, scalar, target)) is not None:
                return scalar, nodes
        return _INEXACT, frozenset()

    def _live(self, node: Expr) -> tuple[Expr, ...]:
        parts = _parts(self.cx, node)
        test = bare(node.operands[0]) if isinstance(node, Apply) and node.operation == "select" else None
        if isinstance(test, TypeTest):
            return (parts[test.subject.at(self.case) not in test.among],)
        return parts

    def _holds(self, node: Expr, scalar: Scalar) -> bool:
        # A shift's count may wrap: a negative one and a huge one both shift every bit out.
        shifts = isinstance(node, Apply) and node.operation in ("shl", "shr")
        parts = self._live(node)[:1] if shifts else self._live(node)
        return _within(self.of(node), scalar.limits) and all(self.holds(part, scalar) for part in parts)

    def _clamping(self, node: Expr, scalar: Scalar, target: Scalar) -> frozenset[Expr] | None:
        if self.holds(node, scalar):
            return frozenset()
        parts = self._live(node)
        if _passes_on(node):
            return _union([self.clamping(part, scalar, target) for part in parts])
        if not (isinstance(node, Apply) and node.operation in _CLAMPING):
            return None
        (low, high), (least, most) = self.of(node), target.limits
        if not _within((max(low, least), min(high, most)), scalar.limits):
            return None
        # A sum or product of values that are not negative only grows, so its operands may clamp too.
        if node.operation in ("add", "mul") and all(self.of(part)[0] >= 0 for part in parts):
            return _union([frozenset([node]), *(self.clamping(part, scalar, scalar) for part in parts)])
        return frozenset([node]) if all(self.holds(part, scalar) for part in parts) else None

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


def _union(sets: list[frozenset[Expr] | None]) -> frozenset[Expr] | None:
    return None if None in sets else frozenset(node for nodes in sets for node in nodes or ())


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
    """Rebuilds the arithmetic of an expression in another type."""

    def __init__(self, cx: Context, type_: Type, clamping: set[Expr]) -> None:
        self.cx, self.type, self.clamping = cx, type_, clamping
        self.retyped = cache(self._retyped)

    @cached_property
    def _integers(self) -> _Retyping:
        return _Retyping(self.cx, derive(_integer_or_widest, self.type), self.clamping)

    def _retyped(self, node: Expr) -> Expr:
        parts = _parts(self.cx, node)
        if not parts or not node.type.ever("integer"):
            return adapt(node, self.type)
        if node.type.always("integer") and not self.type.always("integer"):
            # Some of these operations have no float form.
            return adapt(self._integers.retyped(node), self.type)
        operands = list(map(self.retyped, parts))
        match node:
            case Named(name=name):
                return Named(self.type, name, operands[0])
            case Reduce():
                return Reduce(self.type, node.kind, node.indices, operands[0], node.condition)
            case Apply(operation="select"):
                return build.select(node.operands[0], *operands)
            case Apply(operation=operation):
                return self._clamped(operation, operands) if node in self.clamping else apply(operation, *operands)
        return operands[0]

    def _clamped(self, operation: str, operands: list[Expr]) -> Expr:
        if len(operands) == 2:
            return apply(f"{operation}_sat", *operands)
        negated = apply("sub_sat", adapt(ZERO, self.type), operands[0])
        clamped = negated if operation == "neg" else apply("max", operands[0], negated)
        # On floats, those forms would lose the sign of a zero.
        return build.select(build.type_test(self.type, CLASSES["float"]), apply(operation, *operands), clamped)
