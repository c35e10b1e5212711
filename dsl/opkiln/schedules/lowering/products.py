"""Finds the sum of products in a block, and lowers its two factors and what follows it, each on its own.

The sum's indices count as outer axes of the factors, after the block's. So every affine subscript and bound in
a factor becomes one `Affine`, and the host can tell from the affines' steps which axes are a matrix's rows,
its columns, or a batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from opkiln.host.intrinsics import intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import TRUE, Apply, Convert, Expr, Fold, Index, Named, Reduce, new_index, walk
from opkiln.ir.program import Block
from opkiln.ir.types import INT, Scalar, derive
from opkiln.schedules.lowering.accumulators import Ranges
from opkiln.schedules.lowering.affine import Linear
from opkiln.schedules.lowering.blocks import BlockLowering, lower_exactly
from opkiln.schedules.lowering.faults import NO_FAULT, Faults
from opkiln.schedules.lowering.multiply_adds import RoundedProduct
from opkiln.schedules.lowering.nodes import Given, Limit, Lowered, Watch, Write
from opkiln.schedules.lowering.static import is_index


@dataclass(frozen=True)
class Halves:
    """An index that runs as `high * low.extent + low`."""

    high: Index
    low: Index


@dataclass(frozen=True)
class Product:
    """A block of the form `epilogue(sum(left * right))`."""

    # The block's indices, each in `halves` replaced by its two.
    outer: tuple[Index, ...]
    halves: dict[Index, Halves]
    summed: tuple[Index, ...]
    # Each has one write, for its value.
    factors: tuple[Lowered, Lowered]
    # The block, with the sum given to it.
    epilogue: Lowered
    # Where these hold, none of the factors' checked reads fails.
    limits: tuple[Limit, ...]
    # The factors multiply in the sum's type. If the spec's product has a shorter one, this says that it cannot wrap.
    exact: Expr

    @property
    def whole(self) -> Lowered:
        """All three parts, to lay out the one geometry that they share."""
        parts = (*self.factors, self.epilogue)
        writes = (*self.epilogue.writes, *(factor.writes[0] for factor in self.factors))
        names = {key: name for part in parts for key, name in part.names.items()}
        return replace(self.epilogue, writes=writes, names=names)


def lower_product(block: Block) -> Product | None:
    """None unless the block's only loop over memory is a sum of products whose factors follow different indices."""
    found = _sum_of_products(block)
    if found is None:
        return None
    halves = _halves(block, *found[2].children)
    block = _with_halves(block, halves)
    found = _sum_of_products(block)
    if found is None:
        return None
    total, summed, term = found
    factors = [build.convert(each, total.type) for each in term.children]
    followed = [factor.free & set(block.indices) for factor in factors]
    if not all(followed) or followed[0] == followed[1]:
        return None
    given = {total: Given(total.type, "sum_")}
    stores = tuple(replace(store, value=build.substitute(store.value, given)) for store in block.stores)
    epilogue = lower_exactly(replace(block, stores=stores), None, None)
    lowering = _FactorLowering(Block((*block.indices, *summed), ()))
    limits = lowering.assume(Faults(*factors).unproved)
    if limits is None:
        return None
    left, right = (
        Lowered((Write(epilogue.writes[0].place, value, False),), None, NO_FAULT, (), True, (), (), (), lowering.names)
        for value in map(lowering.lower, factors)
    )
    product = Product(block.indices, halves, summed, (left, right), epilogue, limits, _is_exact(term, total))
    has_loops = any(isinstance(node, Reduce | Fold | Watch) for node in walk(*product.whole.roots))
    return None if has_loops else product


def _longer(total: Scalar, term: Scalar) -> Scalar:
    return Scalar.I64 if total.bits > term.bits else Scalar.I32


def _is_exact(term: Expr, total: Expr) -> Expr:
    same = build.type_test(derive(_longer, total.type, term.type), [Scalar.I32])
    fits = build.all_of([build.type_test(term.type, [Scalar.I32]), intrinsic("fits_32_bits", Ranges().of(term))])
    return build.any_of([same, fits])


def _keeps_kind(target: Scalar, source: Scalar) -> Scalar:
    kept = target is source or target.kind == source.kind == "integer"
    return Scalar.TRUTH if kept else Scalar.STRING


def _bare(value: Expr) -> Expr:
    while isinstance(value, Named):
        value = value.value
    return value


def _is_plain_sum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.kind == "sum" and node.condition is TRUE


def _sum_of_products(block: Block) -> tuple[Expr, tuple[Index, ...], Expr] | None:
    """The sum, its indices and its product. Sums directly inside one another count as one."""
    if any(store.scatter for store in block.stores):
        return None
    nodes = walk(*(store.value for store in block.stores))
    sums = [node for node in nodes if _is_plain_sum(node) and node.loads and node.free <= set(block.indices)]
    if len(sums) != 1 or sums[0].type == INT:
        return None
    term, summed = sums[0], tuple[Index, ...]()
    while isinstance(term, Reduce) and _is_plain_sum(term):
        summed, term = (*summed, *term.indices), _bare(term.term)
    lengthens = isinstance(term, Convert) and not term.saturate and term.value.type != term.type
    if lengthens and derive(_keeps_kind, term.type, term.children[0].type).always("bool"):
        term = _bare(term.children[0])
    multiplies = isinstance(term, RoundedProduct) or (isinstance(term, Apply) and term.operation == "mul")
    if not (multiplies and all(each.extent.on_host for each in summed)):
        return None
    return (sums[0], summed, term) if all(factor.loads for factor in term.children) else None


def _choices(value: Expr, condition: Expr = TRUE) -> Iterator[tuple[Expr, Expr]]:
    """What a value may be, as the host chooses, each with the condition for it."""
    value = _bare(value)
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


def _halves(block: Block, left: Expr, right: Expr) -> dict[Index, Halves]:
    """Cuts the indices that both factors follow, one of them through a quotient, as that of a group of channels is."""
    shared = [index for index in block.indices if index in left.free and index in right.free]
    found: dict[Index, Halves] = {}
    for divided in map(_divided, _divisions(left, right)):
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
        limits = [() if test.loads else self._limits_of(test) for test in tests]
        self._assumed.update(tests)
        return tuple(dict.fromkeys(limit for each in limits for limit in each)) if all(limits) else None

    def _lower(self, node: Expr) -> Expr:
        if node in self._assumed:
            return TRUE
        if isinstance(node, Apply) and node.operation == "and" and not node.vector and not node.on_host:
            return build.rebuild(node, self.lower)
        is_arithmetic = isinstance(node, Apply) and is_index(node) and not node.vector and not node.on_host
        if is_arithmetic and not node.loads and not Linear(self._outer).add(node).terms:
            return self._position(node, "subscript")
        return super()._lower(node)


def follows_outer_axes(product: Product, steps: Expr) -> bool:
    """Whether a factor's affine may depend on more than the sum's indices."""
    return any(item is not ZERO for item in build.items(steps)[: len(product.outer)])
