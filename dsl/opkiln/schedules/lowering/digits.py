"""Recounts the indices of a sum, so that reads of packed and blocked operands become affine.

With `w[i // 2]` and `scale[i // 32]`, `i` runs as `32 * a + 2 * b + c`. The two values of `c`, which share a read of
`w`, are then written out as two terms.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Const, Expr, Index, Load, integer, new_index, walk
from opkiln.schedules.lowering.static import is_index

# The most terms that are written out for one step of a sum: as many as a word has weights of 4 bits.
MOST_WRITTEN_OUT = 8
_MOST_DIGITS = 3


@dataclass(frozen=True)
class Sums:
    """Sums over the same indices. Each adds some terms for every value of those."""

    indices: tuple[Index, ...]
    terms: tuple[tuple[Expr, ...], ...]
    # Host conditions under which they are the sums that the spec has.
    conditions: tuple[Expr, ...] = ()
    # Those of the spec's sums whose filters have become factors of 0.
    filled: frozenset[Expr] = frozenset()

    @property
    def all_terms(self) -> tuple[Expr, ...]:
        return tuple(term for each in self.terms for term in each)


def in_digits(sums: Sums) -> Sums | None:
    """None unless the last index is divided."""
    terms = tuple(tuple(map(build.rewriter(_as_divisions), each)) for each in sums.terms)
    cut = replace(sums, terms=terms)
    while len(cut.indices) < len(sums.indices) + _MOST_DIGITS and (divisions := list(_divisions(cut))):
        cut = _cut(cut, divisions)
    return cut if cut.indices != sums.indices else None


def written_out(sums: Sums) -> Sums:
    """Writes out the short indices whose values share a read."""
    long = [index for index in sums.indices if _length(index) is None]
    reads = [node for node in walk(*sums.all_terms) if isinstance(node, Load) and long and long[-1] in node.free]
    short = [index for index in sums.indices if index not in long and any(index not in read.free for read in reads)]
    cases = [
        dict[Expr, Expr](zip(short, map(integer, values), strict=True))
        for values in product(*(range(_length(index) or 0) for index in short[:_MOST_DIGITS]))
        if len(values) == len(short)
    ]
    if not 0 < len(cases) <= MOST_WRITTEN_OUT:
        return sums
    terms = tuple(tuple(build.substitute(term, case) for term in each for case in cases) for each in sums.terms)
    return replace(sums, indices=tuple(index for index in sums.indices if index not in short), terms=terms)


def _number(value: Expr) -> int | None:
    value = bare(value)
    return int(value.value) if isinstance(value, Const) else None


def _length(index: Index) -> int | None:
    length = _number(index.extent)
    return length if length is not None and 0 < length <= MOST_WRITTEN_OUT else None


def _as_divisions(node: Expr) -> Expr:
    """Shifts, masks and nested quotients of an index, as quotients and remainders of the index itself."""
    if not (isinstance(node, Apply) and is_index(node) and not node.vector and len(node.operands) == 2):
        return node
    value, operation, by = bare(node.operands[0]), node.operation, _number(node.operands[1])
    if by is None or not 0 < by < 1 << 31 or value.on_host or value.loads:
        return node
    if operation == "shr" and by < 31:
        operation, by = "floordiv", 1 << by
    elif operation == "bit_and" and by & (by + 1) == 0:
        operation, by = "mod", by + 1
    if operation not in ("floordiv", "mod"):
        return node
    inner = _number(value.operands[1]) if isinstance(value, Apply) and value.operation == "floordiv" else None
    if inner is None or not 0 < inner < 1 << 31:
        return apply(operation, value, integer(by))
    whole = apply(operation, value.children[0], integer(inner * by))
    return whole if operation == "floordiv" else apply("floordiv", whole, integer(inner))


def _divisions(sums: Sums) -> Iterator[Apply]:
    for node in walk(*sums.all_terms):
        if isinstance(node, Apply) and node.operation in ("floordiv", "mod") and not node.vector:
            by = _number(node.operands[1])
            if bare(node.operands[0]) is sums.indices[-1] and node.operands[1].on_host and (by is None or by > 1):
                yield node


def _cut(sums: Sums, divisions: list[Apply]) -> Sums:
    """Cuts the last index by its largest divisor, which the others must divide. Literals count as the smallest."""
    index = sums.indices[-1]
    by = max((bare(each.operands[1]) for each in divisions), key=lambda each: _number(each) or 1 << 63)
    high, low = new_index(f"{index.name}_high", apply("floordiv", index.extent, by)), new_index(f"{index.name}_low", by)
    values: dict[Expr, Expr] = {index: build.add(build.mul(high, by), low)}
    conditions = [*_divides(by, index.extent)]
    for division in divisions:
        own, is_quotient = bare(division.operands[1]), division.operation == "floordiv"
        if own is by:
            values[division] = high if is_quotient else low
        else:
            conditions += _divides(own, by)
            rest = apply(division.operation, low, own)
            values[division] = build.add(build.mul(high, apply("floordiv", by, own)), rest) if is_quotient else rest
    terms = tuple(tuple(build.substitute(term, values) for term in each) for each in sums.terms)
    return Sums((*sums.indices[:-1], high, low), terms, (*sums.conditions, *conditions), sums.filled)


def _divides(divisor: Expr, number: Expr) -> tuple[Expr, Expr]:
    return apply("lt", ZERO, divisor), apply("eq", apply("mod", number, divisor), ZERO)
