"""Reasoning about conditions: which exclude each other, and under which a value is needed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

from opkiln.ir.build import all_of, apply, rewriter, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Reduce, walk

# Beyond this many cases, a condition is taken to be one that can hold.
_MOST_CASES = 256


def negate(condition: Expr) -> Expr:
    return apply("not", condition)


def conjuncts(condition: Expr) -> list[Expr]:
    """The operands of a chain of `and`, in the order of evaluation."""
    match bare(condition):
        case Apply(operation="and", operands=(a, b)):
            return conjuncts(a) + conjuncts(b)
        case other:
            return [] if other is TRUE else [other]


@lru_cache(maxsize=1024)
def impossible(condition: Expr) -> bool:
    """Whether a host condition is proved never to hold."""
    open_cases = [rewriter(_plain)(condition)]
    for _ in range(_MOST_CASES):
        case = open_cases.pop()
        if case is TRUE:
            return False
        if case is not FALSE:
            open_cases += _decided(case)
        if not open_cases:
            return True
    return False


def _plain(node: Expr) -> Expr:
    """Spells a test and its opposite with one comparison."""
    match node:
        case Apply(operation="ne", operands=(a, b)):
            return negate(apply("eq", a, b))
        case Apply(operation="le", operands=(a, b)) if not a.type.ever("float"):
            return negate(apply("lt", b, a))
    return bare(node)


def _decided(condition: Expr) -> list[Expr]:
    """What is left of a condition for each answer to its first test."""
    test = condition
    while isinstance(test, Apply) and test.operation in ("and", "or", "not"):
        test = test.operands[0]
    match test:
        case Apply(operation="eq", operands=(a, Const() as b)) if not a.type.ever("float"):
            return [substitute(condition, {test: TRUE, a: b}), substitute(condition, {test: FALSE})]
    return [substitute(condition, {test: answer}) for answer in (TRUE, FALSE)]


def exclusive(*conditions: Expr) -> bool:
    """Whether no two of the host conditions can hold at once."""
    parts = {each: set(conjuncts(each)) for each in conditions}
    opposites = {each: set(map(negate, parts[each])) for each in conditions}
    # The arms of an `if` chain contradict each other as written, which spares the search.
    pairs = itertools.combinations(conditions, 2)
    return all(not parts[a].isdisjoint(opposites[b]) or impossible(all_of((a, b))) for a, b in pairs)


def implies(premise: Expr, conclusion: Expr) -> bool:
    return premise is conclusion or impossible(all_of((premise, negate(conclusion))))


def both(a: Expr, b: Expr) -> Expr:
    """`a and b` for host conditions, without a part that the other implies."""
    return a if implies(a, b) else b if implies(b, a) else all_of((a, b))


def needed(roots: Sequence[Expr], wanted: Callable[[Expr], bool], known: Callable[[Expr], bool]) -> Expr:
    """The condition under which evaluating `roots` needs a `wanted` node.

    A test that is not `known` is taken to go whichever way needs the node.
    """
    need: dict[Expr, Expr] = {}

    def behind(test: Expr, inner: Expr) -> Expr:
        return all_of((test, inner)) if inner is not FALSE and known(test) else inner

    for node in walk(*roots):
        match node:
            case _ if wanted(node):
                parts = [TRUE]
            case Apply(operation="select", operands=(test, a, b)) if not test.vector and need[a] is not need[b]:
                parts = [need[test], behind(test, need[a]), behind(negate(test), need[b])]
            case Apply(operation="and", operands=(a, b), is_vector=False):
                parts = [need[a], behind(a, need[b])]
            case Apply(operation="or", operands=(a, b), is_vector=False):
                parts = [need[a], behind(negate(a), need[b])]
            case Reduce(indices=indices, term=term, condition=test):
                parts = [*(need[index] for index in indices), need[test], behind(test, need[term])]
            case _:
                parts = [need[child] for child in node.children]
        need[node] = _either(parts)
    return _either([need[root] for root in roots])


def _either(conditions: list[Expr]) -> Expr:
    if TRUE in conditions:
        return TRUE
    return reduce(lambda a, b: apply("or", a, b), dict.fromkeys(conditions), FALSE)
