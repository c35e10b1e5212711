"""Reads and writes, as the prelude's helpers."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from opkiln.ir.expressions import TRUE, Apply, Const, Expr, Index, walk
from opkiln.ir.types import INT
from opkiln.kernel.geometry import Geometry
from opkiln.kernel.lanes import Lanes
from opkiln.kernel.statements import Branch, Do, Helper, Member, Statement, TypeOperand, splat, varies, word
from opkiln.lowering.nodes import Access, Lowered, Write
from opkiln.lowering.static import to_host


def lane_factor(access: Access, lanes: Lanes) -> Expr | None:
    """The host value by which the address moves from lane to lane of a shared loop, if it moves evenly."""
    moving = [(term, factor) for term, factor in zip(access.terms, access.factors, strict=True) if lanes.vary(term)]
    if lanes.along == "shared" and len(moving) == 1 and isinstance(moving[0][0], Index):
        return to_host(moving[0][1])
    return None


def is_strided(access: Access, lanes: Lanes) -> bool:
    """Whether the lanes' addresses are evenly spaced, so that no gather is needed."""
    if lanes.along == "shared":
        return lane_factor(access, lanes) is not None
    return access.position in lanes.sources and not any(map(lanes.vary, access.terms))


def leading_access(lowered: Lowered, lanes: Lanes) -> Access | None:
    """The access whose addresses decide where a row's whole vectors start."""
    accesses = [node for node in walk(*lowered.roots) if isinstance(node, Access)] if lanes.along == "shared" else []
    return next((each for each in accesses if is_strided(each, lanes) and not each.tensor.optional), None)


class Memory:
    """`value` gives a lowered node's expression, and `counter` the first lane of a loop's index."""

    def __init__(
        self, geometry: Geometry, lanes: Lanes, value: Callable[[Expr], Expr], counter: Callable[[Index], Expr]
    ) -> None:
        self._geometry, self._lanes, self._value, self._counter = geometry, lanes, value, counter

    def read(self, access: Access) -> Expr:
        type_, buffer, mask = access.type, self._buffer(access), self._value(access.mask)
        if self._lanes.along == "listed":
            return self._read_listed(access, mask)
        at, step = self._address(access)
        if not self._lanes.vary(access):
            found = Helper(type_, "ELEMENT", (TypeOperand(type_), buffer, at))
            filler = Helper(type_, "FILLER", (Const(type_, 0),))
            return found if mask is TRUE else Apply(type_, "select", (mask, found, filler))
        typed = TypeOperand(type_, True)
        if step is None:
            return Helper(type_, "GATHER", (typed, buffer, splat(at), splat(mask)), True)
        if mask is TRUE:
            return Helper(type_, "READ", (typed, buffer, at, step), True)
        return Helper(type_, "READ_IF" if varies(mask) else "READ_WHEN", (typed, buffer, at, step, mask), True)

    def _read_listed(self, access: Access, mask: Expr) -> Expr:
        typed, form = TypeOperand(access.type, True), word(self._geometry.forms[access.form])
        if not access.terms:
            return Helper(access.type, "FETCH", (typed, self._buffer(access), form, splat(mask)), True)
        at: Expr = Helper(INT, "LISTED", (form,), True)
        for term, factor in zip(access.terms, access.factors, strict=True):
            at = Apply(INT, "add", (at, Apply(INT, "mul", (self._value(term), self._value(factor)))))
        return Helper(access.type, "GATHER", (typed, self._buffer(access), at, splat(mask)), True)

    def write(self, write: Write) -> Statement:
        place, value = write.place, self._value(write.value)
        at, step = self._address(place)
        if write.scatter:
            return Branch(self._value(place.mask), (Do("RAISE_TO", (self._buffer(place), at, value)),))
        if step is None:
            return Do("SET", (TypeOperand(place.type), self._buffer(place), at, value))
        return Do("WRITE", (TypeOperand(place.type, True), self._buffer(place), at, step, splat(value)))

    def _buffer(self, access: Access) -> Expr:
        return word(self._geometry.buffers[access.tensor])

    def _address(self, access: Access) -> tuple[Expr, Expr | None]:
        """The first lane's address and the step to the next; or all lanes' addresses, and None."""
        form = Member(INT, self._geometry.forms[access.form])
        strided = is_strided(access, self._lanes)
        spread = access.position in self._lanes.sources and not strided
        parts: list[Expr] = [Helper(INT, "AT_LANES" if spread else "AT", (form,), spread)]
        step: Expr | None = Helper(INT, "STEP_OF", (form,)) if strided else None
        for term, factor in zip(access.terms, access.factors, strict=True):
            scale = self._value(factor)
            if strided and isinstance(term, Index) and self._lanes.vary(term):
                count = self._counter(term)
                step = scale = Helper(INT, "STRIDE", (scale,))
            else:
                count = self._value(term)
            parts.append(count if factor is Const(INT, 1) else Apply(INT, "mul", (count, scale)))
        return reduce(lambda a, b: Apply(INT, "add", (a, b)), parts), step
