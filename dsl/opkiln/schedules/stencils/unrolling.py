"""Writes out a stencil's loops of literal length, so that its taps and their weights are constants."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, reduce

from opkiln.ir import build
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Const, Expr, Index, Named, Passed, Reduce, Returned, integer
from opkiln.ir.program import Block
from opkiln.passes.editing import replacing, rewrite

# No more terms than one level of a blocked sum takes, so that a float sum keeps its bound.
_MOST_TERMS = 64
_OPERATIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}


def without_names(block: Block) -> Block:
    """Keeps only the `let`s of data. The others, and the marks of `fn`s, would stand in the way of folding."""

    def rule(node: Expr) -> Expr:
        return (
            node.value if isinstance(node, Passed | Returned) or (isinstance(node, Named) and not node.loads) else node
        )

    return rewrite(block, build.rewriter(rule))


def unrolled(block: Block) -> Block:
    @cache
    def visit(node: Expr) -> Expr:
        if isinstance(node, Reduce) and node.kind in _OPERATIONS and node.loads and 0 < _count(node) <= _MOST_TERMS:
            cases = list(_cases(node.indices, node.term, node.condition))
            terms = [visit(term) for term, condition in cases if condition is TRUE]
            if terms and all(condition in (TRUE, FALSE) for _, condition in cases):
                return reduce(lambda a, b: build.apply(_OPERATIONS[node.kind], a, b), terms)
        return build.rebuild(node, visit)

    return rewrite(block, visit)


def _count(node: Reduce) -> int:
    sizes = (bare(index.extent) for index in node.indices)
    return reduce(lambda count, size: count * int(size.value) if isinstance(size, Const) else 0, sizes, 1)


def _cases(indices: tuple[Index, ...], term: Expr, condition: Expr) -> Iterator[tuple[Expr, Expr]]:
    if not indices:
        yield term, condition
        return
    size = bare(indices[0].extent)
    assert isinstance(size, Const)
    for value in range(int(size.value)):
        change = replacing({indices[0]: integer(value)})
        yield from _cases(indices[1:], change(term), change(condition))
