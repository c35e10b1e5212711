"""Refuses the calls that a kernel would get wrong on a target which lacks something."""

from __future__ import annotations

from functools import reduce

from opkiln.host.descriptions import Member, invoke, label
from opkiln.host.intrinsics import TargetFact, intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import FALSE, TRUE, Apply, Expr, Fold, Index, Reduce, integer, walk
from opkiln.ir.program import Require
from opkiln.ir.types import INT, Scalar, instantiations
from opkiln.schedules.abilities import Abilities
from opkiln.schedules.lowering.nodes import Lowered, Option, Watch
from opkiln.schedules.lowering.products import Product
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
# A team's member may run so many rounds beyond its share of a loop, to fill the array that holds its values.
_SPARE_ROUNDS = 3
# The parts of a split loop are multiples of this long.
_PART_UNIT = 16
# In a pinned tile of sums: how often a work-item evaluates each factor for a slab, how many sums it has, and its
# rounds of writing results.
_SLAB_EVALUATIONS = 4
_OWN_SUMS = 32
_FINISHING_ROUNDS = 64
_MOST_ROUNDS = TargetFact(INT, "loop_rounds")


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
        sharing = (Member(INT, block, name) if lowered.shared else ONE for name in ("team", "parts", "width"))
        rounds = label("rounds", _Rounds(extent, lowered, *sharing).total())
        if rounds is not ZERO:
            message = "a work-item may loop ", rounds, " times, and the driver stops it after ", _MOST_ROUNDS
            found.append(Require(_allows(rounds), message))
    return [each for each in found if each.condition is not TRUE]


def _allows(rounds: Expr) -> Expr:
    return build.any_of([build.apply("eq", _MOST_ROUNDS, ZERO), build.apply("le", rounds, _MOST_ROUNDS)])


def product_fits(product: Product, slab: int) -> Expr:
    """Whether the driver lets the contraction schedule run to its end. A slab takes a round, and its carries less."""
    factors, steps, ending = (
        reduce(build.add, [_Rounds(ONE, each).total() for each in parts], ZERO)
        for parts in ((*product.factors[0], *product.factors[1]), product.steps, (product.epilogue,))
    )
    depth = build.apply("size", build.join(*(index.extent for index in product.summed)))
    slabs = build.add(build.apply("floordiv", depth, integer(slab)), integer(2))
    each_slab = build.add(integer(2), build.mul(integer(_SLAB_EVALUATIONS), factors))
    each_slab = build.add(each_slab, build.mul(integer(slab * _OWN_SUMS), steps))
    finishing = build.mul(integer(_FINISHING_ROUNDS), build.add(ONE, ending))
    return _allows(label("product_rounds", build.add(build.mul(slabs, each_slab), finishing)))


def rounds_per_point(lowered: Lowered, extent: Expr) -> Expr:
    """For a block whose loops no team shares."""
    return _Rounds(extent, lowered).total()


def has_looping_operation(lowered: Lowered) -> Expr:
    """Whether a build has an operation that loops. Each lane of a vector would add its rounds."""
    tests = [(need, _loops(node)) for node, need in needs(*lowered.roots).items()]
    return to_host(build.any_of(dict.fromkeys(build.all_of(each) for each in tests)))


def _loops(node: Expr) -> Expr:
    if isinstance(node, Apply) and node.operation in _LOOPS_IN and (node.type != INT or node.operation == "pow"):
        return build.type_test(node.type, _LOOPS_IN[node.operation])
    return FALSE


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

    def __init__(self, extent: Expr, lowered: Lowered, team: Expr = ONE, parts: Expr = ONE, width: Expr = ONE) -> None:
        self._lowered, self._team, self._parts, self._width = lowered, team, parts, width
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
            part = build.select(build.apply("lt", ONE, self._parts), integer(_PART_UNIT), ZERO)
            part = build.add(build.apply("floordiv", length, self._parts), part)
            length = build.add(
                build.apply("floordiv", part, build.mul(self._team, self._width)), integer(_SPARE_ROUNDS)
            )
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
            counts.append(build.select(_loops(node), integer(_OPERATION_ROUNDS), ZERO))
        return reduce(build.add, counts)
