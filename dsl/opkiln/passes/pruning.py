"""Drops the stores and the host definitions that no output depends on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from opkiln.ir.expressions import Expr, Symbol, Tensor, walk
from opkiln.ir.program import Block, Declare, Define, Op, Repeat, Require, Statement, Step, TensorParameter
from opkiln.passes.analysis.access import checks_data, loaded, roots, stored
from opkiln.passes.analysis.conditions import impossible


def drop_dead_stores(op: Op) -> Op:
    return replace(op, body=_live(op.body, {*op.outputs, *op.inout}))


def _live(statements: tuple[Statement, ...], wanted: set[Tensor]) -> tuple[Statement, ...]:
    """The statements that give what is `wanted` after them. What they load is added to it."""
    kept: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, Repeat):
            # A turn also serves the turns after it.
            count = -1
            while count < len(wanted):
                count, body = len(wanted), _live(statement.body, wanted)
            kept += [replace(statement, body=body)] if body else []
        elif not impossible(statement.when):
            stores = tuple(
                store
                for store in statement.stores
                if store.tensor in wanted or checks_data(store.subscript, store.value)
            )
            if not stores:
                continue
            kept.append(replace(statement, stores=stores))
            wanted |= loaded(kept[-1])
    return tuple(reversed(kept))


def drop_dead_definitions(op: Op) -> Op:
    """Laws go too: they speak of the op as it was written."""
    used = _symbols(*_signature(op), *_expressions(op.body))
    steps: list[Step] = []
    for step in reversed(op.steps):
        if not isinstance(step, Define) or step.symbol.name in used:
            steps.append(step)
            used |= _symbols(*_operands(step))
    return replace(op, steps=tuple(reversed(steps)), laws=())


def _symbols(*exprs: Expr | None) -> set[str]:
    return {node.name for node in walk(*filter(None, exprs)) if isinstance(node, Symbol)}


def _operands(step: Step) -> list[Expr]:
    if isinstance(step, Require):
        return [step.condition, *(part for part in step.message if isinstance(part, Expr))]
    return [step.tensor.shape, *step.quantization] if isinstance(step, Declare) else [step.value]


def _signature(op: Op) -> Iterator[Expr | None]:
    for parameter in op.parameters:
        yield from (parameter.range.low, parameter.range.high)
        if isinstance(parameter, TensorParameter):
            yield parameter.tensor.shape
            yield from (part for axes in parameter.axes for part in (axes.size, axes.pin))
        else:
            yield from (parameter.symbol, parameter.default, parameter.length)


def _expressions(statements: tuple[Statement, ...]) -> Iterator[Expr]:
    for statement in statements:
        if isinstance(statement, Block):
            yield from (statement.when, *statement.indices, *roots(statement))
            yield from (tensor.shape for tensor in loaded(statement) | stored(statement))
        else:
            yield statement.count
            yield from _expressions(statement.body)
