"""Which host values are fixed when a kernel is built."""

from __future__ import annotations

from opkiln.ir import build
from opkiln.ir.expressions import TRUE, Apply, Attribute, Const, Convert, Expr, Named, Symbol, TypeTest, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import Scalar
from opkiln.lowering.nodes import Field, Host, Option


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


def needs(*roots: Expr) -> dict[Expr, Expr]:
    """For each node of lowered expressions, the static condition under which a build needs it."""
    statics = Statics()
    found: dict[Expr, list[Expr]] = {root: [TRUE] for root in roots}
    result: dict[Expr, Expr] = {}
    for node in reversed(list(walk(*roots))):
        conditions = list(dict.fromkeys(found[node]))
        always = TRUE in conditions or any(build.apply("not", each) in conditions for each in conditions)
        result[node] = need = TRUE if always else build.any_of(conditions)
        under = [need] * len(node.children)
        if isinstance(node, Apply) and node.operation == "select":
            known = [part for part in conjuncts(node.operands[0]) if part in statics]
            under[1] = build.all_of([need, *known])
            if node.operands[0] in statics:
                under[2] = build.all_of([need, build.apply("not", node.operands[0])])
        for child, condition in zip(node.children, under, strict=True):
            found.setdefault(child, []).append(condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The parts of a chain of `and`s."""
    if isinstance(condition, Named):
        return conjuncts(condition.value)
    if isinstance(condition, Apply) and condition.operation == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is TRUE else [condition]


def is_index(node: Expr) -> bool:
    return node.type.table == (Scalar.INT,)
