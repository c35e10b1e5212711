"""Prints an op's Python module: its planner, its definition and its typed signatures."""

from __future__ import annotations

import ast
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from jinja2 import Environment

from opkiln.host import statements as host
from opkiln.host.intrinsics import Intrinsic, Window
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Symbol
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Declare, Default, Op, Parameter, Require, TensorParameter
from opkiln.ir.types import CLASSES, INT, STORABLE, Scalar
from opkiln.schedules.aliasing import in_place_inputs
from opkiln.schedules.planner import Scheduled
from opkiln.schedules.routines.names import spelled
from opkiln.targets.brackets import LONGEST_LOCAL, STRING, wrap_python
from opkiln.targets.python.expressions import Printer
from opkiln.targets.text import comment, python_literal, shared_functions
from opkiln_runtime.abi import FORMAT
from opkiln_runtime.calls.binding import OPTIONS


@lru_cache(maxsize=2)
def planning_module(templates: Environment) -> str:
    whole = [each for each in (*STORABLE, Scalar.INT) if each.kind in ("integer", "quantized")]
    text = templates.get_template("python/planning.py.j2").render(
        type_bytes={str(each): each.bits // 8 for each in STORABLE} | {"int": 8, "truth": 4},
        wide_types={str(each): str(each.wide) for each in STORABLE},
        type_limits={str(each): each.limits for each in whole},
        classes={name.upper(): tuple(map(str, scalars)) for name, scalars in CLASSES.items()},
        numpy_names={name: each.numpy for name, each in ELEMENTWISE.items() if each.numpy},
    )
    return wrap_python(text)


def schedules_module(templates: Environment, op_modules: Iterable[str], pinned: Mapping[str, int]) -> str:
    """The shared functions that some ops' modules call."""
    passages, names = shared_functions(templates).needed(
        set(re.findall(r"\b(?:(?<=schedules\.)|(?=[A-Z]))\w+", "".join(op_modules)))
    )
    text = ""
    for last, each in zip([None, *passages], passages, strict=False):
        text += ("" if last is None else "\n\n" if last.is_constant and each.is_constant else "\n\n\n") + each.text
    imported = sorted(names & _exports(templates)["_planning"])
    template = templates.get_template("python/schedules.py.j2")
    return wrap_python(template.render(definitions=text, imported=imported, pinned=pinned))


@lru_cache(maxsize=2)
def _exports(templates: Environment) -> dict[str, set[str]]:
    """The names that an op's module may import, by where from. It calls schedules through their module."""
    helpers = re.findall(r"^(?:def )?([A-Za-z]\w*)(?:\(| = )", planning_module(templates), re.MULTILINE)
    records = [name for name, node in shared_functions(templates).nodes.items() if isinstance(node, ast.ClassDef)]
    return {"_planning": set(helpers), "_schedules": {*records, "OUTPUT", "LEFT", "RIGHT"}}


def op_module(templates: Environment, scheduled: Scheduled, module: str, class_name: str, spec: str) -> str:
    op = scheduled.op
    exports = _exports(templates)
    planner = _PlannerText(scheduled, Printer(name for names in exports.values() for name in names)).lines()
    code = re.sub(rf"{STRING}|#.*", "", "\n".join(planner))
    words = set(re.findall(r"(?<![.\w])\w+\b(?!=)", code))
    aliases = _aliases(op)
    arguments = _typed_arguments(op, aliases)
    names = {each.name for each in op.parameters}
    # A parameter that is named like a run option hides it, so the options cannot be spelled out then.
    options = "options" + "_" * ("options" in names) + (": Any" if names & set(OPTIONS) else ": Unpack[RunOptions]")
    text = " ".join([*arguments, *aliases.values()])
    typing_names = [
        "TYPE_CHECKING",
        "Any",
        *(["Literal"] * ("Literal[" in text)),
        *(["Unpack"] * ("Unpack" in options)),
        *(["get_args"] * bool(aliases)),
    ]
    text = templates.get_template("python/op.py.j2").render(
        op=op,
        spec=re.sub(r'["\\]', "_", comment(spec)),
        spec_name=spec,
        module=module,
        class_name=class_name,
        doc=f"{op.doc}\n\n{op.signature}" if op.doc else op.signature,
        format=FORMAT,
        planner=planner,
        words=words,
        imports={source: sorted(names & words) for source, names in exports.items()},
        aliases=aliases,
        uses_sequence="Sequence[" in text,
        typing_names=typing_names,
        type_variables={each.name: tuple(map(str, each.domain)) for each in op.type_variables},
        parameters=[_parameter(each, aliases) for each in op.parameters],
        outputs=tuple(tensor.name for tensor in op.outputs),
        windows=scheduled.windows,
        in_place=in_place_inputs(op),
        arguments=arguments,
        options_name=options,
    )
    return wrap_python(text)


def _default(parameter: Parameter) -> str | None:
    """The default as Python, or `...` if it depends on the call."""
    if isinstance(parameter, TensorParameter):
        return "None" if parameter.tensor.optional else None
    match parameter.default:
        case None:
            return None
        case Const(value=value) if str(value) not in ("inf", "-inf", "nan"):
            return python_literal(value)
        case Apply(operation="pack", operands=items) if all(isinstance(item, Const) for item in items):
            return Printer()(parameter.default)
    return "..."


def _parameter(parameter: Parameter, aliases: Mapping[str, str]) -> str:
    default = _default(parameter)
    if isinstance(parameter, TensorParameter):
        fields = ["tensor", str(parameter.tensor.type)]
    else:
        fields = [
            "ints" if parameter.kind == "perm" else parameter.kind,
            *([str(parameter.type)] * (parameter.kind == "scalar")),
        ]
    text = [python_literal(each) for each in (parameter.name, *fields)]
    if default is not None:
        source = None if isinstance(parameter, TensorParameter) else parameter.default
        shown = source.name if isinstance(source, Symbol) else default
        text += ["required=False", f"default={python_literal(shown)}"]
    if not isinstance(parameter, TensorParameter) and parameter.choices:
        alias = _annotation(parameter, aliases)
        text.append(
            f"choices=get_args({alias})" if alias in aliases else f"choices={python_literal(parameter.choices)}"
        )
    if length := _fixed_length(parameter):
        text.append(f"length={length}")
    return f"Parameter({', '.join(text)})"


def _fixed_length(parameter: Parameter) -> int | None:
    """The n of `int[n]`, if it is a literal."""
    if isinstance(parameter, TensorParameter) or parameter.kind != "ints":
        return None
    return int(parameter.length.value) if isinstance(parameter.length, Const) else None


def _aliases(op: Op) -> dict[str, str]:
    """A name for the type of each parameter that has many choices."""
    literals = {each.name: _annotation(each, {}) for each in op.parameters if len(getattr(each, "choices", ())) > 4}
    return {f"{spelled(name)[:LONGEST_LOCAL].title().replace('_', '')}Choice": text for name, text in literals.items()}


def _typed_arguments(op: Op, aliases: Mapping[str, str]) -> list[str]:
    arguments: list[str] = []
    taken, optional = {"self"}, False
    for parameter in op.parameters:
        name, default = parameter.name, _default(parameter)
        while keyword.iskeyword(name) or name in taken:
            name += "_"
        taken.add(name)
        # Python has no required parameter after an optional one.
        optional = optional or default is not None
        arguments.append(f"{name}: {_annotation(parameter, aliases)}" + (f" = {default or '...'}" if optional else ""))
    return arguments


def _annotation(parameter: Parameter, aliases: Mapping[str, str]) -> str:
    if isinstance(parameter, TensorParameter):
        return "Any"
    if parameter.kind == "choice":
        text = f"Literal[{', '.join(map(python_literal, parameter.choices))}]"
        return next((name for name, each in aliases.items() if each == text), text)
    if parameter.kind == "scalar":
        return "int" if parameter.type.always("integer") else "float"
    return {"ints": "int | Sequence[int]", "perm": "Sequence[int]"}.get(parameter.kind, parameter.kind)


class _PlannerText:
    def __init__(self, scheduled: Scheduled, text: Printer) -> None:
        self._scheduled, self._text = scheduled, text
        statements = [each for statement in scheduled.planner for each in host.inside(statement)]
        # A vector that is set more than once needs a type that serves for any length.
        assigned = Counter(each.symbol for each in statements if isinstance(each, host.Assign))
        self._untyped = {symbol for symbol, count in assigned.items() if count > 1}

    def lines(self) -> list[str]:
        """Arguments come first, those with a literal default together with it."""
        text, planner = self._text, self._scheduled.planner
        literal = {each.symbol.name: each for each in planner if isinstance(each, Default) and _is_literal(each.value)}
        arguments = []
        for each in self._scheduled.op.parameters:
            key, absent = python_literal(each.name), isinstance(each, TensorParameter) and each.tensor.optional
            value = f"call.arguments[{key}]{' or ABSENT' * absent}"
            value = f"argument(call, {key}, {text(literal[each.name].value)})" if each.name in literal else value
            arguments.append(f"{text.name(each.name)} = {value}")
        end = planner.index(host.StopIfInferring()) + 1
        inferring = self._lines(tuple(each for each in planner[:end] if each not in literal.values()))
        launching = self._lines(planner[end:])
        return [*text.types, *arguments, *inferring, *text.planned_types, *launching]

    def _lines(self, body: tuple[host.Statement, ...]) -> list[str]:
        return [line for statement in body for line in self._statement(statement)]

    def _block(self, opening: str, body: list[str]) -> list[str]:
        return [opening, *(f"    {line}" if line else "" for line in body or ["pass"])]

    def _statement(self, statement: host.Statement) -> list[str]:
        text = self._text
        match statement:
            case host.Assign(symbol=symbol, value=value):
                annotation = ": Ints" * (symbol.vector and symbol in self._untyped and not isinstance(value, Intrinsic))
                self._untyped.discard(symbol)
                return [f"{text(symbol)}{annotation} = {text(value)}"]
            case host.SetMember(record=record, name=name, value=value):
                return [f"{text(record)}.{name} = {text(value)}"]
            case host.Do(value=value):
                return [text(value)]
            case Default(symbol=symbol, value=value):
                return self._block(f"if {text(symbol)} is None:", [f"{text(symbol)} = {text(value)}"])
            case Require(condition=condition, message=message):
                refusal = [f"call.refuse({self._message(message)})"]
                return (
                    refusal
                    if condition is FALSE
                    else self._block(f"if {text(build.apply('not', condition))}:", refusal)
                )
            case Declare(tensor=tensor, quantization=quantization):
                facts = [python_literal(tensor.name), text.type(tensor.type), *map(text, (tensor.shape, *quantization))]
                return [f"{text.name(tensor.name)} = call.output({', '.join(facts)})"]
            case host.StopIfInferring():
                return ["if (target := call.target) is None:", "    return"] if self._scheduled.stages else []
            case host.ReadWindow(tensor=name):
                start, extent = (text(Window(INT, name, part)) for part in ("start", "extent"))
                return [f"{start}, {extent} = call.window({text.name(name)}.shape)"]
            case host.Place(tensor=tensor, shape=shape, byte_offset=offset):
                return [f"{text.name(tensor.name)} = temp({text.type(tensor.type)}, {text(shape)}, {text(offset)})"]
            case host.Reserve(workspace_bytes=size):
                return [f"call.reserve({text(size)})"]
            case host.If(condition=condition, body=body, otherwise=otherwise):
                lines = self._block(f"if {text(condition)}:", self._lines(body))
                return [*lines, *self._block("else:", self._lines(otherwise))] if otherwise else lines
            case host.For(counter=counter, count=count, body=body):
                return self._block(f"for {text(counter)} in range({text(count)}):", self._lines(body))
        lines = self._lines(statement.body)
        lines = lines if statement.condition is TRUE else self._block(f"if {text(statement.condition)}:", lines)
        return ["", f"# Computes {comment(statement.purpose)}.", *lines]

    def _message(self, parts: tuple[str | Expr, ...]) -> str:
        pattern = "".join(
            part.replace("{", "{{").replace("}", "}}") if isinstance(part, str) else "{}" for part in parts
        )
        values = [self._text(part) for part in parts if not isinstance(part, str)]
        return (
            f"say({python_literal(pattern)}, {', '.join(values)})"
            if values
            else python_literal("".join(map(str, parts)))
        )


def _is_literal(value: Expr) -> bool:
    return all(isinstance(item, Const) for item in build.items(value))
