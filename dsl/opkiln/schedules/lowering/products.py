"""Finds the sums of products in a block, and lowers their factors, their steps and what follows them, each on its own.

The sum's indices count as outer axes of the factors, after the block's. So every affine subscript and bound in
a factor becomes one `Affine`, and the host can tell from the affines' steps which axes are a matrix's rows,
its columns, or a batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce

from opkiln.host.descriptions import label
from opkiln.host.intrinsics import intrinsic
from opkiln.host.type_tests import with_plain_tests
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Expr, Fold, Index, Rare, Reduce, integer, new_index, walk
from opkiln.ir.program import Block
from opkiln.ir.types import F32, INT, Scalar, Type
from opkiln.passes.analysis.cost import is_sum
from opkiln.passes.editing import zero
from opkiln.schedules.lowering.accumulators import Ranges
from opkiln.schedules.lowering.affine import Linear
from opkiln.schedules.lowering.blocks import INTERIOR, BlockLowering, lone_value, lower_exactly
from opkiln.schedules.lowering.digits import Sums, in_digits, written_out
from opkiln.schedules.lowering.factors import SIDES, Factored, factored
from opkiln.schedules.lowering.faults import Faults
from opkiln.schedules.lowering.filters import mended, zero_filled
from opkiln.schedules.lowering.nodes import Access, Affine, Given, Limit, Lowered, Position, Watch
from opkiln.schedules.lowering.small_integers import as_floats
from opkiln.schedules.lowering.static import is_index, to_host
from opkiln.schedules.lowering.units import Read, is_zero, plain_read, unit_type

# The registers of a CPU hold a tile of no more sums.
_MOST_SUMS = 4


@dataclass(frozen=True)
class Halves:
    """An index that runs as `high * low.extent + low`."""

    high: Index
    low: Index


@dataclass(frozen=True)
class Product:
    """A block of the form `epilogue(sum(left * right))`; or with several sums, whose terms are other functions."""

    # The block's indices, each in `halves` replaced by its two.
    outer: tuple[Index, ...]
    halves: dict[Index, Halves]
    summed: tuple[Index, ...]
    # Each factor of the two sides, and each sum's step, has one write for its value. A plain product has no steps.
    factors: tuple[tuple[Lowered, ...], ...]
    steps: tuple[Lowered, ...]
    # How many terms a step adds.
    terms: int
    # The block, with the sums given to it.
    epilogue: Lowered
    # Where these hold, none of the factors' checked reads fails.
    limits: tuple[Limit, ...]
    # Host conditions: that no product wraps, that the sum's indices fall into their digits, and that it is a plain
    # product of factors that fit 16 bits, with a sum of 32.
    exact: Expr
    divides: Expr
    is_short: Expr
    # `Factored.pairs`; and if the sums may be integers, the host span of each side's values.
    pairs: tuple[tuple[int, int], ...]
    ranges: tuple[Expr, ...]

    @property
    def type(self) -> Type:
        return self.factors[0][0].writes[0].value.type

    @property
    def sums(self) -> int:
        return len(self.steps) or 1

    @property
    def whole(self) -> Lowered:
        """All its parts, to lay out the one geometry that they share."""
        parts = (*self.factors[0], *self.factors[1], *self.steps)
        writes = (*self.epilogue.writes, *(part.writes[0] for part in parts))
        names = {key: name for part in (*parts, self.epilogue) for key, name in part.names.items()}
        return replace(self.epilogue, writes=writes, names=names)

    def nodes(self, side: int) -> Iterator[Expr]:
        return walk(*(each.writes[0].value for each in self.factors[side]))

    def affines(self, side: int) -> dict[Affine, bool]:
        """A side's, with whether each may change from one sum to another. Those come first."""
        affines = dict.fromkeys(node.affine for node in self.nodes(side) if isinstance(node, Access | Position))
        moves = {each: any(step is not ZERO for step in build.items(each.steps)[: len(self.outer)]) for each in affines}
        return dict(sorted(moves.items(), key=lambda each: not each[1]))

    def bounds(self, side: int) -> list[Apply]:
        """The tests of a side that a CPU makes once for a whole vector. If all hold, the vector is in the interior."""
        return [node for node in self.nodes(side) if isinstance(node, Apply) and _is_bound(node)]

    def positions(self, side: int) -> list[bool]:
        """For each of its affines, whether that is a value, and not only an address."""
        values = {node.affine for node in self.nodes(side) if isinstance(node, Position)}
        return [each in values for each in self.affines(side)]

    def grains(self, side: int) -> list[Expr]:
        """For each affine that only `bounds` use, a host value whose powers of two divide all its limits; else 1."""
        bounds, values = self.bounds(side), [each.writes[0].value for each in self.factors[side]]
        others = walk(*(build.substitute(each, dict.fromkeys(bounds, TRUE)) for each in values))
        used = {node.affine for node in others if isinstance(node, Access | Position)}
        found: dict[Affine, Expr] = {each: ONE if each in used else ZERO for each in self.affines(side)}
        for bound in bounds:
            is_upper = bound.operands[1].on_host
            position, limit = bound.operands if is_upper else bound.operands[::-1]
            limit = build.add(to_host(limit), integer((bound.operation == "le") == is_upper))
            assert isinstance(position, Position)
            if position.affine not in used and limit is not ZERO:
                before = found[position.affine]
                found[position.affine] = limit if before is ZERO else build.apply("bit_or", before, limit)
        return list(found.values())

    def is_zero_outside(self, side: int) -> bool:
        """Whether its factors are 0 wherever one of its `bounds` fails."""
        values = [each.writes[0].value for each in self.factors[side]]
        failing = ({INTERIOR: FALSE, bound: FALSE} for bound in self.bounds(side))
        return all(is_zero(build.substitute(value, case)) for case in failing for value in values)

    @cached_property
    def unit_type(self) -> Type | None:
        """See `units.unit_type`. None if matrix units serve it for no type."""
        found = unit_type(self.type, [*self.factors[0], *self.factors[1]]) if self.pairs else F32
        return None if found == F32 else found

    def reads(self, side: int) -> list[Read]:
        """What matrix units may copy in place of a side's factors: a read for each, or none."""
        found = list(map(plain_read, self.factors[side])) if self.unit_type else []
        return list(filter(None, found)) if all(found) else []

    def with_parts(self, change: Callable[[Lowered], Lowered]) -> Product:
        factors = tuple(tuple(map(change, side)) for side in self.factors)
        return replace(self, factors=factors, steps=tuple(map(change, self.steps)), epilogue=change(self.epilogue))


def given_sum(type_: Type, number: int) -> Given:
    """What stands for a sum in the epilogue."""
    return Given(type_, f"sum_{number}")


def lower_products(block: Block, may_mend: bool) -> tuple[Product, ...]:
    """The ways to compute a block whose only loops over memory are sums of factors that follow different indices.

    If the sum's last index is divided, the first has it cut into digits. That serves the calls in which they are whole.
    If a work-item `may_mend` a float sum by going through it alone, a filtered product can be a plain one.
    """
    found = _sums(block, may_mend)
    parts = found and factored(found[1], found[0][0].type)
    if parts:
        halves = _halves(block, *parts.factors)
        block = _with_halves(block, halves)
        found = _sums(block, may_mend)
    if found is None:
        return ()
    totals, sums = found
    ways = (written_out(each) for each in (in_digits(sums), sums) if each)
    return tuple(filter(None, (_lowered(block, halves if parts else {}, totals, each) for each in ways)))


def _lowered(block: Block, halves: dict[Index, Halves], totals: list[Reduce], sums: Sums) -> Product | None:
    type_, divides = totals[0].type, build.all_of(dict.fromkeys(sums.conditions))
    parts = factored(sums, type_)
    if parts is None or divides is FALSE:
        return None
    # Vectors along the last index serve such terms better than tiles, which would have to gather their factors.
    if (
        not parts.is_plain
        and block.indices
        and all(any(block.indices[-1] in each.free for each in side) for side in parts.factors)
    ):
        return None
    given: dict[Expr, Expr] = {total: given_sum(type_, number) for number, total in enumerate(totals)}
    before = lower_exactly(_with_values(block, given), None, None)
    given |= {total: mended(given[total], total) for total in totals if total in sums.filled}
    epilogue = lower_exactly(_with_values(block, given), None, None) if sums.filled else before
    lowering = _FactorLowering(Block((*block.indices, *sums.indices), ()))
    limits = lowering.assume(Faults(*sums.all_terms).unproved)
    if limits is None:
        return None

    def part(value: Expr) -> Lowered:
        return lone_value(epilogue.writes[0].place, value, lowering.names)

    left, right = ([as_floats(lowering.lower(each)) for each in side] for side in parts.factors)
    factors = tuple(map(part, left)), tuple(map(part, lowering.apart(right, left)))
    steps = () if parts.is_plain else tuple(part(lowering.lower(each)) for each in parts.steps)
    ranges = _ranges(parts)
    facts = parts.exact, divides, _is_short(parts, ranges), parts.pairs, ranges
    product = Product(block.indices, halves, sums.indices, factors, steps, len(sums.terms[0]), epilogue, limits, *facts)
    # The epilogue may loop over the axes of a group, as a test of its bounds does.
    harmless = {
        node
        for node in walk(*before.roots)
        if isinstance(node, Reduce) and not node.loads and node.indices[0].extent.on_host
    }
    nodes = walk(*replace(product, epilogue=before).whole.roots)
    has_loops = any(isinstance(node, Reduce | Fold | Watch) and node not in harmless for node in nodes)
    reads = all(any(isinstance(node, Access) for node in product.nodes(side)) for side in (0, 1))
    return product if reads and not has_loops else None


def _with_values(block: Block, values: dict[Expr, Expr]) -> Block:
    return replace(
        block, stores=tuple(replace(each, value=build.substitute(each.value, values)) for each in block.stores)
    )


def _ranges(parts: Factored) -> tuple[Expr, ...]:
    if not parts.pairs or Scalar.I32 not in parts.steps[0].type.scalars:
        return ()
    spans = (
        with_plain_tests(reduce(partial(intrinsic, "span_join"), map(Ranges().of, side))) for side in parts.factors
    )
    return tuple(label(f"{name}_span", span, always=False) for name, span in zip(SIDES, spans, strict=True))


def _is_short(parts: Factored, ranges: tuple[Expr, ...]) -> Expr:
    if not (parts.is_plain and ranges):
        return FALSE
    has_32_bits, both = (
        with_plain_tests(build.type_test(parts.steps[0].type, [Scalar.I32])),
        intrinsic("span_join", *ranges),
    )
    return build.all_of(
        [has_32_bits, intrinsic("fits_32_bits", intrinsic("span_mul", both, build.pack(*[integer(1 << 16)] * 2)))]
    )


def _sums(block: Block, may_mend: bool) -> tuple[list[Reduce], Sums] | None:
    """The block's sums, if they are alike but for their terms. Sums directly inside one another count as one."""
    nodes = walk(*(store.value for store in block.stores))
    totals = [node for node in nodes if isinstance(node, Reduce) and is_sum(node)]
    totals = [each for each in totals if each.loads and each.free <= set(block.indices)]
    if any(store.scatter for store in block.stores) or not 0 < len(totals) <= _MOST_SUMS or totals[0].type == INT:
        return None
    if totals[1:] and any(isinstance(node, Rare) for node in walk(*(store.value for store in block.stores))):
        # One may be a second attempt, which must not run for every element.
        return None
    shared, terms, filled = tuple[Index, ...](), [], set[Expr]()
    for total in totals:
        term: Expr = total
        own = tuple[Index, ...]()
        while isinstance(term, Reduce) and is_sum(term):
            own, term = (*own, *term.indices), build.select(term.condition, bare(term.term), zero(term.type))
        shared = shared or own
        is_alike = total.type == totals[0].type and [each.extent for each in own] == [each.extent for each in shared]
        if not (is_alike and total.free == totals[0].free and all(each.extent.on_host for each in own)):
            return None
        plain = zero_filled(term, frozenset(own)) if may_mend or not total.type.ever("float") else term
        filled.update([total] * (plain is not term))
        terms.append((build.substitute(plain, dict[Expr, Expr](zip(own, shared, strict=True))),))
    return totals, Sums(shared, tuple(terms), filled=frozenset(filled))


def _choices(value: Expr, condition: Expr = TRUE) -> Iterator[tuple[Expr, Expr]]:
    """What a value may be, as the host chooses, each with the condition for it."""
    value = bare(value)
    if isinstance(value, Apply) and value.operation == "select" and value.operands[0].on_host:
        test, a, b = value.operands
        yield from _choices(a, build.apply("and", condition, test))
        yield from _choices(b, build.all_of([condition, build.apply("not", test)]))
    else:
        yield value, condition


def _divisions(*roots: Expr) -> Iterator[Apply]:
    for node in walk(*roots):
        divides = isinstance(node, Apply) and node.operation in ("floordiv", "mod") and not node.vector
        if isinstance(node, Apply) and divides and is_index(node) and node.operands[1].on_host:
            yield node


def _divided(division: Apply) -> dict[Expr, Expr]:
    """For each value that a division may divide, by how much: 1 when the host chooses another."""
    choices = list(_choices(division.operands[0]))
    found = {value: build.select(condition, division.operands[1], ONE) for value, condition in choices}
    return found if len(found) == len(choices) else {}


def _halves(block: Block, left: tuple[Expr, ...], right: tuple[Expr, ...]) -> dict[Index, Halves]:
    """Cuts the indices that both sides follow, one of them through a quotient, as that of a group of channels is."""
    shared = [
        index for index in block.indices if all(any(index in each.free for each in side) for side in (left, right))
    ]
    found: dict[Index, Halves] = {}
    for divided in map(_divided, _divisions(*left, *right)):
        indices = [index for index in shared if index in divided and index not in found]
        for index in indices if len(indices) == len(divided) else ():
            high = new_index(f"{index.name}_high", build.apply("floordiv", index.extent, divided[index]))
            found[index] = Halves(high, new_index(f"{index.name}_low", divided[index]))
    return found


def _with_halves(block: Block, halves: dict[Index, Halves]) -> Block:
    if not halves:
        return block
    values: dict[Expr, Expr] = {
        index: build.add(build.mul(each.high, each.low.extent), each.low) for index, each in halves.items()
    }
    divisors: dict[Expr, Expr] = {index: each.low.extent for index, each in halves.items()}
    for division in _divisions(*(store.value for store in block.stores)):
        divided = _divided(division)
        if divided and all(divisors.get(value) is divisor for value, divisor in divided.items()):
            quotient = division.operation == "floordiv"
            parts: dict[Expr, Expr] = {index: each.high if quotient else each.low for index, each in halves.items()}
            values[division] = build.substitute(division.operands[0], parts)
    stores = tuple(
        replace(store, subscript=build.substitute(store.subscript, values), value=build.substitute(store.value, values))
        for store in block.stores
    )
    indices = [(halves[index].high, halves[index].low) if index in halves else (index,) for index in block.indices]
    return Block(tuple(index for each in indices for index in each), stores, block.when)


class _FactorLowering(BlockLowering):
    def __init__(self, block: Block) -> None:
        super().__init__(block, None, fast=False)
        self._assumed: set[Expr] = set()

    @property
    def names(self) -> dict[object, str]:
        return self._names

    def assume(self, tests: list[Expr]) -> tuple[Limit, ...] | None:
        """Takes bounds tests for granted, and gives the limits that say when they hold; None if there are none."""
        self._checks.update(tests)
        limits = [() if test.loads else self._limits_of(test) for test in tests]
        self._assumed.update(tests)
        return tuple(dict.fromkeys(limit for each in limits for limit in each)) if all(limits) else None

    def apart(self, values: list[Expr], others: list[Expr]) -> list[Expr]:
        """Lowered values with twins of the affines that the `others` have too, since each side has its own axes."""
        taken = {node.affine for node in walk(*others) if isinstance(node, Access | Position)}

        def twin(node: Expr) -> Expr:
            if not (isinstance(node, Access | Position) and node.affine in taken):
                return node
            affine = Affine(Apply(INT, "add", (node.affine.base, ZERO)), node.affine.steps)
            self._names[affine] = f"right_{self._names[node.affine]}"
            return replace(node, affine=affine)

        @cache
        def visit(node: Expr) -> Expr:
            return twin(node.rebuilt(visit))

        return list(map(visit, values))

    def _lower(self, node: Expr) -> Expr:
        if node in self._assumed:
            return TRUE
        if isinstance(node, Apply) and node.operation == "and" and not node.vector and not node.on_host:
            return build.rebuild(node, self.lower)
        is_arithmetic = isinstance(node, Apply) and is_index(node) and not node.vector and not node.on_host
        if is_arithmetic and not node.loads and not Linear(self._outer).add(node).terms:
            return self._position(node, "subscript")
        lowered = super()._lower(node)
        return build.apply("or", INTERIOR, lowered) if _is_bound(lowered) else lowered


def _is_bound(test: Expr) -> bool:
    """Whether it compares an affine with a host value."""
    if not (isinstance(test, Apply) and test.operation in ("lt", "le")):
        return False
    moving = [each for each in test.operands if not each.on_host]
    return len(moving) == 1 and isinstance(moving[0], Position)
