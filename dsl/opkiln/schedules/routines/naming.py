"""What to call the values of a block that its spec has no name for."""

from __future__ import annotations

from opkiln.ir.expressions import Accumulator, Apply, Convert, Expr, Reduce, Widen, walk
from opkiln.ir.types import TRUTH
from opkiln.schedules.lowering.nodes import Access, Lowered, Quotient

_WORDS = {
    "add": "sum", "sub": "difference", "mul": "product", "div": "ratio", "floordiv": "quotient", "mod": "remainder",
    "neg": "negated", "select": "choice",
}  # fmt: skip


class Naming:
    """A value is named for what it is, after the nearest `let` or tensor that it goes into: `y_product`."""

    def __init__(self, lowered: Lowered) -> None:
        self._names = lowered.names
        self._goal: dict[Expr, str] = {lowered.fault: "fault"}
        self._goal |= {part: write.place.tensor.name for write in lowered.writes for part in (write.place, write.value)}
        for node in reversed(list(walk(*lowered.roots))):
            own = (
                node.tensor.name if isinstance(node, Access) else self._names.get(node) or self._goal.get(node, "loop")
            )
            for child in node.children:
                self._goal.setdefault(child, own)

    def __call__(self, node: Expr) -> str:
        match node:
            case _ if node in self._names:
                return self._names[node]
            case Accumulator(name=name):
                return name
            case Access(tensor=tensor):
                return f"{tensor.name}_read"
            case Widen(value=Access(tensor=tensor)):
                return f"{tensor.name}_value"
        return f"{self._goal[node]}_{_word(node)}"


def _word(node: Expr) -> str:
    match node:
        case _ if node.type == TRUTH:
            return "test"
        case Reduce(kind=kind):
            return kind
        case Apply(operation=operation):
            return _WORDS.get(operation, operation)
        case Convert() | Widen():
            return "converted"
    return "quotient" if isinstance(node, Quotient) else "value"
