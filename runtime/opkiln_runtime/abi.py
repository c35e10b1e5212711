"""What generated packages build on: formats 1 and 2.

Users store generated packages, so everything here keeps its meaning in later releases. Beside
this module, generated code uses only `Op`, `Plan`, `RunOptions` and `package.exports`.

A package is a folder:

    __init__.py        loads an op's module on first use
    manifest.json      format, ops, kernels and build options. Format 1 lists each op's `kernels`. In format 2 an op
                       has `stages`, each with keys of `kernels`; what stands before a key's dot goes after the stage's
                       name. A guard, a form's knobs and an option's values may be keys of `guards`, `knobs` and
                       `choices`, and a long text is a list of its pieces
    _planning.py       the integer helpers that planners call
    _schedules.py      from format 2: the schedules' choices of kernels and knobs, which planners share, and the
                       `DIGESTS` of the prelude and of the files that kernel files include
    prelude.cl         goes before every kernel file
    <module>.py        one per op: its `Definition`, and an `Op` subclass with typed signatures;
                       in format 1 optionally `DIGESTS`, the `package.digest` of each file that it was generated with
    <module>.cl        one per op: its kernels. From format 2, a line `#include "path"` stands for that file's text
    fn_<name>.cl       from format 2: a spec's long function, which the ops that call it include
    frames/<name>.cl   from format 2: the kernels' loops, which ops include
    specs/<name>.op    the specs that it came from, with all they import; in `_specs/` if `specs/` is the user's
    written.json       the files that `opkiln gen` wrote, and so may replace; optionally their digests

A kernel takes its geometry (one struct, by value), then its buffers, then, if its launch lists
`faults`, a `__global uint *` status word and a `uint` token. On fault number n it writes token + n
to the word, unless the word is already set. Tokens are not 0. All launches are one-dimensional.
If those arguments are too large for the device, the host adds `-DGEOMETRY_IN_BUFFER=1` and passes the geometry in a
buffer. A launch that has the option `-DUSES_F64=1` needs `f64`, whatever the call's types are.

A package for GLES has `.glsl` files in place of `.cl`, and its options go after the prelude's first line as
`#define`s. A shader takes its geometry as uniform block 0, and at uniform location 0 an `ivec2`: the number of its
first work-group, and the token. Its storage blocks are its distinct buffers, in order, and then the status word.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

FORMAT = 2

# Stands for the workspace among a launch's buffers; the others go by their tensor's name.
WORKSPACE = "$workspace"


@dataclass(frozen=True)
class Parameter:
    """One argument of an op.

    `type` is a type's name or a type variable's, for a tensor or a scalar. An argument that is not
    `required` reaches the planner as None when it is left out, or is None. `default` is only for display.
    """

    name: str
    kind: Literal["tensor", "int", "bool", "scalar", "ints", "choice"]
    type: str | None = None
    required: bool = True
    choices: tuple[str, ...] = ()
    default: str | None = None
    # Of "ints" whose length is fixed. A lone integer then stands for every element.
    length: int | None = None


class Layout(NamedTuple):
    """A tensor as a planner sees it. Strides and offset count elements from the start of its buffer."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    scale: float = 1.0
    zero_point: int = 0


class Target(NamedTuple):
    """The device as a planner sees it."""

    # Whether to take kernels' GPU forms. On such a target, every buffer starts on a 128-byte boundary.
    gpu: bool
    compute_units: int
    largest_group: int
    local_bytes: int
    # How many floats its vector registers hold.
    lanes: int
    language: Literal["opencl", "gles"] = "opencl"
    # How many loop rounds, in all, the driver lets one work-item run; 0 if it sets no limit.
    loop_rounds: int = 0
    # Whether its kernels can use NVIDIA's `mma.sync` on 16-bit floats and on bytes.
    matrix_units: bool = False
    # Whether they can also use Hopper's `wgmma`, and 226 KB of local memory.
    warp_groups: bool = False
    # Whether one instruction adds the products of four bytes.
    byte_dots: bool = False


class Launch(NamedTuple):
    """One kernel run, of `groups` work-groups of `group_size` items each."""

    name: str
    schedule: str
    # Build options, as `-DNAME=value`. The same options always select the same kernel.
    options: tuple[str, ...]
    groups: int
    group_size: int
    geometry: bytes
    # An absent optional tensor, or an empty one, is passed as a null pointer.
    buffers: tuple[str, ...]
    # The message of each checked read.
    faults: tuple[str, ...] = ()
    # False if the planner has proved that none of them can happen, so no wait need read the status.
    may_fault: bool = False
    # Why each faster kernel was passed over, as (kernel, reason).
    passed_over: tuple[tuple[str, str], ...] = ()


class Call(Protocol):
    """One call, as its planner works through it. Planners are pure: they only talk to this."""

    # The type's name for each type variable.
    types: Mapping[str, str]
    # By parameter name: a `Layout`, int, bool, float, tuple of ints or str; or None if left out.
    # A scalar is already rounded to its type (to f32 for a quantized one).
    arguments: Mapping[str, Any]
    # None while the call is only validated and its outputs inferred. The planner then stops after them.
    target: Target | None

    def refuse(self, message: str) -> NoReturn:
        """Raises the `ArgumentError`, with the op's name before the message."""

    def output(self, name: str, dtype: str, shape: tuple[int, ...], scale: float = 1.0, zero_point: int = 0) -> Layout:
        """Declares the next output, and gives its layout: that of `out`, else contiguous.

        The call's own scale and zero point win over these; a scale of 0 here means that it must have them.
        """

    def window(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The start and extent of the box to write, in an output of this shape."""

    def reserve(self, workspace_bytes: int) -> None:
        """Says how much workspace the launches use. This does not depend on strides, offsets or window."""

    def wants(self, kernel: str, profitable: bool) -> bool:
        """Whether to take a kernel if it can do the job: `profitable`, unless the call is steered."""

    def knob(self, kernel: str, name: str, value: int) -> int:
        """A kernel's tunable setting: `value`, unless the call is steered or tuned."""

    def turns(self, count: int) -> Iterator[int]:
        """The values of a `repeat`'s counter. Each may stand for many, and work as an `int` does for all of those."""

    def packed(self, words: Sequence[int], pack: Callable[[Sequence[int], bool], bytes], word_bytes: int) -> bytes:
        """The geometry of the next launch, whose words may follow such a counter.

        `pack` lays words out after the scalars, or if its flag is false, after as many zeros.
        """

    def launch(self, launch: Launch) -> None:
        """Queues a launch behind the ones before. Planners leave out those with no work."""


@dataclass(frozen=True)
class Definition:
    """All that the runtime knows of an op."""

    format: int
    name: str
    signature: str
    # The types that each variable ranges over.
    type_variables: Mapping[str, Sequence[str]]
    parameters: Sequence[Parameter]
    outputs: Sequence[str]
    planner: Callable[[Call], None]
    # The stem of its kernel file, and of the spec in `specs/` that defines it.
    module: str
    spec: str
    # False if it uses `repeat` or `inout`, and so refuses a partial window.
    windows: bool = True
    # Inputs that `out` may be, element for element, without a copy.
    in_place: Sequence[str] = ()
    # The type or variable that a variable is when neither a tensor nor `dtype=` fixes it.
    type_defaults: Sequence[tuple[str, str]] = ()
    # By input or output, the types that its spec allows and `opkiln gen --type` has left out.
    left_out: Sequence[tuple[str, Sequence[str]]] = ()
    # From format 2: how the `package.digest` of its kernel file and of each of its specs starts.
    digests: Mapping[str, str] | None = None
    # The tensor parameters that it updates in place. Such an op takes no window, and may have no outputs.
    inout: Sequence[str] = ()
    # Whether a fault may leave wrong values in them. Otherwise it only means that some stores were left out.
    faults_spoil: bool = False
