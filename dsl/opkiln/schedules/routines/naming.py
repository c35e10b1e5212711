"""What to call the values of a block that its spec has no name for."""

from __future__ import annotations

from collections.abc import Iterator

from opkiln.ir.expressions import Accumulator, Apply, Const, Convert, Expr, Index, Reduce, Widen, walk
from opkiln.ir.types import INT, TRUTH
from opkiln.schedules.lowering.nodes import Access, Field, Lowered, Option, Quotient

_WORDS = {
    "add": "sum", "sub": "difference", "mul": "product", "div": "ratio", "floordiv": "quotient", "mod": "remainder",
    "neg": "negated", "select": "choice",
}  # fmt: skip
_FARTHEST_SOURCE, _LONGEST_SOURCE = 7, 12


class Naming:
    """A value is named for what it is, after the nearest `let` or tensor that it goes into: `y_product`."""

    def __init__(self, lowered: Lowered) -> None:
        self._names = lowered.names
        self._goal: dict[Expr, str] = {lowered.fault: "fault"}
        self._goal |= {part: write.place.tensor.name for write in lowered.writes for part in (write.place, write.value)}
        self._given: dict[Expr, str] = {}
        self._owners: dict[str, Expr] = {}
        self._inner: set[Expr] = set()
        # What some values are to the read or write that they go into.
        self._roles: dict[Expr, str] = {}
        for node in reversed(list(walk(*lowered.roots))):
            if isinstance(node, Access):
                self._roles |= dict.fromkeys(node.terms, f"{node.tensor.name}_index")
                self._roles[node.mask] = f"{node.tensor.name}_inside"
            if isinstance(node, Reduce) and isinstance(node.term, Reduce):
                self._inner.add(node.term)
            own = (
                node.tensor.name if isinstance(node, Access) else self._names.get(node) or self._goal.get(node, "loop")
            )
            for child in node.children:
                self._goal.setdefault(child, own)

    def __call__(self, node: Expr) -> str:
        """A second value of one name is told apart by something that only it comes from: `top_place`, `first_j`."""
        if node not in self._given:
            name = wish = self._wish(node)
            if (other := self._owners.setdefault(wish, node)) is not node:
                is_made_up = wish == f"{self._goal.get(node)}_{_word(node)}"
                theirs, words = set(self._sources(other)), set(wish.split("_"))
                own = (each for each in self._sources(node) if each not in theirs and words.isdisjoint(each.split("_")))
                names = (f"{each}_{_word(node)}" if is_made_up else f"{wish}_{each}" for each in own)
                name = next((each for each in names if self._owners.setdefault(each, node) is node), wish)
            self._given[node] = name
        return self._given[node]

    def _sources(self, node: Expr) -> Iterator[str]:
        """The names of the `let`s, indices, tensors and options that a value is made of, the nearest first."""
        level = [node]
        for _ in range(_FARTHEST_SOURCE):
            for each in level:
                own = each.tensor.name if isinstance(each, Access) else self._names.get(getattr(each, "affine", each))
                if own := own or (each.name if isinstance(each, Index | Option) else None):
                    yield from [own.removesuffix("_at")] * (len(own) <= _LONGEST_SOURCE)
            level = list(dict.fromkeys(child for each in level for child in each.children))
            level = [each for each in level if not isinstance(each, Field)]

    def _wish(self, node: Expr) -> str:
        match node:
            case _ if node in self._names:
                return self._names[node]
            case Accumulator(name=name):
                return name
            case Access(tensor=tensor):
                return f"{tensor.name}_read"
            case Widen(value=Access(tensor=tensor)):
                return f"{tensor.name}_value"
            case Reduce(kind=kind, indices=(index,)) if node in self._inner:
                return f"{index.name}_{kind}"
        returned = self._names.get(("returned", node))
        return self._roles.get(node) or returned or self._bounded(node) or f"{self._goal[node]}_{_word(node)}"

    def of_field(self, node: Field) -> str:
        """For a value that the host computes."""
        tests_bounds = any(getattr(each, "operation", "") in ("inside", "lt") for each in walk(node.host.value))
        word = {TRUTH: "in_bounds" if tests_bounds else "applies", INT: "size"}.get(node.type, "constant")
        return f"{self._goal[node]}_{word}"

    def _bounded(self, node: Expr) -> str | None:
        """A test that ends in `i < n` is named for `i`."""
        match node:
            case Apply(operation="and" | "or", operands=(_, last)):
                return self._bounded(last)
            case Apply(operation="lt", operands=(value, _)) if value.type == INT and not isinstance(value, Const):
                return f"{value.name if isinstance(value, Index) else self(value)}_inside"
        return None


def _word(node: Expr) -> str:
    match node:
        case Apply(operation="add" | "sub") if node.type == INT:
            return "place"
        case _ if node.type == TRUTH:
            return "test"
        case Reduce(kind=kind):
            return kind
        case Apply(operation=operation):
            return _WORDS.get(operation, operation)
        case Convert() | Widen():
            return "converted"
    return "quotient" if isinstance(node, Quotient) else "value"
