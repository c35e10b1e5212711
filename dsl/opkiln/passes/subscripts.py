"""Simplifies subscripts with what the op says about its shapes, so that fusion sees which element a load takes."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ONE, ZERO, extents, items, join, pack, rewriter, sub
from opkiln.ir.expressions import TRUE, Apply, Checked, Const, Expr, Index, Load, integer, new_index
from opkiln.ir.program import Block, Op
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import each_block, replacing, rewrite


def simplify_subscripts(op: Op) -> Op:
    shapes = Shapes(op)
    change = rewriter(lambda node: _simplified(node, shapes) or node)
    return replace(op, body=each_block(op.body, lambda block: [rewrite(_spelled_out(block, shapes), change)]))


def _spelled_out(block: Block, shapes: Shapes) -> Block:
    """Gives a group of constant sizes, as `keepdims` leaves in a called op, one index for each of its axes."""
    groups: dict[Expr, Expr] = {}
    for index in block.indices:
        sizes = items(shapes.resolve(index.extent))
        if index.vector and all(isinstance(size, Const) for size in sizes):
            groups[index] = join(*(new_index(index.name, size) for size in sizes))
    if not groups:
        return block
    indices = items(join(*(groups.get(index, index) for index in block.indices)))
    return rewrite(block, replacing(groups), (index for index in indices if isinstance(index, Index)))


def _simplified(node: Expr, shapes: Shapes) -> Expr | None:
    match node:
        case Apply(operation="align", operands=(position, shape)):
            return _aligned(position, shape, shapes)
        case Apply(operation="inverse", operands=(order,)) if all(isinstance(item, Const) for item in items(order)):
            wanted = [integer(d) for d in range(len(items(order)))]
            return pack(*(integer(items(order).index(d)) for d in wanted)) if set(wanted) == set(items(order)) else None
        case Apply(operation="lt", operands=(Index() as index, size), is_vector=False) if size.on_host:
            return TRUE if shapes.same(index.extent, size) else None
        case Apply(operation="le", operands=(Const(value=0), Index()), is_vector=False):
            return TRUE
        # The subscript of an axis that may be broadcast, but is as long as the index's own.
        case Apply(operation="mul", operands=(Index() as index, Apply(operation="min", operands=(last, one)))):
            return index if one is ONE and not index.vector and shapes.same(sub(index.extent, ONE), last) else None
        case Apply(operation="inside", operands=(position, shape)) if shapes.spans(position, shape):
            return TRUE
        case Checked(condition=condition, value=value) if condition is TRUE:
            return value
        case Load(tensor=tensor, subscript=subscript, proved=False) if not tensor.optional:
            return replace(node, proved=True) if shapes.spans(subscript, tensor.shape) else None
    return None


def _aligned(position: Expr, shape: Expr, shapes: Shapes) -> Expr | None:
    """A broadcast's subscript, if it is known for each axis whether it is broadcast."""
    parts = items(position)
    for first in range(len(parts)):
        box = extents(join(*parts[first:]))
        if box is not None and shapes.same(box, shape):
            return join(*parts[first:])
    sizes = items(shapes.resolve(shape))
    if len(sizes) > len(parts):
        return None
    aligned: list[Expr] = []
    for part, size in zip(parts[len(parts) - len(sizes) :], sizes, strict=True):
        if isinstance(part, Index) and part.vector == size.vector and shapes.same(part.extent, size):
            aligned.append(part)
        elif size is ONE and not part.vector and not part.loads:
            aligned.append(ZERO)
        else:
            return None
    return join(*aligned)
