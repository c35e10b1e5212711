"""Products whose rounding is settled. No spec has them: they come after the passes."""

from __future__ import annotations

from opkiln.ir.expressions import Apply, Expr


class MultiplyAdd(Expr):
    """`a * b + c`. Whether the product is rounded depends on the device alone."""

    a: Expr
    b: Expr
    c: Expr


class RoundedProduct(Expr):
    """`a * b`, which no addition may absorb. With a quotient for `a`, that is a true division."""

    a: Expr
    b: Expr


def is_product(node: Expr) -> bool:
    return isinstance(node, RoundedProduct) or (isinstance(node, Apply) and node.operation == "mul")
