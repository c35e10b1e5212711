"""Takes a loop's filter apart, wherever the spec has put it: after `if`, in a conditional term, or in a count."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opkiln.ir import conditions
from opkiln.ir.build import all_of, apply, convert, items, select, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Convert, Expr, Fold, Index, Reduce, State, fold_of
from opkiln.ir.types import F32, TRUTH, Type
from opkiln.passes.analysis.access import can_raise
from opkiln.passes.analysis.cost import is_heavy, loop_indices

Loop = Reduce | Fold

# The operation that joins the results for two stretches of terms, in either order.
COMBINATIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}
_NEUTRAL = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf}
# So few terms are not worth a launch.
SHORT = 64
_OPPOSITES = {"eq": "ne", "ne": "eq"}


def neutral(kind: str, type_: Type) -> Expr:
    """The term that changes no result. A conversion clamps an infinity to an integer type's end."""
    if kind in ("any", "all"):
        return TRUE if kind == "all" else FALSE
    value = _NEUTRAL[kind.removeprefix("arg")]
    if type_.always("float"):
        return Const(type_, float(value))
    return convert(Const(F32, value), type_) if math.isinf(value) else Const(type_, value)


def of_no_terms(loop: Loop) -> Expr:
    if isinstance(loop, Fold):
        return loop.start
    return neutral(loop.kind, loop.type) if loop.kind in COMBINATIONS else Const(loop.type, -1)


def unfiltered(loop: Loop) -> tuple[Loop, list[Expr]]:
    """The loop over all its terms, and the tests that a term must pass, in the order of evaluation."""
    if isinstance(loop, Fold):
        choices = [_choice(state) for state in loop.states]
        if len({tests for _, tests in choices}) > 1:
            return loop, []
        return fold_of(loop.index, [state for state, _ in choices]), list(choices[0][1])
    tests, term = _tests(loop.condition), loop.term
    if loop.kind in ("any", "all"):
        decides = loop.kind == "any"
        return replace(loop, term=Const(TRUTH, decides), condition=TRUE), tests + _tests(term, decides)
    while loop.kind in _NEUTRAL and (found := _conditional(term, loop.kind)):
        term, tests = found[0], tests + found[1]
    return replace(loop, term=term, condition=TRUE), tests


def filtered(loop: Loop, tests: Sequence[Expr]) -> Loop:
    if isinstance(loop, Fold):
        states = [replace(each, step=select(all_of(tests), each.step, each.accumulator)) for each in loop.states]
        return fold_of(loop.index, states)
    return replace(loop, condition=all_of((*tests, loop.condition)))


def over(loop: Loop, index: Index, values: Mapping[Expr, Expr]) -> Loop:
    """The loop over another index, with these `values` for its own."""
    if isinstance(loop, Fold):
        return fold_of(index, [replace(each, step=substitute(each.step, values)) for each in loop.states])
    term, condition = (substitute(part, values) for part in (loop.term, loop.condition))
    return Reduce(loop.type, loop.kind, (index,), term, condition)


def inside(loop: Loop) -> tuple[Expr, ...]:
    """What a loop evaluates for each value of its indices."""
    return tuple(each.step for each in loop.states) if isinstance(loop, Fold) else (loop.term, loop.condition)


def is_one(term: Expr) -> bool:
    term = bare(term)
    return is_one(term.value) if isinstance(term, Convert) else isinstance(term, Const) and term.value == 1


def is_long(loop: Expr) -> bool:
    """Whether it is heavy, or has a literal length that is no stencil's."""
    sizes = [size for index in loop_indices(loop) for size in items(index.extent)]
    length = math.prod(int(size.value) for size in sizes if isinstance(size, Const))
    return is_heavy(loop) or (loop.loads and length > SHORT)


def _choice(state: State) -> tuple[State, tuple[Expr, ...]]:
    """A state that a step leaves as it is unless some tests hold, as what it becomes where they do."""
    match bare(state.step):
        case Apply(operation="select", operands=(test, a, b)) if state.accumulator in (bare(a), bare(b)):
            holds = bare(b) is state.accumulator
            return replace(state, step=a if holds else b), tuple(_tests(test, holds))
    return state, ()


def _tests(condition: Expr, holds: bool = True) -> list[Expr]:
    tests = (each if truth else _opposite(each) for each, truth in conditions.conjuncts(condition, holds))
    return [test for test in tests if test is not TRUE]


def _opposite(test: Expr) -> Expr:
    match test:
        case Apply(operation="eq" | "ne" as operation, operands=operands):
            return apply(_OPPOSITES[operation], *operands)
        case Apply(operation="lt" | "le" as operation, operands=(a, b)) if not a.type.ever("float"):
            return apply("le" if operation == "lt" else "lt", b, a)
    return apply("not", test)


def _conditional(term: Expr, kind: str) -> tuple[Expr, list[Expr]] | None:
    """A term that is neutral unless some tests hold, as what it is where they do."""
    match bare(term):
        case Apply(operation="select", operands=(test, a, b)) if not test.on_host:
            for taken, other, holds in ((a, b, True), (b, a, False)):
                if _is_neutral(other, kind):
                    return taken, _tests(test, holds)
        case Convert(value=test) if kind == "sum" and test.type == TRUTH:
            return neutral("prod", term.type), _tests(test)
        case Convert(value=value) as outer if _keeps(outer, kind) and (found := _conditional(value, kind)):
            return replace(outer, value=found[0]), found[1]
        # A float is no zero for being multiplied by one: it may be infinite.
        case Apply(operation="mul", operands=operands) if kind == "sum" and term.type.always("integer"):
            for mask, other in (operands, operands[::-1]):
                if not can_raise(other) and (found := _conditional(mask, kind)):
                    return apply("mul", found[0], other), found[1]
    return None


def _keeps(conversion: Convert, kind: str) -> bool:
    """Whether it leaves a neutral term neutral."""
    between_floats = conversion.type.always("float") and conversion.value.type.always("float")
    return conversion.type.wide == conversion.type and (kind in ("sum", "prod") or between_floats)


def _is_neutral(value: Expr, kind: str) -> bool:
    match bare(value):
        case Const(value=number):
            if kind in ("max", "min") and value.type.always("integer") and not value.type.variables:
                return number == value.type.table[0].limits[kind == "min"]
            return number == _NEUTRAL[kind]
        case Convert(value=inner) as outer if _keeps(outer, kind):
            return _is_neutral(inner, kind)
        case Apply(operation="neg", operands=(inner,)) if kind == "max" and value.type.always("float"):
            return _is_neutral(inner, "min")
    return False
