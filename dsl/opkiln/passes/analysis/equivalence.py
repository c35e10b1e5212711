"""Telling that two expressions differ only in the names and identities of their indices."""

from __future__ import annotations

from opkiln.ir.expressions import Accumulator, Expr, Index, Named, walk


def pattern(expr: Expr) -> tuple[Expr, tuple[Expr, ...]]:
    """`expr` with its variables numbered in order of appearance, and its free variables in that order."""
    numbered: dict[Expr, Expr] = {}
    variables: list[Expr] = []
    for node in walk(expr):
        if isinstance(node, Named):
            numbered[node] = numbered[node.value]
        elif isinstance(node, Index):
            variables.append(node)
            numbered[node] = Index(node.type, "", numbered[node.extent], -len(variables))
        elif isinstance(node, Accumulator):
            variables.append(node)
            numbered[node] = Accumulator(node.type, "", -len(variables))
        else:
            numbered[node] = node.rebuilt(numbered.__getitem__)
    return numbered[expr], tuple(variable for variable in variables if variable in expr.free)
