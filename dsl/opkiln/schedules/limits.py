"""Refuses the calls that a kernel would get wrong on a target which lacks something."""

from __future__ import annotations

from functools import reduce

from opkiln.host.descriptions import Member, invoke, label
from opkiln.host.intrinsics import TargetFact, intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import TRUE, Apply, Expr, Fold, Index, Reduce, integer, walk
from opkiln.ir.program import Require
from opkiln.ir.types import INT, Scalar, instantiations
from opkiln.schedules.abilities import Abilities
from opkiln.schedules.lowering.nodes import Lowered, Option, Watch
from opkiln.schedules.lowering.spans import Spans
from opkiln.schedules.lowering.static import needs, to_host
from opkiln.schedules.routines.placement import Placement, Scope

_LONG = (Scalar.I64, Scalar.U64, Scalar.INT)
# The types in which a prelude may loop for an operation, and the most rounds that this takes.
_LOOPS_IN = {
    "pow": (Scalar.I32, Scalar.U32, *_LONG),
    "mod": (Scalar.F32, *_LONG),
    "floordiv": (Scalar.F32, *_LONG),
}
_OPERATION_ROUNDS = 66
# The most rounds that a team takes to combine its members' values of one reduction.
_COMBINING_ROUNDS = 300


def require_within(abilities: Abilities, lowered: Lowered, block: Expr, extent: Expr) -> list[Require]:
    """For the planner's `block`, once a kernel of this lowering has taken it."""
    found = [
        Require(
            build.apply("not", uses(lowered, scalar)), (f"it computes in {scalar}, which the target does not have",)
        )
        for scalar in sorted(abilities.missing_types, key=str)
    ]
    if abilities.pinned.get("INDEX") == 32:
        options = [node for node in walk(*lowered.roots) if isinstance(node, Option) and node.type.always("integer")]
        values = build.pack(*(each.host.value for each in options))
        narrow = build.all_of([invoke("is_narrow", block), intrinsic("fits_32_bits", values) if options else TRUE])
        found.append(Require(narrow, ("its indices or `int` values may need 64 bits, and the target has 32",)))
    if abilities.counts_rounds:
        team, parts = (Member(INT, block, name) if lowered.shared else ONE for name in ("team", "parts"))
        rounds, most = label("rounds", _Rounds(extent, lowered, team, parts).total()), TargetFact(INT, "loop_rounds")
        if rounds is not ZERO:
            fits = build.any_of([build.apply("eq", most, ZERO), build.apply("le", rounds, most)])
            message = "a work-item may loop ", rounds, " times, and the driver stops it after ", most
            found.append(Require(fits, message))
    return [each for each in found if each.condition is not TRUE]


def has_own(lowered: Lowered, scalar: Scalar) -> bool:
    """Whether a block may compute in this type even where none of the op's type variables is it."""
    return any(
        type_.at(case) is scalar and scalar not in case.values()
        for type_ in {node.type for node in walk(*lowered.roots)}
        if scalar in type_.scalars
        for case in instantiations(type_.variables)
    )


def uses(lowered: Lowered, scalar: Scalar) -> Expr:
    """Whether a build computes anything in this type."""
    tests = [(need, build.type_test(node.type, (scalar,))) for node, need in needs(*lowered.roots).items()]
    return to_host(build.any_of(dict.fromkeys(build.all_of(each) for each in tests)))


class _Rounds:
    """An upper bound on how often one work-item reaches the end of a loop. Even a branch not taken counts."""

    def __init__(self, extent: Expr, lowered: Lowered, team: Expr, parts: Expr) -> None:
        self._lowered, self._team, self._parts = lowered, team, parts
        self._placement, self._spans = Placement(lowered), Spans(extent)

    def total(self) -> Expr:
        placement, sweep = self._placement, self._lowered.sweep
        combining = build.add(integer(_COMBINING_ROUNDS), build.apply("floordiv", self._parts, self._team))
        counts = [self._within(placement.root)]
        counts += [build.mul(integer(sum(len(each.reductions) for each in placement.passes)), combining)]
        loops = [(each.index, each.scope) for each in placement.passes]
        if sweep:
            loops.append((sweep, placement.ending))
        else:
            counts.append(self._within(placement.ending))
        rounds = [self._loop(*each) for each in loops]
        total = reduce(build.add, [ZERO, *rounds])
        if self._parts is not ONE:
            # A split kernel's launch runs one long loop, and passes once through each of the others.
            longest = reduce(lambda a, b: build.apply("max", a, b), rounds)
            in_part = reduce(build.add, [longest, *(build.add(ONE, self._within(body)) for _, body in loops)])
            total = build.select(build.apply("lt", ONE, self._parts), in_part, total)
        return reduce(build.add, [*counts, total])

    def _loop(self, index: Index, body: Scope) -> Expr:
        length = build.apply("max", build.apply("element", self._spans.of(index), ONE), ZERO)
        if index in self._lowered.shared:
            length = build.apply("floordiv", length, build.mul(self._team, self._parts))
        # The last value is one less than the count, and the test that ends the loop is a round too.
        return build.mul(build.add(length, integer(2)), build.add(ONE, self._within(body)))

    def _within(self, scope: Scope) -> Expr:
        counts: list[Expr] = [ZERO]
        for placed in scope.placed:
            node = placed.node
            if self._placement.pass_of(node):
                continue
            for inner in placed.inner:
                index = node.binds[0] if inner.binds and isinstance(node, Reduce | Fold | Watch) else None
                counts.append(self._loop(index, inner) if isinstance(index, Index) else self._within(inner))
            if (
                isinstance(node, Apply)
                and node.operation in _LOOPS_IN
                and (node.type != INT or node.operation == "pow")
            ):
                loops = build.type_test(node.type, _LOOPS_IN[node.operation])
                counts.append(build.select(loops, integer(_OPERATION_ROUNDS), ZERO))
        return reduce(build.add, counts)
