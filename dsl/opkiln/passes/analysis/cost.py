"""How much work an expression is, and how large it may grow."""

from __future__ import annotations

from opkiln.ir.expressions import Apply, Const, Expr, Fold, Index, Load, Reduce, Symbol, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import INT

# Fusion builds no block beyond these, so each step of it takes bounded time and stack.
MOST_NODES = 1500
MOST_DEPTH = 100
_MOST_UNROLLED = 120

# In additions.
_DIVISION = 4
_FUNCTION = 10
_DIVISIONS = ("div", "floordiv", "mod", "sqrt", "rsqrt")


def loop_indices(node: Expr) -> tuple[Index, ...]:
    return tuple(bound for bound in node.binds if isinstance(bound, Index))


def is_static(extent: Expr) -> bool:
    leaves = [node for node in walk(extent) if not node.children and not isinstance(node, Apply)]
    return extent.on_host and all(
        isinstance(leaf, Const) or (isinstance(leaf, Symbol) and leaf.static) for leaf in leaves
    )


def is_heavy(node: Expr) -> bool:
    """Whether a node is a reduction over data whose length is not known when its kernel is built."""
    if not isinstance(node, Reduce | Fold) or not node.loads:
        return False
    return not all(is_static(index.extent) for index in loop_indices(node))


def reductions(*exprs: Expr) -> list[Expr]:
    """The reductions that a device runs, heavy or not, inner ones first."""
    return [node for node in walk(*exprs) if isinstance(node, Reduce | Fold) and not node.on_host]


def contractions(*exprs: Expr) -> list[Expr]:
    """The heavy sums that read two tensors, each of them again for every row or column of the other."""
    found: list[Expr] = []
    for node in reductions(*exprs):
        if isinstance(node, Reduce) and node.kind == "sum" and is_heavy(node):
            operands = [load for load in walk(node.term) if isinstance(load, Load) and load.free & set(node.indices)]
            outer = [load.free & node.free for load in operands]
            if any(a - b and b - a for a in outer for b in outer):
                found.append(node)
    return found


def work(*exprs: Expr) -> int:
    """Roughly how many additions it takes to evaluate expressions once, loops aside."""
    return sum(_own_work(node) for node in walk(*exprs) if not node.on_host)


def _own_work(node: Expr) -> int:
    match node:
        case Load():
            return 1
        case Apply(operation="unravel"):
            return 3 * _DIVISION
        case Apply(operation=operation) if operation in _DIVISIONS:
            return _DIVISION
        case Apply(operation="pow", operands=(_, Const(value=2))):
            return 1
        case Apply(operation=operation, operands=operands) if operation in ELEMENTWISE:
            if ELEMENTWISE[operation].ulp > 1:
                return _FUNCTION
            # Sums of indices become strides, and tests of them move to the borders.
            return int(node.loads or not (operands[0].type == INT or operands[0].type.always("bool")))
        case Apply(operation="select", operands=(test, _, _)):
            return int(not test.on_host)
    return 0


def fits(*exprs: Expr) -> bool:
    depth: dict[Expr, int] = {}
    for node in walk(*exprs):
        depth[node] = 1 + max((depth[child] for child in node.children), default=0)
    return len(depth) <= MOST_NODES and max(depth.values(), default=0) <= MOST_DEPTH


def is_sum(node: Expr | None) -> bool:
    return isinstance(node, Reduce) and node.kind == "sum"


def unrolls_well(*exprs: Expr) -> bool:
    """Whether a turn with these values is so small that many copies of it build quickly."""
    parts = list(walk(*exprs))
    return len(parts) <= _MOST_UNROLLED and not any(each.binds for each in parts)
