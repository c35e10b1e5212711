"""Prints an op's Python module: its planner, its definition and its typed signatures."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import combinations, permutations

from jinja2 import Environment

from opkiln.host.functions import Functions, outer_names
from opkiln.ir.expressions import Apply, Const, Symbol
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Op, Parameter, TensorParameter
from opkiln.ir.types import CLASSES, STORABLE, Scalar
from opkiln.schedules.aliasing import faults_spoil, in_place_inputs
from opkiln.schedules.planner import Scheduled
from opkiln.schedules.routines.names import spelled
from opkiln.targets.python.expressions import Printer
from opkiln.targets.python.planner import planner_lines
from opkiln.targets.text import LONGEST_LOCAL, comment, python_literal, shared_functions
from opkiln.targets.wrapping import wrap_python
from opkiln_runtime.abi import FORMAT
from opkiln_runtime.calls.binding import OPTIONS

_IMPORT = re.compile(r"^((?:from [\w.]+ )?import )([\w., ]+)\n", re.MULTILINE)


@lru_cache(maxsize=2)
def planning_module(templates: Environment) -> str:
    """With every helper."""
    whole = [each for each in (*STORABLE, Scalar.INT) if each.kind in ("integer", "quantized")]
    return templates.get_template("python/planning.py.j2").render(
        format=FORMAT,
        type_bytes={str(each): each.bits // 8 for each in STORABLE} | {"int": 8, "truth": 4},
        wide_types={str(each): str(each.wide) for each in STORABLE},
        type_limits={str(each): each.limits for each in whole},
        classes={name.upper(): tuple(map(str, scalars)) for name, scalars in CLASSES.items()},
        numpy_names={name: each.numpy for name, each in ELEMENTWISE.items() if each.numpy},
    )


@lru_cache(maxsize=2)
def _planning(templates: Environment) -> tuple[str, Functions]:
    """The module's docstring and imports, and its definitions. The titles of its parts are only for its template."""
    text = re.sub(r"(?m)^# ----.*\n", "", planning_module(templates))
    end = [*_IMPORT.finditer(text)][-1].end()
    return text[:end], Functions(text[end:])


def shared_modules(
    templates: Environment, ops: Iterable[str], pinned: Mapping[str, int], digests: str
) -> dict[str, str]:
    """The files that hold what these ops' modules call."""
    modules, (opening, helpers) = "".join(ops), _planning(templates)
    called = _imported("_schedules", modules)
    schedules = templates.get_template("python/schedules.py.j2").render(
        definitions=shared_functions(templates).text(called),
        imported=sorted(_exports(templates)["_planning"] - {"Call", "Sequence"}),
        pinned=pinned,
        digests=digests,
    )
    schedules = _finished(schedules)
    planning = f"{opening}\n{helpers.text(_imported('_planning', modules + schedules))}\n"
    return {"_planning.py": _finished(planning), "_schedules.py": schedules}


def _imported(module: str, text: str) -> set[str]:
    return set(re.findall(r"\w+", " ".join(re.findall(rf"(?m)^from \.{module} import (\([^)]*|.*)", text))))


def _finished(text: str) -> str:
    """With lines that fit, and without the imports that nothing uses."""
    used = outer_names(text.replace("from __future__ import annotations", ""))

    def kept(line: re.Match[str]) -> str:
        names = [name for name in line[2].split(", ") if name.split()[-1].partition(".")[0] in used]
        return line[0] if "__future__" in line[1] else f"{line[1]}{', '.join(names)}\n" * bool(names)

    return wrap_python(_IMPORT.sub(kept, text))


@lru_cache(maxsize=2)
def _exports(templates: Environment) -> dict[str, set[str]]:
    """The names that an op's module may import, by where from."""
    helpers = {name for name in _planning(templates)[1].nodes if name[0] != "_"}
    return {"_planning": helpers, "_schedules": set(shared_functions(templates).nodes) - helpers}


def op_module(templates: Environment, scheduled: Scheduled, class_name: str, spec: str, digests: str) -> str:
    op, exports = scheduled.op, _exports(templates)
    aliases, names = _aliases(op), {each.name for each in op.parameters}
    # A parameter that is named like a run option hides it, so the options cannot be spelled out then.
    options = "options" + "_" * ("options" in names) + (": Any" if names & set(OPTIONS) else ": Unpack[RunOptions]")
    text = templates.get_template("python/op.py.j2").render(
        op=op,
        spec=re.sub(r'["\\]', "_", comment(spec)),
        class_name=class_name,
        doc=f"{op.doc}\n\n{op.signature}" if op.doc else op.signature,
        definition=_definition(scheduled, spec, aliases, digests),
        planner=planner_lines(scheduled, exports["_planning"]),
        exports=exports,
        aliases=aliases,
        arguments=_typed_arguments(op, aliases),
        options_name=options,
    )
    return _finished(text)


def _definition(scheduled: Scheduled, spec: str, aliases: Mapping[str, str], digests: str) -> str:
    op = scheduled.op
    operands = ["plan", *map(python_literal, (spec, op.signature, [tensor.name for tensor in op.outputs]))]
    operands += [_parameter(each, aliases) for each in op.parameters]
    if domains := [f"{python_literal(each.name)}: {_domain(each.domain)}" for each in op.type_variables]:
        operands.append(f"types={{{', '.join(domains)}}}")
    usually_empty: dict[str, object] = {"in_place": in_place_inputs(op), "type_defaults": op.type_defaults}
    usually_empty |= {"left_out": op.left_out}
    usually_empty |= {"inout": tuple(tensor.name for tensor in op.inout), "faults_spoil": faults_spoil(op)}
    operands += [f"{name}={python_literal(value)}" for name, value in usually_empty.items() if value]
    operands += ["windows=False"] * (not scheduled.windows)
    return f"define({', '.join(operands)}, digests={digests})"


def _domain(scalars: tuple[Scalar, ...]) -> str:
    for names in (*combinations(CLASSES, 1), *permutations(CLASSES, 2)):
        if scalars == tuple(each for name in names for each in CLASSES[name]):
            return " + ".join(names).upper()
    return python_literal(tuple(map(str, scalars)))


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
    default, named = _default(parameter), {}
    if isinstance(parameter, TensorParameter):
        kind, type_ = "tensor", str(parameter.tensor.type)
    else:
        kind, type_ = parameter.kind.replace("perm", "ints"), str(parameter.type) * (parameter.kind == "scalar")
        default = parameter.default.name if isinstance(parameter.default, Symbol) else default
        if parameter.choices:
            alias = _annotation(parameter, aliases)
            named["choices"] = alias if default and alias in aliases else python_literal(parameter.choices)
        if length := _fixed_length(parameter):
            named["length"] = str(length)
    if default and type_:
        named["type"] = python_literal(type_)
    third = type_ if default is None else default * (default != "...")
    operands = [*map(python_literal, filter(None, (parameter.name, kind, third))), *map("=".join, named.items())]
    return f"{'Parameter' if default is None else 'optional'}({', '.join(operands)})"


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
