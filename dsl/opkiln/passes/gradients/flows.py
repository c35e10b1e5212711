"""Gradients on their way down an expression, each with the conditions under which it gets there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opkiln.ir.build import all_of, any_of, apply, select
from opkiln.ir.expressions import FALSE, TRUE, Apply, Expr, Index, Rare
from opkiln.ir.types import Scalar, Type, derive
from opkiln.passes.analysis.conditions import implies, negate
from opkiln.passes.editing import zero


@dataclass(frozen=True)
class Flow:
    """`value` where all `tests` hold and 0 elsewhere, to be summed over those of `scope` that its receiver lacks.

    Where `idle` holds, the flow comes from branches that were not taken but whose tests are no longer at hand. It is 0
    then, so a NaN is a product of that 0 and counts as 0.
    """

    value: Expr
    scope: frozenset[Expr]
    tests: tuple[Expr, ...] = ()
    idle: Expr = FALSE
    # Whether the tests keep terms out of a sum that may be NaN, and not just positions that no load reads.
    masks: bool = False

    def under(self, condition: Expr) -> Flow:
        return replace(self, tests=tuple(dict.fromkeys((*self.tests, *tests_in(condition)))))

    def marked(self) -> Flow:
        """The flow with `masks` set by the tests and ranges that it has so far."""
        ragged = any(isinstance(each, Index) and not each.extent.on_host for each in self.scope)
        return replace(self, masks=ragged or not all(test.on_host for test in self.tests))

    @property
    def dead(self) -> bool:
        return FALSE in self.tests or any(negate(test) in self.tests for test in self.tests)

    @property
    def cleaned(self) -> Expr:
        if self.idle is FALSE or self.idle is is_zero(self.value):
            return self.value
        return select(apply("and", self.idle, apply("isnan", self.value)), zero(self.value.type), self.value)

    @property
    def settled(self) -> Expr:
        return guarded(self.tests, self.cleaned)


def gradient_type(type_: Type) -> Type:
    """Where a choice by type leaves no float, its gradient is an `f32` that is never used."""
    return derive(_real, type_)


def _real(scalar: Scalar) -> Scalar:
    return scalar.wide if scalar.kind == "float" else Scalar.F32


def is_zero(value: Expr) -> Expr:
    return apply("eq", value, zero(value.type))


def tests_in(condition: Expr) -> list[Expr]:
    """The conditions that all hold exactly if this one does."""
    match condition:
        case Apply(operation="and", operands=(a, b)):
            return tests_in(a) + tests_in(b)
        case Apply(operation="not", operands=(Apply(operation="or", operands=(a, b)),)):
            return tests_in(negate(a)) + tests_in(negate(b))
    return [] if condition is TRUE else [condition]


def spares_work(test: Expr) -> bool:
    """Whether a kernel skips the loops behind a test that fails."""
    return test.on_host or isinstance(test, Rare)


def guarded(tests: Iterable[Expr], value: Expr) -> Expr:
    """`value` where all tests hold, else 0."""
    tests, nothing = list(tests), zero(value.type)
    value = select(all_of(test for test in tests if not spares_work(test)), value, nothing)
    for test in tests:
        value = select(test, value, nothing) if isinstance(test, Rare) and not test.on_host else value
    return select(all_of(test for test in tests if test.on_host), value, nothing)


def merged(flows: Sequence[Flow]) -> Flow:
    """The sum of flows that have one scope."""
    if len(flows) == 1:
        return flows[0]
    common = tuple(test for test in flows[0].tests if all(test in flow.tests for flow in flows))
    rests = [_without(flow, common) for flow in flows]
    if len({flow.idle for flow in flows}) == 1 and flows[0].idle is not FALSE and not any(each.tests for each in rests):
        return replace(flows[0], value=_added([replace(flow, idle=FALSE) for flow in rests])[0])
    value, reached, surely = _added(rests)
    reached = TRUE if implies(TRUE, reached) else reached
    return Flow(value, flows[0].scope, common, FALSE if surely else is_zero(value)).under(reached)


def _without(flow: Flow, tests: Sequence[Expr]) -> Flow:
    return replace(flow, tests=tuple(test for test in flow.tests if test not in tests))


def _added(flows: Sequence[Flow]) -> tuple[Expr, Expr, bool]:
    """The sum as a tree of choices; a host condition without which it is 0; and whether with it some flow counts."""
    parts: list[tuple[Expr, Expr, bool]] = []
    while flows:
        first, *flows = flows
        if not first.tests:
            parts.append((first.cleaned, TRUE, first.idle is FALSE))
            continue
        test, opposite = first.tests[0], negate(first.tests[0])
        taken = [_without(flow, [test]) for flow in (first, *flows) if test in flow.tests]
        others = [_without(flow, [opposite]) for flow in flows if opposite in flow.tests]
        flows = [flow for flow in flows if test not in flow.tests and opposite not in flow.tests]
        a, a_reached, a_surely = _added(taken)
        b, b_reached, b_surely = _added(others) if others else (zero(a.type), FALSE, True)
        if test.on_host:
            reached = a_reached if a_reached is b_reached else any_of(
                (all_of((test, a_reached)), all_of((opposite, b_reached)))
            )  # fmt: skip
        else:
            reached, a_surely = any_of((a_reached, b_reached)), a_surely and a_reached is b_reached
        parts.append((select(test, a, b), reached, a_surely and b_surely))
    total = parts[0][0]
    for value, _, _ in parts[1:]:
        total = apply("add", total, value)
    surely = all(sure for _, _, sure in parts) or any(sure and reached is TRUE for _, reached, sure in parts)
    return total, any_of(reached for _, reached, _ in parts), surely
