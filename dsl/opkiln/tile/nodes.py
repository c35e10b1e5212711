"""The tile IR's records, arrays, expressions, statements and functions. Make expressions with `opkiln.tile.build`."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from opkiln.ir.types import Scalar, Type
from opkiln.tile.types import TRUTH, Binding, Buffer, Space, Value, Width


@dataclass(frozen=True)
class Record:
    """Nothing changes a record once it is made. A `large` one is passed by its address."""

    name: str
    members: Mapping[str, TileType] = field(compare=False)
    large: bool = field(default=False, compare=False)
    # How many members, at the start, lie in the low bytes of 8.
    slots: int = field(default=0, compare=False)
    # What to say of the record, under the key "", and of its members.
    comments: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Array:
    """Memory that a kernel declares, or a record's member. Its length is known when the kernel is built."""

    item: TileType
    length: Expr
    space: Space = "private"


TileType = Value | Record | Array | Buffer


@dataclass(frozen=True, slots=True)
class Literal:
    """Zero is also a vector, an array or a record of zeros, and a buffer that is not there."""

    type: TileType
    value: bool | int | float | str
    # What the spec calls it, where it is one of a call's own numbers.
    name: str = field(default="", compare=False)


@dataclass(eq=False, slots=True)
class Variable:
    """Printers make names distinct, so `name` is only a wish."""

    name: str
    type: TileType
    # Whether it is assigned after its `Let`. A parameter that is stands for its caller's variable.
    mutable: bool = False
    # Whether its lanes are read or written one by one.
    by_lane: bool = False
    # Whether its name helps a reader, so that it stays even where it is used once.
    named: bool = False


@dataclass(frozen=True, slots=True)
class Option:
    """Known when the kernel is built: a name for its `value`, or else a build option or a compiler's trait."""

    type: Value
    name: str
    value: Expr | None = field(default=None, compare=False)
    comments: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class TypeTest:
    subject: Type
    among: frozenset[Scalar]
    type: Value = TRUTH


@dataclass(frozen=True, slots=True)
class Apply:
    """An operation that every target has: one of `build.BINARY` and `build.UNARY`, as in C, or one of these.

    select      the second operand where the first holds, else the third, which is then all that is evaluated
    cast        C's conversion; `promote` is one that C makes unasked
    bits        the same bits, as another type
    splat       a scalar in every lane
    size        the bytes in one lane of its operand's type; `lowest` and `highest` are that type's ends
    member      the member of a record that `name` names
    item, lane  an element of an array or a buffer, and of a variable that is `by_lane`
    view        the same memory, as items of another type
    make        a record or an array, from its parts in order
    known       whether its operand folds to true. Code must be right either way
    """

    type: TileType
    operation: str
    operands: tuple[Expr, ...]
    name: str = ""


@dataclass(frozen=True, slots=True)
class Call:
    """`types` and `width` are what a generic function's `types.GENERIC` and "like" stand for."""

    type: TileType
    function: Function
    operands: tuple[Expr, ...]
    types: tuple[Type, ...] = ()
    width: Width = "one"


Expr = Literal | Variable | Option | TypeTest | Apply | Call


@dataclass(frozen=True, slots=True)
class Let:
    variable: Variable
    value: Expr | None = None


@dataclass(frozen=True, slots=True)
class Assign:
    """The target is a variable, an `item` or a `lane`."""

    target: Expr
    value: Expr


@dataclass(frozen=True, slots=True)
class Do:
    call: Call


@dataclass(frozen=True, slots=True)
class If:
    """The arm of a `static` one that a build does not take need not compile."""

    condition: Expr
    then: Block
    otherwise: Block = ()
    static: bool = False


Unrolling = typing.Literal["", "UNROLL", "UNROLL_8", "UNROLL_ON_GPU", "UNROLL_TURNS", "UNROLL_4", "NO_UNROLL"]


@dataclass(frozen=True, slots=True)
class Loop:
    """Counts up from `start` while below `stop`."""

    counter: Variable
    start: Expr
    stop: Expr
    step: Expr
    body: Block
    unrolling: Unrolling = ""


@dataclass(frozen=True, slots=True)
class While:
    condition: Expr
    body: Block


@dataclass(frozen=True, slots=True)
class Each:
    """Runs `body` wherever the called function has a `Yield`, which gives the variables their values."""

    call: Call
    variables: tuple[Variable, ...]
    body: Block


@dataclass(frozen=True, slots=True)
class Yield:
    values: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Return:
    """Nothing of its function follows it: it ends the body, or an arm of an `If` that ends the body."""

    value: Expr | None = None


@dataclass(frozen=True, slots=True)
class Barrier:
    """A work-group's members wait for each other, and then see each other's writes to local memory."""


@dataclass(frozen=True, slots=True)
class Comment:
    text: str


Statement = Let | Assign | Do | If | Loop | While | Each | Yield | Return | Barrier | Comment
Block = tuple[Statement, ...]

# primitive   a target's template spells it
# mover       a primitive that only moves bits, so that one copy serves all types of a size
# hook        a frame calls it, and each op has its own
# part        a piece of a kernel, which is written out in place when the kernel is folded
# macro       the same, but generic or with a `Yield`, so that a package has it as a macro
# helper      stays a function, unless it folds to next to nothing
# rare        a helper for a slow path, which would only bloat its callers
Kind = typing.Literal["primitive", "mover", "hook", "part", "macro", "helper", "rare"]


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    kind: Kind
    parameters: tuple[Variable, ...]
    result: TileType | None = None
    body: Block = ()
    yields: tuple[Variable, ...] = ()
    # How many of `types.GENERIC` it has. A generic helper only moves bits, as a mover does.
    generic: int = 0
    comments: tuple[str, ...] = ()
    # Whether it is a spec's `fn`, which stays a function unless it folds to a few lines.
    stays: bool = False

    @property
    def has_body(self) -> bool:
        return self.kind not in ("primitive", "mover", "hook")

    @property
    def follows_width(self) -> bool:
        return any(isinstance(each.type, Value) and each.type.width == "like" for each in self.parameters)


@dataclass(frozen=True, eq=False)
class Kernel:
    """An entry point. Its first parameter is the geometry, and only it declares local memory.

    It calls a `frame`, which all ops share. `hooks` and `types` fill in what the frame leaves open.
    """

    entry: Function
    buffers: Record
    # For each of the entry's buffers, the tensor that a launch passes for it, or the workspace.
    tensors: Mapping[Variable, str]
    # Whether a build names it after its form, as in `add_map_gpu`, and knows its group's size.
    has_forms: bool
    frame: str
    hooks: Mapping[str, Function]
    types: Binding
    # The build options that have one value in all its builds.
    fixed: Mapping[str, int]

    @property
    def geometry(self) -> Record:
        record = self.entry.parameters[0].type
        assert isinstance(record, Record)
        return record


def parts(statement: Statement) -> tuple[tuple[Expr, ...], tuple[Block, ...]]:
    """A statement's own expressions, and its blocks."""
    match statement:
        case Let(value=value) | Return(value=value):
            return () if value is None else (value,), ()
        case Assign():
            return (statement.target, statement.value), ()
        case If():
            return (statement.condition,), (statement.then, statement.otherwise)
        case Loop():
            return (statement.start, statement.stop, statement.step), (statement.body,)
        case While():
            return (statement.condition,), (statement.body,)
        case Do():
            return (statement.call,), ()
        case Each():
            return (statement.call,), (statement.body,)
        case Yield():
            return statement.values, ()
    return (), ()


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    if isinstance(statement, If):
        return replace(statement, then=change(statement.then), otherwise=change(statement.otherwise))
    if isinstance(statement, Loop | While | Each):
        return replace(statement, body=change(statement.body))
    return statement


def replaced(statement: Statement, variable: Variable, value: Expr) -> Statement:
    """With `value` wherever it uses `variable`."""

    def change(node: Expr) -> Expr:
        if isinstance(node, Apply | Call):
            return replace(node, operands=tuple(map(change, node.operands)))
        return value if node is variable else node

    names = ("value", "target", "condition", "start", "stop", "step", "call")
    changed: dict[str, typing.Any] = {name: change(own) for name in names if (own := getattr(statement, name, None))}
    return with_blocks(
        replace(statement, **changed), lambda block: tuple(replaced(each, variable, value) for each in block)
    )


def statements(block: Iterable[Statement]) -> Iterator[Statement]:
    """Those of a block, and of the blocks within it."""
    for statement in block:
        yield statement
        if isinstance(statement, If):
            yield from statements(statement.then + statement.otherwise)
        elif isinstance(statement, Loop | While | Each):
            yield from statements(statement.body)


def walk(*roots: Expr) -> list[Expr]:
    """The roots and all below them, once for each use."""
    found = list(roots)
    for node in found:
        if isinstance(node, Apply | Call):
            found += node.operands
    return found


def expressions(block: Iterable[Statement]) -> list[Expr]:
    return walk(*(root for statement in statements(block) for root in parts(statement)[0]))


def root_of(target: Expr) -> Expr:
    """The variable or buffer that an assignment changes."""
    while isinstance(target, Apply) and target.operation in ("item", "lane", "view"):
        target = target.operands[0]
    return target


def callees(functions: Iterable[Function], passed_over: Callable[[Function], bool]) -> list[Function]:
    """All that these call, directly or not, each after those that it calls itself."""
    found: dict[Function, None] = {}

    def visit(function: Function) -> None:
        for node in expressions(function.body):
            if isinstance(node, Call) and node.function not in found and not passed_over(node.function):
                visit(node.function)
                found[node.function] = None

    for each in functions:
        visit(each)
    return list(found)
