"""Reads the tile language, in which frames and the functions that they share are written.

It has Python's syntax. docs/tile.md says what it means.
"""

from __future__ import annotations

import ast
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TypeVar, get_args

from opkiln.ir import types as ir
from opkiln.tile import build, nodes, types
from opkiln.tile.build import TileError
from opkiln.tile.nodes import (
    Apply,
    Array,
    Block,
    Call,
    Expr,
    Function,
    Literal,
    Option,
    Record,
    Statement,
    TileType,
    Variable,
)
from opkiln.tile.types import GENERIC, I32, INDEX, OFFSET, TRUTH, Buffer, Value

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "div", ast.Mod: "mod", ast.LShift: "shl",
    ast.RShift: "shr", ast.BitAnd: "bit_and", ast.BitOr: "bit_or", ast.BitXor: "bit_xor", ast.Invert: "bit_not",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Div: "div", ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "neg",
}  # fmt: skip
_LOOPS: dict[str, nodes.Unrolling] = {
    "range": "", "unrolled": "UNROLL", "by_fours": "UNROLL_4", "by_eights": "UNROLL_8", "rolled": "NO_UNROLL",
    "by_turns": "UNROLL_TURNS",
    "unrolled_on_gpu": "UNROLL_ON_GPU",
}  # fmt: skip
_TYPES: dict[str, TileType] = {
    **{name: Value(ir.fixed(scalar)) for name, scalar in ir.BY_NAME.items()},
    "ix": INDEX,
    "truth": TRUTH,
    "Offset": Value(OFFSET),
    "T": Value(GENERIC[0]),
    "U": Value(GENERIC[1]),
}
_WIDTHS: dict[str, types.Width] = {"lanes": "many", "like": "like"}
_BUFFERS: dict[str, tuple[types.Space, bool]] = {
    "source": ("global", False),
    "buffer": ("global", True),
    "local": ("local", True),
    "private": ("private", True),
}

_Kind = TypeVar("_Kind")
Definition = Function | Record | Option | Literal | Value


class Module:
    """The definitions of one rendered template, each read when it is first asked for.

    It also sees those of `outer`. Options that are `fixed` become literals. Unless the kernels are `to_fold`,
    nothing is `known`.
    """

    def __init__(self, name: str, text: str, outer: Module | None, fixed: Mapping[str, int], to_fold: bool) -> None:
        self.name, self.outer, self.fixed, self.to_fold = name, outer, fixed, to_fold
        self._lines = text.split("\n")
        # Comments go into the kernels, so they become statements.
        spoken = re.sub(r"(?m)^( *)# ?(.*)$", lambda match: match[1] + repr(match[2]), text)
        try:
            tree = ast.parse(spoken)
        except SyntaxError as error:
            raise TileError(f"the template {name} is not well formed: {error.msg} in: {error.text}") from None
        self._trees = {_defined(node): (node, comments) for node, comments in _commented(tree.body)}
        if taken := [each for each in self._trees if outer and outer.owner(each)]:
            raise TileError(f"the template {name} defines {taken[0]} again")
        self._read: dict[str, Definition] = {}

    @property
    def names(self) -> list[str]:
        """Its own, in order."""
        return list(self._trees)

    @property
    def declared(self) -> list[str]:
        """Those of them that are no functions."""
        return [name for name, (node, _) in self._trees.items() if not isinstance(node, ast.FunctionDef)]

    def is_generic(self, name: str) -> bool:
        """Whether a name is that of a macro or a generic function, and so never stands in a kernel as it is."""
        owner = self.owner(name)
        node = owner._trees[name][0] if owner else None
        return isinstance(node, ast.FunctionDef) and (_generics(node) > 0 or _kind(node) == "macro")

    def owner(self, name: str) -> Module | None:
        return self if name in self._trees else self.outer.owner(name) if self.outer else None

    def __getitem__(self, name: str) -> Definition:
        owner = self.owner(name)
        if owner is None:
            raise TileError(f"{name} is not defined")
        if name not in owner._read:
            owner._read[name] = _Reader(owner).definition(*owner._trees[name])
        return owner._read[name]

    def function(self, name: str) -> Function:
        return _expect(self[name], Function)

    def record(self, name: str) -> Record:
        return _expect(self[name], Record)

    def value(self, name: str) -> Expr:
        found = self[name]
        return found if isinstance(found, Literal) else _expect(found, Option)

    def call(self, name: str, *operands: Expr) -> Call:
        return build.call(self.function(name), *operands)

    @contextmanager
    def blaming(self, node: ast.stmt) -> Iterator[None]:
        try:
            yield
        except TileError as error:
            if str(error).startswith("the template "):
                raise
            raise TileError(f"the template {self.name}: {error}, in: {self._lines[node.lineno - 1].strip()}") from None


def _expect(found: object, kind: type[_Kind]) -> _Kind:
    if not isinstance(found, kind):
        raise TileError(f"a {kind.__name__.lower()} is needed, not a {type(found).__name__.lower()}")
    return found


def _comment(node: ast.stmt) -> str | None:
    value = getattr(node, "value", None) if isinstance(node, ast.Expr) else None
    return value.value if isinstance(value, ast.Constant) and isinstance(value.value, str) else None


def _commented(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, tuple[str, ...]]]:
    """Each statement, with the comments right above it."""
    comments: list[str] = []
    last = 0
    for node in body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        comments = comments if first == last + 1 else []
        last = node.end_lineno or first
        if (text := _comment(node)) is None:
            yield node, tuple(comments)
        comments = [] if text is None else [*comments, text]


def _defined(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    raise TileError(f"this defines nothing: {ast.unparse(node)}")


def _kind(node: ast.FunctionDef) -> str:
    return next((ast.unparse(each) for each in node.decorator_list), "helper")


def _generics(node: ast.FunctionDef) -> int:
    annotations = filter(None, (node.returns, *(each.annotation for each in node.args.args)))
    return len({"T", "U"} & {each.id for part in annotations for each in ast.walk(part) if isinstance(each, ast.Name)})


def _returns(block: Block) -> bool:
    last = block[-1] if block else None
    return isinstance(last, nodes.Return) or (
        isinstance(last, nodes.If) and _returns(last.then) and _returns(last.otherwise)
    )


class _Reader:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._scope: ChainMap[str, Variable] = ChainMap()
        self._result: TileType | None = None
        self._yields: tuple[Variable, ...] = ()

    def definition(self, node: ast.stmt, comments: tuple[str, ...]) -> Definition:
        name = _defined(node)
        with self._module.blaming(node):
            match node:
                case ast.FunctionDef():
                    return self._function(node, comments)
                case ast.ClassDef():
                    found = [(_defined(each), each, said) for each, said in _commented(node.body)]
                    members = {name: self._type(_expect(each, ast.AnnAssign).annotation) for name, each, _ in found}
                    said = {"": comments} | {member: above for member, _, above in found}
                    return Record(name, members, bool(node.bases), comments=said)
                case ast.Assign(value=ast.Call(func=ast.Name(id="placeholder"))):
                    return Value(types.placeholder(name))
                case ast.Assign(value=formula):
                    value = self._value(formula)
                    return Option(build.value_type(value), name, value, comments)
            declared = _expect(node, ast.AnnAssign)
            type_ = _expect(self._type(declared.annotation), Value)
            if name in self._module.fixed:
                return build.coerce(build.integer(self._module.fixed[name]), type_)  # type: ignore[return-value]
            return Option(type_, name, None, comments)

    def _function(self, node: ast.FunctionDef, comments: tuple[str, ...]) -> Function:
        kind = _kind(node)
        if kind not in get_args(nodes.Kind):
            raise TileError(f"@{kind} is no kind of function")
        parameters = tuple(self._parameter(each.arg, _expect(each.annotation, ast.expr)) for each in node.args.args)
        if isinstance(node.returns, ast.Dict):
            names = (str(ast.literal_eval(_expect(key, ast.expr))) for key in node.returns.keys)
            self._yields = tuple(map(Variable, names, map(self._type, node.returns.values)))
        elif node.returns:
            self._result = self._type(node.returns)
        is_declared = ast.unparse(node.body[0]) == "..."
        body = () if is_declared else self._block(node.body)
        if self._result and not is_declared and not _returns(body):
            raise TileError(f"{node.name} does not always return a value")
        return Function(node.name, kind, parameters, self._result, body, self._yields, _generics(node), comments)  # type: ignore[arg-type]

    def _parameter(self, name: str, annotation: ast.expr) -> Variable:
        match annotation:
            case ast.Call(func=ast.Name(id="inout"), args=[inner]):
                self._scope[name] = Variable(name, self._type(inner), mutable=True)
            case _:
                self._scope[name] = Variable(name, self._type(annotation))
        return self._scope[name]

    def _type(self, node: ast.expr) -> TileType:
        match node:
            case ast.Name(id=name):
                found = _TYPES.get(name) or self._module[name]
                return found if isinstance(found, Value) else _expect(found, Record)
            case ast.Subscript(value=item, slice=length):
                return Array(self._type(item), self._value(length))
            case ast.Call(func=ast.Name(id=name), args=[inner]):
                value: Value = _expect(self._type(inner), Value)
                if name in _WIDTHS:
                    return value.at(_WIDTHS[name])
                if name in _BUFFERS:
                    return Buffer(value, *_BUFFERS[name])
                if name == "running":
                    return value.at("running")
                if name == "unsigned":
                    return Value(ir.derive(types.unsigned, value.scalar), value.width)
                if name == "wide":
                    return Value(value.scalar.wide, value.width)
        raise TileError(f"{ast.unparse(node)} is no type")

    def _is_type(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call):
            return ast.unparse(node.func) in (*_WIDTHS, "unsigned")
        name = ast.unparse(node)
        return name in _TYPES or bool(self._module.owner(name) and isinstance(self._module[name], Record | Value))

    def _block(self, body: Sequence[ast.stmt], *variables: Variable) -> Block:
        self._scope = self._scope.new_child({each.name: each for each in variables})
        found: list[Statement] = []
        for number, node in enumerate(body):
            with self._module.blaming(node):
                if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return) and body[number + 1 :]:
                    found += self._if(node, [*node.orelse, *body[number + 1 :]])
                    break
                found += self._statement(node)
        self._scope = self._scope.parents
        return tuple(found)

    def _if(self, node: ast.If, otherwise: Sequence[ast.stmt]) -> Block:
        test = node.test
        static = isinstance(test, ast.Call) and ast.unparse(test.func) == "static"
        condition = build.truth(self._value(test.args[0] if isinstance(test, ast.Call) and static else test))
        if (taken := build.constant(condition)) is not None:
            return self._block(node.body if taken else otherwise)
        return build.branch(condition, self._block(node.body), self._block(otherwise), static)

    def _statement(self, node: ast.stmt) -> Block:
        if (text := _comment(node)) is not None:
            return (nodes.Comment(text),)
        match node:
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=given):
                type_ = self._type(annotation)
                return self._let(name, type_, build.coerce(self._value(given), type_) if given else None)
            case ast.Assign(targets=[ast.Name(id=name)], value=given) if name not in self._scope:
                value = self._value(given)
                return self._let(name, value.type, value)
            case ast.Assign(targets=[target], value=given):
                return self._assign(self._value(target), self._value(given))
            case ast.AugAssign(target=target, op=operator, value=given):
                place = self._value(target)
                return self._assign(place, build.binary(_OPERATORS[type(operator)], place, self._value(given)))
            case ast.If():
                return self._if(node, node.orelse)
            case ast.While(test=test):
                return (nodes.While(build.truth(self._value(test)), self._block(node.body)),)
            case ast.For(iter=ast.Call(func=ast.Name(id=name), args=arguments)) if name in _LOOPS:
                return self._loop(ast.unparse(node.target), _LOOPS[name], list(map(self._value, arguments)), node.body)
            case ast.Return(value=given):
                return (
                    nodes.Return(build.coerce(self._value(given), self._result) if given and self._result else None),
                )
            case ast.Expr(value=ast.Yield(value=ast.Tuple(elts=given))):
                pairs = zip(map(self._value, given), self._yields, strict=True)
                return (nodes.Yield(tuple(build.coerce(value, each.type) for value, each in pairs)),)
            case ast.Expr(value=ast.Call(func=ast.Name(id="barrier"))):
                return (nodes.Barrier(),)
            case ast.Expr(value=ast.Call() as given):
                return (nodes.Do(_expect(self._value(given), Call)),)
            case ast.Pass():
                return ()
        raise TileError("the tile language has no such statement")

    def _let(self, name: str, type_: TileType, value: Expr | None) -> Block:
        self._scope[name] = Variable(name, type_, mutable=value is None or isinstance(type_, Array))
        return (nodes.Let(self._scope[name], value),)

    def _assign(self, target: Expr, value: Expr) -> Block:
        root = nodes.root_of(target)
        if isinstance(root.type, Buffer) and root is not target:
            if not root.type.writable:
                raise TileError("a source cannot be written")
        elif isinstance(root, Variable) and not isinstance(root.type, Record):
            if not root.mutable and self._scope.maps[-1].get(root.name) is root:
                raise TileError(f"the parameter {root.name} is not inout")
            root.mutable = True
        else:
            raise TileError("this cannot be assigned")
        return (nodes.Assign(target, build.coerce(value, target.type)),)

    def _loop(self, name: str, unrolling: nodes.Unrolling, ends: list[Expr], body: Sequence[ast.stmt]) -> Block:
        ends = [build.integer(0), *ends] if len(ends) == 1 else ends
        ends = [*ends, build.integer(1)][:3]
        counter = Variable(name, build.common(*ends))
        start, stop, step = (build.coerce(each, counter.type) for each in ends)
        return (nodes.Loop(counter, start, stop, step, self._block(body, counter), unrolling),)

    def _value(self, node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=bool(value) | int(value)):
                return Literal(TRUTH if isinstance(value, bool) else I32, value)
            case ast.Name(id=name):
                return self._scope.get(name) or self._module.value(name)
            case ast.Attribute(value=record, attr=name):
                return build.member(self._value(record), name)
            case ast.Subscript(value=whole, slice=position):
                return build.item(self._value(whole), self._value(position))
            case ast.UnaryOp(op=operator, operand=operand):
                return build.unary(_OPERATORS[type(operator)], self._value(operand))
            case ast.BinOp(left=a, op=operator, right=b) | ast.Compare(left=a, ops=[operator], comparators=[b]):
                if type(operator) in _OPERATORS:
                    return build.binary(_OPERATORS[type(operator)], self._value(a), self._value(b))
            case ast.BoolOp(op=operator, values=operands):
                return reduce(lambda a, b: build.binary(_OPERATORS[type(operator)], a, b), map(self._value, operands))
            case ast.IfExp(test=condition, body=a, orelse=b):
                return build.select(self._value(condition), self._value(a), self._value(b))
            case ast.Call() if self._is_type(node.func):
                return self._made(self._type(node.func), node)
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return self._call(name, arguments)
        raise TileError(f"the tile language has no such expression as {ast.unparse(node)}")

    def _made(self, type_: TileType, node: ast.Call) -> Expr:
        """A cast; or a record, whose members are 0 unless they are named."""
        if isinstance(type_, Value):
            value = self._value(node.args[0])
            value = build.coerce(value, type_.at("one")) if value.type == I32 and isinstance(value, Literal) else value
            return build.splat(build.cast(value, type_.scalar), type_.width)
        record: Record = _expect(type_, Record)
        given = dict(zip(record.members, node.args, strict=False)) | {each.arg: each.value for each in node.keywords}
        values: list[Expr] = []
        for name, wanted in record.members.items():
            part = given.get(name)
            if isinstance(part, ast.Tuple):
                values.append(build.make(_expect(wanted, Array), list(map(self._value, part.elts))))
            else:
                values.append(self._value(part) if part else build.integer(0))
        return build.make(record, values)

    def _call(self, name: str, arguments: list[ast.expr]) -> Expr:
        match name, arguments:
            case "known", [test]:
                return Apply(TRUTH, "known", (self._value(test),)) if self._module.to_fold else build.FALSE
            case "size", [type_]:
                return build.size(_expect(self._type(type_), Value).scalar)
            case "lowest" | "highest", [type_]:
                return build.extreme(name, _expect(self._type(type_), Value).scalar)
            case "bits", [type_, value]:
                return build.bits(self._value(value), _expect(self._type(type_), Value).scalar)
            case "view", [memory, type_]:
                return build.view(self._value(memory), _expect(self._type(type_), Value))
        return self._module.call(name, *map(self._value, arguments))
