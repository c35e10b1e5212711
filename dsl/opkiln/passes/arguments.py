"""Moves the list of a `fn`'s arguments to where they are used, so that later passes meet only names."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir import build
from opkiln.ir.expressions import Expr, Passed, Returned
from opkiln.ir.program import Op
from opkiln.passes.editing import each_block, rewrite


def mark_arguments(op: Op) -> Op:
    def marked(node: Expr) -> Expr:
        if not isinstance(node, Returned):
            return node
        pairs = zip(node.parameters, node.arguments, strict=True)
        passed: dict[Expr, Expr] = {value: Passed(value.type, name, value, node.name) for name, value in pairs}
        return Returned(node.type, node.name, build.substitute(node.value, passed))

    change = build.rewriter(marked)
    return replace(op, body=each_block(op.body, lambda block: [rewrite(block, change)]))
