"""The edits that several passes make: rewriting blocks, and adding temps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from opkiln.ir.build import convert, join, rebuild, rewriter, widen
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Const, Convert, Expr, Index, Load, Named, Tensor, new_index, walk
from opkiln.ir.program import Block, Default, Define, Op, Repeat, Statement, Store, blocks
from opkiln.ir.types import Scalar, Type, derive


class Draft(Tensor):
    """A temp that holds an output's values, and so must round them as the output does."""


class Statistic(Tensor):
    """A temp with a value for each row of a region. Every key reads it, so it stays in memory as it is laid out."""


class PerHead(Tensor):
    """A temp with a region's gradient of an operand, which a later block sums over the rows that share that operand."""


class Repeated(Tensor):
    """A temp in which a region stores a row's value at every column. One block copies the first to an output."""


class Temps:
    """Makes temps whose names are new to an op."""

    def __init__(self, op: Op) -> None:
        stored = (store.tensor for block in blocks(op.body) for store in block.stores)
        self._taken = {each.name for each in (*op.parameters, *op.outputs, *stored)}
        self._taken |= {step.symbol.name for step in op.steps if isinstance(step, Define | Default)}

    def new(self, stem: str, type_: Type, shape: Expr, kind: type[Tensor] = Tensor) -> Tensor:
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return kind(name, type_, shape, "temp")

    def compute(
        self, stem: str, indices: Sequence[Index], value: Expr, when: Expr = TRUE, shape: Expr | None = None
    ) -> tuple[Tensor, Block]:
        """A temp that holds a wide value exactly, and the block that fills it."""
        temp = self.new(stem, stored_type(value.type), shape or join(*(index.extent for index in indices)))
        return temp, Block(tuple(indices), (Store(temp, join(*indices), convert(value, temp.type)),), when)


def stored_type(wide: Type) -> Type:
    """The type of a temp that holds such values exactly."""
    return derive(_storable, wide)


def _storable(wide: Scalar) -> Scalar:
    return {Scalar.INT: Scalar.I64, Scalar.TRUTH: Scalar.BOOL}.get(wide, wide)


def recall(temp: Tensor, subscript: Expr, type_: Type, proved: bool) -> Expr:
    """An element of a temp that `Temps.compute` made for values of `type_`."""
    return convert(widen(Load(temp.type, temp, subscript, proved)), type_)


def name_of(node: Expr, block: Block, otherwise: str) -> str:
    """The name of the first `let` that a node is part of."""
    parts = (part for store in block.stores for part in (store.subscript, store.value))
    lets = (each for each in walk(*parts) if isinstance(each, Named))
    return next((let.name for let in lets if node in (let.value, *let.value.children)), otherwise)


def is_literal_zero(node: Expr) -> bool:
    node = bare(node)
    return is_literal_zero(node.value) if isinstance(node, Convert) else isinstance(node, Const) and node.value == 0


def zero(type_: Type) -> Expr:
    """A wide zero, for a value that is never used."""
    return FALSE if type_.table == (Scalar.TRUTH,) else Const(type_, 0.0 if type_.always("float") else 0)


def copying(source: Tensor, target: Tensor, when: Expr = TRUE) -> Block:
    position = new_index("p", target.shape)
    return Block((position,), (Store(target, position, Load(source.type, source, position, True)),), when)


def each_block(body: Iterable[Statement], change: Callable[[Block], Iterable[Statement]]) -> tuple[Statement, ...]:
    """`body` with every block, also inside `repeat`, replaced by the statements that `change` gives."""
    changed: list[Statement] = []
    for statement in body:
        if isinstance(statement, Repeat):
            changed.append(replace(statement, body=each_block(statement.body, change)))
        else:
            changed += change(statement)
    return tuple(changed)


def rewrite(block: Block, change: Callable[[Expr], Expr], indices: Iterable[Index] | None = None) -> Block:
    """`block` with its expressions changed. Unless new `indices` are given, `change` may only alter their extents."""
    if indices is None:
        indices = (replace(index, extent=change(index.extent)) for index in block.indices)
    stores = (replace(store, subscript=change(store.subscript), value=change(store.value)) for store in block.stores)
    return Block(tuple(indices), tuple(stores), block.when)


def replacing(values: Mapping[Expr, Expr]) -> Callable[[Expr], Expr]:
    """`substitute` as a function, which does the work for a node only once over all its calls."""
    done = dict(values)

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rebuild(node, visit)
        return done[node]

    return visit


def redirect_loads(block: Block, tensors: Mapping[Tensor, Tensor]) -> Block:
    def redirected(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in tensors:
            return Load(node.type, tensors[node.tensor], node.subscript, node.proved)
        return node

    return rewrite(block, rewriter(redirected))


def redirect_stores(block: Block, tensors: Mapping[Tensor, Tensor]) -> Block:
    stores = (replace(store, tensor=tensors.get(store.tensor, store.tensor)) for store in block.stores)
    return replace(block, stores=tuple(stores))


def unproved(expr: Expr, indices: Iterable[Index] | None = None) -> Expr:
    """`expr` for use where `indices` may leave their ranges, or with None, where nothing that was proved holds."""
    doubted = None if indices is None else set(indices)

    def doubt(node: Expr) -> Expr:
        if isinstance(node, Load) and node.proved and (doubted is None or doubted & node.free):
            return Load(node.type, node.tensor, node.subscript, False)
        return node

    return rewriter(doubt)(expr)


def by_serial(nodes: Iterable[Expr]) -> list[Index]:
    return sorted((node for node in nodes if isinstance(node, Index)), key=lambda index: index.serial)
