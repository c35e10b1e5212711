"""Nests of loop variables, and the values computed under each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opkiln.ir.expressions import Expr
from opkiln.reference.values import Array, Floats, Integers, Number, shape_of


class Scope:
    """Binds some variables inside another scope. `depth` counts the array axes in use."""

    def __init__(self, outer: Scope | None = None, bound: Mapping[Expr, Any] | None = None, axes: int = 0) -> None:
        self.outer = outer
        self.bound = bound or {}
        self.depth: int = axes + (outer.depth if outer else 0)
        self.values: dict[Expr, Any] = dict(self.bound)

    def home(self, node: Expr) -> Scope:
        """The outermost scope that a node can be computed in, and so is computed in, once."""
        scope = self
        while scope.outer is not None and node.free.isdisjoint(scope.bound):
            scope = scope.outer
        return scope

    def along_new_axis(self, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int64).reshape((-1,) + (1,) * self.depth)

    def shape_over(self, node: Expr) -> tuple[int, ...]:
        """The largest shape that a node's value can have here."""
        variables = (self.home(variable).values[variable] for variable in node.free)
        return np.broadcast_shapes((1,) * self.depth, *(shape_of(number) for number in _numbers(variables)))


def _numbers(values: Iterator[Any]) -> Iterator[Number]:
    for value in values:
        yield from (value,) if isinstance(value, Integers | Floats) else value
