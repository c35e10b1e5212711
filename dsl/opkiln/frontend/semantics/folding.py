"""Works out what a called op's host expressions come to, given the caller's arguments.

A shape that folds to the caller's own lets the callee write its target directly, and lets passes fuse the two.
"""

from __future__ import annotations

from functools import reduce

from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Named, Reduce, integer
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT

_MOST_UNROLLED = 8


def folded(expr: Expr, facts: Prover) -> Expr:
    def rule(node: Expr) -> Expr:
        match node:
            case Named(value=Const() as value):
                return value
            case Apply(operation="lt" | "le" | "eq" | "ne", operands=(a, b), is_vector=False) if a.type == INT:
                return _compared(node, a, b, facts) if node.on_host else node
            case Apply(operation="abs", operands=(a,)) if a.type == INT and facts.natural(a):
                return a
            case Reduce(indices=(index,), kind="sum" | "all" | "any") if not node.type.ever("float") and node.on_host:
                if isinstance(index.extent, Const) and int(index.extent.value) <= _MOST_UNROLLED:
                    return fold(_unrolled(node, int(index.extent.value)))
        return node

    fold = build.rewriter(rule)
    return fold(expr)


def _compared(node: Apply, a: Expr, b: Expr, facts: Prover) -> Expr:
    if node.operation in ("lt", "le"):
        opposite = apply("le" if node.operation == "lt" else "lt", b, a)
        return TRUE if facts.holds(node) else FALSE if facts.holds(opposite) else node
    equal = TRUE if facts.equal(a, b) else FALSE if facts.differ(a, b) else None
    return node if equal is None else equal if node.operation == "eq" else apply("not", equal)


def _unrolled(node: Reduce, count: int) -> Expr:
    zero = ZERO if node.type == INT else Const(node.type, 0)
    operation, identity = {"sum": ("add", zero), "all": ("and", TRUE), "any": ("or", FALSE)}[node.kind]
    term = build.select(node.condition, node.term, identity)
    terms = [build.substitute(term, {node.indices[0]: integer(value)}) for value in range(count)]
    return reduce(lambda a, b: apply(operation, a, b), terms, identity)
