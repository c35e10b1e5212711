"""The range of each index, by which folding drops the tests that one call's sizes decide."""

from __future__ import annotations

from opkiln.tile import build
from opkiln.tile.nodes import Apply, Call, Expr, Literal, Option, Variable
from opkiln.tile.types import Value

Span = tuple[int, int]


class Spans:
    """`primitives` has the span of each that takes no operand, and of each build option, where that is known."""

    def __init__(self, primitives: dict[str, Span]) -> None:
        self._primitives = primitives
        self.variables: dict[Variable, Span | None] = {}

    def __call__(self, node: Expr) -> Span | None:
        if not isinstance(node.type, Value) or node.type.varies or not node.type.scalar.always("integer"):
            return None
        if isinstance(node, Literal):
            return int(node.value), int(node.value)
        if isinstance(node, Variable):
            return self.variables.get(node)
        if not isinstance(node, Apply | Call):
            return self._primitives.get(node.name) if isinstance(node, Option) else None
        name = _name(node)
        spans = [self(each) for each in node.operands[name == "select" :]]
        found = (
            self._primitives.get(name) if not spans else None if None in spans else _span(name, *filter(None, spans))
        )
        fits = found and all(
            each.limits[0] <= found[0] and found[1] <= each.limits[1] for each in node.type.scalar.scalars
        )
        return found if fits else None

    def narrowed(self, node: Expr) -> Expr:
        """The same value, or a simpler one that equals it wherever it is evaluated."""
        if not isinstance(node, Apply | Call):
            return node
        if (own := self(node)) and own[0] == own[1]:
            return Literal(node.type, own[0])
        if len(node.operands) != 2 or not (a := self(node.operands[0])) or not (b := self(node.operands[1])):
            return node
        name, (first, second) = _name(node), node.operands
        if name in build.COMPARISONS:
            # The sign of a - b decides, so try each sign that it can have.
            signs = [-1] * (a[0] < b[1]) + [0] * (a[0] <= b[1] and b[0] <= a[1]) + [1] * (a[1] > b[0])
            signs = [0] if isinstance(first, Option) and first == second else signs
            results = {build.COMPARISONS[name](sign, 0) for sign in signs}
            return Literal(node.type, results.pop()) if len(results) == 1 else node
        if name in ("min", "max") and (a[1] <= b[0] or b[1] <= a[0]):
            return first if (a[1] <= b[0]) == (name == "min") else second
        is_mask = name == "bit_and" and b[0] == b[1] and b[0] & (b[0] + 1) == 0
        if a[0] >= 0 and ((name == "mod" and a[1] < b[0]) or (is_mask and a[1] <= b[0])):
            return first
        if isinstance(node, Call) and name in ("floordiv", "mod") and a[0] >= 0 and b[0] > 0:
            return self.narrowed(build.binary("div" if name == "floordiv" else name, first, second))
        return node


def _name(node: Apply | Call) -> str:
    return node.operation if isinstance(node, Apply) else "" if node.function.has_body else node.function.name


def _span(name: str, a: Span, b: Span = (0, 0), *_: Span) -> Span | None:
    match name:
        case "cast":
            return a
        case "neg":
            return -a[1], -a[0]
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            ends = [x * y for x in a for y in b]
            return min(ends), max(ends)
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "select":
            return min(a[0], b[0]), max(a[1], b[1])
        case "div" | "floordiv" if b[0] > 0 and (a[0] >= 0 or name == "floordiv"):
            ends = [x // y for x in a for y in b]
            return min(ends), max(ends)
        case "mod" if b[0] > 0 and a[0] >= 0:
            return a if a[1] < b[0] else (0, b[1] - 1)
        case "bit_and" if b[0] >= 0:
            return 0, b[1]
    return None
