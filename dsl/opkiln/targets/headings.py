"""What a kernel file says of its op and of its build options."""

from __future__ import annotations

import textwrap
from collections.abc import Collection

from opkiln.ir.program import ValueParameter
from opkiln.ir.types import TRUTH, TypeVariable
from opkiln.schedules.planner import Scheduled
from opkiln.schedules.routines.names import spelled
from opkiln.targets.text import comment, string_name
from opkiln.targets.type_names import option_of
from opkiln.tile import nodes
from opkiln.tile.nodes import Function, Literal

_WIDTH = 130


def heading(scheduled: Scheduled) -> list[str]:
    op = scheduled.op
    lines = textwrap.wrap(comment(op.signature), _WIDTH, subsequent_indent="    ")
    for line in ("", *op.doc.splitlines()) if op.doc else ():
        lines += textwrap.wrap(comment(line), _WIDTH) or [""]
    return list(map(comment, lines))


def type_variables(scheduled: Scheduled) -> list[TypeVariable]:
    """The op's own, and those that its planner chooses."""
    lowerings = (kernel.routine.lowering for stage in scheduled.stages for kernel in stage.kernels)
    return list(
        dict.fromkeys((*scheduled.op.type_variables, *(each for one in lowerings for each in one.type_variables)))
    )


def option_lines(scheduled: Scheduled) -> list[str]:
    options = {option_of(each): " | ".join(map(str, each.domain)) for each in type_variables(scheduled)}
    for name, values in option_values(scheduled).items():
        names = [string_name(each) if isinstance(each, str) else str(int(each)) for each in values]
        options[f"OPT_{spelled(name)}"] = " | ".join(names) or "an integer"
    return [
        line
        for name, meaning in options.items()
        for line in textwrap.wrap(f"{name:20} {meaning}", _WIDTH, subsequent_indent=" " * 21)
    ]


def option_values(scheduled: Scheduled) -> dict[str, tuple[str | bool, ...]]:
    """The build options that come from the op's parameters, with their values; none are listed for an integer."""
    choices = {each.name: each.choices for each in scheduled.op.parameters if isinstance(each, ValueParameter)}
    kernels = (kernel for stage in scheduled.stages for kernel in stage.kernels)
    options = [each for kernel in kernels for each in kernel.routine.lowering.geometry.options]
    return {each.name: (False, True) if each.type == TRUTH else choices.get(each.name, ()) for each in options}


def strings(scheduled: Scheduled, functions: Collection[Function]) -> list[str]:
    """Those that an option may be, or that these functions may compare one with."""
    found = [choice for each in scheduled.op.parameters if isinstance(each, ValueParameter) for choice in each.choices]
    for function in (*functions, *nodes.callees(functions, lambda each: not each.stays)):
        literals = (node.value for node in nodes.expressions(function.body) if isinstance(node, Literal))
        found += [each for each in literals if isinstance(each, str)]
    return list(dict.fromkeys(found))
