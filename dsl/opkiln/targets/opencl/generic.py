"""Prints functions for a package, where types, options and knobs stay build options."""

from __future__ import annotations

from collections.abc import Collection

from opkiln.ir import types as ir
from opkiln.ir.types import Scalar, Type
from opkiln.targets.c_like import ATOM, UNARY, Text
from opkiln.targets.opencl.primitives import instance_name
from opkiln.targets.opencl.printer import Printer
from opkiln.targets.opencl.spelling import Spelled
from opkiln.targets.type_names import TypeNames, is_among
from opkiln.targets.wrapping import WIDTH, wrapped
from opkiln.tile import build, nodes
from opkiln.tile.nodes import (
    Apply,
    Block,
    Call,
    Expr,
    Function,
    Option,
    Record,
    Statement,
    TileType,
    TypeTest,
    Variable,
)
from opkiln.tile.types import GENERIC, IX, TRUTH, Binding, Buffer, Value, substituted, unsigned


def moves_bits(function: Function) -> bool:
    """Whether a package has it once for each size of element."""
    return bool(function.generic) and function.kind not in ("primitive", "macro")


class GenericPrinter(Printer):
    """`binding` gives the type of a function that is printed for one size of element."""

    def __init__(self, reserved: Collection[str], names: TypeNames, binding: Binding = ()) -> None:
        super().__init__(reserved)
        self._type_names, self._binding = names, binding
        # The macro in hand, whose `t` may be a vector's type.
        self._macro: Function | None = None

    def scalar(self, type_: Type) -> str:
        return self._value_type(Value(type_))

    def _value_type(self, type_: Value) -> str:
        scalar, width = substituted(type_.scalar, self._binding), type_.width
        own = ir.variable(scalar.variables[0]) if scalar.variables else scalar
        if scalar.variables and scalar.variables[0].name.endswith(" "):
            name = scalar.variables[0].name.strip()
            if own is GENERIC[0] and self._macro and self._macro.follows_width:
                if scalar is own and width == "like":
                    return name
                name = f"SCALAR_OF({name})"
            name = name if scalar is own else f"{'WIDE' if scalar is own.wide else 'UNSIGNED_OF'}({name})"
            many = "ix_v" if scalar is IX else f"LANES({name})"
        else:
            name, many = self._type_names(scalar), self._type_names(scalar, True)
        return {"one": name, "many": many, "running": f"RUNNING({name})", "like": f"LIKE(t, {name})"}[width]

    def parameter(self, variable: Variable, restrict: bool = False) -> str:
        if restrict and isinstance(type_ := variable.type, Buffer):
            return f"{'OUTPUT' if type_.writable else 'INPUT'}({self.type(type_.item)}) {self.name(variable)}"
        return super().parameter(variable)

    def _by_lane(self, type_: Value) -> str:
        return f"BY_LANE({self.scalar(type_.scalar)})"

    def _lanes_cast(self, type_: Value, value: str) -> Text:
        return self.call("MASK", value) if type_ == TRUTH.at("many") else self.call("CAST", self.type(type_), value)

    def _bits(self, type_: Value, value: str) -> Text:
        return self.call("AS", self.type(type_), value)

    def _every_lane(self, type_: Value, holds: Expr) -> Text:
        return self.call("EVERY", holds) if type_.width == "many" else self.call("EVERY_LANE", self.type(type_), holds)

    def _select_lanes(self, node: Apply) -> Text:
        return self.call("SELECT", self.type(node.type), *node.operands)

    def _aligned(self, size: int) -> str:
        return f"ALIGNED({size})"

    def _aligned_local(self) -> str:
        return "LOCAL_ALIGNED"

    def _long_real(self, value: float, type_: Value) -> str:
        return f"REAL({self.type(type_)}, {value!r})"

    def _unrolling(self, loop: nodes.Loop) -> str:
        return f"{loop.unrolling} " if loop.unrolling else ""

    def _option(self, node: Option) -> Text:
        is_typed = node.name.startswith("OPT_") and node.type.scalar not in (ir.TRUTH, ir.STRING)
        return (f"({self.type(node.type)}){node.name}", UNARY) if is_typed else (node.name, ATOM)

    def _type_test(self, node: TypeTest) -> Text:
        return is_among(self.scalar(node.subject), node.among, node.subject.scalars), ATOM

    def _call(self, node: Call) -> Text:
        function = node.function
        types = [Value(substituted(each, self._binding), node.width) for each in node.types]
        if function.kind == "macro":
            return self.call(
                function.name.upper(), *map(self.type, types), *(self.operand(each, UNARY) for each in node.operands)
            )
        operands = map(self.argument, node.operands)
        known = [each.scalar.table[0] for each in types if not each.scalar.variables and node.width in ("one", "many")]
        is_plain = all(
            each is not Scalar.F64 and (each is unsigned(each) or not moves_bits(function)) for each in known
        )
        if len(known) == len(types) and is_plain:
            return self.call(
                instance_name(function.name, [Spelled(each, node.width == "many") for each in known]), *operands
            )
        # Braces do not keep a macro's operand together.
        given = (f"({text})" if text.endswith("}") else text for text in operands)
        return self.call(function.name.upper(), *map(self.type, types[::-1]), *given)

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case nodes.If(static=True) if not self._macro:
                return self._directive(statement)
            case nodes.Each(call=call, variables=variables, body=body):
                opening = self(call).removesuffix(")")
                self._in_argument = True
                with self.scope():
                    lines = [f"{opening}, {', '.join(map(self.name, variables))}, {{", *self.indented(body), "});"]
                self._in_argument = False
                return lines
            case nodes.Yield(values=values):
                # It is the last statement of its block.
                assert self._macro is not None
                pairs = zip(self._macro.yields, values, strict=True)
                given = (f"const {self.type(each.type)} {self._names[each]} = {self(value)};" for each, value in pairs)
                return [*given, "body"]
            case nodes.Comment(text=text) if self._macro:
                return [f"/* {text} */"]
        return super()._statement(statement)

    def _directive(self, choice: nodes.If) -> list[str]:
        lines, declared = [], set[str]()
        for opening, block in self._arms(choice):
            with self.scope():
                lines += [opening, *self.lines(block)]
                declared |= self._visible
        self._visible = declared
        return [*lines, "#endif"]

    def _arms(self, choice: nodes.If) -> list[tuple[str, Block]]:
        """Each arm of a chain of static choices, after the directive that selects it."""
        arms, rest = list[tuple[str, Block]](), tuple[Statement, ...]((choice,))
        while len(rest) == 1 and isinstance(first := rest[0], nodes.If) and first.static:
            arms.append((f"#{'elif' if arms else 'if'} {self._condition(first.condition)[0]}", first.then))
            rest = first.otherwise
        return [*arms, *[("#else", rest)] * bool(rest or self._macro)]

    def _declare(self, variable: Variable) -> str:
        return self.name(variable, "_" if self._macro else "")

    def definition(self, function: Function, name: str = "") -> str:
        if function.kind == "macro":
            return self._macro_definition(function)
        result = self.type(function.result) if function.result else "void"
        return wrapped(
            self.function(
                f"{'RARE' if function.kind == 'rare' else 'INLINE'} {result} {name or function.name}", function
            )
        )

    def _macro_definition(self, function: Function) -> str:
        self._macro, body = function, function.body
        self.enter(function)
        # A parameter would also replace a member of its name; and a macro that this one calls must not hide an operand.
        self._visible = {node.name for node in nodes.expressions(body) if isinstance(node, Apply)} | {"t", "body"}
        self._visible |= {f"{name}_" for name in _declared_in_callees(body)}
        names = [*["t"] * function.generic, *map(self._macro_parameter, (*function.parameters, *function.yields))]
        head = f"#define {function.name.upper()}({', '.join([*names, *['body'] * bool(function.yields)])})"
        is_static = len(body) == 1 and isinstance(body[0], nodes.If) and body[0].static
        texts = [wrapped(f"// {each}" for each in function.comments)]
        for opening, block in self._arms(body[0]) if is_static and isinstance(body[0], nodes.If) else [("", body)]:
            lines = self.indented(block)
            alone = len(lines) == 1 and isinstance(block[0], nodes.Assign | nodes.Do)
            whole = (
                [f"{head} {lines[0].strip().removesuffix(';')}"] if alone else [f"{head} do {{", *lines, "} while (0)"]
            )
            texts += [opening, wrapped(whole if lines else [f"{head} do {{}} while (0)"], in_macro=True)]
        self._macro = None
        return "\n".join(filter(None, [*texts, "#endif" * is_static]))

    def _macro_parameter(self, variable: Variable) -> str:
        self._names[variable] = f"own_{variable.name}" if variable.name in self._visible else variable.name
        return self._names[variable]

    def dispatcher(self, function: Function) -> str:
        """The macro that picks a generic function's instance. With two types, the result's comes first."""
        names, types = [each.name for each in function.parameters], ["u", "t"][2 - function.generic :]
        head = f"#define {function.name.upper()}({', '.join([*types, *names])})"
        if not moves_bits(function):
            suffix = "t" if function.generic == 1 else "CAT(SCALAR_OF(t), CAT(_, u))"
            return wrapped([f"{head} CAT({function.name}_, {suffix})({', '.join(names)})"])
        operands = (self._as_unsigned(each.type, each.name) for each in function.parameters)
        call = f"CAT({function.name}_, UNSIGNED_OF(t))({', '.join(operands)})"
        is_generic = isinstance(function.result, Value) and function.result.scalar is GENERIC[0]
        return wrapped(
            [f"{head} {f'AS({self.type(function.result)}, {call})' if function.result and is_generic else call}"]
        )

    def _as_unsigned(self, type_: TileType, name: str) -> str:
        binding = ((GENERIC[0].variables[0].name, ir.derive(unsigned, GENERIC[0])),)
        changed = build.resolved(type_, binding, "one")
        if changed == type_:
            return name
        if isinstance(changed, Buffer):
            return f"({self.type(changed)})({name})"
        return f"AS({self.type(changed)}, ({self.type(type_)})({name}))"

    def constant(self, option: Option) -> str:
        assert option.value is not None
        return wrapped(
            [*(f"// {each}" for each in option.comments), f"#define {option.name} {self.operand(option.value, ATOM)}"]
        )

    def record(self, record: Record) -> str:
        """Members of one type share a line."""
        rows: list[tuple[str, list[str]]] = []
        for number, (name, type_) in enumerate(record.members.items()):
            slot = "SLOT " * (number <= record.slots > 0)
            kind, _, declarator = self.declarator(type_, f"@{name}").partition("@")
            comments = [(f"// {each}", list[str]()) for each in record.comments.get(name, ())]
            kind, declarator = (kind[:-1], f"*{declarator}") if kind.endswith("*") else (kind, declarator)
            if rows and rows[-1][0] == slot + kind and not comments:
                rows[-1][1].append(declarator)
            else:
                rows += [*comments, (slot + kind, [declarator])]
        members = [kind + ", ".join(names) + ";" * bool(names) for kind, names in rows]
        opening = "typedef struct SLOT {" if record.name == "Geometry" else "typedef struct {"
        lines = [" ".join([opening, *members, f"}} {record.name};"])]
        if "//" in lines[0] or len(lines[0]) > 2 * WIDTH - 20:
            lines = [opening, *(f"    {each}" for each in _filled(members)), f"}} {record.name};"]
        return wrapped([*(f"// {each}" for each in record.comments.get("", ())), *lines])


def _filled(members: list[str]) -> list[str]:
    """As many to a line as fit, unless there are comments among them."""
    lines, is_plain = list[str](), not any(each.startswith("//") for each in members)
    for each in members:
        if lines and is_plain and len(lines[-1] + each) < WIDTH - 5:
            lines[-1] += f" {each}"
        else:
            lines.append(each)
    return lines


def _declared_in_callees(body: Block) -> set[str]:
    found: set[str] = set()
    for node in nodes.expressions(body):
        if isinstance(node, Call) and node.function.kind == "macro":
            inside = list(nodes.statements(node.function.body))
            found |= {each.variable.name for each in inside if isinstance(each, nodes.Let)}
            found |= {each.counter.name for each in inside if isinstance(each, nodes.Loop)}
            found |= _declared_in_callees(node.function.body)
    return found
