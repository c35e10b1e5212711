"""Turns a sum of products that enlarges its input, as a transposed convolution does, into a plain one for each phase.

In `sum(x[(i - u) // s] * w[u] for u in K if (i - u) % s == 0)`, both factors follow `i`, so neither serves many sums.
But `x` only follows `i // s`, and `w` only the *phase*, `i % s`. A temp with an axis for each is a matrix product.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from opkiln.ir.build import ONE, ZERO, add, apply, ceildiv, join, mul, select, sub, substitute
from opkiln.ir.expressions import Apply, Expr, Index, Reduce, integer, new_index, walk
from opkiln.ir.polynomials import collected, linear
from opkiln.ir.program import Block, Op
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import can_raise, counters, mentions
from opkiln.passes.analysis.cost import contractions, is_static
from opkiln.passes.analysis.filters import Loop, filtered, unfiltered
from opkiln.passes.analysis.shapes import host_facts
from opkiln.passes.editing import Temps, each_block, recall, unproved, zero
from opkiln.passes.replacements import Replacement, axes, within_rank

# Without a filter that bounds them, only so many phases are worth an axis.
_MOST_PHASES = 64
_UNITS = (ONE, integer(-1))


@dataclass(frozen=True)
class _Axis:
    """The two axes of the temp that stand for a parallel index, and where that index reads them."""

    phase: Index
    pixel: Index
    at_phase: Expr
    at_pixel: Expr


def split_into_phases(op: Op) -> Op:
    phases = _Phases(op)
    return replace(op, body=each_block(op.body, lambda block: within_rank(block, phases.find)))


class _Phases:
    def __init__(self, op: Op) -> None:
        self._op, self._temps = op, Temps(op)

    @cached_property
    def _facts(self) -> Prover:
        return host_facts(self._op)

    def find(self, loop: Loop, block: Block, when: Expr) -> Replacement | None:
        if not isinstance(loop, Reduce) or loop not in contractions(loop) or loop.free != set(block.indices):
            return None
        if can_raise(loop) or mentions(loop, counters(self._op.body)):
            return None
        if not all(each.extent.on_host for each in loop.indices):
            return None
        total, cut = self._solved(loop), dict[Index, _Axis]()
        for index in block.indices:
            if found := not index.vector and (self._by_filter(total, index) or self._by_remainder(total, index)):
                total, cut[index] = found
        if not cut:
            return None
        order = axes(loop.free, block)
        own = [*(each.phase for each in cut.values()), *(cut[each].pixel if each in cut else each for each in order)]
        temp, producer = self._temps.compute("phases", own, total, when)
        phase = join(*(each.at_phase for each in cut.values()))
        at = join(phase, *(cut[each].at_pixel if each in cut else each for each in order))
        # A phase that no tap has is not kept.
        kept = apply("inside", phase, join(*(each.phase.extent for each in cut.values())))
        return Replacement([producer], select(kept, recall(temp, at, loop.type, False), zero(loop.type)))

    def _is_stride(self, value: Expr) -> bool:
        return value.on_host and value is not ONE and self._facts.below(ZERO, value)

    def _solved(self, total: Reduce) -> Reduce:
        """Solves each filter such as `a * s + u == i` for the loop that takes strides, `a`."""
        whole, tests = unfiltered(total)
        assert isinstance(whole, Reduce)
        for test in tests:
            if not (isinstance(test, Apply) and test.operation == "eq" and test.operands[0].type == INT):
                continue
            for gap in () if test.loads or test.vector else (sub(*test.operands), sub(*test.operands[::-1])):
                for index in (each for each in whole.indices if not each.vector and each in gap.free):
                    slope, rest = linear(gap, index) or (ONE, gap)
                    if index in rest.free or rest.free.isdisjoint(whole.indices) or not self._is_stride(slope):
                        continue
                    reach = collected(sub(ZERO, rest))
                    value = apply("floordiv", reach, slope)
                    new = [
                        apply("eq", apply("mod", reach, slope), ZERO),
                        apply("inside", join(value), join(index.extent)),
                    ]
                    others = filtered(whole, [*new, *(each for each in tests if each is not test)])
                    return self._solved(_over(others, index, (), {index: value}))
        return total

    def _by_filter(self, total: Reduce, index: Index) -> tuple[Reduce, _Axis] | None:
        """For a filter `(index + c - u) % s == 0`, or the same with `+ u`: the taps `u` of a phase are `s` apart."""
        whole, tests = unfiltered(total)
        for test in tests:
            if not (isinstance(test, Apply) and test.operation == "eq" and ZERO in test.operands):
                continue
            remainder = test.operands[test.operands[0] is ZERO]
            if remainder not in _divisions(test, index) or not _is(remainder, "mod"):
                continue
            dividend, stride = remainder.children
            tap = next((each for each in total.indices if each in dividend.free and not each.vector), None)
            parts = linear(collected(sub(dividend, index)), tap) if tap else None
            if not (tap and parts and parts[0] in _UNITS and parts[1].on_host and self._is_stride(stride)):
                continue
            sign, start = parts
            phase = new_index(f"{index.name}_phase", apply("min", stride, tap.extent))
            at_phase = apply("mod", mul(sub(ZERO, sign), add(index, start)), stride)
            axis, pixel = _axis(
                index, start if sign is not ONE else add(start, sub(stride, ONE)), stride, phase, at_phase
            )
            turn = new_index(tap.name, ceildiv(tap.extent, stride))
            own = add(phase, mul(turn, stride))
            rest = filtered(whole, [each for each in tests if each is not test])
            values = _quotients(rest, index, remainder, add(pixel, mul(sign, turn)), ZERO)
            found = filtered(_over(rest, tap, (turn,), values | {tap: own}, index), [apply("lt", own, tap.extent)])
            return (found, axis) if isinstance(found, Reduce) and index not in found.free else None
        return None

    def _by_remainder(self, total: Reduce, index: Index) -> tuple[Reduce, _Axis] | None:
        """For `(index + c) // s` and `(index + c) % s`. Without a `c`, the contraction schedule needs no temp."""
        remainder = next((each for each in _divisions(total, index) if _is(each, "mod")), None)
        if remainder is None:
            return None
        dividend, stride = remainder.children
        start = collected(sub(dividend, index))
        if start is ZERO or not start.on_host or not self._is_stride(stride):
            return None
        if not (is_static(stride) or self._facts.at_most(stride, integer(_MOST_PHASES))):
            return None
        axis, pixel = _axis(index, start, stride, new_index(f"{index.name}_phase", stride), remainder)
        found = substitute(unproved(total, [index]), _quotients(total, index, remainder, pixel, axis.phase))
        return (found, axis) if isinstance(found, Reduce) and index not in found.free else None


def _is(node: Expr, *operations: str) -> bool:
    return isinstance(node, Apply) and node.operation in operations and not node.vector


def _divisions(root: Expr, index: Index) -> list[Expr]:
    """The quotients and remainders of an index by a host value."""
    found = (node for node in walk(root) if _is(node, "floordiv", "mod") and node.type == INT and not node.loads)
    return [node for node in found if index in node.free and node.children[1].on_host]


def _quotients(root: Expr, index: Index, like: Expr, quotient: Expr, remainder: Expr) -> dict[Expr, Expr]:
    """Values for the divisions that have the operands of this one, however those are spelled."""
    return {
        node: remainder if _is(node, "mod") else quotient
        for node in _divisions(root, index)
        if all(collected(sub(a, b)) is ZERO for a, b in zip(node.children, like.children, strict=True))
    }


def _axis(index: Index, start: Expr, stride: Expr, phase: Index, at_phase: Expr) -> tuple[_Axis, Expr]:
    """The axes, and `(index + start) // stride` in terms of them."""
    first, last = (apply("floordiv", each, stride) for each in (start, add(start, sub(index.extent, ONE))))
    pixel = new_index(index.name, add(sub(last, first), ONE))
    at_pixel = sub(apply("floordiv", add(index, start), stride), first)
    return _Axis(phase, pixel, at_phase, at_pixel), add(pixel, first)


def _over(total: Loop, old: Index, new: tuple[Index, ...], values: dict[Expr, Expr], *doubted: Index) -> Reduce:
    """The sum with other loops in place of one. No read that follows that one, or those `doubted`, stays proved."""
    assert isinstance(total, Reduce)
    term, condition = (substitute(unproved(each, [old, *doubted]), values) for each in (total.term, total.condition))
    indices = tuple(index for each in total.indices for index in (new if each is old else (each,)))
    return Reduce(total.type, "sum", indices, term, condition)
