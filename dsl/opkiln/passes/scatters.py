"""Searches such as `max(k for k in K if where[k] == j)` in linear time.

Instead of every `j` looking through all `k`, every `k` raises the element at its `where[k]`. The largest wins in any
order, so the result is deterministic.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.ir.build import all_of, apply, convert, join, mul, select
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Const, Convert, Expr, Index, Load, Reduce, integer, new_index
from opkiln.ir.program import Block, Op, Require, Store
from opkiln.ir.types import I32, INT, Scalar
from opkiln.passes.analysis.access import can_raise, counters, mentions
from opkiln.passes.analysis.conditions import conjuncts, negate
from opkiln.passes.analysis.cost import is_heavy
from opkiln.passes.analysis.shapes import Shapes, domain
from opkiln.passes.editing import Temps, each_block
from opkiln.passes.replacements import Replacement, with_replacements

_LOWEST, _HIGHEST = Scalar.I32.limits
_NOTHING = Const(I32, _LOWEST)


@dataclass(frozen=True)
class _Match:
    """The test `key == target`, where `target` takes each value from 0 up to `size` for some parallel indices."""

    key: Expr
    target: Expr
    size: Expr


def scatter_searches(op: Op) -> Op:
    finder = _Finder(op)
    body = each_block(op.body, lambda block: with_replacements(block, finder.find))
    return replace(op, steps=(*op.steps, *finder.limits), body=body)


class _Finder:
    def __init__(self, op: Op) -> None:
        self._temps, self._shapes, self._counters = Temps(op), Shapes(op), counters(op.body)
        self.limits: list[Require] = []

    def find(self, node: Reduce, block: Block, when: Expr) -> Replacement | None:
        searched = set(node.indices)
        if (
            node.kind not in ("max", "min")
            or not is_heavy(node)
            or node.type.variables
            or not node.type.always("integer")
        ):
            return None
        if not all(index.extent.on_host for index in node.indices):
            return None
        candidates = self._span(_uncast(node.term))
        if (candidates is None and node.type != I32) or can_raise(node.term):
            return None
        sizes = join(domain(block), *(index.extent for index in node.indices))
        if mentions(sizes, self._counters) or mentions(when, self._counters):
            return None

        tests = [(test, self._match(test, searched)) for test in conjuncts(node.condition)]
        matches = [match for _, match in tests if match]
        targets = [index for match in matches for index in match.target.free]
        outer = [test for test, match in tests if not match and not test.free & searched and test.free & set(targets)]
        tests = [(test, match) for test, match in tests if test not in outer]
        used = node.term.free.union(*((match.key if match else test).free for test, match in tests))
        if not matches or len(set(targets)) < len(targets) or used & set(targets) or (outer and can_raise(node)):
            return None

        if node.type != I32 and candidates is not None:
            message = ("a search among ", candidates, f" candidates exceeds the limit of {_HIGHEST}")
            fits = apply("le", candidates, integer(_HIGHEST))
            self.limits.append(Require(apply("or", negate(when), fits), message))
        rows = [index for index in block.indices if index in used]
        return self._replacement(node, rows, tests, all_of(outer), when)

    def _replacement(
        self, node: Reduce, rows: list[Index], tests: list[tuple[Expr, _Match | None]], outer: Expr, when: Expr
    ) -> Replacement:
        matches = [match for _, match in tests if match]
        columns = [new_index("slot", match.size) for match in matches]
        table, fill = self._temps.compute("found", [*rows, *columns], _NOTHING, when)

        # Each key is evaluated only behind the tests before it, as in the search.
        passed: list[Expr] = []
        keys = []
        for test, match in tests:
            if match:
                keys.append(select(all_of(passed), match.key, integer(-1)))
            passed.append(apply("inside", join(match.key), join(match.size)) if match else test)
        # The smallest value is the one with the largest complement.
        value = convert(node.term, I32)
        value = select(all_of(passed), apply("bit_not", value) if node.kind == "min" else value, _NOTHING)
        scatter = Block((*rows, *node.indices), (Store(table, join(*rows, *keys), value, scatter=True),), when)

        best = Load(I32, table, join(*rows, *(match.target for match in matches)), True)
        result = convert(apply("bit_not", best) if node.kind == "min" else best, node.type)
        identity = Const(node.type, node.type.table[0].limits[node.kind == "min"])
        return Replacement([fill, scatter], select(all_of((outer, apply("ne", best, _NOTHING))), result, identity))

    def _match(self, test: Expr, searched: set[Index]) -> _Match | None:
        if not (isinstance(test, Apply) and test.operation == "eq" and test.operands[0].type.always("integer")):
            return None
        for key, other in (test.operands, test.operands[::-1]):
            target = _uncast(other)
            size = self._span(target)
            if size is not None and key.free & searched and not target.free & searched:
                return _Match(convert(key, INT), target, size)
        return None

    def _span(self, expr: Expr) -> Expr | None:
        """How many values a row-major ordinal such as `j` or `i * W + j` takes, if `expr` is one."""
        match bare(expr):
            case Index(extent=extent) if extent.on_host and not extent.vector:
                return extent
            case Apply(operation="ravel", operands=(position, shape)) if self._shapes.spans(position, shape):
                return apply("size", shape)
            case Apply(operation="add", operands=operands):
                for rows, column in (operands, operands[::-1]):
                    width = self._span(column)
                    if width is not None and not rows.free & column.free and (height := self._rows(rows, width)):
                        return mul(height, width)
        return None

    def _rows(self, expr: Expr, width: Expr) -> Expr | None:
        match bare(expr):
            case Apply(operation="mul", operands=operands):
                for row, factor in (operands, operands[::-1]):
                    if factor.on_host and self._shapes.same(factor, width):
                        return self._span(row)
        return None


def _uncast(expr: Expr) -> Expr:
    """An `int` before it adapted to another integer type."""
    inner = bare(expr)
    if isinstance(inner, Convert) and inner.value.type == INT and inner.type.always("integer"):
        return bare(inner.value)
    return inner
