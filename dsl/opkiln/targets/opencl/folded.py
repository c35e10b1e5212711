"""Prints folded functions as OpenCL C that needs no preprocessor."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from jinja2 import Environment

from opkiln.ir import types as ir
from opkiln.targets.c_like import ATOM, UNARY, Text, bracketed
from opkiln.targets.opencl.primitives import Instance, Primitives, one_liner
from opkiln.targets.opencl.printer import KEYWORDS, Printer
from opkiln.targets.opencl.spelling import Spelled
from opkiln.targets.wrapping import wrapped
from opkiln.tile import build, nodes
from opkiln.tile.nodes import Apply, Array, Call, Expr, Function, Let, Literal, TypeTest, Variable
from opkiln.tile.types import Buffer, Value, size_of

# What the prelude finds out about a compiler. Plain source counts on none of it.
_TRAITS = dict.fromkeys(("NVIDIA", "X86", "CACHE_HINTS", "CLANG_ON_CPU", "__clang_major__"), 0)
_PRAGMAS = {"UNROLL": "unroll", "UNROLL_4": "unroll 4", "UNROLL_8": "unroll 8", "NO_UNROLL": "unroll 1"}
_WHOLE_CALL = re.compile(r"\w+(?:\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\.\w+|\[\w+\])?")


class Definitions:
    """The functions of one source, in order. Those that read the same are there once."""

    def __init__(self, templates: Environment) -> None:
        self.templates = templates
        self.texts: list[str] = []
        self.primitives: dict[tuple[int, str], Primitives] = {}
        self._names: dict[str, str] = {}

    def add(self, wish: str, text: str) -> str:
        """Gives the name that goes where the text has NAME."""
        if text not in self._names:
            taken = sum(re.fullmatch(rf"{wish}(_\d+)?", name) is not None for name in self._names.values())
            self._names[text] = f"{wish}_{taken + 1}" if taken else wish
            self.texts.append(wrapped(re.sub(r"\bNAME\b", self._names[text], text).split("\n")))
        return self._names[text]


class FoldedPrinter(Printer):
    def __init__(self, definitions: Definitions, options: Mapping[str, int]) -> None:
        self._definitions, self._options, self._count = definitions, options, options["VEC"]
        key = self._count, "int" if options["INDEX"] == 32 else "long"
        self._primitives = definitions.primitives.setdefault(key, Primitives(definitions.templates, *key))
        super().__init__(
            KEYWORDS | self._primitives.called | {"mul_hi", "add_sat", "sub_sat", "sin", "cos", "exp", "log", "tanh"}
        )
        self._helpers: dict[Function, str] = {}
        self._numbers: dict[tuple[str, object], Variable] = {}
        self._typed: dict[Expr, Value] = {}

    def kernel(self, function: Function, group_size: int) -> str:
        """Adds an entry point after all that it calls, and gives its name."""
        self._add_helpers(function)
        uses = nodes.expressions(function.body)
        numbers = {(each.name, each.type): each for each in uses if isinstance(each, Literal) and each.name}
        self._numbers = {key: Variable(each.name, each.type) for key, each in numbers.items()}
        opening = [Let(self._numbers[key], replace(each, name="")) for key, each in numbers.items()]
        self._typed = _only_views(uses)
        lines = self.function(
            "void NAME", replace(function, body=(*opening, *function.body), comments=()), restrict=True
        )
        attribute = f"__kernel __attribute__((reqd_work_group_size({group_size}, 1, 1)))"
        return self._definitions.add(
            function.name, "\n".join([*(f"// {each}" for each in function.comments), attribute, *lines])
        )

    def _add_helpers(self, function: Function) -> None:
        for helper in nodes.callees([function], lambda each: not each.has_body):
            self._visible = set(self._helpers.values())
            opening = f"static {self.type(helper.result) if helper.result else 'void'} NAME"
            wish = helper.name + "_" * (helper.name in self._reserved)
            self._helpers[helper] = self._definitions.add(
                wish, "\n".join(self.function(opening, replace(helper, comments=())))
            )
        self._visible = set(self._helpers.values())

    def _spelled(self, type_: Value) -> Spelled:
        return Spelled(type_.scalar.table[0], type_.varies, self._count)

    def _value_type(self, type_: Value) -> str:
        return str(self._spelled(type_))

    def _by_lane(self, type_: Value) -> str:
        return self._spelled(type_).by_lane

    def _lanes_cast(self, type_: Value, value: str) -> Text:
        return self._spelled(type_).cast(value), ATOM

    def _bits(self, type_: Value, value: str) -> Text:
        return self._spelled(type_).from_bits(value), ATOM

    def _every_lane(self, type_: Value, holds: Expr) -> Text:
        known = build.constant(holds)
        return f"({self.type(type_)})({-known if known is not None else '-(int)' + self.operand(holds, UNARY)})", UNARY

    def _select_lanes(self, node: Apply) -> Text:
        test, a, b = node.operands
        return self.call("select", b, a, self._spelled(build.value_type(node)).signed.cast(self(test)))

    def _aligned(self, size: int) -> str:
        return f"__attribute__((aligned({size})))"

    def _unrolling(self, loop: nodes.Loop) -> str:
        kind = "UNROLL" * self._options["GPU"] if loop.unrolling == "UNROLL_ON_GPU" else loop.unrolling
        kind = "" if kind == "UNROLL_TURNS" else kind
        return f'_Pragma("{_PRAGMAS[kind]}") ' if kind else ""

    def _type_test(self, node: TypeTest) -> Text:
        raise TypeError("a type test has to be folded away")

    def _literal(self, node: Literal) -> Text:
        return (
            self.text(self._numbers[node.name, node.type])
            if (node.name, node.type) in self._numbers
            else super()._literal(node)
        )

    def _definition(self, let: Let) -> list[str]:
        variable = let.variable
        if variable in self._typed and isinstance(array := variable.type, Array):
            item = self._typed[variable]
            size, own = (
                size_of(each.scalar.table[0]) * (self._count if each.varies else 1)
                for each in (build.value_type(Literal(array.item, 0)), item)
            )
            variable.type = Array(item, build.integer((build.constant(array.length) or 0) * size // own), array.space)
            return [f"{self.declarator(variable.type, self.name(variable))};"]
        return super()._definition(let)

    def _operation(self, node: Apply) -> Text:
        if node.operation == "view" and node.operands[0] in self._typed:
            return self.text(node.operands[0])
        return super()._operation(node)

    def _call(self, node: Call) -> Text:
        name = node.function.name
        if node.function in self._helpers:
            return self.call(self._helpers[node.function], *node.operands)
        if name in ("min", "max") and node.types[0].always("integer"):
            return self.call(name, *node.operands)
        instance = self._primitives.instance(name, *(self._spelled(Value(each, node.width)) for each in node.types))
        return self._applied(instance, list(map(self.text, node.operands)))

    def _applied(self, instance: Instance, operands: list[Text]) -> Text:
        """A function of one expression is written in its place."""
        text = self._answered(instance.text)
        brief = None if re.search(r"&\w|\bif\b", text) else one_liner(text)
        if brief is None:
            return f"{self._defined(instance)}({', '.join(each for each, _ in operands)})", ATOM
        given, value = dict(zip(brief[0], operands, strict=True)), self._with_callees(instance, brief[1])
        if value in given:
            return given[value]

        def operand(match: re.Match[str]) -> str:
            is_argument = re.search(r"(\w\(|, |\[)$", value[: match.start()]) and value[match.end() :][:1] in (
                ",",
                ")",
                "]",
            )
            is_bracketed = value[: match.start()].endswith("(") and value[match.end() :].startswith(")")
            return (
                bracketed(given[match[0]], 0 if is_argument or is_bracketed else ATOM)
                if match[0] in given
                else match[0]
            )

        is_cast = re.fullmatch(r"\(\w+\)\w+\(\d\)", value)
        return re.sub(r"(?<![\w.])\w+", operand, value), ATOM if _WHOLE_CALL.fullmatch(
            value
        ) else UNARY if is_cast else 0

    def _defined(self, instance: Instance) -> str:
        text = self._with_callees(instance, self._answered(instance.text)).replace(f" {instance.name}(", " NAME(", 1)
        text = re.sub(r"\{\n +(return [^\n]*;)\n\}$", r"{ \1 }", text.replace("INLINE", "static"))
        sizes = (f"{each.tag}x{each.count}" if each.many else each.tag for each in instance.types)
        return self._definitions.add("_".join([instance.family, *sizes]), text)

    def _with_callees(self, instance: Instance, text: str) -> str:
        for callee in instance.uses:
            if re.search(rf"\b{callee.name}\(", text):
                text = re.sub(rf"\b{callee.name}\(", f"{self._defined(callee)}(", text)
        return text

    def _answered(self, text: str) -> str:
        """A primitive's text, with the arm of each `#if` that this build takes."""
        kept: list[str] = []
        # For each `#if` that is open: whether its arm in hand is taken, and whether any has been.
        arms: list[tuple[bool, bool]] = []
        for line in text.split("\n"):
            directive, _, test = line.partition(" ")
            if directive in ("#if", "#elif", "#else"):
                done = directive != "#if" and arms.pop()[1]
                holds = not done and self._holds(test or "1")
                arms.append((holds, done or holds))
            elif directive == "#endif":
                arms.pop()
            elif all(taken for taken, _ in arms):
                kept.append(line)
        return re.sub(r"\bVEC\b", str(self._count), "\n".join(kept)).replace("UNROLL ", "")

    def _holds(self, test: str) -> bool:
        spoken = re.sub(r"!(?!=)", " not ", test).replace("&&", "and").replace("||", "or")
        return bool(self._definitions.templates.compile_expression(spoken)({**_TRAITS, **self._options}))


def _only_views(uses: list[Expr]) -> dict[Expr, Value]:
    """The local arrays that are only ever seen as items of one other type, with that type."""
    views: dict[Expr, list[Value]] = {}
    for node in uses:
        if (
            isinstance(node, Apply)
            and node.operation == "view"
            and isinstance(node.type, Buffer)
            and node.type.space == "local"
        ):
            views.setdefault(node.operands[0], []).append(node.type.item)
    return {
        array: items[0]
        for array, items in views.items()
        if len(set(items)) == 1 and len(items) == sum(each is array for each in uses) and items[0].scalar != ir.TRUTH
    }
