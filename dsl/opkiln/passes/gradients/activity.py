"""Which values vary with the inputs whose gradients are wanted."""

from __future__ import annotations

from collections.abc import Container, Iterable

from opkiln.ir.expressions import Apply, Checked, Expr, Load, Named, Reduce, Tensor, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Statement, blocks


class NoDerivative(Exception):
    """The gradient has to pass through `node`, and cannot."""

    def __init__(self, node: Expr, message: str, hint: str) -> None:
        super().__init__(message)
        self.node, self.message, self.hint = node, message, hint


def smooth_operands(node: Expr) -> tuple[Expr, ...]:
    """The children with which a node's value can change gradually."""
    match node:
        case _ if not node.type.ever("float") or isinstance(node, Load):
            return ()
        case Apply(operation=operation, operands=operands) if operation in ELEMENTWISE:
            formulas = ELEMENTWISE[operation].derivative or ("",) * len(operands)
            return tuple(operand for operand, formula in zip(operands, formulas, strict=True) if formula != "0")
        case Reduce(term=inner) | Named(value=inner) | Checked(value=inner):
            return (inner,)
    return node.children


def varying(roots: Iterable[Expr], tensors: set[Tensor], fixed: Container[Expr] = ()) -> set[Expr]:
    """The nodes below the roots that change gradually with the elements of some tensors, if some are held `fixed`."""
    found: set[Expr] = set()
    for node in walk(*roots):
        if node in fixed:
            continue
        if (isinstance(node, Load) and node.tensor in tensors) or not found.isdisjoint(smooth_operands(node)):
            found.add(node)
    return found


def active_tensors(body: tuple[Statement, ...], inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that lie on a path from these inputs to these outputs."""
    stores = [store for block in blocks(body) for store in block.stores]
    sources = {store: _sources(store.value) for store in stores}
    reached, useful, count = set(inputs), set(outputs), -1
    while count < (count := len(reached) + len(useful)):
        reached |= {store.tensor for store in stores if sources[store] & reached}
        useful = useful.union(*(sources[store] for store in stores if store.tensor in useful))
    return reached & useful


def _sources(value: Expr) -> set[Tensor]:
    seen = {value}
    for node in reversed(list(walk(value))):
        if node in seen:
            seen.update(smooth_operands(node))
    return {node.tensor for node in seen if isinstance(node, Load)}
