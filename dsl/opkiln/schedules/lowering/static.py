"""Which host values are fixed when a kernel is built."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Apply, Attribute, Const, Convert, Expr, Named, Symbol, TypeTest, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.schedules.lowering.nodes import Field, Host, Option, Rarely


def option(node: Expr) -> Option | None:
    """The build option that a node is, if it is one."""
    match node:
        case Symbol(static=True, is_vector=False) if not node.type.ever("float"):
            name = node.name
        case Attribute(name="present", tensor=tensor):
            name = f"has_{tensor}"
        case Apply(operation="element", operands=(Symbol(static=True, length=int()) as vector, Const(value=position))):
            name = f"{vector.name}_{position}"
        case _:
            return None
    return Option(node.type, name, Host(node))


class Statics:
    """Remembers which expressions are made of constants and build options alone."""

    def __init__(self) -> None:
        self._known: dict[Expr, bool] = {}

    def __contains__(self, node: Expr) -> bool:
        if node not in self._known:
            self._known[node] = self._is_static(node)
        return self._known[node]

    def _is_static(self, node: Expr) -> bool:
        if node.vector:
            return False
        if isinstance(node, Const | TypeTest | Option) or option(node):
            return True
        composes = isinstance(node, Named | Convert) or (
            isinstance(node, Apply) and (node.operation in ELEMENTWISE or node.operation == "select")
        )
        return composes and all(child in self for child in node.children)


def to_host(node: Expr) -> Expr:
    """A lowered expression of fields and options, as the host computes it."""
    return build.rewriter(lambda each: each.host.value if isinstance(each, Field | Option) else each)(node)


_MOST_CASES = 24
# Static conditions, each with the value that it has.
_Case = tuple[tuple[Expr, bool], ...]


@lru_cache(maxsize=8)
def needs(*roots: Expr) -> Mapping[Expr, Expr]:
    """For each node of lowered expressions, the static condition under which a build needs it."""
    statics = Statics()
    found: dict[Expr, list[_Case]] = {root: [()] for root in roots}
    result: dict[Expr, Expr] = {}
    for node in reversed(list(walk(*roots))):
        cases = _merged(found[node])
        result[node] = _condition(tuple(cases))
        under: list[_Case] = [()] * len(node.children)
        if isinstance(node, Apply) and node.operation == "select":
            condition = node.operands[0]
            if condition in statics:
                under[1:] = ((condition, True),), ((condition, False),)
            else:
                under[1] = tuple((part, True) for part in conjuncts(condition) if part in statics)
        for child, more in zip(node.children, under, strict=True):
            found.setdefault(child, []).extend(tuple(dict.fromkeys(case + more)) for case in cases)
    return result


@lru_cache(maxsize=256)
def _condition(cases: tuple[_Case, ...]) -> Expr:
    return build.any_of(
        build.all_of(test if value else build.apply("not", test) for test, value in case) for case in cases
    )


def _merged(cases: list[_Case]) -> list[_Case]:
    """As few cases as simple rules find: the two sides of a select are the select, and a case covers its branches."""
    if () in cases:
        return [()]
    left = dict.fromkeys(cases)
    pending = list(left)
    while pending:
        case = pending.pop()
        if case and case in left and (other := (*case[:-1], (case[-1][0], not case[-1][1]))) in left:
            del left[case], left[other]
            left[case[:-1]] = None
            pending.append(case[:-1])
    kept = [case for case in left if not any(case[:length] in left for length in range(len(case)))]
    # Needing a node too often is safe, and keeps this linear.
    return kept if len(kept) <= _MOST_CASES else [()]


def conjuncts(condition: Expr) -> list[Expr]:
    """The parts of a chain of `and`s."""
    if isinstance(condition, Named):
        return conjuncts(condition.value)
    if isinstance(condition, Rarely):
        return conjuncts(condition.test)
    if isinstance(condition, Apply) and condition.operation == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is TRUE else [condition]


def is_index(node: Expr) -> bool:
    return node.type.table == (Scalar.INT,)


def is_function(node: Expr) -> bool:
    """Whether a node is a function such as `exp` or `sqrt`: slow, and less exact than a division."""
    operation = ELEMENTWISE.get(node.operation) if isinstance(node, Apply) else None
    return operation is not None and operation.ulp > ELEMENTWISE["div"].ulp


def is_slow(node: Expr) -> bool:
    """Whether a node is a function or a division."""
    return isinstance(node, Apply) and node.operation in ELEMENTWISE and ELEMENTWISE[node.operation].ulp > 1
