"""Declared shapes: matches them to arguments, and works out those of outputs and temps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from opkiln.frontend.semantics import operands
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import MAX_RANK, Cascade, Code, Mistake, counted
from opkiln.frontend.semantics.names import one_line
from opkiln.frontend.semantics.reads import from_end
from opkiln.frontend.semantics.values import Binding
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.expressions import TRUE, Apply, Const, Expr, integer


@dataclass(frozen=True)
class Item:
    """One item of a declared shape."""

    size: tree.Expr
    group: bool = False
    pin: tree.Expr | None = None


def items(node: tree.Type) -> list[Item]:
    found = []
    for axis in node.axes or ():
        match axis:
            case tree.AnyLength():
                raise Mistake(Code.SHAPE, "a group of axes needs a name", "write *S", axis.span)
            case tree.Starred(value=value):
                found.append(Item(value, group=True))
            case tree.Pinned(size=size, axis=pin):
                found.append(Item(size, pin=pin))
            case _:
                found.append(Item(axis))
    if sum(not item.group for item in found) > MAX_RANK:
        raise Mistake(Code.RANK, f"a tensor has at most {MAX_RANK} axes", span=node.span)
    return found


def size_of(cx: Context, item: Item) -> Expr:
    value, span = cx.evaluate(item.size), item.size.span
    if not item.group and isinstance(value, Expr) and value.vector:
        raise Mistake(Code.SHAPE, "this is a group of axes, so it needs a star", f"write *{span.text}", span)
    size = operands.vector(cx, value, span) if item.group else operands.integer(cx, value, span, "a size")
    return operands.on_host(cx, size, span, "a size")


def pattern(node: tree.Type) -> str:
    return f"[{', '.join(one_line(axis.span) for axis in node.axes or ())}]"


def declared(cx: Context, name: str, node: tree.Type) -> Expr:
    """The shape of an output or a temp."""
    sizes = []
    listed = items(node)
    for item in listed:
        with cx.recovering(item.size.span):
            if item.pin is not None:
                raise Mistake(Code.SHAPE, "only an input's axis can be pinned", "drop the @", item.pin.span)
            sizes.append(size_of(cx, item))
    if len(sizes) < len(listed):
        raise Cascade
    shape = operands.spread(build.join(*sizes))
    with operands.at(node.span):
        for size in build.items(shape):
            require_natural(cx, size, f"{name} would have shape ", shape, ", but a size cannot be negative")
        limit_rank(cx, shape, f"{name} would have ")
    return shape


def require_natural(cx: Context, size: Expr, *message: str | Expr) -> None:
    if not cx.facts.natural(size):
        zero = apply("splat", ZERO, build.rank(size)) if size.vector else ZERO
        holds = apply("le", zero, size)
        cx.require(apply("every", holds) if size.vector else holds, *message, last=True)
        if size.vector:
            cx.facts.learn_floor(size)


def limit_rank(cx: Context, shape: Expr, subject: str) -> None:
    rank = build.rank(shape)
    cx.require(apply("le", rank, integer(MAX_RANK)), subject, rank, f" axes, but at most {MAX_RANK} are supported")


@dataclass
class Match:
    """Splits an argument's shape into the items of its declaration."""

    cx: Context
    name: str
    node: tree.Type
    actual: Expr
    # The dimensions that take their values from here, by the position of their item.
    binds: Mapping[int, Binding]
    present: Expr = TRUE

    def __post_init__(self) -> None:
        self.items = items(self.node)
        self.rank = build.rank(self.actual)
        self.pins: dict[int, Expr] = {}

    def split(self) -> None:
        cx = self.cx
        # Pins cut the items into runs, and each run may hold one group whose length is not yet known.
        anchors = [(0, ZERO), *((at, self._pin(at, item.pin)) for at, item in enumerate(self.items) if item.pin)]
        anchors.append((len(self.items), self.rank))
        lengths: dict[int, Expr] = {}
        fits = []
        for (first, start), (last, stop) in pairwise(anchors):
            unknown = [at for at in range(first, last) if self.items[at].group and at in self.binds]
            if len(unknown) > 1:
                hint = "pin an axis between them, as in T[*A, N @ axis, *B]"
                message = "nothing says where one group ends and the next begins"
                raise Mistake(Code.SHAPE, message, hint, self.items[unknown[1]].size.span)
            known = {at: self._length(self.items[at]) for at in range(first, last) if at not in unknown}
            end = reduce(build.add, known.values(), start)
            fits.append(apply("le" if unknown else "eq", end, stop))
            lengths |= known | {at: reduce(build.sub, (start, *known.values()), stop) for at in unknown}
        # A shape that binds nothing is compared as a whole, which covers its rank.
        if self.binds or self.pins or not self.items:
            with cx.assuming(self.present):
                cx.require(cx.facts.unproved(*fits), *self._misfit())
        position: Expr = ZERO
        for at, item in enumerate(self.items):
            position = dict(anchors).get(at, position) if item.pin else position
            following = dict(anchors).get(at + 1) or self._end(at, position, lengths, anchors)
            if at in self.binds:
                self.binds[at].value = self._dimension(item, position, following)
            position = following

    def _end(self, at: int, start: Expr, lengths: dict[int, Expr], anchors: list[tuple[int, Expr]]) -> Expr:
        if not (self.items[at].group and at in self.binds):
            return build.add(start, lengths[at])
        last, stop = next(anchor for anchor in anchors if anchor[0] > at)
        return reduce(build.sub, (lengths[later] for later in range(at + 1, last)), stop)

    def _length(self, item: Item) -> Expr:
        return build.rank(size_of(self.cx, item)) if item.group else ONE

    def _pin(self, at: int, node: tree.Expr) -> Expr:
        cx = self.cx
        axis = operands.on_host(cx, operands.integer(cx, cx.evaluate(node), node.span, "an axis"), node.span, "an axis")
        self.pins[at] = axis
        position = from_end(cx, axis, self.rank)
        simple = not any(
            isinstance(node, Apply) and node.operation == "select" for node in (position, *position.children)
        )
        label = self.items[at].size
        return (
            position
            if simple
            else cx.define(f"{label.text if isinstance(label, tree.Name) else self.name}_axis", position)
        )

    def _misfit(self) -> tuple[str | Expr, ...]:
        needed = counted(sum(not item.group for item in self.items), "axis", "axes")
        has = (f"{self.name} has shape ", self.actual)
        for at, axis in self.pins.items():
            pin = self.items[at].pin
            if isinstance(pin, tree.Name) and len(self.pins) == 1:
                if len(self.items) == 3 and self.items[0].group and self.items[2].group and len(self.binds) == 3:
                    return f"{pin.text} is ", axis, ", but ", *has, ", which has no such axis"
                return *has, f", which does not fit {pattern(self.node)} when {pin.text} is ", axis
        if not any(item.group for item in self.items):
            return *has, f", but must have {needed}: {pattern(self.node)}"
        if not self.pins and all(at in self.binds for at, item in enumerate(self.items) if item.group):
            return *has, f", but must have at least {needed}: {pattern(self.node)}"
        return *has, f", which has the wrong number of axes for {pattern(self.node)}"

    def _dimension(self, item: Item, start: Expr, stop: Expr) -> Expr:
        cx = self.cx
        if self.present is not TRUE:
            start, stop = (end if cx.facts.natural(end) else apply("max", end, ZERO) for end in (start, stop))
        value = apply("slice", self.actual, start, stop) if item.group else apply("element", self.actual, start)
        if cx.inlined and not _cuts(value):
            return value
        name = item.size.text if isinstance(item.size, tree.Name) else f"{self.name}_size"
        symbol = cx.define(name, value, always=True)
        cx.facts.learn_floor(symbol)
        if item.group and self.present is TRUE:
            cx.facts.learn_rank(symbol, build.sub(stop, start))
        return symbol


def _cuts(value: Expr) -> bool:
    """Whether a part of a shape is still an expression that cuts it out."""
    return isinstance(value, Apply) and (
        value.operation == "slice" or (value.operation == "element" and not _fixed(value))
    )


def _fixed(element: Apply) -> bool:
    return isinstance(element.operands[1], Const) and isinstance(build.rank(element.operands[0]), Const)
