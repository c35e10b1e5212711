"""The range of each `int` in a kernel, as the host can work it out for one call."""

from __future__ import annotations

from opkiln.host.intrinsics import intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import TRUE, Apply, Convert, Expr, Index, Reduce, integer, walk
from opkiln.ir.types import Scalar
from opkiln.schedules.lowering.nodes import Access, Field, Lookup, Position, Quotient
from opkiln.schedules.lowering.static import Statics, is_index, to_host

_RULES = {
    "add": "span_add", "sub": "span_sub", "mul": "span_mul", "floordiv": "span_div", "mod": "span_mod",
    "add_sat": "span_add", "sub_sat": "span_sub", "mul_sat": "span_mul", "min": "span_min", "max": "span_max",
    "bit_and": "span_bits", "bit_or": "span_bits", "bit_xor": "span_bits", "shr": "span_bits", "shl": "span_shl",
}  # fmt: skip
_UNBOUNDED = intrinsic("unbounded")


class Spans:
    """Host vectors (lowest, highest) for lowered expressions. One that overflows 32 bits on the way is unbounded."""

    def __init__(self, extent: Expr) -> None:
        self._extent = extent
        self._statics = Statics()
        self._done: dict[Expr, Expr] = {}

    def of(self, node: Expr) -> Expr:
        if node not in self._done:
            self._done[node] = self._derive(node)
        return self._done[node]

    def computed_in(self, *roots: Expr) -> list[Expr]:
        """Spans that fit 32 bits only if every `int` computed below the roots does."""
        nodes = list(walk(*roots))
        outermost = [
            child
            for node in nodes
            if not is_index(node) or not isinstance(node, Apply)
            for child in node.children
            if is_index(child) and not isinstance(child, Field) and not _is_factor(child, node)
        ]
        return list(dict.fromkeys(self.of(node) for node in (*outermost, *filter(is_index, roots))))

    def _derive(self, node: Expr) -> Expr:
        if isinstance(node, Field) or node in self._statics:
            return _exactly(to_host(node))
        match node:
            case Position(affine=affine):
                return intrinsic("reach", self._extent, affine.steps, affine.base)
            case Index(extent=extent):
                if isinstance(extent, Field) or extent in self._statics:
                    return build.pack(ZERO, build.sub(to_host(extent), ONE))
                return intrinsic("span_join", _exactly(ZERO), self.of(extent))
            case Lookup(table=table):
                return intrinsic("span", build.join(ZERO, table.value))
            case Quotient(dividend=dividend, divisor=divisor):
                return intrinsic("span_div", self.of(dividend), _exactly(divisor.value))
            case Convert(value=value):
                narrow = build.type_test(value.type, (Scalar.I32, Scalar.TRUTH))
                if value.type.table == (Scalar.TRUTH,):
                    return build.pack(ZERO, ONE)
                return build.select(narrow, build.pack(*map(integer, Scalar.I32.limits)), _UNBOUNDED)
            case Reduce():
                return self._of_reduction(node)
            case Apply():
                return self._of_operation(node)
        return _UNBOUNDED

    def _of_reduction(self, node: Reduce) -> Expr:
        (index,) = node.indices
        steps = intrinsic("span_add", self.of(index), build.pack(integer(-1), ONE))
        if node.kind in ("argmax", "argmin"):
            return steps
        if node.kind == "sum":
            return intrinsic("span_mul", self.of(node.term), steps)
        if node.kind == "prod" or node.condition is not TRUE or not isinstance(index.extent, Field):
            return _UNBOUNDED
        # With no term, the result is the lowest or highest 64-bit integer.
        return build.select(build.apply("lt", ZERO, to_host(index.extent)), self.of(node.term), _UNBOUNDED)

    def _of_operation(self, node: Apply) -> Expr:
        if node.operation == "select":
            return intrinsic("span_join", *map(self.of, node.operands[1:]))
        operands = [self.of(operand) for operand in node.operands]
        if node.operation in _RULES:
            return intrinsic(_RULES[node.operation], *operands)
        if node.operation == "pow":
            return _UNBOUNDED
        if node.operation == "bit_not":
            return intrinsic("span_sub", _exactly(integer(-1)), operands[0])
        # What is left is no further from zero than its operand: neg, abs, sign and the roundings.
        return intrinsic("span_mul", operands[0], build.pack(integer(-1), ONE))


def _exactly(value: Expr) -> Expr:
    return build.pack(value, value)


def _is_factor(child: Expr, parent: Expr) -> bool:
    return isinstance(parent, Access) and child in parent.factors and child not in parent.terms
