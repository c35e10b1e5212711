"""The syntax tree: what a spec says, before any name has a meaning.

Nodes compare by structure and ignore their spans. Parentheses that only group leave no node.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from opkiln.diagnostics import Diagnostic, Source, Span


@dataclass(frozen=True, slots=True)
class Node:
    span: Span = field(compare=False, repr=False)


# Expressions


@dataclass(frozen=True, slots=True)
class Name(Node):
    """A use or a definition of a name. `true`, `false`, `inf`, `nan`, `pi` and the types are plain names."""

    text: str


@dataclass(frozen=True, slots=True)
class Integer(Node):
    """Never negative: `-1` is a `Unary`."""

    value: int


@dataclass(frozen=True, slots=True)
class Float(Node):
    value: float


@dataclass(frozen=True, slots=True)
class String(Node):
    value: str


@dataclass(frozen=True, slots=True)
class Unary(Node):
    """`-`, `+`, `~` or `not`."""

    operator: str
    operand: Expr


@dataclass(frozen=True, slots=True)
class Binary(Node):
    """`+ - * / // % ** << >> & | ^ ?? and or`. Only `**` and `??` group to the right."""

    operator: str
    left: Expr
    right: Expr


@dataclass(frozen=True, slots=True)
class Compare(Node):
    """A chain of `== != < <= > >= ~=`, with one more operand than operators."""

    operators: tuple[str, ...]
    operands: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class TypeTest(Node):
    """`T is integer | quantized`. `T is not float` is a `not` around one."""

    subject: Expr
    choices: tuple[Name, ...]


@dataclass(frozen=True, slots=True)
class Conditional(Node):
    """`then if condition else otherwise`."""

    condition: Expr
    then: Expr
    otherwise: Expr


@dataclass(frozen=True, slots=True)
class Keyword(Node):
    """`name = value`, in a call or an example."""

    name: Name
    value: Expr


@dataclass(frozen=True, slots=True)
class Call(Node):
    """`function` is a `Name`, or any other expression, as in `wide(T)(x)`."""

    function: Expr
    arguments: tuple[Expr, ...]
    keywords: tuple[Keyword, ...]


@dataclass(frozen=True, slots=True)
class Range(Node):
    """`low..high by step`. A loop's range has both ends; a parameter's has at least one, and no step."""

    low: Expr | None
    high: Expr | None
    step: Expr | None = None


@dataclass(frozen=True, slots=True)
class Loop(Node):
    """`k in N`, `k in lo..hi` or, when `starred`, `*a in A`."""

    index: Name
    starred: bool
    domain: Expr | Range


@dataclass(frozen=True, slots=True)
class Reduction(Node):
    """A call on a generator: `function(element for loops if condition with state = start)`."""

    function: Name
    element: Expr
    loops: tuple[Loop, ...]
    condition: Expr | None
    state: Let | None


@dataclass(frozen=True, slots=True)
class Comprehension(Node):
    """`[element for loops if condition]`."""

    element: Expr
    loops: tuple[Loop, ...]
    condition: Expr | None


@dataclass(frozen=True, slots=True)
class Starred(Node):
    """`*value`, in a subscript, a shape, a tuple or a list."""

    value: Expr


@dataclass(frozen=True, slots=True)
class Tuple(Node):
    """`()`, `(a,)`, `(a, *S)`, or the `a, b` after `return` or `let ... =`."""

    items: tuple[Expr | Starred, ...]


@dataclass(frozen=True, slots=True)
class List(Node):
    items: tuple[Expr | Starred, ...]


@dataclass(frozen=True, slots=True)
class Slice(Node):
    """`start:stop:step`, in a subscript."""

    start: Expr | None
    stop: Expr | None
    step: Expr | None = None


@dataclass(frozen=True, slots=True)
class Subscript(Node):
    """`value[indices]`; `x[]` has none."""

    value: Expr
    indices: tuple[Expr | Starred | Slice, ...]


@dataclass(frozen=True, slots=True)
class Attribute(Node):
    """`x.scale`."""

    value: Expr
    name: Name


Expr: TypeAlias = (
    Name
    | Integer
    | Float
    | String
    | Unary
    | Binary
    | Compare
    | TypeTest
    | Conditional
    | Call
    | Reduction
    | Comprehension
    | Tuple
    | List
    | Subscript
    | Attribute
)


# Types


@dataclass(frozen=True, slots=True)
class Pinned(Node):
    """`N @ axis`, in a shape."""

    size: Expr
    axis: Expr


@dataclass(frozen=True, slots=True)
class AnyLength(Node):
    """The bare star of `int[*]`."""


Axis: TypeAlias = Expr | Starred | Pinned | AnyLength


@dataclass(frozen=True, slots=True)
class Type(Node):
    """`int`, `T[N, C]?`, `wide(T)[N]`, `perm[S]` or `"a" | "b"`.

    `choices` are the parts between bars; most types have one. `axes` is `None` without brackets, and empty in `T[]`.
    """

    choices: tuple[Name | String | Call, ...]
    axes: tuple[Axis, ...] | None = None
    optional: bool = False


@dataclass(frozen=True, slots=True)
class TypeVariable(Node):
    """`U: float | quantized = T`. The default is a `Name`, or a `Call` such as `wide(T)`."""

    name: Name
    bound: Type
    default: Expr | None


@dataclass(frozen=True, slots=True)
class Parameter(Node):
    """`const name: type in range = default`. Only a `fn`'s may lack a type; an output has just a name and a type."""

    name: Name
    type: Type | None
    const: bool = False
    range: Range | None = None
    default: Expr | None = None
    # Whether `inout` stands in the place of `const`.
    inout: bool = False


# Statements. The grammar lets any of them stand in any body; the checker says where each belongs.


@dataclass(frozen=True, slots=True)
class Let(Node):
    names: tuple[Name, ...]
    value: Expr


@dataclass(frozen=True, slots=True)
class Dim(Node):
    """`dim N = value` or, when `starred`, `dim *P = value`."""

    name: Name
    starred: bool
    value: Expr


@dataclass(frozen=True, slots=True)
class Require(Node):
    condition: Expr
    message: String | None


@dataclass(frozen=True, slots=True)
class Temp(Node):
    name: Name
    type: Type


@dataclass(frozen=True, slots=True)
class Assign(Node):
    """`y = e`, `y[i] = e`, `y.scale = e`, `code(y[i]) = e` or `a, b = e`. A call on its own has no targets."""

    targets: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, slots=True)
class For(Node):
    loops: tuple[Loop, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Repeat(Node):
    """`repeat loop while condition { body }`."""

    loop: Loop
    condition: Expr | None
    body: tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class If(Node):
    """`else if` is an `otherwise` that holds one `If`."""

    condition: Expr
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Return(Node):
    value: Expr


@dataclass(frozen=True, slots=True)
class Law(Node):
    """`law "name" if condition: claim`."""

    name: String
    condition: Expr | None
    claim: Expr


@dataclass(frozen=True, slots=True)
class Example(Node):
    """`example (arguments) -> (outputs)`, or `example (arguments) fails "text"` with no outputs."""

    arguments: tuple[Keyword, ...]
    outputs: tuple[Keyword, ...]
    fails: String | None


Statement: TypeAlias = Let | Dim | Require | Temp | Assign | For | Repeat | If | Return | Law | Example


# Items. `doc` is the comment right above, without its `#` marks; it is empty if there is none.


@dataclass(frozen=True, slots=True)
class Import(Node):
    name: Name


@dataclass(frozen=True, slots=True)
class TypeDef(Node):
    name: Name
    type: Type
    doc: str = ""


@dataclass(frozen=True, slots=True)
class FnDef(Node):
    """The body of `fn f(v) = e` is one `Return`."""

    name: Name
    parameters: tuple[Parameter, ...]
    body: tuple[Statement, ...]
    doc: str = ""


@dataclass(frozen=True, slots=True)
class OpDef(Node):
    name: Name
    type_variables: tuple[TypeVariable, ...]
    parameters: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    body: tuple[Statement, ...]
    doc: str = ""


@dataclass(frozen=True, slots=True)
class GradDef(Node):
    """`op g = grad(f)`, or `op g = saving(f)`."""

    name: Name
    value: Expr
    doc: str = ""


Item: TypeAlias = Import | TypeDef | FnDef | OpDef | GradDef


@dataclass(frozen=True, slots=True)
class File:
    """A parsed spec. `items` holds those without a syntax error.

    `broken` names the others, so that a use of one need not be reported as a second error.
    """

    source: Source = field(compare=False)
    items: tuple[Item, ...]
    broken: frozenset[str] = frozenset()
    diagnostics: tuple[Diagnostic, ...] = ()


def children(node: Node) -> Iterator[Node]:
    """The nodes directly inside `node`."""
    for name in node.__dataclass_fields__:
        value = getattr(node, name)
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, Node):
                yield part


def walk(node: Node) -> Iterator[Node]:
    """`node` and every node inside it, parents first."""
    pending = [node]
    while pending:
        yield (current := pending.pop())
        pending.extend(reversed(list(children(current))))
