"""The nodes that lowering adds, and what it returns.

A lowered expression has no vectors, names or checked reads, and each reduction has one index. The
block's *outer* indices, which are all but its sweep index, appear only through `Affine`s: the host may
then reorder and merge their axes as the strides allow.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opkiln.host.statements import Guard
from opkiln.ir.expressions import Expr, Index, State, Symbol, Tensor
from opkiln.ir.types import INT


@dataclass(frozen=True)
class Host:
    """A host expression inside a kernel's expression, where walks do not enter."""

    value: Expr


@dataclass(frozen=True)
class Affine:
    """`base + dot(steps, position)`, over the axes of the outer indices. Both are host values."""

    base: Expr
    steps: Expr


@dataclass(frozen=True)
class Limit:
    """`affine >= 0`, for each value of `counter` below `count` if it has one."""

    affine: Affine
    counter: Symbol | None = None
    count: Expr | None = None


class Field(Expr):
    """A host scalar, passed in the geometry."""

    host: Host


class Option(Expr):
    """A host scalar, passed as a build option."""

    name: str
    host: Host


class Lookup(Expr):
    """An element of a host vector of at most `length` elements, or 0."""

    table: Host
    length: int
    position: Expr


class Quotient(Expr):
    """Floor division by a host value, for which the host works out a multiplier."""

    dividend: Expr
    divisor: Host


class Position(Expr):
    """An affine's value where the work-item is."""

    affine: Affine

    @property
    def stands_for(self) -> tuple[Expr, ...]:
        return (self,)


class Given(Expr):
    """A value that the kernel works out itself, and passes to a routine."""

    name: str

    @property
    def stands_for(self) -> tuple[Expr, ...]:
        return (self,)


class Interior(Expr):
    """True where the host has shown that all the block's `limits` hold."""


class InBox(Expr):
    """Whether limits hold that each bound one axis."""

    limits: tuple[Limit, ...]

    @property
    def stands_for(self) -> tuple[Expr, ...]:
        return (self,)


class Access(Expr):
    """The element at `affine + sum(term * factor)` in a tensor's buffer. Unless `mask`, nothing uses its value."""

    tensor: Tensor
    affine: Affine
    terms: tuple[Expr, ...]
    factors: tuple[Expr, ...]
    mask: Expr

    reads_memory = True

    @property
    def position(self) -> Position:
        return Position(INT, self.affine)

    @property
    def stands_for(self) -> tuple[Expr, ...]:
        return (self.position,)


class ColumnSum(Expr):
    """The sum of `term` over all of a block's indices but the last."""

    term: Expr


class OnlyIf(Expr):
    """The value of a store that is made only where the condition holds."""

    value: Expr
    condition: Expr


class Rarely(Expr):
    """A test that seldom holds."""

    test: Expr


class Watch(Expr):
    """The largest value, from 0, that `watched` takes in the course of a fold."""

    index: Index
    states: tuple[State, ...]
    watched: Expr

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.index, *(each.accumulator for each in self.states)


@dataclass(frozen=True)
class Write:
    place: Access
    value: Expr
    scatter: bool


class Addend(Write):
    """Its value goes into a sum that the kernel keeps for each element of a row, on its way to the place."""


@dataclass(frozen=True)
class Lowered:
    """A block, ready to be scheduled."""

    writes: tuple[Write, ...]
    # The loop around the writes, for the parallel index that the block's reductions do not depend on.
    sweep: Index | None
    # An i32: the number of the checked read that fails, counting from 1, or 0.
    fault: Expr
    fault_messages: tuple[str, ...]
    # Whether no read can fail in the interior.
    interior_is_safe: bool
    # The indices of the long loops that a team may share, the sweep among them: one for each extent.
    shared: tuple[Index, ...]
    limits: tuple[Limit, ...]
    # What the lowering took for granted.
    guards: tuple[Guard, ...]
    # What the spec calls a node or an affine. ("returned", node) has the name of the fn that gave it, and
    # ("passed", fn, node) that of the parameter that took it.
    names: Mapping[object, str]
    # The affines of the reads that do not depend on the last outer index, as one of a channel's scale does not.
    broadcast: frozenset[Affine] = frozenset()
    # How far some affines move with the last outer index, if their tensors are contiguous.
    spacings: Mapping[Affine, int] = field(default_factory=dict)
    # The numbers of some writes whose elements take turns in a contiguous tensor, in the order of their addresses.
    interleaved: tuple[tuple[int, ...], ...] = ()

    @property
    def roots(self) -> tuple[Expr, ...]:
        loop = (self.sweep,) if self.sweep else ()
        return (*loop, *(part for write in self.writes for part in (write.place, write.value)), self.fault)
