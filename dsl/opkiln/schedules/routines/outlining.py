"""Finds the `fn`s of a lowered block that can stay functions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from opkiln.ir import build
from opkiln.ir.expressions import Apply, Const, Convert, Expr, TypeTest, Widen, walk
from opkiln.ir.products import MultiplyAdd, RoundedProduct
from opkiln.schedules.lowering.nodes import Access, Field, Given, Lowered, Option
from opkiln.schedules.lowering.static import Statics

# What is left of a fn once its constants are known may be too little for a function.
_FEWEST_OPERATIONS = 6


@dataclass(frozen=True)
class Fn:
    """A function of its `parameters` and of build options."""

    name: str
    parameters: tuple[Given, ...]
    value: Expr
    # The names of its `let`s.
    names: tuple[tuple[Expr, str], ...]


class Called(Expr):
    fn: Fn
    operands: tuple[Expr, ...]


def outlined(lowered: Lowered, field_names: dict[Field, str]) -> Lowered:
    """The same block, with `Called` nodes."""
    if not any(isinstance(key, tuple) for key in lowered.names):
        return lowered
    names = dict(lowered.names)

    @cache
    def visit(node: Expr) -> Expr:
        found = _called(node, lowered, field_names) if ("returned", node) in names else None
        new = (found or node).rebuilt(visit)
        if node in names:
            names.setdefault(new, names[node])
        return new

    writes = []
    for write in lowered.writes:
        place = visit(write.place)
        assert isinstance(place, Access)
        writes.append(replace(write, place=place, value=visit(write.value)))
    return replace(lowered, writes=tuple(writes), fault=visit(lowered.fault), names=names)


def _called(result: Expr, lowered: Lowered, field_names: dict[Field, str]) -> Called | None:
    names, statics = lowered.names, Statics()
    name, inputs, own = names["returned", result], dict[Expr, str](), set[Expr]()
    # Operands are computed before the call, so one that reads must be needed whatever the data.
    certain: set[Expr] = set()

    def gather(node: Expr, is_certain: bool) -> bool:
        if (node in certain or not is_certain) and (node in own or node in inputs):
            return True
        certain.update([node] * is_certain)
        if parameter := (node is not result and names.get(("passed", name, node))) or field_names.get(node):  # type: ignore[call-overload]
            inputs[node] = parameter
            return True
        if not isinstance(node, Apply | Convert | Widen | MultiplyAdd | RoundedProduct):
            return isinstance(node, Const | Option | TypeTest)
        own.add(node)
        branches = isinstance(node, Apply) and node.operation == "select" and node.operands[0] not in statics
        return all(
            gather(child, is_certain and not (branches and number)) for number, child in enumerate(node.children)
        )

    if not gather(result, True) or any(node.loads and node not in certain for node in inputs):
        return None
    if sum(node not in statics for node in own) < _FEWEST_OPERATIONS:
        return None
    taken = list(inputs.values())
    given = {
        node: Given(node.type, f"{wish}_{taken[:number].count(wish) + 1}" if wish in taken[:number] else wish)
        for number, (node, wish) in enumerate(inputs.items())
    }
    lets = (
        (build.substitute(node, dict(given.items())), names[node])
        for node in walk(result)
        if node in own and node in names and node is not result
    )
    return Called(
        result.type,
        Fn(name, tuple(given.values()), build.substitute(result, dict(given.items())), tuple(lets)),
        tuple(given),
    )
