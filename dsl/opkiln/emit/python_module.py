"""Prints an op's Python module: its planner, its definition and its typed signatures."""

from __future__ import annotations

import keyword
import re

from jinja2 import Environment

from opkiln.emit.python_expressions import Printer
from opkiln.emit.text import comment, python_literal
from opkiln.host import statements as host
from opkiln.host.intrinsics import TypeName
from opkiln.ir import build
from opkiln.ir.expressions import FALSE, Apply, Const, Expr, Symbol
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Declare, Default, Op, Parameter, Require, TensorParameter
from opkiln.ir.types import INT, STORABLE, Scalar
from opkiln.schedules.aliasing import in_place_inputs
from opkiln.schedules.planner import Scheduled
from opkiln_runtime.abi import FORMAT
from opkiln_runtime.binding import OPTIONS


def planning_module(templates: Environment) -> str:
    whole = [each for each in (*STORABLE, Scalar.INT) if each.kind in ("integer", "quantized")]
    return templates.get_template("python/planning.py.j2").render(
        type_bytes={str(each): each.bits // 8 for each in STORABLE} | {"int": 8, "truth": 4},
        wide_types={str(each): str(each.wide) for each in STORABLE},
        type_limits={str(each): each.limits for each in whole},
        numpy_names={name: each.numpy for name, each in ELEMENTWISE.items() if each.numpy},
    )


def op_module(templates: Environment, scheduled: Scheduled, module: str, class_name: str, spec: str) -> str:
    op = scheduled.op
    planner = _PlannerText(scheduled).lines()
    arguments = _typed_arguments(op)
    names = {each.name for each in op.parameters}
    # A parameter that is named like a run option hides it, so the options cannot be spelled out then.
    options = "options" + "_" * ("options" in names) + (": Any" if names & set(OPTIONS) else ": Unpack[RunOptions]")
    text = " ".join(arguments)
    typing_names = [
        "TYPE_CHECKING",
        "Any",
        *(["Literal"] * ("Literal[" in text)),
        *(["Unpack"] * ("Unpack" in options)),
    ]
    return templates.get_template("python/op.py.j2").render(
        op=op,
        spec=re.sub(r'["\\]', "_", comment(spec)),
        spec_name=spec,
        module=module,
        class_name=class_name,
        doc=f"{op.doc}\n\n{op.signature}" if op.doc else op.signature,
        format=FORMAT,
        planner=planner,
        uses_math=any(re.search(r"\bmath\.(prod\(|inf|nan)", line) for line in planner),
        uses_sequence="Sequence[" in text,
        typing_names=typing_names,
        type_variables={each.name: tuple(map(str, each.domain)) for each in op.type_variables},
        parameters=[_parameter(each) for each in op.parameters],
        outputs=tuple(tensor.name for tensor in op.outputs),
        windows=scheduled.windows,
        in_place=in_place_inputs(op),
        arguments=arguments,
        options_name=options,
    )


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


def _parameter(parameter: Parameter) -> str:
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
        text.append(f"choices={python_literal(parameter.choices)}")
    if length := _fixed_length(parameter):
        text.append(f"length={length}")
    return f"Parameter({', '.join(text)})"


def _fixed_length(parameter: Parameter) -> int | None:
    """The n of `int[n]`, if it is a literal."""
    if isinstance(parameter, TensorParameter) or parameter.kind != "ints":
        return None
    return int(parameter.length.value) if isinstance(parameter.length, Const) else None


def _typed_arguments(op: Op) -> list[str]:
    arguments: list[str] = []
    taken, optional = {"self"}, False
    for parameter in op.parameters:
        name, default = parameter.name, _default(parameter)
        while keyword.iskeyword(name) or name in taken:
            name += "_"
        taken.add(name)
        # Python has no required parameter after an optional one.
        optional = optional or default is not None
        arguments.append(f"{name}: {_annotation(parameter)}" + (f" = {default or '...'}" if optional else ""))
    return arguments


def _annotation(parameter: Parameter) -> str:
    if isinstance(parameter, TensorParameter):
        return "Any"
    if parameter.kind == "choice":
        return f"Literal[{', '.join(map(python_literal, parameter.choices))}]"
    if parameter.kind == "scalar":
        return "int" if parameter.type.always("integer") else "float"
    return {"ints": "int | Sequence[int]", "perm": "Sequence[int]"}.get(parameter.kind, parameter.kind)


class _PlannerText:
    def __init__(self, scheduled: Scheduled) -> None:
        self._scheduled = scheduled
        self._text = Printer({kernel.name for stage in scheduled.stages for kernel in stage.kernels if kernel.forms})

    def lines(self) -> list[str]:
        lines = []
        for each in self._scheduled.op.parameters:
            absent = " or planning.ABSENT" * (isinstance(each, TensorParameter) and each.tensor.optional)
            lines.append(f"{self._text.name(each.name)} = call.arguments[{python_literal(each.name)}]{absent}")
        return lines + self._lines(self._scheduled.planner)

    def _lines(self, body: tuple[host.Statement, ...]) -> list[str]:
        return [line for statement in body for line in self._statement(statement)]

    def _block(self, opening: str, body: list[str]) -> list[str]:
        return [opening, *(f"    {line}" if line else "" for line in body or ["pass"])]

    def _statement(self, statement: host.Statement) -> list[str]:
        text = self._text
        match statement:
            case host.Assign(symbol=symbol, value=value):
                return [f"{text(symbol)} = {text(value)}"]
            case Default(symbol=symbol, value=value):
                return self._block(f"if {text(symbol)} is None:", [f"{text(symbol)} = {text(value)}"])
            case Require(condition=condition, message=message):
                return self._block(
                    f"if {text(build.apply('not', condition))}:", [f"call.refuse({self._message(message)})"]
                )
            case Declare(tensor=tensor, quantization=quantization):
                facts = [python_literal(tensor.name), text.type(tensor.type), *map(text, (tensor.shape, *quantization))]
                return [f"{text.name(tensor.name)} = call.output({', '.join(facts)})"]
            case host.StopIfInferring():
                return [
                    "target = call.target",
                    "if target is None:",
                    "    return",
                    'form_name = "gpu" if target.gpu else "cpu"',
                ]
            case host.Place(tensor=tensor, shape=shape, byte_offset=offset):
                return [
                    f"{text.name(tensor.name)} = planning.temp({text.type(tensor.type)}, {text(shape)}, {text(offset)})"
                ]
            case host.Reserve(workspace_bytes=size):
                return [f"call.reserve({text(size)})"]
            case host.If(condition=condition, body=body):
                return self._block(f"if {text(condition)}:", self._lines(body))
            case host.For(counter=counter, count=count, body=body):
                return self._block(f"for {text(counter)} in range({text(count)}):", self._lines(body))
            case host.Stage(number=number, purpose=purpose, body=body):
                name = text.name(f"stage_{number}", ("stage", number))
                inside = [f"# Computes {comment(purpose)}.", "choice = planning.Choice(call)", *self._lines(body)]
                return ["", *self._block(f"def {name}() -> None:", inside), "", f"{name}()"]
            case host.Attempt():
                return self._attempt(statement)
        return self._enqueue(statement)

    def _message(self, parts: tuple[str | Expr, ...]) -> str:
        pattern = "".join(
            part.replace("{", "{{").replace("}", "}}") if isinstance(part, str) else "{}" for part in parts
        )
        values = [self._text(part) for part in parts if not isinstance(part, str)]
        return (
            f"planning.say({python_literal(pattern)}, {', '.join(values)})"
            if values
            else python_literal("".join(map(str, parts)))
        )

    def _attempt(self, attempt: host.Attempt) -> list[str]:
        def listed(name: str, guards: tuple[host.Guard, ...]) -> list[str]:
            lines = [f"({self._text(each.condition)}, {python_literal(each.otherwise)})," for each in guards]
            return [*self._block(f"{name}=(", lines), "),"] if lines else [f"{name}=(),"] * (name == "legal")

        body = self._lines(attempt.body)
        if attempt.general:
            return body
        test = [
            f"{self._text.kernel(attempt.kernel)},",
            *listed("legal", attempt.legal),
            *listed("profitable", attempt.profitable),
        ]
        return [*self._block("if choice.takes(", test), *self._block("):", [*body, "return"]), ""]

    def _enqueue(self, launch: host.Enqueue) -> list[str]:
        text = self._text

        def option(value: Expr) -> str:
            return (
                text(value) if value.type == INT or isinstance(value, TypeName) else f"planning.option({text(value)})"
            )

        options = ", ".join(f"{python_literal(name)}: {option(value)}" for name, value in launch.options)
        scalars = "".join(f"({text.type(each.type)}, {text(each)}), " for each in launch.scalars)
        arguments = [
            text.kernel(launch.kernel),
            python_literal(launch.schedule),
            f"{{{options}}}",
            f"groups={text(launch.groups)}",
            f"group_size={text(launch.group_size)}",
            f"geometry=planning.geometry({text(launch.index_bits)}, ({scalars.rstrip()}), {text(launch.words)})",
            f"buffers={python_literal(launch.buffers)}",
            *([f"faults={python_literal(launch.faults)}"] if launch.faults else []),
            *([f"may_fault={text(launch.may_fault)}"] if launch.may_fault is not FALSE else []),
        ]
        return [*self._block("choice.launch(", [f"{each}," for each in arguments]), ")"]
