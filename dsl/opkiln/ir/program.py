"""Operators: a signature, what the host works out, and the blocks that a device runs.

Calls of `fn`s and of other ops are already expanded here. A called op's tensors are temps, and its
dimensions and `require`s have joined the caller's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from opkiln.ir.build import items, sub
from opkiln.ir.expressions import TRUE, Expr, Index, Symbol, Tensor
from opkiln.ir.polynomials import collected
from opkiln.ir.types import Type, TypeVariable


@dataclass(frozen=True)
class Range:
    """`in low..high`, half open. The ends are host scalars."""

    low: Expr | None = None
    high: Expr | None = None


@dataclass(frozen=True)
class Axes:
    """One item of a declared shape: a dimension, or a group if `size` is a vector.

    `binds` says that `size` is a symbol which takes its value from here; else the argument must agree
    with it. `pin` is the axis that `N @ axis` names, as written: it may be negative.
    """

    size: Expr
    binds: bool
    pin: Expr | None = None


@dataclass(frozen=True)
class TensorParameter:
    """An input or an `inout` tensor. Its `range` only guides tests. If it is absent, the dimensions it binds are 0."""

    tensor: Tensor
    axes: tuple[Axes, ...]
    range: Range = Range()

    @property
    def name(self) -> str:
        return self.tensor.name


@dataclass(frozen=True)
class ValueParameter:
    """A parameter that is no tensor.

    A `scalar` has the declared `type`, to which its argument is rounded; its symbol has the wide type.
    `length` is that of `int[n]` and `perm[S]`, and None for `int[*]`. The op's steps enforce length,
    range and permutation; they are repeated here so that tests can construct valid calls.
    """

    symbol: Symbol
    kind: Literal["int", "bool", "scalar", "ints", "perm", "choice"]
    type: Type
    default: Expr | None = None
    range: Range = Range()
    length: Expr | None = None
    choices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.symbol.name


Parameter = TensorParameter | ValueParameter


@dataclass(frozen=True)
class Define:
    """Gives a symbol its value. Symbol names are unique in their op."""

    symbol: Symbol
    value: Expr


@dataclass(frozen=True)
class Default:
    """Gives a parameter its default if the call left it out. Every default has one such step."""

    symbol: Symbol
    value: Expr


@dataclass(frozen=True)
class Require:
    """Refuses the call with an `ArgumentError` unless `condition` holds.

    The message is text and host values in turn, and follows "op_name: ". `written` tells a spec's own
    `require` from those that the signature implies.
    """

    condition: Expr
    message: tuple[str | Expr, ...]
    written: bool = False


@dataclass(frozen=True)
class Declare:
    """Fixes an output's shape. `quantization` is its (scale, zero point) unless the call gives its own.

    It is empty if the type is never quantized. A scale of 0 means that there is no default.
    """

    tensor: Tensor
    quantization: tuple[Expr, ...] = ()


Step = Define | Default | Require | Declare


@dataclass(frozen=True)
class Store:
    """`value` has the tensor's stored type.

    No two stores of a block write one element, at whatever values of its indices. The subscript is inside the tensor,
    and each of its items is a sum of host values and multiples of parallel indices. That of an `indirect` store is
    anything else, such as a position that comes from data. Where it is outside the tensor nothing is stored, and a
    `Checked` in the value raises.

    A `scatter`, which only passes make, is different: it raises an element of an i32 temp to `value` if
    that is larger, at any subscript, and does nothing outside the temp.
    """

    tensor: Tensor
    subscript: Expr
    value: Expr
    scatter: bool = False
    indirect: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the subscript holds each parallel index once, alone or plus a host value, and nothing else moves."""
        moving = [item for item in items(self.subscript) if not item.on_host]
        if self.indirect or self.subscript.loads or len(moving) != len(self.subscript.free):
            return False
        return all(len(item.free) == 1 and (item.vector or collected(sub(item, *item.free)).on_host) for item in moving)


@dataclass(frozen=True)
class Block:
    """Stores, for all values of the parallel indices, computed from what the tensors held before.

    The indices' extents are known on the host. The block runs only if the host condition `when` holds.
    """

    indices: tuple[Index, ...]
    stores: tuple[Store, ...]
    when: Expr = TRUE


@dataclass(frozen=True)
class Repeat:
    """Runs `body` with `counter` from 0 up to `count`. To the blocks, the counter is a host value."""

    counter: Symbol
    count: Expr
    body: tuple[Statement, ...]


Statement = Block | Repeat


@dataclass(frozen=True)
class Law:
    """`claim`, a scalar truth, holds after the op and then `steps` and `body` have run, if `when` does.

    The steps and body come from the ops that the law calls.
    """

    name: str
    where: str
    when: Expr
    steps: tuple[Step, ...]
    body: tuple[Statement, ...]
    claim: Expr


@dataclass(frozen=True)
class TensorLiteral:
    """Nested lists. `dtype` is None for a bare list; a quantized literal holds codes."""

    values: object
    dtype: str | None = None
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Example:
    """A call with its outputs, or with a part of the message that it `fails` with.

    An argument is a `TensorLiteral` or a Python value; `dtype`, `out_scale` and `out_zero_point` may be among them.
    """

    where: str
    arguments: tuple[tuple[str, object], ...]
    outputs: tuple[tuple[str, TensorLiteral], ...] = ()
    fails: str | None = None


@dataclass(frozen=True)
class Op:
    """A checked operator. `steps` run in order, on the host, before any statement of `body`."""

    name: str
    doc: str
    # The signature as the spec spells it, on one line, from the op's name to its outputs.
    signature: str
    type_variables: tuple[TypeVariable, ...]
    parameters: tuple[Parameter, ...]
    outputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    body: tuple[Statement, ...]
    laws: tuple[Law, ...] = ()
    examples: tuple[Example, ...] = ()
    # For `<U: number = T>`: the type or variable that U is when neither a tensor nor `dtype=` fixes it.
    type_defaults: tuple[tuple[str, str], ...] = ()
    # By input or output, the types that its spec allows and its package is not to hold.
    left_out: tuple[tuple[str, tuple[str, ...]], ...] = ()
    # `file.op:LINE` for the loop of each index, by its serial, and for the first store to each tensor, by its name.
    places: Mapping[int | str, str] = field(default_factory=dict, compare=False)

    @property
    def inout(self) -> tuple[Tensor, ...]:
        """The parameters that the op updates in place. They are not among its `outputs`."""
        tensors = (each.tensor for each in self.parameters if isinstance(each, TensorParameter))
        return tuple(tensor for tensor in tensors if tensor.role == "inout")


@dataclass(frozen=True)
class Module:
    """A checked spec file: the ops that it defines itself.

    `sources` holds the text of this file and of all that it imports, by module name.
    """

    name: str
    ops: tuple[Op, ...]
    sources: tuple[tuple[str, str], ...]


def blocks(body: tuple[Statement, ...]) -> list[Block]:
    """All blocks in program order, those inside `repeat` too."""
    return [
        block
        for statement in body
        for block in ([statement] if isinstance(statement, Block) else blocks(statement.body))
    ]
