"""Fusion of blocks that run over the same domain and share reads or work."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import join
from opkiln.ir.expressions import Expr, walk
from opkiln.ir.program import Block, Op, Repeat, Statement
from opkiln.passes.analysis.access import commutes, has_repeat, loaded, roots, stored
from opkiln.passes.analysis.cost import contractions, fits, reductions, work
from opkiln.passes.analysis.shapes import Shapes, domain
from opkiln.passes.editing import PerHead, Statistic, replacing, rewrite
from opkiln.passes.grouping import well_placed
from opkiln.passes.sharing import shared

# How many statements back a block looks for a partner. A bound keeps the pass linear.
_REACH = 16
# A kernel's arguments take a limited number of bytes.
_MOST_TENSORS = 24


def merge_blocks(op: Op) -> Op:
    return replace(op, body=_merged_body(op.body, Shapes(op), windows=not has_repeat(op)))


def _merged_body(statements: tuple[Statement, ...], shapes: Shapes, windows: bool) -> tuple[Statement, ...]:
    body: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Repeat):
            body.append(replace(statement, body=_merged_body(statement.body, shapes, windows)))
            continue
        for n in reversed(range(max(len(body) - _REACH, 0), len(body))):
            earlier, between = body[n], body[n + 1 :]
            if isinstance(earlier, Repeat) or not _compatible(earlier, statement, windows):
                continue
            rises = commutes(statement, between)
            if (rises or commutes(earlier, between)) and (merged := _merged(earlier, statement, shapes, windows)):
                body[n:] = [merged, *between] if rises else [*between, merged]
                break
        else:
            body.append(statement)
    return tuple(body)


def _compatible(a: Block, b: Block, windows: bool) -> bool:
    stores = (*a.stores, *b.stores)
    return (
        a.when is b.when
        and not (stored(a) & (loaded(b) | stored(b)) or stored(b) & loaded(a))
        and not any(store.scatter for store in stores)
        # A window limits the blocks that store outputs, and must not limit a temp.
        and not (windows and len({store.tensor.role for store in stores}) > 1)
        and len(loaded(a) | loaded(b) | stored(a) | stored(b)) <= _MOST_TENSORS
    )


def _merged(a: Block, b: Block, shapes: Shapes, windows: bool) -> Block | None:
    if not shapes.same(domain(a), domain(b)):
        return None
    if (moved := _over(b, a, shapes)) is not None:
        b = moved
    elif (moved := _over(a, b, shapes)) is not None:
        a = moved
    else:
        return None
    common = set(walk(*roots(b)))
    shares = loaded(a) & loaded(b) or work(*(node for node in walk(*roots(a)) if node in common))
    shares = shares or _are_beside_a_region(a, b)
    # Around a `repeat`, maps set up and hand over the parts of its state. Their cost is a build and a launch.
    if not shares and (windows or reductions(*roots(a), *roots(b))):
        return None
    merged = shared(replace(a, stores=(*a.stores, *b.stores)))
    tiled = max(len(contractions(*roots(a))), len(contractions(*roots(b))))
    return (
        merged if len(contractions(*roots(merged))) <= tiled and fits(*roots(merged)) and well_placed(merged) else None
    )


def _are_beside_a_region(a: Block, b: Block) -> bool:
    """What comes before and after a region's gradient is so little that a launch costs more than it does."""
    before = all(isinstance(each, Statistic) for each in stored(a) | stored(b))
    return before or {type(each) for each in loaded(a) | loaded(b)} == {PerHead}


def _over(block: Block, model: Block, shapes: Shapes) -> Block | None:
    """`block` with the indices of `model`, if they make up its own."""
    parts = shapes.divide(join(*model.indices), block.indices)
    if parts is None:
        return None
    values: dict[Expr, Expr] = dict(zip(block.indices, parts, strict=True))
    values[join(*block.indices)] = join(*model.indices)
    return rewrite(block, replacing(values), model.indices)
