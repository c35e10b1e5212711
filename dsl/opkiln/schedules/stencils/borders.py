"""Simplifies a block for its interior, where a clamp, a mirror, a wrap or a test of a position has no effect.

Each of those is a choice by the sign of a *margin*: a value that is affine in one parallel index. It is made as it
would be in the middle of a large tensor. The interior is where all the margins keep the sign that they have there.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply, sub
from opkiln.ir.expressions import FALSE, TRUE, Apply, Checked, Const, Expr, Index, Load, Symbol, integer, walk
from opkiln.ir.program import Block
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import loaded, stored
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import rewrite
from opkiln.schedules.lowering.affine import Linear

_LARGE, _BELOW_ZERO = integer(1000), integer(-1)


@dataclass(frozen=True)
class Interior:
    """The `block` holds where none of the `margins` is negative. Some of its subscripts `had_borders`."""

    block: Block
    margins: tuple[Expr, ...]
    had_borders: bool


def interior_of(block: Block, shapes: Shapes, along: int) -> Interior:
    """Only the last few indices, `along` which lanes run, lose their clamps. That of a row costs a vector nothing."""
    finder = _Finder(block, shapes, along)
    simplified = rewrite(block, build.rewriter(finder.simplified))
    return Interior(simplified, tuple(finder.margins), finder.had_borders)


class _Finder:
    def __init__(self, block: Block, shapes: Shapes, along: int) -> None:
        self._along = frozenset(block.indices[-along:])
        self._indices, self._shapes = block.indices, shapes
        self._sizes = set(walk(*(shapes.resolve(each.shape) for each in loaded(block) | stored(block))))
        self._typical = build.rewriter(self._in_the_middle)
        self.margins: list[Expr] = []
        self.had_borders = False

    def simplified(self, node: Expr) -> Expr:
        if isinstance(node, Checked) and node.condition is TRUE:
            return node.value
        if isinstance(node, Load) and not node.proved:
            # Its parts come first, and so each test of its position is a constant by now, if it can be.
            inside = apply("inside", node.subscript, node.tensor.shape)
            return replace(node, proved=True) if build.rewriter(self.simplified)(inside) is TRUE else node
        if not isinstance(node, Apply) or node.vector or node.loads or node.on_host or node.operands[0].type != INT:
            return node
        a, b = node.operands[0], node.operands[-1]
        found: Expr | None = None
        match node.operation:
            case "le" | "lt":
                holds = self._is_natural(sub(b, a) if node.operation == "le" else sub(sub(b, a), ONE))
                return node if holds is None else TRUE if holds else FALSE
            case "eq" | "ne":
                above = self._is_natural(sub(sub(a, b), ONE))
                differs = above or (above is not None and self._is_natural(sub(sub(b, a), ONE)))
                return (FALSE if node.operation == "eq" else TRUE) if differs else node
            case _ if node.free.isdisjoint(self._along):
                return node
            case "min" | "max" if (is_less := self._is_natural(sub(b, a), ZERO)) is not None:
                found = a if is_less == (node.operation == "min") else b
            case "abs" if (is_natural := self._is_natural(a, ZERO)) is not None:
                found = a if is_natural else apply("neg", a)
            case "mod" if b.on_host and not isinstance(b, Const):
                if all(self._sign(each) for each in (a, sub(sub(b, a), ONE))):
                    found = a if self._is_natural(a) and self._is_natural(sub(sub(b, a), ONE)) else None
        self.had_borders |= found is not None
        return found or node

    def _sign(self, margin: Expr) -> bool | None:
        """Whether it is at least 0 in the middle. None: it is no margin."""
        linear = Linear(self._indices).add(margin)
        weights = [weight for index, weight in linear.weights.items() if not index.vector]
        loops = all(isinstance(term, Index) and term.extent.on_host for term in linear.terms)
        if not (loops and len(weights) == len(linear.weights) == 1 and isinstance(weights[0], Const)):
            return None
        value = self._typical(self._shapes.resolve(margin))
        return int(value.value) >= 0 if isinstance(value, Const) and weights[0] is not ZERO else None

    def _is_natural(self, margin: Expr, otherwise: Expr = _BELOW_ZERO) -> bool | None:
        """The same. It narrows the interior to where the margin is at least 0, or else at most `otherwise`."""
        if (sign := self._sign(margin)) is not None:
            self._keep(margin if sign else sub(otherwise, margin))
        return sign

    def _keep(self, margin: Expr) -> None:
        """Keeps it at its least over the loops in it, and only the least of those that differ by a constant."""
        for term, factor in Linear(self._indices).add(margin).terms.items():
            assert isinstance(term, Index)
            least = apply("min", ZERO, build.mul(factor, sub(term.extent, ONE)))
            margin = build.add(build.substitute(margin, {term: ZERO}), least)
        for number, other in enumerate(self.margins):
            if (gap := Prover().constant(self._shapes.resolve(sub(margin, other)))) is not None:
                self.margins[number] = margin if gap < 0 else other
                return
        self.margins.append(margin)

    def _in_the_middle(self, node: Expr) -> Expr:
        if isinstance(node, Index) and not node.vector:
            is_parallel = any(node.serial == each.serial for each in self._indices)
            return apply("floordiv", node.extent, integer(2)) if is_parallel else ZERO
        if node.type != INT or node.vector or isinstance(node, Const):
            return node
        return ONE if isinstance(node, Symbol) and node not in self._sizes else _LARGE
