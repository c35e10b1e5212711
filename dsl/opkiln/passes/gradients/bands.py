"""Takes a block's gradient a band of rows at a time, where it would else keep a value for each pair of two long axes.

Attention's scores are such values. They are computed again for each band, so memory grows with the sum of the axes.
"""

from __future__ import annotations

from opkiln.ir.build import ONE, add, apply, ceildiv, join, mul, sub
from opkiln.ir.expressions import Expr, Index, Load, Symbol, integer, new_index, walk
from opkiln.ir.program import Block, Repeat
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import is_heavy, is_static, reductions
from opkiln.passes.editing import by_serial, rewrite
from opkiln.passes.gradients.binding import assigning, named
from opkiln.passes.gradients.facts import Facts

# A band's temps have about so many elements each, but enough rows to fill the tiles of a matrix product.
_ELEMENTS = integer(1 << 19)
_FEWEST_ROWS = integer(64)


def banded(block: Block, facts: Facts) -> tuple[Repeat, Expr] | None:
    """The block as a loop over bands, and what holds in each turn."""
    own = set(block.indices)
    for node in reductions(*roots(block)):
        inner = node.free - own
        if not (is_heavy(node) and inner and facts.storable(node.free)):
            continue
        # An index that runs along one of the two axes alone is missing from what is read along the other.
        others = [named(load.subscript) for load in walk(node) if isinstance(load, Load) and load.free & inner]
        for row in block.indices:
            is_long = not row.vector and not is_static(row.extent) and not facts.varies(row.extent)
            if is_long and row in named(node) and any(row not in each for each in others):
                return _loop(block, row, by_serial(node.free - {row}), facts)
    return None


def _loop(block: Block, row: Index, others: list[Index], facts: Facts) -> tuple[Repeat, Expr]:
    width = apply("size", join(*(facts.capacity(facts.bound(index.extent) or ONE) for index in others)))
    rows = apply("max", apply("floordiv", _ELEMENTS, apply("max", width, ONE)), _FEWEST_ROWS)
    rows = facts.define("band_rows", rows)
    band = Symbol(INT, facts.temps.new("band", INT, ONE).name)
    first, count = mul(band, rows), ceildiv(row.extent, rows)
    member = new_index(row.name, apply("min", rows, sub(row.extent, first)))
    indices = (member if index is row else index for index in block.indices)
    loop = Repeat(band, count, (rewrite(block, assigning({row: add(member, first)}), indices),))
    facts.add_counters([loop])
    return loop, apply("lt", first, row.extent)
