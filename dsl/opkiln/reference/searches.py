"""Two integer sums by sorting, at lengths where going through all terms for each result would take too long.

One counts the keys that compare in some way with a given value. The other adds the terms whose key equals one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from opkiln.ir.build import ONE, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Expr, Index, Reduce
from opkiln.ir.types import TRUTH
from opkiln.reference.scopes import Scope
from opkiln.reference.values import Array, Integers, known

# Shorter sums are taken as they are written.
LONG = 2048
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}


class Evaluator(Protocol):
    def value(self, node: Expr, scope: Scope) -> Any: ...

    def length(self, loop: Index, scope: Scope) -> int: ...

    def entered(self, loop: Index, scope: Scope, start: int, stop: int) -> Scope: ...


class _Declined(Exception):
    """The sum has another form, or a value in it is uncertain."""


def searched(evaluator: Evaluator, node: Reduce, scope: Scope) -> Integers | None:
    index, *others = node.indices
    if node.kind != "sum" or others or not node.type.always("integer") or not index.extent.on_host:
        return None
    if (length := evaluator.length(index, scope)) < LONG or 0 in scope.shape_over(node):
        return None
    search = _Search(evaluator, node, scope, evaluator.entered(index, scope, 0, length))
    for form in (search.matches, search.comparisons):
        try:
            return known(form())
        except _Declined:
            continue
    return None


class _Search:
    def __init__(self, evaluator: Evaluator, node: Reduce, scope: Scope, inner: Scope) -> None:
        self._evaluator, self._node, self._scope, self._inner = evaluator, node, scope, inner
        self._index = node.indices[0]

    def _values(self, expr: Expr) -> Array:
        """With the sum's own axis first, if they depend on it."""
        value = self._evaluator.value(expr, self._inner)
        if not value.certain:
            raise _Declined
        own = self._inner.shape_over(self._index) if self._index in expr.free else (1,) * self._scope.depth
        return np.broadcast_to(value.nominal, np.broadcast_shapes(own, np.shape(value.nominal)))

    def _sides(self, test: Expr) -> tuple[Expr, Expr]:
        """The operand of a comparison that changes from term to term, and the one that does not."""
        sides = sorted(test.children, key=lambda each: self._index not in each.free)
        if len(sides) != 2 or self._index in sides[1].free or self._index not in sides[0].free:
            raise _Declined
        return sides[0], sides[1]

    def matches(self) -> Array:
        test, term = bare(self._node.condition), self._node.term
        if not (isinstance(test, Apply) and test.operation == "eq" and test.operands[0].type.always("integer")):
            raise _Declined
        key, wanted = self._sides(test)
        if wanted.free <= key.free | term.free:
            raise _Declined
        columns = np.broadcast_arrays(self._values(key), self._values(term))
        return _by_rows(_matching, columns, [self._values(wanted)])[0]

    def comparisons(self) -> Array:
        """Terms that stand alike to the value and to one place are all counted or not, so one test serves for them."""
        if self._node.term is not ONE:
            raise _Declined
        tests = list(dict.fromkeys(_tests(self._node.condition, self._index)))
        alone = [test for test in tests if all(self._index in each.free for each in test.operands)]
        by_place = [test for test in tests if test not in alone and bare(self._sides(test)[0]) is self._index]
        by_key = [test for test in tests if test not in alone + by_place]
        if not by_key or any(wanted.free <= key.free for key, wanted in map(self._sides, by_key)):
            raise _Declined
        keys, value = (_same([self._values(self._sides(test)[side]) for test in by_key]) for side in (0, 1))
        place = _same([self._values(self._sides(test)[1]) for test in by_place] or [np.int64(0)])
        # A test of a key alone must be one for NaN, or for its opposite.
        is_nan, says_nan = keys != keys, {}
        for test in alone:
            says_nan[test] = np.array_equal(self._values(test), is_nan)
            _same([self._values(test), is_nan == says_nan[test]])

        def weight(key: float, offset: int) -> Array:
            """For a term that lies `offset` from the place, and whose key is this where the value is 1."""
            found = []
            for given in (1.0, math.nan):
                answers = {test: math.isnan(key) == says for test, says in says_nan.items()}
                answers |= {test: self._answer(test, key, given) for test in by_key}
                answers |= {test: self._answer(test, offset, 0) for test in by_place}
                truths: dict[Expr, Expr] = {test: TRUE if answer else FALSE for test, answer in answers.items()}
                found.append(self._values(substitute(self._node.condition, truths)))
            return np.where(value != value, found[1], found[0])

        smaller, larger, *ties = _by_rows(_standing, [keys], np.broadcast_arrays(value, place))
        total = sum(count * weight(key, offset) for count, (key, offset) in zip(ties, _TIES, strict=True))
        for count, key in ((smaller, 0.0), (larger, 2.0)):
            total = total + _same([count * weight(key, offset) for offset in (-1, 0, 1)])
        return total

    def _answer(self, test: Apply, own: float, other: float) -> bool:
        operands = (own if self._index in each.free else other for each in test.operands)
        return bool(_COMPARISONS[test.operation](*operands))


# The keys that equal the value, and the NaNs: before the place, at it, and after it.
_TIES = [(key, offset) for key in (1.0, math.nan) for offset in (-1, 0, 1)]


def _tests(condition: Expr, index: Index) -> Iterator[Apply]:
    """The comparisons that a condition is made of, as far as they depend on an index."""
    match condition := bare(condition):
        case _ if index not in condition.free:
            pass
        case Apply(operands=operands) if all(each.type == TRUTH for each in operands):
            for operand in operands:
                yield from _tests(operand, index)
        case Apply(operation=operation) if operation in (*_COMPARISONS, "isnan"):
            yield condition
        case _:
            raise _Declined


def _same(arrays: list[Array]) -> Array:
    first, *others = arrays
    if not all(np.array_equal(first, each, equal_nan=first.dtype.kind == "f") for each in others):
        raise _Declined
    return first


def _by_rows(function: Callable[..., list[Array]], columns: Sequence[Array], queries: Sequence[Array]) -> list[Array]:
    """Applies a function to each row of the columns, along their first axis, with the queries that go with that row."""
    rows = columns[0].shape[1:]
    shape = np.broadcast_shapes(rows, *(each.shape for each in queries))
    results: list[Array] = []
    for row in np.ndindex(rows):
        own = tuple(slice(None) if size == 1 else at for at, size in zip(row, rows, strict=True))
        found = function(
            *(each[(slice(None), *row)] for each in columns), *(np.broadcast_to(each, shape)[own] for each in queries)
        )
        results = results or [np.empty(shape, each.dtype) for each in found]
        for result, each in zip(results, found, strict=True):
            result[own] = each
    return results


def _matching(keys: Array, terms: Array, wanted: Array) -> list[Array]:
    order = np.argsort(keys, kind="stable")
    totals = np.concatenate([np.zeros(1, terms.dtype), np.cumsum(terms[order], dtype=terms.dtype)])
    find = partial(np.searchsorted, keys[order], wanted)
    return [totals[find("right")] - totals[find("left")]]


def _standing(keys: Array, value: Array, place: Array) -> list[Array]:
    """How many keys are smaller than each value, how many larger, and how many of each kind of `_TIES` there are.

    Beside a value that is NaN, all numbers count as smaller.
    """
    order, length = np.argsort(keys, kind="stable"), len(keys)
    ordered, numbers = keys[order], np.count_nonzero(keys == keys)
    low, high = (np.minimum(np.searchsorted(ordered, value, side), numbers) for side in ("left", "right"))
    # These rise along the sorted row: where each key's equals start, and then its own place.
    codes = np.searchsorted(ordered, ordered) * length + order
    counts = [low, numbers - high]
    for start, stop in ((low, high), (numbers, length)):
        bounds = (start * length + np.clip(place + past, 0, length) for past in (0, 1))
        ends = [np.searchsorted(codes, each).clip(start, stop) for each in bounds]
        counts += [ends[0] - start, ends[1] - ends[0], stop - ends[1]]
    return counts
