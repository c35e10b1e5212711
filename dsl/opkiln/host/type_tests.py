"""Spells a host expression's tests of derived types as tests of the op's own type variables, and drops idle ones.

Each conversion in a spec has a type of its own, which a planner would look up in a table over all variables.
"""

from __future__ import annotations

from functools import cache

from opkiln.host.intrinsics import Intrinsic
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, TypeTest, walk
from opkiln.ir.types import instantiations, variable

# The numbers of some instantiations.
_Cases = frozenset[int]


def with_plain_tests(expr: Expr) -> Expr:
    found = {each for node in walk(expr) if isinstance(node, TypeTest) for each in node.subject.variables}
    variables = tuple(sorted(found, key=lambda each: each.name))
    table = list(instantiations(variables))

    @cache
    def where(test: Expr) -> _Cases | None:
        """Where a test holds, if the types alone decide that."""
        match test:
            case Const(value=holds):
                return frozenset(range(len(table) * bool(holds)))
            case TypeTest(subject=subject, among=among):
                return frozenset(number for number, case in enumerate(table) if subject.at(case) in among)
            case Apply(operation="and", operands=(a, b)) if (x := where(a)) is not None and (y := where(b)) is not None:
                return x & y
        return None

    def plainest(test: Expr, holds: _Cases, cases: _Cases) -> Expr:
        """A test of each variable that matters, if those say the same in these cases."""
        among = {each: {table[number][each.name] for number in holds} for each in variables}

        def passing() -> _Cases:
            return frozenset(n for n in cases if all(table[n][each.name] in own for each, own in among.items()))

        if not holds or passing() != holds:
            return test if holds else FALSE
        for each in reversed(variables):
            own = among.pop(each)
            among |= {} if passing() == holds else {each: own}
        return build.all_of(build.type_test(variable(each), among[each]) for each in variables if each in among)

    @cache
    def visit(node: Expr, cases: _Cases) -> Expr:
        if not isinstance(node, Const) and (holds := where(node)) is not None:
            return plainest(node, holds & cases, cases)
        match node:
            case Apply(operation="select", operands=(test, a, b)) if (holds := where(test)) is not None:
                taken, others = cases & holds, cases - holds
                if not others or (taken and visit(a, others) is visit(b, others)):
                    return visit(a, cases)
                if not taken:
                    return visit(b, cases)
                return build.select(visit(test, cases), visit(a, taken), visit(b, others))
            case Apply(operation="and", operands=(a, b)) if (holds := where(a)) is not None:
                return build.apply("and", visit(a, cases), visit(b, cases & holds) if cases & holds else TRUE)
        new = build.rebuild(node, lambda child: visit(child, cases))
        is_rule = isinstance(new, Intrinsic) and new.name.startswith("span_")
        return next((each for each in new.children if is_rule and getattr(each, "name", "") == "unbounded"), new)

    return visit(expr, frozenset(range(len(table)))) if variables else expr
