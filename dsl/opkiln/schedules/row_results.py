"""Lets a region write what it has for each row, such as a saved maximum, without a temp and a launch to pick it out."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ZERO, apply, items, join
from opkiln.ir.expressions import Apply, Load
from opkiln.ir.program import Block, Op, Statement, Store, blocks
from opkiln.passes.analysis.access import loaded, writers
from opkiln.passes.analysis.conditions import negate
from opkiln.passes.analysis.one_pass import one_pass
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Repeated
from opkiln.schedules.lowering.nodes import OnlyIf


def write_rows_directly(op: Op) -> Op:
    for temp in [each for each in writers(op.body) if isinstance(each, Repeated)]:
        pair = (*writers(op.body)[temp], *(each for each in blocks(op.body) if temp in loaded(each)))
        if len(pair) == 2 and (changed := _directly(*pair, Shapes(op))):
            op = replace(op, body=tuple(changed.get(each, each) for each in op.body))
    return op


def _directly(region: Block, reader: Block, shapes: Shapes) -> dict[Statement, Statement]:
    """The region's first column stores the reader's output. The reader is left for calls with no columns."""
    final, found = reader.stores[0], one_pass(region, shapes)
    match final.value:
        case Apply(operation="select", operands=(has_columns, Load() as read, none)) if found and not reader.stores[1:]:
            (own,) = (each for each in region.stores if each.tensor is read.tensor)
            rows = join(*(each for each in items(own.subscript) if each is not found.column))
            direct = Store(final.tensor, rows, OnlyIf(own.value.type, own.value, apply("eq", found.column, ZERO)))
            return {
                region: replace(region, stores=(*(each for each in region.stores if each is not own), direct)),
                reader: replace(reader, stores=(replace(final, value=none),), when=negate(has_columns)),
            }
    return {}
