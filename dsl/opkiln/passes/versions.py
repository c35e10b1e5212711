"""Gives each overwriting of a temp a temp of its own, so that fusion sees one definition of each."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import all_of, any_of
from opkiln.ir.expressions import FALSE, TRUE, Expr, Tensor
from opkiln.ir.program import Op, Repeat, Statement
from opkiln.passes.analysis.access import loaded, stored, writers
from opkiln.passes.analysis.conditions import exclusive, implies, negate
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Temps, copying, each_block, redirect_loads, redirect_stores


def number_versions(op: Op) -> Op:
    overwritten, temps = _overwritten(op), Temps(op)
    current: dict[Tensor, Tensor] = {}
    # The condition under which each tensor's current version has been written.
    written: dict[Tensor, Expr] = {}
    body: list[Statement] = []
    for original in op.body:
        statement = original
        if loaded(statement) & overwritten:
            (statement,) = each_block([statement], lambda block: [redirect_loads(block, current)])
        if isinstance(statement, Repeat):
            body.append(statement)
            continue
        for tensor in (store.tensor for store in statement.stores if store.tensor in overwritten):
            before = written.get(tensor, FALSE)
            if not exclusive(before, statement.when):
                old = current.get(tensor, tensor)
                current[tensor] = temps.new(tensor.name, tensor.type, tensor.shape, type(tensor))
                if not implies(before, statement.when):
                    body.append(copying(old, current[tensor], all_of((before, negate(statement.when)))))
            after = any_of((before, statement.when))
            written[tensor] = TRUE if implies(TRUE, after) else after
        body.append(redirect_stores(statement, current))
    return replace(op, body=tuple(body))


def _overwritten(op: Op) -> frozenset[Tensor]:
    """The temps that are stored several times, each time whole and outside any `repeat`."""
    shapes = Shapes(op)
    looped = frozenset[Tensor]().union(*(stored(each) for each in op.body if isinstance(each, Repeat)))
    found = set()
    for tensor, writing in writers(op.body).items():
        stores = [(block, store) for block in writing for store in block.stores if store.tensor is tensor]
        if tensor.role == "temp" and 1 < len(writing) == len(stores) and all(shapes.whole(*each) for each in stores):
            found.add(tensor)
    return frozenset(found - looped)
