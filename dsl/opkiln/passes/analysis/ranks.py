"""Recognises counts of the elements of a row that compare in some way with one of them.

Such a filter looks only at how two keys compare and at which comes first. Trying it on one pair of each kind
therefore says all about it, however it is spelled.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opkiln.ir.build import ONE, add, all_of, apply, rewriter, select, substitute, type_test
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import (
    Apply,
    Checked,
    Const,
    Convert,
    Expr,
    Index,
    Load,
    Reduce,
    TypeTest,
    Widen,
    integer,
    new_index,
)
from opkiln.ir.types import CLASSES, TRUTH, instantiations
from opkiln.passes.analysis.cost import is_heavy, reductions
from opkiln.passes.analysis.filters import is_one, unfiltered
from opkiln.passes.analysis.prefixes import suits_lanes
from opkiln.passes.analysis.shapes import Shapes

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
# Each doubles the cases to try.
_MOST_FLAGS = 4
_NAN = math.nan


@dataclass(frozen=True)
class Weights:
    """1 for each kind of element that is counted, in the order of an ascending stable sort with the NaNs last.

    `number` is for an element that is a number: the smaller, the equal before it, itself, the equal after it, the
    larger, and the NaNs. `nan` is for one that is not: the numbers, and then the next three kinds; None if none can be.
    """

    number: tuple[int, ...]
    nan: tuple[int, ...] | None


@dataclass(frozen=True)
class Rank:
    """A count over the row of `key`, along `element`, whose weights depend on some host conditions, its `flags`."""

    key: Expr
    element: Index
    flags: tuple[Expr, ...]
    cases: Mapping[tuple[bool, ...], Weights]
    may_be_nan: Expr

    def by_case(self, value: Callable[[Weights], int | None]) -> Expr:
        """A host `int` that is this function of the weights. Where that gives None, any value will do."""
        values = {case: found for case, weights in self.cases.items() if (found := value(weights)) is not None}
        return _chosen(self.flags, values)

    def where(self, holds: Callable[[Weights], bool | None]) -> Expr:
        """The same for a host condition."""
        match value := self.by_case(holds):
            case Apply(operation="select", operands=(flag, Const() as first, Const())):
                return flag if first.value else apply("not", flag)
        return apply("eq", value, ONE)


def _chosen(flags: Sequence[Expr], values: Mapping[tuple[bool, ...], int]) -> Expr:
    if len(set(values.values())) <= 1:
        return integer(int(next(iter(values.values()), 0)))
    a, b = ({case[1:]: value for case, value in values.items() if case[0] is side} for side in (True, False))
    if all(a[case] == b[case] for case in a.keys() & b.keys()):
        return _chosen(flags[1:], a | b)
    return select(flags[0], _chosen(flags[1:], a), _chosen(flags[1:], b))


def as_rank(node: Expr, shapes: Shapes) -> Rank | None:
    if not (isinstance(node, Reduce) and node.kind == "sum" and len(node.indices) == 1 and node.loads):
        return None
    loop, tests = unfiltered(node)
    (index,) = node.indices
    if not (isinstance(loop, Reduce) and is_one(loop.term)) or index.vector or not node.type.always("integer"):
        return None
    for element in sorted((each for each in node.free if isinstance(each, Index)), key=lambda each: each.serial):
        if element.vector or not element.extent.on_host:
            continue
        other = new_index(index.name, element.extent)
        ends = {element: [apply("lt", other, element)], add(element, ONE): [apply("le", other, element)]}
        before = [] if shapes.same(index.extent, element.extent) else ends.get(bare(index.extent))
        if before is not None:
            condition = all_of((*before, *(substitute(test, {index: other}) for test in tests)))
            if rank := _Filter(condition, other, element).rank():
                return rank
    return None


class _Unknown(Exception):
    """A filter does more than compare."""


class _Filter:
    def __init__(self, condition: Expr, other: Index, element: Index) -> None:
        self._condition, self._other, self._element = condition, other, element
        self._key: Expr | None = None
        self._sides: dict[Expr, int] = {}
        self._flags: dict[Expr, None] = {}

    def rank(self) -> Rank | None:
        try:
            self._survey(self._condition)
            if self._key is None or sum(not isinstance(each, TypeTest) for each in self._flags) > _MOST_FLAGS:
                return None
            if any(map(is_heavy, reductions(self._key))) or not suits_lanes(self._key):
                return None
            may_be_nan = type_test(_source(self._key).type, CLASSES["float"])
            flags = tuple(dict.fromkeys(each for each in (*self._flags, may_be_nan) if not isinstance(each, Const)))
            cases = {}
            for case in _cases(flags):
                answers = dict(zip(flags, case, strict=True))
                cases[case] = self._weights(answers, answers.get(may_be_nan, getattr(may_be_nan, "value", True)))
        except _Unknown:
            return None
        return Rank(self._key, self._element, flags, cases, may_be_nan)

    def _survey(self, test: Expr) -> None:
        """Notes the flags, and whose key each operand of a comparison is."""
        match test := bare(test):
            case Const():
                pass
            case Apply(operation="and" | "or" | "not" | "select", operands=operands):
                for operand in operands:
                    self._survey(operand)
            case _ if test.on_host:
                self._flags[test] = None
            case Apply(operation="isnan", operands=(value,)):
                self._note_key(_unconverted(value))
            case Apply(operation=operation, operands=operands) if operation in _COMPARISONS:
                if set(map(bare, operands)) != {self._other, self._element}:
                    for operand in operands:
                        (self._survey if operand.type == TRUTH else self._note_key)(operand)
            case _:
                raise _Unknown

    def _note_key(self, value: Expr) -> None:
        is_others = self._other in value.free
        if is_others == (self._element in value.free) or not value.loads:
            raise _Unknown
        key = substitute(value, {self._other: self._element})
        self._key = self._key or key
        if _outline(key) is not _outline(self._key):
            raise _Unknown
        self._sides[bare(value)] = 0 if is_others else 1

    def _weights(self, flags: Mapping[Expr, bool], may_be_nan: object) -> Weights:
        def weight(keys: tuple[float, float], *places: int) -> int:
            """For the other element at some places, where the element's own is 0. They must not matter."""
            found = {self._holds(self._condition, flags, keys, place) for place in places}
            if len(found) > 1:
                raise _Unknown
            return int(found.pop())

        def ties(key: float) -> tuple[int, ...]:
            return tuple(weight((key, key), place) for place in (-1, 0, 1))

        number = (weight((0, 1), -1, 1), *ties(1), weight((2, 1), -1, 1))
        if not may_be_nan:
            return Weights((*number, number[-1]), None)
        return Weights((*number, weight((_NAN, 1), -1, 1)), (weight((1, _NAN), -1, 1), *ties(_NAN)))

    def _holds(self, test: Expr, flags: Mapping[Expr, bool], keys: tuple[float, float], place: int) -> bool:
        def value(node: Expr) -> float:
            match node := bare(node):
                case Const(value=bool(truth)):
                    return truth
                case _ if node in flags:
                    return flags[node]
                case _ if node in self._sides:
                    return keys[self._sides[node]]
                case Index():
                    return place if node is self._other else 0
                case Apply(operation="isnan", operands=(operand,)):
                    return math.isnan(value(_unconverted(operand)))
                case Apply(operation="not", operands=(operand,)):
                    return not value(operand)
                case Apply(operation="and", operands=(a, b)):
                    return value(a) and value(b)
                case Apply(operation="or", operands=(a, b)):
                    return value(a) or value(b)
                case Apply(operation="select", operands=(condition, a, b)):
                    return value(a if value(condition) else b)
            assert isinstance(node, Apply)
            return bool(_COMPARISONS[node.operation](*map(value, node.operands)))

        return bool(value(test))


def _cases(flags: tuple[Expr, ...]) -> set[tuple[bool, ...]]:
    """The answers that the flags can give together. Those about types are not independent."""
    tests = [each for each in flags if isinstance(each, TypeTest)]
    variables = sorted({variable for test in tests for variable in test.subject.variables}, key=lambda each: each.name)
    answers = {
        tuple(test.subject.at(case) in test.among for test in tests) for case in instantiations(tuple(variables))
    }
    cases = itertools.product((False, True), repeat=len(flags) - len(tests))
    order = [each for each in flags if each not in tests] + tests
    return {tuple((*own, *types)[order.index(each)] for each in flags) for own in cases for types in answers}


def _unconverted(value: Expr) -> Expr:
    """What `isnan` was asked about, before that became a float."""
    inner = bare(value)
    return inner.value if isinstance(inner, Convert) and inner.type.wide == inner.type else inner


def _source(key: Expr) -> Expr:
    """A quantized value is read as a float, but is never NaN."""
    key = bare(key)
    return key.value if isinstance(key, Widen) else key


def _outline(key: Expr) -> Expr:
    """Without what differs between two spellings of a read."""

    def plain(node: Expr) -> Expr:
        if isinstance(node, Load):
            return Load(node.type, node.tensor, node.subscript)
        return node.value if isinstance(node, Checked) else bare(node)

    return rewriter(plain)(key)
