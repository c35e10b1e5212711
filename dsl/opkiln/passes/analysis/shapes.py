"""When two shapes are equal, and how a subscript divides among indices."""

from __future__ import annotations

from collections.abc import Sequence

from opkiln.ir.build import EMPTY, ONE, ZERO, add, apply, elements, extents, items, join, rank, rebuild
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Attribute, Comprehension, Const, Convert, Expr, Named
from opkiln.ir.program import Block, Define, Op, Require, Store, TensorParameter
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT


def host_facts(op: Op) -> Prover:
    """A prover that knows an op's `dim`s and `require`s."""
    prover = Prover()
    for step in op.steps:
        if isinstance(step, Define):
            prover.learn_definition(step.symbol, step.value)
        elif isinstance(step, Require):
            prover.learn(step.condition)
    return prover


class Shapes:
    """What an op's signature, `dim`s and `require`s say about its host values."""

    def __init__(self, op: Op) -> None:
        self._meanings: dict[Expr, Expr] = {step.symbol: step.value for step in op.steps if isinstance(step, Define)}
        self._resolved: dict[Expr, Expr] = {}
        self._prover = Prover()
        for parameter in op.parameters:
            if isinstance(parameter, TensorParameter):
                # The signature's own names say more than the slices of a shape that define them.
                for axes in parameter.axes:
                    if axes.binds:
                        self._meanings.pop(axes.size, None)
                if not parameter.tensor.optional and all(axes.binds for axes in parameter.axes):
                    self._meanings[Attribute(INT, parameter.name, "shape")] = parameter.tensor.shape
        for step in op.steps:
            if isinstance(step, Define):
                self.resolve(step.symbol)  # In this order, a long chain of definitions needs no deep recursion.

    def resolve(self, expr: Expr) -> Expr:
        """A form that equal host values are likely to share."""
        if expr not in self._resolved:
            self._resolved[expr] = expr
            if expr in self._meanings:
                self._resolved[expr] = self.resolve(self._meanings[expr])
            else:
                self._resolved[expr] = _normal(rebuild(expr, self.resolve))
        return self._resolved[expr]

    def same(self, a: Expr, b: Expr) -> bool:
        a, b = self.resolve(a), self.resolve(b)
        return a is b or self._prover.same_shape(a, b)

    def spans(self, subscript: Expr, shape: Expr) -> bool:
        """Whether a subscript is made of distinct indices that run over all of `shape`."""
        parts = [bare(part) for part in items(subscript)]
        box = extents(join(*parts))
        return box is not None and len(set(parts)) == len(parts) and self.same(box, shape)

    def whole(self, block: Block, store: Store) -> bool:
        """Whether a store writes every element of its tensor, and is subscripted by the block's indices alone."""
        if store.scatter or set(items(store.subscript)) != set(block.indices):
            return False
        return self.spans(store.subscript, store.tensor.shape)

    def divide(self, vector: Expr, like: Sequence[Expr]) -> list[Expr] | None:
        """`vector` in parts as long as those of `like`, if that cuts none of its items in two."""
        if len(like) == 1 and like[0].vector:
            return [vector]
        rest, parts = list(items(vector)), []
        for model in like:
            lengths = range(len(rest) + 1) if model.vector else [1] if rest and not rest[0].vector else []
            count = next((n for n in lengths if self.same(rank(join(*rest[:n])), rank(join(model)))), None)
            if count is None:
                return None
            parts.append(join(*rest[:count]) if model.vector else rest[0])
            rest = rest[count:]
        return parts if all(self.same(rank(join(item)), ZERO) for item in rest) else None

    def cut(self, vector: Expr, like: Sequence[Expr]) -> list[Expr]:
        """`vector` in parts as long as those of `like`."""
        parts = self.divide(vector, like)
        if parts is not None:
            return parts
        parts = []
        for n, model in enumerate(like):
            start = rank(join(*like[:n]))
            parts.append(
                apply("slice", vector, start, rank(join(*like[: n + 1])))
                if model.vector
                else apply("element", vector, start)
            )
        return parts


def domain(block: Block) -> Expr:
    return join(*(index.extent for index in block.indices))


def _normal(expr: Expr) -> Expr:
    match expr:
        case Named(value=value):
            return value
        case Convert(value=Const(value=bool(flag))) if expr.type == INT:
            return ONE if flag else ZERO
        case Comprehension() if (scalars := elements(expr)) is not None:
            return join(*scalars)
        case Apply(operation="concat"):
            return _rejoined(list(items(expr)))
        case Apply(operation="broadcast", operands=(a, b)):
            return a if _absorbs(a, b) else b if _absorbs(b, a) else expr
        case Apply(operation="slice", operands=(vector, start, stop)):
            return _sliced(vector, start, stop) or expr
    return expr


def _sliced(vector: Expr, start: Expr, stop: Expr) -> Expr | None:
    if Prover().equal(start, stop):
        return EMPTY
    return vector if start is ZERO and Prover().equal(stop, rank(vector)) else None


def _piece(item: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The vector that an item was cut from, and where."""
    match item:
        case Apply(operation="slice", operands=(vector, start, stop)):
            return vector, start, stop
        case Apply(operation="element", operands=(vector, position)):
            return vector, position, add(position, ONE)
    return None


def _rejoined(parts: list[Expr]) -> Expr:
    """Puts `S[:a], S[a], S[a + 1:]` together again. Checking has required that `a` is an axis of `S`."""
    for first in range(len(parts)):
        reached: Expr = ZERO
        source = None
        for last in range(first, len(parts)):
            piece = _piece(parts[last])
            if piece is None or piece[0] is not (source or piece[0]) or not Prover().equal(piece[1], reached):
                break
            source, _, reached = piece
            if Prover().equal(reached, rank(source)):
                return _rejoined([*parts[:first], *items(source), *parts[last + 1 :]])
    return join(*parts)


def _absorbs(a: Expr, b: Expr) -> bool:
    """Whether broadcasting `b` against `a` gives `a`."""
    if isinstance(a, Apply) and a.operation == "broadcast" and any(_absorbs(part, b) for part in a.operands):
        return True
    if isinstance(b, Apply) and b.operation == "broadcast" and all(_absorbs(a, part) for part in b.operands):
        return True
    pairs = list(zip(reversed(items(a)), reversed(items(b)), strict=False))
    return len(pairs) == len(items(b)) and all(p is q or (q is ONE and not p.vector) for p, q in pairs)
