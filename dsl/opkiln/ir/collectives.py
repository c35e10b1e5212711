"""What only passes make, for work that a whole row does together: sorts and scatters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from opkiln.ir.expressions import Expr, Index, Symbol
from opkiln.ir.program import Store
from opkiln.ir.types import TRUTH

# Whether a call takes the kernels' CPU forms. Only a block's `when` may ask. No spec can spell this name.
ON_CPU = Symbol(TRUTH, "on cpu")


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


class SortedKey(Expr):
    """The `i32` key of an `element` of an ascending sort. Computed again from floats, it might round otherwise."""

    element: Expr


class Addition(Store):
    """A scatter that adds its value to the element, and wraps. Only the last item of its subscript comes from data."""


@dataclass(frozen=True, kw_only=True)
class Accumulation(Store):
    """A scatter that makes each element of a temp the reduction of the values for it, on a CPU.

    The block's last index runs over those values, and the others are the temp's. The last item of the subscript comes
    from data, and is the length of its axis for a value that goes nowhere.
    """

    kind: Literal["sum", "prod", "max", "min"]
