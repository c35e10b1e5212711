"""Replaces the loads of temps in one block by the values that another block stores there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from opkiln.ir.build import convert, items, join, rebuild, select, substitute, type_test
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Checked, Convert, Expr, Load, Named, Widen, new_index
from opkiln.ir.program import Block
from opkiln.ir.types import CLASSES
from opkiln.passes.analysis.access import loads, roots, stored
from opkiln.passes.analysis.conditions import implies
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.shapes import Shapes, domain
from opkiln.passes.editing import Draft, replacing, rewrite, unproved
from opkiln.passes.moves import narrow_branches


def forward(cases: Sequence[Block], reader: Block, shapes: Shapes, others: Iterable[Block] = ()) -> Block:
    """`reader` without loads of what the `cases` store. They store whole temps, and one of them has run.

    A temp that is read twice, here or by the `others`, is rounded. Else one use could round it on its way through
    another temp, as a maximum does, and meet the other unrounded.
    """
    temps = stored(cases[0])
    reads = Counter(load.tensor for block in (reader, *others) for load in loads(block))

    def stored_value(load: Load) -> Expr:
        subscript = visit(load.subscript)
        values = [_value_at(case, load, subscript, reader, shapes) for case in cases]
        chosen = values[-1]
        for case, value in zip(cases[-2::-1], values[-2::-1], strict=True):
            chosen = select(case.when, value, chosen)
        return chosen

    @cache
    def visit(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in temps:
            return stored_value(node)
        if isinstance(node, Widen) and (load := _source(node.value)) and load.tensor in temps:
            quantization = tuple(map(visit, node.quantization))
            return _widener(quantization, isinstance(load.tensor, Draft) or reads[load.tensor] > 1)(visit(node.value))
        return rebuild(node, visit) if node.loads else node

    return rewrite(reader, visit)


def _source(value: Expr) -> Load | None:
    while isinstance(value, Named | Checked):
        value = value.value
    return value if isinstance(value, Load) else None


def _value_at(case: Block, load: Load, subscript: Expr, reader: Block, shapes: Shapes) -> Expr:
    store = next(store for store in case.stores if store.tensor is load.tensor)
    value = store.value
    if not implies(reader.when, case.when):
        value = unproved(value)
    elif not load.proved:
        value = unproved(value, case.indices)
    indices = items(store.subscript)
    return substitute(value, dict(zip(indices, shapes.cut(subscript, indices), strict=True)))


def _widener(quantization: tuple[Expr, ...], exact: bool) -> Callable[[Expr], Expr]:
    """Reads a stored value as its wide type. Unless `exact`, a float is not rounded on the way."""

    @cache
    def widened(value: Expr) -> Expr:
        wide = value.type.wide
        match value:
            case Checked(condition=condition, value=inner, message=message):
                return Checked(wide, condition, widened(inner), message)
            case Apply(operation="select", operands=(condition, a, b)):
                return select(condition, widened(a), widened(b))
            case Named(name=name, value=inner):
                return Named(wide, name, widened(inner))
            case Convert(value=Widen(value=moved) as source) if moved.type == value.type:
                unchanged = source.quantization == value.quantization == quantization
                return source if unchanged or not value.type.ever("quantized") else Widen(wide, value, quantization)
            case Convert() if narrow_branches(value) is not value:
                return widened(narrow_branches(value))
            case Convert(value=inner) if not exact and not inner.on_host:
                is_float = type_test(value.type, CLASSES["float"])
                return select(is_float, convert(inner, wide), Widen(wide, value, quantization))
        return Widen(wide, value, quantization)

    return widened


def adopt_indices(producer: Block, reader: Block, shapes: Shapes) -> Block:
    """Lets a map over `*S` run over `*A, N, *B`, if that is how the temp that it reads was computed."""
    position, parts = join(*reader.indices), items(producer.stores[0].subscript)
    reads_in_place = any(
        load.tensor is producer.stores[0].tensor and join(*map(bare, items(load.subscript))) is position
        for load in loads(reader)
    )
    if not reads_in_place or shapes.divide(position, parts) is not None or reductions(*roots(reader)):
        return reader
    order = sorted(producer.indices, key=parts.index)
    indices = tuple(new_index(index.name, index.extent) for index in order)
    clean = shapes.divide(join(*indices), reader.indices) is not None
    if not shapes.same(join(*(index.extent for index in indices)), domain(reader)) or not (
        clean or reductions(*roots(producer))
    ):
        return reader
    if any(store.subscript is not position for store in reader.stores):
        return reader
    values: dict[Expr, Expr] = dict(zip(reader.indices, shapes.cut(join(*indices), reader.indices), strict=True))
    return rewrite(reader, replacing(values | {position: join(*indices)}), indices)
