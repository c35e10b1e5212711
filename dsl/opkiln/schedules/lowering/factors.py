"""Takes the terms of sums apart: into the factors of two sides, and what is done with those.

A side is the reads that follow the same parallel indices, as those of a matrix's rows do. A factor is a largest part of
a term that has the reads of one side only, so one value of it serves many sums. In `abs(a[i, k] - b[j, k])`, the
factors are the two reads.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, reduce

from opkiln.host.intrinsics import intrinsic
from opkiln.host.type_tests import with_plain_tests
from opkiln.ir import build
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Apply, Checked, Const, Convert, Expr, Load, Named, Widen, walk
from opkiln.ir.products import MultiplyAdd, RoundedProduct, is_product
from opkiln.ir.types import I32, Scalar, Type, derive
from opkiln.passes.analysis.cost import work
from opkiln.schedules.lowering.accumulators import Ranges
from opkiln.schedules.lowering.digits import MOST_WRITTEN_OUT, Sums
from opkiln.schedules.lowering.nodes import Given

SIDES = ("left", "right")
# In additions. A kernel has a copy of a term for each sum in its registers.
_MOST_WORK = 24


@dataclass(frozen=True)
class Factored:
    # Those of the left side and of the right. All have the sums' type.
    factors: tuple[tuple[Expr, ...], tuple[Expr, ...]]
    # For each sum, its value after one more step: a function of `so_far` and of each `factor`.
    steps: tuple[Expr, ...]
    # Factors multiply in the sums' type. If the spec's products have a shorter one, this says that they cannot wrap.
    exact: Expr

    @property
    def is_plain(self) -> bool:
        """Whether it is one sum of the products of two factors."""
        return self.pairs == ((0, 0),)

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        """For each sum, the left and the right factor whose product is its term; unless some have other terms."""
        type_, (left, right) = self.steps[0].type, (range(len(each)) for each in self.factors)
        steps: dict[Expr, tuple[int, int]] = {
            MultiplyAdd(type_, factor(type_, 0, a), factor(type_, 1, b), so_far(type_)): (a, b)
            for a in left
            for b in right
        }
        return tuple(steps[each] for each in self.steps if each in steps) if set(self.steps) <= set(steps) else ()


def so_far(type_: Type) -> Given:
    return Given(type_, "sum_")


def factor(type_: Type, side: int, number: int) -> Given:
    return Given(type_, f"{SIDES[side]}_{number}")


def factored(sums: Sums, type_: Type) -> Factored | None:
    """None unless the terms are cheap functions of factors that follow different indices."""
    found = _by_sides(sums, type_)
    if found or len(sums.all_terms) > 1 or not (product := _product(sums.all_terms[0])):
        return found
    # A product's own operands will do even if they have no sides, as with three reads that each follow another index.
    left, right = (each.free - set(sums.indices) for each in product.children)
    if not (left and right and left != right and all(each.loads for each in product.children)):
        return None
    a, b = (build.convert(each, type_) for each in product.children)
    step = MultiplyAdd(type_, factor(type_, 0, 0), factor(type_, 1, 0), so_far(type_))
    return Factored(((a,), (b,)), (step,), _is_exact(product, type_))


def _by_sides(sums: Sums, type_: Type) -> Factored | None:
    summed = set(sums.indices)
    reads = [node for node in walk(*sums.all_terms) if isinstance(node, Load) and node.free & summed]
    followed = list(dict.fromkeys(read.free - summed for read in reads))
    largest = [each for each in followed if not any(each < other for other in followed)]
    is_nested = len(largest) == 1 and len(followed) > 1
    if is_nested:
        inner = max((each for each in followed if each != largest[0]), key=len)
        largest = [each for each in followed if each in (inner, largest[0])]
    if len(largest) != 2:
        return None
    terms = _Terms(sums, type_, largest, is_nested)
    start: Expr = so_far(type_)
    steps = tuple(reduce(terms.added, each, start) for each in sums.terms)
    left, right = map(tuple, terms.factors)
    found = Factored(
        (tuple(build.convert(each, type_) for each in left), tuple(build.convert(each, type_) for each in right)),
        steps,
        build.all_of(dict.fromkeys(terms.exact)),
    )
    most = max(len(left), len(right))
    if (
        terms.is_mixed
        or not (left and right)
        or most > MOST_WRITTEN_OUT
        or work(*steps) > _MOST_WORK * len(sums.all_terms)
    ):
        return None
    if not all(derive(_holds, type_, each.type).always("bool") for each in (*left, *right)):
        return None
    # Only one side is used again. The reduction schedules do as well, unless there is much to save on that side.
    return found if not is_nested or (most > 1 and len(steps) == 1) or (found.is_plain and all(largest)) else None


class _Terms:
    """`followed` has the parallel indices of each side. If they are `nested`, those of one are among the other's."""

    def __init__(self, sums: Sums, type_: Type, followed: list[frozenset[Expr]], is_nested: bool) -> None:
        self._summed, self._type, self._followed, self._is_nested = set(sums.indices), type_, followed, is_nested
        self.factors: tuple[list[Expr], list[Expr]] = [], []
        self.exact: list[Expr] = []
        # Whether a read, an index or a loop belongs to neither side.
        self.is_mixed = False
        self._sides, self._visit = cache(self._find_sides), cache(self._replaced)

    def added(self, total: Expr, term: Expr) -> Expr:
        if (product := _product(term)) and (pair := self._opposite(product)):
            self.exact.append(_is_exact(product, self._type))
            a, b = (self._given(side, build.convert(each, self._type)) for side, each in enumerate(pair))
            return MultiplyAdd(self._type, a, b, total)
        value = self._visit(term)
        if is_product(value):
            return MultiplyAdd(self._type, value.children[0], value.children[1], total)
        return build.apply("add", total, value)

    def _find_sides(self, node: Expr) -> frozenset[int]:
        """Those that a value could be a factor of."""
        sides = frozenset(side for side in (0, 1) if node.free - self._summed <= self._followed[side])
        if isinstance(node, Load):
            is_inner = self._is_nested and len(sides) > 1 and node.free & self._summed
            return frozenset([min(sides, key=lambda side: len(self._followed[side]))]) if is_inner else sides
        return sides.intersection(*(self._sides(child) for child in node.children if child.loads))

    def _opposite(self, product: Expr) -> tuple[Expr, Expr] | None:
        """The left and the right factor, if a product is no more than that, or may be regrouped so."""
        pairs = [(product.children[0], product.children[1])]
        for inner, last in (product.children, product.children[::-1]) if product.type.always("float") else ():
            if isinstance(inner := bare(inner), Apply) and is_product(inner) and _is_moderate(last):
                orders = (inner.operands, inner.operands[::-1])
                pairs += [(a, RoundedProduct(product.type, b, last)) for a, b in orders if _is_moderate(b)]
        both_ways = (each for pair in pairs for each in (pair, pair[::-1]))
        return next(((a, b) for a, b in both_ways if self._is_factor(0, a) and self._is_factor(1, b)), None)

    def _is_factor(self, side: int, node: Expr) -> bool:
        return node.loads and side in self._sides(node)

    def _given(self, side: int, node: Expr) -> Expr:
        if node not in self.factors[side]:
            self.factors[side].append(node)
        return build.convert(factor(self._type, side, self.factors[side].index(node)), node.type)

    def _replaced(self, node: Expr) -> Expr:
        if node.on_host:
            return node
        if not node.vector and (sides := self._sides(node)):
            return self._given(min(sides), node)
        if isinstance(node, Checked | Named):
            return self._visit(node.value)
        if isinstance(node, Load) or node.binds or node.vector or not node.children:
            self.is_mixed = True
            return node
        return node.rebuilt(self._visit)


def _product(term: Expr) -> Expr | None:
    """The product that a term is, perhaps as a longer integer."""
    term = bare(term)
    lengthens = isinstance(term, Convert) and not term.saturate and term.value.type != term.type
    if lengthens and derive(_keeps_kind, term.type, term.children[0].type).always("bool"):
        term = bare(term.children[0])
    return term if is_product(term) else None


def _is_moderate(value: Expr) -> bool:
    """Whether it is so far from the ends of an `f32` that the product of two such cannot reach them."""
    match value:
        case Named(value=inner) | Checked(value=inner):
            return _is_moderate(inner)
        case Const(value=float(number)):
            return 2.0**-32 < abs(number) < 2.0**32
        case Widen(value=stored):
            return stored.type.scalars == (Scalar.F16,)
        case Convert(value=inner):
            return inner.type == I32 or (inner.type.always("float") and _is_moderate(inner))
    return False


def _holds(total: Scalar, part: Scalar) -> Scalar:
    """Whether a factor of one type comes back unchanged from the other."""
    holds = part in (total, Scalar.TRUTH) or (
        total.kind == part.kind != "quantized" and part.wide is part and total.bits >= part.bits
    )
    return Scalar.TRUTH if holds else Scalar.STRING


def _longer(total: Scalar, term: Scalar) -> Scalar:
    return Scalar.I64 if total.bits > term.bits else Scalar.I32


def _is_exact(product: Expr, total: Type) -> Expr:
    same = build.type_test(derive(_longer, total, product.type), [Scalar.I32])
    if same is TRUE:
        return same
    fits = build.all_of([build.type_test(product.type, [Scalar.I32]), intrinsic("fits_32_bits", Ranges().of(product))])
    return with_plain_tests(build.any_of([same, fits]))


def _keeps_kind(target: Scalar, source: Scalar) -> Scalar:
    kept = target is source or target.kind == source.kind == "integer"
    return Scalar.TRUTH if kept else Scalar.STRING
