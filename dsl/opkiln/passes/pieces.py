"""Turns the stores that fill a temp piece by piece into one store that selects among them."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ZERO, all_of, apply, convert, items, join, rank, select, sub, substitute
from opkiln.ir.expressions import TRUE, Const, Expr, Index, Tensor, new_index
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block, Op, Statement, Store
from opkiln.ir.types import F32, I32
from opkiln.passes.analysis.access import can_raise, checks_data, loaded, roots, stored, writers
from opkiln.passes.analysis.conditions import exclusive
from opkiln.passes.analysis.cost import fits, is_heavy, reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Draft, unproved
from opkiln.passes.outputs import final_copy

# Every element pays for a test of each piece.
_MOST_PIECES = 16


def join_pieces(op: Op) -> Op:
    shapes, body = Shapes(op), list(op.body)
    for tensor, writing in writers(op.body).items():
        if tensor.role != "temp" or not _joinable(tensor, writing) or not all(b in body for b in writing):
            continue
        if len(writing) == 1 and len(writing[0].stores) > 1 and final_copy(tensor, op, shapes):
            continue
        whens = list(dict.fromkeys(block.when for block in writing))
        cases = [[block for block in writing if block.when is when] for when in whens]
        for case in cases if exclusive(*whens) else [writing]:
            if not all(shapes.whole(block, store) for block in case for store in block.stores):
                body = _joined_in(body, case, shapes)
    return replace(op, body=tuple(body))


def _joinable(tensor: Tensor, writing: list[Block]) -> bool:
    stores = [store for block in writing for store in block.stores]
    return (
        len(stores) <= _MOST_PIECES
        and all(store.tensor is tensor and not store.scatter for store in stores)
        and not checks_data(*(store.value for store in stores[:-1]))
        and all(store.is_plain for store in stores)
    )


def _joined_in(body: list[Statement], pieces: list[Block], shapes: Shapes) -> list[Statement]:
    """`body` with one block where the last piece was, unless something in between could tell."""
    if any(is_heavy(node) for piece in pieces for node in reductions(*roots(piece))):
        return body
    places = [n for n, statement in enumerate(body) if statement in pieces]
    pending: frozenset[Tensor] = frozenset()
    for statement in body[places[0] : places[-1] + 1]:
        if stored(pieces[0]) & loaded(statement) or pending & stored(statement):
            return body
        pending |= loaded(statement) if statement in pieces else frozenset()
    joined = _joined(pieces, shapes)
    if not fits(*roots(joined)):
        return body
    return [*(each for each in body[: places[-1]] if each not in pieces), joined, *body[places[-1] + 1 :]]


def _joined(pieces: list[Block], shapes: Shapes) -> Block:
    tensor = pieces[0].stores[0].tensor
    when = pieces[0].when if all(piece.when is pieces[0].when for piece in pieces) else TRUE
    model = max((items(store.subscript) for piece in pieces for store in piece.stores), key=len)
    indices = tuple(
        item if isinstance(item, Index) and shapes.same(item.extent, size) else new_index(_name(item), size)
        for item, size in zip(model, shapes.cut(tensor.shape, model), strict=True)
    )
    value: Expr | None = None
    for piece in pieces:
        for store in piece.stores:
            covers, part = _at(store, join(*indices), shapes)
            if piece.when is not when:
                covers, part = all_of((piece.when, covers)), unproved(part)
            # What no piece covers is never read, so the first piece may stand there too if that is harmless.
            if value is None and not isinstance(tensor, Draft) and (can_raise(part) or reductions(part)):
                value = _filler(tensor)
            value = part if value is None else select(covers, part, value)
    assert value is not None
    return Block(indices, (Store(tensor, join(*indices), value),), when)


def _name(item: Expr) -> str:
    return next((index.name for index in item.free if isinstance(index, Index)), "p")


def _filler(tensor: Tensor) -> Expr:
    quantization = (Const(F32, 1.0), Const(I32, 0)) if tensor.type.ever("quantized") else ()
    return convert(Const(I32, 0), tensor.type, False, quantization)


def _at(store: Store, position: Expr, shapes: Shapes) -> tuple[Expr, Expr]:
    """Whether a store writes the element at `position`, and the value that it writes there."""
    tests: list[Expr] = []
    values: dict[Expr, Expr] = {}
    leaving: list[Index] = []
    parts = items(store.subscript)
    for item, place in zip(parts, shapes.cut(position, parts), strict=True):
        index = next(iter(item.free), None)
        if not isinstance(index, Index):
            tests.append(apply("every", apply("eq", place, item)) if item.vector else apply("eq", place, item))
            continue
        if item is index:
            values[index] = place
        elif index.vector:
            values[index] = sub(place, substitute(item, {index: apply("splat", ZERO, rank(index))}))
        else:
            values[index] = collected(sub(place, substitute(item, {index: ZERO})))
        if not (item is index and isinstance(place, Index) and shapes.same(place.extent, index.extent)):
            tests.append(apply("inside", join(values[index]), join(index.extent)))
            leaving.append(index)
    return all_of(tests), substitute(unproved(store.value, leaving), values)
