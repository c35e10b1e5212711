"""Prints the tile IR in what the C-like languages have in common. Each adds its own types, calls and conversions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from opkiln.schedules.routines.names import identifier
from opkiln.targets.text import comment
from opkiln.tile import build, nodes
from opkiln.tile.nodes import Apply, Block, Call, Expr, Literal, Option, Statement, TileType, TypeTest, Variable

ATOM, UNARY, CHOICE = 15, 14, 3
INFIX = {
    "mul": ("*", 13), "div": ("/", 13), "mod": ("%", 13), "add": ("+", 12), "sub": ("-", 12),
    "shl": ("<<", 11), "shr": (">>", 11), "lt": ("<", 10), "le": ("<=", 10), "gt": (">", 10), "ge": (">=", 10),
    "eq": ("==", 9), "ne": ("!=", 9), "bit_and": ("&", 8), "bit_xor": ("^", 7), "bit_or": ("|", 6),
    "and": ("&&", 5), "or": ("||", 4),
}  # fmt: skip
PREFIX = {"neg": "-", "not": "!", "bit_not": "~"}
_COMPOUND = tuple(f" {INFIX[name][0]} " for name in ("add", "sub", "mul", "bit_or", "bit_xor"))

# An expression, and how tightly it binds.
Text = tuple[str, int]


class Printer(ABC):
    """No variable gets a `reserved` name."""

    # Whether a scalar operand of a vector's operator spreads over the lanes by itself.
    spreads = False

    def __init__(self, reserved: Collection[str]) -> None:
        self._reserved = reserved
        self._names: dict[Variable, str] = {}
        self._visible: set[str] = set()

    @abstractmethod
    def type(self, type_: TileType) -> str: ...

    @abstractmethod
    def _definition(self, let: nodes.Let) -> list[str]: ...

    @abstractmethod
    def _literal(self, node: Literal) -> Text: ...

    @abstractmethod
    def _type_test(self, node: TypeTest) -> Text: ...

    @abstractmethod
    def _operation(self, node: Apply) -> Text: ...

    @abstractmethod
    def _call(self, node: Call) -> Text: ...

    @abstractmethod
    def _barrier(self) -> list[str]: ...

    def name(self, variable: Variable, suffix: str = "") -> str:
        """Names a variable that is being declared."""
        wish = identifier(variable.name, self._reserved)
        name, number = wish + suffix, 1
        while name in self._visible:
            number += 1
            name = f"{wish}{number}{suffix}" if len(wish) == 1 else f"{wish}_{number}{suffix}"
        self._visible.add(name)
        self._names[variable] = name
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, self._visible = self._visible, set(self._visible)
        yield
        self._visible = outer

    def lines(self, block: Block) -> list[str]:
        return [line for statement in block for line in self._statement(statement)]

    def indented(self, block: Block) -> list[str]:
        with self.scope():
            return [line if line.startswith("#") else f"    {line}" for line in self.lines(block)]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case nodes.Let():
                return self._definition(statement)
            case nodes.Assign():
                return [self._assignment(statement.target, statement.value)]
            case nodes.Do(call=call):
                text = self(call)
                return [f"{text};"] if text else []
            case nodes.If():
                return self._if(statement)
            case nodes.Loop():
                return self._loop(statement)
            case nodes.While(condition=condition, body=body):
                return [f"while ({self._condition(condition)[0]}) {{", *self.indented(body), "}"]
            case nodes.Return(value=value):
                return ["return;" if value is None else f"return {self(value)};"]
            case nodes.Comment(text=text):
                return [f"// {comment(text)}"]
            case nodes.Barrier():
                return self._barrier()
        raise TypeError(f"{type(statement).__name__} has to be folded away")

    def _assignment(self, target: Expr, value: Expr) -> str:
        place = self(target)
        if isinstance(value, Apply) and value.operation in INFIX and value.operands[0] == target:
            text = self(value)
            for sign in _COMPOUND:
                if text.startswith(place + sign):
                    other = _unspread(value.operands[1]) if self.spreads else value.operands[1]
                    return f"{place} {sign.strip()}= {self(other)};"
        return f"{place} = {self(value)};"

    def _if(self, choice: nodes.If) -> list[str]:
        test = self._condition(choice.condition)[0]
        opening = f"if {test}" if isinstance(choice.condition, TypeTest) and test[0] == "(" else f"if ({test})"
        if len(choice.then) == 1 and isinstance(choice.then[0], nodes.Each) and not choice.otherwise:
            first, *others = self.lines(choice.then)
            return [f"{opening} {first}", *others]
        then = self.indented(choice.then)
        if not choice.otherwise or isinstance(choice.then[-1], nodes.Return):
            return [*_headed(opening, choice.then, then), *self.lines(choice.otherwise)]
        rest, is_bare = self.indented(choice.otherwise), _is_bare(choice.then, then)
        if len(choice.otherwise) == 1 and isinstance(choice.otherwise[0], nodes.If) and rest[0].startswith("    if "):
            first, *others = (line.removeprefix("    ") for line in rest)
            if is_bare and not first.endswith("{"):
                return [*_headed(opening, choice.then, then), f"else {first}", *others]
            return [f"{opening} {{", *then, f"}} else {first}", *others]
        if is_bare and _is_bare(choice.otherwise, rest):
            return [*_headed(opening, choice.then, then), *_headed("else", choice.otherwise, rest)]
        return [f"{opening} {{", *then, "} else {", *rest, "}"]

    def _loop(self, loop: nodes.Loop) -> list[str]:
        start, stop, step = self(loop.start), self.operand(loop.stop, INFIX["shl"][1]), self(loop.step)
        with self.scope():
            k = self._declare(loop.counter)
            turn = f"{k}++" if step == "1" else f"{k} += {step}"
            opening = f"{self._unrolling(loop)}for ({self.type(loop.counter.type)} {k} = {start}; {k} < {stop}; {turn})"
            body = self.indented(loop.body)
        return _headed(opening, loop.body, body)

    def _declare(self, variable: Variable) -> str:
        return self.name(variable)

    def _unrolling(self, loop: nodes.Loop) -> str:
        return ""

    def __call__(self, node: Expr) -> str:
        return self.text(node)[0]

    def operand(self, node: Expr, binds: int) -> str:
        return bracketed(self.text(node), binds)

    def call(self, name: str, *operands: Expr | str) -> Text:
        return f"{name}({', '.join(each if isinstance(each, str) else self(each) for each in operands)})", ATOM

    def text(self, node: Expr) -> Text:
        match node:
            case Variable():
                return self._variable(node)
            case Apply():
                return self._operation(node)
            case Literal():
                return self._literal(node)
            case Call():
                return self._call(node)
            case Option():
                return self._option(node)
        return self._type_test(node)

    def _variable(self, node: Variable) -> Text:
        return self._names[node], ATOM

    def _option(self, node: Option) -> Text:
        return node.name, ATOM

    def _condition(self, node: Expr) -> Text:
        return self.text(node)

    def _prefixed(self, operation: str, operand: Text) -> Text:
        return PREFIX[operation] + bracketed(operand, ATOM), UNARY

    def _infixed(self, operation: str, a: Text, b: Text) -> Text:
        sign, precedence = INFIX[operation]
        # Compilers warn of the lower operators when they are mixed without brackets.
        right = precedence + 1 if precedence > 11 else 12 if precedence in (9, 10) else 9 if precedence < 6 else 13
        left = precedence if precedence > 11 or (a[1] == precedence and precedence < 9) else right
        return f"{bracketed(a, left)} {sign} {bracketed(b, right)}", precedence

    def _choice(self, operands: Sequence[Expr]) -> Text:
        test, taken = bracketed(self._condition(operands[0]), CHOICE + 1), self.operand(operands[1], CHOICE + 1)
        return f"{test} ? {taken} : {self.operand(operands[2], CHOICE)}", CHOICE


def _is_bare(block: Block, lines: list[str]) -> bool:
    """Whether a block needs no braces."""
    return len(lines) == 1 and isinstance(block[0], nodes.Assign | nodes.Do | nodes.Return)


def _headed(opening: str, block: Block, lines: list[str]) -> list[str]:
    if not _is_bare(block, lines):
        return [f"{opening} {{", *lines, "}"]
    return [f"{opening} {lines[0].strip()}"] if len(opening + lines[0]) < 125 else [opening, *lines]


def bracketed(text: Text, binds: int) -> str:
    return text[0] if text[1] >= binds else f"({text[0]})"


def _unspread(node: Expr) -> Expr:
    return node.operands[0] if isinstance(node, Apply) and node.operation == "splat" else node


def operands_of(node: Apply) -> tuple[Expr, ...]:
    """Those of a binary operation, with a scalar in place of its splat beside a vector."""
    a, b = node.operands
    if build.value_type(a).scalar.ever("bool") or any(each.bits < 32 for each in build.value_type(a).scalar.scalars):
        return a, b
    return (a, _unspread(b)) if _unspread(a) is a else (_unspread(a), b)
