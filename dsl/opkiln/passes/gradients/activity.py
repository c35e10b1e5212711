"""Which values vary with the inputs whose gradients are wanted."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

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
        case Apply(operation="bitcast"):
            # The floats whose bits it is made from. A gradient that gets here is refused.
            casts = (each for each in walk(node) if isinstance(each, Apply) and each.operation == "bitcast")
            return tuple(each.operands[0] for each in casts if each.operands[0].type.ever("float"))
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
    sources = {store: {node.tensor for node in reached([store.value]) if isinstance(node, Load)} for store in stores}
    fed, useful, count = set(inputs), set(outputs), -1
    while count < (count := len(fed) + len(useful)):
        fed |= {store.tensor for store in stores if sources[store] & fed}
        useful = useful.union(*(sources[store] for store in stores if store.tensor in useful))
    return fed & useful


def reached(roots: Sequence[Expr]) -> set[Expr]:
    """The nodes that the roots' gradients can get to."""
    found = set(roots)
    for node in reversed(list(walk(*roots))):
        if node in found:
            found.update(smooth_operands(node))
    return found
