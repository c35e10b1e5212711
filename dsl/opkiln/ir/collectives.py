"""What only passes make, for work that a whole row does together: sorts and histograms."""

from __future__ import annotations

from opkiln.ir.expressions import Expr, Index
from opkiln.ir.program import Store


class Sorted(Expr):
    """The value of a scalar `index`, an `int`, whose `key` has this `rank` in a stable sort.

    NaN is larger than every number. `descending` is a host condition. For a rank beyond the last, it is any value
    of the index, or -1 if that has none.
    """

    index: Index
    key: Expr
    descending: Expr
    rank: Expr

    @property
    def binds(self) -> tuple[Expr, ...]:
        return (self.index,)


class Addition(Store):
    """A scatter that adds its value to the element, and wraps. Only the last item of its subscript comes from data."""
