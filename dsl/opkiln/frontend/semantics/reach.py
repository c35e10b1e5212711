"""Static conditions: which instantiations of an op's type variables get to a place in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from opkiln.ir import build
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, Apply, Expr, TypeTest
from opkiln.ir.types import STRING, TRUTH, Scalar, Type, derive, instantiations

# Tables of types serve as sets of instantiations, with these two as their marks.
_IN, _OUT = TRUTH, STRING


@cache
def _picker(among: frozenset[Scalar]) -> Callable[[Scalar, Scalar, Scalar], Scalar]:
    return lambda subject, yes, no: yes if subject in among else no


@lru_cache(maxsize=1024)
def by_condition(condition: Expr, yes: Type, no: Type, either: Type) -> Type:
    """`yes` or `no` in the instantiations that decide the condition, and `either` in the rest."""
    match bare(condition):
        case TypeTest(subject=subject, among=among):
            return derive(_picker(among), subject, yes, no)
        case Apply(operation="not", operands=(a,)):
            return by_condition(a, no, yes, either)
        case Apply(operation="and", operands=(a, b)):
            return by_condition(a, by_condition(b, yes, no, either), no, by_condition(b, either, no, either))
        case Apply(operation="or", operands=(a, b)):
            return by_condition(a, yes, by_condition(b, yes, no, either), by_condition(b, yes, either, either))
    return either


@lru_cache(maxsize=1024)
def settled(condition: Expr) -> Expr:
    """The condition with the type tests folded that come out the same in every instantiation.

    They are kept until a branch is taken, because they also say which type a conditional has.
    """
    inner = bare(condition)
    if isinstance(inner, TypeTest):
        return build.type_test(inner.subject, inner.among)
    if isinstance(inner, Apply) and inner.operation in ("not", "and", "or"):
        folded = build.rebuild(inner, settled)
        return condition if folded is inner else folded
    return condition


@lru_cache(maxsize=4096)
def _always(accepts: Callable[..., bool], types: tuple[Type, ...]) -> bool:
    return derive(lambda *scalars: Scalar.TRUTH if accepts(*scalars) else Scalar.STRING, *types) == _IN


def offender(
    conditions: Sequence[Expr], accepts: Callable[..., bool], *types: Type
) -> tuple[tuple[Scalar, ...], str] | None:
    """Types that can meet the conditions but are not accepted, and words such as " when T is u8"."""
    if _always(accepts, types) or FALSE in conditions:
        return None
    reached = _IN
    for condition in conditions:
        reached = by_condition(condition, reached, _OUT, reached)
    involved = sorted({each for type_ in types for each in type_.variables}, key=lambda each: each.name)
    for case in instantiations(tuple(dict.fromkeys((*involved, *reached.variables)))):
        scalars = tuple(type_.at(case) for type_ in types)
        if reached.at(case) is Scalar.TRUTH and not accepts(*scalars):
            when = " and ".join(f"{each.name} is {case[each.name]}" for each in involved)
            return scalars, f" when {when}" if when else ""
    return None
