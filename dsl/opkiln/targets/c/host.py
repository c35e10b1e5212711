"""Assembles the C host of a package: one header, and one source that holds the kernels and planners."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jinja2 import Environment

from opkiln.ir.expressions import Tensor
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Op, Parameter, TensorParameter, ValueParameter
from opkiln.ir.types import BY_NAME, STORABLE, Scalar
from opkiln.schedules.aliasing import in_place_inputs
from opkiln.schedules.planner import Scheduled
from opkiln.schedules.routines.names import spelled
from opkiln.targets.c.functions import Translator
from opkiln.targets.c.packing import packed
from opkiln.targets.c.planner import Planner
from opkiln.targets.c.pruning import pruned
from opkiln.targets.c.text import distinct, field_name, for_the_driver, literal, type_constant
from opkiln.targets.text import comment, shared_functions
from opkiln.targets.wrapping import WIDTH, wrapped

# The operations that `ok_on_floats` spells out. The other functions of floats have their names in <math.h>.
_NOT_IN_MATH_H = ("rsqrt", "sinpi", "cospi", "isnan", "isinf")
_KINDS = {"bool": "OK_BOOLEAN", "integer": "OK_INTEGER", "float": "OK_FLOAT", "quantized": "OK_QUANTIZED"}
_C_TYPES = {
    "OK_TENSOR": "opkiln_tensor ",
    "OK_INT64": "int64_t ",
    "OK_BOOL": "bool ",
    "OK_DOUBLE": "double ",
    "OK_NUMBER": "opkiln_number ",
    "OK_INTS": "opkiln_ints ",
    "OK_CHOICE": "const char *",
}


@dataclass(frozen=True)
class _Field:
    """A member of an op's argument struct: its line in the header, and its `ok_field` in the source."""

    declaration: str
    remark: str
    description: str


def files(
    templates: Environment, prelude: str, ops: Sequence[tuple[Scheduled, str]], form: str | None
) -> dict[str, str]:
    """`ops` come with the text of their kernel files. `form` is the only one that those have, if any is."""
    stems: set[str] = set()
    shared = Translator(shared_functions(templates), form)
    texts = [for_the_driver(each).encode() for each in (prelude, *(kernels for _, kernels in ops))]
    ends = list(accumulate(map(len, texts)))
    described = [
        _describe(each, shared, distinct(spelled(each.op.name), stems))
        | {"text": (ends[0], *ends[number : number + 2])}
        for number, (each, _) in enumerate(ops)
    ]
    own = "".join(templates.get_template("c/op.c.j2").render(op=each) for each in described)
    called = re.findall(r"\b(?:plan_|OK_NEW\(ok_|OK_)(\w+)", own)
    opening = templates.get_template("c/source.c.j2")
    source = opening.render(
        helpers=pruned(
            helpers(templates, called, form, lambda word: word in own), opening.render(helpers="", packed=(), ops=own)
        ),
        packed=re.findall(f".{{1,{WIDTH - 3}}}", packed(b"".join(texts))),
        ops=own,
    )
    # The constants that are left make one list.
    source = re.sub(r"(?m)(?<=^enum { )OK_\w+ = [^,}]+( };\n\nenum { OK_\w+ = [^,}]+)+(?= };$)", _one_list, source)
    header = templates.get_template("c/header.h.j2").render(ops=described, types=STORABLE)
    return {"opkiln.h": wrapped(header.split("\n")), "opkiln.c": _with_tabs(wrapped(source.split("\n")))}


def _one_list(constants: re.Match[str]) -> str:
    return constants[0].replace(" };\n\nenum { ", ", ")


def _with_tabs(source: str) -> str:
    return re.sub(r"(?m)^(?:    )+", lambda indent: "\t" * (len(indent[0]) // 4), source)


def helpers(
    templates: Environment, called: Iterable[str], form: str | None = None, has: Callable[[str], bool] = bool
) -> str:
    """All that any op may need, and of the planners' shared functions those that are `called`.

    `has` says whether the ops' own text has a word. Templates leave out the cases that no op can meet.
    """
    records, schedules = Translator(shared_functions(templates), form).definitions(called)
    functions = [
        name for name, each in ELEMENTWISE.items() if each.callable and (each.accepts, each.arity) == ("float", 1)
    ]
    return templates.get_template("c/helpers.c.j2").render(
        has=has,
        records=records,
        schedules=schedules,
        types=STORABLE,
        type_rows=[_type_row(each) for each in (*STORABLE, Scalar.INT, Scalar.TRUTH)],
        operations=ELEMENTWISE,
        library_functions=["floor", "ceil", "trunc", *(name for name in functions if name not in _NOT_IN_MATH_H)],
    )


def _type_row(scalar: Scalar) -> str:
    size = 4 if scalar is Scalar.TRUTH else scalar.bits // 8
    return f'{{"{scalar}", {_KINDS[scalar.kind]}, {size}, {str(scalar.signed).lower()}, {type_constant(scalar.wide)}}}'


def _describe(scheduled: Scheduled, shared: Translator, stem: str) -> dict[str, object]:
    op, planner = scheduled.op, Planner(scheduled, shared)
    members: tuple[Parameter | Tensor, ...] = (*op.parameters, *op.outputs)
    # A name that needs no change keeps its spelling, whatever the others become.
    taken = {each.name for each in members if field_name(each.name) == each.name}
    names = [
        each.name if field_name(each.name) == each.name else distinct(field_name(each.name), taken) for each in members
    ]
    variables = []
    for variable in op.type_variables:
        domain = ", ".join([*map(type_constant, variable.domain), "OPKILN_NONE"])
        otherwise = _typing(op, dict(op.type_defaults).get(variable.name))
        variables.append(f"{{(const ok_type[]){{{domain}}}, {otherwise}}}")
    doc = f"{op.doc}\n\n{op.signature}" if op.doc else op.signature
    return {
        "stem": stem,
        "name": literal(op.name),
        "signature": literal(op.signature),
        "doc": [_in_comment(line) for line in doc.splitlines()],
        "windows": scheduled.windows,
        "variables": variables,
        "first_output": len(op.parameters),
        "fields": [_field(op, stem, each, name) for each, name in zip(members, names, strict=True)],
        "faults": [literal(message) for message in planner.faults],
        "planner": planner.lines,
    }


def _in_comment(text: str) -> str:
    """Compilers warn of any trigraph."""
    return comment(text).replace("??", "? ?").replace("??", "? ?")


def _typing(op: Op, name: str | None) -> str:
    """The `ok_typing` for the name of a type or of a type variable."""
    variables = [each.name for each in op.type_variables]
    if name in variables:
        return f"{{OPKILN_NONE, {variables.index(name) + 1}}}"
    scalars = BY_NAME | {"int": Scalar.INT, "truth": Scalar.TRUTH}
    return f"{{{type_constant(scalars[name]) if name in scalars else 'OPKILN_NONE'}, 0}}"


def _kind(parameter: ValueParameter) -> str:
    if parameter.kind in ("ints", "perm", "choice"):
        return "OK_CHOICE" if parameter.kind == "choice" else "OK_INTS"
    if parameter.type.wide.always("float"):
        return "OK_DOUBLE"
    if parameter.type.always("bool"):
        return "OK_BOOL"
    return "OK_INT64" if parameter.type.always("integer") and Scalar.U64 not in parameter.type.scalars else "OK_NUMBER"


def _field(op: Op, stem: str, member: Parameter | Tensor, name: str) -> _Field:
    facts = []
    if isinstance(member, ValueParameter):
        kind, type_, optional = _kind(member), member.type, member.default is not None
        remark = "has a default" if optional else ""
        if member.choices:
            facts.append(f".choices = OK_PARTS({', '.join(map(literal, member.choices))})")
    elif isinstance(member, TensorParameter):
        kind, type_, optional = "OK_TENSOR", member.tensor.type, member.tensor.optional
        in_place = member.name in in_place_inputs(op)
        inout = member.tensor.role == "inout"
        remark = ", ".join(["optional"] * optional + ["may be the output"] * in_place + ["updated in place"] * inout)
        facts += [".in_place = true"] * in_place + [".inout = true"] * inout
    else:
        kind, type_, optional, remark = "OK_TENSOR", member.type, False, "output"
    if left_out := dict(op.left_out).get(member.name):
        facts.append(f".left_out = {sum(2 << STORABLE.index(BY_NAME[each]) for each in left_out):#x}")
    declaration = f"{_C_TYPES[kind]}{name}"
    if optional and kind not in ("OK_TENSOR", "OK_INTS", "OK_CHOICE"):
        declaration = f"struct {{ {_C_TYPES[kind]}value; bool given; }} {name}"
        facts.append(f"OK_GIVEN({stem}, {name})")
    named = f"OK_FIELD({stem}, {name})"
    if name != member.name:
        named = f".name = {literal(member.name)}, .offset = offsetof(opkiln_{stem}_args, {name})"
    typed = [f".type = {_typing(op, str(type_))}"] * (kind not in ("OK_INTS", "OK_CHOICE"))
    facts = [named, f".kind = {kind}", *typed, *[".optional = true"] * optional, *facts]
    return _Field(declaration, remark, f"{{{', '.join(facts)}}}")
