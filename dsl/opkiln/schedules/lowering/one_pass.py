"""Lowers the parts of a one-pass block, each as a function that its frame calls."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.ir import build
from opkiln.ir.build import ZERO, apply, convert
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Expr, Index, new_index
from opkiln.ir.products import MultiplyAdd
from opkiln.ir.program import Block
from opkiln.ir.types import I32, Type
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.one_pass import OnePass, unchecked
from opkiln.passes.editing import replacing, rewrite
from opkiln.schedules.lowering.blocks import BlockLowering
from opkiln.schedules.lowering.faults import NO_FAULT
from opkiln.schedules.lowering.key_ranges import key_range
from opkiln.schedules.lowering.nodes import Given, Lowered
from opkiln.schedules.lowering.row_faults import RowFaults


@dataclass(frozen=True)
class Parts:
    # The block, with `weighted`, `top`, `total` and `fault` given to it.
    epilogue: Lowered
    # Lowered values, by the name of their hook.
    values: dict[str, Expr]
    # The indices of the loops, and what the frame gives.
    names: dict[str, Index | Given]


def lower_parts(found: OnePass, checked: Block, window: tuple[Expr, Expr]) -> Parts:
    """`checked` is the block with its checks, and `window` the start and extent of its columns."""
    real, softmax, dot, (inner,) = found.value.type, found.softmax, found.dot, found.dot.indices
    column = new_index(found.column.name, window[1])
    at_column = replacing({found.column: build.add(window[0], column)})
    types: dict[str, Type] = dict.fromkeys(("sum", "left", "right", "dot"), dot.type)
    types |= dict.fromkeys(("gap", "weighted", "top", "total"), real) | {"fault": I32}
    given = {name: Given(type_, name) for name, type_ in types.items()}
    statistics: dict[Expr, Expr] = {each: convert(given["top"], each.type) for each in softmax.tops}
    statistics |= {each: convert(given["total"], each.type) for each in softmax.totals}

    faults = RowFaults(*map(at_column, roots(checked)), over=column)
    first, stop = key_range(found)
    counts = [apply("le", found.start, found.key)] * (found.start is not ZERO)
    counts += [apply("lt", found.key, found.stop)] * (not found.stop.on_host)
    values = {
        "depth_of": inner.extent,
        "width_of": column.extent,
        "common_keys": ZERO if found.filtered else found.stop,
        "first_key": first,
        "stop_key": stop,
        "left_at": found.left,
        "right_at": found.right,
        "add_term": _added(given["sum"], dot.term, {found.left: given["left"], found.right: given["right"]}),
        "counts_at": build.all_of([*counts, found.condition]),
        "score_at": convert(build.substitute(found.score, {dot: given["dot"]}), real),
        "weight_of": convert(
            build.substitute(softmax.weight, {softmax.gap: convert(given["gap"], softmax.gap.type)}), real
        ),
        "value_at": at_column(found.value),
        "fault_of": build.substitute(unchecked(faults.fault), statistics),
    }
    outer = tuple(index for index in found.block.indices if index is not found.column)
    epilogue = rewrite(
        found.block, replacing(statistics | ({found.weighted: given["weighted"]} if found.weighted else {}))
    )
    lowering = BlockLowering(rewrite(epilogue, at_column, outer), None, fast=False)
    lowered = lowering.run(None, {})
    if faults.fault is not NO_FAULT:
        lowered = replace(lowered, fault=given["fault"], fault_messages=tuple(faults.messages), interior_is_safe=False)
    indices = {"key": found.key, "inner": inner, "column": column}
    return Parts(
        lowered,
        {name: lowering.lower(value) for name, value in values.items()},
        {**given, **{name: lowering.index(each) for name, each in indices.items()}},
    )


def _added(total: Expr, term: Expr, operands: dict[Expr, Expr]) -> Expr:
    term = bare(build.substitute(term, operands))
    if isinstance(term, Apply) and term.operation == "mul":
        return MultiplyAdd(total.type, term.operands[0], term.operands[1], total)
    return build.add(total, term)
