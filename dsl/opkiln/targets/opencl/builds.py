"""Reads a launch's build options back, as the facts that folding takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from opkiln.ir import types as ir
from opkiln.schedules.planner import Scheduled
from opkiln.targets import headings
from opkiln.targets.text import string_name
from opkiln.targets.type_names import option_of, tag
from opkiln.tile.folding import Facts
from opkiln.tile.library import DEFAULTS
from opkiln.tile.nodes import Kernel
from opkiln.tile.types import IX, OFFSET, bind


def facts_of(scheduled: Scheduled, kernel: Kernel, flags: Iterable[str], fixed: Mapping[str, int]) -> Facts:
    """`flags` are `-DNAME=value`, and `fixed` has the options that a package's prelude would set."""
    given = dict(each.removeprefix("-D").split("=", 1) for each in flags)
    strings = {each: number for number, each in enumerate(headings.strings(scheduled, kernel.hooks.values()))}
    numbers = {string_name(each): number for each, number in strings.items()}
    options = {**DEFAULTS, **fixed, **dict(kernel.fixed)}
    options |= {name: int(numbers.get(value, value)) for name, value in given.items() if not name.startswith("TYPE_")}
    index = ir.I32 if options["INDEX"] == 32 else ir.I64
    scalars = {tag(each): each for each in ir.STORABLE}
    chosen = [each for each in headings.type_variables(scheduled) if option_of(each) in given]
    types = ((each.name, ir.fixed(scalars[given[option_of(each)]])) for each in chosen)
    return Facts(options, (*types, *bind((IX, OFFSET), (index, index))), strings)
