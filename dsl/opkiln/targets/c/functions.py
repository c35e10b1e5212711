"""Translates the functions that planners share from Python to C.

They may use: `int`, `bool`, `str` and tuples of integers; dataclasses, and sequences of them; assignments, `if`,
`while`, `for` over a `range` or a sequence, and `return`, also of `all(...)`; and the intrinsics. A variable is first
set in a block that encloses all its uses. Methods are not translated: `_METHODS` has what C does in their place.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import groupby

from opkiln.host.functions import Functions, name_of
from opkiln.host.intrinsics import INTRINSICS
from opkiln.ir.types import TRUTH
from opkiln.targets.c.text import literal

_TYPES = {
    "int": "int64_t ", "bool": "bool ", "str": "const char *", "None": "void ", "Ints": "ok_vector ",
    "Layout": "ok_layout ", "Target": "const ok_target *", "Options": "const char *", "Scalars": "ok_vector ",
    # A field's number; where the messages start; and whether there is a reason, which C never tells.
    "BufferName": "int ", "Faults": "int ", "Guards": "bool ", "str | None": "bool ",
}  # fmt: skip
_MEMBERS = {
    "gpu": "bool",
    "matrix_units": "bool",
    "warp_groups": "bool",
    "byte_dots": "bool",
    "shape": "Ints",
    "strides": "Ints",
}
# A call from C is neither steered nor tuned.
_METHODS = {
    "knob": ("{2}", "int"),
    "pinned": ("{3}", "int"),
    "wants": ("{2}", "bool"),
    "require": ("OK_NEED({0}, {1})", "None"),
    "prefer": ("OK_NEED({0}, {1})", "None"),
    "assume": ("{0}->problem |= {0}->block->assumes", "None"),
    "is_taken": ("(!{0}->problem)", "bool"),
    "refuse": ("OK_REFUSE({1})", "None"),
    "enqueue": ("ok_launch_kernel(c, {0}, {1}, {2}, {3}, {4})", "None"),
}
_BUILT_INS = {
    "int": ("{0}", "int"),
    "len": ("{0}.count", "int"),
    "abs": ("ok_abs(c, {0})", "int"),
    "math.prod": ("ok_size(c, {0})", "int"),
    "ones": ("ok_splat(c, 1, {0})", "Ints"),
    "sub": ("ok_each(c, ok_sub, {0}, {1})", "Ints"),
    "quotients": ("ok_each(c, ok_floordiv, {0}, {1})", "Ints"),
}
_ARITHMETIC = {ast.Add: "ok_add(c, ", ast.Sub: "ok_sub(c, ", ast.Mult: "ok_mul(c, ", ast.Mod: "ok_mod("}
_ARITHMETIC[ast.FloorDiv] = "ok_floordiv(c, "
_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_BLANK = ("0", "false", "OK_EMPTY")

# C text that binds as tightly as a name does, and its type in Python.
Typed = tuple[str, str]


def bare(text: str) -> str:
    """An operand where it needs no brackets."""
    return text[1:-1] if text[0] == "(" else text


def joined(items: Sequence[tuple[str, bool]]) -> str:
    """The vector of some scalars and vectors. Each comes with whether it is a vector."""
    parts: list[str] = []
    for are_vectors, run in groupby(items, lambda item: item[1]):
        texts = [text for text, _ in run]
        parts += texts if are_vectors else [f"OK_PACK({len(texts)}, {', '.join(map(bare, texts))})"]
    if len(parts) > 1:
        return f"OK_CONCAT({len(parts)}, {', '.join(map(bare, parts))})"
    return parts[0] if parts else "OK_EMPTY"


class Translator:
    def __init__(self, functions: Functions, form: str | None) -> None:
        """With a `form`, it leaves out what only devices of the other form would run."""
        self._functions, self._form = functions, form
        self._locals: dict[str, str] = {}

    def definitions(self, roots: Iterable[str]) -> tuple[list[str], list[str]]:
        """The constants and records that some functions need, and then the functions."""
        passages, _ = self._functions.needed(roots)
        nodes = [node for each in passages for node in each.nodes if name_of(node) not in _TYPES]
        data = [self._constant(node) for node in nodes if isinstance(node, ast.Assign)]
        data += [self._record(node) for node in nodes if isinstance(node, ast.ClassDef)]
        return data, [self._function(node) for node in nodes if isinstance(node, ast.FunctionDef)]

    def c_type(self, type_: str) -> str | None:
        if type_.startswith("Sequence["):
            return f"ok_{type_[9:-1]} *const *"
        return _TYPES.get(type_) or (f"ok_{type_} *" if type_ in self._functions.nodes else None)

    def result(self, name: str) -> str:
        node = self._functions.nodes[name]
        return ast.unparse(node.returns) if isinstance(node, ast.FunctionDef) and node.returns else name

    def call(self, name: str, operands: Sequence[str], named: Mapping[str, str]) -> str:
        """Of a function, or for a new record."""
        given = {}
        for number, (parameter, type_, default) in enumerate(self._parameters(name)):
            if self.c_type(type_):
                text = operands[number] if number < len(operands) else named.get(parameter)
                given[parameter] = bare(text or self._expression(default or ast.Name(parameter))[0])
        if isinstance(self._functions.nodes[name], ast.FunctionDef):
            return f"plan_{name}(c, {', '.join(given.values())})"
        fields = [f".{field} = {text}" for field, text in given.items() if text not in _BLANK]
        return f"OK_NEW(ok_{name}, {', '.join(fields) or 0})"

    def _parameters(self, name: str) -> list[tuple[str, str, ast.expr | None]]:
        node = self._functions.nodes[name]
        if isinstance(node, ast.FunctionDef):
            arguments = node.args.args
            defaults = [*[None] * (len(arguments) - len(node.args.defaults)), *node.args.defaults]
            return [(a.arg, ast.unparse(a.annotation or a), d) for a, d in zip(arguments, defaults, strict=True)]
        fields = [each for each in getattr(node, "body", ()) if isinstance(each, ast.AnnAssign)]
        # The call has the target.
        kinds = [ast.unparse(each.annotation).replace("Target", "Call") for each in fields]
        return [(ast.unparse(each.target), kind, each.value) for each, kind in zip(fields, kinds, strict=True)]

    def _constant(self, node: ast.Assign) -> str:
        if isinstance(node.value, ast.Tuple):
            items = f"(const int64_t[]){{{', '.join(map(ast.unparse, node.value.elts))}}}"
            return f"static const ok_vector OK_{name_of(node)} = {{{len(node.value.elts)}, {items}}};"
        words = [f"OK_{word}" if word.isupper() else word for word in ast.unparse(node.value).split()]
        return f"enum {{ OK_{name_of(node)} = {' '.join(words)} }};"

    def _record(self, node: ast.ClassDef) -> str:
        fields = [(self.c_type(type_), name) for name, type_, _ in self._parameters(node.name)]
        lines = [f"    {c_type}{name};" for c_type, name in fields if c_type]
        return "\n".join(["typedef struct {", *lines, f"}} ok_{node.name};"])

    def _function(self, node: ast.FunctionDef) -> str:
        self._locals = {name: type_ for name, type_, _ in self._parameters(node.name)}
        parameters = ", ".join(f"{self.c_type(type_)}{name}" for name, type_ in self._locals.items())
        opening = f"static {self.c_type(self.result(node.name))}plan_{node.name}(ok_call *c, {parameters})"
        return "\n".join(self._block(opening, node.body, True))

    def _block(self, opening: str, body: list[ast.stmt], braced: bool = False) -> list[str]:
        outer = dict(self._locals)
        body = list(self._reached(body))
        lines = [line for statement in body for line in self._statement(statement)]
        self._locals = outer
        if len(lines) == 1 and not braced and isinstance(body[0], ast.Assign | ast.Return | ast.Expr):
            return [f"{opening} {lines[0]}"]
        return [f"{opening} {{", *(f"    {line}" for line in lines), "}"]

    def _reached(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for node in body:
            known = self._known(node.test) if isinstance(node, ast.If) else None
            for each in (
                self._reached(node.body if known else node.orelse)
                if isinstance(node, ast.If) and known is not None
                else [node]
            ):
                yield each
                if isinstance(each, ast.Return):
                    return

    def _known(self, test: ast.expr) -> bool | None:
        """What a condition is in every call, if anything."""
        match test:
            case ast.Name(id="gpu") | ast.Attribute(attr="gpu") if self._form:
                return self._form == "gpu"
            # Only a kernel language that has no C host pins any knob.
            case ast.Compare(ops=[ast.In()], comparators=[ast.Name(id="PINNED")]):
                return False
            case ast.UnaryOp(op=ast.Not(), operand=operand) if (known := self._known(operand)) is not None:
                return not known
            case ast.BoolOp(op=operator, values=values):
                decides, found = isinstance(operator, ast.Or), set(map(self._known, values))
                return decides if decides in found else None if None in found else not decides
        return None

    def _statement(self, node: ast.stmt) -> list[str]:
        match node:
            case ast.Expr(value=ast.Constant()):
                return []
            case ast.Expr(value=value):
                return [f"{self._bare(value)};"]
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                text, type_ = self._expression(value)
                if isinstance(target, ast.Name) and target.id not in self._locals:
                    self._locals[target.id] = type_
                    return [f"{self.c_type(type_)}{target.id} = {bare(text)};"]
                return [f"{self._bare(target)} = {bare(text)};"] * (self._bare(target) != text)
            case ast.Return(value=ast.Call(func=ast.Name(id="all"), args=[ast.GeneratorExp(term, [loop])])):
                leave = ast.If(ast.UnaryOp(ast.Not(), term), [ast.Return(ast.Constant(False))], [])
                return [*self._loop(loop.target, loop.iter, [leave]), "return true;"]
            case ast.Return(value=ast.expr() as value):
                return [f"return {self._bare(value)};"]
            case ast.If(test=test, body=body, orelse=otherwise):
                lines, otherwise = self._block(f"if ({self._bare(test)})", body), list(self._reached(otherwise))
                if len(otherwise) == 1 and isinstance(otherwise[0], ast.If):
                    first, *rest = self._statement(otherwise[0])
                    return [*lines, f"else {first}", *rest]
                return [*lines, *self._block("else", otherwise)] if otherwise else lines
            case ast.While(test=test, body=body):
                return self._block(f"while ({self._bare(test)})", body)
            case ast.For(target=target, iter=values, body=body):
                return self._loop(target, values, body)
        raise _untranslatable(node)

    def _loop(self, target: ast.expr, values: ast.expr, body: list[ast.stmt]) -> list[str]:
        name = ast.unparse(target)
        if isinstance(values, ast.Call) and ast.unparse(values.func) == "range":
            (count,), self._locals[name] = values.args, "int"
            return self._block(f"for (int64_t {name} = 0; {name} < {self._expression(count)[0]}; {name}++)", body)
        text, type_ = self._expression(values)
        self._locals[name] = type_[9:-1]
        return self._block(f"OK_EACH(ok_{type_[9:-1]}, {name}, {text})", body)

    def _bare(self, node: ast.expr) -> str:
        return bare(self._expression(node)[0])

    def _expression(self, node: ast.expr) -> Typed:
        if (known := self._known(node)) is not None and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return str(known).lower(), "bool"
        match node:
            case ast.Constant(value=str(text)):
                return literal(text), "str"
            case ast.Constant(value=value):
                return str(value or False if value != 0 else value).lower(), type(value).__name__
            case ast.Name(id=name) if name in self._locals:
                return name, self._locals[name]
            case ast.Name(id=name) if name.isupper():
                is_vector = isinstance(getattr(self._functions.nodes.get(name), "value", None), ast.Tuple)
                return f"OK_{name}", "Ints" if is_vector else "int"
            case ast.Attribute(attr="target"):
                return "(&c->target)", "Target"
            case ast.Attribute(value=ast.Attribute(attr="target"), attr=name):
                return f"c->target.{name}", _MEMBERS.get(name, "int")
            case ast.Attribute(value=owner, attr=name):
                text, type_ = self._expression(owner)
                fields = self._parameters(type_) if type_ in self._functions.nodes else ()
                found = next((each for field, each, _ in fields if field == name), _MEMBERS.get(name, "int"))
                return f"{text}{'.' if type_ == 'Layout' else '->'}{name}", found
            case ast.Subscript(value=vector, slice=ast.Slice(lower=start, upper=stop, step=None)):
                ends = self._bare(start) if start else "0", self._bare(stop) if stop else "INT64_MAX"
                return f"ok_slice({self._bare(vector)}, {', '.join(ends)})", "Ints"
            case ast.Subscript(value=vector, slice=position):
                text, type_ = self._expression(vector)
                at = self._bare(position)
                return (f"ok_at({bare(text)}, {at})", "int") if type_ == "Ints" else (f"{text}[{at}]", type_[9:-1])
            case ast.Tuple(elts=items):
                parts = [(each.value if isinstance(each, ast.Starred) else each, each) for each in items]
                return joined([(self._expression(part)[0], part is not each) for part, each in parts]), "Ints"
            case ast.Dict(keys=keys, values=values):
                texts = [
                    f"OK_OPTION({ast.literal_eval(key)}, {self._bare(value)})" if key else self._bare(value)
                    for key, value in zip(keys, values, strict=True)
                ]
                return f"OK_TEXT({', '.join(texts)})" if texts else '""', "Options"
            case ast.Call():
                return self._call(node)
        return self._operation(node)

    def _operation(self, node: ast.expr) -> Typed:
        match node:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                text = self._expression(operand)[0]
                return text[2:-1] if re.fullmatch(r"\(![\w>-]+\)", text) else f"(!{text})", "bool"
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
                return str(-value), "int"
            case ast.BinOp(left=a, op=operator, right=b) if type(operator) in _ARITHMETIC:
                return f"{_ARITHMETIC[type(operator)]}{self._bare(a)}, {self._bare(b)})", "int"
            case ast.BoolOp(op=operator, values=values):
                sign = " && " if isinstance(operator, ast.And) else " || "
                values = [each for each in values if self._known(each) is None]
                return f"({sign.join(map(self._condition, values))})", "bool"
            case ast.IfExp(test=test, body=a, orelse=b) if (known := self._known(test)) is not None:
                return self._expression(a if known else b)
            case ast.IfExp(test=test, body=a, orelse=b):
                (taken, type_), other = self._expression(a), self._bare(b)
                return f"({self._condition(test)} ? {taken} : {other})", type_
            case ast.Compare(left=layout, ops=[ast.Is()], comparators=[ast.Name(id="ABSENT")]):
                return f"(!{self._bare(layout)}.present)", "bool"
            case ast.Compare(left=first, ops=operators, comparators=others):
                texts = [self._expression(each)[0] for each in (first, *others)]
                tests = [f"{texts[n]} {_SIGNS[type(each)]} {texts[n + 1]}" for n, each in enumerate(operators)]
                return f"({' && '.join(tests)})", "bool"
        raise _untranslatable(node)

    def _condition(self, node: ast.expr) -> str:
        """An operand of `&&`, `||` or `?`."""
        is_tight = isinstance(node, ast.UnaryOp) or (isinstance(node, ast.Compare) and len(node.ops) == 1)
        return self._bare(node) if is_tight else self._expression(node)[0]

    def _call(self, node: ast.Call) -> Typed:
        name = ast.unparse(node.func)
        if name == "field":
            return '""', "Options"
        operands = [self._expression(each)[0] for each in node.args]
        if name in self._functions.nodes:
            named = {str(each.arg): self._expression(each.value)[0] for each in node.keywords}
            return self.call(name, operands, named), self.result(name)
        if name in ("min", "max"):
            return reduce(lambda a, b: f"ok_{name}({bare(a)}, {bare(b)})", operands), "int"
        if name in INTRINSICS:
            type_, is_vector = INTRINSICS[name]
            result = "Ints" if is_vector else "bool" if type_ == TRUTH else "int"
            return f"ok_{name}(c, {', '.join(map(bare, operands))})", result
        if isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
            pattern, result = _METHODS[node.func.attr]
            operands = list(map(bare, operands)) if result == "None" else operands
            return pattern.format(self._expression(node.func.value)[0], *operands), result
        if name in _BUILT_INS:
            return _BUILT_INS[name][0].format(*operands), _BUILT_INS[name][1]
        raise _untranslatable(node)


def _untranslatable(node: ast.AST) -> Exception:
    return ValueError(f"a schedule's template holds {ast.unparse(node)!r}, which has no translation to C")
