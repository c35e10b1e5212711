"""Shortens chains of conversions. Code for all of an op's types has steps that each only some of the types need."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opkiln.ir.types import Scalar, Type, instantiations
from opkiln.tile import build, nodes
from opkiln.tile.nodes import Apply, Block, Call, Expr, Function, If, Statement, TypeTest

# The tests of types that the branches around some code have made, and how each came out.
_Known = frozenset[tuple[TypeTest, bool]]
# What happens to a value: nothing, a conversion after some route, or one of two routes.
_Route = tuple[()] | tuple[Type, "_Route"] | tuple[TypeTest, "_Route", "_Route"]


def is_cast(source: Type, target: Type) -> bool:
    """Whether C's own conversion is the language's."""
    if source.ever("bool") or not all(scalar.wide is scalar or scalar.kind == "integer" for scalar in target.table):
        return False
    return target.always("float") or (source.always("integer") and target.always("integer"))


def shortened(block: Block, convert: Function, known: _Known = frozenset()) -> Block:
    """A chain becomes one call of `convert` if no type that can reach it takes more than one step."""
    return tuple(_statement(each, convert, known) for each in block)


def _statement(statement: Statement, convert: Function, known: _Known) -> Statement:
    if isinstance(statement, If) and isinstance(test := statement.condition, TypeTest):
        then = shortened(statement.then, convert, known | {(test, True)})
        return replace(statement, then=then, otherwise=shortened(statement.otherwise, convert, known | {(test, False)}))
    changed: dict[str, Any] = {
        name: new
        for name in ("value", "call")
        if (old := getattr(statement, name, None)) and (new := _expression(old, convert, known)) is not old
    }
    statement = replace(statement, **changed) if changed else statement
    return nodes.with_blocks(statement, lambda inner: shortened(inner, convert, known))


def _expression(node: Expr, convert: Function, known: _Known) -> Expr:
    if not isinstance(node, Apply | Call):
        return node
    test = node.operands[0] if isinstance(node, Apply) and node.operation == "select" else None
    if isinstance(test, TypeTest) and len(outcomes := _outcomes(test, known)) == 1:
        return _expression(node.operands[1 if True in outcomes else 2], convert, known)
    source, route = _route(node, convert)
    if route and route[1:] != ((),) and _is_one_step(_scalar(source), route, known):
        source, to = _expression(source, convert, known), _scalar(node)
        is_plain = _scalar(source) is to or is_cast(_scalar(source), to)
        return build.cast(source, to) if is_plain else build.call(convert, source, types=(to,))
    operands = [
        _expression(each, convert, known | {(test, place == 1)} if place and isinstance(test, TypeTest) else known)
        for place, each in enumerate(node.operands)
    ]
    is_same = all(new is old for new, old in zip(operands, node.operands, strict=True))
    return node if is_same else replace(node, operands=tuple(operands))


def _scalar(node: Expr) -> Type:
    return build.value_type(node).scalar


def _route(node: Expr, convert: Function) -> tuple[Expr, _Route]:
    """The value that a node converts, and how."""
    match node:
        case Apply(operation="cast", operands=(value,)) | Call(operands=(value,)) if (
            isinstance(node, Apply) or node.function is convert
        ):
            source, before = _route(value, convert)
            return source, (_scalar(node), before)
        case Apply(operation="select", operands=(TypeTest() as test, a, b)):
            (source, taken), (other, untaken) = _route(a, convert), _route(b, convert)
            if source == other:
                return source, (test, taken, untaken)
    return node, ()


@lru_cache(maxsize=4096)
def _is_one_step(source: Type, route: _Route, known: _Known) -> bool:
    cases = _cases([source, *_types(route)], known)
    return source.wide is source and all(len(_steps(source, route, case)) <= 2 for case in cases)


@lru_cache(maxsize=1024)
def _outcomes(test: TypeTest, known: _Known) -> frozenset[bool]:
    return frozenset(test.subject.at(case) in test.among for case in _cases([test.subject], known))


def _cases(types: list[Type], known: _Known) -> Iterator[dict[str, Scalar]]:
    """The instantiations of these types that agree with what is known."""
    variables = {each for type_ in (*types, *(test.subject for test, _ in known)) for each in type_.variables}
    for case in instantiations(tuple(variables)):
        if all((test.subject.at(case) in test.among) == holds for test, holds in known):
            yield case


def _types(route: _Route) -> list[Type]:
    if not route:
        return []
    first, *rest = route
    return [first.subject if isinstance(first, TypeTest) else first, *(each for own in rest for each in _types(own))]


def _steps(source: Type, route: _Route, case: dict[str, Scalar]) -> list[Scalar]:
    """The types that the value has in turn, in one case."""
    if len(route) == 3:
        return _steps(source, route[1] if route[0].subject.at(case) in route[0].among else route[2], case)
    if len(route) == 2:
        before, to = _steps(source, route[1], case), route[0].at(case)
        return before if before[-1] is to else [*before, to]
    return [source.at(case)]
