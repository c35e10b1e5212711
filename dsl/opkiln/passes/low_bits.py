"""Takes an integer sum or product in 32 bits where nothing uses its upper ones, as when it is stored to an `i32`."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import cache

from opkiln.ir.build import apply, convert, rewriter, select
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Checked, Const, Convert, Expr, Named, Reduce, walk
from opkiln.ir.program import Block, Op
from opkiln.ir.types import Scalar, Type, derive
from opkiln.passes.analysis.access import roots
from opkiln.passes.editing import each_block, rewrite

# The low bits of these operations' results follow from those of their operands.
_MODULAR = ("add", "sub", "mul", "neg", "bit_and", "bit_or", "bit_xor", "bit_not")
_HALVES = {Scalar.I64: Scalar.I32, Scalar.U64: Scalar.U32}


def shorten_wrapped_sums(op: Op) -> Op:
    return replace(op, body=each_block(op.body, lambda block: [_in_block(block)]))


def _in_block(block: Block) -> Block:
    sums = _long_sums(block)
    if not sums:
        return block
    shortened = _shortened(block, sums)
    # One that is still there is needed whole, and is not worth taking twice.
    needed = sums & _long_sums(shortened)
    return _shortened(block, sums - needed) if needed else shortened


def _long_sums(block: Block) -> set[Expr]:
    loops = (node for node in walk(*roots(block)) if isinstance(node, Reduce) and node.kind in ("sum", "prod"))
    return {node for node in loops if not _HALVES.keys().isdisjoint(node.type.scalars)}


def _shortened(block: Block, sums: set[Expr]) -> Block:
    def rule(node: Expr) -> Expr:
        if not isinstance(node, Convert) or node.saturate or not node.type.ever("integer"):
            return node
        if sums.isdisjoint(walk(node.value)):
            return node
        short = low_bits(node.value, derive(_enough, node.value.type, node.type), sums)
        return convert(short, node.type, False, node.quantization) if short is not node.value else node

    return rewrite(block, rewriter(rule))


def _enough(own: Scalar, target: Scalar) -> Scalar:
    return _HALVES.get(own, own) if target.kind == "integer" and target.bits <= 32 else own


def _source(source: Scalar, whole: Scalar, short: Scalar) -> Scalar:
    """The type in which a conversion needs its operand, or `STRING` if it must be done as it stands."""
    if short is whole:
        return source
    return Scalar.STRING if source.kind == "float" else _HALVES.get(source, source)


def low_bits(value: Expr, type_: Type, sums: Container[Expr] = ()) -> Expr:
    """`value` computed in `type_`, which differs from its own only in having 32 bits for 64 in some instantiations.

    Of its reductions, only the given `sums` change their type.
    """

    @cache
    def low(node: Expr, to: Type) -> Expr:
        match node:
            case _ if node.type == to:
                return node
            case Const(value=int(whole)) if 0 <= whole < 1 << 31:
                return Const(to, whole)
            case Named() | Checked():
                return replace(node, type=to, value=low(node.value, to))
            case Reduce(kind="sum" | "prod") if node in sums:
                return replace(node, type=to, term=low(node.term, to))
            case Apply(operation="select", operands=(condition, a, b)):
                return select(condition, low(a, to), low(b, to))
            case Apply(operation=operation, operands=operands) if operation in _MODULAR:
                return apply(operation, *(low(each, to) for each in operands))
            case Convert(value=inner, saturate=False) if inner.type != node.type or not to.ever("float"):
                source = derive(_source, inner.type, node.type, to)
                if not source.ever("string"):
                    computed = isinstance(bare(inner), Apply | Convert | Reduce)
                    return convert(low(inner, source) if computed else inner, to)
        return convert(node, to)

    return low(value, type_)
