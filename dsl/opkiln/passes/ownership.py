"""Which parallel indices of some blocks never exchange values, so that one launch can run all the blocks in turn.

Such an index is *owned*: wherever a tensor that the blocks store is used, it stands alone on the same axis. What is
stored for one of its values is then read for no other. A block's other indices are its *inner* ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from opkiln.ir.build import items, join
from opkiln.ir.collectives import Sorted
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Expr, Index, Named, Tensor, new_index, walk
from opkiln.ir.program import Block, Repeat, blocks
from opkiln.passes.analysis.access import counters, loads, mentions, roots, stored
from opkiln.passes.analysis.cost import contractions, is_heavy, reductions
from opkiln.passes.analysis.prefixes import as_scan
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import replacing, rewrite

# The search for owned indices takes quadratic time in the blocks, and a kernel's arguments a limited number of bytes.
_MOST_BLOCKS = 16
_MOST_TENSORS = 24


def sizes(shape: Expr, shapes: Shapes) -> tuple[Expr, ...]:
    """A shape's dimensions and groups."""
    own, resolved = items(shape), items(shapes.resolve(shape))
    return resolved if len(resolved) > len(own) else own


def by_axis(tensor: Tensor, subscript: Expr, shapes: Shapes) -> list[Expr] | None:
    """A subscript's part for each of a tensor's `sizes`."""
    return shapes.divide(subscript, sizes(tensor.shape, shapes))


def ungrouped(block: Block, shapes: Shapes) -> Block:
    """Gives a group index that runs over several dimensions or groups an index for each."""
    groups: dict[Expr, Expr] = {
        index: join(*(new_index(index.name, size) for size in parts))
        for index in block.indices
        if index.vector and (parts := sizes(index.extent, shapes)) and (len(parts) > 1 or not parts[0].vector)
    }
    indices = items(join(*(groups.get(index, index) for index in block.indices)))
    return rewrite(block, replacing(groups), (each for each in indices if isinstance(each, Index))) if groups else block


def uses(block: Block) -> list[tuple[Tensor, Expr]]:
    """The tensor and subscript of each store and load."""
    return [(each.tensor, each.subscript) for each in block.stores] + [(n.tensor, n.subscript) for n in loads(block)]


def owned_indices(body: Sequence[Block], shapes: Shapes) -> list[tuple[Index, ...]]:
    """For each of some `ungrouped` blocks, its owned indices. Those at one position stand for each other."""
    written = frozenset[Tensor]().union(*map(stored, body))
    places = [
        [
            (tensor, list(map(bare, by_axis(tensor, at, shapes) or ())))
            for tensor, at in uses(block)
            if tensor in written
        ]
        for block in body
    ]
    found: list[tuple[Index, ...]] = [()] * len(body)
    for index in body[0].indices:
        if twins := _twins(index, body, places, found, shapes):
            found = [(*earlier, twin) for earlier, twin in zip(found, twins, strict=True)]
    return found


def _twins(
    index: Index,
    body: Sequence[Block],
    places: list[list[tuple[Tensor, list[Expr]]]],
    taken: list[tuple[Index, ...]],
    shapes: Shapes,
) -> list[Index] | None:
    """The index of each block that stands where `index` does in the first."""
    axes: dict[Tensor, int] = {}
    twins: dict[int, Index] = {}
    while waiting := [n for n in range(len(body)) if n not in twins]:
        n = next((n for n in waiting if any(tensor in axes for tensor, _ in places[n])), waiting[0])
        for twin in body[n].indices if n else [index]:
            if twin in taken[n] or twin.vector != index.vector or not shapes.same(twin.extent, index.extent):
                continue
            seen = dict(axes)
            if all(twin in parts and parts[seen.setdefault(at, parts.index(twin))] is twin for at, parts in places[n]):
                axes, twins[n] = seen, twin
                break
        else:
            return None
    return [twins[n] for n in range(len(body))]


def owned_in_one_launch(loop: Repeat, shapes: Shapes) -> list[tuple[Index, ...]] | None:
    """The `owned_indices` of a loop's `ungrouped` blocks, unless these need launches of their own."""
    body, varying = blocks(loop.body), counters((loop,))
    if not 0 < len(body) <= _MOST_BLOCKS or not all(is_plain(block, varying) for block in body):
        return None
    if len({tensor for block in body for tensor, _ in uses(block)}) > _MOST_TENSORS:
        return None
    owned = owned_indices(body, shapes)
    return owned if owned[0] or not any(map(has_long_loop, body)) else None


def is_plain(block: Block, varying: frozenset[Expr]) -> bool:
    """Whether a work-item can run a block as well as a schedule of its own would, given the `varying` counters."""
    if any(store.scatter or store.indirect for store in block.stores) or contractions(*roots(block)):
        return False
    if as_scan(block) or any(isinstance(node, Sorted) for node in walk(*roots(block))):
        return False
    # A kernel can put scalars side by side, but only the host can work out other vectors.
    vectors = (node for node in walk(block.when, *roots(block)) if node.vector and node.on_host)
    return not any(mentions(node, varying) for node in (*block.indices, *filter(_is_computed, vectors)))


def _is_computed(vector: Expr) -> bool:
    return not (isinstance(vector, Named) or (isinstance(vector, Apply) and vector.operation in ("pack", "concat")))


def has_long_loop(block: Block) -> bool:
    return any(map(is_heavy, reductions(*roots(block))))
