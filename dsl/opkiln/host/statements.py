"""The statements of a planner. Beside these it has the `Default`, `Require` and `Declare` steps of its op."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.ir.expressions import Expr, Symbol, Tensor
from opkiln.ir.program import Declare, Default, Require


@dataclass(frozen=True)
class Assign:
    symbol: Symbol
    value: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class For:
    counter: Symbol
    count: Expr
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class StopIfInferring:
    """Ends the planner of a call that has no target."""


@dataclass(frozen=True)
class Place:
    """Lays a temp out in row-major order, from a byte offset in the workspace."""

    tensor: Tensor
    shape: Expr
    byte_offset: Expr


@dataclass(frozen=True)
class Reserve:
    workspace_bytes: Expr


@dataclass(frozen=True)
class Guard:
    """A condition, with what to tell the user when it is false."""

    condition: Expr
    otherwise: str


@dataclass(frozen=True)
class Stage:
    """The planning of one block. It ends at the first `Attempt` that succeeds."""

    number: int
    purpose: str
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Attempt:
    """Runs `body` and ends the stage, if a kernel is `legal` and either `profitable` or steered to.

    The `general` kernel is the last resort, so it is taken whatever its guards and the steering say.
    """

    kernel: str
    general: bool
    legal: tuple[Guard, ...]
    profitable: tuple[Guard, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Enqueue:
    """A launch. `kernel` is its name, to which `_cpu` or `_gpu` is added if it has `forms`.

    Its geometry is `scalars`, 8 bytes each in their own type, and then `words` of `index_bits` each.
    """

    kernel: str
    forms: bool
    schedule: str
    options: tuple[tuple[str, Expr], ...]
    groups: Expr
    group_size: Expr
    index_bits: Expr
    scalars: tuple[Expr, ...]
    words: Expr
    buffers: tuple[str, ...]
    faults: tuple[str, ...]
    may_fault: Expr


Statement = (
    Assign | If | For | StopIfInferring | Place | Reserve | Stage | Attempt | Enqueue | Default | Require | Declare
)
