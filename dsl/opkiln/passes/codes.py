"""Takes the maximum or minimum of quantized values on their codes. Scales are positive, so the order is the same."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from opkiln.ir import build
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Const, Convert, Expr, Load, Named, Reduce, Tensor, TypeTest, Widen, walk
from opkiln.ir.program import Block, Op
from opkiln.ir.types import F32, I32, Scalar, Type
from opkiln.passes.analysis.access import roots
from opkiln.passes.editing import each_block, rewrite

# By kind of reduction: what it gives for no terms, as a value and as an i32.
_NOTHING = {"max": (-math.inf, Scalar.I32.limits[0]), "min": (math.inf, Scalar.I32.limits[1])}


def compare_codes(op: Op) -> Op:
    return replace(op, body=each_block(op.body, lambda block: [_in_block(block)]))


def _in_block(block: Block) -> Block:
    loads = Counter(node.tensor for node in walk(*roots(block)) if isinstance(node, Load))
    # A tensor that is read again is widened anyway.
    once = {tensor for tensor, count in loads.items() if count == 1 and tensor.type.ever("quantized")}
    return rewrite(block, build.rewriter(lambda node: _on_codes(node, once))) if once else block


def _on_codes(node: Expr, tensors: set[Tensor]) -> Expr:
    if not isinstance(node, Reduce) or node.kind not in _NOTHING:
        return node
    nothing, no_code = _NOTHING[node.kind][0], Const(I32, _NOTHING[node.kind][1])
    term, test, otherwise = bare(node.term), None, None
    if isinstance(term, Apply) and term.operation == "select":
        test, taken, otherwise = term.operands
        term = bare(taken)
    if not (isinstance(term, Widen) and isinstance(term.value, Load) and term.value.tensor in tensors):
        return node
    stored, code = term.value.type, build.apply("code", term.value)
    if test is not None and otherwise is not None:
        if _when_quantized(otherwise, stored) != nothing:
            return node
        code = build.select(test, code, no_code)
    best = Named(I32, f"{node.kind}_code", Reduce(I32, node.kind, node.indices, code, node.condition))
    widened = Widen(node.type, build.apply("from_code", best, type_=stored), term.quantization)
    value = build.select(build.apply("eq", best, no_code), build.convert(Const(F32, nothing), node.type), widened)
    return build.select(build.type_test(stored, _quantized(stored)), value, node)


def _quantized(type_: Type) -> set[Scalar]:
    return {scalar for scalar in type_.scalars if scalar.kind == "quantized"}


def _when_quantized(node: Expr, stored: Type) -> object:
    """The infinity that a node is wherever `stored` is quantized, if that is plain to see."""
    match bare(node):
        case Const(value=value):
            return value
        case Convert(type=to, value=value) if to == stored.wide or to.always("float"):
            return _when_quantized(value, stored)
        case Apply(operation="select", operands=(TypeTest(subject=subject, among=among), a, b)) if subject == stored:
            if _quantized(stored) <= among:
                return _when_quantized(a, stored)
            if _quantized(stored).isdisjoint(among):
                return _when_quantized(b, stored)
    return None
