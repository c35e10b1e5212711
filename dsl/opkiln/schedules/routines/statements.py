"""Puts a routine's statements together as a person would write them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opkiln.tile import build, nodes
from opkiln.tile.nodes import Assign, Block, Expr, If, Let, Loop, Return, Statement, Variable

# An expression of more nodes than this gets a line of its own.
LINE = 20


def without(condition: Expr, holding: set[Expr]) -> Expr:
    if isinstance(condition, nodes.Apply) and condition.operation == "and":
        return build.all_of(*(without(each, holding) for each in condition.operands))
    spread = isinstance(condition, nodes.Apply) and condition.operation == "splat" and condition.operands[0] in holding
    return build.TRUE if spread or condition in holding else condition


def named(value: Expr, name: str) -> tuple[list[Statement], Expr]:
    variable = value if isinstance(value, Variable) else Variable(name, value.type)
    return [] if variable is value else [Let(variable, value)], variable


def rolled(body: Sequence[Statement]) -> Block:
    """Unrolled, a rare side's loops would keep the usual side's reads in registers, to share them."""
    inner = (nodes.with_blocks(each, rolled) for each in body)
    return tuple(replace(each, unrolling="NO_UNROLL") if isinstance(each, Loop) else each for each in inner)


def unrolled_levels(body: Sequence[Statement]) -> int:
    inner = [
        (getattr(each, "unrolling", "") == "UNROLL_8") + unrolled_levels(block)
        for each in body
        for block in nodes.parts(each)[1]
    ]
    return max(inner, default=0)


def choice(result: Variable, condition: Expr, then: Block, otherwise: Block) -> list[Statement]:
    """Each arm ends by giving `result` its value. If that is all that they do, one expression says the same."""
    match then, otherwise:
        case (Assign(value=a),), (Assign(value=b),) if len(nodes.walk(a, b)) <= 2 * LINE:
            result.mutable = False
            return [Let(result, build.select(condition, a, b))]
        # A side that costs nothing is the start, which the other replaces.
        case (Assign(value=start),), _ if _is_free(start):
            return [Let(result, start), *build.branch(build.unary("not", condition), otherwise)]
        case _, (Assign(value=start),) if _is_free(start):
            return [Let(result, start), *build.branch(condition, then)]
    return [Let(result), *build.branch(condition, then, otherwise)]


def _is_free(value: Expr) -> bool:
    if isinstance(value, nodes.Apply) and value.operation == "splat":
        return _is_free(value.operands[0])
    return isinstance(value, nodes.Literal | Variable)


def ending_in(result: Variable, statements: Sequence[Statement], value: Expr) -> Block:
    """`statements`, and then `result = value`. A last variable that only carries the value is left out."""
    match statements:
        case [*before, Let(variable=variable, value=start), If() as last] if (
            variable is value and value.type == result.type
        ):
            return (*before, *([Assign(result, start)] if start else []), nodes.replaced(last, variable, result))
        case [*before, Let(variable=variable, value=given)] if variable is value and given and not variable.named:
            return (*before, Assign(result, build.coerce(given, result.type)))
    return (*statements, Assign(result, build.coerce(value, result.type)))


def returning(statements: list[Statement], value: Expr) -> list[Statement]:
    match statements:
        case [*before, Let(variable=variable, value=given)] if variable is value and given and not variable.named:
            return [*before, Return(given)]
    return [*statements, Return(value)]
