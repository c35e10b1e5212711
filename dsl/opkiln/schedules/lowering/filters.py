"""Makes a plain product of a filtered one, if each test of the filter belongs to one of its factors.

A factor that fails its tests becomes 0. That changes no sum, unless the other factor is an infinity or a NaN. The sum
is then a NaN, and only such a sum is computed again, term by term, with its filter.
"""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir import build
from opkiln.ir.conditions import bare, conjuncts
from opkiln.ir.expressions import TRUE, Apply, Checked, Convert, Expr, Rare, Reduce
from opkiln.ir.products import is_product
from opkiln.ir.types import TRUTH
from opkiln.passes.analysis.access import can_raise
from opkiln.passes.editing import is_literal_zero, zero


def zero_filled(term: Expr, summed: frozenset[Expr]) -> Expr:
    """The term as a product with no filter; or as it is."""
    return _filled(term, [], summed) or term


def _filled(term: Expr, tests: list[Expr], summed: frozenset[Expr]) -> Expr | None:
    match bare(term):
        case Apply(operation="select", operands=(test, value, otherwise)) if is_literal_zero(otherwise):
            more = [each if holds else build.apply("not", each) for each, holds in conjuncts(test)]
            return _filled(value, [*tests, *more], summed)
        case Convert(value=value) as conversion if conversion.type.wide == conversion.type:
            filled = _filled(value, tests, summed)
            return filled and replace(conversion, value=filled)
    product, own = bare(term), ([TRUE], [TRUE])
    if not tests or can_raise(*tests) or not is_product(product):
        return None
    for test in tests:
        sides = [n for n, factor in enumerate(product.children) if test.free - summed <= factor.free]
        if not sides:
            return None
        own[max(sides, key=lambda n: len(test.free & product.children[n].free))].append(test)
    conditions = map(build.all_of, own)
    return product.rebuilt(lambda factor: build.select(next(conditions), factor, zero(factor.type)))


def mended(given: Expr, total: Reduce) -> Expr:
    """A sum, from that of its zero-filled terms. The planner has shown that none of its checked reads fails."""
    if not given.type.ever("float"):
        return given
    again = build.rewriter(lambda node: node.value if isinstance(node, Checked) else node)(total)
    return build.select(Rare(TRUTH, "is_spoilt", build.apply("ne", given, given)), again, given)
